//! Operating a loaded filter: its rules and its counters.
//!
//! A program counts as the filter if it has the filter's maps, so every build of it does, and so does a rewritten
//! one. The maps are the only state: whatever was interrupted can be finished by reading them again.

mod counters;
mod layout;
mod queue;
mod rule;
mod rules;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io;

pub use counters::{Counter, Traffic};
pub use queue::{Action, Change, Queue};
pub use rule::{Protocol, Rule, RuleError, Signature};
pub use rules::Rules;
use xdpfit_bpf::{MapDef, MapId, MapKind, Program};

use crate::instance::{Home, Instance};
use crate::sys::{Entries, Map};
use crate::{Attachment, Error, Interface, Mode, Record, load};

/// How many changes one call to [`Filter::send`] makes: a few milliseconds' worth on either side.
const HOST_BATCH: usize = 32_768;
const CARD_BATCH: usize = 32;

/// One of the filter's maps. Rules are sent in this order, so the few do not wait behind the many.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Table {
    Signature,
    Ports,
    Addresses,
    Counters,
}

impl Table {
    /// Counters come last, so that a copy of them is as fresh as can be.
    const ALL: [Self; 4] = [Self::Signature, Self::Ports, Self::Addresses, Self::Counters];

    fn def(self) -> MapDef {
        let (name, kind, key_size, value_size, capacity) = match self {
            Self::Signature => ("block_signature", MapKind::HASH, 4, size_of::<layout::Matcher>(), 1),
            Self::Ports => ("block_ports", MapKind::HASH, 4, 1, layout::MAX_PORTS),
            Self::Addresses => ("block_addresses", MapKind::HASH, 16, 1, layout::MAX_ADDRESSES),
            Self::Counters => ("filter_counters", MapKind::ARRAY, 4, 16, layout::TALLIES),
        };
        MapDef::new(name, kind, key_size, value_size as u32, capacity as u32)
    }

    fn is(self, def: &MapDef) -> bool {
        let shape = |def: &MapDef| (def.kind, def.key_size, def.value_size, def.max_entries);
        let own = self.def();
        def.name == own.name && shape(def) == shape(&own)
    }

    fn id_in(self, program: &Program) -> Option<MapId> {
        program
            .used_maps()
            .into_iter()
            .find(|id| program.maps.get(id.index()).is_some_and(|def| self.is(def)))
    }
}

pub(crate) fn has_maps_of_filter(program: &Program) -> bool {
    Table::ALL.iter().all(|table| table.id_in(program).is_some())
}

/// The filter on an interface.
#[derive(Debug)]
pub struct Filter {
    interface: String,
    mode: Mode,
    home: Home,
    program_id: u32,
    record: Record,
    /// By [`Table`].
    maps: Vec<Map>,
}

impl Filter {
    /// How many bytes of a payload are searched for the signature.
    pub const SCAN_DEPTH: usize = layout::SCAN_DEPTH;

    /// Opens the filter that xdpfit has loaded on `interface`.
    pub fn open(interface: &Interface) -> Result<Self, Error> {
        Self::among(interface, &interface.attachments()?)
    }

    pub(crate) fn among(interface: &Interface, attachments: &[Attachment]) -> Result<Self, Error> {
        for attachment in attachments {
            let find = |table: &Table| attachment.program.maps.iter().find(|(def, _)| table.is(def));
            let maps: Option<Vec<_>> = Table::ALL.iter().map(find).collect();
            if let (Some(maps), Some(record)) = (maps, &attachment.record) {
                let maps = maps.iter().map(|(_, map)| map.try_clone()).collect::<io::Result<_>>();
                return Ok(Self {
                    interface: interface.name.clone(),
                    mode: attachment.mode,
                    home: Home::of(interface, attachment.mode),
                    program_id: attachment.id,
                    record: record.clone(),
                    maps: maps.map_err(|cause| Error::system("open the filter's maps", cause))?,
                });
            }
        }
        let other = attachments.first().map(|attachment| attachment.name().to_owned());
        Err(Error::NoFilter { interface: interface.name.clone(), other })
    }

    /// Where it runs.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// What was noted when it was loaded.
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// Whether this very program is on `interface`.
    pub fn is_attached_to(&self, interface: &Interface) -> bool {
        interface.runs(self.program_id)
    }

    /// Reads the rules that are in force.
    pub fn rules(&self) -> Result<Rules, Error> {
        let read = || {
            let signature = self.map(Table::Signature).get(&rule::SIGNATURE_KEY)?;
            let (ports, addresses) = (self.map(Table::Ports).keys()?, self.map(Table::Addresses).keys()?);
            Ok(Rules::decode(signature.as_deref(), &ports, &addresses))
        };
        read().map_err(|cause| self.failed("read", cause))
    }

    /// Sends the next few changes of `queue`, and returns how many. After an error the queue is no longer the
    /// difference: start again from [`Self::rules`].
    pub fn send(&self, queue: &mut Queue) -> Result<usize, Error> {
        let batch = queue.take_alike(if self.home == Home::Host { HOST_BATCH } else { CARD_BATCH });
        let Some(first) = batch.first() else { return Ok(0) };
        let (map, mut entries) = (self.map(first.rule.table()), Entries::default());
        batch.iter().for_each(|change| change.rule.encode(&mut entries));
        let sent = match first.action {
            Action::Remove => map.remove_all(&entries.keys),
            Action::Add => map.set_all(&entries),
        };
        sent.map(|()| batch.len()).map_err(|cause| self.failed("update", cause))
    }

    /// Loads `program` as this filter's successor: with the same maps if it lives in the same place, and with
    /// copies of them if not.
    pub(crate) fn hand_over(self, program: &Program, home: Home) -> Result<Instance, Error> {
        let ids = Table::ALL.iter().filter_map(|table| table.id_in(program));
        if home == self.home {
            return load::instantiate(program, home, ids.zip(self.maps).collect());
        }
        // The copy must follow the load: only then does a card's driver know which words are counters.
        let successor = load::instantiate(program, home, BTreeMap::new())?;
        for (id, map) in ids.zip(&self.maps) {
            let copied = map.entries().and_then(|entries| successor.maps[&id].set_all(&entries));
            copied.map_err(|cause| self.failed("copy", cause))?;
        }
        Ok(successor)
    }

    fn map(&self, table: Table) -> &Map {
        &self.maps[table as usize]
    }

    fn failed(&self, verb: &str, cause: io::Error) -> Error {
        let cause = match cause.raw_os_error() {
            Some(libc::ENODEV) => return Error::NoSuchInterface { interface: self.interface.clone() },
            Some(libc::E2BIG) => io::Error::other("a map is full, so something else is writing to it"),
            _ => cause,
        };
        Error::system(format_args!("{verb} the rules on {}", self.interface), cause)
    }
}
