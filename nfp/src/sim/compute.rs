//! The instructions that stay inside the core: the ALU, the shifter, the multiplier and the CSRs.

use super::bits::{Bits, Flags};
use super::fault::Problem;
use super::machine::{CONTEXT, Machine};
use super::wiring::Wired;
use crate::{AluOp, Amount, Csr, Form, ImmedKind, MulWidth, Shift, ShiftOp, Trust};

const ONE: Bits = Bits::known(1);

impl Machine {
    /// Executes an instruction that is neither a branch nor a command.
    #[inline(always)]
    pub(super) fn compute(
        &mut self,
        wired: &Wired,
        [left, right]: [Bits; 2],
        trust: Trust,
    ) -> Result<(), Problem> {
        let inferred = |bits: Bits| if trust == Trust::Inferred { bits } else { Bits::JUNK };
        let (result, flags) = match *wired.word.insn.as_form() {
            Form::Alu { op, .. } => {
                let (result, flags) = self.alu(left, op, right, trust)?;
                self.shared.previous_left = left;
                (result, flags)
            }
            Form::AluShift { op, shift, .. } => {
                let result = combine(left, op, self.shifted(right, shift));
                self.shared.previous_left = left;
                (result, Flags::logical(result))
            }
            Form::DoubleShift { amount, .. } => {
                let result = match self.amount(amount) {
                    Some(0) => inferred(right),
                    Some(amount) => left.funnel(right, amount),
                    None => Bits::JUNK,
                };
                (result, Flags::logical(inferred(result)))
            }
            Form::ArithmeticShift { amount, .. } => {
                let fill = self.shared.previous_result.map(|bits| (bits as i32 >> 31) as u32);
                let result = self.amount(amount).map_or(Bits::JUNK, |amount| fill.funnel(right, amount));
                (result, Flags::logical(inferred(result)))
            }
            Form::ByteAlign { big_endian, .. } => {
                let previous = std::mem::replace(&mut self.shared.previous_aligned, right);
                let result = match self.shared.byte_index.defined_under(3) {
                    Some(byte) if big_endian => previous.funnel(right, 32 - 8 * byte),
                    Some(byte) => inferred(right.funnel(previous, 8 * byte)),
                    None => Bits::JUNK,
                };
                (result, Flags::logical(inferred(result)))
            }
            Form::Immed { value, kind, .. } => {
                let (bits, mask) = kind.place(value);
                let result = match kind {
                    ImmedKind::Load { .. } => self.shared.csr_value.take().unwrap_or(Bits::known(bits)),
                    _ => left.merge(Bits::known(bits), mask),
                };
                (result, self.shared.flags)
            }
            Form::LoadField { bytes, shift, load_cc, .. } => {
                // The product has each of the four bits at the bottom of its own byte, among others.
                let mask = ((u32::from(bytes & 0xf) * 0x20_4081) & 0x0101_0101) * 0xff;
                let result = left.merge(self.shifted(right, shift), mask);
                (result, if load_cc { Flags::logical(result) } else { self.shared.flags })
            }
            Form::MulStep { width, step, .. } if step == width.steps() => {
                self.shared.product = multiply(left, right, width);
                (Bits::JUNK, Flags::JUNK)
            }
            Form::MulResult { high, .. } => (self.shared.product[usize::from(high)], Flags::JUNK),
            Form::CsrRead { csr } => {
                self.shared.csr_value = Some(self.read_csr(csr));
                (Bits::JUNK, Flags::JUNK)
            }
            Form::CsrWrite { csr, .. } => {
                self.write_csr(csr, right);
                (Bits::JUNK, Flags::JUNK)
            }
            // The earlier steps of a multiplication leave nothing that a program can see.
            _ => (Bits::JUNK, Flags::JUNK),
        };
        if !wired.keeps_flags {
            self.shared.flags = flags;
        }
        self.shared.previous_result = result;
        wired.dests.into_iter().for_each(|dest| *self.cell(dest) = result);
        Ok(())
    }

