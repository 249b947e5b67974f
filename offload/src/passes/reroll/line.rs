//! A function as one sequence of items, in which the iterations of an unrolled loop follow one another.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::BuildHasher;
use std::ops::RangeInclusive;

use cranelift_entity::SecondaryMap;
use rustc_hash::FxBuildHasher;

use crate::ir::graph::Graph;
use crate::ir::{Block, Body, End, Value, Var};

/// An instruction or, one past the last, the end of its block.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub(super) block: Block,
    pub(super) index: usize,
}

pub(super) struct Line {
    positions: Vec<Position>,
    /// For each item, a hash of all but its variables, constants and offsets.
    pub(super) shapes: Vec<u64>,
    /// The first item of each block.
    pub(super) starts: SecondaryMap<Block, usize>,
    /// The first and the last item that assigns each variable, and the same for those that read it.
    pub(super) writes: SecondaryMap<Var, Option<RangeInclusive<usize>>>,
    pub(super) reads: SecondaryMap<Var, Option<RangeInclusive<usize>>>,
    pub(super) graph: Graph,
}

impl Line {
    /// Also turns each branch so that it is taken to the later of its successors, where it can.
    pub(super) fn of(body: &mut Body) -> Self {
        let graph = body.graph();
        let order = side_branches_first(&graph);
        let (positions, shapes, starts, writes, reads) = Default::default();
        let mut line = Self { positions, shapes, starts, writes, reads, graph };
        for &block in &order {
            line.starts[block] = line.positions.len();
            line.positions.extend((0..=body[block].insts.len()).map(|index| Position { block, index }));
        }
        for block in order {
            if let End::Branch { test, taken, otherwise } = &mut body[block].end
                && line.starts[*taken] < line.starts[*otherwise]
                && let Some(negated) = test.cond.negated()
            {
                (test.cond, *taken, *otherwise) = (negated, *otherwise, *taken);
            }
        }
        (0..line.positions.len()).for_each(|item| line.describe(body, item));
        line
    }

    fn describe(&mut self, body: &Body, item: usize) {
        let Position { block, index } = self.positions[item];
        let blank = |value: &mut Value| *value = value.var().map_or(0.into(), |_| Var::FRAME.into());
        let (shape, read, written) = match body[block].insts.get(index) {
            Some(inst) => {
                let mut op = inst.op.clone();
                op.operands_mut().into_iter().for_each(blank);
                op.places_mut().into_iter().for_each(|place| place.offset = 0);
                (FxBuildHasher.hash_one((op, inst.dst.is_some())), inst.op.reads(), inst.dst)
            }
            None => {
                let mut end = body[block].end;
                end.operands_mut().into_iter().for_each(blank);
                end.successors_mut().into_iter().for_each(|next| *next = Block::ENTRY);
                (FxBuildHasher.hash_one(end), body[block].end.reads(), None)
            }
        };
        let extend = |span: &mut Option<RangeInclusive<usize>>| {
            *span = Some(span.as_ref().map_or(item, |span| *span.start())..=item)
        };
        read.into_iter().for_each(|var| extend(&mut self.reads[var]));
        written.into_iter().for_each(|var| extend(&mut self.writes[var]));
        self.shapes.push(shape);
    }

    pub(super) fn position(&self, item: usize) -> Position {
        self.positions[item]
    }
}

/// A topological order in which an iteration's ways out come before the next iteration.
fn side_branches_first(graph: &Graph) -> Vec<Block> {
    let mut dominated = SecondaryMap::<Block, usize>::with_default(1);
    let mut waiting_for = SecondaryMap::<Block, usize>::new();
    for &block in graph.order().iter().rev() {
        if let Some(parent) = graph.dominator(block) {
            dominated[parent] += dominated[block];
        }
        waiting_for[block] =
            graph.predecessors(block).iter().filter(|&&from| !graph.goes_back(from, block)).count();
    }
    let (mut order, mut ready) = (Vec::new(), BinaryHeap::from([(Reverse(0), 0, Block::ENTRY)]));
    while let Some((.., block)) = ready.pop() {
        order.push(block);
        for &next in graph.successors(block).iter().filter(|&&next| !graph.goes_back(block, next)) {
            waiting_for[next] -= 1;
            ready
                .extend((waiting_for[next] == 0).then(|| (Reverse(dominated[next]), graph.rank(next), next)));
        }
    }
    order
}
