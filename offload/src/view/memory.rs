//! The maps of the interpreter and the simulator, as a [`Store`].

use xdpfit_world::{Errno, MapId, Maps, World};

use super::{Layout, Store, StoreError};
use crate::ports::layout::Placement;

fn find(maps: &Maps, name: &str) -> Result<MapId, StoreError> {
    maps.find(name).ok_or_else(|| format!("there is no map `{name}`").into())
}

fn in_map(name: &str) -> impl Fn(Errno) -> StoreError {
    move |errno| format!("map `{name}`: {errno}").into()
}

impl Store for Maps {
    fn lookup(&mut self, name: &str, key: &[u8]) -> Result<Option<Vec<u8>>, StoreError> {
        Ok(Maps::lookup(self, find(self, name)?, key).map(|handle| self.value(handle).to_vec()))
    }

    fn update(&mut self, name: &str, key: &[u8], value: &[u8]) -> Result<(), StoreError> {
        Maps::update(self, find(self, name)?, key, value, 0).map_err(in_map(name))
    }

    fn delete(&mut self, name: &str, key: &[u8]) -> Result<(), StoreError> {
        match Maps::delete(self, find(self, name)?, key) {
            Err(Errno::NoEntry) => Ok(()),
            result => result.map_err(in_map(name)),
        }
    }

    fn keys(&mut self, name: &str) -> Result<Vec<Vec<u8>>, StoreError> {
        let map = find(self, name)?;
        Ok(match self.def(map).kind.is_array() {
            true => (0..self.def(map).max_entries).map(|index| index.to_le_bytes().to_vec()).collect(),
            false => self.entries(map).into_iter().map(|(key, _)| key).collect(),
        })
    }
}

impl Store for World {
    fn lookup(&mut self, name: &str, key: &[u8]) -> Result<Option<Vec<u8>>, StoreError> {
        Store::lookup(&mut self.maps, name, key)
    }

    fn update(&mut self, name: &str, key: &[u8], value: &[u8]) -> Result<(), StoreError> {
        Store::update(&mut self.maps, name, key, value)
    }

    fn delete(&mut self, name: &str, key: &[u8]) -> Result<(), StoreError> {
        Store::delete(&mut self.maps, name, key)
    }

    fn keys(&mut self, name: &str) -> Result<Vec<Vec<u8>>, StoreError> {
        self.maps.keys(name)
    }
}

impl Layout {
    /// Makes `original`, which has the [original maps](Self::original_maps), hold what `ported` does. A map that
    /// is gone is left as it is.
    pub fn read_maps(&self, ported: &mut Maps, original: &mut Maps) -> Result<(), StoreError> {
        for map in Vec::from_iter(original.defs().map(|(map, _)| map)) {
            let name = original.def(map).name.clone();
            let Some(entries) = self.entries_in(ported, &name)? else { continue };
            original.clear(map);
            entries
                .iter()
                .try_for_each(|(key, value)| original.update(map, key, value, 0))
                .map_err(in_map(&name))?;
        }
        Ok(())
    }

    /// The entries of an original map, as [`Maps::entries`] lists them. None if it is gone.
    pub(crate) fn entries_in(&self, ported: &mut Maps, name: &str) -> Result<Option<Entries>, StoreError> {
        let Some(twin) = self.twin_of(name) else { return self.entries_on_one_side(ported, name) };
        let is_array = ported.find(name).is_some_and(|map| ported.def(map).kind.is_array());
        let on_card = self.entries_on_one_side(ported, &twin.card)?.unwrap_or_default();
        Ok(self
            .entries_on_one_side(ported, name)?
            .map(|on_host| twin.sum_entries(on_host, on_card, is_array)))
    }

    fn entries_on_one_side(&self, ported: &mut Maps, name: &str) -> Result<Option<Entries>, StoreError> {
        let map = match self.find(name) {
            Some(map) if map.placement == Placement::Gone => return Ok(None),
            Some(map) if map.placement != Placement::Whole => map,
            whole => {
                let holder = ported.find(whole.map_or(name, |map| map.holder()));
                let owned = |(key, value): (Vec<u8>, &[u8])| (key, value.to_vec());
                return Ok(holder.map(|holder| ported.entries(holder).into_iter().map(owned).collect()));
            }
        };
        let is_listed =
            |value: &Vec<u8>| !map.original.kind.is_array() || value.iter().any(|&byte| byte != 0);
        let mut entries = Vec::new();
        for key in map.keys(ported)? {
            entries.extend(map.lookup(ported, &key)?.filter(is_listed).map(|value| (key, value)));
        }
        Ok(Some(entries))
    }
}

/// Keys and their values.
pub type Entries = Vec<(Vec<u8>, Vec<u8>)>;
