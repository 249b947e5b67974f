//! Names for the places that hold a value, and sets of them.

use xdpfit_bpf::Reg;

use crate::structure::{FRAME_LIMIT, STACK_LIMIT};

const FIRST_SPILL: u8 = Reg::ALL.len() as u8;
const FIRST_HELD: u8 = FIRST_SPILL + (STACK_LIMIT / 8) as u8;

/// A register or an 8-byte stack slot, in one frame of a chain of calls.
///
/// R0 to R5 pass freely between caller and callee, so they are one place at every depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Location {
    depth: u8,
    index: u8,
}

/// A [`Location`] within its frame.
pub(crate) enum InFrame {
    Reg(Reg),
    /// The slot that ends `8 * n` bytes below the frame pointer.
    Spill(usize),
    /// The `n`th argument of the helper that has called this frame back, which it needs for the next iteration.
    Held(usize),
}

impl Location {
    pub(crate) fn reg(depth: u8, reg: Reg) -> Self {
        Self { depth: if reg < Reg::R6 { 0 } else { depth }, index: reg as u8 }
    }

    pub(crate) fn spill(depth: u8, slot: usize) -> Self {
        Self { depth, index: FIRST_SPILL + slot as u8 }
    }

    pub(crate) fn held(depth: u8, argument: usize) -> Self {
        Self { depth, index: FIRST_HELD + argument as u8 }
    }

    pub(crate) fn depth(self) -> u8 {
        self.depth
    }

    pub(crate) fn in_frame(self) -> InFrame {
        match Reg::new(self.index) {
            Some(reg) => InFrame::Reg(reg),
            None if self.index < FIRST_HELD => InFrame::Spill(usize::from(self.index - FIRST_SPILL)),
            None => InFrame::Held(usize::from(self.index - FIRST_HELD)),
        }
    }
}

/// A set of locations.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Locations([u128; FRAME_LIMIT]);

impl Locations {
    #[inline]
    pub(crate) fn contains(&self, location: Location) -> bool {
        self.0[usize::from(location.depth)] >> location.index & 1 != 0
    }

    /// Adds `location`, and says whether it is new.
    #[inline]
    pub(crate) fn insert(&mut self, location: Location) -> bool {
        let is_new = !self.contains(location);
        self.0[usize::from(location.depth)] |= 1 << location.index;
        is_new
    }

    /// Adds every location of a callee's frame.
    pub(crate) fn insert_frame(&mut self, depth: u8) {
        self.0[usize::from(depth)] = u128::MAX;
    }

    pub(crate) fn for_each(&self, mut visit: impl FnMut(Location)) {
        for (depth, mut members) in (0..).zip(self.0) {
            while members != 0 {
                visit(Location { depth, index: members.trailing_zeros() as u8 });
                members &= members - 1;
            }
        }
    }
}
