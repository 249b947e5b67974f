//! Reads addresses in bulk, from a list or from the array of a rules file. An entry is known by its span.

use std::net::Ipv6Addr;
use std::ops::Range;

use rayon::prelude::*;
use toml_parser::Source;
use toml_parser::lexer::TokenKind;
use xdpfit_loader::filter::{Rule, RuleError, Rules};

/// How many addresses are parsed at once, and so how far past its first fault a long file is read.
const BATCH: usize = 1 << 17;

/// The span of an entry that is at fault, and why.
pub(super) type Fault = (Range<usize>, RuleError);

/// Adds a list with one address a line. `#` or `;` starts a comment.
pub(super) fn add_list(rules: &mut Rules, text: &str) -> Result<(), Fault> {
    // A carriage return ends a line even alone, or a first comment would swallow such a file whole.
    let find = |from: usize, ends: fn(&u8) -> bool| {
        text.as_bytes()[from..].iter().position(ends).map_or(text.len(), |length| from + length)
    };
    let mut start = 0;
    let entries = std::iter::from_fn(|| {
        if start >= text.len() {
            return None;
        }
        let span = start..find(start, |byte| matches!(byte, b'\n' | b'\r' | b'#' | b';'));
        start = find(span.end, |byte| matches!(byte, b'\n' | b'\r')) + 1;
        Some(span)
    });
    add(rules, text, entries.filter(|span| !text[span.clone()].trim_start().is_empty()))
}

/// Adds the plain strings with which the array `addresses` of a TOML text starts, and returns the span that they and
/// their commas take. Building a document of so many values would take longer than sending them.
pub(super) fn add_start_of_array(rules: &mut Rules, text: &str) -> Result<Range<usize>, Fault> {
    let is_blank = |kind| matches!(kind, TokenKind::Whitespace | TokenKind::Newline | TokenKind::Comment);
    let tokens = Source::new(text).lex().filter(|token| !is_blank(token.kind()));
    let mut tokens = tokens.map(|token| (token.kind(), token.span().start()..token.span().end()));
    let mut latest = [""; 3];
    let Some((_, bracket)) = tokens.find(|(_, span)| {
        latest = [latest[1], latest[2], &text[span.clone()]];
        latest == ["addresses", "=", "["]
    }) else {
        return Ok(0..0);
    };
    let mut taken = bracket.end..bracket.end;
    let entries = std::iter::from_fn(|| {
        let ((TokenKind::BasicString | TokenKind::LiteralString, string), (TokenKind::Comma, comma)) =
            tokens.next().zip(tokens.next())?
        else {
            return None;
        };
        let [open, inside @ .., close] = &text.as_bytes()[string.clone()] else { return None };
        (open == close && inside.iter().all(|&byte| byte.is_ascii_graphic() && byte != b'\\')).then(|| {
            taken.end = comma.end;
            string.start + 1..string.end - 1
        })
    });
    add(rules, text, entries.fuse()).map(|()| taken)
}

fn add(rules: &mut Rules, text: &str, mut entries: impl Iterator<Item = Range<usize>>) -> Result<(), Fault> {
    loop {
        let spans: Vec<_> = entries.by_ref().take(BATCH).collect();
        if spans.is_empty() {
            return Ok(());
        }
        let mut keys = vec![Ipv6Addr::UNSPECIFIED; spans.len()];
        let parsed = keys.par_iter_mut().zip(&spans).enumerate().with_min_len(4096);
        let invalid = parsed.find_map_first(|(index, (key, span))| {
            Rule::address_key(&text[span.clone()])
                .map(|parsed| *key = parsed)
                .err()
                .map(|error| (index, error))
        });
        keys.truncate(invalid.as_ref().map_or(spans.len(), |(index, _)| *index));
        if let Some((index, error)) = rules.insert_addresses(keys).err().or(invalid) {
            return Err((spans[index].clone(), error));
        }
    }
}
