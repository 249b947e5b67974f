//! How many words the driver spends on each instruction.
//!
//! The driver is a template translator, so a count follows from the instruction, its [`Role`], what the
//! verifier saw of its operands, and one mark for zero-extension. The counts were read off the driver's
//! images; `docs/driver.md` has them as tables. An instruction that the driver refuses counts as nothing.

use xdpfit_bpf::{AluOp, Cond, Helper, Insn, Operand, ProgramKind, Reg, Size, Slot, Width};
use xdpfit_nfp::PADDING_WORDS;
use xdpfit_verifier_sim::{Facts, Region};

use crate::observe::{Seen, is_map_helper};
use crate::plan::{Copy, PacketRead, Plan, Role};
use crate::strategy::{Addend, Division, Shift, is_short_multiply};

/// Working out the packet's length, on entry.
pub(crate) const ENTRY: u32 = 2;
pub(crate) const ABORT_EXIT: u32 = 3;
pub(crate) const XDP_EXIT: u32 = 10;
pub(crate) const TC_EXIT: u32 = 15;
/// The routines that save and restore R6 to R9.
pub(crate) const SAVE_AND_RESTORE: u32 = 18;
/// The cycles between setting an index into local memory and using it.
const INDEX_WAIT: u32 = 3;
const LONG_MULTIPLY: u32 = 7;
const SHORT_MULTIPLY: u32 = 4;

/// The length of the driver's image.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DriverSize {
    /// Every word of the image, exit code and padding included.
    pub words: u32,
    /// The same when every 32-bit result is zero-extended, as before Linux 5.3.
    pub words_zext_all: u32,
    /// The words of the instruction in each slot. A merged copy counts at its first load, and a shared
    /// packet read at the first load that uses it.
    pub by_slot: Vec<u32>,
}

impl DriverSize {
    /// The words that belong to no instruction: entry and exit code, shared routines and padding.
    pub fn fixed_words(&self) -> u32 {
        self.words - self.by_slot.iter().sum::<u32>()
    }

    pub(crate) fn of(plan: &Plan<'_>, facts: &Facts) -> Self {
        let program = plan.program;
        let mut by_slot = vec![0; program.code.len()];
        let mut elided = 0;
        for (slot, insn) in plan.live() {
            let is_marked = facts.kernel_marks().contains(&slot);
            by_slot[slot.index()] = words(plan, slot, insn, is_marked);
            elided += words(plan, slot, insn, true) - by_slot[slot.index()];
        }
        // A subprogram stores its return address, even if the rest of it was removed.
        for function in &program.functions[1..] {
            by_slot[function.slots.start.index()] += 1;
        }

        let exit = if program.kind == ProgramKind::Xdp { XDP_EXIT } else { TC_EXIT };
        let routines =
            if plan.frames.iter().any(|frame| frame.saves_registers) { SAVE_AND_RESTORE } else { 0 };
        let words = ENTRY + by_slot.iter().sum::<u32>() + ABORT_EXIT + exit + routines + PADDING_WORDS as u32;
        Self { words, words_zext_all: words + elided, by_slot }
    }
}

/// Whether the instruction writes 32 bits or fewer, and clears the high half only if it is marked.
pub(crate) fn obeys_mark(plan: &Plan<'_>, slot: Slot, insn: Insn) -> bool {
    match insn {
        Insn::Alu { width, op, .. } => {
            width == Width::W32 && !matches!(op, AluOp::Mov | AluOp::Mul | AluOp::Div | AluOp::SDiv)
        }
        Insn::Neg { width, .. } => width == Width::W32,
        Insn::Load { size, .. } => {
            let from_context =
                plan.seen.access(slot).is_some_and(|access| access.pointer.region == Region::Context);
            size != Size::Double && !from_context && !matches!(plan.role(slot), Role::Copy(_))
        }
        Insn::LoadPacket { .. } => true,
        _ => false,
    }
}

