//! Longest-prefix match in a hash table, by binary search on the prefix lengths (Waldvogel and others, SIGCOMM 1997).
//!
//! Only every fourth length is used, so IPv4 takes 3 lookups and IPv6 5. A hit says that a longer prefix may match, and
//! a miss that none does. So a long prefix needs a *marker* at each shorter length where the search could turn away:
//!
//! ```text
//! 10.0.0.0/8  -> A              10.0.0.0/8    A
//! 10.1.2.3/32 -> B      =>      10.1.0.0/20   A, then try 32      (a marker, with the best match so far)
//!                               10.1.2.3/32   B
//! ```
//!
//! The tree of lengths is fixed, so a change to one prefix alters only the entries at and below it.

use crate::layout::{ROPE_BITS, Search, UNLISTED};

/// From `start` up to the next segment's, keys have this value.
#[derive(Clone, Copy, Debug)]
pub(super) struct Segment {
    pub(super) start: u128,
    pub(super) value: u32,
}

#[derive(Clone, Copy)]
struct Prefix {
    start: u128,
    nibbles: u32,
    value: u32,
}

/// One entry of the table.
pub(super) struct Entry {
    pub(super) nibbles: u32,
    /// The prefix, shifted to the right.
    pub(super) bits: u128,
    /// The value of the longest prefix that has all its keys.
    pub(super) best: u32,
    /// The longer lengths to try.
    pub(super) rope: u32,
}

/// Emits the entries for `segments`, the first of which starts at 0, of keys with `width` bits.
pub(super) fn build(segments: &[Segment], width: u32, search: Search, emit: &mut dyn FnMut(Entry)) {
    // A search starts down the tree's left edge, so its last length is the shortest.
    let shortest = search.rope >> ((search.depth - 1) * ROPE_BITS);
    let mut builder = Builder { width, shortest, prefixes: Vec::new(), emit };
    builder.cover(0, 0, segments, UNLISTED);
    let prefixes = std::mem::take(&mut builder.prefixes);
    builder.place(&prefixes, shortest..width / 4 + 1, UNLISTED, true);
}

struct Builder<'a> {
    width: u32,
    shortest: u32,
    /// Each before those inside it, and otherwise in order.
    prefixes: Vec<Prefix>,
    emit: &'a mut dyn FnMut(Entry),
}

/// Neighbouring sixteenths of a block. If there are several, they all lie in one segment.
struct Run<'s> {
    children: std::ops::Range<u32>,
    segments: &'s [Segment],
}

