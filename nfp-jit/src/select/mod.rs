//! Instruction selection, from the last use of each value back to its definition.
//!
//! Going backward, the bits of a value that its users need are known by the time it is selected. It
//! is built to be right in those alone, which removes most masks, and not at all if none are needed,
//! which is how a user absorbs its operand. Each chosen instruction then says what it needs in turn.
//!
//! ```text
//! v2 = v1 >> 16 & 0xff                alu_shf[v2, --, B, v1, >>16]
//! write 1 byte: v2              =>    mem[write8_swap, v2, ...]
//! ```

mod branch;
pub(crate) mod compose;
mod costs;
mod demand;
pub(crate) mod equality;
pub(crate) mod memory;
mod multiply;
mod operation;
mod plan;

use std::ops::Range;

use cranelift_entity::{EntityRef, SecondaryMap};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use crate::analysis::{Bounds, Flow, Scope};
use crate::ir::{Block, ENTRY, Graph, Op, Site, Value, table};
use crate::mir::{self, Cell, Input, Inputs, Inst, Kind, Test};
pub(crate) use costs::{Costs, Transfers};
pub(crate) use plan::WORD;
use plan::{Plan, StepInput};

const MAX_ATTEMPTS: u32 = 4;

/// What each value of the IR became, if all of its bits are right.
pub(crate) type Exact = SecondaryMap<Value, Option<Input>>;

/// Without `optimize`, every instruction is built in full, whatever uses it.
pub(crate) fn run(graph: &Graph, stack_words: Range<u16>, optimize: bool) -> (mir::Program, Exact) {
    let flow = graph.flow();
    let known = Known::new(graph, &flow);
    // The edges that close a cycle are selected before the uses of its parameters. So those start out as
    // dead, and selection is repeated with the ones that turned out not to be.
    let entries = flow.order().iter().filter(|&&block| flow.is_cycle_entry(block));
    let mut dead: FxHashSet<Value> =
        entries.flat_map(|&block| &graph.blocks[block].params).copied().filter(|_| optimize).collect();
    for attempt in 1.. {
        let blocks =
            graph.blocks.values().map(|data| mir::BlockData::new(mir::End::Exit(0), data.site)).collect();
        let mut selector = Selector {
            graph,
            flow: &flow,
            known: &known,
            optimize,
            dead: &dead,
            program: mir::Program { blocks, stack_words: stack_words.clone() },
            demand: table(graph.nodes.len()),
            aliases: SecondaryMap::new(),
            fused: SecondaryMap::new(),
            next_value: graph.nodes.len(),
            sequence: Vec::new(),
            site: Site::default(),
            next_transfer: 0,
        };
        flow.order().iter().rev().for_each(|&block| selector.select_block(block));
        if dead.iter().all(|&param| selector.demand[param] == 0) {
            return selector.finish();
        }
        let demand = selector.demand;
        dead.retain(|&param| demand[param] == 0 && attempt < MAX_ATTEMPTS);
    }
    unreachable!("the last attempt takes no parameter as dead")
}

/// What the forward analysis found, kept for the backward walk.
struct Known {
    /// The bounds of each value where it is defined.
    results: SecondaryMap<Value, Bounds>,
    /// The bounds of each instruction's operands where it stands, which branches may have narrowed.
    operands: SecondaryMap<Value, SmallVec<[Bounds; 2]>>,
    tested: SecondaryMap<Block, SmallVec<[Bounds; 2]>>,
    uses: SecondaryMap<Value, u32>,
    /// The uses that compare a value with a constant, and the ones that write it to the packet.
    comparisons: SecondaryMap<Value, u32>,
    writes: SecondaryMap<Value, u32>,
}

