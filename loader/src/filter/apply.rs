//! Puts a set of rules in force, so that each packet meets the old rules or the new and never some of each.
//!
//! 1. If the settings change or a map is too small, a new program is loaded. It shares every map that it can.
//! 2. The new rules are written to the side of the tables that is not in force.
//! 3. One step puts that side in force: a write to the switch, or the swap of the programs.
//! 4. Once no packet can be reading the old side, it is made equal to the new.
//!
//! Up to step 3 the old rules hold, whatever fails and wherever the process is killed, and from then on the new.

use std::collections::BTreeMap;
use std::io;
use std::time::SystemTime;

use xdpfit_bpf::{MapDef, MapId, MapKind, Program};
use xdpfit_rules::{Compiled, Counters, Policy, Rows, Side, Table, compile};

use super::compiled::{CompiledMaps, Edit, digest};
use super::counters::{Counts, RuleCount, Traffic};
use super::ledger::{Ledger, Shelf, Volume, list_name};
use super::lock::{Gate, Lock};
use super::{Filter, Form, Queue, Rules, failed};
use crate::attach::removable_attachments;
use crate::instance::Home;
use crate::load::{self, Created};
use crate::sys::{Map, MapExtras};
use crate::{Attachment, Build, BuiltIn, Error, Interface, Loaded, Mode, Record};

/// Which rules to put in force, and how.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct ApplyRequest<'a> {
    /// Without any, those in force stay.
    pub policy: Option<&'a Policy>,
    /// Load this build of the filter, in place of whatever runs. Without one, the filter must be running already.
    pub load: Option<(BuiltIn, Build)>,
    /// Where a filter that is loaded runs. Without one it is native, or generic if the driver has no XDP.
    pub mode: Option<Mode>,
    /// Whether a filter that is loaded replaces a program that xdpfit did not load.
    pub force: bool,
    /// Whether an address file that has become blank may lift its rules.
    pub allow_blank_lists: bool,
    /// Whether to stop short of any change.
    pub dry_run: bool,
    /// Makes a program ready for the place where it is to run, or says why it cannot be. A card takes none until its
    /// settings are folded into its code, as `xdpfit::rules::for_card` does.
    pub prepare: &'a dyn Fn(Program, Mode) -> Result<Program, String>,
    /// Is told how many entries have been sent, and of how many.
    pub progress: &'a dyn Fn(usize, usize),
}

impl<'a> ApplyRequest<'a> {
    /// A request to change the rules of a running filter.
    pub fn new(policy: Option<&'a Policy>) -> Self {
        Self {
            policy,
            load: None,
            mode: None,
            force: false,
            allow_blank_lists: false,
            dry_run: false,
            prepare: &|program, _| Ok(program),
            progress: &|_, _| {},
        }
    }
}

/// What [`apply`] did or, in a dry run, would do.
#[derive(Debug)]
#[non_exhaustive]
pub struct Applied {
    /// The rules that were in force.
    pub previous: Policy,
    /// How many writes and deletions the tables took.
    pub entries_sent: usize,
    /// Whether it took a new program.
    pub is_new_program: bool,
    /// That program, unless this was a dry run.
    pub loaded: Option<Loaded>,
}

/// Puts rules in force on `interface`. It waits for any other process that is doing so.
pub fn apply(interface: &Interface, request: &ApplyRequest) -> Result<Applied, Error> {
    let old = Old::open(interface, request)?;
    let previous = old.filter.as_ref().map(Filter::policy).transpose()?.unwrap_or_default();
    let policy = request.policy.unwrap_or(&previous);
    let was_blank =
        |path: &_| old.ledger.as_ref().is_some_and(|ledger| ledger.blank_lists.contains(&list_name(path)));
    if let Some(list) =
        policy.blank_list_that_lifts(&previous, was_blank).filter(|_| !request.allow_blank_lists)
    {
        return Err(Error::BlankList { list: list.to_owned() });
    }

    let running = old.filter.as_ref().and_then(|filter| BuiltIn::find(&filter.record.source));
    let running = running.filter(|(program, _)| program.is_filter());
    let (entries_sent, is_new_program, loaded) = match (request.load.or(running), &old.filter) {
        (None, Some(filter)) => (update_in_place(filter, &previous, policy, request)?, false, None),
        (build, _) => {
            let build = build.unwrap_or((BuiltIn::filter(), Build::default()));
            Change::plan(old, &previous, policy, build, request)?.carry_out()?
        }
    };
    Ok(Applied { previous, entries_sent, is_new_program, loaded })
}

