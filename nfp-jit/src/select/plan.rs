//! A short sequence of instructions that has not been given registers, so that several can be compared.

use smallvec::SmallVec;
use xdpfit_nfp::{ImmedKind, Shift, ShiftOp};

use crate::ir::Value;
use crate::mir::Kind;

/// The cost of one word. The smaller amounts are for words that may turn out not to be needed.
pub(crate) const WORD: u32 = 4;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) enum StepInput {
    Value(Value),
    Const(u32),
    /// The result of an earlier step.
    Step(u8),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    pub(crate) kind: Kind,
    /// The first is unused where the kind has one input.
    sources: [Option<StepInput>; 2],
}

impl Step {
    pub(crate) fn unary(kind: Kind, source: StepInput) -> Self {
        Self { kind, sources: [None, Some(source)] }
    }

    pub(crate) fn binary(kind: Kind, left: StepInput, right: StepInput) -> Self {
        Self { kind, sources: [Some(left), Some(right)] }
    }

    pub(crate) fn shift(source: StepInput, shift: Shift) -> Self {
        Self::unary(Kind::Logic(ShiftOp::B, shift), source)
    }

    pub(crate) fn sources(&self) -> impl Iterator<Item = StepInput> {
        self.sources.into_iter().flatten()
    }

    pub(crate) fn last_source(&self) -> StepInput {
        self.sources[1].unwrap_or(StepInput::Const(0))
    }

    pub(crate) fn cost(&self) -> u32 {
        let operands: u32 = self.sources().map(operand_cost).sum();
        match (self.kind, self.sources[0]) {
            (Kind::Multiply(width), _) => WORD * u32::from(width.steps() + 2) + operands,
            // It overwrites its first input, which must be copied unless nothing else needs it.
            (Kind::Insert { .. }, Some(StepInput::Value(_))) => 2 * WORD - 1,
            (Kind::Insert { .. }, Some(StepInput::Const(number))) => WORD + constant_words(number) * WORD,
            _ => WORD + operands,
        }
    }
}

/// How many words it takes to put a number in a register.
pub(crate) fn constant_words(number: u32) -> u32 {
    if ImmedKind::loading(number).is_some() { 1 } else { 2 }
}

/// A constant that is too large for an operand field needs a register, which others may share.
pub(crate) fn operand_cost(source: StepInput) -> u32 {
    match source {
        StepInput::Const(number) if number > 0xff => constant_words(number) * WORD + 1,
        _ => 0,
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) steps: SmallVec<[Step; 4]>,
    pub(crate) result: StepInput,
}

impl Plan {
    pub(crate) fn of(result: StepInput) -> Self {
        Self { steps: SmallVec::new(), result }
    }

    /// Adds a step, whose result becomes the plan's.
    pub(crate) fn push(&mut self, step: Step) -> StepInput {
        self.result = StepInput::Step(self.steps.len() as u8);
        self.steps.push(step);
        self.result
    }

    pub(crate) fn then(mut self, step: impl FnOnce(StepInput) -> Step) -> Self {
        self.push(step(self.result));
        self
    }

    /// Takes back the last step, if it makes the result and `wanted` accepts it.
    pub(crate) fn pop_if(&mut self, wanted: impl FnOnce(Kind) -> bool) -> Option<Step> {
        let last = self.steps.len().checked_sub(1)?;
        (self.result == StepInput::Step(last as u8) && wanted(self.steps[last].kind))
            .then(|| self.steps.remove(last))
    }

    pub(crate) fn cost(&self) -> u32 {
        self.steps.iter().map(Step::cost).sum()
    }
}

#[cfg(test)]
impl Plan {
    /// The value of `wanted` after the steps have run.
    pub(crate) fn evaluate(&self, wanted: StepInput, values: &dyn Fn(Value) -> u32) -> u32 {
        match wanted {
            StepInput::Value(value) => values(value),
            StepInput::Const(number) => number,
            StepInput::Step(index) => self.evaluate_step(&self.steps[usize::from(index)], values),
        }
    }

    pub(crate) fn evaluate_step(&self, step: &Step, values: &dyn Fn(Value) -> u32) -> u32 {
        use xdpfit_nfp::{AluOp, MulWidth};

        use crate::mir::{as_rotation, byte_bits};
        let [a, b] = step.sources.map(|source| source.map_or(0, |source| self.evaluate(source, values)));
        let shifted = |shift| b.rotate_right(as_rotation(shift).0) & as_rotation(shift).1;
        match step.kind {
            Kind::Move => b,
            Kind::Alu(AluOp::Add) => a.wrapping_add(b),
            Kind::Alu(AluOp::Sub) => a.wrapping_sub(b),
            Kind::Alu(AluOp::Xor) => a ^ b,
            Kind::Logic(ShiftOp::B, shift) => shifted(shift),
            Kind::Logic(ShiftOp::NotB, shift) => !shifted(shift),
            Kind::Logic(ShiftOp::And, shift) => a & shifted(shift),
            Kind::Logic(ShiftOp::NotAnd, shift) => !a & shifted(shift),
            Kind::Logic(ShiftOp::AndNot, shift) => a & !shifted(shift),
            Kind::Logic(ShiftOp::Or, shift) => a | shifted(shift),
            Kind::Extract { bytes, shift } => shifted(shift) & byte_bits(bytes),
            Kind::Insert { bytes, shift } => a & !byte_bits(bytes) | shifted(shift) & byte_bits(bytes),
            Kind::Funnel(amount) => a << (32 - amount) | b >> amount,
            Kind::Multiply(MulWidth::W24x8) => (a & 0xff_ffff).wrapping_mul(b & 0xff),
            Kind::Multiply(MulWidth::W16x16) => (a & 0xffff) * (b & 0xffff),
            Kind::Multiply(MulWidth::W32x32) => a.wrapping_mul(b),
            kind => panic!("no plan uses {kind:?}"),
        }
    }
}
