//! Which of a program's instructions have been run, and from where the others can be reached.

use std::cell::OnceCell;
use std::rc::Rc;

use fixedbitset::FixedBitSet;
use xdpfit_bpf::{Insn, Program, Slot};
use xdpfit_flow::{Direction, Flow};
use xdpfit_verifier_sim::{Kernel, Options, verify};

#[derive(Clone)]
pub(super) struct Coverage<'a> {
    program: &'a Program,
    /// The instructions that have not been run, without those that the verifier shows to be dead.
    unreached: FixedBitSet,
    live: usize,
    flow: Rc<OnceCell<Flow<usize>>>,
    /// The instructions from which control can flow to an unreached one.
    approaches: OnceCell<FixedBitSet>,
}

impl<'a> Coverage<'a> {
    pub(super) fn new(program: &'a Program) -> Self {
        let mut options = Options::for_kernel(Kernel::Linux6_12);
        let facts = verify(program, &options).ok();
        // What no caller can make a global function do is dead too.
        options.follow_global_calls = true;
        let has_global =
            program.functions.iter().any(|function| function.linkage != xdpfit_bpf::Linkage::Static);
        let facts = has_global.then(|| verify(program, &options).ok()).flatten().or(facts);
        let is_live = |&slot: &Slot| facts.as_ref().is_none_or(|facts| facts.joined(slot).is_some());
        let mut unreached = FixedBitSet::with_capacity(program.code.len());
        unreached.extend(program.code.iter().map(|(slot, _)| slot).filter(is_live).map(Slot::index));
        Self {
            program,
            live: unreached.count_ones(..),
            unreached,
            flow: Rc::default(),
            approaches: OnceCell::new(),
        }
    }

    /// Notes that `slots` were run. Returns whether any of them is new.
    pub(super) fn add(&mut self, slots: impl IntoIterator<Item = Slot>) -> bool {
        let mut is_new = false;
        for slot in slots {
            if self.unreached.contains(slot.index()) {
                self.unreached.remove(slot.index());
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

    pub(super) fn unreached(&self) -> impl Iterator<Item = Slot> {
        self.unreached.ones().map(|index| Slot(index as u32))
    }

    pub(super) fn is_complete(&self) -> bool {
        self.unreached.is_clear()
    }

    pub(super) fn leads_to_unreached(&self, slot: Slot) -> bool {
        let find_approaches = || {
            let mut found = self.unreached.clone();
            let flow = self.flow.get_or_init(|| flow_across_calls(self.program));
            flow.search(Direction::Backward, self.unreached.ones(), |node| !found.put(node));
            found
        };
        self.approaches.get_or_init(find_approaches).contains(slot.index())
    }
}

/// The graph of instructions, in which a function returns to all its callers by way of its last slot.
fn flow_across_calls(program: &Program) -> Flow<usize> {
    let last_of = |slot: Slot| program.function_at(slot).slots.end.index() - 1;
    let mut successors = vec![Vec::new(); program.code.len()];
    for (slot, insn) in program.code.iter() {
        let next = insn.falls_through().then(|| slot.after(insn));
        let targets = next.into_iter().chain(insn.target()).filter(|&target| target < program.code.end());
        successors[slot.index()].extend(targets.map(Slot::index));
        match insn {
            Insn::Exit => successors[slot.index()].push(last_of(slot)),
            Insn::Call { target } | Insn::LoadFunction { target, .. } => {
                successors[last_of(target)].push(slot.index())
            }
            _ => {}
        }
    }
    Flow::new(successors)
}
