//! Numbers of which each bit is 0, 1 or unknown: the "tristate numbers" of Linux's verifier.
//!
//! Addition and multiplication follow Vishwanathan and others, "Sound, Precise, and Fast Abstract
//! Interpretation with Tristate Numbers" (CGO 2022).

use xdpfit_bpf::Size;

/// The bits that every member of a set of 64-bit numbers has in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KnownBits {
    ones: u64,
    unknown: u64,
}

impl KnownBits {
    pub(crate) const UNKNOWN: Self = Self { ones: 0, unknown: u64::MAX };

    pub(crate) const fn constant(value: u64) -> Self {
        Self { ones: value, unknown: 0 }
    }

    /// `value`, except for the bits of `unknown`.
    pub(crate) const fn new(value: u64, unknown: u64) -> Self {
        Self { ones: value & !unknown, unknown }
    }

    /// The leading bits that the numbers from `min` to `max` share.
    pub(crate) fn of_range(min: u64, max: u64) -> Self {
        Self::new(min, u64::MAX.checked_shr((min ^ max).leading_zeros()).unwrap_or(0))
    }

    /// The bits that are certainly 1.
    pub fn ones(self) -> u64 {
        self.ones
    }

    /// The bits that may be either.
    pub fn unknown(self) -> u64 {
        self.unknown
    }

    /// The bits that may be 1.
    pub fn possible(self) -> u64 {
        self.ones | self.unknown
    }

    /// The number, if every bit is known.
    pub fn as_constant(self) -> Option<u64> {
        (self.unknown == 0).then_some(self.ones)
    }

    /// Whether `value` has these bits.
    pub fn contains(self, value: u64) -> bool {
        value & !self.unknown == self.ones
    }

    /// Whether everything that has the bits of `other` has these.
    pub(crate) fn covers(self, other: Self) -> bool {
        other.unknown & !self.unknown == 0 && self.contains(other.ones)
    }

    /// Whether some number has both these bits and those of `other`.
    pub(crate) fn overlaps(self, other: Self) -> bool {
        (self.ones ^ other.ones) & !self.unknown & !other.unknown == 0
    }

    /// What is known of a number of either set.
    pub(crate) fn join(self, other: Self) -> Self {
        Self::new(self.ones, self.unknown | other.unknown | (self.ones ^ other.ones))
    }

    /// What is known of a number of both sets.
    pub(crate) fn meet(self, other: Self) -> Self {
        Self::new(self.ones | other.ones, self.unknown & other.unknown)
    }

    pub(crate) fn truncate(self, size: Size) -> Self {
        self.map(|bits| size.truncate(bits))
    }

    /// These bits, with the low `size` of them replaced by those of `low`.
    pub(crate) fn with_low(self, size: Size, low: Self) -> Self {
        self.map(|bits| bits ^ size.truncate(bits)).or(low.truncate(size))
    }

    /// The result of an operation that only moves, copies or clears bits.
    pub(crate) fn map(self, rearrange: impl Fn(u64) -> u64) -> Self {
        Self { ones: rearrange(self.ones), unknown: rearrange(self.unknown) }
    }

    pub(crate) fn and(self, other: Self) -> Self {
        let ones = self.ones & other.ones;
        Self { ones, unknown: self.possible() & other.possible() & !ones }
    }

    pub(crate) fn or(self, other: Self) -> Self {
        let ones = self.ones | other.ones;
        Self { ones, unknown: (self.unknown | other.unknown) & !ones }
    }

    pub(crate) fn xor(self, other: Self) -> Self {
        Self::new(self.ones ^ other.ones, self.unknown | other.unknown)
    }

    /// A carry is known wherever the least and the greatest sum agree on it.
    pub(crate) fn plus(self, other: Self) -> Self {
        let least = self.ones.wrapping_add(other.ones);
        let greatest = self.possible().wrapping_add(other.possible());
        Self::new(least, (least ^ greatest) | self.unknown | other.unknown)
    }

    pub(crate) fn minus(self, other: Self) -> Self {
        let least = self.ones.wrapping_sub(other.possible());
        let greatest = self.possible().wrapping_sub(other.ones);
        Self::new(least, (least ^ greatest) | self.unknown | other.unknown)
    }

    /// Long multiplication: the product of the known ones, plus each partial product that is uncertain.
    pub(crate) fn times(self, other: Self) -> Self {
        let mut uncertain = Self::constant(0);
        for bit in 0..u64::BITS - self.possible().leading_zeros() {
            if self.ones >> bit & 1 != 0 {
                uncertain = uncertain.plus(Self::new(0, other.unknown << bit));
            } else if self.unknown >> bit & 1 != 0 {
                uncertain = uncertain.plus(Self::new(0, other.possible() << bit));
            }
        }
        uncertain.plus(Self::constant(self.ones.wrapping_mul(other.ones)))
    }

    /// Long multiplication that tries each unknown bit both ways, which keeps more low bits known.
    pub(crate) fn times_by_cases(self, other: Self) -> Self {
        let mut product = Self::constant(0);
        for bit in 0..u64::BITS - self.possible().leading_zeros() {
            let with_bit = product.plus(other.map(|bits| bits << bit));
            if self.ones >> bit & 1 != 0 {
                product = with_bit;
            } else if self.unknown >> bit & 1 != 0 {
                product = product.join(with_bit);
            }
        }
        product
    }
}
