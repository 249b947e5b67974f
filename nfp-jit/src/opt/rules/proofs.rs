//! Proves each rule with z3, for all 32-bit values of its names.

use std::collections::BTreeSet;

use easy_smt::{Context, ContextBuilder, Response, SExpr};

use super::*;
use crate::testing::edgy_number;

struct Prover {
    z3: Context,
    declared: BTreeSet<char>,
}

impl Prover {
    /// A solver, or none with a note if z3 is missing. It never is in CI.
    fn start() -> Option<Self> {
        match ContextBuilder::new().with_z3_defaults().build() {
            Ok(z3) => Some(Self { z3, declared: BTreeSet::new() }),
            Err(error) => {
                assert!(std::env::var_os("CI").is_none(), "z3 does not start: {error}");
                eprintln!("skipped: this test needs z3, which `cargo xtask test` installs");
                None
            }
        }
    }

    fn term(&mut self, expression: &Expression) -> SExpr {
        match expression {
            Expression::Number(number) => self.z3.binary(32, *number),
            Expression::Name(name) => {
                if self.declared.insert(*name) {
                    let sort = self.z3.bit_vec_sort(self.z3.numeral(32));
                    self.z3.declare_const(name.to_string(), sort).unwrap();
                }
                self.z3.atom(name.to_string())
            }
            Expression::Once(inner) => self.term(inner),
            Expression::Not(inner) => {
                let inner = self.term(inner);
                self.z3.bvxor(inner, self.z3.binary(32, 1))
            }
            Expression::Apply(op, operands) => {
                let args: Vec<SExpr> = operands.iter().map(|operand| self.term(operand)).collect();
                self.apply(op, &args)
            }
        }
    }

    fn apply(&self, op: &Op, args: &[SExpr]) -> SExpr {
        let z3 = &self.z3;
        let (a, b) = match *args {
            [a, b] => (a, b),
            [a_low, a_high, b_low, b_high] => (z3.concat(a_high, a_low), z3.concat(b_high, b_low)),
            _ => panic!("{op:?} has {} operands", args.len()),
        };
        let bit = |holds| z3.ite(holds, z3.binary(32, 1), z3.binary(32, 0));
        let amount = || z3.bvand(b, z3.binary(32, 31));
        match op {
            Op::Add => z3.bvadd(a, b),
            Op::Sub => z3.bvsub(a, b),
            Op::And => z3.bvand(a, b),
            Op::Or => z3.bvor(a, b),
            Op::Xor => z3.bvxor(a, b),
            Op::Shr => z3.bvlshr(a, amount()),
            Op::Sar => z3.bvashr(a, amount()),
            Op::Mul => z3.bvmul(a, b),
            Op::AddHigh => z3.extract(63, 32, z3.bvadd(a, b)),
            Op::SubHigh => z3.extract(63, 32, z3.bvsub(a, b)),
            Op::Equal | Op::EqualWide => bit(z3.eq(a, b)),
            Op::Below | Op::BelowWide => bit(z3.bvult(a, b)),
            Op::Less | Op::LessWide => bit(z3.bvslt(a, b)),
            _ => panic!("{op:?} has no meaning in z3 yet"),
        }
    }

    fn proves(&mut self, rule: &Rule) -> bool {
        let (pattern, replacement) = (self.term(&rule.pattern), self.term(&rule.replacement));
        let condition = rule.condition.as_ref().map(|condition| self.term(condition));
        self.z3.push().unwrap();
        if let Some(condition) = condition {
            self.z3.assert(self.z3.distinct(condition, self.z3.binary(32, 0))).unwrap();
        }
        self.z3.assert(self.z3.distinct(pattern, replacement)).unwrap();
        let response = self.z3.check().unwrap();
        self.z3.pop().unwrap();
        response == Response::Unsat
    }
}

#[test]
fn every_rule_holds() {
    let Some(mut prover) = Prover::start() else { return };
    for line in rule_lines() {
        assert!(prover.proves(&Rule::parse(line)), "z3 refutes {line}");
    }
}

#[test]
fn a_rule_without_its_condition_is_refuted() {
    let Some(mut prover) = Prover::start() else { return };
    assert!(!prover.proves(&Rule::parse("(below C x) => (not (below x (add C 1)))")));
}

#[test]
fn z3_and_the_compiler_agree_on_the_operations() {
    let Some(mut prover) = Prover::start() else { return };
    let mut random = fastrand::Rng::with_seed(2);
    for (_, op) in OPERATIONS.iter().cycle().take(20 * OPERATIONS.len()) {
        let count = if op.evaluate(&[0, 0]).is_some() { 2 } else { 4 };
        let args: Vec<u32> = (0..count).map(|_| edgy_number(&mut random)).collect();
        let rule = Rule {
            needs: 0,
            pattern: Expression::Apply(op.clone(), args.iter().copied().map(Expression::Number).collect()),
            replacement: Expression::Number(op.evaluate(&args).unwrap()),
            condition: None,
        };
        assert!(prover.proves(&rule), "{op:?} of {args:x?}");
    }
}
