//! What the driver accepts and translates wrongly.
//!
//! A rule is only reported where the wrong code can change a result: the verifier's ranges must allow the
//! operand that goes wrong, or something must go on to read the register that is left wrong.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::ops::Range;

use xdpfit_bpf::{AluOp, Cond, Helper, Insn, Operand, Program, Reg, Size, Slot, Width};
use xdpfit_verifier_sim::{Facts, Kinds, Region, SlotFacts, marks, stack_live_after};

use super::translation::far_lane;
use super::{Findings, Rule, frame_pointer};
use crate::cost::{key_is_at_frame_base, obeys_mark};
use crate::flow::Flow;
use crate::observe::{Observations, Seen, Span, is_map_helper};
use crate::plan::{Copy, Plan, Role};
use crate::strategy::{Addend, Division, Shift, is_short_multiply};

type Fault = (Rule, &'static str);

/// The registers whose every value these rules need to know, on pruned paths too.
pub(crate) fn decisive_operands(insn: Insn) -> impl Iterator<Item = Reg> {
    let operands = match insn {
        Insn::Alu { op, src, .. } if op.is_shift() => [src.reg(), None],
        Insn::Alu { op: AluOp::Mul | AluOp::Div | AluOp::SDiv, dst, src, .. } => [Some(dst), src.reg()],
        Insn::MovSx { src, .. } | Insn::Atomic { src, .. } => [Some(src), None],
        _ => [None, None],
    };
    operands.into_iter().flatten()
}

/// `actual` comes from a walk in which no pruning hid a value of the [`decisive_operands`].
pub(crate) fn check(plan: &Plan<'_>, facts: &Facts, actual: &Observations, findings: &mut Findings) {
    let flow = Flow::new(plan.program, facts);
    let marks = LazyCell::new(|| marks(plan.program, facts));
    let mut report = |slot, (rule, message): Fault| {
        if !spoils_only_high_half(rule, plan.program.code[slot]) || marks.high_half_is_read(slot) {
            findings.at(slot, rule, message);
        }
    };
    for (slot, insn) in plan.live() {
        let seen = &plan.seen[slot];
        let actual = actual.get(slot).unwrap_or(seen);
        let faults = match plan.role(slot) {
            Role::Removed | Role::Dropped => continue,
            Role::Copy(copy) => merged_copy(plan, &flow, slot, copy),
            Role::Cached(read) => vec![shared_read(seen, &plan.seen[read.leader])],
            Role::Alone => vec![
                arithmetic(insn, seen, actual),
                hidden_values(insn, seen, actual),
                memory(plan, slot, insn),
                context_test(facts, slot, insn),
                helper_call(plan, &flow, slot, insn),
            ],
        };
        faults.into_iter().flatten().for_each(|fault| report(slot, fault));
    }
    for slot in stale_high_halves(plan, facts, &flow) {
        report(
            slot,
            (
                Rule::StaleHighHalf,
                "the driver does not clear the high half of this result, which is read later",
            ),
        );
    }
    frame_pointer::check(plan, &flow, findings);
    check_key_padding(plan.program, facts, findings);
}

/// The firmware takes a key in whole words, and clears what is left of the last one in place.
fn check_key_padding(program: &Program, facts: &Facts, findings: &mut Findings) {
    if program.maps.iter().all(|map| map.key_size.is_multiple_of(4)) {
        return;
    }
    let padding = |insn, known: &SlotFacts| match insn {
        Insn::CallHelper { helper } if is_map_helper(helper) => key_padding(program, known),
        _ => Vec::new(),
    };
    for slot in stack_live_after(program, facts, padding) {
        let message = "the firmware may clear the bytes from this key's end to the next multiple of 4, and they are \
                       read later";
        findings.at(slot, Rule::KeyPadding, message);
    }
}

/// The stack bytes between the end of any key that a map helper is given and the next word boundary.
fn key_padding(program: &Program, call: &SlotFacts) -> Vec<(u8, Range<i64>)> {
    let mut padding = Vec::new();
    for (map, key) in call.targets(Reg::R1).flat_map(|map| call.targets(Reg::R2).map(move |key| (map, key))) {
        let (Region::Map(map), Region::Stack { depth, .. }) = (map.region, key.region) else { continue };
        let size = program.maps[map.index()].key_size;
        // A key that does not start on a word is refused.
        let starts = (key.min..=key.max).filter(|start| start % 4 == 0);
        let after = |start: i64| start + i64::from(size)..start + i64::from(size.next_multiple_of(4));
        padding.extend(starts.map(|start| (depth, after(start))));
    }
    padding
}

fn spoils_only_high_half(rule: Rule, insn: Insn) -> bool {
    matches!(
        (rule, insn),
        (Rule::LeftShiftByZero | Rule::StaleHighHalf, _)
            | (Rule::MostNegativeImmediate, Insn::Alu { .. })
            | (Rule::SignExtendingMove, Insn::MovSx { from: Size::Word, .. })
    )
}

fn arithmetic(insn: Insn, seen: &Seen, actual: &Seen) -> Option<Fault> {
    const MIN: Operand = Operand::Imm(i32::MIN);
    match insn {
        Insn::MovSx { from, .. } => (actual.src.max >> (from.bits() - 1) != 0).then_some((
            Rule::SignExtendingMove,
            "the driver makes this a plain move, with no sign extension",
        )),
        Insn::Alu { width: Width::W32, op: AluOp::SDiv, src, .. }
            if actual.dst.may_have_bit(31) || actual.operand(src).may_have_bit(31) =>
        {
            Some((Rule::SignedDivide, "the driver makes this an unsigned division"))
        }
        Insn::Alu { op: AluOp::Div | AluOp::SDiv, src, .. } => {
            Division::by(seen.operand(src).constant()? as u32)?.shifts_by_zero().then_some((
                Rule::UnshiftedReciprocal,
                "for this divisor the driver encodes a shift by 0, which shifts by a stray amount",
            ))
        }
        Insn::Alu { width, op, src: Operand::Reg(_), .. } if op.is_shift() => {
            variable_shift(width, op, Shift::by(seen.src), actual.src)
        }
        Insn::Alu { width: Width::W64, op: AluOp::Add | AluOp::Sub, src: MIN, .. }
        | Insn::Branch { width: Width::W64, cond: Cond::Ge | Cond::Lt, right: MIN, .. }
        | Insn::Branch { cond: Cond::SGe | Cond::SLt, right: MIN, .. } => Some((
            Rule::MostNegativeImmediate,
            "the driver uses the opposite operation on the negated constant, and -2147483648 has no negation",
        )),
        _ => None,
    }
}

fn variable_shift(width: Width, op: AluOp, code: Shift, amount: Span) -> Option<Fault> {
    let may_be_multiple_of_64 = amount.ones & 63 == 0
        && amount.min.checked_next_multiple_of(64).is_some_and(|least| least <= amount.max);
    match (width, op, code) {
        (_, _, Shift::Constant(_)) => None,
        (Width::W64, _, Shift::Long) if amount.max > 63 && amount.ones & 32 == 0 => Some((
            Rule::ShiftPast63,
            "the driver takes bit 5 of the amount to be set, and for 64 to 95 it is not",
        )),
        (Width::W64, AluOp::Lsh, Shift::Short | Shift::Either) if may_be_multiple_of_64 => Some((
            Rule::LeftShiftByZero,
            "when the amount is 0, the driver's code copies the low half to the high",
        )),
        (_, AluOp::Arsh, _) if amount.may_have_bit(31) => {
            Some((Rule::NegativeShift, "when bit 31 of the amount is set, the driver's code shifts in ones"))
        }
        _ => None,
    }
}

/// The kernel prunes a path that differs from an earlier one only in numbers that cannot make the program
/// unsafe. The driver never sees those, and may have picked code that does not cover them.
fn hidden_values(insn: Insn, seen: &Seen, actual: &Seen) -> Option<Fault> {
    let is_covered = match insn {
        Insn::Alu { width, op, src: Operand::Reg(_), .. } if op.is_shift() => match Shift::by(seen.src) {
            Shift::Short | Shift::Long | Shift::Either if width == Width::W32 => true,
            code => code == Shift::Either || code == Shift::by(actual.src),
        },
        Insn::Alu { width, op: op @ (AluOp::Mul | AluOp::Div | AluOp::SDiv), src, .. } => {
            let fits = |seen: &Seen| {
                width == Width::W32 || seen.dst.fits_32_bits() && seen.operand(src).fits_32_bits()
            };
            let is_short = |seen: &Seen| is_short_multiply(seen.dst, seen.operand(src));
            let keeps_code = match (op, seen.operand(src).constant()) {
                (AluOp::Mul, _) => !is_short(seen) || is_short(actual),
                (_, divisor) => divisor.is_none() || divisor == actual.operand(src).constant(),
            };
            keeps_code && (!fits(seen) || fits(actual))
        }
        Insn::Atomic { .. } => Addend::of(seen.src) != Addend::Short || actual.src.max <= 0xffff,
        _ => true,
    };
    (!is_covered).then_some((
        Rule::PrunedOperand,
        "the driver's code fits the values of one path, and another path brings other values here",
    ))
}

fn context_test(facts: &Facts, slot: Slot, insn: Insn) -> Option<Fault> {
    let (Insn::Branch { left, right, .. }, known) = (insn, facts.joined(slot)?) else { return None };
    let is_context = |reg: Reg| known.kinds(reg) == Kinds::CONTEXT;
    let decides = known.may_jump() && known.may_fall_through();
    (decides && is_context(left) != right.reg().is_some_and(is_context)).then_some((
        Rule::ContextTest,
        "the card has no context pointer, so the driver's code compares junk here",
    ))
}

const NEGATIVE_MAP_OFFSET: Fault = (
    Rule::NegativeMapOffset,
    "for a negative offset from a map value pointer, the driver's address is 256 too high",
);

fn memory(plan: &Plan<'_>, slot: Slot, insn: Insn) -> Option<Fault> {
    let in_map = plan.seen.access(slot).is_some_and(|access| access.is_map_value());
    match insn {
        Insn::Load { offset: ..0, .. } | Insn::Atomic { offset: ..0, .. } if in_map => {
            Some(NEGATIVE_MAP_OFFSET)
        }
        Insn::Load { size: Size::Byte, offset, .. } if far_lane(plan, slot, offset) == Some(3) => Some((
            Rule::CallerFrameLane,
            "the driver's code loads another byte of this word of a caller's stack",
        )),
        Insn::Store { size: size @ (Size::Byte | Size::Half), offset, .. }
            if far_lane(plan, slot, offset) == Some(4 - i64::from(size.bytes())) =>
        {
            Some((
                Rule::CallerFrameLane,
                "the driver's code for this store to a caller's stack changes nothing",
            ))
        }
        Insn::LoadPacket { offset, .. } if u16::try_from(offset).is_err() => {
            Some((Rule::LegacyLoadOffset, "the driver cuts this offset to 16 bits"))
        }
        Insn::LoadPacket { .. } => {
            let next = Slot(slot.0 + 1);
            let shifts_right = matches!(plan.program.code.get(next)?, Insn::Alu { op: AluOp::Rsh, .. });
            (shifts_right && plan.role(next) == Role::Dropped).then_some((
                Rule::DroppedShifts,
                "the driver drops the two shifts that follow, which would give 0",
            ))
        }
        _ => None,
    }
}

fn helper_call(plan: &Plan<'_>, flow: &Flow<'_>, slot: Slot, insn: Insn) -> Option<Fault> {
    match insn {
        Insn::CallHelper { helper: Helper::XDP_ADJUST_HEAD } => {
            (plan.seen.unchecked_head_move() == Some(slot) && flow.can_repeat(slot)).then_some((
                Rule::RepeatedAdjustHead,
                "the driver leaves out the checks for room, as if this ran only once",
            ))
        }
        Insn::CallHelper { helper } if is_map_helper(helper) => {
            (plan.seen.access(slot)?.in_caller && key_is_at_frame_base(plan, slot)).then_some((
                Rule::CallerFrameKey,
                "the driver takes the key from this function's stack, not the caller's",
            ))
        }
        _ => None,
    }
}

fn merged_copy(plan: &Plan<'_>, flow: &Flow<'_>, slot: Slot, copy: Copy) -> Vec<Option<Fault>> {
    // Afterwards the driver reloads the register, which should hold what the last pair copied.
    let reload_is_right = match (copy.unit, copy.descends) {
        (Size::Double, _) | (Size::Word, true) | (Size::Byte | Size::Half, false) => true,
        (Size::Word, false) => false,
        (Size::Byte | Size::Half, true) => copy.bytes() % 4 == copy.unit.bytes(),
    };
    let last_store = Slot(slot.0 + 2 * copy.pairs - 1);
    let is_read = |reg| flow.tracker().follow(last_store, reg).into_iter().any(|slot| flow.reads(slot, reg));
    let has_far_tail =
        copy.bytes() > 40 && !copy.bytes().is_multiple_of(4) && u8::try_from(copy.tail_offset()).is_err();
    let from_map = plan.seen.access(slot).is_some_and(|access| access.is_map_value());
    vec![
        (!reload_is_right && plan.program.code[slot].defines().is_some_and(is_read)).then_some((
            Rule::CopyRegisterReused,
            "the driver merges these copies, and leaves the wrong bytes in a register that is read later",
        )),
        has_far_tail.then_some((
            Rule::CopyTailOffset,
            "the driver merges these copies, and cuts the offset of the last bytes to 8 bits",
        )),
        copy.turns.then_some((
            Rule::CopyChangesDirection,
            "the driver merges these copies as if they all went one way",
        )),
        copy.overlaps.then_some((
            Rule::CopyOverlaps,
            "the driver merges these copies, although the last reads a byte that the first writes",
        )),
        (from_map && copy.from < 0).then_some(NEGATIVE_MAP_OFFSET),
    ]
}

/// A group has no jump target inside, so the leader's visit on a load's path is the latest before it.
fn shared_read(load: &Seen, leader: &Seen) -> Option<Fault> {
    let differs = load.packet_visits.iter().any(|visit| {
        let earlier = leader.packet_visits.partition_point(|other| other.time <= visit.time);
        leader.packet_visits[..earlier].last().is_some_and(|other| other.base != visit.base)
    });
    differs.then_some((
        Rule::SharedPacketRead,
        "the driver serves this from an earlier load's read, whose pointer differs on some paths",
    ))
}

/// Division and short multiplication ignore their mark, and leave the high half as they found it. These
/// are the marked ones that may find junk there.
fn stale_high_halves(plan: &Plan<'_>, facts: &Facts, flow: &Flow<'_>) -> Vec<Slot> {
    let ignores_mark = |slot: Slot, insn| match insn {
        Insn::Alu { width: Width::W32, op: AluOp::Div | AluOp::SDiv, .. } => true,
        Insn::Alu { width: Width::W32, op: AluOp::Mul, src, .. } => {
            plan.seen.get(slot).is_some_and(|seen| is_short_multiply(seen.dst, seen.operand(src)))
        }
        _ => false,
    };
    let is_marked = |slot| facts.kernel_marks().contains(&slot);
    let suspects =
        Vec::from_iter(plan.live().filter(|&(slot, insn)| ignores_mark(slot, insn) && is_marked(slot)));
    if suspects.is_empty() {
        return Vec::new();
    }

    // Junk starts where a wide value loses only its low half, and lasts until something clears the high.
    let keeps_high_half =
        |slot, insn| ignores_mark(slot, insn) || obeys_mark(plan, slot, insn) && !is_marked(slot);
    let sources =
        plan.live().filter(|&(slot, insn)| keeps_high_half(slot, insn) && !plan.seen[slot].dst_is_narrow);
    let mut stale = BTreeSet::from_iter(sources.map(|(slot, _)| slot));
    let (mut pending, mut tracker) = (Vec::from_iter(stale.iter().copied()), flow.tracker());
    while let Some(slot) = pending.pop() {
        let Some(reg) = plan.program.code[slot].defines() else { continue };
        for next in tracker.follow(slot, reg) {
            let insn = plan.program.code[next];
            if insn.defines() == Some(reg) && keeps_high_half(next, insn) && stale.insert(next) {
                pending.push(next);
            }
        }
    }
    suspects.into_iter().map(|(slot, _)| slot).filter(|slot| stale.contains(slot)).collect()
}
