//! Calls between BPF functions, and the ways in which a function ends.
//!
//! A static function is walked anew at each call. A global one is walked once, after the entry function,
//! knowing only the types of its parameters; its callers learn nothing from it. So is a timer's
//! callback.

use std::collections::{BTreeMap, BTreeSet};

use xdpfit_bpf::helper::{Access, Signature};
use xdpfit_bpf::{Function, Insn, Linkage, Param, ProgramKind, Reg, Slot, Width};

use super::state::State;
use super::{Next, Walk};
use crate::structure::FRAME_LIMIT;
use crate::{Cause, Context, Kernel, Pointer, Reason, Refusal, Region, Scalar, Value};

/// How calls to global functions are walked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum GlobalCalls {
    /// By their types, as Linux does.
    Opaque,
    /// As if the functions were static.
    Followed,
}

pub(super) struct GlobalFunctions {
    calls: GlobalCalls,
    /// Each that has been called, with its context and whether it may move the packet.
    called: BTreeMap<Slot, (Context, bool)>,
    /// Those that have yet to be walked.
    waiting: BTreeSet<Slot>,
    /// Each function that is a timer's callback, with the values of a map that hold the timer.
    timer_callbacks: Vec<(Slot, Region)>,
    /// The first states of those that have yet to be walked.
    waiting_timers: Vec<State>,
}

impl GlobalFunctions {
    pub(super) fn new(calls: GlobalCalls) -> Self {
        let (called, waiting, timer_callbacks, waiting_timers) = Default::default();
        Self { calls, called, waiting, timer_callbacks, waiting_timers }
    }
}

