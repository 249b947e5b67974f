//! The path on which a program was refused, as a graph of how each value was computed, and the tests on the way.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use xdpfit_bpf::{AluOp, Cond, Insn, Operand, Program, Reg, Slot};

use crate::structure::check;
use crate::walk::{GlobalCalls, walk};
use crate::{Options, Refusal, Region, Scalar, Value, Visit};

/// A value's history is followed through this many instructions.
const MOST_ANCESTORS: usize = 256;

/// A position in [`Trace::nodes`]. Later results have greater ones.
pub(super) type NodeId = usize;

/// The result of an instruction. A plain copy, to a register or through the stack, is the same node.
pub(super) struct Node {
    pub(super) slot: Slot,
    pub(super) insn: Insn,
    /// The operands of arithmetic; or for a load, an earlier load of the same bytes.
    pub(super) inputs: Vec<Held>,
    pub(super) value: Value,
}

/// What a register held at some point. A test may have narrowed it since its node was made.
#[derive(Clone, Copy)]
pub(super) struct Held {
    pub(super) node: Option<NodeId>,
    pub(super) value: Value,
}

impl Held {
    /// The number, if it can be more than one.
    pub(super) fn variable(&self) -> Option<&Scalar> {
        self.value.scalar().filter(|number| number.as_constant().is_none())
    }
}

/// A conditional jump on the path.
pub(super) struct Test {
    pub(super) slot: Slot,
    /// What held between the operands, on the side that the path took.
    pub(super) cond: Cond,
    /// The operands as it left them.
    pub(super) operands: [Held; 2],
    /// The nodes from this one on were made after it.
    pub(super) next_node: NodeId,
}

/// Bytes outside the stack: a region, a pointer's id, and an offset.
type Address = (Region, u32, i64);

#[derive(Default)]
pub(super) struct Trace {
    pub(super) nodes: Vec<Node>,
    pub(super) tests: Vec<Test>,
    /// The registers at the instruction that was refused.
    pub(super) at_end: Vec<Held>,
    /// Whether the path had come through that instruction before.
    pub(super) is_in_loop: bool,
    registers: [Option<NodeId>; 11],
    saved: Vec<[Option<NodeId>; 4]>,
    memory: FxHashMap<Address, NodeId>,
    previous: Option<(Slot, Insn)>,
}

impl Trace {
    /// Walks `program` again, if that ends in `refusal` with these `options`.
    pub(super) fn new(program: &Program, options: &Options, refusal: &Refusal) -> Option<Self> {
        check(program).ok()?;
        // The walk is depth first, so a visit replaces whatever came at its position or later on the last path.
        let (mut path, mut visits) = (Vec::new(), 0_u32);
        let result = walk(program, options, GlobalCalls::Opaque, &mut |visit| {
            path.truncate(visit.position());
            path.push(visits);
            visits += 1;
        });
        result.err().filter(|found| found == refusal)?;

        let (mut trace, mut path, mut visits) = (Self::default(), path.into_iter().peekable(), 0..);
        let _ = walk(program, options, GlobalCalls::Opaque, &mut |visit| {
            if path.next_if_eq(&visits.next().unwrap_or(0)).is_some() {
                trace.finish_previous(visit);
                if path.peek().is_some() {
                    trace.is_in_loop |= visit.slot() == refusal.slot;
                    trace.begin(program.code[visit.slot()], visit);
                } else {
                    trace.at_end = Reg::ALL.map(|reg| trace.held(visit, Operand::Reg(reg))).into();
                }
            }
        });
        Some(trace)
    }

    fn held(&self, visit: &Visit<'_>, operand: Operand) -> Held {
        match operand {
            Operand::Reg(reg) => Held { node: self.registers[reg.index()], value: *visit.reg(reg) },
            Operand::Imm(imm) => Held { node: None, value: Value::Scalar(Scalar::immediate(imm)) },
        }
    }

