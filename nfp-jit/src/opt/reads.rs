//! Turns loads into few, wide read commands.
//!
//! A load joins the *window* of an earlier one that dominates it, has the same base and lies nearby,
//! unless a write in between may have changed its bytes or a helper has taken the transfer registers.
//! The first load then reads for all, across branches and labels. It may read past the packet's end,
//! which is harmless: those bytes are used only behind the program's own checks.
//!
//! A read can start at any byte and deliver either byte order. Each window takes the start and order
//! under which its users are cheapest, so byte swaps vanish and addresses land in whole words.
//!
//! ```text
//! v1 = load 2 bytes at 12             w0, w1, w2 = read 3 big-endian words at 12
//! v2 = swap_bytes(v1) >> 16     =>    v2 = w0 >> 16
//! v3 = load 1 byte at 23              v3 = w2 & 0xff
//! ```

use cranelift_entity::{EntityRef, SecondaryMap};
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::writes::overlap;
use crate::analysis::{Flow, Scope};
use crate::ir::{Block, ByteOrder, Cursor, End, Fields, Graph, Node, Op, Space, Term, Value, Values, table};
use crate::select::{Costs, Transfers, WORD, equality, memory};

/// How far a window may reach from its first load, and how wide it may be. The driver reads as far.
const REACH: i32 = 64;
/// How many windows stay open at once.
const MAX_OPEN: usize = 6;
/// How many levels of bit moves are looked through to find what a load is used for.
const DEPTH: u32 = 4;

struct Window {
    space: Space,
    address: Values,
    /// The first is where the read will be.
    loads: Vec<Value>,
    /// The offsets of the first load, of the lowest that may be read, and of the bytes that are needed.
    anchor: i32,
    floor: i32,
    start: i32,
    end: i32,
}

/// Windows by index, each with a bit for every byte near its anchor that may have been written since.
type Open = SmallVec<[(usize, u128); MAX_OPEN]>;

#[derive(Clone, Copy)]
struct Layout {
    start: i32,
    order: ByteOrder,
}

/// What the program does with a value that is made of loaded bytes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Use {
    Number,
    ComparedWith(u32),
    Written,
}

impl Use {
    fn least_cost(self) -> u32 {
        match self {
            Self::Number => 0,
            Self::ComparedWith(_) => equality::BRANCH_COST,
            Self::Written => WORD,
        }
    }
}

/// Replaces every [`Op::Load`]. Without `merge`, each gets a command of its own.
pub(crate) fn run(graph: &mut Graph, costs: &Costs, merge: bool) {
    let flow = graph.flow();
    let mut scope = Scope::new(graph, &flow);
    scope.walk(graph, |_, _| {});
    let windows = find_windows(graph, &flow, &scope, merge);
    let mut window_of: SecondaryMap<Value, Option<usize>> = table(graph.nodes.len());
    for (index, window) in windows.iter().enumerate() {
        window.loads.iter().for_each(|&load| window_of[load] = Some(index));
    }
    let users =
        if merge { find_users(graph, &window_of, windows.len()) } else { vec![Vec::new(); windows.len()] };
    let layouts: Vec<Layout> = windows
        .iter()
        .zip(&users)
        .map(|(window, users)| window.best_layout(graph, &scope, costs, users))
        .collect();

    let mut words: Vec<Vec<Value>> = vec![Vec::new(); windows.len()];
    for &block in flow.order() {
        for value in std::mem::take(&mut graph.blocks[block].body) {
            if let Some(index) = window_of[value] {
                let (window, layout) = (&windows[index], layouts[index]);
                let mut cursor = Cursor { site: graph.sites[value], graph, block };
                if window.loads[0] == value {
                    let count = window.words(layout) as u8;
                    let op = Op::Read {
                        space: window.space,
                        offset: layout.start,
                        words: count,
                        order: layout.order,
                    };
                    let read = cursor.add(op, &window.address);
                    words[index] = (0..count).map(|word| cursor.add(Op::Result(word), &[read])).collect();
                }
                graph.nodes[value] = layout.fields(&graph.nodes[value], |word| words[index][word]).to_node();
            }
            graph.blocks[block].body.push(value);
        }
    }
}

fn loaded_bytes(node: &Node) -> std::ops::Range<i32> {
    match node.op {
        Op::Load { offset, bytes, .. } => offset..offset + i32::from(bytes),
        _ => 0..0,
    }
}

