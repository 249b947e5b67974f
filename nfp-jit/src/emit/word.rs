//! One word of code, with what later passes must know to move it safely.

use std::ops::{BitAnd, BitOr, BitOrAssign, Not, Range};

use cranelift_entity::entity_impl;
use xdpfit_bpf::MapId;
use xdpfit_nfp::profile::Helper;
use xdpfit_nfp::{AluOp, Bank, Command, Completion, Dest, Form, Gpr, Insn, LmIndex, Reg, ShiftOp, abi};

use crate::ir::Site;
use crate::mir::{Cell, WINDOW};

/// A record of where the BPF registers are.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct StateId(u32);
entity_impl!(StateId, "state");

/// A set of registers and memory. Flags are left out: they only pass between tied words.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug, Default)]
pub(crate) struct Storage(u128);

impl Storage {
    const GPRS: u8 = abi::PROGRAM_GPRS.end;
    const FIRST_LOCAL: u8 = 2 * Self::GPRS;
    const FIRST_READ: u8 = Self::FIRST_LOCAL + WINDOW as u8;
    const FIRST_WRITE: u8 = Self::FIRST_READ + abi::PROGRAM_XFERS.end;

    pub(super) const NONE: Self = Self(0);
    /// The words that index 0 reaches, and all the others as one.
    pub(super) const LOCALS: Self = Self(0xffff << Self::FIRST_LOCAL | Self::FAR.0);
    const FAR: Self = Self(1 << 126);
    pub(super) const VECTOR: Self = Self(1 << 127);

    pub(super) fn of(place: Cell) -> Self {
        let bit = |index: u8| Self(1 << index);
        match place {
            Cell::Both(number) => bit(number) | bit(Self::GPRS + number),
            Cell::Single(Gpr { bank, number }) => bit(number + if bank == Bank::A { 0 } else { Self::GPRS }),
            Cell::Local(word) if word < WINDOW => bit(Self::FIRST_LOCAL + word as u8),
            Cell::Local(_) => Self::FAR,
            Cell::Read(number) => bit(Self::FIRST_READ + number),
            Cell::Write(number) => bit(Self::FIRST_WRITE + number),
            Cell::Vector(_) => Self::VECTOR,
        }
    }

    pub(super) fn of_source(register: Reg) -> Self {
        match register {
            Reg::Gpr(gpr) => Self::of(Cell::Single(gpr)),
            Reg::Xfer(number) => Self::of(Cell::Read(number)),
            Reg::Lm(abi::STACK_INDEX, word) => Self::of(Cell::Local(word.into())),
            Reg::Lm(abi::PACKET_VECTOR_INDEX, _) => Self::VECTOR,
            // The other indexes may point anywhere.
            _ => Self::LOCALS,
        }
    }

    fn of_dest(dest: Dest) -> Self {
        let of = |register| {
            if let Reg::Xfer(number) = register {
                Self::of(Cell::Write(number))
            } else {
                Self::of_source(register)
            }
        };
        dest.written().map(of).collect()
    }

    pub(super) fn of_transfers(numbers: Range<u8>, place: fn(u8) -> Cell) -> Self {
        numbers.map(|number| Self::of(place(number))).collect()
    }

    pub(crate) fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub(crate) fn holds(self, place: Cell) -> bool {
        self.meets(Self::of(place))
    }
}

impl BitOr for Storage {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Storage {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl BitAnd for Storage {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Not for Storage {
    type Output = Self;

