//! What memory commands cost, for the passes that shape them.

use super::plan::WORD;
use crate::ir::{Graph, Space, Value};

/// The largest constant in a command's address.
pub(crate) const MAX_OFFSET: u32 = 127;
/// The largest count that a command holds itself. A larger one takes a word for an override.
pub(crate) const MAX_COUNT: usize = 8;

/// The cost of forming `base + offset`, beyond the command.
pub(crate) fn address_cost(graph: &Graph, space: Space, base: Value, offset: i32) -> u32 {
    let is_free = match graph.as_constant(base) {
        Some(base) if space == Space::Packet => base.wrapping_add_signed(offset) <= MAX_OFFSET,
        _ => offset == 0,
    };
    if is_free { 0 } else { WORD }
}

pub(crate) fn read_cost(words: usize) -> u32 {
    WORD * (1 + u32::from(words > MAX_COUNT))
}

/// The cost of a write command, with a little extra for the wait.
pub(crate) fn write_cost(bytes: usize) -> u32 {
    WORD * (1 + u32::from(bytes > MAX_COUNT && !bytes.is_multiple_of(4))) + WORD / 2
}
