//! Where each format keeps its fields. The encoder, the decoder and the GNU disassembler share this.

/// A run of bits in an instruction word.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    low: u32,
    width: u32,
}

const fn bits(high: u32, low: u32) -> Field {
    Field { low, width: high - low + 1 }
}

const fn bit(position: u32) -> Field {
    bits(position, position)
}

impl Field {
    pub(crate) const fn max(self) -> u16 {
        ((1u32 << self.width) - 1) as u16
    }

    pub(crate) const fn get(self, word: u64) -> u16 {
        (word >> self.low) as u16 & self.max()
    }

    /// The value of a field of at most eight bits.
    pub(crate) const fn byte(self, word: u64) -> u8 {
        self.get(word) as u8
    }

    pub(crate) const fn is_set(self, word: u64) -> bool {
        self.get(word) != 0
    }

    /// A word that holds only the low bits of `value`, in this field.
    pub(crate) fn put(self, value: impl Into<u16>) -> u64 {
        u64::from(value.into() & self.max()) << self.low
    }
}

/// The bits of a word that are the instruction; the error-correcting code lies above.
pub(crate) const INSTRUCTION_MASK: u64 = (1 << 45) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Command,
    AluShift,
    Alu,
    LoadField,
    BranchByte,
    BranchBit,
    Branch,
    ContextSwap,
    Jump,
    Immed,
    Multiply,
    Csr,
}

/// A word has a format when `word & mask == base`. In the order of [`Format`].
const FORMATS: [(Format, u64, u64); 12] = [
    (Format::Command, 0x0080_0000_0000, 0),
    (Format::AluShift, 0x00e0_0000_0000, 0x0080_0000_0000),
    (Format::Alu, 0x00e0_0000_0000, 0x00a0_0000_0000),
    (Format::LoadField, 0x01fa_00e0_0000, 0x00c0_0000_0000),
    (Format::BranchByte, 0x00f8_0000_0000, 0x00c8_0000_0000),
    (Format::BranchBit, 0x00f8_0008_0300, 0x00d0_0000_0000),
    (Format::Branch, 0x00f8_000c_3ce0, 0x00d8_0000_0020),
    (Format::ContextSwap, 0x00f8_0000_0000, 0x00e0_0000_0000),
    (Format::Jump, 0x00ff_8000_0000, 0x00e8_0000_0000),
    (Format::Immed, 0x01f9_0000_0000, 0x00f0_0000_0000),
    (Format::Multiply, 0x00fe_3f00_0000, 0x00f8_0000_0000),
    (Format::Csr, 0x01fe_0010_0000, 0x00fc_0000_0000),
];

impl Format {
    pub(crate) fn of(word: u64) -> Option<Format> {
        FORMATS.iter().find(|&&(_, mask, base)| word & mask == base).map(|&(format, ..)| format)
    }

    pub(crate) const fn base(self) -> u64 {
        FORMATS[self as usize].2
    }
}

pub(crate) const NO_CC: Field = bit(40);
pub(crate) const WRITE_BOTH: Field = bit(41);
pub(crate) const SOURCE_UPPER_LM: Field = bit(42);
pub(crate) const DEST_UPPER_LM: Field = bit(43);
pub(crate) const PREDICATE_CC: Field = bit(44);

pub(crate) mod unrestricted {
    use super::{Field, bit, bits};
    pub(crate) const A: Field = bits(9, 0);
    pub(crate) const B: Field = bits(19, 10);
    pub(crate) const DEST: Field = bits(29, 20);
    pub(crate) const SWAP: Field = bit(30);
}

pub(crate) mod restricted {
    use super::{Field, bit, bits};
    pub(crate) const A: Field = bits(7, 0);
    pub(crate) const B: Field = bits(17, 10);
    pub(crate) const IMMEDIATE_TOP_BIT: Field = bit(18);
    pub(crate) const SWAP: Field = bit(19);
    pub(crate) const DEST: Field = bits(27, 20);
}

pub(crate) mod alu {
    use super::{Field, bit, bits};
    pub(crate) const OP: Field = bits(35, 31);
    pub(crate) const DEST_BANK: Field = bit(36);
}

pub(crate) mod shift {
    use super::{Field, bits};
    pub(crate) const KIND: Field = bits(9, 8);
    pub(crate) const AMOUNT: Field = bits(32, 28);
    pub(crate) const OP: Field = bits(35, 33);

