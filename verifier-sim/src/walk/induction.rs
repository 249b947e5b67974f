//! Verifies all the iterations of a counted loop at once.
//!
//! Linux 6.12 walks a loop an iteration at a time. That gives the same verdict as this does, only later, so the shortcut
//! is free to give up: whatever it refuses is walked again without it.
//!
//! A path that comes to the head of a loop begins a *run*, and each of its values is [tied](super::ties) to
//! itself. When the path is back at the head:
//!
//! 1. A value that has moved by a constant, the same as on every iteration before, is *stepping*: after `k` iterations
//!    it is its first value plus `k` strides.
//! 2. The bounds of a stepping number limit `k`. The limit is rounded up to a *threshold*, an iteration at which some
//!    comparison of the first iteration changes its outcome. Thresholds are guesses, and prove nothing.
//! 3. Each stepping value, and each that is tied to one, becomes the set of its values for every such `k`. Other
//!    numbers are widened.
//!
//! The path ends when an earlier iteration of its run covers it, ties included. Every way round then steps a counter
//! that stays within a limit, so the loop ends too.
//!
//! A path has one run at a time, so of nested loops only the innermost is summarized.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use xdpfit_bpf::{AluOp, Cond, Insn, Program, Slot, Width};
use xdpfit_flow::Flow;

use super::progress::Progress;
use super::state::{Cell, State};
use super::ties::Tie;
use super::{PENDING_LIMIT, Walk};
use crate::location::Location;
use crate::scalar::{Interval, View};
use crate::structure::{iterates, jump_target};
use crate::{Context, Scalar, Value};

/// Where the bounds of a number that changes in other ways are tried, short of their extremes.
const STOPS: [i64; 2] = [0, u32::MAX as i64];

/// One entry of a path into a loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct RunId(u32);

struct Run {
    head: (Context, Slot),
    first: Box<State>,
    /// The state that the latest iteration began with, unless that is the first.
    latest: Option<Box<State>>,
    /// The steps and the pending paths of the walk when the run began.
    began: (u32, usize),
    /// How many of each an iteration adds.
    cost: Option<(u32, usize)>,
    /// The iterations that were last charged to [`Runs::allowance`].
    charged: u32,
    strides: Vec<(Location, i32)>,
    tests: Vec<Test>,
}

/// A comparison `tied cond bound` in the first iteration of a run.
#[derive(PartialEq)]
struct Test {
    tie: Tie,
    cond: Cond,
    bound: Interval,
}

/// What a location holds when any later iteration begins.
struct Stepped {
    location: Location,
    value: Value,
    tie: Tie,
}

pub(super) struct Runs {
    runs: Vec<Run>,
    /// How many more steps the iterations that are skipped may stand for.
    allowance: u32,
}

impl Runs {
    pub(super) fn new(allowance: u32) -> Self {
        Self { runs: Vec::new(), allowance }
    }
}

/// The heads of the loops of `program`, or none if it has one that the kernel bounds at run time.
pub(super) fn loop_heads(program: &Program) -> Vec<Slot> {
    let jumps_back = |(slot, insn)| jump_target(slot, insn).is_some_and(|target| target <= slot);
    if !program.code.iter().any(jumps_back) || program.code.iter().any(|(slot, insn)| iterates(slot, insn)) {
        return Vec::new();
    }
    let successors = |slot: Slot| {
        let ways =
            move |insn: Insn| [insn.falls_through().then(|| slot.after(insn)), jump_target(slot, insn)];
        program.code.get(slot).into_iter().flat_map(ways).flatten().map(Slot::index)
    };
    // Many backward jumps are no loops.
    let entries = program.functions.iter().map(|function| function.slots.start.index());
    let slots = (0..program.code.end().0).map(Slot);
    let flow = Flow::with_roots(entries, slots.clone().map(successors));
    slots.filter(|slot| flow.is_reachable(slot.index()) && flow.is_cycle_entry(slot.index())).collect()
}

