//! Cutting the programs of an object again and again, until the driver takes what is left on the card.

use std::collections::BTreeSet;

use xdpfit_bpf::{MapDef, MapId, Program, Slot};
use xdpfit_driver_model::assess_together;
use xdpfit_nfp::Profile;
use xdpfit_verifier_sim::Kernel;

use super::cut::Gain;
use super::halves::{Halves, Splitter};
use super::sides::{self, Twins};
use super::{HandOver, HostHalf, SECRET_MAP};
use crate::lower::emit::Emitted;
use crate::options::Options;
use crate::ports::Changes;
use crate::ports::usage::Survey;
use crate::search::preview::rewrite_quickly;
use crate::{Assessment, Finding, Rule};

/// Each trial leaves more to the host. Real programs take a few.
const MAX_TRIALS: usize = 48;
/// A hand-over takes words itself, so a card's half that is too long is shortened by this share more.
const MARGIN: f64 = 0.05;
/// By what share a half is shortened when nothing tells what is wrong with it.
const BLIND_SHARE: f64 = 0.3;

pub(super) struct Trials<'a> {
    pub(super) splitters: Vec<Splitter<'a>>,
    /// The object's maps, and then the secret's.
    pub(super) maps: &'a [MapDef],
    pub(super) profile: &'a Profile,
    pub(super) options: &'a Options,
}

/// Halves that work.
pub(super) struct Division {
    /// The object's maps, and then the secret's. The host's halves have these.
    pub(super) maps: Vec<MapDef>,
    /// They have only the card's maps, and are yet to be rewritten with `card_options`.
    pub(super) cards: Vec<Program>,
    pub(super) card_options: Options,
    pub(super) hosts: Vec<Option<HostHalf>>,
    pub(super) twins: Twins,
    pub(super) changes: Changes,
}

pub(super) fn cannot_split(program: &Program, reason: &str) -> String {
    format!("`{}` is not split: {reason}", program.name)
}

/// A finding in a card's half, with its map and its instruction in the input.
struct Fault<'a> {
    finding: &'a Finding,
    map: Option<MapId>,
    slot: Option<Slot>,
}

/// Why a trial has given no division.
enum Setback {
    /// More has been left to the host.
    TryAgain,
    GiveUp(String),
}

