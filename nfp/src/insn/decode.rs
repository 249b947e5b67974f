//! From a word to its [`Form`]. A word whose meaning no source settles has none.

use super::layout::{
    self, Field, Format, alu, branch, command, context_swap, csr, immed, load_field, multiply, restricted,
    shift, unrestricted,
};
use super::operand::FieldContext;
use super::operand::FieldKind::{self, Restricted, Unrestricted};
use super::{
    Address, AluOp, Amount, Bank, Command, CommandAddress, Completion, Condition, Csr, Dest, Form, ImmedKind,
    MulWidth, Operand, Operation, Reg, Shift, ShiftOp, StateTest, Wake,
};

pub(super) fn decode(word: u64) -> Option<Form> {
    let target = Address(branch::target(word));
    let defer = branch::DEFER.byte(word);
    Some(match Format::of(word)? {
        Format::Alu => {
            let (left, right) = sources(word, Unrestricted)?;
            let dest = dest_field(word, Unrestricted, unrestricted::DEST, alu::DEST_BANK)?;
            Form::Alu { dest, left, op: AluOp::from_code(alu::OP.byte(word))?, right }
        }
        Format::AluShift => decode_shifter(word)?,
        Format::LoadField => decode_load_field(word)?,
        Format::Immed => decode_immed(word)?,
        Format::Multiply => decode_multiply(word)?,
        Format::Csr => decode_csr(word)?,
        Format::Branch => {
            let code = branch::CONDITION.byte(word);
            let selector = branch::SELECTOR.byte(word);
            match Condition::from_code(code) {
                Some(condition) => Form::Branch { condition, target, defer },
                None => Form::BranchState { test: StateTest::from_code(code)?, selector, target, defer },
            }
        }
        Format::BranchBit => {
            let (source, rotation) =
                register_and_constant(Extensions::of_source(word).fields(word, Restricted)?)?;
            let bit = rotation.wrapping_sub(1) % 32;
            Form::BranchBit { source, bit, set: branch::BIT_SET.is_set(word), target, defer }
        }
        Format::BranchByte => {
            let (source, value) = register_and_constant(Extensions::of_all(word).fields(word, Restricted)?)?;
            let (byte, equal) = (branch::BYTE.byte(word), branch::BYTE_EQUAL.is_set(word));
            Form::BranchByte { source, byte, value, equal, target, defer }
        }
        Format::Jump => {
            let (source, low) =
                register_and_constant(Extensions::of_source(word).fields(word, Unrestricted)?)?;
            let high = u8::try_from(branch::JUMP_BASE_HIGH.get(word)).ok()?;
            Form::Jump { source, base: Address(u16::from_be_bytes([high, low])), defer }
        }
        Format::ContextSwap => {
            let resume = context_swap::RESUME.is_set(word).then_some(target);
            Form::ContextSwap { wake: decode_wake(word), resume, defer }
        }
        Format::Command => Form::Command(decode_command(word)?),
    })
}

/// The bits outside the A and B fields that a format uses to extend them.
#[derive(Clone, Copy, Default)]
struct Extensions {
    upper_lm: bool,
    immediate_top_bit: bool,
}

impl Extensions {
    fn of_source(word: u64) -> Extensions {
        Extensions { upper_lm: layout::SOURCE_UPPER_LM.is_set(word), immediate_top_bit: false }
    }

    fn of_all(word: u64) -> Extensions {
        Extensions {
            immediate_top_bit: restricted::IMMEDIATE_TOP_BIT.is_set(word),
            ..Extensions::of_source(word)
        }
    }

    fn of_dest(word: u64) -> Extensions {
        Extensions { upper_lm: layout::DEST_UPPER_LM.is_set(word), immediate_top_bit: false }
    }

    fn operand(self, kind: FieldKind, field: u16, bank: Bank) -> Option<Operand> {
        kind.decode(
            field,
            FieldContext { bank, upper_lm: self.upper_lm, immediate_top_bit: self.immediate_top_bit },
        )
    }

