//! Substitution within a line: `#define`d names, parameters, pasting and the preprocessor's functions.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::diagnostic::{Message, Outcome, Span};
use super::expr;
use super::lexer::{Kind, Token, bracketed, glued, split_commas};

/// The work that one assembly may do, in tokens handled. It is thirty times what a full code store of
/// straight source needs, and is spent in a fraction of a second.
const MAX_WORK: usize = 4_000_000;
/// How deeply macros, loops, files and definitions may nest.
const MAX_DEPTH: usize = 100;

/// Stops expansion that would never end.
#[derive(Default)]
pub(super) struct Budget {
    work: usize,
    depth: usize,
}

impl Budget {
    pub(super) fn spend(&mut self, work: usize, place: Span) -> Outcome<()> {
        self.work += work;
        if self.work > MAX_WORK {
            let text = format!("runaway expansion: the source has grown past {MAX_WORK} tokens");
            return Err(Message::error(place, text).help("look for a loop or a macro that never ends"));
        }
        Ok(())
    }

    pub(super) fn descend(&mut self, place: Span) -> Outcome<()> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            let text = format!("runaway expansion: this is nested more than {MAX_DEPTH} deep");
            return Err(Message::error(place, text)
                .help("look for a macro that uses itself, or a file that includes itself"));
        }
        Ok(())
    }

    pub(super) fn ascend(&mut self) {
        self.depth -= 1;
    }
}

pub(super) struct Definition {
    /// `None` if it is used without brackets.
    pub(super) parameters: Option<Vec<Rc<str>>>,
    pub(super) body: Vec<Token>,
}

#[derive(Default)]
pub(super) struct Expander {
    pub(super) definitions: FxHashMap<Rc<str>, Rc<Definition>>,
    pub(super) budget: Budget,
    /// The names being replaced, which as in C are not replaced again inside themselves.
    active: Vec<Rc<str>>,
}

impl Expander {
    /// Replaces defined names and joins pasted tokens.
    pub(super) fn expand(&mut self, tokens: &[Token]) -> Outcome<Vec<Token>> {
        let replaced = self.replace_names(tokens)?;
        if !replaced.iter().any(|token| token.kind == Kind::Paste) {
            return Ok(replaced);
        }
        let pasted = self.paste(&replaced)?;
        self.replace_names(&pasted)
    }

    fn replace_names(&mut self, tokens: &[Token]) -> Outcome<Vec<Token>> {
        let mut output: Vec<Token> = Vec::with_capacity(tokens.len());
        let mut rest = tokens;
        while let Some(token) = rest.split_off_first() {
            self.budget.spend(1, token.place)?;
            let is_pasted = output.last().is_some_and(|last| last.kind == Kind::Paste);
            let is_label = rest.first().is_some_and(|next| next.is("#")) && !is_pasted;
            let is_keyword =
                output.last().is_some_and(|last| last.is(".")) && !token.spaced && output.len() == 1;
            let definition = self.definitions.get(&token.text).filter(|definition| {
                let lacks_arguments =
                    definition.parameters.is_some() && !rest.first().is_some_and(|next| next.is("("));
                token.kind == Kind::Word
                    && !is_label
                    && !is_keyword
                    && !lacks_arguments
                    && !self.active.contains(&token.text)
            });
            let Some(definition) = definition.cloned() else {
                output.push(token.clone());
                continue;
            };
            self.budget.descend(token.place)?;
            let moved = |part: &Token| Token { place: token.place, home: token.home, ..part.clone() };
            let mut body: Vec<Token> = definition.body.iter().map(moved).collect();
            if let Some(parameters) = &definition.parameters {
                let (inner, after) = bracketed(rest)?;
                rest = after;
                let arguments = split_commas(inner).into_iter().map(|argument| self.replace_names(argument));
                let arguments = arguments.collect::<Outcome<Vec<_>>>()?;
                let arguments: Vec<&[Token]> = arguments.iter().map(Vec::as_slice).collect();
                if arguments.len() != parameters.len() {
                    return Err(wrong_argument_count(token, [parameters.len()], arguments.len()));
                }
                body = self.substitute(&body, parameters, &arguments)?;
            }
            self.active.push(token.text.clone());
            output.extend(self.replace_names(&body)?);
            self.active.pop();
            self.budget.ascend();
        }
        Ok(output)
    }

