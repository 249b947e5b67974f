//! How the values of one run were computed from its [`Variable`]s.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use xdpfit_bpf::{AluOp, ByteOrder, Cond, Size, Width};

use super::assignment::Variable;

/// The position of a node among a run's [`Expressions`]. Operands come before their users.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Expr(pub(super) u32);

impl Expr {
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Op {
    Constant(u64),
    Variable(Variable),
    Alu(Width, AluOp, Expr, Expr),
    Swap(ByteOrder, Size, Expr),
    /// 1 if the comparison holds. Another run takes the same path if every test keeps its value.
    Test(Width, Cond, Expr, Expr),
}

impl Op {
    pub(super) fn operands(self) -> impl Iterator<Item = Expr> {
        let operands = match self {
            Self::Constant(_) | Self::Variable(_) => [None, None],
            Self::Swap(.., only) => [Some(only), None],
            Self::Alu(.., left, right) | Self::Test(.., left, right) => [Some(left), Some(right)],
        };
        operands.into_iter().flatten()
    }

    /// Its value, given those of its operands. A variable's does not follow from anything.
    pub(super) fn evaluate(self, value: impl Fn(Expr) -> u64) -> Option<u64> {
        Some(match self {
            Self::Constant(constant) => constant,
            Self::Variable(_) => return None,
            Self::Alu(width, op, left, right) => op.apply(width, value(left), value(right)),
            Self::Swap(order, size, only) => order.apply(size, value(only)),
            Self::Test(width, cond, left, right) => cond.holds(width, value(left), value(right)).into(),
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Node {
    pub(super) op: Op,
    /// What it was in the run.
    pub(super) value: u64,
    /// The bits that could be set in any run.
    pub(super) bits: u64,
    /// The length of the longest chain of operations from a variable; 0 for a constant.
    pub(super) depth: u32,
}

/// A graph of operations. Those on constants alone are folded.
#[derive(Default)]
pub(super) struct Expressions {
    pub(super) nodes: Vec<Node>,
    variables: FxHashMap<Variable, Expr>,
}

impl std::ops::Index<Expr> for Expressions {
    type Output = Node;

    fn index(&self, expr: Expr) -> &Node {
        &self.nodes[expr.index()]
    }
}

impl Expressions {
    pub(super) fn constant(&mut self, value: u64) -> Expr {
        self.push(Node { op: Op::Constant(value), value, bits: value, depth: 0 })
    }

    pub(super) fn variable(&mut self, variable: Variable, value: u64) -> Expr {
        if let Some(&known) = self.variables.get(&variable) {
            return known;
        }
        let expr = self.push(Node { op: Op::Variable(variable), value, bits: variable.bits(), depth: 1 });
        self.variables.insert(variable, expr);
        expr
    }

    /// The node of a variable that the run has read.
    pub(super) fn find(&self, variable: Variable) -> Expr {
        self.variables[&variable]
    }

    pub(super) fn add(&mut self, op: Op) -> Expr {
        let value = op.evaluate(|operand| self[operand].value).expect("variables have their own constructor");
        match op.operands().map(|operand| self[operand].depth).max() {
            None | Some(0) => self.constant(value),
            Some(depth) => self.push(Node { op, value, bits: self.possible_bits(op), depth: depth + 1 }),
        }
    }

    /// `left op constant`, in 64 bits.
    pub(super) fn with_constant(&mut self, left: Expr, op: AluOp, constant: u64) -> Expr {
        if constant == 0 && (op.is_shift() || op == AluOp::Add) {
            return left;
        }
        let right = self.constant(constant);
        self.add(Op::Alu(Width::W64, op, left, right))
    }

    pub(super) fn truncate(&mut self, expr: Expr, size: Size) -> Expr {
        match size.truncate(self[expr].bits) == self[expr].bits {
            true => expr,
            false => self.with_constant(expr, AluOp::And, size.truncate(u64::MAX)),
        }
    }

    pub(super) fn sign_extend(&mut self, expr: Expr, from: Size) -> Expr {
        let amount = u64::from(64 - from.bits());
        let raised = self.with_constant(expr, AluOp::Lsh, amount);
        self.with_constant(raised, AluOp::Arsh, amount)
    }

    /// The variables that some test depends on, with their values.
    pub(super) fn tested_variables(&self) -> BTreeMap<Variable, u64> {
        let mut is_tested = vec![false; self.nodes.len()];
        let mut variables = BTreeMap::new();
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if is_tested[index] || matches!(node.op, Op::Test(..)) {
                node.op.operands().for_each(|operand| is_tested[operand.index()] = true);
                if let Op::Variable(variable) = node.op {
                    variables.insert(variable, node.value);
                }
            }
        }
        variables
    }

    fn push(&mut self, node: Node) -> Expr {
        self.nodes.push(node);
        Expr(self.nodes.len() as u32 - 1)
    }

    fn possible_bits(&self, op: Op) -> u64 {
        let (width, op, left, right) = match op {
            Op::Alu(width, op, left, right) => (width, op, self[left], self[right]),
            Op::Swap(order, size, only) => return order.apply(size, self[only].bits),
            _ => return 1,
        };
        width.size().truncate(match op {
            AluOp::And => left.bits & right.bits,
            AluOp::Or | AluOp::Xor => left.bits | right.bits,
            AluOp::Lsh | AluOp::Rsh | AluOp::Arsh if right.depth == 0 => {
                op.apply(width, left.bits, right.value)
            }
            AluOp::Add => up_to_top_bit(left.bits.saturating_add(right.bits)),
            AluOp::Mul => up_to_top_bit(left.bits.saturating_mul(right.bits)),
            AluOp::Rsh | AluOp::Div | AluOp::Mod => up_to_top_bit(left.bits),
            _ => u64::MAX,
        })
    }
}

/// The highest set bit of `bits`, and all below it.
pub(super) fn up_to_top_bit(bits: u64) -> u64 {
    u64::MAX.checked_shr(bits.leading_zeros()).unwrap_or(0)
}
