//! Registers and operands, and how they fit the two kinds of operand field.
//!
//! A field does not name its bank (its position in the word does) nor the upper bit of a local-memory
//! index (one bit serves all sources). [`FieldContext`] carries those.

use std::fmt;

use super::EncodeError;

/// One of the two banks of general-purpose registers. An instruction reads at most one register of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Bank {
    /// The bank that the A field reads.
    A,
    /// The bank that the B field reads.
    B,
}

impl Bank {
    /// The opposite bank.
    #[must_use]
    pub const fn other(self) -> Bank {
        match self {
            Bank::A => Bank::B,
            Bank::B => Bank::A,
        }
    }
}

impl fmt::Display for Bank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Bank::A { "A" } else { "B" })
    }
}

/// A general-purpose register of the running context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Gpr {
    /// Its bank.
    pub bank: Bank,
    /// Its number in the bank, below [`Gpr::PER_BANK`].
    pub number: u8,
}

impl Gpr {
    /// Registers in one bank of one context.
    pub const PER_BANK: u8 = 32;

    /// Register `number` of `bank`.
    pub const fn new(bank: Bank, number: u8) -> Gpr {
        Gpr { bank, number }
    }

    /// Register `number` of bank A.
    pub const fn a(number: u8) -> Gpr {
        Gpr::new(Bank::A, number)
    }

    /// Register `number` of bank B.
    pub const fn b(number: u8) -> Gpr {
        Gpr::new(Bank::B, number)
    }

    /// The register with the same number in the opposite bank.
    #[must_use]
    pub const fn twin(self) -> Gpr {
        Gpr::new(self.bank.other(), self.number)
    }
}

impl fmt::Display for Gpr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "gpr{}_{}", self.bank, self.number)
    }
}

/// One of the four index registers through which local memory is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum LmIndex {
    I0,
    I1,
    I2,
    I3,
}

impl LmIndex {
    /// The indexes in order.
    pub const ALL: [LmIndex; 4] = [LmIndex::I0, LmIndex::I1, LmIndex::I2, LmIndex::I3];

    /// Its number, from 0 to 3.
    pub const fn number(self) -> usize {
        self as usize
    }
}

/// How an index moves after an access.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum PostModify {
    /// Up one word.
    Increment,
    /// Down one word.
    Decrement,
}

impl fmt::Display for PostModify {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == PostModify::Increment { "++" } else { "--" })
    }
}

/// Anything that an instruction can read or write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Reg {
    /// A register of the running context.
    Gpr(Gpr),
    /// One of the 128 registers of a bank, whichever context it belongs to.
    AbsoluteGpr(Bank, u8),
    /// A transfer register, below 64. As a source it is the *read* register of that number, as a
    /// destination the *write* register: two different stores.
    Xfer(u8),
    /// The transfer register that CSR `XferIndex` selects.
    XferIndexed(Option<PostModify>),
    /// The local-memory word at an index ORed with a word offset. The offset is below 16 in `alu`,
    /// `immed`, `mul_step`, `rtn` and `local_csr_wr`, and below 8 elsewhere.
    Lm(LmIndex, u8),
    /// The local-memory word at an index, which then moves.
    LmStepping(LmIndex, PostModify),
    /// A next-neighbour register, below 32.
    Neighbour(u8),
    /// The next-neighbour ring.
    NeighbourRing {
        /// Whether the ring advances.
        increment: bool,
    },
}

impl Reg {
    /// The bank, if this is a general-purpose register.
    pub fn bank(self) -> Option<Bank> {
        match self {
            Reg::Gpr(Gpr { bank, .. }) | Reg::AbsoluteGpr(bank, _) => Some(bank),
            _ => None,
        }
    }

    /// The index, if this is a word of local memory.
    pub fn lm_index(self) -> Option<LmIndex> {
        match self {
            Reg::Lm(index, _) | Reg::LmStepping(index, _) => Some(index),
            _ => None,
        }
    }
}

impl fmt::Display for Reg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Reg::Gpr(gpr) => gpr.fmt(f),
            Reg::AbsoluteGpr(bank, number) => write!(f, "@gpr{bank}_{number}"),
            Reg::Xfer(number) => write!(f, "$xfer_{number}"),
            Reg::XferIndexed(None) => f.write_str("*$index"),
            Reg::XferIndexed(Some(step)) => write!(f, "*$index{step}"),
            Reg::Lm(index, 0) => write!(f, "*l$index{}", index.number()),
            Reg::Lm(index, offset) => write!(f, "*l$index{}[{offset}]", index.number()),
            Reg::LmStepping(index, step) => write!(f, "*l$index{}{step}", index.number()),
            Reg::Neighbour(number) => write!(f, "n$reg_{number}"),
            Reg::NeighbourRing { increment: false } => f.write_str("*n$index"),
            Reg::NeighbourRing { increment: true } => f.write_str("*n$index++"),
        }
    }
}

