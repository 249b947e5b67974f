//! Reading and writing a [`Layout`], and what follows from it alone.

use std::collections::BTreeSet;

use serde::Deserialize;
use xdpfit_bpf::{MapDef, MapKind, Object};

use super::{Layout, SECRET_MAP};
use crate::ports::layout::{Placement, PortedMap};

/// No card holds a value as long as this, however it is cut up.
const MAX_VALUE_BYTES: u32 = 1 << 25;

/// Why bytes are not a [`Layout`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LayoutError {
    /// A later release wrote it.
    #[error("its record of ported maps has version {0}, and this xdpfit reads only version {known}", known = Layout::VERSION)]
    Version(u32),
    /// It is not what xdpfit writes.
    #[error("its record of ported maps is damaged: {0}")]
    Damaged(String),
}

impl Layout {
    /// Text has no sections, so a comment that starts like this holds the layout.
    pub const COMMENT: &str = ";layout ";

    /// Reads the contents of [`Self::SECTION`].
    pub fn from_json(bytes: &[u8]) -> Result<Self, LayoutError> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let damaged = |error: serde_json::Error| LayoutError::Damaged(error.to_string());
        let Header { version } = serde_json::from_slice(bytes).map_err(damaged)?;
        if version != Self::VERSION {
            return Err(LayoutError::Version(version));
        }
        let layout: Self = serde_json::from_slice(bytes).map_err(damaged)?;
        match layout.maps.iter().find(|map| !map.is_sound()) {
            Some(map) => {
                Err(LayoutError::Damaged(format!("the sizes of `{}` do not agree", map.original.name)))
            }
            None => Ok(layout),
        }
    }

    /// The layout of an ELF object or of BPF text. It is empty unless the file was ported.
    pub fn of_file(bytes: &[u8]) -> Result<Self, LayoutError> {
        let json = if Object::is_elf(bytes) {
            Object::section(bytes, Self::SECTION).map_err(|error| LayoutError::Damaged(error.to_string()))?
        } else {
            let mut lines = bytes.split(|&byte| byte == b'\n');
            lines.find_map(|line| line.trim_ascii().strip_prefix(Self::COMMENT.as_bytes()))
        };
        json.map_or(Ok(Self::default()), Self::from_json)
    }

    /// The contents of [`Self::SECTION`].
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a layout has only strings and numbers")
    }

    /// The maps that the original object had, given those of the ported one. Frozen data is not among them.
    pub fn original_maps(&self, ported: &[MapDef]) -> Vec<MapDef> {
        let replaced = BTreeSet::from_iter(self.map_names().filter(|name| self.twin_of(name).is_none()));
        let untouched = ported.iter().filter(|def| !replaced.contains(&*def.name));
        let is_twin =
            |def: &MapDef| def.name == SECRET_MAP || self.twins.iter().any(|twin| twin.card == def.name);
        untouched
            .chain(self.maps.iter().map(|map| &map.original))
            .filter(|def| !is_twin(def))
            .cloned()
            .collect()
    }

    /// Whether programs read the time from the host, which must keep [ticking](super::Server::tick).
    pub fn has_clock(&self) -> bool {
        self.hosts.iter().any(|host| host.has_clock)
    }

    /// The former LRU maps, from which the host must keep [evicting](super::Server::evict).
    pub fn evicted_maps(&self) -> impl Iterator<Item = &str> {
        self.maps.iter().filter(|map| map.is_lru()).map(|map| &*map.original.name)
    }

    /// The former ring buffers, which are now perf event arrays.
    pub fn event_maps(&self) -> impl Iterator<Item = &str> {
        let is_ring =
            |map: &&PortedMap| map.original.kind == MapKind::RINGBUF && map.placement == Placement::Whole;
        self.maps.iter().filter(is_ring).map(|map| &*map.original.name)
    }

    /// Whether a port has changed the original map of this name.
    pub fn has_changed(&self, name: &str) -> bool {
        self.find(name).is_some() || self.twin_of(name).is_some()
    }

    /// Whether the original map of this name was removed, or moved to the stack. It takes entries, and keeps none.
    pub fn is_gone(&self, name: &str) -> bool {
        self.find(name).is_some_and(|map| map.placement == Placement::Gone)
    }

    /// Records that nothing holds the entries of `original` any more.
    pub fn add_removed(&mut self, original: &MapDef) {
        self.maps.push(PortedMap::new(original, Placement::Gone));
    }

    /// Adds what a later rewrite of the same object has done to other maps.
    pub fn extend(&mut self, later: Self) {
        self.maps.extend(later.maps);
        self.hosts.extend(later.hosts);
        self.twins.extend(later.twins);
        self.splits.extend(later.splits);
    }

    pub(crate) fn find(&self, name: &str) -> Option<&PortedMap> {
        self.maps.iter().find(|map| map.original.name == name)
    }
}

impl PortedMap {
    fn is_sound(&self) -> bool {
        match &self.placement {
            Placement::Values(values) => {
                self.original.value_size <= MAX_VALUE_BYTES && values.is_sound(self.original.value_size)
            }
            Placement::Whole | Placement::Gone => true,
        }
    }
}
