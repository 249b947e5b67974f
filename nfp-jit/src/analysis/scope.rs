//! The bounds of values at each point of a walk down the dominator tree.
//!
//! A branch narrows its operands for the blocks that its edge dominates, and the walk undoes that on
//! the way back up. Parameters take the union over their edges. Those of a loop are found first, by
//! repeating the walk from the optimistic end and widening to the constants that the loop compares
//! with; this is what shows that a 64-bit counter never leaves its low half.

use std::mem::{Discriminant, discriminant};

use cranelift_entity::SecondaryMap;
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use super::{Bounds, Flow};
use crate::ir::{Block, ENTRY, End, Graph, Node, Op, Value, table};

/// After this many walks, whatever still changes in a loop is unknown.
const MAX_WALKS: u32 = 12;

/// A comparison's node, in a form that is quick to copy and to hash.
type Comparison = (Discriminant<Op>, [Value; 4]);

fn comparison(test: &Node) -> Comparison {
    (discriminant(&test.op), std::array::from_fn(|at| test.args.get(at).copied().unwrap_or(Graph::UNDEFINED)))
}

/// A point to which [`Scope::forget`] returns.
#[derive(Clone, Copy)]
pub(crate) struct Mark(usize);

pub(crate) struct Scope<'a> {
    flow: &'a Flow,
    bounds: SecondaryMap<Value, Bounds>,
    /// The union over the edges seen so far, for each parameter.
    incoming: SecondaryMap<Value, Option<Bounds>>,
    reached: SecondaryMap<Block, bool>,
    /// Comparisons whose outcome is known in the blocks that a block dominates.
    outcomes: FxHashMap<Comparison, (bool, Block)>,
    undo: Vec<(Value, Bounds)>,
    path: Vec<(Block, Mark)>,
}

impl<'a> Scope<'a> {
    /// Prepares a walk. The caller goes through [`Flow::tree_order`], and for each block calls
    /// [`Self::enter`] or [`Self::descend`], [`Self::define`] on each instruction, and [`Self::leave`].
    pub(crate) fn new(graph: &Graph, flow: &'a Flow) -> Self {
        let mut scope = Self {
            flow,
            bounds: table(graph.nodes.len()),
            incoming: table(graph.nodes.len()),
            reached: table(graph.blocks.len()),
            outcomes: FxHashMap::with_capacity_and_hasher(flow.order().len(), FxBuildHasher),
            undo: Vec::with_capacity(graph.blocks.len()),
            path: Vec::with_capacity(graph.blocks.len()),
        };
        scope.settle_loops(graph);
        scope
    }

    /// The whole walk, for a caller that only looks. `visit` sees each instruction once it is defined.
    pub(crate) fn walk(&mut self, graph: &Graph, mut visit: impl FnMut(&Self, Value)) {
        for &block in self.flow.tree_order() {
            self.descend(graph, block);
            for &value in &graph.blocks[block].body {
                self.define(graph, value);
                visit(self, value);
            }
            self.leave(graph, block);
        }
        self.forget(Mark(0));
        self.path.clear();
    }

    pub(crate) fn bounds(&self, graph: &Graph, value: Value) -> Bounds {
        graph.as_constant(value).map_or(self.bounds[value], Bounds::exactly)
    }

    pub(crate) fn evaluate(&self, graph: &Graph, node: &Node) -> Bounds {
        let bounds = |arg: Value| self.bounds(graph, arg);
        match node.args[..] {
            [] => Bounds::of(&node.op, &[]),
            [a] => Bounds::of(&node.op, &[bounds(a)]),
            [a, b] => Bounds::of(&node.op, &[bounds(a), bounds(b)]),
            _ => Bounds::of(&node.op, &node.args.iter().copied().map(bounds).collect::<SmallVec<[_; 4]>>()),
        }
    }

    /// The outcome of a comparison here, if it is certain.
    pub(crate) fn decide(&self, graph: &Graph, test: &Node) -> Option<bool> {
        let here = self.path.last().map_or(ENTRY, |&(block, _)| block);
        let repeated =
            self.outcomes.get(&comparison(test)).filter(|&&(_, since)| self.flow.dominates(since, here));
        repeated
            .map(|&(holds, _)| holds)
            .or_else(|| self.evaluate(graph, test).constant().map(|bit| bit == 1))
    }