fn find_windows(graph: &Graph, flow: &Flow, scope: &Scope, merge: bool) -> Vec<Window> {
    let disturbs =
        |&value: &Value| matches!(graph.nodes[value].op, Op::Call(_) | Op::AddToVector(_) | Op::Write { .. });
    let disturbed = flow.order().iter().filter(|&&block| graph.blocks[block].body.iter().any(disturbs));
    let disturbed_loops: FxHashSet<Block> = disturbed.flat_map(|&block| flow.loops(block)).collect();

    let mut windows: Vec<Window> = Vec::new();
    let mut left_open: SecondaryMap<Block, Open> = table(graph.blocks.len());
    for &block in flow.order() {
        let earlier = flow.predecessors(block).iter().filter(|&&from| !flow.goes_back(from, block));
        let mut open = earlier.map(|&from| left_open[from].clone()).reduce(common).unwrap_or_default();
        if disturbed_loops.contains(&block) || !flow.has_only_natural_loops(block) {
            open.clear();
        }
        for &value in &graph.blocks[block].body {
            let node = &graph.nodes[value];
            match node.op {
                Op::Load { space, .. } => {
                    let bytes = loaded_bytes(node);
                    let fits =
                        |&&(index, written): &&(usize, u128)| windows[index].can_serve(node, space, written);
                    if let Some(&(index, _)) = open.iter().rev().find(fits) {
                        let window = &mut windows[index];
                        (window.start, window.end) =
                            (window.start.min(bytes.start), window.end.max(bytes.end));
                        window.loads.push(value);
                        continue;
                    }
                    if merge {
                        if open.len() == MAX_OPEN {
                            open.remove(0);
                        }
                        open.push((windows.len(), 0));
                    }
                    windows.push(Window::new(graph, scope, space, value));
                }
                Op::Write { offset, bytes, .. } => {
                    let bounded = |base: Value| (base, scope.bounds(graph, base));
                    for (index, written) in
                        open.iter_mut().filter(|(index, _)| windows[*index].space == Space::Packet)
                    {
                        let window = &windows[*index];
                        let range = offset..offset + i32::from(bytes);
                        *written |=
                            window.bits(overlap(bounded(window.address[0]), bounded(node.args[0]), range));
                    }
                }
                Op::Call(_) | Op::AddToVector(_) => open.clear(),
                _ => {}
            }
        }
        // Past a branch, a load at a variable place in a value may rest on a check that the read precedes.
        open.retain(|&mut (index, _)| windows[index].space != Space::MapValue { position: None });
        left_open[block] = open;
    }
    windows
}

/// The windows that are open on both of two paths.
fn common(a: Open, b: Open) -> Open {
    let written_in_b =
        |index: usize| b.iter().find(|&&(other, _)| other == index).map(|&(_, written)| written);
    a.into_iter().filter_map(|(index, written)| Some((index, written | written_in_b(index)?))).collect()
}

/// For each window, the values made of its loads that something other than a bit move uses.
fn find_users(
    graph: &Graph,
    window_of: &SecondaryMap<Value, Option<usize>>,
    count: usize,
) -> Vec<Vec<(Fields, Use)>> {
    let mut roots: FxHashSet<(Value, Use)> = FxHashSet::default();
    for data in graph.blocks.values() {
        for node in data.body.iter().map(|&value| &graph.nodes[value]) {
            let usage = if matches!(node.op, Op::Write { .. }) { Use::Written } else { Use::Number };
            if !matches!(node.op, Op::Fields(_)) {
                roots.extend(node.args.iter().map(|&arg| (arg, usage)));
            }
        }
        let compared = match &data.end {
            End::Branch { test, .. } if test.op == Op::Equal => graph.as_constant(test.args[1]),
            _ => None,
        };
        let operands = data.end.operands().len();
        let usage = |at: usize| compared.filter(|_| at < operands).map_or(Use::Number, Use::ComparedWith);
        roots.extend(data.end.uses().enumerate().map(|(at, value)| (value, usage(at))));
    }
    let mut users = vec![Vec::new(); count];
    for (value, usage) in roots {
        let fields = Fields::flattened(graph, value, DEPTH);
        let mut windows: SmallVec<[usize; 4]> =
            fields.sources().filter_map(|source| window_of[source]).collect();
        windows.sort_unstable();
        windows.dedup();
        windows.into_iter().for_each(|index| users[index].push((fields.clone(), usage)));
    }
    users
}

