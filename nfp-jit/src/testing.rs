//! What the unit tests share.

use cranelift_entity::EntityRef;

use crate::ir::{Fields, Value};

/// A random number, most often one at which arithmetic changes its behaviour.
pub(crate) fn edgy_number(random: &mut fastrand::Rng) -> u32 {
    let shift = random.u32(0..32);
    match random.u32(0..7) {
        0 => 0,
        1 => random.u32(0..40),
        2 => (1u32 << shift).wrapping_add_signed(random.i32(-1..=1)),
        3 => u32::MAX << shift,
        4 => random.u32(..) >> shift,
        5 => u32::from_le_bytes(std::array::from_fn(|_| if random.bool() { 0xff } else { 0 })),
        _ => random.u32(..),
    }
}

/// Fields over the first three values, and the bits that are zero in each of those.
pub(crate) fn random_fields(random: &mut fastrand::Rng) -> (Fields, [u32; 3]) {
    let mut fields = Fields::default();
    for _ in 0..random.u32(0..5) {
        let rotate = if random.bool() { 8 * random.u32(0..4) } else { random.u32(0..32) };
        let mask = edgy_number(random).rotate_right(if random.bool() { rotate } else { 0 });
        let mask = if random.bool() { mask } else { !mask } & !fields.covered();
        fields = fields.join(Fields::of(Value::new(random.usize(0..3))).rotate_right(rotate).and(mask));
    }
    let flips =
        [0, 0, u32::MAX, fields.covered(), edgy_number(random), edgy_number(random) & !fields.covered()];
    let zeros = std::array::from_fn(|_| if random.bool() { 0 } else { edgy_number(random) });
    (fields.xor(flips[random.usize(..flips.len())]), zeros)
}

pub(crate) fn evaluate_fields(fields: &Fields, numbers: &[u32]) -> u32 {
    let node = fields.to_node();
    let args: Vec<u32> = node.args.iter().map(|source| numbers[source.index()]).collect();
    node.op.evaluate(&args).unwrap()
}
