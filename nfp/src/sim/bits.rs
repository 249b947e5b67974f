//! Words whose bits may each be undefined, and arithmetic that tracks which.
//!
//! Good microcode handles junk all the time: it reads past the end of a packet before checking its
//! length, and merges bytes into fresh stack words. So a result bit is undefined only if an undefined
//! input bit could change it, and it is the *use* of such a bit that is an error.

use std::fmt;
use std::ops::{BitAnd, BitOr, BitXor, Not};

use crate::Condition;

/// A 32-bit value. It is displayed in hexadecimal, with `?` for each digit that is not wholly defined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bits {
    /// Undefined bits are computed like any other, so that the firmware's own can be checked on exit.
    pub(super) value: u32,
    pub(super) undefined: u32,
}

impl Bits {
    pub(super) const JUNK: Bits = Bits { value: 0xdead_beef, undefined: u32::MAX };
    pub(super) const ZERO: Bits = Bits::known(0);

    pub(super) const fn known(value: u32) -> Bits {
        Bits { value, undefined: 0 }
    }

    /// The value, if every bit is defined.
    pub fn defined(self) -> Option<u32> {
        self.defined_under(u32::MAX)
    }

    /// The bits under `mask`, if those are defined.
    pub fn defined_under(self, mask: u32) -> Option<u32> {
        (self.undefined & mask == 0).then_some(self.value & mask)
    }

    /// Moves bits about, or replaces them with zeroes.
    #[inline]
    pub(super) fn map(self, rearrange: impl Fn(u32) -> u32) -> Bits {
        Bits { value: rearrange(self.value), undefined: rearrange(self.undefined) }
    }

    /// Takes the bits under `mask` from `other`.
    pub(super) fn merge(self, other: Bits, mask: u32) -> Bits {
        Bits {
            value: self.value & !mask | other.value & mask,
            undefined: self.undefined & !mask | other.undefined & mask,
        }
    }

    /// The low word of `self:low` shifted right by at most 32.
    pub(super) fn funnel(self, low: Bits, amount: u32) -> Bits {
        let shift = |high: u32, low: u32| ((u64::from(high) << 32 | u64::from(low)) >> amount) as u32;
        Bits { value: shift(self.value, low.value), undefined: shift(self.undefined, low.undefined) }
    }

    fn least(self) -> u32 {
        self.value & !self.undefined
    }

    fn greatest(self) -> u32 {
        self.value | self.undefined
    }

    /// The sum with a carry of 0 or 1, and its flags. Carries grow with the inputs, so one is defined
    /// if it is the same for the least and the greatest of them.
    #[inline(always)]
    pub(super) fn add_with_carry(self, other: Bits, carry: Bits) -> (Bits, Flags) {
        let sum = |a: u32, b: u32, carry: u32| u64::from(a) + u64::from(b) + u64::from(carry);
        let value = sum(self.value, other.value, carry.value);
        let differing = sum(self.least(), other.least(), carry.least())
            ^ sum(self.greatest(), other.greatest(), carry.greatest());
        let result =
            Bits { value: value as u32, undefined: differing as u32 | self.undefined | other.undefined };
        let overflow = (self ^ result) & (other ^ result);
        let carry = Bits { value: (value >> 32) as u32, undefined: (differing >> 32) as u32 };
        (result, Flags { sign_and_zero: result, others: carry.merge(overflow, Flags::OVERFLOW) })
    }

    /// The low and high words of the unsigned product.
    pub(super) fn multiply(self, other: Bits) -> [Bits; 2] {
        if self == Bits::ZERO || other == Bits::ZERO {
            return [Bits::ZERO; 2];
        }
        let product = u64::from(self.value) * u64::from(other.value);
        // An undefined bit reaches upward from its place times the other factor's lowest possible bit.
        let lowest_reached = |a: Bits, b: Bits| a.undefined.trailing_zeros() + b.greatest().trailing_zeros();
        let lowest = lowest_reached(self, other).min(lowest_reached(other, self));
        let any_undefined = self.undefined | other.undefined != 0;
        [
            Bits { value: product as u32, undefined: u32::MAX.checked_shl(lowest).unwrap_or(0) },
            Bits { value: (product >> 32) as u32, undefined: if any_undefined { u32::MAX } else { 0 } },
        ]
    }

    /// Whether it is zero, if the defined bits decide that.
    pub(super) fn is_zero(self) -> Option<bool> {
        if self.least() != 0 { Some(false) } else { self.defined().map(|_| true) }
    }
}

impl BitAnd for Bits {
    type Output = Bits;

