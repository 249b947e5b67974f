//! Passes from IR to IR. [`crate::pipeline`] puts them in order.

pub(crate) mod addresses;
pub(crate) mod chains;
pub(crate) mod checks;
pub(crate) mod checksums;
pub(crate) mod divide;
pub(crate) mod masks;
pub(crate) mod promote;
pub(crate) mod reads;
pub(crate) mod remainders;
mod rules;
pub(crate) mod simplify;
pub(crate) mod sweep;
pub(crate) mod switches;
pub(crate) mod thread;
pub(crate) mod tidy;
pub(crate) mod unroll;
pub(crate) mod writes;
