//! Arithmetic that the driver refuses or gets wrong, spelled in operations that it gets right.
//!
//! Remainders, signed division and variable divisors never work, and are always replaced. Whether the rest
//! works depends on what the kernel's verifier knows, which only the model of the driver can tell. So an
//! operation is left alone until an attempt shows it to be at fault.
//!
//! ```text
//! v2 = mod32 v1, 10   =>   v3 = div32 v1, 10
//!                          v4 = mul32 v3, 10
//!                          v2 = sub32 v1, v4
//! ```

use xdpfit_bpf::{AluOp, Cond, Width};

use crate::Rule;
use crate::faults::Faults;
use crate::ir::bits::Provenance;
use crate::ir::uses::Uses;
use crate::ir::{Body, Builder, End, Inst, LOW, Op, Test, Value, Var, mask, ssa};
use crate::stuck::Stuck;
use xdpfit_driver_model::internals::Division;

/// No code store holds more.
const MAX_LONG_DIVISIONS: usize = 512;

pub(crate) fn expand(body: &mut Body, faults: &Faults) -> Result<(), Stuck> {
    let is_loop =
        |inst: &&Inst| matches!(inst.op, Op::Alu { op, right: Value::Var(_), .. } if op.is_division());
    if body.insts().filter(is_loop).count() > MAX_LONG_DIVISIONS {
        return Err(Stuck::Limit("more than 512 loops for divisions by variables"));
    }
    let provenance = Provenance::of(body, &body.graph(), &Uses::of(body));
    ssa::leave(body);
    body.replace_each(|builder, mut inst| {
        inst.op = Expander { builder, provenance: &provenance, faults }.expanded(&inst.op).unwrap_or(inst.op);
        builder.push(inst);
    });
    ssa::enter(body);
    Ok(())
}

struct Expander<'a, 'b> {
    builder: &'a mut Builder<'b>,
    provenance: &'a Provenance,
    faults: &'a Faults,
}

impl Expander<'_, '_> {
    fn is_at_fault(&self, rules: &[Rule]) -> bool {
        self.faults.any_at(self.builder.origin, rules)
    }

    fn expanded(&mut self, op: &Op) -> Option<Op> {
        match *op {
            Op::Alu { width, op: AluOp::Mul, left, right } => self.multiply(width, left, right),
            Op::Alu { width, op, left, right } if op.is_division() => {
                Some(self.divide(width, op, left, right))
            }
            Op::Alu { width, op, left, right: Value::Var(amount) } if op.is_shift() => {
                Some(self.shift(width, op, left, amount))
            }
            Op::AtomicAdd(place, addend) if self.is_at_fault(&[Rule::PrunedOperand]) => {
                let [low, high] = self.halves(addend);
                let high = self.builder.alu(Width::W64, AluOp::Lsh, high, 32);
                Some(Op::AtomicAdd(place, self.builder.alu(Width::W64, AluOp::Or, low, high).into()))
            }
            _ => None,
        }
    }

    /// The low half. Where the driver was misled by the values of one path, it gets to see none.
    fn low_half(&mut self, value: Value) -> Value {
        let is_concealed = value.var().is_some() && self.is_at_fault(&[Rule::PrunedOperand]);
        self.builder.value(if is_concealed { Op::Conceal(value) } else { Op::zero_extend(value) }).into()
    }

    fn halves(&mut self, value: Value) -> [Value; 2] {
        let high = if self.provenance.possible(value) <= LOW {
            Op::copy(0)
        } else {
            Op::alu(Width::W64, AluOp::Rsh, value, 32)
        };
        let high = self.builder.value(high).into();
        [self.low_half(value), self.low_half(high)]
    }

