//! The passes that make a function in single assignment smaller. Each leaves it [clean](super::form::ssa::clean).

pub(super) mod addresses;
pub(super) mod arithmetic;
pub(super) mod branches;
pub(super) mod merging;
pub(super) mod placement;
pub(super) mod stack;
