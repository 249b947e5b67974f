//! One microengine instruction.
//!
//! A [`Form`] says what an instruction means, in terms of left and right operands. An [`Insn`] is a
//! form together with a word that encodes it, so an instruction that the hardware lacks, such as one
//! with two operands from one bank, cannot be built.

mod command;
pub(crate) mod decode;
pub(crate) mod encode;
mod form;
pub(crate) mod layout;
pub(crate) mod operand;

pub(crate) use command::{ByteOrder, Request};
pub use command::{Command, CommandAddress, Completion, Operation, add_imm_override, count_override};
pub use encode::EncodeError;
pub use form::{
    Address, AluOp, Amount, Condition, Csr, Form, ImmedKind, MulWidth, Shift, ShiftOp, StateTest, Wake,
};
use layout::Format;
pub use operand::{Bank, Dest, Gpr, LmIndex, Operand, PostModify, Reg};

/// An instruction that the hardware has.
///
/// ```
/// use xdpfit_nfp::{AluOp, Gpr, Insn};
///
/// assert!(Insn::alu(Gpr::a(0), Gpr::b(1), AluOp::Sub, Gpr::a(2)).is_ok());
/// assert!(Insn::alu(Gpr::a(0), Gpr::a(1), AluOp::Sub, Gpr::a(2)).is_err());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Insn {
    form: Form,
    word: u64,
}

type Built = Result<Insn, EncodeError>;

impl Insn {
    /// Does nothing for one cycle, and keeps the flags.
    pub const NOP: Insn = Insn {
        form: Form::Immed { dest: Dest::Discard, value: 0, kind: ImmedKind::PLAIN },
        word: 0x00f0_000c_0300,
    };

    /// The instruction with this meaning.
    pub fn new(form: Form) -> Built {
        Ok(Insn { form, word: encode::encode(form)? })
    }

    /// The instruction in the low 45 bits of `word`, unless its meaning is undefined or unsettled.
    pub fn decode(word: u64) -> Option<Insn> {
        let word = word & layout::INSTRUCTION_MASK;
        let form = decode::decode(word)?;
        encode::encode(form).ok().map(|_| Insn { form, word })
    }

    /// The 45-bit word, without the error-correcting code.
    pub fn encode(self) -> u64 {
        self.word
    }

    /// [`Self::form`] without a copy, for the simulator's inner loop.
    pub(crate) fn as_form(&self) -> &Form {
        &self.form
    }

    /// What it means.
    pub fn form(self) -> Form {
        self.form
    }

    /// `alu[dest, left, op, right]`
    pub fn alu(
        dest: impl Into<Dest>,
        left: impl Into<Operand>,
        op: AluOp,
        right: impl Into<Operand>,
    ) -> Built {
        Insn::new(Form::Alu { dest: dest.into(), left: left.into(), op, right: right.into() })
    }

    /// `alu[dest, --, B, source]`
    pub fn mov(dest: impl Into<Dest>, source: impl Into<Operand>) -> Built {
        let source = source.into();
        Insn::alu(dest, source.filler(), AluOp::B, source)
    }

    /// `alu_shf[dest, left, op, right, shift]`
    pub fn alu_shf(
        dest: impl Into<Dest>,
        left: impl Into<Operand>,
        op: ShiftOp,
        right: impl Into<Operand>,
        shift: Shift,
    ) -> Built {
        Insn::new(Form::AluShift { dest: dest.into(), left: left.into(), op, right: right.into(), shift })
    }

    /// `alu_shf[dest, --, B, source, shift]`
    pub fn shift(dest: impl Into<Dest>, source: impl Into<Operand>, shift: Shift) -> Built {
        let source = source.into();
        Insn::alu_shf(dest, source.filler(), ShiftOp::B, source, shift)
    }

    /// The `immed` that loads `constant` by itself, if one can.
    pub fn immed(dest: impl Into<Dest>, constant: u32) -> Option<Built> {
        let (value, kind) = ImmedKind::loading(constant)?;
        Some(Insn::new(Form::Immed { dest: dest.into(), value, kind }))
    }

    /// `br` or a branch on flags, with no defer slots.
    pub fn branch(condition: Condition, target: Address) -> Built {
        Insn::new(Form::Branch { condition, target, defer: 0 })
    }

    /// The same instruction, leaving the flags alone. For the ALU, the shifter and the multiplier.
    pub fn with_no_cc(self) -> Built {
        self.with_bit(self.has_no_cc_bit(), layout::NO_CC, "no_cc")
    }

    /// Whether it carries `no_cc`.
    pub fn no_cc(self) -> bool {
        self.has_no_cc_bit() && layout::NO_CC.is_set(self.word)
    }

    /// The same instruction, writing its result only if CSR `IndPredCC`'s condition holds.
    pub(crate) fn with_predicate_cc(self) -> Built {
        self.with_bit(self.has_predicate_cc_bit(), layout::PREDICATE_CC, "predicate_cc")
    }

    pub(crate) fn predicate_cc(self) -> bool {
        self.has_predicate_cc_bit() && layout::PREDICATE_CC.is_set(self.word)
    }

    /// The same branch or waiting command with `count` defer slots.
    pub fn with_defer(self, count: u8) -> Built {
        let mut form = self.form;
        *form.defer_mut().ok_or(EncodeError::Option("defer slots"))? = count;
        Insn::new(form)
    }

