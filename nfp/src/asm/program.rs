//! A program as statements: what the later stages read, with its symbols and labels.

use rustc_hash::FxHashMap;

use super::diagnostic::{Expansion, Outcome, Span};
use super::lexer::{SymbolId, Token};
use super::statement::Statement;
use crate::profile::Helper;
use crate::{Address, Bank, Profile};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Gpr,
    Xfer,
    Signal,
}

/// A declared register or signal. The elements of an array are consecutive symbols.
#[derive(Clone, Debug)]
pub(super) struct Symbol {
    /// The token that declared it.
    pub(super) name: Token,
    pub(super) class: Class,
    /// For the first element of an array, its length.
    pub(super) length: Option<usize>,
    /// From `.areg` or `.breg`, with the place of that.
    pub(super) bank: Option<(Bank, Span)>,
    pub(super) number: Option<u8>,
    /// Whether it is used in ways that the instructions do not show, and so shares its register with no other.
    pub(super) is_volatile: bool,
    /// The transfer registers that must come directly before and after it.
    pub(super) previous: Option<SymbolId>,
    pub(super) next: Option<SymbolId>,
}

pub(super) struct Program<'a> {
    pub(super) profile: &'a Profile,
    pub(super) statements: Vec<Statement>,
    pub(super) symbols: Vec<Symbol>,
    /// Set by `.unchecked`: hazards and excess length are only warnings.
    pub(super) unchecked: bool,
    /// For each name, the position and the defining token in each scope that has one.
    pub(super) labels: FxHashMap<String, FxHashMap<Expansion, (usize, Span)>>,
    /// The label scopes around each expansion that mentions a label, innermost first.
    pub(super) label_scopes: FxHashMap<Expansion, Vec<Expansion>>,
}

impl<'a> Program<'a> {
    pub(super) fn empty(profile: &'a Profile) -> Program<'a> {
        let (labels, label_scopes) = Default::default();
        Program {
            profile,
            statements: Vec::new(),
            symbols: Vec::new(),
            unchecked: false,
            labels,
            label_scopes,
        }
    }

    pub(super) fn symbol(&self, id: SymbolId) -> &Symbol {
        &self.symbols[id.0]
    }

    /// The address of the label `name#`.
    ///
    /// A label in a macro or a loop belongs to one expansion. It is sought from the expansion in which
    /// the reference was written outward, and then anywhere, provided that only one has that name.
    pub(super) fn label(&self, name: &Token) -> Outcome<Address> {
        let key = name.text.to_ascii_lowercase();
        let Some(definitions) = self.labels.get(&key) else {
            return self.firmware_label(&key, name);
        };
        let mut scopes = self.label_scopes.get(&name.home).into_iter().flatten();
        let only = definitions.values().next().filter(|_| definitions.len() == 1);
        let &(position, _) = scopes.find_map(|scope| definitions.get(scope)).or(only).ok_or_else(|| {
            name.error(format!(
                "several macros or iterations of a loop have a label `{}#`, and this is in none of them",
                name.text
            ))
        })?;
        Ok(Address(self.profile.start.0 + position as u16))
    }

    fn firmware_label(&self, key: &str, name: &Token) -> Outcome<Address> {
        let entry = key.strip_prefix("firmware_");
        match Helper::ALL.into_iter().find(|helper| entry == Some(helper.name())) {
            Some(helper) => self.profile.helpers.address(helper).ok_or_else(|| {
                name.error(format!("the `{}` firmware has no {} helper", self.profile.name, helper.name()))
            }),
            None if entry == Some("done") => Ok(self.profile.done),
            None => Err(name.error(format!("there is no label `{}#`", name.text))),
        }
    }
}

/// The bank and number of each symbol. Only general-purpose registers have a bank that matters.
#[derive(Default)]
pub(super) struct Assignment(pub(super) Vec<(Bank, u8)>);

impl Assignment {
    pub(super) fn of(&self, symbol: SymbolId) -> (Bank, u8) {
        self.0[symbol.0]
    }
}
