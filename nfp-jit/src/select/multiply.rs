//! Multiplication: the narrowest multiplier sequence that the operands allow, or shifts and additions.
//!
//! ```text
//! v2 = v1 * 9       =>    alu_shf[v3, --, B, v1, <<3]
//!                         alu[v2, v3, +, v1]
//! ```

use xdpfit_nfp::{AluOp, MulWidth, Shift};

use super::plan::{Plan, Step, StepInput};
use crate::mir::Kind;

/// A plan for the low word of the product of two operands, each given with its greatest value.
pub(super) fn plan(a: (StepInput, u32), b: (StepInput, u32)) -> Plan {
    let ((larger, larger_max), (smaller, smaller_max)) = if a.1 < b.1 { (b, a) } else { (a, b) };
    let width = match (larger_max, smaller_max) {
        (..0x100_0000, ..0x100) => MulWidth::W24x8,
        (..0x1_0000, _) => MulWidth::W16x16,
        _ => MulWidth::W32x32,
    };
    let multiplied = Plan::of(larger).then(|larger| Step::binary(Kind::Multiply(width), larger, smaller));
    match b.0 {
        StepInput::Const(factor) => {
            Some(by_additions(a.0, factor)).filter(|plan| plan.cost() < multiplied.cost())
        }
        _ => None,
    }
    .unwrap_or(multiplied)
}

/// Horner's scheme over the factor's non-adjacent form, which has the fewest non-zero signed digits.
fn by_additions(source: StepInput, factor: u32) -> Plan {
    let mut digits = Vec::new();
    let mut rest = factor;
    while rest != 0 {
        let position = rest.trailing_zeros();
        let is_negative = rest >> position & 3 == 3;
        rest = if is_negative { rest.wrapping_add(1 << position) } else { rest - (1 << position) };
        digits.push((position as u8, is_negative));
    }
    let mut plan = Plan::of(StepInput::Const(0));
    while let Some((position, is_negative)) = digits.pop() {
        plan = match (plan.result, is_negative) {
            (StepInput::Const(0), false) => Plan::of(source),
            (_, false) => plan.then(|sum| Step::binary(Kind::Alu(AluOp::Add), sum, source)),
            (_, true) => plan.then(|sum| Step::binary(Kind::Alu(AluOp::Sub), sum, source)),
        };
        let distance = position - digits.last().map_or(0, |&(next, _)| next);
        if distance > 0 {
            plan = plan.then(|sum| Step::shift(sum, Shift::left(distance)));
        }
    }
    plan
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::Graph;
    use crate::testing::edgy_number;

    #[test]
    fn a_plan_gives_the_product() {
        let mut random = fastrand::Rng::with_seed(6);
        for _ in 0..20_000 {
            let (max, factor) = (edgy_number(&mut random), edgy_number(&mut random));
            let plan = plan((StepInput::Value(Graph::UNDEFINED), max), (StepInput::Const(factor), factor));
            for number in [max, random.u32(0..=max)] {
                assert_eq!(plan.evaluate(plan.result, &|_| number), number.wrapping_mul(factor), "{plan:x?}");
            }
        }
    }
}
