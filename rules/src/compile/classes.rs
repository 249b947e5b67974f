//! Cuts a field's values into *classes*: those that the same terms match.
//!
//! One sweep passes the start and the end of every range, and keeps the set of terms that it is inside.

use std::collections::BTreeSet;
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::prefixes::Segment;
use crate::layout::UNLISTED;
use crate::set::Set;

/// What a term adds to a class.
#[derive(Clone, Copy)]
pub(super) struct Member {
    pub(super) outcome: u32,
    /// Its bit in the vectors, if it asks for other fields too.
    pub(super) bit: Option<usize>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Class {
    /// The best of the terms that ask for this field alone, or 0.
    pub(super) outcome: u32,
    /// The other terms that match.
    pub(super) bits: Vec<u64>,
}

pub(super) struct Classes {
    /// Whether a class gets a name, to select its vector. Otherwise it is known by its outcome.
    is_intersected: bool,
    names: FxHashMap<Class, u32>,
    taken: FxHashSet<u32>,
    empty: Class,
}

impl Classes {
    pub(super) fn new(is_intersected: bool, vector_words: usize) -> Self {
        let empty = Class { outcome: 0, bits: vec![0; if is_intersected { vector_words } else { 0 }] };
        let names = FxHashMap::from_iter([(empty.clone(), UNLISTED)]);
        Self { is_intersected, names, taken: FxHashSet::from_iter([0, UNLISTED]), empty }
    }

    /// Each class with its name.
    pub(super) fn iter(&self) -> impl Iterator<Item = (&Class, u32)> {
        self.names.iter().map(|(class, &name)| (class, name))
    }

    /// The class of each value, from 0 up to `max`.
    pub(super) fn cut(&mut self, members: &[(Member, &Set)], max: u128) -> Vec<Segment> {
        let mut edges = Vec::new();
        for (index, (_, set)) in (0u32..).zip(members) {
            let ends =
                set.ranges().iter().flat_map(|&(first, last)| [Some(first), (last < max).then(|| last + 1)]);
            edges.extend(ends.flatten().map(|position| (position, index)));
        }
        edges.sort();

        let mut segments = vec![Segment { start: 0, value: UNLISTED }];
        let (mut class, mut alone, mut combined_hash) = (self.empty.clone(), BTreeSet::new(), 0);
        for edges in edges.chunk_by(|one, other| one.0 == other.0) {
            for &(_, index) in edges {
                let Member { outcome, bit } = members[index as usize].0;
                if let Some(bit) = bit {
                    class.bits[bit / 64] ^= 1 << (bit % 64);
                    combined_hash ^= FxBuildHasher.hash_one(outcome);
                } else if !alone.remove(&(outcome, index)) {
                    alone.insert((outcome, index));
                }
            }
            class.outcome = alone.last().map_or(0, |&(outcome, _)| outcome);
            let segment = Segment { start: edges[0].0, value: self.name(&class, combined_hash) };
            segments.pop_if(|last| last.start == segment.start);
            if segments.last().is_none_or(|last| last.value != segment.value) {
                segments.push(segment);
            }
        }
        segments
    }

    /// A name is a hash of the members, not a serial number, so that a new class renames no other.
    fn name(&mut self, class: &Class, combined_hash: u64) -> u32 {
        if !self.is_intersected {
            return class.outcome.max(UNLISTED);
        }
        if let Some(&name) = self.names.get(class) {
            return name;
        }
        let mut name = FxBuildHasher.hash_one((class.outcome, combined_hash)) as u32 % (1 << 24);
        while !self.taken.insert(name) {
            name = (name + 1) % (1 << 24);
        }
        self.names.insert(class.clone(), name);
        name
    }
}
