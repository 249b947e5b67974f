//! The `#` directives: files, definitions, conditions, macros and loops.
//!
//! It works on lines of tokens. A block's body is found by counting its openers and closers, and then
//! run, skipped, repeated or stored. Every token handled is charged to a [`Budget`](super::expand::Budget).

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::diagnostic::{Cause, Expansion, Message, Outcome, Source, SourceMap, Span};
use super::expand::{Definition, Expander, wrong_argument_count};
use super::expr;
use super::lexer::{
    Kind, Line, Token, bracketed, directive, expect_end, lex, place_of, spelled, split_commas, split_labels,
    starts_with_bracket,
};

/// Finds the file that `#include` names (the first argument) in the file with a given name (the second),
/// or says why it cannot.
pub type Include<'a> = dyn FnMut(&str, &str) -> Result<Source, String> + 'a;

/// A longer file would exceed the budget even if it were nearly all comments.
const MAX_FILE_BYTES: usize = 8 << 20;
/// What finding and reading a file costs, in tokens.
const INCLUDE_WORK: usize = 200;

/// The directives that open one kind of block, and those that close it.
struct Block {
    openers: &'static [&'static str],
    closers: &'static [&'static str],
}

const CONDITION: Block = Block { openers: &["if", "ifdef", "ifndef"], closers: &["endif"] };
const MACRO: Block = Block { openers: &["macro"], closers: &["endm", "endmacro"] };
const LOOP: Block =
    Block { openers: &["for", "while", "repeat"], closers: &["endloop", "endfor", "endwhile", "endw"] };

struct Macro {
    parameters: Vec<Rc<str>>,
    body: Vec<Line>,
    place: Span,
}

/// The lines that `files` expand to.
pub(super) fn run(files: Vec<Source>, include: &mut Include, sources: &mut SourceMap) -> Outcome<Vec<Line>> {
    let mut preprocessor = Preprocessor {
        include,
        sources,
        expander: Expander::default(),
        macros: FxHashMap::default(),
        output: Vec::new(),
    };
    files.into_iter().try_for_each(|file| preprocessor.file(file, Expansion::default()))?;
    Ok(preprocessor.output)
}

struct Preprocessor<'a, 'b> {
    include: &'a mut Include<'b>,
    sources: &'a mut SourceMap,
    expander: Expander,
    /// Macros may share a name if they take different numbers of arguments.
    macros: FxHashMap<Rc<str>, Vec<Rc<Macro>>>,
    output: Vec<Line>,
}

impl Preprocessor<'_, '_> {
    fn file(&mut self, source: Source, expansion: Expansion) -> Outcome<()> {
        let length = source.text.len();
        if length > MAX_FILE_BYTES {
            return Err(Message::unplaced(format!(
                "{} is larger than the limit of {} MiB",
                source.name,
                MAX_FILE_BYTES >> 20
            )));
        }
        let file = self.sources.add(source);
        self.expander.budget.spend(length / 8, Span { file, expansion, ..Span::default() })?;
        let lines = lex(&self.sources.file(file).text, file)?;
        let lines = self.instantiate(&lines, expansion)?;
        self.lines(&lines)
    }

    /// A copy of `body` that belongs to `expansion`. Arguments that were substituted into it keep their homes.
    fn instantiate(&mut self, body: &[Line], expansion: Expansion) -> Outcome<Vec<Line>> {
        let copy = |token: &Token| {
            let home = if token.home == token.place.expansion { expansion } else { token.home };
            Token { place: Span { expansion, ..token.place }, home, ..token.clone() }
        };
        let copy_line = |line: &Line| {
            self.expander.budget.spend(line.len(), line[0].place)?;
            Ok(line.iter().map(copy).collect())
        };
        body.iter().map(copy_line).collect()
    }

    fn nested(&mut self, place: Span, run: impl FnOnce(&mut Self) -> Outcome<()>) -> Outcome<()> {
        self.expander.budget.descend(place)?;
        run(self)?;
        self.expander.budget.ascend();
        Ok(())
    }