/// A source operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Operand {
    /// A register.
    Reg(Reg),
    /// A zero-extended constant. Commands stop at 127.
    Imm(u8),
}

/// The paths into the ALU. Each delivers one operand a cycle.
#[derive(PartialEq)]
enum Port {
    Bank(Bank),
    Transfer,
    LocalMemory,
    Neighbour,
    Immediate,
}

impl Operand {
    /// The register, unless this is a constant.
    pub fn reg(self) -> Option<Reg> {
        match self {
            Operand::Reg(reg) => Some(reg),
            Operand::Imm(_) => None,
        }
    }

    /// The bank, if this is a general-purpose register.
    pub fn bank(self) -> Option<Bank> {
        self.reg().and_then(Reg::bank)
    }

    /// Whether one instruction can read both this and `other`.
    pub fn pairs_with(self, other: Operand) -> bool {
        self.port() != other.port()
    }

    /// What stands for an ignored operand (`--`) beside this one: register 0 of a free bank, which
    /// encodes as a field of zeroes.
    #[must_use]
    pub fn filler(self) -> Operand {
        Gpr::new(self.bank().map_or(Bank::A, Bank::other), 0).into()
    }

    fn port(self) -> Port {
        match self {
            Operand::Imm(_) => Port::Immediate,
            Operand::Reg(Reg::Gpr(Gpr { bank, .. }) | Reg::AbsoluteGpr(bank, _)) => Port::Bank(bank),
            Operand::Reg(Reg::Xfer(_) | Reg::XferIndexed(_)) => Port::Transfer,
            Operand::Reg(Reg::Lm(..) | Reg::LmStepping(..)) => Port::LocalMemory,
            Operand::Reg(Reg::Neighbour(_) | Reg::NeighbourRing { .. }) => Port::Neighbour,
        }
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Operand::Reg(reg) => reg.fmt(f),
            Operand::Imm(value) => write!(f, "{value:#x}"),
        }
    }
}

/// Where a result goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dest {
    /// Nowhere (`--`). The flags and the previous-result latch are still set.
    Discard,
    /// One register.
    Reg(Reg),
    /// This register and its twin in the other bank (`gpr_wrboth`). An instruction that merges into
    /// its destination reads the copy named here.
    Both(Gpr),
}

impl Dest {
    /// The register that the instruction names.
    pub fn reg(self) -> Option<Reg> {
        match self {
            Dest::Discard => None,
            Dest::Reg(reg) => Some(reg),
            Dest::Both(gpr) => Some(Reg::Gpr(gpr)),
        }
    }

    /// Every register written.
    pub fn written(self) -> impl Iterator<Item = Reg> {
        let twin = if let Dest::Both(gpr) = self { Some(Reg::Gpr(gpr.twin())) } else { None };
        self.reg().into_iter().chain(twin)
    }

    /// The operand that stands in the destination's field.
    pub(crate) fn operand(self) -> Operand {
        self.reg().map_or(Operand::Imm(0), Operand::Reg)
    }
}

impl fmt::Display for Dest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.reg() {
            Some(reg) => reg.fmt(f),
            None => f.write_str("--"),
        }
    }
}

impl From<Gpr> for Reg {
    fn from(gpr: Gpr) -> Reg {
        Reg::Gpr(gpr)
    }
}

impl<R: Into<Reg>> From<R> for Operand {
    fn from(reg: R) -> Operand {
        Operand::Reg(reg.into())
    }
}

impl<R: Into<Reg>> From<R> for Dest {
    fn from(reg: R) -> Dest {
        Dest::Reg(reg.into())
    }
}

/// The two kinds of operand field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FieldKind {
    /// Ten bits: every operand.
    Unrestricted,
    /// Eight bits: no absolute or neighbour registers, half the local-memory window, no post-modify
    /// of local memory, and seven bits of a constant.
    Restricted,
}

/// The bits outside an operand field that complete its meaning.
#[derive(Clone, Copy)]
pub(crate) struct FieldContext {
    pub(crate) bank: Bank,
    /// Local-memory indexes 2 and 3 rather than 0 and 1.
    pub(crate) upper_lm: bool,
    /// Bit 7 of a restricted constant.
    pub(crate) immediate_top_bit: bool,
}

impl FieldContext {
    fn lm_index(self, low_bit: u16) -> LmIndex {
        LmIndex::ALL[usize::from(low_bit & 1) + 2 * usize::from(self.upper_lm)]
    }
}

impl FieldKind {
    pub(crate) fn encode(self, operand: Operand) -> Result<u16, EncodeError> {
        let field = match self {
            FieldKind::Unrestricted => encode_unrestricted(operand),
            FieldKind::Restricted => encode_restricted(operand),
        };
        field.ok_or(EncodeError::Operand(operand))
    }

