//! The input and the result, each in its own world. The result's maps are reached through its layout.

use xdpfit_bpf::{MapDef, MapId, Program};
use xdpfit_world::{Event, Redirect, Verdict, World};

use super::coverage::Coverage;
use super::setting::Machine;
use super::trial::{Trial, is_table};
use crate::ports::layout::Placement;
use crate::view::{Clocks, Layout, Server, Store, StoreError, View};

/// What the two programs disagree on.
pub(super) struct Difference(pub(super) &'static str);

const IN_MAPS: Difference = Difference("map value");

const SOME_SECRET: u64 = 0x0123_4567_89ab_cdef;

/// The result's maps refuse what the input's take.
impl From<StoreError> for Difference {
    fn from(_: StoreError) -> Self {
        IN_MAPS
    }
}

/// What the runs so far have covered.
pub(super) struct Tally<'a> {
    pub(super) input: Coverage<'a>,
    /// The result or, if it is split, the card's half and then the host's.
    pub(super) results: Vec<Coverage<'a>>,
    pub(super) packets: usize,
}

pub(super) struct Pair<'a> {
    input: &'a Program,
    expected: World,
    found: View<World>,
    server: Server,
}

impl<'a> Pair<'a> {
    /// None if the maps do not fit in memory.
    pub(super) fn new(
        input: &'a Program,
        result: &Program,
        layout: &Layout,
        machine: Machine,
    ) -> Option<Self> {
        let mut found = View::new(layout.clone(), machine.world(result).ok()?);
        found.start(machine.interface).and_then(|()| found.set_secret(SOME_SECRET)).ok()?;
        Some(Self { input, expected: machine.world(input).ok()?, found, server: Server::new(layout.clone()) })
    }

    /// Runs a trial twice, so that the second run meets what the first has left in the maps.
    pub(super) fn run_trial(&mut self, trial: &Trial, tally: &mut Tally<'_>) -> Result<(), Difference> {
        self.prepare(trial)?;
        for _ in 0..2 {
            trial.deliver(&mut self.expected);
            let Ok((verdict, paths)) = trial.run(std::slice::from_ref(&tally.input), &mut self.expected)
            else {
                // The input needs more of the kernel than the interpreter has, so this run shows nothing.
                return Ok(self.copy_arrays()?);
            };
            trial.deliver(self.found.store_mut());
            let (other, other_paths) =
                trial.run(&tally.results, self.found.store_mut()).or(Err(Difference("verdict")))?;
            self.compare_outputs(verdict, other)?;
            self.compare_entries(trial)?;
            tally.input.add(&paths[0]);
            tally.results.iter_mut().zip(other_paths).for_each(|(coverage, path)| _ = coverage.add(&path));
            tally.packets += 1;
        }
        Ok(())
    }

    /// The maps that both sides have.
    fn maps(&self) -> Vec<(MapId, &'a MapDef)> {
        let is_kept = |def: &MapDef| match self.found.layout().find(&def.name) {
            Some(ported) => ported.placement != Placement::Gone,
            None => self.found.store().maps.find(&def.name).is_some(),
        };
        let has_entries = |def: &MapDef| def.kind.holds_bytes() && def.constant_data().is_none();
        (0..).map(MapId).zip(&self.input.maps).filter(|(_, def)| has_entries(def) && is_kept(def)).collect()
    }

    /// As [`Trial::prepare`], on both sides. The result's entries come and go as they would for user space.
    fn prepare(&mut self, trial: &Trial) -> Result<(), StoreError> {
        let maps = self.maps();
        for &(map, def) in maps.iter().filter(|(_, def)| is_table(def)) {
            self.expected.maps.clear(map);
            self.found.keys(&def.name)?.iter().try_for_each(|key| self.found.delete(&def.name, key))?;
        }
        for (map, key, value) in &trial.entries {
            if self.expected.maps.update(*map, key, value, 0).is_ok()
                && let Some((_, def)) = maps.iter().find(|(kept, _)| kept == map)
            {
                self.found.update(&def.name, key, value)?;
            }
        }
        self.server.tick(self.found.store_mut(), Clocks::all(trial.clock))
    }