    fn not(self) -> Self {
        Self(!self.0)
    }
}

impl FromIterator<Storage> for Storage {
    fn from_iter<I: IntoIterator<Item = Storage>>(parts: I) -> Self {
        parts.into_iter().fold(Self::NONE, BitOr::bitor)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
pub(super) enum Op {
    Plain(Insn),
    /// The branch to a helper, and the defer slot that loads its return address. With `has_slot`, the
    /// next word goes between them.
    Call {
        helper: Helper,
        has_slot: bool,
    },
    /// Loads the address at which the call at `call` goes on.
    ReturnAddress {
        dest: Dest,
        call: Site,
    },
    /// Loads the low half of a map's id, or merges in the high half.
    MapId {
        dest: Dest,
        map: MapId,
        is_high: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Word {
    pub(super) op: Op,
    pub(super) reads: Storage,
    pub(super) writes: Storage,
    /// Whether it needs the flags or the result of the word just before it.
    pub(super) is_tied: bool,
    pub(super) site: Site,
    /// Where the BPF registers were before it, and what no longer is as that says.
    pub(super) state: Option<StateId>,
    pub(super) stale: Storage,
}

impl Word {
    pub(super) fn new(op: Op, site: Site) -> Self {
        let (reads, writes) = match op {
            Op::Plain(insn) => {
                let reads = match insn.form() {
                    Form::Alu { op: AluOp::B | AluOp::NotB, right, .. }
                    | Form::AluShift { op: ShiftOp::B | ShiftOp::NotB, right, .. } => {
                        right.reg().into_iter().map(Storage::of_source).collect()
                    }
                    form => form.sources().map(Storage::of_source).collect(),
                };
                let writes = Storage::of_dest(insn.form().dest());
                // What stands for several words is only partly overwritten.
                let is_partial = writes.meets(Storage::FAR | Storage::VECTOR);
                (if is_partial { reads | writes } else { reads }, writes)
            }
            Op::MapId { dest, is_high: true, .. } => (Storage::of_dest(dest), Storage::of_dest(dest)),
            Op::ReturnAddress { dest, .. } | Op::MapId { dest, .. } => {
                (Storage::NONE, Storage::of_dest(dest))
            }
            Op::Call { .. } => (Storage::NONE, Storage::NONE),
        };
        Self { op, reads, writes, is_tied: false, site, state: None, stale: Storage::NONE }
    }

    pub(super) fn form(&self) -> Option<Form> {
        match self.op {
            Op::Plain(insn) => Some(insn.form()),
            _ => None,
        }
    }

    /// How many defer slots it has, if it is a command that waits.
    pub(super) fn slots_of_wait(&self) -> Option<usize> {
        match self.form()? {
            Form::Command(Command { completion: Completion::Wait { defer, .. }, .. }) => Some(defer.into()),
            _ => None,
        }
    }

    pub(super) fn uses_index(&self, index: LmIndex) -> bool {
        self.form().is_some_and(|form| {
            form.sources().chain(form.dest().reg()).any(|reg| reg.lm_index() == Some(index))
        })
    }

    /// Whether its distance from the write of a local-memory index matters, so that it must stay put.
    pub(super) fn is_pinned(&self) -> bool {
        self.op == Op::Plain(Insn::NOP)
            || matches!(self.form(), Some(Form::CsrWrite { .. }))
            || self.uses_index(LmIndex::I2)
            || self.uses_index(LmIndex::I3)
    }

    /// Whether it is of a kind that the driver puts in defer slots.
    pub(super) fn suits_slot(&self) -> bool {
        use Form::*;
        let is_simple = self.form().is_none_or(|form| {
            matches!(
                form,
                Alu { .. }
                    | AluShift { .. }
                    | DoubleShift { .. }
                    | ArithmeticShift { .. }
                    | Immed { .. }
                    | LoadField { .. }
            )
        });
        is_simple && !self.is_pinned() && !matches!(self.op, Op::Call { .. })
    }

    /// What is live before it, given what is live after it.
    pub(super) fn live_before(&self, after: Storage) -> Storage {
        after & !self.writes | self.reads
    }
}

/// The runs of words that cannot be parted.
pub(super) fn groups(words: &[Word]) -> impl DoubleEndedIterator<Item = &[Word]> {
    words.chunk_by(|_, next| next.is_tied)
}