    /// Adds what only the state after an instruction shows.
    fn finish_previous(&mut self, now: &Visit<'_>) {
        let Some((slot, insn)) = self.previous else { return };
        if let Insn::Branch { cond, left, right, target, .. } = insn {
            let cond = if now.slot() == target { cond } else { cond.negated().unwrap_or(cond) };
            let operands = [Operand::Reg(left), right].map(|operand| self.held(now, operand));
            self.tests.push(Test { slot, cond, operands, next_node: self.nodes.len() });
        } else if let (Some(node), Some(reg)) = (self.nodes.last_mut(), insn.defines())
            && node.slot == slot
        {
            node.value = *now.reg(reg);
        }
    }

    fn begin(&mut self, insn: Insn, visit: &Visit<'_>) {
        self.previous = Some((visit.slot(), insn));
        let address = |base: Reg, offset: i16| {
            let pointer = visit.reg(base).pointer()?;
            Some((pointer.region, pointer.id, i64::from(pointer.offset) + i64::from(offset)))
        };
        let inputs = match insn {
            Insn::Alu { op: AluOp::Mov, dst, src: Operand::Reg(src), .. } => {
                return self.registers[dst.index()] = self.registers[src.index()];
            }
            Insn::Store { base, offset, src, .. } => {
                match (address(base, offset), self.held(visit, src).node) {
                    (Some(address), Some(node)) => self.memory.insert(address, node),
                    (address, _) => address.and_then(|address| self.memory.remove(&address)),
                };
                return;
            }
            Insn::Load { dst, base, offset, .. } => {
                let address = address(base, offset).filter(|&(region, ..)| region != Region::Context);
                let earlier = address.and_then(|address| self.memory.get(&address).copied());
                if let (Some((Region::Stack { .. }, ..)), Some(_)) = (address, earlier) {
                    return self.registers[dst.index()] = earlier;
                }
                self.memory.extend(address.map(|address| (address, self.nodes.len())));
                Vec::from_iter(earlier.map(|node| Held { node: Some(node), value: self.nodes[node].value }))
            }
            Insn::Exit => {
                let saved = self.saved.pop().unwrap_or_default();
                return self.registers[Reg::R6.index()..Reg::R10.index()].copy_from_slice(&saved);
            }
            Insn::Call { .. } => {
                self.saved.push(Reg::CALLEE_SAVED.map(|reg| self.registers[reg.index()]));
                Vec::new()
            }
            _ => insn.uses().map(|reg| self.held(visit, Operand::Reg(reg))).collect(),
        };
        if let Some(dst) = insn.defines() {
            self.registers[dst.index()] = Some(self.nodes.len());
            self.nodes.push(Node { slot: visit.slot(), insn, inputs, value: Value::Uninit });
        }
    }

    /// The variable numbers that the one at `node` was computed from, and itself.
    pub(super) fn ancestors(&self, node: Option<NodeId>) -> BTreeSet<NodeId> {
        let (mut found, mut pending) = (BTreeSet::new(), Vec::from_iter(node));
        while let Some(node) = pending.pop().filter(|_| found.len() < MOST_ANCESTORS) {
            if found.insert(node) {
                let inputs = self.nodes[node].inputs.iter().filter(|input| input.variable().is_some());
                pending.extend(inputs.filter_map(|input| input.node));
            }
        }
        found
    }

    /// The variable numbers that were added to `pointer` or subtracted from it, the latest first, and where.
    pub(super) fn offsets(&self, pointer: &Held) -> Vec<(Slot, Held)> {
        let moved_from = |node: &&Node| {
            let earlier = node.inputs.iter().find(|input| input.value.pointer().is_some())?;
            Some(&self.nodes[earlier.node?])
        };
        let moves = std::iter::successors(pointer.node.map(|node| &self.nodes[node]), moved_from);
        let amount =
            |node: &Node| Some((node.slot, *node.inputs.iter().find(|input| input.variable().is_some())?));
        moves.filter_map(amount).collect()
    }
}
