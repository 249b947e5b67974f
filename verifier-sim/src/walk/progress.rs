//! How far a value gets in the iterations of a loop.

use xdpfit_bpf::{AluOp, Width};

use super::alu::is_sane_offset;
use crate::scalar::{Interval, View};
use crate::{Kernel, Pointer, Scalar};

/// A set of distances: the least, and how much more the others are.
pub(super) struct Progress {
    least: i32,
    more: Scalar,
}

impl Progress {
    /// `stride * k + addend`, for each `k` from 1 to `iterations`.
    pub(super) fn new(stride: i32, iterations: u32, addend: i32) -> Option<Self> {
        let least = if stride > 0 { stride } else { stride.checked_mul(iterations.try_into().ok()?)? };
        let more_iterations = Scalar::between(View::U64, Interval::new(0, iterations - 1));
        let step = Scalar::constant(stride.unsigned_abs().into());
        let more = more_iterations.apply(AluOp::Mul, Width::W64, &step, Kernel::Latest)?;
        Some(Self { least: least.checked_add(addend)?, more })
    }

    pub(super) fn of_number(&self, first: &Scalar) -> Option<Scalar> {
        sum(&sum(first, &Scalar::immediate(self.least))?, &self.more)
    }

    /// Where a pointer gets to from `first`. On the path at hand it is `now`.
    pub(super) fn of_pointer(&self, first: &Pointer, now: &Pointer) -> Option<Pointer> {
        let (offset, variable) = (first.offset.checked_add(self.least)?, sum(&first.variable, &self.more)?);
        // Both what was checked before the loop and what the last iteration checked still hold.
        let from_first = first.reach.less(self.more.smax());
        let from_now = now.reach.less(i64::from(now.offset) - i64::from(offset));
        [offset.into(), self.more.smax(), variable.smin(), variable.smax()]
            .into_iter()
            .all(is_sane_offset)
            .then_some(Pointer { offset, variable, reach: from_first.max(from_now), ..*now })
    }
}

fn sum(left: &Scalar, right: &Scalar) -> Option<Scalar> {
    left.apply(AluOp::Add, Width::W64, right, Kernel::Latest)
}
