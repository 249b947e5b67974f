//! Instructions to and from their little-endian bits.
//!
//! Decoding reads only the fields that an opcode uses, and then encodes the result again. If the bits
//! differ, a reserved field was set, and the slot is [`Insn::Unknown`]. So the two directions cannot drift.

use crate::{AluOp, AtomicOp, ByteOrder, Cond, Helper, Insn, MapId, Operand, Reg, Size, Slot, Width};

const CLASS_LD: u8 = 0;
const CLASS_LDX: u8 = 1;
const CLASS_ST: u8 = 2;
const CLASS_STX: u8 = 3;
const CLASS_ALU32: u8 = 4;
const CLASS_JMP64: u8 = 5;
const CLASS_JMP32: u8 = 6;
const CLASS_ALU64: u8 = 7;

const MODE_ABS: u8 = 0x20;
const MODE_IND: u8 = 0x40;
const MODE_MEM: u8 = 0x60;
const MODE_MEMSX: u8 = 0x80;
const MODE_ATOMIC: u8 = 0xc0;

const SOURCE_REG: u8 = 0x08;
const OP_NEG: u8 = 0x80;
const OP_MOV: u8 = 0xb0;
const OP_SWAP: u8 = 0xd0;
const OP_JUMP: u8 = 0x00;

pub(crate) const OPCODE_WIDE: u8 = 0x18;
pub(crate) const OPCODE_CALL: u8 = 0x85;
const OPCODE_EXIT: u8 = 0x95;

// What the source field of a wide load or a call says about the immediate.
pub(crate) const PSEUDO_CALL: u8 = 1;
pub(crate) const PSEUDO_KFUNC_CALL: u8 = 2;
pub(crate) const PSEUDO_BTF_ID: u8 = 3;
pub(crate) const PSEUDO_FUNC: u8 = 4;
pub(crate) const PSEUDO_MAP_IDX: u8 = 5;
pub(crate) const PSEUDO_MAP_IDX_VALUE: u8 = 6;

/// The fields of one slot.
#[derive(Clone, Copy, Default)]
pub(crate) struct Fields {
    pub(crate) opcode: u8,
    pub(crate) dst: u8,
    pub(crate) src: u8,
    pub(crate) offset: i16,
    pub(crate) imm: i32,
}

impl Fields {
    pub(crate) fn from_bits(bits: u64) -> Self {
        let [opcode, registers, ..] = bits.to_le_bytes();
        let (offset, imm) = ((bits >> 16) as i16, (bits >> 32) as i32);
        Self { opcode, dst: registers & 15, src: registers >> 4, offset, imm }
    }

    pub(crate) fn bits(self) -> u64 {
        let low = u64::from(self.opcode) | u64::from(self.dst) << 8 | u64::from(self.src) << 12;
        low | u64::from(self.offset as u16) << 16 | u64::from(self.imm as u32) << 32
    }

    fn new(opcode: u8, dst: Reg, offset: i16) -> Self {
        Self { opcode, dst: dst as u8, offset, ..Self::default() }
    }

    fn src(self, src: Reg) -> Self {
        Self { src: src as u8, ..self }
    }

    fn imm(self, imm: i32) -> Self {
        Self { imm, ..self }
    }

    fn operand(self, operand: Operand) -> Self {
        match operand {
            Operand::Reg(reg) => Self { opcode: self.opcode | SOURCE_REG, ..self.src(reg) },
            Operand::Imm(imm) => self.imm(imm),
        }
    }
}

/// An operation's bits of the opcode, and the offset field that marks it as signed.
fn alu_code(op: AluOp) -> (u8, i16) {
    match op {
        AluOp::Add => (0x00, 0),
        AluOp::Sub => (0x10, 0),
        AluOp::Mul => (0x20, 0),
        AluOp::Div => (0x30, 0),
        AluOp::SDiv => (0x30, 1),
        AluOp::Or => (0x40, 0),
        AluOp::And => (0x50, 0),
        AluOp::Lsh => (0x60, 0),
        AluOp::Rsh => (0x70, 0),
        AluOp::Mod => (0x90, 0),
        AluOp::SMod => (0x90, 1),
        AluOp::Xor => (0xa0, 0),
        AluOp::Mov => (OP_MOV, 0),
        AluOp::Arsh => (0xc0, 0),
    }
}

fn cond_code(cond: Cond) -> u8 {
    match cond {
        Cond::Eq => 0x10,
        Cond::Gt => 0x20,
        Cond::Ge => 0x30,
        Cond::Set => 0x40,
        Cond::Ne => 0x50,
        Cond::SGt => 0x60,
        Cond::SGe => 0x70,
        Cond::Lt => 0xa0,
        Cond::Le => 0xb0,
        Cond::SLt => 0xc0,
        Cond::SLe => 0xd0,
    }
}

