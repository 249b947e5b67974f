//! Sums what each word costs over a capture, by source line.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;
use xdpfit_bpf::Program;
use xdpfit_nfp::sim::{Cost, Step};
use xdpfit_nfp_jit::WordOrigin;

use super::trace::{Instruction, Line};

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
                Some(Some(slot)) => Line::at(program, slot)
                    .map_or_else(|| Site::Bpf(Instruction::at(program, slot)), Site::Source),
                Some(None) => Site::EntryAndExit,
                None => Site::Word { index, text },
            };
            *costs.entry(place).or_default() += cost;
        }
        let mut hotspots: Vec<_> = costs.into_iter().map(|(place, cost)| Hotspot { place, cost }).collect();
        hotspots.sort_by_key(|hotspot| Reverse(hotspot.cost.cycles));
        hotspots
    }
}
