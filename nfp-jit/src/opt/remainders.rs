//! Makes several bounds checks at one variable offset compare with what remains of the packet there.
//!
//! ```text
//!                                               v1 = length - offset
//! if length < offset + 2 goto drop        =>    if v1 <s 2 goto drop
//! if length < offset + 8 goto drop              if v1 <s 8 goto drop
//! ```

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

use crate::analysis::Scope;
use crate::ir::{Block, ENTRY, End, Graph, Node, Op, Value};

/// Sums and differences of numbers up to this keep their signs.
const SMALL: u32 = 1 << 29;
/// A larger constant takes a word to load.
const MAX_CONSTANT: u32 = 0xff;

pub(crate) fn run(graph: &mut Graph) {
    let (flow, uses, small) = (graph.flow(), graph.use_counts(), small_values(graph));
    let mut checks = BTreeMap::<[Value; 2], Vec<(Block, Value)>>::new();
    for &block in flow.order() {
        if let End::Branch { test: Node { op: Op::Below, args }, .. } = &graph.blocks[block].end
            && let (length, end) = (args[0], args[1])
            && let (Op::Add, &[offset, bytes]) = (&graph.nodes[end].op, &graph.nodes[end].args[..])
            && graph.as_constant(bytes).is_some_and(|bytes| bytes <= MAX_CONSTANT)
            && uses[end] == 1
            && small.contains(&length)
            && small.contains(&end)
        {
            checks.entry([length, offset]).or_default().push((block, bytes));
        }
    }
    for (operands, checks) in checks.into_iter().filter(|(_, checks)| checks.len() > 1) {
        let blocks = checks.iter().map(|&(block, _)| block);
        let home = blocks.reduce(|a, b| flow.common_dominator(a, b).unwrap_or(ENTRY)).unwrap_or(ENTRY);
        let remainder = graph.append(home, Node::new(Op::Sub, &operands), graph.blocks[home].site);
        for (block, bytes) in checks {
            if let End::Branch { test, .. } = &mut graph.blocks[block].end {
                *test = Node::new(Op::Less, &[remainder, bytes]);
            }
        }
    }
}

fn small_values(graph: &Graph) -> FxHashSet<Value> {
    let (flow, mut small) = (graph.flow(), FxHashSet::default());
    Scope::new(graph, &flow).walk(graph, |scope, value| {
        small.extend((scope.bounds(graph, value).max <= SMALL).then_some(value));
    });
    small
}
