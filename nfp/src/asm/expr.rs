//! Expressions, with C's operators and precedence.
//!
//! One parser serves the preprocessor, operands and structured code. It leaves names as tokens, and each
//! user says what they mean.

use super::diagnostic::{Message, Outcome, Span};
use super::lexer::{Kind, Token, bracketed, expect_end, place_of, spelled, split_commas};

/// This bounds the depth of the tree, and so of every recursion over it.
const MAX_TOKENS: usize = 500;

/// From the loosest to the tightest.
const BINARY_OPERATORS: [&[&str]; 10] = [
    &["||"],
    &["&&"],
    &["|"],
    &["^"],
    &["&"],
    &["==", "!="],
    &["<", "<=", ">", ">="],
    &["<<", ">>"],
    &["+", "-"],
    &["*", "/", "%"],
];

#[derive(Clone, Debug)]
pub(super) enum Expr<'a> {
    Number(i64),
    /// A register, a label or an unknown word.
    Name(&'a [Token]),
    Unary(&'a Token, Box<Expr<'a>>),
    Binary(Box<Expr<'a>>, &'a Token, Box<Expr<'a>>),
    /// `condition ? then : otherwise`
    Choice(&'a Token, Box<[Expr<'a>; 3]>),
    Call(&'a Token, Vec<Expr<'a>>),
}

/// Gives the value of an [`Expr::Name`].
pub(super) type Names<'a> = dyn Fn(&[Token]) -> Outcome<i64> + 'a;

pub(super) fn not_constant(name: &[Token]) -> Outcome<i64> {
    Err(Message::error(place_of(name, name[0].place), format!("`{}` is not a constant", spelled(name))))
}

/// The value of `tokens`. If there are none, the error points at `near`.
pub(super) fn evaluate(tokens: &[Token], near: Span, names: &Names) -> Outcome<i64> {
    parse(tokens, near)?.value(names)
}

pub(super) fn parse(tokens: &[Token], near: Span) -> Outcome<Expr<'_>> {
    let end = tokens.last().map_or(near, |last| last.place);
    if tokens.len() > MAX_TOKENS {
        return Err(Message::error(
            place_of(tokens, near),
            format!("an expression may have {MAX_TOKENS} tokens at most"),
        ));
    }
    let mut parser = Parser { rest: tokens, end };
    let expr = parser.choice()?;
    expect_end(parser.rest)?;
    Ok(expr)
}

struct Parser<'a> {
    rest: &'a [Token],
    end: Span,
}

impl<'a> Parser<'a> {
    fn take_if(&mut self, wanted: impl Fn(&Token) -> bool) -> Option<&'a Token> {
        self.rest.first().filter(|first| wanted(first))?;
        self.rest.split_off_first()
    }

    fn choice(&mut self) -> Outcome<Expr<'a>> {
        let condition = self.binary(0)?;
        let Some(question) = self.take_if(|token| token.is("?")) else { return Ok(condition) };
        let then = self.choice()?;
        self.take_if(|token| token.is(":")).ok_or_else(|| question.error("this `?` has no `:`"))?;
        Ok(Expr::Choice(question, Box::new([condition, then, self.choice()?])))
    }

    fn binary(&mut self, loosest: usize) -> Outcome<Expr<'a>> {
        let level = |token: &Token| {
            BINARY_OPERATORS.iter().position(|operators| operators.iter().any(|text| token.is(text)))
        };
        let mut left = self.unary()?;
        while let Some(operator) = self.take_if(|token| level(token).is_some_and(|level| level >= loosest)) {
            let right = self.binary(level(operator).unwrap_or_default() + 1)?;
            left = Expr::Binary(Box::new(left), operator, Box::new(right));
        }
        Ok(left)
    }

    fn unary(&mut self) -> Outcome<Expr<'a>> {
        if let Some(operator) = self.take_if(|token| ["-", "+", "~", "!"].iter().any(|text| token.is(text))) {
            return Ok(Expr::Unary(operator, Box::new(self.unary()?)));
        }
        let tokens = self.rest;
        let (expr, rest) = match tokens {
            [] => return Err(Message::error(self.end, "expected a value")),
            [number, rest @ ..] if number.kind == Kind::Number => (Expr::Number(number_value(number)?), rest),
            [open, ..] if open.is("(") => {
                let (inner, rest) = bracketed(tokens)?;
                (parse(inner, open.place)?, rest)
            }
            [name, open, ..] if name.kind == Kind::Word && open.is("(") => {
                let (inner, rest) = bracketed(&tokens[1..])?;
                let arguments = split_commas(inner).into_iter().map(|argument| parse(argument, open.place));
                (Expr::Call(name, arguments.collect::<Outcome<_>>()?), rest)
            }
            _ => {
                let (name, rest) = tokens.split_at(name_length(tokens)?);
                (Expr::Name(name), rest)
            }
        };
        self.rest = rest;
        Ok(expr)
    }
}

