//! Sums what each word costs over a capture, by source line.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::Serialize;
use xdpfit_bpf::{Program, Slot};
use xdpfit_driver_model::{DriverCycles, assess};
use xdpfit_nfp::Profile;
use xdpfit_nfp::sim::{Cost, Step};
use xdpfit_nfp_jit::WordOrigin;
use xdpfit_world::{Maps, World};

use super::trace::{Instruction, Line};
use crate::cli::common::status::Failure;
use crate::cli::replay::advise;
use crate::run::Deployment;

/// What a word is charged to: the most telling thing that is known about it.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Site {
    Source(Line),
    Bpf(Instruction),
    /// A word of an image that was not compiled here.
    Word {
        index: usize,
        text: String,
    },
    /// The compiled code that enters and leaves the program.
    EntryAndExit,
}

pub(super) struct Hotspot {
    pub(super) place: Site,
    pub(super) cost: Cost,
}

#[derive(Default)]
pub(super) struct Profiler {
    /// Each word that has run, by index: its disassembly and its cost.
    words: Vec<Option<(String, Cost)>>,
}

impl Profiler {
    pub(super) fn record(&mut self, step: &Step) {
        if self.words.len() <= step.word {
            self.words.resize(step.word + 1, None);
        }
        self.words[step.word].get_or_insert_with(|| (step.insn.to_string(), Cost::default())).1 += step.cost;
    }

    /// The places that ran, with the most cycles first.
    pub(super) fn hotspots(self, program: &Program, origins: &[WordOrigin]) -> Vec<Hotspot> {
        let mut costs: BTreeMap<Site, Cost> = BTreeMap::new();
        for (index, word) in self.words.into_iter().enumerate() {
            let Some((text, cost)) = word else { continue };
            let place = match origins.get(index).map(|origin| origin.slot) {
                Some(Some(slot)) => Site::of(program, slot),
                Some(None) => Site::EntryAndExit,
                None => Site::Word { index, text },
            };
            *costs.entry(place).or_default() += cost;
        }
        ranked(costs)
    }
}

impl Site {
    fn of(program: &Program, slot: Slot) -> Self {
        Line::at(program, slot).map_or_else(|| Self::Bpf(Instruction::at(program, slot)), Self::Source)
    }
}

fn ranked(costs: BTreeMap<Site, Cost>) -> Vec<Hotspot> {
    let mut hotspots: Vec<_> = costs.into_iter().map(|(place, cost)| Hotspot { place, cost }).collect();
    hotspots.sort_by_key(|hotspot| Reverse(hotspot.cost.cycles));
    hotspots
}

/// The same for the stock driver's code. There is no image of that, so each packet is interpreted once more, on maps
/// of its own, and each instruction is charged what the model of the driver says.
pub(super) struct DriverProfiler<'a> {
    program: &'a Program,
    model: DriverCycles,
    world: World,
    costs: BTreeMap<Slot, Cost>,
}

impl<'a> DriverProfiler<'a> {
    pub(super) fn new(deployment: &'a Deployment, profile: &Profile, maps: Maps) -> Result<Self> {
        let Deployment { program, layout, .. } = deployment;
        ensure!(
            !layout.has_clock() && layout.evicted_maps().next().is_none(),
            "--profile=driver does not take a program that needs the host's clock or evictions"
        );
        let model = assess(program, profile).image_size().and_then(|_| DriverCycles::new(program, profile));
        let refused =
            || Failure(format!("the driver makes no code for `{}`; `xdpfit check` says why", program.name));
        Ok(Self {
            program,
            model: model.ok_or_else(refused)?,
            world: World::new(maps, profile.room()),
            costs: BTreeMap::new(),
        })
    }

    pub(super) fn record(&mut self, packet: &[u8]) -> Result<()> {
        self.world.receive(packet);
        let charged = self.model.run(self.program, &mut self.world, |slot, work| {
            let cost = self.costs.entry(slot).or_default();
            cost.cycles += work.cycles;
            cost.helper_calls += work.helper_calls;
        });
        charged.map(drop).map_err(|fault| advise(fault.into()))
    }

    pub(super) fn hotspots(self) -> Vec<Hotspot> {
        let mut costs: BTreeMap<Site, Cost> = BTreeMap::new();
        for (slot, cost) in self.costs {
            *costs.entry(Site::of(self.program, slot)).or_default() += cost;
        }
        ranked(costs)
    }
}
