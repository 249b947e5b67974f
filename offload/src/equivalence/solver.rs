//! Finds values of the variables that reverse one test of a run, and keep the tests before it.
//!
//! This is local search by propagation. The wanted value of a test is pushed down through its expression,
//! inverting one operation after another, until it arrives at variables:
//!
//! ```text
//! (byte[14] & 15) << 2 == 24   =>   byte[14] & 15 == 6   =>   the low four bits of byte[14] are 6
//! ```
//!
//! Whatever uses those variables is computed again, and an earlier test that this broke is repaired in the
//! same way. The search is incomplete, and need not be right: a run shows where the values really lead.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use smallvec::SmallVec;
use xdpfit_bpf::{AluOp, Cond, Width};

use super::assignment::Variable;
use super::expression::{Expr, Expressions, Op, up_to_top_bit};

/// How often the search starts afresh from the run's values.
const ATTEMPTS: usize = 6;
/// How many tests one attempt may repair.
const REPAIRS: usize = 8;
/// How many nodes one repair may visit. The paths through a hash are too many to follow.
const VISITS: usize = 256;

/// Wanted values for some of a node's bits.
#[derive(Clone, Copy)]
struct Pattern {
    value: u64,
    mask: u64,
}

impl Pattern {
    fn exactly(value: u64) -> Self {
        Self { value, mask: u64::MAX }
    }

    fn within(self, mask: u64) -> Self {
        Self { value: self.value, mask: self.mask & mask }
    }

    fn matches(self, value: u64) -> bool {
        (value ^ self.value) & self.mask == 0
    }

    /// `current`, with the wanted bits changed.
    fn over(self, current: u64) -> u64 {
        current & !self.mask | self.value & self.mask
    }

    fn map(self, move_bits: impl Fn(u64) -> u64) -> Self {
        Self { value: move_bits(self.value), mask: move_bits(self.mask) }
    }
}

/// New values for some variables.
pub(super) struct Solution {
    pub(super) changes: Vec<(Variable, u64)>,
    /// Whether the earlier tests keep their values. If not, a run may yet get there by another path.
    pub(super) keeps_path: bool,
}

pub(super) struct Solver<'a> {
    expressions: &'a Expressions,
    rng: Rng,
    users: Vec<SmallVec<[Expr; 2]>>,
    values: Vec<u64>,
    /// The nodes whose values may differ from the run's.
    changed: Vec<Expr>,
    /// The nodes with an operand that has changed since they were computed.
    stale: BTreeSet<Expr>,
    /// The test to reverse. Nothing after it matters.
    goal: Expr,
    /// The tests that do not have their wanted values.
    broken: BTreeSet<Expr>,
    /// Whether to satisfy a comparison as narrowly as possible.
    is_tight: bool,
    visits_left: usize,
    /// How many nodes have been handled in all.
    pub(super) work: usize,
}

impl<'a> Solver<'a> {
    pub(super) fn new(expressions: &'a Expressions, rng: Rng) -> Self {
        let mut users = vec![SmallVec::new(); expressions.nodes.len()];
        for (user, node) in (0..).map(Expr).zip(&expressions.nodes) {
            node.op.operands().for_each(|operand| users[operand.index()].push(user));
        }
        Self {
            expressions,
            rng,
            users,
            values: expressions.nodes.iter().map(|node| node.value).collect(),
            changed: Vec::new(),
            stale: BTreeSet::new(),
            goal: Expr(0),
            broken: BTreeSet::new(),
            is_tight: false,
            visits_left: 0,
            work: expressions.nodes.len(),
        }
    }

    /// Reverses `test`: if `at_boundary`, then by as little as will do, where that can be done.
    pub(super) fn reverse(&mut self, test: Expr, at_boundary: bool) -> Option<Solution> {
        let mut fallback = None;
        for attempt in 0..ATTEMPTS {
            self.restart(test);
            self.is_tight = at_boundary && attempt < 2;
            for _ in 0..REPAIRS {
                let Some(&latest) = self.broken.last() else { break };
                self.repair(latest);
                if fallback.is_none() && !self.broken.contains(&test) {
                    fallback = Some(self.solution());
                }
            }
            if self.broken.is_empty() {
                return Some(self.solution());
            }
        }
        fallback
    }

