//! What passes need to know about a program. Nothing here changes it.

mod bounds;
mod flow;
mod scope;

pub(crate) use bounds::Bounds;
pub(crate) use flow::Flow;
pub(crate) use scope::Scope;
