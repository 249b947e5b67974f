//! Order, dominators and loops of a control-flow graph, at any level of the compiler.
//!
//! Dominators are found by the iteration of Cooper, Harvey and Kennedy. BPF allows loops with several
//! entries, so "a later block jumps here" and "this block heads a natural loop" are kept apart.

use std::cell::OnceCell;
use std::ops::Range;

use cranelift_entity::{PrimaryMap, SecondaryMap};

use crate::ir::{Block, ENTRY, table};

const UNREACHABLE: u32 = u32::MAX;

struct Place {
    /// Position in reverse postorder.
    rank: u32,
    /// Parts of [`Flow::neighbours`]. There is a predecessor for each edge, in reverse postorder.
    successors: Range<u32>,
    predecessors: Range<u32>,
}

pub(crate) struct Flow {
    order: Vec<Block>,
    places: PrimaryMap<Block, Place>,
    neighbours: Vec<Block>,
    /// Many passes need neither of these.
    tree: OnceCell<Tree>,
    nests: OnceCell<SecondaryMap<Block, Nest>>,
}

/// The dominator tree.
struct Tree {
    parents: SecondaryMap<Block, Option<Block>>,
    preorder: Vec<Block>,
    /// Each block's position in that order, and the size of its subtree.
    spans: SecondaryMap<Block, (u32, u32)>,
}

#[derive(Clone, Copy, Default)]
struct Nest {
    /// The header of the innermost natural loop around the block, or that it heads.
    innermost: Option<Block>,
    /// For a header, the header of the next loop outward.
    outer: Option<Block>,
}

impl Flow {
    /// Takes the successors of each block in turn.
    pub(crate) fn new(blocks: impl ExactSizeIterator<Item = impl IntoIterator<Item = Block>>) -> Self {
        let mut neighbours = Vec::with_capacity(4 * blocks.len());
        let places = blocks.map(|successors| {
            let start = neighbours.len() as u32;
            successors.into_iter().for_each(|block| neighbours.push(block));
            Place { rank: UNREACHABLE, successors: start..neighbours.len() as u32, predecessors: 0..0 }
        });
        let places = places.collect();
        let mut flow =
            Self { order: Vec::new(), places, neighbours, tree: OnceCell::new(), nests: OnceCell::new() };
        flow.find_order();
        flow.find_predecessors();
        flow
    }

    /// The reachable blocks in reverse postorder.
    pub(crate) fn order(&self) -> &[Block] {
        &self.order
    }

    /// The same blocks in a preorder of the dominator tree, with siblings in reverse postorder.
    pub(crate) fn tree_order(&self) -> &[Block] {
        &self.tree().preorder
    }

    pub(crate) fn is_reachable(&self, block: Block) -> bool {
        self.rank(block) != UNREACHABLE
    }

    pub(crate) fn rank(&self, block: Block) -> u32 {
        self.places.get(block).map_or(UNREACHABLE, |place| place.rank)
    }

    pub(crate) fn successors(&self, block: Block) -> impl Iterator<Item = Block> {
        self.places.get(block).map_or(&[][..], |place| self.part(&place.successors)).iter().copied()
    }

    pub(crate) fn predecessors(&self, block: Block) -> &[Block] {
        self.places.get(block).map_or(&[], |place| self.part(&place.predecessors))
    }

    fn part(&self, range: &Range<u32>) -> &[Block] {
        &self.neighbours[range.start as usize..range.end as usize]
    }

    pub(crate) fn dominator(&self, block: Block) -> Option<Block> {
        self.tree().parents[block]
    }

    pub(crate) fn dominates(&self, above: Block, below: Block) -> bool {
        let spans = &self.tree().spans;
        let (start, size) = spans[above];
        spans[below].0.wrapping_sub(start) < size
    }

    /// Whether an edge leads here from this block itself or a later one. Every cycle has such a block.
    pub(crate) fn is_cycle_entry(&self, block: Block) -> bool {
        self.predecessors(block).last().is_some_and(|&last| self.rank(last) >= self.rank(block))
    }

    pub(crate) fn has_cycle(&self) -> bool {
        self.order.iter().any(|&block| self.is_cycle_entry(block))
    }

    /// Whether every edge that comes back to the block closes a natural loop.
    pub(crate) fn has_only_natural_loops(&self, block: Block) -> bool {
        let mut predecessors = self.predecessors(block).iter();
        predecessors.all(|&from| self.rank(from) < self.rank(block) || self.dominates(block, from))
    }

    /// The headers of the natural loops that hold the block, innermost first.
    pub(crate) fn loops(&self, block: Block) -> impl Iterator<Item = Block> {
        loops_around(self.nests.get_or_init(|| self.find_loops()), block)
    }

