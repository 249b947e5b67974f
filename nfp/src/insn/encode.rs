//! From a [`Form`] to its word.
//!
//! Several words can have one meaning. Where there is a choice this makes the Linux driver's, since
//! those words are known to run: operands are swapped only when their banks demand it, and ignored
//! fields are zero.

use std::ops::RangeInclusive;

use super::layout::{
    self, Field, Format, alu, branch, command, context_swap, csr, immed, load_field, multiply, restricted,
    shift, unrestricted,
};
use super::operand::FieldKind::{self, Restricted, Unrestricted};
use super::{
    Address, AluOp, Amount, Bank, Command, CommandAddress, Completion, Condition, Csr, Dest, Form, Gpr,
    ImmedKind, LmIndex, Operand, Shift, StateTest, Wake,
};

/// Why the hardware has no such instruction.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum EncodeError {
    /// The two sources come from one bank, or are of one kind.
    #[error("one instruction cannot read both {0} and {1}")]
    Pair(Operand, Operand),
    /// The instruction's operand fields cannot name this.
    #[error("this instruction cannot take {0} as an operand")]
    Operand(Operand),
    /// A number does not fit its field.
    #[error("the {what} is {value}, but must be from {} to {}", .allowed.start(), .allowed.end())]
    Range {
        /// Which number.
        what: &'static str,
        /// Its value.
        value: u16,
        /// The values that fit.
        allowed: RangeInclusive<u16>,
    },
    /// The instruction does not have this option.
    #[error("this instruction cannot have {0}")]
    Option(&'static str),
}

type Encoded = Result<u64, EncodeError>;

pub(super) fn encode(form: Form) -> Encoded {
    let word = match form {
        Form::Alu { dest, left, op, right } => encode_alu(dest, left, op, right)?,
        Form::AluShift { dest, left, op, right, shift } => {
            shifter(dest, left, op as u8, right)? | shift_fields(shift)?
        }
        Form::DoubleShift { dest, high, low, amount } => {
            shifter(dest, high, 0, low)? | right_shift_fields(shift::KIND_DOUBLE, amount)?
        }
        Form::ArithmeticShift { dest, source, amount } => {
            shifter(dest, source.filler(), shift::OP_ASR, source)?
                | right_shift_fields(shift::KIND_RIGHT, amount)?
        }
        Form::ByteAlign { dest, source, big_endian: true } => {
            shifter(dest, source.filler(), shift::OP_BYTE_ALIGN, source)? | shift::KIND.put(shift::KIND_RIGHT)
        }
        Form::ByteAlign { dest, source, big_endian: false } => {
            shifter(dest, source, shift::OP_BYTE_ALIGN, right_filler(source))?
                | shift::KIND.put(shift::KIND_LEFT)
        }
        Form::Immed { dest, value, kind } => encode_immed(dest, value, kind)?,
        Form::LoadField { dest, bytes, source, shift, clear, load_cc } => {
            Format::LoadField.base()
                | swappable(Restricted, dest.operand(), source)?
                | dest_options(dest)
                | shift_fields(shift)?
                | load_field::BYTES.put(within("byte mask", bytes, 0..=15)?)
                | load_field::CLEAR.put(clear)
                | load_field::LOAD_CC.put(load_cc)
        }
        Form::MulStart { left, right } => Format::Multiply.base() | swappable(Unrestricted, left, right)?,
        Form::MulStep { left, right, width, step } => {
            Format::Multiply.base()
                | swappable(Unrestricted, left, right)?
                | multiply::WIDTH.put(width as u8)
                | multiply::STEP.put(within("step", step, 1..=width.steps().into())? - 1)
        }
        Form::MulResult { dest, width, high } => {
            Format::Multiply.base()
                | dest_fields(dest, Unrestricted, unrestricted::A, multiply::DEST_BANK)?
                | multiply::WIDTH.put(width as u8)
                | multiply::STEP.put(if high { multiply::STEP_LAST2 } else { multiply::STEP_LAST })
        }
        Form::CsrRead { csr } => csr_fields(csr)?,
        Form::CsrWrite { csr, source } => {
            let beside = if source.reg().is_some() { Operand::Imm(0) } else { source };
            csr_fields(csr)? | csr::WRITE.put(true) | place(Unrestricted, source, beside)?.bits
        }
        Form::Branch { condition, target, .. } => {
            let stage = u8::from(condition != Condition::Always);
            encode_branch(condition as u8, stage, branch::FLAGS_SELECTOR, target)?
        }
        Form::BranchState { test, selector, target, .. } => {
            let stage = if matches!(test, StateTest::Context | StateTest::OtherContext) { 0 } else { 2 };
            encode_branch(test as u8, stage, selector, target)?
        }
        Form::BranchBit { source, bit, set, target, .. } => {
            let rotation = (within("bit number", bit, 0..=31)? as u8 + 1) % 32;
            Format::BranchBit.base()
                | place(Restricted, source.into(), Operand::Imm(rotation))?.bits
                | branch::BIT_SET.put(set)
                | target_fields(target)?
        }
        Form::BranchByte { source, byte, value, equal, target, .. } => {
            // The vendor's assembler has the register in field B unless its bank forbids that.
            Format::BranchByte.base()
                | place(Restricted, Operand::Imm(value), source.into())?.bits
                | branch::BYTE.put(within("byte number", byte, 0..=3)?)
                | branch::BYTE_EQUAL.put(equal)
                | target_fields(target)?
        }
        Form::Jump { source, base, .. } => {
            let [high, low] = within("target", base.0, 0..=Address::LIMIT - 1)?.to_be_bytes();
            Format::Jump.base()
                | place(Unrestricted, source.into(), Operand::Imm(low))?.bits
                | branch::JUMP_BASE_HIGH.put(high)
        }
        Form::ContextSwap { wake, resume, .. } => encode_context_swap(wake, resume)?,
        Form::Command(command) => encode_command(command)?,
    };
    let defer = within("defer count", form.defer(), 0..=form.max_defer().into())?;
    Ok(word | if let Form::Command(_) = form { command::SYNC } else { branch::DEFER }.put(defer))
}

