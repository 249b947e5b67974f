//! Sets of numbers.

mod known_bits;

pub use known_bits::KnownBits;

/// A set of 64-bit numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scalar(KnownBits);

#[allow(missing_docs)]
impl Scalar {
    pub const UNKNOWN: Self = Self(KnownBits::UNKNOWN);
    pub const ZERO: Self = Self(KnownBits::constant(0));
    pub fn bits(&self) -> KnownBits {
        self.0
    }
    pub fn as_constant(&self) -> Option<u64> {
        self.0.as_constant()
    }
    pub fn contains(&self, value: u64) -> bool {
        self.0.contains(value)
    }
    pub fn umin(&self) -> u64 {
        0
    }
    pub fn umax(&self) -> u64 {
        u64::MAX
    }
    pub fn smin(&self) -> i64 {
        i64::MIN
    }
    pub fn smax(&self) -> i64 {
        i64::MAX
    }
    /// The low half, zero-extended.
    pub fn low_half(&self) -> Self {
        *self
    }
}

impl std::fmt::Display for Scalar {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a number")
    }
}
