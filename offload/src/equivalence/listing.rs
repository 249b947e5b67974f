//! A program and those that its tail calls can continue in, numbered as if they were one.

use xdpfit_bpf::{Insn, Interpreter, Program, Slot};

#[derive(Clone)]
pub(super) struct Listing<'a> {
    /// Each program, with the number of its first instruction. The one that a run starts in comes first.
    programs: Vec<(&'a Program, Slot)>,
    end: Slot,
}

impl<'a> Listing<'a> {
    pub(super) fn new(first: &'a Program) -> Self {
        let mut listing = Self { programs: Vec::new(), end: Slot(0) };
        let mut pending = vec![first];
        while let Some(program) = pending.pop() {
            if listing.programs.iter().all(|(known, _)| known.name != program.name) {
                listing.programs.push((program, listing.end));
                listing.end.0 += program.code.end().0;
                let maps = program.used_maps().into_iter().filter_map(|map| first.maps.get(map.index()));
                pending.extend(
                    maps.flat_map(|def| def.values.values()).filter_map(|name| first.tail_callee(name)),
                );
            }
        }
        listing
    }

    pub(super) fn first(&self) -> &'a Program {
        self.programs[0].0
    }

    pub(super) fn len(&self) -> usize {
        self.end.index()
    }

    pub(super) fn programs(&self) -> impl Iterator<Item = (&'a Program, Slot)> {
        self.programs.iter().copied()
    }

    /// The number of the instruction that `machine` runs next.
    #[inline]
    pub(super) fn position(&self, machine: &Interpreter<'_>) -> Slot {
        let running = self.programs.iter().find(|&&(program, _)| std::ptr::eq(program, machine.program()));
        Slot(running.map_or(0, |(_, start)| start.0) + machine.slot().0)
    }

    /// The program that has the instruction with this number, and its slot there.
    pub(super) fn locate(&self, position: Slot) -> (&'a Program, Slot) {
        let (program, start) =
            self.programs[self.programs.partition_point(|&(_, start)| start <= position) - 1];
        (program, Slot(position.0 - start.0))
    }

    /// The number of the instruction after that at `position` or, if that is a branch that `jumps`, its target.
    pub(super) fn successor(&self, position: Slot, jumps: bool) -> Slot {
        let (program, slot) = self.locate(position);
        let next = match program.code[slot] {
            Insn::Branch { target, .. } if jumps => target,
            insn => slot.after(insn),
        };
        Slot((position.0 - slot.0).wrapping_add(next.0))
    }
}
