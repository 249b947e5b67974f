//! One context's registers and local memory, and how operands reach them.

use std::fmt;
use std::ops::Range;

use super::bits::{Bits, Flags};
use super::fault::Problem;
use crate::hazard::Pipeline;
use crate::{Gpr, Hazard, LmIndex, PostModify, Reg, abi};

/// Where the firmware puts the stack and the packet vector, as byte addresses in local memory.
pub(super) const STACK_ADDRESS: u32 = 0x600;
pub(super) const VECTOR_ADDRESS: u32 = 0x140;
/// The context that runs the program. It is not 0, so that code which assumes so fails.
pub(super) const CONTEXT: u32 = 2;

pub(super) const VECTOR_WORDS: usize = 8;
/// The bits of each word of the packet vector that a program may change.
pub(super) const VECTOR_PROGRAM_BITS: [u32; VECTOR_WORDS] =
    [abi::PACKET_LENGTH_MASK, 0, 0xffff, 0, abi::QUEUE_CHOSEN, 0, 0xff, 0];

const LM_ADDRESS_BITS: u32 = 0xffc;
const XFER_INDEX_BITS: u32 = 0x3fc;
const XFERS: usize = abi::PROGRAM_XFERS.end as usize;
const GPRS: usize = Gpr::PER_BANK as usize;

/// A position in the one array that holds both banks, the transfer registers and every small constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Cell(u16);

impl Cell {
    const COUNT: usize = 512;
    const READ_XFERS: usize = 2 * GPRS;
    const WRITE_XFERS: usize = Self::READ_XFERS + XFERS;
    const SPARE: u16 = (Self::WRITE_XFERS + XFERS) as u16;
    const CONSTANTS: u16 = 256;

    /// Never written.
    pub(super) const JUNK: Self = Self(Self::SPARE);
    /// Takes the results that go to no other.
    pub(super) const RESULT: Self = Self(Self::SPARE + 1);
    pub(super) const FETCHED: [Self; 2] = [Self(Self::SPARE + 2), Self(Self::SPARE + 3)];

    pub(super) fn gpr(gpr: Gpr) -> Self {
        Self((gpr.bank as usize * GPRS + usize::from(gpr.number) % GPRS) as u16)
    }

    pub(super) fn constant(number: u8) -> Self {
        Self(Self::CONSTANTS + u16::from(number))
    }

    pub(super) fn to_read(reg: Reg) -> Option<Self> {
        Self::of(reg, Self::READ_XFERS)
    }

    pub(super) fn to_write(reg: Reg) -> Option<Self> {
        Self::of(reg, Self::WRITE_XFERS)
    }

    fn of(reg: Reg, xfers: usize) -> Option<Self> {
        match reg {
            Reg::Gpr(gpr) => Some(Self::gpr(gpr)),
            Reg::Xfer(number) if abi::PROGRAM_XFERS.contains(&number) => {
                Some(Self(xfers as u16 + u16::from(number)))
            }
            _ => None,
        }
    }
}

/// A place that holds a word of a program's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Location {
    /// A general-purpose register.
    Gpr(Gpr),
    /// A read transfer register.
    ReadXfer(u8),
    /// A write transfer register.
    WriteXfer(u8),
    /// A local-memory index.
    LmIndex(LmIndex),
    /// The stack word at this many bytes above the stack's base.
    Stack(u32),
    /// A word of the packet vector.
    PacketVector(u8),
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Location::Gpr(gpr) => gpr.fmt(f),
            Location::ReadXfer(number) => write!(f, "$xfer_{number}(in)"),
            Location::WriteXfer(number) => write!(f, "$xfer_{number}(out)"),
            Location::LmIndex(index) => write!(f, "ActLMAddr{}", index.number()),
            Location::Stack(offset) => write!(f, "stack[{offset}]"),
            Location::PacketVector(word) => write!(f, "packet_vector[{word}]"),
        }
    }
}

/// The state that a context loses when it swaps out.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shared {
    pub(super) flags: Flags,
    pub(super) previous_result: Bits,
    pub(super) previous_left: Bits,
    /// What the next `immed` yields in place of its constant.
    pub(super) csr_value: Option<Bits>,
    pub(super) product: [Bits; 2],
    pub(super) previous_aligned: Bits,
    pub(super) xfer_index: Bits,
    pub(super) byte_index: Bits,
}

