//! The graph itself: edges in both directions, and reverse postorder.

use std::sync::OnceLock;

use crate::cycles::Components;
use crate::dominators::Tree;
use crate::lists::Lists;
use crate::loops::Nests;

/// A typed index of a block or an instruction. A graph's nodes are numbered from 0.
pub trait Node: Copy + Eq {
    /// The node with this number.
    fn from_index(index: usize) -> Self;
    /// The node's number.
    fn to_index(self) -> usize;
}

impl Node for usize {
    fn from_index(index: usize) -> Self {
        index
    }

    fn to_index(self) -> usize {
        self
    }
}

const UNREACHABLE: u32 = u32::MAX;

/// A control-flow graph, and what is known about it.
///
/// A node that no root reaches, or that the IR gained later, has no predecessors, is nobody's predecessor,
/// and is in no order, loop or dominance relation.
pub struct Flow<N> {
    successors: Lists<N>,
    predecessors: Lists<N>,
    order: Vec<N>,
    ranks: Vec<u32>,
    pub(crate) roots: Vec<N>,
    /// The order in which the depth-first search found the nodes, each with the node that it came from.
    pub(crate) discoveries: Vec<(N, Option<N>)>,
    pub(crate) tree: OnceLock<Tree<N>>,
    pub(crate) nests: OnceLock<Nests<N>>,
    pub(crate) components: OnceLock<Components<N>>,
}

impl<N: Node> Flow<N> {
    /// Takes the successors of node 0, which is the entry, then those of node 1, and so on.
    ///
    /// # Panics
    /// If there is no node, or a successor is not a node.
    pub fn new(successors: impl IntoIterator<Item = impl IntoIterator<Item = N>>) -> Self {
        Self::with_roots([N::from_index(0)], successors)
    }

    /// The same for a graph that is entered at each of `roots`.
    pub fn with_roots(
        roots: impl IntoIterator<Item = N>,
        successors: impl IntoIterator<Item = impl IntoIterator<Item = N>>,
    ) -> Self {
        let (roots, successors): (Vec<N>, _) = (roots.into_iter().collect(), Lists::new(successors));
        let DepthFirst { discoveries, postorder: mut order } = DepthFirst::search(&roots, &successors);
        order.reverse();
        let mut ranks = vec![UNREACHABLE; successors.len()];
        for (node, rank) in order.iter().zip(0..) {
            ranks[node.to_index()] = rank;
        }
        let edges_from =
            |&from: &N| successors.get(from.to_index()).iter().map(move |to| (to.to_index(), from));
        let predecessors = Lists::group(successors.len(), order.iter().flat_map(edges_from));
        let (tree, nests, components) = Default::default();
        Self { successors, predecessors, order, ranks, roots, discoveries, tree, nests, components }
    }

    /// How many nodes there are, reachable or not.
    pub fn node_count(&self) -> usize {
        self.successors.len()
    }

    /// The reachable nodes in reverse postorder: only an edge that closes a cycle leads to an earlier one.
    pub fn order(&self) -> &[N] {
        &self.order
    }

    /// The node's position in [`Self::order`], or `u32::MAX` if it is unreachable.
    pub fn rank(&self, node: N) -> u32 {
        self.ranks.get(node.to_index()).copied().unwrap_or(UNREACHABLE)
    }

    /// Whether a path leads to the node from a root.
    pub fn is_reachable(&self, node: N) -> bool {
        self.rank(node) != UNREACHABLE
    }

    /// The node's successors, as they were given.
    pub fn successors(&self, node: N) -> &[N] {
        self.successors.get(node.to_index())
    }

    /// The node's reachable predecessors, once for each edge, in reverse postorder.
    pub fn predecessors(&self, node: N) -> &[N] {
        self.predecessors.get(node.to_index())
    }

    /// The node's predecessor, if exactly one edge leads here.
    pub fn only_predecessor(&self, node: N) -> Option<N> {
        if let [only] = *self.predecessors(node) { Some(only) } else { None }
    }

    /// An estimate of how often an edge is taken, from how often nodes run, where that is known.
    pub fn edge_count(&self, from: N, to: N, runs: impl Fn(N) -> Option<u64>) -> u64 {
        let is_elsewhere = |&&other: &&N| other != to && self.only_predecessor(other).is_some();
        let elsewhere =
            self.successors(from).iter().filter(is_elsewhere).filter_map(|&other| runs(other)).sum();
        runs(from).unwrap_or(0).saturating_sub(elsewhere).min(runs(to).unwrap_or(u64::MAX))
    }

    /// Whether an edge between these nodes is a retreating edge, which closes a cycle.
    pub fn goes_back(&self, from: N, to: N) -> bool {
        self.rank(to) <= self.rank(from)
    }

    /// Whether a retreating edge leads here. Every cycle has such a node.
    pub fn is_cycle_entry(&self, node: N) -> bool {
        self.predecessors(node).last().is_some_and(|&latest| self.goes_back(latest, node))
    }

    /// Whether any node can run twice.
    pub fn has_cycle(&self) -> bool {
        self.order.iter().any(|&node| self.is_cycle_entry(node))
    }
}

struct DepthFirst<N> {
    discoveries: Vec<(N, Option<N>)>,
    postorder: Vec<N>,
}

impl<N: Node> DepthFirst<N> {
    fn search(roots: &[N], successors: &Lists<N>) -> Self {
        let count = successors.len();
        let mut found = Self { discoveries: Vec::with_capacity(count), postorder: Vec::with_capacity(count) };
        let mut is_seen = vec![false; count];
        // The last root is searched first, so that the first one leads the reverse postorder.
        let roots: Vec<N> = roots.iter().rev().copied().collect();
        let mut path = vec![(None, roots.iter())];
        while let Some((node, unvisited)) = path.last_mut() {
            match unvisited.next() {
                Some(&next) if std::mem::replace(&mut is_seen[next.to_index()], true) => {}
                Some(&next) => {
                    found.discoveries.push((next, *node));
                    path.push((Some(next), successors.get(next.to_index()).iter()));
                }
                None => {
                    found.postorder.extend(*node);
                    path.pop();
                }
            }
        }
        found
    }
}
