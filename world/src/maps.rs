//! The contents of a program's maps.
//!
//! A program may hold a pointer to a value while it updates or deletes the entry. So each map keeps
//! its values in numbered cells that never move, and recycles them in the order that the kernel's
//! preallocated hash table does. A per-CPU map is modelled as seen from a single CPU.

use rustc_hash::FxHashMap;

use crate::{Errno, MapDef, MapId, MapKind};

const BPF_NOEXIST: u64 = 1;
const BPF_EXIST: u64 = 2;

/// The most bytes that the values of all arrays, and one of each hash table, may take together.
const MAX_BYTES: u64 = 1 << 32;

/// The maps would not fit in memory.
#[derive(Clone, Debug, thiserror::Error)]
#[error("map `{name}` takes the maps past the limit of {} GiB", MAX_BYTES >> 30)]
pub struct MapsTooLarge {
    name: String,
}

/// The place of one value. It stays valid for as long as the [`Maps`] do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ValueHandle {
    /// The map that holds the value.
    pub map: MapId,
    /// The value's number within the map. In an array it is the key.
    pub cell: u32,
}

/// Every map of a program, with its entries.
///
/// A [`MapId`] or [`ValueHandle`] from elsewhere makes its methods panic, like an index out of range.
#[derive(Clone, Debug, Default)]
pub struct Maps {
    maps: Vec<Map>,
}

#[derive(Clone, Debug)]
struct Map {
    def: MapDef,
    cells: Vec<u8>,
    cell_of_key: FxHashMap<Box<[u8]>, u32>,
    /// Cells of deleted entries.
    free: Vec<u32>,
    /// The cell that the last replaced value was in, which the next replacement takes.
    spare: Option<u32>,
}

impl Map {
    fn new(def: &MapDef) -> Self {
        let count = if def.kind.is_array() { def.max_entries as usize } else { 0 };
        let mut cells = vec![0; count * def.value_size as usize];
        for (cell, &byte) in cells.iter_mut().zip(def.data.as_deref().unwrap_or_default()) {
            *cell = byte;
        }
        Self { def: def.clone(), cells, cell_of_key: FxHashMap::default(), free: Vec::new(), spare: None }
    }

    fn range(&self, cell: u32) -> std::ops::Range<usize> {
        let size = self.def.value_size as usize;
        cell as usize * size..(cell as usize + 1) * size
    }

    fn find(&self, key: &[u8]) -> Option<u32> {
        if self.def.kind.is_array() {
            Some(u32::from_le_bytes(key.try_into().ok()?)).filter(|&index| index < self.def.max_entries)
        } else {
            self.cell_of_key.get(key).copied()
        }
    }

    fn new_cell(&mut self) -> u32 {
        let size = self.def.value_size as usize;
        let cell = self.cells.len().checked_div(size).unwrap_or(0);
        self.cells.resize(self.cells.len() + size, 0);
        cell as u32
    }

    /// Finds or makes the cell that an update of a hash table writes.
    fn claim_hash_cell(&mut self, key: &[u8], flags: u64) -> Result<u32, Errno> {
        let cell = match self.find(key) {
            Some(_) if flags == BPF_NOEXIST => return Err(Errno::Exists),
            Some(old) if self.def.kind == MapKind::PERCPU_HASH => return Ok(old),
            Some(old) => self.spare.replace(old),
            None if flags == BPF_EXIST => return Err(Errno::NoEntry),
            None if self.cell_of_key.len() >= self.def.max_entries as usize => return Err(Errno::TooBig),
            None => self.free.pop(),
        };
        let cell = cell.unwrap_or_else(|| self.new_cell());
        self.cell_of_key.insert(key.into(), cell);
        Ok(cell)
    }
}

impl Maps {
    /// Freshly created maps: hash tables empty, arrays zero, global data at its initial value.
    pub fn new(defs: &[MapDef]) -> Result<Self, MapsTooLarge> {
        let mut bytes = 0u64;
        for def in defs.iter().filter(|def| def.kind.has_entries()) {
            let count = if def.kind.is_array() { def.max_entries } else { 1 };
            bytes = bytes.saturating_add(u64::from(count) * u64::from(def.value_size));
            if bytes > MAX_BYTES {
                return Err(MapsTooLarge { name: def.name.clone() });
            }
        }
        Ok(Self { maps: defs.iter().map(Map::new).collect() })
    }

