//! Moves words up from later blocks, to where they take the place of a lost cycle.
//!
//! [`super::slots`] looks only within a block. A slot that is still empty can take a word from a block that this one
//! dominates, if nothing on the way there depends on it, and no way out minds.
//!
//! ```text
//!       mem[read32, ...]                      mem[read32, ...], defer[1]
//!       br!=byte[$xfer_0, 0, 0, on#]    =>    alu[hash, hash, +, hash]
//!       ...                                   br!=byte[$xfer_0, 0, 0, on#]
//! on#:  alu[hash, hash, +, hash]              ...
//! ```

use xdpfit_nfp::{Form, Operation, Reg};

use super::slots::{BRANCH_SLOTS, JUMP_SLOTS, Live, moved};
use super::word::{Op, Storage, Word, groups};
use super::{BlockCode, Code, End, Target};
use crate::analysis::Flow;
use crate::ir::{Block, ENTRY};

/// How many blocks are looked at for each slot.
const REACH: usize = 8;

/// Starts the first read of the packet before its length is checked, so that the length is worked out in its slots.
/// Bytes past the end are harmless to read, and no frame from a wire is short enough to make it a waste.
pub(crate) fn read_first(code: &mut Code) {
    let flow = code.flow();
    let is_plain = |word: &Word| word.suits_slot() && !word.writes.meets(Storage::VECTOR);
    // Beside a loop, two cycles are not worth one more command for a runt.
    let has_loop = flow.order().iter().any(|&block| flow.is_cycle_entry(block));
    let entry = &code.blocks[ENTRY];
    if has_loop || entry.words.len() <= JUMP_SLOTS || !entry.words.iter().all(is_plain) {
        return;
    }
    let opening_read = |&side: &Block| {
        let first =
            groups(&code.blocks[side].words).next().filter(|_| flow.only_predecessor(side).is_some())?;
        first.last().is_some_and(reads_at_constant_offset).then_some((side, first.len()))
    };
    let Some((side, length)) = flow.successors(ENTRY).iter().find_map(opening_read) else { return };
    let read: Vec<Word> = code.blocks[side].words.drain(..length).map(|word| moved(&word)).collect();
    code.blocks[ENTRY].words.splice(0..0, read);
}

fn reads_at_constant_offset(word: &Word) -> bool {
    let Some(form @ Form::Command(command)) = word.form() else { return false };
    [Operation::READ32, Operation::READ32_SWAP].contains(&command.operation)
        && form.sources().all(|source: Reg| Storage::of_source(source) == Storage::VECTOR)
}

pub(crate) fn fill(code: &mut Code) {
    let flow = code.flow();
    let mut mover = Mover { live: Live::new(code, &flow), code };
    for (position, &block) in flow.order().iter().enumerate() {
        let later =
            flow.order()[position + 1..].iter().take(REACH).filter(|&&later| flow.dominates(block, later));
        let ways = Vec::from_iter(later.filter_map(|&later| Way::between(&flow, block, later)));
        mover.fill_waits(block, &ways);
        mover.fill_branch(block, &ways);
    }
}

/// All paths from the end of one block to the start of another.
struct Way {
    to: Block,
    through: Vec<Block>,
}

impl Way {
    /// None if it is long, or if `to` can run twice for one run of `from`.
    fn between(flow: &Flow, from: Block, to: Block) -> Option<Self> {
        let (mut through, mut pending) = (Vec::new(), flow.predecessors(to).to_vec());
        while let Some(block) = pending.pop() {
            if block == to || through.len() > REACH {
                return None;
            }
            if block != from && !through.contains(&block) {
                through.push(block);
                pending.extend(flow.predecessors(block));
            }
        }
        Some(Self { to, through })
    }

    fn includes(&self, target: Target) -> bool {
        target.block().is_some_and(|block| block == self.to || self.through.contains(&block))
    }
}

/// What the words that one is to pass read and write.
#[derive(Clone, Copy, Default)]
struct Passed {
    reads: Storage,
    writes: Storage,
    has_pinned: bool,
}

