//! What approximate ports leave to the host: ticking the clock, and evicting from former LRU maps.
//!
//! The host cannot see lookups, only values. So an entry's age is the number of sweeps since it appeared or
//! its value last changed, and the oldest go first.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{FIRST, Layout, Store, StoreError};
use crate::ports::host::{HOST_VALUE_BYTES, HostField};
use crate::ports::layout::{HostMap, PortedMap};
use crate::ports::lru;

/// The host's clocks, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Clocks {
    /// `CLOCK_MONOTONIC`.
    pub monotonic: u64,
    /// `CLOCK_BOOTTIME`.
    pub boot: u64,
    /// `CLOCK_TAI`.
    pub tai: u64,
}

impl Clocks {
    /// The same time on every clock.
    pub fn all(time: u64) -> Self {
        Self { monotonic: time, boot: time, tai: time }
    }
}

/// The host's part, for the maps of one loaded program. Its stores have them as the card does.
#[derive(Debug)]
pub struct Server {
    layout: Layout,
    /// For each of the layout's maps.
    ages: Vec<Ages>,
}

impl Server {
    /// With a layout that has no clock and no LRU map, it does nothing.
    pub fn new(layout: Layout) -> Self {
        Self { ages: layout.maps.iter().map(|_| Ages::default()).collect(), layout }
    }

    /// How the maps lie.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Tells programs the time.
    pub fn tick(
        &self,
        store: &mut dyn Store,
        Clocks { monotonic, boot, tai }: Clocks,
    ) -> Result<(), StoreError> {
        let fields = [(HostField::Monotonic, monotonic), (HostField::Boot, boot), (HostField::Tai, tai)];
        self.layout.hosts.iter().filter(|host| host.has_clock).try_for_each(|host| host.write(store, &fields))
    }

    /// Brings each former LRU map back to its declared size. Returns how many entries went.
    pub fn evict(&mut self, store: &mut dyn Store) -> Result<usize, StoreError> {
        let maps = self.layout.maps.iter().zip(&mut self.ages).filter(|(map, _)| map.is_lru());
        maps.map(|(map, ages)| ages.sweep(map, store)).sum()
    }

    /// How many entries programs can add to each of those maps between two evictions, if there is such a map.
    pub fn headroom(&self) -> Option<u32> {
        self.layout
            .maps
            .iter()
            .filter(|map| map.is_lru())
            .map(|map| lru::headroom(map.original.max_entries))
            .min()
    }
}

impl HostMap {
    pub(super) fn write(&self, store: &mut dyn Store, fields: &[(HostField, u64)]) -> Result<(), StoreError> {
        let mut value = store.lookup(&self.map, &FIRST)?.unwrap_or_default();
        value.resize(HOST_VALUE_BYTES as usize, 0);
        for &(field, number) in fields {
            value[field as usize..][..size_of::<u64>()].copy_from_slice(&number.to_le_bytes());
        }
        store.update(&self.map, &FIRST, &value)
    }
}

#[derive(Clone, Copy, Debug)]
struct Sighting {
    value_hash: u64,
    /// The sweep that first saw this value.
    since: u64,
}

/// What the sweeps of one map have seen.
#[derive(Debug, Default)]
struct Ages {
    sweeps: u64,
    entries: FxHashMap<Vec<u8>, Sighting>,
}

impl Ages {
    /// Reads every entry, and deletes the oldest of those beyond the declared number. Returns how many.
    fn sweep(&mut self, map: &PortedMap, store: &mut dyn Store) -> Result<usize, StoreError> {
        self.sweeps += 1;
        let mut seen = Vec::new();
        for key in map.keys(store)? {
            // An entry that an engine has inserted only in part has no value, and must be able to go too.
            let value_hash = FxBuildHasher.hash_one(map.lookup(store, &key)?);
            let unchanged = self.entries.get(&key).filter(|earlier| earlier.value_hash == value_hash);
            seen.push((key, unchanged.copied().unwrap_or(Sighting { value_hash, since: self.sweeps })));
        }
        let excess = seen.len().saturating_sub(map.original.max_entries as usize);
        if excess > 0 {
            seen.sort_unstable_by(|(key, sighting), (other_key, other)| {
                (sighting.since, key).cmp(&(other.since, other_key))
            });
        }
        self.entries = seen.split_off(excess).into_iter().collect();
        seen.iter().try_for_each(|(key, _)| map.delete(store, key))?;
        Ok(excess)
    }
}
