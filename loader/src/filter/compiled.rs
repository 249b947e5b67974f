//! The maps of a filter that is compiled for its rules.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::AsFd;
use std::time::Duration;
use std::{io, thread};

use xdpfit_rules::{Action, Compiled, Counters, Policy, Reason, Rows, Side, Table, compile};

use super::counters::{Counter, Counts, RuleCount, Traffic};
use super::ledger::{Ledger, Shelf, Volume};
use super::lock::Gate;
use crate::Attachment;
use crate::instance::Home;
use crate::sys::{self, Entries, Map};

/// How many entries are sent between two reports of progress.
const BATCH: usize = 4096;

/// A packet spends microseconds on a card.
const CARD_PACKET_TIME: Duration = Duration::from_millis(10);

/// How often the rules may change while they are being read.
const READ_ATTEMPTS: usize = 10;

#[derive(Debug)]
pub(super) struct CompiledMaps {
    /// The side that is in force. If the program has that frozen instead, this only says which it is.
    pub(super) switch: Map,
    pub(super) counters: Map,
    /// A program for a card has only those that it uses.
    pub(super) tables: Vec<(Table, Map)>,
    pub(super) shelf: Shelf,
    pub(super) gate: Gate,
}

impl CompiledMaps {
    /// `None` if the program lacks one of them.
    pub(super) fn of(attachment: &Attachment) -> Option<io::Result<Self>> {
        let find = |name| attachment.map(name).map(|found| found.map);
        let (switch, counters) = (find(Compiled::SWITCH)?, find(Compiled::COUNTERS)?);
        let (shelf, gate) = (find(Shelf::NAME)?, find(Gate::NAME)?);
        let tables = Table::ALL.into_iter().filter_map(|table| Some((table, find(table.name())?)));
        let open = || {
            Ok(Self {
                switch: switch.try_clone()?,
                counters: counters.try_clone()?,
                tables: tables
                    .map(|(table, map)| Ok((table, map.try_clone()?)))
                    .collect::<io::Result<_>>()?,
                shelf: Shelf(shelf.try_clone()?),
                gate: Gate(gate.try_clone()?),
            })
        };
        Some(open())
    }

    pub(super) fn table(&self, wanted: Table) -> Option<&Map> {
        self.tables.iter().find(|(table, _)| *table == wanted).map(|(_, map)| map)
    }

    pub(super) fn side(&self) -> io::Result<Side> {
        Ok(if self.switch.get(&[0; 4])?.is_some_and(|side| side != [0; 4]) {
            Side::Second
        } else {
            Side::First
        })
    }

    pub(super) fn switch_to(&self, side: Side) -> io::Result<()> {
        self.switch.set(&[0; 4], &(side as u32).to_ne_bytes())
    }

    /// That of the side in force.
    pub(super) fn volume(&self) -> io::Result<Volume> {
        for _ in 0..READ_ATTEMPTS {
            let side = self.side()?;
            match self.shelf.get(side) {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                volume if self.side()? == side => return volume,
                _ => {}
            }
        }
        Err(io::Error::other("they keep changing"))
    }

    pub(super) fn policy(&self) -> io::Result<Policy> {
        self.volume()?.rules()?.parse().map_err(io::Error::other)
    }

    pub(super) fn counts(&self) -> io::Result<Counts> {
        self.counts_by(self.volume()?.ledger()?)
    }

    pub(super) fn counts_by(&self, ledger: Ledger) -> io::Result<Counts> {
        let (mut counts, raw) = (ledger.offsets, self.raw_counts()?);
        for (number, &[other, web]) in (0..).zip(&raw) {
            let kind = match (Reason::of(number), Counters::action(number)) {
                (Some(Reason::Address), _) => Counter::DropAddress,
                (Some(Reason::Port), _) => Counter::DropPort,
                (Some(Reason::Signature), _) => Counter::DropSignature,
                (Some(_), _) => Counter::DropMalformed,
                (None, Action::Drop) => Counter::DropRule,
                (None, Action::Pass) => Counter::Pass,
            };
            counts.totals.add(kind, other.plus(web));
            counts.totals.add(Counter::Web, web);
        }
        for (RuleCount { traffic, .. }, &number) in counts.rules.iter_mut().zip(ledger.counters.numbers()) {
            *traffic =
                raw.get(number as usize).into_iter().flatten().fold(*traffic, |sum, &part| sum.plus(part));
        }
        Ok(counts)
    }

