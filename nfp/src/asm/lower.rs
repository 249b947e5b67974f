//! Lines to statements: labels get addresses, and names are bound to the declarations in scope.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::builder::{Builder, Open};
use super::diagnostic::{Message, Outcome, SourceMap};
use super::lexer::{Line, Token, directive, expect_end, split_labels};
use super::program::{Class, Program};
use super::statement::{Clause, Statement};
use crate::{Bank, Profile};

/// Words that may come before the names of `.reg`. Only `volatile` makes a difference here.
const QUALIFIERS: [&str; 5] = ["read", "write", "volatile", "visible", "global"];

/// `copies` are the flexible statements that must copy their right operand.
pub(super) fn run<'a>(
    lines: &[Line],
    profile: &'a Profile,
    sources: &SourceMap,
    copies: &BTreeSet<usize>,
) -> Outcome<Program<'a>> {
    let mut builder = Builder {
        program: Program::empty(profile),
        sources,
        visible: FxHashMap::default(),
        open: Vec::new(),
        copies,
        flexible_count: 0,
        generated_labels: 0,
        labelled: 0,
    };
    let mut rest = lines;
    while let Some(line) = rest.split_off_first() {
        builder.line(line, &mut rest)?;
    }
    if let Some((opener, open)) = builder.open.last() {
        return Err(opener.error(format!("this `.{}` has no `.{}`", opener.text, open.closer())));
    }
    if builder.program.statements.is_empty() {
        return Err(Message::unplaced("there are no instructions"));
    }
    Ok(builder.program)
}

impl Builder<'_, '_> {
    /// Reads one line. Structured code may take some of those that `follow` as well.
    fn line(&mut self, line: &Line, follow: &mut &[Line]) -> Outcome<()> {
        let (labels, rest) = split_labels(line);
        for name in labels.iter().step_by(3) {
            self.define_label(name)?;
        }
        let rest = self.bind(rest);
        let Some((name, operands)) = directive(&rest, ".") else {
            return if rest.is_empty() { Ok(()) } else { self.push(Statement::parse(&rest)?) };
        };
        let keyword = &Token { place: rest[0].place.to(rest[1].place), ..rest[1].clone() };
        match &*name {
            "begin" | "local" => {
                let closer = if name == "begin" { "end" } else { "endlocal" };
                self.open.push((keyword.clone(), Open::Scope { closer, names: Vec::new() }));
                self.declare_all(operands, None)
            }
            "end" | "endlocal" => {
                if let Open::Scope { names, .. } = self.close(keyword, &name)?.1 {
                    for name in names {
                        self.visible.entry(name).or_default().pop();
                    }
                }
                // The vendor's assembler lets `.endlocal` repeat the names.
                if name == "end" { expect_end(operands) } else { Ok(()) }
            }
            "reg" => {
                let is_qualifier = |token: &&Token| QUALIFIERS.iter().any(|word| token.is(word));
                let qualifiers =
                    operands.iter().take_while(is_qualifier).count().min(operands.len().saturating_sub(1));
                let first = self.program.symbols.len();
                self.declare_all(&operands[qualifiers..], None)?;
                let is_volatile = operands[..qualifiers].iter().any(|word| word.is("volatile"));
                self.program.symbols[first..].iter_mut().for_each(|symbol| symbol.is_volatile = is_volatile);
                Ok(())
            }
            "set" | "use" | "set_sig" | "set_rd" | "set_wr" | "use_rd" | "use_wr" => {
                self.make_volatile(operands)
            }
            "sig" => self.declare_all(operands, Some(Class::Signal)),
            "areg" => self.place_in_bank(operands, Bank::A, keyword),
            "breg" => self.place_in_bank(operands, Bank::B, keyword),
            "xfer_order" | "xfer_order_rd" | "xfer_order_wr" => self.order_xfers(operands),
            "word" => {
                let instruction = Clause {
                    name: ".word".to_owned(),
                    arguments: vec![operands.to_vec()],
                    place: keyword.place,
                };
                self.push(Statement {
                    instruction,
                    options: Vec::new(),
                    place: keyword.place,
                    flexible: None,
                })
            }
            "unchecked" => {
                self.program.unchecked = true;
                expect_end(operands)
            }
            _ => self.structured(keyword, &name, operands, follow),
        }
    }
}