impl Walk<'_> {
    /// Makes the path, which is at the head of a loop, stand for every later iteration too. If it is not coming
    /// round a counted loop, it leaves its run instead.
    pub(super) fn summarize_iterations(&mut self) {
        let here = (self.context(), self.state.slot);
        let run = self.state.run.filter(|run| self.runs.runs[run.0 as usize].head == here);
        if run.and_then(|run| self.next_iteration(run)).is_none() {
            self.state.run = None;
            self.state.update_cells(|_, cell| cell.tie.is_some(), |_, cell| cell.tie = None);
        }
    }

    pub(super) fn begin_run(&mut self) {
        let id = RunId(self.runs.runs.len() as u32);
        self.state.run = Some(id);
        self.state.update_cells(
            |_, cell| cell.value != Value::Uninit,
            |location, cell| cell.tie = Some(Tie::new(id, location, &cell.value)),
        );
        self.runs.runs.push(Run {
            head: (self.context(), self.state.slot),
            first: self.state.clone(),
            latest: None,
            began: (self.facts.steps, self.pending.len()),
            cost: None,
            charged: 0,
            strides: Vec::new(),
            tests: Vec::new(),
        });
    }

    fn next_iteration(&mut self, id: RunId) -> Option<()> {
        let (run, state) = (&mut self.runs.runs[id.0 as usize], &mut *self.state);
        let stepping = run.stepping(state);
        let limits = stepping.iter().filter_map(|&(location, stride)| {
            Some((run.iteration_limit(location, stride, state.cell(location)?.value.scalar()?)?, location))
        });
        let (iterations, counter) = limits.min()?;

        // A program that is near one of Linux's limits is left to the full walk, which knows on which side.
        let so_far = (self.facts.steps - run.began.0, self.pending.len().saturating_sub(run.began.1));
        let (steps, forks) = *run.cost.get_or_insert(so_far);
        let skipped = iterations.saturating_sub(run.charged).saturating_mul(steps);
        let has_room = run.began.1 + iterations as usize * forks <= PENDING_LIMIT * 7 / 8;
        let allowance = self.runs.allowance.checked_sub(skipped).filter(|_| has_room)?;

        let values = run.stepped_values(state, &stepping, (iterations, counter), &mut self.last_id)?;
        self.runs.allowance = allowance;
        run.charged = run.charged.max(iterations);

        let widened = |location, cell: &Cell| {
            let (old, new) = (run.latest.as_ref()?.cell(location)?.value.scalar()?, cell.value.scalar()?);
            (old != new).then(|| old.widen(new, &STOPS).reconciled().map_or(Value::UNKNOWN, Value::Scalar))
        };
        state.update_cells(
            |location, cell| cell.tie.is_some() || widened(location, cell).is_some(),
            |location, cell| {
                let stepped = values.iter().find(|stepped| stepped.location == location);
                cell.tie = stepped.map(|stepped| stepped.tie);
                if let Some(value) = stepped.map(|stepped| stepped.value).or_else(|| widened(location, cell))
                {
                    (cell.value, cell.link) = (value, None);
                }
            },
        );
        state.iterations += 1;
        run.latest = Some(Box::new(state.clone()));

        // The end of the loop depends on the counter, even if nothing else does.
        self.history.note_read(&self.state.segment, counter, Width::W32);
        let source = self.source_at(counter);
        self.history.note_precise(&self.state.segment, source);
        Some(())
    }

    /// Notes a comparison of two numbers, in case it ends a loop.
    pub(super) fn note_test(&mut self, width: Width, cond: Cond, left: &Cell, right: &Cell) {
        let Some(run) = self.state.run.map(|run| &mut self.runs.runs[run.0 as usize]) else { return };
        let view = View { size: width.size(), signed: cond.is_signed() || width == Width::W64 };
        for (tied, cond, other) in [(left, cond, right), (right, cond.swapped(), left)] {
            if let (Some(tie @ Tie { shift: 0, .. }), Some(other)) = (tied.tie, other.value.scalar()) {
                let test = Test { tie, cond, bound: other.bounds(view) };
                if run.latest.is_none() && !run.tests.contains(&test) {
                    run.tests.push(test);
                }
            }
        }
    }
}

