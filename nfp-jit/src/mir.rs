//! Machine instructions over virtual registers: what selection makes and allocation places.
//!
//! The program is still in SSA form. Words that the hardware needs side by side, such as the steps of a
//! multiplication, are one instruction here, so that nothing can come between them.

use std::ops::Range;

use cranelift_entity::{EntityRef, PrimaryMap};
use smallvec::SmallVec;
use xdpfit_nfp::{AluOp, Amount, Gpr, MulWidth, Shift, ShiftOp, abi};

use crate::analysis::Flow;
use crate::ir::{Block, ByteOrder, Helper, MapRef, Site, Value};

/// How many words of local memory an index reaches, and how many from a restricted operand field.
pub(crate) const WINDOW: u16 = 16;
pub(crate) const RESTRICTED_WINDOW: u16 = 8;

/// A place that holds one word: where a value can be.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
pub(crate) enum Cell {
    /// The register of this number in both banks, so that it can stand beside any other operand.
    Both(u8),
    Single(Gpr),
    /// A word of local memory, counted from the stack base.
    Local(u16),
    /// A transfer register that only a read command can fill.
    Read(u8),
    /// A transfer register that only a command can read.
    Write(u8),
    /// A word of the firmware's packet vector.
    Vector(u8),
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) enum Input {
    Value(Value),
    Const(u32),
    /// A place that allocation does not manage.
    Fixed(Cell),
}

impl Input {
    pub(crate) fn value(self) -> Option<Value> {
        match self {
            Self::Value(value) => Some(value),
            _ => None,
        }
    }
}

pub(crate) type Inputs = SmallVec<[Input; 2]>;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) enum Kind {
    Move,
    /// Addition, subtraction or exclusive or, which cannot shift.
    Alu(AluOp),
    /// Logic with a shifted last input. `B` and `~B` have no other.
    Logic(ShiftOp, Shift),
    /// The chosen bytes of the shifted input, and zeros.
    Extract {
        bytes: u8,
        shift: Shift,
    },
    /// The first input, with the chosen bytes taken from the shifted second.
    Insert {
        bytes: u8,
        shift: Shift,
    },
    /// The low word of `(first:second) >> amount`.
    Funnel(u8),
    /// Shifts the first input by the second.
    ShiftBy {
        left: bool,
    },
    /// The same with the sign. The amount must have its top bit clear.
    ShiftSigned,
    /// Both words of a 64-bit sum or difference of `a.low, a.high, b.low, b.high`.
    Wide {
        subtract: bool,
    },
    /// The low word, and the high one if there is a second result.
    Multiply(MulWidth),
    ReturnAddress(Site),
    MapId(MapRef),

    Random,
    Vector(u8),
    AddToVector(u8),
    SelectQueue,
    LocalLoad(u16),
    LocalStore(u16),
    IndexedLoad,
    IndexedStore,
    /// From the packet at one input, or from a map value at two. `first` is a transfer register.
    Read {
        order: ByteOrder,
        first: u8,
    },
    /// To the packet: the offset, then the words.
    Write {
        order: ByteOrder,
        bytes: u8,
        first: u8,
    },
    /// The two words of the address, then those of the addend.
    AtomicAdd,
    /// The two words of the address, the override for an addend of 0, and a 16-bit addend.
    AtomicAddSmall,
    Call(Helper),
}

/// The bits of the bytes in a four-bit mask.
pub(crate) fn byte_bits(bytes: u8) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|byte| if bytes >> byte & 1 == 1 { 0xff } else { 0 }))
}

/// A constant shift, as a right rotation and the bits of the result that it does not clear.
pub(crate) fn as_rotation(shift: Shift) -> (u32, u32) {
    match shift {
        Shift::RotateRight(amount) => (amount.into(), u32::MAX),
        Shift::Right(Amount::By(amount)) => (amount.into(), u32::MAX >> amount),
        Shift::Left(Amount::By(amount)) => (32 - u32::from(amount), u32::MAX << amount),
        Shift::Right(Amount::Indirect) | Shift::Left(Amount::Indirect) => {
            unreachable!("that is Kind::ShiftBy")
        }
    }
}

impl Kind {
    /// Whether its operands go in the narrower kind of field.
    pub(crate) fn is_restricted(self) -> bool {
        use Kind::*;
        !matches!(self, Move | Alu(_) | Logic(_, Shift::NONE) | Wide { .. } | Multiply(_) | IndexedLoad)
    }