    pub(crate) fn enter(&mut self, graph: &Graph, block: Block) {
        self.descend(graph, block);
        if let Some((test, holds)) = self.condition(graph, block) {
            self.outcomes.insert(comparison(test), (holds, block));
        }
    }

    /// The comparison that alone leads to `block`, and its outcome there.
    fn condition<'g>(&self, graph: &'g Graph, block: Block) -> Option<(&'g Node, bool)> {
        let &[from] = self.flow.predecessors(block) else { return None };
        let End::Branch { test, edges } = &graph.blocks[from].end else { return None };
        Some((test, edges[0].to == block))
    }

    /// [`Self::enter`], for a caller that will not ask [`Self::decide`].
    pub(crate) fn descend(&mut self, graph: &Graph, block: Block) {
        while let Some((_, mark)) = self.path.pop_if(|(above, _)| Some(*above) != self.flow.dominator(block))
        {
            self.forget(mark);
        }
        self.path.push((block, self.mark()));
        if let Some((test, holds)) = self.condition(graph, block) {
            self.assume(graph, test, holds);
        }
        for &param in &graph.blocks[block].params {
            self.bounds[param] = self.incoming[param].unwrap_or_default();
        }
    }

    pub(crate) fn define(&mut self, graph: &Graph, value: Value) {
        self.bounds[value] = self.evaluate(graph, &graph.nodes[value]);
    }

    pub(crate) fn leave(&mut self, graph: &Graph, block: Block) {
        // A block that only folded branches lead to must not blur what its successors know.
        if !(block == ENTRY || self.reached[block] || self.flow.is_cycle_entry(block)) {
            return;
        }
        for (index, edge) in graph.blocks[block].end.edges().iter().enumerate() {
            self.reached[edge.to] = true;
            if edge.args.is_empty() {
                continue;
            }
            let mark = self.assume_edge(graph, block, index);
            for (&param, &arg) in graph.blocks[edge.to].params.iter().zip(&edge.args) {
                let passed = self.bounds(graph, arg);
                self.incoming[param] = Some(self.incoming[param].map_or(passed, |known| known.union(passed)));
            }
            self.forget(mark);
        }
    }

    /// Narrows values to what they are on one edge of the current block.
    pub(crate) fn assume_edge(&mut self, graph: &Graph, block: Block, index: usize) -> Mark {
        let mark = self.mark();
        if let End::Branch { test, .. } = &graph.blocks[block].end {
            self.assume(graph, test, index == 0);
        }
        mark
    }

    /// Gives a value other bounds until they are forgotten.
    pub(crate) fn suppose(&mut self, value: Value, bounds: Bounds) {
        self.undo.push((value, std::mem::replace(&mut self.bounds[value], bounds)));
    }

    pub(crate) fn forget(&mut self, Mark(length): Mark) {
        for (value, bounds) in self.undo.drain(length..).rev() {
            self.bounds[value] = bounds;
        }
    }

    fn mark(&self) -> Mark {
        Mark(self.undo.len())
    }

    fn assume(&mut self, graph: &Graph, test: &Node, holds: bool) {
        let bounds = |value: Value| self.bounds(graph, value);
        let (op, a, b) = match (&test.op, &test.args[..]) {
            (op, &[a, b]) => (op, a, b),
            (op, &[a, a_high, b, b_high]) if bounds(a_high).union(bounds(b_high)).constant().is_some() => {
                (if *op == Op::EqualWide { &Op::Equal } else { &Op::Below }, a, b)
            }
            (Op::EqualWide, &[a, _, b, _]) if holds => (&Op::Equal, a, b),
            _ => return,
        };
        let (of_a, of_b) = (bounds(a), bounds(b));
        let same_sign = (of_a.zeros & of_b.zeros | of_a.ones & of_b.ones) >> 31 == 1;
        let (for_a, for_b) = match (op, holds) {
            (Op::Equal, true) => (of_b, of_a),
            (Op::Equal, false) => (excluding(of_a, of_b), excluding(of_b, of_a)),
            (Op::Less, _) if !same_sign => return,
            (_, true) => (
                Bounds::between(0, of_b.max.saturating_sub(1)),
                Bounds::between(of_a.min.saturating_add(1), !0),
            ),
            (_, false) => (Bounds::between(of_b.min, !0), Bounds::between(0, of_a.max)),
        };
        self.narrow(graph, a, for_a);
        self.narrow(graph, b, for_b);
    }

    fn narrow(&mut self, graph: &Graph, value: Value, limit: Bounds) {
        let node = &graph.nodes[value];
        if let Op::Const(_) | Op::Undefined = node.op {
            return;
        }
        let narrowed = self.bounds[value].narrowed(limit);
        self.suppose(value, narrowed);
        if let (Op::Add, &[base, addend]) = (&node.op, &node.args[..])
            && let Some(addend) = graph.as_constant(addend)
        {
            self.suppose(base, self.bounds[base].narrowed(narrowed.minus(Bounds::exactly(addend))));
        }
    }

    fn settle_loops(&mut self, graph: &Graph) {
        let entries = self.flow.order().iter().filter(|&&block| self.flow.is_cycle_entry(block));
        let params: Vec<Value> = entries.flat_map(|&block| &graph.blocks[block].params).copied().collect();
        if params.is_empty() {
            return;
        }
        let limits = compared_constants(graph);
        for walk in 1.. {
            self.walk(graph, |_, _| {});
            let mut is_stable = true;
            for &param in &params {
                let (assumed, found) = (self.bounds[param], self.incoming[param].unwrap_or_default());
                if assumed.union(found) != assumed {
                    is_stable = false;
                    let limits = limits.get(&param).map_or(&[][..], Vec::as_slice);
                    self.incoming[param] =
                        Some(if walk < MAX_WALKS { widened(assumed, found, limits) } else { Bounds::ANY });
                } else {
                    self.incoming[param] = Some(assumed);
                }
            }
            if is_stable {
                break;
            }
            if walk >= MAX_WALKS {
                params.iter().for_each(|&param| self.incoming[param] = Some(Bounds::ANY));
            }
        }
    }
}

