//! Fills defer slots: the words after a branch or a wait that run before it takes effect.
//!
//! A filled slot is a cycle that is not lost. A word can come from before the branch, if nothing that
//! it passes depends on it. A whole side of it can too, if the other side does not mind, which saves that
//! side's jump. [`super::upward`] fills what is left.
//!
//! ```text
//! immed[gprA_0, 0x11, <<16]     =>    br[done#], defer[1]
//! br[done#]                           immed[gprA_0, 0x11, <<16]
//! ```

use cranelift_entity::SecondaryMap;
use xdpfit_flow::Direction;
use xdpfit_nfp::abi;

use super::word::{Op, Storage, Word, groups};
use super::{Code, End, Target};
use crate::analysis::Flow;
use crate::ir::Block;
use crate::mir::Cell;

/// How many words are looked through for each branch or command.
pub(super) const REACH: usize = 24;
pub(super) const JUMP_SLOTS: usize = 2;
pub(super) const BRANCH_SLOTS: usize = 3;

pub(super) struct Live(SecondaryMap<Block, Storage>);

impl Live {
    pub(super) fn new(code: &Code, flow: &Flow) -> Self {
        let mut live = Self(SecondaryMap::new());
        flow.fixpoint(Direction::Backward, |block| {
            let data = &code.blocks[block];
            let before_all =
                |words: &[Word], after| words.iter().rfold(after, |after, word| word.live_before(after));
            let after = data.end.targets().iter().map(|&target| live.at(target)).collect();
            let before = before_all(&data.words, before_all(&data.slots, after) | data.end.reads());
            std::mem::replace(&mut live.0[block], before) != before
        });
        live
    }

    pub(super) fn at(&self, target: Target) -> Storage {
        Storage::VECTOR | target.block().map_or(Storage::of(Cell::Single(abi::RESULT)), |block| self.0[block])
    }

    pub(super) fn add(&mut self, block: Block, storage: Storage) {
        self.0[block] |= storage;
    }

    /// Whether `words` can run on the way to `target` as well, with no effect there.
    fn allows(&self, words: &[Word], target: Target) -> bool {
        words.iter().all(|word| word.suits_slot() && !word.writes.meets(self.at(target)))
    }
}

/// A word that runs earlier than its BPF instruction, or on a path that lacks it, describes no state.
pub(super) fn moved(word: &Word) -> Word {
    Word { state: None, ..*word }
}

/// Moves each short side of a branch that only sets registers and jumps into the branch's slots.
pub(crate) fn absorb_short_sides(code: &mut Code) {
    let flow = code.flow();
    let live = Live::new(code, &flow);
    for &block in flow.order() {
        let End::Branch { targets, .. } = code.blocks[block].end else { continue };
        let onward = |index: usize| {
            let side = targets[index].block().filter(|&side| flow.predecessors(side).len() == 1)?;
            let (data, other) = (&code.blocks[side], targets[1 - index]);
            let End::Jump(onward) = data.end else { return None };
            // Falling into a side that has its target to itself costs no jump in the first place.
            let is_shared = onward.block().is_none_or(|next| flow.predecessors(next).len() > 1);
            (is_shared && data.words.len() <= BRANCH_SLOTS && live.allows(&data.words, other))
                .then_some((index, side, onward))
        };
        if let Some((index, side, onward)) =
            (0..2).filter_map(onward).min_by_key(|&(_, side, _)| code.blocks[side].words.len())
        {
            code.blocks[block].slots = code.blocks[side].words.iter().map(moved).collect();
            code.blocks[block].end.targets_mut()[index] = onward;
        }
    }
}

pub(crate) fn fill(code: &mut Code, order: &[Block]) {
    for (position, &block) in order.iter().enumerate() {
        let next = order.get(position + 1).map(|&next| Target::Block(next));
        let data = &mut code.blocks[block];
        let comparison = data.comparison().len();
        let settled = fill_waits(&mut data.words, comparison);
        let capacity = match data.end {
            End::Jump(target) if Some(target) == next => continue,
            End::Jump(_) => JUMP_SLOTS,
            _ => BRANCH_SLOTS,
        };
        let mut words = data.words.clone();
        let earlier = take_earlier(
            &mut words,
            settled,
            comparison,
            (data.end.reads(), Storage::NONE),
            capacity - data.slots.len(),
        );
        // A return is known to work with no slots or with all of them.
        if matches!(data.end, End::Return { .. }) && earlier.len() < capacity {
            continue;
        }
        data.words = words;
        data.state = data.state.filter(|_| earlier.is_empty());
        data.slots.splice(0..0, earlier);
    }
}

