//! One copy of the instructions with which several blocks end alike, such as a verdict and its exit.
//!
//! ```text
//! block1: r1 = 3; r0 = 1; return        block1: r1 = 3; goto block3
//! block2: r1 = 4; r0 = 1; return   =>   block2: r1 = 4; goto block3
//!                                       block3: r0 = 1; return
//! ```

use rustc_hash::FxHashMap;

use crate::ir::{Block, Body, End, Inst, Op};

/// Sharing costs a jump, and its label may split a read of the packet.
const LEAST_WORDS: usize = 3;
/// With how many of the latest blocks that end in the same way a block is compared.
const MAX_CANDIDATES: usize = 256;

/// The last `length` instructions of `block`, with which `other` ends too.
struct Tail {
    block: Block,
    other: Block,
    length: usize,
}

impl Tail {
    fn shared_by(body: &Body, block: Block, other: Block) -> Self {
        let pairs = body[block].insts.iter().rev().zip(body[other].insts.iter().rev());
        let length =
            pairs.take_while(|(one, another)| (one.dst, &one.op) == (another.dst, &another.op)).count();
        Self { block, other, length }
    }

    /// How many instructions of one of the two blocks come before it.
    fn start_in(&self, body: &Body, block: Block) -> usize {
        body[block].insts.len() - self.length
    }

    fn is_all_of_both_blocks(&self, body: &Body) -> bool {
        self.start_in(body, self.block) == 0 && self.start_in(body, self.other) == 0
    }

    /// About what the driver spends on it.
    fn words(&self, body: &Body) -> usize {
        let of_inst = |inst: &Inst| match inst.op {
            Op::Call(..) | Op::Transfer { .. } | Op::AtomicAdd(..) => 4,
            Op::Copy(..) | Op::Swap(..) | Op::Map(_) | Op::FrameAddress(_) => 2,
            _ => 1,
        };
        let block = &body[self.block];
        let of_end = block.end.successors().len().max(1);
        block.insts[self.start_in(body, self.block)..].iter().map(of_inst).sum::<usize>() + of_end
    }

    /// Leaves one copy, in a block of its own, and returns that.
    fn share(&self, body: &mut Body) -> Block {
        let shared = match self.start_in(body, self.other) {
            0 => self.other,
            start => body.split_block(self.other, start),
        };
        let start = self.start_in(body, self.block);
        body[self.block].insts.truncate(start);
        body[self.block].end = End::Goto(shared);
        shared
    }
}

pub(crate) fn share_tails(body: &mut Body) {
    // Blocks that have come to jump to one tail may now end alike themselves.
    while share_once(body) {}
}

/// Returns whether anything was shared.
fn share_once(body: &mut Body) -> bool {
    let (mut by_end, mut has_shared) = (FxHashMap::<End, Vec<Block>>::default(), false);
    for &block in body.graph().order()[1..].iter().rev() {
        let alike = by_end.entry(body[block].end).or_default();
        let first_candidate = alike.len().saturating_sub(MAX_CANDIDATES);
        let candidates = &mut alike[first_candidate..];
        let longest = candidates
            .iter()
            .map(|&other| Tail::shared_by(body, block, other))
            .max_by_key(|tail| tail.length);
        let Some(tail) =
            longest.filter(|tail| tail.is_all_of_both_blocks(body) || tail.words(body) >= LEAST_WORDS)
        else {
            alike.push(block);
            continue;
        };
        let shared = tail.share(body);
        candidates
            .iter_mut()
            .filter(|candidate| **candidate == tail.other)
            .for_each(|candidate| *candidate = shared);
        has_shared = true;
    }
    body.tidy_graph();
    has_shared
}
