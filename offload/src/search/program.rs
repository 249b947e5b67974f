//! Finding the set of passes that suits one program.
//!
//! One attempt compiles the program again and again, each time fixing what the model of the driver found
//! in the last result. The search then switches one pass at a time, and keeps the switch if it helps.

use std::collections::BTreeSet;
use std::fmt;

use xdpfit_bpf::{Code, Program, Slot};
use xdpfit_nfp::Profile;
use xdpfit_verifier_sim::{self as verifier, Kernel, Refusal, verify};

use crate::faults::{FIXED_BY_CASES, Faults};
use crate::ir::Body;
use crate::lift::{Speed, Verified};
use crate::lower::emit::Emitted;
use crate::options::Options;
use crate::pipeline::Pipeline;
use crate::plan::{Pass, Plan};
use crate::ports::Porting;
use crate::{Assessment, Rule, assess};

/// Fixing one fault may uncover another, but not for ever.
const MAX_ROUNDS: usize = 8;
/// The search's allowance, in steps of the verifier. A count keeps the result the same on every machine.
const BUDGET: usize = 1_200_000;
/// The same, for as long as no result verifies.
const BUDGET_WITHOUT_RESULT: usize = 4 * BUDGET;
/// About as many steps as compiling one slot takes time.
const STEPS_PER_SLOT: usize = 300;

const BEYOND_PASSES: [Rule; 4] =
    [Rule::UnsupportedHelper, Rule::ContextField, Rule::MapType, Rule::MapEntrySize];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Goal {
    /// As few faults as the first attempts leave, and then no more words than the code store has.
    Fixed,
    Smallest,
}

/// One result that the search made, or failed to. It is displayed as its passes and its fate.
#[derive(Clone, Debug)]
pub struct Candidate {
    plan: Plan,
    fate: String,
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.plan, self.fate)
    }
}

/// A function's IR after a step that changed it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stage {
    /// The function's name.
    pub function: String,
    /// The name of a [`Pass`], or of a step that always runs.
    pub step: &'static str,
    /// The IR as text.
    pub ir: String,
}

/// The rules that are broken, then the words: the least is the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Score {
    rules: usize,
    words: u32,
}

/// A map that the code no longer uses is not the code's fault.
fn rules_broken_by_code(assessment: &Assessment) -> BTreeSet<Rule> {
    let of_code = assessment
        .findings
        .iter()
        .filter(|finding| finding.slot.is_some() || finding.rule == Rule::StackSize);
    of_code.map(|finding| finding.rule).collect()
}

impl Score {
    fn of(assessment: &Assessment) -> Option<Self> {
        Some(Self { rules: rules_broken_by_code(assessment).len(), words: assessment.size.as_ref()?.words })
    }
}

/// What the searches for all programs of an object go by.
#[derive(Clone, Copy)]
pub(super) struct Terms<'a> {
    pub(super) porting: &'a Porting,
    pub(super) profile: &'a Profile,
    pub(super) options: &'a Options,
    pub(super) goal: Goal,
}

pub(crate) struct Found {
    pub(crate) emitted: Emitted,
    pub(crate) candidates: Vec<Candidate>,
    pub(crate) stages: Vec<Stage>,
}

struct Best {
    emitted: Emitted,
    score: Score,
    plan: Plan,
    faults: Faults,
    /// Whether it has a fault that no choice of passes removes.
    is_hopeless: bool,
}

/// `views` are those of `input`, which the driver finds as `before` says. If the input will not do with the
/// ported maps, and no rewrite verifies, the error says why.
pub(super) fn search(
    input: &Program,
    views: &[Verified<'_>],
    before: &Assessment,
    terms: Terms<'_>,
) -> Result<Found, String> {
    let mut unchanged = Emitted::unchanged(input);
    unchanged.program.maps.clone_from(&terms.porting.maps.0);
    let may_stay = !terms.porting.concerns(input);
    let may_grow = views.iter().any(|view| view.speed != Speed::default());
    let score_to_beat = match may_stay && !may_grow {
        true if unchanged.program.maps == input.maps => Score::of(before),
        true => Score::of(&assess(&unchanged.program, terms.profile)),
        false => None,
    };

    let mut candidates = Vec::new();
    let best_with = |view| {
        Some((
            view,
            Search { view, terms, best: None, spent: 0, tried: Vec::new(), candidates: &mut candidates }
                .run(before)?,
        ))
    };
    let best = views.iter().filter_map(best_with).min_by_key(|(_, best)| best.score);
    let stages =
        best.as_ref().filter(|_| terms.options.keep_ir).map(|(view, best)| stages(view, best, terms.porting));
    let is_better = |best: &Best| score_to_beat.is_none_or(|score| best.score < score);
    let emitted = best.map(|(_, best)| best).filter(is_better).map(|best| best.emitted);
    match emitted.or(may_stay.then_some(unchanged)) {
        Some(emitted) => Ok(Found { emitted, candidates, stages: stages.unwrap_or_default() }),
        None => Err(candidates
            .into_iter()
            .next()
            .map_or_else(|| "it does not verify".to_owned(), |first| first.fate)),
    }
}

/// Makes the best result once more, and watches.
fn stages(input: &Verified<'_>, best: &Best, porting: &Porting) -> Vec<Stage> {
    let mut stages = Vec::<Stage>::new();
    let mut observe = |step, body: &Body| {
        let stage = Stage {
            function: input.program.function_at(body.start).name.clone(),
            step,
            ir: body.to_string(),
        };
        let earlier = stages.iter().rfind(|earlier| earlier.function == stage.function);
        if earlier.is_none_or(|earlier| earlier.ir != stage.ir) {
            stages.push(stage);
        }
    };
    let _ = Pipeline { input, porting, plan: best.plan, faults: &best.faults, observer: Some(&mut observe) }
        .compile();
    stages
}

struct Search<'a> {
    view: &'a Verified<'a>,
    terms: Terms<'a>,
    best: Option<Best>,
    /// How much of the [`BUDGET`] is gone.
    spent: usize,
    /// The code of each candidate that was assessed.
    tried: Vec<Code>,
    candidates: &'a mut Vec<Candidate>,
}

