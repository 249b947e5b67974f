//! A program that is being read: its open scopes and constructs, and the declarations and labels so far.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::diagnostic::{Expansion, Message, Outcome, SourceMap};
use super::expr;
use super::lexer::{Kind, SymbolId, Token, bracketed};
use super::operand::is_shared_name;
use super::program::{Class, Program, Symbol};
use super::statement::Statement;
use crate::{Address, Bank, Gpr, PADDING_WORDS};

/// No array can be longer than the transfer registers that a context has.
const MAX_ARRAY_LENGTH: i64 = 64;
/// Finding where each register is live takes time in proportion to this times the length of the program.
const MAX_SYMBOLS: usize = 16_384;

/// The labels of an open construct.
pub(super) enum Construct {
    /// `next` starts the following branch, until `.else` has taken it.
    If {
        next: Option<Token>,
        end: Token,
    },
    While {
        top: Token,
        end: Token,
    },
    Repeat {
        top: Token,
        test: Token,
        end: Token,
    },
}

impl Construct {
    pub(super) fn closer(&self) -> &'static str {
        match self {
            Construct::If { .. } => "endif",
            Construct::While { .. } => "endw",
            Construct::Repeat { .. } => "until",
        }
    }
}

/// What an open `.begin`, `.local`, `.if` or loop needs at its end.
pub(super) enum Open {
    Scope { closer: &'static str, names: Vec<String> },
    Construct(Construct),
}

pub(super) struct Builder<'a, 'b> {
    pub(super) program: Program<'a>,
    pub(super) sources: &'b SourceMap,
    /// The declarations of each name with the depths of their scopes, the visible one last.
    pub(super) visible: FxHashMap<String, Vec<(SymbolId, usize)>>,
    /// With the directive that opened each.
    pub(super) open: Vec<(Token, Open)>,
    /// The flexible statements that must copy their right operand.
    pub(super) copies: &'b BTreeSet<usize>,
    pub(super) flexible_count: usize,
    pub(super) generated_labels: usize,
    /// The position of the last label.
    pub(super) labelled: usize,
}

impl Open {
    pub(super) fn closer(&self) -> &'static str {
        match self {
            Open::Scope { closer, .. } => closer,
            Open::Construct(construct) => construct.closer(),
        }
    }
}

impl Builder<'_, '_> {
    /// A copy of `tokens` in which each word knows its declaration, if it has one.
    pub(super) fn bind(&mut self, tokens: &[Token]) -> Vec<Token> {
        if tokens.iter().any(|token| token.is("#")) {
            tokens.iter().for_each(|token| self.note_label_scopes(token.home));
        }
        tokens
            .iter()
            .map(|token| Token { symbol: self.lookup(token).map(|(id, _)| id), ..token.clone() })
            .collect()
    }

    fn lookup(&self, name: &Token) -> Option<(SymbolId, usize)> {
        self.visible.get(&name.text.to_ascii_lowercase()).filter(|_| name.kind == Kind::Word)?.last().copied()
    }

    fn note_label_scopes(&mut self, home: Expansion) {
        self.program.label_scopes.entry(home).or_insert_with(|| self.sources.label_scopes(home).collect());
    }

    pub(super) fn push(&mut self, statement: Statement) -> Outcome<()> {
        let Program { profile, statements, .. } = &mut self.program;
        if profile.start.checked_add(statements.len() + PADDING_WORDS).is_none() {
            let text = format!(
                "the program runs past address {}, the last that a branch can name",
                Address::LIMIT - 1
            );
            return Err(Message::error(statement.place, text));
        }
        statements.push(statement);
        Ok(())
    }

    pub(super) fn define_label(&mut self, name: &Token) -> Outcome<()> {
        let scope = self.sources.label_scopes(name.home).next().unwrap_or_default();
        self.labelled = self.program.statements.len();
        let definitions = self.program.labels.entry(name.text.to_ascii_lowercase()).or_default();
        match definitions.insert(scope, (self.labelled, name.place)) {
            Some((_, first)) => Err(name
                .error(format!("the label `{}#` is defined twice", name.text))
                .also(first, "first defined here")),
            None => Ok(()),
        }
    }

    /// Ends the innermost block, which must be one that `closer` ends.
    pub(super) fn close(&mut self, keyword: &Token, closer: &str) -> Outcome<(Token, Open)> {
        match self.open.pop() {
            Some((opener, open)) if open.closer() == closer => Ok((opener, open)),
            Some((opener, open)) => {
                let text = format!("expected `.{}` before this `.{}`", open.closer(), keyword.text);
                Err(keyword.error(text).also(opener.place, "this is still open"))
            }
            None => Err(keyword.error(format!("nothing is open for this `.{}`", keyword.text))),
        }
    }

    /// Adds a symbol that no name refers to yet.
    pub(super) fn add_symbol(&mut self, name: &Token, class: Class) -> Outcome<SymbolId> {
        let symbols = &mut self.program.symbols;
        if symbols.len() == MAX_SYMBOLS {
            return Err(name.error(format!("a program may declare {MAX_SYMBOLS} registers at most")));
        }
        symbols.push(Symbol {
            name: name.clone(),
            class,
            length: None,
            bank: None,
            number: None,
            is_volatile: false,
            previous: None,
            next: None,
        });
        Ok(SymbolId(symbols.len() - 1))
    }

