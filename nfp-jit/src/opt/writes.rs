//! Turns packet stores into few write commands.
//!
//! Each command makes the thread wait, so [`gather`] holds a block's stores back byte by byte until
//! something could notice, answers loads from them, and sends each run of adjacent bytes at once. When
//! the bytes' sources are final, [`split`] picks the cuts and byte orders that are cheapest to build.
//!
//! ```text
//! store 2 bytes of a at 0
//! store 2 bytes of b at 2       =>    write 8 bytes at 0: a & 0xffff | b << 16, c
//! store 4 bytes of c at 4
//! ```

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::analysis::{Bounds, Scope};
use crate::ir::{ByteOrder, Cursor, Fields, Graph, Node, Op, Site, Space, Term, Value};
use crate::select::{Costs, Transfers, WORD, memory};

/// The most bytes that one command writes.
const MAX_BYTES: usize = 32;

/// The most stores that are held back, each of which may keep a value alive.
const MAX_HELD: usize = 64;

/// Bytes on their way to offsets from one base. Each is in the low bits of its fields.
struct Pending {
    base: Value,
    bytes: BTreeMap<i32, (Fields, Site)>,
}

/// The offsets from `base` that may be the same bytes as the offsets `range` from `other`.
pub(super) fn overlap(base: (Value, Bounds), other: (Value, Bounds), range: Range<i32>) -> Range<i64> {
    let (start, end) = (i64::from(range.start), i64::from(range.end));
    let signed = |bounds: Bounds| (i64::from(bounds.signed().0), i64::from(bounds.signed().1));
    let ((base_min, base_max), (other_min, other_max)) = (signed(base.1), signed(other.1));
    // A valid address is small, so a base that is added to a 16-bit offset is right as a signed number.
    if base.0 == other.0 { start..end } else { other_min + start - base_max..other_max + end - base_min }
}

/// Replaces every [`Op::Store`]. Without `merge`, each gets a command of its own.
pub(crate) fn gather(graph: &mut Graph, merge: bool) {
    if !graph.nodes.values().any(|node| matches!(node.op, Op::Store { .. })) {
        return;
    }
    let flow = graph.flow();
    let mut scope = Scope::new(graph, &flow);
    scope.walk(graph, |_, _| {});
    for &block in flow.order() {
        let body = std::mem::take(&mut graph.blocks[block].body);
        let mut gatherer = Gatherer {
            cursor: Cursor { graph, block, site: Site::default() },
            scope: &scope,
            pending: Vec::new(),
            held: 0,
        };
        for value in body {
            gatherer.visit(value);
            if !merge || gatherer.held == MAX_HELD {
                gatherer.flush();
            }
        }
        gatherer.flush();
    }
    graph.apply_replacements();
}

struct Gatherer<'a> {
    cursor: Cursor<'a>,
    scope: &'a Scope<'a>,
    /// In the order in which they must reach the packet.
    pending: Vec<Pending>,
    held: usize,
}

impl Gatherer<'_> {
    fn visit(&mut self, value: Value) {
        let Node { op, args } = self.cursor.graph.nodes[value].clone();
        let site = self.cursor.graph.sites[value];
        match op {
            Op::Store { offset, bytes } => {
                let range = offset..offset + i32::from(bytes);
                let index = self.settle(args[0], range.clone()).unwrap_or_else(|| {
                    self.pending.push(Pending { base: args[0], bytes: BTreeMap::new() });
                    self.pending.len() - 1
                });
                let bytes =
                    range.zip(0..).map(|(at, byte)| (at, (Fields::of(args[1]).byte(8 * byte, 0), site)));
                self.pending[index].bytes.extend(bytes);
                self.held += 1;
                return;
            }
            Op::Load { space: Space::Packet, offset, bytes } => {
                let range = offset..offset + i32::from(bytes);
                if let Some(index) = self.settle(args[0], range.clone())
                    && self.pending[index].bytes.range(range.clone()).next().is_some()
                {
                    self.cursor.site = site;
                    let mut result = Fields::default();
                    for (at, byte) in range.zip(0..) {
                        let stored = self.pending[index].bytes.get(&at).map(|(stored, _)| stored.clone());
                        let load = Op::Load { space: Space::Packet, offset: at, bytes: 1 };
                        let source = stored.unwrap_or_else(|| Fields::of(self.cursor.add(load, &args)));
                        result = result.join(source.byte(0, 8 * byte));
                    }
                    let result = self.cursor.fields(result);
                    return self.cursor.graph.replace(value, result);
                }
            }
            Op::Call(_) | Op::AddToVector(_) => self.flush(),
            _ => {}
        }
        self.cursor.graph.blocks[self.cursor.block].body.push(value);
    }

    /// Sends what is pending if some of it may overlap `range` through another base. Returns where the
    /// bytes that are still pending for `base` are.
    fn settle(&mut self, base: Value, range: Range<i32>) -> Option<usize> {
        let bounded = |base: Value| (base, self.scope.bounds(self.cursor.graph, base));
        let may_overlap = |pending: &Pending| {
            let offsets = overlap(bounded(pending.base), bounded(base), range.clone());
            pending.base != base && pending.bytes.keys().any(|&at| offsets.contains(&at.into()))
        };
        if self.pending.iter().any(may_overlap) {
            self.flush();
        }
        self.pending.iter().position(|pending| pending.base == base)
    }

    fn flush(&mut self) {
        self.held = 0;
        for Pending { base, bytes } in std::mem::take(&mut self.pending) {
            let bytes: Vec<_> = bytes.into_iter().collect();
            for run in bytes.chunk_by(|a, b| a.0 + 1 == b.0).flat_map(|run| run.chunks(MAX_BYTES)) {
                let (offset, (_, site)) = run[0];
                self.cursor.site = site;
                let bytes: Vec<Fields> = run.iter().map(|(_, (byte, _))| byte.clone()).collect();
                emit(&mut self.cursor, base, offset, &bytes, ByteOrder::Little);
            }
        }
    }
}

