//! From variables and locations to registers, a packed frame and bytecode.

pub(crate) mod allocate;
pub(crate) mod emit;
pub(crate) mod frame;
pub(crate) mod moves;
mod spill;
pub(crate) mod tails;
