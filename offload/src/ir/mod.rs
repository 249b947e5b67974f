//! The rewriter's IR. A function is BPF's own operations in blocks, on any number of variables.
//!
//! Operations are never broken down further than BPF has them, so the comparisons and pointer arithmetic
//! that convince the kernel's verifier survive a rewrite. The same types serve in three stages: variables
//! that are assigned freely, single assignment ([`ssa`]), and only the registers, once they are allocated.

pub(crate) mod bits;
mod body;
mod builder;
pub(crate) mod graph;
pub(crate) mod liveness;
pub(crate) mod origins;
mod reach;
pub(crate) mod ssa;
mod text;
pub(crate) mod uses;
pub(crate) mod validate;

use std::ops::Range;

use cranelift_entity::entity_impl;
use smallvec::{SmallVec, smallvec};
use xdpfit_bpf::helper::Effect;
use xdpfit_bpf::{AluOp, AtomicOp, Cond, Helper, MapId, Reg, Size, Slot, Width};

pub(crate) use body::Body;
pub(crate) use builder::{Builder, pieces};
pub(crate) use reach::{Area, Offsets, Reach};

/// The low half of a register.
pub(crate) const LOW: u64 = u32::MAX as u64;

/// The bits that an operation of `size` works on.
pub(crate) fn mask(size: Size) -> u64 {
    size.truncate(u64::MAX)
}

/// A 64-bit variable. The first eleven are the registers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Var(u32);
entity_impl!(Var);

impl Var {
    /// The frame pointer, which appears only as the base of a [`Location`].
    pub(crate) const FRAME: Self = Self::of(Reg::R10);

    pub(crate) const fn of(reg: Reg) -> Self {
        Self(reg as u32)
    }

    pub(crate) fn reg(self) -> Option<Reg> {
        Reg::new(u8::try_from(self.0).ok()?)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Block(u32);
entity_impl!(Block, "block");

impl Block {
    /// Nothing jumps to it.
    pub(crate) const ENTRY: Self = Self(0);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Value {
    Var(Var),
    Const(u64),
}

impl Value {
    pub(crate) fn var(self) -> Option<Var> {
        match self {
            Self::Var(var) => Some(var),
            Self::Const(_) => None,
        }
    }

    pub(crate) fn constant(self) -> Option<u64> {
        match self {
            Self::Const(value) => Some(value),
            Self::Var(_) => None,
        }
    }
}

impl From<Var> for Value {
    fn from(var: Var) -> Self {
        Self::Var(var)
    }
}

impl From<u64> for Value {
    fn from(value: u64) -> Self {
        Self::Const(value)
    }
}

/// The kind of memory that an access reaches on every execution.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Space {
    Stack,
    Packet,
    /// Map values, with the map if it is always the same one.
    Map(Option<MapId>),
    Context,
    /// Any other, or more than one.
    Unknown,
}

/// Bytes of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Location {
    pub(crate) space: Space,
    pub(crate) base: Value,
    pub(crate) offset: i32,
    pub(crate) bytes: u32,
}

impl Location {
    pub(crate) fn in_frame(offset: i32, bytes: u32) -> Self {
        Self { space: Space::Stack, base: Var::FRAME.into(), offset, bytes }
    }

    /// Whether it is at a fixed offset in the function's own frame.
    pub(crate) fn is_in_frame(self) -> bool {
        self.base == Var::FRAME.into()
    }

    /// Bytes of a value of `map`.
    pub(crate) fn in_value(map: MapId, pointer: Var, offset: u32, bytes: u32) -> Self {
        Self { space: Space::Map(Some(map)), base: pointer.into(), offset: offset as i32, bytes }
    }

    /// The size of a load or a store.
    pub(crate) fn size(self) -> Size {
        Size::from_bits(8 * self.bytes).expect("an access has one of the four sizes")
    }

    pub(crate) fn range(self) -> Range<i32> {
        self.offset..self.offset + self.bytes as i32
    }

    /// The place of `bytes` that starts `distance` after this one.
    pub(crate) fn part(self, distance: i32, bytes: u32) -> Self {
        Self { offset: self.offset + distance, bytes, ..self }
    }

