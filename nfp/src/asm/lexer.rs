//! Text to lines of tokens, and the helpers that take token lists apart.

use std::rc::Rc;

use super::diagnostic::{Expansion, Message, Outcome, Span};

const TWO_CHARACTER_OPERATORS: [&str; 10] = ["<<", ">>", "<=", ">=", "==", "!=", "&&", "||", "++", "--"];

/// An empty comment glues its neighbours into one token once they are expanded.
const PASTE: &str = "/**/";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Word,
    /// Anything that starts with a digit, such as `32x32_last`.
    Number,
    /// The text between double quotes.
    Quoted,
    Punctuation,
    Paste,
}

/// The position of a declared register or signal among the symbols of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct SymbolId(pub(super) usize);

#[derive(Clone, Debug)]
pub(super) struct Token {
    pub(super) kind: Kind,
    pub(super) text: Rc<str>,
    /// Where to point in a message. A substituted token has the place of what it replaced.
    pub(super) place: Span,
    /// The expansion in which it was written, which for a macro's argument is the caller's.
    pub(super) home: Expansion,
    /// Whether white space precedes it.
    pub(super) spaced: bool,
    /// The declaration that a word refers to, once scopes have been followed.
    pub(super) symbol: Option<SymbolId>,
}

/// The tokens of one line; never empty.
pub(super) type Line = Vec<Token>;

impl Token {
    /// A token that stands in for `self`.
    pub(super) fn replaced_by(&self, text: &str) -> Token {
        let kind = match text.trim_start_matches('-').chars().next() {
            Some('0'..='9') => Kind::Number,
            Some(first) if is_word_character(first) => Kind::Word,
            _ => Kind::Punctuation,
        };
        Token { kind, text: text.into(), symbol: None, ..self.clone() }
    }

    /// Whether it is this keyword or punctuation, in either letter case.
    pub(super) fn is(&self, text: &str) -> bool {
        self.kind != Kind::Quoted && self.text.eq_ignore_ascii_case(text)
    }

    pub(super) fn error(&self, text: impl Into<String>) -> Message {
        Message::error(self.place, text)
    }
}

fn is_word_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '_' | '$' | '@')
}

/// Splits a file into lines, leaving out comments. A line goes on after a backslash, or after a comma
/// inside brackets.
pub(super) fn lex(text: &str, file: u32) -> Outcome<Vec<Line>> {
    let (mut lines, mut line) = (Vec::new(), Line::new());
    let (mut position, mut spaced, mut depth) = (0, true, 0);
    while position < text.len() {
        let rest = &text[position..];
        let place = |length: usize| Span {
            file,
            start: position as u32,
            end: (position + length) as u32,
            ..Span::default()
        };
        let (kind, length) =
            next_lexeme(rest, spaced).map_err(|problem| Message::error(place(1), problem))?;
        let lexeme = &rest[..length];
        if let Some(kind) = kind {
            depth += i32::from(matches!(lexeme, "(" | "[")) - i32::from(matches!(lexeme, ")" | "]"));
            let text = if kind == Kind::Quoted { &lexeme[1..length - 1] } else { lexeme }.into();
            line.push(Token {
                kind,
                text,
                place: place(length),
                home: Expansion::default(),
                spaced,
                symbol: None,
            });
        } else if lexeme.contains('\n')
            && !lexeme.starts_with('\\')
            && line.last().is_some_and(|last| depth <= 0 || !last.is(","))
        {
            lines.push(std::mem::take(&mut line));
            depth = 0;
        }
        spaced = kind.is_none();
        position += length;
    }
    lines.extend((!line.is_empty()).then_some(line));
    Ok(lines)
}

