//! The control-flow graph, and the edits that keep it small.

use cranelift_entity::EntityRef;

use super::{Block, Body, End, Inst, Op};

pub(crate) type Graph = xdpfit_flow::Flow<Block>;

impl xdpfit_flow::Node for Block {
    fn from_index(index: usize) -> Self {
        Self::new(index)
    }

    fn to_index(self) -> usize {
        self.index()
    }
}

impl Body {
    pub(crate) fn graph(&self) -> Graph {
        Graph::new(self.blocks.values().map(|block| block.end.successors()))
    }

    fn phi_inputs(&mut self, block: Block) -> impl Iterator<Item = &mut Vec<(Block, super::Value)>> {
        (self[block].insts.iter_mut())
            .map_while(|inst| if let Op::Phi(incoming) = &mut inst.op { Some(incoming) } else { None })
    }

    /// Tells the phis of `block` that what came from `old` now comes from `new`.
    fn rename_predecessor(&mut self, block: Block, old: Block, new: Block) {
        self.phi_inputs(block).flatten().filter(|(from, _)| *from == old).for_each(|(from, _)| *from = new);
    }

    pub(crate) fn has_phis(&self, block: Block) -> bool {
        self[block].insts.first().is_some_and(Inst::is_phi)
    }

    pub(crate) fn redirect(&mut self, from: Block, old: Block, new: Block) {
        self[from].end.successors_mut().into_iter().filter(|to| **to == old).for_each(|to| *to = new);
    }

    /// Moves the instructions from `start` on to a new block, and returns that. No successor may have phis.
    pub(crate) fn split_block(&mut self, block: Block, start: usize) -> Block {
        let second = self.add_block(self[block].end, self[block].origin);
        self[second].insts = self[block].insts.split_off(start);
        self[block].end = End::Goto(second);
        second
    }

    /// Puts an empty block on an edge.
    pub(crate) fn split_edge(&mut self, from: Block, to: Block) -> Block {
        let middle = self.add_block(End::Goto(to), self[from].origin);
        self.redirect(from, to, middle);
        self.rename_predecessor(to, from, middle);
        middle
    }

    /// Jumps past empty blocks, empties those that cannot be reached, and joins those that always run
    /// one after the other.
    pub(crate) fn tidy_graph(&mut self) {
        for block in self.blocks.keys() {
            let mut end = self[block].end;
            end.successors_mut().into_iter().for_each(|next| *next = self.past_empty_blocks(*next));
            self[block].end = match end {
                End::Branch { taken, otherwise, .. } if taken == otherwise => End::Goto(taken),
                _ => end,
            };
        }
        let graph = self.graph();
        for block in self.blocks.keys() {
            if !graph.is_reachable(block) {
                self[block].insts.clear();
                self[block].end = End::Return(None);
            }
            for incoming in self.phi_inputs(block) {
                incoming.retain(|(from, _)| graph.predecessors(block).contains(from));
            }
        }
        for &block in graph.order() {
            while let End::Goto(next) = self[block].end
                && graph.only_predecessor(next).is_some()
            {
                self.absorb(block, next);
            }
        }
    }

    fn past_empty_blocks(&self, mut block: Block) -> Block {
        // The bound ends a cycle of empty blocks.
        for _ in 0..self.blocks.len() {
            match self[block].end {
                End::Goto(next) if self[block].insts.is_empty() && !self.has_phis(next) => block = next,
                _ => break,
            }
        }
        block
    }

    fn absorb(&mut self, block: Block, next: Block) {
        let mut insts = std::mem::take(&mut self[next].insts);
        for inst in &mut insts {
            if let Op::Phi(incoming) = &inst.op {
                inst.op = Op::copy(incoming[0].1);
            }
        }
        self[block].insts.append(&mut insts);
        self[block].end = std::mem::replace(&mut self[next].end, End::Return(None));
        self[block].origin = self[next].origin;
        for successor in self[block].end.successors() {
            self.rename_predecessor(successor, next, block);
        }
    }
}
