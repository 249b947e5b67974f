//! Removes unreachable blocks, redundant parameters and dead values.
//!
//! ```text
//! block1: v2 = v1 + 1                 block1: jump block3
//!         jump block3(v1)       =>    block2: jump block3
//! block2: jump block3(v1)             block3: store v1
//! block3(v3): store v3
//! ```

use std::ops::Range;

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
pub(crate) struct Incoming {
    parts: SecondaryMap<Value, Range<usize>>,
    args: Vec<Value>,
}

impl Incoming {
    pub(crate) fn new(graph: &Graph) -> Self {
        let edges =
            || graph.blocks.values().flat_map(|data| data.end.edges()).filter(|edge| !edge.args.is_empty());
        let mut edge_counts: SecondaryMap<Block, usize> = table(graph.blocks.len());
        edges().for_each(|edge| edge_counts[edge.to] += 1);
        let (mut parts, mut end): (SecondaryMap<Value, Range<usize>>, _) = (table(graph.nodes.len()), 0);
        for (block, data) in graph.blocks.iter() {
            for &param in &data.params {
                parts[param] = end..end;
                end += edge_counts[block];
            }
        }
        let mut args = vec![Graph::UNDEFINED; end];
        for edge in edges() {
            for (&param, &arg) in graph.blocks[edge.to].params.iter().zip(&edge.args) {
                args[parts[param].end] = arg;
                parts[param].end += 1;
            }
        }
        Self { parts, args }
    }

    /// The operands of `value`, or what is passed to it if it is a parameter.
    pub(crate) fn inputs<'a>(&'a self, graph: &'a Graph, value: Value) -> &'a [Value] {
        let node = &graph.nodes[value];
        if let Op::Param = node.op { &self.args[self.parts[value].clone()] } else { &node.args }
    }
}

pub(crate) fn run(graph: &mut Graph, keep: Keep) {
    let flow = graph.flow();
    for block in graph.blocks.keys().filter(|&block| !flow.is_reachable(block)) {
        graph.take_block(block);
    }
    let incoming = Incoming::new(graph);
    replace_redundant_params(graph, &flow, &incoming);
    let needed = needed(graph, &incoming, keep);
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

/// The values that branches and the kept instructions depend on.
pub(crate) fn needed(graph: &Graph, incoming: &Incoming, keep: Keep) -> SecondaryMap<Value, bool> {
    let mut pending = Vec::with_capacity(graph.nodes.len());
    for data in graph.blocks.values() {
        let is_kept = |&&value: &&Value| keep == Keep::Instructions || graph.nodes[value].op.has_effect();
        pending.extend(data.body.iter().filter(is_kept).chain(data.end.operands()));
    }
    let mut needed = table(graph.nodes.len());
    pending.retain(|&value| !std::mem::replace(&mut needed[value], true));
    while let Some(value) = pending.pop() {
        for &input in incoming.inputs(graph, value) {
            let input = graph.resolve(input);
            if !std::mem::replace(&mut needed[input], true) {
                pending.push(input);
            }
        }
    }
    needed
}

/// Replaces each parameter that always gets one value, or the same values as an earlier one.
fn replace_redundant_params(graph: &mut Graph, flow: &Flow, incoming: &Incoming) {
    // Only a change that feeds an edge back to an earlier block can uncover more.
    let has_cycle = flow.has_cycle();
    let mut seen: FxHashMap<(Block, Values), Value> = FxHashMap::default();
    loop {
        let mut changed = false;
        for &block in flow.order() {
            for index in 0..graph.blocks[block].params.len() {
                let param = graph.blocks[block].params[index];
                if graph.resolve(param) != param {
                    continue;
                }
                let args: Values =
                    incoming.inputs(graph, param).iter().map(|&arg| graph.resolve(arg)).collect();
                let same = only_value(graph, param, &args)
                    .unwrap_or_else(|| *seen.entry((block, args)).or_insert(param));
                if same != param {
                    graph.replace(param, same);
                    changed = true;
                }
            }
        }
        if changed {
            graph.apply_replacements();
        }
        if !(changed && has_cycle) {
            return;
        }
        seen.clear();
    }
}

fn only_value(graph: &Graph, param: Value, args: &[Value]) -> Option<Value> {
    let mut others = args.iter().copied().filter(|&arg| arg != param && arg != Graph::UNDEFINED);
    let Some(first) = others.next() else { return Some(Graph::UNDEFINED) };
    // A value that some edge lacks does not dominate the block, unless it floats.
    let is_available = matches!(graph.nodes[first].op, Op::Const(_)) || !args.contains(&Graph::UNDEFINED);
    (is_available && others.all(|arg| arg == first)).then_some(first)
}