impl Search<'_> {
    fn run(mut self, before: &Assessment) -> Option<Best> {
        self.attempt(Plan::USUAL);
        if self.best.as_ref().is_none_or(|best| {
            best.score.rules > 0 || Score::of(before).is_some_and(|input| best.score > input)
        }) {
            self.attempt(Plan::CAUTIOUS);
        }
        if self.best.as_ref().is_some_and(|best| best.is_hopeless) {
            return self.best;
        }
        if !self.fits() {
            self.attempt(Plan::USUAL.with(Pass::Reroll));
        }
        self.spent = 0;
        for pass in Pass::uncertain().filter(|&pass| may_matter(pass, self.view.program, before)) {
            let (plan, allowance) =
                self.best.as_ref().map_or((Plan::USUAL, BUDGET_WITHOUT_RESULT), |best| (best.plan, BUDGET));
            let is_spent = self.spent >= allowance || self.cost_of_compiling() > BUDGET_WITHOUT_RESULT;
            if is_spent || (self.terms.goal == Goal::Fixed && self.fits()) {
                break;
            }
            if !self.terms.options.without.contains(&pass) {
                self.attempt(plan.toggled(pass));
            }
        }
        self.best
    }

    fn cost_of_compiling(&self) -> usize {
        STEPS_PER_SLOT * self.view.program.code.len()
    }

    fn fits(&self) -> bool {
        self.best.as_ref().is_some_and(|best| best.score.words as usize <= self.terms.profile.code_store)
    }

    fn attempt(&mut self, plan: Plan) {
        let plan = plan.without(self.terms.options.without.iter().copied());
        let mut faults = self.best.as_ref().map(|best| best.faults.clone()).unwrap_or_default();
        for _ in 0..MAX_ROUNDS {
            let known_faults = faults.len();
            let fate = self.round(plan, &mut faults).unwrap_or_else(|failure| failure);
            self.candidates.push(Candidate { plan, fate });
            if faults.len() == known_faults {
                return;
            }
        }
    }

    /// Makes one candidate, adds its faults, and describes its fate.
    fn round(&mut self, plan: Plan, faults: &mut Faults) -> Result<String, String> {
        self.spent += self.cost_of_compiling();
        let pipeline =
            Pipeline { input: self.view, porting: self.terms.porting, plan, faults, observer: None };
        let emitted = pipeline.compile().map_err(|stuck| format!("gave up: {stuck}"))?;
        if self.tried.contains(&emitted.program.code) {
            return Ok("the same code as an earlier candidate".to_owned());
        }
        self.tried.push(emitted.program.code.clone());
        let assessment = assess(&emitted.program, self.terms.profile);
        self.spent += assessment.steps as usize;
        let refused = |kernel: &str, refusal: &Refusal| {
            let line = emitted.program.line_at(refusal.slot).map(|at| format!(" ({}:{})", at.file, at.line));
            format!("{kernel} would refuse it: {refusal}{}", line.unwrap_or_default())
        };
        let Some(score) = Score::of(&assessment) else {
            return Err(assessment.refusal.iter().map(|refusal| refused("Linux 6.12", refusal)).collect());
        };

        let broken = String::from_iter(
            rules_broken_by_code(&assessment).iter().map(|rule| format!(", {}", rule.code())),
        );
        let mut fate = format!("{} words{broken}", score.words);
        let earlier_faults = faults.clone();
        for finding in assessment.findings.iter().filter(|finding| finding.rule != Rule::CodeStore) {
            faults.add(finding.slot.map_or(Slot(0), |slot| emitted.origins[slot.index()]), finding.rule);
        }
        if self.best.as_ref().is_none_or(|best| score < best.score) {
            if let Some(refusal) = self.refusal_by_new_kernels(&emitted.program) {
                return Err(format!("{fate}; {}", refused("the newest Linux", &refusal)));
            }
            let is_hopeless =
                rules_broken_by_code(&assessment).iter().any(|rule| BEYOND_PASSES.contains(rule));
            self.best = Some(Best { emitted, score, plan, faults: earlier_faults, is_hopeless });
            fate += "; the best so far";
        }
        Ok(fate)
    }

    /// The driver's model has verified it as Linux 6.12 does, but the object may meet a newer kernel.
    fn refusal_by_new_kernels(&self, program: &Program) -> Option<Refusal> {
        let options = verifier::Options::for_kernel(Kernel::Latest);
        verify(program, &options).err().filter(|_| verify(self.view.program, &options).is_ok())
    }
}

/// Whether a pass may make a difference to a program in which the driver finds these faults.
fn may_matter(pass: Pass, program: &Program, before: &Assessment) -> bool {
    match pass {
        Pass::InlineAll | Pass::InlineSingle => program.functions.len() > 1,
        Pass::PinIndices => before.findings.iter().any(|finding| FIXED_BY_CASES.contains(&finding.rule)),
        Pass::SeparateKeys => !program.maps.is_empty(),
        _ => true,
    }
}
