//! How decisions are told apart: by their outcomes, and by the contexts that they occur in.

use std::hash::{BuildHasher, Hash};

use rustc_hash::{FxBuildHasher, FxHashMap};
use xdpfit_bpf::{Cond, Slot};

use super::expression::{Expr, Expressions, Op};

/// What a [`Decision`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Question {
    /// Is the branch taken?
    Branch,
    /// Does the helper find its entry, or its bytes in the packet?
    Finds,
    /// Is the table full?
    Full,
    /// Is this the index of a tail call?
    Callee(u32),
    /// Has a helper's loop at least so many iterations?
    Iterates(u32),
    /// Is the address what it was in this run? The bytes that later tests read depend on it.
    Address,
}

/// A point at which another run could go another way.
#[derive(Clone, Copy, Debug)]
pub(super) struct Decision {
    /// The instruction's number in the listing.
    pub(super) slot: Slot,
    pub(super) question: Question,
    pub(super) outcome: bool,
    /// `None` if it depends on no variable.
    pub(super) test: Option<Expr>,
    /// A hash of the calls that led here.
    pub(super) callers: u64,
}

/// What tells one occurrence of a decision from another.
#[derive(Clone, Copy, Hash)]
pub(super) enum Context {
    /// The calls that led to it, and roughly how often it has been met in this run.
    Calls,
    /// So many decisions before it, too.
    History(usize),
    /// Exactly how often it has been met.
    Iteration,
}

/// From the coarsest to the finest.
pub(super) const CONTEXTS: [Context; 6] = [
    Context::Calls,
    Context::History(1),
    Context::History(3),
    Context::Iteration,
    Context::History(8),
    Context::History(64),
];

/// One way that a decision can go.
pub(super) type Outcome = (Slot, Question, bool);

pub(super) fn outcome(decision: Decision) -> Outcome {
    (decision.slot, decision.question, decision.outcome)
}

pub(super) fn other_outcome(decision: Decision) -> Outcome {
    (decision.slot, decision.question, !decision.outcome)
}

/// Whether no closer operands give the same outcome. Only an ordering has a boundary to miss.
pub(super) fn is_at_boundary(expressions: &Expressions, decision: Decision) -> bool {
    let Some(Op::Test(width, cond, left, right)) = decision.test.map(|test| expressions[test].op) else {
        return true;
    };
    let (left, right) = (expressions[left].value, expressions[right].value);
    let is_reversed_by = |step| cond.holds(width, left.wrapping_add_signed(step), right) != decision.outcome;
    matches!(cond, Cond::Eq | Cond::Ne | Cond::Set) || is_reversed_by(1) || is_reversed_by(-1)
}

/// A hash of each decision's context.
pub(super) fn contexts(decisions: &[Decision], context: Context) -> Vec<u64> {
    let mut times_met = FxHashMap::<Slot, u32>::default();
    // Sums of the hashes of the branches and lookups so far, so that a difference stands for the last few.
    let mut sums = vec![0u64];
    let context_of = |decision: &Decision| {
        let times = times_met.entry(decision.slot).or_default();
        *times += 1;
        let sum = sums[sums.len() - 1];
        let detail = match context {
            Context::Calls => times.ilog2().into(),
            Context::History(length) => sum.wrapping_sub(sums[sums.len().saturating_sub(length + 1)]),
            Context::Iteration => (*times).into(),
        };
        if decision.test.is_some() && decision.question != Question::Address {
            sums.push(sum.wrapping_add(hash(outcome(*decision))));
        }
        hash((context, decision.callers, detail))
    };
    decisions.iter().map(context_of).collect()
}

pub(super) fn hash(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}
