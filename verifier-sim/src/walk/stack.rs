//! The contents of one stack frame.
//!
//! A register that is stored at a multiple of 8 is *spilled*: its value stays tracked. Of any other byte it
//! is only known whether it is zero. Offsets count from the frame pointer, and have been checked.

use std::ops::{Range, RangeInclusive};
use std::rc::Rc;

use xdpfit_bpf::Size;

use super::state::Cell;
use crate::StackByte;

/// The slots that the bytes at `offsets` lie in.
pub(crate) fn slots_of(offsets: &Range<i64>) -> RangeInclusive<usize> {
    slot_of(offsets.end - 1)..=slot_of(offsets.start)
}

/// The slot that the byte at `offset` lies in.
pub(crate) fn slot_of(offset: i64) -> usize {
    (-1 - offset) as usize / 8
}

fn byte_of(offset: i64) -> usize {
    offset.rem_euclid(8) as usize
}

/// Eight bytes, lowest address first. A spill covers the first of them.
#[derive(Clone, Debug)]
pub(super) struct StackSlot {
    pub(super) bytes: [StackByte; 8],
    spill: Option<Rc<Cell>>,
}

impl StackSlot {
    const UNWRITTEN: Self = Self { bytes: [StackByte::Unwritten; 8], spill: None };

    pub(super) fn spill(&self) -> Option<&Cell> {
        self.spill.as_deref()
    }

    /// Whether a spill covers the first `size`.
    pub(super) fn has_spill_of(&self, size: Size) -> bool {
        self.bytes[size.bytes() as usize - 1] == StackByte::Spill
    }

    /// Whether nothing at all is known of it.
    pub(super) fn is_unknown(&self) -> bool {
        self.bytes.iter().all(|byte| matches!(byte, StackByte::Unknown | StackByte::Unwritten))
    }

    fn forget_spill(&mut self) {
        if self.spill.take().is_some() {
            for byte in self.bytes.iter_mut().filter(|byte| **byte != StackByte::Unwritten) {
                *byte = StackByte::Unknown;
            }
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Stack {
    /// From the frame pointer down, as far as the path has reached.
    slots: Vec<StackSlot>,
}

impl Stack {
    /// How many slots the path has reached.
    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn grow(&mut self, slots: usize) {
        self.slots.resize(slots.max(self.len()), StackSlot::UNWRITTEN);
    }

    pub(super) fn slot(&self, slot: usize) -> &StackSlot {
        self.slots.get(slot).unwrap_or(&StackSlot::UNWRITTEN)
    }

    pub(super) fn byte(&self, offset: i64) -> StackByte {
        self.slot(slot_of(offset)).bytes[byte_of(offset)]
    }

    /// Whether every byte at `offsets` is of this kind.
    pub(super) fn is_all(&self, mut offsets: Range<i64>, kind: StackByte) -> bool {
        offsets.all(|offset| self.byte(offset) == kind)
    }

    pub(super) fn spills(&self) -> impl Iterator<Item = (usize, &Cell)> {
        self.slots.iter().enumerate().filter_map(|(index, slot)| Some((index, slot.spill()?)))
    }

    pub(super) fn spill_mut(&mut self, slot: usize) -> Option<&mut Cell> {
        self.slots.get_mut(slot)?.spill.as_mut().map(Rc::make_mut)
    }

    /// Spills the low `size` of `cell` to the start of `slot`.
    pub(super) fn set_spill(&mut self, slot: usize, size: Size, cell: Cell) {
        let slot = &mut self.slots[slot];
        let (covered, rest) = slot.bytes.split_at_mut(size.bytes() as usize);
        covered.fill(StackByte::Spill);
        for byte in rest.iter_mut().filter(|byte| **byte == StackByte::Spill) {
            *byte = StackByte::Unknown;
        }
        slot.spill = Some(Rc::new(cell));
    }

    /// Makes the bytes at `offsets` that `wanted` picks unknown. A spill ends only if one of its own is.
    pub(super) fn forget(&mut self, offsets: Range<i64>, wanted: impl Fn(StackByte) -> bool) {
        for offset in offsets {
            let slot = &mut self.slots[slot_of(offset)];
            match slot.bytes[byte_of(offset)] {
                byte if !wanted(byte) => {}
                StackByte::Spill => slot.forget_spill(),
                _ => slot.bytes[byte_of(offset)] = StackByte::Unknown,
            }
        }
    }

    /// Makes the bytes at `offsets` zero or unknown, which ends any spill in the slots that they touch.
    pub(super) fn fill(&mut self, offsets: Range<i64>, kind: StackByte) {
        for offset in offsets {
            let slot = &mut self.slots[slot_of(offset)];
            slot.forget_spill();
            slot.bytes[byte_of(offset)] = kind;
        }
    }
}
