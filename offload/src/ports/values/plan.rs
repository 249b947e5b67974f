//! Choosing a layout for the values of a map, and telling the user of it.

use std::collections::BTreeSet;
use std::ops::Range;

use xdpfit_bpf::{Helper, MapDef, MapId, MapKind};
use xdpfit_nfp::Profile;

use super::Relaid;
use super::layout::{Part, Table, ValueLayout, Word};
use super::roles::{LongArray, Role, Roles};
use crate::ports::change::{Changes, listed};
use crate::ports::new_maps::MapList;
use crate::ports::usage::{AccessKind, Usage};

/// Bytes that no program uses are kept for user space if they take no more maps than this.
const MAX_UNUSED_PARTS: usize = 2;
/// A program that inserts entries makes a call for each part.
const MAX_INSERTED_PARTS: usize = 8;

/// A layout whose maps are yet to be made.
pub(crate) struct Plan {
    layout: ValueLayout,
    roles: Roles,
    is_updated: bool,
}

/// How many words of value the card holds beside a key.
fn room_beside(key_size: u32, profile: &Profile) -> usize {
    let limits = profile.maps;
    let bytes = limits.max_entry_size.saturating_sub(key_size.next_multiple_of(8)).min(limits.max_value_size);
    if key_size > limits.max_key_size { 0 } else { bytes as usize / 8 * 2 }
}

impl Plan {
    /// None if the card can hold the values as they are, or in no way. With `may_set_counters`, the driver may
    /// not see that the program's updates leave its counters at zero.
    pub(crate) fn new(
        def: &MapDef,
        usage: &Usage,
        profile: &Profile,
        may_set_counters: bool,
    ) -> Option<Self> {
        let (room, is_updated) = (room_beside(def.key_size, profile), usage.is_updated());
        let roles = Roles::of(def.value_size, usage);
        let is_needed = def.is_global_data()
            || def.value_size as usize > 4 * room
            || roles.has_stores()
            || !roles.tables.is_empty()
            || (is_updated && usage.has_adds() && may_set_counters);
        let changes_entries = is_updated || usage.helpers.contains(&Helper::MAP_DELETE_ELEM);
        let holds_cell_keys =
            def.kind.is_array() || room_beside(def.key_size.next_multiple_of(4) + 4, profile) > 0;
        let can_have_tables = holds_cell_keys && !changes_entries;
        if !is_needed || room == 0 || !(roles.tables.is_empty() || can_have_tables) {
            return None;
        }

        let parts = match is_updated {
            true => inserted_parts(&roles, room),
            false => filled_parts(&roles, room, !changes_entries && def.constant_data().is_none()),
        };
        if is_updated && parts.len() > MAX_INSERTED_PARTS {
            return None;
        }
        let mut initial = def.data.as_deref().unwrap_or_default().to_vec();
        initial.truncate(initial.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1));
        let table = |array: &LongArray| {
            // What is only read can be shifted out of a word, which takes fewer entries.
            let cell = if array.role == Role::Read { array.grain.max(4) } else { array.grain };
            Table { map: String::new(), bytes: array.bytes.clone(), cell }
        };
        let layout = ValueLayout {
            value_size: def.value_size,
            is_array: def.kind.is_array(),
            parts: parts.into_iter().map(|words| Part { map: String::new(), words }).collect(),
            tables: roles.tables.iter().map(table).collect(),
            counters: roles.counters.clone(),
            initial,
        };
        Some(Self { layout, roles, is_updated })
    }

    fn has_wrapping_counters(&self) -> bool {
        self.layout.parts.iter().flat_map(|part| &part.words).any(|word| matches!(word, Word::Added(_)))
    }

    fn is_inserted_in_pieces(&self) -> bool {
        self.is_updated && self.layout.parts.len() > 1
    }

    pub(crate) fn is_exact(&self) -> bool {
        !(self.roles.has_stores() || self.has_wrapping_counters() || self.is_inserted_in_pieces())
    }

    pub(crate) fn has_counters(&self) -> bool {
        !self.roles.counters.is_empty() || self.roles.tables.iter().any(|table| table.role == Role::Counter)
    }

    /// Whether the one part has the bytes of the original, so that user space need not know of it.
    fn is_identity(&self, def: &MapDef) -> bool {
        let original = (0..def.value_size).step_by(4).map(Word::Bytes);
        matches!(&self.layout.parts[..], [only] if only.words.iter().copied().eq(original))
            && def.value_size.is_multiple_of(4)
            && !def.is_global_data()
    }

    /// Makes the maps.
    pub(crate) fn carry_out(
        mut self,
        map: MapId,
        usage: &Usage,
        maps: &mut MapList,
        changes: &mut Changes,
    ) -> Relaid {
        let def = maps[map].clone();
        let is_identity = self.is_identity(&def);
        let mut numbers = 0..;
        let mut add = |name: &mut String, kind, key_size, value_size, entries| {
            // User space that knows nothing of the layout must not find a map under the old name.
            let numbered = format!("{}_{}", def.name, numbers.next().unwrap_or(0));
            let id = if is_identity {
                map
            } else {
                maps.add(MapDef::new(&numbered, kind, key_size, value_size, entries))
            };
            name.clone_from(&maps[id].name);
            id
        };
        let layout = &mut self.layout;
        let part = |part: &mut Part| {
            add(&mut part.map, def.kind, def.key_size, 4 * part.words.len() as u32, def.max_entries)
        };
        let parts = layout.parts.iter_mut().map(part).collect();
        let table = |table: &mut Table| {
            // Until the host has filled a hash table, its lookups miss, and no packet meets a wrong value.
            let needs_filling = layout
                .initial
                .iter()
                .take(table.bytes.end as usize)
                .skip(table.bytes.start as usize)
                .any(|&byte| byte != 0);
            let kind = if needs_filling { MapKind::HASH } else { def.kind };
            let key_size = if def.kind.is_array() { 4 } else { def.key_size.next_multiple_of(4) + 4 };
            let entries = def.max_entries.saturating_mul(table.cells());
            add(&mut table.map, kind, key_size, table.cell, entries)
        };
        let tables = layout.tables.iter_mut().map(table).collect();

        self.tell(&def, usage, is_identity, changes);
        Relaid {
            layout: self.layout,
            roles: self.roles,
            parts,
            tables,
            is_global: def.is_global_data(),
            is_identity,
            key_size: def.key_size,
        }
    }

    fn tell(&self, def: &MapDef, usage: &Usage, is_identity: bool, changes: &mut Changes) {
        let (name, line) = (&def.name, usage.line.as_ref());
        if !is_identity {
            let (what, maps) =
                (if def.is_global_data() { "variables" } else { "values" }, listed(self.layout.map_names()));
            let trimmed = match self.trimmed_bytes() {
                0 => String::new(),
                bytes => format!(", without {bytes} bytes that no program uses"),
            };
            let meaning =
                format!("the {what} of `{name}` now lie in {maps}{trimmed}: reach them through xdpfit");
            changes.exact(meaning, line);
        }
        if !self.layout.tables.is_empty() && !self.layout.initial.is_empty() {
            changes.exact(
                format!("a table in `{name}` is filled by `xdpfit load`: no other loader will do"),
                line,
            );
        }
        if self.roles.has_stores() {
            let is_store = |kind| kind == AccessKind::Store;
            let culprit = usage
                .accesses
                .iter()
                .find(|access| is_store(access.kind))
                .or(usage.accesses.iter().find(|access| access.is_add()));
            let meaning =
                format!("`{name}` is written by a copy and an update: two engines can overwrite each other");
            changes.approximate(meaning, culprit.and_then(|access| access.line.as_ref()));
        }
        if self.has_wrapping_counters() {
            let meaning = format!(
                "the 64-bit counters of `{name}` count in 32 bits: they lose 2^32 whenever that much has been added"
            );
            changes.approximate(meaning, line);
        }
        if self.is_inserted_in_pieces() {
            let meaning = format!(
                "an entry of `{name}` is updated one map at a time: another engine may find only some of it"
            );
            changes.approximate(meaning, line);
        }
    }

    fn trimmed_bytes(&self) -> usize {
        let kept =
            BTreeSet::from_iter(self.layout.parts.iter().flat_map(|part| &part.words).filter_map(|word| {
                match word {
                    Word::Bytes(offset) => Some(offset / 4),
                    _ => None,
                }
            }));
        let is_in_table = |byte: &u32| self.layout.tables.iter().any(|table| table.bytes.contains(byte));
        (0..self.layout.value_size).filter(|byte| !kept.contains(&(byte / 4)) && !is_in_table(byte)).count()
    }
}

