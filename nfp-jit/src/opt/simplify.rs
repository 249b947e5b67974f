//! Rewrites each instruction to its simplest form, in one walk down the dominator tree.
//!
//! In turn: a value whose bounds leave one number is that number; bit moves join into
//! [`Fields`]; the rules of `rules.txt` apply; and a value that a dominating block has computed is
//! reused. Branches that the bounds decide become jumps.
//!
//! ```text
//! v1 = load 1 byte                v1 = load 1 byte
//! v2 = v1 << 24             =>    jump small(v1)
//! v3 = v2 >> 24
//! if v3 < 256 goto small(v3)
//! ```

use cranelift_entity::SecondaryMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::rules::{Bindings, Expression, Matcher};
use crate::analysis::{Flow, Scope};
use crate::ir::{Block, ENTRY, End, Fields, Graph, Node, Op, Site, Space, Value, Values};
use crate::select::{Costs, Transfers, compose};

/// How many rewrites one instruction may cause. The rules end well before; this makes it certain.
const FUEL: u32 = 64;
/// Fields of more terms than this are not joined any further, since planning them is quadratic.
const MAX_TERMS: usize = 8;

/// Returns whether anything changed.
pub(crate) fn run(graph: &mut Graph, costs: &Costs) -> bool {
    let flow = graph.flow();
    let computed = FxHashMap::with_capacity_and_hasher(graph.nodes.len() / 4, FxBuildHasher);
    let mut simplifier = Simplifier {
        scope: Scope::new(graph, &flow),
        uses: graph.use_counts(),
        flow: &flow,
        costs,
        graph,
        computed,
        block: ENTRY,
        site: Site::default(),
        fuel: 0,
        changed: false,
    };
    flow.tree_order().iter().for_each(|&block| simplifier.visit(block));
    simplifier.graph.apply_replacements();
    simplifier.changed
}

enum Reduced {
    Value(Value),
    Node(Node),
}

struct Simplifier<'a> {
    graph: &'a mut Graph,
    flow: &'a Flow,
    costs: &'a Costs,
    scope: Scope<'a>,
    /// Only a guide to what is worth doing: it is not exact once rewriting has begun.
    uses: SecondaryMap<Value, u32>,
    computed: FxHashMap<Node, (Value, Block)>,
    block: Block,
    site: Site,
    fuel: u32,
    changed: bool,
}

