//! Sorts symbolic registers into the two banks.
//!
//! Two registers that one instruction reads must be in opposite banks, so this is the colouring of a
//! graph with two colours. Bank A itself is a node, to which placed registers are tied. The edges are
//! added one at a time to a forest. One that contradicts it closes an odd cycle, and the edges on that
//! cycle are exactly the lines in conflict.

use std::collections::VecDeque;

use super::diagnostic::{Message, Outcome, Span};
use super::instruction::Draft;
use super::lexer::SymbolId;
use super::operand::{Mention, Role, Subject};
use super::program::{Class, Program};
use crate::{Bank, Form, Operand, Reg};

/// The most lines of a conflict that are shown.
const MAX_SHOWN: usize = 12;

/// For each symbol, its bank relative to the others in its component.
pub(super) struct Banks {
    /// By node: the component, and the side within it. The last node is bank A.
    sides: Vec<(usize, bool)>,
    members: Vec<Vec<usize>>,
    forest: Vec<Vec<(usize, usize)>>,
    edges: Vec<Edge>,
}

/// A node, or with `true` the bank opposite to it.
type End = (usize, bool);

#[derive(Clone)]
struct Edge {
    /// These must be in opposite banks.
    ends: [End; 2],
    place: Span,
    reason: String,
}

/// The banks, and the flexible statements whose operands cannot be read together.
pub(super) fn assign(program: &Program, drafts: &[Draft]) -> Outcome<(Banks, Vec<usize>)> {
    let nodes = program.symbols.len() + 1;
    let mut banks = Banks {
        sides: (0..nodes).map(|node| (node, false)).collect(),
        members: (0..nodes).map(|node| vec![node]).collect(),
        forest: vec![Vec::new(); nodes],
        edges: Vec::new(),
    };
    for (node, symbol) in program.symbols.iter().enumerate() {
        if let Some((bank, place)) = symbol.bank {
            let reason = format!("`{}` is placed in bank {bank}", symbol.name.text);
            banks.require(Edge { ends: [(node, false), banks.end_of(bank.other())], place, reason })?;
        }
    }

    // The program's own instructions come first, since the others can give way.
    let mut pairs: Vec<_> = program.statements.iter().zip(drafts).collect();
    pairs.sort_by_key(|(statement, _)| statement.flexible.is_some());
    let mut clashes = Vec::new();
    for (statement, draft) in pairs {
        let Some([first, second]) = operand_pair(draft) else { continue };
        let fits = match [first, second].map(|mention| banks.end(program, mention)) {
            [Some(one), Some(other)] => {
                let reason =
                    format!("`{}` and `{}` must be in opposite banks", first.spelling, second.spelling);
                let edge = Edge { ends: [one, other], place: statement.place, reason };
                match statement.flexible {
                    Some(_) => banks.try_add(&edge),
                    None => banks.require(edge).map(|()| true)?,
                }
            }
            _ => stand_in(program, first).pairs_with(stand_in(program, second)),
        };
        clashes.extend(statement.flexible.filter(|_| !fits));
    }

    // An indirect shift is only known to work if its amount came unswapped.
    for pair in drafts.windows(2).filter(|pair| pair[1].form.shifts_indirectly()) {
        if let (Form::Alu { .. } | Form::AluShift { .. }, Some(operands)) =
            (pair[0].form, operand_pair(&pair[0]))
        {
            for (mention, unwanted) in operands.into_iter().zip([Bank::B, Bank::A]) {
                if let Some(end) = banks.end(program, mention) {
                    banks.try_add(&Edge {
                        ends: [end, banks.end_of(unwanted)],
                        place: mention.name.place,
                        reason: String::new(),
                    });
                }
            }
        }
    }
    // The vendor's assembler has the register of `br=byte` in field B.
    let byte_tests = drafts.iter().filter(|draft| matches!(draft.form, Form::BranchByte { .. }));
    for mention in byte_tests.flat_map(|draft| &draft.mentions) {
        if let Some(end) = banks.end(program, mention) {
            banks.try_add(&Edge {
                ends: [end, banks.end_of(Bank::A)],
                place: mention.name.place,
                reason: String::new(),
            });
        }
    }
    Ok((banks, clashes))
}

