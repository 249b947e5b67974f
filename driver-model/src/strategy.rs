//! The operations for which the driver picks one of several sequences, by the span of an operand.

use crate::observe::Span;

/// A shift by a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shift {
    /// The register is taken for a constant, of which the low 8 bits count.
    Constant(u8),
    /// The amount is below 32.
    Short,
    /// The amount is at least 32.
    Long,
    /// The code tests which.
    Either,
}

impl Shift {
    pub(crate) fn by(amount: Span) -> Self {
        match amount.constant() {
            Some(constant) => Self::Constant(constant as u8),
            None if amount.max < 32 => Self::Short,
            None if amount.min >= 32 => Self::Long,
            None => Self::Either,
        }
    }
}

/// Whether a product is computed by the 16 × 16 bit multiplier, which has no high word.
pub(crate) fn is_short_multiply(left: Span, right: Span) -> bool {
    left.max.max(right.max) <= 0xffff
}

/// An atomic add.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Addend {
    /// At most 16 bits, which travel inside the command.
    Short,
    /// Sent through the transfer registers.
    Long,
    /// The code tests which.
    Either,
}

impl Addend {
    pub(crate) fn of(addend: Span) -> Self {
        match (addend.may_be_short, addend.possible > 0xffff) {
            (_, false) => Self::Short,
            (false, true) => Self::Long,
            (true, true) => Self::Either,
        }
    }
}

/// A division of 32 bits by a constant, by the method of Granlund and Montgomery ("Division by Invariant
/// Integers using Multiplication", 1994).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Division {
    /// The divisor is above 2^31, so the quotient is the result of comparing with it.
    Compare,
    /// The divisor is 2 to this power.
    Shift(u32),
    /// The high word of a product, shifted right.
    Multiply {
        /// The reciprocal.
        factor: u32,
        /// Whether the dividend is shifted before it is multiplied.
        shifts_first: bool,
        /// The last shift.
        shift: u32,
    },
    /// The same with a factor of 33 bits, whose top bit takes a subtraction, a shift and an addition.
    MultiplyAndAdd {
        /// The low 32 bits of the reciprocal.
        factor: u32,
        /// The last shift.
        shift: u32,
    },
}

impl Division {
    /// There is no method for a divisor of 0.
    pub fn by(divisor: u32) -> Option<Self> {
        let zeros = divisor.trailing_zeros();
        Some(match divisor {
            0 => return None,
            0x8000_0001.. => Self::Compare,
            _ if divisor.is_power_of_two() => Self::Shift(zeros),
            _ => match reciprocal(divisor, 32) {
                (factor, shift) if factor >> 32 == 0 => {
                    Self::Multiply { factor: factor as u32, shifts_first: false, shift }
                }
                (factor, shift) if zeros == 0 => {
                    Self::MultiplyAndAdd { factor: factor as u32, shift: shift - 1 }
                }
                _ => {
                    let (factor, shift) = reciprocal(divisor >> zeros, 32 - zeros);
                    Self::Multiply { factor: factor as u32, shifts_first: true, shift }
                }
            },
        })
    }

    /// Whether it ends with a shift by 0. The driver encodes that like any other amount, and the
    /// microengine reads it as "shift by the previous operand".
    pub fn shifts_by_zero(self) -> bool {
        matches!(
            self,
            Self::Shift(0) | Self::Multiply { shift: 0, .. } | Self::MultiplyAndAdd { shift: 0, .. }
        )
    }
}

/// The factor and the least shift that divide numbers of `precision` bits by `divisor`.
fn reciprocal(divisor: u32, precision: u32) -> (u64, u32) {
    let bits = divisor.next_power_of_two().ilog2();
    let scaled_one = 1u64 << (32 + bits);
    let least = scaled_one / u64::from(divisor);
    let most = (scaled_one + (scaled_one >> precision)) / u64::from(divisor);
    // Both bounds can be halved for as long as they stay different.
    let spare = (least ^ most).checked_ilog2().unwrap_or(0).min(bits);
    (most >> spare, bits - spare)
}

#[cfg(test)]
mod tests {
    use super::Division;

    #[test]
    fn the_divisors_that_need_no_final_shift_are_the_known_ones() {
        let unshifted =
            (0..=730).filter(|&divisor| Division::by(divisor).is_some_and(Division::shifts_by_zero));
        assert_eq!(Vec::from_iter(unshifted), [1, 28, 56, 112, 216, 224, 304, 432, 448, 608, 641, 672, 720]);
    }
}
