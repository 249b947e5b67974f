//! What becomes of the maps of a program that is replaced: the successor takes them over, or they are discarded.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::os::fd::AsFd;
use std::time::SystemTime;

use xdpfit_bpf::{MapDef, MapId, OnCard};

use crate::filter::Filter;
use crate::instance::{Home, Instance, create_map};
use crate::sys::Map;
use crate::{Attachment, Error, Interface, LiveMap, LoadRequest, Loaded, load, sys};

/// How the maps start that hold the secret of a split program. It tells one load from the next, and so is never kept.
const SECRET_MAP: &str = "xdpfit_secret";

/// The old maps that a new program is to have.
pub(crate) struct Inheritance<'a> {
    home: Home,
    maps: Vec<Inherited<'a>>,
}

struct Inherited<'a> {
    id: MapId,
    map: LiveMap<'a>,
    /// Whether it lives where the new program does. Otherwise only its entries can be had.
    is_shared: bool,
    since: SystemTime,
}

impl<'a> Inheritance<'a> {
    /// The maps that are `provided` are not looked for.
    pub(crate) fn find(
        replaced: &'a [Attachment],
        request: &LoadRequest,
        home: Home,
        provided: &BTreeMap<MapId, Map>,
    ) -> Self {
        let used = request.program.reachable_maps();
        let inherit = |id, def: &MapDef, old: &'a Attachment| {
            let record = old.record().filter(|record| {
                record.notes.get(LoadRequest::LAYOUT) == request.notes.get(LoadRequest::LAYOUT)
            })?;
            // A definition may leave the capacity to the loader.
            let has_capacity = |map: &LiveMap| def.max_entries == 0 || def.max_entries == map.def.max_entries;
            let map =
                old.map(&def.name).filter(|map| is_laid_out_alike(map.def, def) && has_capacity(map))?;
            let belongs_on_card =
                home != Home::Host && used.contains(&id) && def.kind.on_card() != OnCard::OnHost;
            let is_shared = map.map.is_on_card == belongs_on_card;
            (is_shared || map.holds_state()).then_some(Inherited { id, map, is_shared, since: record.since })
        };
        // Global data and the entries of a definition come with the code, and may have changed with it.
        let declared = (0..)
            .map(MapId)
            .zip(&request.program.maps)
            .filter(|(_, def)| request.keep_maps && !def.is_global_data() && def.values.is_empty());
        let needed =
            declared.filter(|(id, _)| (request.all_maps || used.contains(id)) && !provided.contains_key(id));
        let needed = needed.filter(|(_, def)| !def.name.starts_with(SECRET_MAP));
        Self {
            home,
            maps: needed
                .filter_map(|(id, def)| replaced.iter().find_map(|old| inherit(id, def, old)))
                .collect(),
        }
    }

    /// When the oldest of them was created, if there are any.
    pub(crate) fn since(&self) -> Option<SystemTime> {
        self.maps.iter().map(|inherited| inherited.since).min()
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.maps.iter().map(|inherited| inherited.map.def.name.clone()).collect()
    }

    /// Loads the request's program with these maps or copies of them, and with those that are `shared` already.
    pub(crate) fn instantiate(
        &self,
        request: &LoadRequest,
        mut shared: BTreeMap<MapId, Map>,
    ) -> Result<Instance, Error> {
        let program = request.program;
        let failed =
            |map: &LiveMap, cause| Error::system(format_args!("take over the map `{}`", map.def.name), cause);
        for Inherited { id, map, .. } in self.maps.iter().filter(|inherited| inherited.is_shared) {
            shared.insert(*id, map.map.try_clone().map_err(|cause| failed(map, cause))?);
        }
        let mut instance = load::instantiate(program, self.home, shared)?;
        for (id, def) in (0..).map(MapId).zip(&program.maps).filter(|_| request.all_maps) {
            if let Entry::Vacant(unused) = instance.maps.entry(id) {
                unused.insert(create_map(def, Home::Host)?);
            }
        }
        for Inherited { id, map, .. } in self.maps.iter().filter(|inherited| !inherited.is_shared) {
            let copied = map.map.entries().and_then(|entries| instance.maps[id].set_all(&entries));
            copied.map_err(|cause| failed(map, cause))?;
        }
        Ok(instance)
    }

    /// Notes what the request's entries will replace in the maps that the old program is still using.
    pub(crate) fn prepare_rollback(&self, request: &LoadRequest) -> Result<Rollback, Error> {
        let mut rollback = Rollback(Vec::new());
        for Inherited { map, .. } in self.maps.iter().filter(|inherited| inherited.is_shared) {
            let Some(entries) = request.contents.and_then(|contents| contents.get(&map.def.name)) else {
                continue;
            };
            let mut old = BTreeMap::from_iter(entries.iter().map(|entry| (entry.key.clone(), None)));
            for entry in map.entries()? {
                old.entry(entry.key).and_modify(|value| *value = Some(entry.value));
            }
            let handle = map.map.try_clone().map_err(|cause| Error::system("open a map", cause))?;
            rollback.0.push((handle, old));
        }
        Ok(rollback)
    }
}

/// For each key, the value that it had, if any.
type OldValues = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

/// Puts the old entries back when it is dropped, unless it is cancelled.
pub(crate) struct Rollback(Vec<(Map, OldValues)>);

impl Rollback {
    pub(crate) fn cancel(mut self) {
        self.0.clear();
    }
}

impl Drop for Rollback {
    fn drop(&mut self) {
        for (map, old) in &self.0 {
            for (key, value) in old {
                // The error that led here is the one to report.
                let _ = value.as_ref().map_or_else(|| map.remove_all(key), |value| map.set(key, value));
            }
        }
    }
}

/// The fields count where both have types, since the same bytes would mean something else.
fn is_laid_out_alike(old: &MapDef, new: &MapDef) -> bool {
    let outline = |def: &MapDef| (def.kind, def.key_size, def.value_size, def.flags);
    let types = [old.key_type().zip(new.key_type()), old.value_type().zip(new.value_type())];
    outline(old) == outline(new) && types.into_iter().flatten().all(|(old, new)| old.shape == new.shape)
}

/// The maps that went with the replaced programs though they had entries, each with how many. A map that the new
/// program has too, as when both pin it, has not gone.
pub(crate) fn discarded(interface: &Interface, loaded: &Loaded, kept: &[String]) -> Vec<(String, usize)> {
    // The tables that rules are compiled into would mean nothing to the user.
    if let Some(filter) = Filter::among(interface, &loaded.replaced).ok().filter(Filter::is_compiled) {
        let rules = filter.policy().map_or(0, |policy| policy.len());
        return Vec::from_iter((rules > 0).then(|| ("rules".to_owned(), rules)));
    }
    let id = |map: &LiveMap| sys::map_id(map.as_fd()).ok();
    let living = Vec::from_iter(loaded.attachment.maps().map(|map| id(&map)));
    let is_gone = |map: &LiveMap| !kept.contains(&map.def.name) && !living.contains(&id(map));
    let old = loaded.replaced.iter().filter(|old| old.record.is_some()).flat_map(Attachment::maps);
    let gone = old.filter(|map| map.holds_state() && !map.def.name.starts_with(SECRET_MAP) && is_gone(map));
    // The halves of a split program have the same maps.
    let by_id = BTreeMap::from_iter(gone.map(|map| (id(&map), map)));
    let counts = by_id.values().map(|map| (map.def.name.clone(), map.entries_in_use().unwrap_or(0)));
    counts.filter(|&(_, count)| count > 0).collect()
}
