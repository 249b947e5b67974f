//! Finding the set of passes that suits a program.
//!
//! One attempt compiles the program again and again, each time mending what the model of the driver found
//! in the last result. The search then switches one pass at a time, and keeps the switch if it helps.

pub(crate) mod preview;

use std::collections::BTreeSet;

use xdpfit_bpf::{Linkage, Program, Slot};
use xdpfit_nfp::Profile;
use xdpfit_verifier_sim::{Kernel, Options, Ranges, verify, verify_observed};

use crate::faults::Faults;
use crate::lift::{Indices, Verified};
use crate::lower::Emitted;
use crate::plan::{Pass, Plan};
use crate::{Assessment, Rule, assess};

/// A longer program cannot fit any card's code store, and is left alone.
const MAX_SLOTS: usize = 32_768;
/// Mending one fault may uncover another, but not for ever.
const MAX_ROUNDS: usize = 8;
/// The search's allowance, in steps of the verifier. A count keeps the result the same on every machine.
const BUDGET: usize = 1_200_000;
/// The same, for as long as no result verifies.
const BUDGET_WITHOUT_RESULT: usize = 4 * BUDGET;
/// About as many steps as compiling one slot takes time.
const STEPS_PER_SLOT: usize = 300;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Goal {
    /// As few faults as the first attempts leave, and then no more words than the code store has.
    Fixed,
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

pub(crate) fn best(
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
    let search = |follow_global_calls| {
        let (mut options, mut indices) = (Options::for_kernel(Kernel::Linux6_12), Indices::default());
        options.follow_global_calls = follow_global_calls;
        let facts = verify_observed(input, &options, &mut |visit| indices.visit(input, visit)).ok()?;
        let ranges = Ranges::new(input, &facts);
        let source =
            Verified { program: input, facts: &facts, ranges: &ranges, indices: &indices, is_ported };
        Search { source, profile, best: None, spent: 0 }.run(before, goal)
    };
    // What callers pass to a global function helps once it is inlined. Until then the kernel does not know it.
    let has_global = input.functions.iter().any(|function| function.linkage != Linkage::Static);
    let found = [search(false), has_global.then(|| search(true)).flatten()];
    let best = found.into_iter().flatten().min_by_key(|candidate| candidate.score);
    best.filter(|best| best.score < input_score).map_or_else(unchanged, |best| best.emitted)
}

struct Search<'a> {
    source: Verified<'a>,
    profile: &'a Profile,
    best: Option<Candidate>,
    /// How much of the [`BUDGET`] is gone.
    spent: usize,
}

impl Search<'_> {
    fn run(mut self, before: &Assessment, goal: Goal) -> Option<Candidate> {
        self.attempt(Plan::USUAL);
        if self.best.as_ref().is_none_or(|best| Some(best.score) > Score::of(before) || best.score.rules > 0)
        {
            self.attempt(Plan::CAUTIOUS);
        }
        self.spent = 0;
        for pass in Pass::ALL.into_iter().filter(|pass| pass.concerns(self.source.program, before)) {
            let (plan, allowance) = match &self.best {
                None => (Plan::USUAL, BUDGET_WITHOUT_RESULT),
                Some(best) if goal == Goal::Fixed && best.score.words as usize <= self.profile.code_store => {
                    break;
                }
                Some(best) => (best.plan, BUDGET),
            };
            if self.spent >= allowance {
                break;
            }
            self.attempt(plan.toggled(pass));
        }
        self.best
    }

    fn attempt(&mut self, plan: Plan) {
        let mut faults = self.best.as_ref().map(|best| best.faults.clone()).unwrap_or_default();
        for _ in 0..MAX_ROUNDS {
            self.spent += STEPS_PER_SLOT * self.source.program.code.len();
            let Ok(emitted) = plan.compile(&self.source, &faults) else { return };
            if self
                .best
                .as_ref()
                .is_some_and(|best| best.plan != plan && best.emitted.program.code == emitted.program.code)
            {
                return;
            }
            let assessment = assess(&emitted.program, self.profile);
            self.spent += assessment.steps as usize;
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
