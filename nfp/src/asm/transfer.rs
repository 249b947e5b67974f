//! Reading the instructions that transfer control or data: branches, `ctx_arb` and commands.

use super::diagnostic::{Message, Outcome};
use super::lexer::{Kind, Token, glued, spelled};
use super::operand::{Reader, Role, error_at};
use super::statement::Clause;
use crate::gnu::names::Unit;
use crate::{
    Address, Command, CommandAddress, Completion, Condition, Form, Operation, Reg, Shift, StateTest, Wake,
};

/// Other names that the vendor's assemblers have for conditions.
const CONDITION_SYNONYMS: [(&str, Condition); 10] = [
    ("bhs", Condition::CarrySet),
    ("blo", Condition::CarryClear),
    ("br=cout", Condition::CarrySet),
    ("br!=cout", Condition::CarryClear),
    ("br=0", Condition::Equal),
    ("br!=0", Condition::NotEqual),
    ("br>0", Condition::Greater),
    ("br>=0", Condition::GreaterOrEqual),
    ("br<0", Condition::Less),
    ("br<=0", Condition::LessOrEqual),
];

impl Reader<'_> {
    pub(super) fn transfer(&mut self, clause: &Clause) -> Outcome<Form> {
        let name = &*clause.name;
        if Unit::exists(name) {
            return self.command(clause).map(Form::Command);
        }
        let defer = self.defer()?;
        let synonym =
            CONDITION_SYNONYMS.iter().find(|(known, _)| *known == name).map(|&(_, condition)| condition);
        if let Some(condition) = Condition::from_name(name).or(synonym) {
            return Ok(Form::Branch {
                condition,
                target: self.target(clause.exactly(["label#"])?[0])?,
                defer,
            });
        }
        if let Some(test) = StateTest::from_name(name) {
            let [selector, target] = clause.exactly(["selector", "label#"])?;
            return Ok(Form::BranchState {
                test,
                selector: self.selector(test, selector)?,
                target: self.target(target)?,
                defer,
            });
        }
        Ok(match name {
            "br_bset" | "br_bclr" => {
                let [source, bit, target] = clause.exactly(["register", "bit", "label#"])?;
                let (source, bit) =
                    (self.register(source, Role::Source)?, self.bounded(bit, "bit number", 31)?);
                Form::BranchBit { source, bit, set: name == "br_bset", target: self.target(target)?, defer }
            }
            "br=byte" | "br!=byte" => {
                let [source, byte, value, target] =
                    clause.exactly(["register", "byte", "value", "label#"])?;
                let (source, byte) =
                    (self.register(source, Role::Source)?, self.bounded(byte, "byte number", 3)?);
                let value = self.bounded(value, "value", u8::MAX)?;
                Form::BranchByte {
                    source,
                    byte,
                    value,
                    equal: name == "br=byte",
                    target: self.target(target)?,
                    defer,
                }
            }
            "rtn" => Form::Jump {
                source: self.register(clause.exactly(["register"])?[0], Role::Source)?,
                base: Address(0),
                defer,
            },
            "jump" => {
                let [source, base] = clause.exactly(["register", "label#"])?;
                for target in self.option("targets").into_iter().flat_map(|targets| &targets.arguments) {
                    self.addresses_taken.push(self.target(target)?);
                }
                Form::Jump { source: self.register(source, Role::Source)?, base: self.target(base)?, defer }
            }
            "ctx_arb" => {
                let resume = self
                    .option("br")
                    .map(|resume| self.target(resume.exactly(["label#"])?[0]))
                    .transpose()?;
                Form::ContextSwap { wake: self.wake(clause)?, resume, defer }
            }
            _ => {
                return Err(Message::error(
                    clause.place,
                    format!("there is no instruction or macro `{name}`"),
                ));
            }
        })
    }

    fn defer(&mut self) -> Outcome<u8> {
        self.option("defer")
            .map_or(Ok(0), |defer| self.bounded(defer.exactly(["count"])?[0], "defer count", 3))
    }

    fn selector(&mut self, test: StateTest, tokens: &[Token]) -> Outcome<u8> {
        match test {
            StateTest::Signal | StateTest::NoSignal => self.signal(tokens, Role::Awaited),
            _ if tokens[0].kind != Kind::Word => self.bounded(tokens, "selector", 15),
            _ => (0..16).find(|&selector| test.selector_name(selector) == glued(tokens)).ok_or_else(|| {
                error_at(tokens, format!("`{}` cannot test `{}`", test.name(), spelled(tokens)))
            }),
        }
    }

    fn wake(&mut self, clause: &Clause) -> Outcome<Wake> {
        let keyword = match &clause.arguments[..] {
            [] => return Err(clause.expected("signal, ...")),
            [only] => glued(only),
            _ => String::new(),
        };
        Ok(match &*keyword {
            "voluntary" => Wake::Voluntary,
            "kill" => Wake::Kill,
            "bpt" => Wake::Breakpoint,
            "--" => Wake::Preset,
            _ => {
                let mut signals = 0;
                for signal in &clause.arguments {
                    signals |= 1 << self.signal(signal, Role::Awaited)?;
                }
                if !self.flag("all")? && self.flag("any")? { Wake::Any(signals) } else { Wake::All(signals) }
            }
        })
    }

    fn command(&mut self, clause: &Clause) -> Outcome<Command> {
        let wrong_shape = || {
            clause.expected("action, $xfer, base, offset, count").help("a 40-bit address is `high, <<8, low`")
        };
        let [action, xfer, rest @ ..] = &clause.arguments[..] else { return Err(wrong_shape()) };
        let (operation, counts) = Operation::named(&clause.name, &glued(action)).ok_or_else(|| {
            error_at(action, format!("`{}` has no action `{}`", clause.name, spelled(action)))
        })?;
        let xfer = match super::operand::is_dashes(xfer) {
            true => Reg::Xfer(0),
            false => self.register(xfer, Role::Lent)?,
        };
        let Reg::Xfer(xfer) = xfer else {
            return Err(error_at(
                &clause.arguments[1],
                "a command needs a transfer register, whose name starts with `$`",
            ));
        };
        let is_shift = |tokens: &[Token]| tokens[0].is("<<");
        let (address, count) = match rest {
            [high, shift, low, count @ ..] | [low, high, shift, count @ ..]
                if is_shift(shift) && !is_shift(high) =>
            {
                if self.shift(shift)? != Shift::left(8) {
                    return Err(error_at(shift, "the high part of an address is shifted by `<<8`"));
                }
                let (high, low) = self.sources(high, low, false)?;
                (CommandAddress::Wide { high, low }, count)
            }
            [first, second, count @ ..] => {
                let (first, second) = self.sources(first, second, false)?;
                (CommandAddress::Sum(first, second), count)
            }
            _ => return Err(wrong_shape()),
        };
        let indirect_ref = self.flag("indirect_ref")?;
        let count = match count {
            [] => counts[0],
            // The vendor's way to say that the count is overridden.
            [count] if indirect_ref && glued(count).starts_with("max_") => counts[0],
            [count] => self.count(count, &counts)?,
            _ => return Err(wrong_shape()),
        };
        Ok(Command { operation, xfer, address, count, indirect_ref, completion: self.completion()? })
    }

    /// Some actions own only part of the length field. GNU counts from the field's start, so that one
    /// 64-bit addition is 5; the vendor counts operands. The two never overlap.
    fn count(&mut self, tokens: &[Token], allowed: &[u8]) -> Outcome<u8> {
        let count = self.constant(tokens)?;
        let as_gnu = allowed.iter().find(|&&allowed| i64::from(allowed) == count);
        let as_operands = usize::try_from(count.saturating_sub(1)).ok().and_then(|index| allowed.get(index));
        as_gnu.or(as_operands).copied().ok_or_else(|| {
            error_at(tokens, format!("the count is {count}, but must be from 1 to {}", allowed.len())).help(
                "with `indirect_ref`, a previous result of 0x80 + ((n - 1) << 8) gives a count of up to 32",
            )
        })
    }

    fn completion(&mut self) -> Outcome<Completion> {
        if let Some(swap) = self.option("ctx_swap") {
            return Ok(Completion::Wait {
                signal: self.signal(swap.exactly(["signal"])?[0], Role::Lent)?,
                defer: self.defer()?,
            });
        }
        match self.option("sig_done") {
            Some(done) => self.signal(done.exactly(["signal"])?[0], Role::Lent).map(Completion::Signal),
            None => Ok(Completion::Unsignalled),
        }
    }
}