impl Trials<'_> {
    pub(super) fn run(mut self) -> Result<Division, String> {
        for _ in 0..MAX_TRIALS {
            match self.trial() {
                Ok(division) => return Ok(division),
                Err(Setback::GiveUp(reason)) => return Err(reason),
                Err(Setback::TryAgain) => {}
            }
        }
        Err(cannot_split(self.splitters[0].program(), "no place for a hand-over was found"))
    }

    fn trial(&mut self) -> Result<Division, Setback> {
        let headroom = self.profile.adjust_head.guaranteed_grow;
        let cut = |splitter: &Splitter<'_>| {
            splitter
                .halves(headroom)
                .map_err(|reason| Setback::GiveUp(cannot_split(splitter.program(), &reason)))
        };
        let halves = self.splitters.iter().map(cut).collect::<Result<Vec<_>, _>>()?;
        let twins = self.share_maps(&halves)?;

        let (mut cards, mut hosts) = (Vec::new(), Vec::new());
        for (splitter, halves) in self.splitters.iter_mut().zip(&halves) {
            hosts.push(
                halves
                    .host
                    .as_ref()
                    .map(|_| splitter.compile_host(halves, headroom).ok_or(Setback::TryAgain))
                    .transpose()?,
            );
            let card = splitter.compile_card(halves);
            cards.push(
                card.ok_or_else(|| shorten(splitter, halves, BLIND_SHARE, "a longer half does not verify"))?,
            );
        }
        let (originals, card_options) = self.keep_card_maps(&mut cards, &twins);
        let programs = Vec::from_iter(cards.iter().map(|card| card.program.clone()));
        let befores = assess_together(&programs, self.profile, Kernel::Linux6_12);
        let (results, obstacles) = rewrite_quickly(&programs, &befores, self.profile, &card_options);
        if let Some((index, (result, after))) =
            results.iter().enumerate().find(|(_, (_, after))| !after.works())
        {
            let original_of = |map: MapId| {
                programs[index]
                    .maps
                    .iter()
                    .position(|def| def.name == result.program.maps[map.index()].name)
                    .map(|at| originals[at])
            };
            let slot_of =
                |finding: &Finding| Some(cards[index].origins[result.origins[finding.slot?.index()].index()]);
            // Where ports have failed, the findings that they would remove say nothing of where to cut.
            let telling = after.findings.iter().filter(|_| obstacles.is_empty());
            let faults = Vec::from_iter(telling.map(|finding| Fault {
                finding,
                map: finding.map.and_then(original_of),
                slot: slot_of(finding),
            }));
            return Err(self.leave_to_host(index, &halves[index], after, &faults, &originals));
        }

        let changes = self.tell(&twins);
        let describe = |((splitter, halves), host): ((&Splitter<'_>, &Halves), Option<Emitted>)| {
            Some(HostHalf {
                program: host?.program,
                hand_overs: splitter.hand_overs(halves),
                has_less_work: halves.gain == Gain::LessWork,
            })
        };
        let hosts = self.splitters.iter().zip(&halves).zip(hosts).map(describe).collect();
        Ok(Division { maps: self.maps.to_vec(), cards: programs, card_options, hosts, twins, changes })
    }

    /// Finds the maps that lie on both sides. One that cannot is left to the host.
    fn share_maps(&mut self, halves: &[Halves]) -> Result<Twins, Setback> {
        let (mut card, mut host) = (Survey::default(), Survey::default());
        for (splitter, halves) in self.splitters.iter().zip(halves) {
            let mut program = splitter.program().clone();
            program.maps = self.maps.to_vec();
            card.add(&program, halves.card.clone());
            halves.host.iter().for_each(|body| host.add(&program, body.clone()));
        }
        sides::twins(&card, &host, self.maps).map_err(|conflicts| {
            for map in conflicts {
                let name = &self.maps[map.index()].name;
                self.bar_map(
                    map,
                    &format!(
                        "the host needs `{name}`, and one side would not see what the other writes to it"
                    ),
                );
            }
            Setback::TryAgain
        })
    }

    fn bar_map(&mut self, map: MapId, message: &str) -> bool {
        self.splitters.iter_mut().fold(false, |is_news, splitter| splitter.bar_map(map, message) | is_news)
    }

    /// Leaves the card's halves with the maps that they use, and with twins in place of the host's. Returns which
    /// of the object's each stands for, and the options in their terms.
    fn keep_card_maps(&self, cards: &mut [Emitted], twins: &Twins) -> (Vec<MapId>, Options) {
        let mut originals =
            Vec::from_iter(BTreeSet::from_iter(cards.iter().flat_map(|card| card.program.used_maps())));
        originals.sort_by_key(|map| self.maps[map.index()].is_global_data());
        let on_card = |map: MapId, def: &MapDef| {
            twins.get(&map).map_or_else(|| def.clone(), |counters| sides::twin_of(def, counters))
        };
        let maps = Vec::from_iter(originals.iter().map(|&map| on_card(map, &self.maps[map.index()])));
        cards
            .iter_mut()
            .for_each(|card| sides::relink(&mut card.program, &maps, |map, def| on_card(map, def).name));

        let mut options = self.options.clone();
        let renumbered = || (0..).map(MapId).zip(&originals);
        let is_foreign = |map: &MapId| self.options.foreign_maps.contains(map) && !twins.contains_key(map);
        options.foreign_maps =
            renumbered().filter(|(_, original)| is_foreign(original)).map(|(new, _)| new).collect();
        options.max_entries.clear();
        options.tail_calls.clear();
        (originals, options)
    }

    /// Acts on what the driver refuses in a card's half.
    fn leave_to_host(
        &mut self,
        index: usize,
        halves: &Halves,
        after: &Assessment,
        faults: &[Fault<'_>],
        card_maps: &[MapId],
    ) -> Setback {
        let mut is_news = false;
        for &Fault { finding, map, slot } in faults {
            let largest = || card_maps.iter().copied().max_by_key(|map| self.maps[map.index()].max_entries);
            is_news |= match (finding.rule, map, slot) {
                (Rule::MapCapacity, ..) => largest().is_some_and(|map| self.bar_map(map, &finding.message)),
                (
                    Rule::MapType | Rule::MapFlags | Rule::MapEntrySize | Rule::GlobalData | Rule::InvalidMap,
                    Some(map),
                    _,
                ) => self.bar_map(map, &finding.message),
                (rule, _, None) if !matches!(rule, Rule::CodeStore | Rule::StackSize) => {
                    return Setback::GiveUp(cannot_split(self.splitters[index].program(), &finding.message));
                }
                (_, _, Some(slot)) => self.splitters[index].bar_instruction(slot, &finding.message),
                _ => false,
            };
        }
        if is_news {
            return Setback::TryAgain;
        }
        let excess =
            after.size.as_ref().map(|size| 1.0 - self.profile.code_store as f64 / f64::from(size.words));
        let (share, message) = match excess.filter(|&excess| excess > 0.0) {
            Some(excess) => (excess + MARGIN, "the rest does not fit the code store".to_owned()),
            None => {
                let cause = after.findings.first().map(|finding| format!(", since {}", finding.message));
                (BLIND_SHARE, format!("the driver refuses a longer half{}", cause.unwrap_or_default()))
            }
        };
        shorten(&mut self.splitters[index], halves, share, &message)
    }

    fn tell(&self, twins: &Twins) -> Changes {
        let mut changes = Changes::default();
        for splitter in &self.splitters {
            let meaning = "a redirect to the interface that the packet came from is now `XDP_TX`";
            splitter
                .bounces
                .iter()
                .for_each(|&slot| changes.exact(meaning.to_owned(), splitter.program().line_at(slot)));
        }
        for (map, entries) in self.options.max_entries.iter().filter(|_| self.options.port) {
            changes.exact(format!("map `{}` now holds {entries} entries", self.maps[map.index()].name), None);
        }
        for (def, counters) in twins.iter().map(|(map, counters)| (&self.maps[map.index()], counters)) {
            let (name, twin) = (&def.name, sides::twin_of(def, counters).name);
            let what = if counters.is_empty() {
                "writes to both"
            } else {
                "writes to both, and sums their counters"
            };
            if def.name != SECRET_MAP && def.constant_data().is_none() {
                changes.exact(
                    format!("`{name}` lies on the host, and as `{twin}` on the card: xdpfit {what}"),
                    None,
                );
            }
        }
        changes
    }
}

fn shorten(splitter: &mut Splitter<'_>, halves: &Halves, share: f64, message: &str) -> Setback {
    match splitter.shorten(&halves.cut, share.min(1.0), message) {
        true => Setback::TryAgain,
        false => Setback::GiveUp(cannot_split(splitter.program(), message)),
    }
}

impl Splitter<'_> {
    fn hand_overs(&self, halves: &Halves) -> Vec<HandOver> {
        let line = |slot| self.program().line_at(slot).cloned();
        let describe = |place: &super::cut::Place| HandOver {
            line: line(place.origin),
            reason: place.reason.to_string(),
            reason_line: line(place.reason.slot),
            prefix_bytes: place.state.prefix_bytes(),
        };
        halves.cut.places.iter().map(describe).collect()
    }
}