fn within(
    what: &'static str,
    value: impl Into<u16>,
    allowed: RangeInclusive<u16>,
) -> Result<u16, EncodeError> {
    let value = value.into();
    if allowed.contains(&value) { Ok(value) } else { Err(EncodeError::Range { what, value, allowed }) }
}

/// The ignored right operand beside `left`.
pub(crate) fn right_filler(left: Operand) -> Operand {
    Gpr::new(left.bank().map_or(Bank::B, Bank::other), 0).into()
}

fn uses_upper_lm(operand: Operand) -> bool {
    operand.reg().and_then(|reg| reg.lm_index()).is_some_and(|index| index >= LmIndex::I2)
}

/// Two operands in the A and B fields.
struct Placed {
    bits: u64,
    /// Whether the left operand is in the B field.
    swapped: bool,
}

fn place(kind: FieldKind, left: Operand, right: Operand) -> Result<Placed, EncodeError> {
    let swapped = left.bank() == Some(Bank::B) || right.bank() == Some(Bank::A);
    let (a, b) = if swapped { (right, left) } else { (left, right) };
    let (a_field, b_field) = (kind.encode(a)?, kind.encode(b)?);
    let fields = match kind {
        Unrestricted => unrestricted::A.put(a_field) | unrestricted::B.put(b_field),
        Restricted => {
            let top_bit = [a, b].iter().any(|operand| matches!(operand, Operand::Imm(0x80..)));
            restricted::A.put(a_field)
                | restricted::B.put(b_field)
                | restricted::IMMEDIATE_TOP_BIT.put(top_bit)
        }
    };
    Ok(Placed { bits: fields | layout::SOURCE_UPPER_LM.put(uses_upper_lm(a) || uses_upper_lm(b)), swapped })
}

