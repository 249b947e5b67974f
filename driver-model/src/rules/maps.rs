//! The maps that the card can hold, and the uses of their words that it can combine.
//!
//! libbpf creates every map of an object before it loads a program, so one that the program never uses
//! stops it all the same.

use std::collections::BTreeMap;

use xdpfit_bpf::{MapDef, MapId, MapKind, Program, Slot};
use xdpfit_nfp::Profile;
use xdpfit_world::{OnCard, Storage};

use super::{Findings, Rule};

/// What a program does with a 4-byte word of a map's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum WordUse {
    Read,
    /// An atomic add, which makes the word a counter. The card keeps those big-endian.
    Add,
    /// An update with bytes that are not known to be zero.
    Set,
}

/// The first instruction that uses each word in each way.
#[derive(Debug, Default)]
pub(crate) struct WordUses(BTreeMap<(MapId, i64, WordUse), Slot>);

impl WordUses {
    pub(crate) fn note(&mut self, map: MapId, byte: i64, word_use: WordUse, slot: Slot) {
        self.0.entry((map, byte / 4 * 4, word_use)).or_insert(slot);
    }

    /// Reports the uses that clash with each other, or with those of the programs that were loaded `earlier`.
    pub(crate) fn check(&self, program: &Program, earlier: &LoadedUses, findings: &mut Findings) {
        for (&(map, offset, word_use), &slot) in &self.0 {
            let name = &program.maps[map.index()].name;
            let word = format_args!("the word at offset {offset} of `{name}`");
            let earlier_user = |word_use| earlier.0.get(&(name.clone(), offset, word_use));
            let mut report = |rule, message: String| findings.add(Some(slot), rule, Some(map), message);
            let (rule, fault) = match word_use {
                WordUse::Read => (Rule::CounterIsRead, "the program cannot also read it"),
                WordUse::Set => (Rule::CounterIsSet, "an update must set it to bytes known to be zero"),
                WordUse::Add => {
                    if let Some(other) = earlier_user(WordUse::Read) {
                        report(
                            Rule::CounterIsRead,
                            format!("`{other}` reads {word}, so it cannot be a counter"),
                        );
                    }
                    if let Some(other) = earlier_user(WordUse::Set) {
                        let message =
                            format!("`{other}` may set {word} to other than zero, so it cannot be a counter");
                        report(Rule::CounterIsSet, message);
                    }
                    continue;
                }
            };
            if self.0.contains_key(&(map, offset, WordUse::Add)) {
                report(rule, format!("{word} is an atomic counter, so {fault}"));
            } else if let Some(other) = earlier_user(WordUse::Add) {
                report(rule, format!("{word} is an atomic counter in `{other}`, so {fault}"));
            }
        }
    }
}

/// What the driver remembers from one program to the next: the first to use each word of a map in each way.
#[derive(Debug, Default)]
pub(crate) struct LoadedUses(BTreeMap<(String, i64, WordUse), String>);

impl LoadedUses {
    pub(crate) fn add(&mut self, program: &Program, uses: &WordUses) {
        for &(map, offset, word_use) in uses.0.keys() {
            let word = (program.maps[map.index()].name.clone(), offset, word_use);
            self.0.entry(word).or_insert_with(|| program.name.clone());
        }
    }
}

/// How much of the card's map memory an object takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MapUse {
    /// How many maps. Perf event arrays stay on the host, and do not count.
    pub maps: u32,
    /// Their `max_entries`, summed. Ring buffers have none.
    pub entries: u64,
}

/// The first instruction that names each map.
pub(crate) fn first_uses(program: &Program) -> BTreeMap<MapId, Slot> {
    program.code.iter().rev().filter_map(|(slot, insn)| Some((insn.map()?, slot))).collect()
}

pub(crate) fn check(program: &Program, profile: &Profile, findings: &mut Findings) -> MapUse {
    let first_uses = first_uses(program);
    let mut used = MapUse::default();
    for (map, definition) in (0..).map(MapId).zip(&program.maps) {
        let mut report =
            |rule, message| findings.add(first_uses.get(&map).copied(), rule, Some(map), message);
        if let Err(invalid) = definition.check_creation() {
            let message = format!("the kernel will not create `{}`: {}", definition.name, invalid.reason);
            report(Rule::InvalidMap, message);
        }
        if definition.kind.on_card() == OnCard::OnHost {
            continue;
        }
        used.maps += 1;
        // A ring buffer has no entries: its `max_entries` is its size in bytes.
        if definition.kind.storage() != Storage::Ring {
            used.entries += u64::from(definition.max_entries);
        }
        faults(definition, profile).into_iter().for_each(|(rule, message)| report(rule, message));
    }

    let limits = profile.maps;
    if used.maps > limits.max_maps || used.entries > limits.max_entries {
        let message = format_args!(
            "the object has {} maps with {} entries in all, and the card holds {} with {}",
            used.maps, used.entries, limits.max_maps, limits.max_entries
        );
        findings.add(None, Rule::MapCapacity, None, message);
    }
    used
}

fn faults(map: &MapDef, profile: &Profile) -> Vec<(Rule, String)> {
    let MapDef { name, kind, key_size, value_size, flags, .. } = map;
    let limits = profile.maps;
    if map.is_global_data() {
        return vec![(Rule::GlobalData, format!("the card cannot hold the global data in `{name}`"))];
    }
    let mut faults = Vec::new();
    if !(limits.hash && *kind == MapKind::HASH || limits.array && *kind == MapKind::ARRAY) {
        faults.push((Rule::MapType, format!("the card cannot hold `{name}`, a map of type {kind}")));
    }
    // The other types have no counterpart on the card that would inherit their flags and sizes.
    if !kind.has_entries() && kind.storage() != Storage::LruHash {
        return faults;
    }
    if *flags != 0 {
        let flags = if *flags == MapDef::NO_PREALLOC {
            "`BPF_F_NO_PREALLOC`".to_owned()
        } else {
            format!("{flags:#x}")
        };
        faults.push((Rule::MapFlags, format!("the driver takes no map flags, and `{name}` has {flags}")));
    }
    let entry_size = u64::from(*key_size).next_multiple_of(8) + u64::from(*value_size).next_multiple_of(8);
    let sizes = [
        ("a key", u64::from(*key_size), limits.max_key_size),
        ("a value", u64::from(*value_size), limits.max_value_size),
        ("an entry (key and value, each rounded up to 8)", entry_size, limits.max_entry_size),
    ];
    if let Some((part, size, limit)) = sizes.into_iter().find(|&(_, size, limit)| size > limit.into()) {
        faults.push((
            Rule::MapEntrySize,
            format!("{part} of `{name}` takes {size} bytes, and the card allows {limit}"),
        ));
    }
    faults
}
