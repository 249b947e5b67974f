//! Everything that enters or leaves a function: calls, the helpers that call back, and tail calls.

use xdpfit_world::Errno;

use super::helpers::{self, MAX_ITERATIONS};
use super::{FaultKind, Interpreter, MAX_FRAMES, UNDEFINED, memory};
use crate::{Helper, MapId, MapOp, Program, Reg, Slot};

/// The kernel's limit on tail calls for one packet.
const MAX_TAIL_CALLS: u32 = 33;

/// What a call must restore.
pub(super) struct Caller<'a> {
    program: &'a Program,
    pub(super) call: Slot,
    saved: [u64; 4],
    callback: Option<Callback>,
}

/// A helper that is calling a function again and again.
struct Callback {
    function: Slot,
    data: u64,
    items: Items,
    /// How many calls have been made.
    count: u32,
}

enum Items {
    /// The numbers from zero up to this one.
    Numbers(u32),
    /// The entries of an array.
    Array(MapId),
    /// Those of these keys that are still in the map, from the last.
    Keys(MapId, Vec<Vec<u8>>),
}

impl<'a> Interpreter<'a> {
    /// Returns the next slot.
    pub(super) fn call_helper(&mut self, helper: Helper) -> Result<Slot, FaultKind> {
        let arguments @ [r1, r2, r3, r4, _] = Reg::ARGUMENTS.map(|reg| self.reg(reg));
        let result = match helper {
            Helper::LOOP | Helper::FOR_EACH_MAP_ELEM if r4 != 0 => Errno::Invalid.as_result(),
            Helper::LOOP if r1 as u32 > MAX_ITERATIONS => Errno::TooBig.as_result(),
            Helper::LOOP => return self.start_callbacks(Items::Numbers(r1 as u32), r2, r3),
            Helper::FOR_EACH_MAP_ELEM => {
                let map = self.memory.map_for(MapOp::ForEach, r1)?;
                let maps = &self.memory.world.maps;
                let items = if maps.def(map).kind.is_array() {
                    Items::Array(map)
                } else {
                    Items::Keys(map, maps.entries(map).into_iter().rev().map(|(key, _)| key).collect())
                };
                return self.start_callbacks(items, r2, r3);
            }
            Helper::TAIL_CALL => match self.tail_callee(r2, r3 as u32)? {
                Some(callee) => return Ok(self.continue_in(callee)),
                None => UNDEFINED,
            },
            _ => helpers::call(helper, arguments, &mut self.memory)?,
        };
        self.finish_call(result);
        Ok(Slot(self.slot.0 + 1))
    }

    fn tail_callee(&self, map: u64, index: u32) -> Result<Option<&'a Program>, FaultKind> {
        let def = self.memory.world.maps.def(self.memory.map_for(MapOp::TailCall, map)?);
        let name = def.values.get(&index).filter(|_| self.tail_calls < MAX_TAIL_CALLS);
        name.map(|name| self.first.tail_callee(name).ok_or(FaultKind::UnsupportedMap(def.kind))).transpose()
    }

    /// The callee takes over the innermost frame, and returns to that frame's caller.
    fn continue_in(&mut self, callee: &'a Program) -> Slot {
        self.tail_calls += 1;
        self.program = callee;
        self.registers = [UNDEFINED; 11];
        self.set_reg(Reg::R1, memory::CONTEXT_POINTER);
        self.memory.set_frames(self.callers.len());
        self.use_innermost_frame();
        Slot(0)
    }

    fn start_callbacks(&mut self, items: Items, function: u64, data: u64) -> Result<Slot, FaultKind> {
        let function = memory::function_at(function).ok_or(FaultKind::InvalidInstruction)?;
        self.call_back(Callback { function, data, items, count: 0 })
    }

    /// Enters the callback for the next item or, if there is none, returns from the helper.
    fn call_back(&mut self, mut callback: Callback) -> Result<Slot, FaultKind> {
        let Some(arguments) = self.next_arguments(&mut callback) else {
            return Ok(self.finish_callbacks(&callback));
        };
        let function = callback.function;
        callback.count += 1;
        self.finish_call(UNDEFINED);
        self.enter_function()?;
        self.callers.last_mut().expect("a function was just entered").callback = Some(callback);
        Reg::ARGUMENTS.into_iter().zip(arguments).for_each(|(reg, value)| self.set_reg(reg, value));
        Ok(function)
    }

    fn next_arguments(&mut self, callback: &mut Callback) -> Option<[u64; 4]> {
        let maps = &self.memory.world.maps;
        let find = |map, key: Vec<u8>| Some((maps.lookup(map, &key)?, key));
        let (entry, key) = match &mut callback.items {
            Items::Numbers(end) if callback.count == *end => return None,
            Items::Numbers(_) => return Some([callback.count.into(), callback.data, UNDEFINED, UNDEFINED]),
            Items::Array(map) => find(*map, callback.count.to_le_bytes().to_vec())?,
            Items::Keys(map, keys) => std::iter::from_fn(|| keys.pop()).find_map(|key| find(*map, key))?,
        };
        let key = self.memory.lend_key(self.callers.len(), key);
        Some([memory::map_pointer(entry.map), key, self.memory.value_pointer(entry), callback.data])
    }

    fn finish_callbacks(&mut self, callback: &Callback) -> Slot {
        self.finish_call(callback.count.into());
        Slot(self.slot.0 + 1)
    }

    pub(super) fn finish_call(&mut self, result: u64) {
        self.set_reg(Reg::R0, result);
        for reg in Reg::ARGUMENTS {
            self.set_reg(reg, UNDEFINED);
        }
    }

    pub(super) fn enter_function(&mut self) -> Result<(), FaultKind> {
        if self.callers.len() + 1 == MAX_FRAMES {
            return Err(FaultKind::CallsTooDeep);
        }
        let saved = Reg::CALLEE_SAVED.map(|reg| self.reg(reg));
        self.callers.push(Caller { program: self.program, call: self.slot, saved, callback: None });
        self.use_innermost_frame();
        Ok(())
    }

    /// Returns the next slot, or `None` at the end of the program.
    pub(super) fn leave_function(&mut self) -> Result<Option<Slot>, FaultKind> {
        let Some(caller) = self.callers.pop() else { return Ok(None) };
        for (reg, value) in Reg::CALLEE_SAVED.into_iter().zip(caller.saved) {
            self.set_reg(reg, value);
        }
        (self.program, self.slot) = (caller.program, caller.call);
        self.use_innermost_frame();
        let result = self.reg(Reg::R0);
        Ok(Some(match caller.callback {
            Some(callback) if result == 0 => self.call_back(callback)?,
            Some(callback) => self.finish_callbacks(&callback),
            None => {
                self.finish_call(result);
                Slot(caller.call.0 + 1)
            }
        }))
    }

    fn use_innermost_frame(&mut self) {
        self.memory.set_frames(self.callers.len() + 1);
        self.set_reg(Reg::R10, memory::frame_pointer(self.callers.len()));
    }
}
