//! The shape that every instruction has: `mnemonic[argument, ...], option, option[argument]`.

use super::diagnostic::{Message, Outcome, Span};
use super::lexer::{Token, bracketed, expect_end, glued, place_of, split_commas};

type Argument<'a> = &'a [Token];

/// A name and the arguments in its square brackets: an instruction, or one of its options.
#[derive(Clone, Debug)]
pub(super) struct Clause {
    /// In lower case.
    pub(super) name: String,
    /// None is empty.
    pub(super) arguments: Vec<Vec<Token>>,
    pub(super) place: Span,
}

impl Clause {
    fn parse(tokens: &[Token], near: Span) -> Outcome<Clause> {
        let place = place_of(tokens, near);
        let (name, list) =
            tokens.split_at(tokens.iter().position(|token| token.is("[")).unwrap_or(tokens.len()));
        if name.is_empty() {
            return Err(Message::error(place, "expected an instruction or an option here"));
        }
        if let Some(colon) = name.iter().find(|token| token.is(":")) {
            return Err(colon.error("unexpected `:`").help("a label is written `name#:`"));
        }
        if let Some(open) = name.iter().find(|token| token.is("(")) {
            let text = format!("there is no macro `{}`", name[0].text);
            return Err(Message::error(name[0].place.to(open.place), text)
                .help("an instruction's operands go in square brackets"));
        }
        let (inner, rest) = if list.is_empty() { (list, list) } else { bracketed(list)? };
        expect_end(rest)?;
        let arguments = split_commas(inner);
        if arguments.iter().any(|argument| argument.is_empty()) {
            return Err(Message::error(place, "an operand is missing"));
        }
        Ok(Clause {
            name: glued(name),
            arguments: arguments.into_iter().map(<[Token]>::to_vec).collect(),
            place,
        })
    }

    /// The arguments, which must be as many as in `shape`.
    pub(super) fn exactly<const N: usize>(&self, shape: [&str; N]) -> Outcome<[&[Token]; N]> {
        let arguments: Vec<&[Token]> = self.arguments.iter().map(Vec::as_slice).collect();
        arguments.try_into().map_err(|_| self.expected(&shape.join(", ")))
    }

    /// The same, with one more that may be left out.
    pub(super) fn with_optional<const N: usize>(
        &self,
        shape: [&str; N],
        last: &str,
    ) -> Outcome<([Argument<'_>; N], Option<Argument<'_>>)> {
        let mut arguments: Vec<&[Token]> = self.arguments.iter().map(Vec::as_slice).collect();
        let optional = arguments.pop_if(|_| self.arguments.len() > N);
        let required = arguments
            .try_into()
            .map_err(|_| self.expected(&format!("{}, optional {last}", shape.join(", "))))?;
        Ok((required, optional))
    }

    pub(super) fn expected(&self, shape: &str) -> Message {
        let list = if shape.is_empty() { String::new() } else { format!("[{shape}]") };
        Message::error(self.place, format!("expected `{}{list}`", self.name))
    }
}

/// One word of the image, as text.
#[derive(Clone, Debug)]
pub(super) struct Statement {
    pub(super) instruction: Clause,
    pub(super) options: Vec<Clause>,
    pub(super) place: Span,
    /// Set if structured code made it and could copy its right operand instead: its number among such statements.
    pub(super) flexible: Option<usize>,
}

impl Statement {
    pub(super) fn parse(tokens: &[Token]) -> Outcome<Statement> {
        let place = place_of(tokens, Span::default());
        let mut clauses = split_commas(tokens).into_iter().map(|clause| Clause::parse(clause, place));
        let instruction = clauses.next().unwrap_or_else(|| Clause::parse(&[], place))?;
        Ok(Statement { instruction, options: clauses.collect::<Outcome<_>>()?, place, flexible: None })
    }

    pub(super) fn option(&self, name: &str) -> Option<&Clause> {
        self.options.iter().find(|option| option.name == name)
    }
}
