//! Removes control flow that decides nothing.
//!
//! ```text
//! block1: if v1 == 0 goto block2 else block3
//! block2: jump block4                           =>    block1: jump block4
//! block3: jump block4
//! ```

use crate::ir::{Block, Edge, End, Graph};

/// The longest run of empty blocks that an edge is taken through. It also ends an empty cycle.
const MAX_HOPS: usize = 16;

pub(crate) fn run(graph: &mut Graph) {
    for block in graph.blocks.keys() {
        skip_empty_blocks(graph, block);
        if let End::Branch { edges: [holds, fails], .. } = &graph.blocks[block].end
            && holds == fails
        {
            graph.blocks[block].end = End::Jump(holds.clone());
        }
    }
    let flow = graph.flow();
    for &block in flow.order() {
        while let End::Jump(Edge { to, args }) = &graph.blocks[block].end
            && flow.predecessors(*to).len() == 1
        {
            let (to, args) = (*to, args.clone());
            let next = graph.take_block(to);
            next.params.iter().zip(args).for_each(|(&param, arg)| graph.replace(param, arg));
            let data = &mut graph.blocks[block];
            data.body.extend(next.body);
            (data.end, data.site) = (next.end, next.site);
        }
    }
    graph.apply_replacements();
}

fn skip_empty_blocks(graph: &mut Graph, block: Block) {
    for index in 0..graph.blocks[block].end.edges().len() {
        for _ in 0..MAX_HOPS {
            let to = graph.blocks[block].end.edges()[index].to;
            let next = &graph.blocks[to];
            match &next.end {
                End::Jump(onward) if next.params.is_empty() && next.body.is_empty() => {
                    graph.blocks[block].end.edges_mut()[index] = onward.clone();
                }
                _ => break,
            }
        }
    }
}
