//! Orders the blocks so that few need a jump, and the likely paths fall through.
//!
//! Edges are taken greedily into chains. A block that ends in a jump has only one way to save it, so it
//! chooses before one that ends in a branch, which is content with either successor.
//!
//! ```text
//!    beq[a#]; br[b#]                 beq[a#]
//! a: ...; br[done#]            =>    b: ...; br[done#]
//! b: ...; br[done#]                  a: ...; br[done#]
//! ```

use cranelift_entity::SecondaryMap;

use super::{Code, End, Target};
use crate::analysis::Flow;
use crate::ir::{Block, ENTRY};

/// How much more often a loop goes round than it ends.
const LOOP_ITERATIONS: f32 = 8.0;

pub(crate) fn in_source_order(code: &Code) -> Vec<Block> {
    let flow = code.flow();
    code.blocks.keys().filter(|&block| flow.is_reachable(block)).collect()
}

pub(crate) fn run(code: &Code) -> Vec<Block> {
    let flow = code.flow();
    let mut edges = weighted_edges(code, &flow);
    // Failing a jump's edge costs a word at once, and so does failing both edges of a branch.
    let urgency = |from: Block, to: Block| match &code.blocks[from].end {
        End::Jump(_) => 1,
        End::Branch { targets, .. } => {
            let is_private =
                |target: &Target| target.block().is_some_and(|block| flow.predecessors(block).len() == 1);
            u8::from(is_private(&Target::Block(to)) || !targets.iter().any(is_private))
        }
        End::Return { .. } => 0,
    };
    edges.sort_by(|a, b| urgency(b.1, b.2).cmp(&urgency(a.1, a.2)).then(b.0.total_cmp(&a.0)));

    let mut next: SecondaryMap<Block, Option<Block>> = SecondaryMap::new();
    let mut has_previous: SecondaryMap<Block, bool> = SecondaryMap::new();
    // For the first and last block of a chain, the other of the two.
    let mut other_end: SecondaryMap<Block, Option<Block>> = SecondaryMap::new();
    for (_, from, to) in edges {
        let (head, tail) = (other_end[from].unwrap_or(from), other_end[to].unwrap_or(to));
        let can_fall = !matches!(code.blocks[from].end, End::Return { .. });
        if can_fall && next[from].is_none() && !has_previous[to] && head != to && to != ENTRY {
            (next[from], has_previous[to]) = (Some(to), true);
            (other_end[head], other_end[tail]) = (Some(tail), Some(head));
        }
    }
    let heads = flow.order().iter().filter(|&&block| !has_previous[block]);
    heads.flat_map(|&head| std::iter::successors(Some(head), |&block| next[block])).collect()
}

/// Each edge with a guess at how often it is taken: a branch tends to stay in its loop, and otherwise to
/// go where there is more left to do.
fn weighted_edges(code: &Code, flow: &Flow) -> Vec<(f32, Block, Block)> {
    let successors =
        |block: Block| code.blocks[block].end.targets().iter().filter_map(|target| target.block());
    let mut remaining: SecondaryMap<Block, usize> = SecondaryMap::new();
    for &block in flow.order().iter().rev() {
        remaining[block] = code.blocks[block].words.len()
            + 1
            + successors(block).map(|next| remaining[next]).max().unwrap_or(0);
    }
    let mut frequency: SecondaryMap<Block, f32> = SecondaryMap::new();
    frequency[ENTRY] = 1.0;
    let mut edges = Vec::new();
    for &block in flow.order() {
        if flow.is_cycle_entry(block) {
            frequency[block] *= LOOP_ITERATIONS;
        }
        let appeal = |next: Block| match flow.loop_depth(next) < flow.loop_depth(block) {
            true => 1.0 / LOOP_ITERATIONS,
            false if flow.loop_depth(block) > 0 => 1.0,
            false => (remaining[next] as f32).sqrt(),
        };
        let total: f32 = successors(block).map(appeal).sum();
        for next in successors(block) {
            let weight = frequency[block] * appeal(next) / total;
            frequency[next] += weight;
            edges.push((weight, block, next));
        }
    }
    edges
}
