//! Natural loops and their nesting.
//!
//! BPF allows cycles with several entries, which are no natural loops; see [`Flow::is_in_cycle`] for those.
//! Loops are found from the inside out, by walking back from each latch. A finished loop is stepped over
//! as one node, with a union-find.

use crate::{Flow, Node};

pub(crate) struct Nests<N>(Vec<Nest<N>>);

#[derive(Clone, Copy)]
struct Nest<N> {
    /// The header of the innermost loop that holds the node, which may be the node itself.
    innermost: Option<N>,
    /// For a header, the header of the next loop outward.
    outer: Option<N>,
    depth: u32,
}

impl<N: Node> Flow<N> {
    /// The headers of the natural loops that hold the node, innermost first.
    pub fn loops(&self, node: N) -> impl Iterator<Item = N> {
        let innermost = self.nest(node).and_then(|nest| nest.innermost);
        std::iter::successors(innermost, |&header| self.nest(header)?.outer)
    }

    /// How many natural loops hold the node.
    pub fn loop_depth(&self, node: N) -> u32 {
        self.nest(node).map_or(0, |nest| nest.depth)
    }

    /// The nodes of each natural loop that holds no other, in order, so that its header is the first.
    pub fn innermost_loops(&self) -> Vec<Vec<N>> {
        let mut members = vec![Vec::new(); self.node_count()];
        for &node in self.order() {
            self.loops(node).take(1).for_each(|header| members[header.to_index()].push(node));
        }
        for &node in self.order() {
            self.loops(node).skip(1).take(1).for_each(|outer| members[outer.to_index()].clear());
        }
        members.into_iter().filter(|members| !members.is_empty()).collect()
    }

    /// Whether every retreating edge to the node closes a natural loop.
    pub fn has_only_natural_loops(&self, node: N) -> bool {
        self.predecessors(node).iter().all(|&from| !self.goes_back(from, node) || self.dominates(node, from))
    }

    fn nest(&self, node: N) -> Option<&Nest<N>> {
        self.nests.get_or_init(|| Nests::find(self)).0.get(node.to_index())
    }
}

impl<N: Node> Nests<N> {
    fn find(flow: &Flow<N>) -> Self {
        let mut nests = vec![Nest { innermost: None, outer: None, depth: 0 }; flow.node_count()];
        let mut merged_into: Vec<N> = (0..flow.node_count()).map(N::from_index).collect();
        // Inner headers come later in the order, so they claim their nodes first.
        for &header in flow.order().iter().rev().filter(|&&node| flow.is_cycle_entry(node)) {
            let latches = flow.predecessors(header).iter().filter(|&&from| flow.dominates(header, from));
            let mut pending: Vec<N> = latches.copied().collect();
            if !pending.is_empty() {
                nests[header.to_index()].innermost = Some(header);
            }
            while let Some(node) = pending.pop() {
                let member = representative(&mut merged_into, node);
                if member == header {
                    continue;
                }
                let nest = &mut nests[member.to_index()];
                let is_inner_header = nest.innermost.is_some();
                *(if is_inner_header { &mut nest.outer } else { &mut nest.innermost }) = Some(header);
                merged_into[member.to_index()] = header;
                pending.extend(flow.predecessors(member));
            }
        }
        for &node in flow.order() {
            let Nest { innermost, outer, .. } = nests[node.to_index()];
            let depth_of = |header: Option<N>| header.map_or(0, |header| nests[header.to_index()].depth);
            let is_header = innermost == Some(node);
            nests[node.to_index()].depth = if is_header { depth_of(outer) + 1 } else { depth_of(innermost) };
        }
        Self(nests)
    }
}

/// The header of the outermost loop found so far around the node, or else the node.
fn representative<N: Node>(merged_into: &mut [N], mut node: N) -> N {
    while merged_into[node.to_index()] != node {
        let grandparent = merged_into[merged_into[node.to_index()].to_index()];
        merged_into[node.to_index()] = grandparent;
        node = grandparent;
    }
    node
}
