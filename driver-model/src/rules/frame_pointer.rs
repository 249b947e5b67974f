//! R10 as an operand.
//!
//! The card has no register for R10. The driver works its value out for a 64-bit move, and anywhere else
//! reads scratch registers instead. Such junk does no harm while it only addresses known places in the
//! current frame, since the driver then ignores the pointer. So it is followed to see where else it goes.

use std::collections::HashMap;

use xdpfit_bpf::{AluOp, Insn, Operand, Reg, Slot, Width};
use xdpfit_verifier_sim::Region;

use super::{Findings, Rule};
use crate::cost::key_is_at_frame_base;
use crate::flow::{Flow, Tracker};
use crate::plan::Plan;

pub(crate) fn check(plan: &Plan<'_>, flow: &Flow<'_>, findings: &mut Findings) {
    let reads_junk = |&(_, insn): &(Slot, Insn)| match insn {
        Insn::Alu { width: Width::W64, op: AluOp::Mov, .. } | Insn::Load { .. } | Insn::Atomic { .. } => {
            false
        }
        Insn::Store { src, .. } => src == Operand::Reg(Reg::R10),
        _ => insn.uses().any(|reg| reg == Reg::R10),
    };
    let mut search = None;
    for (slot, _) in plan.live().filter(reads_junk) {
        if search.get_or_insert_with(|| Search::new(plan, flow)).junk_matters(slot) {
            findings.at(
                slot,
                Rule::FramePointerOperand,
                "the driver reads a scratch register in place of `r10` here",
            );
        }
    }
}

/// No place is searched twice, so of several sources of junk that meet, only the first is reported.
struct Search<'a> {
    plan: &'a Plan<'a>,
    flow: &'a Flow<'a>,
    tracker: Tracker<'a>,
    /// The loads from each stack slot that junk has not reached yet.
    fills: HashMap<Option<(Slot, i64)>, Vec<Slot>>,
}

impl<'a> Search<'a> {
    fn new(plan: &'a Plan<'a>, flow: &'a Flow<'a>) -> Self {
        let mut fills = HashMap::<_, Vec<_>>::new();
        for (slot, insn) in plan.live() {
            if let Insn::Load { offset, .. } = insn {
                fills.entry(stack_place(plan, slot, offset)).or_default().push(slot);
            }
        }
        Self { plan, flow, tracker: flow.tracker(), fills }
    }

    fn junk_matters(&mut self, source: Slot) -> bool {
        let plan = self.plan;
        let mut readers = vec![(source, Reg::R10)];
        while let Some((slot, reg)) = readers.pop() {
            let is_fixed = plan
                .seen
                .access(slot)
                .is_some_and(|access| access.is_stack() && !access.moves && !access.in_caller);
            let spreads_to = match plan.program.code[slot] {
                Insn::Alu { .. } | Insn::Neg { .. } | Insn::MovSx { .. } | Insn::Swap { .. } => vec![slot],
                Insn::Store { offset, src, .. } if is_fixed && src == Operand::Reg(reg) => {
                    self.fills.remove(&stack_place(plan, slot, offset)).unwrap_or_default()
                }
                Insn::Load { .. } | Insn::Store { .. } if is_fixed => continue,
                Insn::CallHelper { .. } if reg == Reg::R2 && key_is_at_frame_base(plan, slot) => continue,
                _ => return true,
            };
            for definition in spreads_to {
                let Some(reg) = plan.program.code[definition].defines() else { continue };
                let found = self.tracker.follow(definition, reg).into_iter();
                readers.extend(found.filter(|&slot| self.flow.reads(slot, reg)).map(|slot| (slot, reg)));
            }
        }
        false
    }
}

/// The function whose frame an access is in, and the 8-byte slot there.
fn stack_place(plan: &Plan<'_>, slot: Slot, offset: i16) -> Option<(Slot, i64)> {
    let pointer = plan.seen.access(slot)?.pointer;
    let Region::Stack { function, .. } = pointer.region else { return None };
    Some((function, (pointer.min_offset() + i64::from(offset)).div_euclid(8)))
}
