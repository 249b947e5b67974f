//! R10 as an operand.
//!
//! The card has no register for R10. The driver works its value out for a 64-bit move, and anywhere else
//! reads scratch registers instead. Such junk does no harm while it only addresses known places in the
//! current frame, since the driver then ignores the pointer. So it is followed to see where else it goes.

use xdpfit_bpf::{AluOp, Insn, Operand, Reg, Size, Slot, Width};
use xdpfit_verifier_sim::Region;

use super::{Findings, Rule};
use crate::cost::key_is_at_frame_base;
use crate::flow::{Flow, Tracker};
use crate::plan::Plan;

pub(crate) fn check(plan: &Plan<'_>, flow: &Flow<'_>, findings: &mut Findings) {
    let mut tracker = flow.tracker();
    for (slot, insn) in plan.live() {
        let reads_junk = match insn {
            Insn::Alu { width: Width::W64, op: AluOp::Mov, .. } | Insn::Load { .. } | Insn::Atomic { .. } => {
                false
            }
            Insn::Store { src, .. } => src == Operand::Reg(Reg::R10),
            _ => insn.uses().any(|reg| reg == Reg::R10),
        };
        if reads_junk && junk_matters(plan, flow, &mut tracker, slot) {
            findings.at(
                slot,
                Rule::FramePointerOperand,
                "the driver reads a scratch register in place of `r10` here",
            );
        }
    }
}

fn junk_matters(plan: &Plan<'_>, flow: &Flow<'_>, tracker: &mut Tracker<'_>, source: Slot) -> bool {
    let mut readers = vec![(source, Reg::R10)];
    while let Some((slot, reg)) = readers.pop() {
        let insn = plan.program.code[slot];
        let is_fixed = plan
            .seen
            .access(slot)
            .is_some_and(|access| access.is_stack() && !access.moves && !access.in_caller);
        let spreads_to = match insn {
            Insn::Alu { .. } | Insn::Neg { .. } | Insn::MovSx { .. } | Insn::Swap { .. } => vec![slot],
            Insn::Store { size: Size::Double, offset, src, .. } if is_fixed && src == Operand::Reg(reg) => {
                let spilled = stack_place(plan, slot, offset);
                let is_fill = |&(slot, insn): &(Slot, Insn)| matches!(insn, Insn::Load { offset, .. } if stack_place(plan, slot, offset) == spilled);
                plan.live().filter(is_fill).map(|(fill, _)| fill).collect()
            }
            Insn::Store { src, .. } if is_fixed && src != Operand::Reg(reg) => continue,
            Insn::Load { .. } if is_fixed => continue,
            Insn::CallHelper { .. } if reg == Reg::R2 && key_is_at_frame_base(plan, slot) => continue,
            _ => return true,
        };
        for definition in spreads_to {
            let Some(reg) = plan.program.code[definition].defines() else { continue };
            let found = tracker.follow(definition, reg).into_iter().filter(|&slot| flow.reads(slot, reg));
            readers.extend(found.map(|slot| (slot, reg)));
        }
    }
    false
}

/// The function whose frame an access is in, and the 8-byte slot there.
fn stack_place(plan: &Plan<'_>, slot: Slot, offset: i16) -> Option<(Slot, i64)> {
    let pointer = plan.seen.access(slot)?.pointer;
    let Region::Stack { function, .. } = pointer.region else { return None };
    Some((function, (pointer.min_offset() + i64::from(offset)).div_euclid(8)))
}
