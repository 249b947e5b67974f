//! The entries of the filter's tables, and how to get from one set of them to the next with traffic running.
//!
//! At rest both sides of a table are equal. A change is [staged](Rows::staged) in the side that is not in force, one
//! write switches sides, and the other side then follows. Only the entries that differ are ever written, and until the
//! switch no write alters a byte that a packet uses.

use std::cmp::Ordering;

use xdpfit_bpf::{MapDef, MapKind};

use crate::layout::CHUNK_WORDS;

/// One of the two copies of the rules in each table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Side {
    /// The side of a new filter.
    #[default]
    First,
    /// The other.
    Second,
}

impl Side {
    /// The one that it is not.
    pub fn other(self) -> Self {
        if self == Self::First { Self::Second } else { Self::First }
    }
}

/// One of the filter's hash tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Table {
    /// Whole ports, for rules that ask for nothing else.
    Ports,
    /// Prefixes of up to 32 bits.
    Narrow,
    /// Prefixes of up to 128 bits.
    Wide,
    /// The bit vector of each class.
    Vectors,
}

/// A class or an outcome, and a rope.
const SIDE_WORDS: usize = 2;

impl Table {
    /// Every table.
    pub const ALL: [Self; 4] = [Self::Ports, Self::Narrow, Self::Wide, Self::Vectors];

    /// The map's name.
    pub fn name(self) -> &'static str {
        ["rules_ports", "rules_narrow", "rules_wide", "rules_vectors"][self as usize]
    }

    /// The map, with room for this many entries.
    pub fn def(self, capacity: u32) -> MapDef {
        MapDef::new(
            self.name(),
            MapKind::HASH,
            4 * self.key_words() as u32,
            4 * self.value_words() as u32,
            capacity,
        )
    }

    /// Where a value has room for a lock, if it holds both sides and so must be updated in place.
    pub fn lock_offset(self) -> Option<u32> {
        (self != Self::Vectors).then_some(4 * 2 * SIDE_WORDS as u32)
    }

    fn key_words(self) -> usize {
        [1, 2, 6, 2][self as usize]
    }

    fn value_words(self) -> usize {
        if self == Self::Vectors { 2 * CHUNK_WORDS + 2 } else { 3 * SIDE_WORDS }
    }
}

/// Entries of one table.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rows {
    key_words: usize,
    row_words: usize,
    /// Whether the side is the low bit of the key's last word. Otherwise the value holds both.
    has_side_in_key: bool,
    /// Each key with its value. Once [`Self::sort`] has been called they are in the order of the keys.
    words: Vec<u32>,
}

impl Rows {
    /// No entries.
    pub fn new(table: Table) -> Self {
        let (key_words, has_side_in_key) = (table.key_words(), table == Table::Vectors);
        Self { key_words, row_words: key_words + table.value_words(), has_side_in_key, words: Vec::new() }
    }

    /// The entries whose keys and whose values are each packed end to end, as the kernel gives them.
    pub fn from_bytes(table: Table, keys: &[u8], values: &[u8]) -> Self {
        let mut rows = Self::new(table);
        for (key, value) in keys.chunks(4 * table.key_words()).zip(values.chunks(4 * table.value_words())) {
            rows.words.extend(
                key.as_chunks().0.iter().chain(value.as_chunks().0).map(|&word| u32::from_le_bytes(word)),
            );
        }
        rows.sort();
        rows
    }

    /// The keys and the values, each packed end to end.
    pub fn to_bytes(&self) -> (Vec<u8>, Vec<u8>) {
        let (mut keys, mut values) = (Vec::new(), Vec::new());
        for (key, value) in self.iter().map(|row| row.split_at(self.key_words)) {
            keys.extend(key.iter().flat_map(|word| word.to_le_bytes()));
            values.extend(value.iter().flat_map(|word| word.to_le_bytes()));
        }
        (keys, values)
    }

    /// How many entries there are.
    pub fn len(&self) -> usize {
        self.words.len() / self.row_words
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    /// Adds an entry whose sides both hold `side`.
    pub(crate) fn push(&mut self, key: &[u32], side: [u32; SIDE_WORDS]) {
        self.words.extend(key);
        self.words.extend([side, side, [0; SIDE_WORDS]].as_flattened());
    }

    /// Adds a chunk of a vector, for both sides.
    pub(crate) fn push_vector(&mut self, selector: u32, chunk: u32, bits: &[u64], outcome: u32) {
        for side in 0..2 {
            self.words.extend([selector, chunk << 1 | side]);
            self.words
                .extend(bits.iter().flat_map(|&word| [word as u32, (word >> 32) as u32]).chain([outcome, 0]));
        }
    }

    pub(crate) fn sort(&mut self) {
        let mut rows = Vec::from_iter(self.iter());
        rows.sort();
        self.words = rows.concat();
    }

    /// The entries that have these in the side that is `in_force`, and `next` in the other.
    pub fn staged(&self, next: &Self, in_force: Side) -> Self {
        let mut staged = self.empty();
        for (now, next) in self.pairs(next) {
            let sides = if in_force == Side::First { [now, next] } else { [next, now] };
            let key = &now.or(next).unwrap_or_default()[..self.key_words];
            if self.has_side_in_key {
                staged.words.extend(sides[key[1] as usize & 1].unwrap_or_default());
                continue;
            }
            let side = |index: usize| {
                let start = self.key_words + index * SIDE_WORDS;
                sides[index].map_or([0; SIDE_WORDS], |row| [row[start], row[start + 1]])
            };
            let value = [side(0), side(1), [0; SIDE_WORDS]];
            if value != [[0; SIDE_WORDS]; 3] {
                staged.words.extend(key.iter().chain(value.as_flattened()));
            }
        }
        staged
    }

    /// The entries to delete, and those to write, to turn these into `wanted`.
    pub fn difference(&self, wanted: &Self) -> (Self, Self) {
        let (mut deleted, mut written) = (self.empty(), self.empty());
        for pair in self.pairs(wanted) {
            match pair {
                (Some(now), None) => deleted.words.extend(now),
                (now, Some(wanted)) if now != Some(wanted) => written.words.extend(wanted),
                _ => {}
            }
        }
        (deleted, written)
    }

    fn empty(&self) -> Self {
        Self { words: Vec::new(), ..*self }
    }

    fn iter(&self) -> impl Iterator<Item = &[u32]> {
        self.words.chunks(self.row_words)
    }

    /// For each key that either has, in order, the row of each.
    fn pairs<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (Option<&'a [u32]>, Option<&'a [u32]>)> {
        let (mut these, mut those) = (self.iter().peekable(), other.iter().peekable());
        std::iter::from_fn(move || {
            let order = match (these.peek(), those.peek()) {
                (Some(this), Some(that)) => this[..self.key_words].cmp(&that[..self.key_words]),
                (None, None) => return None,
                _ => Ordering::Equal,
            };
            Some((these.next_if(|_| order.is_le()), those.next_if(|_| order.is_ge())))
        })
    }
}