impl Known {
    fn new(graph: &Graph, flow: &Flow) -> Self {
        let mut known = Self {
            results: table(graph.nodes.len()),
            operands: table(graph.nodes.len()),
            tested: table(graph.blocks.len()),
            uses: graph.use_counts(),
            comparisons: SecondaryMap::new(),
            writes: SecondaryMap::new(),
        };
        let mut scope = Scope::new(graph, flow);
        for &block in flow.tree_order() {
            let data = &graph.blocks[block];
            scope.descend(graph, block);
            data.params.iter().for_each(|&param| known.results[param] = scope.bounds(graph, param));
            for &value in &data.body {
                let node = &graph.nodes[value];
                scope.define(graph, value);
                known.results[value] = scope.bounds(graph, value);
                known.operands[value] = node.args.iter().map(|&arg| scope.bounds(graph, arg)).collect();
                if let Op::Write { .. } = node.op {
                    node.args[1..].iter().for_each(|&word| known.writes[word] += 1);
                }
            }
            known.tested[block] = data.end.operands().iter().map(|&arg| scope.bounds(graph, arg)).collect();
            for (value, _) in branch::compared_with_constants(graph, &data.end) {
                known.comparisons[value] += 1;
            }
            scope.leave(graph, block);
        }
        known
    }
}

struct Selector<'a> {
    graph: &'a Graph,
    flow: &'a Flow,
    known: &'a Known,
    optimize: bool,
    /// The parameters of cycles that are taken to be unused.
    dead: &'a FxHashSet<Value>,
    program: mir::Program,
    demand: SecondaryMap<Value, u32>,
    /// Values that need no instruction, since an existing input has the bits that matter.
    aliases: SecondaryMap<Value, Option<Input>>,
    /// Low words that the instruction for a high word has produced as well.
    fused: SecondaryMap<Value, bool>,
    next_value: usize,
    /// The instructions for the value at hand, in order.
    sequence: Vec<Inst>,
    site: Site,
    /// Write commands take turns over the transfer registers, so that one can fill another's wait.
    next_transfer: u8,
}

