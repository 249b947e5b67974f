//! Rewriting the programs of one object, which must agree on what becomes of its maps.

use std::collections::BTreeSet;

use xdpfit_bpf::{MapDef, MapId, Program};
use xdpfit_nfp::Profile;

use super::program::{Found, Goal, Terms, search};
use crate::Assessment;
use crate::faults::Faults;
use crate::lift::{Speed, Verified};
use crate::options::Options;
use crate::pipeline::Pipeline;
use crate::plan::{Pass, Plan};
use crate::ports::usage::Survey;
use crate::ports::{Grounds, Porting, events, tail_calls};

pub(crate) struct Results {
    /// For each program.
    pub(crate) found: Vec<Found>,
    pub(crate) porting: Porting,
    /// Why ports that apply were not made.
    pub(crate) obstacles: Vec<String>,
}

/// `assessments` are those of the `inputs`.
pub(crate) fn rewrite_all(
    inputs: &[Program],
    assessments: &[Assessment],
    profile: &Profile,
    options: &Options,
    goal: Goal,
) -> Results {
    let maps = inputs.first().map_or(&[][..], |input| &input.maps);
    let linked = Vec::from_iter(inputs.iter().map(|input| tail_calls::link(input, options)));
    let mut views = Vec::from_iter(linked.iter().map(|linked| Verified::views(&linked.program)));
    for view in views.iter_mut().flatten() {
        let executions = options.executions.get(&view.program.name).cloned().unwrap_or_default();
        view.speed = Speed { unroll: options.unroll, executions };
    }
    let mut obstacles = Vec::new();
    let survey = options.port.then(|| survey(maps, inputs, &views, options, &mut obstacles));
    let findings = Vec::from_iter(assessments.iter().flat_map(|assessment| &assessment.findings));

    let mut untouchable = BTreeSet::<MapId>::new();
    loop {
        let mut porting = match &survey {
            Some(survey) => Porting::decide(
                maps,
                &Grounds { options, profile, survey, findings: &findings, untouchable: &untouchable },
            ),
            None => Porting::none(maps, options),
        };
        let terms = Terms { porting: &porting, profile, options, goal };
        let search = |index: usize| search(&linked[index].program, &views[index], &assessments[index], terms);
        let outcomes = Vec::from_iter((0..inputs.len()).map(search));
        if outcomes.iter().all(Result::is_ok) {
            let mut found = Vec::from_iter(outcomes.into_iter().flatten());
            linked
                .iter()
                .zip(&mut found)
                .for_each(|(linked, found)| linked.finish(&mut found.emitted, &mut porting.changes));
            for ((input, before), found) in
                inputs.iter().zip(assessments).zip(&found).filter(|_| options.port)
            {
                events::tell(input, before, &found.emitted.program, &mut porting.changes);
            }
            return Results { found, porting, obstacles };
        }
        // A program that cannot be rewritten needs its maps as they were, and so then do the others.
        for (linked, outcome) in linked.iter().zip(outcomes) {
            let Err(reason) = outcome else { continue };
            obstacles.push(format!("the maps of `{}` could not be ported: {reason}", linked.program.name));
            untouchable.extend(linked.program.used_maps());
        }
    }
}

fn survey(
    maps: &[MapDef],
    inputs: &[Program],
    views: &[Vec<Verified<'_>>],
    options: &Options,
    obstacles: &mut Vec<String>,
) -> Survey {
    let (porting, faults, mut survey) =
        (Porting::for_survey(maps, options), Faults::default(), Survey::default());
    for (program, views) in inputs.iter().zip(views) {
        // The last view knows the most of pointers that are passed to global functions.
        let prepare = |input| {
            Pipeline {
                input,
                porting: &porting,
                plan: Plan::USUAL.with(Pass::InlineAll),
                faults: &faults,
                observer: None,
            }
            .prepare()
        };
        match views.last().map(|view| (view, prepare(view))) {
            Some((view, Ok(bodies))) => bodies.into_iter().for_each(|body| survey.add(view.program, body)),
            failure => {
                survey.add_opaque(program);
                let stuck = failure.and_then(|(_, outcome)| outcome.err());
                obstacles
                    .extend(stuck.map(|stuck| format!("`{}` could not be ported: {stuck}", program.name)));
            }
        }
    }
    survey
}