    /// For each counter of the map, its other traffic and its web traffic.
    pub(super) fn raw_counts(&self) -> io::Result<Vec<[Traffic; 2]>> {
        let read = |number| {
            Ok([Traffic::read(&self.counters, 2 * number)?, Traffic::read(&self.counters, 2 * number + 1)?])
        };
        (0..self.counters.capacity() as u32 / 2).map(read).collect()
    }

    /// The entries of each table. Reading takes a card two messages for each, so if its tables are at rest, and are what
    /// this version makes of the rules in force, they are worked out instead.
    pub(super) fn rows(
        &self,
        home: Home,
        in_force: &Policy,
        counters: &Counters,
    ) -> io::Result<Vec<(Table, Rows)>> {
        let at_rest = self.gate.digest()?.filter(|_| home != Home::Host);
        let known = at_rest
            .and_then(|at_rest| compile(in_force, counters).ok().filter(|known| digest(known) == at_rest));
        let rows = |&(table, ref map): &(Table, Map)| match &known {
            Some(known) => Ok((table, known.rows(table).clone())),
            None => {
                map.entries().map(|Entries { keys, values }| (table, Rows::from_bytes(table, &keys, &values)))
            }
        };
        self.tables.iter().map(rows).collect()
    }

    /// Returns once no packet is still in the hands of rules that were replaced before the call.
    pub(super) fn wait_for_packets(&self, homes: [Home; 2]) -> io::Result<()> {
        self.shelf.put(self.side()?, &self.volume()?)?;
        if homes != [Home::Host; 2] {
            thread::sleep(CARD_PACKET_TIME);
        }
        Ok(())
    }

    /// Makes `program` hold on to the maps that it does not use itself.
    pub(super) fn bind_to(&self, program: impl AsFd) -> io::Result<()> {
        [&self.switch, &self.shelf.0, &self.gate.0]
            .into_iter()
            .try_for_each(|map| sys::bind_map(program.as_fd(), map))
    }
}

pub(super) fn digest(compiled: &Compiled) -> u64 {
    let mut hasher = DefaultHasher::new();
    Table::ALL.iter().for_each(|&table| compiled.rows(table).hash(&mut hasher));
    hasher.finish()
}

/// The deletions and the writes that turn some entries of a table into others.
pub(super) struct Edit {
    pub(super) table: Table,
    pub(super) deleted: Rows,
    pub(super) written: Rows,
}

impl Edit {
    pub(super) fn between(table: Table, now: &Rows, wanted: &Rows) -> Self {
        let (deleted, written) = now.difference(wanted);
        Self { table, deleted, written }
    }

    pub(super) fn len(&self) -> usize {
        self.deleted.len() + self.written.len()
    }

    /// Deletes first, so that the table cannot overflow on the way. `sent` is told of each batch.
    pub(super) fn send(&self, map: &Map, home: Home, sent: &mut dyn FnMut(usize)) -> io::Result<()> {
        let def = self.table.def(0);
        let (key_size, value_size) = (def.key_size as usize, def.value_size as usize);
        for keys in self.deleted.to_bytes().0.chunks(BATCH * key_size) {
            map.remove_all(keys)?;
            sent(keys.len() / key_size);
        }
        // Without the lock the host's kernel would write a new entry, and reuse the old while a packet still reads it.
        let is_in_place = home == Home::Host && self.table.lock_offset().is_some();
        let (keys, values) = self.written.to_bytes();
        for (keys, values) in keys.chunks(BATCH * key_size).zip(values.chunks(BATCH * value_size)) {
            let entries = Entries { keys: keys.to_vec(), values: values.to_vec() };
            if is_in_place { map.set_all_in_place(&entries) } else { map.set_all(&entries) }?;
            sent(keys.len() / key_size);
        }
        Ok(())
    }
}