    /// The operands in the A and B fields.
    fn fields(self, word: u64, kind: FieldKind) -> Option<(Operand, Operand)> {
        let (a, b) = if kind == Restricted {
            (restricted::A, restricted::B)
        } else {
            (unrestricted::A, unrestricted::B)
        };
        Some((self.operand(kind, a.get(word), Bank::A)?, self.operand(kind, b.get(word), Bank::B)?))
    }
}

/// The left and right operands.
fn sources(word: u64, kind: FieldKind) -> Option<(Operand, Operand)> {
    let (a, b) = Extensions::of_all(word).fields(word, kind)?;
    let swap = if kind == Restricted { restricted::SWAP } else { unrestricted::SWAP };
    Some(if swap.is_set(word) { (b, a) } else { (a, b) })
}

fn register_and_constant(fields: (Operand, Operand)) -> Option<(Reg, u8)> {
    match fields {
        (Operand::Reg(reg), Operand::Imm(value)) | (Operand::Imm(value), Operand::Reg(reg)) => {
            Some((reg, value))
        }
        _ => None,
    }
}

fn as_dest(word: u64, operand: Operand) -> Option<Dest> {
    match (operand, layout::WRITE_BOTH.is_set(word)) {
        (Operand::Imm(_), false) => Some(Dest::Discard),
        (Operand::Reg(reg), false) => Some(Dest::Reg(reg)),
        (Operand::Reg(Reg::Gpr(gpr)), true) => Some(Dest::Both(gpr)),
        (_, true) => None,
    }
}

fn dest_field(word: u64, kind: FieldKind, field: Field, bank: Field) -> Option<Dest> {
    let bank = if bank.is_set(word) { Bank::B } else { Bank::A };
    as_dest(word, Extensions::of_dest(word).operand(kind, field.get(word), bank)?)
}

/// The amount of a right shift.
pub(crate) fn decode_amount(word: u64) -> Amount {
    match shift::AMOUNT.byte(word) {
        0 => Amount::Indirect,
        bits => Amount::By(bits),
    }
}

/// The shift, unless it is a double one.
pub(crate) fn decode_shift(word: u64) -> Option<Shift> {
    Some(match (shift::KIND.byte(word), decode_amount(word)) {
        (shift::KIND_ROTATE, _) => Shift::RotateRight(shift::AMOUNT.byte(word)),
        (shift::KIND_RIGHT, amount) => Shift::Right(amount),
        (shift::KIND_LEFT, Amount::By(field)) => Shift::left(32 - field),
        (shift::KIND_LEFT, Amount::Indirect) => Shift::Left(Amount::Indirect),
        _ => return None,
    })
}

fn decode_shifter(word: u64) -> Option<Form> {
    let (left, right) = sources(word, Restricted)?;
    let dest = dest_field(word, Restricted, restricted::DEST, alu::DEST_BANK)?;
    let amount = decode_amount(word);
    Some(match (shift::OP.byte(word), shift::KIND.byte(word)) {
        (0, shift::KIND_DOUBLE) => Form::DoubleShift { dest, high: left, low: right, amount },
        (shift::OP_ASR, shift::KIND_RIGHT) => Form::ArithmeticShift { dest, source: right, amount },
        (shift::OP_BYTE_ALIGN, shift::KIND_RIGHT) => {
            Form::ByteAlign { dest, source: right, big_endian: true }
        }
        (shift::OP_BYTE_ALIGN, shift::KIND_LEFT) => Form::ByteAlign { dest, source: left, big_endian: false },
        (op, _) => {
            Form::AluShift { dest, left, op: ShiftOp::from_code(op)?, right, shift: decode_shift(word)? }
        }
    })
}

fn decode_load_field(word: u64) -> Option<Form> {
    let (dest, source) = sources(word, Restricted)?;
    // The destination is read through one extension bit and written through the other.
    let is_lm = dest.reg().and_then(Reg::lm_index).is_some();
    if is_lm && layout::SOURCE_UPPER_LM.get(word) != layout::DEST_UPPER_LM.get(word) {
        return None;
    }
    Some(Form::LoadField {
        dest: as_dest(word, dest)?,
        bytes: load_field::BYTES.byte(word),
        source,
        shift: decode_shift(word)?,
        clear: load_field::CLEAR.is_set(word),
        load_cc: load_field::LOAD_CC.is_set(word),
    })
}

