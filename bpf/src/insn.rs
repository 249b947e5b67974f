//! Decoded instructions. Jump targets are absolute, and maps are named by their index in the program.

use std::fmt;

use crate::{AluOp, AtomicOp, ByteOrder, Cond, Helper, MapId, Size, Width};

/// The index of an 8-byte slot of a program, as libbpf links it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot(pub u32);

impl Slot {
    /// The slot as an index into a table with an entry for each.
    pub fn index(self) -> usize {
        self.0 as usize
    }

    /// The slot after `insn`, if that is in this one.
    pub fn after(self, insn: Insn) -> Self {
        Self(self.0 + insn.slots())
    }

    /// Where a jump from here by `distance` lands. One before the start wraps to far past the end.
    pub(crate) fn jump_by(self, distance: i32) -> Self {
        Self(self.0.wrapping_add(1).wrapping_add_signed(distance))
    }

    /// The distance that a jump from here to `target` encodes.
    pub fn distance_to(self, target: Self) -> i32 {
        target.0.wrapping_sub(self.0).wrapping_sub(1) as i32
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One of the eleven registers. R0 holds results, R1 to R5 arguments, and R10 the frame pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[expect(missing_docs, reason = "they are numbered")]
pub enum Reg {
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    R6,
    R7,
    R8,
    R9,
    R10,
}

impl Reg {
    /// Every register, in order.
    pub const ALL: [Self; 11] = {
        use Reg::*;
        [R0, R1, R2, R3, R4, R5, R6, R7, R8, R9, R10]
    };
    /// The registers that carry arguments, and that a call leaves undefined.
    pub const ARGUMENTS: [Self; 5] = [Self::R1, Self::R2, Self::R3, Self::R4, Self::R5];
    /// The registers that a call preserves, besides the frame pointer.
    pub const CALLEE_SAVED: [Self; 4] = [Self::R6, Self::R7, Self::R8, Self::R9];

    /// The register with this number.
    pub fn new(number: u8) -> Option<Self> {
        Self::ALL.get(usize::from(number)).copied()
    }

    /// The register's number.
    pub fn index(self) -> usize {
        self as usize
    }
}

impl fmt::Display for Reg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "r{}", self.index())
    }
}

/// The second operand of an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    /// A register.
    Reg(Reg),
    /// A constant, sign-extended to 64 bits.
    Imm(i32),
}

impl Operand {
    /// The register, if it is one.
    pub fn reg(self) -> Option<Reg> {
        match self {
            Self::Reg(reg) => Some(reg),
            Self::Imm(_) => None,
        }
    }
}

/// An instruction of RFC 9669.
///
/// Decoding refuses unknown opcodes and reserved fields that are set. Everything else is for a
/// verifier to check: writes to R10, constant shifts and divisors, jump targets and map indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "each variant's text form explains its fields")]
pub enum Insn {
    /// `dst op= src`, moves included.
    Alu { width: Width, op: AluOp, dst: Reg, src: Operand },
    /// `dst = -dst`.
    Neg { width: Width, dst: Reg },
    /// `dst = (s8)src`: sign-extends the low `from` of `src` to `width` (cpu v4).
    MovSx { width: Width, from: Size, dst: Reg, src: Reg },
    /// `dst = be16 dst`. The result is zero-extended from `size`.
    Swap { order: ByteOrder, size: Size, dst: Reg },
    /// `dst = value ll`, in two slots.
    LoadImm64 { dst: Reg, value: u64 },
    /// `dst = map[name]`, in two slots.
    LoadMap { dst: Reg, map: MapId },
    /// `dst = &map[name] + offset`, in two slots: the address of global data.
    LoadMapValue { dst: Reg, map: MapId, offset: u32 },
    /// `dst = &target`, in two slots: a callback for a helper.
    LoadFunction { dst: Reg, target: Slot },
    /// `dst = *(u8 *)(base + offset)`; `signed` (cpu v4) extends the sign to 64 bits.
    Load { size: Size, signed: bool, dst: Reg, base: Reg, offset: i16 },
    /// `*(u8 *)(base + offset) = src`.
    Store { size: Size, base: Reg, offset: i16, src: Operand },
    /// `lock *(u32 *)(base + offset) += src`, and the forms that fetch.
    Atomic { width: Width, op: AtomicOp, base: Reg, offset: i16, src: Reg },
    /// `r0 = *(u8 *)skb[index + offset]`: `LD_ABS` or `LD_IND`, a big-endian load from the packet of the
    /// context in R6. It leaves R1 to R5 undefined, and returns 0 from the function if out of bounds.
    LoadPacket { size: Size, index: Option<Reg>, offset: i32 },
    /// `goto target`; `long` is `gotol` (cpu v4), with a 32-bit distance.
    Jump { target: Slot, long: bool },
    /// `if left cond right goto target`.
    Branch { width: Width, cond: Cond, left: Reg, right: Operand, target: Slot },
    /// `call target`: a BPF-to-BPF call.
    Call { target: Slot },
    /// `call bpf_map_lookup_elem`.
    CallHelper { helper: Helper },
    /// `exit`: returns R0.
    Exit,
    /// `.slot bits`: one slot that is none of the above, as a little-endian number. It is malformed, newer
    /// than the RFC, or listed in [`Program::unresolved`](crate::Program::unresolved).
    Unknown { bits: u64 },
}