impl Shared {
    pub(super) const JUNK: Shared = Shared {
        flags: Flags::JUNK,
        previous_result: Bits::JUNK,
        previous_left: Bits::JUNK,
        csr_value: None,
        product: [Bits::JUNK; 2],
        previous_aligned: Bits::JUNK,
        xfer_index: Bits::JUNK,
        byte_index: Bits::JUNK,
    };
}

/// The state of the context that runs a program. What belongs to the firmware reads as undefined.
#[derive(Clone, Debug)]
pub struct Machine {
    cells: [Bits; Cell::COUNT],
    pub(super) lm_indexes: [Bits; 4],
    pub(super) stack: Vec<Bits>,
    pub(super) vector: [Bits; VECTOR_WORDS],
    /// The lowest offset in its buffer that the packet's start has had.
    pub(super) lowest_start: usize,
    pub(super) shared: Shared,
    pub(super) pipeline: Pipeline,
}

impl Machine {
    pub(super) fn new(stack_size: u32) -> Machine {
        Machine {
            cells: std::array::from_fn(|at| {
                (at as u32).checked_sub(Cell::CONSTANTS.into()).map_or(Bits::JUNK, Bits::known)
            }),
            lm_indexes: [Bits::JUNK; 4],
            stack: vec![Bits::JUNK; stack_size as usize / 4],
            vector: [Bits::JUNK; VECTOR_WORDS],
            lowest_start: 0,
            shared: Shared::JUNK,
            pipeline: Pipeline::default(),
        }
    }

    /// What `location` holds. One that does not exist is undefined.
    #[inline]
    pub fn get(&self, location: Location) -> Bits {
        let held = match location {
            Location::Gpr(gpr) => self.cells[gpr.bank as usize * GPRS..][..GPRS].get(usize::from(gpr.number)),
            Location::ReadXfer(number) => self.cells[Cell::READ_XFERS..][..XFERS].get(usize::from(number)),
            Location::WriteXfer(number) => self.cells[Cell::WRITE_XFERS..][..XFERS].get(usize::from(number)),
            Location::LmIndex(index) => self.lm_indexes.get(index.number()),
            Location::Stack(offset) => self.stack.get(offset as usize / 4),
            Location::PacketVector(word) => self.vector.get(usize::from(word)),
        };
        held.copied().unwrap_or(Bits::JUNK)
    }

