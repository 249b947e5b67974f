//! The host's side of a ported trie: keeping the index in step with the prefixes.
//!
//! The search tries lengths from the highest bit down, and goes on to longer ones after a hit. So a prefix of
//! length 22, or 16 + 4 + 2, needs a node at its first 16, 20 and 22 bits. Each node tells the length of the
//! longest prefix that covers it, so that a search which finds nothing longer need not go back.
//!
//! While one prefix is added or removed, every node is right for the trie before or for the trie after, and
//! the nodes of all other prefixes are there. Whatever the order of the writes, a search therefore ends with
//! the old answer or the new one.

use std::collections::{BTreeMap, BTreeSet};

use crate::ports::store::{Store, StoreError};

/// A key starts with the length of its prefix.
pub(super) const LENGTH_BYTES: u32 = 4;
/// A node's value has its own length, and that of the longest prefix which covers it, or 0.
pub(super) const LENGTH_OFFSET: u32 = 0;
pub(super) const BEST_OFFSET: u32 = 4;
pub(super) const NODE_BYTES: u32 = 8;

/// The most set bits that a length up to `bits` can have.
pub(super) fn most_nodes_of_prefix(bits: u32) -> u32 {
    (bits + 1).ilog2()
}

/// No bit of the data is set beyond the length. In this order, all that a prefix covers directly follows it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Prefix {
    data: Vec<u8>,
    length: u32,
}

impl Prefix {
    /// None if the key's length is more than its data has.
    pub(crate) fn from_key(key: &[u8]) -> Option<Self> {
        let (length, data) = key.split_first_chunk()?;
        let whole = Self { data: data.to_vec(), length: 8 * data.len() as u32 };
        Some(u32::from_le_bytes(*length))
            .filter(|&length| length <= whole.length)
            .map(|length| whole.cut(length))
    }

    pub(crate) fn key(&self) -> Vec<u8> {
        [&self.length.to_le_bytes(), &self.data[..]].concat()
    }

    /// Itself and each shorter prefix of it, from the longest.
    pub(crate) fn ancestors(&self) -> impl Iterator<Item = Self> {
        (0..=self.length).rev().map(|length| self.cut(length))
    }

    fn cut(&self, length: u32) -> Self {
        let kept = |(byte, position): (&u8, u32)| {
            byte & (0xff00_u16 >> length.saturating_sub(8 * position).min(8)) as u8
        };
        Self { data: self.data.iter().zip(0..).map(kept).collect(), length }
    }

    fn covers(&self, other: &Self) -> bool {
        other.length >= self.length && other.cut(self.length) == *self
    }

    /// The nodes that lead a search to it, from the longest.
    fn waypoints(&self) -> impl Iterator<Item = Self> {
        let without_lowest_bit = |&length: &u32| Some(length & length.wrapping_sub(1));
        let lengths = std::iter::successors(Some(self.length), without_lowest_bit);
        lengths.take_while(|&length| length > 0).map(|length| self.cut(length))
    }
}

#[derive(Clone, Copy, Debug)]
struct Node {
    best: u32,
    /// How many prefixes have it as a waypoint.
    users: u32,
}

/// A copy of one index, from which the writes for a change follow without reading the card.
#[derive(Debug)]
pub(crate) struct Index {
    map: String,
    prefixes: BTreeSet<Prefix>,
    nodes: BTreeMap<Prefix, Node>,
}

impl Index {
    /// Works out the index in `map` from the trie's keys, and corrects what an interrupted change has left.
    pub(crate) fn open(store: &mut dyn Store, map: &str, keys: &[Vec<u8>]) -> Result<Self, StoreError> {
        let prefixes = keys.iter().filter_map(|key| Prefix::from_key(key)).collect();
        let mut index = Self { map: map.to_owned(), prefixes, nodes: BTreeMap::new() };
        for place in Vec::from_iter(index.prefixes.iter().flat_map(Prefix::waypoints)) {
            index.add_user(place);
        }
        // A node that nothing needs may have a stale answer, which must go before room is needed for others.
        for key in store.keys(map)? {
            if !Prefix::from_key(&key).is_some_and(|place| index.nodes.contains_key(&place)) {
                store.delete(map, &key)?;
            }
        }
        for (place, node) in &index.nodes {
            if store.lookup(map, &place.key())? != Some(node.value(place)) {
                store.update(map, &place.key(), &node.value(place))?;
            }
        }
        Ok(index)
    }

    /// Makes searches find `prefix`, whose entry has been written.
    pub(crate) fn add(&mut self, store: &mut dyn Store, prefix: &Prefix) -> Result<(), StoreError> {
        if !self.prefixes.insert(prefix.clone()) {
            return Ok(());
        }
        self.set_best_under(store, prefix, prefix.length)?;
        for place in prefix.waypoints() {
            let node = self.add_user(place.clone());
            if node.users == 1 {
                store.update(&self.map, &place.key(), &node.value(&place))?;
            }
        }
        Ok(())
    }

    /// Makes searches pass over `prefix`, so that its entry can go.
    pub(crate) fn remove(&mut self, store: &mut dyn Store, prefix: &Prefix) -> Result<(), StoreError> {
        if !self.prefixes.remove(prefix) {
            return Ok(());
        }
        for place in prefix.waypoints() {
            let node = self.nodes.get_mut(&place).expect("each waypoint of a prefix has a node");
            node.users -= 1;
            if node.users == 0 {
                self.nodes.remove(&place);
                store.delete(&self.map, &place.key())?;
            }
        }
        self.set_best_under(store, prefix, self.best_for(prefix))
    }

    /// The length of the longest prefix that covers `place`, or 0.
    fn best_for(&self, place: &Prefix) -> u32 {
        place.ancestors().find(|ancestor| self.prefixes.contains(ancestor)).map_or(0, |best| best.length)
    }

    fn add_user(&mut self, place: Prefix) -> Node {
        let mut node =
            self.nodes.get(&place).copied().unwrap_or_else(|| Node { best: self.best_for(&place), users: 0 });
        node.users += 1;
        self.nodes.insert(place, node);
        node
    }

    /// Gives `best` to the nodes that `prefix` covers, except those that a longer prefix covers too.
    fn set_best_under(
        &mut self,
        store: &mut dyn Store,
        prefix: &Prefix,
        best: u32,
    ) -> Result<(), StoreError> {
        let covered = self.nodes.range_mut(prefix..).take_while(|(place, _)| prefix.covers(place));
        for (place, node) in covered.filter(|(_, node)| node.best <= prefix.length && node.best != best) {
            node.best = best;
            store.update(&self.map, &place.key(), &node.value(place))?;
        }
        Ok(())
    }
}

impl Node {
    fn value(self, place: &Prefix) -> Vec<u8> {
        [place.length.to_le_bytes(), self.best.to_le_bytes()].concat()
    }
}
