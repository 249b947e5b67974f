//! Cheaper ways to compute the bits of a value that are needed.
//!
//! ```text
//! v2 = lsh64 v1, 32
//! v3 = rsh64 v2, 32    =>    v4 = add32 v1, 1
//! v4 = add64 v3, 1           return v4
//! return v4
//! ```
//!
//! A backward analysis finds the bits that are demanded. One forward walk then replaces each operation by
//! a constant, an earlier value, a single mask or shift of an earlier value, or its 32-bit form, if that
//! agrees with it on those bits. What is known of a variable is worked out after its definition has been
//! rewritten, so it is true of the new program.

use rustc_hash::FxHashMap;
use xdpfit_bpf::{AluOp, Size, Width};

use super::comparisons::{self, Knowledge};
use crate::ir::bits::{Bits, Provenance};
use crate::ir::uses::{Uses, demanded_bits};
use crate::ir::{Body, End, LOW, Op, Value, Var, is_commutative, mask, ssa};
use xdpfit_driver_model::internals::wide_operand;

/// How many definitions back to look for a value to start from.
const SEARCH_DEPTH: usize = 3;

/// With `is_timid`, values whose bounds the verifier may need are computed as they were.
pub(crate) fn simplify(body: &mut Body, is_timid: bool) {
    let (graph, uses) = (body.graph(), Uses::of(body));
    let mut demanded = demanded_bits(body, &graph);
    if is_timid {
        demanded.iter_mut().filter(|(var, _)| uses.is_guarded(*var)).for_each(|(_, bits)| *bits = u64::MAX);
    }
    // The walk finds out everything else by itself.
    let mut provenance =
        if graph.has_cycle() { Provenance::of(body, &graph, &uses) } else { Provenance::default() };
    provenance.restart(&demanded);
    let mut known = Knowledge { uses, provenance };

    for &block in graph.order() {
        let mut computed = FxHashMap::default();
        for inst in &mut body[block].insts {
            if !inst.is_phi() {
                inst.op.operands_mut().into_iter().for_each(|value| known.resolve(value));
            }
            let Some(dst) = inst.dst else { continue };
            if matches!(inst.op, Op::Alu { .. } | Op::Swap(..)) {
                inst.op = known.folded(inst.op.clone());
                if !(is_timid && known.uses.is_guarded(dst)) {
                    inst.op = known.cheapest(dst, inst.op.clone(), demanded[dst]);
                }
                let first = *computed.entry(inst.op.clone()).or_insert(dst);
                if first != dst && !matches!(inst.op, Op::Copy(..)) {
                    inst.op = Op::copy(first);
                }
            } else if matches!(inst.op, Op::Call(..)) {
                // Few registers outlast a call.
                computed.clear();
            }
            known.provenance.define(dst, known.provenance.result(dst, &inst.op, &known.uses));
            known.uses.definitions[dst] = Some(inst.op.clone());
        }
        let end = &mut body[block].end;
        end.operands_mut().into_iter().for_each(|value| known.resolve(value));
        if let End::Branch { test, taken, otherwise } = *end {
            *end = comparisons::simplified(test, taken, otherwise, &known, is_timid);
        }
    }
    ssa::clean(body);
}

impl Knowledge {
    fn resolve(&self, value: &mut Value) {
        if let Some(&Op::Copy(_, earlier)) = self.uses.definition(*value) {
            *value = earlier;
        }
    }

    /// The same value in every bit, in the one form that later rules look for.
    fn folded(&self, original: Op) -> Op {
        let Op::Alu { width, op, left, right } = original else { return original };
        let all = mask(width.size());
        let refold = |op, left: Value, right: u64| self.folded(Op::alu(width, op, left, right & all));
        let constant = match (left, right) {
            (Value::Const(left), Value::Const(right)) => return Op::copy(op.apply(width, left, right)),
            (Value::Const(left), _) if is_commutative(op) => return refold(op, right, left),
            (_, Value::Const(right)) if op.is_shift() => right & u64::from(width.bits() - 1),
            (_, Value::Const(right)) => right & all,
            (_, Value::Var(_)) => return original,
        };
        match (op, self.uses.sole_definition(left)) {
            (AluOp::Sub, _) => refold(AluOp::Add, left, constant.wrapping_neg()),
            (AluOp::Mul, _) if constant == 0 => Op::copy(0),
            (AluOp::Mul, _) if constant == all => Op::alu(width, AluOp::Sub, 0, left),
            (AluOp::Mul, _) if constant.is_power_of_two() => {
                refold(AluOp::Lsh, left, constant.ilog2().into())
            }
            (AluOp::Add | AluOp::Or | AluOp::Xor | AluOp::Lsh | AluOp::Rsh | AluOp::Arsh, _)
                if constant == 0 =>
            {
                if width == Width::W64 {
                    Op::copy(left)
                } else {
                    Op::zero_extend(left)
                }
            }
            (
                AluOp::Add,
                Some(&Op::Alu { width: inner, op: AluOp::Add, left, right: Value::Const(earlier) }),
            ) if inner >= width => refold(op, left, earlier.wrapping_add(constant)),
            _ => Op::alu(width, op, left, constant),
        }
    }

