//! Sets of numbers, described as Linux describes them: known bits, and the bounds of the whole register
//! and of its low half, each both signed and unsigned.
//!
//! No one description implies the others, so after each operation they exchange what they know
//! ([`Scalar::reconciled`]). The operations are as precise as those of the chosen [`Kernel`](crate::Kernel) and on purpose
//! no more so, because the verdict and the driver's choice of code both depend on them.

mod arithmetic;
mod compare;
mod interval;
mod known_bits;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::RangeInclusive;

use xdpfit_bpf::Size;

pub(crate) use compare::Outcomes;
pub(crate) use interval::{Interval, View};
pub use known_bits::KnownBits;

use interval::Wrapped;

/// A set of 64-bit numbers that is never empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scalar {
    bits: KnownBits,
    unsigned: [u64; 2],
    signed: [i64; 2],
    low_unsigned: [u32; 2],
    low_signed: [i32; 2],
}

impl Scalar {
    /// Every number.
    pub const UNKNOWN: Self = Self {
        bits: KnownBits::UNKNOWN,
        unsigned: [0, u64::MAX],
        signed: [i64::MIN, i64::MAX],
        low_unsigned: [0, u32::MAX],
        low_signed: [i32::MIN, i32::MAX],
    };
    pub(crate) const ZERO: Self = Self::constant(0);

    pub(crate) const fn constant(value: u64) -> Self {
        Self {
            bits: KnownBits::constant(value),
            unsigned: [value; 2],
            signed: [value as i64; 2],
            low_unsigned: [value as u32; 2],
            low_signed: [value as i32; 2],
        }
    }

    /// An instruction's immediate, sign-extended.
    pub(crate) const fn immediate(value: i32) -> Self {
        Self::constant(value as i64 as u64)
    }

    /// What a zero-extending load of `size` can give.
    pub(crate) fn of_size(size: Size) -> Self {
        let max = size.truncate(u64::MAX);
        match size {
            Size::Double => Self::UNKNOWN,
            _ => Self {
                bits: KnownBits::new(0, max),
                unsigned: [0, max],
                signed: [0, max as i64],
                low_unsigned: [0, max as u32],
                low_signed: if size == Size::Word { Self::UNKNOWN.low_signed } else { [0, max as i32] },
            },
        }
    }

    /// The numbers that `view` reads as one of `interval`.
    pub(crate) fn between(view: View, interval: Interval) -> Self {
        Self::derive(KnownBits::UNKNOWN, [(view, Some(interval))])
    }

    /// The bits that all the numbers share.
    pub fn bits(&self) -> KnownBits {
        self.bits
    }

    /// The number, if there is only one.
    pub fn as_constant(&self) -> Option<u64> {
        self.bits.as_constant()
    }

    /// The least, read as unsigned.
    pub fn umin(&self) -> u64 {
        self.unsigned[0]
    }

    /// The greatest, read as unsigned.
    pub fn umax(&self) -> u64 {
        self.unsigned[1]
    }

    /// The least, read as signed.
    pub fn smin(&self) -> i64 {
        self.signed[0]
    }

    /// The greatest, read as signed.
    pub fn smax(&self) -> i64 {
        self.signed[1]
    }

    /// The bounds of the low halves, read as signed.
    pub fn low_signed(&self) -> RangeInclusive<i32> {
        self.low_signed[0]..=self.low_signed[1]
    }

    /// The low halves, zero-extended.
    pub fn low_half(&self) -> Self {
        self.truncate(Size::Word)
    }

    /// Whether `value` is one of the numbers.
    pub fn contains(&self, value: u64) -> bool {
        self.covers(&Self::constant(value))
    }

