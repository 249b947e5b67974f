//! The record of how the maps of an object lie once it is ported.

use serde::{Deserialize, Serialize};
use xdpfit_bpf::MapDef;

use super::trie::TrieLayout;
use super::values::ValueLayout;
use crate::view::twins::Twin;

/// How each map that a port has changed now lies. An object holds it as JSON in [`Self::SECTION`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Layout {
    pub(crate) version: u32,
    pub(crate) maps: Vec<PortedMap>,
    /// The arrays through which the host gives programs the time and the interface's index. One rewrite adds
    /// at most one.
    pub(crate) hosts: Vec<HostMap>,
    /// The maps of a split program that lie on both sides.
    pub(crate) twins: Vec<Twin>,
    /// The programs that have become `NAME_card` and `NAME_host`.
    pub(crate) splits: Vec<String>,
}

impl Default for Layout {
    fn default() -> Self {
        Self {
            version: Self::VERSION,
            maps: Vec::new(),
            hosts: Vec::new(),
            twins: Vec::new(),
            splits: Vec::new(),
        }
    }
}

impl Layout {
    /// The name of the ELF section.
    pub const SECTION: &str = ".xdpfit.layout";
    pub(crate) const VERSION: u32 = 1;

    /// Whether every map lies as it was declared.
    pub fn is_empty(&self) -> bool {
        self.maps.is_empty() && self.hosts.is_empty() && self.twins.is_empty() && self.splits.is_empty()
    }

    /// The names of the object's maps that it speaks of, whether or not a program uses them.
    pub fn map_names(&self) -> impl Iterator<Item = &str> {
        let twins = self
            .twins
            .iter()
            .flat_map(|twin| [&*twin.host, &twin.card])
            .filter(|name| self.find(name).is_none());
        self.maps
            .iter()
            .flat_map(PortedMap::map_names)
            .chain(self.hosts.iter().map(|host| &*host.map))
            .chain(twins)
    }
}

/// A map of the original object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PortedMap {
    /// An LRU hash is now a plain one, a ring buffer a perf event array, and a per-CPU map a shared one.
    pub(crate) original: MapDef,
    pub(crate) trie: Option<TrieLayout>,
    pub(crate) placement: Placement,
}

/// Where a map's entries are.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Placement {
    /// In one map, with the same bytes. It has the same name, unless it was a trie.
    Whole,
    Values(ValueLayout),
    /// Nowhere: it was unused or a scratch buffer, or its records are not sent.
    Gone,
}

impl PortedMap {
    pub(crate) fn new(original: &MapDef, placement: Placement) -> Self {
        Self { original: original.clone(), trie: None, placement }
    }

    /// The map that has the values, if they lie whole.
    pub(crate) fn holder(&self) -> &str {
        self.trie.as_ref().map_or(&self.original.name, |trie| &trie.prefixes)
    }

    pub(crate) fn map_names(&self) -> Vec<&str> {
        let mut names = match &self.placement {
            Placement::Whole => vec![self.holder()],
            Placement::Values(values) => values.map_names().collect(),
            Placement::Gone => Vec::new(),
        };
        names.extend(self.trie.iter().map(|trie| &*trie.index));
        names
    }
}

/// An array of one value, whose fields are at the offsets of [`HostField`](super::host::HostField).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct HostMap {
    pub(crate) map: String,
    /// Whether programs read the time from it, so that the host must keep writing that.
    pub(crate) has_clock: bool,
}
