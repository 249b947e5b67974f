//! Which bits of its inputs an instruction needs, for given bits of its result to be right.

use xdpfit_nfp::{AluOp, MulWidth, Shift, ShiftOp};

use crate::ir::Helper;
use crate::mir::{Input, Kind, Test, as_rotation, byte_bits};

const ALL: u32 = u32::MAX;

/// `care` and every bit below it, from which a carry can come.
pub(super) fn and_below(care: u32) -> u32 {
    ALL.checked_shr(care.leading_zeros()).unwrap_or(0)
}

fn before(shift: Shift, care: u32) -> u32 {
    let (amount, kept) = as_rotation(shift);
    (care & kept).rotate_left(amount)
}

pub(super) fn of_input(kind: Kind, inputs: &[Input], index: usize, care: u32) -> u32 {
    let is_last = index + 1 == inputs.len();
    match kind {
        Kind::Move | Kind::Alu(AluOp::Xor) => care,
        Kind::Alu(AluOp::Add16) if is_last => and_below(care) & 0xffff,
        Kind::Alu(AluOp::Add8) if is_last => and_below(care) & 0xff,
        Kind::Alu(_) | Kind::Multiply(MulWidth::W32x32) => and_below(care),
        Kind::Logic(op, shift) => {
            let (amount, kept) = as_rotation(shift);
            let care = match (op, inputs, is_last) {
                (ShiftOp::And | ShiftOp::AndNot, &[Input::Const(mask), _], true) => care & mask,
                (ShiftOp::NotAnd | ShiftOp::Or, &[Input::Const(mask), _], true) => care & !mask,
                (ShiftOp::And, &[_, Input::Const(mask)], false) => care & mask.rotate_right(amount) & kept,
                (ShiftOp::AndNot | ShiftOp::Or, &[_, Input::Const(mask)], false) => {
                    care & !(mask.rotate_right(amount) & kept)
                }
                _ => care,
            };
            if is_last { before(shift, care) } else { care }
        }
        Kind::Extract { bytes, shift } | Kind::Insert { bytes, shift } if is_last => {
            before(shift, care & byte_bits(bytes))
        }
        Kind::Insert { bytes, .. } => care & !byte_bits(bytes),
        Kind::Funnel(amount) if is_last => care << amount,
        Kind::Funnel(amount) => care >> (32 - amount),
        Kind::ShiftBy { .. } if is_last => 31,
        Kind::ShiftSigned => match inputs {
            &[_, Input::Const(amount)] => care << (amount % 32) | 1 << 31,
            _ => ALL,
        },
        Kind::Write { order, bytes, .. } if is_last => {
            (4 * (index as u32 - 1)..bytes.into()).fold(0, |bits, byte| bits | 0xff << order.bit_of(byte))
        }
        Kind::AtomicAddSmall if is_last => 0xffff,
        Kind::Call(helper) => of_argument(helper, index),
        _ => ALL,
    }
}

/// A key, a value or an event's data may end within its last word.
fn of_argument(helper: Helper, index: usize) -> u32 {
    let (mut end, buffers) = match helper {
        Helper::Lookup { key_bytes } | Helper::Delete { key_bytes } => (2, [key_bytes, 0]),
        Helper::Update { key_bytes, value_bytes } => (2, [key_bytes, value_bytes]),
        Helper::Event { data_bytes } => (10, [data_bytes, 0]),
    };
    for bytes in buffers.map(usize::from) {
        end += bytes.div_ceil(4);
        if index + 1 == end && bytes % 4 != 0 {
            return !(ALL << (8 * (bytes % 4)));
        }
    }
    ALL
}

pub(super) fn of_tested(test: Test, inputs: &[Input], index: usize) -> u32 {
    match test {
        Test::Zero(kind) => of_input(kind, inputs, index, ALL),
        Test::Less { .. } => ALL,
        Test::Byte { index, .. } => 0xff << (8 * index),
        Test::Bit { index, .. } => 1 << index,
    }
}
