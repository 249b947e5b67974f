//! Which 32-bit results need their high half cleared.
//!
//! BPF says that all do, but a 32-bit machine pays an instruction for each, and most are never looked at.
//! Linux marks every result that a 64-bit instruction reads. Here a backward analysis finds the *bits* that
//! can affect the program's behaviour ([`demand`]), through arithmetic, stack slots and calls, so a 64-bit
//! copy, spill or addition whose high half goes nowhere marks nothing.
//!
//! That analysis merges paths, and so may pair a definition with a use that no real path takes it to. The
//! walk does not, so only the definitions that it also saw read as 64 bits are kept.

mod demand;
mod patch;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use xdpfit_bpf::{Insn, Program, Slot};

use crate::{Facts, SlotFacts};

/// The 32-bit definitions whose high half must be cleared.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    readers: BTreeMap<Slot, Slot>,
    /// The definitions of either width whose high half is demanded.
    demanded: BTreeSet<Slot>,
}

impl Marks {
    /// Whether the high half of the result at `slot` must be cleared.
    pub fn contains(&self, slot: Slot) -> bool {
        self.readers.contains_key(&slot)
    }

    /// An instruction that reads the high half of the result at `slot`, if that is marked.
    pub fn reader(&self, slot: Slot) -> Option<Slot> {
        self.readers.get(&slot).copied()
    }

    /// Whether the high half of the result at `slot`, of either width, may affect what the program does.
    pub fn high_half_is_read(&self, slot: Slot) -> bool {
        self.demanded.contains(&slot)
    }

    /// Each marked definition, in order, with an instruction that reads its high half.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (Slot, Slot)> {
        self.readers.iter().map(|(&definition, &reader)| (definition, reader))
    }
}

/// Finds the 32-bit definitions whose high half must be cleared. The high half of any other may hold
/// anything, without changing what the program does.
pub fn marks(program: &Program, facts: &Facts) -> Marks {
    let mut marks = Marks::default();
    demand::solve(program, facts, |after, block, slot, insn| {
        if let Some(reader) = insn.defines().and_then(|reg| after.high_half_reader(block.depth, reg)) {
            marks.demanded.insert(slot);
            marks.readers.extend(facts.kernel_marks().contains(&slot).then_some((slot, reader)));
        }
    });
    marks
}

/// The instructions after which the program may depend on some byte of the stack that `watched` names.
///
/// It is given each instruction with its facts, and names ranges of offsets, each with the depth of its frame.
pub fn stack_live_after<Bytes: IntoIterator<Item = (u8, Range<i64>)>>(
    program: &Program,
    facts: &Facts,
    watched: impl Fn(Insn, &SlotFacts) -> Bytes,
) -> BTreeSet<Slot> {
    let mut live = BTreeSet::new();
    demand::solve(program, facts, |after, block, slot, insn| {
        let mut ranges = facts.at(block.context, slot).into_iter().flat_map(|known| watched(insn, known));
        if ranges.any(|bytes| after.includes_stack(bytes)) {
            live.insert(slot);
        }
    });
    live
}
