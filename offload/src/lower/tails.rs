//! One copy of the instructions with which several blocks end alike, such as a verdict and its exit.

use rustc_hash::FxHashMap;

use crate::ir::graph::Graph;
use crate::ir::{Block, Body, End, Inst, Op};

/// Sharing costs a jump, and its label may split a read of the packet.
const LEAST_WORDS: usize = 3;

/// About what the driver spends.
fn words(insts: &[Inst], end: End) -> usize {
    let of_inst = |inst: &Inst| match inst.op {
        Op::Call(..) | Op::Transfer { .. } | Op::AtomicAdd(..) => 4,
        Op::Copy(..) | Op::Swap(..) | Op::Map(_) | Op::FrameAddress(_) => 2,
        _ => 1,
    };
    insts.iter().map(of_inst).sum::<usize>() + end.successors().len().max(1)
}

fn common_tail(body: &Body, one: Block, other: Block) -> usize {
    let pairs = body[one].insts.iter().rev().zip(body[other].insts.iter().rev());
    pairs.take_while(|(one, other)| (one.dst, &one.op) == (other.dst, &other.op)).count()
}

pub(super) fn share(body: &mut Body) {
    let mut changed = true;
    while std::mem::take(&mut changed) {
        // The blocks that end in each way, and were not yet found to share anything.
        let mut by_end = FxHashMap::<End, Vec<Block>>::default();
        for block in Graph::of(body).order.into_iter().skip(1).rev() {
            let end = body[block].end;
            let alike = by_end.entry(end).or_default();
            let best = alike
                .iter_mut()
                .map(|other| (common_tail(body, block, *other), other))
                .max_by_key(|&(length, _)| length);
            let Some((length, other)) = best.filter(|&(length, ref other)| {
                let insts = &body[block].insts;
                let is_duplicate = length == insts.len() && length == body[**other].insts.len();
                is_duplicate || words(&insts[insts.len() - length..], end) >= LEAST_WORDS
            }) else {
                alike.push(block);
                continue;
            };
            let kept = body[*other].insts.len() - length;
            if kept > 0 {
                let tail = body.add_block(end, body[*other].origin);
                body[tail].insts = body[*other].insts.split_off(kept);
                body[*other].end = End::Goto(tail);
                *other = tail;
            }
            let kept = body[block].insts.len() - length;
            body[block].insts.truncate(kept);
            body[block].end = End::Goto(*other);
            changed = true;
        }
        body.tidy_graph();
    }
}
