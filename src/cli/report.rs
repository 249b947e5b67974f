//! What `check`, `size` and `rate` share: going through many files, size budgets, and the formats that CI reads.

pub(crate) mod annotations;
pub(crate) mod batch;
pub(crate) mod budget;
pub(crate) mod card_side;
pub(crate) mod html;
pub(crate) mod kernel;
pub(crate) mod problem;
pub(crate) mod subject;
pub(crate) mod table;