fn size_code(size: Size) -> u8 {
    match size {
        Size::Word => 0x00,
        Size::Half => 0x08,
        Size::Byte => 0x10,
        Size::Double => 0x18,
    }
}

fn atomic_code(op: AtomicOp) -> i32 {
    let code = match op {
        AtomicOp::Exchange => 0xe0,
        AtomicOp::CompareExchange => 0xf0,
        _ => alu_code(op.alu_op()).0,
    };
    i32::from(code) | i32::from(op.fetches())
}

fn alu_class(width: Width) -> u8 {
    if width == Width::W32 { CLASS_ALU32 } else { CLASS_ALU64 }
}

impl Insn {
    /// The bits of the instruction in `slot`, and of the next slot if it takes two. A map is encoded by
    /// its index (`BPF_PSEUDO_MAP_IDX`). `None` if a jump is too far for its 16-bit field.
    pub fn encode(self, slot: Slot) -> Option<(u64, Option<u64>)> {
        let short_distance = |target| i16::try_from(slot.distance_to(target)).ok();
        let wide = |dst, src, low: u32, high: u32| {
            let first = Fields { src, ..Fields::new(OPCODE_WIDE, dst, 0) }.imm(low as i32);
            Some((first.bits(), Some(u64::from(high) << 32)))
        };
        let bare = |opcode| Fields { opcode, ..Fields::default() };
        let fields = match self {
            Self::LoadImm64 { dst, value } => return wide(dst, 0, value as u32, (value >> 32) as u32),
            Self::LoadMap { dst, map } => return wide(dst, PSEUDO_MAP_IDX, map.0, 0),
            Self::LoadMapValue { dst, map, offset } => return wide(dst, PSEUDO_MAP_IDX_VALUE, map.0, offset),
            Self::LoadFunction { dst, target } => {
                return wide(dst, PSEUDO_FUNC, slot.distance_to(target) as u32, 0);
            }
            Self::Alu { width, op, dst, src } => {
                let (code, offset) = alu_code(op);
                Fields::new(alu_class(width) | code, dst, offset).operand(src)
            }
            Self::Neg { width, dst } => Fields::new(alu_class(width) | OP_NEG, dst, 0),
            Self::MovSx { width, from, dst, src } => {
                Fields::new(alu_class(width) | OP_MOV | SOURCE_REG, dst, from.bits() as i16).src(src)
            }
            Self::Swap { order, size, dst } => {
                let class = match order {
                    ByteOrder::Little => CLASS_ALU32,
                    ByteOrder::Big => CLASS_ALU32 | SOURCE_REG,
                    ByteOrder::Reversed => CLASS_ALU64,
                };
                Fields::new(class | OP_SWAP, dst, 0).imm(size.bits() as i32)
            }
            Self::Load { size, signed, dst, base, offset } => {
                let mode = if signed { MODE_MEMSX } else { MODE_MEM };
                Fields::new(CLASS_LDX | mode | size_code(size), dst, offset).src(base)
            }
            Self::Store { size, base, offset, src: Operand::Reg(src) } => {
                Fields::new(CLASS_STX | MODE_MEM | size_code(size), base, offset).src(src)
            }
            Self::Store { size, base, offset, src: Operand::Imm(imm) } => {
                Fields::new(CLASS_ST | MODE_MEM | size_code(size), base, offset).imm(imm)
            }
            Self::Atomic { width, op, base, offset, src } => {
                let opcode = CLASS_STX | MODE_ATOMIC | size_code(width.size());
                Fields::new(opcode, base, offset).src(src).imm(atomic_code(op))
            }
            Self::LoadPacket { size, index: None, offset } => {
                bare(CLASS_LD | MODE_ABS | size_code(size)).imm(offset)
            }
            Self::LoadPacket { size, index: Some(index), offset } => {
                bare(CLASS_LD | MODE_IND | size_code(size)).src(index).imm(offset)
            }
            Self::Jump { target, long: true } => bare(CLASS_JMP32 | OP_JUMP).imm(slot.distance_to(target)),
            Self::Jump { target, long: false } => {
                Fields { offset: short_distance(target)?, ..bare(CLASS_JMP64 | OP_JUMP) }
            }
            Self::Branch { width, cond, left, right, target } => {
                let class = if width == Width::W32 { CLASS_JMP32 } else { CLASS_JMP64 };
                Fields::new(class | cond_code(cond), left, short_distance(target)?).operand(right)
            }
            Self::Call { target } => {
                Fields { src: PSEUDO_CALL, ..bare(OPCODE_CALL) }.imm(slot.distance_to(target))
            }
            Self::CallHelper { helper } if helper.is_kernel_function() => {
                Fields { src: PSEUDO_KFUNC_CALL, ..bare(OPCODE_CALL) }.imm(helper.0 as i32)
            }
            Self::CallHelper { helper } => bare(OPCODE_CALL).imm(helper.0 as i32),
            Self::Exit => bare(OPCODE_EXIT),
            Self::Unknown { bits } => Fields::from_bits(bits),
        };
        Some((fields.bits(), None))
    }