impl Selector<'_> {
    fn select_block(&mut self, block: Block) {
        let data = &self.graph.blocks[block];
        (self.site, self.next_transfer) = (data.site, 0);
        let mut reversed = self.select_end(block);
        reversed.reverse();
        for (position, &value) in data.body.iter().enumerate().rev() {
            let op = &self.graph.nodes[value].op;
            if !self.optimize {
                self.demand[value] = u32::MAX;
            }
            if (self.demand[value] != 0 || op.has_effect()) && !self.fused[value] {
                self.site = self.graph.sites[value];
                self.select_value(&data.body, position);
                reversed.extend(self.take_sequence().into_iter().rev());
            }
        }
        reversed.reverse();
        let params =
            data.params.iter().copied().filter(|&param| self.param_demand(block, param) != 0).collect();
        let selected = &mut self.program.blocks[block];
        (selected.params, selected.body) = (params, reversed);
    }

    fn param_demand(&self, block: Block, param: Value) -> u32 {
        match self.flow.is_cycle_entry(block) || !self.optimize {
            true if self.dead.contains(&param) => 0,
            true => u32::MAX,
            false => self.demand[param],
        }
    }

    /// Ends the sequence, and passes what its instructions need on to their inputs.
    fn take_sequence(&mut self) -> Vec<Inst> {
        let sequence = std::mem::take(&mut self.sequence);
        for inst in sequence.iter().rev() {
            let care = if let [result] = inst.results[..] { self.demand[result] } else { u32::MAX };
            for (index, &input) in inst.inputs.iter().enumerate() {
                self.need(input, demand::of_input(inst.kind, &inst.inputs, index, care));
            }
        }
        sequence
    }

    fn need(&mut self, input: Input, bits: u32) {
        // An instruction reads its input even if no bit of it matters, so the input must exist.
        if let Some(value) = input.value() {
            self.demand[value] |= if bits == 0 && self.demand[value] == 0 { 1 } else { bits };
        }
    }

    fn input(&self, value: Value) -> Input {
        match self.graph.nodes[value].op {
            Op::Const(number) => Input::Const(number),
            Op::Undefined | Op::Fetched => Input::Const(0),
            Op::FrameAddress => Input::Fixed(Cell::Single(xdpfit_nfp::abi::STACK_BASE)),
            _ => Input::Value(value),
        }
    }

    fn inputs(&self, values: &[Value]) -> Inputs {
        values.iter().map(|&value| self.input(value)).collect()
    }

    fn temporary(&mut self) -> Value {
        self.next_value += 1;
        Value::new(self.next_value - 1)
    }

    fn push(&mut self, kind: Kind, results: &[Value], inputs: &[Input]) {
        self.sequence.push(Inst {
            kind,
            results: SmallVec::from_slice(results),
            inputs: SmallVec::from_slice(inputs),
            site: self.site,
        });
    }

    /// Adds an instruction with a new result.
    fn compute(&mut self, kind: Kind, inputs: &[Input]) -> Input {
        let result = self.temporary();
        self.push(kind, &[result], inputs);
        Input::Value(result)
    }

    /// Adds a plan's steps, and returns the inputs that `wanted` then stand for.
    fn follow(&mut self, plan: &Plan, wanted: impl IntoIterator<Item = StepInput>) -> Inputs {
        let mut results = Inputs::new();
        let input = |selector: &Self, results: &Inputs, source: StepInput| match source {
            StepInput::Value(value) => selector.input(value),
            StepInput::Const(number) => Input::Const(number),
            StepInput::Step(index) => results[usize::from(index)],
        };
        for step in &plan.steps {
            let inputs: Inputs = step.sources().map(|source| input(self, &results, source)).collect();
            results.push(self.compute(step.kind, &inputs));
        }
        wanted.into_iter().map(|source| input(self, &results, source)).collect()
    }

    /// Makes `value` the result of a plan.
    fn define(&mut self, value: Value, plan: &Plan) {
        let result = self.follow(plan, [plan.result])[0];
        match self.sequence.last_mut() {
            Some(last) if Some(last.results[0]) == result.value() => last.results[0] = value,
            _ => {
                self.aliases[value] = Some(result);
                self.need(result, self.demand[value]);
            }
        }
    }

    fn finish(mut self) -> (mir::Program, Exact) {
        let aliases = &self.aliases;
        let resolve = |mut input: Input| {
            while let Some(next) = input.value().and_then(|value| aliases[value]) {
                input = next;
            }
            input
        };
        for data in self.program.blocks.values_mut() {
            let inputs = data.body.iter_mut().flat_map(|inst| &mut inst.inputs).chain(data.end.inputs_mut());
            inputs.for_each(|input| *input = resolve(*input));
        }
        let mut exact: Exact = table(self.graph.nodes.len());
        for (value, node) in self.graph.nodes.iter() {
            let is_whole = self.demand[value] == u32::MAX || matches!(node.op, Op::Const(_));
            exact[value] = is_whole.then(|| resolve(self.input(value)));
        }
        if self.optimize {
            self.share_constants();
        }
        (self.program, exact)
    }

    /// Gives each constant that is too large for its operand field one register. They are all loaded
    /// at the entry, from where [`crate::sink`] moves them toward their uses.
    fn share_constants(&mut self) {
        let mut loads: Vec<Inst> = Vec::new();
        let mut shared = FxHashMap::<u32, Value>::default();
        let first = self.next_value;
        let mut share = |input: &mut Input, limit: u32, site: Site| match *input {
            Input::Const(number) if number > limit => {
                *input = Input::Value(*shared.entry(number).or_insert_with(|| {
                    let value = Value::new(first + loads.len());
                    loads.push(Inst {
                        kind: Kind::Move,
                        results: [value][..].into(),
                        inputs: [*input][..].into(),
                        site,
                    });
                    value
                }));
            }
            _ => {}
        };
        for data in self.program.blocks.values_mut() {
            for inst in &mut data.body {
                for index in 0..inst.inputs.len() {
                    let limit = match (inst.kind, index) {
                        _ if inst.input_place(index).is_some() => continue,
                        (Kind::Move | Kind::Insert { .. } | Kind::LocalStore(_), 0) => continue,
                        (Kind::Read { .. } | Kind::Write { .. }, _) => memory::MAX_OFFSET,
                        _ => 0xff,
                    };
                    share(&mut inst.inputs[index], limit, inst.site);
                }
            }
            if let mir::End::Branch { test: Test::Zero(_) | Test::Less { .. }, inputs, .. } = &mut data.end {
                inputs.iter_mut().for_each(|input| share(input, 0xff, data.site));
            }
        }
        self.program.blocks[ENTRY].body.splice(0..0, loads);
    }
}