/// The kind and length of what `rest` starts with. Space and comments have no kind.
fn next_lexeme(rest: &str, spaced: bool) -> Result<(Option<Kind>, usize), &'static str> {
    let span = |matches: fn(char) -> bool| rest.find(|character| !matches(character)).unwrap_or(rest.len());
    let line_length = || rest.find('\n').unwrap_or(rest.len());
    let first = rest.chars().next().unwrap_or('\n');
    Ok(match first {
        '\0' => return Err("this is not UTF-8 text: it has a NUL byte, as an image or a UTF-16 file does"),
        ';' => (None, line_length()),
        '/' if rest.starts_with("//") => (None, line_length()),
        '/' if !spaced
            && rest.strip_prefix(PASTE).is_some_and(|after| after.starts_with(is_word_character)) =>
        {
            (Some(Kind::Paste), PASTE.len())
        }
        '/' if rest.starts_with("/*") => (None, 4 + rest[2..].find("*/").ok_or("this comment never ends")?),
        '\\' if rest[1..].trim_start_matches([' ', '\t']).starts_with('\n') => (None, line_length() + 1),
        '"' => {
            let length = rest[1..].find(['"', '\n']).filter(|&length| rest[1 + length..].starts_with('"'));
            (Some(Kind::Quoted), 2 + length.ok_or("this string never ends")?)
        }
        '0'..='9' => (Some(Kind::Number), span(is_word_character)),
        _ if is_word_character(first) => (Some(Kind::Word), span(is_word_character)),
        _ if first.is_whitespace() => (None, span(char::is_whitespace)),
        _ if TWO_CHARACTER_OPERATORS.iter().any(|operator| rest.starts_with(operator)) => {
            (Some(Kind::Punctuation), 2)
        }
        _ => (Some(Kind::Punctuation), first.len_utf8()),
    })
}

/// The tokens' text with nothing between, in lower case: how mnemonics and keywords are compared.
pub(super) fn glued(tokens: &[Token]) -> String {
    tokens.iter().map(|token| token.text.to_ascii_lowercase()).collect()
}

/// The tokens much as they were written.
pub(super) fn spelled(tokens: &[Token]) -> String {
    let text: String =
        tokens.iter().flat_map(|token| [if token.spaced { " " } else { "" }, &token.text]).collect();
    text.trim_start().to_owned()
}

/// The place that the tokens cover, or `otherwise` if there are none.
pub(super) fn place_of(tokens: &[Token], otherwise: Span) -> Span {
    tokens.first().zip(tokens.last()).map_or(otherwise, |(first, last)| first.place.to(last.place))
}

/// For tokens that start with a bracket: what it encloses, and what follows its partner.
pub(super) fn bracketed(tokens: &[Token]) -> Outcome<(&[Token], &[Token])> {
    let mut closers = Vec::new();
    for (index, token) in tokens.iter().enumerate() {
        if token.is("(") || token.is("[") {
            closers.push(if token.is("(") { ")" } else { "]" });
        } else if token.is(")") || token.is("]") {
            let expected = closers.pop().unwrap_or_default();
            if !token.is(expected) {
                return Err(token.error(format!("expected `{expected}`, found `{}`", token.text)));
            }
            if closers.is_empty() {
                return Ok((&tokens[1..index], &tokens[index + 1..]));
            }
        }
    }
    Err(tokens[0].error(format!("this `{}` is never closed", tokens[0].text)))
}

pub(super) fn starts_with_bracket(tokens: &[Token]) -> bool {
    tokens.first().is_some_and(|first| first.is("(") || first.is("["))
}

/// Splits at the commas that are outside brackets. No tokens make no items.
pub(super) fn split_commas(tokens: &[Token]) -> Vec<&[Token]> {
    let mut depth = 0;
    let is_separator = move |token: &Token| {
        depth += i32::from(token.is("(") || token.is("[")) - i32::from(token.is(")") || token.is("]"));
        depth == 0 && token.is(",")
    };
    if tokens.is_empty() { Vec::new() } else { tokens.split(is_separator).collect() }
}

/// For a line that starts with `sigil` and a word: that word in lower case, and the rest.
pub(super) fn directive<'a>(line: &'a [Token], sigil: &str) -> Option<(String, &'a [Token])> {
    match line {
        [first, name, rest @ ..] if first.is(sigil) && name.kind == Kind::Word => {
            Some((name.text.to_ascii_lowercase(), rest))
        }
        _ => None,
    }
}

/// Splits off the labels (`name#:`) that a line starts with.
pub(super) fn split_labels(line: &[Token]) -> (&[Token], &[Token]) {
    let is_label = |tokens: &[Token]| tokens[0].kind == Kind::Word && tokens[1].is("#") && tokens[2].is(":");
    line.split_at(3 * line.chunks_exact(3).take_while(|tokens| is_label(tokens)).count())
}

pub(super) fn expect_end(rest: &[Token]) -> Outcome<()> {
    rest.first().map_or(Ok(()), |extra| Err(extra.error(format!("unexpected `{}`", extra.text))))
}
