//! A line of another tool's syntax, word by word.

use std::collections::HashSet;
use std::iter::Peekable;
use std::ops::Range;
use std::str::SplitWhitespace;

use crate::conditions::Conditions;
use crate::policy::Action;

/// Adds what a line asks for to the conditions, and returns its action if it has one.
pub(super) type Syntax = fn(&mut Words<'_>, &mut Conditions) -> Result<Option<Action>, Fault>;

/// What is wrong with the word at `span` of the line.
pub(super) struct Fault {
    pub(super) span: Range<usize>,
    pub(super) problem: String,
}

pub(super) struct Words<'a> {
    line: &'a str,
    rest: Peekable<SplitWhitespace<'a>>,
    /// The word that was taken last.
    span: Range<usize>,
    keywords: HashSet<String>,
}

impl<'a> Words<'a> {
    pub(super) fn new(line: &'a str) -> Self {
        Self { line, rest: line.split_whitespace().peekable(), span: 0..0, keywords: HashSet::new() }
    }

    /// The next word, in lower case.
    pub(super) fn next(&mut self) -> Option<String> {
        let word = self.rest.next()?;
        let start = self.span.end + self.line[self.span.end..].find(word)?;
        self.span = start..start + word.len();
        Some(word.to_lowercase())
    }

    /// The next word, which may come only once. The tools let the last one win, which is rarely what was meant.
    pub(super) fn keyword(&mut self) -> Result<Option<String>, Fault> {
        match self.next() {
            Some(word) if !self.keywords.insert(word.clone()) => Err(self.fault("this is given twice")),
            word => Ok(word),
        }
    }

    /// Takes the next word if it is one of `wanted`.
    pub(super) fn accept(&mut self, wanted: &[&str]) -> bool {
        let is_next = |word: &&str| wanted.iter().any(|wanted| wanted.eq_ignore_ascii_case(word));
        self.rest.peek().is_some_and(is_next) && self.next().is_some()
    }

    /// Reads the value that follows a keyword.
    pub(super) fn value<T>(&mut self, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<T, Fault> {
        let word = self.next().ok_or_else(|| self.fault("a value must follow this"))?;
        parse(&word).map_err(|problem| self.fault(problem))
    }

    /// Refuses the last word unless `holds`.
    pub(super) fn ensure(&self, holds: bool, problem: &str) -> Result<(), Fault> {
        if holds { Ok(()) } else { Err(self.fault(problem)) }
    }

    /// A fault of the word that was taken last.
    pub(super) fn fault(&self, problem: impl Into<String>) -> Fault {
        Fault { span: self.span.clone(), problem: problem.into() }
    }
}