impl Insn {
    /// How many slots it takes: 1 or 2.
    pub fn slots(self) -> u32 {
        match self {
            Self::LoadImm64 { .. }
            | Self::LoadMap { .. }
            | Self::LoadMapValue { .. }
            | Self::LoadFunction { .. } => 2,
            _ => 1,
        }
    }

    /// The slot that it jumps to, calls or takes the address of.
    pub fn target(mut self) -> Option<Slot> {
        self.target_mut().copied()
    }

    /// [`Self::target`], for changing.
    pub fn target_mut(&mut self) -> Option<&mut Slot> {
        match self {
            Self::Jump { target, .. }
            | Self::Branch { target, .. }
            | Self::Call { target }
            | Self::LoadFunction { target, .. } => Some(target),
            _ => None,
        }
    }

    /// The map that it refers to.
    pub fn map(self) -> Option<MapId> {
        match self {
            Self::LoadMap { map, .. } | Self::LoadMapValue { map, .. } => Some(map),
            _ => None,
        }
    }

    /// Whether execution can go on with the next instruction.
    pub fn falls_through(self) -> bool {
        !matches!(self, Self::Jump { .. } | Self::Exit)
    }

    /// Whether it leaves R1 to R5 undefined.
    pub fn clobbers_arguments(self) -> bool {
        matches!(self, Self::Call { .. } | Self::CallHelper { .. } | Self::LoadPacket { .. })
    }

    /// The register that receives its result.
    pub fn defines(self) -> Option<Reg> {
        match self {
            Self::Alu { dst, .. }
            | Self::Neg { dst, .. }
            | Self::MovSx { dst, .. }
            | Self::Swap { dst, .. }
            | Self::LoadImm64 { dst, .. }
            | Self::LoadMap { dst, .. }
            | Self::LoadMapValue { dst, .. }
            | Self::LoadFunction { dst, .. }
            | Self::Load { dst, .. } => Some(dst),
            Self::Atomic { op: AtomicOp::CompareExchange, .. }
            | Self::LoadPacket { .. }
            | Self::Call { .. }
            | Self::CallHelper { .. } => Some(Reg::R0),
            Self::Atomic { op, src, .. } => op.fetches().then_some(src),
            Self::Store { .. }
            | Self::Jump { .. }
            | Self::Branch { .. }
            | Self::Exit
            | Self::Unknown { .. } => None,
        }
    }

    /// The registers that it reads, except for a call's arguments, which depend on the callee.
    pub fn uses(self) -> impl Iterator<Item = Reg> {
        let used = match self {
            Self::Alu { op: AluOp::Mov, src, .. } => [src.reg(), None, None],
            Self::Alu { dst: first, src: second, .. }
            | Self::Store { base: first, src: second, .. }
            | Self::Branch { left: first, right: second, .. } => [Some(first), second.reg(), None],
            Self::Neg { dst: only, .. }
            | Self::Swap { dst: only, .. }
            | Self::MovSx { src: only, .. }
            | Self::Load { base: only, .. } => [Some(only), None, None],
            Self::Atomic { op, base, src, .. } => {
                [Some(base), Some(src), (op == AtomicOp::CompareExchange).then_some(Reg::R0)]
            }
            Self::LoadPacket { index, .. } => [Some(Reg::R6), index, None],
            Self::Exit => [Some(Reg::R0), None, None],
            _ => [None; 3],
        };
        used.into_iter().flatten()
    }
}
