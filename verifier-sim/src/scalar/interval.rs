//! Intervals of exact integers, and the four ways in which a register can be read as one.
//!
//! Computing in 128 bits means that no bound overflows, so one rule serves signed and unsigned numbers of
//! both widths: work out the exact interval, then see whether it fits the view.

use xdpfit_bpf::Size;

/// A reading of the low part of a register as an integer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct View {
    pub(crate) size: Size,
    pub(crate) signed: bool,
}

impl View {
    pub(crate) const U64: Self = Self::unsigned(Size::Double);
    pub(crate) const S64: Self = Self::signed(Size::Double);
    pub(crate) const U32: Self = Self::unsigned(Size::Word);
    pub(crate) const S32: Self = Self::signed(Size::Word);
    /// The views that a [`Scalar`](super::Scalar) keeps bounds for, narrow ones first.
    pub(crate) const ALL: [Self; 4] = [Self::U32, Self::S32, Self::U64, Self::S64];

    pub(crate) const fn unsigned(size: Size) -> Self {
        Self { size, signed: false }
    }

    pub(crate) const fn signed(size: Size) -> Self {
        Self { size, signed: true }
    }

    /// The views of [`Self::ALL`] that see no more than the low `size` of a register.
    pub(crate) fn within(size: Size) -> &'static [Self] {
        if size == Size::Double { &Self::ALL } else { &Self::ALL[..2] }
    }

    /// The integer that a register holding `bits` is read as.
    #[inline]
    pub(crate) fn read(self, bits: u64) -> i128 {
        if self.signed { self.size.sign_extend(bits).into() } else { self.size.truncate(bits).into() }
    }

    /// Every integer that can be read.
    #[inline]
    pub(crate) fn everything(self) -> Interval {
        let count = 1_i128 << self.size.bits();
        let min = if self.signed { -count / 2 } else { 0 };
        Interval::new(min, min + count - 1)
    }
}

/// The integers from `min` to `max`, inclusive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Interval {
    pub(crate) min: i128,
    pub(crate) max: i128,
}

impl Interval {
    #[inline]
    pub(crate) fn new(min: impl Into<i128>, max: impl Into<i128>) -> Self {
        Self { min: min.into(), max: max.into() }
    }

    #[inline]
    pub(crate) fn covers(self, other: Self) -> bool {
        self.min <= other.min && other.max <= self.max
    }

    pub(crate) fn join(self, other: Self) -> Self {
        Self::new(self.min.min(other.min), self.max.max(other.max))
    }

    /// The integers in both, unless there are none.
    #[inline]
    pub(crate) fn meet(self, other: Self) -> Option<Self> {
        let both = Self::new(self.min.max(other.min), self.max.min(other.max));
        (both.min <= both.max).then_some(both)
    }

    /// The result of an operation that keeps the order.
    pub(crate) fn map(self, monotonic: impl Fn(i128) -> i128) -> Self {
        Self::new(monotonic(self.min), monotonic(self.max))
    }

    /// The products, unless one overflows even 128 bits.
    pub(crate) fn times(self, other: Self) -> Option<Self> {
        let by = |factor: i128| {
            let (first, last) = (self.min.checked_mul(factor)?, self.max.checked_mul(factor)?);
            Some(Self::new(first.min(last), first.max(last)))
        };
        Some(by(other.min)?.join(by(other.max)?))
    }

    /// This interval, if `view` can hold all of it.
    pub(crate) fn fitting(self, view: View) -> Option<Self> {
        view.everything().covers(self).then_some(self)
    }

    /// What `view` reads these integers as, once they have wrapped around.
    #[inline]
    pub(crate) fn wrapped(self, view: View) -> Wrapped {
        let everything = view.everything();
        let (first, last) = (view.read(self.min as u64), view.read(self.max as u64));
        if self.max - self.min > everything.max - everything.min {
            Wrapped::Whole(everything)
        } else if first <= last {
            Wrapped::Whole(Self::new(first, last))
        } else {
            Wrapped::Split(Self::new(everything.min, last), Self::new(first, everything.max))
        }
    }
}

/// An interval after wrapping around.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Wrapped {
    /// It is still one piece.
    Whole(Interval),
    /// It has a piece at each end of the view.
    Split(Interval, Interval),
}

impl Wrapped {
    pub(crate) fn whole(self) -> Option<Interval> {
        match self {
            Self::Whole(interval) => Some(interval),
            Self::Split(..) => None,
        }
    }
}
