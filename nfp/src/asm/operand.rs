//! Reading the operands of one statement, and noting which registers and signals they mention.

use super::diagnostic::{Message, Outcome};
use super::expr;
use super::lexer::{Kind, SymbolId, Token, bracketed, expect_end, glued, place_of, spelled};
use super::program::{Assignment, Class, Program};
use super::statement::{Clause, Statement};
use crate::{Address, Amount, Bank, Dest, Gpr, LmIndex, Operand, PostModify, Reg, Shift};

/// What an operand stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Subject {
    Symbol(SymbolId),
    Fixed(Operand),
    FixedSignal(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// Read through an operand field.
    Source,
    /// Written whole, from a field of its own.
    Dest,
    /// Named in an operand field, and written: whole, or only in part.
    SourceField { merges: bool },
    /// A command's first transfer register or its signal: in use until the command completes.
    Lent,
    /// A signal that is waited for.
    Awaited,
}

impl Role {
    pub(super) fn writes(self) -> bool {
        matches!(self, Role::Dest | Role::SourceField { .. })
    }
}

#[derive(Clone, Debug)]
pub(super) struct Mention {
    /// The operand's first token, with the place of all of it.
    pub(super) name: Token,
    pub(super) spelling: String,
    pub(super) subject: Subject,
    pub(super) role: Role,
}

/// A constant that fits 32 bits, signed or not.
pub(super) fn as_word(value: i64) -> Option<u32> {
    (i64::from(i32::MIN)..=i64::from(u32::MAX)).contains(&value).then_some(value as u32)
}

pub(super) fn error_at(tokens: &[Token], text: impl Into<String>) -> Message {
    Message::error(place_of(tokens, tokens[0].place), text)
}

pub(super) fn is_dashes(tokens: &[Token]) -> bool {
    matches!(tokens, [only] if only.is("--"))
}

