//! Checks the invariants that every pass must keep.

use cranelift_entity::SecondaryMap;

use super::{Block, ENTRY, End, Graph, Op, Value};

/// Says what is wrong with the graph, if anything is.
pub(crate) fn validate(graph: &Graph) -> Result<(), String> {
    let flow = graph.flow();
    // Dominators come first in this order, so a definition is seen before its uses.
    let mut homes: SecondaryMap<Value, Option<Block>> = SecondaryMap::new();
    for &block in flow.order() {
        let data = &graph.blocks[block];
        let check_use = |homes: &SecondaryMap<Value, Option<Block>>, value: Value| {
            let floats = matches!(graph.nodes[value].op, Op::Const(_) | Op::Undefined);
            let reaches = homes[value].is_some_and(|home| flow.dominates(home, block));
            if floats || reaches {
                Ok(())
            } else {
                Err(format!("{value} is not defined at its use in {block}"))
            }
        };
        let mut results_of = None;
        for (position, &value) in data.params.iter().chain(&data.body).enumerate() {
            let node = &graph.nodes[value];
            node.args.iter().try_for_each(|&arg| check_use(&homes, arg))?;
            let is_placed_well = match node.op {
                Op::Param => position < data.params.len(),
                Op::Const(_) | Op::Undefined => false,
                Op::Result(_) => node.args.first().copied() == results_of,
                _ => position >= data.params.len() && !node.op.is_comparison(),
            };
            if !is_placed_well || homes[value].replace(block).is_some() {
                return Err(format!("{value} is out of place in {block}"));
            }
            if !matches!(node.op, Op::Result(_)) {
                results_of = Some(value);
            }
        }
        data.end.uses().try_for_each(|value| check_use(&homes, value))?;
        if matches!(&data.end, End::Branch { test, .. } if !test.op.is_comparison()) {
            return Err(format!("{block} branches on something that is no comparison"));
        }
        for edge in data.end.edges() {
            if edge.to == ENTRY || edge.args.len() != graph.blocks[edge.to].params.len() {
                return Err(format!("the edge from {block} does not fit {}", edge.to));
            }
        }
    }
    Ok(())
}
