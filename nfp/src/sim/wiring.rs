//! Everything about a word that can be worked out before the first packet.
//!
//! Registers and small constants are all [`Cell`]s of one array, so most instructions reach their operands with no
//! decision at all. An operand that an index selects passes through a spare cell.

use super::machine::Cell;
use crate::hazard::{Code, Landing, Word};
use crate::{Csr, Dest, Form, ImmedKind, Operand, Reg};

#[derive(Clone, Debug)]
pub(super) struct Wired {
    pub(super) word: Word,
    /// The left and right operands. An instruction that merges into its destination has that on the left.
    pub(super) sources: [Cell; 2],
    /// The same cell twice, unless both banks are written.
    pub(super) dests: [Cell; 2],
    pub(super) detour: Option<Box<Detour>>,
    /// How many words there are from this one to the next branch, command or `ctx_arb`.
    pub(super) straight: usize,
    /// Whether it carries `no_cc`.
    pub(super) keeps_flags: bool,
    /// Its defer slots, and the cycles that it loses if it branches or swaps.
    pub(super) defer: u8,
    pub(super) lost_cycles: u8,
    /// The word that it branches to, if it names one of the image.
    pub(super) target: Option<usize>,
}

/// What few instructions need.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Detour {
    /// The operands to fetch into [`Cell::FETCHED`] beforehand.
    pub(super) fetches: [Option<Reg>; 2],
    /// Where the result must go from [`Cell::RESULT`].
    pub(super) store: Option<Reg>,
    /// The operands whose index moves after the access.
    pub(super) post_modified: Vec<Reg>,
    pub(super) is_random: bool,
}

pub(super) fn wire(code: &Code) -> Vec<Wired> {
    let mut words: Vec<Wired> = Vec::new();
    for word in code.words.iter().rev() {
        words.push(Wired::new(word, code, words.last().map_or(0, |next| next.straight)));
    }
    words.reverse();
    words
}

impl Wired {
    fn new(word: &Word, code: &Code, straight_after: usize) -> Self {
        let form = word.insn.form();
        let mut detour =
            Detour { is_random: form == Form::CsrRead { csr: Csr::PSEUDO_RANDOM }, ..Detour::default() };
        let sources = [0, 1].map(|side| match operands(form)[side] {
            None => Cell::JUNK,
            Some(Operand::Imm(number)) => Cell::constant(number),
            Some(Operand::Reg(reg)) => Cell::to_read(reg).unwrap_or_else(|| {
                detour.fetches[side] = Some(reg);
                Cell::FETCHED[side]
            }),
        });
        let dests = match form.dest() {
            Dest::Discard => [Cell::RESULT; 2],
            Dest::Both(gpr) => [gpr, gpr.twin()].map(Cell::gpr),
            Dest::Reg(reg) => {
                detour.store = Cell::to_write(reg).is_none().then_some(reg);
                [Cell::to_write(reg).unwrap_or(Cell::RESULT); 2]
            }
        };
        // An index that is both read and written through moves once.
        let moves = |reg: &Reg| matches!(reg, Reg::LmStepping(..) | Reg::XferIndexed(Some(_)));
        detour.post_modified.extend(form.sources().chain(form.dest().reg()).filter(moves));
        detour.post_modified.sort();
        detour.post_modified.dedup();
        Self {
            word: word.clone(),
            sources,
            dests,
            detour: (detour != Detour::default()).then(|| detour.into()),
            straight: if form.max_defer() > 0 || matches!(form, Form::Command(_)) {
                0
            } else {
                1 + straight_after
            },
            keeps_flags: word.insn.no_cc(),
            defer: form.defer(),
            lost_cycles: form.lost_cycles(),
            target: match (form, form.target().map(|target| code.landing(target))) {
                (Form::Jump { .. }, _) => None,
                (_, Some(Ok(Landing::Word(word)))) => Some(word),
                _ => None,
            },
        }
    }
}

fn operands(form: Form) -> [Option<Operand>; 2] {
    // A write transfer register cannot be read back.
    let merged = |dest: Dest| dest.reg().filter(|reg| !matches!(reg, Reg::Xfer(_) | Reg::XferIndexed(_)));
    match form {
        Form::Alu { left, right, .. }
        | Form::AluShift { left, right, .. }
        | Form::DoubleShift { high: left, low: right, .. }
        | Form::MulStep { left, right, .. } => [Some(left), Some(right)],
        Form::LoadField { source, clear: true, .. } => [Some(Operand::Imm(0)), Some(source)],
        Form::LoadField { dest, source, .. } => [merged(dest).map(Operand::Reg), Some(source)],
        Form::Immed { kind: ImmedKind::Load { .. }, .. } => [None, None],
        Form::Immed { dest, .. } => [merged(dest).map(Operand::Reg), None],
        Form::ArithmeticShift { source, .. }
        | Form::ByteAlign { source, .. }
        | Form::CsrWrite { source, .. } => [None, Some(source)],
        Form::BranchBit { source, .. } | Form::BranchByte { source, .. } | Form::Jump { source, .. } => {
            [None, Some(source.into())]
        }
        Form::Command(command) => command.address.operands().map(Some),
        _ => [None, None],
    }
}