/// For a program of the user's own that has the fixed filter's maps. It may do more than the filter, so it stays.
fn update_in_place(
    filter: &Filter,
    previous: &Policy,
    policy: &Policy,
    request: &ApplyRequest,
) -> Result<usize, Error> {
    let mut queue = Queue::between(&Rules::of_whole(previous)?, &Rules::of_whole(policy)?);
    let total = queue.iter().len();
    while !request.dry_run && filter.send(&mut queue)? > 0 {
        (request.progress)(total - queue.iter().len(), total);
    }
    Ok(total)
}

/// What the interface has before the change.
struct Old {
    interface: Interface,
    /// The programs that a new one replaces.
    attachments: Vec<Attachment>,
    filter: Option<Filter>,
    ledger: Option<Ledger>,
    _lock: Option<Lock>,
}

impl Old {
    fn open(interface: &Interface, request: &ApplyRequest) -> Result<Self, Error> {
        let first = Self::look(&interface.name, request)?;
        let Some(maps) = first.maps() else { return Ok(first) };
        let lock = maps.gate.lock().map_err(|cause| failed(&interface.name, "lock", cause))?;
        // Whoever had the lock may have replaced the program.
        let mut old = Self::look(&interface.name, request)?;
        let ledger = old.maps().map(|maps| maps.volume()?.ledger()).transpose();
        old.ledger = ledger.map_err(|cause| failed(&interface.name, "read", cause))?;
        Ok(Self { _lock: Some(lock), ..old })
    }

    fn look(name: &str, request: &ApplyRequest) -> Result<Self, Error> {
        let interface = Interface::find(name)?;
        let mut attachments = removable_attachments(&interface, request.force || request.load.is_none())?;
        let filter = match Filter::among(&interface, &attachments) {
            Err(Error::NoFilter { .. }) if request.load.is_some() => None,
            filter => Some(filter?),
        };
        // A move between host and card that was killed half-way leaves a filter on each.
        let is_filter =
            |attachment: &Attachment| Filter::among(&interface, std::slice::from_ref(attachment)).is_ok();
        attachments.retain(|attachment| request.load.is_some() || is_filter(attachment));
        Ok(Self { interface, attachments, filter, ledger: None, _lock: None })
    }

    fn maps(&self) -> Option<&CompiledMaps> {
        match &self.filter.as_ref()?.form {
            Form::Compiled(maps) => Some(maps),
            Form::Fixed(_) => None,
        }
    }

    /// Its maps, if a program at `home` can use them.
    fn maps_at(&self, home: Home) -> Option<&CompiledMaps> {
        self.maps().filter(|_| self.filter.as_ref().is_some_and(|filter| filter.home == home))
    }
}

/// How one table gets its new entries.
struct TableChange {
    /// Whether the old map has room for the old entries and the new. Otherwise there is a new map.
    is_shared: bool,
    before_switch: Edit,
    after_switch: Edit,
}

impl TableChange {
    fn plan(table: Table, old: Option<(&Rows, &Map)>, wanted: &Rows, in_force: Side) -> Self {
        let staged = old.map(|(now, map)| (now, now.staged(wanted, in_force), map.capacity()));
        let (empty, staged) = (
            Rows::new(table),
            staged.filter(|(_, staged, capacity)| staged.len().max(wanted.len()) <= *capacity),
        );
        let (now, between) = staged.as_ref().map_or((&empty, wanted), |(now, staged, _)| (now, staged));
        Self {
            is_shared: staged.is_some(),
            before_switch: Edit::between(table, now, between),
            after_switch: Edit::between(table, between, wanted),
        }
    }
}

struct Change<'a> {
    request: &'a ApplyRequest<'a>,
    old: Old,
    policy: &'a Policy,
    counters: Counters,
    compiled: Compiled,
    mode: Option<Mode>,
    home: Home,
    /// The side that will be in force.
    side: Side,
    /// For the tables that have any entries, before or after.
    tables: Vec<TableChange>,
    shares_counters: bool,
    /// With the name of its build. There is none if the running program will do.
    program: Option<(Program, String)>,
}

