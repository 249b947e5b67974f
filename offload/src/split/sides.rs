//! Which side each map lives on, and the lists of maps that follow from that.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use xdpfit_bpf::{Code, Helper, Insn, MapDef, MapId, MapKind, Program};

use crate::ports::usage::{Access, AccessKind, Survey, Usage};

/// The counters of each map that both sides have. A copy that both only read has none.
pub(super) type Twins = BTreeMap<MapId, Vec<Range<u32>>>;

/// The maps that can lie on both sides. An error has those that both use, and that cannot.
pub(super) fn twins(card: &Survey, host: &Survey, maps: &[MapDef]) -> Result<Twins, Vec<MapId>> {
    let (mut twins, mut conflicts) = (Twins::new(), Vec::new());
    for (&map, on_card) in &card.maps {
        let def = &maps[map.index()];
        // A perf event array lives on the host, and takes the card's events too.
        let Some(on_host) = host.maps.get(&map).filter(|_| def.kind != MapKind::PERF_EVENT_ARRAY) else {
            continue;
        };
        match counters([on_card, on_host], def) {
            Some(counters) => _ = twins.insert(map, counters),
            None => conflicts.push(map),
        }
    }
    if conflicts.is_empty() { Ok(twins) } else { Err(conflicts) }
}

/// The fields that are added to, if nothing else is changed and no sum is read.
fn counters(usages: [&Usage; 2], def: &MapDef) -> Option<Vec<Range<u32>>> {
    if def.constant_data().is_some() {
        return Some(Vec::new());
    }
    let only_looks_up = |usage: &&Usage| {
        !usage.is_opaque && usage.helpers.iter().all(|&helper| helper == Helper::MAP_LOOKUP_ELEM)
    };
    let accesses = || usages.iter().flat_map(|usage| &usage.accesses);
    if !def.kind.holds_bytes()
        || !usages.iter().all(only_looks_up)
        || accesses().any(|access| access.kind == AccessKind::Store)
    {
        return None;
    }
    let fields = |access: &Access| {
        Vec::from_iter(access.offsets.iter().map(|start| (start as u32, start as u32 + access.bytes)))
    };
    let counters = BTreeSet::from_iter(accesses().filter(|access| access.is_add()).flat_map(fields));
    let mut counted = BTreeSet::new();
    let are_apart = counters.iter().flat_map(|&(start, end)| start..end).all(|byte| counted.insert(byte));
    let mut read =
        accesses().filter(|access| !access.is_add()).flat_map(fields).flat_map(|(start, end)| start..end);
    (are_apart && !read.any(|byte| counted.contains(&byte)))
        .then(|| counters.into_iter().map(|(start, end)| start..end).collect())
}

/// The card's copy of a map. Its counters start at zero, since the host's have the initial values.
pub(super) fn twin_of(def: &MapDef, counters: &[Range<u32>]) -> MapDef {
    let mut twin = def.clone();
    twin.name += if def.is_global_data() { ".card" } else { "_card" };
    twin.pinned = false;
    if let Some(data) = &mut twin.data {
        let is_counter = |offset| counters.iter().any(|field| field.contains(&offset));
        *data =
            (0..).zip(data.iter()).map(|(offset, &byte)| if is_counter(offset) { 0 } else { byte }).collect();
    }
    twin
}

/// Gives `program` another list of maps, in which those that it uses are found by the names that `rename` gives.
pub(super) fn relink(program: &mut Program, maps: &[MapDef], rename: impl Fn(MapId, &MapDef) -> String) {
    let new_id = |old: MapId| {
        let name = rename(old, &program.maps[old.index()]);
        MapId(maps.iter().position(|def| def.name == name).expect("each map that is used was kept") as u32)
    };
    program.code = Code::from_iter(program.code.iter().map(|(_, mut insn)| {
        if let Insn::LoadMap { map, .. } | Insn::LoadMapValue { map, .. } = &mut insn {
            *map = new_id(*map);
        }
        insn
    }));
    program.maps = maps.to_vec();
}

/// The card's half of a split object as the driver meets it: without the maps that it does not use.
pub fn on_card(card: &Program) -> Program {
    let used =
        Vec::from_iter(card.used_maps().into_iter().filter_map(|map| card.maps.get(map.index())).cloned());
    let mut program = card.clone();
    relink(&mut program, &used, |_, def| def.name.clone());
    program
}
