//! Makes the variable addresses of commands ordinary sums, which other code can share.
//!
//! A command adds the packet's start to one operand and no more, so `base + offset` takes a word of its
//! own. In a loop over bytes, the check `length < base + offset + 1` takes another. Restated as
//! `base + offset < length`, it uses the address.
//!
//! ```text
//! if length < i + 15                v1 = i + 14
//! read packet[i] at 14        =>    if !(v1 < length)
//!                                   read packet[v1]
//! ```

use rustc_hash::FxHashSet;

use crate::analysis::Scope;
use crate::ir::{Cursor, End, Graph, Op, Value};

/// Returns whether anything changed.
pub(crate) fn run(graph: &mut Graph) -> bool {
    let addresses = separate_offsets(graph);
    if addresses.is_empty() {
        return false;
    }
    let (flow, uses) = (graph.flow(), graph.use_counts());
    let mut scope = Scope::new(graph, &flow);
    let mut sums: FxHashSet<Value> = FxHashSet::default();
    scope.walk(graph, |scope, value| {
        let node = &graph.nodes[value];
        if let (Op::Add, &[base, addend]) = (&node.op, &node.args[..])
            && let Some(offset) = graph.as_constant(addend).map(|addend| addend.wrapping_sub(1))
            && addresses.contains(&(base, offset))
            && uses[value] == 1
            && scope.bounds(graph, value).min > 0
        {
            sums.insert(value);
        }
    });
    for block in graph.blocks.keys() {
        if let End::Branch { test, edges } = &mut graph.blocks[block].end
            && test.op == Op::Below
            && sums.contains(&test.args[1])
        {
            test.args.reverse();
            edges.reverse();
            let (sum, site) = (test.args[0], graph.blocks[block].site);
            let address = Cursor { graph, block, site }.offset(sum, u32::MAX);
            graph.blocks[block].end.parts_mut().0[0] = address;
        }
    }
    true
}

/// Returns the variable bases of commands, each with its offset.
fn separate_offsets(graph: &mut Graph) -> FxHashSet<(Value, u32)> {
    let mut addresses = FxHashSet::default();
    for block in graph.blocks.keys() {
        for value in std::mem::take(&mut graph.blocks[block].body) {
            let node = &mut graph.nodes[value];
            if let Op::Read { offset, .. } | Op::Write { offset, .. } = &mut node.op {
                let (base, offset) = (node.args[0], std::mem::take(offset) as u32);
                graph.nodes[value].args[0] = match graph.as_constant(base) {
                    Some(base) => graph.constant(base.wrapping_add(offset)),
                    None => {
                        addresses.insert((base, offset));
                        Cursor { site: graph.sites[value], graph, block }.offset(base, offset)
                    }
                };
            }
            graph.blocks[block].body.push(value);
        }
    }
    addresses
}
