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

use std::cmp::Reverse;

use cranelift_entity::SecondaryMap;

use super::{Code, End, Target};
use crate::analysis::Flow;
use crate::ir::{Block, ENTRY, Site};

/// How much more often a loop goes round than it ends.
const LOOP_ITERATIONS: f32 = 8.0;
/// The odds that a test for equality holds in a loop, which is mostly a search.
const EQUAL_IN_LOOP: f32 = 0.25;

pub(crate) fn in_source_order(code: &Code) -> Vec<Block> {
    let flow = code.flow();
    code.blocks.keys().filter(|&block| flow.is_reachable(block)).collect()
}

/// `executions` tells how often a site ran on some traffic. What that shows counts before any guess.
pub(crate) fn run(code: &Code, executions: &dyn Fn(Site) -> Option<u64>) -> Vec<Block> {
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
    // In a loop a jump's cycles count for more than its word.
    let in_loop = |&(weight, from, to): &(f32, Block, Block)| {
        if flow.loop_depth(from).min(flow.loop_depth(to)) > 0 { weight } else { 0.0 }
    };
    edges.sort_by(|a, b| in_loop(b).total_cmp(&in_loop(a)));
    let runs = measured_runs(code, &flow, executions);
    edges.sort_by_cached_key(|&(_, from, to)| Reverse(flow.edge_count(from, to, |block| runs[block])));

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

/// How often each block ran, as far as its sites tell.
fn measured_runs(
    code: &Code,
    flow: &Flow,
    executions: &dyn Fn(Site) -> Option<u64>,
) -> SecondaryMap<Block, Option<u64>> {
    let mut runs = SecondaryMap::<Block, Option<u64>>::new();
    for &block in flow.order().iter().rev() {
        let data = &code.blocks[block];
        // A test for equality may be several branches, of which the first mostly decides unless the test holds.
        let earlier_part = flow.only_predecessor(block).filter(|&above| code.blocks[above].site == data.site);
        runs[block] = match (&data.end, earlier_part) {
            (End::Branch { .. }, Some(above)) => {
                let if_equal =
                    flow.successors(block).iter().find(|next| !flow.successors(above).contains(next));
                if_equal.and_then(|&next| runs[next]).or_else(|| executions(data.site))
            }
            (End::Branch { .. }, None) => executions(data.site),
            _ => data.words.iter().filter_map(|word| executions(word.site)).min(),
        };
    }
    runs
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
            false if flow.loop_depth(block) == 0 => (remaining[next] as f32).sqrt(),
            false if code.blocks[block].end.if_equal() == Some(Target::Block(next)) => EQUAL_IN_LOOP,
            false => 1.0,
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