    /// Whether every number of `other` is one of these.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        View::ALL.iter().all(|&view| self.bounds(view).covers(other.bounds(view)))
            && self.bits.covers(other.bits)
    }

    /// Whether every number is unchanged by truncation to `size`.
    pub(crate) fn fits(&self, size: Size) -> bool {
        size.truncate(self.umax()) == self.umax()
    }

    /// The low `size` of the numbers, if they all have the same.
    pub(crate) fn constant_in(&self, size: Size) -> Option<u64> {
        self.bits.truncate(size).as_constant()
    }

    /// The numbers that `view` reads as one of `interval`, unless there are none.
    pub(crate) fn within(mut self, view: View, interval: Interval) -> Option<Self> {
        self.restrict(view, interval)?;
        self.aligned().reconciled()
    }

    /// A set that covers both.
    pub(crate) fn join(&self, other: &Self) -> Self {
        let mut both = Self { bits: self.bits.join(other.bits), ..*self };
        for view in View::ALL {
            both.set_bounds(view, self.bounds(view).join(other.bounds(view)));
        }
        both
    }

    /// Like [`Self::join`], but each bound that must move jumps to the next of the sorted `stops`, or else
    /// to its extreme. So a loop that keeps widening a value comes to rest.
    pub(crate) fn widen(&self, other: &Self, stops: &[i64]) -> Self {
        let other = other.aligned();
        let mut wider = Self { bits: self.bits.join(other.bits), ..*self };
        for view in View::ALL {
            let (old, new, extreme) = (self.bounds(view), other.bounds(view), view.everything());
            let stop_at = |index: usize| stops.get(index).map(|&stop| i128::from(stop));
            let below = stops.partition_point(|&stop| i128::from(stop) <= new.min).checked_sub(1);
            let above = stops.partition_point(|&stop| i128::from(stop) < new.max);
            let min = below.and_then(stop_at).map_or(extreme.min, |stop| stop.max(extreme.min));
            let max = stop_at(above).map_or(extreme.max, |stop| stop.min(extreme.max));
            let min = if new.min < old.min { min } else { old.min };
            let max = if new.max > old.max { max } else { old.max };
            wider.set_bounds(view, Interval::new(min, max));
        }
        // Carries would otherwise uncover one more bit on each iteration of a loop.
        if wider.bits != self.bits {
            let lowest_unknown = wider.bits.unknown().trailing_zeros();
            let newly_unknown = KnownBits::of_range(wider.umin(), wider.umax()).unknown();
            let unknown = newly_unknown >> lowest_unknown << lowest_unknown;
            wider.bits = KnownBits::new(wider.bits.ones(), wider.bits.unknown() | unknown);
        }
        wider.aligned()
    }

    /// Moves each bound inwards to a number with the known low bits, so that a counter which steps by 4 is
    /// seen to stop at 396 when it must not equal 400. Linux does not do this.
    pub(crate) fn aligned(mut self) -> Self {
        for view in View::ALL {
            let step = 1_i128 << self.bits.unknown().trailing_zeros().min(view.size.bits());
            let (Interval { min, max }, low) = (self.bounds(view), i128::from(self.bits.ones()));
            self.restrict(
                view,
                Interval::new(min + (low - min).rem_euclid(step), max - (max - low).rem_euclid(step)),
            );
        }
        self
    }

    #[inline]
    pub(crate) fn bounds(&self, view: View) -> Interval {
        match view {
            View::U64 => Interval::new(self.unsigned[0], self.unsigned[1]),
            View::S64 => Interval::new(self.signed[0], self.signed[1]),
            View::U32 => Interval::new(self.low_unsigned[0], self.low_unsigned[1]),
            _ => Interval::new(self.low_signed[0], self.low_signed[1]),
        }
    }

    #[inline]
    fn set_bounds(&mut self, view: View, Interval { min, max }: Interval) {
        match view {
            View::U64 => self.unsigned = [min as u64, max as u64],
            View::S64 => self.signed = [min as i64, max as i64],
            View::U32 => self.low_unsigned = [min as u32, max as u32],
            _ => self.low_signed = [min as i32, max as i32],
        }
    }

    /// Drops the numbers that `view` reads as outside `interval`. `None` if that is all of them.
    #[inline]
    fn restrict(&mut self, view: View, interval: Interval) -> Option<()> {
        self.set_bounds(view, self.bounds(view).meet(interval)?);
        Some(())
    }

    /// Drops the numbers that lack `bits`. `None` if that is all of them.
    fn restrict_bits(&mut self, bits: KnownBits) -> Option<()> {
        self.bits.overlaps(bits).then(|| self.bits = self.bits.meet(bits))
    }

    /// The numbers with these bits, and within whichever bounds are given.
    fn derive(bits: KnownBits, bounds: impl IntoIterator<Item = (View, Option<Interval>)>) -> Self {
        let mut result = Self { bits, ..Self::UNKNOWN };
        let possible = bounds.into_iter().all(|(view, interval)| {
            interval.is_none_or(|interval| result.restrict(view, interval).is_some())
        });
        // Only the operands of an impossible path contradict each other, and there any result is sound.
        if possible {
            result.reconciled().unwrap_or_else(|| result.reconciled_by_force())
        } else {
            Self::UNKNOWN
        }
    }

    /// Tightens each description by the others. `None` if they contradict each other.
    pub(crate) fn reconciled(self) -> Option<Self> {
        if self.umax() <= i32::MAX as u64 { self.reconciled_if_small() } else { self.reconciled_in_general() }
    }

    /// What Linux 6.12 makes of descriptions that may contradict each other. A bit that the bounds say is 1 is then 1,
    /// whatever was known of it, and bounds that still allow no number are dropped.
    fn reconciled_by_force(self) -> Self {
        let shared = |size: Size| {
            let [unsigned, signed] = [View::unsigned(size), View::signed(size)].map(|view| self.bounds(view));
            let (bits, signed) = (self.bits.truncate(size), if signed.min >= 0 { signed } else { unsigned });
            // These ends may be the wrong way round.
            let (min, max) = (unsigned.min.max(signed.min) as u64, unsigned.max.min(signed.max) as u64);
            KnownBits::of_range(min.max(bits.ones()), max.min(bits.possible()))
        };
        let low = KnownBits::UNKNOWN.with_low(Size::Word, shared(Size::Word));
        let forced = Self { bits: self.bits.meet(shared(Size::Double)).meet(low), ..self };
        forced.reconciled().unwrap_or_else(|| forced.without_bounds())
    }

    /// A short cut for most numbers: below 2^31 every view reads the same, so one interval serves them all.
    fn reconciled_if_small(self) -> Option<Self> {
        let narrowed = |bits: KnownBits, [min, max]: [i64; 2]| {
            let min = min.max(i64::try_from(bits.ones()).ok()?);
            let max = max.min(bits.possible() as i64 & i64::from(i32::MAX));
            (min <= max).then_some([min, max])
        };
        let (unsigned, signed) = (self.low_unsigned.map(i64::from), self.low_signed.map(i64::from));
        let min = (self.umin() as i64).max(self.smin()).max(unsigned[0]).max(signed[0]);
        let max = (self.umax() as i64).min(self.smax()).min(unsigned[1]).min(signed[1]);
        let [min, max] = narrowed(self.bits, [min, max])?;
        let shared = KnownBits::of_range(min as u64, max as u64);
        let bits = self.bits.overlaps(shared).then(|| self.bits.meet(shared))?;
        let bounds = narrowed(bits, [min, max])?;
        Some(Self {
            bits,
            unsigned: bounds.map(|bound| bound as u64),
            signed: bounds,
            low_unsigned: bounds.map(|bound| bound as u32),
            low_signed: bounds.map(|bound| bound as i32),
        })
    }

    fn reconciled_in_general(mut self) -> Option<Self> {
        self.bounds_from_bits()?;
        if let Some(value) = self.as_constant() {
            return Some(Self::constant(value));
        }
        for _ in 0..3 {
            let before = self;
            self.bounds_from_bounds()?;
            if self == before {
                break;
            }
        }
        self.restrict_bits(KnownBits::of_range(self.umin(), self.umax()))?;
        let low = KnownBits::of_range(self.low_unsigned[0].into(), self.low_unsigned[1].into());
        self.restrict_bits(KnownBits::UNKNOWN.with_low(Size::Word, low))?;
        self.bounds_from_bits()?;
        Some(self)
    }

    #[inline]
    fn bounds_from_bits(&mut self) -> Option<()> {
        for view in View::ALL {
            // A sign bit counts the other way round.
            let sign = if view.signed { self.bits.unknown() & 1 << (view.size.bits() - 1) } else { 0 };
            let (least, greatest) = (self.bits.ones() | sign, self.bits.possible() & !sign);
            self.restrict(view, Interval::new(view.read(least), view.read(greatest)))?;
        }
        Some(())
    }

    #[inline]
    fn bounds_from_bounds(&mut self) -> Option<()> {
        for wide in [View::U64, View::S64] {
            self.carry_over(wide, View::U32)?;
            self.carry_over(wide, View::S32)?;
        }
        self.carry_over(View::U32, View::S32)?;
        self.carry_over(View::S32, View::U32)?;
        self.carry_over(View::U64, View::S64)?;
        self.carry_over(View::S64, View::U64)?;

        // The extremes of the whole register must have low halves that are possible.
        let low = self.bounds(View::U32);
        for wide in [View::U64, View::S64] {
            let high = self.bounds(wide).map(|bound| bound >> 32 << 32);
            self.restrict(wide, Interval::new(high.min | low.min, high.max | low.max))?;
        }
        // A number that fits 32 signed bits equals its low half.
        if View::S32.everything().covers(self.bounds(View::S64)) && self.low_signed[0] >= 0 {
            self.restrict(View::S64, self.bounds(View::S32))?;
            self.restrict(View::U64, self.bounds(View::S32))?;
        }
        Some(())
    }

    /// Restricts the view `to` by the bounds of the view `from`, which is at least as wide.
    #[inline]
    fn carry_over(&mut self, from: View, to: View) -> Option<()> {
        match self.bounds(from).wrapped(to) {
            Wrapped::Whole(interval) => self.restrict(to, interval),
            Wrapped::Split(..) if from.size != to.size => Some(()),
            Wrapped::Split(low, high) => {
                let pieces = [low, high].into_iter().filter_map(|piece| piece.meet(self.bounds(to)));
                self.restrict(to, pieces.reduce(Interval::join)?)
            }
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bounded_as_signed = self.smin() > i64::MIN && self.smax() < i64::MAX;
        match self.as_constant() {
            Some(_) => write!(f, "the number {}", self.smin()),
            None if bounded_as_signed => write!(f, "a number from {} to {}", self.smin(), self.smax()),
            None => f.write_str("a number without bounds"),
        }
    }
}
