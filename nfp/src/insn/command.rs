//! Commands: requests to memory, which complete later and move data through transfer registers.

use super::{Form, ImmedKind, Operand};

/// What a command asks of which unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operation {
    /// The seven bits that name the target and the action.
    pub(crate) action: u8,
    /// The two bits that pick a variant of the action.
    pub(crate) token: u8,
}

impl Operation {
    /// Reads big-endian words.
    pub const READ32: Operation = Operation::mem(28, 0);
    /// Reads little-endian words.
    pub const READ32_SWAP: Operation = Operation::mem(28, 2);
    /// Reads bytes, the first into bits 31:24.
    pub const READ8: Operation = Operation::mem(3, 1);
    /// Writes big-endian words.
    pub const WRITE32: Operation = Operation::mem(31, 0);
    /// Writes little-endian words.
    pub const WRITE32_SWAP: Operation = Operation::mem(31, 2);
    /// Writes bytes, the first from bits 31:24.
    pub const WRITE8: Operation = Operation::mem(2, 0);
    /// Writes bytes, the first from bits 7:0.
    pub const WRITE8_SWAP: Operation = Operation::mem(2, 2);
    /// Adds a transfer register to a big-endian word; with [`Command::ADD64_COUNT`], two to two.
    pub const ADD: Operation = Operation::mem(7, 0);
    /// Adds the constant that [`add_imm_override`] supplies. It needs no signal.
    pub const ADD_IMM: Operation = Operation::mem(7, 2);

    /// An action and token of the `mem` target.
    pub(crate) const fn mem(action: u8, token: u8) -> Operation {
        Operation { action: 0x40 + action, token }
    }
}

/// How a command forms its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CommandAddress {
    /// The 32-bit sum of two operands, as for packet bytes.
    Sum(Operand, Operand),
    /// The 40-bit `(high << 8) + low`, as for map values.
    Wide {
        /// Bits 39:8.
        high: Operand,
        /// Added to them.
        low: Operand,
    },
}

impl CommandAddress {
    /// The two operands.
    pub fn operands(self) -> [Operand; 2] {
        match self {
            CommandAddress::Sum(first, second) => [first, second],
            CommandAddress::Wide { high, low } => [high, low],
        }
    }
}

/// How the program learns that a command is complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Completion {
    /// It does not.
    Unsignalled,
    /// `sig_done`: this signal is raised, and the program waits for it later.
    Signal(u8),
    /// `ctx_swap`: the context runs `defer` more instructions, then sleeps until `signal` is raised.
    Wait {
        /// From 1 to 15.
        signal: u8,
        /// At most 2.
        defer: u8,
    },
}

impl Completion {
    /// The signal that is raised.
    pub fn signal(self) -> Option<u8> {
        match self {
            Completion::Unsignalled => None,
            Completion::Signal(signal) | Completion::Wait { signal, .. } => Some(signal),
        }
    }
}

/// A request to memory or another unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Command {
    /// What to do.
    pub operation: Operation,
    /// The first transfer register.
    pub xfer: u8,
    /// Where. Constants stop at 127, and local memory is reached only through indexes 0 and 1.
    pub address: CommandAddress,
    /// How many words or bytes, from 1 to 8. [`count_override`] allows up to 32.
    pub count: u8,
    /// Whether the previous instruction's result overrides fields of this one.
    pub indirect_ref: bool,
    /// How completion is reported.
    pub completion: Completion,
}

impl Command {
    /// The `count` that makes [`Operation::ADD`] a 64-bit addition.
    pub const ADD64_COUNT: u8 = 5;
}

/// The previous result that gives an `indirect_ref` command a `count` from 1 to 32.
pub const fn count_override(count: u8) -> u32 {
    0x80 | (count as u32 - 1) << 8
}

/// The previous result that makes [`Operation::ADD_IMM`] add `addend` to 32 bits, or to 64 if `wide`.
pub const fn add_imm_override(addend: u16, wide: bool) -> u32 {
    (addend as u32) << 16 | if wide { 0xc90 } else { 0x890 }
}

