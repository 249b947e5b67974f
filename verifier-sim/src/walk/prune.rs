//! Ends a path where an earlier one has already shown it to be safe, or where it can go round for ever.
//!
//! Which states are kept for comparison, and for how long, is a heuristic. It follows Linux's, since that
//! decides which programs stay within the step limit, and which values a driver gets to see.

use rustc_hash::FxHashMap;
use xdpfit_bpf::{Insn, Program, Slot};

use super::Walk;
use super::covers::{Tolerance, covers};
use super::history::CheckpointId;
use super::state::State;
use crate::paths::Recorder;
use crate::structure::{calls_back, iterates, jump_target};
use crate::{Refusal, Step};

/// The progress, in jumps and steps, that earns a new checkpoint.
const SPACING: (u32, u32) = (2, 8);
/// Inside a loop either of these is needed as well, since earlier iterations seldom cover later ones.
const SPACING_IN_LOOP: (u32, u32) = (20, 100);
/// A segment with more instructions to remember ends at the next chance.
const REMEMBERED_LIMIT: u32 = 40;
/// A state is dropped after this many failed comparisons for each one that succeeded, plus one.
const PATIENCE: u32 = 3;
/// The same at the start of an iteration of a loop that has yet to settle.
const PATIENCE_IN_LOOP: u32 = 64;

/// The role of an instruction in pruning.
#[derive(Clone, Copy, Default)]
pub(super) struct Point {
    /// States are compared and kept here.
    pub(super) compares: bool,
    /// A jump or a return can land here.
    pub(super) is_landing: bool,
    /// A loop starts here, and is to be summarized.
    pub(super) is_head: bool,
    /// A loop that the kernel bounds at run time begins each iteration here.
    iterates: bool,
}

impl Point {
    /// The role of every slot.
    pub(super) fn find_all(program: &Program, loop_heads: &[Slot]) -> Vec<Self> {
        let mut points = vec![Self::default(); program.code.len()];
        for (slot, insn) in program.code.iter() {
            let target = insn.target().or(jump_target(slot, insn));
            let here = &mut points[slot.index()];
            here.iterates = iterates(slot, insn);
            here.is_landing |= calls_back(insn);
            here.compares |= here.iterates || target.is_some() && insn.falls_through();
            let returns_to =
                matches!(insn, Insn::Call { .. } | Insn::CallHelper { .. } | Insn::LoadFunction { .. })
                    .then(|| slot.after(insn));
            for landing in target.into_iter().chain(returns_to) {
                points[landing.index()].make_landing();
            }
        }
        for head in loop_heads {
            points[head.index()].make_landing();
            points[head.index()].is_head = true;
        }
        points
    }

    fn make_landing(&mut self) {
        (self.compares, self.is_landing) = (true, true);
    }
}

/// A state that later ones are compared with.
struct Kept {
    checkpoint: CheckpointId,
    state: Box<State>,
    /// The step that began with it, if steps are recorded.
    step: Option<Step>,
    hits: u32,
    misses: u32,
}

#[derive(Default)]
pub(super) struct KeptStates {
    /// By instruction and innermost call site, oldest first.
    lists: FxHashMap<(Slot, Option<Slot>), Vec<Kept>>,
    /// The counts of jumps and steps at the last checkpoint of any path.
    progress: (u32, u32),
}

fn key(state: &State) -> (Slot, Option<Slot>) {
    (state.slot, state.frame().call_site)
}

impl Walk<'_> {
    /// Ends the path if a kept state covers it, and says so. Otherwise this state may be kept in turn.
    pub(super) fn try_prune(&mut self) -> Result<bool, Refusal> {
        let (state, history) = (&mut self.state, &mut self.history);
        let (jumps, steps) = (self.jumps - self.kept.progress.0, self.facts.steps - self.kept.progress.1);
        let Point { iterates, is_head, .. } = self.points[state.slot.index()];
        let starts_iteration = iterates || is_head;
        let forced = starts_iteration || state.segment.remembered > REMEMBERED_LIMIT;
        let mut keep = forced || jumps >= SPACING.0 && steps >= SPACING.1;
        let keep_in_loop = forced || jumps >= SPACING_IN_LOOP.0 || steps >= SPACING_IN_LOOP.1;

        let mut none = Vec::new();
        let list = self.kept.lists.get_mut(&key(state)).unwrap_or(&mut none);
        for index in (0..list.len()).rev() {
            let old = &mut list[index];
            let is_open = history.is_open(old.checkpoint);
            let has_iterated = old.state.iterations != state.iterations;
            let is_covered = if is_open {
                let is_same_run = state.run.is_some() && old.state.run == state.run;
                (iterates || is_same_run) && has_iterated && covers(&old.state, state, Tolerance::Narrower)
            } else if history.awaited_by(old.checkpoint).is_some() {
                covers(&old.state, state, Tolerance::Narrower)
            } else {
                covers(&old.state, state, Tolerance::Marked(&history[old.checkpoint]))
            };
            if is_covered {
                old.hits += 1;
                if let Some((recorder, step)) = self.recorder.as_mut().zip(old.step) {
                    recorder.join(state.last_step, step);
                }
                history.prune(state, old.checkpoint);
                return Ok(true);
            }
            if is_open && !has_iterated && covers(&old.state, state, Tolerance::Equal) {
                return Err(self.trails.infinite_loop(self.program, old.state.trail, state));
            }
            keep &= !is_open || keep_in_loop;
            old.misses += u32::from(keep);
            if old.misses
                > (old.hits + 1) * if is_open && starts_iteration { PATIENCE_IN_LOOP } else { PATIENCE }
            {
                list.remove(index);
            }
        }
        if keep {
            let checkpoint = history.checkpoint(state);
            let step = self.recorder.as_ref().map(Recorder::upcoming);
            let kept = Kept { checkpoint, state: state.clone(), step, hits: 0, misses: 0 };
            self.kept.lists.entry(key(state)).or_default().push(kept);
            self.kept.progress = (self.jumps, self.facts.steps);
        }
        Ok(false)
    }

    /// Forgets the numbers of `next` that changed since the last iteration at its instruction and have not
    /// mattered so far, in the hope that the iteration after is covered by this one.
    pub(super) fn widen(&self, next: &mut State) {
        let is_earlier_iteration = |old: &&Kept| {
            self.history.is_open(old.checkpoint)
                && old.state.iterations != next.iterations
                && old.state.frame().context == next.frame().context
        };
        let list = self.kept.lists.get(&key(next));
        let Some(old) = list.and_then(|list| list.iter().rev().find(is_earlier_iteration)) else { return };
        let changed = next.find(|location, cell| {
            let before = old.state.cell(location).and_then(|cell| cell.value.scalar());
            before.zip(cell.value.scalar()).is_some_and(|(before, now)| before != now)
                && !self.history[old.checkpoint].precise.contains(location)
        });
        let unknown = next.fresh(crate::Value::UNKNOWN);
        for location in changed {
            if let Some(cell) = next.cell_mut(location) {
                *cell = super::state::Cell { narrow_definition: cell.narrow_definition, ..unknown };
            }
        }
    }
}