    /// Whether the two may share a byte. Their bases must be in single assignment.
    pub(crate) fn may_overlap(self, other: Self) -> bool {
        match (self.space, other.space) {
            _ if self.base == other.base => {
                self.offset < other.range().end && other.offset < self.range().end
            }
            (Space::Unknown, _) | (_, Space::Unknown) | (Space::Map(_), Space::Map(_)) => true,
            (one, another) => one == another,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Callee {
    Helper(Helper),
    /// The function that starts at this slot of the input.
    Function(Slot),
    /// An atomic operation that no card has, on what R1 points to. Its operand is in R2, and what it expects in R3.
    Atomic {
        width: Width,
        op: AtomicOp,
    },
    /// `LD_ABS` or, with an index in R2, `LD_IND`. The context is its argument in R6.
    LegacyLoad {
        size: Size,
        offset: i32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Argument {
    Value(Value),
    Map(MapId),
    /// The address of bytes in the frame, which the helper only reads.
    Buffer(Location),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    /// What a register holds on entry. These come first in the entry block.
    Parameter(Reg),
    /// The value for each predecessor. These come first in their block.
    Phi(Vec<(Block, Value)>),
    /// A copy. With `W32` the high half is zero already, or is never read.
    Copy(Width, Value),
    /// Arithmetic on numbers, other than a move.
    Alu {
        width: Width,
        op: AluOp,
        left: Value,
        right: Value,
    },
    /// Arithmetic in which an operand may be a pointer.
    Pointer {
        width: Width,
        op: AluOp,
        left: Value,
        right: Value,
    },
    /// The bytes of the low part reversed, and zero-extended.
    Swap(Size, Value),
    /// The low half, in a way that hides its value from the verifier.
    Conceal(Value),
    /// The frame pointer plus an offset.
    FrameAddress(i32),
    Map(MapId),
    /// The address of global data.
    Data(MapId, u32),
    Load(Location),
    Store(Location, Value),
    AtomicAdd(Location, Value),
    /// A copy between places that do not overlap. The destination variable is scratch.
    Transfer {
        from: Location,
        to: Location,
    },
    Call(Callee, Vec<(Reg, Argument)>),
}

impl Op {
    pub(crate) fn copy(value: impl Into<Value>) -> Self {
        Self::Copy(Width::W64, value.into())
    }

    pub(crate) fn alu(width: Width, op: AluOp, left: impl Into<Value>, right: impl Into<Value>) -> Self {
        Self::Alu { width, op, left: left.into(), right: right.into() }
    }

    pub(crate) fn zero_extend(value: impl Into<Value>) -> Self {
        Self::alu(Width::W32, AluOp::And, value, LOW)
    }

    pub(crate) fn displace(pointer: impl Into<Value>, distance: i64) -> Self {
        let (left, right) = (pointer.into(), Value::Const(distance as u64));
        Self::Pointer { width: Width::W64, op: AluOp::Add, left, right }
    }

    /// The operands of a [`Self::displace`].
    pub(crate) fn displacement(&self) -> Option<(Value, i64)> {
        match *self {
            Self::Pointer { width: Width::W64, op: AluOp::Add, left, right: Value::Const(distance) } => {
                Some((left, distance as i64))
            }
            _ => None,
        }
    }

    /// Whether it is a call, or changes memory.
    pub(crate) fn has_effect(&self) -> bool {
        matches!(self, Self::Store(..) | Self::AtomicAdd(..) | Self::Transfer { .. } | Self::Call(..))
    }

    /// Whether it must run even if its result is unused.
    pub(crate) fn must_run(&self) -> bool {
        match *self {
            Self::Call(Callee::Helper(helper), _) => {
                helper != Helper::MAP_LOOKUP_ELEM
                    && !matches!(helper.effect(), Effect::ReadsClock | Effect::ReadsCpu)
            }
            _ => self.has_effect(),
        }
    }

    /// Whether it is certain not to change `place`.
    pub(crate) fn preserves(&self, place: Location) -> bool {
        match *self {
            Self::Store(to, _) | Self::AtomicAdd(to, _) | Self::Transfer { to, .. } => !to.may_overlap(place),
            _ => !self.has_effect(),
        }
    }

    /// Whether it is certain neither to read nor to change `place`.
    pub(crate) fn ignores(&self, place: Location) -> bool {
        let reads =
            matches!(*self, Self::Load(from) | Self::Transfer { from, .. } if from.may_overlap(place));
        !reads && self.preserves(place)
    }

    pub(crate) fn places_mut(&mut self) -> SmallVec<[&mut Location; 2]> {
        match self {
            Self::Load(place) | Self::Store(place, _) | Self::AtomicAdd(place, _) => smallvec![place],
            Self::Transfer { from, to } => smallvec![from, to],
            Self::Call(_, arguments) => (arguments.iter_mut())
                .filter_map(
                    |(_, argument)| if let Argument::Buffer(place) = argument { Some(place) } else { None },
                )
                .collect(),
            _ => SmallVec::new(),
        }
    }

    pub(crate) fn places(&self) -> SmallVec<[Location; 2]> {
        self.clone().places_mut().into_iter().map(|place| *place).collect()
    }

    /// The memory that it accesses, if it is a load, a store or an atomic add.
    pub(crate) fn accessed(&self) -> Option<Location> {
        match *self {
            Self::Load(place) | Self::Store(place, _) | Self::AtomicAdd(place, _) => Some(place),
            _ => None,
        }
    }

    /// The same access, at another place.
    pub(crate) fn moved_to(&self, place: Location) -> Self {
        let mut moved = self.clone();
        moved.places_mut().into_iter().for_each(|old| *old = place);
        moved
    }

    pub(crate) fn operands_mut(&mut self) -> SmallVec<[&mut Value; 2]> {
        match self {
            Self::Parameter(_) | Self::FrameAddress(_) | Self::Map(_) | Self::Data(..) => SmallVec::new(),
            Self::Phi(incoming) => incoming.iter_mut().map(|(_, value)| value).collect(),
            Self::Copy(_, value) | Self::Swap(_, value) | Self::Conceal(value) => smallvec![value],
            Self::Alu { left, right, .. } | Self::Pointer { left, right, .. } => smallvec![left, right],
            Self::Load(place) => smallvec![&mut place.base],
            Self::Store(place, value) | Self::AtomicAdd(place, value) => smallvec![&mut place.base, value],
            Self::Transfer { from, to } => smallvec![&mut from.base, &mut to.base],
            Self::Call(_, arguments) => (arguments.iter_mut())
                .filter_map(
                    |(_, argument)| if let Argument::Value(value) = argument { Some(value) } else { None },
                )
                .collect(),
        }
    }

    /// The variables that it reads, other than the frame pointer.
    pub(crate) fn reads(&self) -> SmallVec<[Var; 4]> {
        variables(self.clone().operands_mut())
    }
}

fn variables(operands: SmallVec<[&mut Value; 2]>) -> SmallVec<[Var; 4]> {
    operands.into_iter().filter_map(|value| value.var()).filter(|&var| var != Var::FRAME).collect()
}

pub(crate) fn is_commutative(op: AluOp) -> bool {
    matches!(op, AluOp::Add | AluOp::Mul | AluOp::And | AluOp::Or | AluOp::Xor)
}

#[derive(Clone, Debug)]
pub(crate) struct Inst {
    pub(crate) dst: Option<Var>,
    pub(crate) op: Op,
    /// The instruction of the input that it stands for, which gives its source line.
    pub(crate) origin: Slot,
    /// For an access of the input that goes through a pointer, where it may start in each area.
    /// For a call, the bytes that it may access through pointers.
    pub(crate) reach: Vec<Reach>,
}

impl Inst {
    pub(crate) fn assign(dst: Var, op: Op, origin: Slot) -> Self {
        Self { dst: Some(dst), ..Self::effect(op, origin) }
    }

    pub(crate) fn effect(op: Op, origin: Slot) -> Self {
        Self { dst: None, op, origin, reach: Vec::new() }
    }

    /// The helper, the map and the other arguments, if it calls a helper with a map as its first.
    pub(crate) fn map_call(&self) -> Option<(Helper, MapId, Vec<Argument>)> {
        let Op::Call(Callee::Helper(helper), arguments) = &self.op else { return None };
        let [(_, Argument::Map(map)), others @ ..] = &arguments[..] else { return None };
        Some((*helper, *map, others.iter().map(|&(_, argument)| argument).collect()))
    }

    /// The access without its pointer, if it always reaches the same bytes of the frame.
    pub(crate) fn fixed_in_frame(self) -> Self {
        match (&self.reach[..], self.op.accessed()) {
            ([only], Some(place)) if let (Area::Frame, Some(offset)) = (only.area, only.offsets.exact()) => {
                let op = self.op.moved_to(Location::in_frame(offset as i32, place.bytes));
                Self { op, reach: Vec::new(), ..self }
            }
            _ => self,
        }
    }

    pub(crate) fn calls_function(&self) -> bool {
        matches!(self.op, Op::Call(Callee::Function(_), _))
    }

    pub(crate) fn is_phi(&self) -> bool {
        matches!(self.op, Op::Phi(_))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Test {
    pub(crate) width: Width,
    pub(crate) cond: Cond,
    pub(crate) left: Value,
    pub(crate) right: Value,
}

impl Test {
    pub(crate) fn new(width: Width, cond: Cond, left: impl Into<Value>, right: impl Into<Value>) -> Self {
        Self { width, cond, left: left.into(), right: right.into() }
    }

    /// The outcome, if both operands are constants.
    pub(crate) fn outcome(self) -> Option<bool> {
        Some(self.cond.holds(self.width, self.left.constant()?, self.right.constant()?))
    }
}

/// How a block ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum End {
    Goto(Block),
    Branch { test: Test, taken: Block, otherwise: Block },
    Return(Option<Value>),
}

impl End {
    pub(crate) fn successors_mut(&mut self) -> SmallVec<[&mut Block; 2]> {
        match self {
            Self::Goto(next) => smallvec![next],
            Self::Branch { taken, otherwise, .. } => smallvec![taken, otherwise],
            Self::Return(_) => SmallVec::new(),
        }
    }

    pub(crate) fn successors(mut self) -> SmallVec<[Block; 2]> {
        self.successors_mut().into_iter().map(|block| *block).collect()
    }

    pub(crate) fn operands_mut(&mut self) -> SmallVec<[&mut Value; 2]> {
        match self {
            Self::Branch { test, .. } => smallvec![&mut test.left, &mut test.right],
            Self::Return(Some(value)) => smallvec![value],
            Self::Goto(_) | Self::Return(None) => SmallVec::new(),
        }
    }

    pub(crate) fn reads(mut self) -> SmallVec<[Var; 4]> {
        variables(self.operands_mut())
    }
}
