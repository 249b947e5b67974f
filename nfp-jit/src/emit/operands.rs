//! Fits places and constants into operand fields, through scratch registers where they do not fit.

use xdpfit_nfp::{
    AluOp, Bank, Csr, Dest, EncodeError, Form, Gpr, ImmedKind, Insn, LmIndex, Operand, Reg, Shift, ShiftOp,
    abi,
};

use super::word::{Op, Word};
use crate::ir::Site;
use crate::mir::{Cell, RESTRICTED_WINDOW, WINDOW};
use crate::select::memory::MAX_OFFSET;

/// Two registers in each bank: enough for all four operands of a 64-bit addition.
pub(super) const SCRATCH: [u8; 2] = [20, 21];
/// Carries an address to a local-memory index, and nothing else.
const ADDRESS: Gpr = Gpr::b(3);
/// The indexes that reach local memory beyond index 0's window.
const FAR_INDEXES: [LmIndex; 2] = [LmIndex::I3, LmIndex::I2];

pub(super) type Emitted<T = ()> = Result<T, EncodeError>;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(super) enum Arg {
    Cell(Cell),
    Const(u32),
}

/// The kinds of operand field.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Field {
    Unrestricted,
    Restricted,
    /// Restricted, with no room for the top bit of a constant, and no transfer registers.
    Address,
    /// A general register or a constant: nothing else is known to work in a multiplication.
    Factor,
    /// Takes only a general register.
    Gpr,
}

impl Field {
    fn fits(self, source: Arg) -> bool {
        match (source, self) {
            (Arg::Cell(Cell::Both(_) | Cell::Single(_)), _) => true,
            (_, Self::Gpr) | (Arg::Cell(_), Self::Factor) | (Arg::Cell(Cell::Read(_)), Self::Address) => {
                false
            }
            (Arg::Const(number), _) => number <= if self == Self::Address { MAX_OFFSET } else { 0xff },
            (Arg::Cell(Cell::Local(word)), _) => {
                word < if self == Self::Unrestricted { WINDOW } else { RESTRICTED_WINDOW }
            }
            (Arg::Cell(_), _) => true,
        }
    }
}

impl Arg {
    /// The operand for something that fits its field. A register in both banks is read from `bank`.
    fn operand(self, bank: Bank) -> Operand {
        match self {
            Self::Const(number) => Operand::Imm(number as u8),
            Self::Cell(Cell::Both(number)) => Gpr::new(bank, number).into(),
            Self::Cell(Cell::Single(gpr)) => gpr.into(),
            Self::Cell(Cell::Local(word)) => Reg::Lm(abi::STACK_INDEX, word as u8).into(),
            Self::Cell(Cell::Read(number) | Cell::Write(number)) => Reg::Xfer(number).into(),
            Self::Cell(Cell::Vector(word)) => Reg::Lm(abi::PACKET_VECTOR_INDEX, word).into(),
        }
    }

    fn bank(self) -> Option<Bank> {
        if let Self::Cell(Cell::Single(gpr)) = self { Some(gpr.bank) } else { None }
    }
}

/// The words of one block, as they are made.
#[derive(Default)]
pub(super) struct Builder {
    pub(super) words: Vec<Word>,
    pub(super) site: Site,
    /// The window that each of [`FAR_INDEXES`] is known to be on, and which was used last.
    windows: [Option<u16>; 2],
    last_used: usize,
}

impl Builder {
    pub(super) fn push(&mut self, insn: Insn) -> &mut Word {
        self.push_op(Op::Plain(insn))
    }

    pub(super) fn push_op(&mut self, op: Op) -> &mut Word {
        self.words.push_mut(Word::new(op, self.site))
    }

    /// Adds a word that must directly follow the last.
    pub(super) fn push_tied(&mut self, insn: Insn) {
        self.push(insn).is_tied = true;
    }

    /// One operand. It is in bank A, if in a register that is in both.
    pub(super) fn operand(&mut self, source: Arg, field: Field) -> Emitted<Operand> {
        Ok(self.fitted(source, field, Gpr::a(SCRATCH[0]))?.operand(Bank::A))
    }