pub(crate) fn words(plan: &Plan<'_>, slot: Slot, insn: Insn, is_marked: bool) -> u32 {
    let seen = &plan.seen[slot];
    let zero_extends = is_marked && obeys_mark(plan, slot, insn);
    let body = match (plan.role(slot), insn) {
        (Role::Removed | Role::Dropped, _) => return 0,
        (Role::Copy(copy), _) => merged_copy(copy, seen),
        (Role::Cached(read), Insn::Load { size, offset, .. }) => cached_load(slot, read, size, offset),
        (_, Insn::Alu { width: Width::W64, op: AluOp::Mov, src: Operand::Reg(Reg::R10), .. }) => {
            wide_operand(plan.frame(slot).depth) + 2
        }
        (_, Insn::Alu { width, op, src, .. }) => arithmetic(width, op, src, seen),
        (_, Insn::Neg { width, .. }) => halves(width.size()),
        (_, Insn::MovSx { .. } | Insn::LoadMap { .. }) => 2,
        (_, Insn::Swap { size: Size::Double, .. }) => 5,
        (_, Insn::Swap { .. }) => 3,
        (_, Insn::LoadImm64 { value, .. }) => {
            let (low, high) = (value as u32, (value >> 32) as u32);
            constant(low) + if high == low { 1 } else { constant(high) }
        }
        (_, Insn::Load { size, offset, .. }) => load(plan, slot, size, offset, zero_extends),
        (_, Insn::Store { size, offset, src: Operand::Reg(_), .. }) => store(plan, slot, size, offset),
        (_, Insn::Atomic { width, offset, .. }) => atomic_add(width, offset, seen),
        (_, Insn::LoadPacket { size, index, offset }) => legacy_load(size, index, offset),
        (_, Insn::Jump { .. }) => 1,
        (_, Insn::Branch { width, cond, right, .. }) => branch(width, cond, right),
        (_, Insn::Call { target }) => call(plan, slot, target),
        (_, Insn::CallHelper { helper }) => helper_call(plan, slot, helper),
        (_, Insn::Exit) => {
            if plan.program.function_index(slot) == 0 {
                1
            } else {
                2
            }
        }
        (
            _,
            Insn::Store { .. } | Insn::LoadMapValue { .. } | Insn::LoadFunction { .. } | Insn::Unknown { .. },
        ) => 0,
    };
    body + u32::from(zero_extends)
}

/// How many 32-bit registers a value of `size` takes.
pub(crate) fn halves(size: Size) -> u32 {
    size.bytes().div_ceil(4)
}

/// Loading a constant takes one word if it or its complement is 16 bits at a byte boundary.
fn constant(value: u32) -> u32 {
    let is_short = |value: u32| [0, 8, 16].into_iter().any(|shift| value & !(0xffff << shift) == 0);
    if is_short(value) || is_short(!value) { 1 } else { 2 }
}

/// The words that put `value` where an ALU instruction can use it: up to 255 fit in the instruction.
pub fn wide_operand(value: u32) -> u32 {
    if value <= 255 { 0 } else { constant(value) }
}

/// The same for the offset of a memory command, where up to 127 fit.
fn command_offset(offset: impl Into<i32>) -> u32 {
    match offset.into() {
        0..=127 => 0,
        other => constant(other as u32),
    }
}

/// The halves of a sign-extended immediate that an instruction of `width` works on.
fn immediate_halves(width: Width, imm: i32) -> impl Iterator<Item = u32> {
    [imm as u32, (imm >> 31) as u32].into_iter().take(halves(width.size()) as usize)
}

/// One ALU instruction for each half of `imm`.
fn with_immediate(width: Width, imm: i32) -> u32 {
    immediate_halves(width, imm).map(|half| wide_operand(half) + 1).sum()
}

fn arithmetic(width: Width, op: AluOp, src: Operand, seen: &Seen) -> u32 {
    match (op, src) {
        (AluOp::Mov, Operand::Reg(_)) => 2,
        (AluOp::Mov, Operand::Imm(imm)) => constant(imm as u32) + 1,
        (AluOp::Add | AluOp::Sub | AluOp::And | AluOp::Or | AluOp::Xor, Operand::Reg(_)) => {
            halves(width.size())
        }
        // Adding a negative number becomes subtracting a positive one, and the other way round.
        (AluOp::Add | AluOp::Sub, Operand::Imm(imm)) => with_immediate(width, imm.wrapping_abs()),
        (AluOp::And | AluOp::Or | AluOp::Xor, Operand::Imm(imm)) => {
            let identity = if op == AluOp::And { u32::MAX } else { 0 };
            let changed = immediate_halves(width, imm).filter(|&half| half != identity);
            changed.map(|half| if half == !identity { 1 } else { wide_operand(half) + 1 }).sum()
        }
        (AluOp::Lsh | AluOp::Rsh | AluOp::Arsh, _) => shift(width, op, Shift::by(seen.operand(src))),
        (AluOp::Mul, _) => {
            let operand = if let Operand::Imm(imm) = src { wide_operand(imm as u32) } else { 0 };
            operand
                + if is_short_multiply(seen.dst, seen.operand(src)) { SHORT_MULTIPLY } else { LONG_MULTIPLY }
        }
        (AluOp::Div | AluOp::SDiv, _) => divide(seen.operand(src).min as u32),
        (AluOp::Mod | AluOp::SMod, _) => 0,
    }
}

