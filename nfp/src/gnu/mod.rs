//! The text that GNU's disassembler gives each word, as bpftool shows it.
//!
//! GNU reads a word field by field and prints something for any bits at all, so this works on words
//! rather than on [`Insn`], which has only the meaningful ones. The text is lossy and has quirks; both
//! are reproduced. [`asm::to_source`](crate::asm::to_source) gives text that loses nothing.

mod control;
mod data;
pub(crate) mod names;

use std::fmt::{self, Write};

use crate::insn::layout::{self, Field, Format, restricted, unrestricted};
use crate::insn::operand::{FieldContext, FieldKind};
use crate::{Bank, Insn};

/// GNU's text for `word`, in four-context mode. Bits above the instruction are ignored.
pub fn disassemble(word: u64) -> String {
    let mut printer = Printer { word, text: String::new(), failed: false };
    match Format::of(word) {
        Some(Format::Alu) => printer.alu(),
        Some(Format::AluShift) => printer.alu_shift(),
        Some(Format::LoadField) => printer.load_field(),
        Some(Format::Immed) => printer.immed(),
        Some(Format::Multiply) => printer.multiply(),
        Some(Format::Csr) => printer.csr(),
        Some(Format::Branch) => printer.branch(),
        Some(Format::BranchBit) => printer.branch_bit(),
        Some(Format::BranchByte) => printer.branch_byte(),
        Some(Format::Jump) => printer.jump(),
        Some(Format::ContextSwap) => printer.context_swap(),
        Some(Format::Command) => printer.command(),
        None => printer.fail(format_args!("<invalid_instruction>: {word:#x}")),
    }
    if printer.failed {
        printer.put("\t # ERROR");
    }
    printer.text
}

impl fmt::Display for Insn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&disassemble(self.encode()))
    }
}

/// An operand field, with what is needed to read it.
#[derive(Clone, Copy)]
struct Raw {
    kind: FieldKind,
    field: u16,
    context: FieldContext,
}

impl Raw {
    /// Clears the bits that GNU overlooks, so that what remains is a proper encoding.
    fn canonical_field(self) -> u16 {
        let field = self.field;
        let xfer_step = if field & 6 == 6 { 0 } else { field & 6 };
        match (self.kind, field) {
            (FieldKind::Unrestricted, 0x000..0x040 | 0x180..0x200 | 0x280..0x2c0) => field & !0x20,
            (FieldKind::Unrestricted, 0x100..0x180) => 0x100 | xfer_step,
            (FieldKind::Unrestricted, 0x210..0x220 | 0x230..0x240) => field & !0xe,
            (FieldKind::Unrestricted, 0x240..0x280) => 0x241 | field & 2,
            (FieldKind::Restricted, 0x40..0x50) if field & 1 == 0 => 0x40 | xfer_step,
            (FieldKind::Restricted, 0x40..0x50) => 0x41 | field & 2,
            _ => field,
        }
    }

    fn constant(self) -> Option<u8> {
        match self.kind.decode(self.field, self.context)? {
            crate::Operand::Imm(value) => Some(value),
            crate::Operand::Reg(_) => None,
        }
    }

    /// The same field, where GNU overlooks the bit that selects local-memory indexes 2 and 3.
    fn lower_lm(self) -> Raw {
        self.as_dest(0)
    }

    /// The same field, extended by the destination's local-memory bit instead of the sources'.
    fn as_dest(self, word: u64) -> Raw {
        Raw { context: FieldContext { upper_lm: layout::DEST_UPPER_LM.is_set(word), ..self.context }, ..self }
    }
}

struct Printer {
    word: u64,
    text: String,
    /// After the first fault GNU prints no more operands, but does print the punctuation between them.
    failed: bool,
}

impl Printer {
    fn put(&mut self, text: impl fmt::Display) {
        write!(self.text, "{text}").expect("a String takes any text");
    }

    fn fail(&mut self, text: impl fmt::Display) {
        self.put(text);
        self.failed = true;
    }

    fn put_if(&mut self, field: Field, text: &str) {
        if field.is_set(self.word) {
            self.put(text);
        }
    }

    /// Prints an operand, and then the punctuation `after` it.
    fn operand(&mut self, raw: Raw, after: &str) {
        match raw.kind.decode(raw.canonical_field(), raw.context) {
            _ if self.failed => {}
            Some(operand) => self.put(operand),
            None => self.fail(format_args!("<opnd:{:#x}>", raw.field)),
        }
        self.put(after);
    }

    /// The same for a destination, where a constant means none.
    fn dest(&mut self, raw: Raw, after: &str) {
        match raw.constant() {
            Some(_) => self.put(format_args!("--{after}")),
            None => self.operand(raw, after),
        }
    }

    fn raw(&self, kind: FieldKind, field: Field, bank: Bank) -> Raw {
        let context = FieldContext {
            bank,
            upper_lm: layout::SOURCE_UPPER_LM.is_set(self.word),
            immediate_top_bit: restricted::IMMEDIATE_TOP_BIT.is_set(self.word),
        };
        Raw { kind, field: field.get(self.word), context }
    }

    /// The A and B fields.
    fn fields(&self, kind: FieldKind) -> [Raw; 2] {
        let (a, b) = match kind {
            FieldKind::Unrestricted => (unrestricted::A, unrestricted::B),
            FieldKind::Restricted => (restricted::A, restricted::B),
        };
        [self.raw(kind, a, Bank::A), self.raw(kind, b, Bank::B)]
    }

    /// The left and right operands.
    fn sources(&self, kind: FieldKind) -> [Raw; 2] {
        let [a, b] = self.fields(kind);
        let swap = if kind == FieldKind::Restricted { restricted::SWAP } else { unrestricted::SWAP };
        if swap.is_set(self.word) { [b, a] } else { [a, b] }
    }

    fn dest_field(&self, kind: FieldKind, field: Field, bank: Field) -> Raw {
        self.raw(kind, field, if bank.is_set(self.word) { Bank::B } else { Bank::A }).as_dest(self.word)
    }
}
