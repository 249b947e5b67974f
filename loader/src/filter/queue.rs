//! The changes that are still to be sent to a filter.
//!
//! The queue is always the difference between what the device has been sent and what is wanted now. A rule is in it
//! at most once: a newer wish for the rule cancels the older. However often the wish changes, the queue therefore
//! never holds more than one set of rules to remove and one to add, and a rule that stays wanted is never touched.

use std::cmp::{Ordering, Reverse};
use std::fmt;

use rustc_hash::FxHashMap;

use super::{Rule, Rules, Table};

/// What is done with a rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    /// It is lifted.
    Remove,
    /// It comes into force.
    Add,
}

/// One update. It is displayed as a line of a diff, such as `+ port udp/1900`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change {
    /// What is done.
    pub action: Action,
    /// The rule that it is done with.
    pub rule: Rule,
}

impl Change {
    /// Changes are sent in the order of this. Within a map removals come first, so that it cannot overflow on the way.
    fn kind(&self) -> (Table, Action) {
        (self.rule.table(), self.action)
    }
}

/// By kind, and then by rule.
impl Ord for Change {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.kind(), &self.rule).cmp(&(other.kind(), &other.rule))
    }
}

impl PartialOrd for Change {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", if self.action == Action::Add { '+' } else { '-' }, self.rule)
    }
}

/// The changes that are still to be sent.
#[derive(Clone, Debug, Default)]
pub struct Queue {
    /// By kind, with the next to be sent at the end.
    changes: Vec<Change>,
}

impl Queue {
    /// The changes that turn `installed` into `wanted`.
    pub fn between(installed: &Rules, wanted: &Rules) -> Self {
        let mut queue = Self::default();
        queue.redirect(installed, wanted);
        queue
    }

    /// Makes a queue that led to `old` lead to `new`.
    pub fn redirect(&mut self, old: &Rules, new: &Rules) {
        // A rule that was waiting and changes again has changed back.
        let mut waiting: FxHashMap<Rule, Change> =
            self.changes.drain(..).map(|change| (change.rule, change)).collect();
        self.changes.reserve(old.len().abs_diff(new.len()));
        self.changes.extend(
            difference(old, new)
                .filter(|change| waiting.is_empty() || waiting.remove(&change.rule).is_none()),
        );
        self.changes.extend(waiting.into_values());
        self.changes.sort_unstable_by_key(|change| Reverse(change.kind()));
    }

    /// The changes, in the order of sending.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Change> {
        self.changes.iter().rev()
    }

    /// Whether the device has everything.
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    /// Takes up to `limit` changes from the front that do the same to the same map.
    pub(super) fn take_alike(&mut self, limit: usize) -> Vec<Change> {
        let first = self.changes.last().map(Change::kind);
        let count = self.iter().take(limit).take_while(|change| Some(change.kind()) == first).count();
        self.changes.split_off(self.changes.len() - count)
    }
}

fn difference<'a>(from: &'a Rules, to: &'a Rules) -> impl Iterator<Item = Change> {
    let removals = from.without(to).map(|rule| Change { action: Action::Remove, rule });
    removals.chain(to.without(from).map(|rule| Change { action: Action::Add, rule }))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::net::Ipv4Addr;

    use super::*;

    const CAPACITY: usize = 40;

    fn address(number: u32) -> Rule {
        Rule::Address(Ipv4Addr::from(number).into())
    }

    /// The wish changes far faster than a device that takes three updates at a time.
    #[test]
    fn a_slow_device_ends_with_the_last_wish_and_never_loses_a_lasting_rule() {
        let mut random = fastrand::Rng::with_seed(7);
        let lasting = address(u32::MAX);
        let (mut wanted, mut device, mut queue) =
            (Rules::default(), BTreeSet::from([lasting]), Queue::default());
        wanted.insert(lasting).unwrap();
        let send = |queue: &mut Queue, device: &mut BTreeSet<Rule>| {
            for Change { action, rule } in queue.take_alike(3) {
                let was_needed =
                    if action == Action::Add { device.insert(rule) } else { device.remove(&rule) };
                assert!(was_needed && device.contains(&lasting) && device.len() <= CAPACITY);
            }
        };
        for _ in 0..2000 {
            let mut next = Rules::default();
            for rule in (1..CAPACITY).map(|_| address(random.u32(..100))).chain([lasting]) {
                next.insert(rule).unwrap();
            }
            queue.redirect(&wanted, &next);
            wanted = next;
            assert!(queue.iter().len() <= 2 * CAPACITY);
            for _ in 0..random.usize(..12) {
                send(&mut queue, &mut device);
            }
        }
        while !queue.is_empty() {
            send(&mut queue, &mut device);
        }
        assert_eq!(device, wanted.without(&Rules::default()).collect());
    }
}