/// The parts of values that only the host inserts. What the program stores to lies apart, so that writing it
/// back undoes nothing of the host's and no count.
fn filled_parts(roles: &Roles, room: usize, may_keep_unused: bool) -> Vec<Vec<Word>> {
    let (mut direct, stored) = (roles.words(&[Role::Counter, Role::Read]), roles.words(&[Role::Stored]));
    let mut unused = roles.words(&[Role::Unused]);
    if stored.len() + direct.len() + unused.len() <= room && direct.is_empty() {
        return vec![in_order([stored, unused].concat())];
    }
    if !may_keep_unused || unused.len() > MAX_UNUSED_PARTS * room {
        let slack = direct.len().next_multiple_of(room) - direct.len();
        unused.truncate(if may_keep_unused { slack } else { 0 });
    }
    direct.append(&mut unused);
    let parts = Vec::from_iter(direct.chunks(room).chain(stored.chunks(room)).map(<[Word]>::to_vec));
    if parts.is_empty() { vec![vec![Word::Padding]] } else { parts }
}

fn in_order(mut words: Vec<Word>) -> Vec<Word> {
    words.sort_by_key(|word| if let Word::Bytes(offset) = word { *offset } else { u32::MAX });
    if words.is_empty() { vec![Word::Padding] } else { words }
}

/// The parts of values that the program inserts. The driver lets it insert only zeros into counters, and
/// Linux 6.12 knows a zero on the stack only in the second word of each 8 bytes.
fn inserted_parts(roles: &Roles, room: usize) -> Vec<Vec<Word>> {
    let all = roles.words(&[Role::Stored, Role::Read, Role::Counter, Role::Unused]);
    if roles.counters.is_empty() {
        return in_order(all).chunks(room).map(<[Word]>::to_vec).collect();
    }
    let counter = |field: &Range<u32>| {
        if field.len() == 8 { Word::Added(field.start) } else { Word::Bytes(field.start) }
    };
    let counters = Vec::from_iter(roles.counters.iter().map(counter));
    let mut others = all.into_iter().filter(|word| !counters.contains(word));
    let mut words = Vec::from_iter(
        counters.iter().flat_map(|&counter| [others.next().unwrap_or(Word::Padding), counter]),
    );
    words.extend(others);
    words.chunks(room).map(<[Word]>::to_vec).collect()
}
