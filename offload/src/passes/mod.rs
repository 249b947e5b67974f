//! The passes that make a function in SSA form smaller. Each leaves it [clean](crate::ir::ssa::clean).

pub(crate) mod addresses;
pub(crate) mod branches;
pub(crate) mod checksums;
mod comparisons;
pub(crate) mod invariants;
pub(crate) mod keys;
pub(crate) mod lengths;
pub(crate) mod masks;
pub(crate) mod merging;
pub(crate) mod placement;
pub(crate) mod reroll;
pub(crate) mod simplify;
pub(crate) mod stack;
mod store_runs;
pub(crate) mod threading;
pub(crate) mod transfers;
pub(crate) mod unroll;