    /// Puts each argument in place of its parameter.
    pub(super) fn substitute(
        &mut self,
        body: &[Token],
        parameters: &[Rc<str>],
        arguments: &[&[Token]],
    ) -> Outcome<Vec<Token>> {
        let mut output = Vec::with_capacity(body.len());
        for token in body {
            let parameter =
                parameters.iter().position(|name| token.kind == Kind::Word && *name == token.text);
            let replacement = parameter.map_or(std::slice::from_ref(token), |parameter| arguments[parameter]);
            self.budget.spend(replacement.len() + parameters.len() / 8, token.place)?;
            output.extend(replacement.iter().enumerate().map(|(index, part)| Token {
                place: token.place,
                spaced: if index == 0 { token.spaced } else { part.spaced },
                ..part.clone()
            }));
        }
        Ok(output)
    }

    pub(super) fn paste(&mut self, tokens: &[Token]) -> Outcome<Vec<Token>> {
        let is_word = |token: &Token| matches!(token.kind, Kind::Word | Kind::Number);
        let (mut output, mut joins): (Vec<Token>, _) = (Vec::new(), false);
        for token in tokens {
            match output.last_mut() {
                _ if token.kind == Kind::Paste => {}
                Some(last) if joins && is_word(last) && is_word(token) => {
                    self.budget.spend(last.text.len() + token.text.len(), token.place)?;
                    let joined = last.replaced_by(&[&*last.text, &*token.text].concat());
                    *last = Token { place: last.place.to(token.place), ..joined };
                }
                _ => output.push(token.clone()),
            }
            joins = token.kind == Kind::Paste;
        }
        Ok(output)
    }

    /// Expands an expression, and works out the functions that look at tokens rather than values.
    pub(super) fn expand_expression(&mut self, tokens: &[Token]) -> Outcome<Vec<Token>> {
        let tokens = replace_calls(tokens, "defined", |name| {
            self.definitions.contains_key(&*super::lexer::spelled(name))
        })?;
        let tokens = self.expand(&tokens)?;
        let is_constant =
            |value: &[Token]| expr::evaluate(value, Span::default(), &expr::not_constant).is_ok();
        let tokens =
            replace_calls(&replace_calls(&tokens, "isnum", is_constant)?, "is_ct_const", is_constant)?;
        replace_calls(&tokens, "streq", |arguments| {
            let texts: Vec<_> =
                split_commas(arguments).into_iter().map(|text| glued(text).replace('\'', "")).collect();
            texts.len() == 2 && texts[0] == texts[1]
        })
    }
}

/// Replaces each `function(arguments)` or `function argument` by 1 or 0.
fn replace_calls(tokens: &[Token], function: &str, holds: impl Fn(&[Token]) -> bool) -> Outcome<Vec<Token>> {
    let (mut output, mut rest) = (Vec::new(), tokens);
    while let Some(token) = rest.split_off_first() {
        let Some(next) = rest.first().filter(|_| token.is(function)) else {
            output.push(token.clone());
            continue;
        };
        let (arguments, after) = if next.is("(") { bracketed(rest)? } else { rest.split_at(1) };
        rest = after;
        output.push(token.replaced_by(if holds(arguments) { "1" } else { "0" }));
    }
    Ok(output)
}

pub(super) fn wrong_argument_count(
    name: &Token,
    accepted: impl IntoIterator<Item = usize>,
    given: usize,
) -> Message {
    let accepted: Vec<_> = accepted.into_iter().map(|count| count.to_string()).collect();
    name.error(format!("`{}` takes {} argument(s), but is given {given}", name.text, accepted.join(" or ")))
}
