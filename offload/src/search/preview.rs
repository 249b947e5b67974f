//! Which findings a rewrite would remove, found by making it.

use std::collections::BTreeSet;

use xdpfit_bpf::{MapId, Program, Slot};
use xdpfit_nfp::Profile;

use crate::lower::Emitted;
use crate::ports;
use crate::rewrite::Options;
use crate::search::{self, Goal};
use crate::{Assessment, Finding, Rule, assess};

/// The mildest rewrite that removes a finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Remedy {
    /// One that changes no behaviour.
    Rewrite,
    /// One with [`Options::port`].
    Port,
}

/// For programs of one object with their assessments, the remedy for each of their findings.
///
/// This is quicker than [`optimize`](crate::rewrite::optimize): it stops at the first result that works, and runs none.
pub fn remedies(
    programs: &[Program],
    assessments: &[Assessment],
    profile: &Profile,
    foreign_maps: &BTreeSet<MapId>,
) -> Vec<Vec<Option<Remedy>>> {
    let mut remedies = Vec::from_iter(assessments.iter().map(|before| vec![None; before.findings.len()]));
    for remedy in [Remedy::Rewrite, Remedy::Port] {
        if remedies.iter().flatten().all(Option::is_some) {
            break;
        }
        let options = Options { port: remedy == Remedy::Port, foreign_maps: foreign_maps.clone() };
        let rewrite = |(input, before)| search::best(input, before, profile, options.port, Goal::Fixed);
        let (mut results, origins): (Vec<_>, Vec<_>) = (programs.iter().zip(assessments).map(rewrite))
            .map(|Emitted { program, origins }| (program, origins))
            .unzip();
        ports::adapt_maps(programs, &mut results, &options);
        for (index, result) in results.iter().enumerate() {
            let (before, after) = (&assessments[index], assess(result, profile));
            if after.refusal.is_some() {
                continue;
            }
            let old = Vec::from_iter(
                before.findings.iter().map(|finding| Fault::new(finding, &programs[index], |slot| slot)),
            );
            let left = BTreeSet::from_iter(
                after
                    .findings
                    .iter()
                    .map(|finding| Fault::new(finding, result, |slot| origins[index][slot.index()])),
            );
            let known = BTreeSet::from_iter(&old);
            // Trading one broken rule for another mends nothing.
            let traded = BTreeSet::from_iter(
                left.iter().filter(|fault| !known.contains(fault)).map(|fault| fault.site),
            );
            let text = |finding: &Finding| (finding.rule, finding.message.clone());
            // Equal instructions may have been merged into one, which then stands for them all.
            let repeated = BTreeSet::from_iter(after.findings.iter().map(text));
            for ((finding, fault), found) in before.findings.iter().zip(&old).zip(&mut remedies[index]) {
                let stays =
                    left.contains(fault) || traded.contains(&fault.site) || repeated.contains(&text(finding));
                *found = found.or((!stays).then_some(remedy));
            }
        }
    }
    remedies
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