/// Up to four bytes, each in the low bits of its fields, as a word of a transfer, and the bits that they fill.
fn word(bytes: &[Fields], order: ByteOrder) -> (Fields, u32) {
    let placed = || bytes.iter().zip((0..).map(|index| order.bit_of(index)));
    let terms = placed().flat_map(|(byte, bit)| {
        let moved = move |term: &Term| Term {
            rotate: (term.rotate + 32 - bit) % 32,
            mask: term.mask << bit,
            ..*term
        };
        byte.terms().iter().map(moved)
    });
    let (flip, filled) = placed()
        .fold((0, 0), |(flip, filled), (byte, bit)| (flip | byte.flip() << bit, filled | 0xff << bit));
    (Fields::from_terms(terms).xor(flip), filled)
}

fn emit(cursor: &mut Cursor, base: Value, offset: i32, bytes: &[Fields], order: ByteOrder) {
    let mut args = vec![base];
    args.extend(bytes.chunks(4).map(|bytes| cursor.fields(word(bytes, order).0)));
    cursor.add(Op::Write { offset, bytes: bytes.len() as u8, order }, &args);
}

/// Cuts each [`Op::Write`] where a second command is cheaper than moving bytes between words. Returns
/// whether there was any.
pub(crate) fn split(graph: &mut Graph, costs: &Costs) -> bool {
    if !graph.nodes.values().any(|node| matches!(node.op, Op::Write { .. })) {
        return false;
    }
    let flow = graph.flow();
    let mut scope = Scope::new(graph, &flow);
    scope.walk(graph, |_, _| {});
    let uses = graph.use_counts();
    for &block in flow.order() {
        for value in std::mem::take(&mut graph.blocks[block].body) {
            let Node { op: Op::Write { offset, bytes, order }, args } = graph.nodes[value].clone() else {
                graph.blocks[block].body.push(value);
                continue;
            };
            let byte = |index: u32| {
                let word = args[1 + index as usize / 4];
                let is_private = uses[word] == 1 || graph.as_constant(word).is_some();
                Fields::flattened(graph, word, is_private.into()).byte(order.bit_of(index), 0)
            };
            let bytes: Vec<Fields> = (0..bytes.into()).map(byte).collect();
            let address_cost =
                |start: usize| memory::address_cost(graph, Space::Packet, args[0], offset + start as i32);
            let cuts = cheapest_cuts(&bytes, address_cost, |word, care| {
                let places = Transfers { into_transfer: true, ..Transfers::NONE };
                costs.of(word, care, &|source| scope.bounds(graph, source).zeros, places)
            });
            let mut cursor = Cursor { site: graph.sites[value], graph, block };
            for (range, order) in cuts {
                emit(&mut cursor, args[0], offset + range.start as i32, &bytes[range], order);
            }
        }
    }
    true
}

/// The commands that write `bytes` at the least cost, by dynamic programming over their ends.
fn cheapest_cuts(
    bytes: &[Fields],
    address_cost: impl Fn(usize) -> u32,
    transfer_cost: impl Fn(&Fields, u32) -> u32,
) -> Vec<(Range<usize>, ByteOrder)> {
    // Many commands have a word in common, and planning one is the dear part.
    let word_costs = RefCell::new(FxHashMap::default());
    let word_cost = |range: Range<usize>, order: ByteOrder| {
        *word_costs.borrow_mut().entry((range.clone(), order)).or_insert_with(|| {
            let (fields, care) = word(&bytes[range], order);
            transfer_cost(&fields, care)
        })
    };
    let command_cost = |range: &Range<usize>| memory::write_cost(range.len()) + address_cost(range.start);
    let cheapest_command = |range: Range<usize>| {
        let in_order = |order| {
            let words =
                range.clone().step_by(4).map(|start| word_cost(start..range.end.min(start + 4), order));
            Command { cost: command_cost(&range) + words.sum::<u32>(), start: range.start, order }
        };
        std::cmp::min_by_key(in_order(ByteOrder::Little), in_order(ByteOrder::Big), |command| command.cost)
    };

    // Each word takes an instruction at least, so often no cut can pay for its command.
    let least_cost = |range: Range<usize>| command_cost(&range) + WORD * range.len().div_ceil(4) as u32;
    let whole = cheapest_command(0..bytes.len());
    if (1..bytes.len()).all(|cut| least_cost(0..cut) + least_cost(cut..bytes.len()) >= whole.cost) {
        return vec![(0..bytes.len(), whole.order)];
    }

    // For each number of bytes written, the last command of the cheapest way, with the cost of all of it.
    let mut best = vec![Command { cost: 0, start: 0, order: ByteOrder::Little }];
    for end in 1..=bytes.len() {
        let with_earlier = |last: Command| Command { cost: best[last.start].cost + last.cost, ..last };
        let ways = (0..end).map(|start| with_earlier(cheapest_command(start..end)));
        let cheapest = ways.min_by_key(|way| way.cost);
        best.extend(cheapest);
    }
    let mut cuts = Vec::new();
    let mut end = bytes.len();
    while end > 0 {
        let Command { start, order, .. } = best[end];
        cuts.insert(0, (start..end, order));
        end = start;
    }
    cuts
}

/// A write command that is being considered.
#[derive(Clone, Copy)]
struct Command {
    cost: u32,
    start: usize,
    order: ByteOrder,
}
