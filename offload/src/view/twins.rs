//! A map of a split program that lies on both sides: under its own name on the host, and as a twin on the card.
//!
//! Both hold the same entries, except that each side counts for itself. A counter is the sum of the two.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use xdpfit_bpf::MapDef;

use super::{Entries, FIRST, Layout, Store, StoreError, View};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Twin {
    pub(crate) host: String,
    /// Ports may have changed the map of this name in turn.
    pub(crate) card: String,
    value_size: u32,
    counters: Vec<Range<u32>>,
}

/// The array whose one value a split program's card half puts in each hand-over, and its host half checks.
pub const SECRET_MAP: &str = "xdpfit_secret";

impl<S: Store> View<S> {
    /// Gives the two halves of each split program the number by which they know each other.
    pub fn set_secret(&mut self, secret: u64) -> Result<(), StoreError> {
        match self.layout.twin_of(SECRET_MAP) {
            Some(_) => self.update(SECRET_MAP, &FIRST, &secret.to_le_bytes()),
            None => Ok(()),
        }
    }
}

impl Layout {
    /// The original names of the programs that have become `NAME_card` and `NAME_host`.
    pub fn splits(&self) -> &[String] {
        &self.splits
    }

    /// Records that the program `name` has been split.
    pub fn add_split(&mut self, name: &str) {
        self.splits.push(name.to_owned());
    }

    /// Records that the card has a map `card_name` beside the host's `original`, and adds to its `counters`,
    /// which are ranges of bytes in a value. With none, it is just a copy.
    pub fn add_twin(&mut self, original: &MapDef, card_name: &str, counters: Vec<Range<u32>>) {
        let (host, card) = (original.name.clone(), card_name.to_owned());
        self.twins.push(Twin { host, card, value_size: original.value_size, counters });
    }

    pub(crate) fn twin_of(&self, name: &str) -> Option<&Twin> {
        self.twins.iter().find(|twin| twin.host == name)
    }
}

impl Twin {
    /// What the card holds for a value that user space writes. Of a value for each CPU, it takes the first.
    pub(super) fn card_value(&self, value: &[u8]) -> Vec<u8> {
        let is_counter = |offset| self.counters.iter().any(|field| field.contains(&offset));
        (0..self.value_size)
            .zip(value)
            .map(|(offset, &byte)| if is_counter(offset) { 0 } else { byte })
            .collect()
    }

    /// What user space reads. Of a value for each CPU, the first gets the card's counts.
    pub(super) fn sum(&self, on_host: Option<Vec<u8>>, on_card: Option<Vec<u8>>) -> Option<Vec<u8>> {
        let (mut value, on_card) = match (on_host, on_card) {
            (Some(on_host), Some(on_card)) => (on_host, on_card),
            (on_host, on_card) => return on_host.or(on_card),
        };
        for field in &self.counters {
            let mut carry = 0;
            for (byte, &added) in
                value.iter_mut().zip(&on_card).take(field.end as usize).skip(field.start as usize)
            {
                [*byte, carry] = (u16::from(*byte) + u16::from(added) + u16::from(carry)).to_le_bytes();
            }
        }
        Some(value)
    }

    pub(super) fn sum_entries(&self, on_host: Entries, on_card: Entries, is_array: bool) -> Entries {
        let mut sums = BTreeMap::from_iter(on_host);
        for (key, value) in on_card {
            let sum = self.sum(sums.remove(&key), Some(value));
            sums.extend(sum.map(|sum| (key, sum)));
        }
        let mut entries = Vec::from_iter(sums);
        if is_array {
            entries.sort_by_key(|(key, _)| key.first_chunk().copied().map(u32::from_le_bytes));
        }
        entries
    }
}
