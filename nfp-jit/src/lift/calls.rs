//! BPF-to-BPF calls: which functions are copied to their callers, and where their frames lie.
//!
//! BPF has no recursion, so each function's frame has one fixed place. A function that is large and
//! called often is compiled once and returns through an address in a register. It has no calling
//! convention: its edges are ordinary ones, and allocation keeps the callers' values out of its way.

use std::collections::BTreeMap;
use std::mem::discriminant;

use cranelift_entity::EntityRef;
use xdpfit_bpf::{Insn, Program, Reg, Slot};
use xdpfit_flow::Flow;
use xdpfit_verifier_sim::{Facts, Region};

use super::Lifter;
use crate::Error;
use crate::ir::{Block, End, Graph, Op, Site, Variable};

/// What a call of a shared function costs over a copy, in BPF instructions: the return address, the
/// branch, the argument moves, and what the copy could have learned from its caller.
const CALL_OVERHEAD: usize = 10;

#[derive(Default)]
struct FunctionPlan {
    /// The offset of its frame pointer in the one stack that all frames share.
    top: u32,
    depth: u32,
    copies: usize,
    is_shared: bool,
}

pub(super) struct CallPlan {
    functions: BTreeMap<Slot, FunctionPlan>,
}

impl CallPlan {
    pub(super) fn new(program: &Program, facts: &Facts) -> Self {
        let code = |function: Slot| {
            let all = program.code.range(program.function_at(function).slots.clone());
            all.filter(|&(slot, _)| facts.joined(slot).is_some())
        };
        let callees = |function: Slot| {
            code(function)
                .filter_map(|(_, insn)| if let Insn::Call { target } = insn { Some(target) } else { None })
        };
        let start_of = |index: usize| program.functions[index].slots.start;
        let edges = |index| callees(start_of(index)).map(|callee| program.function_index(callee));
        let call_graph = Flow::new((0..program.functions.len()).map(edges));
        let callees_first: Vec<Slot> = call_graph.order().iter().rev().copied().map(start_of).collect();

        // One copy can serve all callers only if they all make it touch the same kinds of memory.
        let mut is_uniform: BTreeMap<Slot, bool> = BTreeMap::new();
        for &function in callees_first.iter().filter(|&&function| function != Slot(0)) {
            let own = code(function).all(|(slot, insn)| is_same_for_all_callers(facts, slot, insn));
            is_uniform.insert(function, own && callees(function).all(|callee| is_uniform[&callee]));
        }

        let mut functions: BTreeMap<Slot, FunctionPlan> = BTreeMap::new();
        for &function in callees_first.iter().rev() {
            let plan = functions.entry(function).or_default();
            plan.depth = facts.stack_depth(function).next_multiple_of(8);
            plan.top += plan.depth;
            let saved = plan.copies.saturating_sub(1).saturating_mul(code(function).count());
            plan.is_shared = saved > CALL_OVERHEAD.saturating_mul(plan.copies) && is_uniform[&function];
            let (top, copies) = (plan.top, if plan.is_shared { 1 } else { plan.copies.max(1) });
            for callee in callees(function) {
                let plan = functions.entry(callee).or_default();
                (plan.top, plan.copies) = (plan.top.max(top), plan.copies.saturating_add(copies));
            }
        }
        Self { functions }
    }

    pub(super) fn frame_top(&self, function: Slot) -> u32 {
        self.functions.get(&function).map_or(0, |plan| plan.top)
    }

    pub(super) fn stack_words(&self) -> usize {
        self.functions.values().map(|plan| plan.top as usize / 4).max().unwrap_or(0)
    }
}

