//! Sets of numbers, as sorted ranges. Every condition on a field is one, whether it was written as a prefix, a range
//! or a mask.

/// Inclusive ranges in order, with a gap between each two.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Set(Vec<(u128, u128)>);

impl Set {
    pub(crate) fn range(first: impl Into<u128>, last: impl Into<u128>) -> Self {
        Self(vec![(first.into(), last.into())])
    }

    pub(crate) fn of(numbers: impl IntoIterator<Item = u32>) -> Self {
        numbers.into_iter().map(|number| (number.into(), number.into())).collect()
    }

    /// The numbers up to `max` that equal `value` in the bits of `mask`.
    pub(crate) fn masked(value: u32, mask: u32, max: u32) -> Self {
        let free = mask.trailing_zeros().min(max.count_ones());
        let starts = (0..=max).step_by(1 << free).filter(|number| (number ^ value) & mask == 0);
        starts.map(|start| (start.into(), (start + (1 << free) - 1).into())).collect()
    }

    pub(crate) fn ranges(&self) -> &[(u128, u128)] {
        &self.0
    }

    pub(crate) fn numbers(&self) -> impl Iterator<Item = u32> {
        self.0.iter().flat_map(|&(first, last)| first as u32..=last as u32)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The least and the greatest member.
    pub(crate) fn bounds(&self) -> Option<(u128, u128)> {
        Some((self.0.first()?.0, self.0.last()?.1))
    }

    /// The ranges that reach `number` or lie above it.
    fn from(&self, number: u128) -> &[(u128, u128)] {
        &self.0[self.0.partition_point(|&(_, last)| last < number)..]
    }

    pub(crate) fn contains(&self, number: u128) -> bool {
        self.from(number).first().is_some_and(|&(first, _)| first <= number)
    }

    pub(crate) fn is_within(&self, other: &Self) -> bool {
        self.0.iter().all(|&(first, last)| other.from(last).first().is_some_and(|&(start, _)| start <= first))
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.common(other).next().is_some()
    }

    pub(crate) fn intersection(&self, other: &Self) -> Self {
        Self(self.common(other).collect())
    }

    fn common<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (u128, u128)> {
        let (few, many) = if self.0.len() <= other.0.len() { (self, other) } else { (other, self) };
        few.0.iter().flat_map(move |&(first, last)| {
            let touched = many.from(first).iter().take_while(move |&&(start, _)| start <= last);
            touched.map(move |&(start, end)| (start.max(first), end.min(last)))
        })
    }

    pub(crate) fn without(&self, other: &Self) -> Self {
        let (mut gaps, mut next) = (Vec::new(), Some(0));
        for &(first, last) in &other.0 {
            gaps.extend(next.zip(first.checked_sub(1)));
            next = last.checked_add(1);
        }
        gaps.extend(next.map(|start| (start, u128::MAX)));
        self.intersection(&Self(gaps))
    }

    pub(crate) fn union(sets: impl IntoIterator<Item = Self>) -> Self {
        sets.into_iter().flat_map(|set| set.0).collect()
    }
}

impl FromIterator<(u128, u128)> for Set {
    fn from_iter<I: IntoIterator<Item = (u128, u128)>>(ranges: I) -> Self {
        let mut ranges = Vec::from_iter(ranges);
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1.saturating_add(1);
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        Self(ranges)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(bits: u32) -> Set {
        Set::of((0..12).filter(|bit| bits >> bit & 1 != 0))
    }

    #[test]
    fn each_operation_is_that_of_a_bit_set() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let (one, other) = (random.u32(..1 << 12) & random.u32(..), random.u32(..1 << 12));
            assert_eq!(set(one).intersection(&set(other)), set(one & other));
            assert_eq!(set(one).without(&set(other)), set(one & !other));
            assert_eq!(Set::union([set(one), set(other)]), set(one | other));
            assert_eq!(set(one).is_within(&set(other)), one & !other == 0);
            let (value, mask) = (random.u32(..256), random.u32(..256));
            assert_eq!(Set::masked(value, mask, 255), Set::of((0..256).filter(|n| n & mask == value & mask)));
        }
    }
}
