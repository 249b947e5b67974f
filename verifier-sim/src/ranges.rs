//! Bounds on numbers that hold on every execution.
//!
//! The values that the walk sees do not: it prunes a path whose numbers differ only where safety does not
//! depend on them. This is a classic forward fixpoint instead, which joins all paths and widens at the head
//! of each loop, first to the constants that the loop compares with. It takes from the facts only where
//! pointers point and which edges exist.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use xdpfit_bpf::{AluOp, Helper, Insn, Operand, Program, Reg, Size, Slot, Width};

use crate::graph::{Block, Edge, Graph};
use crate::scalar::{Interval, View};
use crate::structure::STACK_LIMIT;
use crate::{Facts, Kernel, Scalar, SlotFacts};

const KERNEL: Kernel = Kernel::Latest;
/// Where a growing bound is tried besides the loop's own constants.
const USUAL_STOPS: [i64; 7] = [i32::MIN as i64, -1, 0, 0xff, 0xffff, i32::MAX as i64, u32::MAX as i64];
/// After growing this often, the bounds at the head of a loop go straight to their extremes.
const PATIENCE: u32 = 64;

/// Bounds on every register that hold on every execution.
#[derive(Clone, Debug)]
pub struct Ranges {
    before: FxHashMap<Slot, Box<[Scalar; 11]>>,
}

impl Ranges {
    /// Analyses a verified program. Global data counts as unknown, even if it is read-only.
    pub fn new(program: &Program, facts: &Facts) -> Self {
        let graph = Graph::new(program, facts);
        let mut before = FxHashMap::<Slot, Box<[Scalar; 11]>>::default();
        for (block, values) in graph.blocks.iter().zip(solve(program, facts, &graph)) {
            let Some(mut values) = values else { continue };
            for (slot, insn) in program.code.range(block.slots.clone()) {
                let known = before.entry(slot).or_insert_with(|| Box::new(values.regs));
                for (known, more) in known.iter_mut().zip(&values.regs) {
                    *known = known.join(more);
                }
                values.step(facts, block, slot, insn);
            }
        }
        Self { before }
    }

    /// What `reg` may hold before the instruction at `slot`. A pointer may be any number.
    pub fn before(&self, slot: Slot, reg: Reg) -> Scalar {
        self.before
            .get(&slot)
            .and_then(|regs| regs[reg.index()].aligned().reconciled())
            .unwrap_or(Scalar::UNKNOWN)
    }
}

/// The values at the start of each block, if it can be reached.
fn solve(program: &Program, facts: &Facts, graph: &Graph) -> Vec<Option<Values>> {
    let mut at_start: Vec<Option<Values>> = vec![None; graph.blocks.len()];
    let mut compared: Vec<Option<i64>> = vec![None; graph.blocks.len()];
    let mut growth = vec![0; graph.blocks.len()];
    for &root in &graph.roots {
        at_start[root] =
            Some(Values { regs: [Scalar::UNKNOWN; 11], saved: Vec::new(), stack: BTreeMap::new() });
    }
    let mut work: BTreeSet<usize> = graph.roots.iter().copied().collect();
    while let Some(index) = work.pop_first() {
        let (block, Some(mut values)) = (&graph.blocks[index], at_start[index].clone()) else { continue };
        for (slot, insn) in program.code.range(block.slots.clone()) {
            values.step(facts, block, slot, insn);
        }
        let last = program.code[block.last];
        compared[index] = values.compared_constant(last);
        for &(edge, next) in &block.successors {
            let Some(arriving) = values.clone().follow(edge, last, block.depth) else { continue };
            let merged = match &at_start[next] {
                None => arriving,
                Some(known) if next > index => known.merge(&arriving, Scalar::join),
                Some(known) => {
                    let stops =
                        if growth[next] < PATIENCE { stops(&compared[next..=index]) } else { Vec::new() };
                    known.merge(&arriving, |old, new| old.widen(new, &stops))
                }
            };
            if at_start[next].as_ref() != Some(&merged) {
                growth[next] += u32::from(next <= index);
                at_start[next] = Some(merged);
                work.insert(next);
            }
        }
    }
    at_start
}

