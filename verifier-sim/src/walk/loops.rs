//! Finds the loop to blame when the walk cannot finish.
//!
//! Compilers emit many backward jumps that are no loops, and a bounded loop may well sit inside the
//! unbounded one. So each path remembers the backward jumps that it took, and the culprit is the outermost
//! that this path took again and again.

use std::collections::BTreeMap;

use xdpfit_bpf::{Program, Slot};

use super::state::State;
use crate::refusal::Limit;
use crate::structure::jump_target;
use crate::{Cause, Reason, Refusal};

/// A loop that went round this often is blamed in preference to those inside it.
const MANY_TURNS: u32 = 64;
/// With fewer iterations than this, no loop is blamed.
const SOME_TURNS: u32 = 8;
/// If the walk is this many times as long as its last path, the number of paths is to blame, and not their length.
const MANY_PATHS: u32 = 10;

/// The backward jumps of one path: the position of the latest in [`Trails`], counted from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Trail(u32);

/// The backward jumps of all paths, each with the trail before it.
#[derive(Default)]
pub(super) struct Trails(Vec<(Slot, Trail)>);

impl Trails {
    /// Moves `state` from its jump to `target`.
    pub(super) fn jump(&mut self, state: &mut State, target: Slot) {
        if target <= state.slot {
            self.0.push((state.slot, state.trail));
            state.trail = Trail(self.0.len() as u32);
        }
        state.slot = target;
    }

    /// How often each jump occurs in `trail` after `since`.
    fn turns(&self, since: Trail, mut trail: Trail) -> BTreeMap<Slot, u32> {
        let mut turns = BTreeMap::new();
        while trail != since {
            let (jump, earlier) = self.0[trail.0 as usize - 1];
            *turns.entry(jump).or_default() += 1;
            trail = earlier;
        }
        turns
    }

    /// The refusal of a path that has come back unchanged to where its trail was `since`.
    pub(super) fn infinite_loop(&self, program: &Program, since: Trail, state: &State) -> Refusal {
        let outermost = self.turns(since, state.trail).into_keys().max_by_key(|&jump| span(program, jump));
        blame(program, outermost.unwrap_or(state.slot), Reason::InfiniteLoop)
    }

    /// The refusal of a path that a loop took to `limit`, if one did.
    pub(super) fn unbounded_loop(&self, program: &Program, state: &State, limit: Limit) -> Option<Refusal> {
        let rank = |&(jump, turns): &(Slot, u32)| (turns.min(MANY_TURNS), span(program, jump));
        let (jump, turns) = self.turns(Trail::default(), state.trail).into_iter().max_by_key(rank)?;
        (turns >= SOME_TURNS).then(|| blame(program, jump, Reason::UnboundedLoop { turns, limit }))
    }

    /// The refusal of a path that has reached `limit`, after `steps` of all paths together.
    pub(super) fn too_complex(&self, program: &Program, state: &State, limit: Limit, steps: u32) -> Refusal {
        match self.unbounded_loop(program, state, limit) {
            Some(
                mut refusal @ Refusal { reason: Reason::UnboundedLoop { turns, limit: Limit::Steps }, .. },
            ) if state.length < steps / MANY_PATHS => {
                refusal.reason = Reason::MultiplyingLoop { turns };
                refusal
            }
            refusal => refusal.unwrap_or_else(|| Refusal::new(state.slot, Reason::TooManyPaths(limit))),
        }
    }
}

fn loop_start(program: &Program, jump: Slot) -> Slot {
    jump_target(jump, program.code[jump]).map_or(jump, |target| target.min(jump))
}

fn span(program: &Program, jump: Slot) -> u32 {
    jump.0 - loop_start(program, jump).0
}

/// A refusal at the loop statement that `jump` belongs to. Compilers rotate loops, so that need not be the
/// line of the jump or of its target.
fn blame(program: &Program, jump: Slot, reason: Reason) -> Refusal {
    let start = loop_start(program, jump);
    let is_loop_statement = |&slot: &Slot| {
        let first_word = program.line_at(slot).and_then(|line| {
            line.text.split(|c: char| !c.is_alphanumeric() && c != '_').find(|word| !word.is_empty())
        });
        first_word.is_some_and(|word| ["for", "while", "do", "loop"].contains(&word))
    };
    let body = program.code.range(start..jump).map(|(slot, _)| slot);
    match [jump].into_iter().chain(body).find(is_loop_statement) {
        Some(statement) => Refusal::new(statement, reason),
        None => Refusal::new(jump, reason).because((start != jump).then_some((start, Cause::LoopStart))),
    }
}
