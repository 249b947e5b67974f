//! Turns terms that are masked by one bit back into branches.
//!
//! LLVM makes `if (bit) sum ^= term` branchless, as in CRCs and Toeplitz hashes. Spreading the bit costs the driver a
//! copy and three words, and testing it costs two or three in all.
//!
//! ```text
//! v3 = lsh32 v1, 28
//! v4 = arsh32 v3, 31         =>    v7 = xor32 v1, -1
//! v5 = and32 v2, v4                v6 = if set32 v7, 8: v0, else: xor32 v0, v2
//! v6 = xor32 v0, v5
//! ```
//!
//! The terms of a sum may come in any order. So those that are one value shifted right by different amounts are taken
//! from the least amount up, which lets that value be shifted in place.

use cranelift_entity::EntitySet;
use rustc_hash::FxHashMap;
use xdpfit_bpf::{AluOp, Cond, Width};

use crate::ir::bits::{Bit, Provenance};
use crate::ir::uses::Uses;
use crate::ir::{Body, Builder, Op, Test, Value, Var, ssa};

/// `source >> shift`, if one bit of `flags` is set or, with `inverted`, clear.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct MaskedTerm {
    source: Value,
    shift: u64,
    flags: Var,
    bit: u8,
    inverted: bool,
}

/// A tree of one associative operation.
struct Sum {
    width: Width,
    op: AluOp,
    plain: Vec<Value>,
    masked: Vec<MaskedTerm>,
}

pub(crate) fn branch_on_bits(body: &mut Body) {
    let may_spread_a_bit = |op: &Op| {
        matches!(op, Op::Alu { op: AluOp::Arsh, .. } | Op::Alu { op: AluOp::Sub, left: Value::Const(0), .. })
    };
    if !body.insts().any(|inst| may_spread_a_bit(&inst.op)) {
        return;
    }
    let mut sums = masked_sums(body);
    if sums.is_empty() {
        return;
    }
    ssa::leave(body);
    body.replace_each(|builder, inst| match inst.dst.and_then(|dst| Some((dst, sums.remove(&dst)?))) {
        Some((dst, sum)) => sum.build(builder, dst),
        None => builder.push(inst),
    });
    ssa::enter(body);
}

/// The largest sums that have masked terms, by their results.
fn masked_sums(body: &Body) -> FxHashMap<Var, Sum> {
    let (graph, uses) = (body.graph(), Uses::of(body));
    let provenance = Provenance::of(body, &graph, &uses);
    let (mut sums, mut inner) = (FxHashMap::default(), EntitySet::new());
    for &block in graph.order().iter().rev() {
        let is_near = |var| uses.home[var] == Some(block) || !graph.is_in_cycle(block);
        let finder = Finder { uses: &uses, provenance: &provenance, is_near: &is_near };
        for inst in body[block].insts.iter().rev() {
            if let Op::Alu { width, op: op @ (AluOp::Add | AluOp::Or | AluOp::Xor), left, right } = inst.op
                && let Some(dst) = inst.dst.filter(|&dst| !inner.contains(dst) && !uses.is_guarded(dst))
            {
                let sum = finder.sum(width, op, vec![left, right], &mut inner);
                sums.extend((!sum.masked.is_empty()).then_some((dst, sum)));
            }
        }
    }
    sums
}

struct Finder<'a> {
    uses: &'a Uses,
    provenance: &'a Provenance,
    /// Whether a variable's definition can move to the sum without entering a loop.
    is_near: &'a dyn Fn(Var) -> bool,
}

impl Finder<'_> {
    /// The operands of `value`, if it is made by `wanted` in at least `least` bits, and only for the sum.
    fn operands(&self, value: Value, wanted: AluOp, least: Width) -> Option<[Value; 2]> {
        let &Op::Alu { width, op, left, right } = self.uses.sole_definition(value)? else { return None };
        (op == wanted && width >= least && (self.is_near)(value.var()?)).then_some([left, right])
    }

    /// Adds the results within the tree to `inner`.
    fn sum(&self, width: Width, op: AluOp, mut pending: Vec<Value>, inner: &mut EntitySet<Var>) -> Sum {
        let mut sum = Sum { width, op, plain: Vec::new(), masked: Vec::new() };
        while let Some(value) = pending.pop() {
            if let Some(operands) = self.operands(value, op, width) {
                inner.extend(value.var());
                pending.extend(operands);
            } else if let Some(term) = self.masked_term(value, width) {
                sum.masked.push(term);
            } else {
                sum.plain.push(value);
            }
        }
        sum.masked.sort();
        sum
    }

    fn masked_term(&self, value: Value, width: Width) -> Option<MaskedTerm> {
        let [left, right] = self.operands(value, AluOp::And, width)?;
        [[left, right], [right, left]].into_iter().find_map(|[term, mask]| {
            self.uses.sole_definition(mask)?;
            let bits = self.provenance.bits(mask).0;
            let Bit::Of { var: flags, index: bit, inverted } = bits[0] else { return None };
            let (source, shift) = match self.operands(term, AluOp::Rsh, Width::W64) {
                Some([source, Value::Const(shift @ ..64)]) => (source, shift),
                _ => (term, 0),
            };
            let is_spread = bits[..width.bits() as usize].iter().all(|&other| other == bits[0]);
            is_spread.then_some(MaskedTerm { source, shift, flags, bit, inverted })
        })
    }
}

impl Sum {
    fn build(self, builder: &mut Builder<'_>, sum: Var) {
        let add = |builder: &mut Builder<'_>, term: Value| {
            builder.assign(sum, Op::alu(self.width, self.op, sum, term))
        };
        builder.assign(sum, Op::copy(0));
        self.plain.iter().for_each(|&term| add(builder, term));
        let mut complements = FxHashMap::default();
        for terms in self.masked.chunk_by(|one, other| one.source == other.source) {
            let (mut shifted, mut done) = (terms[0].source, 0);
            for term in terms {
                shifted = builder.alu(Width::W64, AluOp::Rsh, shifted, term.shift - done).into();
                done = term.shift;
                // BPF can jump if a bit is set, but not if it is clear.
                let complement = || builder.alu(Width::W64, AluOp::Xor, term.flags, u64::MAX);
                let skips = if term.inverted {
                    term.flags
                } else {
                    *complements.entry(term.flags).or_insert_with(complement)
                };
                let join = builder.new_block();
                builder.branch(is_set(skips, term.bit), join);
                add(builder, shifted);
                builder.enter(join);
            }
        }
    }
}

fn is_set(flags: Var, bit: u8) -> Test {
    match bit {
        31 => Test::new(Width::W32, Cond::SLt, flags, 0),
        _ => Test::new(Width::W64, Cond::Set, flags, 1 << bit),
    }
}
