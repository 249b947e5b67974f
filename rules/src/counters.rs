//! Which counter each rule adds to.
//!
//! A rule keeps its counter for as long as it stays, wherever it moves, so a change of rules copies no count. An odd
//! counter drops its packets and an even one passes them, so the totals need no knowledge of the rules.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use crate::layout::{BLOCK_COUNTERS, MALFORMED};
use crate::policy::{Action, Policy};

/// Why a packet is dropped, other than by a rule or the default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// `[block]` has its source.
    Address,
    /// `[block]` has its destination port.
    Port,
    /// Its payload has the signature of `[block]`.
    Signature,
    /// Its headers cannot be followed.
    Malformed,
}

impl Reason {
    const ALL: [Self; 4] = [Self::Address, Self::Port, Self::Signature, Self::Malformed];

    /// The reason that a counter stands for, unless it is one for rules.
    pub fn of(counter: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|reason| reason.counter() == counter)
    }

    /// The name of its counter, such as `drop_address`.
    pub fn name(self) -> &'static str {
        ["drop_address", "drop_port", "drop_signature", "drop_malformed"][self as usize]
    }

    pub(crate) fn counter(self) -> u32 {
        BLOCK_COUNTERS.get(self as usize).copied().unwrap_or(MALFORMED)
    }
}

/// The number of each rule's counter in order, and last the default's.
///
/// The map has two entries for each counter: at twice its number, and for web traffic at the index after that.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters(Vec<u32>);

impl Counters {
    /// For a filter that had no rules before.
    pub fn new(policy: &Policy) -> Self {
        Self::allocate(policy, &[], |_| None)
    }

    /// For `new`, which replaces the rules `old` that have these counters. A new rule gets one that `old` does not
    /// use, since packets add to those until the switch.
    pub fn carry_over(&self, old: &Policy, new: &Policy) -> Self {
        let predecessors = new.predecessors_in(old);
        Self::allocate(new, &self.0, |index| match predecessors.get(index) {
            Some(predecessor) => self.0.get((*predecessor)?).copied(),
            None => self.0.last().copied(),
        })
    }

    fn allocate(policy: &Policy, busy: &[u32], inherited: impl Fn(usize) -> Option<u32>) -> Self {
        let busy: HashSet<_> = busy.iter().collect();
        let mut free =
            [1, 2].map(|step| (MALFORMED + step..).step_by(2).filter(|counter| !busy.contains(counter)));
        let mut counter = |index, action: Action| {
            let kept = inherited(index).filter(|&counter| Self::action(counter) == action);
            kept.or_else(|| free[action as usize].next()).expect("there is no end of free counters")
        };
        // The default goes first, since a small number is a shorter constant in the program.
        let default = counter(policy.rules.len(), policy.default);
        let rules = policy.rules.iter().enumerate().map(|(index, rule)| counter(index, rule.action));
        Self(rules.chain([default]).collect())
    }

    /// Each rule's, and last the default's.
    pub fn numbers(&self) -> &[u32] {
        &self.0
    }

    /// What is done with the packets of a counter.
    pub fn action(counter: u32) -> Action {
        if counter % 2 == 1 { Action::Drop } else { Action::Pass }
    }

    /// How many entries the map needs.
    pub fn entries(&self) -> u32 {
        2 * (self.0.iter().fold(MALFORMED, |most, &counter| most.max(counter)) + 1)
    }
}