fn shift(width: Width, op: AluOp, amount: Shift) -> u32 {
    // A constant arithmetic shift needs a word before it that supplies the sign.
    let sign = u32::from(op == AluOp::Arsh);
    let leftward = u32::from(op == AluOp::Lsh);
    match (width, amount) {
        (_, Shift::Constant(0)) => 0,
        (Width::W32, Shift::Constant(_)) => 1 + sign,
        (Width::W32, _) | (Width::W64, Shift::Constant(32)) => 2,
        (Width::W64, Shift::Constant(_)) => 2 + sign,
        (Width::W64, Shift::Long) => 3,
        (Width::W64, Shift::Short) => 4 + leftward,
        (Width::W64, Shift::Either) => 9 + leftward,
    }
}

fn divide(divisor: u32) -> u32 {
    match Division::by(divisor) {
        None => 0,
        Some(Division::Compare) => wide_operand(divisor) + 3,
        Some(Division::Shift(_)) => wide_operand(divisor) + 1,
        Some(Division::Multiply { factor, shifts_first, .. }) => {
            wide_operand(factor) + u32::from(shifts_first) + LONG_MULTIPLY + 1
        }
        Some(Division::MultiplyAndAdd { factor, .. }) => wide_operand(factor) + LONG_MULTIPLY + 4,
    }
}

fn branch(width: Width, cond: Cond, right: Operand) -> u32 {
    let is_wide = width == Width::W64;
    let halves = halves(width.size());
    match (cond, right) {
        // Each half is tested and branched on separately.
        (Cond::Ne | Cond::Set, Operand::Reg(_)) => 2 * halves,
        (Cond::Ne, Operand::Imm(0)) => 2,
        (Cond::Ne, Operand::Imm(imm)) => with_immediate(width, imm) + halves,
        // The differences of the halves are combined first.
        (Cond::Eq, Operand::Reg(_)) if is_wide => 4,
        (Cond::Eq, Operand::Imm(imm)) if is_wide => {
            let compared = immediate_halves(width, imm).filter(|&half| half != 0);
            compared.map(|half| wide_operand(half) + 1).sum::<u32>() + 2
        }
        (Cond::Set, Operand::Imm(imm)) => wide_operand(imm as u32) + u32::from(is_wide && imm < 0) + 2,
        (_, Operand::Reg(_)) => halves + 1,
        // These add the negated constant instead of subtracting a negative one.
        (Cond::Ge | Cond::Lt | Cond::SGe | Cond::SLt, Operand::Imm(imm)) => {
            with_immediate(width, imm.wrapping_abs()) + 1
        }
        (_, Operand::Imm(imm)) => with_immediate(width, imm) + 1,
    }
}

/// A map value's address takes an addition with carry for any offset.
fn map_address(offset: i16) -> u32 {
    if offset == 0 { 0 } else { 2 }
}

fn load(plan: &Plan<'_>, slot: Slot, size: Size, offset: i16, zero_extends: bool) -> u32 {
    match plan.seen.access(slot).map(|access| access.pointer.region) {
        Some(Region::Context) => 2,
        Some(Region::Packet) => command_offset(offset) + 1 + halves(size),
        Some(Region::MapValue(_)) => command_offset(offset) + map_address(offset) + 1 + halves(size),
        _ => match stack_route(plan, slot, size, offset) {
            None => 0,
            Some(StackRoute::Near) => halves(size),
            Some(StackRoute::NearWholeWordsOnly) => 2,
            // Clearing the high half takes the place of one cycle of the wait.
            Some(StackRoute::Indexed { set_up }) => set_up + halves(size) - u32::from(zero_extends),
        },
    }
}

fn store(plan: &Plan<'_>, slot: Slot, size: Size, offset: i16) -> u32 {
    match plan.seen.access(slot).map(|access| access.pointer.region) {
        Some(Region::Context) => 5,
        Some(Region::Packet) => command_offset(offset) + halves(size) + 1,
        _ => match stack_route(plan, slot, size, offset) {
            None => 0,
            Some(StackRoute::Near) => halves(size),
            Some(StackRoute::NearWholeWordsOnly) => 3,
            Some(StackRoute::Indexed { set_up }) => set_up + halves(size),
        },
    }
}

