//! What each word demands of the words around it.
//!
//! Everything that does not depend on the path is worked out here, once for an image. A word is reached
//! either straight from the one before it or after a transfer of control, so the rules about adjacent
//! instructions come down to one possible hazard for each of the two.

use super::{Hazard, Latch, Trust, Violation};
use crate::image::with_ecc;
use crate::insn::layout::{restricted, unrestricted};
use crate::profile::Helper;
use crate::{
    Address, AluOp, Amount, Csr, Form, Image, ImmedKind, Insn, MulWidth, PADDING_WORDS, Profile, Reg, Shift,
    StateTest, Wake, abi,
};

/// An instruction and its demands.
#[derive(Clone, Debug)]
pub(crate) struct Word {
    /// A nop stands in for a word that cannot be decoded; it has a hazard however it is reached.
    pub(crate) insn: Insn,
    /// Whether it has no hazard of its own, and writes no latch.
    pub(super) is_plain: bool,
    pub(super) hazard_in_sequence: Option<Hazard>,
    pub(super) hazard_after_transfer: Option<Hazard>,
    /// The set of latches that must have settled.
    pub(super) latches_used: u8,
    /// Byte k is the set of latches that it leaves unsettled k cycles after the next.
    pub(super) latches_written: u64,
    /// Sets of transfer registers.
    pub(super) xfers_read: u64,
    pub(super) xfers_written: u64,
}

/// Where a branch leads.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Landing {
    Word(usize),
    Helper(Helper),
    Done,
}

/// The words of an image before its padding.
#[derive(Clone, Debug)]
pub(crate) struct Code {
    pub(crate) words: Vec<Word>,
    pub(crate) profile: Profile,
}

impl Code {
    pub(crate) fn new(image: &Image, profile: &Profile, trust: Trust) -> Result<Code, Violation> {
        let all = image.words();
        if let Some(word) = all.iter().position(|&word| word != with_ecc(word)) {
            return Err(Violation { word, hazard: Hazard::WrongEcc });
        }
        let Some(body) = image.before_padding() else {
            return Err(Violation {
                word: all.len().saturating_sub(PADDING_WORDS),
                hazard: Hazard::NoPadding,
            });
        };
        let insns: Vec<Option<Insn>> = body.iter().map(|&word| Insn::decode(word)).collect();
        let mut words: Vec<Word> =
            (0..insns.len()).map(|position| Word::new(&insns, position, trust)).collect();
        if let Some(last) = words.last_mut() {
            let unfinished = sequence_hazard(Some(last.insn.form()), Insn::NOP.form());
            last.is_plain = false;
            last.hazard_in_sequence = last.hazard_in_sequence.or(unfinished);
            last.hazard_after_transfer = last.hazard_after_transfer.or(unfinished);
        }
        Ok(Code { words, profile: profile.clone() })
    }

    #[inline]
    pub(crate) fn landing(&self, target: Address) -> Result<Landing, Hazard> {
        // The firmware's entry points come first, in case an oversized image overlaps them.
        if target == self.profile.done {
            return Ok(Landing::Done);
        }
        if let Some(helper) = self.profile.helpers.at(target) {
            return Ok(Landing::Helper(helper));
        }
        let word = target.offset_from(self.profile.start).filter(|&word| word < self.words.len());
        word.map(Landing::Word).ok_or(Hazard::NoSuchAddress(target))
    }
}

impl Word {
    fn new(insns: &[Option<Insn>], position: usize, trust: Trust) -> Word {
        let insn = insns[position].unwrap_or(Insn::NOP);
        let form = insn.form();
        let previous = position.checked_sub(1).and_then(|previous| insns[previous]);
        let always = (insns[position].is_none() || insn.predicate_cc() || insn.has_unusual_stage())
            .then_some(Hazard::Unsettled)
            .or_else(|| defer_slot_hazard(form, &insns[position + 1..]));
        let hazard_after =
            |previous| always.or(adjacency_hazard(previous, form, trust)).or(ownership_hazard(form, trust));
        let xfer_bit = |reg| if let Reg::Xfer(number) = reg { 1u64 << number } else { 0 };
        let mut word = Word {
            insn,
            is_plain: false,
            hazard_in_sequence: hazard_after(previous),
            hazard_after_transfer: hazard_after(None),
            latches_used: latches_used(form).fold(0, |set, latch| set | latch.bit()),
            latches_written: latches_written(form)
                .fold(0, |schedule, latch| schedule | unsettled_after_write(latch)),
            xfers_read: form.sources().map(xfer_bit).fold(0, |set, bit| set | bit),
            xfers_written: form.dest().reg().map_or(0, xfer_bit),
        };
        word.is_plain =
            word.hazard_in_sequence.or(word.hazard_after_transfer).is_none() && word.latches_written == 0;
        word
    }
}

