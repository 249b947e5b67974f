//! How many issue cycles the driver's code spends on each instruction.
//!
//! Most instructions run each of their [words](crate::cost) once. To that come the cycles that a taken branch or
//! a wait for memory loses, since the driver fills few defer slots. A few sequences have branches of their own, and
//! what they take depends on their operands.

use xdpfit_bpf::{
    AluOp, Cond, Fault, Helper, Insn, Interpreter, Operand, Program, ProgramKind, Reg, Slot, Width,
};
use xdpfit_nfp::Profile;
use xdpfit_nfp::rate::Work;
use xdpfit_verifier_sim::{Kernel, Options, verify_observed};
use xdpfit_world::World;

use crate::cost::{self, ABORT_EXIT, ENTRY, SAVE_AND_RESTORE, TC_EXIT, XDP_EXIT, halves, wide_operand};
use crate::observe::{Observations, is_map_helper};
use crate::plan::{Plan, Role};
use crate::strategy::{Addend, Shift};

/// The cycles that are lost, with no defer slot filled, to a conditional branch that is taken,
const TAKEN: u32 = 3;
/// to an unconditional branch or a wait for memory,
const JUMP: u32 = 2;
const WAIT: u32 = 2;
/// and to a jump through a register.
const RETURN: u32 = 4;
/// The routine that saves R6 to R9, or the one that restores them. Each fills three slots of its return.
const ROUTINE: u32 = SAVE_AND_RESTORE / 2 + RETURN - 3;
/// A test of two words that fails, and the two that then give an error.
const FAILED_TEST: u32 = 2 + TAKEN + 2;

/// The cycles of the driver's code for a program.
#[derive(Clone, Debug)]
pub struct DriverCycles {
    by_slot: Vec<Timing>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Timing {
    /// What the instruction takes at most, if it does not jump.
    work: Work,
    shortcut: Shortcut,
}

/// Where some operands take fewer cycles than the most.
#[derive(Clone, Copy, Debug, Default)]
enum Shortcut {
    #[default]
    None,
    /// A conditional jump that loses cycles when it goes to `target`. If it tests the halves one after the other,
    /// the first may spare it the words of the second.
    Branch {
        target: Slot,
        second_half: u32,
    },
    /// A 64-bit shift to the right by less than 32 takes one cycle less than by more.
    ShiftRight(Reg),
    /// The exit code, which is shorter for a verdict above this.
    Exit {
        greatest: u32,
        saved: u32,
    },
    AdjustHead,
    AdjustTail,
}

impl DriverCycles {
    /// The cycles of a program that Linux 6.12 verifies. Instructions that the driver refuses count as nothing.
    pub fn new(program: &Program, profile: &Profile) -> Option<Self> {
        let mut seen = Observations::new(program);
        let facts = verify_observed(program, &Options::for_kernel(Kernel::Linux6_12), &mut |visit| {
            seen.record(program.code[visit.slot()], visit, profile);
        });
        let facts = facts.ok()?;
        let plan = Plan::new(program, &facts, &seen);
        let mut by_slot = vec![Timing::default(); program.code.len()];
        for (slot, insn) in plan.live().filter(|&(slot, _)| plan.role(slot) != Role::Dropped) {
            let words = cost::words(&plan, slot, insn, facts.kernel_marks().contains(&slot));
            by_slot[slot.index()] = timing(&plan, slot, insn, words);
        }
        Some(Self { by_slot })
    }

    /// The most that the instruction at `slot` can take, if the one at `next` follows it.
    pub fn most(&self, slot: Slot, next: Option<Slot>) -> Work {
        let Timing { mut work, shortcut } = self.by_slot[slot.index()];
        if matches!(shortcut, Shortcut::Branch { target, .. } if next == Some(target)) {
            work.cycles += u64::from(TAKEN);
        }
        work
    }