/// The order of a word's bytes in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ByteOrder {
    Big,
    Little,
}

/// What a command does to memory, once its overrides are applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Request {
    Read {
        bytes: u8,
        order: ByteOrder,
    },
    Write {
        bytes: u8,
        order: ByteOrder,
    },
    /// Adds the constant, or else transfer registers, to a counter.
    Add {
        bytes: u8,
        constant: Option<u16>,
    },
}

impl Request {
    pub(crate) fn bytes(self) -> usize {
        let (Request::Read { bytes, .. } | Request::Write { bytes, .. } | Request::Add { bytes, .. }) = self;
        bytes.into()
    }

    /// How many transfer registers it fills or drains.
    pub(crate) fn xfers(self) -> usize {
        if let Request::Add { constant: Some(_), .. } = self { 0 } else { self.bytes().div_ceil(4) }
    }
}

const OVERRIDE_LENGTH: u32 = 1 << 7;
const OVERRIDE_LENGTH_FIELD: u32 = 0x1f << 8;
const OVERRIDE_IMMEDIATE: u32 = 2 << 3;
const OVERRIDE_CONTROL: u32 = 0x7fff;

impl Command {
    /// The bits of the previous result that an `indirect_ref` command looks at.
    pub(crate) fn heeded_overrides(overrides: u32) -> u32 {
        OVERRIDE_CONTROL | if overrides & OVERRIDE_IMMEDIATE != 0 { 0xffff_0000 } else { 0 }
    }

    /// Its overrides, if it has none or the `previous` instruction is a constant.
    pub(crate) fn static_overrides(self, previous: Option<Form>) -> Option<u32> {
        match previous {
            _ if !self.indirect_ref => Some(0),
            Some(Form::Immed { value, kind: kind @ ImmedKind::Load { .. }, .. }) => Some(kind.place(value).0),
            _ => None,
        }
    }

    /// What it does after `overrides`, if it is one of the operations that [`Operation`] names.
    pub(crate) fn request(self, overrides: u32) -> Option<Request> {
        let constant = match overrides & OVERRIDE_CONTROL & !(OVERRIDE_LENGTH | OVERRIDE_LENGTH_FIELD) {
            0 => None,
            OVERRIDE_IMMEDIATE => Some((overrides >> 16) as u16),
            _ => return None,
        };
        let count = match overrides & OVERRIDE_LENGTH {
            0 => self.count,
            _ => ((overrides & OVERRIDE_LENGTH_FIELD) >> 8) as u8 + 1,
        };
        Some(match (self.operation, count, constant) {
            (Operation::READ32, _, None) => Request::Read { bytes: 4 * count, order: ByteOrder::Big },
            (Operation::READ32_SWAP, _, None) => Request::Read { bytes: 4 * count, order: ByteOrder::Little },
            (Operation::READ8, _, None) => Request::Read { bytes: count, order: ByteOrder::Big },
            (Operation::WRITE32, _, None) => Request::Write { bytes: 4 * count, order: ByteOrder::Big },
            (Operation::WRITE32_SWAP, _, None) => {
                Request::Write { bytes: 4 * count, order: ByteOrder::Little }
            }
            (Operation::WRITE8, _, None) => Request::Write { bytes: count, order: ByteOrder::Big },
            (Operation::WRITE8_SWAP, _, None) => Request::Write { bytes: count, order: ByteOrder::Little },
            // In an addition the length field is not a count: bit 2 selects 64 bits, and bit 3 the constant.
            (Operation::ADD, 1, None) | (Operation::ADD_IMM, 9, Some(_)) => {
                Request::Add { bytes: 4, constant }
            }
            (Operation::ADD, 5, None) | (Operation::ADD_IMM, 13, Some(_)) => {
                Request::Add { bytes: 8, constant }
            }
            _ => return None,
        })
    }
}
