//! What arithmetic does to sets of numbers.

use xdpfit_bpf::{AluOp, ByteOrder, Size, Width};

use super::{Interval, KnownBits, Scalar, View};
use crate::Kernel;

impl Scalar {
    /// The results of `self op other`, or `None` where `kernel` forgets everything, even that a 32-bit
    /// result has no high half.
    pub(crate) fn apply(&self, op: AluOp, width: Width, other: &Self, kernel: Kernel) -> Option<Self> {
        let size = width.size();
        let right = other.constant_in(size);
        if op.is_shift() && other.as_constant().is_none_or(|amount| amount >= width.bits().into())
            || op.is_division() && (kernel == Kernel::Linux6_12 || right.is_none())
        {
            return None;
        }
        if let (Some(left), Some(right)) = (self.constant_in(size), right) {
            return Some(Self::constant(op.apply(width, left, right)));
        }
        let operation = Operation { op, size, left: self, right: other, kernel };
        let bounds = View::within(size).iter().map(|&view| (view, operation.bounds(view)));
        Some(Self::derive(operation.bits().truncate(size), bounds))
    }

    /// The 64-bit sums as Linux 6.12 gives them to a linked copy: each description is moved alone, and one that
    /// overflows is not restored from the others.
    pub(crate) fn plus_unreconciled(&self, other: &Self) -> Self {
        let operation = Operation {
            op: AluOp::Add,
            size: Size::Double,
            left: self,
            right: other,
            kernel: Kernel::Linux6_12,
        };
        let mut sum = Self { bits: operation.bits(), ..Self::UNKNOWN };
        for view in View::ALL {
            sum.set_bounds(view, operation.bounds(view).unwrap_or(view.everything()));
        }
        sum
    }

    /// The results of `-self`, or `None` as for [`Self::apply`].
    pub(crate) fn negate(&self, width: Width, kernel: Kernel) -> Option<Self> {
        Self::ZERO.apply(AluOp::Sub, width, self, kernel).filter(|_| kernel != Kernel::Linux6_12)
    }

    /// The results of a byte swap, or `None` as for [`Self::apply`].
    pub(crate) fn swap(&self, order: ByteOrder, size: Size, kernel: Kernel) -> Option<Self> {
        match (kernel, order) {
            (Kernel::Linux6_12, _) => None,
            (_, ByteOrder::Little) => Some(self.truncate(size)),
            _ => Some(Self::derive(self.bits.map(|bits| order.apply(size, bits)), [])),
        }
    }

    /// The low `size` of the numbers, zero-extended.
    pub(crate) fn truncate(&self, size: Size) -> Self {
        if self.fits(size) {
            return *self;
        }
        let bits = self.bits.truncate(size);
        if size == Size::Word {
            return Self::derive(bits, View::within(size).iter().map(|&v| (v, Some(self.bounds(v)))));
        }
        Self::derive(bits, [(View::U64, self.bounds(View::U64).wrapped(View::unsigned(size)).whole())])
    }

    /// The low `from` of the numbers, sign-extended to `width`.
    pub(crate) fn sign_extend(&self, from: Size, width: Width) -> Self {
        let (view, narrow) = (View::signed(width.size()), View::signed(from));
        if let Some(value) = self.constant_in(width.size()) {
            return Self::constant(width.size().truncate(from.sign_extend(value) as u64));
        }
        let one_sign = |interval: &Interval| interval.min >= 0 || interval.max < 0;
        let interval = self.bounds(view).wrapped(narrow).whole().filter(one_sign);
        let bounds = [(view, interval.or(Some(narrow.everything())))];
        Self::derive(KnownBits::UNKNOWN.truncate(width.size()), bounds)
    }
}

/// An operation whose result is tracked. The right operand of a shift or a division is a constant.
struct Operation<'a> {
    op: AluOp,
    size: Size,
    left: &'a Scalar,
    right: &'a Scalar,
    kernel: Kernel,
}