/// Reads one statement. Until there is an assignment, every symbol reads as number 0 of its class.
pub(super) struct Reader<'a> {
    pub(super) program: &'a Program<'a>,
    pub(super) statement: &'a Statement,
    assignment: Option<&'a Assignment>,
    pub(super) mentions: Vec<Mention>,
    /// The labels that are used as values, and so may be jumped to through a register.
    pub(super) addresses_taken: Vec<Address>,
    /// The options that no one has asked for yet.
    pub(super) unused_options: Vec<&'a Clause>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(
        program: &'a Program<'a>,
        statement: &'a Statement,
        assignment: Option<&'a Assignment>,
    ) -> Reader<'a> {
        let unused_options = statement.options.iter().collect();
        Reader {
            program,
            statement,
            assignment,
            mentions: Vec::new(),
            addresses_taken: Vec::new(),
            unused_options,
        }
    }

    pub(super) fn option(&mut self, name: &str) -> Option<&'a Clause> {
        let position = self.unused_options.iter().position(|option| option.name == name)?;
        Some(self.unused_options.remove(position))
    }

    /// Whether the statement has an option that takes no arguments.
    pub(super) fn flag(&mut self, name: &str) -> Outcome<bool> {
        self.option(name).map_or(Ok(false), |option| option.exactly([]).map(|[]| true))
    }

    /// A constant expression, in which `label#` is its address.
    pub(super) fn constant(&mut self, tokens: &[Token]) -> Outcome<i64> {
        let labels = tokens.windows(2).filter(|pair| pair[1].is("#"));
        self.addresses_taken.extend(labels.filter_map(|pair| self.program.label(&pair[0]).ok()));
        let value = self.evaluate(tokens)?;
        let has_label = tokens.iter().any(|token| token.is("#"));
        self.addresses_taken.extend(u16::try_from(value).ok().filter(|_| has_label).map(Address));
        Ok(value)
    }

    fn evaluate(&self, tokens: &[Token]) -> Outcome<i64> {
        expr::evaluate(tokens, self.statement.place, &|name| match name {
            [label, hash] if hash.is("#") => Ok(self.program.label(label)?.0.into()),
            _ => expr::not_constant(name),
        })
    }

    /// A constant from 0 to `max`.
    pub(super) fn bounded<T: TryFrom<i64> + Into<i64> + Copy>(
        &mut self,
        tokens: &[Token],
        what: &str,
        max: T,
    ) -> Outcome<T> {
        let value = self.constant(tokens)?;
        let fitting = T::try_from(value).ok().filter(|_| (0..=max.into()).contains(&value));
        let place = place_of(tokens, self.statement.place);
        fitting.ok_or_else(|| {
            Message::error(place, format!("the {what} is {value}, but must be from 0 to {}", max.into()))
        })
    }

    /// `label#`, an expression of labels, or an absolute address as GNU prints it.
    pub(super) fn target(&self, tokens: &[Token]) -> Outcome<Address> {
        let value = match tokens {
            [dot, rest @ ..] if dot.is(".") => self.evaluate(rest)?,
            [name] if name.kind == Kind::Word => {
                return Err(name
                    .error(format!("`{}` is not a label", name.text))
                    .help(format!("write `{}#`", name.text)));
            }
            _ => self.evaluate(tokens)?,
        };
        let address = u16::try_from(value).ok().filter(|&address| address < Address::LIMIT).map(Address);
        address.ok_or_else(|| error_at(tokens, format!("{value} is not an address in the code store")))
    }

    /// `<<n`, `>>n`, `<<indirect`, `>>indirect`, `>>rotN` or `<<rotN`.
    pub(super) fn shift(&mut self, tokens: &[Token]) -> Outcome<Shift> {
        let (leftward, amount) = match tokens {
            [direction, amount @ ..] if (direction.is("<<") || direction.is(">>")) && !amount.is_empty() => {
                (direction.is("<<"), amount)
            }
            _ => return Err(error_at(tokens, "expected a shift such as `<<4`, `>>indirect` or `>>rot8`")),
        };
        let first = amount[0].text.to_ascii_lowercase();
        if let Some(digits) = first
            .strip_prefix("rot")
            .filter(|digits| digits.is_empty() || digits.starts_with(|digit: char| digit.is_ascii_digit()))
        {
            let glued_digits = (!digits.is_empty()).then(|| amount[0].replaced_by(digits));
            let bits: u8 = self.bounded(&[glued_digits.as_slice(), &amount[1..]].concat(), "rotation", 31)?;
            return Ok(Shift::RotateRight(if leftward { (32 - bits) % 32 } else { bits }));
        }
        let amount = if glued(amount) == "indirect" {
            Amount::Indirect
        } else {
            Amount::By(self.bounded(amount, "shift", 31)?)
        };
        Ok(if leftward { Shift::Left(amount) } else { Shift::Right(amount) })
    }

    pub(super) fn right_shift(&mut self, tokens: &[Token]) -> Outcome<Amount> {
        match self.shift(tokens)? {
            Shift::Right(amount) => Ok(amount),
            _ => Err(error_at(tokens, "this instruction only shifts right")),
        }
    }

    fn mention(&mut self, tokens: &[Token], subject: Subject, role: Role) {
        let name = Token { place: place_of(tokens, tokens[0].place), ..tokens[0].clone() };
        self.mentions.push(Mention { name, spelling: spelled(tokens), subject, role });
    }

    /// A register, or a constant of one byte.
    pub(super) fn source(&mut self, tokens: &[Token]) -> Outcome<Operand> {
        let is_label = tokens.get(1).is_some_and(|hash| hash.is("#"));
        let is_call = tokens.get(1).is_some_and(|open| open.is("("));
        if tokens[0].is("*") || tokens[0].kind == Kind::Word && !is_label && !is_call {
            return self.register(tokens, Role::Source).map(Operand::Reg);
        }
        if is_dashes(tokens) {
            return Err(error_at(tokens, "this operand is used, so it cannot be `--`"));
        }
        let value = self.constant(tokens)?;
        let too_large = || {
            error_at(tokens, format!("the constant {value} is not from 0 to 255"))
                .help("load it into a register with `immed`")
        };
        let operand = Operand::Imm(u8::try_from(value).map_err(|_| too_large())?);
        self.mention(tokens, Subject::Fixed(operand), Role::Source);
        Ok(operand)
    }

    /// The left and right operands, of which the left may be `--` if the operation `ignores` it.
    pub(super) fn sources(
        &mut self,
        left: &[Token],
        right: &[Token],
        ignores: bool,
    ) -> Outcome<(Operand, Operand)> {
        let left = if ignores && is_dashes(left) { None } else { Some(self.source(left)?) };
        let right = self.source(right)?;
        Ok((left.unwrap_or(right.filler()), right))
    }

    pub(super) fn dest(&mut self, tokens: &[Token], role: Role) -> Outcome<Dest> {
        let reg = if is_dashes(tokens) { None } else { Some(self.register(tokens, role)?) };
        match (reg, self.flag("gpr_wrboth")?) {
            (Some(Reg::Gpr(gpr)), true) => Ok(Dest::Both(gpr)),
            (_, true) => {
                Err(error_at(tokens, "`gpr_wrboth` needs a general-purpose register as the destination"))
            }
            (reg, false) => Ok(reg.map_or(Dest::Discard, Dest::Reg)),
        }
    }

    pub(super) fn register(&mut self, tokens: &[Token], role: Role) -> Outcome<Reg> {
        let Some(id) = self.declared(tokens)? else {
            let reg = self.fixed_register(tokens)?;
            self.mention(tokens, Subject::Fixed(reg.into()), role);
            return Ok(reg);
        };
        self.mention(tokens, Subject::Symbol(id), role);
        let (bank, number) = self.assignment.map_or((Bank::A, 0), |assignment| assignment.of(id));
        match self.program.symbol(id).class {
            Class::Gpr => Ok(Gpr::new(bank, number).into()),
            Class::Xfer => Ok(Reg::Xfer(number)),
            Class::Signal => {
                Err(error_at(tokens, format!("`{}` is a signal, not a register", spelled(tokens))))
            }
        }
    }

    /// A declared signal, `sigN`, or a number.
    pub(super) fn signal(&mut self, tokens: &[Token], role: Role) -> Outcome<u8> {
        if let Some(id) = self.declared(tokens)?.filter(|&id| self.program.symbol(id).class == Class::Signal)
        {
            self.mention(tokens, Subject::Symbol(id), role);
            return Ok(self.assignment.map_or(1, |assignment| assignment.of(id).1));
        }
        let number = match numbered(&glued(tokens), "sig") {
            None if tokens[0].kind != Kind::Word => u8::try_from(self.constant(tokens)?).ok(),
            number => number,
        };
        let signal = number.filter(|number| (1..16).contains(number)).ok_or_else(|| {
            error_at(tokens, format!("`{}` is not a signal", spelled(tokens)))
                .help("declare one with `.sig`, or write `sig1` to `sig15`")
        })?;
        self.mention(tokens, Subject::FixedSignal(signal), role);
        Ok(signal)
    }

    /// The symbol that `name` or `name[index]` refers to.
    fn declared(&mut self, tokens: &[Token]) -> Outcome<Option<SymbolId>> {
        let Some(id) = tokens[0].symbol else { return Ok(None) };
        let index = match self.program.symbol(id).length {
            Some(length) => self.subscript(&tokens[1..], length as u8 - 1)?,
            None => expect_end(&tokens[1..]).map(|()| 0)?,
        };
        Ok(Some(SymbolId(id.0 + usize::from(index))))
    }

    /// `[n]`, or nothing for 0.
    fn subscript(&mut self, tokens: &[Token], max: u8) -> Outcome<u8> {
        if !tokens.first().is_some_and(|open| open.is("[")) {
            return expect_end(tokens).map(|()| 0);
        }
        let (index, rest) = bracketed(tokens)?;
        expect_end(rest)?;
        self.bounded(index, "index", max)
    }

    /// A register that is named by its place in the hardware.
    fn fixed_register(&mut self, tokens: &[Token]) -> Outcome<Reg> {
        let text = glued(tokens);
        let (stem, step) = match (text.strip_suffix("++"), text.strip_suffix("--")) {
            (Some(stem), _) => (stem, Some(PostModify::Increment)),
            (_, Some(stem)) => (stem, Some(PostModify::Decrement)),
            _ => (&*text, None),
        };
        let lm_index = numbered(&glued(&tokens[..tokens.len().min(2)]), "*l$index");
        if let Some(&index) = lm_index.and_then(|index| LmIndex::ALL.get(usize::from(index))) {
            return Ok(match step {
                Some(step) if tokens.len() == 3 => Reg::LmStepping(index, step),
                _ => Reg::Lm(index, self.subscript(&tokens[2..], 15)?),
            });
        }
        let below = |prefix, limit| numbered(&text, prefix).filter(|&number| number < limit);
        let reg = match (stem, step) {
            ("*$index", _) => Some(Reg::XferIndexed(step)),
            ("*n$index", None | Some(PostModify::Increment)) => {
                Some(Reg::NeighbourRing { increment: step.is_some() })
            }
            _ => (below("gpra_", Gpr::PER_BANK)
                .map(Gpr::a)
                .or(below("gprb_", Gpr::PER_BANK).map(Gpr::b))
                .map(Reg::Gpr))
            .or(below("$xfer_", 64).or(below("$", 64)).map(Reg::Xfer))
            .or(below("@gpra_", 128).map(|number| Reg::AbsoluteGpr(Bank::A, number)))
            .or(below("@gprb_", 128).map(|number| Reg::AbsoluteGpr(Bank::B, number)))
            .or(below("n$reg_", 32).map(Reg::Neighbour)),
        };
        reg.ok_or_else(|| match tokens {
            [name, ..] if name.kind == Kind::Word && !text.ends_with('#') && !is_shared_name(&text) => {
                error_at(tokens, format!("there is no register `{}` here", name.text))
                    .help(format!("declare it with `.reg {}`", name.text))
            }
            _ => error_at(tokens, format!("expected a register, found `{}`", spelled(tokens))),
        })
    }
}

/// Whether this spells an absolute or a next-neighbour register. Other contexts see those, so they have no symbols.
pub(super) fn is_shared_name(name: &str) -> bool {
    name.contains('@') || name.to_ascii_lowercase().starts_with("n$")
}

/// The decimal number after `prefix`.
pub(super) fn numbered(text: &str, prefix: &str) -> Option<u8> {
    text.strip_prefix(prefix).filter(|digits| !digits.starts_with('+'))?.parse().ok()
}

/// The register that the source itself has chosen.
pub(super) fn fixed_gpr(program: &Program, subject: Subject) -> Option<Gpr> {
    match subject {
        Subject::Fixed(Operand::Reg(Reg::Gpr(gpr))) => Some(gpr),
        Subject::Symbol(id) => Some(Gpr::new(program.symbol(id).bank?.0, program.symbol(id).number?)),
        _ => None,
    }
}
