//! What passes need to know about a program. Nothing here changes it.

mod bounds;
mod scope;

pub(crate) use bounds::Bounds;
pub(crate) use scope::Scope;

use crate::ir::Block;

/// The control-flow graph, at any level of the compiler.
pub(crate) type Flow = xdpfit_flow::Flow<Block>;
