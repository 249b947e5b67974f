//! Where control and values can go in a verified program.
//!
//! Several of the driver's faults only matter if a wrong register is used later. These searches answer that
//! over the jumps that the verifier found possible. A return goes to every call of its function.

use std::collections::HashSet;

use xdpfit_bpf::{Insn, Program, Reg, Slot};
use xdpfit_verifier_sim::Facts;

pub(crate) struct Flow<'a> {
    program: &'a Program,
    facts: &'a Facts,
    /// For each function, the slots after the calls to it.
    returns: Vec<Vec<Slot>>,
}

impl<'a> Flow<'a> {
    pub(crate) fn new(program: &'a Program, facts: &'a Facts) -> Self {
        let mut returns = vec![Vec::new(); program.functions.len()];
        for (slot, insn) in program.code.iter().filter(|&(slot, _)| facts.joined(slot).is_some()) {
            if let Insn::Call { target } = insn {
                returns[program.function_index(target)].push(slot.after(insn));
            }
        }
        Self { program, facts, returns }
    }

    /// The instructions that can run directly after the one at `slot`.
    fn successors(&self, slot: Slot) -> Vec<Slot> {
        let Some(facts) = self.facts.joined(slot) else { return Vec::new() };
        let insn = self.program.code[slot];
        match insn {
            Insn::Exit => self.returns[self.program.function_index(slot)].clone(),
            Insn::Jump { target, .. } | Insn::Call { target } => vec![target],
            Insn::Branch { target, .. } => {
                let ways =
                    [facts.may_jump().then_some(target), facts.may_fall_through().then(|| slot.after(insn))];
                ways.into_iter().flatten().collect()
            }
            _ => vec![slot.after(insn)],
        }
    }

    /// Whether the instruction at `slot` can run twice for one packet.
    pub(crate) fn can_repeat(&self, slot: Slot) -> bool {
        let successors = (0..self.program.code.end().0)
            .map(|slot| self.successors(Slot(slot)).into_iter().map(Slot::index));
        xdpfit_flow::Flow::new(successors).is_in_cycle(slot.index())
    }

    /// Whether the instruction at `slot` reads `reg`. Calls and returns only carry a value along.
    pub(crate) fn reads(&self, slot: Slot, reg: Reg) -> bool {
        match self.program.code[slot] {
            Insn::CallHelper { helper } => helper.arguments().contains(&reg),
            Insn::Exit => reg == Reg::R0 && self.program.function_index(slot) == 0,
            insn => insn.uses().any(|used| used == reg),
        }
    }

    pub(crate) fn tracker(&self) -> Tracker<'_> {
        Tracker { flow: self, reached: HashSet::new() }
    }
}

/// Follows values through the program, over each instruction at most once for each register.
pub(crate) struct Tracker<'a> {
    flow: &'a Flow<'a>,
    reached: HashSet<(Slot, Reg)>,
}

impl Tracker<'_> {
    /// The instructions that find in `reg` what it holds after `slot`, less those given before.
    pub(crate) fn follow(&mut self, slot: Slot, reg: Reg) -> Vec<Slot> {
        let (mut pending, mut found) = (self.flow.successors(slot), Vec::new());
        while let Some(slot) = pending.pop() {
            if !self.reached.insert((slot, reg)) {
                continue;
            }
            found.push(slot);
            match self.flow.program.code[slot] {
                insn @ Insn::Call { .. } if Reg::CALLEE_SAVED.contains(&reg) => {
                    pending.push(slot.after(insn))
                }
                Insn::Call { target } if reg != Reg::R0 => pending.push(target),
                Insn::Exit if reg != Reg::R0 => {}
                insn if insn.defines() == Some(reg) => {}
                insn if insn.clobbers_arguments() && Reg::ARGUMENTS.contains(&reg) => {}
                _ => pending.extend(self.flow.successors(slot)),
            }
        }
        found
    }
}