/// One byte for each cycle that `latch` takes to settle.
pub(super) fn unsettled_after_write(latch: Latch) -> u64 {
    (0..latch.latency()).fold(0, |schedule, _| schedule << 8 | u64::from(latch.bit()))
}

fn latches_used(form: Form) -> impl Iterator<Item = Latch> {
    let by_operands = form.sources().chain(form.dest().reg()).filter_map(|reg| match reg {
        Reg::XferIndexed(_) => Some(Latch::XferIndex),
        _ => reg.lm_index().map(Latch::LmIndex),
    });
    by_operands.chain(match form {
        Form::ByteAlign { .. } => Some(Latch::ByteIndex),
        Form::Alu { op: AluOp::Crc, .. } => Some(Latch::CrcUnit),
        Form::CsrRead { csr: Csr::CRC_REMAINDER } => Some(Latch::CrcRemainder),
        Form::CsrRead { csr } => csr.lm_index().map(Latch::LmIndex),
        _ => None,
    })
}

fn latches_written(form: Form) -> impl Iterator<Item = Latch> {
    let latches = match form {
        Form::CsrWrite { csr, .. } => [
            csr.lm_index().map(Latch::LmIndex),
            csr.sets_xfer_index().then_some(Latch::XferIndex),
            csr.sets_byte_index().then_some(Latch::ByteIndex),
        ],
        Form::Alu { op: AluOp::Crc, .. } => [Some(Latch::CrcUnit), Some(Latch::CrcRemainder), None],
        _ => [None; 3],
    };
    latches.into_iter().flatten()
}

fn defer_slot_hazard(form: Form, following: &[Option<Insn>]) -> Option<Hazard> {
    let Some(slots) = following.get(..form.defer().into()) else {
        return Some(Hazard::MissingDeferSlots);
    };
    let forbidden = slots.iter().flatten().find_map(|slot| match slot.form() {
        Form::Command(_) => Some("a command"),
        Form::ContextSwap { .. } => Some("ctx_arb"),
        Form::MulStart { .. } | Form::MulStep { .. } | Form::MulResult { .. } => {
            Some("a step of a multiplication")
        }
        Form::Alu { op: AluOp::PopCount1 | AluOp::PopCount2 | AluOp::PopCount3, .. } => {
            Some("a step of pop_count")
        }
        slot => (slot.max_defer() > 0).then_some("a branch"),
    });
    let ends_in_csr_read =
        matches!(slots.last(), Some(Some(last)) if matches!(last.form(), Form::CsrRead { .. }));
    forbidden.or(ends_in_csr_read.then_some("local_csr_rd without its immed")).map(Hazard::InDeferSlot)
}

fn adjacency_hazard(previous: Option<Insn>, form: Form, trust: Trust) -> Option<Hazard> {
    if form.shifts_indirectly() {
        let swapped = match previous.map(|previous| (previous.form(), previous.encode())) {
            Some((Form::Alu { .. }, word)) => unrestricted::SWAP.is_set(word),
            Some((Form::AluShift { .. }, word)) => restricted::SWAP.is_set(word),
            _ => return Some(Hazard::NoShiftAmount),
        };
        if swapped && trust == Trust::Settled {
            return Some(Hazard::SwappedShiftAmount);
        }
    }
    let previous = previous.map(Insn::form);
    let needs_result = match form {
        Form::Command(command) => command.indirect_ref,
        _ => matches!(form, Form::ArithmeticShift { .. }),
    };
    if needs_result && !previous.is_some_and(leaves_result) {
        return Some(Hazard::NoPreviousResult);
    }
    sequence_hazard(previous, form)
}

impl Form {
    /// Whether it takes a shift amount from the instruction before.
    pub(crate) fn shifts_indirectly(self) -> bool {
        match self {
            Form::AluShift { shift, .. } | Form::LoadField { shift, .. } => {
                matches!(shift, Shift::Left(Amount::Indirect) | Shift::Right(Amount::Indirect))
            }
            Form::DoubleShift { amount, .. } | Form::ArithmeticShift { amount, .. } => {
                amount == Amount::Indirect
            }
            _ => false,
        }
    }
}

fn leaves_result(form: Form) -> bool {
    matches!(
        form,
        Form::Alu { .. }
            | Form::AluShift { .. }
            | Form::DoubleShift { .. }
            | Form::ArithmeticShift { .. }
            | Form::Immed { .. }
            | Form::LoadField { .. }
    )
}

