//! Turns variables into SSA values.
//!
//! Blocks are visited in reverse postorder, each starting from what its predecessors left in the
//! variables that are live. A join gets a parameter where they differ. The entry of a cycle gets one for
//! every live variable, and [`super::sweep`] drops those that the cycle never changes.
//!
//! ```text
//! block1: set x, v1; jump block3          block1: jump block3(v1)
//! block2: set x, v2; jump block3    =>    block2: jump block3(v2)
//! block3: v3 = get x                      block3(v3):
//! ```

use cranelift_entity::{EntityRef, SecondaryMap};
use xdpfit_flow::Liveness;

use crate::analysis::Flow;
use crate::ir::{Block, Graph, Node, Op, Site, Value};

/// How many variables, from the first, an [`Op::Observe`] reports: both halves of R0 to R9.
pub(crate) const OBSERVED: usize = 20;

pub(crate) type Observation = (Site, [Value; OBSERVED]);

/// Removes every `Get`, `Set` and `Observe`, and returns what the last saw.
pub(crate) fn run(graph: &mut Graph, variable_count: usize) -> Vec<Observation> {
    let flow = graph.flow();
    let live = variable_liveness(graph, &flow);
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
        for variable in live.live_in(block) {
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
        left[block] = live.live_out(block).map(|variable| (variable, current[variable])).collect();
    }

    for &block in flow.order() {
        for edge in graph.blocks[block].end.edges_mut() {
            edge.args.extend(joined[edge.to].iter().map(|&variable| value_in(&left[block], variable)));
        }
    }
    graph.apply_replacements();
    observations
}

fn variable_liveness(graph: &Graph, flow: &Flow) -> Liveness<Block> {
    Liveness::new(flow, |block, accesses| {
        for &value in &graph.blocks[block].body {
            match graph.nodes[value].op {
                Op::Get(variable) => accesses.read(variable.index()),
                Op::Set(variable) => accesses.write(variable.index()),
                _ => {}
            }
        }
    })
}
