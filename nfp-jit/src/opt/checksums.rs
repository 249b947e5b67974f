//! Folds an Internet checksum with one addition.
//!
//! Adding a word to itself with its halves exchanged carries from the low half into the high one, which is just the
//! end-around carry that a second fold adds.
//!
//! ```text
//! v1 = (sum >> 16) + (sum & 0xffff)
//! v2 = (v1 >> 16) + v1                  =>    v1 = sum + (sum rotated by 16)
//! v3 = v2 & 0xffff                            v3 = v1 >> 16
//! ```

use rustc_hash::FxHashMap;

use crate::analysis::Scope;
use crate::ir::{Cursor, Fields, Graph, Node, Op, Value};

const HALF: u32 = 0xffff;
/// Through how many nodes of bit fields a use of a folded sum is followed.
const DEPTH: u32 = 3;

/// A value whose low half is `sum`, folded twice.
#[derive(Clone, Copy)]
struct Folded {
    sum: Value,
    /// Whether its high half is zero. Otherwise that may have a carry in it.
    is_clean: bool,
}

/// Returns whether anything changed.
pub(crate) fn run(graph: &mut Graph) -> bool {
    let folded = find(graph);
    let mut halves = FxHashMap::default();
    for &block in graph.flow().order().iter().filter(|_| !folded.is_empty()) {
        for value in std::mem::take(&mut graph.blocks[block].body) {
            let mut cursor = Cursor { site: graph.sites[value], graph, block };
            if let Some(&Folded { sum, is_clean }) = folded.get(&value) {
                let exchanged = cursor.fields(Fields::of(sum).rotate_right(16));
                let half = Fields::of(cursor.add(Op::Add, &[sum, exchanged])).shift_right(16);
                match is_clean {
                    true => graph.nodes[value] = half.to_node(),
                    false => drop(halves.insert(value, half)),
                }
            } else if let Some(node) = with_low_halves(graph, value, &halves) {
                graph.nodes[value] = node;
            }
            graph.blocks[block].body.push(value);
        }
    }
    !folded.is_empty()
}

fn find(graph: &Graph) -> FxHashMap<Value, Folded> {
    let (flow, mut found) = (graph.flow(), FxHashMap::default());
    Scope::new(graph, &flow).walk(graph, |scope, value| {
        let twice = || {
            let (once, is_clean) = fold(graph, scope, value)?;
            let (sum, is_first_clean) = fold(graph, scope, once)?;
            is_first_clean.then_some(Folded { sum, is_clean })
        };
        found.extend(twice().map(|folded| (value, folded)));
    });
    found
}

/// The word whose high half `value` adds to its low half (true), or to all of it (false).
fn fold(graph: &Graph, scope: &Scope, value: Value) -> Option<(Value, bool)> {
    let half_of = |half: Value, rotate: u32| {
        let fields = Fields::from_node(&graph.nodes[half]).filter(|fields| fields.flip() == 0)?;
        let &[term] = fields.terms() else { return None };
        let zeros = scope.bounds(graph, term.source).zeros.rotate_right(rotate);
        (term.rotate == rotate && term.mask | zeros & HALF == HALF).then_some(term.source)
    };
    let node = Some(&graph.nodes[value]).filter(|node| node.op == Op::Add)?;
    node.operand_orders().find_map(|[high, rest]| {
        let word = half_of(high, 16)?;
        (rest == word || half_of(rest, 0) == Some(word)).then_some((word, rest != word))
    })
}

/// The bit fields of `value` with `halves` in the place of their keys, if it takes no more than their low halves.
fn with_low_halves(graph: &Graph, value: Value, halves: &FxHashMap<Value, Fields>) -> Option<Node> {
    Fields::from_node(&graph.nodes[value])?;
    let fields = Fields::flattened(graph, value, DEPTH);
    let of_folds = fields.terms().iter().filter(|term| halves.contains_key(&term.source));
    let taken = of_folds.fold(0, |taken, term| taken | term.mask.rotate_left(term.rotate));
    (1..=HALF).contains(&taken).then(|| fields.substitute(|source| halves.get(&source).cloned()).to_node())
}
