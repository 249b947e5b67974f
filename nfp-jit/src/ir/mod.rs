//! The compiler's intermediate representation: SSA over 32-bit values.
//!
//! A BPF register is two values, so a dead high half is dead code and a known one is a constant. The
//! whole program is one control-flow graph: a shared subroutine is entered by ordinary edges and left
//! by [`End::Return`], so no pass needs a calling convention.

mod cursor;
mod fields;
mod op;
mod renumber;
mod text;
mod validate;

use std::cell::RefCell;
use std::rc::Rc;

use cranelift_entity::{EntityRef, PrimaryMap, SecondaryMap, entity_impl};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::analysis::Flow;

pub(crate) use cursor::{Cursor, Pair};
pub(crate) use fields::{Fields, Shape, Term};
pub(crate) use op::{ByteOrder, Helper, MapRef, Op, Space};
pub(crate) use validate::validate;

/// A 32-bit SSA value, and the instruction that defines it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Value(u32);
entity_impl!(Value, "v");

/// A basic block.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Block(u32);
entity_impl!(Block, "block");

/// The block that runs first. No edge leads to it.
pub(crate) const ENTRY: Block = Block(0);

impl xdpfit_flow::Node for Block {
    fn from_index(index: usize) -> Self {
        Self::new(index)
    }

    fn to_index(self) -> usize {
        self.index()
    }
}

/// A mutable 32-bit cell, which lasts until [`crate::opt::promote`] turns it into values.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Variable(u32);
entity_impl!(Variable, "var");

/// One copy of a BPF instruction. An inlined function has a site per slot for each of its copies.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Default)]
pub(crate) struct Site(u32);
entity_impl!(Site, "site");

pub(crate) type Values = SmallVec<[Value; 4]>;

/// A map that has its first `length` keys from the start. Growing one key by key is several times slower.
pub(crate) fn table<K: EntityRef, V: Clone + Default>(length: usize) -> SecondaryMap<K, V> {
    let mut table = SecondaryMap::with_capacity(length);
    table.resize(length);
    table
}

/// An operation and its operands.
#[derive(PartialEq, Eq, Hash, Debug)]
pub(crate) struct Node {
    pub(crate) op: Op,
    pub(crate) args: Values,
}

impl Node {
    pub(crate) fn new(op: Op, args: &[Value]) -> Self {
        Self { op, args: Values::from_slice(args) }
    }

    /// Its two operands, in each order that gives the same result.
    pub(crate) fn operand_orders(&self) -> impl Iterator<Item = [Value; 2]> {
        let (a, b) = (self.args[0], self.args[1]);
        std::iter::once([a, b]).chain(self.op.is_commutative().then_some([b, a]))
    }
}

// A `SmallVec` clones itself an element at a time, and nodes are cloned all the time.
impl Clone for Node {
    fn clone(&self) -> Self {
        Self::new(self.op.clone(), &self.args)
    }
}

/// A transfer of control, with a value for each parameter of the target.
#[derive(Clone, PartialEq, Eq, Debug)]
pub(crate) struct Edge {
    pub(crate) to: Block,
    pub(crate) args: Vec<Value>,
}

impl From<Block> for Edge {
    fn from(to: Block) -> Self {
        Self { to, args: Vec::new() }
    }
}

/// How a block ends.
#[derive(Clone, PartialEq, Eq, Debug)]
pub(crate) enum End {
    Jump(Edge),
    /// Takes the first edge if the comparison holds, and otherwise the second.
    Branch {
        test: Node,
        edges: [Edge; 2],
    },
    /// Takes the edge of the call whose [`Op::ReturnAddress`] is `address`.
    Return {
        address: Value,
        calls: Vec<Site>,
        edges: Vec<Edge>,
    },
    /// Hands the packet back to the firmware with this result word.
    Exit(u32),
}

impl End {
    pub(crate) fn branch(test: Node, holds: Block, fails: Block) -> Self {
        Self::Branch { test, edges: [holds.into(), fails.into()] }
    }

    pub(crate) fn edges(&self) -> &[Edge] {
        match self {
            Self::Jump(edge) => std::slice::from_ref(edge),
            Self::Branch { edges, .. } => edges,
            Self::Return { edges, .. } => edges,
            Self::Exit(_) => &[],
        }
    }

    /// The values that choose the edge, and the edges.
    pub(crate) fn parts_mut(&mut self) -> (&mut [Value], &mut [Edge]) {
        match self {
            Self::Jump(edge) => (&mut [], std::slice::from_mut(edge)),
            Self::Branch { test, edges } => (&mut test.args, edges),
            Self::Return { address, edges, .. } => (std::slice::from_mut(address), edges),
            Self::Exit(_) => (&mut [], &mut []),
        }
    }

    pub(crate) fn edges_mut(&mut self) -> &mut [Edge] {
        self.parts_mut().1
    }

    /// The values that choose the edge.
    pub(crate) fn operands(&self) -> &[Value] {
        match self {
            Self::Branch { test, .. } => &test.args,
            Self::Return { address, .. } => std::slice::from_ref(address),
            Self::Jump(_) | Self::Exit(_) => &[],
        }
    }

    pub(crate) fn uses(&self) -> impl Iterator<Item = Value> {
        self.operands().iter().chain(self.edges().iter().flat_map(|edge| &edge.args)).copied()
    }

