//! Which of a program's instructions have been run, and from where the others can be reached.

use std::cell::OnceCell;
use std::rc::Rc;

use fixedbitset::FixedBitSet;
use xdpfit_bpf::{Helper, Insn, Linkage, Program, Slot};
use xdpfit_flow::{Direction, Flow};
use xdpfit_verifier_sim::{Kernel, Options, verify};

use super::listing::Listing;

/// Instructions are known by their numbers in the listing.
#[derive(Clone)]
pub(super) struct Coverage<'a> {
    pub(super) listing: Listing<'a>,
    /// The instructions that have not been run, without those that the verifier shows to be dead.
    unreached: FixedBitSet,
    live: usize,
    flow: Rc<OnceCell<Flow<usize>>>,
    /// The instructions from which control can flow to an unreached one.
    approaches: OnceCell<FixedBitSet>,
}

impl<'a> Coverage<'a> {
    pub(super) fn new(program: &'a Program) -> Self {
        let listing = Listing::new(program);
        let mut unreached = FixedBitSet::with_capacity(listing.len());
        for (program, start) in listing.programs() {
            unreached.extend(live_slots(program).map(|slot| start.index() + slot.index()));
        }
        Self {
            listing,
            live: unreached.count_ones(..),
            unreached,
            flow: Rc::default(),
            approaches: OnceCell::new(),
        }
    }

    /// Notes that these instructions were run. Returns whether any of them is new.
    pub(super) fn add(&mut self, positions: &[Slot]) -> bool {
        let mut is_new = false;
        for position in positions {
            if self.unreached.contains(position.index()) {
                self.unreached.remove(position.index());
                self.approaches.take();
                is_new = true;
            }
        }
        is_new
    }

    /// How many instructions can run, for all that the verifier knows.
    pub(super) fn live(&self) -> usize {
        self.live
    }

    pub(super) fn unreached(&self) -> impl Iterator<Item = (&'a Program, Slot)> {
        self.unreached.ones().map(|index| self.listing.locate(Slot(index as u32)))
    }

    pub(super) fn is_complete(&self) -> bool {
        self.unreached.is_clear()
    }

    pub(super) fn leads_to_unreached(&self, position: Slot) -> bool {
        let find_approaches = || {
            let mut found = self.unreached.clone();
            let flow = self.flow.get_or_init(|| flow_across_calls(&self.listing));
            flow.search(Direction::Backward, self.unreached.ones(), |node| !found.put(node));
            found
        };
        self.approaches.get_or_init(find_approaches).contains(position.index())
    }
}

/// The instructions that the verifier visits, or all if it refuses the program.
fn live_slots(program: &Program) -> impl Iterator<Item = Slot> {
    let verified = |follow_global_calls| {
        let mut options = Options::for_kernel(Kernel::Linux6_12);
        options.follow_global_calls = follow_global_calls;
        verify(program, &options).ok()
    };
    // What no caller can make a global function do is dead too.
    let has_global = program.functions.iter().any(|function| function.linkage != Linkage::Static);
    let facts = has_global.then(|| verified(true)).flatten().or_else(|| verified(false));
    let slots = program.code.iter().map(|(slot, _)| slot);
    slots.filter(move |&slot| facts.as_ref().is_none_or(|facts| facts.joined(slot).is_some()))
}

/// The graph of instructions, in which a function returns to all its callers by way of its last slot.
fn flow_across_calls(listing: &Listing<'_>) -> Flow<usize> {
    let mut successors = vec![Vec::new(); listing.len()];
    for (program, start) in listing.programs() {
        let node = |slot: Slot| start.index() + slot.index();
        let last_of = |slot: Slot| node(program.function_at(slot).slots.end) - 1;
        for (slot, insn) in program.code.iter() {
            let next = insn.falls_through().then(|| slot.after(insn));
            let targets = next.into_iter().chain(insn.target()).filter(|&target| target < program.code.end());
            successors[node(slot)].extend(targets.map(node));
            match insn {
                Insn::Exit => successors[node(slot)].push(last_of(slot)),
                Insn::Call { target } | Insn::LoadFunction { target, .. } => {
                    successors[last_of(target)].push(node(slot))
                }
                Insn::CallHelper { helper: Helper::TAIL_CALL } => {
                    successors[node(slot)].extend(listing.programs().map(|(_, start)| start.index()));
                }
                _ => {}
            }
        }
    }
    Flow::new(successors)
}
