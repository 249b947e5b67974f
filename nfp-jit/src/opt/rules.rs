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

/// The rules whose pattern starts with `op`. They are read when they are first needed.
fn rules_for(op: &Op) -> &'static [Rule] {
    static RULES: [OnceLock<Vec<Rule>>; OPERATIONS.len()] = [const { OnceLock::new() }; _];
    let Some(index) = OPERATIONS.iter().position(|(_, known)| discriminant(known) == discriminant(op)) else {
        return &[];
    };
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
        let rule = rules_for(&node.op).iter().find(|rule| {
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
        let spaced = line.replace('(', "( ").replace(')', " )");
        let mut words = spaced.split_whitespace().peekable();
        let pattern = Expression::parse(&mut words);
        assert_eq!(words.next(), Some("=>"), "in the rule {line}");
        let replacement = Expression::parse(&mut words);
        let condition = words.next_if_eq(&"when").map(|_| Expression::parse(&mut words));
        assert_eq!(words.next(), None, "in the rule {line}");
        Self { pattern, replacement, condition }
    }
}

impl Expression {
    fn parse(words: &mut std::iter::Peekable<std::str::SplitWhitespace>) -> Self {
        let word = words.next().expect("a rule is cut short");
        if word != "(" {
            let number = word.strip_prefix("0x").map_or(word.parse(), |hex| i64::from_str_radix(hex, 16));
            return number.map_or_else(
                |_| Self::Name(word.parse().expect("a name is one letter")),
                |n| Self::Number(n as u32),
            );
        }
        let head = words.next();
        let mut operands = Vec::new();
        while words.next_if_eq(&")").is_none() {
            operands.push(Self::parse(words));
        }
        match head {
            Some("once") => Self::Once(Box::new(operands.remove(0))),
            Some("not") => Self::Not(Box::new(operands.remove(0))),
            _ => {
                let (_, op) =
                    OPERATIONS.iter().find(|(name, _)| Some(*name) == head).expect("an unknown operation");
                Self::Apply(op.clone(), operands)
            }
        }
    }
}

#[cfg(test)]
mod proofs;
