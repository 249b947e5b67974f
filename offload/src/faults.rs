//! What earlier attempts got wrong, which each stage consults to decide what to fix.

use std::collections::BTreeSet;

use xdpfit_bpf::{Insn, Program, Slot};

use crate::Rule;

/// The faults of a function that go once it shares its caller's frame, or has a copy for each call.
const FIXED_BY_INLINING: [Rule; 8] = [
    Rule::CallerFrameByte,
    Rule::CallerFrameKey,
    Rule::CallerFrameLane,
    Rule::VariableStackOffset,
    Rule::MixedStackAlignment,
    Rule::ArgumentMisplaced,
    Rule::MixedPointers,
    Rule::TcAction,
];

/// The faults of an access to the stack that go once the verifier knows its offset on each path.
pub(crate) const FIXED_BY_CASES: [Rule; 3] =
    [Rule::VariableStackOffset, Rule::MixedStackAlignment, Rule::ArgumentMisplaced];

/// Broken rules, each with the instruction of the input that led to it. Those of the whole program are at 0.
#[derive(Clone, Debug, Default)]
pub(crate) struct Faults(BTreeSet<(Slot, Rule)>);

impl Faults {
    pub(crate) fn add(&mut self, origin: Slot, rule: Rule) {
        self.0.insert((origin, rule));
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn any_at(&self, origin: Slot, rules: &[Rule]) -> bool {
        rules.iter().any(|&rule| self.0.contains(&(origin, rule)))
    }

    /// Whether the function at `start` must be inlined, for its own sake or that of one that it calls.
    pub(crate) fn needs_inlining(&self, program: &Program, start: Slot) -> bool {
        let (mut pending, mut seen) = (vec![start], BTreeSet::new());
        while let Some(start) = pending.pop() {
            for (slot, insn) in program.code.range(program.function_at(start).slots.clone()) {
                match insn {
                    _ if self.any_at(slot, &FIXED_BY_INLINING) => return true,
                    Insn::Call { target } if seen.insert(target) => pending.push(target),
                    _ => {}
                }
            }
        }
        // The driver rounds each frame up to 64 bytes.
        self.any_at(Slot(0), &[Rule::StackSize])
    }
}
