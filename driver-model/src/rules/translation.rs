//! What passes verification, and then makes the driver's translator fail or crash.

use xdpfit_bpf::{AluOp, Insn, Size, Slot};

use super::{Findings, Rule};
use crate::plan::Plan;
use crate::strategy::Shift;

pub(crate) fn check(plan: &Plan<'_>, findings: &mut Findings) {
    let dropped_move = plan.leading_context_move();
    for (slot, insn) in plan.live() {
        match insn {
            Insn::Alu { width, op, src, .. } if op.is_shift() => {
                if let Shift::Constant(amount) = Shift::by(plan.seen[slot].operand(src))
                    && u32::from(amount) >= width.bits()
                {
                    let message =
                        format_args!("the driver cannot encode a {}-bit shift by {amount}", width.bits());
                    findings.at(slot, Rule::ShiftOutOfRange, message);
                }
            }
            Insn::Alu { op: AluOp::Div | AluOp::SDiv, src, .. } if plan.seen[slot].operand(src).max == 0 => {
                findings.at(
                    slot,
                    Rule::ZeroDivisor,
                    "the driver divides by this zero itself, which crashes the kernel",
                );
            }
            Insn::Jump { target, .. } | Insn::Branch { target, .. } if Some(target) == dropped_move => {
                findings.at(
                    slot,
                    Rule::JumpToDroppedMove,
                    "this jumps to the leading `r6 = r1`, which the driver drops",
                );
            }
            Insn::Load { size: Size::Byte, offset, .. } | Insn::Store { size: Size::Byte, offset, .. }
                if matches!(far_lane(plan, slot, offset), Some(1 | 2)) =>
            {
                findings.at(
                    slot,
                    Rule::CallerFrameByte,
                    "the driver cannot reach this byte of a caller's stack",
                );
            }
            _ => {}
        }
    }

    if let Some(slot) = plan.final_copy() {
        findings.at(
            slot,
            Rule::FinalCopy,
            "a copy to the packet just before the last instruction crashes the kernel",
        );
    }
    if let Some((slot, Insn::Jump { long: true, .. })) = plan.program.code.iter().next_back() {
        findings.at(slot, Rule::FinalLongJump, "a `gotol` as the last instruction crashes the kernel");
    }
}

/// The position within its word of an access that is deeper in a caller's frame than the current frame is
/// deep. The driver gets a negative position for those.
pub(super) fn far_lane(plan: &Plan<'_>, slot: Slot, offset: i16) -> Option<i64> {
    plan.frame_offset(slot, offset).filter(|&offset| offset < 0).map(|offset| offset.rem_euclid(4))
}