    fn bitand(self, other: Bits) -> Bits {
        let undefined = (self.undefined | other.undefined) & self.greatest() & other.greatest();
        Bits { value: self.value & other.value, undefined }
    }
}

impl BitOr for Bits {
    type Output = Bits;

    fn bitor(self, other: Bits) -> Bits {
        !(!self & !other)
    }
}

impl BitXor for Bits {
    type Output = Bits;

    fn bitxor(self, other: Bits) -> Bits {
        Bits { value: self.value ^ other.value, undefined: self.undefined | other.undefined }
    }
}

impl Not for Bits {
    type Output = Bits;

    fn not(self) -> Bits {
        Bits { value: !self.value, ..self }
    }
}

impl fmt::Display for Bits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("0x")?;
        (0..8).rev().try_for_each(|digit| match self.map(|bits| bits >> (4 * digit)).defined_under(0xf) {
            Some(value) => write!(f, "{value:x}"),
            None => f.write_str("?"),
        })
    }
}

/// The condition codes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Flags {
    /// N and Z are kept as the result that they describe.
    sign_and_zero: Bits,
    /// C and V, and a bit that is undefined if Z is, whatever the result.
    others: Bits,
}

impl Flags {
    const CARRY: u32 = 1;
    const ZERO_IN_DOUBT: u32 = 2;
    const OVERFLOW: u32 = 1 << 31;
    pub(super) const JUNK: Flags = Flags::logical(Bits::JUNK);

    /// After an operation that destroys C and V.
    pub(super) const fn logical(result: Bits) -> Flags {
        Flags { sign_and_zero: result, others: Bits { value: 0, undefined: Flags::CARRY | Flags::OVERFLOW } }
    }

    /// C, as 0 or 1.
    pub(super) fn carry(self) -> Bits {
        self.others.map(|bits| bits & Flags::CARRY)
    }

    pub(super) fn only_carry(self) -> Flags {
        Flags { others: Flags::JUNK.others.merge(self.others, Flags::CARRY), ..Flags::JUNK }
    }

    pub(super) fn without_zero(self) -> Flags {
        Flags { others: self.others.merge(Bits::JUNK, Flags::ZERO_IN_DOUBT), ..self }
    }

    /// Whether `condition` holds, if the flags that it tests are defined.
    #[inline(always)]
    pub(super) fn test(&self, condition: Condition) -> Option<bool> {
        let flag = |bits: Bits, mask| bits.defined_under(mask).map(|bit| bit != 0);
        let zero =
            || self.sign_and_zero.is_zero().filter(|_| self.others.undefined & Flags::ZERO_IN_DOUBT == 0);
        let negative = || flag(self.sign_and_zero, 1 << 31);
        let less = || Some(negative()? != flag(self.others, Flags::OVERFLOW)?);
        Some(match condition {
            Condition::Equal => zero()?,
            Condition::NotEqual => !zero()?,
            Condition::Minus => negative()?,
            Condition::Plus => !negative()?,
            Condition::CarrySet => flag(self.others, Flags::CARRY)?,
            Condition::CarryClear => !flag(self.others, Flags::CARRY)?,
            Condition::Overflow => flag(self.others, Flags::OVERFLOW)?,
            Condition::NoOverflow => !flag(self.others, Flags::OVERFLOW)?,
            Condition::GreaterOrEqual => !less()?,
            Condition::Less => less()?,
            Condition::LessOrEqual => less()? | zero()?,
            Condition::Greater => !(less()? | zero()?),
            Condition::Always => true,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whatever the undefined input bits are, the bits of a result that count as defined must not change.
    #[test]
    fn defined_bits_do_not_depend_on_undefined_ones() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut sparse = || match random.u8(..4) {
            0 => 0,
            1 => u32::MAX << random.u32(..32),
            2 => random.u32(..) & random.u32(..) & random.u32(..),
            _ => random.u32(..),
        };
        let results = |[a, b, carry]: [Bits; 3]| {
            let (sum, flags) = a.add_with_carry(b, carry.map(|bits| bits & 1));
            let [low, high] = a.multiply(b);
            [a & b, a | b, a ^ b, sum, flags.others, low, high, a.funnel(b, 7)]
        };
        for _ in 0..20_000 {
            let inputs = [(); 3].map(|()| Bits { value: sparse(), undefined: sparse() });
            let filled = inputs.map(|input| Bits::known(input.value ^ sparse() & input.undefined));
            for (tracked, exact) in results(inputs).into_iter().zip(results(filled)) {
                assert_eq!(exact.undefined, 0);
                assert_eq!((tracked.value ^ exact.value) & !tracked.undefined, 0, "{inputs:x?}");
            }
        }
    }
}
