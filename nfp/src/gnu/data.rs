//! GNU's text for the instructions that compute.

use super::names::crc;
use super::{Printer, Raw};
use crate::insn::decode::{decode_amount, decode_shift};
use crate::insn::layout::{self, alu, csr, immed, load_field, multiply, restricted, shift, unrestricted};
use crate::insn::operand::FieldKind::{Restricted, Unrestricted};
use crate::{AluOp, Csr, MulWidth, Shift, ShiftOp};

/// The CSR through which `urd` and `uwr` reach the code store.
const CODE_STORE_DATA: Csr = Csr(4);

impl Printer {
    fn result_options(&mut self) {
        self.put_if(layout::WRITE_BOTH, ", gpr_wrboth");
        self.put_if(layout::PREDICATE_CC, ", predicate_cc");
    }

    fn alu_options(&mut self) {
        self.put_if(layout::NO_CC, ", no_cc");
        self.result_options();
    }

    pub(super) fn alu(&mut self) {
        let [left, right] = self.sources(Unrestricted);
        let dest = self.dest_field(Unrestricted, unrestricted::DEST, alu::DEST_BANK);
        let code = alu::OP.byte(self.word);
        match AluOp::from_code(code) {
            Some(AluOp::Crc) => self.crc(dest, left, right),
            Some(op) if op.is_mnemonic() => self.special_alu(op, dest, left, right),
            op => {
                self.put("alu[");
                self.dest(dest, ", ");
                match op {
                    Some(AluOp::B | AluOp::NotB) => self.put("--, "),
                    _ => self.operand(left, ", "),
                }
                match op {
                    Some(op) => self.put(op.name()),
                    None => self.fail(format_args!("<operator:{code:#x}>")),
                }
                self.put(", ");
                self.operand(right, "]");
            }
        }
        self.alu_options();
    }

    fn special_alu(&mut self, op: AluOp, dest: Raw, left: Raw, right: Raw) {
        self.put(op.name());
        if op == AluOp::CamClear {
            return;
        }
        self.put("[");
        match op {
            AluOp::PopCount1 | AluOp::PopCount2 => self.operand(right, "]"),
            AluOp::CamWrite | AluOp::CamWriteState => {
                self.operand(right, ", ");
                if op == AluOp::CamWrite {
                    self.operand(left, ", ");
                }
                self.put(format_args!("{}]", dest.field & 0xf));
            }
            AluOp::CamLookup => {
                self.dest(dest, ", ");
                self.operand(left, "]");
                if right.field & 3 != 0 {
                    let index = right.field >> 1 & 1 | right.field >> 3 & 2;
                    self.put(format_args!(", lm_addr{index}[{}]", right.field >> 2 & 3));
                }
            }
            _ => {
                self.dest(dest, ", ");
                self.operand(right, "]");
            }
        }
    }

    fn crc(&mut self, dest: Raw, left: Raw, right: Raw) {
        let settings = left.field as u8;
        self.put(if settings & crc::LITTLE_ENDIAN != 0 { "crc_le[" } else { "crc_be[" });
        match crc::TYPES[usize::from(settings >> crc::TYPE_SHIFT)] {
            Some(name) => self.put(format_args!("{name}, ")),
            None => self.fail(", <invalid CRC operator>, "),
        }
        self.dest(dest, ", ");
        self.operand(right, "]");
        if let bytes @ 1.. = usize::from(settings & crc::BYTES_MASK) {
            self.put(format_args!(", {}", crc::BYTES.get(bytes).unwrap_or(&"(null)")));
        }
        if settings & crc::BIT_SWAP != 0 {
            self.put(", bit_swap");
        }
    }

    pub(super) fn alu_shift(&mut self) {
        let [left, right] = self.sources(Restricted);
        let dest = self.dest_field(Restricted, restricted::DEST, alu::DEST_BANK);
        let (code, shift) = (shift::OP.byte(self.word), decode_shift(self.word));
        if code == shift::OP_BYTE_ALIGN {
            let is_little_endian = shift::KIND.byte(self.word) == shift::KIND_LEFT;
            self.put(if is_little_endian { "byte_align_le[" } else { "byte_align_be[" });
            self.dest(dest, ", ");
            self.operand(if is_little_endian { left } else { right }.lower_lm(), "]");
            return self.alu_options();
        }
        let op = ShiftOp::from_code(code);
        self.put(match (shift, op) {
            (None, _) => "dbl_shf[",
            (_, None) => "asr[",
            _ => "alu_shf[",
        });
        self.dest(dest, ", ");
        match (shift, op) {
            (_, None) => {}
            (None, _) => self.operand(left, ", "),
            (_, Some(op @ (ShiftOp::B | ShiftOp::NotB))) => self.put(format_args!("--, {}, ", op.name())),
            (_, Some(op)) => self.operand(left, &format!(", {}, ", op.name())),
        }
        self.operand(right, &format!(", {}]", shift.unwrap_or(Shift::Right(decode_amount(self.word)))));
        self.alu_options();
    }