    pub(crate) fn decode(self, field: u16, context: FieldContext) -> Option<Operand> {
        match self {
            FieldKind::Unrestricted => decode_unrestricted(field, context),
            FieldKind::Restricted => decode_restricted(field, context),
        }
    }
}

fn lm_low_bit(index: LmIndex) -> u16 {
    index as u16 & 1
}

fn xfer_bits(number: u8) -> u16 {
    u16::from(number & 0x1f) | u16::from(number & 0x20) << 1
}

fn xfer_number(field: u16) -> u8 {
    (field & 0x1f | field >> 1 & 0x20) as u8
}

fn xfer_step_bits(step: Option<PostModify>) -> u16 {
    step.map_or(0, |step| 2 + 2 * step as u16)
}

fn xfer_indexed(field: u16) -> Reg {
    Reg::XferIndexed(match field & 6 {
        0 => None,
        2 => Some(PostModify::Increment),
        _ => Some(PostModify::Decrement),
    })
}

fn encode_unrestricted(operand: Operand) -> Option<u16> {
    Some(match operand {
        Operand::Imm(value) => 0x300 | u16::from(value),
        Operand::Reg(reg) => match reg {
            Reg::Gpr(Gpr { number: number @ 0..32, .. }) => number.into(),
            Reg::AbsoluteGpr(_, number @ 0..128) => 0x080 | u16::from(number),
            Reg::XferIndexed(step) => 0x100 | xfer_step_bits(step),
            Reg::Xfer(number @ 0..64) => 0x180 | xfer_bits(number),
            Reg::Lm(index, offset @ 0..16) => 0x200 | lm_low_bit(index) << 5 | u16::from(offset),
            Reg::LmStepping(index, step) => 0x210 | lm_low_bit(index) << 5 | step as u16,
            Reg::NeighbourRing { increment } => 0x241 | u16::from(increment) << 1,
            Reg::Neighbour(number @ 0..32) => 0x280 | u16::from(number),
            _ => return None,
        },
    })
}

fn decode_unrestricted(field: u16, context: FieldContext) -> Option<Operand> {
    let low = field as u8;
    Some(Operand::Reg(match field {
        0x000..0x020 => Gpr::new(context.bank, low).into(),
        0x080..0x100 => Reg::AbsoluteGpr(context.bank, low & 0x7f),
        0x100 | 0x102 | 0x104 => xfer_indexed(field),
        0x180..0x1a0 | 0x1c0..0x1e0 => Reg::Xfer(xfer_number(field)),
        0x200..0x210 | 0x220..0x230 => Reg::Lm(context.lm_index(field >> 5), low & 0xf),
        0x210 | 0x230 => Reg::LmStepping(context.lm_index(field >> 5), PostModify::Increment),
        0x211 | 0x231 => Reg::LmStepping(context.lm_index(field >> 5), PostModify::Decrement),
        0x241 | 0x243 => Reg::NeighbourRing { increment: field & 2 != 0 },
        0x280..0x2a0 => Reg::Neighbour(low & 0x1f),
        0x300.. => return Some(Operand::Imm(low)),
        _ => return None,
    }))
}

fn encode_restricted(operand: Operand) -> Option<u16> {
    Some(match operand {
        Operand::Imm(value) => u16::from(0x20 | value & 0x1f | (value & 0x60) << 1),
        Operand::Reg(reg) => match reg {
            Reg::Gpr(Gpr { number: number @ 0..32, .. }) => number.into(),
            Reg::XferIndexed(step) => 0x40 | xfer_step_bits(step),
            Reg::NeighbourRing { increment } => 0x41 | u16::from(increment) << 1,
            Reg::Lm(index, offset @ 0..8) => 0x50 | lm_low_bit(index) << 3 | u16::from(offset),
            Reg::Xfer(number @ 0..64) => 0x80 | xfer_bits(number),
            _ => return None,
        },
    })
}

fn decode_restricted(field: u16, context: FieldContext) -> Option<Operand> {
    let low = field as u8;
    if low & 0x20 != 0 {
        return Some(Operand::Imm(low & 0x1f | low >> 1 & 0x60 | u8::from(context.immediate_top_bit) << 7));
    }
    Some(Operand::Reg(match low {
        0x00..0x20 => Gpr::new(context.bank, low).into(),
        0x40 | 0x42 | 0x44 => xfer_indexed(field),
        0x41 | 0x43 => Reg::NeighbourRing { increment: low & 2 != 0 },
        0x50..0x60 => Reg::Lm(context.lm_index(field >> 3), low & 7),
        0x80.. => Reg::Xfer(xfer_number(field)),
        _ => return None,
    }))
}
