//! Order, dominators and loops of a control-flow graph, at any level of the compiler.
//!
//! Dominators are found by the iteration of Cooper, Harvey and Kennedy. BPF allows loops with several
//! entries, so "a later block jumps here" and "this block heads a natural loop" are kept apart.

use cranelift_entity::SecondaryMap;
use smallvec::SmallVec;

use crate::ir::{Block, ENTRY, table};

pub(crate) type Blocks = SmallVec<[Block; 2]>;

#[derive(Clone, Default)]
struct Place {
    /// Position in reverse postorder, if reachable.
    rank: Option<u32>,
    successors: Blocks,
    /// One entry for each edge, in reverse postorder.
    predecessors: Blocks,
    dominator: Option<Block>,
    /// Position in the dominator tree's preorder, and the size of the subtree there.
    tree_start: u32,
    tree_size: u32,
    /// The header of the innermost natural loop around the block, or that it heads.
    innermost_loop: Option<Block>,
    /// For a header, the header of the next loop outward.
    outer_loop: Option<Block>,
    loop_depth: u32,
}

pub(crate) struct Flow {
    order: Vec<Block>,
    tree_order: Vec<Block>,
    places: SecondaryMap<Block, Place>,
}

impl Flow {
    pub(crate) fn new(block_count: usize, successors: impl Fn(Block) -> Blocks) -> Self {
        let order = reverse_postorder(block_count, &successors);
        let mut places: SecondaryMap<Block, Place> = table(block_count);
        for (rank, &block) in order.iter().enumerate() {
            places[block].rank = Some(rank as u32);
            let successors = successors(block);
            successors.iter().for_each(|&successor| places[successor].predecessors.push(block));
            places[block].successors = successors;
        }
        let mut flow = Self { tree_order: order.clone(), order, places };
        flow.find_dominators();
        flow.number_tree();
        flow.find_loops();
        flow
    }

    /// The reachable blocks in reverse postorder.
    pub(crate) fn order(&self) -> &[Block] {
        &self.order
    }

    /// The same blocks in a preorder of the dominator tree, with siblings in reverse postorder.
    pub(crate) fn tree_order(&self) -> &[Block] {
        &self.tree_order
    }

    pub(crate) fn is_reachable(&self, block: Block) -> bool {
        self.places[block].rank.is_some()
    }

    pub(crate) fn rank(&self, block: Block) -> u32 {
        self.places[block].rank.unwrap_or(u32::MAX)
    }

    pub(crate) fn successors(&self, block: Block) -> impl Iterator<Item = Block> {
        self.places[block].successors.iter().copied()
    }

    pub(crate) fn predecessors(&self, block: Block) -> &[Block] {
        &self.places[block].predecessors
    }

    pub(crate) fn dominator(&self, block: Block) -> Option<Block> {
        self.places[block].dominator.filter(|_| block != ENTRY)
    }

    pub(crate) fn dominates(&self, above: Block, below: Block) -> bool {
        let above = &self.places[above];
        self.places[below].tree_start.wrapping_sub(above.tree_start) < above.tree_size
    }

    pub(crate) fn common_dominator(&self, mut a: Block, mut b: Block) -> Block {
        while a != b {
            let later = if self.rank(a) > self.rank(b) { &mut a } else { &mut b };
            *later = self.places[*later].dominator.unwrap_or(ENTRY);
        }
        a
    }

    /// Whether an edge leads here from this block itself or a later one. Every cycle has such a block.
    pub(crate) fn is_cycle_entry(&self, block: Block) -> bool {
        self.predecessors(block).last().is_some_and(|&last| self.rank(last) >= self.rank(block))
    }

    /// Whether every edge that comes back to the block closes a natural loop.
    pub(crate) fn has_only_natural_loops(&self, block: Block) -> bool {
        let mut predecessors = self.predecessors(block).iter();
        predecessors.all(|&from| self.rank(from) < self.rank(block) || self.dominates(block, from))
    }

    /// The headers of the natural loops that hold the block, innermost first.
    pub(crate) fn loops(&self, block: Block) -> impl Iterator<Item = Block> {
        std::iter::successors(self.places[block].innermost_loop, |&header| self.places[header].outer_loop)
    }

    pub(crate) fn loop_depth(&self, block: Block) -> u32 {
        self.places[block].loop_depth
    }

    fn find_dominators(&mut self) {
        self.places[ENTRY].dominator = Some(ENTRY);
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for &block in &self.order[1..] {
                // Latest first: the answer then only climbs, which keeps a shared exit block linear.
                let known = self.predecessors(block).iter().rev().copied();
                let known = known.filter(|&from| self.places[from].dominator.is_some());
                let dominator = known.reduce(|a, b| self.common_dominator(a, b));
                changed |= std::mem::replace(&mut self.places[block].dominator, dominator) != dominator;
            }
        }
    }

    fn number_tree(&mut self) {
        for &block in self.order.iter().rev() {
            self.places[block].tree_size += 1;
            if let Some(parent) = self.dominator(block) {
                self.places[parent].tree_size += self.places[block].tree_size;
            }
        }
        let mut next_child: SecondaryMap<Block, u32> = table(self.places.iter().len());
        for &block in &self.order {
            if let Some(parent) = self.dominator(block) {
                self.places[block].tree_start = next_child[parent];
                next_child[parent] += self.places[block].tree_size;
            }
            next_child[block] = self.places[block].tree_start + 1;
            self.tree_order[self.places[block].tree_start as usize] = block;
        }
    }

    fn find_loops(&mut self) {
        // Inner headers come later in the order, so they claim their blocks first.
        for &header in self.order.iter().rev() {
            let latches = self.predecessors(header).iter().filter(|&&from| self.dominates(header, from));
            let mut pending: Vec<Block> = latches.copied().collect();
            if !pending.is_empty() {
                self.places[header].innermost_loop = Some(header);
            }
            while let Some(block) = pending.pop() {
                let joined = match self.loops(block).last() {
                    Some(outermost) if outermost == header => continue,
                    Some(inner) => {
                        self.places[inner].outer_loop = Some(header);
                        inner
                    }
                    None => {
                        self.places[block].innermost_loop = Some(header);
                        block
                    }
                };
                pending.extend(self.predecessors(joined));
            }
        }
        for &block in &self.order {
            self.places[block].loop_depth = self.loops(block).count() as u32;
        }
    }
}

fn reverse_postorder(block_count: usize, successors: impl Fn(Block) -> Blocks) -> Vec<Block> {
    let mut seen: SecondaryMap<Block, bool> = table(block_count);
    let mut order = Vec::with_capacity(block_count);
    let mut path = vec![(ENTRY, successors(ENTRY).into_iter())];
    seen[ENTRY] = true;
    while let Some((block, rest)) = path.last_mut() {
        match rest.next() {
            Some(next) if std::mem::replace(&mut seen[next], true) => {}
            Some(next) => path.push((next, successors(next).into_iter())),
            None => {
                order.push(*block);
                path.pop();
            }
        }
    }
    order.reverse();
    order
}
