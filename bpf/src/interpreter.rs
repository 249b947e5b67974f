//! The reference interpreter: the plainest reading of the instruction set, checked against the kernel.
//!
//! It trusts nothing about the program. Every access is checked, so an unverified program gets a
//! [`Fault`] at worst. It runs one instruction at a time, and its registers can be read and changed in
//! between, which is how traces and zero-extension marks are tested.

mod calls;
mod helpers;
mod memory;

use xdpfit_world::{Verdict, World};

use self::calls::Caller;
use self::memory::Memory;
use crate::{AtomicOp, Helper, Insn, MapId, Operand, Program, Reg, Size, Slot};

/// The kernel's limit on nested calls, the entry function included.
const MAX_FRAMES: usize = 8;

/// Far more than the million that a verified program without global functions can take.
const MAX_STEPS: u32 = 1 << 26;

/// Fills registers that hold nothing, so that a use of one shows in the result.
const UNDEFINED: u64 = 0xdead_beef_dead_beef;

/// The program did something that has no defined result, or that the interpreter does not model.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("instruction {slot}: {kind}")]
#[non_exhaustive]
pub struct Fault {
    /// The instruction.
    pub slot: Slot,
    /// What it did.
    pub kind: FaultKind,
}

/// The kinds of [`Fault`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FaultKind {
    /// Execution reached a slot that holds no instruction which can be run.
    #[error("there is no valid instruction here")]
    InvalidInstruction,
    /// An access at this address is out of bounds, or writes to read-only memory.
    #[error("invalid access at address {0:#x}")]
    InvalidAccess(u64),
    /// A helper was given something other than a map.
    #[error("the argument is not a map")]
    NotAMap,
    /// Calls are nested too deeply.
    #[error("calls are nested more than {MAX_FRAMES} deep")]
    CallsTooDeep,
    /// The program seems not to end.
    #[error("the program has not ended after {MAX_STEPS} instructions")]
    TooManySteps,
    /// A helper that is not modelled.
    #[error("the interpreter does not have the helper {0}")]
    UnsupportedHelper(Helper),
    /// A use of a map that its type does not allow, or that is not modelled.
    #[error("the interpreter does not have maps of type {0}")]
    UnsupportedMap(crate::MapKind),
    /// An access to the context at this offset, where the interpreter has no field.
    #[error("the interpreter does not have the context field at offset {0}")]
    UnsupportedField(u64),
}

impl FaultKind {
    /// Whether the program may be sound, and only needs more of the kernel than is modelled.
    pub fn is_unsupported(&self) -> bool {
        matches!(self, Self::UnsupportedHelper(_) | Self::UnsupportedMap(_) | Self::UnsupportedField(_))
    }
}

/// One run of a program on a world's current packet.
///
/// Pointers have values of the interpreter's own, with a non-zero high half.
pub struct Interpreter<'a> {
    /// The program that the run started with.
    first: &'a Program,
    program: &'a Program,
    tail_calls: u32,
    memory: Memory<'a>,
    registers: [u64; 11],
    slot: Slot,
    callers: Vec<Caller<'a>>,
    steps: u32,
}

/// Runs `program` on the world's current packet.
pub fn interpret(program: &Program, world: &mut World) -> Result<Verdict, Fault> {
    let mut interpreter = Interpreter::new(program, world);
    loop {
        if let Some(r0) = interpreter.step()? {
            return Ok(Verdict::new(program.kind, r0 as u32));
        }
    }
}

impl<'a> Interpreter<'a> {
    /// Stops before the first instruction. The world's maps must have been made from the program's.
    pub fn new(program: &'a Program, world: &'a mut World) -> Self {
        let mut registers = [UNDEFINED; 11];
        registers[Reg::R1.index()] = memory::CONTEXT_POINTER;
        registers[Reg::R10.index()] = memory::frame_pointer(0);
        let memory = Memory::new(program.kind, world);
        Self {
            first: program,
            program,
            tail_calls: 0,
            memory,
            registers,
            slot: Slot(0),
            callers: Vec::new(),
            steps: 0,
        }
    }

    /// The world, as the run has left it so far.
    pub fn world(&self) -> &World {
        self.memory.world
    }

    /// The world, for changing between two instructions.
    pub fn world_mut(&mut self) -> &mut World {
        self.memory.world
    }

    /// The pointer to the packet's first byte.
    pub fn packet_pointer(&self) -> u64 {
        self.memory.packet_pointer()
    }