    /// Gives the result's arrays what the input's hold. The next trial empties the tables.
    fn copy_arrays(&mut self) -> Result<(), StoreError> {
        for (map, def) in self.maps().into_iter().filter(|(_, def)| def.kind.is_array()) {
            let (layout, world) = self.found.parts_mut();
            let found = layout.entries_in(&mut world.maps, &def.name)?.unwrap_or_default();
            let keys = found
                .into_iter()
                .map(|(key, _)| key)
                .chain(self.expected.maps.entries(map).into_iter().map(|(key, _)| key));
            for key in Vec::from_iter(keys) {
                let value = Store::lookup(&mut self.expected, &def.name, &key)?.unwrap_or_default();
                self.found.update(&def.name, &key, &value)?;
            }
        }
        Ok(())
    }

    fn compare_outputs(&self, verdict: Verdict, other: Verdict) -> Result<(), Difference> {
        let (expected, found) = (&self.expected, self.found.store());
        let is_sent = |&(map, ..): &(&str, _, _)| !self.found.layout().is_gone(map);
        let differences = [
            ("verdict", destination(found, other) != destination(expected, verdict)),
            ("packet", found.packet.bytes() != expected.packet.bytes()),
            ("event", !events(found).eq(events(expected).filter(is_sent))),
            ("queue", found.queue != expected.queue),
        ];
        differences
            .into_iter()
            .find(|&(_, differs)| differs)
            .map_or(Ok(()), |(what, _)| Err(Difference(what)))
    }

    /// Compares the tables, and what the trial has put in arrays. The rest of those waits until the end.
    fn compare_entries(&mut self, trial: &Trial) -> Result<(), Difference> {
        for (map, def) in self.maps() {
            if is_table(def) {
                self.compare_map(map, def)?;
                continue;
            }
            for (_, key, _) in trial.entries.iter().filter(|entry| entry.0 == map) {
                let found = self.found.lookup(&def.name, key)?.map(|value| self.without_trimmed(def, value));
                let expected = self
                    .expected
                    .maps
                    .lookup(map, key)
                    .map(|handle| self.expected.maps.value(handle).to_vec());
                if found != expected.map(|value| self.without_trimmed(def, value)) {
                    return Err(IN_MAPS);
                }
            }
        }
        Ok(())
    }

    pub(super) fn compare_all_maps(&mut self) -> Result<(), Difference> {
        self.maps().into_iter().try_for_each(|(map, def)| self.compare_map(map, def))
    }

    fn compare_map(&mut self, map: MapId, def: &MapDef) -> Result<(), Difference> {
        let (layout, world) = self.found.parts_mut();
        let found = layout.entries_in(&mut world.maps, &def.name)?.unwrap_or_default();
        let expected =
            self.expected.maps.entries(map).into_iter().map(|(key, value)| (key, value.to_vec())).collect();
        let [found, expected] = [found, expected].map(|entries| {
            let trimmed = entries.into_iter().map(|(key, value)| (key, self.without_trimmed(def, value)));
            trimmed.filter(|(_, value)| !def.kind.is_array() || value.iter().any(|&byte| byte != 0))
        });
        if found.eq(expected) { Ok(()) } else { Err(IN_MAPS) }
    }

    /// The value with zeros in place of the bytes that the card does not hold.
    fn without_trimmed(&self, def: &MapDef, mut value: Vec<u8>) -> Vec<u8> {
        if let Some(Placement::Values(values)) = self.found.layout().find(&def.name).map(|map| &map.placement)
        {
            values.clear_trimmed(&mut value);
        }
        value
    }

    /// Turns a trial for the result into one for the input, with the entries of the maps that no port has changed.
    pub(super) fn translate(&self, mut trial: Trial) -> Trial {
        trial.entries.retain_mut(|(map, ..)| {
            let name = &self.found.store().maps.def(*map).name;
            let is_whole = self.found.layout().find(name).is_none_or(|map| map.placement == Placement::Whole);
            self.expected.maps.find(name).filter(|_| is_whole).map(|original| *map = original).is_some()
        });
        trial
    }
}

/// Where the packet goes. A redirect to the interface that it came from is a transmission.
fn destination(world: &World, verdict: Verdict) -> (Verdict, Option<&Redirect>) {
    match (verdict, &world.redirect) {
        (Verdict::XdpRedirect, Some(Redirect::Device(index))) if *index == world.ifindex => {
            (Verdict::XdpTx, None)
        }
        (Verdict::XdpRedirect | Verdict::TcRedirect, target) => (verdict, target.as_ref()),
        _ => (verdict, None),
    }
}

fn events(world: &World) -> impl Iterator<Item = (&str, &[u8], &[u8])> {
    world
        .events
        .iter()
        .map(|Event { map, data, packet, .. }| (&*world.maps.def(*map).name, &data[..], &packet[..]))
}