    /// The locations whose defined bits differ from those in a clone taken `earlier`, with their contents.
    pub fn changes_since<'a>(&'a self, earlier: &'a Machine) -> impl Iterator<Item = (Location, Bits)> {
        let gprs = abi::PROGRAM_GPRS.flat_map(|number| [Gpr::a(number), Gpr::b(number)]).map(Location::Gpr);
        let defined_part = |bits: Bits| (bits.undefined, bits.value & !bits.undefined);
        gprs.chain(abi::PROGRAM_XFERS.map(Location::ReadXfer))
            .chain(abi::PROGRAM_XFERS.map(Location::WriteXfer))
            .chain(LmIndex::ALL.map(Location::LmIndex))
            .chain((0..self.stack.len() as u32).map(|word| Location::Stack(4 * word)))
            .chain((0..VECTOR_WORDS as u8).map(Location::PacketVector))
            .map(|location| (location, self.get(location)))
            .filter(move |&(location, bits)| defined_part(bits) != defined_part(earlier.get(location)))
    }

    #[inline(always)]
    pub(super) fn cell(&mut self, Cell(at): Cell) -> &mut Bits {
        &mut self.cells[usize::from(at) % Cell::COUNT]
    }

    #[inline]
    pub(super) fn gpr(&mut self, gpr: Gpr) -> &mut Bits {
        self.cell(Cell::gpr(gpr))
    }

    pub(super) fn read_xfers(&mut self) -> &mut [Bits] {
        &mut self.cells[Cell::READ_XFERS..][..XFERS]
    }

    pub(super) fn write_xfers(&mut self) -> &mut [Bits] {
        &mut self.cells[Cell::WRITE_XFERS..][..XFERS]
    }

    #[inline]
    pub(super) fn forget_gprs(&mut self, numbers: Range<u8>) {
        for bank in self.cells.as_chunks_mut::<GPRS>().0.iter_mut().take(2) {
            bank[numbers.start.into()..numbers.end.into()].fill(Bits::JUNK);
        }
    }

    /// The byte address in an index.
    pub(super) fn lm_address(&self, index: LmIndex) -> Result<u32, Problem> {
        self.lm_indexes[index.number()]
            .defined_under(LM_ADDRESS_BITS)
            .ok_or(Problem::Undefined("a local-memory address"))
    }

    /// The number of the stack word at a byte address.
    pub(super) fn stack_word(&self, address: u32) -> Option<usize> {
        Some(address.checked_sub(STACK_ADDRESS)? as usize / 4).filter(|&word| word < self.stack.len())
    }

    /// The byte address of a local-memory operand. The offset is ORed in, not added.
    fn lm_operand_address(&self, reg: Reg, index: LmIndex) -> Result<u32, Problem> {
        let offset = if let Reg::Lm(_, offset) = reg { offset } else { 0 };
        Ok(self.lm_address(index)? | (4 * u32::from(offset)))
    }

    /// The number of the transfer register that `*$index` selects, if it is one of the program's.
    fn indexed_xfer(&self, write: bool) -> Result<Option<u8>, Problem> {
        let address =
            self.shared.xfer_index.defined_under(XFER_INDEX_BITS).ok_or(Problem::Undefined("XferIndex"))?;
        let number = address.checked_sub(CONTEXT << 7).map(|offset| (offset / 4) as u8);
        let number = number.filter(|number| abi::PROGRAM_XFERS.contains(number));
        if let Some(number) = number {
            self.pipeline.access_xfer(number, write)?;
        }
        Ok(number)
    }

    /// Reads an operand that is no [`Cell`].
    #[inline]
    pub(super) fn fetch(&self, reg: Reg) -> Result<Bits, Problem> {
        Ok(match reg {
            Reg::XferIndexed(_) => {
                self.indexed_xfer(false)?.map_or(Bits::JUNK, |number| self.get(Location::ReadXfer(number)))
            }
            Reg::Lm(index, _) | Reg::LmStepping(index, _) => {
                let address = self.lm_operand_address(reg, index)?;
                match (self.stack_word(address), vector_word(address)) {
                    (Some(word), _) => self.stack[word],
                    (_, Some(word)) => self.vector[word],
                    _ => Bits::JUNK,
                }
            }
            _ => Bits::JUNK,
        })
    }

    /// Writes a destination that is no [`Cell`].
    pub(super) fn store(&mut self, reg: Reg, bits: Bits) -> Result<(), Problem> {
        let xfer = match reg {
            Reg::Lm(index, _) | Reg::LmStepping(index, _) => {
                return self.write_lm(reg, self.lm_operand_address(reg, index)?, bits);
            }
            Reg::XferIndexed(_) => self.indexed_xfer(true)?,
            _ => None,
        };
        let register = xfer.and_then(|number| self.write_xfers().get_mut(usize::from(number)));
        *register.ok_or(Hazard::FirmwareRegister(reg))? = bits;
        Ok(())
    }

    fn write_lm(&mut self, reg: Reg, address: u32, bits: Bits) -> Result<(), Problem> {
        if let Some(word) = self.stack_word(address) {
            self.stack[word] = bits;
            return Ok(());
        }
        let word = vector_word(address).filter(|&word| VECTOR_PROGRAM_BITS[word] != 0);
        self.vector[word.ok_or(Problem::FirmwareMemory { reg, address })?] = bits;
        if let Some(start) = self.fetch(abi::PV_DATA)?.defined_under(0xffff) {
            self.lowest_start = self.lowest_start.min(start as usize);
        }
        Ok(())
    }

    /// Moves the index of an operand that has just been accessed, if it asks for that.
    pub(super) fn post_modify(&mut self, reg: Reg) {
        let (index, direction) = match reg {
            Reg::LmStepping(index, direction) => (&mut self.lm_indexes[index.number()], direction),
            Reg::XferIndexed(Some(direction)) => (&mut self.shared.xfer_index, direction),
            _ => return,
        };
        let step: i32 = if direction == PostModify::Increment { 4 } else { -4 };
        *index = index.add_with_carry(Bits::known(step as u32), Bits::ZERO).0;
    }
}

fn vector_word(address: u32) -> Option<usize> {
    Some(address.checked_sub(VECTOR_ADDRESS)? as usize / 4).filter(|&word| word < VECTOR_WORDS)
}
