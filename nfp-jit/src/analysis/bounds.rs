//! What is known of a 32-bit value: an unsigned interval, and the bits that are surely 0 or 1.

use crate::ir::Op;

const SIGN: u32 = 1 << 31;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) struct Bounds {
    pub(crate) min: u32,
    pub(crate) max: u32,
    pub(crate) zeros: u32,
    pub(crate) ones: u32,
}

impl Default for Bounds {
    fn default() -> Self {
        Self::ANY
    }
}

impl Bounds {
    pub(crate) const ANY: Self = Self { min: 0, max: u32::MAX, zeros: 0, ones: 0 };

    pub(crate) fn exactly(number: u32) -> Self {
        Self { min: number, max: number, zeros: !number, ones: number }
    }

    pub(crate) fn between(min: u32, max: u32) -> Self {
        let shared = !u32::MAX.checked_shr((min ^ max).leading_zeros()).unwrap_or(0);
        Self { min, max, zeros: !min & shared, ones: min & shared }
    }

    pub(crate) fn with_bits(zeros: u32, ones: u32) -> Self {
        Self { min: ones, max: !zeros, zeros, ones }
    }

    pub(crate) fn constant(self) -> Option<u32> {
        (self.min == self.max).then_some(self.min)
    }

    /// What holds of a value that lies in either.
    pub(crate) fn union(self, other: Self) -> Self {
        Self {
            min: self.min.min(other.min),
            max: self.max.max(other.max),
            zeros: self.zeros & other.zeros,
            ones: self.ones & other.ones,
        }
    }

    /// What holds of a value that lies in both, unless plainly none does.
    pub(crate) fn intersection(self, other: Self) -> Option<Self> {
        let (min, max) = (self.min.max(other.min), self.max.min(other.max));
        let interval = Self::between(min, max);
        let zeros = self.zeros | other.zeros | interval.zeros;
        let ones = self.ones | other.ones | interval.ones;
        let both = Self { min: min.max(ones), max: max.min(!zeros), zeros, ones };
        (zeros & ones == 0 && both.min <= both.max).then_some(both)
    }

    /// [`Self::intersection`], for facts that can conflict only in code that never runs.
    pub(crate) fn narrowed(self, other: Self) -> Self {
        self.intersection(other).unwrap_or(self)
    }

    pub(crate) fn signed(self) -> (i32, i32) {
        if (self.min ^ self.max) & SIGN == 0 {
            (self.min as i32, self.max as i32)
        } else {
            (i32::MIN, i32::MAX)
        }
    }

    /// The bounds of an operation's result.
    pub(crate) fn of(op: &Op, args: &[Self]) -> Self {
        if args.iter().all(|arg| arg.min == arg.max) && (op.is_pure() || matches!(op, Op::Const(_))) {
            let numbers: smallvec::SmallVec<[u32; 4]> = args.iter().map(|arg| arg.min).collect();
            if let Some(number) = op.evaluate(&numbers) {
                return Self::exactly(number);
            }
        }
        match (op, args) {
            (Op::Fields(shape), _) => Self::fields(shape, args),
            (Op::Load { bytes, .. }, _) => Self::between(0, u32::MAX >> (32 - 8 * bytes)),
            (&Op::Headroom { min, max }, _) => Self::between(min.into(), max.into()),
            (Op::Copy, &[a]) => a,
            (_, &[a, b]) => Self::binary(op, a, b),
            (_, &[a_low, a_high, b_low, b_high]) => Self::wide(op, [a_low, a_high], [b_low, b_high]),
            _ => Self::ANY,
        }
    }

    fn fields(shape: &crate::ir::Shape, args: &[Self]) -> Self {
        let (mut zeros, mut ones) = (u32::MAX, 0);
        for (&(rotate, mask), arg) in shape.parts.iter().zip(args) {
            zeros &= arg.zeros.rotate_right(rotate) | !mask;
            ones |= arg.ones.rotate_right(rotate) & mask;
        }
        let flipped = (zeros | ones) & shape.flip;
        let bits = Self::with_bits(zeros ^ flipped, ones ^ flipped);
        // A plain shift also keeps the order of values.
        let (&[(rotate, mask)], &[arg], 0) = (&shape.parts[..], args, shape.flip) else { return bits };
        let (kept, left) = (mask | arg.zeros.rotate_right(rotate), (32 - rotate) % 32);
        if mask & !(u32::MAX >> rotate) == 0 {
            let min = if !kept & u32::MAX >> rotate == 0 { arg.min >> rotate } else { 0 };
            bits.narrowed(Self::between(min, arg.max >> rotate))
        } else if kept == u32::MAX && arg.max.leading_zeros() >= left {
            bits.narrowed(Self::between(arg.min << left, arg.max << left))
        } else {
            bits
        }
    }

    fn binary(op: &Op, a: Self, b: Self) -> Self {
        let product = |x: u32, y: u32| u64::from(x) * u64::from(y);
        match op {
            Op::Add => a.plus(b),
            Op::Sub => a.minus(b),
            Op::And => Self::with_bits(a.zeros | b.zeros, a.ones & b.ones)
                .narrowed(Self::between(0, a.max.min(b.max))),
            Op::Or => Self::with_bits(a.zeros & b.zeros, a.ones | b.ones),
            Op::Xor => {
                Self::with_bits(a.zeros & b.zeros | a.ones & b.ones, a.zeros & b.ones | a.ones & b.zeros)
            }
            Op::Shl if b.max < 32 && a.max.leading_zeros() >= b.max => {
                Self::between(a.min << b.min, a.max << b.max).aligned(a.zeros.trailing_ones() + b.min)
            }
            Op::Shr if b.max < 32 => Self::between(a.min >> b.max, a.max >> b.min),
            Op::Shr => Self::between(0, a.max),
            Op::Sar if a.max < SIGN => Self::binary(&Op::Shr, a, b),
            Op::Mul => {
                let interval =
                    u32::try_from(product(a.max, b.max)).map(|max| Self::between(a.min * b.min, max));
                interval.unwrap_or(Self::ANY).aligned(a.zeros.trailing_ones() + b.zeros.trailing_ones())
            }
            Op::MulHigh => Self::between(0, (product(a.max, b.max) >> 32) as u32),
            Op::Equal => Self::truth(false, a.intersection(b).is_none()),
            Op::Below => Self::truth(a.max < b.min, a.min >= b.max),
            Op::Less => Self::truth(a.signed().1 < b.signed().0, a.signed().0 >= b.signed().1),
            _ => Self::ANY,
        }
    }