    fn lines(&mut self, mut rest: &[Line]) -> Outcome<()> {
        while let Some(line) = rest.split_off_first() {
            let Some((name, operands)) = directive(line, "#") else {
                self.ordinary_line(line)?;
                continue;
            };
            let place = place_of(line, line[0].place);
            match &*name {
                "if" | "ifdef" | "ifndef" => {
                    let body = self.take_block(&CONDITION, line, &mut rest)?;
                    let chosen = self.choose_branch(line, body)?;
                    self.nested(place, |this| this.lines(chosen))?;
                }
                "macro" => {
                    let body = self.take_block(&MACRO, line, &mut rest)?;
                    self.define_macro(operands, body, place)?;
                }
                "for" | "while" | "repeat" => {
                    let body = self.take_block(&LOOP, line, &mut rest)?;
                    self.run_loop(&name, operands, body, place)?;
                }
                "pragma" => {}
                "include" => self.include(operands, place)?,
                "define" | "define_eval" | "undef" => self.define(&name, operands, place)?,
                "error" => return Err(Message::error(place, spelled(&self.expander.expand(operands)?))),
                "warning" => {
                    self.sources.report(Message::warning(place, spelled(&self.expander.expand(operands)?)))
                }
                _ => return Err(misplaced(&name, place)),
            }
        }
        Ok(())
    }

