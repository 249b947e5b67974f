//! Statements on scalars, with the operands at which implementations tend to go wrong.

use xdpfit_bpf::{AluOp, ByteOrder, Insn, Operand, Size, Width};

use super::Generator;
use super::frame::low;

/// Limits of the integer types, of shift amounts, and of the microengine's immediate fields.
#[rustfmt::skip]
const EDGES: [u64; 24] = [
    0, 0, 1, 2, 7, 8, 16, 31, 32, 33, 63, 64, 0x7f, 0x80, 0xff, 0x100, 0x8000, 0xffff, 0x1_0000, 0xff00_0000,
    0x7fff_ffff, 0x8000_0000, 0xffff_ffff, 0x1_0000_0000,
];

impl Generator {
    pub(super) fn edge_value(&mut self) -> u64 {
        let edge = self.pick(&EDGES);
        match self.rng.u8(..12) {
            0..=3 => edge,
            4 => edge.wrapping_neg(),
            5 => !edge,
            6 => edge << 32 | self.pick(&EDGES) & 0xffff_ffff,
            7 => self.pick(&[i64::MIN, i64::MAX, -1]) as u64,
            8 => edge << self.rng.u32(..64),
            9 => self.rng.u64(..) >> self.rng.u32(..64),
            _ => self.rng.u64(..),
        }
    }

    pub(super) fn immediate(&mut self) -> i32 {
        if self.one_in(4) { self.rng.i32(-300..300) } else { self.edge_value() as i32 }
    }

    pub(super) fn width(&mut self) -> Width {
        self.pick(&[Width::W32, Width::W64])
    }

    pub(super) fn operand(&mut self) -> Operand {
        if self.rng.bool() { Operand::Reg(self.scalar()) } else { Operand::Imm(self.immediate()) }
    }

    pub(super) fn alu(&mut self) -> Option<()> {
        let Self { features, .. } = *self;
        let allowed = |op: &AluOp| match op {
            AluOp::SDiv | AluOp::SMod => features.any_arithmetic && features.cpu_v4,
            AluOp::Mod => features.any_arithmetic,
            _ => true,
        };
        let ops: Vec<_> = AluOp::ALL.into_iter().filter(allowed).collect();
        let mut op = self.pick(&ops);
        // Divisions are long in microcode, and leave little of their dividend.
        if op.is_division() && !self.one_in(3) {
            op = self.pick(&[AluOp::Add, AluOp::Sub, AluOp::Xor]);
        }
        let (width, dst, mut src) = (self.width(), self.scalar(), self.operand());
        match &mut src {
            Operand::Imm(amount) if op.is_shift() => *amount &= width.bits() as i32 - 1,
            Operand::Imm(divisor @ 0) if op.is_division() => *divisor = self.rng.i32(1..1000),
            _ => {}
        }
        if !features.any_arithmetic || self.one_in(4) {
            src = self.narrow_operands(width, op, dst, src);
        }
        emit!(self, "{}", Insn::Alu { width, op, dst, src });
        Some(())
    }

    /// Brings the operands into the ranges that the driver demands.
    fn narrow_operands(&mut self, width: Width, op: AluOp, dst: xdpfit_bpf::Reg, src: Operand) -> Operand {
        if op.is_shift()
            && let Some(amount) = src.reg()
        {
            emit!(self, "{amount} &= {}", width.bits() - 1);
        }
        if op != AluOp::Mul && !op.is_division() {
            return src;
        }
        for reg in [dst].into_iter().chain(src.reg()) {
            emit!(self, "{} &= {}", low(reg), self.pick(&[0xff, 0xffff, 0xff_ffff, -1]));
        }
        match src {
            Operand::Reg(_) if op == AluOp::Mul => src,
            _ => Operand::Imm((self.immediate() & i32::MAX).max(1)),
        }
    }

    pub(super) fn unary(&mut self) -> Option<()> {
        let (width, dst, size) = (self.width(), self.scalar(), self.pick(&Size::ALL[1..]));
        let insn = match self.rng.u8(..if self.features.cpu_v4 { 7 } else { 3 }) {
            0 => Insn::Neg { width, dst },
            1 | 2 => Insn::Swap { order: ByteOrder::Big, size, dst },
            3 => Insn::Swap { order: ByteOrder::Little, size, dst },
            4 => Insn::Swap { order: ByteOrder::Reversed, size, dst },
            _ => {
                let from = self.pick(&Size::ALL[..if width == Width::W32 { 2 } else { 3 }]);
                Insn::MovSx { width, from, dst, src: self.scalar() }
            }
        };
        emit!(self, "{insn}");
        Some(())
    }

    pub(super) fn constant(&mut self) -> Option<()> {
        emit!(self, "{} = {} ll", self.scalar(), self.edge_value());
        Some(())
    }

    /// A sequence that compilers emit, and optimizers therefore look for.
    pub(super) fn idiom(&mut self) -> Option<()> {
        let [x, y] = self.distinct_scalars();
        let width = self.width();
        let [x, y] = [x, y].map(|reg| if width == Width::W32 { low(reg) } else { reg.to_string() });
        let (bits, any) = (width.bits(), self.rng.u32(1..width.bits()));
        let amount = self.pick(&[8, 16, 24, bits / 2, bits / 2, bits - 8, any]);
        let combine = self.pick(&["|=", "|=", "^=", "+=", "&=", "-="]);
        let mask = self.pick(&[1, 0xf, 0xff, 0xff, 0xff00, 0xffff, 0xff_0000, 0x7fff_ffff]);
        let text = match self.rng.u8(..8) {
            0 | 1 => format!("{x} <<= {amount}\n{x} >>= {amount}"),
            2 => format!("{x} <<= {amount}\n{x} s>>= {amount}"),
            3 => format!("{y} = {x}\n{y} >>= {}\n{x} <<= {amount}\n{x} |= {y}", bits - amount),
            4 => format!("{x} >>= {amount}\n{x} &= {mask}"),
            5 => format!("{y} &= {mask}\n{y} <<= {amount}\n{x} {combine} {y}"),
            6 => format!("{y} = {x}\n{y} >>= 16\n{x} &= 0xffff\n{x} += {y}\n{x} ^= -1"),
            _ => format!("{x} &= {}\n{y} &= {mask}\n{x} {combine} {y}", !mask),
        };
        emit!(self, "{text}");
        Some(())
    }
}
