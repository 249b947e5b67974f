//! One map, stored as its kind demands.
//!
//! A program may hold a pointer to a value while it updates or deletes the entry. So a map keeps its
//! values in numbered cells that never move, and recycles them in the order that the kernel's
//! preallocated hash table does.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Errno, MapDef, Storage};

const BPF_NOEXIST: u64 = 1;
const BPF_EXIST: u64 = 2;
const BPF_F_LOCK: u64 = 4;
const LOCK_BYTES: usize = 4;

#[derive(Clone, Debug)]
pub(super) struct Map {
    pub(super) def: MapDef,
    pub(super) cells: Vec<u8>,
    /// For all but arrays and queues. A trie's keys have no bits beyond their prefix.
    cell_of_key: FxHashMap<Box<[u8]>, u32>,
    /// Cells of deleted entries.
    free: Vec<u32>,
    /// The cell that the last replaced value was in, which the next replacement takes.
    spare: Option<u32>,
    /// The cells of an array that have been updated.
    pub(super) written: FxHashSet<u32>,
    /// How many of a trie's entries have each prefix length.
    prefix_lengths: BTreeMap<u32, u32>,
    recency: Recency,
    /// The cells of a queue or a stack, oldest first.
    queue: VecDeque<u32>,
}

/// The order in which the entries of an LRU map were last used.
#[derive(Clone, Debug, Default)]
struct Recency {
    key_at: BTreeMap<u64, Box<[u8]>>,
    time_of: FxHashMap<Box<[u8]>, u64>,
}

impl Recency {
    fn forget(&mut self, key: &[u8]) {
        if let Some(time) = self.time_of.remove(key) {
            self.key_at.remove(&time);
        }
    }

    fn touch(&mut self, key: &[u8]) {
        self.forget(key);
        let now = self.key_at.last_key_value().map_or(0, |(last, _)| last + 1);
        self.key_at.insert(now, key.into());
        self.time_of.insert(key.into(), now);
    }
}

/// The prefix length of a trie's key, unless it is longer than the key's data.
fn prefix_length(key: &[u8]) -> Option<u32> {
    let (length, data) = key.split_first_chunk()?;
    Some(u32::from_le_bytes(*length)).filter(|&length| length as usize <= 8 * data.len())
}

/// A trie's key, cut to its first `length` bits.
fn prefix(key: &[u8], length: u32) -> Vec<u8> {
    let kept = |(index, byte): (usize, &u8)| {
        let bits = (length as usize).saturating_sub(8 * index).min(8);
        byte & (0xff00_u16 >> bits) as u8
    };
    length.to_le_bytes().into_iter().chain(key[4..].iter().enumerate().map(kept)).collect()
}

impl Map {
    pub(super) fn new(def: &MapDef) -> Self {
        let count = if def.kind.is_array() { def.max_entries as usize } else { 0 };
        let mut cells = vec![0; count * def.value_size as usize];
        for (cell, &byte) in cells.iter_mut().zip(def.data.as_deref().unwrap_or_default()) {
            *cell = byte;
        }
        Self {
            def: def.clone(),
            cells,
            cell_of_key: FxHashMap::default(),
            free: Vec::new(),
            spare: None,
            written: FxHashSet::default(),
            prefix_lengths: BTreeMap::new(),
            recency: Recency::default(),
            queue: VecDeque::new(),
        }
    }

    pub(super) fn range(&self, cell: u32) -> Range<usize> {
        let size = self.def.value_size as usize;
        cell as usize * size..(cell as usize + 1) * size
    }

    fn index(&self, key: &[u8]) -> Option<u32> {
        Some(u32::from_le_bytes(key.try_into().ok()?)).filter(|&index| index < self.def.max_entries)
    }

    pub(super) fn find(&self, key: &[u8]) -> Option<u32> {
        match self.def.kind.storage() {
            Storage::Array => self.index(key),
            Storage::Trie => {
                let mut lengths = self.prefix_lengths.range(..=prefix_length(key)?).rev();
                lengths.find_map(|(&length, _)| self.cell_of_key.get(&*prefix(key, length)).copied())
            }
            _ => self.cell_of_key.get(key).copied(),
        }
    }

    pub(super) fn touch(&mut self, key: &[u8]) {
        if self.def.kind.storage() == Storage::LruHash && self.cell_of_key.contains_key(key) {
            self.recency.touch(key);
        }
    }

    fn new_cell(&mut self) -> u32 {
        let size = self.def.value_size as usize;
        let cell = self.cells.len().checked_div(size).unwrap_or(0);
        self.cells.resize(self.cells.len() + size, 0);
        cell as u32
    }

