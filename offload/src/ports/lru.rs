//! An LRU hash becomes a plain one. The card evicts nothing, so the host does, before the table is full.

use xdpfit_bpf::{MapDef, MapKind};

use super::change::Changes;
use super::usage::Usage;

/// The entries beyond the declared number, which take what is inserted between two evictions.
pub(crate) fn headroom(declared: u32) -> u32 {
    (declared / 8).max(64)
}

pub(super) fn port(def: &mut MapDef, usage: &Usage, changes: &mut Changes) {
    def.kind = MapKind::HASH;
    def.max_entries = def.max_entries.saturating_add(headroom(def.max_entries));
    let meaning = format!(
        "LRU map `{}` is now a hash from which `xdpfit load --serve` evicts: other entries may go, and at other times",
        def.name
    );
    changes.approximate(meaning, usage.line.as_ref());
}