fn place_pair(kind: FieldKind, left: Operand, right: Operand) -> Result<Placed, EncodeError> {
    if !left.pairs_with(right) {
        return Err(EncodeError::Pair(left, right));
    }
    place(kind, left, right)
}

/// Two sources in a format that has a swap bit.
fn swappable(kind: FieldKind, left: Operand, right: Operand) -> Encoded {
    let Placed { bits, swapped } = place_pair(kind, left, right)?;
    Ok(bits | if kind == Restricted { restricted::SWAP } else { unrestricted::SWAP }.put(swapped))
}

fn dest_options(dest: Dest) -> u64 {
    layout::WRITE_BOTH.put(matches!(dest, Dest::Both(_)))
        | layout::DEST_UPPER_LM.put(uses_upper_lm(dest.operand()))
}

fn dest_fields(dest: Dest, kind: FieldKind, field: Field, bank: Field) -> Encoded {
    let operand = dest.operand();
    Ok(field.put(kind.encode(operand)?) | bank.put(operand.bank() == Some(Bank::B)) | dest_options(dest))
}

fn encode_alu(dest: Dest, left: Operand, op: AluOp, right: Operand) -> Encoded {
    let sources = match (left, right) {
        // The vendor's assembler fills an ignored operand with a constant, whatever the other is.
        (Operand::Imm(_), Operand::Imm(_)) if op.ignores_left() => place(Unrestricted, left, right)?.bits,
        _ => swappable(Unrestricted, left, right)?,
    };
    Ok(Format::Alu.base()
        | sources
        | dest_fields(dest, Unrestricted, unrestricted::DEST, alu::DEST_BANK)?
        | alu::OP.put(op as u8))
}

fn shifter(dest: Dest, left: Operand, op: u8, right: Operand) -> Encoded {
    Ok(Format::AluShift.base()
        | swappable(Restricted, left, right)?
        | dest_fields(dest, Restricted, restricted::DEST, alu::DEST_BANK)?
        | shift::OP.put(op))
}

/// An amount field of 0 means "indirect", so these shifts cannot be by 0.
fn right_shift_fields(kind: u8, amount: Amount) -> Encoded {
    let field = match amount {
        Amount::By(bits) => within("shift", bits, 1..=31)?,
        Amount::Indirect => 0,
    };
    Ok(shift::KIND.put(kind) | shift::AMOUNT.put(field))
}

fn shift_fields(shift: Shift) -> Encoded {
    let (kind, field) = match shift {
        Shift::Left(Amount::By(0)) | Shift::Right(Amount::By(0)) => (shift::KIND_ROTATE, 0),
        Shift::RotateRight(bits) => (shift::KIND_ROTATE, within("shift", bits, 0..=31)?),
        Shift::Right(Amount::By(bits)) => (shift::KIND_RIGHT, within("shift", bits, 0..=31)?),
        Shift::Left(Amount::By(bits)) => (shift::KIND_LEFT, 32 - within("shift", bits, 0..=31)?),
        Shift::Right(Amount::Indirect) => (shift::KIND_RIGHT, 0),
        Shift::Left(Amount::Indirect) => (shift::KIND_LEFT, 0),
    };
    Ok(shift::KIND.put(kind) | shift::AMOUNT.put(field))
}

fn encode_immed(dest: Dest, value: u16, kind: ImmedKind) -> Encoded {
    let [high, low] = value.to_be_bytes();
    let kind_fields = match kind {
        ImmedKind::Load { byte_shift, invert } => {
            immed::SHIFT.put(within("byte shift", byte_shift, 0..=2)?) | immed::INVERT.put(invert)
        }
        ImmedKind::Half(half) => {
            immed::HALF_FORM.put(true) | immed::SHIFT.put(2 * within("half", half, 0..=1)?)
        }
        ImmedKind::Byte(byte) => {
            within("value", value, 0..=0xff)?;
            immed::BYTE_FORM.put(true) | immed::SHIFT.put(within("byte number", byte, 0..=3)?)
        }
    };
    Ok(Format::Immed.base()
        | place(Unrestricted, dest.operand(), Operand::Imm(low))?.bits
        | dest_options(dest)
        | immed::HIGH_BYTE.put(high)
        | kind_fields)
}

