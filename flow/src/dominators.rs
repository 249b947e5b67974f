//! The dominator tree, by the method of Lengauer and Tarjan with path compression.
//!
//! Numbering the tree in preorder makes "does this dominate that?" one comparison. Each node also has one
//! long jump towards the root, placed as in a skew-binary list, so any ancestor is O(log n) steps away.

use crate::{Flow, Node};

pub(crate) struct Tree<N> {
    nodes: Vec<TreeNode<N>>,
    preorder: Vec<N>,
}

#[derive(Clone, Copy)]
struct TreeNode<N> {
    parent: Option<N>,
    /// An ancestor, or the node itself if it has none.
    jump: N,
    depth: u32,
    /// The subtree is `preorder[position..position + size]`. An unreachable node's is empty.
    position: u32,
    size: u32,
}

impl<N: Node> Flow<N> {
    /// The node's immediate dominator. A root has none, nor has a node that two roots reach apart.
    pub fn dominator(&self, node: N) -> Option<N> {
        self.tree().nodes.get(node.to_index())?.parent
    }

    /// Whether every path from a root to `below` passes `above`. A reachable node dominates itself.
    pub fn dominates(&self, above: N, below: N) -> bool {
        let nodes = &self.tree().nodes;
        match (nodes.get(above.to_index()), nodes.get(below.to_index())) {
            (Some(above), Some(below)) => {
                below.size > 0 && below.position.wrapping_sub(above.position) < above.size
            }
            _ => false,
        }
    }

    /// The nearest node that dominates both.
    pub fn common_dominator(&self, mut one: N, other: N) -> Option<N> {
        while !self.dominates(one, other) {
            let TreeNode { parent, jump, .. } = *self.tree().nodes.get(one.to_index())?;
            let overshoots = jump == one || self.dominates(jump, other);
            one = if overshoots { parent? } else { jump };
        }
        Some(one)
    }

    /// The reachable nodes in a preorder of the dominator tree, with siblings in reverse postorder.
    pub fn tree_order(&self) -> &[N] {
        &self.tree().preorder
    }

    fn tree(&self) -> &Tree<N> {
        self.tree.get_or_init(|| Tree::new(self.order(), &immediate_dominators(self)))
    }
}

impl<N: Node> Tree<N> {
    /// In `order`, a node comes after its parent.
    fn new(order: &[N], parents: &[Option<N>]) -> Self {
        let unnumbered = |(index, &parent)| TreeNode {
            parent,
            jump: N::from_index(index),
            depth: 0,
            position: 0,
            size: 0,
        };
        let mut tree =
            Self { nodes: parents.iter().enumerate().map(unnumbered).collect(), preorder: order.to_vec() };
        tree.measure_subtrees(order);
        tree.number_in_preorder(order);
        order.iter().for_each(|&node| tree.place_jump(node));
        tree
    }

    fn measure_subtrees(&mut self, order: &[N]) {
        for node in order.iter().rev().map(|node| node.to_index()) {
            self.nodes[node].size += 1;
            if let Some(parent) = self.nodes[node].parent {
                self.nodes[parent.to_index()].size += self.nodes[node].size;
            }
        }
    }

    fn number_in_preorder(&mut self, order: &[N]) {
        let (mut next_top, mut next_child) = (0, vec![0; self.nodes.len()]);
        for &node in order {
            let entry = &mut self.nodes[node.to_index()];
            let free = entry.parent.map_or(&mut next_top, |parent| &mut next_child[parent.to_index()]);
            entry.position = *free;
            *free += entry.size;
            next_child[node.to_index()] = entry.position + 1;
            self.preorder[entry.position as usize] = node;
        }
    }

    /// Two jumps of equal length above the parent are joined into one. Otherwise a new one starts.
    fn place_jump(&mut self, node: N) {
        let Some(parent) = self.nodes[node.to_index()].parent else { return };
        let above = self.nodes[parent.to_index()];
        let once = self.nodes[above.jump.to_index()];
        let twice = self.nodes[once.jump.to_index()];
        let are_equal = above.depth - once.depth == once.depth - twice.depth;
        let entry = &mut self.nodes[node.to_index()];
        entry.depth = above.depth + 1;
        entry.jump = if are_equal { once.jump } else { parent };
    }
}

/// Below, nodes go by the order in which the depth-first search found them, from 1. This number stands for
/// an imaginary node with an edge to each root.
const ABOVE_ROOTS: usize = 0;

fn immediate_dominators<N: Node>(flow: &Flow<N>) -> Vec<Option<N>> {
    let count = flow.discoveries.len() + 1;
    let node_of = |number: usize| flow.discoveries[number - 1].0;
    let mut numbers = vec![ABOVE_ROOTS; flow.node_count()];
    (1..count).for_each(|number| numbers[node_of(number).to_index()] = number);

    let mut forest = Forest::new(count);
    let mut is_root = vec![false; flow.node_count()];
    flow.roots.iter().for_each(|root| is_root[root.to_index()] = true);
    let mut dominators = vec![ABOVE_ROOTS; count];
    // For each node, a linked list of those whose semidominator it is.
    let (mut first_waiting, mut next_waiting) = (vec![None; count], vec![None; count]);
    for number in (1..count).rev() {
        let (node, parent) = flow.discoveries[number - 1];
        let parent = parent.map_or(ABOVE_ROOTS, |parent| numbers[parent.to_index()]);
        if is_root[node.to_index()] {
            forest.semi[number] = ABOVE_ROOTS;
        }
        for from in flow.predecessors(node) {
            let least = forest.least_on_path(numbers[from.to_index()]);
            forest.semi[number] = forest.semi[number].min(forest.semi[least]);
        }
        next_waiting[number] = first_waiting[forest.semi[number]].replace(number);
        forest.ancestors[number] = Some(parent);
        for waiting in std::iter::successors(first_waiting[parent].take(), |&at| next_waiting[at]) {
            let least = forest.least_on_path(waiting);
            dominators[waiting] = if forest.semi[least] < forest.semi[waiting] { least } else { parent };
        }
    }

    // Where the semidominator is not the answer, the entry names an earlier node with the same dominator.
    let mut parents = vec![None; flow.node_count()];
    for number in 1..count {
        if dominators[number] != forest.semi[number] {
            dominators[number] = dominators[dominators[number]];
        }
        parents[node_of(number).to_index()] =
            (dominators[number] != ABOVE_ROOTS).then(|| node_of(dominators[number]));
    }
    parents
}

/// The part of the search's spanning tree that has been processed.
struct Forest {
    semi: Vec<usize>,
    ancestors: Vec<Option<usize>>,
    /// The node with the least semidominator on the path that `ancestors` skips.
    least: Vec<usize>,
    path: Vec<(usize, usize)>,
}

impl Forest {
    fn new(count: usize) -> Self {
        Self {
            semi: (0..count).collect(),
            ancestors: vec![None; count],
            least: (0..count).collect(),
            path: Vec::new(),
        }
    }

    /// The node with the least semidominator from `start` up to, but without, the root of its tree.
    fn least_on_path(&mut self, start: usize) -> usize {
        let mut node = start;
        while let Some(above) = self.ancestors[node].filter(|&above| self.ancestors[above].is_some()) {
            self.path.push((node, above));
            node = above;
        }
        while let Some((node, above)) = self.path.pop() {
            if self.semi[self.least[above]] < self.semi[self.least[node]] {
                self.least[node] = self.least[above];
            }
            self.ancestors[node] = self.ancestors[above];
        }
        self.least[start]
    }
}