impl<'a> Change<'a> {
    fn plan(
        old: Old,
        previous: &Policy,
        policy: &'a Policy,
        (built_in, build): (BuiltIn, Build),
        request: &'a ApplyRequest<'a>,
    ) -> Result<Self, Error> {
        let unreadable = |cause| failed(&old.interface.name, "read", cause);
        let mode = if request.load.is_some() { request.mode } else { old.filter.as_ref().map(Filter::mode) };
        let home = load::home(&old.interface, mode)?;
        let counters = match &old.ledger {
            Some(ledger) => ledger.counters.carry_over(previous, policy),
            None => Counters::new(policy),
        };
        let compiled = compile(policy, &counters)?;

        let in_force = old.maps().map(CompiledMaps::side).transpose().map_err(unreadable)?;
        let at_home = old.maps_at(home).zip(old.ledger.as_ref());
        let rows = at_home
            .map(|(maps, ledger)| maps.rows(home, previous, &ledger.counters))
            .transpose()
            .map_err(unreadable)?;
        let plan_table = |table| {
            let now = rows.iter().flatten().find(|(found, _)| *found == table).map(|(_, rows)| rows);
            let old = now.zip(at_home.and_then(|(maps, _)| maps.table(table)));
            TableChange::plan(table, old, compiled.rows(table), in_force.unwrap_or_default())
        };
        let mut tables = Vec::from_iter(Table::ALL.map(plan_table));
        let shares_counters =
            at_home.is_some_and(|(maps, _)| counters.entries() as usize <= maps.counters.capacity());

        let fits = |table: &TableChange| table.is_shared || table.before_switch.len() == 0;
        let may_stay = request.load.is_none()
            && old.attachments.len() == 1
            && shares_counters
            && tables.iter().all(fits);
        let has_settings_for =
            |side| at_home.is_some_and(|(_, ledger)| ledger.settings == compiled.settings(side));
        let is_same = tables.iter().all(|table| table.before_switch.len() + table.after_switch.len() == 0);
        let (side, is_new_program) = match in_force {
            Some(side) if may_stay && is_same && has_settings_for(side) => (side, false),
            Some(side) => (side.other(), !(may_stay && has_settings_for(side.other()))),
            None => (Side::First, true),
        };

        let mut program = None;
        if is_new_program {
            let specialized = compiled.specialize(built_in.compiled_form(build)?, side);
            let prepared =
                (request.prepare)(specialized, mode.unwrap_or(Mode::Native)).map_err(Error::DoesNotFit)?;
            // A table that the new program has no use for goes with the old.
            tables.retain(|change| !compiled.rows(change.before_switch.table).is_empty());
            program = Some((prepared, built_in.full_name(build)));
        }
        Ok(Self {
            request,
            old,
            policy,
            counters,
            compiled,
            mode,
            home,
            side,
            tables,
            shares_counters,
            program,
        })
    }

    /// Returns how many entries were sent, whether there is a new program, and that program.
    fn carry_out(mut self) -> Result<(usize, bool, Option<Loaded>), Error> {
        let total =
            self.tables.iter().map(|table| table.before_switch.len() + table.after_switch.len()).sum();
        if self.request.dry_run {
            return Ok((total, self.program.is_some(), None));
        }
        let replaced = std::mem::take(&mut self.old.attachments);
        let failed = |cause| failed(&self.old.interface.name, "update", cause);
        let (successor, new_maps) =
            self.program.as_ref().map(|(program, source)| self.load(program, source)).transpose()?.unzip();
        let maps = new_maps.as_ref().or(self.old.maps()).expect("a program stays only if it has these maps");
        // Nobody else knows a new gate yet, but they will as soon as the program is attached.
        let _lock = self.old.maps().is_none().then(|| maps.gate.lock()).transpose().map_err(failed)?;
        let homes = [self.home, self.old.filter.as_ref().map_or(self.home, |filter| filter.home)];
        let mut sent = 0;
        let mut send = |edit: &Edit| match maps.table(edit.table) {
            Some(map) => edit.send(map, self.home, &mut |count| {
                sent += count;
                (self.request.progress)(sent, total);
            }),
            None => Ok(()),
        };

        if let Some(old_maps) = self.old.maps().filter(|_| total > 0) {
            // The last change may have been killed just after its switch.
            old_maps.gate.set_digest(None).and_then(|()| old_maps.wait_for_packets(homes)).map_err(failed)?;
        }
        self.tables.iter().try_for_each(|table| send(&table.before_switch)).map_err(failed)?;
        self.publish(maps)?;
        maps.switch_to(self.side).map_err(failed)?;
        let loaded = successor
            .map(|successor| load::attach(&self.old.interface, replaced, successor, self.mode))
            .transpose()?;

        if self.old.filter.is_some() && (total > 0 || !self.shares_counters) {
            maps.wait_for_packets(homes).map_err(failed)?;
        }
        if self.old.filter.is_some() && !self.shares_counters {
            // The old counters have stopped, so what they counted last can now be added.
            self.publish(maps)?;
        }
        self.tables.iter().try_for_each(|table| send(&table.after_switch)).map_err(failed)?;
        maps.gate.set_digest(Some(digest(&self.compiled))).map_err(failed)?;
        let kept_state = self.old.filter.is_some();
        Ok((total, loaded.is_some(), loaded.map(|loaded| Loaded { kept_state, ..loaded })))
    }

