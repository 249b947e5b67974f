//! Removes unreachable blocks, redundant parameters and dead values.

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;

use crate::analysis::Flow;
use crate::ir::{Block, Graph, Op, Value, Values, table};

/// Which instructions stay even though nothing needs them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Keep {
    Effects,
    /// Only parameters go, as SSA construction requires.
    Instructions,
}

/// For each parameter, the values that its edges pass.
pub(crate) type Incoming = FxHashMap<Value, Values>;

pub(crate) fn run(graph: &mut Graph, keep: Keep) {
    let flow = graph.flow();
    for block in graph.blocks.keys().filter(|&block| !flow.is_reachable(block)) {
        graph.take_block(block);
    }
    while replace_redundant_params(graph, &flow) {}
    let needed = needed(graph, keep);
    let mut kept_params: SecondaryMap<Block, Vec<bool>> = SecondaryMap::new();
    for (block, data) in graph.blocks.iter_mut() {
        data.body.retain(|&value| needed[value]);
        if data.params.iter().any(|&param| !needed[param]) {
            kept_params[block] = data.params.iter().map(|&param| needed[param]).collect();
            data.params.retain(|&param| needed[param]);
        }
    }
    for edge in graph.blocks.values_mut().flat_map(|data| data.end.edges_mut()) {
        let mut kept = kept_params[edge.to].iter();
        edge.args.retain(|_| kept.next() != Some(&false));
    }
}

pub(crate) fn incoming(graph: &Graph) -> Incoming {
    let mut incoming = Incoming::default();
    for edge in graph.blocks.values().flat_map(|data| data.end.edges()) {
        for (&param, &arg) in graph.blocks[edge.to].params.iter().zip(&edge.args) {
            incoming.entry(param).or_default().push(arg);
        }
    }
    incoming
}

/// The values that branches and the kept instructions depend on.
pub(crate) fn needed(graph: &Graph, keep: Keep) -> SecondaryMap<Value, bool> {
    let incoming = incoming(graph);
    let mut pending = Vec::new();
    for data in graph.blocks.values() {
        let is_kept = |&&value: &&Value| keep == Keep::Instructions || graph.nodes[value].op.has_effect();
        pending.extend(data.body.iter().filter(is_kept).chain(data.end.operands()));
    }
    let mut needed = table(graph.nodes.len());
    while let Some(value) = pending.pop() {
        if !std::mem::replace(&mut needed[value], true) {
            let node = &graph.nodes[value];
            let inputs = if node.op == Op::Param { incoming.get(&value) } else { Some(&node.args) };
            pending.extend_from_slice(inputs.map_or(&[], |inputs| inputs));
        }
    }
    needed
}

/// Replaces each parameter that always gets one value, or the same values as an earlier one.
fn replace_redundant_params(graph: &mut Graph, flow: &Flow) -> bool {
    let incoming = incoming(graph);
    let mut changed = false;
    for &block in flow.order() {
        let mut seen: FxHashMap<Values, Value> = FxHashMap::default();
        for param in graph.blocks[block].params.clone() {
            if graph.resolve(param) != param {
                continue;
            }
            let args: Values =
                incoming.get(&param).into_iter().flatten().map(|&arg| graph.resolve(arg)).collect();
            let same = only_value(graph, param, &args).unwrap_or_else(|| *seen.entry(args).or_insert(param));
            if same != param {
                graph.replace(param, same);
                changed = true;
            }
        }
    }
    if changed {
        graph.apply_replacements();
    }
    // Only a change that feeds an edge back to an earlier block can uncover more.
    changed && flow.order().iter().any(|&block| flow.is_cycle_entry(block))
}

fn only_value(graph: &Graph, param: Value, args: &[Value]) -> Option<Value> {
    let mut others = args.iter().copied().filter(|&arg| arg != param && arg != Graph::UNDEFINED);
    let Some(first) = others.next() else { return Some(Graph::UNDEFINED) };
    // A value that some edge lacks does not dominate the block, unless it floats.
    let is_available = matches!(graph.nodes[first].op, Op::Const(_)) || !args.contains(&Graph::UNDEFINED);
    (is_available && others.all(|arg| arg == first)).then_some(first)
}