/// Fills the slots of commands and calls, leaving the last `reserved` words alone. Returns where the
/// last of their slots ends.
fn fill_waits(words: &mut Vec<Word>, reserved: usize) -> usize {
    let mut rest: std::collections::VecDeque<Word> = std::mem::take(words).into();
    let mut settled = 0;
    while let Some(mut word) = rest.pop_front() {
        let slots = match word.op {
            Op::Call { helper, .. } => {
                let slot = take_earlier(words, settled, 0, (Storage::NONE, Storage::NONE), 1);
                word.op = Op::Call { helper, has_slot: !slot.is_empty() };
                slot
            }
            Op::Plain(insn) if word.slots_of_wait().is_some() => {
                // The command sends its transfer registers only after its slots, so those may fill them.
                let address = insn.form().sources().map(Storage::of_source).collect();
                let mut slots =
                    take_earlier(words, settled, word.is_tied.into(), (address, word.writes), JUMP_SLOTS);
                slots.extend(take_later(&mut rest, reserved, &word, JUMP_SLOTS - slots.len()));
                word.op = insn.with_defer(slots.len() as u8).map_or(word.op, Op::Plain);
                slots
            }
            _ => {
                words.push(word);
                continue;
            }
        };
        words.push(Word { state: word.state.filter(|_| slots.is_empty()), ..word });
        words.extend(slots);
        settled = words.len();
    }
    settled
}

/// Removes up to `room` words, in order, that can run after all the others from `start` on and after
/// something that reads and writes as given. The last `reserved` words stay.
fn take_earlier(
    words: &mut Vec<Word>,
    start: usize,
    reserved: usize,
    (mut reads, mut writes): (Storage, Storage),
    room: usize,
) -> Vec<Word> {
    let mut taken: Vec<Word> = Vec::new();
    let (mut end, kept_from) = (words.len(), words.len() - reserved);
    let start = start.max(end.saturating_sub(REACH));
    while taken.len() < room {
        let Some(group) = groups(&words[..end]).next_back().filter(|group| end - group.len() >= start) else {
            break;
        };
        let range = end - group.len()..end;
        if group.iter().any(Word::is_pinned) {
            break;
        }
        let is_free = |word: &Word| {
            word.suits_slot() && !word.writes.meets(reads | writes) && !word.reads.meets(writes)
        };
        if range.end <= kept_from && taken.len() + group.len() <= room && group.iter().all(is_free) {
            let group: Vec<Word> = words.drain(range.clone()).map(|word| moved(&word)).collect();
            let late = group.iter().map(|word| word.writes).collect();
            words[range.start..].iter_mut().for_each(|passed| passed.stale |= late);
            taken.splice(0..0, group);
        } else {
            group.iter().for_each(|word| (reads, writes) = (reads | word.reads, writes | word.writes));
        }
        end = range.start;
    }
    taken
}

/// Removes up to `room` single words, in order, that can run while `command` is in flight.
fn take_later(
    rest: &mut std::collections::VecDeque<Word>,
    reserved: usize,
    command: &Word,
    room: usize,
) -> Vec<Word> {
    let (mut reads, mut writes) = (command.reads, command.writes);
    let mut taken = Vec::new();
    let mut at = 0;
    while taken.len() < room && at < REACH.min(rest.len() - reserved) && !rest[at].is_pinned() {
        let word = rest[at];
        let is_alone = !word.is_tied && rest.get(at + 1).is_none_or(|next| !next.is_tied);
        if is_alone && word.suits_slot() && !word.writes.meets(reads | writes) && !word.reads.meets(writes) {
            rest.remove(at);
            rest.iter_mut().take(at).for_each(|passed| passed.stale |= word.writes);
            taken.push(moved(&word));
        } else {
            (reads, writes, at) = (reads | word.reads, writes | word.writes, at + 1);
        }
    }
    taken
}
