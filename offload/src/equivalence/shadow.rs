//! The expression behind each register and each byte of memory, kept beside the interpreter's values.
//!
//! An expression is used only while it has the value that the interpreter has. So a helper or a callback
//! that changes something unseen just turns it into a constant.

use std::ops::Range;

use rustc_hash::FxHashMap;
use xdpfit_bpf::{AluOp, Interpreter, Operand, Reg, Size, Width};

use super::assignment::{Answer, Variable};
use super::expression::{Expr, Expressions, Op};

/// A byte of an expression, counted from the least significant.
#[derive(Clone, Copy, PartialEq, Eq)]
struct ByteOf(Expr, u32);

#[derive(Default)]
pub(super) struct Shadow {
    pub(super) expressions: Expressions,
    registers: [Option<Expr>; 11],
    /// The registers of each function that has made a call.
    callers: Vec<[Option<Expr>; 11]>,
    /// What the program has stored, by address; `None` for a constant.
    stored: FxHashMap<u64, Option<ByteOf>>,
    /// Where the packet's first byte was on arrival.
    packet_start: u64,
    /// The addresses of the made-up values.
    pub(super) values: Vec<(Range<u64>, Answer)>,
}

impl Shadow {
    pub(super) fn new(machine: &Interpreter<'_>) -> Self {
        Self { packet_start: machine.packet_pointer(), ..Self::default() }
    }

    /// The register's expression, unless it is a constant.
    pub(super) fn get(&self, machine: &Interpreter<'_>, reg: Reg) -> Option<Expr> {
        self.registers[reg.index()].filter(|&expr| self.expressions[expr].value == machine.reg(reg))
    }

    pub(super) fn set(&mut self, reg: Reg, expr: Option<Expr>) {
        self.registers[reg.index()] = expr.filter(|&expr| self.expressions[expr].depth > 0);
    }

    pub(super) fn operand(&mut self, machine: &Interpreter<'_>, operand: Operand) -> Expr {
        match operand {
            Operand::Reg(reg) => {
                self.get(machine, reg).unwrap_or_else(|| self.expressions.constant(machine.reg(reg)))
            }
            Operand::Imm(imm) => self.expressions.constant(imm as u64),
        }
    }

    /// The expressions of both operands, unless both are constants.
    pub(super) fn operands(
        &mut self,
        machine: &Interpreter<'_>,
        left: Reg,
        right: Operand,
    ) -> Option<[Expr; 2]> {
        self.get(machine, left).or_else(|| self.get(machine, right.reg()?))?;
        Some([self.operand(machine, Operand::Reg(left)), self.operand(machine, right)])
    }

    /// Saves or restores registers if the interpreter has entered or left a function.
    pub(super) fn follow_calls(&mut self, depth: usize) {
        while self.callers.len() < depth {
            self.callers.push(self.registers);
        }
        if let Some(saved) = self.callers.drain(depth..).next() {
            Reg::CALLEE_SAVED.iter().for_each(|reg| self.registers[reg.index()] = saved[reg.index()]);
        }
    }

    pub(super) fn store(&mut self, address: u64, size: Size, expr: Option<Expr>) {
        for byte in 0..size.bytes() {
            self.stored.insert(address.wrapping_add(byte.into()), expr.map(|expr| ByteOf(expr, byte)));
        }
    }

    pub(super) fn copy(&mut self, machine: &Interpreter<'_>, from: u64, to: u64, length: usize) {
        for (offset, &value) in (0..).zip(machine.read(from, length).unwrap_or_default()) {
            let byte = self.byte(machine, from + offset, value);
            self.stored.insert(to.wrapping_add(offset), byte);
        }
    }

    pub(super) fn load(&mut self, machine: &Interpreter<'_>, address: u64, size: Size) -> Option<Expr> {
        let values = machine.read(address, size.bytes() as usize)?;
        let mut bytes = [None; 8];
        for (offset, &value) in values.iter().enumerate() {
            bytes[offset] = self.byte(machine, address + offset as u64, value);
        }
        let bytes = &bytes[..values.len()];
        let ByteOf(first, _) = bytes.iter().find_map(|&byte| byte)?;
        if (0..).zip(bytes).all(|(offset, &byte)| byte == Some(ByteOf(first, offset))) {
            return Some(self.expressions.truncate(first, size));
        }
        let mut whole = None;
        for ((offset, &byte), &value) in (0..).zip(bytes).zip(values) {
            let part = self.extract(byte, value);
            let part = self.expressions.with_constant(part, AluOp::Lsh, 8 * offset);
            let join = |lower| self.expressions.add(Op::Alu(Width::W64, AluOp::Or, lower, part));
            whole = Some(whole.map_or(part, join));
        }
        whole
    }

    fn extract(&mut self, byte: Option<ByteOf>, value: u8) -> Expr {
        let Some(ByteOf(expr, position)) = byte else { return self.expressions.constant(value.into()) };
        let lowered = self.expressions.with_constant(expr, AluOp::Rsh, (8 * position).into());
        self.expressions.truncate(lowered, Size::Byte)
    }

    /// Where the byte at `address`, which is `value`, came from.
    fn byte(&mut self, machine: &Interpreter<'_>, address: u64, value: u8) -> Option<ByteOf> {
        let byte = match self.stored.get(&address) {
            Some(&stored) => stored?,
            None => ByteOf(self.expressions.variable(self.variable_at(machine, address)?, value.into()), 0),
        };
        (self.expressions[byte.0].value.to_le_bytes()[byte.1 as usize] == value).then_some(byte)
    }

    fn variable_at(&self, machine: &Interpreter<'_>, address: u64) -> Option<Variable> {
        if machine.packet_offset(address).is_some() {
            return Some(Variable::PacketByte(address.checked_sub(self.packet_start)? as u32));
        }
        let (range, answer) = self.values.iter().rfind(|(range, _)| range.contains(&address))?;
        Some(Variable::ValueByte(*answer, (address - range.start) as u32))
    }
}