/// How an access reaches its place in local memory.
enum StackRoute {
    /// It is an operand of the instruction.
    Near,
    /// It is part of a word that only whole-word instructions can name, and so goes through a register.
    NearWholeWordsOnly,
    /// An index is pointed at it first.
    Indexed { set_up: u32 },
}

fn stack_route(plan: &Plan<'_>, slot: Slot, size: Size, offset: i16) -> Option<StackRoute> {
    let access = plan.seen.access(slot)?;
    let start = plan.frame_offset(slot, offset)?;
    let end = start + i64::from(size.bytes());
    let added = match end {
        _ if access.moves || access.in_caller => offset.into(),
        33..=64 if size < Size::Word => return Some(StackRoute::NearWholeWordsOnly),
        ..=64 => return Some(StackRoute::Near),
        _ if start / 32 == (end - 1) / 32 => start / 32 * 32,
        _ => start,
    };
    Some(StackRoute::Indexed { set_up: wide_operand(added as u32) + 2 + INDEX_WAIT })
}

/// A command counts up to 8 words or bytes by itself; more take a word that overrides its length.
fn command(count: u32) -> u32 {
    1 + u32::from(count > 8)
}

fn cached_load(slot: Slot, read: PacketRead, size: Size, offset: i16) -> u32 {
    let fetched_words = read.end.abs_diff(read.start).div_ceil(4);
    let fetch = if slot == read.leader { command_offset(read.start) + command(fetched_words) } else { 0 };
    let misalignment = read.start.abs_diff(offset.into()) % 4;
    let spans_words = misalignment != 0 && misalignment + size.bytes() > 4;
    fetch + halves(size) * if spans_words { 2 } else { 1 }
}

fn merged_copy(copy: Copy, seen: &Seen) -> u32 {
    let (bytes, words) = (copy.bytes(), copy.bytes().div_ceil(4));
    let from_map = seen.access.is_some_and(|access| access.is_map_value());
    let read = command_offset(copy.from) + if from_map { map_address(copy.from) } else { 0 } + command(words);
    let write = match bytes {
        _ if bytes.is_multiple_of(4) => command(words),
        ..=32 => command(bytes),
        33..=40 => 2 + command_offset(i32::from(copy.to) + 32),
        _ => 3 + command_offset(copy.tail_offset() as u8),
    };
    let reload = 2;
    read + words + command_offset(copy.to) + write + reload
}

fn atomic_add(width: Width, offset: i16, seen: &Seen) -> u32 {
    let (short, long) = (3, halves(width.size()) + 1);
    let add = match Addend::of(seen.src) {
        Addend::Short => short,
        Addend::Long => long,
        Addend::Either => 5 + short + long,
    };
    wide_operand(i32::from(offset) as u32) + map_address(offset) + add
}

fn legacy_load(size: Size, index: Option<Reg>, offset: i32) -> u32 {
    let offset = offset as u16;
    match index {
        None => wide_operand(u32::from(offset) + size.bytes()) + command_offset(offset) + 4,
        Some(_) => wide_operand(offset.into()) + 6,
    }
}

fn call(plan: &Plan<'_>, slot: Slot, target: Slot) -> u32 {
    let stride = plan.frame(slot).stride();
    // The frame's base moves up before the call and back down after it.
    let move_frame = if stride == 0 { 0 } else { 2 * (wide_operand(stride) + 2) + INDEX_WAIT };
    move_frame + 2 + u32::from(plan.frame(target).saves_registers)
}

/// Whether the driver takes the key of the map call at `slot` to be at the base of the frame, where the
/// stack's index already points.
pub(crate) fn key_is_at_frame_base(plan: &Plan<'_>, slot: Slot) -> bool {
    plan.frame_offset(slot, 0) == Some(0) && plan.seen.access(slot).is_some_and(|key| !key.moves)
}

fn helper_call(plan: &Plan<'_>, slot: Slot, helper: Helper) -> u32 {
    match helper {
        _ if is_map_helper(helper) => {
            let point_at_key = if key_is_at_frame_base(plan, slot) { 0 } else { 2 + INDEX_WAIT };
            3 + point_at_key + u32::from(helper == Helper::MAP_UPDATE_ELEM)
        }
        Helper::GET_PRANDOM_U32 | Helper::PERF_EVENT_OUTPUT => 3,
        Helper::XDP_ADJUST_HEAD if plan.seen.unchecked_head_move() == Some(slot) => 5,
        Helper::XDP_ADJUST_HEAD => 16,
        Helper::XDP_ADJUST_TAIL => 11,
        _ => 0,
    }
}