    pub(super) fn load_field(&mut self) {
        let [dest, source] = self.sources(Restricted);
        self.put(if load_field::CLEAR.is_set(self.word) { "ld_field_w_clr[" } else { "ld_field[" });
        self.operand(dest.as_dest(self.word), &format!(", {:04b}, ", load_field::BYTES.get(self.word)));
        self.operand(source, "");
        match decode_shift(self.word) {
            Some(Shift::NONE) => {}
            Some(shift) => self.put(format_args!(", {shift}")),
            None => self.put(format_args!(", >>dbl{}", shift::AMOUNT.get(self.word))),
        }
        self.put("]");
        self.put_if(load_field::LOAD_CC, ", load_cc");
        self.result_options();
    }

    pub(super) fn immed(&mut self) {
        let word = self.word;
        let [a, b] = self.fields(Unrestricted).map(|raw| raw.as_dest(word));
        let (dest, low) = if b.constant().is_some() || a.constant().is_none() { (a, b) } else { (b, a) };
        let mut value = low
            .constant()
            .map_or(u32::MAX, |low| u32::from(immed::HIGH_BYTE.get(word)) << 8 | u32::from(low));
        let shift = immed::SHIFT.get(word);
        let merges = immed::BYTE_FORM.is_set(word) || immed::HALF_FORM.is_set(word);
        if value == 0 && dest.constant().is_some() {
            return self.put("nop");
        }
        if immed::INVERT.is_set(word) {
            value = !(value & 0xffff);
        }
        if immed::BYTE_FORM.is_set(word) {
            self.put(format_args!("immed_b{shift}["));
            value &= 0xff;
        } else if immed::HALF_FORM.is_set(word) {
            self.put(format_args!("immed_w{}[", shift / 2));
            value &= 0xffff;
        } else {
            self.put("immed[");
        }
        self.dest(dest, &format!(", {value:#x}"));
        if !merges && shift != 0 {
            self.put(format_args!(", <<{}", 8 * shift));
        }
        self.put("]");
        self.result_options();
    }

    pub(super) fn multiply(&mut self) {
        let step = multiply::STEP.byte(self.word);
        self.put("mul_step[");
        if step >= multiply::STEP_LAST {
            let left = if unrestricted::SWAP.is_set(self.word) { unrestricted::B } else { unrestricted::A };
            self.operand(self.dest_field(Unrestricted, left, multiply::DEST_BANK), ", --]");
        } else {
            let [left, right] = self.sources(Unrestricted);
            self.operand(left, ", ");
            self.operand(right, "]");
        }
        match (MulWidth::from_code(multiply::WIDTH.byte(self.word)).map(MulWidth::name), step) {
            (None, _) => self.put(", start"),
            (Some(width), ..multiply::STEP_LAST) => self.put(format_args!(", {width}_step{}", step + 1)),
            (Some(width), multiply::STEP_LAST) => self.put(format_args!(", {width}_last")),
            (Some(width), multiply::STEP_LAST2) => self.put(format_args!(", {width}_last2")),
            (Some(width), _) => self.fail(format_args!(", {width}_<invalid mul_step>")),
        }
        self.alu_options();
    }

    pub(super) fn csr(&mut self) {
        let register = Csr(csr::WORD_ADDRESS.get(self.word) * 4);
        let [a, b] = self.fields(Unrestricted);
        let source = if a.constant().is_some() && b.constant().is_none() { b } else { a };
        match (csr::WRITE.is_set(self.word), register) {
            (true, CODE_STORE_DATA) => {
                self.put("uwr[*u$index0++, ");
                self.operand(source, "]");
            }
            (false, CODE_STORE_DATA) => {
                self.put("urd[");
                self.operand(source, ", *u$index0++]");
            }
            (true, _) => {
                self.put(format_args!("local_csr_wr[{register}, "));
                self.operand(source, "]");
            }
            (false, _) => self.put(format_args!("local_csr_rd[{register}]")),
        }
    }
}
