//! The instructions that end a block.

use smallvec::SmallVec;
use xdpfit_nfp::AluOp;

use super::equality::{self, Check, Checks};
use super::plan::{Plan, Step, StepInput, WORD, operand_cost};
use super::{Selector, compose, demand};
use crate::ir::{Block, Edge, End, Fields, Graph, Node, Op, Value};
use crate::mir::{self, Input, Inputs, Inst, Kind, Test};

/// The words that a block's branch compares for equality, in pairs.
fn compared(end: &End) -> SmallVec<[(Value, Value); 2]> {
    match end {
        End::Branch { test: Node { op: Op::Equal | Op::EqualWide, args }, .. } => {
            let (a, b) = args.split_at(args.len() / 2);
            a.iter().copied().zip(b.iter().copied()).collect()
        }
        _ => SmallVec::new(),
    }
}

pub(super) fn compared_with_constants(graph: &Graph, end: &End) -> impl Iterator<Item = (Value, u32)> {
    compared(end).into_iter().filter_map(|(value, other)| Some((value, graph.as_constant(other)?)))
}

impl Selector<'_> {
    /// Sets the block's end, and returns the instructions that prepare it.
    pub(super) fn select_end(&mut self, block: Block) -> Vec<Inst> {
        let end = &self.graph.blocks[block].end;
        self.program.blocks[block].end = match end {
            End::Jump(edge) => self.jump(edge),
            End::Exit(result) => mir::End::Exit(*result),
            End::Return { address, calls, edges } => {
                let address = self.input(*address);
                self.need(address, u32::MAX);
                let targets =
                    calls.iter().zip(edges).map(|(&call, edge)| (call, self.target(edge))).collect();
                mir::End::Return { address, targets }
            }
            End::Branch { test, edges } => {
                let targets = [self.target(&edges[0]), self.target(&edges[1])];
                let (checks, [holds, fails]) = match test.op {
                    Op::Equal | Op::EqualWide => (self.equality_checks(block), targets),
                    _ => match self.ordering_as_bits(block, test) {
                        Some((checks, true)) => (checks, targets),
                        Some((checks, false)) => (checks, [targets[1], targets[0]]),
                        None => {
                            self.program.blocks[block].end = self.ordering(test, targets);
                            return Vec::new();
                        }
                    },
                };
                return self.chain(block, &checks, holds, fails);
            }
        };
        Vec::new()
    }

    fn jump(&mut self, edge: &Edge) -> mir::End {
        let mut moves = Vec::new();
        for (&param, &arg) in self.graph.blocks[edge.to].params.iter().zip(&edge.args) {
            let care = self.param_demand(edge.to, param);
            if care != 0 && arg != Graph::UNDEFINED {
                self.need(self.input(arg), care);
                moves.push((param, self.input(arg)));
            }
        }
        mir::End::Jump { to: edge.to, moves }
    }

    /// Where to branch to take an edge. Its arguments need a block of their own.
    fn target(&mut self, edge: &Edge) -> Block {
        if edge.args.is_empty() {
            return edge.to;
        }
        let jump = self.jump(edge);
        self.program.blocks.push(mir::BlockData::new(jump, self.site))
    }

    fn branch(&mut self, test: Test, inputs: Inputs, targets: [Block; 2]) -> mir::End {
        for (index, &input) in inputs.iter().enumerate() {
            self.need(input, demand::of_tested(test, &inputs, index));
        }
        mir::End::Branch { test, inputs, targets }
    }

    /// Makes a block for each check after the first, and returns what prepares the first.
    fn chain(&mut self, block: Block, checks: &[Check], mut holds: Block, fails: Block) -> Vec<Inst> {
        let mut body = Vec::new();
        for (index, check) in checks.iter().enumerate().rev() {
            let inputs = self.follow(&check.prepare, check.operands.sources());
            let end = self.branch(check.test, inputs, [holds, fails]);
            body = self.take_sequence();
            if index == 0 {
                self.program.blocks[block].end = end;
            } else {
                let body = std::mem::take(&mut body);
                holds =
                    self.program.blocks.push(mir::BlockData { body, ..mir::BlockData::new(end, self.site) });
            }
        }
        body
    }

    fn equality_checks(&self, block: Block) -> Checks {
        let pairs = compared(&self.graph.blocks[block].end).into_iter().enumerate();
        let checks =
            pairs.flat_map(|(at, (a, b))| match self.graph.as_constant(b).filter(|_| self.optimize) {
                Some(number) => self.checks_of(block, at, a, u32::MAX, number),
                None => {
                    let operands =
                        Step::binary(Kind::Alu(AluOp::Xor), StepInput::Value(a), StepInput::Value(b));
                    vec![Check {
                        prepare: Plan::of(StepInput::Value(a)),
                        test: Test::Zero(operands.kind),
                        operands,
                    }]
                }
            });
        checks.collect()
    }

    /// Checks for `value & mask == number`, on the value itself or on what it is made of.
    fn checks_of(&self, block: Block, operand: usize, value: Value, mask: u32, number: u32) -> Checks {
        let zeros = |source: Value| {
            if source == value {
                self.known.tested[block][operand].zeros
            } else {
                self.known.results[source].zeros
            }
        };
        // A value that has every bit of its greatest possible value is that value.
        let is_greatest =
            mask == u32::MAX && number == self.known.tested[block][operand].max && number.is_power_of_two();
        let mask = if is_greatest { number } else { mask };
        let direct = equality::plan(&Fields::of(value).and(mask), number, &zeros);
        let Some(fields) = Fields::from_node(&self.graph.nodes[value]) else { return direct };
        let through = equality::plan(&fields.clone().and(mask), number, &zeros);
        // Building the value costs nothing here if something else needs it.
        let (uses, comparisons) = (self.known.uses[value], self.known.comparisons[value]);
        let is_needed = self.demand[value] != 0 || (uses > 1 && uses > comparisons);
        let building = if is_needed { 0 } else { compose::cost(&fields, u32::MAX, &zeros) / uses };
        if equality::total_cost(&through) < equality::total_cost(&direct) + building {
            through
        } else {
            direct
        }
    }

    /// An ordering that only asks whether some high bits are clear, where that is cheaper to check.
    /// Also returns what the comparison gives if the checks hold.
    fn ordering_as_bits(&self, block: Block, test: &Node) -> Option<(Checks, bool)> {
        let (value, limit) = (test.args[0], self.graph.as_constant(test.args[1]).filter(|_| self.optimize)?);
        let bounds = self.known.tested[block][0];
        let (checks, outcome) = match test.op {
            Op::Less if limit == 0 => (self.checks_of(block, 0, value, 1 << 31, 0), false),
            Op::Below if limit.is_power_of_two() => {
                (self.checks_of(block, 0, value, limit.wrapping_neg(), 0), true)
            }
            Op::Below if limit == bounds.max => (self.checks_of(block, 0, value, u32::MAX, limit), false),
            Op::Below if limit.checked_sub(1) == Some(bounds.min) => {
                (self.checks_of(block, 0, value, u32::MAX, bounds.min), true)
            }
            _ => return None,
        };
        let plain = 2 * WORD + 1 + operand_cost(StepInput::Const(limit.saturating_sub(1)));
        (equality::total_cost(&checks) <= plain).then_some((checks, outcome))
    }

    fn ordering(&mut self, test: &Node, [holds, fails]: [Block; 2]) -> mir::End {
        let signed = matches!(test.op, Op::Less | Op::LessWide);
        let inputs = self.inputs(&test.args);
        let cost = |number: u32| operand_cost(StepInput::Const(number));
        match inputs[..] {
            // `x < n` is the opposite of `n - 1 < x`, and `n - 1` may be easier to load.
            [value, Input::Const(limit)] if limit << 1 != 0 && cost(limit - 1) < cost(limit) => {
                self.branch(Test::Less { signed }, [Input::Const(limit - 1), value].into(), [fails, holds])
            }
            _ => self.branch(Test::Less { signed }, inputs, [holds, fails]),
        }
    }
}
