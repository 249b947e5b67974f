//! What the verifier has shown about the memory that an access may touch.

use std::ops::Range;

use xdpfit_bpf::MapId;
use xdpfit_verifier_sim::Target;

use super::Space;

/// A piece of memory whose offsets count from one point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Area {
    /// The function's own frame, with those of the functions that were inlined into it.
    Frame,
    /// The frame of a function that calls this one.
    CallerFrame,
    Packet,
    Context,
    /// A value of this map, or global data.
    Value(MapId),
    /// A reserved record of a ring buffer.
    Record,
    Other,
}

impl Area {
    pub(crate) fn space(self) -> Space {
        match self {
            Self::Frame | Self::CallerFrame => Space::Stack,
            Self::Packet => Space::Packet,
            Self::Context => Space::Context,
            Self::Value(map) => Space::Map(Some(map)),
            Self::Record | Self::Other => Space::Unknown,
        }
    }
}

/// A set of offsets: the numbers of a range that have certain bits, each plus a constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Offsets {
    min: i64,
    max: i64,
    unknown_bits: u64,
    ones: u64,
    shift: i64,
}

impl Offsets {
    pub(crate) fn of(target: &Target) -> Self {
        let (unknown_bits, ones) = (target.bits.unknown(), target.bits.ones());
        Self { min: target.min, max: target.max, unknown_bits, ones, shift: 0 }
    }

    pub(crate) fn least(self) -> i64 {
        self.min.saturating_add(self.shift)
    }

    pub(crate) fn greatest(self) -> i64 {
        self.max.saturating_add(self.shift)
    }

    pub(crate) fn exact(self) -> Option<i64> {
        (self.min == self.max).then(|| self.least())
    }

    /// The bytes that accesses of `bytes` at these offsets lie in.
    pub(crate) fn span(self, bytes: u32) -> Range<i64> {
        self.least()..self.greatest().saturating_add(bytes.into())
    }

    /// In rising order.
    pub(crate) fn iter(self) -> impl Iterator<Item = i64> + Clone {
        let fits = move |offset: &i64| *offset as u64 & !self.unknown_bits == self.ones;
        (self.min..=self.max).filter(fits).map(move |offset| offset + self.shift)
    }

    /// The greatest power of two, up to 8, that divides them all.
    pub(crate) fn alignment(self) -> u32 {
        let possible = match self.exact() {
            Some(offset) => offset as u64,
            None => self.unknown_bits | self.ones.wrapping_add_signed(self.shift),
        };
        1 << possible.trailing_zeros().min(3)
    }

    pub(crate) fn shifted(self, distance: i64) -> Self {
        Self { shift: self.shift + distance, ..self }
    }

    /// Each of them plus any multiple of `step`, a power of two, up to `most`.
    pub(crate) fn stepped(self, step: u32, most: u32) -> Self {
        let unknown_bits = self.unknown_bits | u64::from(step).wrapping_neg();
        let unknown_bits = unknown_bits | unknown_bits.wrapping_neg();
        Self { max: self.max + i64::from(most), unknown_bits, ones: self.ones & !unknown_bits, ..self }
    }
}

/// Where in one area an access may start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reach {
    pub(crate) area: Area,
    pub(crate) offsets: Offsets,
}
