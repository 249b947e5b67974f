//! From allocated instructions to an image: real words, in blocks, and then in one line.

mod copies;
pub(crate) mod encode;
pub(crate) mod expand;
mod indexes;
pub(crate) mod layout;
mod operands;
pub(crate) mod slots;
pub(crate) mod tails;
pub(crate) mod upward;
mod word;

use cranelift_entity::PrimaryMap;
use xdpfit_nfp::{Condition, Form, Insn, Reg};

use crate::analysis::Flow;
use crate::ir::{Block, Site};
pub(crate) use copies::run as remove_repeated_copies;
pub(crate) use indexes::run as cover_index_writes;
pub(crate) use word::StateId;
use word::{Storage, Word};

#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
enum Target {
    Block(Block),
    /// The firmware's done address.
    Done,
}

impl Target {
    fn block(self) -> Option<Block> {
        match self {
            Self::Block(block) => Some(block),
            Self::Done => None,
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash, Debug)]
enum End {
    Jump(Target),
    /// Goes to the first target if `insn` would branch. If it tests flags, the block's last words set them.
    Branch {
        insn: Insn,
        targets: [Target; 2],
    },
    Return {
        address: Reg,
        calls: Vec<Site>,
        targets: Vec<Target>,
    },
}

impl End {
    fn targets(&self) -> &[Target] {
        match self {
            Self::Jump(target) => std::slice::from_ref(target),
            Self::Branch { targets, .. } => targets,
            Self::Return { targets, .. } => targets,
        }
    }

    fn targets_mut(&mut self) -> &mut [Target] {
        match self {
            Self::Jump(target) => std::slice::from_mut(target),
            Self::Branch { targets, .. } => targets,
            Self::Return { targets, .. } => targets,
        }
    }

    fn tests_flags(&self) -> bool {
        matches!(self, Self::Branch { insn, .. } if matches!(insn.form(), Form::Branch { .. }))
    }

    /// Where it goes if it finds two numbers equal.
    fn if_equal(&self) -> Option<Target> {
        let Self::Branch { insn, targets } = self else { return None };
        matches!(insn.form(), Form::Branch { condition: Condition::Equal, .. } | Form::BranchByte { .. })
            .then_some(targets[0])
    }

    fn reads(&self) -> Storage {
        match self {
            Self::Jump(_) => Storage::NONE,
            Self::Branch { insn, .. } => insn.form().sources().map(Storage::of_source).collect(),
            Self::Return { address, .. } => Storage::of_source(*address),
        }
    }
}

#[derive(Clone, Debug)]
struct BlockCode {
    words: Vec<Word>,
    end: End,
    /// Words that run after the branch has decided, whichever way it goes.
    slots: Vec<Word>,
    site: Site,
    /// Where the BPF registers are at the branch.
    state: Option<StateId>,
}

impl BlockCode {
    fn new(words: Vec<Word>, end: End, site: Site) -> Self {
        Self { words, end, slots: Vec::new(), site, state: None }
    }

    /// The last words, if they set the flags for its branch.
    fn comparison(&self) -> &[Word] {
        word::groups(&self.words).next_back().filter(|_| self.end.tests_flags()).unwrap_or_default()
    }

    /// Turns a branch whose targets are the same into a jump, and says whether it did.
    fn drop_idle_branch(&mut self) -> bool {
        let End::Branch { targets: [first, second], .. } = self.end else { return false };
        if first != second || !self.slots.is_empty() {
            return false;
        }
        // A comparison that keeps no result goes with its branch.
        let mut sets_flags = self.end.tests_flags();
        while sets_flags {
            sets_flags =
                self.words.pop_if(|word| word.writes == Storage::NONE).is_some_and(|word| word.is_tied);
        }
        self.end = End::Jump(first);
        true
    }
}

/// Words in blocks, before addresses are known.
pub(crate) struct Code {
    blocks: PrimaryMap<Block, BlockCode>,
}

impl Code {
    fn flow(&self) -> Flow {
        Flow::new(
            self.blocks.values().map(|data| data.end.targets().iter().filter_map(|target| target.block())),
        )
    }

    /// Sends edges past the blocks that only jump, and drops branches whose targets then agree.
    pub(crate) fn skip_empty_blocks(&mut self) {
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for block in self.blocks.keys().rev() {
                let end = &self.blocks[block].end;
                let onward: Vec<Target> =
                    end.targets().iter().map(|&target| self.past_empty_blocks(end, target)).collect();
                self.blocks[block].end.targets_mut().copy_from_slice(&onward);
                changed |= self.blocks[block].drop_idle_branch();
            }
        }
    }

    fn past_empty_blocks(&self, from: &End, target: Target) -> Target {
        let onward = |target: &Target| match &self.blocks[target.block()?] {
            BlockCode { words, end: End::Jump(next), .. } if words.is_empty() => Some(*next),
            _ => None,
        };
        // A return address is relocated as one within the image.
        let is_allowed = |target: &Target| target.block().is_some() || !matches!(from, End::Return { .. });
        // The limit only matters in an empty cycle, which the verifier has ruled out.
        let hops = std::iter::successors(Some(target), onward).take(self.blocks.len());
        hops.take_while(is_allowed).last().unwrap_or(target)
    }
}