    fn cheapest(&self, dst: Var, op: Op, demanded: u64) -> Op {
        let bits = self.provenance.result(dst, &op, &self.uses);
        if bits.unknown() & demanded == 0 {
            return Op::copy(bits.ones() & demanded);
        }
        let agrees = |candidate: &Op| {
            // Bits that are new with `dst` would look the same whatever computed them.
            self.provenance.result(Var::FRAME, candidate, &self.uses).agree(&bits, demanded)
        };
        let ancestors = self.ancestors(&op);
        let copies = ancestors.iter().map(|&(var, _)| Op::copy(var));
        let skipping = ancestors.iter().rev().filter(|&&(_, saves)| saves);
        let shortcuts = skipping.flat_map(|&(var, _)| self.single_steps(var, &bits, demanded));
        let op = copies.chain(shortcuts).find(agrees).unwrap_or(op);
        self.with_cheapest_constant(self.narrowed(op, &bits, demanded), demanded)
    }

    /// The variables that `op` is computed from, nearest first, each with whether starting from it would
    /// leave some operation unused.
    fn ancestors(&self, op: &Op) -> Vec<(Var, bool)> {
        let mut found = Vec::from_iter(op.reads().into_iter().map(|var| (var, false)));
        let mut level = 0..found.len();
        for _ in 1..SEARCH_DEPTH {
            for index in level.clone() {
                let (var, saves) = found[index];
                if let Some(earlier @ (Op::Alu { .. } | Op::Swap(..))) = &self.uses.definitions[var] {
                    let is_last_use = self.uses.counts[var] == 1 && (saves || level.start == 0);
                    found.extend(earlier.reads().into_iter().map(|var| (var, is_last_use)));
                }
            }
            level = level.end..found.len();
        }
        found
    }

    /// The operations on `start` alone that might give `wanted`, narrowest first.
    fn single_steps(&self, start: Var, wanted: &Bits, demanded: u64) -> Vec<Op> {
        let available = self.provenance.bits(start);
        let inverted = wanted.positions(|index, bit| bit == available.0[index].inverse()) & demanded;
        let mut steps = vec![(AluOp::And, wanted.possible() | !demanded), (AluOp::Xor, inverted)];
        let to = (wanted.unknown() & demanded).trailing_zeros() as usize;
        match available.0.iter().position(|&bit| bit == wanted.0[to]) {
            Some(from) if from > to => steps.push((AluOp::Rsh, (from - to) as u64)),
            Some(from) if from < to => steps.push((AluOp::Lsh, (to - from) as u64)),
            _ => {}
        }
        let at = |width: Width| {
            steps.iter().map(move |&(op, right)| Op::alu(width, op, start, right & mask(width.size())))
        };
        at(Width::W32).chain(at(Width::W64)).collect()
    }

    fn narrowed(&self, original: Op, bits: &Bits, demanded: u64) -> Op {
        let Op::Alu { width: Width::W64, op, left, right } = original else { return original };
        let needs_high_half = bits.possible() & demanded > LOW;
        let is_short = self.provenance.possible(right) < 32;
        let can_narrow = match (op, right) {
            (AluOp::Add | AluOp::Sub | AluOp::And | AluOp::Or | AluOp::Xor, _) => !needs_high_half,
            (AluOp::Lsh, _) => !needs_high_half && is_short,
            (AluOp::Rsh | AluOp::Arsh, Value::Const(..32)) => self
                .provenance
                .result(Var::FRAME, &Op::alu(Width::W32, op, left, right), &self.uses)
                .agree(bits, demanded),
            (AluOp::Rsh, _) => self.provenance.possible(left) <= LOW && is_short,
            (AluOp::Mul, _) => demanded <= LOW,
            _ => false,
        };
        if can_narrow { self.folded(Op::alu(Width::W32, op, left, right)) } else { original }
    }

    /// Sets the bits of a constant that do not matter so that the driver needs the fewest words for it.
    fn with_cheapest_constant(&self, original: Op, demanded: u64) -> Op {
        let Op::Alu { width, op, left, right: Value::Const(constant) } = original else { return original };
        let matters = match op {
            AluOp::And => demanded & self.provenance.possible(left),
            AluOp::Or | AluOp::Xor => demanded,
            _ => return original,
        };
        let words = |value: u64| {
            let halves = [value as u32, (value >> 32) as u32]
                .map(|half| if half == u32::MAX { 0 } else { wide_operand(half) });
            let needs_register = width == Width::W64 && Size::Word.sign_extend(value) as u64 != value;
            halves[0] + halves[1] + 2 * u32::from(needs_register)
        };
        let choices =
            [constant, constant & matters, constant | !matters].map(|choice| choice & mask(width.size()));
        Op::alu(width, op, left, choices.into_iter().min_by_key(|&choice| words(choice)).unwrap_or(constant))
    }
}
