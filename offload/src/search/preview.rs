//! Which findings a rewrite would remove, and which options would get a program in, found by trying.

use std::collections::BTreeSet;

use xdpfit_bpf::{MapId, Program, Slot};
use xdpfit_driver_model::assess_together;
use xdpfit_nfp::Profile;
use xdpfit_verifier_sim::Kernel;

use super::object::{Results, rewrite_all};
use super::program::Goal;
use crate::lower::emit::Emitted;
use crate::options::Options;
use crate::{Assessment, Finding, Rule};

/// The mildest rewrite that removes a finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Remedy {
    /// One that changes no behaviour.
    Rewrite,
    /// One with [`Options::port`].
    Port,
    /// One with [`Options::approximate`] as well.
    Approximate,
}

impl Remedy {
    /// The command that makes it.
    pub fn command(self) -> &'static str {
        match self {
            Self::Rewrite => "xdpfit opt",
            Self::Port => "xdpfit opt --port",
            Self::Approximate => "xdpfit opt --port --approximate",
        }
    }
}

/// The mildest rewrite after which a program works on the card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WayIn {
    /// Which.
    pub remedy: Remedy,
    /// The words that the driver then needs.
    pub words: u32,
}

/// What rewriting would do for one program.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Preview {
    /// For each of its findings.
    pub remedies: Vec<Option<Remedy>>,
    /// None if it works already, or after no rewrite.
    pub way_in: Option<WayIn>,
}

/// For programs of one object with their assessments, the remedy for each of their findings.
///
/// This is quicker than [`optimize`](crate::rewrite::optimize): it stops at the first result that works, and
/// runs none.
pub fn remedies(
    programs: &[Program],
    assessments: &[Assessment],
    profile: &Profile,
    foreign_maps: &BTreeSet<MapId>,
) -> Vec<Vec<Option<Remedy>>> {
    let options = Options { foreign_maps: foreign_maps.clone(), ..Options::default() };
    try_remedies(programs, assessments, profile, options, Remedy::Rewrite)
        .into_iter()
        .map(|preview| preview.remedies)
        .collect()
}

/// The same, with the way in for each. `options` describe the object; whether they ask for ports is ignored.
/// Nothing milder than `mildest` is tried.
pub fn preview(
    programs: &[Program],
    assessments: &[Assessment],
    profile: &Profile,
    options: &Options,
    mildest: Remedy,
) -> Vec<Preview> {
    let mut previews = try_remedies(programs, assessments, profile, options.clone(), mildest);
    for remedy in REMEDIES {
        let is_chosen = |preview: &Preview| preview.way_in.is_some_and(|way| way.remedy == remedy);
        if previews.iter().any(is_chosen) {
            let (outcomes, _) =
                rewrite(programs, assessments, profile, options.clone(), remedy, Goal::Smallest);
            for (preview, (_, after)) in
                previews.iter_mut().zip(outcomes).filter(|(preview, _)| is_chosen(preview))
            {
                preview.way_in = way_in(remedy, &after);
            }
        }
    }
    previews
}

/// Whether [`optimize`](crate::rewrite::optimize) would make all these programs work. This is quicker.
pub fn can_fix(programs: &[Program], profile: &Profile, options: &Options) -> bool {
    let assessments = assess_together(programs, profile, Kernel::Linux6_12);
    rewrite_quickly(programs, &assessments, profile, options).0.iter().all(|(_, after)| after.works())
}

/// Each program's first result that works, or else its best, with what the driver makes of that; and why ports
/// that apply were not made.
pub(crate) fn rewrite_quickly(
    programs: &[Program],
    assessments: &[Assessment],
    profile: &Profile,
    options: &Options,
) -> (Vec<(Emitted, Assessment)>, Vec<String>) {
    let remedy = match (options.port, options.approximate) {
        (false, _) => Remedy::Rewrite,
        (true, false) => Remedy::Port,
        (true, true) => Remedy::Approximate,
    };
    rewrite(programs, assessments, profile, options.clone(), remedy, Goal::Fixed)
}

const REMEDIES: [Remedy; 3] = [Remedy::Rewrite, Remedy::Port, Remedy::Approximate];

fn way_in(remedy: Remedy, after: &Assessment) -> Option<WayIn> {
    Some(WayIn { remedy, words: after.size.as_ref().filter(|_| after.works())?.words })
}