    fn multiply(&mut self, width: Width, left: Value, right: Value) -> Option<Op> {
        if !self.is_at_fault(&[Rule::WideMultiply, Rule::PrunedOperand]) {
            return None;
        }
        let ([left_low, left_high], [right_low, right_high]) = (self.halves(left), self.halves(right));
        if width == Width::W32 {
            return Some(Op::alu(width, AluOp::Mul, left_low, right_low));
        }
        let builder = &mut self.builder;
        let one = builder.alu(Width::W32, AluOp::Mul, left_high, right_low);
        let other = builder.alu(Width::W32, AluOp::Mul, right_high, left_low);
        let cross = builder.alu(Width::W32, AluOp::Add, one, other);
        let high = builder.alu(width, AluOp::Lsh, cross, 32);
        Some(Op::alu(width, AluOp::Add, builder.alu(width, AluOp::Mul, left_low, right_low), high))
    }

    fn shift(&mut self, width: Width, op: AluOp, value: Value, amount: Var) -> Op {
        let rules = [
            Rule::ShiftOutOfRange,
            Rule::ShiftPast63,
            Rule::NegativeShift,
            Rule::LeftShiftByZero,
            Rule::PrunedOperand,
        ];
        if !self.is_at_fault(&rules) {
            return Op::alu(width, op, value, amount);
        }
        let amount = self.low_half(amount.into());
        let amount = self.builder.alu(Width::W32, AluOp::And, amount, u64::from(width.bits() - 1));
        if !self.is_at_fault(&[Rule::LeftShiftByZero]) {
            return Op::alu(width, op, value, amount);
        }
        let (result, done) = (self.builder.value(Op::copy(value)), self.builder.new_block());
        self.builder.branch(Test::new(Width::W32, Cond::Lt, amount, 1), done);
        self.builder.assign(result, Op::alu(width, op, value, amount));
        self.builder.enter(done);
        Op::copy(result)
    }

    fn divide(&mut self, mut width: Width, op: AluOp, dividend: Value, divisor: Value) -> Op {
        let wants_quotient = matches!(op, AluOp::Div | AluOp::SDiv);
        let is_signed = matches!(op, AluOp::SDiv | AluOp::SMod);
        let (dividend, most_dividend, dividend_sign) = self.magnitude(width, is_signed, dividend);
        let (divisor, most_divisor, divisor_sign) = self.magnitude(width, is_signed, divisor);
        let result_width = width;
        if most_dividend.max(most_divisor) <= LOW {
            width = Width::W32;
        }
        let is_narrow = width == Width::W32 || !self.is_at_fault(&[Rule::WideDivide, Rule::PrunedOperand]);
        let [quotient, remainder] = match divisor.constant() {
            Some(0) => [Value::Const(0), dividend],
            Some(power) if power.is_power_of_two() => {
                [(AluOp::Rsh, power.ilog2().into()), (AluOp::And, power - 1)]
                    .map(|(op, operand)| self.builder.alu(width, op, dividend, operand).into())
            }
            Some(divisor @ ..=LOW) if is_narrow => self.divide_by_constant(width, dividend, divisor),
            _ => self.long_division(width, dividend, divisor, most_divisor),
        };
        let (result, sign) = match wants_quotient {
            true => {
                (quotient, self.builder.alu(result_width, AluOp::Xor, dividend_sign, divisor_sign).into())
            }
            false => (remainder, dividend_sign),
        };
        self.negated_by(result_width, result, sign)
    }

    /// `value` if `sign` is 0, and its negation if `sign` is all ones.
    fn negated_by(&mut self, width: Width, value: Value, sign: Value) -> Op {
        Op::alu(width, AluOp::Sub, self.builder.alu(width, AluOp::Xor, value, sign), sign)
    }

    /// The absolute value, a bound on it, and the sign in every bit.
    fn magnitude(&mut self, width: Width, is_signed: bool, value: Value) -> (Value, u64, Value) {
        let size = width.size();
        let possible = size.truncate(self.provenance.possible(value));
        let may_be_negative = is_signed && size.sign_extend(possible) < 0;
        match value {
            Value::Const(_) if may_be_negative => {
                let magnitude = size.sign_extend(possible).unsigned_abs();
                (magnitude.into(), magnitude, u64::MAX.into())
            }
            Value::Const(_) => (possible.into(), possible, 0.into()),
            Value::Var(_) if may_be_negative => {
                let sign = self.builder.alu(width, AluOp::Arsh, value, u64::from(width.bits() - 1)).into();
                let magnitude = self.negated_by(width, value, sign);
                (self.builder.value(magnitude).into(), mask(size), sign)
            }
            Value::Var(_) => {
                (self.builder.alu(width, AluOp::And, value, mask(size)).into(), possible, 0.into())
            }
        }
    }