fn decode_immed(word: u64) -> Option<Form> {
    let ((dest, Operand::Imm(low)) | (Operand::Imm(low), dest)) =
        Extensions::of_dest(word).fields(word, Unrestricted)?
    else {
        return None;
    };
    let (shift, invert) = (immed::SHIFT.byte(word), immed::INVERT.is_set(word));
    let kind = match (immed::BYTE_FORM.is_set(word), immed::HALF_FORM.is_set(word), invert, shift) {
        (false, false, _, _) => ImmedKind::Load { byte_shift: shift, invert },
        (false, true, false, 0 | 2) => ImmedKind::Half(shift / 2),
        (true, false, false, _) => ImmedKind::Byte(shift),
        _ => return None,
    };
    let value = u16::from_be_bytes([immed::HIGH_BYTE.byte(word), low]);
    Some(Form::Immed { dest: as_dest(word, dest)?, value, kind })
}

fn decode_multiply(word: u64) -> Option<Form> {
    let width = MulWidth::from_code(multiply::WIDTH.byte(word));
    let step = multiply::STEP.byte(word);
    if let multiply::STEP_LAST | multiply::STEP_LAST2 = step {
        if unrestricted::SWAP.is_set(word) {
            return None;
        }
        let dest = dest_field(word, Unrestricted, unrestricted::A, multiply::DEST_BANK)?;
        return Some(Form::MulResult { dest, width: width?, high: step == multiply::STEP_LAST2 });
    }
    let (left, right) = sources(word, Unrestricted)?;
    match width {
        Some(width) => Some(Form::MulStep { left, right, width, step: step + 1 }),
        None => (step == 0).then_some(Form::MulStart { left, right }),
    }
}

fn decode_csr(word: u64) -> Option<Form> {
    let csr = Csr(csr::WORD_ADDRESS.get(word) * 4);
    if !csr::WRITE.is_set(word) {
        return Some(Form::CsrRead { csr });
    }
    let source = match Extensions::of_source(word).fields(word, Unrestricted)? {
        (a @ Operand::Imm(_), b) if a == b => a,
        fields => register_and_constant(fields)?.0.into(),
    };
    Some(Form::CsrWrite { csr, source })
}

fn decode_wake(word: u64) -> Wake {
    match context_swap::SIGNALS.get(word) {
        _ if context_swap::BREAKPOINT.is_set(word) => Wake::Breakpoint,
        _ if context_swap::NO_LOAD.is_set(word) => Wake::Preset,
        0 => Wake::Kill,
        1 => Wake::Voluntary,
        signals if context_swap::ANY.is_set(word) => Wake::Any(signals),
        signals => Wake::All(signals),
    }
}

fn decode_command(word: u64) -> Option<Command> {
    let (a, b) = Extensions::default().fields(word, Restricted)?;
    let address = match command::MODE.byte(word) {
        command::MODE_HIGH_IN_A => CommandAddress::Wide { high: a, low: b },
        command::MODE_HIGH_IN_B => CommandAddress::Wide { high: b, low: a },
        command::MODE_SUM => CommandAddress::Sum(a, b),
        _ => return None,
    };
    let completion = match (command::SYNC.byte(word), command::SIGNAL.byte(word)) {
        (command::SYNC_NO_SWAP, 0) => Completion::Unsignalled,
        (command::SYNC_NO_SWAP, signal) => Completion::Signal(signal),
        (defer, signal) => Completion::Wait { signal, defer },
    };
    Some(Command {
        operation: Operation { action: command::ACTION.byte(word), token: command::TOKEN.byte(word) },
        xfer: command::xfer(word),
        address,
        count: command::LENGTH.byte(word) + 1,
        indirect_ref: command::INDIRECT_REF.is_set(word),
        completion,
    })
}