impl Run {
    /// The values of `state` that have moved by their stride once more.
    fn stepping(&mut self, state: &State) -> SmallVec<[(Location, i32); 4]> {
        let mut stepping = SmallVec::new();
        state.for_each_cell(|location, cell| {
            let is_own = |tie: &Tie| tie.origin == location && tie.addend != 0 && tie.shift == 0;
            let Some(Tie { addend, .. }) = cell.tie.filter(is_own) else { return };
            if self.strides.iter().all(|&(known, _)| known != location) {
                self.strides.push((location, addend));
            }
            stepping.extend(self.strides.iter().copied().filter(|&known| known == (location, addend)));
        });
        stepping
    }

    /// What each value that is tied to a stepping one is after 1 to `iterations` iterations.
    fn stepped_values(
        &self,
        state: &State,
        stepping: &[(Location, i32)],
        (iterations, counter): (u32, Location),
        last_id: &mut u32,
    ) -> Option<Vec<Stepped>> {
        let (mut values, mut ids) = (Vec::new(), FxHashMap::default());
        for &(origin, stride) in stepping {
            let is_tied = |cell: &Cell| cell.tie.is_some_and(|tie| (tie.origin, tie.shift) == (origin, 0));
            for location in state.find(|_, cell| is_tied(cell)) {
                let Cell { value: now, tie, .. } = state.cell(location)?;
                let tie = tie.and_then(|tie| tie.moved(AluOp::Sub, stride.into()))?;
                let moved = Progress::new(stride, iterations, tie.addend)?;
                let value = match (&self.first.cell(origin)?.value, now) {
                    (Value::Scalar(first), _) if location == counter => Value::Scalar(
                        moved.of_number(first)?.within(View::S64, reached(first, stride, iterations))?,
                    ),
                    (Value::Scalar(first), _) => Value::Scalar(moved.of_number(first)?),
                    (Value::Pointer(first), Value::Pointer(now)) => {
                        let mut pointer = moved.of_pointer(first, now)?;
                        // Packet pointers that were related and take the same strides stay related.
                        if pointer.region.is_packet_data() {
                            pointer.id = *ids.entry((first.id, stride)).or_insert_with(|| {
                                *last_id += 1;
                                *last_id
                            });
                        }
                        Value::Pointer(pointer)
                    }
                    _ => return None,
                };
                values.push(Stepped { location, value, tie });
            }
        }
        Some(values)
    }

    /// The least threshold that the iterations so far cannot exceed, if the number at `location` is `now`.
    fn iteration_limit(&self, location: Location, stride: i32, now: &Scalar) -> Option<u32> {
        // A counter that falls is mirrored, so that it rises.
        let rising =
            |bounds: Interval| if stride > 0 { bounds } else { Interval::new(-bounds.max, -bounds.min) };
        let first = self.first.cell(location)?.value.scalar()?.bounds(View::S64);
        let first = rising(first.fitting(View::S32).or(first.fitting(View::U32))?).min;
        let step = i128::from(stride.unsigned_abs());
        let iterations = (rising(now.bounds(View::S64)).max - first) / step;
        let threshold = |test: &Test| {
            let distance = rising(test.bound.map(|bound| bound - i128::from(test.tie.addend))).max - first;
            match if stride > 0 { test.cond } else { test.cond.swapped() } {
                Cond::Eq | Cond::Ne => (distance % step == 0).then(|| distance / step),
                Cond::Lt | Cond::SLt | Cond::Ge | Cond::SGe => Some((distance + step - 1) / step),
                Cond::Le | Cond::SLe | Cond::Gt | Cond::SGt => Some(distance / step + 1),
                Cond::Set => None,
            }
        };
        let thresholds = self.tests.iter().filter(|test| test.tie.origin == location).filter_map(threshold);
        u32::try_from(thresholds.filter(|&threshold| threshold >= iterations.max(1)).min()?).ok()
    }
}

/// Where a counter that began in `first` can be, given that it has shown the iterations to be at most `iterations`.
fn reached(first: &Scalar, stride: i32, iterations: u32) -> Interval {
    let (first, everything) = (first.bounds(View::S64), View::S64.everything());
    let furthest = i128::from(stride) * (i128::from(iterations) + 1) - i128::from(stride.signum());
    match stride {
        0.. => Interval::new(everything.min, first.min + furthest),
        _ => Interval::new(first.max + furthest, everything.max),
    }
}
