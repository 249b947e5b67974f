//! Tail calls to known programs become calls of static functions, which can then be inlined.
//!
//! ```text
//! call bpf_tail_call     =>    if w3 != 1 goto next
//! next: ...                    call second_program
//!                              exit
//!                              next: ...
//! ```
//!
//! An index that holds no program falls through, as before. This works on bytecode, ahead of all else, since
//! the verifier has to see the programs as one.

use std::collections::{BTreeMap, BTreeSet};

use xdpfit_bpf::{Code, Cond, Helper, Insn, MapId, Operand, Program, Reg, Slot, Width};
use xdpfit_verifier_sim::{self as verifier, Region, verify};

use super::change::{Changes, listed};
use crate::lower::emit::Emitted;
use crate::options::Options;

/// A program with those that it tail-calls as its functions.
pub(crate) struct Linked {
    pub(crate) program: Program,
    /// The slot of the input that each stands for. For another program's, that is the first tail call.
    origins: Vec<Slot>,
    changes: Changes,
}

/// The programs that a tail call can enter, by their indices.
type Callees<'a> = BTreeMap<u32, &'a Program>;

/// The program as it is, unless each array that it tail-calls through is known, and no call leads back.
pub(crate) fn link(input: &Program, options: &Options) -> Linked {
    let mut linker = Linker {
        options,
        program: input.clone(),
        origins: Vec::new(),
        starts: BTreeMap::new(),
        arrays: BTreeSet::new(),
    };
    (linker.program.code, linker.program.functions, linker.program.lines) = Default::default();
    let first_call = input.code.iter().find(|&(_, insn)| is_tail_call(insn)).map(|(slot, _)| slot);
    let Some(first_call) =
        first_call.filter(|&call| options.port && linker.append(input, call, &mut Vec::new()).is_some())
    else {
        let Emitted { program, origins } = Emitted::unchanged(input);
        return Linked { program, origins, changes: Changes::default() };
    };
    let mut changes = Changes::default();
    for map in linker.arrays {
        let names = BTreeSet::from_iter(options.tail_calls[&map].values().map(|callee| &*callee.name));
        let (caller, array) = (&input.name, &input.maps[map.index()].name);
        let meaning = match names.is_empty() {
            true => format!("the tail calls of `{caller}` through `{array}` always fail"),
            false => format!("`{caller}` calls {} directly, whatever `{array}` holds", listed(names)),
        };
        changes.exact(meaning, input.line_at(first_call));
    }
    Linked { program: linker.program, origins: linker.origins, changes }
}

fn is_tail_call(insn: Insn) -> bool {
    insn == Insn::CallHelper { helper: Helper::TAIL_CALL }
}

impl Linked {
    /// Refers a rewrite of the linked program back to the input.
    pub(crate) fn finish(&self, emitted: &mut Emitted, changes: &mut Changes) {
        emitted.origins.iter_mut().for_each(|origin| *origin = self.origins[origin.index()]);
        self.tell(changes);
    }

    pub(crate) fn tell(&self, changes: &mut Changes) {
        changes.0.extend(self.changes.0.iter().cloned());
    }
}

struct Linker<'a> {
    options: &'a Options,
    program: Program,
    origins: Vec<Slot>,
    /// Where each program starts that has been appended.
    starts: BTreeMap<&'a str, Slot>,
    arrays: BTreeSet<MapId>,
}

impl<'a> Linker<'a> {
    /// What each tail call of `program` can enter.
    fn callees(&mut self, program: &Program) -> Option<BTreeMap<Slot, Callees<'a>>> {
        let facts = verify(program, &verifier::Options::default()).ok()?;
        let mut calls = BTreeMap::new();
        for (slot, _) in program.code.iter().filter(|&(_, insn)| is_tail_call(insn)) {
            let Some(facts_here) = facts.joined(slot) else { continue };
            let Region::Map(array) = facts_here.target(Reg::R2)?.region else { return None };
            let index = verifier::Ranges::new(program, &facts).before(slot, Reg::R3).as_constant();
            let held = self.options.tail_calls.get(&array)?.iter().map(|(&index, callee)| (index, callee));
            calls.insert(
                slot,
                held.filter(|&(held, _)| index.is_none_or(|index| index as u32 == held)).collect(),
            );
            self.arrays.insert(array);
        }
        Some(calls)
    }

    /// Appends a program, and then those that it calls. `callers` lead to it.
    fn append(&mut self, program: &'a Program, first_call: Slot, callers: &mut Vec<&'a str>) -> Option<Slot> {
        if callers.contains(&&*program.name)
            || program.kind != self.program.kind
            || !program.unresolved.is_empty()
        {
            return None;
        }
        if let Some(&start) = self.starts.get(&*program.name) {
            return Some(start);
        }
        let (start, callees) = (self.program.code.end(), self.callees(program)?);
        let calls = self.copy(program, &callees, if callers.is_empty() { None } else { Some(first_call) });
        self.starts.insert(&program.name, start);
        callers.push(&program.name);
        for (slot, callee) in calls {
            let target = self.append(callee, first_call, callers)?;
            self.program.code.replace(slot, Insn::Call { target });
        }
        callers.pop();
        Some(start)
    }

    /// Copies a program's code with its tail calls spelled out. Returns the calls, which have no targets yet.
    fn copy(
        &mut self,
        program: &Program,
        callees: &BTreeMap<Slot, Callees<'a>>,
        origin: Option<Slot>,
    ) -> Vec<(Slot, &'a Program)> {
        let length = |slot: Slot| callees.get(&slot).map_or(1, |callees| 3 * callees.len() as u32 + 1);
        let new_slots = (0..=program.code.end().0).scan(self.program.code.end().0, |next, slot| {
            Some(Slot(std::mem::replace(next, *next + length(Slot(slot)))))
        });
        let new_slots = Vec::from_iter(new_slots);
        let moved = |slot: Slot| new_slots[slot.index()];

        let mut calls = Vec::new();
        let code: &mut Code = &mut self.program.code;
        for (slot, mut insn) in program.code.iter() {
            for (&index, &callee) in callees.get(&slot).into_iter().flatten() {
                let (right, target) = (Operand::Imm(index as i32), Slot(code.end().0 + 3));
                code.push(Insn::Branch { width: Width::W32, cond: Cond::Ne, left: Reg::R3, right, target });
                calls.push((code.push(Insn::Exit), callee));
                code.push(Insn::Exit);
            }
            insn.target_mut().into_iter().for_each(|target| *target = moved(*target));
            // A tail call that fails has no effect.
            code.push(if callees.contains_key(&slot) {
                Insn::Jump { target: Slot(code.end().0 + 1), long: false }
            } else {
                insn
            });
            self.origins.resize(code.len(), origin.unwrap_or(slot));
        }
        self.program.lines.extend(program.lines.iter().map(|(&slot, line)| (moved(slot), line.clone())));
        for mut function in program.functions.iter().cloned() {
            function.slots = moved(function.slots.start)..moved(function.slots.end);
            self.program.functions.push(function);
        }
        calls
    }
}
