//! User space's view of a ported object: its maps under their original names, keys and values.
//!
//! A [`View`] joins the object's [`Layout`] to a [`Store`] that has the maps as the card does, and is itself a
//! store of the original maps. A [`Server`] does what approximate ports leave to the host.

mod memory;
mod record;
mod server;
pub(crate) mod twins;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use xdpfit_world::{Contents, Errno, Maps, Storage};

pub use self::memory::Entries;
pub use self::record::LayoutError;
pub use self::server::{Clocks, Server};
pub use self::twins::SECRET_MAP;
use crate::ports::host::HostField;
pub use crate::ports::layout::Layout;
use crate::ports::layout::{Placement, PortedMap};
pub use crate::ports::store::{Store, StoreError};
use crate::ports::trie::index::{Index, Prefix};

/// The key of an array's first entry.
const FIRST: [u8; 4] = [0; 4];

/// The original maps of a ported object, on top of the real ones in `S`.
///
/// A view remembers the prefixes of each trie that it has changed, so only one may change a trie at a time.
#[derive(Debug)]
pub struct View<S> {
    layout: Arc<Layout>,
    store: S,
    /// By the name of the trie.
    indices: BTreeMap<String, Index>,
}

impl<S: Store> View<S> {
    /// With an empty layout, it is just `store`.
    pub fn new(layout: Layout, store: S) -> Self {
        Self { layout: layout.into(), store, indices: BTreeMap::new() }
    }

    /// How the maps lie.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The maps as the card has them.
    pub fn store(&self) -> &S {
        &self.store
    }

    /// The same, for running the program on.
    pub fn store_mut(&mut self) -> &mut S {
        &mut self.store
    }

    pub(crate) fn parts_mut(&mut self) -> (&Layout, &mut S) {
        (&self.layout, &mut self.store)
    }

    /// Gives up the view.
    pub fn into_store(self) -> S {
        self.store
    }

    /// Writes what new maps need before the first packet: initial values, and the index of the interface.
    pub fn start(&mut self, interface_index: u32) -> Result<(), StoreError> {
        for map in &self.layout.maps {
            if let Placement::Values(values) = &map.placement {
                values.initialize(&mut self.store)?;
            }
        }
        let fields = [(HostField::InterfaceIndex, interface_index.into())];
        self.layout.hosts.iter().try_for_each(|host| host.write(&mut self.store, &fields))
    }

    /// Writes each of the entries.
    pub fn write_contents(&mut self, contents: &Contents) -> Result<(), StoreError> {
        for (map, entries) in contents {
            entries.iter().try_for_each(|entry| self.update(map, &entry.key, &entry.value))?;
        }
        Ok(())
    }

    /// Writes every entry of `original`, which has the [original maps](Layout::original_maps).
    pub fn write_maps(&mut self, original: &Maps) -> Result<(), StoreError> {
        for (map, def) in original.defs().filter(|(_, def)| def.constant_data().is_none()) {
            for (key, value) in original.entries(map) {
                self.update(&def.name, &key, value)?;
            }
            // An array lists no value that is all zero, but global data may have started as something else.
            if def.is_global_data() && original.entries(map).is_empty() {
                self.update(&def.name, &FIRST, &vec![0; def.value_size as usize])?;
            }
        }
        Ok(())
    }

    /// Every key and value of an original map.
    pub fn entries(&mut self, map: &str) -> Result<Entries, StoreError> {
        let mut entries = Vec::new();
        for key in self.keys(map)? {
            // The program may have deleted it meanwhile.
            entries.extend(self.lookup(map, &key)?.map(|value| (key, value)));
        }
        Ok(entries)
    }

    /// Runs `change` on the trie's index. If it fails, the index is worked out again for the next.
    fn change_trie(
        &mut self,
        trie: &PortedMap,
        index_map: &str,
        change: impl FnOnce(&mut Index, &mut dyn Store) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        let mut index = match self.indices.remove(&trie.original.name) {
            Some(index) => index,
            None => {
                let keys = trie.keys(&mut self.store)?;
                Index::open(&mut self.store, index_map, &keys)?
            }
        };
        change(&mut index, &mut self.store)?;
        self.indices.insert(trie.original.name.clone(), index);
        Ok(())
    }
}

impl<S: Store> Store for View<S> {
    /// In a trie, this finds the longest prefix that matches, as the kernel does.
    fn lookup(&mut self, name: &str, key: &[u8]) -> Result<Option<Vec<u8>>, StoreError> {
        let (layout, value) = (Arc::clone(&self.layout), self.lookup_on_side(name, key)?);
        let Some(twin) = layout.twin_of(name) else { return Ok(value) };
        Ok(twin.sum(value, self.lookup_on_side(&twin.card, key)?))
    }

    fn update(&mut self, name: &str, key: &[u8], value: &[u8]) -> Result<(), StoreError> {
        self.update_on_side(name, key, value)?;
        let layout = Arc::clone(&self.layout);
        layout
            .twin_of(name)
            .map_or(Ok(()), |twin| self.update_on_side(&twin.card, key, &twin.card_value(value)))
    }

