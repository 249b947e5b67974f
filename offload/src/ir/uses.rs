//! How each variable of a function in single assignment is defined and used.

use cranelift_entity::{EntitySet, SecondaryMap};
use xdpfit_bpf::{AluOp, Cond, Slot, Width};

use super::graph::Graph;
use super::{Block, Body, End, LOW, Op, Test, Value, Var, mask};

pub(crate) struct Uses {
    /// A pass that rewrites a definition keeps this up to date.
    pub(crate) definitions: SecondaryMap<Var, Option<Op>>,
    pub(crate) home: SecondaryMap<Var, Option<Block>>,
    pub(crate) counts: SecondaryMap<Var, u32>,
    guarded: EntitySet<Var>,
}

impl Uses {
    pub(crate) fn of(body: &Body) -> Self {
        let (definitions, home, counts) = (SecondaryMap::new(), SecondaryMap::new(), SecondaryMap::new());
        let mut uses = Self { definitions, home, counts, guarded: EntitySet::new() };
        for (block, data) in &body.blocks {
            for inst in &data.insts {
                inst.op.reads().into_iter().for_each(|var| uses.counts[var] += 1);
                if let Some(dst) = inst.dst {
                    (uses.definitions[dst], uses.home[dst]) = (Some(inst.op.clone()), Some(block));
                }
            }
            data.end.reads().into_iter().for_each(|var| uses.counts[var] += 1);
        }
        uses.guard(body, bounded_operands(body));
        uses
    }

    pub(crate) fn definition(&self, value: Value) -> Option<&Op> {
        self.definitions[value.var()?].as_ref()
    }

    /// The definition of a value that has no other use, and so goes away with this one.
    pub(crate) fn sole_definition(&self, value: Value) -> Option<&Op> {
        self.definition(value.var().filter(|&var| self.counts[var] == 1)?.into())
    }

    /// Whether the program may be accepted only for what the verifier knows of the bounds of `var`.
    /// A rewrite must then not compute it in a way that the verifier follows less well.
    pub(crate) fn is_guarded(&self, var: Var) -> bool {
        self.guarded.contains(var)
    }

    /// Adds these variables to the guarded ones, with all that their bounds come from.
    pub(crate) fn guard(&mut self, body: &Body, mut pending: Vec<Var>) {
        // A bound passes from one side of a comparison to the other, and through the stack.
        let mut partners = SecondaryMap::<Var, Vec<Var>>::new();
        for block in body.blocks.values() {
            if let [left, right] = block.end.reads()[..] {
                partners[left].push(right);
                partners[right].push(left);
            }
        }
        let stores = Vec::from_iter(body.insts().filter_map(|inst| match inst.op {
            Op::Store(place, Value::Var(var)) if place.space == super::Space::Stack => Some((place, var)),
            _ => None,
        }));
        while let Some(var) = pending.pop() {
            if !self.guarded.insert(var) {
                continue;
            }
            pending.extend(&partners[var]);
            match &self.definitions[var] {
                Some(Op::Load(place)) => {
                    pending
                        .extend(stores.iter().filter(|(to, _)| to.may_overlap(*place)).map(|&(_, var)| var));
                }
                Some(op) => pending.extend(op.reads()),
                None => {}
            }
        }
    }
}

/// The operands that the verifier or the driver accepts by their bounds.
fn bounded_operands(body: &Body) -> Vec<Var> {
    let mut operands = Vec::new();
    for inst in body.insts() {
        match inst.op {
            Op::Pointer { .. } | Op::Call(..) | Op::Alu { op: AluOp::Mul, .. } => {
                operands.extend(inst.op.reads())
            }
            Op::Alu { op, .. } if op.is_division() => operands.extend(inst.op.reads()),
            Op::Alu { op, right, .. } if op.is_shift() => operands.extend(right.var()),
            _ => {}
        }
    }
    operands
}

/// The bits of each variable on which the function's behaviour may depend.
///
/// Only constants narrow a demand. Were known bits to do so, two operations could each be removed on the
/// strength of the other.
pub(crate) fn demanded_bits(body: &Body, graph: &Graph) -> SecondaryMap<Var, u64> {
    let mut demanded = SecondaryMap::<Var, u64>::new();
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for &block in graph.order().iter().rev() {
            let of_end = match body[block].end {
                End::Branch {
                    test: Test { width, cond: Cond::Set, right: Value::Const(bits), .. }, ..
                } => bits & mask(width.size()),
                End::Branch { test, .. } => mask(test.width.size()),
                // A verdict has 32 bits.
                _ if body.start == Slot(0) => LOW,
                _ => u64::MAX,
            };
            body[block].end.reads().into_iter().for_each(|var| demanded[var] |= of_end);
            for inst in body[block].insts.iter().rev() {
                let of_result = inst.dst.map_or(0, |dst| demanded[dst]);
                for (var, bits) in demands(&inst.op, of_result) {
                    changed |= inst.is_phi() && bits & !demanded[var] != 0;
                    demanded[var] |= bits;
                }
            }
        }
    }
    demanded
}

fn demands(op: &Op, of_result: u64) -> smallvec::SmallVec<[(Var, u64); 4]> {
    let each = |bits| op.reads().into_iter().map(|var| (var, bits)).collect();
    let pair = |pairs: [(Value, u64); 2]| {
        pairs.into_iter().filter_map(|(value, bits)| Some((value.var()?, bits))).collect()
    };
    match *op {
        Op::Copy(..) | Op::Phi(_) => each(of_result),
        Op::Conceal(_) => each(of_result & LOW),
        Op::Swap(size, _) => each(of_result.swap_bytes() >> (64 - size.bits())),
        Op::Store(place, value) => pair([(place.base, u64::MAX), (value, mask(place.size()))]),
        Op::Alu { width, op, left, right } => {
            let (of_left, of_right) =
                alu_demands(width, op, right.constant(), of_result & mask(width.size()));
            pair([(left, of_left), (right, of_right)])
        }
        _ => each(u64::MAX),
    }
}

fn alu_demands(width: Width, op: AluOp, right: Option<u64>, bits: u64) -> (u64, u64) {
    let all = mask(width.size());
    let amount = right.map(|amount| amount as u32 & (width.bits() - 1));
    match (op, amount) {
        (AluOp::And, _) => (bits & right.unwrap_or(all), bits),
        (AluOp::Or, _) => (bits & !right.unwrap_or(0), bits),
        (AluOp::Xor, _) => (bits, bits),
        (AluOp::Add | AluOp::Sub, _) => (super::bits::up_to(bits), super::bits::up_to(bits)),
        (AluOp::Lsh, Some(amount)) => (bits >> amount, 0),
        (AluOp::Rsh, Some(amount)) => (bits << amount & all, 0),
        (AluOp::Arsh, Some(amount)) => {
            let reads_sign = bits & !(all >> amount) != 0;
            (bits << amount & all | u64::from(reads_sign) << (width.bits() - 1), 0)
        }
        (AluOp::Lsh | AluOp::Rsh | AluOp::Arsh, None) => (all, u64::MAX),
        // The driver picks or refuses these by the range of all 64 bits, whatever their width.
        _ => (u64::MAX, u64::MAX),
    }
}
