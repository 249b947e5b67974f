//! What may still be read at the edges of each block: variables, or bytes of the frame.

use cranelift_entity::{EntityRef, SecondaryMap};
use fixedbitset::FixedBitSet;

use super::graph::Graph;
use super::{Block, Body, Inst, Location, Op, Var};

pub(crate) struct Liveness {
    before: SecondaryMap<Block, FixedBitSet>,
    counts_variables: bool,
}

impl Liveness {
    /// The variables, by index, of a function that has no phis.
    pub(crate) fn of_variables(body: &Body, graph: &Graph) -> Self {
        Self::solve(body, graph, body.var_count(), true)
    }

    /// The [`frame_bytes`] of a function. Those that a pointer may reach can be live without showing.
    pub(crate) fn of_frame(body: &Body, graph: &Graph) -> Self {
        Self::solve(body, graph, body.frame_bytes() as usize, false)
    }

    fn solve(body: &Body, graph: &Graph, members: usize, counts_variables: bool) -> Self {
        let before = SecondaryMap::with_default(FixedBitSet::with_capacity(members));
        let mut liveness = Self { before, counts_variables };
        let has_cycle = graph.has_cycle();
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for &block in graph.order.iter().rev() {
                let mut live = liveness.after_insts(body, block);
                body[block].insts.iter().rev().for_each(|inst| liveness.step_back(inst, &mut live));
                changed |= has_cycle && live != liveness.before[block];
                liveness.before[block] = live;
            }
        }
        liveness
    }

    pub(crate) fn before(&self, block: Block) -> &FixedBitSet {
        &self.before[block]
    }

    /// What is live between the last instruction of `block` and its end.
    pub(crate) fn after_insts(&self, body: &Body, block: Block) -> FixedBitSet {
        let mut live = FixedBitSet::with_capacity(self.before[block].len());
        body[block].end.successors().into_iter().for_each(|next| live.union_with(&self.before[next]));
        if self.counts_variables {
            live.extend(body[block].end.reads().into_iter().map(Var::index));
        }
        live
    }

    /// Turns what is live after `inst` into what is live before it.
    pub(crate) fn step_back(&self, inst: &Inst, live: &mut FixedBitSet) {
        if self.counts_variables {
            inst.dst.into_iter().for_each(|dst| live.remove(dst.index()));
            live.extend(inst.op.reads().into_iter().map(Var::index));
        } else {
            for place in inst.op.places().into_iter().filter(|place| place.is_in_frame()) {
                live.set_range(frame_bytes(place), !matches!(inst.op, Op::Store(..)));
            }
        }
    }
}

/// The bytes of a place in the frame, numbered down from the frame pointer.
pub(crate) fn frame_bytes(place: Location) -> std::ops::Range<usize> {
    place.range().end.unsigned_abs() as usize..place.offset.unsigned_abs() as usize
}

pub(crate) fn variables(live: &FixedBitSet) -> impl Iterator<Item = Var> {
    live.ones().map(Var::new)
}