impl Walk<'_> {
    pub(super) fn call(&mut self, target: Slot) -> Result<Next, Refusal> {
        let function = self.program.function_at(target);
        if let Linkage::Global { params, returns_scalar } = &function.linkage
            && self.globals.calls == GlobalCalls::Opaque
        {
            if !returns_scalar {
                return Err(self.refuse(Reason::GlobalResult));
            }
            return self.call_global(function, params).map(|()| Next::Following);
        }
        let context = self.enter_context(target)?;
        self.state.push_frame(context, target);
        Ok(Next::Elsewhere)
    }

    /// The context in which `function` runs when the current instruction calls it.
    pub(super) fn enter_context(&mut self, function: Slot) -> Result<Context, Refusal> {
        if self.state.frames.len() == FRAME_LIMIT {
            return Err(self.refuse(Reason::CallsTooDeep { limit: FRAME_LIMIT }));
        }
        let context = self.facts.enter((self.context(), self.state.slot), function);
        if self.facts.function(context) != function {
            return Err(
                self.refuse(Reason::Unsupported("a call whose callback depends on the path".to_owned()))
            );
        }
        Ok(context)
    }

    fn call_global(&mut self, function: &Function, params: &[Param]) -> Result<(), Refusal> {
        self.check_unlocked()?;
        let name = &format_args!("`{}`", function.name);
        for (reg, param) in Reg::ARGUMENTS.into_iter().zip(params) {
            let value = self.read_argument(reg)?;
            match *param {
                Param::Scalar if value.scalar().is_some() => {}
                Param::Scalar => return Err(self.bad_argument(name, reg, "a number")),
                Param::Context => self.check_context_argument(name, reg)?,
                Param::Memory(_) if value.is_zero() => self.require_precise(reg),
                Param::Memory(size) => self.lend_memory(name, reg, size, Access::Modify)?,
                _ => {
                    return Err(
                        self.refuse(Reason::Unsupported(format!("the type of a parameter of {name}")))
                    );
                }
            }
        }
        let start = function.slots.start;
        if !self.globals.called.contains_key(&start) {
            let entry = (self.facts.add_root(start), self.may_move_packet(start));
            self.globals.called.insert(start, entry);
            self.globals.waiting.insert(start);
        }
        let (context, moves_packet) = self.globals.called[&start];
        self.facts.call_root((self.context(), self.state.slot), context);
        if moves_packet {
            self.forget_packet();
        }
        self.state.clobber_arguments(self.state.slot);
        self.define_value(Reg::R0, Value::UNKNOWN);
        Ok(())
    }

    /// Whether the function at `start`, or any that it calls, has a call to a helper that moves the packet.
    fn may_move_packet(&self, start: Slot) -> bool {
        let (mut seen, mut work) = (BTreeSet::from([start]), vec![start]);
        while let Some(function) = work.pop() {
            for (_, insn) in self.program.code.range(self.program.function_at(function).slots.clone()) {
                match insn {
                    Insn::Call { target } | Insn::LoadFunction { target, .. } if seen.insert(target) => {
                        work.push(target)
                    }
                    Insn::CallHelper { helper }
                        if helper.signature().is_some_and(Signature::moves_packet) =>
                    {
                        return true;
                    }
                    _ => {}
                }
            }
        }
        false
    }

    pub(super) fn forget_packet(&mut self) {
        self.state.lose_pointers(
            |pointer| pointer.region.is_of_packet(),
            Scalar::UNKNOWN,
            Cause::PacketMoved,
        );
    }

    /// Notes that `function` runs when a timer in one of `values` expires, apart from any packet.
    pub(super) fn set_timer_callback(&mut self, function: Slot, values: Region) -> Result<(), Refusal> {
        if !self.globals.timer_callbacks.contains(&(function, values)) {
            let parameters = self.entry_parameters(values)?;
            let mut state =
                State::new(self.facts.add_root(function), function, self.history.start_segment(None));
            for (reg, cell) in Reg::ARGUMENTS.into_iter().zip(parameters) {
                state.write(reg, state.fresh(cell.value));
            }
            self.globals.timer_callbacks.push((function, values));
            self.globals.waiting_timers.push(state);
        }
        Ok(())
    }

    /// The first state of the next timer's callback or global function that has not been walked.
    pub(super) fn start_separate_function(&mut self) -> Option<State> {
        let Some(start) = self.globals.waiting.pop_first() else { return self.globals.waiting_timers.pop() };
        let Linkage::Global { params, .. } = &self.program.function_at(start).linkage else { return None };
        let mut state = State::new(self.globals.called[&start].0, start, self.history.start_segment(None));
        for (reg, param) in Reg::ARGUMENTS.into_iter().zip(params) {
            let value = match *param {
                Param::Context => Value::Pointer(Pointer::to(Region::Context)),
                Param::Memory(size) => Value::Pointer(Pointer {
                    maybe_null: true,
                    id: self.new_id(),
                    ..Pointer::to(Region::Memory(size))
                }),
                _ => Value::UNKNOWN,
            };
            state.write(reg, state.fresh(value));
        }
        Some(state)
    }

    pub(super) fn exit(&mut self) -> Result<Next, Refusal> {
        if let Some(call) = self.state.frame().call_site {
            if self.state.frame().held.is_some() {
                return self.return_from_callback(call);
            }
            if let Value::Pointer(Pointer { region: Region::Stack { .. }, .. }) = self.state.value(Reg::R0) {
                return Err(self.refuse(Reason::StackPointerEscapes));
            }
            self.state.pop_frame(call);
            return Ok(Next::Elsewhere);
        }
        self.check_nothing_held()?;
        let function = self.state.frame().function;
        if self.globals.timer_callbacks.iter().any(|&(callback, _)| callback == function) {
            self.check_callback_result(0, "0")?;
        }
        let result = self.read(Reg::R0, Width::W64)?;
        if result.value.scalar().is_none() && self.context() != Context::ENTRY {
            return Err(self.refuse(Reason::GlobalResult));
        }
        Ok(Next::End)
    }

    /// `LD_ABS` and `LD_IND`.
    pub(super) fn load_packet(&mut self, index: Option<Reg>) -> Result<(), Refusal> {
        const NAME: &str = "a legacy packet load";
        if self.program.kind != ProgramKind::Tc {
            return Err(
                self.refuse(Reason::WrongProgramKind { what: NAME.to_owned(), kind: self.program.kind })
            );
        }
        self.read(Reg::R6, Width::W64)?;
        self.check_context_argument(&NAME, Reg::R6)?;
        if let Some(index) = index {
            self.read(index, Width::W64)?;
        }
        self.may_return_early(Scalar::ZERO)?;
        self.state.clobber_arguments(self.state.slot);
        self.define(Reg::R0, Width::W32, self.state.fresh(Value::UNKNOWN));
        Ok(())
    }

    /// Allows for an instruction that can end its function with `result`.
    pub(super) fn may_return_early(&mut self, result: Scalar) -> Result<(), Refusal> {
        self.check_nothing_held()?;
        if self.state.frame().held.is_some() {
            return Err(self.refuse(Reason::Unsupported("an early return from a callback".to_owned())));
        }
        // Linux 6.12 overlooks that the caller then goes on.
        match self.state.frame().call_site.filter(|_| self.kernel != Kernel::Linux6_12) {
            Some(call) => {
                let mut returned = self.state.clone();
                returned.write(Reg::R0, returned.fresh_scalar(result));
                returned.pop_frame(call);
                self.postpone(returned)
            }
            None => Ok(()),
        }
    }

    fn check_nothing_held(&self) -> Result<(), Refusal> {
        if self.state.lock.is_some() {
            return Err(self.refuse(Reason::SpinLock("a spin lock is still held when the program ends")));
        }
        match self.state.references.first() {
            Some(&(_, call)) => Err(self.refuse(Reason::Unreleased).because(Some((call, Cause::Acquired)))),
            None => Ok(()),
        }
    }

    pub(super) fn check_unlocked(&self) -> Result<(), Refusal> {
        match self.state.lock {
            Some(_) => {
                Err(self.refuse(Reason::SpinLock("this call is not allowed while a spin lock is held")))
            }
            None => Ok(()),
        }
    }
}