    /// Takes the lines up to the closer that matches `opener`, and drops that one.
    fn take_block<'l>(&mut self, block: &Block, opener: &Line, rest: &mut &'l [Line]) -> Outcome<&'l [Line]> {
        let Some(end) =
            outermost(block, rest).find(|(_, name)| block.closers.contains(&&**name)).map(|(end, _)| end)
        else {
            let text = format!("this `#{}` has no `#{}`", opener[1].text, block.closers[0]);
            return Err(Message::error(place_of(opener, opener[0].place), text));
        };
        self.expander.budget.spend(1 + end, opener[0].place)?;
        expect_end(&rest[end][2..])?;
        let body = &rest[..end];
        *rest = &rest[end + 1..];
        Ok(body)
    }

    fn choose_branch<'l>(&mut self, opener: &'l Line, body: &'l [Line]) -> Outcome<&'l [Line]> {
        let dividers = outermost(&CONDITION, body).filter(|(_, name)| matches!(&**name, "elif" | "else"));
        let dividers: Vec<usize> = dividers.map(|(index, _)| index).collect();
        if let Some(pair) = dividers.windows(2).find(|pair| body[pair[0]][1].is("else")) {
            return Err(body[pair[1]][1].error("nothing but `#endif` can follow `#else`"));
        }
        let (mut head, mut start) = (opener, 0);
        for end in dividers.into_iter().chain([body.len()]) {
            let (keyword, operands) = (&head[1], &head[2..]);
            let holds = if keyword.is("else") {
                expect_end(operands).map(|()| true)?
            } else if keyword.is("ifdef") || keyword.is("ifndef") {
                let (name, rest) = self.defined_name(operands, keyword.place)?;
                expect_end(rest)?;
                (self.expander.definitions.contains_key(&name.text) || self.macros.contains_key(&name.text))
                    == keyword.is("ifdef")
            } else {
                self.condition(operands, keyword.place)?
            };
            if holds {
                return Ok(&body[start..end]);
            }
            (head, start) = (body.get(end).unwrap_or(opener), end + 1);
        }
        Ok(&[])
    }

    /// As in C, a name that is not defined counts as 0.
    fn condition(&mut self, tokens: &[Token], place: Span) -> Outcome<bool> {
        Ok(expr::evaluate(&self.expander.expand_expression(tokens)?, place, &|_| Ok(0))? != 0)
    }

    /// The name that a directive starts with, which is not expanded although what is pasted to it is.
    fn defined_name<'t>(&mut self, operands: &'t [Token], place: Span) -> Outcome<(Token, &'t [Token])> {
        let Some(first) = operands.first().filter(|first| first.kind == Kind::Word) else {
            return Err(Message::error(place, "expected a name"));
        };
        let end =
            1 + 2 * operands[1..].chunks_exact(2).take_while(|pair| pair[0].kind == Kind::Paste).count();
        let mut name = first.text.to_string();
        for part in operands[..end].iter().step_by(2).skip(1) {
            name.extend(self.expander.expand(std::slice::from_ref(part))?.iter().map(|token| &*token.text));
        }
        self.expander.budget.spend(name.len(), place)?;
        Ok((first.replaced_by(&name), &operands[end..]))
    }

    fn define(&mut self, keyword: &str, operands: &[Token], place: Span) -> Outcome<()> {
        let (name, rest) = self.defined_name(operands, place)?;
        let definition = match keyword {
            "undef" => {
                self.expander.definitions.remove(&name.text);
                return expect_end(rest);
            }
            "define_eval" => {
                let body = match &self.expander.expand_expression(rest)?[..] {
                    [word] if word.kind == Kind::Word => word.clone(),
                    tokens => {
                        name.replaced_by(&expr::evaluate(tokens, place, &expr::not_constant)?.to_string())
                    }
                };
                Definition { parameters: None, body: vec![body] }
            }
            _ if rest.first().is_some_and(|open| open.is("(") && !open.spaced) => {
                let (parameters, body) = bracketed(rest)?;
                Definition { parameters: Some(parameter_names(parameters, place)?), body: body.to_vec() }
            }
            _ => Definition { parameters: None, body: rest.to_vec() },
        };
        self.expander.definitions.insert(name.text, Rc::new(definition));
        Ok(())
    }

    fn include(&mut self, operands: &[Token], place: Span) -> Outcome<()> {
        let name = match operands {
            [open, name @ .., close] if open.is("<") && close.is(">") => spelled(name),
            _ => match &self.expander.expand(operands)?[..] {
                [name] if name.kind == Kind::Quoted => name.text.to_string(),
                _ => return Err(Message::error(place, "expected a file name in quotes")),
            },
        };
        self.expander.budget.spend(INCLUDE_WORK, place)?;
        let source = (self.include)(&name, &self.sources.file(place.file).name)
            .map_err(|why| Message::error(place, why))?;
        let expansion = self.sources.expand(place, Cause::Include);
        self.nested(place, |this| this.file(source, expansion))
    }

    fn run_loop(&mut self, keyword: &str, operands: &[Token], body: &[Line], place: Span) -> Outcome<()> {
        let iterate = |this: &mut Self| {
            this.expander.budget.spend(4, place)?;
            let expansion = this.sources.expand(place, Cause::Loop);
            let lines = this.instantiate(body, expansion)?;
            this.nested(place, |this| this.lines(&lines))
        };
        match keyword {
            "while" => {
                while self.condition(operands, place)? {
                    iterate(self)?;
                }
            }
            "repeat" => {
                for _ in 0..expr::evaluate(
                    &self.expander.expand_expression(operands)?,
                    place,
                    &expr::not_constant,
                )? {
                    iterate(self)?;
                }
            }
            _ => {
                let (name, list) = self.defined_name(operands, place)?;
                let list = self.expander.expand(list)?;
                if !starts_with_bracket(&list) {
                    return Err(Message::error(place, "expected `#for NAME [item, ...]`"));
                }
                let (items, rest) = bracketed(&list)?;
                expect_end(rest)?;
                let outer = self.expander.definitions.remove(&name.text);
                for item in split_commas(items) {
                    let definition = Definition { parameters: None, body: item.to_vec() };
                    self.expander.definitions.insert(name.text.clone(), Rc::new(definition));
                    iterate(self)?;
                }
                self.expander.definitions.remove(&name.text);
                self.expander.definitions.extend(outer.map(|outer| (name.text, outer)));
            }
        }
        Ok(())
    }

    fn define_macro(&mut self, operands: &[Token], body: &[Line], place: Span) -> Outcome<()> {
        let (name, rest) = self.defined_name(operands, place)?;
        let parameters = parameter_names(optional_list(rest)?, place)?;
        self.expander.budget.spend(body.iter().map(Vec::len).sum(), place)?;
        let overloads = self.macros.entry(name.text.clone()).or_default();
        // The same definition may be reached twice, through a file that is included twice.
        let is_rival = |known: &&Rc<Macro>| {
            let same_text = |(one, other): (&Line, &Line)| spelled(one) == spelled(other);
            let is_same = known.parameters == parameters
                && known.body.len() == body.len()
                && known.body.iter().zip(body).all(same_text);
            known.parameters.len() == parameters.len() && !is_same
        };
        if let Some(rival) = overloads.iter().find(is_rival) {
            let text = format!("macro `{}` is already defined with as many parameters", name.text);
            return Err(Message::error(place, text).also(rival.place, "first defined here"));
        }
        overloads.retain(|known| known.parameters.len() != parameters.len());
        overloads.push(Rc::new(Macro { parameters, body: body.to_vec(), place }));
        Ok(())
    }

    fn ordinary_line(&mut self, line: &Line) -> Outcome<()> {
        let line = self.expander.expand(line)?;
        let (labels, statement) = split_labels(&line);
        let call = statement.split_first().filter(|(name, rest)| {
            name.kind == Kind::Word
                && self.macros.contains_key(&name.text)
                && (rest.is_empty() || starts_with_bracket(rest))
        });
        let Some((name, rest)) = call else {
            self.output.extend((!line.is_empty()).then_some(line));
            return Ok(());
        };
        self.output.extend((!labels.is_empty()).then(|| labels.to_vec()));

        let arguments = split_commas(optional_list(rest)?);
        let overloads = &self.macros[&name.text];
        let Some(called) = overloads.iter().find(|known| known.parameters.len() == arguments.len()).cloned()
        else {
            let counts = overloads.iter().map(|known| known.parameters.len());
            return Err(
                wrong_argument_count(name, counts, arguments.len()).also(overloads[0].place, "defined here")
            );
        };
        let place = place_of(statement, name.place);
        let expansion = self.sources.expand(place, Cause::Macro(name.text.clone()));
        let mut lines = Vec::new();
        for line in self.instantiate(&called.body, expansion)? {
            // A directive's own name is not a parameter.
            let keywords = if directive(&line, "#").or(directive(&line, ".")).is_some() { 2 } else { 0 };
            let operands = self.expander.substitute(&line[keywords..], &called.parameters, &arguments)?;
            lines.extend(Some([&line[..keywords], &operands].concat()).filter(|line| !line.is_empty()));
        }
        self.nested(place, |this| this.lines(&lines))
    }
}