    /// Loads the new program, with the old maps that it shares. It is not attached yet.
    fn load(&self, program: &Program, source: &str) -> Result<(Attachment, CompiledMaps), Error> {
        let failed = |cause| failed(&self.old.interface.name, "prepare", cause);
        let (mut program, mut shared) = (program.clone(), BTreeMap::new());
        let old = self.old.maps_at(self.home);
        for (id, def) in (0..).map(MapId).zip(&mut program.maps) {
            let table = Table::ALL.into_iter().find(|table| table.name() == def.name);
            let is_shared = |table| {
                self.tables.iter().any(|change| change.before_switch.table == table && change.is_shared)
            };
            let map = match table {
                Some(table) => old.and_then(|old| old.table(table)).filter(|_| is_shared(table)),
                None => old
                    .map(|old| &old.counters)
                    .filter(|_| def.name == Compiled::COUNTERS && self.shares_counters),
            };
            shared.extend(map.map(Map::try_clone).transpose().map_err(failed)?.map(|map| (id, map)));
            def.spin_lock = table.and_then(Table::lock_offset).filter(|_| self.home == Home::Host);
        }
        let instance = load::instantiate(&program, self.home, shared)?;

        let named = |name: &str| {
            instance
                .maps
                .iter()
                .find(|(id, _)| program.maps[id.index()].name == name)
                .map(|(_, map)| map.try_clone())
        };
        let gather = || {
            let unused_switch =
                || Map::create(&MapDef::new(Compiled::SWITCH, MapKind::ARRAY, 4, 4, 1), MapExtras::default());
            let tables =
                Table::ALL.into_iter().filter_map(|table| Some(named(table.name())?.map(|map| (table, map))));
            let (shelf, gate) = match self.old.maps() {
                Some(old) => (Shelf(old.shelf.0.try_clone()?), Gate(old.gate.0.try_clone()?)),
                None => (Shelf::new()?, Gate::new()?),
            };
            let maps = CompiledMaps {
                switch: named(Compiled::SWITCH).unwrap_or_else(unused_switch)?,
                counters: named(Compiled::COUNTERS).ok_or(io::ErrorKind::NotFound)??,
                tables: tables.collect::<io::Result<_>>()?,
                shelf,
                gate,
            };
            maps.bind_to(&instance.fd).map(|()| maps)
        };
        let maps = gather().map_err(failed)?;
        let since = self.old.filter.as_ref().map_or_else(SystemTime::now, |filter| filter.record.since);
        let record = Record::new(&program.name, source, since);
        Ok((Created::of(instance, &program).mark(record, self.mode, false)?, maps))
    }

    /// Stores the new rules' text and ledger for their side.
    fn publish(&self, maps: &CompiledMaps) -> Result<(), Error> {
        let failed = |cause| failed(&self.old.interface.name, "store", cause);
        let blank_lists = match (self.request.policy, &self.old.ledger) {
            (None, Some(ledger)) => ledger.blank_lists.clone(),
            _ => self.policy.blank_lists().map(|path| list_name(path)).collect(),
        };
        let offsets = self.offsets(maps).map_err(failed)?;
        let ledger =
            Ledger::new(self.compiled.settings(self.side), self.counters.clone(), offsets, blank_lists);
        Volume::new(&ledger, &self.policy.to_toml())
            .and_then(|volume| maps.shelf.put(self.side, &volume))
            .map_err(failed)
    }

    /// What to add to the counters in `maps`, so that each count goes on from where it was.
    fn offsets(&self, maps: &CompiledMaps) -> io::Result<Counts> {
        let (old, left_over) = match (self.old.filter.as_ref().map(|filter| &filter.form), &self.old.ledger) {
            (_, Some(ledger)) if self.shares_counters => (ledger.offsets.clone(), maps.raw_counts()?),
            (Some(Form::Compiled(old)), Some(ledger)) => (old.counts_by(ledger.clone())?, Vec::new()),
            (Some(Form::Fixed(old)), _) => (Counts { totals: old.totals()?, rules: Vec::new() }, Vec::new()),
            _ => Default::default(),
        };
        let old_numbers = self.old.ledger.iter().flat_map(|ledger| ledger.counters.numbers());
        let continued = BTreeMap::from_iter(old_numbers.zip(&old.rules));
        let rules = self.policy.rules().iter().map(|rule| rule.name()).chain([Policy::DEFAULT_NAME]);
        let rules = rules.zip(self.counters.numbers()).map(|(name, number)| {
            let parts = left_over.get(*number as usize).into_iter().flatten();
            let from_zero = parts.fold(Traffic::default(), |offset, &part| offset.minus(part));
            let traffic = continued.get(number).map_or(from_zero, |old| old.traffic);
            RuleCount { name: name.to_owned(), action: Counters::action(*number), traffic }
        });
        Ok(Counts { rules: rules.collect(), totals: old.totals })
    }
}