impl Builder<'_> {
    fn free_bits(&self, nibbles: u32) -> u32 {
        self.width - 4 * nibbles
    }

    fn truncated(&self, key: u128, nibbles: u32) -> u128 {
        key.unbounded_shr(self.free_bits(nibbles))
    }

    /// Finds the fewest prefixes for the block at `start`, which `segments` cover and where shorter ones give `inherited`.
    fn cover(&mut self, start: u128, nibbles: u32, segments: &[Segment], mut inherited: u32) {
        if let [only] = segments
            && (only.value == inherited || nibbles >= self.shortest)
        {
            self.prefixes.extend((only.value != inherited).then_some(Prefix {
                start,
                nibbles,
                value: only.value,
            }));
            return;
        }
        let runs = self.runs(start, nibbles, segments);
        let commonest = commonest_value(&runs, inherited);
        if commonest != inherited && nibbles >= self.shortest {
            self.prefixes.push(Prefix { start, nibbles, value: commonest });
            inherited = commonest;
        }
        for run in runs.into_iter().filter(|run| !matches!(run.segments, [only] if only.value == inherited)) {
            for child in run.children {
                self.cover(
                    start | u128::from(child) << self.free_bits(nibbles + 1),
                    nibbles + 1,
                    run.segments,
                    inherited,
                );
            }
        }
    }

    fn runs<'s>(&self, start: u128, nibbles: u32, mut segments: &'s [Segment]) -> Vec<Run<'s>> {
        let shift = self.free_bits(nibbles + 1);
        let child_of = |segment: &Segment| (segment.start.saturating_sub(start) >> shift) as u32;
        let (mut runs, mut child) = (Vec::new(), 0);
        while child < 16 {
            let child_start = start | u128::from(child) << shift;
            segments = &segments[segments.partition_point(|segment| segment.start <= child_start) - 1..];
            let count = segments.partition_point(|segment| child_of(segment) <= child);
            let end = if count > 1 { child + 1 } else { segments.get(1).map_or(16, child_of) };
            runs.push(Run { children: child..end, segments: &segments[..count] });
            child = end;
        }
        runs
    }

    /// Emits the entries for `prefixes`, whose lengths are all among `lengths`, and returns the rope that finds them.
    /// The program's first rope is a constant, so along it no length may be left out.
    fn place(
        &mut self,
        prefixes: &[Prefix],
        lengths: std::ops::Range<u32>,
        inherited: u32,
        is_first: bool,
    ) -> u32 {
        if prefixes.is_empty() {
            return 0;
        }
        let middle = lengths.start + lengths.len() as u32 / 2;
        let (shorter, longer) = (lengths.start..middle, middle + 1..lengths.end);
        if prefixes.iter().all(|prefix| prefix.nibbles < middle) {
            return self.place(prefixes, shorter, inherited, is_first);
        }
        if !is_first && prefixes.iter().all(|prefix| prefix.nibbles > middle) {
            return self.place(prefixes, longer, inherited, false);
        }

        let (mut short, mut enclosing) = (Vec::new(), Vec::<Prefix>::new());
        let free_bits = self.free_bits(middle);
        let share_entry = |one: &Prefix, other: &Prefix| {
            one.nibbles.min(other.nibbles) >= middle && one.start >> free_bits == other.start >> free_bits
        };
        for group in prefixes.chunk_by(share_entry) {
            let first = group[0];
            enclosing.retain(|outer| self.truncated(outer.start ^ first.start, outer.nibbles) == 0);
            if first.nibbles < middle {
                short.push(first);
                enclosing.push(first);
                continue;
            }
            let (best, inside) = match first.nibbles == middle {
                true => (first.value, &group[1..]),
                false => (enclosing.last().map_or(inherited, |outer| outer.value), group),
            };
            let rope = self.place(inside, longer.clone(), best, false);
            (self.emit)(Entry { nibbles: middle, bits: first.start >> free_bits, best, rope });
        }
        middle | self.place(&short, shorter, inherited, is_first) << ROPE_BITS
    }
}

/// The value that fills the most sixteenths. Another than `inherited` must save more than the entry that it costs.
fn commonest_value(runs: &[Run<'_>], inherited: u32) -> u32 {
    let whole = || {
        runs.iter()
            .filter(|run| run.segments.len() == 1)
            .map(|run| (run.segments[0].value, run.children.len()))
    };
    let share =
        |wanted: u32| whole().filter(|&(value, _)| value == wanted).map(|(_, count)| count).sum::<usize>();
    let best = whole().map(|(value, _)| (share(value), value)).max();
    best.filter(|&(count, _)| count > share(inherited) + 1).map_or(inherited, |(_, value)| value)
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::layout::{IPV4_SEARCH, IPV6_SEARCH};

    #[test]
    fn a_search_finds_each_segment_within_its_depth() {
        let mut random = fastrand::Rng::with_seed(5);
        for (width, search) in [(32, IPV4_SEARCH), (128, IPV6_SEARCH)].repeat(60) {
            // Each boundary shares some leading bits with the one before, and ends in some zeros.
            let (mut starts, mut key, max) = (vec![0], 0, u128::MAX >> (128 - width));
            for _ in 0..random.usize(..60) {
                key ^= random.u128(..) & max >> random.u32(..width);
                starts.push(key & u128::MAX << random.u32(..width));
            }
            starts.sort_unstable();
            starts.dedup();
            let segments =
                Vec::from_iter(starts.iter().map(|&start| Segment { start, value: random.u32(1..4) }));
            let mut table = HashMap::new();
            build(&segments, width, search, &mut |entry| {
                assert!(table.insert((entry.nibbles, entry.bits), (entry.best, entry.rope)).is_none());
            });

            for key in
                starts.iter().flat_map(|&start| [start, start.wrapping_sub(1) & max, start | start >> 9])
            {
                let (mut best, mut rope) = (UNLISTED, search.rope);
                for _ in 0..search.depth {
                    let nibbles = rope % (1 << ROPE_BITS);
                    let found = table.get(&(nibbles, key.unbounded_shr(width - 4 * nibbles)));
                    (best, rope) = found.copied().unwrap_or((best, rope >> ROPE_BITS));
                }
                assert_eq!(
                    (best, rope),
                    (segments.iter().rfind(|segment| segment.start <= key).unwrap().value, 0)
                );
            }
        }
    }
}
