//! The record of how the maps of an object lie once it is ported.

use serde::{Deserialize, Serialize};
use xdpfit_bpf::MapDef;

use super::values::ValueLayout;

/// How each map that a port has changed now lies. An object holds it as JSON in [`Self::SECTION`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Layout {
    pub(crate) version: u32,
    pub(crate) maps: Vec<PortedMap>,
    /// The array through which the host gives programs the time and the interface's index.
    pub(crate) host: Option<HostMap>,
}

impl Default for Layout {
    fn default() -> Self {
        Self { version: Self::VERSION, maps: Vec::new(), host: None }
    }
}

impl Layout {
    /// The name of the ELF section.
    pub const SECTION: &str = ".xdpfit.layout";
    const VERSION: u32 = 1;

    /// Whether every map lies as it was declared.
    pub fn is_empty(&self) -> bool {
        self.maps.is_empty() && self.host.is_none()
    }

    /// The names of the object's maps that it speaks of, whether or not a program uses them.
    pub fn map_names(&self) -> impl Iterator<Item = &str> {
        self.maps.iter().flat_map(PortedMap::map_names).chain(self.host.iter().map(|host| &*host.map))
    }
}

/// A map of the original object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PortedMap {
    pub(crate) name: String,
    /// The kernel's number for its original type. An LRU hash is now a plain one, a ring buffer a perf event
    /// array, and a per-CPU map a shared one.
    pub(crate) kind: u32,
    pub(crate) key_size: u32,
    pub(crate) value_size: u32,
    pub(crate) max_entries: u32,
    pub(crate) placement: Placement,
}

/// Where a map's entries are.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Placement {
    /// In the map of the same name, with the same bytes.
    Whole,
    Values(ValueLayout),
    /// Nowhere: it was a scratch buffer, or its records are not sent.
    Gone,
}

impl PortedMap {
    pub(crate) fn new(original: &MapDef, placement: Placement) -> Self {
        let &MapDef { kind, key_size, value_size, max_entries, .. } = original;
        Self { name: original.name.clone(), kind: kind.0, key_size, value_size, max_entries, placement }
    }

    fn map_names(&self) -> Vec<&str> {
        match &self.placement {
            Placement::Whole => vec![&self.name],
            Placement::Values(values) => values.map_names().collect(),
            Placement::Gone => Vec::new(),
        }
    }
}

/// An array of one value, whose fields are at the offsets of [`HostField`](super::host::HostField).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct HostMap {
    pub(crate) map: String,
    /// Whether programs read the time from it, so that the host must keep writing that.
    pub(crate) has_clock: bool,
}
