//! Merges bounds checks.
//!
//! A parser checks the length once for each header. Where a check, the later one and every branch
//! between them give up in the same way, with no effect in between, a packet that fails the later
//! check ends up there in any case. The first check then takes the later one's limit, and
//! [`super::simplify`] finds the later one decided.
//!
//! ```text
//! if length < 14 goto pass            if length < 34 goto pass
//! if type != IPV4 goto pass     =>    if type != IPV4 goto pass
//! if length < 34 goto pass            if length < 34 goto pass
//! ```

use crate::analysis::Flow;
use crate::ir::{Block, Edge, End, Graph, Op, Value};

pub(crate) fn run(graph: &mut Graph) {
    let flow = graph.flow();
    // Backward, so that each check needs to look only as far as the next.
    for &block in flow.order().iter().rev() {
        let Some((value, limit, [failure, next])) = lower_limit(graph, block) else { continue };
        if let Some(later) = next_limit(graph, &flow, value, failure, next.to).filter(|&later| later > limit)
        {
            let later = graph.constant(later);
            graph.blocks[block].end.parts_mut().0[1] = later;
        }
    }
}

/// The value, limit and edges of a block that ends by testing `value < limit`.
fn lower_limit(graph: &Graph, block: Block) -> Option<(Value, u32, &[Edge; 2])> {
    match &graph.blocks[block].end {
        End::Branch { test, edges } if test.op == Op::Below => {
            Some((test.args[0], graph.as_constant(test.args[1])?, edges))
        }
        _ => None,
    }
}

fn next_limit(graph: &Graph, flow: &Flow, value: Value, failure: &Edge, mut block: Block) -> Option<u32> {
    loop {
        let data = &graph.blocks[block];
        let End::Branch { edges, .. } = &data.end else { return None };
        if flow.predecessors(block).len() > 1
            || data.body.iter().any(|&value| graph.nodes[value].op.has_effect())
        {
            return None;
        }
        let failing = edges.iter().position(|edge| edge == failure)?;
        match lower_limit(graph, block) {
            Some((tested, limit, _)) if tested == value && failing == 0 => return Some(limit),
            _ => block = edges[1 - failing].to,
        }
    }
}