    fn declare(&mut self, name: &Token, class: Option<Class>, length: Option<usize>) -> Outcome<SymbolId> {
        if name.kind != Kind::Word || is_shared_name(&name.text) {
            return Err(name.error(format!("`{}` cannot be the name of a register", name.text)));
        }
        let depth = self
            .open
            .iter()
            .rposition(|(_, open)| matches!(open, Open::Scope { .. }))
            .map_or(0, |index| index + 1);
        if let Some((rival, _)) = self.lookup(name).filter(|&(_, rival_depth)| rival_depth == depth) {
            let message = name.error(format!("`{}` is already declared in this scope", name.text));
            return Err(message
                .also(self.program.symbol(rival).name.place, "first declared here")
                .help("open a scope with `.begin` to shadow it"));
        }
        let class = class.unwrap_or(if name.text.starts_with('$') { Class::Xfer } else { Class::Gpr });
        let first = self.add_symbol(name, class)?;
        self.program.symbols[first.0].length = length;
        for index in 1..length.unwrap_or(1) {
            let element = self.add_symbol(&name.replaced_by(&format!("{}[{index}]", name.text)), class)?;
            if class == Class::Xfer {
                self.link(SymbolId(element.0 - 1), element, name)?;
            }
        }
        let key = name.text.to_ascii_lowercase();
        self.visible.entry(key.clone()).or_default().push((first, depth));
        if let Some((_, Open::Scope { names, .. })) = depth.checked_sub(1).map(|index| &mut self.open[index])
        {
            names.push(key);
        }
        Ok(first)
    }

    /// Declares `name` or `name[length]` for each in a list, whose commas are optional.
    pub(super) fn declare_all(&mut self, mut list: &[Token], class: Option<Class>) -> Outcome<()> {
        while let Some(name) = next_item(&mut list) {
            let mut length = None;
            if list.first().is_some_and(|open| open.is("[")) {
                let (inner, rest) = bracketed(list)?;
                list = rest;
                length = match expr::evaluate(inner, name.place, &expr::not_constant)? {
                    length @ 1..=MAX_ARRAY_LENGTH => Some(length as usize),
                    _ => {
                        return Err(
                            name.error(format!("an array has from 1 to {MAX_ARRAY_LENGTH} registers"))
                        );
                    }
                };
            }
            self.declare(name, class, length)?;
        }
        Ok(())
    }

    pub(super) fn make_volatile(&mut self, mut list: &[Token]) -> Outcome<()> {
        while let Some(name) = next_item(&mut list) {
            let id =
                name.symbol.ok_or_else(|| name.error(format!("`{}` is not declared here", name.text)))?;
            let length = self.program.symbol(id).length.unwrap_or(1);
            self.program.symbols[id.0..][..length].iter_mut().for_each(|symbol| symbol.is_volatile = true);
            if list.first().is_some_and(|open| open.is("[")) {
                list = bracketed(list)?.1;
            }
        }
        Ok(())
    }

    /// The visible symbol of this name, or else a new one.
    fn find_or_declare(&mut self, name: &Token, class: Class, wanted: &str) -> Outcome<SymbolId> {
        let id = self.lookup(name).map_or_else(|| self.declare(name, None, None), |(id, _)| Ok(id))?;
        if self.program.symbol(id).class == class {
            Ok(id)
        } else {
            Err(name.error(format!("`{}` is not {wanted}", name.text)))
        }
    }

    /// `.areg name`, `.areg name number`, or a list of them.
    pub(super) fn place_in_bank(&mut self, mut list: &[Token], bank: Bank, keyword: &Token) -> Outcome<()> {
        while let Some(name) = next_item(&mut list) {
            let id = self.find_or_declare(name, Class::Gpr, "a general-purpose register")?;
            list = &list[list.iter().take_while(|token| token.is(",") || token.is("=")).count()..];
            let length = match list.first() {
                Some(open) if open.is("(") => list.len() - bracketed(list)?.1.len(),
                next => next.is_some_and(|next| next.kind == Kind::Number).into(),
            };
            let (number, rest) = list.split_at(length);
            list = rest;
            let number =
                (length > 0).then(|| expr::evaluate(number, name.place, &expr::not_constant)).transpose()?;
            let symbol = &mut self.program.symbols[id.0];
            if let Some((_, first)) = symbol.bank.replace((bank, keyword.place.to(name.place))) {
                return Err(name
                    .error(format!("`{}` is placed twice", name.text))
                    .also(first, "first placed here"));
            }
            if symbol.length.is_some()
                || number.is_some_and(|number| !(0..Gpr::PER_BANK.into()).contains(&number))
            {
                return Err(name.error("only a single register can be placed, at a number from 0 to 31"));
            }
            symbol.number = number.map(|number| number as u8);
        }
        Ok(())
    }

    pub(super) fn order_xfers(&mut self, mut list: &[Token]) -> Outcome<()> {
        let mut previous = None;
        while let Some(name) = next_item(&mut list) {
            let first =
                self.find_or_declare(name, Class::Xfer, "a transfer register, whose name starts with `$`")?;
            let last = SymbolId(first.0 + self.program.symbol(first).length.unwrap_or(1) - 1);
            if let Some(previous) = previous.replace(last) {
                self.link(previous, first, name)?;
            }
        }
        Ok(())
    }

    fn link(&mut self, first: SymbolId, second: SymbolId, at: &Token) -> Outcome<()> {
        let symbols = &mut self.program.symbols;
        let closes_a_circle =
            std::iter::successors(Some(second), |id| symbols[id.0].next).any(|id| id == first);
        if closes_a_circle
            || symbols[first.0].next.replace(second).is_some_and(|other| other != second)
            || symbols[second.0].previous.replace(first).is_some_and(|other| other != first)
        {
            let [first, second] = [first, second].map(|id| &symbols[id.0].name.text);
            return Err(at.error(format!("putting `{second}` after `{first}` contradicts an earlier order")));
        }
        Ok(())
    }
}

fn next_item<'t>(list: &mut &'t [Token]) -> Option<&'t Token> {
    std::iter::from_fn(|| list.split_off_first()).find(|token| !token.is(","))
}