    pub(crate) fn map_uses(&mut self, mut map: impl FnMut(Value) -> Value) {
        let (operands, edges) = self.parts_mut();
        for value in operands.iter_mut().chain(edges.iter_mut().flat_map(|edge| &mut edge.args)) {
            *value = map(*value);
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct BlockData {
    pub(crate) params: Vec<Value>,
    pub(crate) body: Vec<Value>,
    pub(crate) end: End,
    /// Where `end` comes from.
    pub(crate) site: Site,
}

impl BlockData {
    fn empty(site: Site) -> Self {
        Self { params: Vec::new(), body: Vec::new(), end: End::Exit(0), site }
    }
}

/// A whole program. Constants and [`Op::Undefined`] belong to no block and may be used anywhere.
pub(crate) struct Graph {
    pub(crate) nodes: PrimaryMap<Value, Node>,
    pub(crate) sites: PrimaryMap<Value, Site>,
    pub(crate) blocks: PrimaryMap<Block, BlockData>,
    constants: FxHashMap<u32, Value>,
    replacements: SecondaryMap<Value, Option<Value>>,
    /// Whether there are some that have yet to be applied.
    has_replacements: bool,
    /// For each time that the values were numbered afresh, what became of the old ones.
    renumberings: Vec<SecondaryMap<Value, Option<Value>>>,
    latest_flow: RefCell<Option<Rc<Flow>>>,
}

impl Graph {
    pub(crate) const UNDEFINED: Value = Value(0);

    /// A graph with room for so many values.
    pub(crate) fn with_capacity(values: usize) -> Self {
        let mut graph = Self {
            nodes: PrimaryMap::with_capacity(values),
            sites: PrimaryMap::with_capacity(values),
            blocks: PrimaryMap::new(),
            constants: FxHashMap::default(),
            replacements: SecondaryMap::new(),
            has_replacements: false,
            renumberings: Vec::new(),
            latest_flow: RefCell::new(None),
        };
        graph.add(Node::new(Op::Undefined, &[]), Site::default());
        graph.add_block(Site::default());
        graph
    }

    pub(crate) fn add_block(&mut self, site: Site) -> Block {
        self.blocks.push(BlockData::empty(site))
    }

    /// Empties a block that no edge leads to.
    pub(crate) fn take_block(&mut self, block: Block) -> BlockData {
        std::mem::replace(&mut self.blocks[block], BlockData::empty(Site::default()))
    }

    /// Makes a value that the caller must place in a block.
    pub(crate) fn add(&mut self, node: Node, site: Site) -> Value {
        self.sites.push(site);
        self.nodes.push(node)
    }

    pub(crate) fn append(&mut self, block: Block, node: Node, site: Site) -> Value {
        let value = self.add(node, site);
        self.blocks[block].body.push(value);
        value
    }

    pub(crate) fn constant(&mut self, number: u32) -> Value {
        *self.constants.entry(number).or_insert_with(|| {
            self.sites.push(Site::default());
            self.nodes.push(Node::new(Op::Const(number), &[]))
        })
    }

    pub(crate) fn as_constant(&self, value: Value) -> Option<u32> {
        match self.nodes[value].op {
            Op::Const(number) => Some(number),
            _ => None,
        }
    }

    /// Notes that `new` stands for `old`. Uses change in [`Self::apply_replacements`].
    pub(crate) fn replace(&mut self, old: Value, new: Value) {
        self.replacements.resize(self.nodes.len());
        self.replacements[old] = Some(new);
        self.has_replacements = true;
    }

    /// The value that stands for `value` today.
    pub(crate) fn resolve(&self, mut value: Value) -> Value {
        while let Some(next) = self.replacements[value] {
            value = next;
        }
        value
    }

    pub(crate) fn apply_replacements(&mut self) {
        if !std::mem::take(&mut self.has_replacements) {
            return;
        }
        let replacements = &mut self.replacements;
        let mut resolve = |start: Value| {
            let mut last = start;
            while let Some(next) = replacements[last] {
                last = next;
            }
            // Shorten the chain, so that a long one is walked once.
            let mut at = start;
            while let Some(next) = replacements[at] {
                replacements[at] = Some(last);
                at = next;
            }
            last
        };
        for block in self.blocks.values_mut() {
            for &value in &block.body {
                self.nodes[value].args.iter_mut().for_each(|arg| *arg = resolve(*arg));
            }
            block.end.map_uses(&mut resolve);
        }
    }

    /// Every use of a value, with the block that it is in.
    pub(crate) fn uses(&self) -> impl Iterator<Item = (Block, Value)> {
        self.blocks.iter().flat_map(move |(block, data)| {
            let in_body = data.body.iter().flat_map(|&value| self.nodes[value].args.iter().copied());
            in_body.chain(data.end.uses()).map(move |value| (block, value))
        })
    }

    pub(crate) fn use_counts(&self) -> SecondaryMap<Value, u32> {
        let mut counts = table(self.nodes.len());
        for data in self.blocks.values() {
            let in_body = data.body.iter().map(|&value| &self.nodes[value].args[..]);
            let at_end = data.end.edges().iter().map(|edge| &edge.args[..]).chain([data.end.operands()]);
            in_body.chain(at_end).for_each(|args| args.iter().for_each(|&arg| counts[arg] += 1));
        }
        counts
    }

    /// Most passes leave the edges alone, and seeing that is much quicker than analysing them again.
    pub(crate) fn flow(&self) -> Rc<Flow> {
        let successors = |block: Block| self.blocks[block].end.edges().iter().map(|edge| edge.to);
        let mut latest = self.latest_flow.borrow_mut();
        latest.take_if(|flow| {
            !flow.order().iter().all(|&block| successors(block).eq(flow.successors(block).iter().copied()))
        });
        let analyse = || Rc::new(Flow::new(self.blocks.keys().map(successors)));
        Rc::clone(latest.get_or_insert_with(analyse))
    }
}
