//! Makes up trials that reach all of a program, by concolic execution.
//!
//! A random packet would fail the first check of a header. So each run is traced, and where one of its
//! decisions has not yet gone the other way, the solver changes the bytes, the length, the entries or the
//! helpers' results behind it.
//!
//! Some code needs a combination of decisions, each of which has been seen alone: a VLAN tag and then UDP,
//! say. For as long as such code remains, the decisions that can lead to it are reversed again in more and
//! more exact contexts. Then each ordering is tried at its boundary, where an off-by-one would show, and
//! last the paths are repeated with other values, for the sake of the arithmetic along them.

use std::collections::{BTreeMap, VecDeque};

use fastrand::Rng;
use rustc_hash::{FxHashMap, FxHashSet};
use xdpfit_bpf::{Fault, Program};
use xdpfit_world::{Room, World};

use super::assignment::{Assignment, Variable};
use super::coverage::Coverage;
use super::decision::{
    CONTEXTS, Decision, Outcome, Question, contexts, hash, is_at_boundary, other_outcome, outcome,
};
use super::setting::Machine;
use super::solver::Solver;
use super::trace::{Trace, trace};
use super::trial::Trial;
use crate::options::Options;

/// The allowance, in steps of the interpreter and the solver. A count gives the same result on any machine.
const BUDGET: usize = 12_000_000;
/// How much of it may go by without an instruction being reached for the first time. The boundaries get as
/// much again.
const PATIENCE: usize = 1_000_000;
/// How much goes to further combinations of decisions, once every instruction has been reached.
const COMBINATIONS: usize = 200_000;
/// About as many steps as setting up a run takes time.
const STEPS_PER_RUN: usize = 200;
/// From how many runs one outcome of a decision is sought, before contexts are told apart.
const TRIES: u32 = 4;
/// After how many failures of the solver in a row an outcome counts as impossible.
const FAILURES: u32 = 24;
/// How many times in all the paths that were found are repeated with other values.
const VARIATIONS: usize = 96;
/// Past this number, a trial is kept only if it gives a decision a new outcome.
const MOST_TRIALS: usize = 400;

#[derive(Default)]
struct Progress {
    is_seen: bool,
    /// Whether it has been seen with the closest operands that give it.
    is_seen_at_boundary: bool,
    tries: u32,
    tries_at_boundary: u32,
    failures: u32,
}

/// What [`explore`] made up.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Exploration {
    /// The trials. The program runs each to its end.
    pub trials: Vec<Trial>,
    /// What stopped the first run that the interpreter could not finish.
    pub fault: Option<Fault>,
}

/// Makes up packets and entries that reach as much of `program` as can be found, always the same ones.
///
/// There are no trials if the program's maps do not fit in memory.
pub fn explore(program: &Program, room: Room) -> Exploration {
    explore_beyond(Coverage::new(program), Machine::new(room, &Options::default()))
}

/// The same, but contexts are searched only for what `coverage` lacks.
pub(super) fn explore_beyond(coverage: Coverage<'_>, machine: Machine) -> Exploration {
    let Ok(world) = machine.world(coverage.listing.first()) else { return Exploration::default() };
    let mut explorer = Explorer {
        world,
        rng: Rng::with_seed(0),
        coverage,
        progress: FxHashMap::default(),
        contexts_met: FxHashSet::default(),
        to_run: VecDeque::new(),
        to_revisit: Default::default(),
        kept: Vec::new(),
        found: Exploration::default(),
        spent: 0,
        deadline: PATIENCE,
    };
    explorer.search();
    explorer.seek_boundaries();
    explorer.vary();
    explorer.found
}

/// A run that can be repeated.
struct Path {
    assignment: Assignment,
    steps: usize,
}

struct Explorer<'a> {
    world: World,
    rng: Rng,
    coverage: Coverage<'a>,
    progress: FxHashMap<Outcome, Progress>,
    /// Hashes of the outcomes that were seen or sought, each in a context.
    contexts_met: FxHashSet<u64>,
    /// The solutions that are yet to be run, each with the outcome that it was first to seek, if any.
    to_run: VecDeque<(Assignment, Option<Outcome>)>,
    /// For each of the [`CONTEXTS`], the runs whose decisions are yet to be reversed in it.
    to_revisit: [VecDeque<Assignment>; CONTEXTS.len()],
    /// The runs that found a new outcome.
    kept: Vec<Path>,
    found: Exploration,
    spent: usize,
    deadline: usize,
}

