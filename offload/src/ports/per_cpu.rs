//! A per-CPU map becomes one that all of the card's engines share. Its counters then hold the sum over all
//! CPUs, and its other fields what every CPU had.

use xdpfit_bpf::{MapDef, MapKind};

use super::change::{Change, Changes};
use super::usage::{AccessKind, Usage};

/// Whether sharing changes nothing that the port of values does not: an update that replaces an entry would
/// undo what other CPUs have put there.
pub(super) fn is_exact(usage: &Usage) -> bool {
    !usage.overwrites && (usage.has_adds() || !usage.is_updated())
}

pub(super) fn port(def: &mut MapDef, usage: &Usage, changes: &mut Changes) {
    def.kind = match def.kind {
        MapKind::PERCPU_ARRAY => MapKind::ARRAY,
        MapKind::LRU_PERCPU_HASH => MapKind::LRU_HASH,
        _ => MapKind::HASH,
    };
    let (map, line) = (def.name.clone(), usage.line.as_ref());
    if is_exact(usage) && usage.accesses.iter().all(|access| access.kind != AccessKind::Store) {
        changes.add(Change::SharedMap { map, kind: def.kind }, line);
    } else {
        let meaning =
            format!("per-CPU map `{map}` is now shared: what is written for one packet is seen for all");
        changes.approximate(meaning, line);
    }
}