/// The directives of `lines` that are not inside a nested block of this kind, with their positions.
fn outermost<'a>(block: &'a Block, lines: &'a [Line]) -> impl Iterator<Item = (usize, String)> + 'a {
    let mut depth = 0;
    let names = lines.iter().enumerate().filter_map(|(index, line)| Some((index, directive(line, "#")?.0)));
    names.filter(move |(_, name)| {
        let is_outermost = depth == 0;
        depth += i32::from(block.openers.contains(&&**name)) - i32::from(block.closers.contains(&&**name));
        is_outermost
    })
}

fn misplaced(name: &str, place: Span) -> Message {
    let closed = [CONDITION, MACRO, LOOP].into_iter().find(|block| block.closers.contains(&name));
    match closed.or(matches!(name, "elif" | "else").then_some(CONDITION)) {
        Some(block) => {
            Message::error(place, format!("this `#{name}` has no `#{}`", block.openers.join("` or `#")))
        }
        None => Message::error(place, format!("there is no directive `#{name}`")),
    }
}

/// The contents of the brackets that make up all of `tokens`, if there are any tokens.
fn optional_list(tokens: &[Token]) -> Outcome<&[Token]> {
    let (list, rest) = if starts_with_bracket(tokens) { bracketed(tokens)? } else { (&[][..], tokens) };
    expect_end(rest).map(|()| list)
}

fn parameter_names(list: &[Token], place: Span) -> Outcome<Vec<Rc<str>>> {
    let mut seen = rustc_hash::FxHashSet::default();
    let name = |item: &[Token]| match item {
        [name] if name.kind == Kind::Word && seen.insert(name.text.clone()) => Ok(name.text.clone()),
        _ => Err(Message::error(place_of(item, place), "each parameter must be a name of its own")),
    };
    split_commas(list).into_iter().map(name).collect()
}