impl Simplifier<'_> {
    fn visit(&mut self, block: Block) {
        self.block = block;
        self.scope.enter(self.graph, block);
        for index in 0..self.graph.blocks[block].params.len() {
            let param = self.graph.blocks[block].params[index];
            if let Some(number) = self.scope.bounds(self.graph, param).constant() {
                let number = self.graph.constant(number);
                self.replace(param, number);
            }
        }
        let room = Vec::with_capacity(self.graph.blocks[block].body.len());
        for value in std::mem::replace(&mut self.graph.blocks[block].body, room) {
            (self.site, self.fuel) = (self.graph.sites[value], FUEL);
            let node = self.with_current_operands(self.graph.nodes[value].clone());
            let result = if node.op.is_pure() {
                self.build(node, Some(value))
            } else {
                let node = self.with_folded_offset(node);
                self.place(node, Some(value))
            };
            if result != value {
                self.replace(value, result);
            }
        }
        (self.site, self.fuel) = (self.graph.blocks[block].site, FUEL);
        let mut end = std::mem::replace(&mut self.graph.blocks[block].end, End::Exit(0));
        end.map_uses(|value| self.graph.resolve(value));
        self.graph.blocks[block].end = self.simplified_end(end);
        self.scope.leave(self.graph, block);
    }

    fn replace(&mut self, old: Value, new: Value) {
        self.uses[new] = (self.uses[new] + self.uses[old]).saturating_sub(1).max(self.uses[old]);
        self.graph.replace(old, new);
        self.changed = true;
    }

    fn with_current_operands(&mut self, mut node: Node) -> Node {
        for arg in &mut node.args {
            *arg = self.graph.resolve(*arg);
            if *arg == Graph::UNDEFINED {
                *arg = self.graph.constant(0);
            }
        }
        node
    }

    /// Moves the constant part of a memory address into the instruction.
    fn with_folded_offset(&mut self, mut node: Node) -> Node {
        let (offset, position) = match &mut node.op {
            Op::Load { offset, space: Space::MapValue { position }, .. } => (offset, position.as_mut()),
            Op::Load { offset, .. } | Op::Store { offset, .. } => (offset, None),
            _ => return node,
        };
        let address = &self.graph.nodes[node.args[0]];
        let split = match (&address.op, &address.args[..]) {
            (&Op::Const(number), _) => Some((self.graph.constant(0), number)),
            (Op::Add, &[base, addend]) => self.graph.as_constant(addend).map(|number| (base, number)),
            _ => None,
        };
        if let Some((base, number)) = split
            && let Ok(sum) = i16::try_from(offset.wrapping_add(number as i32))
        {
            position.into_iter().for_each(|position| *position -= number as i32);
            (node.args[0], *offset) = (base, sum.into());
        }
        node
    }

    /// A value for a pure node. If an instruction is needed, it takes over `name`.
    fn build(&mut self, node: Node, name: Option<Value>) -> Value {
        let node = match self.reduce(node) {
            Reduced::Value(value) => return value,
            Reduced::Node(node) => node,
        };
        match self.computed.get(&node) {
            Some(&(value, home)) if self.flow.dominates(home, self.block) => {
                self.uses[value] += 1;
                value
            }
            _ => {
                let value = self.place(node.clone(), name);
                self.computed.insert(node, (value, self.block));
                value
            }
        }
    }

    fn place(&mut self, node: Node, name: Option<Value>) -> Value {
        let value = match name {
            Some(value) if self.graph.nodes[value] == node => value,
            Some(value) => {
                self.count_new_uses(&node, value);
                self.graph.nodes[value] = node;
                self.changed = true;
                value
            }
            None => self.graph.add(node, self.site),
        };
        self.graph.blocks[self.block].body.push(value);
        self.scope.define(self.graph, value);
        value
    }

    /// A value that was reached through a shared operand is now used twice.
    fn count_new_uses(&mut self, node: &Node, old: Value) {
        for &operand in &self.graph.nodes[old].args {
            let operand = self.graph.resolve(operand);
            if self.uses[operand] > 1 && !node.args.contains(&operand) {
                let inherited = self.graph.nodes[operand].args.iter().filter(|arg| node.args.contains(arg));
                inherited.for_each(|&arg| self.uses[arg] += 1);
            }
        }
    }

    fn reduce(&mut self, mut node: Node) -> Reduced {
        if let Some(number) = self.scope.evaluate(self.graph, &node).constant() {
            return Reduced::Value(self.graph.constant(number));
        }
        self.order_operands(&mut node);
        if let Some(fields) = self.as_fields(&node) {
            return self.reduce_fields(fields);
        }
        match self.find_rule(&node) {
            Some((Expression::Apply(op, operands), bindings)) => {
                let node = self.instantiate_node(op, operands, &bindings);
                self.reduce(node)
            }
            Some((replacement, bindings)) => Reduced::Value(self.instantiate(replacement, &bindings)),
            None => Reduced::Node(node),
        }
    }

    /// Puts the operands of a commutative operation in one order, with a constant last.
    fn order_operands(&self, node: &mut Node) {
        let key = |&value: &Value| (self.graph.as_constant(value).is_some(), value);
        if node.op.is_commutative() {
            node.args.sort_unstable_by_key(key);
        } else if matches!(node.op, Op::AddHigh | Op::EqualWide) && key(&node.args[0]) > key(&node.args[2]) {
            node.args.rotate_left(2);
        }
    }

    fn find_rule(&mut self, node: &Node) -> Option<(&'static Expression, Bindings)> {
        self.fuel = self.fuel.checked_sub(1)?;
        let matcher = Matcher {
            graph: self.graph,
            is_shared: &|value| self.uses[value] > 1,
            bounds: &|value| self.scope.bounds(self.graph, value),
        };
        matcher.find(node).map(|(rule, bindings)| (&rule.replacement, bindings))
    }

    fn instantiate(&mut self, expression: &Expression, bindings: &Bindings) -> Value {
        match expression {
            Expression::Number(number) => self.graph.constant(*number),
            Expression::Name(name) => bindings.value(*name),
            Expression::Apply(op, operands) => {
                let node = self.instantiate_node(op, operands, bindings);
                self.build(node, None)
            }
            Expression::Once(_) | Expression::Not(_) => unreachable!("{expression:?} is no value"),
        }
    }

    fn instantiate_node(&mut self, op: &Op, operands: &[Expression], bindings: &Bindings) -> Node {
        Node {
            op: op.clone(),
            args: operands.iter().map(|operand| self.instantiate(operand, bindings)).collect(),
        }
    }

    fn zeros(&self, value: Value) -> u32 {
        self.scope.bounds(self.graph, value).zeros
    }

    fn as_fields(&self, node: &Node) -> Option<Fields> {
        let (a, b) = match node.args[..] {
            _ if matches!(node.op, Op::Fields(_)) => return Fields::from_node(node),
            [a] if node.op == Op::Copy => return Some(Fields::of(a)),
            [a, b] => (a, b),
            _ => return None,
        };
        let fields = Fields::of(a);
        match (&node.op, self.scope.bounds(self.graph, b).constant()) {
            (Op::And, Some(number)) => Some(fields.and(number)),
            (Op::Or, Some(number)) => Some(fields.or(number)),
            (Op::Xor, Some(number)) => Some(fields.xor(number)),
            (Op::Shl, Some(amount)) => Some(fields.shift_left(amount % 32)),
            (Op::Shr, Some(amount)) => Some(fields.shift_right(amount % 32)),
            (Op::Mul, Some(factor)) if factor.is_power_of_two() => Some(fields.shift_left(factor.ilog2())),
            (Op::Or | Op::Xor | Op::Add, None) if self.zeros(a) | self.zeros(b) == u32::MAX => {
                Some(fields.and(!self.zeros(a)).join(Fields::of(b).and(!self.zeros(b))))
            }
            _ => None,
        }
    }

    fn reduce_fields(&mut self, fields: Fields) -> Reduced {
        let constant = |source| self.scope.bounds(self.graph, source).constant().map(Fields::constant);
        let fields = self.flattened(fields.substitute(constant).without_zeros(|source| self.zeros(source)));
        match fields.terms() {
            [] => Reduced::Value(self.graph.constant(fields.flip())),
            [term]
                if (term.rotate, term.mask | self.zeros(term.source), fields.flip()) == (0, u32::MAX, 0) =>
            {
                Reduced::Value(term.source)
            }
            _ => Reduced::Node(fields.to_node()),
        }
    }

    /// Looks through the sources that are fields themselves, wherever that takes no more words.
    fn flattened(&self, mut fields: Fields) -> Fields {
        let inner = |source: Value| Fields::from_node(&self.graph.nodes[source]);
        let cost =
            |fields: &Fields| self.costs.of(fields, u32::MAX, &|source| self.zeros(source), Transfers::NONE);
        let mut candidates: Values = fields.sources().filter(|&source| inner(source).is_some()).collect();
        candidates.dedup();
        // All at once comes first: two halves of one word gain nothing apart.
        let together = (candidates.len() > 1).then_some(&candidates[..]);
        for group in together.into_iter().chain(candidates.chunks(1)) {
            if !fields.sources().any(|source| group.contains(&source)) {
                continue;
            }
            let flat = fields.substitute(|source| inner(source).filter(|_| group.contains(&source)));
            let flat = flat.without_zeros(|source| self.zeros(source));
            let unshared = group.iter().filter(|&&source| self.uses[source] <= 1);
            let saved =
                || unshared.filter_map(|&source| inner(source)).map(|inner| cost(&inner)).sum::<u32>();
            if flat.terms().len() <= MAX_TERMS && cost(&flat) <= cost(&fields) + saved() + compose::SLACK {
                fields = flat;
            }
        }
        fields
    }

    fn simplified_end(&mut self, end: End) -> End {
        match end {
            End::Branch { test, mut edges } => {
                let mut test = self.with_current_operands(test);
                loop {
                    self.order_operands(&mut test);
                    if let Some(holds) = self.scope.decide(self.graph, &test) {
                        self.changed = true;
                        let [when_true, when_false] = edges;
                        return End::Jump(if holds { when_true } else { when_false });
                    }
                    let Some((mut replacement, bindings)) = self.find_rule(&test) else {
                        return End::Branch { test, edges };
                    };
                    if let Expression::Not(opposite) = replacement {
                        edges.reverse();
                        replacement = opposite;
                    }
                    let Expression::Apply(op, operands) = replacement else {
                        unreachable!("{replacement:?} is no comparison")
                    };
                    test = self.instantiate_node(op, operands, &bindings);
                    self.changed = true;
                }
            }
            End::Return { address, calls, mut edges } => {
                let only =
                    calls.iter().position(|&call| self.graph.nodes[address].op == Op::ReturnAddress(call));
                match only {
                    Some(index) => End::Jump(edges.swap_remove(index)),
                    None => End::Return { address, calls, edges },
                }
            }
            End::Jump(_) | End::Exit(_) => end,
        }
    }
}