    /// The program that [`Self::slot`] is in: the first, or after a tail call one of its
    /// [`tail_callees`](Program::tail_callees).
    pub fn program(&self) -> &'a Program {
        self.program
    }

    /// The instruction that runs next.
    pub fn slot(&self) -> Slot {
        self.slot
    }

    /// The calls that have not yet returned, outermost first.
    pub fn call_sites(&self) -> impl ExactSizeIterator<Item = Slot> {
        self.callers.iter().map(|caller| caller.call)
    }

    /// The value of a register.
    pub fn reg(&self, reg: Reg) -> u64 {
        self.registers[reg.index()]
    }

    /// Changes a register.
    pub fn set_reg(&mut self, reg: Reg, value: u64) {
        self.registers[reg.index()] = value;
    }

    /// The bytes at `address`, if the program may read them.
    pub fn read(&self, address: u64, length: usize) -> Option<&[u8]> {
        self.memory.bytes(address, length).ok()
    }

    /// How far `address` is from the start of the packet, if it is a pointer to the packet or past it.
    pub fn packet_offset(&self, address: u64) -> Option<usize> {
        self.memory.packet_offset(address)
    }

    /// Runs one instruction. Returns R0 if that ended the program.
    #[inline]
    pub fn step(&mut self) -> Result<Option<u64>, Fault> {
        let slot = self.slot;
        match self.execute().map_err(|kind| Fault { slot, kind })? {
            Some(next) => self.slot = next,
            None => return Ok(Some(self.reg(Reg::R0))),
        }
        Ok(None)
    }

    /// The world's number for a map of the running program. A rewrite of the first program may have renumbered
    /// its maps, and not those of its tail callees.
    fn in_world(&self, map: MapId) -> MapId {
        match self.program.maps.get(map.index()) {
            Some(def) if self.tail_calls != 0 => {
                self.memory.world.maps.find(&def.name).unwrap_or(MapId(u32::MAX))
            }
            _ => map,
        }
    }

    fn operand(&self, operand: Operand) -> u64 {
        match operand {
            Operand::Reg(reg) => self.reg(reg),
            Operand::Imm(imm) => imm as u64,
        }
    }

    fn address(&self, base: Reg, offset: i16) -> u64 {
        self.reg(base).wrapping_add_signed(offset.into())
    }

    /// Returns the next slot, or `None` at the end of the program.
    #[inline]
    fn execute(&mut self) -> Result<Option<Slot>, FaultKind> {
        if self.steps == MAX_STEPS {
            return Err(FaultKind::TooManySteps);
        }
        self.steps += 1;
        let insn = self.program.code.get(self.slot).ok_or(FaultKind::InvalidInstruction)?;
        match insn {
            Insn::Alu { width, op, dst, src } => {
                self.set_reg(dst, op.apply(width, self.reg(dst), self.operand(src)))
            }
            Insn::Neg { width, dst } => {
                self.set_reg(dst, width.size().truncate(self.reg(dst).wrapping_neg()))
            }
            Insn::MovSx { width, from, dst, src } => {
                self.set_reg(dst, width.size().truncate(from.sign_extend(self.reg(src)) as u64));
            }
            Insn::Swap { order, size, dst } => self.set_reg(dst, order.apply(size, self.reg(dst))),
            Insn::LoadImm64 { dst, value } => self.set_reg(dst, value),
            Insn::LoadMap { dst, map } => self.set_reg(dst, memory::map_pointer(self.in_world(map))),
            Insn::LoadMapValue { dst, map, offset } => {
                self.set_reg(dst, memory::data_pointer(self.in_world(map), offset))
            }
            Insn::LoadFunction { dst, target } => self.set_reg(dst, memory::function_pointer(target)),
            Insn::Load { size, signed, dst, base, offset } => {
                let value = self.memory.load(self.address(base, offset), size)?;
                self.set_reg(dst, if signed { size.sign_extend(value) as u64 } else { value });
            }
            Insn::Store { size, base, offset, src } => {
                self.memory.store(self.address(base, offset), size, self.operand(src))?;
            }
            Insn::Atomic { width, op, base, offset, src } => {
                let (address, size) = (self.address(base, offset), width.size());
                let old = self.memory.load(address, size)?;
                if op != AtomicOp::CompareExchange || old == size.truncate(self.reg(Reg::R0)) {
                    self.memory.store(address, size, op.alu_op().apply(width, old, self.reg(src)))?;
                }
                if let Some(result) = insn.defines() {
                    self.set_reg(result, old);
                }
            }
            Insn::LoadPacket { size, index, offset } => {
                let offset = offset.wrapping_add(index.map_or(0, |index| self.reg(index) as i32));
                let value = self.load_packet(offset, size);
                self.finish_call(value.unwrap_or(0));
                if value.is_none() {
                    return self.leave_function();
                }
            }
            Insn::Jump { target, .. } => return Ok(Some(target)),
            Insn::Branch { width, cond, left, right, target } => {
                if cond.holds(width, self.reg(left), self.operand(right)) {
                    return Ok(Some(target));
                }
            }
            Insn::Call { target } => return self.enter_function().map(|()| Some(target)),
            Insn::CallHelper { helper } => return self.call_helper(helper).map(Some),
            Insn::Exit => return self.leave_function(),
            Insn::Unknown { .. } => return Err(FaultKind::InvalidInstruction),
        }
        Ok(Some(self.slot.after(insn)))
    }

    fn load_packet(&self, offset: i32, size: Size) -> Option<u64> {
        // Classic BPF reaches the link and network headers through these negative offsets.
        const LINK_HEADER: i32 = -0x20_0000;
        const NETWORK_HEADER: i32 = -0x10_0000;
        let start = match offset {
            0.. => offset,
            NETWORK_HEADER..0 => offset - NETWORK_HEADER + 14,
            LINK_HEADER..NETWORK_HEADER => offset - LINK_HEADER,
            _ => return None,
        };
        let bytes = self.memory.world.packet.bytes().get(start as usize..)?.get(..size.bytes() as usize)?;
        Some(bytes.iter().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }
}