/// What stands in an instruction's two operand fields, left first.
fn operand_pair(draft: &Draft) -> Option<[&Mention; 2]> {
    let mut in_fields = draft
        .mentions
        .iter()
        .filter(|mention| matches!(mention.role, Role::Source | Role::SourceField { .. }));
    Some([in_fields.next()?, in_fields.next()?])
}

/// An operand of the same kind as the one mentioned.
fn stand_in(program: &Program, mention: &Mention) -> Operand {
    match mention.subject {
        Subject::Fixed(operand) => operand,
        Subject::Symbol(id) if program.symbol(id).class == Class::Gpr => crate::Gpr::a(0).into(),
        _ => Reg::Xfer(0).into(),
    }
}

impl Banks {
    /// The symbols whose banks follow from one another, each with its side.
    pub(super) fn component(&self, symbol: SymbolId) -> impl Iterator<Item = (SymbolId, bool)> {
        let symbols = self.members[self.sides[symbol.0].0].iter().filter(|&&node| node != self.bank_a());
        symbols.map(|&node| (SymbolId(node), self.sides[node].1))
    }

    /// The side that is bank A in the component of `symbol`, unless either may be.
    pub(super) fn side_of_bank_a(&self, symbol: SymbolId) -> Option<bool> {
        let (component, side) = self.sides[self.bank_a()];
        (component == self.sides[symbol.0].0).then_some(side)
    }

    fn bank_a(&self) -> usize {
        self.sides.len() - 1
    }

    fn end_of(&self, bank: Bank) -> End {
        (self.bank_a(), bank == Bank::B)
    }

    fn end(&self, program: &Program, mention: &Mention) -> Option<End> {
        match mention.subject {
            Subject::Symbol(id) if program.symbol(id).class == Class::Gpr => Some((id.0, false)),
            Subject::Fixed(operand) => operand.bank().map(|bank| self.end_of(bank)),
            _ => None,
        }
    }

    fn try_add(&mut self, edge: &Edge) -> bool {
        let [(one, one_side), (other, other_side)] =
            edge.ends.map(|(node, opposite)| (self.sides[node].0, self.sides[node].1 != opposite));
        if one == other {
            return one_side != other_side;
        }
        let (small, large) =
            if self.members[one].len() < self.members[other].len() { (one, other) } else { (other, one) };
        for node in std::mem::take(&mut self.members[small]) {
            self.sides[node] = (large, self.sides[node].1 != (one_side == other_side));
            self.members[large].push(node);
        }
        let [(from, _), (to, _)] = edge.ends;
        self.forest[from].push((to, self.edges.len()));
        self.forest[to].push((from, self.edges.len()));
        self.edges.push(edge.clone());
        true
    }

    fn require(&mut self, edge: Edge) -> Outcome<()> {
        if self.try_add(&edge) {
            return Ok(());
        }
        let mut cycle = self.path(edge.ends[0].0, edge.ends[1].0);
        cycle.sort_unstable();
        let message = Message::error(edge.place, "no assignment of registers to banks suits these instructions")
            .label(edge.reason)
            .help("an instruction reads one register of each bank; copy one of them with `alu[copy, --, B, register]`");
        let others = cycle.into_iter().take(MAX_SHOWN).map(|index| &self.edges[index]);
        Err(others.fold(message, |message, other| message.also(other.place, &other.reason)))
    }

    /// The edges between two nodes of one tree.
    fn path(&self, from: usize, to: usize) -> Vec<usize> {
        let mut reached_by = vec![None; self.sides.len()];
        let mut queue = VecDeque::from([from]);
        while let Some(node) = queue.pop_front() {
            for &(next, edge) in &self.forest[node] {
                if next != from && reached_by[next].is_none() {
                    reached_by[next] = Some((node, edge));
                    queue.push_back(next);
                }
            }
        }
        std::iter::successors(reached_by[to], |&(node, _)| reached_by[node]).map(|(_, edge)| edge).collect()
    }
}
