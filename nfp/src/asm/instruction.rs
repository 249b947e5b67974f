//! From a statement to its word: the dispatch on the mnemonic, and the instructions that compute.

use super::diagnostic::{Message, Outcome};
use super::lexer::{Kind, Token, glued, spelled};
use super::operand::{Mention, Reader, Role, Subject, as_word, error_at, is_dashes, numbered};
use super::program::{Assignment, Program};
use super::statement::{Clause, Statement};
use crate::gnu::names::crc;
use crate::insn::Request;
use crate::insn::encode::right_filler;
use crate::insn::layout::{INSTRUCTION_MASK, unrestricted};
use crate::{
    Address, AluOp, Csr, Dest, EncodeError, Form, ImmedKind, Insn, MulWidth, Operand, Shift, ShiftOp,
};

/// The vendor's names for CSRs are GNU's with underscores, and with these words in full.
const ABBREVIATIONS: [(&str, &str); 9] = [
    ("active_", "act"),
    ("indirect_", "ind"),
    ("_byte_index", "bytidx"),
    ("_high", "hgh"),
    ("_pointer", "ptr"),
    ("_sts", "status"),
    ("predicate", "pred"),
    ("random", "rnd"),
    ("_number", "num"),
];

/// The exceptions.
const VENDOR_CSR_NAMES: [(&str, Csr); 2] =
    [("t_index", Csr::XFER_INDEX), ("t_index_byte_index", Csr::XFER_AND_BYTE_INDEX)];

/// An instruction whose symbols have no places yet.
pub(super) struct Draft {
    /// Right in all but its symbolic operands.
    pub(super) form: Form,
    pub(super) mentions: Vec<Mention>,
    pub(super) addresses_taken: Vec<Address>,
}

pub(super) fn draft(program: &Program, statement: &Statement) -> Outcome<Draft> {
    let mut reader = Reader::new(program, statement, None);
    let form = reader.read()?.form;
    Ok(Draft { form, mentions: reader.mentions, addresses_taken: reader.addresses_taken })
}

pub(super) fn encode(program: &Program, statement: &Statement, assignment: &Assignment) -> Outcome<u64> {
    let mut reader = Reader::new(program, statement, Some(assignment));
    let Parsed { form, no_cc, predicate_cc, bits } = reader.read()?;
    let extra = match bits {
        Bits::Whole(word) => return Ok(word),
        Bits::Extra(extra) => extra,
    };
    let built = if no_cc { Insn::new(form).and_then(Insn::with_no_cc) } else { Insn::new(form) };
    let built = if predicate_cc { built.and_then(Insn::with_predicate_cc) } else { built };
    built.map(|insn| insn.encode() | extra).map_err(|error| {
        let culprit = |mention: &&Mention| matches!(error, EncodeError::Operand(operand) if mention.subject == Subject::Fixed(operand));
        let place = reader.mentions.iter().find(culprit).map_or(statement.place, |mention| mention.name.place);
        Message::error(place, error.to_string())
    })
}

struct Parsed {
    form: Form,
    no_cc: bool,
    predicate_cc: bool,
    bits: Bits,
}

/// What a [`Form`] cannot say.
#[derive(Clone, Copy)]
enum Bits {
    Extra(u64),
    Whole(u64),
}