fn try_remedies(
    programs: &[Program],
    assessments: &[Assessment],
    profile: &Profile,
    options: Options,
    mildest: Remedy,
) -> Vec<Preview> {
    let untried = |before: &Assessment| Preview { remedies: vec![None; before.findings.len()], way_in: None };
    let mut previews = Vec::from_iter(assessments.iter().map(untried));
    let is_portable = |finding: &Finding| {
        finding.map.is_some()
            || matches!(finding.rule, Rule::UnsupportedHelper | Rule::ContextField | Rule::MapCapacity)
    };
    let has_maps_or_helpers = programs.iter().any(|program| !program.used_maps().is_empty())
        || assessments.iter().flat_map(|before| &before.findings).any(is_portable);
    // An approximate port only ever adds code.
    let is_at_most_too_long = |after: &Assessment| {
        after.refusal.is_none() && after.findings.iter().all(|finding| finding.rule == Rule::CodeStore)
    };
    for remedy in REMEDIES.into_iter().filter(|&remedy| remedy >= mildest) {
        let is_settled = previews
            .iter()
            .zip(assessments)
            .all(|(preview, before)| before.works() || preview.way_in.is_some());
        if is_settled || (remedy != Remedy::Rewrite && !has_maps_or_helpers) {
            break;
        }
        let (outcomes, _) = rewrite(programs, assessments, profile, options.clone(), remedy, Goal::Fixed);
        // A port of a shared map can cure one program at the cost of another.
        if assessments.iter().zip(&outcomes).any(|(before, (_, after))| before.works() && !after.works()) {
            continue;
        }
        for (index, (result, after)) in outcomes.iter().enumerate() {
            let (preview, before) = (&mut previews[index], &assessments[index]);
            preview.way_in = preview.way_in.or(way_in(remedy, after).filter(|_| !before.works()));
            for (found, is_gone) in
                preview.remedies.iter_mut().zip(findings_gone(&programs[index], before, result, after))
            {
                *found = found.or(is_gone.then_some(remedy));
            }
        }
        if remedy == Remedy::Port && outcomes.iter().all(|(_, after)| is_at_most_too_long(after)) {
            break;
        }
    }
    previews
}

fn rewrite(
    programs: &[Program],
    assessments: &[Assessment],
    profile: &Profile,
    mut options: Options,
    remedy: Remedy,
    goal: Goal,
) -> (Vec<(Emitted, Assessment)>, Vec<String>) {
    (options.port, options.approximate) = (remedy != Remedy::Rewrite, remedy == Remedy::Approximate);
    let Results { found, mut porting, obstacles } =
        rewrite_all(programs, assessments, profile, &options, goal);
    let (mut results, origins): (Vec<_>, Vec<_>) =
        found.into_iter().map(|found| (found.emitted.program, found.emitted.origins)).unzip();
    porting.remove_unused(programs, &mut results, &options);
    let afters = assess_together(&results, profile, Kernel::Linux6_12);
    if let Some(silent) = options.without_log(programs).filter(|_| !afters.iter().all(Assessment::works)) {
        let (outcomes, obstacles) = rewrite(programs, assessments, profile, silent, remedy, goal);
        if outcomes.iter().all(|(_, after)| after.works()) {
            return (outcomes, obstacles);
        }
    }
    let emitted = results.into_iter().zip(origins).map(|(program, origins)| Emitted { program, origins });
    (emitted.zip(afters).collect(), obstacles)
}

/// For each finding in `input`, whether `result` is rid of it.
fn findings_gone(input: &Program, before: &Assessment, result: &Emitted, after: &Assessment) -> Vec<bool> {
    let old = Vec::from_iter(before.findings.iter().map(|finding| Fault::new(finding, input, |slot| slot)));
    let origin = |slot: Slot| result.origins[slot.index()];
    let left = BTreeSet::from_iter(
        after.findings.iter().map(|finding| Fault::new(finding, &result.program, origin)),
    );
    // Trading one broken rule for another fixes nothing.
    let known = BTreeSet::from_iter(&old);
    let traded =
        BTreeSet::from_iter(left.iter().filter(|fault| !known.contains(fault)).map(|fault| fault.site));
    // Equal instructions may have been merged into one, which then stands for them all.
    let repeated = BTreeSet::from_iter(after.findings.iter().map(|finding| (finding.rule, &finding.message)));
    let stays = |finding: &Finding, fault: &Fault<'_>| {
        left.contains(fault)
            || traded.contains(&fault.site)
            || repeated.contains(&(finding.rule, &finding.message))
    };
    before
        .findings
        .iter()
        .zip(&old)
        .map(|(finding, fault)| after.refusal.is_none() && !stays(finding, fault))
        .collect()
}

/// A finding, in terms that a rewrite does not change.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Fault<'a> {
    rule: Rule,
    site: Site<'a>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Site<'a> {
    Program,
    /// A slot of the input.
    Instruction(Slot),
    Map(&'a str),
}

impl<'a> Fault<'a> {
    fn new(finding: &Finding, program: &'a Program, origin: impl Fn(Slot) -> Slot) -> Self {
        let site = match (finding.map, finding.slot) {
            (Some(map), _) => Site::Map(&program.maps[map.index()].name),
            (None, Some(slot)) => Site::Instruction(origin(slot)),
            (None, None) => Site::Program,
        };
        Self { rule: finding.rule, site }
    }
}
