//! Reads the rewrite rules in `rules.txt`, and matches them against the IR.

use std::mem::discriminant;
use std::sync::{LazyLock, OnceLock};

use smallvec::SmallVec;

use crate::analysis::Bounds;
use crate::ir::{Graph, Node, Op, Value};

static OPERATIONS: [(&str, Op); 16] = [
    ("add", Op::Add),
    ("sub", Op::Sub),
    ("and", Op::And),
    ("or", Op::Or),
    ("xor", Op::Xor),
    ("shr", Op::Shr),
    ("sar", Op::Sar),
    ("mul", Op::Mul),
    ("addhigh", Op::AddHigh),
    ("subhigh", Op::SubHigh),
    ("eq", Op::Equal),
    ("below", Op::Below),
    ("less", Op::Less),
    ("eqwide", Op::EqualWide),
    ("belowwide", Op::BelowWide),
    ("lesswide", Op::LessWide),
];

fn index_of(op: &Op) -> Option<usize> {
    OPERATIONS.iter().position(|(_, known)| discriminant(known) == discriminant(op))
}

/// A bit for the kind of an operand that a pattern can ask for.
fn kind_bit(op: &Op) -> u32 {
    if let Op::Const(_) = op { 1 << OPERATIONS.len() } else { index_of(op).map_or(0, |index| 1 << index) }
}

/// The rules whose pattern starts with `op`. They are read when they are first needed.
fn rules_for(op: &Op) -> &'static [Rule] {
    static RULES: [OnceLock<Vec<Rule>>; OPERATIONS.len()] = [const { OnceLock::new() }; _];
    let Some(index) = index_of(op) else { return &[] };
    let name = OPERATIONS[index].0;
    let is_for_op = |line: &&str| line[1..].strip_prefix(name).is_some_and(|rest| rest.starts_with(' '));
    RULES[index].get_or_init(|| rule_lines().filter(is_for_op).map(Rule::parse).collect())
}

fn rule_lines() -> impl Iterator<Item = &'static str> {
    static LINES: LazyLock<Vec<&str>> =
        LazyLock::new(|| include_str!("rules.txt").lines().filter(|line| line.starts_with('(')).collect());
    LINES.iter().copied()
}

#[derive(Debug)]
pub(super) enum Expression {
    Number(u32),
    Name(char),
    Apply(Op, Vec<Expression>),
    Once(Box<Expression>),
    /// The opposite of a comparison, at the top of a replacement.
    Not(Box<Expression>),
}

pub(super) struct Rule {
    pattern: Expression,
    /// The kinds of operand that the pattern has. Most nodes lack one, and are passed over at once.
    needs: u32,
    pub(super) replacement: Expression,
    condition: Option<Expression>,
}

/// The value that each name of a pattern matched.
#[derive(Default)]
pub(super) struct Bindings(SmallVec<[(char, Value); 6]>);

impl Bindings {
    fn get(&self, name: char) -> Option<Value> {
        self.0.iter().find(|&&(known, _)| known == name).map(|&(_, value)| value)
    }

    pub(super) fn value(&self, name: char) -> Value {
        self.get(name).expect("a rule uses only the names in its pattern")
    }
}

/// What matching needs to know of the program.
pub(super) struct Matcher<'a> {
    pub(super) graph: &'a Graph,
    pub(super) is_shared: &'a dyn Fn(Value) -> bool,
    pub(super) bounds: &'a dyn Fn(Value) -> Bounds,
}