    pub(crate) fn loop_depth(&self, block: Block) -> u32 {
        self.loops(block).count() as u32
    }

    fn find_order(&mut self) {
        self.order.reserve(self.places.len());
        let mut path = Vec::with_capacity(self.places.len());
        path.push((ENTRY, self.places[ENTRY].successors.clone()));
        self.places[ENTRY].rank = 0;
        while let Some((block, rest)) = path.last_mut() {
            match rest.next().map(|at| self.neighbours[at as usize]) {
                Some(next) if std::mem::take(&mut self.places[next].rank) != UNREACHABLE => {}
                Some(next) => path.push((next, self.places[next].successors.clone())),
                None => {
                    self.order.push(*block);
                    path.pop();
                }
            }
        }
        self.order.reverse();
        self.order.iter().zip(0..).for_each(|(&block, rank)| self.places[block].rank = rank);
    }

    fn find_predecessors(&mut self) {
        let mut counts: SecondaryMap<Block, u32> = table(self.places.len());
        self.order.iter().flat_map(|&block| self.successors(block)).for_each(|to| counts[to] += 1);
        let mut end = self.neighbours.len() as u32;
        for (block, place) in self.places.iter_mut() {
            place.predecessors = end..end;
            end += counts[block];
        }
        self.neighbours.resize(end as usize, ENTRY);
        for &block in &self.order {
            for at in self.places[block].successors.clone() {
                let filled = &mut self.places[self.neighbours[at as usize]].predecessors;
                self.neighbours[filled.end as usize] = block;
                filled.end += 1;
            }
        }
    }

    fn tree(&self) -> &Tree {
        self.tree.get_or_init(|| self.number_tree(self.find_dominators()))
    }

    fn find_dominators(&self) -> SecondaryMap<Block, Option<Block>> {
        let mut parents: SecondaryMap<Block, Option<Block>> = table(self.places.len());
        let has_cycle = self.has_cycle();
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for &block in &self.order[1..] {
                // Latest first: the answer then only climbs, which keeps a shared exit block linear.
                let known = self.predecessors(block).iter().rev().copied();
                let known = known.filter(|&from| from == ENTRY || parents[from].is_some());
                let parent = known.reduce(|mut a, mut b| {
                    while a != b {
                        let later = if self.rank(a) > self.rank(b) { &mut a } else { &mut b };
                        *later = parents[*later].unwrap_or(ENTRY);
                    }
                    a
                });
                changed |= std::mem::replace(&mut parents[block], parent) != parent && has_cycle;
            }
        }
        parents
    }

    fn number_tree(&self, parents: SecondaryMap<Block, Option<Block>>) -> Tree {
        let mut spans: SecondaryMap<Block, (u32, u32)> = table(self.places.len());
        for &block in self.order.iter().rev() {
            spans[block].1 += 1;
            if let Some(parent) = parents[block] {
                spans[parent].1 += spans[block].1;
            }
        }
        let mut preorder = self.order.clone();
        let mut next_child: SecondaryMap<Block, u32> = table(self.places.len());
        for &block in &self.order {
            if let Some(parent) = parents[block] {
                spans[block].0 = next_child[parent];
                next_child[parent] += spans[block].1;
            }
            next_child[block] = spans[block].0 + 1;
            preorder[spans[block].0 as usize] = block;
        }
        Tree { parents, preorder, spans }
    }

    fn find_loops(&self) -> SecondaryMap<Block, Nest> {
        let mut nests: SecondaryMap<Block, Nest> = SecondaryMap::new();
        // Inner headers come later in the order, so they claim their blocks first.
        for &header in self.order.iter().rev().filter(|&&block| self.is_cycle_entry(block)) {
            let latches = self.predecessors(header).iter().filter(|&&from| self.dominates(header, from));
            let mut pending: Vec<Block> = latches.copied().collect();
            if !pending.is_empty() {
                nests[header].innermost = Some(header);
            }
            while let Some(block) = pending.pop() {
                let joined = match loops_around(&nests, block).last() {
                    Some(outermost) if outermost == header => continue,
                    Some(inner) => {
                        nests[inner].outer = Some(header);
                        inner
                    }
                    None => {
                        nests[block].innermost = Some(header);
                        block
                    }
                };
                pending.extend(self.predecessors(joined));
            }
        }
        nests
    }
}

fn loops_around(nests: &SecondaryMap<Block, Nest>, block: Block) -> impl Iterator<Item = Block> {
    std::iter::successors(nests[block].innermost, |&header| nests[header].outer)
}