    /// Interprets `program`, for which this was made, on the world's packet. `observer` is told what each
    /// instruction takes, and the sum is returned.
    pub fn run(
        &self,
        program: &Program,
        world: &mut World,
        mut observer: impl FnMut(Slot, Work),
    ) -> Result<Work, Fault> {
        let (mut interpreter, mut total) = (Interpreter::new(program, world), Work::default());
        loop {
            let slot = interpreter.slot();
            let before = Reg::ALL.map(|reg| interpreter.reg(reg));
            let has_ended = interpreter.step()?.is_some();
            let Timing { mut work, shortcut } = self.by_slot[slot.index()];
            work.cycles = shortcut.cycles(work.cycles, program.code[slot], &before, interpreter.reg(Reg::R0));
            observer(slot, work);
            total += work;
            if has_ended {
                return Ok(total);
            }
        }
    }
}

impl Shortcut {
    /// What `insn` took, given its `usual` cycles, the registers before it, and R0 after it.
    fn cycles(self, usual: u64, insn: Insn, before: &[u64; 11], result: u64) -> u64 {
        let delta = before[Reg::R2.index()] as i32;
        match (self, insn) {
            (Self::Branch { second_half, .. }, Insn::Branch { width, cond, left, right, .. }) => {
                let left = before[left.index()];
                let right = match right {
                    Operand::Reg(reg) => before[reg.index()],
                    Operand::Imm(imm) => imm as u64,
                };
                match (cond.holds(width, left, right), cond.holds(Width::W32, left, right)) {
                    (false, _) => usual,
                    (true, false) => usual + u64::from(TAKEN),
                    (true, true) => usual + u64::from(TAKEN) - u64::from(second_half),
                }
            }
            (Self::ShiftRight(amount), _) if before[amount.index()] & 32 == 0 => usual - 1,
            (Self::Exit { greatest, saved }, _) if result as u32 > greatest => usual - u64::from(saved),
            // The first test is for room in front of the packet, and the last for its length.
            (Self::AdjustHead, _) if result != 0 && delta < 0 => u64::from(1 + FAILED_TEST),
            (Self::AdjustHead, _) if result != 0 => usual - 1,
            (Self::AdjustTail, _) if delta >= 0 => u64::from(FAILED_TEST),
            _ => usual,
        }
    }
}

fn timing(plan: &Plan<'_>, slot: Slot, insn: Insn, words: u32) -> Timing {
    let (cycles, shortcut) = match insn {
        Insn::Load { .. } | Insn::Store { .. } | Insn::LoadPacket { .. } => {
            (words + WAIT * commands(plan, slot, insn), Shortcut::None)
        }
        Insn::Atomic { width, .. } => {
            (atomic_add(width, Addend::of(plan.seen[slot].src), words), Shortcut::None)
        }
        Insn::Alu { width: Width::W64, op, src: Operand::Reg(amount), .. }
            if op.is_shift() && Shift::by(plan.seen[slot].src) == Shift::Either =>
        {
            // The test of the amount, a taken branch, and the three words of a long shift.
            let shortcut = if op == AluOp::Lsh { Shortcut::None } else { Shortcut::ShiftRight(amount) };
            (1 + TAKEN + 3, shortcut)
        }
        Insn::Jump { .. } => (words + JUMP, Shortcut::None),
        Insn::Branch { width, cond, right, target, .. } => {
            (words, Shortcut::Branch { target, second_half: second_half(width, cond, right) })
        }
        // The callee's first word stores its return address.
        Insn::Call { target } if plan.frame(target).saves_registers => (words + ROUTINE + 1, Shortcut::None),
        Insn::Call { .. } => (words + JUMP - 1 + 1, Shortcut::None),
        // The two words that give an error are skipped.
        Insn::CallHelper { helper: Helper::XDP_ADJUST_HEAD }
            if plan.seen.unchecked_head_move() != Some(slot) =>
        {
            (words - 2, Shortcut::AdjustHead)
        }
        Insn::CallHelper { helper: Helper::XDP_ADJUST_TAIL } => (words - 2, Shortcut::AdjustTail),
        Insn::Exit => exit(plan, slot, words),
        _ => (words, Shortcut::None),
    };

    let mut work = Work::of_cycles(cycles.into());
    match insn {
        Insn::CallHelper { helper } if is_map_helper(helper) || helper == Helper::PERF_EVENT_OUTPUT => {
            work.helper_calls = 1
        }
        Insn::Load { .. } if plan.seen.access(slot).is_some_and(|access| access.is_map_value()) => {
            work.map_reads = 1
        }
        Insn::Atomic { .. } => work.atomic_adds = 1,
        _ => {}
    }
    Timing { work, shortcut }
}

/// How many memory commands an access sends and waits for.
fn commands(plan: &Plan<'_>, slot: Slot, insn: Insn) -> u32 {
    match plan.role(slot) {
        Role::Cached(read) => u32::from(read.leader == slot),
        // A read, a write, and another for the odd bytes of a long copy.
        Role::Copy(copy) => 2 + u32::from(copy.bytes() > 32 && !copy.bytes().is_multiple_of(4)),
        _ if matches!(insn, Insn::LoadPacket { .. }) => 1,
        _ => u32::from(
            plan.seen.access(slot).is_some_and(|access| access.is_packet() || access.is_map_value()),
        ),
    }
}

/// A long add fills its defer slots with the addend's halves.
fn atomic_add(width: Width, addend: Addend, words: u32) -> u32 {
    let halves = halves(width.size());
    match addend {
        Addend::Short => words,
        Addend::Long => words + WAIT - halves,
        // The way to the short form ends with a jump over the long one, and the two ways come out equal.
        Addend::Either => words - (halves + 1) + JUMP,
    }
}

/// The words that test the high half, if the low half has a branch of its own.
fn second_half(width: Width, cond: Cond, right: Operand) -> u32 {
    match (width, cond, right) {
        (Width::W64, Cond::Ne | Cond::Set, Operand::Reg(_)) => 2,
        (Width::W64, Cond::Ne, Operand::Imm(imm)) if imm != 0 => wide_operand((imm >> 31) as u32) + 2,
        _ => 0,
    }
}

fn exit(plan: &Plan<'_>, slot: Slot, words: u32) -> (u32, Shortcut) {
    if plan.program.function_index(slot) != 0 {
        let leaving = if plan.frame(slot).saves_registers { JUMP - 1 + ROUTINE } else { RETURN };
        return (words + leaving, Shortcut::None);
    }
    let (greatest, exit_code) =
        if plan.program.kind == ProgramKind::Xdp { (3, XDP_EXIT) } else { (7, TC_EXIT) };
    let aborting = 2 + TAKEN + ABORT_EXIT;
    // The entry code runs once as well, and is charged here.
    (ENTRY + words + JUMP + exit_code, Shortcut::Exit { greatest, saved: exit_code - aborting })
}