    pub(super) fn update(&mut self, key: &[u8], value: &[u8], flags: u64) -> Result<(), Errno> {
        let is_locked = flags & BPF_F_LOCK != 0;
        let flags = flags & !BPF_F_LOCK;
        let has_sizes =
            key.len() == self.def.key_size as usize && value.len() == self.def.value_size as usize;
        let lacks_lock = is_locked && self.def.spin_lock.is_none();
        // An array looks at its key first.
        if flags > BPF_EXIST || !has_sizes || (lacks_lock && !self.def.kind.is_array()) {
            return Err(Errno::Invalid);
        }
        let cell = match self.def.kind.storage() {
            Storage::Array => {
                let cell = self.index(key).ok_or(Errno::TooBig)?;
                if flags == BPF_NOEXIST {
                    return Err(Errno::Exists);
                }
                if lacks_lock {
                    return Err(Errno::Invalid);
                }
                self.written.insert(cell);
                cell
            }
            Storage::Slots if self.index(key).is_none() => return Err(Errno::TooBig),
            Storage::Trie => self.claim_prefix(key, flags)?,
            Storage::Queue | Storage::Stack => self.claim_newest(flags)?,
            _ => self.claim(key, flags, is_locked || self.def.kind.is_per_cpu())?,
        };
        self.touch(key);
        let range = self.range(cell);
        let cell = &mut self.cells[range];
        cell.copy_from_slice(value);
        // The lock is not part of what is copied.
        if let Some(lock) =
            self.def.spin_lock.and_then(|at| cell.get_mut(at as usize..)?.get_mut(..LOCK_BYTES))
        {
            lock.fill(0);
        }
        Ok(())
    }

    /// Finds or makes the cell that an update of a hash table writes.
    fn claim(&mut self, key: &[u8], flags: u64, in_place: bool) -> Result<u32, Errno> {
        let cell = match self.cell_of_key.get(key).copied() {
            Some(_) if flags == BPF_NOEXIST => return Err(Errno::Exists),
            Some(old) if in_place => return Ok(old),
            Some(old) => self.spare.replace(old),
            None if flags == BPF_EXIST => return Err(Errno::NoEntry),
            None => {
                if self.cell_of_key.len() >= self.def.max_entries as usize {
                    self.evict()?;
                }
                self.free.pop()
            }
        };
        let cell = cell.unwrap_or_else(|| self.new_cell());
        self.cell_of_key.insert(key.into(), cell);
        Ok(cell)
    }

    /// Makes room in an LRU map. No other kind has an entry to give up.
    fn evict(&mut self) -> Result<(), Errno> {
        let (_, oldest) = self.recency.key_at.first_key_value().ok_or(Errno::TooBig)?;
        self.delete(&oldest.clone())
    }

    fn claim_prefix(&mut self, key: &[u8], flags: u64) -> Result<u32, Errno> {
        let length = prefix_length(key).ok_or(Errno::Invalid)?;
        let before = self.cell_of_key.len();
        let full = |errno| if errno == Errno::TooBig { Errno::NoSpace } else { errno };
        let cell = self.claim(&prefix(key, length), flags, false).map_err(full)?;
        *self.prefix_lengths.entry(length).or_default() += (self.cell_of_key.len() - before) as u32;
        Ok(cell)
    }

    /// With `BPF_EXIST`, a full queue or stack gives up its oldest value.
    fn claim_newest(&mut self, flags: u64) -> Result<u32, Errno> {
        if flags == BPF_NOEXIST {
            return Err(Errno::Invalid);
        }
        let cell = match self.queue.len() >= self.def.max_entries as usize {
            true if flags == BPF_EXIST => self.queue.pop_front().ok_or(Errno::TooBig)?,
            true => return Err(Errno::TooBig),
            false => self.free.pop().unwrap_or_else(|| self.new_cell()),
        };
        self.queue.push_back(cell);
        Ok(cell)
    }

    /// The cell that comes out of a queue or a stack next.
    pub(super) fn next_out(&mut self, removes: bool) -> Option<u32> {
        let position =
            if self.def.kind.storage() == Storage::Stack { self.queue.len().checked_sub(1)? } else { 0 };
        let cell = *self.queue.get(position)?;
        if removes {
            self.free.extend(self.queue.remove(position));
        }
        Some(cell)
    }

    pub(super) fn delete(&mut self, key: &[u8]) -> Result<(), Errno> {
        let cell = match self.def.kind.storage() {
            Storage::Array | Storage::Queue | Storage::Stack => return Err(Errno::Invalid),
            Storage::Trie => {
                let length = prefix_length(key).ok_or(Errno::Invalid)?;
                let cell = self.cell_of_key.remove(&*prefix(key, length)).ok_or(Errno::NoEntry)?;
                self.prefix_lengths.entry(length).and_modify(|count| *count -= 1);
                self.prefix_lengths.retain(|_, count| *count != 0);
                cell
            }
            _ => self.cell_of_key.remove(key).ok_or(Errno::NoEntry)?,
        };
        self.recency.forget(key);
        self.free.push(cell);
        Ok(())
    }

    pub(super) fn clear(&mut self) {
        self.free.extend(self.cell_of_key.drain().map(|(_, cell)| cell).chain(self.queue.drain(..)));
        self.cells.fill(0);
        self.written.clear();
        self.prefix_lengths.clear();
        self.recency = Recency::default();
    }

    pub(super) fn entries(&self) -> Vec<(Vec<u8>, &[u8])> {
        if self.def.kind.is_array() {
            let values = self.cells.chunks(self.def.value_size.max(1) as usize).zip(0u32..);
            let used = values.filter(|(value, _)| value.iter().any(|&byte| byte != 0));
            return used.map(|(value, index)| (index.to_le_bytes().to_vec(), value)).collect();
        }
        let value = |cell| &self.cells[self.range(cell)];
        let mut entries =
            Vec::from_iter(self.cell_of_key.iter().map(|(key, &cell)| (key.to_vec(), value(cell))));
        entries.sort_unstable();
        entries.extend(self.queue.iter().map(|&cell| (Vec::new(), value(cell))));
        entries
    }
}
