//! The control-flow graph: its order, its dominators, and the edits that keep it small.

use cranelift_entity::{EntitySet, SecondaryMap};

use super::{Block, Body, End, Inst, Op};

/// The blocks that can be reached, and how they relate.
pub(crate) struct Graph {
    /// In reverse postorder: a block comes after those that dominate it.
    pub(crate) order: Vec<Block>,
    /// Once for each edge.
    pub(crate) predecessors: SecondaryMap<Block, Vec<Block>>,
    position: SecondaryMap<Block, Option<usize>>,
}

impl Graph {
    pub(crate) fn of(body: &Body) -> Self {
        let (mut order, mut seen) = (Vec::new(), EntitySet::new());
        let mut path = vec![(Block::ENTRY, body[Block::ENTRY].end.successors().into_iter())];
        while let Some((block, remaining)) = path.last_mut() {
            match remaining.next() {
                Some(next) if seen.insert(next) => path.push((next, body[next].end.successors().into_iter())),
                Some(_) => {}
                None => {
                    order.push(*block);
                    path.pop();
                }
            }
        }
        order.reverse();
        let mut graph = Self { order, predecessors: SecondaryMap::new(), position: SecondaryMap::new() };
        for (position, &block) in graph.order.iter().enumerate() {
            graph.position[block] = Some(position);
            body[block].end.successors().into_iter().for_each(|next| graph.predecessors[next].push(block));
        }
        graph
    }

    pub(crate) fn reaches(&self, block: Block) -> bool {
        self.position[block].is_some()
    }

    pub(crate) fn only_predecessor(&self, block: Block) -> Option<Block> {
        if let [only] = self.predecessors[block][..] { Some(only) } else { None }
    }

    /// Whether the edge closes a cycle.
    pub(crate) fn goes_back(&self, from: Block, to: Block) -> bool {
        self.position[to] <= self.position[from]
    }

    pub(crate) fn has_cycle(&self) -> bool {
        self.order
            .iter()
            .any(|&block| self.predecessors[block].iter().any(|&from| self.goes_back(from, block)))
    }

    /// The blocks that lie between the two ends of an edge that closes a cycle.
    pub(crate) fn blocks_in_loops(&self) -> EntitySet<Block> {
        let mut in_loops = EntitySet::new();
        for (position, &header) in self.order.iter().enumerate() {
            for &from in self.predecessors[header].iter().filter(|&&from| self.goes_back(from, header)) {
                in_loops.extend(
                    self.order[position..].iter().copied().take_while(|&block| self.goes_back(from, block)),
                );
            }
        }
        in_loops
    }

    /// Each block's immediate dominator, by the method of Cooper, Harvey and Kennedy.
    pub(crate) fn dominators(&self) -> Dominators<'_> {
        let mut tree = Dominators { graph: self, parent: SecondaryMap::new() };
        tree.parent[Block::ENTRY] = Some(Block::ENTRY);
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for &block in &self.order[1..] {
                let known =
                    self.predecessors[block].iter().copied().filter(|&from| tree.parent[from].is_some());
                let parent = known.reduce(|one, other| tree.common(one, other));
                changed |= std::mem::replace(&mut tree.parent[block], parent) != parent;
            }
        }
        tree
    }
}

pub(crate) struct Dominators<'a> {
    graph: &'a Graph,
    parent: SecondaryMap<Block, Option<Block>>,
}

impl Dominators<'_> {
    /// The nearest block that dominates both.
    pub(crate) fn common(&self, mut one: Block, mut other: Block) -> Block {
        while one != other {
            let later = if self.graph.goes_back(one, other) { &mut one } else { &mut other };
            *later = self.parent[*later].unwrap_or(Block::ENTRY);
        }
        one
    }
}

impl Body {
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
        let graph = Graph::of(self);
        for block in self.blocks.keys() {
            if !graph.reaches(block) {
                self[block].insts.clear();
                self[block].end = End::Return(None);
            }
            for incoming in self.phi_inputs(block) {
                incoming.retain(|(from, _)| graph.predecessors[block].contains(from));
            }
        }
        for &block in &graph.order {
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