    fn delete(&mut self, name: &str, key: &[u8]) -> Result<(), StoreError> {
        let layout = Arc::clone(&self.layout);
        layout.twin_of(name).map_or(Ok(()), |twin| self.delete_on_side(&twin.card, key))?;
        self.delete_on_side(name, key)
    }

    fn keys(&mut self, name: &str) -> Result<Vec<Vec<u8>>, StoreError> {
        let (layout, mut keys) = (Arc::clone(&self.layout), self.keys_on_side(name)?);
        if let Some(twin) = layout.twin_of(name) {
            let on_host = BTreeSet::from_iter(keys.clone());
            keys.extend(self.keys_on_side(&twin.card)?.into_iter().filter(|key| !on_host.contains(key)));
        }
        Ok(keys)
    }
}

/// The maps of one side of a split program, or of a program that is whole.
impl<S: Store> View<S> {
    fn lookup_on_side(&mut self, name: &str, key: &[u8]) -> Result<Option<Vec<u8>>, StoreError> {
        let Some(map) = self.layout.find(name) else { return self.store.lookup(name, key) };
        map.check_size("key", key, map.original.key_size)?;
        if map.trie.is_none() {
            return map.lookup(&mut self.store, key);
        }
        let Some(prefix) = Prefix::from_key(key) else { return Ok(None) };
        let mut found = prefix.ancestors().map(|ancestor| map.lookup(&mut self.store, &ancestor.key()));
        found.find_map(Result::transpose).transpose()
    }

    fn update_on_side(&mut self, name: &str, key: &[u8], value: &[u8]) -> Result<(), StoreError> {
        let layout = Arc::clone(&self.layout);
        let Some(map) = layout.find(name) else { return self.store.update(name, key, value) };
        map.check_size("key", key, map.original.key_size)?;
        map.check_size("value", value, map.original.value_size)?;
        let Some(trie) = &map.trie else { return map.update(&mut self.store, key, value) };
        let prefix = map.prefix(key)?;
        self.change_trie(map, &trie.index, |index, store| {
            map.update(store, &prefix.key(), value)?;
            index.add(store, &prefix)
        })
    }

    fn delete_on_side(&mut self, name: &str, key: &[u8]) -> Result<(), StoreError> {
        let layout = Arc::clone(&self.layout);
        let Some(map) = layout.find(name) else { return self.store.delete(name, key) };
        map.check_size("key", key, map.original.key_size)?;
        let Some(trie) = &map.trie else { return map.delete(&mut self.store, key) };
        let prefix = map.prefix(key)?;
        self.change_trie(map, &trie.index, |index, store| {
            index.remove(store, &prefix)?;
            map.delete(store, &prefix.key())
        })
    }

    fn keys_on_side(&mut self, name: &str) -> Result<Vec<Vec<u8>>, StoreError> {
        match self.layout.find(name) {
            Some(map) => map.keys(&mut self.store),
            None => self.store.keys(name),
        }
    }
}

/// Entries by their exact keys, wherever the values lie. A map that is gone takes any entry, and has none.
impl PortedMap {
    fn is_lru(&self) -> bool {
        self.original.kind.storage() == Storage::LruHash && self.placement != Placement::Gone
    }

    fn lookup(&self, store: &mut dyn Store, key: &[u8]) -> Result<Option<Vec<u8>>, StoreError> {
        match &self.placement {
            Placement::Whole => store.lookup(self.holder(), key),
            Placement::Values(values) => values.lookup(store, key),
            Placement::Gone => Ok(None),
        }
    }

    fn update(&self, store: &mut dyn Store, key: &[u8], value: &[u8]) -> Result<(), StoreError> {
        let is_outside = |index: &[u8; 4]| u32::from_le_bytes(*index) >= self.original.max_entries;
        if self.original.kind.is_array() && key.first_chunk().is_some_and(is_outside) {
            return Err(format!("map `{}`: {}", self.original.name, Errno::TooBig).into());
        }
        match &self.placement {
            Placement::Whole => store.update(self.holder(), key, value),
            Placement::Values(values) => values.update(store, key, value),
            Placement::Gone => Ok(()),
        }
    }

    fn delete(&self, store: &mut dyn Store, key: &[u8]) -> Result<(), StoreError> {
        match &self.placement {
            Placement::Whole => store.delete(self.holder(), key),
            Placement::Values(values) => values.delete(store, key),
            Placement::Gone => Ok(()),
        }
    }

    fn keys(&self, store: &mut dyn Store) -> Result<Vec<Vec<u8>>, StoreError> {
        match &self.placement {
            Placement::Whole => store.keys(self.holder()),
            Placement::Values(values) => values.keys(store),
            Placement::Gone => Ok(Vec::new()),
        }
    }

    fn check_size(&self, part: &str, bytes: &[u8], size: u32) -> Result<(), StoreError> {
        if bytes.len() == size as usize {
            return Ok(());
        }
        Err(format!(
            "map `{}`: the {part} has {} bytes, but must have {size}",
            self.original.name,
            bytes.len()
        )
        .into())
    }

    fn prefix(&self, key: &[u8]) -> Result<Prefix, StoreError> {
        Prefix::from_key(key)
            .ok_or_else(|| format!("map `{}`: the prefix is longer than the key", self.original.name).into())
    }
}
