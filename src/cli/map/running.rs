//! The maps of the programs on an interface, as their source declares them.

use anyhow::{Result, anyhow, bail, ensure};
use xdpfit_loader::Attachment;
use xdpfit_world::{Entry, Holds, MapDef, Storage};

use crate::entries::Schema;
use crate::ported::{self, Layout, LiveMaps, Store, StoreError, View};

/// One original map. If the program was ported, its entries may lie in several others.
pub(super) struct RunningMap<'a> {
    pub(super) def: MapDef,
    pub(super) schema: Schema,
    maps: AllMaps<'a>,
    layout: Layout,
}

/// The real maps of an interface's programs. Those of a split program lie with its two halves.
#[derive(Clone, Copy)]
struct AllMaps<'a>(&'a [Attachment]);

impl<'a> AllMaps<'a> {
    /// The program that has the map or, to say that none has, the first.
    fn holder(self, map: &str) -> &'a Attachment {
        self.0.iter().find(|attachment| attachment.map(map).is_some()).unwrap_or(&self.0[0])
    }
}

impl Store for AllMaps<'_> {
    fn lookup(&mut self, map: &str, key: &[u8]) -> Result<Option<Vec<u8>>, StoreError> {
        LiveMaps(self.holder(map)).lookup(map, key)
    }

    fn update(&mut self, map: &str, key: &[u8], value: &[u8]) -> Result<(), StoreError> {
        LiveMaps(self.holder(map)).update(map, key, value)
    }

    fn delete(&mut self, map: &str, key: &[u8]) -> Result<(), StoreError> {
        LiveMaps(self.holder(map)).delete(map, key)
    }

    fn keys(&mut self, map: &str) -> Result<Vec<Vec<u8>>, StoreError> {
        LiveMaps(self.holder(map)).keys(map)
    }
}

fn failed(error: StoreError) -> anyhow::Error {
    match error.downcast::<xdpfit_loader::Error>() {
        Ok(error) => (*error).into(),
        Err(other) => anyhow!(other),
    }
}

pub(super) fn maps_of(attachments: &[Attachment]) -> Result<Vec<RunningMap<'_>>> {
    let mut layout = Layout::default();
    for attachment in attachments {
        if layout.is_empty() {
            layout.clone_from(ported::view_of(attachment).map_err(failed)?.layout());
        }
    }
    let real = Vec::from_iter(attachments.iter().flat_map(Attachment::maps).map(|map| map.def().clone()));
    let mut defs = layout.original_maps(&real);
    defs.sort_by(|one, other| one.name.cmp(&other.name));
    defs.dedup_by(|one, other| one.name == other.name);
    let maps = AllMaps(attachments);
    Ok(defs
        .into_iter()
        .map(|def| RunningMap { schema: Schema::of(&def), def, maps, layout: layout.clone() })
        .collect())
}

/// The kernel keeps only this much of the name of a map that another loader made.
const KERNEL_NAME_BYTES: usize = 15;

pub(super) fn find<'m, 'a>(maps: &'m [RunningMap<'a>], name: &str) -> Result<&'m RunningMap<'a>> {
    let is_cut = |map: &&RunningMap<'_>| {
        map.maps.holder(&map.def.name).record().is_none()
            && name.get(..KERNEL_NAME_BYTES) == Some(&map.def.name)
    };
    let Some(map) = maps.iter().find(|map| map.def.name == name).or_else(|| maps.iter().find(is_cut)) else {
        let known = Vec::from_iter(maps.iter().map(|map| format!("`{}`", map.def.name))).join(", ");
        bail!("there is no map `{name}`; the program has {}", if known.is_empty() { "none" } else { &known });
    };
    ensure!(
        map.has_entries(),
        "`{name}` is of type {}, which has no entries to show or change",
        map.def.kind
    );
    Ok(map)
}

/// Whether two keys of a trie have the same length, and agree in that many bits.
fn is_same_prefix(one: &[u8], other: &[u8]) -> bool {
    let length = one.first_chunk().copied().map_or(0, u32::from_le_bytes) as usize;
    let bit = |key: &[u8], index: usize| key.get(index / 8).map(|byte| byte >> (7 - index % 8) & 1);
    (0..(32 + length).min(8 * one.len())).all(|index| bit(one, index) == bit(other, index))
}

impl<'a> RunningMap<'a> {
    fn view(&self) -> View<AllMaps<'a>> {
        View::new(self.layout.clone(), self.maps)
    }

    /// Whether user space can read its entries by their keys.
    pub(super) fn has_entries(&self) -> bool {
        self.def.key_size != 0 && matches!(self.def.kind.holds(), Holds::Data | Holds::Devices | Holds::Cpus)
    }

    /// Each CPU's part of a value. There is one unless the map is still per-CPU.
    pub(super) fn copies<'v>(&self, value: &'v [u8]) -> Vec<&'v [u8]> {
        let size = self.def.value_size as usize;
        value.chunks(size.next_multiple_of(8).max(1)).filter_map(|padded| padded.get(..size)).collect()
    }

    /// An array's by index, and without those that are all zero unless `with_zeros`. Others by their keys' bytes.
    pub(super) fn entries(&self, with_zeros: bool) -> Result<Vec<Entry>> {
        let (name, mut view) = (&self.def.name, self.view());
        let mut entries = match self.maps.holder(name).map(name).filter(|_| !self.layout.has_changed(name)) {
            // This reads many at a time.
            Some(map) => map.entries()?,
            None => view
                .entries(name)
                .map_err(failed)?
                .into_iter()
                .map(|(key, value)| Entry { key, value })
                .collect(),
        };
        if self.def.kind.is_array() {
            entries.retain(|entry| with_zeros || entry.value.iter().any(|&byte| byte != 0));
            entries.sort_by(|one, other| one.key.iter().rev().cmp(other.key.iter().rev()));
        } else {
            entries.sort_by(|one, other| one.key.cmp(&other.key));
        }
        Ok(entries)
    }

    /// What the program would find: in a trie, the value of the longest prefix that matches.
    pub(super) fn look_up(&self, key: &[u8]) -> Result<Option<Entry>> {
        let value = self.view().lookup(&self.def.name, key).map_err(failed)?;
        Ok(value.map(|value| Entry { key: key.to_vec(), value }))
    }

    /// The entry with just this key.
    pub(super) fn exact(&self, key: &[u8]) -> Result<Option<Entry>> {
        match self.look_up(key)? {
            Some(_) if self.def.kind.storage() == Storage::Trie => {
                Ok(self.entries(true)?.into_iter().find(|entry| is_same_prefix(&entry.key, key)))
            }
            found => Ok(found),
        }
    }

    pub(super) fn update(&self, key: &[u8], value: &[u8]) -> Result<()> {
        let name = &self.def.name;
        ensure!(!self.layout.is_gone(name), "porting has removed `{name}`, so it keeps no entries");
        self.view().update(name, key, value).map_err(failed)
    }

    pub(super) fn delete(&self, key: &[u8]) -> Result<()> {
        self.view().delete(&self.def.name, key).map_err(failed)
    }
}
