//! Copies the bodies of loops, so that one read serves several iterations, and one jump.
//!
//! Each copy keeps its own ways out, so nothing need be known of how often the loop runs. This comes before
//! [`super::promote`], while all that a loop leaves behind is in variables.
//!
//! ```text
//! block1: ...; branch block1, block2    =>    block1: ...; branch block3, block2
//!                                             block3: ...; branch block1, block2
//! ```

use cranelift_entity::PrimaryMap;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Block, End, Graph, Op, Site, Value};
use crate::lift::Origin;

/// A longer body gains next to nothing. This counts values as they are lifted, a dozen or so for an instruction.
const MAX_VALUES: usize = 2000;

pub(crate) fn run(graph: &mut Graph, origins: &mut PrimaryMap<Site, Origin>, more: usize) {
    for members in graph.flow().innermost_loops() {
        if !is_worth_copying(graph, &members) {
            continue;
        }
        let mut copies = vec![members.clone()];
        copies.extend((0..more).map(|_| copy(graph, origins, &members)));
        for (number, blocks) in copies.iter().enumerate() {
            for &block in blocks {
                for edge in graph.blocks[block].end.edges_mut() {
                    edge.to = match members.iter().position(|&member| member == edge.to) {
                        Some(0) => copies[(number + 1) % copies.len()][0],
                        Some(position) => blocks[position],
                        None => edge.to,
                    };
                }
            }
        }
    }
}

fn values_of<'a>(graph: &'a Graph, blocks: &'a [Block]) -> impl Iterator<Item = Value> {
    blocks
        .iter()
        .flat_map(|&block| graph.blocks[block].params.iter().chain(&graph.blocks[block].body))
        .copied()
}

fn is_worth_copying(graph: &Graph, members: &[Block]) -> bool {
    let values = FxHashSet::from_iter(values_of(graph, members));
    // Calls take far longer than a loop's own work, and checks of the lifted code name their values.
    let calls =
        |&value: &Value| matches!(graph.nodes[value].op, Op::Call(_) | Op::ReturnAddress(_) | Op::Fetched);
    let returns = |&block: &Block| matches!(graph.blocks[block].end, End::Return { .. });
    let escapes = |(block, value)| values.contains(&value) && !members.contains(&block);
    // What is observed must not change the code.
    let length = values.iter().filter(|&&value| graph.nodes[value].op != Op::Observe).count();
    length <= MAX_VALUES
        && !values.iter().any(calls)
        && !members.iter().any(returns)
        && !graph.uses().any(escapes)
}

/// New blocks with new values and sites. Their edges still lead where the old ones do.
fn copy(graph: &mut Graph, origins: &mut PrimaryMap<Site, Origin>, members: &[Block]) -> Vec<Block> {
    let mut sites = FxHashMap::default();
    let mut new_site = |site: Site| *sites.entry(site).or_insert_with(|| origins.push(origins[site]));
    let mut values = FxHashMap::default();
    for old in Vec::from_iter(values_of(graph, members)) {
        values.insert(old, graph.add(graph.nodes[old].clone(), new_site(graph.sites[old])));
    }
    let renamed = |value: Value| values.get(&value).copied().unwrap_or(value);
    for &new in values.values() {
        graph.nodes[new].args.iter_mut().for_each(|arg| *arg = renamed(*arg));
    }
    let copy_block = |&block: &Block| {
        let mut data = graph.blocks[block].clone();
        data.params.iter_mut().chain(&mut data.body).for_each(|value| *value = renamed(*value));
        data.end.map_uses(renamed);
        data.site = new_site(data.site);
        graph.blocks.push(data)
    };
    members.iter().map(copy_block).collect()
}