fn csr_fields(csr: Csr) -> Encoded {
    if !csr.0.is_multiple_of(4) {
        return Err(EncodeError::Option("a CSR address that is not a multiple of 4"));
    }
    let address = within("CSR address", csr.0, 0..=csr::WORD_ADDRESS.max() * 4)?;
    Ok(Format::Csr.base() | csr::WORD_ADDRESS.put(address / 4))
}

fn target_fields(target: Address) -> Encoded {
    let target = within("target", target.0, 0..=Address::LIMIT - 1)?;
    Ok(branch::TARGET_LOW.put(target) | branch::TARGET_HIGH.put(target >> 13))
}

fn encode_branch(condition: u8, stage: u8, selector: u8, target: Address) -> Encoded {
    Ok(Format::Branch.base()
        | branch::CONDITION.put(condition)
        | branch::STAGE.put(stage)
        | branch::SELECTOR.put(within("selector", selector, 0..=15)?)
        | target_fields(target)?)
}

fn encode_context_swap(wake: Wake, resume: Option<Address>) -> Encoded {
    let wake_fields = match wake {
        Wake::All(signals) | Wake::Any(signals) if signals == 0 || signals & 1 != 0 => {
            return Err(EncodeError::Option("signals other than 1 to 15"));
        }
        Wake::All(signals) => context_swap::SIGNALS.put(signals),
        Wake::Any(signals) => context_swap::SIGNALS.put(signals) | context_swap::ANY.put(true),
        Wake::Voluntary => context_swap::SIGNALS.put(1u8),
        // The vendor's assembler sets this bit. All of no signals might count as having arrived.
        Wake::Kill => context_swap::ANY.put(true),
        Wake::Breakpoint => context_swap::BREAKPOINT.put(true),
        Wake::Preset => context_swap::NO_LOAD.put(true),
    };
    Ok(Format::ContextSwap.base()
        | wake_fields
        | context_swap::RESUME.put(resume.is_some())
        | target_fields(resume.unwrap_or_default())?)
}

fn encode_command(request: Command) -> Encoded {
    // The bits that would extend these operands have other uses in a command.
    let out_of_reach = |&operand: &Operand| matches!(operand, Operand::Imm(0x80..)) || uses_upper_lm(operand);
    if let Some(operand) = request.address.operands().into_iter().find(out_of_reach) {
        return Err(EncodeError::Operand(operand));
    }
    let (operands, mode) = match request.address {
        CommandAddress::Sum(first, second) => (place_pair(Restricted, first, second)?, command::MODE_SUM),
        CommandAddress::Wide { high, low } => {
            let placed = place_pair(Restricted, low, high)?;
            let mode = if placed.swapped { command::MODE_HIGH_IN_A } else { command::MODE_HIGH_IN_B };
            (placed, mode)
        }
    };
    let signal = request.completion.signal().map(|signal| within("signal", signal, 1..=15)).transpose()?;
    let swaps = matches!(request.completion, Completion::Wait { .. });
    let xfer = within("transfer register", request.xfer, 0..=63)?;
    Ok(operands.bits
        | command::MODE.put(mode)
        | command::ACTION.put(request.operation.action)
        | command::TOKEN.put(request.operation.token)
        | command::XFER_LOW.put(xfer)
        | command::XFER_HIGH.put(xfer >> 5)
        | command::LENGTH.put(within("count", request.count, 1..=8)? - 1)
        | command::INDIRECT_REF.put(request.indirect_ref)
        | command::SIGNAL.put(signal.unwrap_or(0))
        | command::SYNC.put(if swaps { 0 } else { command::SYNC_NO_SWAP }))
}
