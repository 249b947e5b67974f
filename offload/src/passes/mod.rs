//! The passes that make a function in single assignment smaller. Each leaves it [clean](crate::ir::ssa::clean).

pub(crate) mod addresses;
pub(crate) mod arithmetic;
pub(crate) mod branches;
pub(crate) mod merging;
pub(crate) mod placement;
pub(crate) mod stack;