/// `bounds` without the one value of `other`, where that is one of its ends.
fn excluding(bounds: Bounds, other: Bounds) -> Bounds {
    match other.constant() {
        Some(number) if bounds.min < bounds.max => Bounds::between(
            bounds.min + u32::from(number == bounds.min),
            bounds.max - u32::from(number == bounds.max),
        ),
        _ => bounds,
    }
}

/// For each value, the numbers near which it stops, judging by its comparisons and those of its sums.
fn compared_constants(graph: &Graph) -> FxHashMap<Value, Vec<u32>> {
    let mut limits: FxHashMap<Value, Vec<u32>> = FxHashMap::default();
    for data in graph.blocks.values() {
        let End::Branch { test, .. } = &data.end else { continue };
        let (a, b) = (test.args[0], test.args[test.args.len() / 2]);
        for (value, limit) in [(a, b), (b, a)] {
            let Some(limit) = graph.as_constant(limit) else { continue };
            let node = &graph.nodes[value];
            let step = (node.op == Op::Add).then(|| graph.as_constant(node.args[1])).flatten();
            let (value, step) = step.map_or((value, 0), |step| (node.args[0], step));
            limits.entry(value).or_default().extend([limit.wrapping_sub(step), limit, limit.wrapping_add(1)]);
        }
    }
    limits
}

/// Bounds that cover `found`, with each end that moved taken on to the next limit.
fn widened(assumed: Bounds, found: Bounds, limits: &[u32]) -> Bounds {
    let limits = || limits.iter().copied().chain([0, 0xffff, 0x0fff_ffff, u32::MAX]);
    let min = limits().filter(|&limit| limit <= found.min).max().filter(|_| found.min < assumed.min);
    let max = limits().filter(|&limit| limit >= found.max).min().filter(|_| found.max > assumed.max);
    Bounds::between(min.unwrap_or(assumed.min), max.unwrap_or(assumed.max))
        .aligned(found.zeros.trailing_ones())
}
