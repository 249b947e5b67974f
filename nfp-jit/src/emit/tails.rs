//! Tail merging: blocks that end in the same words and go the same way share one copy of them.
//!
//! An inlined "count it and drop" differs from its twins only in the key, so all but one shrink to a
//! store and a jump. Working on final words makes this independent of how the source was written.
//!
//! ```text
//! a: key = 1; count; br[drop#]          a: key = 1; br[tail#]
//! b: key = 2; count; br[drop#]    =>    b: key = 2
//!                                       tail: count; br[drop#]
//! ```

use rustc_hash::FxHashMap;

use super::slots::moved;
use super::word::{Op, Storage, Word, groups};
use super::{BlockCode, Code, End, Target};
use crate::ir::{Block, ENTRY};

pub(crate) fn run(code: &mut Code) {
    share_heads(code);
    loop {
        let flow = code.flow();
        // Sharing a branch adds a jump to one path, which is too dear inside a loop.
        let is_candidate = |block: &&Block| {
            let data = &code.blocks[**block];
            let is_jump = matches!(data.end, End::Jump(_));
            **block != ENTRY && (is_jump || flow.loop_depth(**block) == 0)
        };
        let mut pending = partition(flow.order().iter().filter(is_candidate).copied(), |block| {
            Some(code.blocks[block].end.clone())
        });
        let mut changed = false;
        while let Some(blocks) = pending.pop() {
            for alike in partition(blocks.into_iter(), |block| last_group(&code.blocks[block])) {
                share_tail(code, &alike);
                pending.push(alike);
                changed = true;
            }
        }
        if !changed {
            return;
        }
        code.skip_empty_blocks();
    }
}

/// Moves the words with which both sides of a branch begin to before it.
fn share_heads(code: &mut Code) {
    let flow = code.flow();
    for &block in flow.order() {
        let End::Branch { targets: [Target::Block(one), Target::Block(other)], .. } = code.blocks[block].end
        else {
            continue;
        };
        if [one, other].iter().any(|&side| flow.only_predecessor(side).is_none()) {
            continue;
        }
        let data = &code.blocks[block];
        let at = data.words.len() - data.comparison().len();
        let (reads, writes) =
            data.comparison().iter().fold((data.end.reads(), Storage::NONE), |(reads, writes), word| {
                (reads | word.reads, writes | word.writes)
            });
        let can_pass = |word: &Word| {
            word.suits_slot() && !word.writes.meets(reads | writes) && !word.reads.meets(writes)
        };
        let [first, second] = [one, other]
            .map(|side| &code.blocks[side])
            .map(|side| groups(&side.words[..side.words.len() - side.comparison().len()]));
        let alike = first.zip(second).take_while(|(a, b)| ops(a) == ops(b) && a.iter().all(can_pass));
        let length: usize = alike.map(|(group, _)| group.len()).sum();
        code.blocks[other].words.drain(..length);
        let head: Vec<Word> = code.blocks[one].words.drain(..length).map(|word| moved(&word)).collect();
        let data = &mut code.blocks[block];
        data.words[at..].iter_mut().for_each(|word| word.state = word.state.filter(|_| head.is_empty()));
        data.state = data.state.filter(|_| head.is_empty());
        data.words.splice(at..at, head);
    }
}

/// The sets of two or more blocks that have the same key, in the order of their first blocks.
fn partition<K: std::hash::Hash + Eq>(
    blocks: impl Iterator<Item = Block>,
    key: impl Fn(Block) -> Option<K>,
) -> Vec<Vec<Block>> {
    let mut positions = FxHashMap::default();
    let mut sets: Vec<Vec<Block>> = Vec::new();
    for (block, key) in blocks.filter_map(|block| Some((block, key(block)?))) {
        let position = *positions.entry(key).or_insert(sets.len());
        sets.resize_with(sets.len().max(position + 1), Vec::new);
        sets[position].push(block);
    }
    sets.retain(|set| set.len() > 1);
    sets
}

fn ops(group: &[Word]) -> Vec<Op> {
    group.iter().map(|word| word.op).collect()
}

/// What a block must have in common with another for sharing to save anything.
fn last_group(data: &BlockCode) -> Option<Vec<Op>> {
    let is_lone_branch = data.words.is_empty() && matches!(data.end, End::Branch { .. });
    groups(&data.words).next_back().map(ops).or(is_lone_branch.then(Vec::new))
}

fn share_tail(code: &mut Code, blocks: &[Block]) {
    let first = &code.blocks[blocks[0]];
    let common = |&block: &Block| {
        let pairs = groups(&first.words).rev().zip(groups(&code.blocks[block].words).rev());
        pairs.take_while(|(a, b)| ops(a) == ops(b)).map(|(a, _)| a.len()).sum::<usize>()
    };
    let length = blocks[1..].iter().map(common).min().unwrap_or(0);
    let mut shared =
        BlockCode::new(first.words[first.words.len() - length..].to_vec(), first.end.clone(), first.site);
    // The shared words stand for several BPF instructions, and do what any of their twins did.
    for &block in blocks {
        let words = &code.blocks[block].words;
        for (word, twin) in shared.words.iter_mut().zip(&words[words.len() - length..]) {
            (word.state, word.reads, word.writes) =
                (None, word.reads | twin.reads, word.writes | twin.writes);
        }
    }
    let shared = code.blocks.push(shared);
    for &block in blocks {
        let data = &mut code.blocks[block];
        data.words.truncate(data.words.len() - length);
        (data.end, data.state) = (End::Jump(Target::Block(shared)), None);
    }
}