    /// Every map, in declaration order.
    pub fn defs(&self) -> impl Iterator<Item = (MapId, &MapDef)> {
        (0..).map(MapId).zip(self.maps.iter().map(|map| &map.def))
    }

    /// How `map` was declared.
    pub fn def(&self, map: MapId) -> &MapDef {
        &self.maps[map.index()].def
    }

    /// Whether there is such a map.
    pub fn contains(&self, map: MapId) -> bool {
        map.index() < self.maps.len()
    }

    /// Whether `handle` names a value. One that was rebuilt from a program's pointer may not.
    pub fn holds(&self, handle: ValueHandle) -> bool {
        self.maps.get(handle.map.index()).is_some_and(|map| map.range(handle.cell).end <= map.cells.len())
    }

    /// The map with this name.
    pub fn find(&self, name: &str) -> Option<MapId> {
        self.defs().find(|(_, def)| def.name == name).map(|(id, _)| id)
    }

    /// `bpf_map_lookup_elem`.
    pub fn lookup(&self, map: MapId, key: &[u8]) -> Option<ValueHandle> {
        self.maps[map.index()].find(key).map(|cell| ValueHandle { map, cell })
    }

    /// `bpf_map_update_elem`, with `flags` 0 for `BPF_ANY`, 1 for `BPF_NOEXIST` or 2 for `BPF_EXIST`.
    pub fn update(&mut self, map: MapId, key: &[u8], value: &[u8], flags: u64) -> Result<(), Errno> {
        let map = &mut self.maps[map.index()];
        let def = &map.def;
        if !def.kind.has_entries() {
            return Err(Errno::Unsupported);
        }
        if flags > BPF_EXIST || key.len() != def.key_size as usize || value.len() != def.value_size as usize {
            return Err(Errno::Invalid);
        }
        let cell = if def.kind.is_array() {
            let cell = map.find(key).ok_or(Errno::TooBig)?;
            if flags == BPF_NOEXIST {
                return Err(Errno::Exists);
            }
            cell
        } else {
            map.claim_hash_cell(key, flags)?
        };
        let range = map.range(cell);
        map.cells[range].copy_from_slice(value);
        Ok(())
    }

    /// `bpf_map_delete_elem`.
    pub fn delete(&mut self, map: MapId, key: &[u8]) -> Result<(), Errno> {
        let map = &mut self.maps[map.index()];
        if !map.def.kind.is_hash() {
            return Err(if map.def.kind.is_array() { Errno::Invalid } else { Errno::Unsupported });
        }
        let cell = map.cell_of_key.remove(key).ok_or(Errno::NoEntry)?;
        map.free.push(cell);
        Ok(())
    }

    /// The bytes of a value, in host order.
    pub fn value(&self, handle: ValueHandle) -> &[u8] {
        let map = &self.maps[handle.map.index()];
        &map.cells[map.range(handle.cell)]
    }

    /// The bytes of a value, for writing.
    pub fn value_mut(&mut self, handle: ValueHandle) -> &mut [u8] {
        let map = &mut self.maps[handle.map.index()];
        let range = map.range(handle.cell);
        &mut map.cells[range]
    }

    /// Removes every entry of a hash table, or zeroes an array.
    pub fn clear(&mut self, map: MapId) {
        let map = &mut self.maps[map.index()];
        map.free.extend(map.cell_of_key.drain().map(|(_, cell)| cell));
        map.cells.fill(0);
    }

    /// The keys and values: a hash table's sorted by key bytes, an array's by index and without those
    /// that are all zero.
    pub fn entries(&self, map: MapId) -> Vec<(Vec<u8>, &[u8])> {
        let map = &self.maps[map.index()];
        if map.def.kind.is_array() {
            let values = map.cells.chunks(map.def.value_size.max(1) as usize).zip(0u32..);
            let used = values.filter(|(value, _)| value.iter().any(|&byte| byte != 0));
            return used.map(|(value, index)| (index.to_le_bytes().to_vec(), value)).collect();
        }
        let mut entries: Vec<_> =
            map.cell_of_key.iter().map(|(key, &cell)| (key.to_vec(), &map.cells[map.range(cell)])).collect();
        entries.sort_unstable();
        entries
    }
}

/// Maps are equal if they have the same names and entries, wherever those are stored.
impl PartialEq for Maps {
    fn eq(&self, other: &Self) -> bool {
        self.maps.len() == other.maps.len()
            && self
                .defs()
                .all(|(id, def)| def.name == other.def(id).name && self.entries(id) == other.entries(id))
    }
}