    #[inline(always)]
    fn alu(&self, a: Bits, op: AluOp, b: Bits, trust: Trust) -> Result<(Bits, Flags), Problem> {
        let logical = |result| (result, Flags::logical(result));
        let carry = || self.shared.flags.carry();
        let is_inferred = trust == Trust::Inferred;
        Ok(match op {
            AluOp::B => logical(b),
            AluOp::NotB => logical(!b),
            AluOp::And => logical(a & b),
            AluOp::NotAnd => logical(!a & b),
            AluOp::AndNot => logical(a & !b),
            AluOp::Or => logical(a | b),
            AluOp::Xor => logical(a ^ b),
            AluOp::Add => a.add_with_carry(b, Bits::ZERO),
            AluOp::Add8 => a.add_with_carry(b & Bits::known(0xff), Bits::ZERO),
            AluOp::Add16 => a.add_with_carry(b & Bits::known(0xffff), Bits::ZERO),
            AluOp::AddCarry => a.add_with_carry(b, carry()),
            AluOp::Sub => a.add_with_carry(!b, ONE),
            AluOp::ReverseSub => b.add_with_carry(!a, ONE),
            AluOp::SubCarry => {
                let (result, flags) = a.add_with_carry(!b, carry());
                (result, if is_inferred { flags } else { flags.without_zero() })
            }
            AluOp::FindFirstSet => {
                // With several bits set, that the lowest is found is an inference.
                let found = b.defined().filter(|&bits| bits.is_power_of_two() || bits != 0 && is_inferred);
                let zero_only = match b.is_zero() {
                    Some(true) => Bits::ZERO,
                    Some(false) => Bits { value: 1, undefined: !1 },
                    None => Bits::JUNK,
                };
                (
                    found.map_or(Bits::JUNK, |bits| Bits::known(bits.trailing_zeros())),
                    Flags::logical(zero_only),
                )
            }
            AluOp::PopCount1 | AluOp::PopCount2 => logical(Bits::JUNK),
            AluOp::PopCount3 => {
                (b.defined().map_or(Bits::JUNK, |bits| Bits::known(bits.count_ones())), Flags::JUNK)
            }
            AluOp::Crc => (b, if is_inferred { Flags::logical(b) } else { Flags::JUNK }),
            AluOp::CamClear
            | AluOp::CamReadTag
            | AluOp::CamWrite
            | AluOp::CamLookup
            | AluOp::CamWriteState
            | AluOp::CamReadState => return Err(Problem::NotModelled("the CAM, which all contexts share")),
        })
    }

    fn amount(&self, amount: Amount) -> Option<u32> {
        match amount {
            Amount::By(bits) => Some(bits.into()),
            Amount::Indirect => self.shared.previous_left.defined_under(31),
        }
    }

    #[inline(always)]
    fn shifted(&self, bits: Bits, shift: Shift) -> Bits {
        let shifted = match shift {
            Shift::RotateRight(amount) => Some(bits.map(|bits| bits.rotate_right(amount.into()))),
            Shift::Right(amount) => self.amount(amount).map(|amount| bits.map(|bits| bits >> amount)),
            Shift::Left(amount) => self.amount(amount).map(|amount| bits.map(|bits| bits << amount)),
        };
        shifted.unwrap_or(Bits::JUNK)
    }

    /// Other registers read as undefined: the time, and a CRC whose bit order is not settled, among them.
    /// The firmware supplies random numbers.
    fn read_csr(&self, csr: Csr) -> Bits {
        match csr {
            Csr::CONTEXT_STATUS => Bits { value: CONTEXT, undefined: !7 },
            _ => csr.lm_index().map_or(Bits::JUNK, |index| self.lm_indexes[index.number()]),
        }
    }

    fn write_csr(&mut self, csr: Csr, bits: Bits) {
        if let Some(index) = csr.lm_index() {
            self.lm_indexes[index.number()] = bits;
        }
        if csr.sets_xfer_index() {
            self.shared.xfer_index = bits;
        }
        if csr.sets_byte_index() {
            self.shared.byte_index = bits;
        }
    }
}

#[inline]
fn combine(a: Bits, op: ShiftOp, b: Bits) -> Bits {
    match op {
        ShiftOp::B => b,
        ShiftOp::NotB => !b,
        ShiftOp::And => a & b,
        ShiftOp::NotAnd => !a & b,
        ShiftOp::AndNot => a & !b,
        ShiftOp::Or => a | b,
    }
}

/// What the narrow multiplications make of operands that are too wide is unknown.
fn multiply(left: Bits, right: Bits, width: MulWidth) -> [Bits; 2] {
    let (left_excess, right_excess) = match width {
        MulWidth::W24x8 => (0xff00_0000, 0xffff_ff00),
        MulWidth::W16x16 => (0xffff_0000, 0xffff_0000),
        MulWidth::W32x32 => (0, 0),
    };
    let in_range = left.defined_under(left_excess) == Some(0) && right.defined_under(right_excess) == Some(0);
    if in_range { left.multiply(right) } else { [Bits::JUNK; 2] }
}