impl Operation<'_> {
    fn bits(&self) -> KnownBits {
        let (left, right) = (self.left.bits.truncate(self.size), self.right.bits.truncate(self.size));
        let amount = right.ones();
        match self.op {
            AluOp::Mov => right,
            AluOp::Add => left.plus(right),
            AluOp::Sub => left.minus(right),
            AluOp::Mul if self.kernel == Kernel::Linux6_12 => left.times(right),
            AluOp::Mul => left.times_by_cases(right),
            AluOp::And => left.and(right),
            AluOp::Or => left.or(right),
            AluOp::Xor => left.xor(right),
            AluOp::Lsh => left.map(|bits| bits << amount),
            AluOp::Rsh => left.map(|bits| bits >> amount),
            AluOp::Arsh => left.map(|bits| (self.size.sign_extend(bits) >> amount) as u64),
            AluOp::Div | AluOp::SDiv | AluOp::Mod | AluOp::SMod => KnownBits::UNKNOWN,
        }
    }

    /// The bounds of the result in `view`, if they follow from the operands' bounds.
    fn bounds(&self, view: View) -> Option<Interval> {
        let (left, right) = (self.left.bounds(view), self.right.bounds(view));
        let everything = view.everything();
        // The low half of a 64-bit shift right or division depends on the operand's high half.
        let is_whole = view.size == self.size;
        let amount = self.right.umin();
        match self.op {
            AluOp::Mov => Some(right),
            AluOp::Add => {
                self.after_overflow(view, Interval::new(left.min + right.min, left.max + right.max))
            }
            AluOp::Sub => {
                self.after_overflow(view, Interval::new(left.min - right.max, left.max - right.min))
            }
            AluOp::Mul if self.kernel == Kernel::Linux6_12 => {
                let is_small = |operand: Interval| operand.max >> (view.size.bits() / 2) == 0;
                left.times(right).filter(|_| !view.signed && is_small(left) && is_small(right))
            }
            AluOp::Mul => left.times(right)?.fitting(view),
            AluOp::And if !view.signed => Some(Interval::new(0, left.max.min(right.max))),
            AluOp::Or if !view.signed => Some(Interval::new(left.min.max(right.min), everything.max)),
            // The first half of how compilers sign-extend before cpu v4: `r <<= 32; r s>>= 32`.
            AluOp::Lsh if view == View::S64 && amount == 32 => {
                Some(self.left.bounds(View::S32).map(|low| low << 32))
            }
            AluOp::Lsh if !view.signed && amount < view.size.bits().into() => {
                let shifted = left.map(|bound| bound << amount);
                (shifted.max <= 1 << (view.size.bits() - 1)).then_some(shifted)
            }
            AluOp::Rsh if is_whole && !view.signed => Some(left.map(|bound| bound >> amount)),
            AluOp::Arsh if is_whole && view.signed => Some(left.map(|bound| bound >> amount)),
            AluOp::Div | AluOp::Mod if is_whole && !view.signed => self.divide(left, right.min),
            AluOp::SDiv | AluOp::SMod if is_whole && view.signed => {
                self.divide(left, right.min)?.fitting(view)
            }
            _ => None,
        }
    }

    /// Linux 6.12 gives up on any overflow. Later ones see that bounds which both wrap keep their order.
    fn after_overflow(&self, view: View, exact: Interval) -> Option<Interval> {
        if self.kernel == Kernel::Linux6_12 { exact.fitting(view) } else { exact.wrapped(view).whole() }
    }

    fn divide(&self, dividend: Interval, divisor: i128) -> Option<Interval> {
        if matches!(self.op, AluOp::Div | AluOp::SDiv) {
            let [first, last] =
                [dividend.min, dividend.max].map(|bound| bound.checked_div(divisor).unwrap_or(0));
            return Some(Interval::new(first.min(last), first.max(last)));
        }
        let remainders = Interval::new(1 - divisor.abs(), divisor.abs() - 1);
        if divisor == 0 || remainders.covers(dividend) {
            return Some(dividend);
        }
        // A remainder lies between its dividend and zero.
        remainders.meet(dividend.join(Interval::new(0, 0)))
    }
}
