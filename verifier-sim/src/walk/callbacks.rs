//! Helpers that call a function of the program in a loop: `bpf_loop` and `bpf_for_each_map_elem`.
//!
//! The path forks at the call. One side goes on as if the loop were over. The other runs the callback once and
//! comes back to the same call, where it forks again, until an earlier iteration covers it.

use std::rc::Rc;

use xdpfit_bpf::{Linkage, Reg, Slot, Width};

use super::state::Cell;
use super::{Next, Walk};
use crate::location::Location;
use crate::{Pointer, Reason, Refusal, Region, Value};

/// The arguments of these helpers: a count or a map, the callback, its data, and flags.
const ARGUMENTS: [Reg; 4] = [Reg::R1, Reg::R2, Reg::R3, Reg::R4];

impl Walk<'_> {
    pub(super) fn load_function(&mut self, dst: Reg, function: Slot) -> Result<(), Refusal> {
        if self.program.function_at(function).linkage != Linkage::Static {
            return Err(self.refuse(Reason::GlobalCallback));
        }
        self.define_value(dst, Value::Pointer(Pointer::to(Region::Function(function))));
        Ok(())
    }

    /// Leaves one more iteration to be walked, if there can be one. The loop is over the entries of `map`, or else
    /// counts up to R1.
    pub(super) fn call_back(&mut self, function: Slot, map: Option<Region>) -> Result<(), Refusal> {
        let done = std::mem::take(&mut self.state.frame_mut().callbacks);
        let data = self.state.regs[Reg::R3.index()];
        let parameters = match map {
            None => {
                self.require_precise(Reg::R1);
                if self.state.value(Reg::R1).scalar().is_some_and(|count| count.umax() <= done.into()) {
                    return Ok(());
                }
                vec![self.state.fresh(Value::UNKNOWN), data]
            }
            Some(map) => self.entry_parameters(map)?.into_iter().chain([data]).collect(),
        };

        let context = self.enter_context(function)?;
        let mut iteration = self.state.clone();
        iteration.frame_mut().callbacks = done + 1;
        let held = ARGUMENTS.map(|reg| iteration.regs[reg.index()]);
        iteration.clobber_arguments(iteration.slot);
        iteration.push_frame(context, function);
        iteration.frame_mut().held = Some(Rc::new(held));
        for (reg, cell) in Reg::ARGUMENTS.into_iter().zip(parameters) {
            iteration.write(reg, cell);
        }
        self.postpone(iteration)
    }

    /// The map, the key and the value that a callback is given for one entry of `map`.
    pub(super) fn entry_parameters(&self, map: Region) -> Result<[Cell; 3], Refusal> {
        let (Region::Map(map) | Region::MapValue(map)) = map else {
            return Err(
                self.refuse(Reason::Unsupported("a callback on the entries of an inner map".to_owned()))
            );
        };
        let regions = [Region::Map(map), Region::MapKey(map), Region::MapValue(map)];
        Ok(regions.map(|region| self.state.fresh(Value::Pointer(Pointer::to(region)))))
    }

    /// Takes the path back to the helper's `call`, with the arguments that it had.
    pub(super) fn return_from_callback(&mut self, call: Slot) -> Result<Next, Refusal> {
        self.check_callback_result(1, "0 or 1")?;
        let depth = self.state.depth();
        let held = [0, 1, 2, 3].map(|argument| {
            let location = Location::held(depth, argument);
            self.history.note_read(&self.state.segment, location, Width::W64);
            let source = self.source_at(location);
            self.state.cell(location).map(|cell| Cell { source, ..*cell })
        });
        let mut again = self.state.clone();
        again.pop_frame(call);
        again.write(Reg::R0, again.fresh(Value::Uninit));
        for (reg, cell) in ARGUMENTS.into_iter().zip(held.into_iter().flatten()) {
            again.write(reg, cell);
        }
        again.slot = call;
        again.iterations += 1;
        self.widen(&mut again);
        self.state = again;
        Ok(Next::Elsewhere)
    }

    /// Checks that R0 is from 0 to `most`.
    pub(super) fn check_callback_result(&mut self, most: i64, expected: &'static str) -> Result<(), Refusal> {
        let result = self.read(Reg::R0, Width::W64)?.value;
        self.require_precise(Reg::R0);
        match result.scalar() {
            Some(result) if result.smin() >= 0 && result.smax() <= most => Ok(()),
            _ => Err(self.refuse(Reason::CallbackResult { expected, found: result.to_string() })),
        }
    }
}
