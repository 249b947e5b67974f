//! Which instructions the driver translates alone, together with others, or not at all.
//!
//! The kernel first removes what it never visited, and the jumps that this makes pointless. The driver then
//! drops three idioms of classic BPF, merges runs of copies, and groups packet loads. It does so on the
//! program as it was loaded: a removed instruction still separates its neighbours, and the target of a
//! removed jump still counts as one.

mod copies;
mod packet_reads;

use xdpfit_bpf::{AluOp, Insn, Operand, Program, Reg, Size, Slot, Width};
use xdpfit_verifier_sim::Facts;

pub(crate) use copies::Copy;
pub(crate) use packet_reads::PacketRead;

use crate::frames::{self, Frame};
use crate::observe::Observations;

/// `r6 = r1`, which the driver drops at the start of a program.
pub const SAVE_CONTEXT: Insn =
    Insn::Alu { width: Width::W64, op: AluOp::Mov, dst: Reg::R6, src: Operand::Reg(Reg::R1) };

/// What becomes of one instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// The kernel removes it.
    Removed,
    /// The driver drops it, or has merged it into an earlier one.
    Dropped,
    /// It is translated by itself.
    Alone,
    /// It is the first load of a merged copy, and gets the code for all of it.
    Copy(Copy),
    /// It is a packet load that takes its bytes from a shared read.
    Cached(PacketRead),
}

/// How the driver will translate a verified program.
pub(crate) struct Plan<'a> {
    pub(crate) program: &'a Program,
    pub(crate) seen: &'a Observations,
    pub(crate) frames: Vec<Frame>,
    roles: Vec<Role>,
    is_target: Vec<bool>,
}

impl<'a> Plan<'a> {
    pub(crate) fn new(program: &'a Program, facts: &Facts, seen: &'a Observations) -> Self {
        let mut plan = Self {
            program,
            seen,
            frames: frames::lay_out(program, facts),
            roles: vec![Role::Removed; program.code.len()],
            is_target: vec![false; program.code.len()],
        };
        for target in program.code.iter().filter_map(|(_, insn)| insn.target()) {
            plan.is_target[target.index()] = true;
        }
        plan.keep_live_code();
        plan.drop_classic_idioms();
        copies::merge(&mut plan);
        packet_reads::group(&mut plan);
        plan
    }

    pub(crate) fn role(&self, slot: Slot) -> Role {
        self.roles[slot.index()]
    }

    /// The frame of the function that holds `slot`.
    pub(crate) fn frame(&self, slot: Slot) -> Frame {
        self.frames[self.program.function_index(slot)]
    }

    /// Every instruction that the kernel does not remove.
    pub(crate) fn live(&self) -> impl Iterator<Item = (Slot, Insn)> {
        self.program.code.iter().filter(|&(slot, _)| self.role(slot) != Role::Removed)
    }

    /// The distance in bytes from the base of the current frame to `offset` past the stack pointer that the
    /// instruction at `slot` uses. For a caller's stack it is wrong, and may be negative.
    pub(crate) fn frame_offset(&self, slot: Slot, offset: i16) -> Option<i64> {
        let access = self.seen.access(slot).filter(|access| access.is_stack())?;
        Some(i64::from(self.frame(slot).depth) + access.pointer.min_offset() + i64::from(offset))
    }

    /// The leading `r6 = r1`, which saves a context pointer that the card does not have.
    pub(crate) fn leading_context_move(&self) -> Option<Slot> {
        let clears_register = |insn| matches!(insn, Insn::Alu { width: Width::W64, op: AluOp::Xor, dst, src } if src == Operand::Reg(dst));
        let (slot, insn) = self.program.code.iter().find(|&(_, insn)| !clears_register(insn))?;
        (insn == SAVE_CONTEXT).then_some(slot)
    }

    /// The instruction at `slot`, unless a jump can land on it.
    fn unlabelled(&self, slot: Slot) -> Option<Insn> {
        self.program.code.get(slot).filter(|_| !self.is_target[slot.index()])
    }

    fn set_role(&mut self, slot: Slot, role: Role) {
        self.roles[slot.index()] = role;
    }

    /// A conditional jump that has one visited successor becomes a `goto`, which the kernel removes if it
    /// then skips nothing. If it stays, the driver still translates the comparison.
    fn keep_live_code(&mut self) {
        let seen = self.seen;
        let is_visited = |slot| seen.get(slot).is_some();
        let mut visited = self.program.code.iter().filter(|&(slot, _)| is_visited(slot)).peekable();
        while let Some((slot, insn)) = visited.next() {
            let goes_to = match insn {
                Insn::Jump { target, .. } => Some(target),
                Insn::Branch { target, .. } if !is_visited(slot.after(insn)) => Some(target),
                Insn::Branch { target, .. } if !is_visited(target) => Some(slot.after(insn)),
                _ => None,
            };
            if goes_to.is_none() || goes_to != visited.peek().map(|&(next, _)| next) {
                self.set_role(slot, Role::Alone);
            }
        }
    }

    /// Besides the leading move, these are a mask or a pair of shifts after a legacy packet load.
    fn drop_classic_idioms(&mut self) {
        let on_r0 = |op, imm| Some(Insn::Alu { width: Width::W64, op, dst: Reg::R0, src: Operand::Imm(imm) });
        let shifts = [on_r0(AluOp::Lsh, 32), on_r0(AluOp::Rsh, 32)];
        let mut dropped = Vec::from_iter(self.leading_context_move());
        for (slot, insn) in self.live() {
            let Insn::LoadPacket { size, .. } = insn else { continue };
            let following = [Slot(slot.0 + 1), Slot(slot.0 + 2)];
            let [first, second] = following.map(|slot| self.unlabelled(slot));
            if first == on_r0(AluOp::And, size.truncate(u64::MAX) as i32) {
                dropped.push(following[0]);
            } else if size == Size::Word && ([first, second] == shifts || [second, first] == shifts) {
                dropped.extend(following);
            }
        }
        for slot in dropped {
            self.set_role(slot, Role::Dropped);
        }
    }
}
