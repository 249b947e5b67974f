//! The maps of an object while ports add to them.

use std::ops::{Index, IndexMut};

use xdpfit_bpf::{MapDef, MapId};

/// The original maps keep their places, and new ones follow.
#[derive(Clone, Debug, Default)]
pub(crate) struct MapList(pub(crate) Vec<MapDef>);

impl MapList {
    /// Adds a map, under the nearest name to its own that is an identifier and is free.
    pub(crate) fn add(&mut self, mut def: MapDef) -> MapId {
        def.name =
            def.name.trim_start_matches('.').replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        while self.0.iter().any(|other| other.name == def.name) {
            def.name.push('_');
        }
        self.0.push(def);
        MapId(self.0.len() as u32 - 1)
    }
}

impl Index<MapId> for MapList {
    type Output = MapDef;

    fn index(&self, map: MapId) -> &MapDef {
        &self.0[map.index()]
    }
}

impl IndexMut<MapId> for MapList {
    fn index_mut(&mut self, map: MapId) -> &mut MapDef {
        &mut self.0[map.index()]
    }
}