    /// The same branch going to `target`.
    pub fn with_target(self, target: Address) -> Built {
        let mut form = self.form;
        *form.target_mut().ok_or(EncodeError::Option("a target"))? = target;
        Insn::new(form)
    }

    /// Whether it is a branch that is decided at another stage of the pipeline than is known to be safe.
    pub(crate) fn has_unusual_stage(self) -> bool {
        let stage = |word| layout::branch::STAGE.get(word);
        matches!(self.form, Form::Branch { .. })
            && Insn::new(self.form).is_ok_and(|usual| stage(usual.word) != stage(self.word))
    }

    fn has_no_cc_bit(self) -> bool {
        matches!(Format::of(self.word), Some(Format::Alu | Format::AluShift | Format::Multiply))
    }

    fn has_predicate_cc_bit(self) -> bool {
        self.has_no_cc_bit() || matches!(self.form, Form::Immed { .. } | Form::LoadField { .. })
    }

    fn with_bit(self, exists: bool, bit: layout::Field, name: &'static str) -> Built {
        if exists {
            Ok(Insn { word: self.word | bit.put(true), ..self })
        } else {
            Err(EncodeError::Option(name))
        }
    }
}

impl ImmedKind {
    /// The value and kind with which one `immed` loads `constant`, if any does.
    pub fn loading(constant: u32) -> Option<(u16, ImmedKind)> {
        let kinds =
            [false, true].into_iter().flat_map(|invert| (0..3).map(move |byte_shift| (byte_shift, invert)));
        kinds
            .map(|(byte_shift, invert)| {
                let bits = if invert { !constant } else { constant };
                ((bits >> (8 * byte_shift)) as u16, ImmedKind::Load { byte_shift, invert })
            })
            .find(|&(value, kind)| kind.place(value).0 == constant)
    }
}

impl Form {
    /// Where its result goes.
    pub fn dest(self) -> Dest {
        match self {
            Form::Alu { dest, .. }
            | Form::AluShift { dest, .. }
            | Form::DoubleShift { dest, .. }
            | Form::ArithmeticShift { dest, .. }
            | Form::ByteAlign { dest, .. }
            | Form::Immed { dest, .. }
            | Form::LoadField { dest, .. }
            | Form::MulResult { dest, .. } => dest,
            _ => Dest::Discard,
        }
    }

    /// The registers in its source fields, ignored ones included, and a destination that it merges into.
    pub fn sources(self) -> impl Iterator<Item = Reg> {
        let registers = match self {
            Form::Alu { left, right, .. }
            | Form::AluShift { left, right, .. }
            | Form::DoubleShift { high: left, low: right, .. }
            | Form::MulStart { left, right }
            | Form::MulStep { left, right, .. } => [left.reg(), right.reg()],
            Form::LoadField { dest, source, clear: false, .. } => [dest.reg(), source.reg()],
            Form::LoadField { source, .. }
            | Form::ArithmeticShift { source, .. }
            | Form::ByteAlign { source, .. }
            | Form::CsrWrite { source, .. } => [source.reg(), None],
            Form::Immed { dest, kind: ImmedKind::Half(_) | ImmedKind::Byte(_), .. } => [dest.reg(), None],
            Form::BranchBit { source, .. } | Form::BranchByte { source, .. } | Form::Jump { source, .. } => {
                [Some(source), None]
            }
            Form::Command(command) => command.address.operands().map(Operand::reg),
            _ => [None, None],
        };
        registers.into_iter().flatten()
    }

    /// How many defer slots follow it.
    pub fn defer(mut self) -> u8 {
        self.defer_mut().map_or(0, |defer| *defer)
    }

    /// How many defer slots it could have.
    pub fn max_defer(mut self) -> u8 {
        match self {
            Form::Branch { condition: Condition::Always, .. }
            | Form::BranchState { test: StateTest::Context | StateTest::OtherContext, .. }
            | Form::ContextSwap { .. }
            | Form::Command(Command { completion: Completion::Wait { .. }, .. }) => 2,
            _ => self.defer_mut().map_or(0, |_| 3),
        }
    }

    /// The cycles that neither it nor its defer slots fill when it branches or swaps.
    pub fn lost_cycles(self) -> u8 {
        self.max_defer() - self.defer() + u8::from(matches!(self, Form::Jump { .. }))
    }

    /// The address that it names: a branch's target, or a jump's base.
    pub fn target(mut self) -> Option<Address> {
        self.target_mut().copied()
    }

    fn defer_mut(&mut self) -> Option<&mut u8> {
        match self {
            Form::Branch { defer, .. }
            | Form::BranchState { defer, .. }
            | Form::BranchBit { defer, .. }
            | Form::BranchByte { defer, .. }
            | Form::Jump { defer, .. }
            | Form::ContextSwap { defer, .. }
            | Form::Command(Command { completion: Completion::Wait { defer, .. }, .. }) => Some(defer),
            _ => None,
        }
    }

    fn target_mut(&mut self) -> Option<&mut Address> {
        match self {
            Form::Jump { base: Address(0), .. } => None,
            Form::Branch { target, .. }
            | Form::BranchState { target, .. }
            | Form::BranchBit { target, .. }
            | Form::BranchByte { target, .. }
            | Form::Jump { base: target, .. }
            | Form::ContextSwap { resume: Some(target), .. } => Some(target),
            _ => None,
        }
    }
}