    pub(crate) const KIND_ROTATE: u8 = 0;
    pub(crate) const KIND_RIGHT: u8 = 1;
    pub(crate) const KIND_LEFT: u8 = 2;
    pub(crate) const KIND_DOUBLE: u8 = 3;
    pub(crate) const OP_ASR: u8 = 6;
    pub(crate) const OP_BYTE_ALIGN: u8 = 7;
}

pub(crate) mod load_field {
    use super::{Field, bit, bits};
    pub(crate) const CLEAR: Field = bit(20);
    pub(crate) const BYTES: Field = bits(27, 24);
    pub(crate) const LOAD_CC: Field = bit(34);
}

pub(crate) mod branch {
    use super::{Field, bit, bits};
    pub(crate) const CONDITION: Field = bits(4, 0);
    pub(crate) const STAGE: Field = bits(9, 8);
    pub(crate) const SELECTOR: Field = bits(17, 14);
    pub(crate) const BYTE: Field = bits(9, 8);
    pub(crate) const BIT_SET: Field = bit(18);
    pub(crate) const BYTE_EQUAL: Field = bit(19);
    pub(crate) const DEFER: Field = bits(21, 20);
    pub(crate) const TARGET_LOW: Field = bits(34, 22);
    pub(crate) const TARGET_HIGH: Field = bit(40);
    pub(crate) const JUMP_BASE_HIGH: Field = bits(30, 22);

    /// The selector of every branch on flags.
    pub(crate) const FLAGS_SELECTOR: u8 = 2;

    pub(crate) const fn target(word: u64) -> u16 {
        TARGET_HIGH.get(word) << 13 | TARGET_LOW.get(word)
    }
}

pub(crate) mod context_swap {
    use super::{Field, bit, bits};
    pub(crate) const SIGNALS: Field = bits(15, 0);
    pub(crate) const ANY: Field = bit(16);
    pub(crate) const BREAKPOINT: Field = bit(17);
    pub(crate) const RESUME: Field = bit(18);
    pub(crate) const NO_LOAD: Field = bit(19);
}

pub(crate) mod immed {
    use super::{Field, bit, bits};
    pub(crate) const HIGH_BYTE: Field = bits(27, 20);
    pub(crate) const BYTE_FORM: Field = bit(29);
    pub(crate) const HALF_FORM: Field = bit(30);
    pub(crate) const INVERT: Field = bit(31);
    pub(crate) const SHIFT: Field = bits(34, 33);
}

pub(crate) mod multiply {
    use super::{Field, bit, bits};
    pub(crate) const STEP: Field = bits(22, 20);
    pub(crate) const DEST_BANK: Field = bit(23);
    pub(crate) const WIDTH: Field = bits(32, 31);

    pub(crate) const STEP_LAST: u8 = 4;
    pub(crate) const STEP_LAST2: u8 = 5;
}

pub(crate) mod csr {
    use super::{Field, bit, bits};
    pub(crate) const WRITE: Field = bit(21);
    pub(crate) const WORD_ADDRESS: Field = bits(32, 22);
}

pub(crate) mod command {
    use super::{Field, bit, bits};
    pub(crate) const SYNC: Field = bits(9, 8);
    pub(crate) const TOKEN: Field = bits(19, 18);
    pub(crate) const XFER_LOW: Field = bits(24, 20);
    pub(crate) const LENGTH: Field = bits(27, 25);
    pub(crate) const SIGNAL: Field = bits(31, 28);
    pub(crate) const ACTION: Field = bits(38, 32);
    pub(crate) const XFER_HIGH: Field = bit(40);
    pub(crate) const INDIRECT_REF: Field = bit(41);
    pub(crate) const MODE: Field = bits(44, 42);

    pub(crate) const SYNC_NO_SWAP: u8 = 3;
    pub(crate) const MODE_HIGH_IN_A: u8 = 0;
    pub(crate) const MODE_HIGH_IN_B: u8 = 1;
    pub(crate) const MODE_SUM: u8 = 4;

    pub(crate) const fn xfer(word: u64) -> u8 {
        XFER_HIGH.byte(word) << 5 | XFER_LOW.byte(word)
    }
}