    /// Gives the tested variables other values wherever no test objects, or only those that are `dispensable`.
    pub(super) fn shuffle(&mut self, dispensable: &BTreeSet<Expr>) -> BTreeMap<Variable, u64> {
        self.restart(Expr(u32::MAX));
        self.broken.clear();
        let mut variables = self.expressions.tested_variables();
        for (&variable, value) in &mut variables {
            let expr = self.expressions.find(variable);
            let few_bits = self.rng.u64(..) & self.rng.u64(..) & self.rng.u64(..);
            for flipped in [self.rng.u64(..) & variable.bits(), few_bits & variable.bits()] {
                self.set(expr, variable.nearest(*value ^ flipped));
                self.propagate();
                if self.broken.is_subset(dispensable) {
                    *value = self.value(expr);
                    break;
                }
                self.set(expr, *value);
                self.propagate();
            }
        }
        variables
    }

    fn restart(&mut self, goal: Expr) {
        for expr in self.changed.drain(..) {
            self.values[expr.index()] = self.expressions[expr].value;
        }
        self.goal = goal;
        self.broken = BTreeSet::from([goal]);
    }

    fn solution(&self) -> Solution {
        let variables = self.changed.iter().filter_map(|&expr| match self.expressions[expr].op {
            Op::Variable(variable) => Some((variable, self.value(expr))),
            _ => None,
        });
        let changes = BTreeMap::from_iter(variables).into_iter().collect();
        Solution { changes, keeps_path: self.broken.is_empty() }
    }

    fn value(&self, expr: Expr) -> u64 {
        self.values[expr.index()]
    }

    fn repair(&mut self, test: Expr) {
        self.visits_left = VISITS;
        self.want(test, Pattern::exactly(self.value(test) ^ 1));
        self.propagate();
    }

    fn propagate(&mut self) {
        while let Some(expr) = self.stale.pop_first() {
            let op = self.expressions[expr].op;
            let Some(value) = op.evaluate(|operand| self.value(operand)) else { continue };
            if matches!(op, Op::Test(..)) && value != self.value(expr) && !self.broken.remove(&expr) {
                self.broken.insert(expr);
            }
            self.set(expr, value);
        }
    }

    fn set(&mut self, expr: Expr, value: u64) {
        self.work += 1;
        if std::mem::replace(&mut self.values[expr.index()], value) != value {
            self.changed.push(expr);
            self.stale.extend(self.users[expr.index()].iter().take_while(|&&user| user <= self.goal));
        }
    }

    /// Sets variables so that `expr` is likely to match `pattern`.
    fn want(&mut self, expr: Expr, pattern: Pattern) {
        let current = self.value(expr);
        if pattern.matches(current) || self.visits_left == 0 {
            return;
        }
        self.visits_left -= 1;
        self.work += 1;
        match self.expressions[expr].op {
            Op::Constant(_) => {}
            Op::Variable(variable) => self.set(expr, variable.nearest(pattern.over(current))),
            Op::Swap(order, size, only) => self.want(only, pattern.map(|bits| order.apply(size, bits))),
            Op::Test(width, cond, left, right) => self.want_test(width, cond, [left, right], current == 0),
            Op::Alu(width, op, left, right) => {
                let pattern = pattern.within(width.size().truncate(u64::MAX));
                match op {
                    AluOp::And | AluOp::Or | AluOp::Xor => self.want_bitwise(op, [left, right], pattern),
                    _ if op.is_shift() => self.want_shift(width, op, [left, right], pattern),
                    _ => self.want_arithmetic(width, op, [left, right], pattern, current),
                }
            }
        }
    }

    /// The operand to change, and then the other. The simpler one is the likelier to be invertible.
    fn choose(&mut self, [left, right]: [Expr; 2]) -> [Expr; 2] {
        let depth = |expr: Expr| self.expressions[expr].depth;
        let [simple, complex] = if depth(left) < depth(right) { [left, right] } else { [right, left] };
        if depth(simple) > 0 && self.rng.u8(..3) > 0 { [simple, complex] } else { [complex, simple] }
    }

    fn want_test(&mut self, width: Width, cond: Cond, operands: [Expr; 2], must_hold: bool) {
        let [chosen, other] = self.choose(operands);
        let cond = if chosen == operands[0] { cond } else { cond.swapped() };
        let all = width.size().truncate(u64::MAX);
        let (limit, possible) = (self.value(other), self.expressions[chosen].bits & all);
        let pattern = match if must_hold { Some(cond) } else { cond.negated() } {
            None => Pattern { value: 0, mask: limit },
            Some(Cond::Set) => Pattern { value: u64::MAX, mask: self.some_of(possible & limit) },
            Some(Cond::Eq) => Pattern::exactly(limit),
            Some(Cond::Ne) => Pattern { value: !limit, mask: self.some_of(possible) },
            Some(Cond::Gt | Cond::SGt) => Pattern::exactly(limit.wrapping_add(1).wrapping_add(self.margin())),
            Some(Cond::Ge | Cond::SGe) => Pattern::exactly(limit.wrapping_add(self.margin())),
            Some(Cond::Lt | Cond::SLt) => Pattern::exactly(limit.wrapping_sub(1).wrapping_sub(self.margin())),
            Some(Cond::Le | Cond::SLe) => Pattern::exactly(limit.wrapping_sub(self.margin())),
        };
        self.want(chosen, pattern.within(all));
    }