    /// With `W64`, this is refused unless the verifier knows the dividend to fit 32 bits.
    fn divide_by_constant(&mut self, width: Width, dividend: Value, divisor: u64) -> [Value; 2] {
        let dividend = if width == Width::W32 { self.low_half(dividend) } else { dividend };
        let quotient = match Division::by(divisor as u32) {
            // The driver would end with a shift by 0, which means something else to the card.
            Some(Division::Multiply { factor, shifts_first, shift: 0 }) => {
                if width == Width::W64 {
                    return self.long_division(width, dividend, divisor.into(), divisor);
                }
                let zeros = if shifts_first { divisor.trailing_zeros() } else { 0 };
                let shifted = self.builder.alu(width, AluOp::Rsh, dividend, u64::from(zeros));
                let product = self.builder.alu(Width::W64, AluOp::Mul, shifted, u64::from(factor));
                self.builder.alu(Width::W64, AluOp::Rsh, product, 32)
            }
            _ => self.builder.alu(width, AluOp::Div, dividend, divisor),
        };
        let narrow = self.builder.value(Op::zero_extend(quotient));
        let product = self.builder.alu(Width::W32, AluOp::Mul, narrow, divisor);
        [quotient.into(), self.builder.alu(Width::W32, AluOp::Sub, dividend, product).into()]
    }

    /// Restoring division, a bit in each iteration. A branch in the loop would double the verifier's paths each
    /// time, so the sign of a trial subtraction makes a mask instead. That needs a divisor whose top bit is
    /// clear; any other goes into the dividend at most once.
    fn long_division(
        &mut self,
        width: Width,
        dividend: Value,
        divisor: Value,
        most_divisor: u64,
    ) -> [Value; 2] {
        let builder = &mut self.builder;
        let top = u64::from(width.bits() - 1);
        let (quotient, remainder) = (builder.value(Op::copy(0)), builder.value(Op::copy(dividend)));
        let (start, again, done) = (builder.new_block(), builder.new_block(), builder.new_block());
        builder.branch(Test::new(width, Cond::Eq, divisor, 0), done);
        if most_divisor >> top != 0 {
            builder.branch(Test::new(width, Cond::SGe, divisor, 0), start);
            builder.branch(Test::new(width, Cond::Lt, dividend, divisor), done);
            builder.assign(quotient, Op::copy(1));
            builder.assign(remainder, Op::alu(width, AluOp::Sub, dividend, divisor));
            builder.leave(End::Goto(done));
        }

        // The dividend's bits leave the top of `quotient` as the quotient's own enter at the bottom.
        builder.enter(start);
        builder.assign(quotient, Op::copy(dividend));
        builder.assign(remainder, Op::copy(0));
        let iterations = builder.value(Op::copy(u64::from(width.bits())));
        builder.enter(again);
        let next_bit = builder.alu(width, AluOp::Rsh, quotient, top);
        let mut update = |var, op, operand: Value| builder.assign(var, Op::alu(width, op, var, operand));
        update(remainder, AluOp::Lsh, 1.into());
        update(remainder, AluOp::Or, next_bit.into());
        update(remainder, AluOp::Sub, divisor);
        update(quotient, AluOp::Lsh, 1.into());
        update(quotient, AluOp::Or, 1.into());
        let fell_short = builder.alu(width, AluOp::Arsh, remainder, top);
        builder.assign(quotient, Op::alu(width, AluOp::Add, quotient, fell_short));
        let excess = builder.alu(width, AluOp::And, fell_short, divisor);
        builder.assign(remainder, Op::alu(width, AluOp::Add, remainder, excess));
        builder.assign(iterations, Op::alu(Width::W32, AluOp::Sub, iterations, 1));
        builder.branch(Test::new(Width::W32, Cond::Ne, iterations, 0), again);
        builder.enter(done);
        [quotient.into(), remainder.into()]
    }
}
