//! The filter as it is before any rules are compiled for it: one program for all rules, with a map for each kind.
//!
//! It blocks single addresses, ports and one signature, and each entry takes effect as it is written.

use std::collections::BTreeMap;
use std::io;

use xdpfit_bpf::{MapDef, MapId, MapKind, Program};

use super::counters::{Counter, Totals, Traffic};
use super::layout::{self, Tally};
use super::{Action, Queue, Rules, rule};
use crate::instance::{Home, Instance};
use crate::sys::{Entries, Map};
use crate::{Attachment, Error, load};

/// How many changes one call to [`FixedMaps::send`] makes: a few milliseconds' worth on either side.
const HOST_BATCH: usize = 32_768;
const CARD_BATCH: usize = 32;

/// One of the maps. Rules are sent in this order, so the few do not wait behind the many.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Table {
    Signature,
    Ports,
    Addresses,
    Counters,
}

impl Table {
    const ALL: [Self; 4] = [Self::Signature, Self::Ports, Self::Addresses, Self::Counters];

    pub(super) fn def(self) -> MapDef {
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

/// Whether `program` is the fixed filter, in any build or rewritten.
pub(crate) fn has_maps_of_filter(program: &Program) -> bool {
    Table::ALL.iter().all(|table| table.id_in(program).is_some())
}

/// The counter that each entry of the map of counters adds to, besides [`Counter::Drop`].
const TALLIES: [(Tally, Counter); layout::TALLIES] = [
    (Tally::Pass, Counter::Pass),
    (Tally::DropAddress, Counter::DropAddress),
    (Tally::DropPort, Counter::DropPort),
    (Tally::DropSignature, Counter::DropSignature),
    (Tally::DropMalformed, Counter::DropMalformed),
    (Tally::Web, Counter::Web),
];

/// By [`Table`].
#[derive(Debug)]
pub(super) struct FixedMaps(Vec<Map>);

impl FixedMaps {
    /// `None` if the program lacks one of them.
    pub(super) fn of(attachment: &Attachment) -> Option<io::Result<Self>> {
        let find = |table: &Table| attachment.program.maps.iter().find(|(def, _)| table.is(def));
        let maps: Vec<_> = Table::ALL.iter().map(find).collect::<Option<_>>()?;
        Some(maps.iter().map(|(_, map)| map.try_clone()).collect::<io::Result<_>>().map(Self))
    }

    /// Loads the fixed filter's `program` with these very maps.
    pub(super) fn share_with(self, program: &Program, home: Home) -> Result<Instance, Error> {
        load::instantiate(
            program,
            home,
            Table::ALL.iter().filter_map(|table| table.id_in(program)).zip(self.0).collect(),
        )
    }

    /// Loads the fixed filter's `program` with new maps, and returns those too.
    pub(super) fn create(program: &Program, home: Home) -> Result<(Instance, Self), Error> {
        let instance = load::instantiate(program, home, BTreeMap::new())?;
        let maps = Table::ALL
            .iter()
            .filter_map(|table| table.id_in(program))
            .map(|id| instance.maps[&id].try_clone());
        let maps = maps
            .collect::<io::Result<_>>()
            .map_err(|cause| Error::system("open the filter's maps", cause))?;
        Ok((instance, Self(maps)))
    }

    fn map(&self, table: Table) -> &Map {
        &self.0[table as usize]
    }

    pub(super) fn rules(&self) -> io::Result<Rules> {
        let signature = self.map(Table::Signature).get(&rule::SIGNATURE_KEY)?;
        let (ports, addresses) = (self.map(Table::Ports).keys()?, self.map(Table::Addresses).keys()?);
        Ok(Rules::decode(signature.as_deref(), &ports, &addresses))
    }

    /// Sends the next few changes of `queue`, and returns how many.
    pub(super) fn send(&self, queue: &mut Queue, home: Home) -> io::Result<usize> {
        let batch = queue.take_alike(if home == Home::Host { HOST_BATCH } else { CARD_BATCH });
        let Some(first) = batch.first() else { return Ok(0) };
        let (map, mut entries) = (self.map(first.rule.table()), Entries::default());
        batch.iter().for_each(|change| change.rule.encode(&mut entries));
        match first.action {
            Action::Remove => map.remove_all(&entries.keys)?,
            Action::Add => map.set_all(&entries)?,
        }
        Ok(batch.len())
    }

    pub(super) fn totals(&self) -> io::Result<Totals> {
        let mut totals = Totals::default();
        for (tally, counter) in TALLIES {
            totals.add(counter, Traffic::read(self.map(Table::Counters), tally as u32)?);
        }
        Ok(totals)
    }

    /// There is no entry for what rules of version 2 have dropped, so those packets go with the blocked addresses.
    pub(super) fn set_totals(&self, mut totals: Totals) -> io::Result<()> {
        totals.add(Counter::DropAddress, totals.get(Counter::DropRule));
        for (tally, counter) in TALLIES {
            let Traffic { packets, bytes } = totals.get(counter);
            self.map(Table::Counters)
                .set(&(tally as u32).to_ne_bytes(), [packets, bytes].map(u64::to_ne_bytes).as_flattened())?;
        }
        Ok(())
    }
}