impl Passed {
    fn and(self, words: &[Word]) -> Self {
        words.iter().fold(self, |passed, word| Self {
            reads: passed.reads | word.reads,
            writes: passed.writes | word.writes,
            has_pinned: passed.has_pinned || word.is_pinned(),
        })
    }

    fn and_end_of(self, data: &BlockCode) -> Self {
        Self { reads: self.reads | data.end.reads(), ..self }.and(&data.slots)
    }

    fn admits(self, word: &Word) -> bool {
        !self.has_pinned && !word.writes.meets(self.reads | self.writes) && !word.reads.meets(self.writes)
    }
}

struct Mover<'a> {
    code: &'a mut Code,
    live: Live,
}

impl Mover<'_> {
    fn fill_waits(&mut self, block: Block, ways: &[Way]) {
        for at in (0..self.code.blocks[block].words.len()).rev() {
            while let wait = self.code.blocks[block].words[at]
                && let (Op::Plain(insn), Some(used @ ..JUMP_SLOTS)) = (wait.op, wait.slots_of_wait())
                && let Ok(longer) = insn.with_defer(used as u8 + 1)
            {
                let (data, slot) = (&self.code.blocks[block], at + used + 1);
                let passed = Passed::default().and(&[wait]).and(&data.words[slot..]).and_end_of(data);
                let Some(word) = ways.iter().find_map(|way| self.take_word(block, way, passed)) else {
                    break;
                };
                let data = &mut self.code.blocks[block];
                data.words[slot..].iter_mut().for_each(|passed| passed.stale |= word.writes);
                data.words.insert(slot, word);
                (data.words[at].op, data.words[at].state, data.state) = (Op::Plain(longer), None, None);
            }
        }
    }

    /// Only a word that both sides come to saves anything here.
    fn fill_branch(&mut self, block: Block, ways: &[Way]) {
        let End::Branch { targets, .. } = self.code.blocks[block].end else { return };
        for way in ways.iter().filter(|way| targets.iter().all(|&target| way.includes(target))) {
            while self.code.blocks[block].slots.len() < BRANCH_SLOTS
                && let Some(word) = self.take_word(block, way, Passed::default())
            {
                self.code.blocks[block].slots.push(word);
            }
        }
    }

    /// Removes a word from the end of `way` that can run before all on it, and before what is `passed` in `from`.
    fn take_word(&mut self, from: Block, way: &Way, mut passed: Passed) -> Option<Word> {
        for &block in &way.through {
            passed = passed.and(&self.code.blocks[block].words).and_end_of(&self.code.blocks[block]);
        }
        let targets =
            way.through.iter().chain([&from]).flat_map(|&block| self.code.blocks[block].end.targets());
        passed.reads |=
            targets.filter(|&&target| !way.includes(target)).map(|&exit| self.live.at(exit)).collect();

        let at = first_admitted(&self.code.blocks[way.to], passed)?;
        let word = moved(&self.code.blocks[way.to].words.remove(at));
        self.code.blocks[way.to].words[..at].iter_mut().for_each(|passed| passed.stale |= word.writes);
        self.live.add(way.to, word.writes);
        for &block in &way.through {
            let data = &mut self.code.blocks[block];
            data.words.iter_mut().for_each(|passed| passed.stale |= word.writes);
            data.state = None;
            self.live.add(block, word.writes);
        }
        Some(word)
    }
}

/// The first word that stands alone, fills no slot yet, and can pass the others before it.
fn first_admitted(data: &BlockCode, mut passed: Passed) -> Option<usize> {
    let mut slots_end = 0;
    for (at, word) in data.words.iter().enumerate().take(super::slots::REACH) {
        let feeds_next = data.words.get(at + 1).map_or(data.end.tests_flags(), |next| next.is_tied);
        if at >= slots_end && !word.is_tied && !feeds_next && word.suits_slot() && passed.admits(word) {
            return Some(at);
        }
        let is_call_with_slot = matches!(word.op, Op::Call { has_slot: true, .. });
        slots_end = slots_end.max(at + 1 + word.slots_of_wait().unwrap_or(is_call_with_slot.into()));
        passed = passed.and(&[*word]);
    }
    None
}
