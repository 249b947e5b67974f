//! The contents of a program's maps.
//!
//! A per-CPU map is modelled as seen from a single CPU. An LRU map evicts the entry that was used longest
//! ago, and only when it is full; the kernel's is less exact, and starts sooner.

mod map;

use self::map::Map;
use crate::{Errno, MapDef, MapId};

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

impl Maps {
    /// Freshly created maps: hash tables empty, arrays zero, global data at its initial value.
    pub fn new(defs: &[MapDef]) -> Result<Self, MapsTooLarge> {
        let mut bytes = 0u64;
        for def in defs.iter().filter(|def| def.kind.holds_bytes()) {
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

    /// Notes that a program has looked up `key`, which makes it the last that an LRU map evicts.
    pub fn touch(&mut self, map: MapId, key: &[u8]) {
        self.maps[map.index()].touch(key);
    }

    /// The map that a map of maps holds under `key`.
    pub fn inner_map(&self, map: MapId, key: &[u8]) -> Option<MapId> {
        self.find(self.def(map).values.get(&u32::from_le_bytes(key.try_into().ok()?))?)
    }

    /// The value that comes out of a queue or a stack next. If it `removes` it, that lasts until the next push.
    pub fn next_out(&mut self, map: MapId, removes: bool) -> Option<ValueHandle> {
        self.maps[map.index()].next_out(removes).map(|cell| ValueHandle { map, cell })
    }

    /// False for an entry of a declared array that no update has set. Some firmware has no such entries.
    pub fn is_written(&self, handle: ValueHandle) -> bool {
        let map = &self.maps[handle.map.index()];
        !map.def.kind.is_array() || map.def.is_global_data() || map.written.contains(&handle.cell)
    }

    /// `bpf_map_update_elem`, with `flags` 0 for `BPF_ANY`, 1 for `BPF_NOEXIST` or 2 for `BPF_EXIST`. With an
    /// empty key it pushes on a queue or a stack.
    pub fn update(&mut self, map: MapId, key: &[u8], value: &[u8], flags: u64) -> Result<(), Errno> {
        self.changeable(map)?.update(key, value, flags)
    }

    /// `bpf_map_delete_elem`.
    pub fn delete(&mut self, map: MapId, key: &[u8]) -> Result<(), Errno> {
        self.changeable(map)?.delete(key)
    }

    fn changeable(&mut self, map: MapId) -> Result<&mut Map, Errno> {
        Some(&mut self.maps[map.index()]).filter(|map| map.def.kind.holds_bytes()).ok_or(Errno::Unsupported)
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

    /// Removes every entry, or zeroes an array.
    pub fn clear(&mut self, map: MapId) {
        self.maps[map.index()].clear();
    }

    /// The keys and values: an array's by index and without those that are all zero, a queue's oldest first,
    /// and any other's sorted by key bytes. A trie's keys have no bits beyond their prefix.
    pub fn entries(&self, map: MapId) -> Vec<(Vec<u8>, &[u8])> {
        self.maps[map.index()].entries()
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
