//! Finding the set of passes that suits a program.
//!
//! One attempt compiles the program again and again, each time mending what the model of the driver found
//! in the last result. The search then switches one pass at a time, and keeps the switch if it helps.

use std::collections::BTreeSet;

use xdpfit_bpf::{Program, Slot};
use xdpfit_nfp::Profile;
use xdpfit_verifier_sim::{Kernel, Options, Ranges, verify, verify_observed};

use super::faults::Faults;
use super::lift::{Indices, Source};
use super::lower::Emitted;
use super::plan::{Pass, Plan};
use crate::{Assessment, Rule, assess};

/// A longer program cannot fit any card's code store, and is left alone.
const MAX_SLOTS: usize = 32_768;
/// Mending one fault may uncover another, but not for ever.
const MAX_ROUNDS: usize = 8;
/// The search's allowance, in steps of the verifier. A count keeps the result the same on every machine.
const BUDGET: usize = 1_500_000;
/// About as many steps as compiling one slot takes time.
const STEPS_PER_SLOT: usize = 300;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Goal {
    /// As few faults as the first attempts leave, and then no more words than the code store has.
    Mended,
    Smallest,
}

/// The rules that are broken, then the words: the least is the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Score {
    rules: usize,
    words: u32,
}

impl Score {
    fn of(assessment: &Assessment) -> Option<Self> {
        // A map that the code no longer uses is not the code's fault.
        let of_code = assessment
            .findings
            .iter()
            .filter(|finding| finding.slot.is_some() || finding.rule == Rule::StackSize);
        let rules = of_code.map(|finding| finding.rule);
        Some(Self { rules: BTreeSet::from_iter(rules).len(), words: assessment.size.as_ref()?.words })
    }
}

struct Candidate {
    emitted: Emitted,
    score: Score,
    plan: Plan,
    faults: Faults,
}

pub(super) fn best(
    input: &Program,
    before: &Assessment,
    profile: &Profile,
    is_ported: bool,
    goal: Goal,
) -> Emitted {
    let unchanged =
        || Emitted { program: input.clone(), origins: (0..input.code.end().0).map(Slot).collect() };
    let Some(input_score) = Score::of(before).filter(|_| input.code.len() <= MAX_SLOTS) else {
        return unchanged();
    };
    let (options, mut indices) = (Options::for_kernel(Kernel::Linux6_12), Indices::default());
    let Ok(facts) = verify_observed(input, &options, &mut |visit| indices.visit(input, visit)) else {
        return unchanged();
    };
    let ranges = Ranges::new(input, &facts);
    let source = Source { program: input, facts: &facts, ranges: &ranges, indices: &indices, is_ported };
    let mut search = Search { source, profile, best: None };

    search.attempt(Plan::USUAL);
    if search.best.as_ref().is_none_or(|best| best.score > input_score || best.score.rules > 0) {
        search.attempt(Plan::CAUTIOUS);
    }
    let attempts = BUDGET / (facts.steps() as usize + STEPS_PER_SLOT * input.code.len());
    let is_relevant =
        |pass: &Pass| input.functions.len() > 1 || !matches!(pass, Pass::InlineAll | Pass::InlineSingle);
    for (index, pass) in Pass::ALL.into_iter().filter(is_relevant).enumerate() {
        let could_gain = |best: &Candidate| {
            (goal == Goal::Smallest || best.score.words as usize > profile.code_store)
                && index < attempts.max(1)
        };
        if search.best.as_ref().is_none_or(could_gain) {
            search.attempt(search.best.as_ref().map_or(Plan::USUAL, |best| best.plan).toggled(pass));
        }
    }
    search.best.filter(|best| best.score < input_score).map_or_else(unchanged, |best| best.emitted)
}

struct Search<'a> {
    source: Source<'a>,
    profile: &'a Profile,
    best: Option<Candidate>,
}

impl Search<'_> {
    fn attempt(&mut self, plan: Plan) {
        let mut faults = self.best.as_ref().map(|best| best.faults.clone()).unwrap_or_default();
        for _ in 0..MAX_ROUNDS {
            let Ok(emitted) = plan.compile(&self.source, &faults) else { return };
            if self
                .best
                .as_ref()
                .is_some_and(|best| best.plan != plan && best.emitted.program.code == emitted.program.code)
            {
                return;
            }
            let assessment = assess(&emitted.program, self.profile);
            let Some(score) = Score::of(&assessment) else { return };
            if self.best.as_ref().is_none_or(|best| score < best.score)
                && self.suits_new_kernels(&emitted.program)
            {
                self.best = Some(Candidate { emitted: emitted.clone(), score, plan, faults: faults.clone() });
            }
            let mut is_new = false;
            for finding in assessment.findings.iter().filter(|finding| finding.rule != Rule::CodeStore) {
                is_new |= faults
                    .add(finding.slot.map_or(Slot(0), |slot| emitted.origins[slot.index()]), finding.rule);
            }
            if !is_new {
                return;
            }
        }
    }

    /// The driver's model has verified it as Linux 6.12 does, but the object may meet a newer kernel.
    fn suits_new_kernels(&self, program: &Program) -> bool {
        let verifies = |program| verify(program, &Options::for_kernel(Kernel::Latest)).is_ok();
        verifies(program) || !verifies(self.source.program)
    }
}