fn stops(compared: &[Option<i64>]) -> Vec<i64> {
    let around = |&constant: &i64| [constant.saturating_sub(1), constant, constant.saturating_add(1)];
    let stops: BTreeSet<i64> = compared.iter().flatten().flat_map(around).chain(USUAL_STOPS).collect();
    stops.into_iter().collect()
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Values {
    regs: [Scalar; 11],
    /// R6 to R9 of each suspended caller.
    saved: Vec<[Scalar; 4]>,
    /// What was stored at a depth and offset, if it is still there. No two overlap.
    stack: BTreeMap<(u8, i64), (Size, Scalar)>,
}

impl Values {
    fn merge(&self, other: &Self, merge: impl Fn(&Scalar, &Scalar) -> Scalar) -> Self {
        let saved = self.saved.iter().zip(&other.saved);
        let stack = self.stack.iter().filter_map(|(&place, (size, set))| {
            let (_, other) = other.stack.get(&place).filter(|(other_size, _)| other_size == size)?;
            Some((place, (*size, merge(set, other))))
        });
        Self {
            regs: std::array::from_fn(|reg| merge(&self.regs[reg], &other.regs[reg])),
            saved: saved
                .map(|(ours, theirs)| std::array::from_fn(|reg| merge(&ours[reg], &theirs[reg])))
                .collect(),
            stack: stack.collect(),
        }
    }

    fn operand(&self, operand: Operand) -> Scalar {
        match operand {
            Operand::Reg(reg) => self.regs[reg.index()],
            Operand::Imm(imm) => Scalar::immediate(imm),
        }
    }

    fn compared_constant(&self, insn: Insn) -> Option<i64> {
        let Insn::Branch { width, left, right, .. } = insn else { return None };
        let constant = self.operand(right).as_constant().or(self.regs[left.index()].as_constant())?;
        Some(width.size().sign_extend(constant))
    }

    /// The values after leaving a block at `depth` that ends with `last`, unless they rule `edge` out.
    fn follow(mut self, edge: Edge, last: Insn, depth: u8) -> Option<Self> {
        let callee_saved = Reg::R6.index()..Reg::R10.index();
        match (edge, last) {
            (Edge::Call, _) => {
                self.saved.push(Reg::CALLEE_SAVED.map(|reg| self.regs[reg.index()]));
                self.regs[callee_saved].fill(Scalar::UNKNOWN);
            }
            (Edge::Return, _) => {
                self.regs[callee_saved].copy_from_slice(&self.saved.pop()?);
                self.stack.split_off(&(depth, i64::MIN));
                self.forget_arguments();
            }
            (_, Insn::Branch { width, cond, left, right, .. }) => {
                let outcomes = self.regs[left.index()].compare(cond, width, &self.operand(right), KERNEL);
                let [left_set, right_set] = if edge == Edge::Jump { outcomes.holds } else { outcomes.fails }?;
                if let Operand::Reg(right) = right {
                    self.regs[right.index()] = right_set;
                }
                self.regs[left.index()] = left_set;
            }
            _ => {}
        }
        Some(self)
    }

    fn forget_arguments(&mut self) {
        self.regs[Reg::R1.index()..=Reg::R5.index()].fill(Scalar::UNKNOWN);
    }

    fn step(&mut self, facts: &Facts, block: &Block, slot: Slot, insn: Insn) {
        let Some(known) = facts.at(block.context, slot) else { return };
        let reg = |reg: Reg| &self.regs[reg.index()];
        let result = match insn {
            Insn::Alu { width, op, dst, src } => Some(arithmetic(op, width, reg(dst), &self.operand(src))),
            Insn::Neg { width, dst } => reg(dst).negate(width, KERNEL),
            Insn::MovSx { width, from, src, .. } => Some(reg(src).sign_extend(from, width)),
            Insn::Swap { order, size, dst } => reg(dst).swap(order, size, KERNEL),
            Insn::LoadImm64 { value, .. } => Some(Scalar::constant(value)),
            Insn::Load { size, signed: true, base, offset, .. } => {
                Some(self.load(known, size, base, offset).sign_extend(size, Width::W64))
            }
            // A 32-bit field of the context may turn out to be a pointer.
            Insn::Load { size, base, offset, .. } => (size == Size::Double
                || facts.is_narrow_definition(slot))
            .then(|| self.load(known, size, base, offset)),
            Insn::Store { size, base, offset, src } => {
                let stored = self.operand(src).truncate(size);
                self.forget_stack(known, base, offset, size.bytes());
                self.stack
                    .extend(known.exact_stack_address(base, offset).map(|place| (place, (size, stored))));
                None
            }
            Insn::Atomic { width, base, offset, .. } => {
                self.forget_stack(known, base, offset, width.size().bytes());
                Some(Scalar::of_size(width.size()))
            }
            Insn::Call { .. } if facts.followed_callee(block.context, slot).is_some() => None,
            Insn::Call { .. } | Insn::CallHelper { .. } | Insn::LoadPacket { .. } => {
                for reg in Reg::ARGUMENTS {
                    self.forget_stack(known, reg, 0, known.size(reg).map_or(STACK_LIMIT, |size| *size.end()));
                }
                self.forget_arguments();
                match insn {
                    Insn::LoadPacket { size, .. } => Some(Scalar::of_size(size)),
                    Insn::CallHelper { helper: Helper::GET_PRANDOM_U32 } => Some(Scalar::of_size(Size::Word)),
                    _ => None,
                }
            }
            _ => None,
        };
        if let Some(dst) = insn.defines() {
            self.regs[dst.index()] = result.unwrap_or(Scalar::UNKNOWN);
        }
    }

    fn load(&self, known: &SlotFacts, size: Size, base: Reg, offset: i16) -> Scalar {
        match known.exact_stack_address(base, offset).and_then(|place| self.stack.get(&place)) {
            Some((stored, set)) if size <= *stored => set.truncate(size),
            _ => Scalar::of_size(size),
        }
    }

    fn forget_stack(&mut self, known: &SlotFacts, base: Reg, offset: i16, length: u32) {
        for (depth, bytes) in known.stack_bytes(base, offset, length) {
            self.stack.retain(|&(frame, start), (size, _)| {
                frame != depth || bytes.end <= start || start + i64::from(size.bytes()) <= bytes.start
            });
        }
    }
}

/// The results of `left op right`, also where Linux keeps no track of them.
fn arithmetic(op: AluOp, width: Width, left: &Scalar, right: &Scalar) -> Scalar {
    left.apply(op, width, right, KERNEL).unwrap_or_else(|| {
        let size = width.size();
        let (left, right) = (left.truncate(size), right.truncate(size));
        let max = match op {
            AluOp::Mod if right.umin() > 0 => left.umax().min(right.umax() - 1),
            AluOp::Div | AluOp::Mod | AluOp::Rsh => left.umax(),
            AluOp::Lsh if right.umax() < left.umax().leading_zeros().into() => left.umax() << right.umax(),
            _ => u64::MAX,
        };
        Scalar::between(View::U64, Interval::new(0, max.min(size.truncate(u64::MAX))))
    })
}