impl Reader<'_> {
    fn read(&mut self) -> Outcome<Parsed> {
        let clause = &self.statement.instruction;
        let (form, bits) = match &*clause.name {
            ".word" => {
                let word = self.bounded(&clause.arguments[0], "word", INSTRUCTION_MASK as i64)? as u64;
                (Insn::decode(word).unwrap_or(Insn::NOP).form(), Bits::Whole(word))
            }
            "cam_write" | "cam_write_state" => self.cam_write(clause)?,
            _ => (self.form(clause)?, Bits::Extra(0)),
        };
        let parsed =
            Parsed { form, no_cc: self.flag("no_cc")?, predicate_cc: self.flag("predicate_cc")?, bits };
        match self.unused_options.first() {
            Some(option) => Err(Message::error(
                option.place,
                format!("`{}` cannot take `{}` here", clause.name, option.name),
            )),
            None => Ok(parsed),
        }
    }

    fn form(&mut self, clause: &Clause) -> Outcome<Form> {
        let name = &*clause.name;
        Ok(match name {
            "nop" => clause.exactly([]).map(|[]| Insn::NOP.form())?,
            "alu" | "alu_shf" => self.alu(clause)?,
            "dbl_shf" => {
                let [dest, high, low, shift] = clause.exactly(["dest", "high", "low", ">>n"])?;
                let (high, low) = self.sources(high, low, false)?;
                Form::DoubleShift {
                    dest: self.dest(dest, Role::Dest)?,
                    high,
                    low,
                    amount: self.right_shift(shift)?,
                }
            }
            "asr" => {
                let [dest, source, shift] = clause.exactly(["dest", "source", ">>n"])?;
                let (source, amount) = (self.source(source)?, self.right_shift(shift)?);
                Form::ArithmeticShift { dest: self.dest(dest, Role::Dest)?, source, amount }
            }
            "byte_align_be" | "byte_align_le" => {
                let [dest, source] = clause.exactly(["dest", "source"])?;
                let source = self.source(source)?;
                Form::ByteAlign {
                    dest: self.dest(dest, Role::Dest)?,
                    source,
                    big_endian: name == "byte_align_be",
                }
            }
            "immed" | "load_addr" => self.immed(clause)?,
            "immed_w0" | "immed_w1" | "immed_b0" | "immed_b1" | "immed_b2" | "immed_b3" => {
                let [dest, value] = clause.exactly(["dest", "value"])?;
                let (kind, max) = match (numbered(name, "immed_w"), numbered(name, "immed_b")) {
                    (Some(half), _) => (ImmedKind::Half(half), 0xffff),
                    (_, byte) => (ImmedKind::Byte(byte.unwrap_or_default()), 0xff),
                };
                let value = self.bounded(value, "value", max)?;
                Form::Immed { dest: self.dest(dest, Role::SourceField { merges: true })?, value, kind }
            }
            "ld_field" | "ld_field_w_clr" => self.load_field(clause)?,
            "mul_step" => self.multiply(clause)?,
            "crc_be" | "crc_le" => self.crc(clause)?,
            "local_csr_rd" => Form::CsrRead { csr: self.csr(clause.exactly(["csr"])?[0])? },
            "local_csr_wr" => {
                let [csr, source] = clause.exactly(["csr", "source"])?;
                Form::CsrWrite { csr: self.csr(csr)?, source: self.source(source)? }
            }
            _ => match AluOp::from_name(name).filter(|&op| op.is_mnemonic() && op != AluOp::Crc) {
                Some(op) => self.special_alu(op, clause)?,
                None => self.transfer(clause)?,
            },
        })
    }

    fn alu(&mut self, clause: &Clause) -> Outcome<Form> {
        let ([dest, left, op, right], shift) =
            clause.with_optional(["dest", "left", "operator", "right"], "shift")?;
        let unknown = |what: &str| error_at(op, format!("`{}` is not an operator of {what}", spelled(op)));
        if shift.is_none() && clause.name == "alu" {
            let op =
                AluOp::from_name(&glued(op)).filter(|op| !op.is_mnemonic()).ok_or_else(|| unknown("alu"))?;
            let (left, right) = self.sources(left, right, op.ignores_left())?;
            return Ok(Form::Alu { dest: self.dest(dest, Role::Dest)?, left, op, right });
        }
        let op = ShiftOp::from_name(&glued(op)).ok_or_else(|| {
            unknown("alu_shf").help("only B, ~B, AND, ~AND, AND~ and OR can be combined with a shift")
        })?;
        let (left, right) = self.sources(left, right, matches!(op, ShiftOp::B | ShiftOp::NotB))?;
        let shift = shift.map_or(Ok(Shift::NONE), |shift| self.shift(shift))?;
        Ok(Form::AluShift { dest: self.dest(dest, Role::Dest)?, left, op, right, shift })
    }

    fn special_alu(&mut self, op: AluOp, clause: &Clause) -> Outcome<Form> {
        let (dest, source) = match op {
            AluOp::CamClear => clause.exactly([]).map(|[]| (Dest::Discard, Operand::Imm(0)))?,
            AluOp::PopCount1 | AluOp::PopCount2 => {
                (Dest::Discard, self.source(clause.exactly(["source"])?[0])?)
            }
            _ => {
                let [dest, source] = clause.exactly(["dest", "source"])?;
                let source = self.source(source)?;
                (self.dest(dest, Role::Dest)?, source)
            }
        };
        Ok(match op {
            AluOp::CamLookup => Form::Alu { dest, left: source, op, right: right_filler(source) },
            _ => Form::Alu { dest, left: source.filler(), op, right: source },
        })
    }

    /// These keep the entry's state where others have their destination.
    fn cam_write(&mut self, clause: &Clause) -> Outcome<(Form, Bits)> {
        let (op, (left, right), state) = if clause.name == "cam_write" {
            let [entry, tag, state] = clause.exactly(["entry", "tag", "state"])?;
            (AluOp::CamWrite, self.sources(tag, entry, false)?, state)
        } else {
            let [entry, state] = clause.exactly(["entry", "state"])?;
            let entry = self.source(entry)?;
            (AluOp::CamWriteState, (entry.filler(), entry), state)
        };
        let state: u8 = self.bounded(state, "state", 15)?;
        Ok((Form::Alu { dest: Dest::Discard, left, op, right }, Bits::Extra(unrestricted::DEST.put(state))))
    }

    fn immed(&mut self, clause: &Clause) -> Outcome<Form> {
        let ([dest, constant], shift) = clause.with_optional(["dest", "value"], "<<8 or <<16")?;
        let byte_shift = match shift.map(|shift| self.shift(shift)).transpose()? {
            None => None,
            Some(given) => {
                let byte_shift = (0..3).find(|bytes| given == Shift::left(8 * bytes));
                Some(byte_shift.ok_or_else(|| {
                    error_at(shift.unwrap_or(constant), "`immed` shifts left by 0, 8 or 16")
                })?)
            }
        };
        let wanted = self.constant(constant)?;
        let loading =
            as_word(wanted).and_then(ImmedKind::loading).and_then(|(value, kind)| match (byte_shift, kind) {
                (None, _) => Some((value, kind)),
                // An inverted value is written as it is before the shift, which then brings in ones.
                (Some(byte_shift), _) => match (wanted as u32 >> 16, wanted as u16) {
                    (0, value) => Some((value, ImmedKind::Load { byte_shift, invert: false })),
                    (0xffff, value) => Some((!value, ImmedKind::Load { byte_shift, invert: true })),
                    _ => None,
                },
            });
        let (value, kind) = loading.ok_or_else(|| {
            error_at(constant, format!("one `immed` cannot load {wanted:#x}"))
                .help("load the low half with `immed`, then the high half with `immed_w1`")
        })?;
        Ok(Form::Immed { dest: self.dest(dest, Role::Dest)?, value, kind })
    }

    fn load_field(&mut self, clause: &Clause) -> Outcome<Form> {
        let ([dest, mask, source], shift) = clause.with_optional(["dest", "byte mask", "source"], "shift")?;
        let bytes = Some(glued(mask)).filter(|digits| digits.len() == 4 && mask[0].kind == Kind::Number);
        let bytes = bytes.and_then(|digits| u8::from_str_radix(&digits, 2).ok());
        let bytes =
            bytes.ok_or_else(|| error_at(mask, "a byte mask is four binary digits, such as `0011`"))?;
        let clear = clause.name == "ld_field_w_clr";
        let dest = self.dest(dest, Role::SourceField { merges: !clear && bytes != 0b1111 })?;
        let shift = shift.map_or(Ok(Shift::NONE), |shift| self.shift(shift))?;
        Ok(Form::LoadField {
            dest,
            bytes,
            source: self.source(source)?,
            shift,
            clear,
            load_cc: self.flag("load_cc")?,
        })
    }

    fn multiply(&mut self, clause: &Clause) -> Outcome<Form> {
        let [first, second] = clause.exactly(["left", "right"])?;
        for width in [MulWidth::W24x8, MulWidth::W16x16, MulWidth::W32x32] {
            let name = width.name();
            if self.flag("start")? || self.flag(&format!("{name}_start"))? {
                let (left, right) = self.sources(first, second, false)?;
                return Ok(Form::MulStart { left, right });
            }
            for step in 1..=width.steps() {
                if self.flag(&format!("{name}_step{step}"))? {
                    let (left, right) = self.sources(first, second, false)?;
                    return Ok(Form::MulStep { left, right, width, step });
                }
            }
            for (suffix, high) in [("last", false), ("last2", true)] {
                if self.flag(&format!("{name}_{suffix}"))? {
                    if !is_dashes(second) {
                        return Err(clause.expected("dest, --"));
                    }
                    // GNU prints a discarded product as the constant that encodes it.
                    let dest =
                        if glued(first) == "0x0" { Dest::Discard } else { self.dest(first, Role::Dest)? };
                    return Ok(Form::MulResult { dest, width, high });
                }
            }
        }
        Err(Message::error(
            self.statement.place,
            "`mul_step` needs a step, such as `start`, `16x16_step1` or `32x32_last`",
        ))
    }

    fn crc(&mut self, clause: &Clause) -> Outcome<Form> {
        let [kind, dest, source] = clause.exactly(["type", "dest", "source"])?;
        let name = Some(glued(kind)).filter(|name| name != "none").unwrap_or_else(|| "--".to_owned());
        let code = crc::TYPES.iter().position(|&known| known == Some(&name));
        let mut settings = (code.ok_or_else(|| error_at(kind, format!("there is no CRC `{name}`")))? as u8)
            << crc::TYPE_SHIFT;
        settings |= if clause.name == "crc_le" { crc::LITTLE_ENDIAN } else { 0 };
        settings |= if self.flag("bit_swap")? { crc::BIT_SWAP } else { 0 };
        settings |= crc::BYTES.iter().position(|bytes| self.option(bytes).is_some()).unwrap_or(0) as u8;
        let right = self.source(source)?;
        Ok(Form::Alu {
            dest: self.dest(dest, Role::Dest)?,
            left: Operand::Imm(settings),
            op: AluOp::Crc,
            right,
        })
    }

    fn csr(&mut self, tokens: &[Token]) -> Outcome<Csr> {
        if tokens[0].kind != Kind::Word {
            return self.bounded(tokens, "CSR address", u16::MAX).map(Csr);
        }
        let name = glued(tokens);
        let vendor = VENDOR_CSR_NAMES.iter().find(|(known, _)| *known == name).map(|&(_, csr)| csr);
        let shortened =
            ABBREVIATIONS.iter().fold(name.clone(), |name, (long, short)| name.replace(long, short));
        vendor
            .or([name, shortened].iter().find_map(|name| Csr::named(&name.replace('_', ""))))
            .ok_or_else(|| error_at(tokens, format!("there is no CSR `{}`", spelled(tokens))))
    }
}

/// What the command at `position` asks for, if the source shows that.
pub(super) fn request(drafts: &[Draft], position: usize) -> Option<Request> {
    let Form::Command(command) = drafts[position].form else { return None };
    command.request(command.static_overrides(position.checked_sub(1).map(|previous| drafts[previous].form))?)
}
