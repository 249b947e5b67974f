//! Compares bit fields with a constant, where they lie.
//!
//! `br_byte` and `br_bit` test a register without a separate comparison, so a header field need not be
//! extracted first. A comparison becomes a chain of checks, which must all hold.
//!
//! ```text
//! if v1 >> 8 & 0xff != 6 goto other     =>    br!=byte[v1, 1, 6, other#]
//! ```

use smallvec::SmallVec;
use xdpfit_nfp::AluOp;

use super::compose::{self, Zeros};
use super::plan::{Plan, Step, StepInput, WORD};
use crate::ir::{Fields, Value};
use crate::mir::{Kind, Test};

/// An extra branch weighs a little more than another word, since it hinders block layout.
pub(crate) const BRANCH_COST: u32 = WORD + 1;

/// A branch on `test` of the sources of `operands`, after `prepare`.
#[derive(Clone, Debug)]
pub(crate) struct Check {
    pub(crate) prepare: Plan,
    pub(crate) test: Test,
    pub(crate) operands: Step,
}

pub(crate) type Checks = Vec<Check>;

impl Check {
    fn on(prepare: Plan, test: Test) -> Self {
        Self { operands: Step::unary(Kind::Move, prepare.result), prepare, test }
    }

    /// Whether the plan gives 0. Its last step need only set the flags, if it is one that surely does.
    fn is_zero(mut prepare: Plan) -> Self {
        let last =
            prepare.pop_if(|kind| matches!(kind, Kind::Alu(_) | Kind::Logic(..) | Kind::Extract { .. }));
        let operands = last.unwrap_or(Step::unary(Kind::Move, prepare.result));
        Self { prepare, test: Test::Zero(operands.kind), operands }
    }
}

pub(crate) fn total_cost(checks: &[Check]) -> u32 {
    let cost = |check: &Check| {
        let comparison = if let Test::Zero(_) = check.test { check.operands.cost() } else { 0 };
        check.prepare.cost() + comparison + BRANCH_COST
    };
    checks.iter().map(cost).sum()
}

pub(crate) fn cost(fields: &Fields, number: u32, zeros: Zeros) -> u32 {
    total_cost(&plan(fields, number, zeros))
}

/// At least one check. All hold exactly if `fields` equals `number`.
pub(crate) fn plan(fields: &Fields, number: u32, zeros: Zeros) -> Checks {
    let fields = fields.clone().xor(number).without_zeros(zeros);
    let wanted = fields.flip();
    if wanted & !fields.covered() != 0 || fields.terms().is_empty() {
        return vec![Check::is_zero(compose::plan(&fields, u32::MAX, zeros, false))];
    }
    // The bits that matter in each source, and what they must be.
    let mut parts: SmallVec<[(Value, u32, u32); 4]> = SmallVec::new();
    for term in fields.terms() {
        let (mask, bits) =
            (term.mask.rotate_left(term.rotate), (wanted & term.mask).rotate_left(term.rotate));
        match parts.last_mut() {
            Some(part) if part.0 == term.source && part.1 & mask == 0 => {
                *part = (part.0, part.1 | mask, part.2 | bits)
            }
            _ => parts.push((term.source, mask, bits)),
        }
    }
    let mut checks = Checks::with_capacity(4);
    parts.into_iter().for_each(|(source, mask, bits)| add_checks(&mut checks, source, mask, bits, zeros));
    checks
}

/// Adds the checks for `source & mask == bits`: one for each byte, or one for all.
fn add_checks(checks: &mut Checks, source: Value, mask: u32, bits: u32, zeros: Zeros) {
    let start = checks.len();
    for index in (0..4u8).filter(|index| mask >> (8 * index) & 0xff != 0) {
        let byte = 0xff << (8 * index);
        if (mask | zeros(source)) & byte == byte {
            let test = Test::Byte { index, value: (bits >> (8 * index)) as u8 };
            checks.push(Check::on(Plan::of(StepInput::Value(source)), test));
        } else {
            checks.push(at_once(source, mask & byte, bits & byte, zeros));
        }
    }
    if checks.len() > start + 1 {
        let whole = [at_once(source, mask, bits, zeros)];
        if total_cost(&whole) <= total_cost(&checks[start..]) {
            checks.splice(start.., whole);
        }
    }
}

/// One check for `source & mask == bits`.
fn at_once(source: Value, mask: u32, bits: u32, zeros: Zeros) -> Check {
    if mask.is_power_of_two() {
        return Check::on(
            Plan::of(StepInput::Value(source)),
            Test::Bit { index: mask.ilog2() as u8, set: bits != 0 },
        );
    }
    // The field may be moved anywhere first: to the bottom, to the top, or not at all.
    let rotations = [mask.trailing_zeros(), (32 - mask.leading_zeros()) % 32, 0];
    let is_new = |&(index, rotate): &(usize, u32)| !rotations[..index].contains(&rotate);
    let candidates = rotations.into_iter().enumerate().filter(is_new).map(|(_, rotate)| {
        let (field, bits) = (Fields::of(source).and(mask).rotate_right(rotate), bits.rotate_right(rotate));
        if bits != 0 && field.covered() <= 0xff {
            return Check::on(
                compose::plan(&field, 0xff, zeros, false),
                Test::Byte { index: 0, value: bits as u8 },
            );
        }
        let isolated = compose::plan(&field, u32::MAX, zeros, false);
        Check::is_zero(match bits {
            0 => isolated,
            _ if bits.wrapping_neg() <= 0xff => isolated.then(|field| {
                Step::binary(Kind::Alu(AluOp::Add), field, StepInput::Const(bits.wrapping_neg()))
            }),
            _ => isolated.then(|field| Step::binary(Kind::Alu(AluOp::Xor), field, StepInput::Const(bits))),
        })
    });
    let cheapest = candidates.min_by_key(|check| total_cost(std::slice::from_ref(check)));
    cheapest.expect("there is a candidate")
}

#[cfg(test)]
mod tests {
    use cranelift_entity::EntityRef;

    use super::*;
    use crate::testing::{evaluate_fields, random_fields};

    #[test]
    fn the_checks_hold_exactly_for_the_number() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..30_000 {
            let (fields, zeros) = random_fields(&mut random);
            let numbers = zeros.map(|zeros| random.u32(..) & !zeros);
            let actual = evaluate_fields(&fields, &numbers);
            let number = if random.bool() { actual } else { actual ^ 1 << random.u32(0..32) };
            let checks = plan(&fields, number, &|source| zeros[source.index()]);
            let holds = |check: &Check| {
                let operand = check.prepare.evaluate_step(&check.operands, &|source| numbers[source.index()]);
                match check.test {
                    Test::Byte { index, value } => operand.to_le_bytes()[usize::from(index)] == value,
                    Test::Bit { index, set } => (operand >> index & 1 == 1) == set,
                    _ => operand == 0,
                }
            };
            assert_eq!(checks.iter().all(holds), number == actual, "{fields:x?} == {number:x}: {checks:x?}");
        }
    }
}