    fn wide(op: &Op, [a_low, a_high]: [Self; 2], [b_low, b_high]: [Self; 2]) -> Self {
        let ordered = |high_op: &Op| {
            let low = Self::binary(&Op::Below, a_low, b_low).constant();
            let less = Self::of(high_op, &[a_high, b_high]).constant();
            let greater = Self::of(high_op, &[b_high, a_high]).constant();
            Self::truth(
                less == Some(1) || (greater == Some(0) && low == Some(1)),
                greater == Some(1) || (less == Some(0) && low == Some(0)),
            )
        };
        match *op {
            Op::AddHigh => {
                let carries = |x: u32, y: u32| u32::from(x.checked_add(y).is_none());
                let carry = Self::between(carries(a_low.min, b_low.min), carries(a_low.max, b_low.max));
                a_high.plus(b_high).plus(carry)
            }
            Op::SubHigh => a_high.minus(b_high).minus(Self::binary(&Op::Below, a_low, b_low)),
            // Neither a quotient nor a remainder exceeds the dividend.
            Op::Divide { remainder, high } => {
                let divisor_fits = b_high.max == 0 && b_low.min > 0;
                match (high, remainder && divisor_fits, a_high.max) {
                    (true, true, _) => Self::exactly(0),
                    (true, false, max) => Self::between(0, max),
                    (false, true, _) => Self::between(0, b_low.max - 1),
                    (false, false, 0) if divisor_fits => Self::between(0, a_low.max / b_low.min),
                    (false, false, 0) => Self::between(0, a_low.max),
                    (false, false, _) => Self::ANY,
                }
            }
            Op::EqualWide => Self::truth(
                false,
                a_low.intersection(b_low).is_none() || a_high.intersection(b_high).is_none(),
            ),
            Op::BelowWide => ordered(&Op::Below),
            Op::LessWide => ordered(&Op::Less),
            _ => Self::ANY,
        }
    }

    fn truth(always: bool, never: bool) -> Self {
        Self::between(u32::from(always), u32::from(always || !never))
    }

    /// Also a multiple of `1 << bits`.
    pub(crate) fn aligned(self, bits: u32) -> Self {
        self.narrowed(Self::with_bits(!u32::MAX.checked_shl(bits).unwrap_or(0), 0))
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        let alignment = (self.zeros & other.zeros).trailing_ones();
        Self::wrapping(self.min.overflowing_add(other.min), self.max.overflowing_add(other.max))
            .aligned(alignment)
    }

    pub(crate) fn minus(self, other: Self) -> Self {
        let alignment = (self.zeros & other.zeros).trailing_ones();
        Self::wrapping(self.min.overflowing_sub(other.max), self.max.overflowing_sub(other.min))
            .aligned(alignment)
    }

    /// An interval stays one if both of its ends wrapped, or neither.
    fn wrapping((min, min_wrapped): (u32, bool), (max, max_wrapped): (u32, bool)) -> Self {
        if min_wrapped == max_wrapped { Self::between(min, max) } else { Self::ANY }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::Shape;
    use crate::testing::edgy_number;

    /// A number, and bounds that hold it.
    fn sample(random: &mut fastrand::Rng) -> (u32, Bounds) {
        let number = edgy_number(random);
        let mut bounds = Bounds::exactly(number);
        for _ in 0..random.u32(0..3) {
            bounds = bounds.union(Bounds::exactly(edgy_number(random)));
        }
        (number, bounds)
    }

    #[test]
    fn a_result_lies_within_its_bounds() {
        use Op::*;
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let (rotate, mask) = (random.u32(0..32), edgy_number(&mut random));
            let flip = if random.bool() { 0 } else { edgy_number(&mut random) };
            let shape = |parts: &[(u32, u32)]| Fields(Shape { parts: parts.into(), flip });
            let unary = [shape(&[(rotate, mask)]), shape(&[(rotate, u32::MAX >> rotate)])];
            let fields = shape(&[(rotate, mask), (random.u32(0..32), !mask)]);
            let binary = [Add, Sub, And, Or, Xor, Shl, Shr, Sar, Mul, MulHigh, Equal, Below, Less, fields];
            let divide = Divide { remainder: random.bool(), high: random.bool() };
            let wide = [AddHigh, SubHigh, EqualWide, BelowWide, LessWide, divide];
            for (ops, count) in [(&unary[..], 1), (&binary[..], 2), (&wide[..], 4)] {
                let (numbers, args): (Vec<_>, Vec<_>) = (0..count).map(|_| sample(&mut random)).unzip();
                for op in ops {
                    let (result, bounds) = (op.evaluate(&numbers).unwrap(), Bounds::of(op, &args));
                    let holds = bounds.intersection(Bounds::exactly(result)).is_some();
                    assert!(holds, "{op:?} of {numbers:x?} within {args:x?} is outside {bounds:x?}");
                }
            }
        }
    }
}
