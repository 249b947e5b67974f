//! Commands: requests to memory, which complete later and move data through transfer registers.

use super::Operand;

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