fn is_same_for_all_callers(facts: &Facts, slot: Slot, insn: Insn) -> bool {
    let Some(joined) = facts.joined(slot) else { return true };
    let (pointers, is_helper) = match insn {
        Insn::Load { base, .. } | Insn::Store { base, .. } | Insn::Atomic { base, .. } => (vec![base], false),
        Insn::CallHelper { .. } => (Reg::ARGUMENTS.to_vec(), true),
        // A pointer and a number are added in different ways.
        Insn::Alu { op: xdpfit_bpf::AluOp::Add | xdpfit_bpf::AluOp::Sub, .. } => {
            return insn.uses().all(|reg| !super::maps::is_sometimes_value(joined.kinds(reg)));
        }
        _ => return true,
    };
    pointers.into_iter().all(|reg| {
        let mut targets = joined.targets(reg);
        targets.next().is_none_or(|first| match first.region {
            Region::Stack { function, .. } => {
                let is_same = |other: &xdpfit_verifier_sim::Target| {
                    matches!(other.region, Region::Stack { function: owner, .. } if owner == function)
                        && other.exact() == first.exact()
                };
                first.exact().is_some() && targets.all(is_same)
            }
            Region::Packet if !is_helper => {
                targets.all(|other| discriminant(&other.region) == discriminant(&first.region))
            }
            _ => targets.next().is_none(),
        })
    })
}

/// The one copy of a shared function.
pub(super) struct Subroutine {
    entry: Block,
    exit: Block,
    return_address: Variable,
    /// Each call, and the block that goes on after it.
    calls: Vec<(Site, Block)>,
}

impl Lifter<'_> {
    pub(super) fn call(&mut self, function: Slot) -> Result<(), Error> {
        let saved =
            Reg::CALLEE_SAVED.map(|reg| (reg, self.read_whole(reg).map(|half| (self.new_variable(), half))));
        saved.iter().flat_map(|(_, halves)| halves).for_each(|&(variable, half)| self.set(variable, half));
        if self.plan.functions[&function].is_shared {
            self.call_shared(function)?;
        } else {
            let context = self.context.and_then(|context| self.request.facts.callee(context, self.slot));
            self.enter_frame(function);
            self.function(function, context)?;
        }
        for (reg, halves) in saved {
            let value = halves.map(|(variable, _)| self.get(variable));
            self.write(reg, value);
        }
        Ok(())
    }

    /// Forgets what the callee cannot read, so that it is not live in the callers for its sake.
    fn enter_frame(&mut self, function: Slot) {
        [Reg::R0].into_iter().chain(Reg::CALLEE_SAVED).for_each(|reg| self.write(reg, [Graph::UNDEFINED; 2]));
        let FunctionPlan { top, depth, .. } = self.plan.functions[&function];
        for word in (top - depth) / 4..top / 4 {
            self.set(Variable::new(super::FIRST_STACK_VARIABLE + word as usize), Graph::UNDEFINED);
        }
    }

    fn call_shared(&mut self, function: Slot) -> Result<(), Error> {
        let (caller, site) = (self.out.block, self.out.site);
        if !self.subroutines.contains_key(&function) {
            let entry = self.out.new_block();
            self.out.block = entry;
            self.enter_frame(function);
            self.function(function, None)?;
            let subroutine = Subroutine {
                entry,
                exit: self.out.block,
                return_address: self.new_variable(),
                calls: Vec::new(),
            };
            self.subroutines.insert(function, subroutine);
            self.out.block = caller;
        }
        let after = self.out.new_block();
        let subroutine = self.subroutines.get_mut(&function).expect("it has just been made");
        subroutine.calls.push((site, after));
        let (entry, return_address) = (subroutine.entry, subroutine.return_address);
        let address = self.out.add(Op::ReturnAddress(site), &[]);
        self.set(return_address, address);
        self.out.jump(entry, &[]);
        self.out.block = after;
        Ok(())
    }

    pub(super) fn finish_subroutines(&mut self) {
        let resume = self.out.block;
        self.out.site = Site::default();
        for Subroutine { exit, return_address, calls, .. } in
            std::mem::take(&mut self.subroutines).into_values()
        {
            self.out.block = exit;
            let address = self.get(return_address);
            let (calls, edges) =
                calls.into_iter().map(|(site, after)| (site, crate::ir::Edge::from(after))).unzip();
            self.out.end(End::Return { address, calls, edges });
        }
        self.out.block = resume;
    }
}