/// How many tokens make up the name that `tokens` start with: `label#`, `$x[2]`, `*l$index0++` and so on.
fn name_length(tokens: &[Token]) -> Outcome<usize> {
    let word = usize::from(tokens[0].is("*"));
    match &tokens[word..] {
        [name, after @ ..] if name.kind == Kind::Word => Ok(match after.first() {
            Some(open) if open.is("[") => tokens.len() - bracketed(after)?.1.len(),
            Some(suffix) if suffix.is("#") || suffix.is("++") || suffix.is("--") => word + 2,
            _ => word + 1,
        }),
        _ => Err(tokens[0].error(format!("expected a value, found `{}`", tokens[0].text))),
    }
}

fn number_value(token: &Token) -> Outcome<i64> {
    let text = token.text.to_ascii_lowercase();
    let value = match text.split_at_checked(2) {
        Some(("0x", digits)) => i64::from_str_radix(digits, 16),
        Some(("0b", digits)) => i64::from_str_radix(digits, 2),
        _ => text.parse(),
    };
    match value {
        Ok(8..) if text.starts_with('0') && !text.contains(['x', 'b']) => {
            Err(token.error(format!("`{text}` could be octal or decimal")).help("drop the leading zero"))
        }
        Ok(value) => Ok(value),
        Err(_) => Err(token.error(format!("`{}` is not a number of at most 63 bits", token.text))),
    }
}

impl Expr<'_> {
    /// Its value, in 64-bit arithmetic.
    pub(super) fn value(&self, names: &Names) -> Outcome<i64> {
        match self {
            Expr::Number(value) => Ok(*value),
            Expr::Name(name) => names(name),
            Expr::Unary(operator, operand) => {
                let operand = operand.value(names)?;
                Ok(match &*operator.text {
                    "-" => operand.wrapping_neg(),
                    "~" => !operand,
                    "!" => (operand == 0).into(),
                    _ => operand,
                })
            }
            Expr::Binary(left, operator, right) => match (left.value(names)?, &*operator.text) {
                (0, "&&") => Ok(0),
                (left, "||") if left != 0 => Ok(1),
                (left, _) => apply(left, operator, right.value(names)?),
            },
            Expr::Choice(_, parts) => parts[if parts[0].value(names)? != 0 { 1 } else { 2 }].value(names),
            Expr::Call(function, arguments) => match &arguments[..] {
                [argument] if function.is("log2") => {
                    let logarithm = argument.value(names)?.checked_ilog2();
                    logarithm.map(i64::from).ok_or_else(|| function.error("`log2` needs a positive number"))
                }
                _ => Err(function.error(format!(
                    "there is no function `{}` of {} constants",
                    function.text,
                    arguments.len()
                ))),
            },
        }
    }

    /// Its value as registers would give it: in 32 bits, with a `>>` that fills with zeroes. A number that is
    /// too large for that is passed on, for the caller to refuse.
    pub(super) fn word_value(&self, unsigned: bool) -> Option<i64> {
        let word = |value: i64| i64::from(value as u32);
        let (left, operator, right) = match self {
            Expr::Unary(operator, operand) => {
                let operand = Expr::Number(operand.word_value(unsigned)?);
                let fits = matches!(operand, Expr::Number(value) if value == word(value));
                let value = Expr::Unary(operator, operand.into()).value(&not_constant).ok()?;
                return Some(if fits { word(value) } else { value });
            }
            Expr::Binary(left, operator, right) => {
                (left.word_value(unsigned)?, operator, right.word_value(unsigned)?)
            }
            Expr::Choice(_, parts) => {
                return parts[if parts[0].word_value(unsigned)? != 0 { 1 } else { 2 }].word_value(unsigned);
            }
            _ => return self.value(&not_constant).ok(),
        };
        let is_unsigned = operator.is(">>") || unsigned && !operator.is("*");
        let read = |value: i64| if is_unsigned { value } else { i64::from(value as i32) };
        let too_large = [left, right].into_iter().find(|&value| value != word(value));
        too_large.or_else(|| apply(read(left), operator, read(right)).ok().map(word))
    }
}

fn apply(left: i64, operator: &Token, right: i64) -> Outcome<i64> {
    let shift = u32::try_from(right).ok();
    let value = match &*operator.text {
        "||" | "&&" => Some((right != 0).into()),
        "|" => Some(left | right),
        "^" => Some(left ^ right),
        "&" => Some(left & right),
        "==" => Some((left == right).into()),
        "!=" => Some((left != right).into()),
        "<" => Some((left < right).into()),
        "<=" => Some((left <= right).into()),
        ">" => Some((left > right).into()),
        ">=" => Some((left >= right).into()),
        "<<" => shift.and_then(|shift| left.checked_shl(shift)),
        ">>" => shift.and_then(|shift| left.checked_shr(shift)),
        "+" => left.checked_add(right),
        "-" => left.checked_sub(right),
        "*" => left.checked_mul(right),
        "/" => left.checked_div(right),
        _ => left.checked_rem(right),
    };
    let problem = if right == 0 { "divides by zero" } else { "does not fit 64 bits" };
    value.ok_or_else(|| operator.error(format!("{left} {} {right} {problem}", operator.text)))
}