impl Explorer<'_> {
    fn search(&mut self) {
        self.to_run.extend((0..4).map(|seed| (Assignment { seed, fixed: BTreeMap::new() }, None)));
        self.run_queued();
        while self.has_time() {
            if self.coverage.is_complete() {
                self.deadline = self.deadline.min(self.spent + COMBINATIONS);
            }
            let Some(level) = self.to_revisit.iter().position(|runs| !runs.is_empty()) else { break };
            self.revisit(level);
            self.run_queued();
        }
        self.to_run.clear();
    }

    fn seek_boundaries(&mut self) {
        self.deadline = self.spent + PATIENCE;
        let mut next = 0;
        while let Some(assignment) =
            self.kept.get(next).filter(|_| self.has_time()).map(|path| path.assignment.clone())
        {
            let trace = self.trace(&assignment);
            self.reverse_where(&trace, true, |explorer, index| {
                let progress = explorer.progress.entry(other_outcome(trace.decisions[index])).or_default();
                progress.is_seen
                    && !progress.is_seen_at_boundary
                    && take_try(&mut progress.tries_at_boundary, 2)
            });
            self.run_queued();
            next += 1;
        }
    }

    /// Repeats the paths that were found with other values, the longer ones more often.
    fn vary(&mut self) {
        self.deadline = self.spent + PATIENCE;
        for _ in 0..VARIATIONS {
            let candidates = [(); 3].map(|()| self.rng.usize(..self.kept.len()));
            let longest = candidates.into_iter().max_by_key(|&index| self.kept[index].steps).unwrap_or(0);
            let mut trace = self.trace(&self.kept[longest].assignment.clone());
            trace = self.add_shuffled(&trace);
            self.add_boundary(trace);
            if !self.has_time() {
                break;
            }
        }
    }

    /// Adds a trial on the same path as `trace`, or on one that differs in which addresses it reads.
    fn add_shuffled(&mut self, trace: &Trace) -> Trace {
        let moves_addresses = self.rng.bool();
        let is_dispensable = |decision: &&Decision| moves_addresses && decision.question == Question::Address;
        let dispensable = trace.decisions.iter().filter(is_dispensable).filter_map(|decision| decision.test);
        let mut solver = Solver::new(&trace.expressions, self.rng.fork());
        let fixed = solver.shuffle(&dispensable.collect());
        self.spent += solver.work;
        self.add_trial(fixed)
    }

    /// Adds a trial on each side of the boundary of one of the last orderings in `trace`.
    fn add_boundary(&mut self, mut trace: Trace) {
        let orderings = trace
            .decisions
            .iter()
            .enumerate()
            .filter(|(_, decision)| !is_at_boundary(&trace.expressions, **decision));
        let orderings = Vec::from_iter(orderings.map(|(index, _)| index));
        let Some(index) = self.rng.choice(&orderings).max(self.rng.choice(&orderings)).copied() else {
            return;
        };
        for _ in 0..2 {
            let Some(test) = trace.decisions.get(index).and_then(|decision| decision.test) else { return };
            let mut solver = Solver::new(&trace.expressions, self.rng.fork());
            let solution = solver.reverse(test, true);
            self.spent += solver.work;
            let Some(solution) = solution else { return };
            let mut fixed = trace.expressions.tested_variables();
            fixed.extend(solution.changes);
            trace = self.add_trial(fixed);
        }
    }

    fn add_trial(&mut self, fixed: BTreeMap<Variable, u64>) -> Trace {
        let seed = self.rng.u64(..);
        let trace = self.trace(&Assignment { seed, fixed });
        self.found.trials.extend(trace.fault.is_none().then(|| trace.trial.clone()));
        trace
    }

    fn has_time(&self) -> bool {
        self.spent < self.deadline
    }

    fn run_queued(&mut self) {
        while let Some((assignment, sought)) = self.to_run.pop_front().filter(|_| self.has_time()) {
            if !sought.is_some_and(|outcome| self.progress[&outcome].is_seen) {
                self.run(assignment);
            }
        }
    }

    fn trace(&mut self, assignment: &Assignment) -> Trace {
        let trace = trace(&self.coverage.listing, &mut self.world, assignment);
        self.spent += STEPS_PER_RUN + trace.steps;
        trace
    }

    fn run(&mut self, assignment: Assignment) {
        let trace = self.trace(&assignment);
        if self.coverage.add(&trace.slots) {
            self.deadline = self.deadline.max(BUDGET.min(self.spent + PATIENCE));
        }
        // The first run is kept even if the program takes no decisions.
        let has_new_outcome = self.note_outcomes(&trace) || self.kept.is_empty();
        let has_new_context = self.note_contexts(&trace);
        self.reverse_where(&trace, false, |explorer, index| {
            let decision = trace.decisions[index];
            let progress = explorer.progress.entry(other_outcome(decision)).or_default();
            decision.question != Question::Address
                && !progress.is_seen
                && take_try(&mut progress.tries, TRIES)
        });

        self.kept
            .extend(has_new_outcome.then(|| Path { assignment: assignment.clone(), steps: trace.steps }));
        self.to_revisit[0].extend((has_new_outcome || has_new_context).then_some(assignment));
        if let Some(fault) = trace.fault {
            self.found.fault.get_or_insert(fault);
        } else if has_new_outcome || has_new_context && self.found.trials.len() < MOST_TRIALS {
            self.found.trials.push(trace.trial);
        }
    }

    /// Takes a run that waits at `level`, and reverses each of its decisions that is new in that level's
    /// context and that can lead to unreached code, if there is any.
    fn revisit(&mut self, level: usize) {
        let Some(assignment) = self.to_revisit[level].pop_front() else { return };
        let trace = self.trace(&assignment);
        let contexts = contexts(&trace.decisions, CONTEXTS[level]);
        self.reverse_where(&trace, false, |explorer, index| {
            let decision = trace.decisions[index];
            let outcome = other_outcome(decision);
            explorer.progress.entry(outcome).or_default().failures < FAILURES
                && (explorer.coverage.is_complete()
                    || explorer.coverage.leads_to_unreached(
                        explorer.coverage.listing.successor(decision.slot, !decision.outcome),
                    ))
                && explorer.contexts_met.insert(hash((contexts[index], outcome)))
        });
        if let Some(finer) = self.to_revisit.get_mut(level + 1) {
            finer.push_back(assignment);
        }
    }

    /// Queues a run for each decision of `trace` that `is_wanted`, by its index, and that can be reversed.
    fn reverse_where(
        &mut self,
        trace: &Trace,
        at_boundary: bool,
        mut is_wanted: impl FnMut(&mut Self, usize) -> bool,
    ) {
        let mut prepared = None;
        for (index, &decision) in trace.decisions.iter().enumerate() {
            let Some(test) = decision.test.filter(|_| self.has_time() && is_wanted(self, index)) else {
                continue;
            };
            let (solver, path) = prepared.get_or_insert_with(|| {
                (Solver::new(&trace.expressions, self.rng.fork()), trace.expressions.tested_variables())
            });
            let solution = solver.reverse(test, at_boundary);
            self.spent += std::mem::take(&mut solver.work);

            let progress = self.progress.entry(other_outcome(decision)).or_default();
            let keeps_path = solution.as_ref().is_some_and(|solution| solution.keeps_path);
            progress.failures = if keeps_path { 0 } else { progress.failures + 1 };
            if let Some(solution) = solution.filter(|_| keeps_path || !progress.is_seen) {
                let mut fixed = path.clone();
                fixed.extend(solution.changes);
                self.spent += fixed.len();
                let assignment = Assignment { seed: self.rng.u64(..), fixed };
                // What lies deepest goes first: its run may meet the other outcomes on the way.
                self.to_run.push_front((assignment, (!progress.is_seen).then_some(other_outcome(decision))));
            }
        }
    }

    fn note_outcomes(&mut self, trace: &Trace) -> bool {
        let mut is_new = false;
        for &decision in &trace.decisions {
            let progress = self.progress.entry(outcome(decision)).or_default();
            let at_boundary = is_at_boundary(&trace.expressions, decision);
            is_new |= !progress.is_seen || at_boundary && !progress.is_seen_at_boundary;
            progress.is_seen = true;
            progress.is_seen_at_boundary |= at_boundary;
        }
        is_new
    }

    fn note_contexts(&mut self, trace: &Trace) -> bool {
        let known = self.contexts_met.len();
        for context in CONTEXTS {
            let met = contexts(&trace.decisions, context).into_iter().zip(&trace.decisions);
            self.contexts_met.extend(met.map(|(context, &decision)| hash((context, outcome(decision)))));
        }
        self.spent += trace.decisions.len();
        self.contexts_met.len() > known
    }
}

/// Counts one more try, unless there have been `most`.
fn take_try(tries: &mut u32, most: u32) -> bool {
    *tries += 1;
    *tries <= most
}
