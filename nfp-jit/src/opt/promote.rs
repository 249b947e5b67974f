//! Turns variables into SSA values.
//!
//! Blocks are visited in reverse postorder, each starting from what its predecessors left in the
//! variables that are live. A join gets a parameter where they differ. The entry of a cycle gets one for
//! every live variable, and [`super::sweep`] drops those that the cycle never changes.

use cranelift_entity::{EntityRef, SecondaryMap};
use fixedbitset::FixedBitSet;

use crate::analysis::Flow;
use crate::ir::{Block, Graph, Node, Op, Site, Value, Variable};

/// How many variables, from the first, an [`Op::Observe`] reports: both halves of R0 to R9.
pub(crate) const OBSERVED: usize = 20;

pub(crate) type Observation = (Site, [Value; OBSERVED]);

/// Removes every `Get`, `Set` and `Observe`, and returns what the last saw.
pub(crate) fn run(graph: &mut Graph, variable_count: usize) -> Vec<Observation> {
    let flow = graph.flow();
    let live = live_on_entry(graph, &flow, variable_count);
    let mut observations = Vec::new();
    // For each block, the variables that its successors need, in order, with their values.
    let mut left: SecondaryMap<Block, Vec<(usize, Value)>> = SecondaryMap::new();
    let mut joined: SecondaryMap<Block, Vec<usize>> = SecondaryMap::new();
    let mut current = vec![Graph::UNDEFINED; variable_count];
    let value_in = |values: &[(usize, Value)], variable: usize| {
        values[values.partition_point(|&(at, _)| at < variable)].1
    };

    for &block in flow.order() {
        current.iter_mut().take(OBSERVED).for_each(|value| *value = Graph::UNDEFINED);
        for variable in live[block].ones() {
            let mut incoming = flow.predecessors(block).iter().map(|&from| value_in(&left[from], variable));
            let first = incoming.next().unwrap_or(Graph::UNDEFINED);
            current[variable] = if flow.is_cycle_entry(block) || incoming.any(|value| value != first) {
                let param = graph.add(Node::new(Op::Param, &[]), graph.blocks[block].site);
                graph.blocks[block].params.push(param);
                joined[block].push(variable);
                param
            } else {
                first
            };
        }
        let mut body = std::mem::take(&mut graph.blocks[block].body);
        body.retain(|&value| {
            let node = &graph.nodes[value];
            match node.op {
                Op::Get(variable) => graph.replace(value, current[variable.index()]),
                Op::Set(variable) => current[variable.index()] = graph.resolve(node.args[0]),
                Op::Observe => observations.push((graph.sites[value], std::array::from_fn(|at| current[at]))),
                _ => return true,
            }
            false
        });
        graph.blocks[block].body = body;
        left[block] =
            live_on_exit(graph, &live, block).ones().map(|variable| (variable, current[variable])).collect();
    }

    for &block in flow.order() {
        for edge in graph.blocks[block].end.edges_mut() {
            edge.args.extend(joined[edge.to].iter().map(|&variable| value_in(&left[block], variable)));
        }
    }
    graph.apply_replacements();
    observations
}

fn live_on_exit(graph: &Graph, live: &SecondaryMap<Block, FixedBitSet>, block: Block) -> FixedBitSet {
    let mut all = FixedBitSet::new();
    graph.blocks[block].end.edges().iter().for_each(|edge| all.union_with(&live[edge.to]));
    all
}

fn live_on_entry(graph: &Graph, flow: &Flow, variable_count: usize) -> SecondaryMap<Block, FixedBitSet> {
    let mut live: SecondaryMap<Block, FixedBitSet> = SecondaryMap::new();
    let has_cycle = flow.has_cycle();
    loop {
        let mut changed = false;
        for &block in flow.order().iter().rev() {
            let mut here = live_on_exit(graph, &live, block);
            here.grow(variable_count);
            for &value in graph.blocks[block].body.iter().rev() {
                let (variable, is_read): (Variable, _) = match graph.nodes[value].op {
                    Op::Get(variable) => (variable, true),
                    Op::Set(variable) => (variable, false),
                    _ => continue,
                };
                here.set(variable.index(), is_read);
            }
            changed |= here != live[block];
            live[block] = here;
        }
        if !(changed && has_cycle) {
            return live;
        }
    }
}
