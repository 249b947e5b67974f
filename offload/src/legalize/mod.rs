//! What the driver refuses or gets wrong, spelled in operations that it gets right.

pub(crate) mod accesses;
pub(crate) mod arithmetic;
pub(crate) mod operands;