    /// Whether it may run at any time after its inputs are ready.
    pub(crate) fn is_pure(self) -> bool {
        use Kind::*;
        matches!(
            self,
            Move | Alu(_) | Logic(..) | Extract { .. } | Insert { .. } | Funnel(_) | ShiftBy { .. }
        ) || matches!(self, ShiftSigned | Wide { .. } | Multiply(_) | ReturnAddress(_) | MapId(_))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Inst {
    pub(crate) kind: Kind,
    pub(crate) results: SmallVec<[Value; 2]>,
    pub(crate) inputs: Inputs,
    pub(crate) site: Site,
}

impl Inst {
    pub(crate) fn values(&self) -> impl Iterator<Item = Value> {
        self.inputs.iter().filter_map(|input| input.value())
    }

    /// Whether it only builds a constant, and so belongs to no one BPF instruction.
    pub(crate) fn is_constant(&self) -> bool {
        self.kind == Kind::Move && matches!(self.inputs[0], Input::Const(_))
    }

    /// Where an input must be. If it lives elsewhere, it is copied there first.
    pub(crate) fn input_place(&self, index: usize) -> Option<Cell> {
        let at = index as u8;
        match self.kind {
            Kind::Write { first, .. } => at.checked_sub(1).map(|word| Cell::Write(first + word)),
            Kind::AtomicAdd => at.checked_sub(2).map(Cell::Write),
            Kind::Call(helper) => Some(match (helper, at, self.inputs.len() - index) {
                (_, 0, _) => Cell::Single(abi::PACKET_LENGTH),
                (Helper::Event { .. }, 1, _) => Cell::Both(abi::EVENT_DATA_KIND.number),
                (Helper::Event { .. }, 2..10, _) => Cell::Both(abi::helper_gprs(2)[0] + at - 2),
                (Helper::Event { .. }, ..) => Cell::Local(u16::from(at) - 10),
                (_, 1, _) => Cell::Both(abi::TABLE_ID.number),
                (Helper::Update { .. }, _, left @ (1 | 2)) => Cell::Both(abi::helper_gprs(4)[2 - left]),
                // Index 0 stays at the stack base, so that is where every key goes.
                _ => Cell::Local(u16::from(at) - 2),
            }),
            _ => None,
        }
    }

    /// Where a result arrives. If it lives elsewhere, it is copied from there.
    pub(crate) fn result_place(&self, index: usize) -> Option<Cell> {
        match self.kind {
            Kind::Read { first, .. } => Some(Cell::Read(first + index as u8)),
            Kind::Vector(word) => Some(Cell::Vector(word)),
            Kind::Call(_) => Some(Cell::Both(abi::helper_gprs(0)[index])),
            _ => None,
        }
    }

    /// The places that it overwrites, besides those of its inputs and results.
    pub(crate) fn clobbers(&self) -> Vec<Cell> {
        match self.kind {
            Kind::AddToVector(word) => vec![Cell::Vector(word)],
            Kind::Call(helper) => {
                // A helper may zero the bytes between the key's end and the next word.
                let padded = helper.key_bytes().filter(|bytes| bytes % 4 != 0);
                (0..abi::PRESERVED_GPRS.start)
                    .map(Cell::Both)
                    .chain(abi::PROGRAM_XFERS.flat_map(|number| [Cell::Read(number), Cell::Write(number)]))
                    .chain(padded.map(|bytes| Cell::Local(u16::from(bytes / 4))))
                    .collect()
            }
            _ => Vec::new(),
        }
    }

    /// Whether the first result is written before this input is read, so that they cannot share a place.
    pub(crate) fn reads_late(&self, index: usize) -> bool {
        matches!(self.kind, Kind::Wide { .. } | Kind::Insert { .. }) && index % 2 == 1
    }
}

/// What a branch asks of its inputs.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) enum Test {
    /// Whether this instruction would give 0.
    Zero(Kind),
    /// Whether `a < b`, for two inputs or for `a.low, a.high, b.low, b.high`.
    Less {
        signed: bool,
    },
    Byte {
        index: u8,
        value: u8,
    },
    Bit {
        index: u8,
        set: bool,
    },
}

impl Test {
    pub(crate) fn is_restricted(self) -> bool {
        match self {
            Self::Zero(kind) => kind.is_restricted(),
            Self::Less { .. } => false,
            Self::Byte { .. } | Self::Bit { .. } => true,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) enum End {
    /// Gives the target's parameters their values, all at once. One that is left out is undefined.
    Jump {
        to: Block,
        moves: Vec<(Value, Input)>,
    },
    /// Goes to the first target if the test holds. Neither has parameters.
    Branch {
        test: Test,
        inputs: Inputs,
        targets: [Block; 2],
    },
    Return {
        address: Input,
        targets: Vec<(Site, Block)>,
    },
    Exit(u32),
}

impl End {
    pub(crate) fn successors(&self) -> SmallVec<[Block; 2]> {
        match self {
            Self::Jump { to, .. } => SmallVec::from_slice(&[*to]),
            Self::Branch { targets, .. } => SmallVec::from_slice(targets),
            Self::Return { targets, .. } => targets.iter().map(|&(_, block)| block).collect(),
            Self::Exit(_) => SmallVec::new(),
        }
    }

    pub(crate) fn values(&self) -> SmallVec<[Value; 4]> {
        match self {
            Self::Jump { moves, .. } => moves.iter().filter_map(|(_, input)| input.value()).collect(),
            Self::Branch { inputs, .. } => inputs.iter().filter_map(|input| input.value()).collect(),
            Self::Return { address, .. } => address.value().into_iter().collect(),
            Self::Exit(_) => SmallVec::new(),
        }
    }

    pub(crate) fn inputs_mut(&mut self) -> Vec<&mut Input> {
        match self {
            Self::Jump { moves, .. } => moves.iter_mut().map(|(_, input)| input).collect(),
            Self::Branch { inputs, .. } => inputs.iter_mut().collect(),
            Self::Return { address, .. } => vec![address],
            Self::Exit(_) => Vec::new(),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct BlockData {
    pub(crate) params: Vec<Value>,
    pub(crate) body: Vec<Inst>,
    pub(crate) end: End,
    pub(crate) site: Site,
}

impl BlockData {
    pub(crate) fn new(end: End, site: Site) -> Self {
        Self { params: Vec::new(), body: Vec::new(), end, site }
    }
}

pub(crate) struct Program {
    pub(crate) blocks: PrimaryMap<Block, BlockData>,
    /// The words of local memory that hold stack data, and so are not for values.
    pub(crate) stack_words: Range<u16>,
}

impl Program {
    /// One more than the greatest value.
    pub(crate) fn value_count(&self) -> usize {
        let defined = |data: &BlockData| {
            data.body.iter().flat_map(|inst| &inst.results).chain(&data.params).max().copied()
        };
        self.blocks.values().filter_map(defined).max().map_or(0, |value| value.index() + 1)
    }

    pub(crate) fn flow(&self) -> Flow {
        Flow::new(self.blocks.values().map(|data| data.end.successors()))
    }
}
