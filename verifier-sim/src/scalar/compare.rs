//! What a comparison says about sets of numbers: which ways it can go, and what is left on each.

use xdpfit_bpf::{Cond, Size, Width};

use super::{Interval, KnownBits, Scalar, View};
use crate::Kernel;

/// The left and right operands on each side of a comparison. A side that cannot happen has none.
pub(crate) struct Outcomes {
    pub(crate) holds: Option<[Scalar; 2]>,
    pub(crate) fails: Option<[Scalar; 2]>,
}

impl Scalar {
    /// Splits the operands of `self cond other` by its result. At least one side is possible.
    pub(crate) fn compare(&self, cond: Cond, width: Width, other: &Self, kernel: Kernel) -> Outcomes {
        let (size, unchanged) = (width.size(), Some([*self, *other]));
        // An order is decided by the bounds alone, which even a constant may have lost.
        let decided = match (self.constant_in(size), other.constant_in(size)) {
            (Some(left), Some(right)) if matches!(cond, Cond::Eq | Cond::Ne | Cond::Set) => {
                Some(cond.holds(width, left, right))
            }
            _ => self.decide(cond, size, other),
        };
        match decided {
            Some(true) => return Outcomes { holds: unchanged, fails: None },
            Some(false) => return Outcomes { holds: None, fails: unchanged },
            None => {}
        }
        let assumed = |holds| {
            let mut operands = [*self, *other];
            assume(&mut operands, cond, holds, size).map(|()| operands)
        };
        let side =
            |holds| assumed(holds).and_then(|[left, right]| Some([left.reconciled()?, right.reconciled()?]));
        let (holds, fails) = (side(true), side(false));
        // Linux 6.12 walks a side even if the operands turn out to contradict it.
        if kernel == Kernel::Linux6_12 || holds.is_none() && fails.is_none() {
            let doubtful = |holds| match assumed(holds) {
                Some(operands) => Some(operands.map(Self::reconciled_by_force)),
                None => Some([self.without_bounds(), other.without_bounds()]),
            };
            return Outcomes {
                holds: holds.or_else(|| doubtful(true)),
                fails: fails.or_else(|| doubtful(false)),
            };
        }
        Outcomes { holds, fails }
    }

    pub(crate) fn without_bounds(&self) -> Self {
        Self { bits: self.bits, ..Self::UNKNOWN }
    }

    /// The result of the comparison, if the bounds or bits show it at a glance.
    fn decide(&self, cond: Cond, size: Size, other: &Self) -> Option<bool> {
        let view = View { size, signed: cond.is_signed() };
        let (left, right) = (self.bounds(view), other.bounds(view));
        let either = |always: bool, never: bool| (always || never).then_some(always);
        match cond {
            Cond::Eq | Cond::Ne => {
                let disjoint = |&view: &View| self.bounds(view).meet(other.bounds(view)).is_none();
                let differ = !self.bits.truncate(size).overlaps(other.bits.truncate(size));
                (differ || View::within(size).iter().any(disjoint)).then_some(cond == Cond::Ne)
            }
            Cond::Set => {
                self.constant_in(size).or(other.constant_in(size))?;
                let both = self.bits.and(other.bits).truncate(size);
                either(both.ones() != 0, both.possible() == 0)
            }
            Cond::Lt | Cond::SLt => either(left.max < right.min, left.min >= right.max),
            Cond::Le | Cond::SLe => either(left.max <= right.min, left.min > right.max),
            Cond::Gt | Cond::Ge | Cond::SGt | Cond::SGe => other.decide(cond.swapped(), size, self),
        }
    }
}

/// Drops the operands for which `cond` is not `holds`. `None` if that is all of them.
fn assume([left, right]: &mut [Scalar; 2], cond: Cond, holds: bool, size: Size) -> Option<()> {
    let view = View { size, signed: cond.is_signed() };
    match if holds { cond } else { cond.negated().unwrap_or(cond) } {
        Cond::Eq => assume_equal(left, right, size).and_then(|()| assume_equal(right, left, size)),
        Cond::Ne => assume_unequal(left, right, size).and_then(|()| assume_unequal(right, left, size)),
        Cond::Set => {
            assume_test(left, right, holds, size).and_then(|()| assume_test(right, left, holds, size))
        }
        Cond::Lt | Cond::SLt => assume_below(left, right, 1, view),
        Cond::Le | Cond::SLe => assume_below(left, right, 0, view),
        Cond::Gt | Cond::SGt => assume_below(right, left, 1, view),
        Cond::Ge | Cond::SGe => assume_below(right, left, 0, view),
    }
}

fn assume_below(lesser: &mut Scalar, greater: &mut Scalar, gap: i128, view: View) -> Option<()> {
    let (least, greatest) = (lesser.bounds(view).min, greater.bounds(view).max);
    lesser.restrict(view, Interval::new(least, greatest - gap))?;
    greater.restrict(view, Interval::new(least + gap, greatest))
}

fn assume_equal(value: &mut Scalar, other: &Scalar, size: Size) -> Option<()> {
    for view in [View::unsigned(size), View::signed(size)] {
        value.restrict(view, other.bounds(view))?;
    }
    value.restrict_bits(KnownBits::UNKNOWN.with_low(size, other.bits))
}

/// Bounds can leave out a constant only at their ends.
fn assume_unequal(value: &mut Scalar, other: &Scalar, size: Size) -> Option<()> {
    let Some(excluded) = other.constant_in(size) else { return Some(()) };
    for view in [View::unsigned(size), View::signed(size)] {
        let (Interval { min, max }, excluded) = (value.bounds(view), view.read(excluded));
        value.restrict(
            view,
            Interval::new(min + i128::from(min == excluded), max - i128::from(max == excluded)),
        )?;
    }
    Some(())
}

fn assume_test(value: &mut Scalar, mask: &Scalar, any_set: bool, size: Size) -> Option<()> {
    match mask.constant_in(size) {
        // Linux forgets the bounds here, in case the new bits contradict them.
        Some(mask) if !any_set => {
            *value = value.without_bounds();
            value.restrict_bits(KnownBits::new(0, !mask))
        }
        Some(mask) if mask.is_power_of_two() => value.restrict_bits(KnownBits::new(mask, !mask)),
        _ => Some(()),
    }
}