impl Matcher<'_> {
    /// The first rule that applies to `node`.
    pub(super) fn find(&self, node: &Node) -> Option<(&'static Rule, Bindings)> {
        let mut bindings = Bindings::default();
        let kinds = node.args.iter().fold(0, |kinds, &arg| kinds | kind_bit(&self.graph.nodes[arg].op));
        let rule = rules_for(&node.op).iter().filter(|rule| rule.needs & !kinds == 0).find(|rule| {
            bindings.0.clear();
            self.matches_node(&rule.pattern, node, &mut bindings)
                && rule.condition.as_ref().is_none_or(|condition| self.bound(condition, &bindings).min > 0)
        })?;
        Some((rule, bindings))
    }

    fn matches_node(&self, pattern: &Expression, node: &Node, bindings: &mut Bindings) -> bool {
        let Expression::Apply(op, operands) = pattern else { return false };
        if discriminant(op) != discriminant(&node.op) {
            return false;
        }
        let bound = bindings.0.len();
        let mut matches_all = |args: &mut dyn Iterator<Item = &Value>| {
            bindings.0.truncate(bound);
            operands.iter().zip(args).all(|(operand, &arg)| self.matches(operand, arg, bindings))
        };
        matches_all(&mut node.args.iter())
            || (op.is_commutative() && matches_all(&mut node.args.iter().rev()))
    }

    fn matches(&self, pattern: &Expression, value: Value, bindings: &mut Bindings) -> bool {
        match pattern {
            Expression::Number(number) => self.graph.as_constant(value) == Some(*number),
            Expression::Name(name) if name.is_uppercase() && self.graph.as_constant(value).is_none() => false,
            Expression::Name(name) => bindings.get(*name).map(|bound| bound == value).unwrap_or_else(|| {
                bindings.0.push((*name, value));
                true
            }),
            Expression::Once(inner) => !(self.is_shared)(value) && self.matches(inner, value, bindings),
            Expression::Apply(..) | Expression::Not(_) => {
                self.matches_node(pattern, &self.graph.nodes[value], bindings)
            }
        }
    }

    fn bound(&self, expression: &Expression, bindings: &Bindings) -> Bounds {
        match expression {
            Expression::Number(number) => Bounds::exactly(*number),
            Expression::Name(name) => (self.bounds)(bindings.value(*name)),
            Expression::Apply(op, operands) => {
                let args: SmallVec<[_; 4]> =
                    operands.iter().map(|operand| self.bound(operand, bindings)).collect();
                Bounds::of(op, &args)
            }
            Expression::Once(_) | Expression::Not(_) => Bounds::ANY,
        }
    }
}

impl Rule {
    /// The text is part of this crate, so a mistake in it is a bug, which every test finds.
    fn parse(line: &str) -> Self {
        let rest = &mut &*line;
        let pattern = Expression::parse(rest);
        assert!(eat(rest, "=>"), "in the rule {line}");
        let replacement = Expression::parse(rest);
        let condition = eat(rest, "when").then(|| Expression::parse(rest));
        assert_eq!(rest.trim_ascii(), "", "in the rule {line}");
        let Expression::Apply(_, operands) = &pattern else { panic!("the rule {line} has no operation") };
        let needs = operands.iter().fold(0, |needs, operand| needs | operand.kind_bit());
        Self { pattern, needs, replacement, condition }
    }
}

/// Takes `token` from the start of `rest`, if it is there.
fn eat(rest: &mut &str, token: &str) -> bool {
    rest.trim_ascii_start().strip_prefix(token).map(|after| *rest = after).is_some()
}

fn next_word<'a>(rest: &mut &'a str) -> &'a str {
    let text = rest.trim_ascii_start();
    let word;
    (word, *rest) = text.split_at(text.bytes().position(|byte| b" )".contains(&byte)).unwrap_or(text.len()));
    word
}

impl Expression {
    fn kind_bit(&self) -> u32 {
        match self {
            Self::Name(name) if name.is_lowercase() => 0,
            Self::Number(_) | Self::Name(_) => kind_bit(&Op::Const(0)),
            Self::Apply(op, _) => kind_bit(op),
            Self::Once(inner) | Self::Not(inner) => inner.kind_bit(),
        }
    }

    fn parse(rest: &mut &str) -> Self {
        if !eat(rest, "(") {
            let word = next_word(rest);
            let number = word.strip_prefix("0x").map_or(word.parse(), |hex| i64::from_str_radix(hex, 16));
            return number.map_or_else(
                |_| Self::Name(word.parse().expect("a name is one letter")),
                |n| Self::Number(n as u32),
            );
        }
        let head = next_word(rest);
        let mut operands = Vec::new();
        while !eat(rest, ")") {
            operands.push(Self::parse(rest));
        }
        match head {
            "once" => Self::Once(Box::new(operands.remove(0))),
            "not" => Self::Not(Box::new(operands.remove(0))),
            _ => {
                let (_, op) =
                    OPERATIONS.iter().find(|(name, _)| *name == head).expect("an unknown operation");
                Self::Apply(op.clone(), operands)
            }
        }
    }
}

#[cfg(test)]
mod proofs;