    pub(super) fn register(&mut self, source: Arg, field: Field) -> Emitted<Reg> {
        let field = if matches!(source, Arg::Const(_)) { Field::Gpr } else { field };
        Ok(self.operand(source, field)?.reg().expect("a constant has been loaded"))
    }

    /// The same for `br=byte`, which is known to work only with its operand in field B.
    pub(super) fn register_in_field_b(&mut self, source: Arg) -> Emitted<Reg> {
        let scratch = Gpr::b(SCRATCH[0]);
        let operand = match source {
            Arg::Cell(_) if source.bank() != Some(Bank::A) => {
                self.fitted(source, Field::Restricted, scratch)?.operand(Bank::B)
            }
            _ => self.copy(Cell::Single(scratch), source).map(|()| scratch.into())?,
        };
        Ok(operand.reg().expect("a constant has been loaded"))
    }

    /// Two operands that can stand together, with the left in bank A if there is a choice. Only the
    /// right one is copied because they clash.
    pub(super) fn pair(
        &mut self,
        [left, right]: [Arg; 2],
        field: Field,
        scratch: u8,
    ) -> Emitted<[Operand; 2]> {
        let left_bank = left.bank().or(right.bank().map(Bank::other)).unwrap_or(Bank::A);
        let left = self.fitted(left, field, Gpr::new(left_bank, scratch))?.operand(left_bank);
        let spare = Gpr::new(left_bank.other(), scratch);
        let mut right = self.fitted(right, field, spare)?;
        if !left.pairs_with(right.operand(spare.bank)) {
            self.copy(Cell::Single(spare), right)?;
            right = Arg::Cell(Cell::Single(spare));
        }
        Ok([left, right.operand(spare.bank)])
    }

    fn fitted(&mut self, source: Arg, field: Field, scratch: Gpr) -> Emitted<Arg> {
        if field.fits(source) {
            return Ok(source);
        }
        self.copy(Cell::Single(scratch), source)?;
        Ok(Arg::Cell(Cell::Single(scratch)))
    }

    /// Where an instruction can put a result that is meant for `place`. [`Self::copy`] does the rest.
    pub(super) fn landing(place: Cell, field: Field, scratch: u8) -> Cell {
        if field.fits(Arg::Cell(place)) { place } else { Cell::Single(Gpr::a(scratch)) }
    }

    /// The destination for a place that fits its field.
    pub(super) fn dest(place: Cell) -> Dest {
        match (place, Arg::Cell(place).operand(Bank::A).reg()) {
            (Cell::Both(number), _) => Dest::Both(Gpr::a(number)),
            (_, register) => register.map_or(Dest::Discard, Dest::Reg),
        }
    }

    pub(super) fn copy(&mut self, to: Cell, from: Arg) -> Emitted {
        let operand = match from {
            Arg::Cell(place) if place == to => return Ok(()),
            Arg::Const(number) => return self.load(to, number),
            Arg::Cell(Cell::Local(word)) if word >= WINDOW => self.far(word)?.into(),
            Arg::Cell(_) => from.operand(Bank::A),
        };
        let dest = self.any_dest(to)?;
        self.push(Insn::mov(dest, operand)?);
        Ok(())
    }

    fn any_dest(&mut self, place: Cell) -> Emitted<Dest> {
        match place {
            Cell::Local(word) if word >= WINDOW => Ok(self.far(word)?.into()),
            _ => Ok(Self::dest(place)),
        }
    }

    fn load(&mut self, to: Cell, number: u32) -> Emitted {
        let immed = |dest, value, kind| Insn::new(Form::Immed { dest, value, kind });
        // `immed` is not known to work through index 2 or 3.
        let is_far = !Field::Unrestricted.fits(Arg::Cell(to));
        match (ImmedKind::loading(number), u8::try_from(number)) {
            (_, Ok(small)) if is_far => {
                let dest = self.any_dest(to)?;
                self.push(Insn::mov(dest, Operand::Imm(small))?);
            }
            (Some((value, kind)), _) if !is_far => _ = self.push(immed(Self::dest(to), value, kind)?),
            _ if Field::Gpr.fits(Arg::Cell(to)) => {
                self.load(to, number & 0xffff)?;
                self.push(immed(Self::dest(to), (number >> 16) as u16, ImmedKind::Half(1))?);
            }
            _ => self.load_through_scratch(to, number)?,
        }
        Ok(())
    }

