//! The two ways to spread facts over a graph. The caller keeps the facts, in whatever form suits them.

use std::collections::BTreeSet;

use crate::{Flow, Node};

/// Which way facts travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From a node to its successors.
    Forward,
    /// From a node to its predecessors.
    Backward,
}

impl<N: Node> Flow<N> {
    /// Calls `enter` for the far end of each edge from `starts`, and goes on from there if it returns true.
    ///
    /// `enter` must remember where it has been, and return true at most once for a node. The search then
    /// costs only what it visits.
    pub fn search(
        &self,
        direction: Direction,
        starts: impl IntoIterator<Item = N>,
        mut enter: impl FnMut(N) -> bool,
    ) {
        let mut pending: Vec<N> = starts.into_iter().collect();
        while let Some(node) = pending.pop() {
            pending.extend(self.downstream(direction, node).iter().filter(|&&next| enter(next)));
        }
    }

    /// Solves a dataflow problem. `update` recomputes one node's facts from those of its neighbours, and
    /// says whether they changed.
    ///
    /// Each reachable node is updated once, and again whenever a neighbour upstream has changed. A cycle
    /// settles before anything downstream of it is visited, so a node outside cycles is updated only once.
    ///
    /// ```
    /// use xdpfit_flow::{Direction, Flow};
    ///
    /// let flow: Flow<usize> = Flow::new([vec![1, 3], vec![2], vec![1], vec![]]);
    /// let mut may_reach_2 = [false; 4];
    /// flow.fixpoint(Direction::Backward, |node| {
    ///     let now = node == 2 || flow.successors(node).iter().any(|&next| may_reach_2[next]);
    ///     std::mem::replace(&mut may_reach_2[node], now) != now
    /// });
    /// assert_eq!(may_reach_2, [true, true, true, false]);
    /// ```
    pub fn fixpoint(&self, direction: Direction, mut update: impl FnMut(N) -> bool) {
        let components = &self.components().members;
        for step in 0..components.len() {
            let members = components.get(direction.position(step, components.len()));
            match *members {
                [only] if !self.is_in_cycle(only) => _ = update(only),
                _ => self.settle(direction, members, &mut update),
            }
        }
    }

    /// Sweeps over the stale nodes of one component until there are none.
    fn settle(&self, direction: Direction, members: &[N], update: &mut impl FnMut(N) -> bool) {
        let count = self.order().len();
        let step_of = |&node: &N| direction.position(self.rank(node) as usize, count);
        let mut stale: BTreeSet<usize> = members.iter().map(step_of).collect();
        let mut step = 0;
        while let Some(&next) = stale.range(step..).next().or(stale.first()) {
            step = next;
            stale.remove(&step);
            let node = self.order()[direction.position(step, count)];
            if update(node) {
                let is_member = |&&other: &&N| self.component(other) == self.component(node);
                stale.extend(self.downstream(direction, node).iter().filter(is_member).map(step_of));
            }
        }
    }

    fn downstream(&self, direction: Direction, node: N) -> &[N] {
        match direction {
            Direction::Forward => self.successors(node),
            Direction::Backward => self.predecessors(node),
        }
    }
}

impl Direction {
    /// Where `step` steps in this direction lead, in a list of `count`.
    fn position(self, step: usize, count: usize) -> usize {
        match self {
            Self::Forward => step,
            Self::Backward => count - 1 - step,
        }
    }
}
