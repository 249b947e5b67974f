//! The words, numbers and punctuation of one line. Spaces between them are free, and so is the letter
//! case of everything but names.

/// What is left of a line.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    rest: &'a str,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(line: &'a str) -> Self {
        Self { rest: line.trim() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    pub(super) fn take_rest(&mut self) -> &'a str {
        std::mem::take(&mut self.rest)
    }

    fn advance(&mut self, bytes: usize) {
        self.rest = self.rest[bytes..].trim_start();
    }

    /// The name, keyword or digits that come next; empty if there are none.
    pub(super) fn peek_word(&self) -> &'a str {
        let end = self.rest.find(|c: char| !c.is_ascii_alphanumeric() && !"_.$".contains(c));
        &self.rest[..end.unwrap_or(self.rest.len())]
    }

    pub(super) fn expected(&self, what: &str) -> String {
        match self.rest.chars().take(40).collect::<String>() {
            found if found.is_empty() => format!("expected {what} at the end of the line"),
            found => format!("expected {what}, found `{found}`"),
        }
    }

    /// Takes `symbol` if it comes next.
    pub(super) fn eat(&mut self, symbol: &str) -> bool {
        let found = self.rest.get(..symbol.len()).is_some_and(|next| next.eq_ignore_ascii_case(symbol));
        if found {
            self.advance(symbol.len());
        }
        found
    }

    pub(super) fn expect(&mut self, symbol: &str) -> Result<(), String> {
        if self.eat(symbol) { Ok(()) } else { Err(self.expected(&format!("`{symbol}`"))) }
    }

    /// Takes `word` if it comes next, and is not just the start of a longer one.
    pub(super) fn keyword(&mut self, word: &str) -> bool {
        self.peek_word().len() == word.len() && self.eat(word)
    }

    pub(super) fn one_of<T>(
        &mut self,
        words: impl IntoIterator<Item = (&'static str, T)>,
        what: &str,
    ) -> Result<T, String> {
        let found = words.into_iter().find(|(word, _)| self.keyword(word));
        found.map(|(_, value)| value).ok_or_else(|| self.expected(what))
    }

    /// Takes the longest of the operators that comes next.
    pub(super) fn operator<T: Copy>(&mut self, all: &[T], symbol: fn(T) -> &'static str) -> Option<T> {
        let next = all.iter().copied().filter(|&operator| { *self }.eat(symbol(operator)));
        let longest = next.max_by_key(|&operator| symbol(operator).len())?;
        self.eat(symbol(longest));
        Some(longest)
    }

    pub(super) fn name(&mut self) -> Result<&'a str, String> {
        let word = self.peek_word();
        if word.is_empty() || self.at_number() {
            return Err(self.expected("a name"));
        }
        self.advance(word.len());
        Ok(word)
    }

    /// Takes `name:` if that comes next.
    pub(super) fn label_definition(&mut self) -> Option<&'a str> {
        let mut ahead = *self;
        let name = ahead.name().ok().filter(|_| ahead.eat(":"))?;
        *self = ahead;
        Some(name)
    }

    pub(super) fn at_number(&self) -> bool {
        self.rest
            .strip_prefix(['+', '-'])
            .unwrap_or(self.rest)
            .trim_start()
            .starts_with(|c: char| c.is_ascii_digit())
    }

    /// A decimal or hexadecimal number, with an optional sign, that fits `T`.
    pub(super) fn number<T: TryFrom<i128>>(&mut self) -> Result<T, String> {
        let start = *self;
        let negative = !self.eat("+") && self.eat("-");
        let radix = if self.eat("0x") { 16 } else { 10 };
        let digits = self.peek_word();
        let magnitude =
            i128::from(u64::from_str_radix(digits, radix).map_err(|_| start.expected("a number"))?);
        self.advance(digits.len());
        let value = if negative { -magnitude } else { magnitude };
        T::try_from(value).map_err(|_| format!("{value} is out of range here"))
    }

    /// `key=NUMBER`, if that key comes next.
    pub(super) fn optional_setting(&mut self, key: &str) -> Result<Option<u32>, String> {
        if !self.keyword(key) {
            return Ok(None);
        }
        self.expect("=")?;
        self.number().map(Some)
    }

    pub(super) fn setting(&mut self, key: &str) -> Result<u32, String> {
        self.optional_setting(key)?.ok_or_else(|| self.expected(&format!("`{key}=`")))
    }

    pub(super) fn finish(self) -> Result<(), String> {
        if self.is_empty() { Ok(()) } else { Err(self.expected("the end of the line")) }
    }
}
