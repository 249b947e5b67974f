//! Runs of load and store pairs that the driver turns into one copy to the packet.

use xdpfit_bpf::{Insn, Operand, Reg, Size, Slot};
use xdpfit_verifier_sim::Pointer;

use super::{Plan, Role};

/// A run stops growing at this many bytes, which fill the transfer registers.
const LONGEST: u32 = 128;

/// A merged run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Copy {
    /// The size of each load and store.
    pub(crate) unit: Size,
    /// How many pairs it has.
    pub(crate) pairs: u32,
    /// The offset that it reads from.
    pub(crate) from: i16,
    /// The offset that it writes to.
    pub(crate) to: i16,
    /// Whether the last pair has lower offsets than the first.
    pub(crate) descends: bool,
    /// Whether it has steps both up and down.
    pub(crate) turns: bool,
    /// Whether its last load covers a byte that its first store has changed.
    pub(crate) overlaps: bool,
}

impl Copy {
    pub(crate) fn bytes(self) -> u32 {
        self.pairs * self.unit.bytes()
    }

    /// The offset of the bytes that are left over after the whole words.
    pub(crate) fn tail_offset(self) -> i32 {
        i32::from(self.to) + (self.bytes() / 4 * 4) as i32
    }
}

/// A load from the packet or a map value, directly followed by a store of the result to the packet.
#[derive(Clone, Copy)]
struct Pair {
    slot: Slot,
    unit: Size,
    /// The source pointer, the destination pointer and the value.
    registers: [Reg; 3],
    source: Pointer,
    destination: Pointer,
    from: i16,
    to: i16,
}

impl Pair {
    fn at(plan: &Plan<'_>, slot: Slot) -> Option<Self> {
        let next = Slot(slot.0 + 1);
        let Insn::Load { size, signed: false, dst, base, offset: from } = plan.program.code.get(slot)? else {
            return None;
        };
        let Insn::Store { size: stored, base: target, offset: to, src } = plan.unlabelled(next)? else {
            return None;
        };
        let source =
            plan.seen.access(slot).filter(|access| access.is_packet() || access.is_map_value())?.pointer;
        let destination = plan.seen.access(next).filter(|access| access.is_packet())?.pointer;
        let pair = Self { slot, unit: size, registers: [base, target, dst], source, destination, from, to };
        (stored == size && src == Operand::Reg(dst)).then_some(pair)
    }

    /// The pair after this one, if it copies the neighbouring bytes through the same registers.
    fn successor(&self, plan: &Plan<'_>) -> Option<Self> {
        let slot = Slot(self.slot.0 + 2);
        plan.unlabelled(slot)?;
        let next =
            Self::at(plan, slot).filter(|next| (next.unit, next.registers) == (self.unit, self.registers))?;
        let step = i32::from(next.from) - i32::from(self.from);
        let is_adjacent = step.unsigned_abs() == self.unit.bytes();
        (is_adjacent && i32::from(next.to) - i32::from(self.to) == step).then_some(next)
    }

    /// The offsets within the packet at which this pair reads, this pair writes, and `later` reads. There are
    /// none for a copy from a map value.
    fn packet_offsets(&self, later: &Self) -> Option<[i32; 3]> {
        let read = |pair: &Self| self.source.offset + i32::from(pair.from);
        let written = self.destination.offset + i32::from(self.to);
        (self.source.region == self.destination.region).then(|| [read(self), written, read(later)])
    }

    /// Whether the driver fears that a run from this pair on has overwritten what `later` loads. It compares
    /// only where the accesses start.
    fn may_feed(&self, later: &Self) -> bool {
        self.packet_offsets(later).is_some_and(|[first, written, last]| {
            self.source.id != self.destination.id
                || (first < written && written <= last)
                || (last <= written && written < first)
        })
    }

    fn does_feed(&self, later: &Self) -> bool {
        self.packet_offsets(later).is_some_and(|[first, written, last]| {
            written != first && written.abs_diff(last) < self.unit.bytes()
        })
    }
}

pub(super) fn merge(plan: &mut Plan<'_>) {
    let mut slot = Slot(0);
    while slot < plan.program.code.end() {
        let Some(first) = Pair::at(plan, slot) else {
            slot.0 += 1;
            continue;
        };
        let (mut last, mut pairs, mut went_up, mut went_down) = (first, 1, false, false);
        while pairs * first.unit.bytes() < LONGEST
            && let Some(next) = last.successor(plan).filter(|next| !first.may_feed(next))
        {
            went_up |= next.from > last.from;
            went_down |= next.from < last.from;
            (last, pairs) = (next, pairs + 1);
        }
        slot.0 += 2 * pairs;
        if pairs > 1 {
            let descends = last.from < first.from;
            let Pair { unit, from, to, .. } = if descends { last } else { first };
            let copy = Copy {
                unit,
                pairs,
                from,
                to,
                descends,
                turns: went_up && went_down,
                overlaps: first.does_feed(&last),
            };
            plan.set_role(first.slot, Role::Copy(copy));
            (first.slot.0 + 1..slot.0).for_each(|merged| plan.set_role(Slot(merged), Role::Dropped));
        }
    }
}

impl Plan<'_> {
    /// The load of a pair that only the last instruction follows. The driver never finishes such a run.
    pub(crate) fn final_copy(&self) -> Option<Slot> {
        Some(Pair::at(self, Slot(self.program.code.end().0.checked_sub(3)?))?.slot)
    }
}
