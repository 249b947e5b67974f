//! Fields on one line: `address=192.0.2.1 limits={rate=5 burst=10} ports=[80 443] name="a b"`.
//!
//! Commas may stand for spaces. What each word means depends on its field, so all are kept as strings.

use serde_json::{Map, Value};

use super::FieldError;

const MAX_NESTING: u32 = 32;

pub(super) fn is_separator(c: char) -> bool {
    c.is_whitespace() || ",=[]{}\"".contains(c)
}

pub(super) fn parse(text: &str) -> Result<Value, FieldError> {
    let mut rest = Rest(text);
    let mut ahead = rest;
    let starts_with_field = !ahead.word().is_empty() && ahead.eat("=");
    let value = if starts_with_field { rest.fields(MAX_NESTING)? } else { rest.value(MAX_NESTING)? };
    rest.skip_blanks();
    if rest.0.is_empty() { Ok(value) } else { Err(rest.expected("the end")) }
}

#[derive(Clone, Copy)]
struct Rest<'a>(&'a str);

impl<'a> Rest<'a> {
    fn skip_blanks(&mut self) {
        self.0 = self.0.trim_start_matches(|c: char| c.is_whitespace() || c == ',');
    }

    fn eat(&mut self, symbol: &str) -> bool {
        self.skip_blanks();
        self.0.strip_prefix(symbol).inspect(|&rest| self.0 = rest).is_some()
    }

    fn word(&mut self) -> &'a str {
        self.skip_blanks();
        let word;
        (word, self.0) = self.0.split_at(self.0.find(is_separator).unwrap_or(self.0.len()));
        word
    }

    fn expected(self, what: &str) -> FieldError {
        FieldError::new(match String::from_iter(self.0.chars().take(40)) {
            found if found.is_empty() => format!("expected {what} at the end"),
            found => format!("expected {what}, found `{found}`"),
        })
    }

    fn value(&mut self, depth: u32) -> Result<Value, FieldError> {
        let depth = depth.checked_sub(1).ok_or_else(|| FieldError::new("it is nested too deeply"))?;
        if self.eat("{") {
            let fields = self.fields(depth)?;
            return if self.eat("}") { Ok(fields) } else { Err(self.expected("`NAME=VALUE` or `}`")) };
        }
        if self.eat("[") {
            let mut items = Vec::new();
            while !self.eat("]") {
                items.push(self.value(depth)?);
            }
            return Ok(items.into());
        }
        if self.eat("\"") {
            let text;
            (text, self.0) =
                self.0.split_once('"').ok_or_else(|| FieldError::new("a quote is not closed"))?;
            return Ok(text.into());
        }
        match self.word() {
            "" => Err(self.expected("a value")),
            word => Ok(word.into()),
        }
    }

    fn fields(&mut self, depth: u32) -> Result<Value, FieldError> {
        let mut fields = Map::new();
        loop {
            let name = self.word();
            if name.is_empty() {
                return Ok(fields.into());
            }
            if !self.eat("=") {
                return Err(self.expected(&format!("`=` after `{name}`")));
            }
            if fields.insert(name.to_owned(), self.value(depth)?).is_some() {
                return Err(FieldError::new("it is given twice").within(name));
            }
        }
    }
}