    /// By how much to pass a limit.
    fn margin(&mut self) -> u64 {
        let most_bits = if self.rng.u8(..8) == 0 { 32 } else { 9 };
        let bits = self.rng.u32(..most_bits);
        if self.is_tight { 0 } else { self.rng.u64(..1 << bits) }
    }

    /// At least one of `bits`, if there are any.
    fn some_of(&mut self, bits: u64) -> u64 {
        let rotation = self.rng.u32(..64);
        let rotated = bits.rotate_right(rotation);
        let one = (rotated & rotated.wrapping_neg()).rotate_left(rotation);
        if self.is_tight { one } else { one | bits & self.rng.u64(..) }
    }

    /// The chosen operand supplies the bits that it can, and the other the rest.
    fn want_bitwise(&mut self, op: AluOp, operands: [Expr; 2], pattern: Pattern) {
        let [chosen, other] = self.choose(operands);
        let (supplied, ones) = (self.expressions[chosen].bits, pattern.value);
        let (for_chosen, for_other) = match op {
            AluOp::And => (pattern.within(ones | self.value(other)), pattern.within(ones)),
            AluOp::Or => {
                (pattern.within(supplied & !(ones & self.value(other))), pattern.within(!ones | !supplied))
            }
            _ => (
                Pattern { value: ones ^ self.value(other), mask: pattern.mask & supplied },
                pattern.within(!supplied),
            ),
        };
        self.want(chosen, for_chosen);
        self.want(other, for_other);
    }

    fn want_shift(&mut self, width: Width, op: AluOp, [shifted, amount]: [Expr; 2], pattern: Pattern) {
        if self.choose([shifted, amount])[0] == amount {
            let first = self.rng.u32(..width.bits());
            let mut amounts = (0..width.bits()).map(|step| u64::from((first + step) % width.bits()));
            let fitting = amounts.find(|&by| pattern.matches(op.apply(width, self.value(shifted), by)));
            return self.want(amount, Pattern::exactly(fitting.unwrap_or(first.into())));
        }
        let inverse = if op == AluOp::Lsh { AluOp::Rsh } else { AluOp::Lsh };
        let by = self.value(amount);
        self.want(shifted, pattern.map(|bits| inverse.apply(width, bits, by)));
    }

    fn want_arithmetic(
        &mut self,
        width: Width,
        op: AluOp,
        operands: [Expr; 2],
        pattern: Pattern,
        current: u64,
    ) {
        let [chosen, other] = self.choose(operands);
        let is_left = chosen == operands[0];
        let (result, other) = (pattern.over(current), width.size().truncate(self.value(other)));
        // A bit of a sum or a product depends on the operands' bits up to that one.
        let low_bits = up_to_top_bit(pattern.mask);
        let (value, mask) = match op {
            AluOp::Add => (result.wrapping_sub(other), low_bits),
            AluOp::Sub if is_left => (result.wrapping_add(other), low_bits),
            AluOp::Sub => (other.wrapping_sub(result), low_bits),
            AluOp::Mul if other == 0 => return,
            AluOp::Mul if self.rng.bool() => (result / other, low_bits),
            AluOp::Mul => (modular_quotient(result, other), low_bits >> other.trailing_zeros()),
            AluOp::Div | AluOp::SDiv if is_left => (result.wrapping_mul(other), u64::MAX),
            AluOp::Div | AluOp::SDiv => (other / result.max(1), u64::MAX),
            _ if is_left => (self.value(chosen).wrapping_sub(current).wrapping_add(result), u64::MAX),
            _ => (other.wrapping_sub(result), u64::MAX),
        };
        self.want(chosen, Pattern { value, mask: width.size().truncate(mask) });
    }
}

/// The number that gives `product` when multiplied by `factor`, modulo 2^64, if there is one.
fn modular_quotient(product: u64, factor: u64) -> u64 {
    let twos = factor.trailing_zeros();
    let odd = factor >> twos;
    // Newton's iteration doubles the number of right bits, and an odd number is its own inverse modulo 8.
    let refine = |inverse: u64, _| inverse.wrapping_mul(2u64.wrapping_sub(odd.wrapping_mul(inverse)));
    (product >> twos).wrapping_mul((0..5).fold(odd, refine))
}