impl Window {
    fn new(graph: &Graph, scope: &Scope, space: Space, load: Value) -> Self {
        let node = &graph.nodes[load];
        let bytes = loaded_bytes(node);
        let floor = match space {
            Space::Packet => scope.bounds(graph, node.args[0]).signed().0.saturating_neg(),
            Space::MapValue { position } => position.map_or(bytes.start, i32::saturating_neg),
        };
        let floor = floor.clamp(bytes.start - REACH, bytes.start);
        Self {
            space,
            address: node.args.clone(),
            loads: vec![load],
            anchor: bytes.start,
            floor,
            start: bytes.start,
            end: bytes.end,
        }
    }

    /// A bit for each of the offsets that is within reach.
    fn bits(&self, offsets: std::ops::Range<i64>) -> u128 {
        let below = |offset: i64| {
            let bit = (offset - i64::from(self.anchor - REACH)).clamp(0, 128) as u32;
            !u128::MAX.checked_shl(bit).unwrap_or(0)
        };
        below(offsets.end) & !below(offsets.start)
    }

    fn can_serve(&self, load: &Node, space: Space, written: u128) -> bool {
        let bytes = loaded_bytes(load);
        (space, &load.args) == (self.space, &self.address)
            && bytes.start >= self.floor
            && self.end.max(bytes.end) - self.start.min(bytes.start) <= REACH - 3
            && written & self.bits(bytes.start.into()..bytes.end.into()) == 0
    }

    fn words(&self, layout: Layout) -> usize {
        ((self.end - layout.start) as usize).div_ceil(4)
    }

    fn best_layout(&self, graph: &Graph, scope: &Scope, costs: &Costs, users: &[(Fields, Use)]) -> Layout {
        // The words do not exist yet, so they borrow the next free numbers.
        let word = |index: usize| Value::new(graph.nodes.len() + index);
        let zeros = |source: Value| if source < word(0) { scope.bounds(graph, source).zeros } else { 0 };
        let cost = |fields: &Fields, care: u32, into_transfer: bool| {
            costs.of(
                fields,
                care,
                &zeros,
                Transfers { into_transfer, is_transfer: &|source| source >= word(0) },
            )
        };
        let cost_below = |limit: u32, layout: Layout| {
            let laid_out =
                |source| self.loads.contains(&source).then(|| layout.fields(&graph.nodes[source], word));
            let user_cost = |(fields, usage): &(Fields, Use)| {
                let fields = fields.substitute(laid_out);
                match *usage {
                    Use::Number => cost(&fields, u32::MAX, false),
                    Use::ComparedWith(number) => equality::cost(&fields, number, &zeros),
                    Use::Written => {
                        let cost = |fields: Fields| cost(&fields, fields.covered() | fields.flip(), true);
                        cost(fields.clone().swap_bytes()).min(cost(fields))
                    }
                }
            };
            let command = memory::read_cost(self.words(layout))
                + memory::address_cost(graph, self.space, self.address[0], layout.start);
            // What the users cost at least counts from the start, so that a poor layout is dropped sooner.
            let within_limit = |sum: u32| Some(sum).filter(|&sum| sum < limit);
            let least =
                within_limit(command + users.iter().map(|(_, usage)| usage.least_cost()).sum::<u32>())?;
            users
                .iter()
                .try_fold(least, |sum, user| within_limit(sum + user_cost(user) - user.1.least_cost()))
        };
        let starts = (0..4).map(|skew| self.start - skew).chain((self.start > 3).then_some(0));
        let starts = starts.filter(|&start| start >= self.floor && self.end - start <= REACH);
        let layouts =
            starts.flat_map(|start| [ByteOrder::Little, ByteOrder::Big].map(|order| Layout { start, order }));
        let plain = Layout { start: self.start, order: ByteOrder::Little };
        let cheaper =
            |best: (u32, Layout), layout| cost_below(best.0, layout).map_or(best, |cost| (cost, layout));
        if users.is_empty() { plain } else { layouts.fold((u32::MAX, plain), cheaper).1 }
    }
}

impl Layout {
    /// A load's result in terms of the window's words.
    fn fields(self, load: &Node, word: impl Fn(usize) -> Value) -> Fields {
        Fields::from_terms(loaded_bytes(load).zip(0..).map(|(offset, byte)| {
            let index = (offset - self.start) as u32;
            let rotate = (32 + self.order.bit_of(index) - 8 * byte) % 32;
            Term { source: word(index as usize / 4), rotate, mask: 0xff << (8 * byte) }
        }))
    }
}