    /// The instruction in `slot`, given its bits and those of the next slot, if there is one.
    pub fn decode(slot: Slot, bits: u64, next: Option<u64>) -> Self {
        let exact = |insn: &Self| insn.encode(slot) == Some((bits, next.filter(|_| insn.slots() == 2)));
        decode_loosely(slot, Fields::from_bits(bits), next).filter(exact).unwrap_or(Self::Unknown { bits })
    }
}

fn decode_loosely(slot: Slot, fields: Fields, next: Option<u64>) -> Option<Insn> {
    let Fields { opcode, offset, imm, .. } = fields;
    let (dst, src) = (Reg::new(fields.dst)?, Reg::new(fields.src)?);
    let (class, code, mode) = (opcode & 7, opcode & 0xf0, opcode & 0xe0);
    let operand = if opcode & SOURCE_REG != 0 { Operand::Reg(src) } else { Operand::Imm(imm) };
    let width = if matches!(class, CLASS_ALU32 | CLASS_JMP32) { Width::W32 } else { Width::W64 };
    let size = Size::ALL.into_iter().find(|&size| size_code(size) == opcode & 0x18)?;
    Some(match class {
        CLASS_LD if opcode == OPCODE_WIDE => {
            let (low, high) = (imm as u32, (next? >> 32) as u32);
            match fields.src {
                PSEUDO_MAP_IDX => Insn::LoadMap { dst, map: MapId(low) },
                PSEUDO_MAP_IDX_VALUE => Insn::LoadMapValue { dst, map: MapId(low), offset: high },
                PSEUDO_FUNC => Insn::LoadFunction { dst, target: slot.jump_by(imm) },
                _ => Insn::LoadImm64 { dst, value: u64::from(high) << 32 | u64::from(low) },
            }
        }
        CLASS_LD if size != Size::Double => {
            Insn::LoadPacket { size, index: (mode == MODE_IND).then_some(src), offset: imm }
        }
        CLASS_LDX => {
            let signed = mode == MODE_MEMSX && size != Size::Double;
            Insn::Load { size, signed, dst, base: src, offset }
        }
        CLASS_ST => Insn::Store { size, base: dst, offset, src: Operand::Imm(imm) },
        CLASS_STX if mode == MODE_ATOMIC => {
            let op = AtomicOp::ALL.into_iter().find(|&op| atomic_code(op) == imm)?;
            let width = if size == Size::Word { Width::W32 } else { Width::W64 };
            Insn::Atomic { width, op, base: dst, offset, src }
        }
        CLASS_STX => Insn::Store { size, base: dst, offset, src: Operand::Reg(src) },
        CLASS_ALU32 | CLASS_ALU64 => match code {
            OP_NEG => Insn::Neg { width, dst },
            OP_MOV if offset != 0 => {
                let from = Size::from_bits(offset as u32).filter(|&from| from < width.size())?;
                Insn::MovSx { width, from, dst, src }
            }
            OP_SWAP => {
                let order = match (width, operand) {
                    (Width::W64, _) => ByteOrder::Reversed,
                    (Width::W32, Operand::Reg(_)) => ByteOrder::Big,
                    (Width::W32, Operand::Imm(_)) => ByteOrder::Little,
                };
                Insn::Swap {
                    order,
                    size: Size::from_bits(imm as u32).filter(|&size| size != Size::Byte)?,
                    dst,
                }
            }
            _ => {
                let op = AluOp::ALL.into_iter().find(|&op| alu_code(op) == (code, offset))?;
                Insn::Alu { width, op, dst, src: operand }
            }
        },
        CLASS_JMP32 | CLASS_JMP64 => match opcode {
            OPCODE_EXIT => Insn::Exit,
            OPCODE_CALL if fields.src == PSEUDO_CALL => Insn::Call { target: slot.jump_by(imm) },
            OPCODE_CALL => Insn::CallHelper { helper: Helper(imm as u32) },
            _ if code == OP_JUMP => {
                let long = class == CLASS_JMP32;
                Insn::Jump { target: slot.jump_by(if long { imm } else { offset.into() }), long }
            }
            _ => {
                let cond = Cond::ALL.into_iter().find(|&cond| cond_code(cond) == code)?;
                Insn::Branch { width, cond, left: dst, right: operand, target: slot.jump_by(offset.into()) }
            }
        },
        _ => return None,
    })
}
