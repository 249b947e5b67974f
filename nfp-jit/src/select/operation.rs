//! The instructions for one value.

use xdpfit_nfp::{AluOp, MulWidth, Shift, ShiftOp, abi, add_imm_override};

use super::plan::{Plan, StepInput, WORD};
use super::{Selector, compose, demand, multiply};
use crate::ir::{Fields, Graph, Node, Op, Value};
use crate::mir::{Input, Inputs, Kind};

/// How far before a high word its low word is looked for.
const FUSION_DISTANCE: usize = 8;

impl Selector<'_> {
    pub(super) fn select_value(&mut self, body: &[Value], position: usize) {
        let value = body[position];
        let node = &self.graph.nodes[value];
        let inputs = self.inputs(&node.args);
        let kind = match node.op {
            Op::Fields(_) => {
                // A high half that was not cleared may as well be zero, which takes no instruction.
                let zero = |source| (source == Graph::UNDEFINED).then(Fields::default);
                let fields = Fields::from_node(node).unwrap_or_default().substitute(zero);
                return self.define(value, &self.plan_fields(value, &fields, self.demand[value]));
            }
            Op::Add => return self.add(value),
            Op::And | Op::Or => return self.logic(value),
            Op::Sar => return self.shift_signed(value),
            Op::Mul => {
                let [a, b] =
                    [0, 1].map(|at| (self.source(node.args[at]), self.known.operands[value][at].max));
                return self.define(value, &multiply::plan(a, b));
            }
            Op::MulHigh | Op::AddHigh | Op::SubHigh => return self.high_word(body, position),
            Op::Read { order, .. } => {
                let results = self.results(body, position);
                return self.push(Kind::Read { order, first: 0 }, &results, &inputs);
            }
            Op::Write { bytes, order, .. } => {
                Kind::Write { order, bytes, first: self.take_transfers(bytes.div_ceil(4)) }
            }
            Op::AtomicAdd => return self.atomic_add(value, inputs),
            Op::Call(helper) => {
                let results = self.results(body, position);
                return self.push(Kind::Call(helper), &results, &inputs);
            }
            // Its instruction comes next, and needs only to know that it is wanted.
            Op::Result(_) => return self.need(inputs[0], u32::MAX),
            Op::Headroom { .. } => {
                let word = self.compute(Kind::Vector(crate::lift::VECTOR_DATA), &[]);
                return self.push(Kind::Extract { bytes: 0b0011, shift: Shift::NONE }, &[value], &[word]);
            }
            Op::FrameAddress | Op::Fetched => return,
            Op::Copy => Kind::Move,
            Op::Sub => Kind::Alu(AluOp::Sub),
            Op::Xor => Kind::Alu(AluOp::Xor),
            Op::Shl | Op::Shr => Kind::ShiftBy { left: node.op == Op::Shl },
            Op::ReturnAddress(call) => Kind::ReturnAddress(call),
            Op::MapId(map) => Kind::MapId(map),
            Op::Random => Kind::Random,
            Op::Vector(word) => Kind::Vector(word),
            Op::AddToVector(word) => Kind::AddToVector(word),
            Op::SelectQueue => Kind::SelectQueue,
            Op::LocalLoad(word) => Kind::LocalLoad(word),
            Op::LocalStore(word) => Kind::LocalStore(word),
            Op::IndexedLoad => Kind::IndexedLoad,
            Op::IndexedStore => Kind::IndexedStore,
            ref op => unreachable!("{op:?} does not last until selection"),
        };
        self.push(kind, (!node.op.has_effect()).then_some(value).as_slice(), &inputs);
    }

    fn source(&self, value: Value) -> StepInput {
        self.graph.as_constant(value).map_or(StepInput::Value(value), StepInput::Const)
    }

    /// Plans fields whose sources are operands of `value`.
    fn plan_fields(&self, value: Value, fields: &Fields, care: u32) -> Plan {
        let zeros = |source: Value| {
            let position = self.graph.nodes[value].args.iter().position(|&arg| arg == source);
            position.map_or(0, |position| self.known.operands[value][position].zeros)
        };
        compose::plan(fields, care, &zeros, self.known.writes[value] == self.known.uses[value])
    }

    /// The plan that `value` would get if only the bits of `care` were needed, if it moves bits.
    fn plan_for(&self, value: Value, care: u32) -> Option<Plan> {
        let fields = Fields::from_node(&self.graph.nodes[value]).filter(|_| self.optimize)?;
        Some(self.plan_fields(value, &fields, care)).filter(|_| !fields.terms().is_empty())
    }

    fn add(&mut self, value: Value) {
        let (args, care) = (&self.graph.nodes[value].args, demand::and_below(self.demand[value]));
        let (a, b) = (self.input(args[0]), self.input(args[1]));
        // `+8` and `+16` mask their right operand, which saves it the trouble.
        let masked = [
            (1, AluOp::Add16, 0xffff),
            (0, AluOp::Add16, 0xffff),
            (1, AluOp::Add8, 0xff),
            (0, AluOp::Add8, 0xff),
        ];
        let saving = |&(at, _, mask): &(usize, AluOp, u32)| {
            let fits = self.known.results[args[at]].max <= mask && self.demand[args[at]] & !mask == 0;
            let cost = |care| self.plan_for(args[at], care).map_or(0, |plan| plan.cost());
            if fits { cost(care).saturating_sub(cost(care & mask)) } else { 0 }
        };
        let (op, left, right) = match (masked.iter().rev().max_by_key(|option| saving(option)), b) {
            (_, Input::Const(number)) if number & care > 0xff && number.wrapping_neg() & care <= 0xff => {
                (AluOp::Sub, a, Input::Const(number.wrapping_neg() & care))
            }
            (Some(option @ &(at, op, _)), _) if saving(option) >= WORD => (op, [a, b][1 - at], [a, b][at]),
            (_, Input::Const(number)) => {
                (AluOp::Add, a, Input::Const(compose::cheapest_constant(number, care)))
            }
            _ => (AluOp::Add, a, b),
        };
        self.push(Kind::Alu(op), &[value], &[left, right]);
    }

    /// AND and OR shift their right operand for free, and AND can invert it.
    fn logic(&mut self, value: Value) {
        let node = &self.graph.nodes[value];
        let plain = if node.op == Op::And { ShiftOp::And } else { ShiftOp::Or };
        for (left, right) in [(node.args[0], node.args[1]), (node.args[1], node.args[0])] {
            let Some(plan) = self.plan_for(right, self.demand[value]) else { continue };
            let (step, op, shift) = match (&plan.steps[..], plain) {
                ([step], _) if let Kind::Logic(ShiftOp::B, shift) = step.kind => (step, plain, shift),
                ([step], ShiftOp::And) if let Kind::Logic(ShiftOp::NotB, shift) = step.kind => {
                    (step, ShiftOp::AndNot, shift)
                }
                _ => continue,
            };
            let source = self.follow(&Plan::of(step.last_source()), [step.last_source()])[0];
            return self.push(Kind::Logic(op, shift), &[value], &[self.input(left), source]);
        }
        self.push(Kind::Logic(plain, Shift::NONE), &[value], &self.inputs(&node.args));
    }

    fn shift_signed(&mut self, value: Value) {
        let args = &self.graph.nodes[value].args;
        let amount = match self.input(args[1]) {
            Input::Const(amount) if self.demand[value].leading_zeros() >= amount % 32 => {
                let shifted = Fields::of(args[0]).shift_right(amount % 32);
                return self.define(value, &self.plan_fields(value, &shifted, self.demand[value]));
            }
            Input::Const(amount) => Input::Const(amount % 32),
            amount if self.known.operands[value][1].max >> 31 == 0 => amount,
            amount => self.compute(Kind::Logic(ShiftOp::And, Shift::NONE), &[amount, Input::Const(31)]),
        };
        self.push(Kind::ShiftSigned, &[value], &[self.input(args[0]), amount]);
    }

    /// The high word of a sum or product, together with its low word if that is near and still unused.
    fn high_word(&mut self, body: &[Value], position: usize) {
        let value = body[position];
        let node = &self.graph.nodes[value];
        let (kind, low_op) = match node.op {
            Op::MulHigh => (Kind::Multiply(MulWidth::W32x32), Op::Mul),
            Op::AddHigh => (Kind::Wide { subtract: false }, Op::Add),
            _ => (Kind::Wide { subtract: true }, Op::Sub),
        };
        let (a, b) = (node.args[0], node.args[node.args.len() / 2]);
        let is_low = |low: &Node| {
            low.op == low_op && (low.args[..] == [a, b] || (low_op != Op::Sub && low.args[..] == [b, a]))
        };
        let start = position.saturating_sub(FUSION_DISTANCE);
        let found =
            (start..position).rev().find(|&at| is_low(&self.graph.nodes[body[at]]) && !self.fused[body[at]]);
        let is_unused = |at: usize| {
            let mut between = body[at + 1..=position].iter();
            between.all(|&other| !self.graph.nodes[other].args.contains(&body[at]))
        };
        let low = found.filter(|&at| is_unused(at)).map(|at| body[at]).unwrap_or_else(|| self.temporary());
        (self.fused[low], self.demand[low]) = (true, u32::MAX);
        self.push(kind, &[low, value], &self.inputs(&node.args));
    }

    /// The results of a read or a call, with a stand-in for each that nothing uses.
    fn results(&mut self, body: &[Value], position: usize) -> Vec<Value> {
        let mut results = Vec::new();
        for &value in &body[position + 1..] {
            let Op::Result(index) = self.graph.nodes[value].op else { break };
            if self.demand[value] != 0 {
                results.resize_with(index.into(), || self.temporary());
                results.push(value);
                self.demand[value] = u32::MAX;
            }
        }
        if results.is_empty() {
            results.push(self.temporary());
        }
        results
    }

    fn take_transfers(&mut self, count: u8) -> u8 {
        let first = if self.next_transfer + count > abi::PROGRAM_XFERS.end { 0 } else { self.next_transfer };
        self.next_transfer = first + count;
        first
    }

    /// An addend of up to 16 bits goes in the command's override, and then the thread need not wait.
    fn atomic_add(&mut self, value: Value, inputs: Inputs) {
        let addend = &self.known.operands[value][2..];
        if addend[0].max <= 0xffff && addend[1..].iter().all(|high| high.max == 0) {
            let base = Input::Const(add_imm_override(0, addend.len() == 2));
            self.push(Kind::AtomicAddSmall, &[], &[inputs[0], inputs[1], base, inputs[2]]);
        } else {
            self.push(Kind::AtomicAdd, &[], &inputs);
        }
    }
}