/// Checks the instructions that only work as an unbroken run.
fn sequence_hazard(previous: Option<Form>, form: Form) -> Option<Hazard> {
    let previous = previous.unwrap_or(Insn::NOP.form());
    let continues = match (previous, form) {
        (Form::CsrRead { .. }, Form::Immed { value: 0, kind: ImmedKind::PLAIN, .. }) => true,
        (Form::MulStart { left, right }, Form::MulStep { width, .. }) => {
            form == Form::MulStep { left, right, width, step: 1 }
        }
        (Form::MulStep { left, right, width, step }, Form::MulStep { .. }) => {
            form == Form::MulStep { left, right, width, step: step + 1 }
        }
        (Form::MulStep { width, step, .. }, Form::MulResult { width: result_width, high: false, .. }) => {
            width == result_width && step == width.steps()
        }
        (
            Form::MulResult { width: MulWidth::W32x32, high: false, .. },
            Form::MulResult { width: MulWidth::W32x32, high: true, .. },
        ) => true,
        (
            Form::Alu { op: AluOp::PopCount1, right: source, .. },
            Form::Alu { op: AluOp::PopCount2, right, .. },
        )
        | (
            Form::Alu { op: AluOp::PopCount2, right: source, .. },
            Form::Alu { op: AluOp::PopCount3, right, .. },
        ) => source == right,
        _ => false,
    };
    let rule = match (previous, form) {
        _ if continues => return None,
        (Form::CsrRead { .. }, _) => "local_csr_rd must be followed at once by an immed of 0",
        (Form::MulStart { .. } | Form::MulStep { .. }, _)
        | (_, Form::MulStep { .. } | Form::MulResult { .. }) => {
            "a multiplication must run unbroken from `start` through each step to `last`, on the same operands"
        }
        (Form::Alu { op: AluOp::PopCount1 | AluOp::PopCount2, .. }, _)
        | (_, Form::Alu { op: AluOp::PopCount2 | AluOp::PopCount3, .. }) => {
            "pop_count1, pop_count2 and pop_count3 must be consecutive, on the same operand"
        }
        _ => return None,
    };
    Some(Hazard::BrokenSequence(rule))
}

fn ownership_hazard(form: Form, trust: Trust) -> Option<Hazard> {
    let is_firmwares = |&reg: &Reg| match reg {
        Reg::Gpr(gpr) => !abi::PROGRAM_GPRS.contains(&gpr.number),
        Reg::Xfer(number) => !abi::PROGRAM_XFERS.contains(&number),
        Reg::AbsoluteGpr(..) | Reg::Neighbour(_) | Reg::NeighbourRing { .. } => true,
        Reg::XferIndexed(_) | Reg::Lm(..) | Reg::LmStepping(..) => false,
    };
    if let Some(reg) = form.dest().reg().filter(is_firmwares) {
        return Some(Hazard::FirmwareRegister(reg));
    }
    if form
        .sources()
        .chain(form.dest().reg())
        .any(|reg| matches!(reg, Reg::LmStepping(abi::PACKET_VECTOR_INDEX, _)))
    {
        return Some(Hazard::FirmwareCsr(Csr::lm_address(abi::PACKET_VECTOR_INDEX)));
    }
    let signals = match form {
        Form::CsrWrite { csr, .. } => return (!program_may_write(csr)).then_some(Hazard::FirmwareCsr(csr)),
        Form::Command(command) => 1 << command.completion.signal()?,
        Form::ContextSwap { wake: Wake::All(signals) | Wake::Any(signals), .. } => signals,
        Form::BranchState { test: StateTest::Signal | StateTest::NoSignal, selector, .. } => 1 << selector,
        _ => return None,
    };
    (1..16).filter(|signal| signals >> signal & 1 != 0).find_map(|signal| match signal {
        abi::SIGNAL => None,
        _ if abi::FIRMWARE_SIGNALS.contains(&signal) => Some(Hazard::FirmwareSignal(signal)),
        _ => (trust == Trust::Settled).then_some(Hazard::UnsettledSignal(signal)),
    })
}

fn program_may_write(csr: Csr) -> bool {
    match csr.lm_index() {
        Some(index) => index != abi::PACKET_VECTOR_INDEX,
        None => {
            csr.sets_xfer_index() || matches!(csr, Csr::BYTE_INDEX | Csr::CRC_REMAINDER | Csr::NEIGHBOUR_GET)
        }
    }
}