    /// The word that moves a number out of the scratch register can add eight more bits on the way.
    fn load_through_scratch(&mut self, to: Cell, number: u32) -> Emitted {
        let scratch = Gpr::b(SCRATCH[0]);
        let without_byte = |rotation: u32| number & !0xffu32.rotate_right(rotation);
        let rotation = (0..32).find(|&rotation| ImmedKind::loading(without_byte(rotation)).is_some());
        let Some(rotation) = rotation.filter(|_| Field::Restricted.fits(Arg::Cell(to))) else {
            self.load(Cell::Single(scratch), number)?;
            return self.copy(to, Arg::Cell(Cell::Single(scratch)));
        };
        self.load(Cell::Single(scratch), without_byte(rotation))?;
        let (dest, byte) = (Self::dest(to), Operand::Imm(number.rotate_left(rotation) as u8));
        self.push(match rotation {
            0 => Insn::alu(dest, scratch, AluOp::Or, byte)?,
            _ => Insn::alu_shf(dest, scratch, ShiftOp::Or, byte, Shift::RotateRight(rotation as u8))?,
        });
        Ok(())
    }

    /// Makes copies as if all at once. Their destinations differ.
    pub(super) fn copy_all(&mut self, mut copies: Vec<(Cell, Arg)>) -> Emitted {
        copies.retain(|&(to, from)| from != Arg::Cell(to));
        while let Some(&(first, _)) = copies.first() {
            let is_still_read = |place: Cell| copies.iter().any(|&(_, from)| from == Arg::Cell(place));
            if let Some(ready) = copies.iter().position(|&(to, _)| !is_still_read(to)) {
                let (to, from) = copies.remove(ready);
                self.copy(to, from)?;
            } else {
                // Only cycles are left, and saving one value opens its cycle.
                let saved = Cell::Single(Gpr::a(SCRATCH[1]));
                self.copy(saved, Arg::Cell(first))?;
                copies
                    .iter_mut()
                    .filter(|(_, from)| *from == Arg::Cell(first))
                    .for_each(|(_, from)| *from = Arg::Cell(saved));
            }
        }
        Ok(())
    }

    /// The operand for a word beyond index 0's window. It stays valid across one more such request.
    fn far(&mut self, word: u16) -> Emitted<Reg> {
        let window = word / WINDOW * WINDOW;
        let known = self.windows.iter().position(|&on| on == Some(window));
        self.last_used = known.unwrap_or(1 - self.last_used);
        let index = FAR_INDEXES[self.last_used];
        if known.is_none() {
            self.point_at_word(index, window)?;
            self.windows[self.last_used] = Some(window);
        }
        Ok(Reg::Lm(index, (word % WINDOW) as u8))
    }

    pub(super) fn point_at_word(&mut self, index: LmIndex, word: u16) -> Emitted {
        let start = self.words.len();
        let offset = self.fitted(Arg::Const(4 * u32::from(word)), Field::Unrestricted, ADDRESS)?;
        self.push(Insn::alu(ADDRESS, abi::STACK_BASE, AluOp::Add, offset.operand(Bank::B))?);
        self.point_at(index, ADDRESS.into())?;
        self.words[start + 1..].iter_mut().for_each(|word| word.is_tied = true);
        Ok(())
    }

    /// Writes an index. [`super::indexes`] later sees to the cycles that must pass before its use.
    pub(super) fn point_at(&mut self, index: LmIndex, address: Operand) -> Emitted {
        self.push(Insn::new(Form::CsrWrite { csr: Csr::lm_address(index), source: address })?);
        self.windows
            .iter_mut()
            .zip(FAR_INDEXES)
            .filter(|&(_, far)| far == index)
            .for_each(|(window, _)| *window = None);
        Ok(())
    }

    pub(super) fn forget_indexes(&mut self) {
        self.windows = [None; 2];
    }
}
