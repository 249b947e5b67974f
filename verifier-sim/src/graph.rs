//! The basic blocks that can run, with a copy of each function for each context.
//!
//! Calls and returns are ordinary edges, so an analysis over this graph sees through calls without doing
//! anything about them. Edges that the facts rule out are left out.

use std::ops::Range;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use xdpfit_bpf::{Helper, Insn, Program, Slot};
use xdpfit_flow::Flow;

use crate::structure::{calls_back, jump_target};
use crate::{Context, Facts};

/// Why control passes from the last instruction of a block to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Edge {
    /// It goes on with the next instruction.
    Next,
    Jump,
    Call,
    Return,
}

pub(crate) struct Block {
    pub(crate) context: Context,
    /// How many calls deep it runs.
    pub(crate) depth: u8,
    pub(crate) slots: Range<Slot>,
    /// The last instruction.
    pub(crate) last: Slot,
    /// Positions in [`Graph::blocks`].
    pub(crate) successors: SmallVec<[(Edge, usize); 2]>,
}

pub(crate) struct Graph {
    /// In reverse postorder, so only an edge that closes a loop leads to an earlier block.
    pub(crate) blocks: Vec<Block>,
    /// Where the entry function starts, and each global function that is not followed into.
    pub(crate) roots: Vec<usize>,
}

impl Graph {
    pub(crate) fn new(program: &Program, facts: &Facts) -> Self {
        let mut is_target = vec![false; program.code.len()];
        // A callback returns to its helper, which may call it again.
        let landing = |(slot, insn)| jump_target(slot, insn).or(calls_back(insn).then_some(slot));
        for target in program.code.iter().filter_map(landing) {
            is_target[target.index()] = true;
        }
        let mut builder =
            Builder { program, facts, is_target, starts: Vec::new(), known: FxHashMap::default() };
        let roots = facts.contexts().filter(|&context| facts.call_site(context).is_none());
        let roots: Vec<usize> =
            roots.map(|context| builder.block_at(context, facts.function(context))).collect();
        let mut blocks = Vec::new();
        while let Some(&(context, start)) = builder.starts.get(blocks.len()) {
            blocks.push(builder.build(context, start));
        }
        Self { blocks, roots }.in_reverse_postorder()
    }

    fn in_reverse_postorder(mut self) -> Self {
        let successors = self.blocks.iter().map(|block| block.successors.iter().map(|&(_, next)| next));
        let flow = Flow::with_roots(self.roots.iter().copied(), successors);
        let mut position = vec![0; self.blocks.len()];
        for (rank, &block) in flow.order().iter().enumerate() {
            position[block] = rank;
        }
        let references = self.blocks.iter_mut().flat_map(|block| &mut block.successors).map(|(_, next)| next);
        for reference in references.chain(&mut self.roots) {
            *reference = position[*reference];
        }
        let mut placed: Vec<_> = position.into_iter().zip(self.blocks).collect();
        placed.sort_unstable_by_key(|&(position, _)| position);
        Self { blocks: placed.into_iter().map(|(_, block)| block).collect(), roots: self.roots }
    }
}

struct Builder<'a> {
    program: &'a Program,
    facts: &'a Facts,
    is_target: Vec<bool>,
    /// The blocks in the order in which they were found.
    starts: Vec<(Context, Slot)>,
    known: FxHashMap<(Context, Slot), usize>,
}

impl Builder<'_> {
    fn block_at(&mut self, context: Context, start: Slot) -> usize {
        *self.known.entry((context, start)).or_insert_with(|| {
            self.starts.push((context, start));
            self.starts.len() - 1
        })
    }

    fn build(&mut self, context: Context, start: Slot) -> Block {
        let mut last = start;
        let exits = loop {
            let exits = self.exits(context, last);
            match exits[..] {
                [(Edge::Next, _, next)] if !self.is_target[next.index()] && !self.is_branch(last) => {
                    last = next
                }
                _ => break exits,
            }
        };
        let successors =
            exits.into_iter().map(|(edge, context, slot)| (edge, self.block_at(context, slot))).collect();
        let callers =
            std::iter::successors(self.facts.call_site(context), |&(caller, _)| self.facts.call_site(caller));
        let slots = start..last.after(self.program.code[last]);
        Block { context, depth: callers.count() as u8, slots, last, successors }
    }

    fn is_branch(&self, slot: Slot) -> bool {
        matches!(self.program.code[slot], Insn::Branch { .. })
    }

    /// Where control can go from the instruction at `slot`.
    fn exits(&self, context: Context, slot: Slot) -> SmallVec<[(Edge, Context, Slot); 2]> {
        let insn = self.program.code[slot];
        let next = Some((Edge::Next, context, slot.after(insn)));
        let jump = jump_target(slot, insn).map(|target| (Edge::Jump, context, target));
        let back = || {
            let (caller, call) = self.facts.call_site(context)?;
            let landing = if calls_back(self.program.code[call]) { call } else { Slot(call.0 + 1) };
            self.facts.at(caller, landing).map(|_| (Edge::Return, caller, landing))
        };
        let exits = match insn {
            Insn::Exit => [back(), None],
            Insn::LoadPacket { .. } | Insn::CallHelper { helper: Helper::TAIL_CALL } => [next, back()],
            Insn::Call { target } => match self.facts.followed_callee(context, slot) {
                Some(callee) => [Some((Edge::Call, callee, target)), None],
                None => [next, None],
            },
            _ if calls_back(insn) => {
                let callback = self.facts.followed_callee(context, slot);
                [next, callback.map(|callback| (Edge::Call, callback, self.facts.function(callback)))]
            }
            Insn::Jump { .. } => [jump, None],
            _ => match jump.and_then(|_| self.facts.at(context, slot)) {
                Some(ways) => [jump.filter(|_| ways.may_jump()), next.filter(|_| ways.may_fall_through())],
                None => [next, None],
            },
        };
        exits.into_iter().flatten().collect()
    }
}
