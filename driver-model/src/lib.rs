//! What the Linux nfp driver does with a BPF program.
//!
//! [`assess`] gives the driver's verdict, every [`Rule`] that a program breaks, and the length of the image.
//! It is a model of the driver, made by observing it, and emits no microcode. `docs/driver.md` describes
//! the behaviour that it models.

mod assess;
mod cost;
mod cycles;
mod flow;
mod frames;
mod guide;
mod observe;
mod plan;
mod rules;
mod strategy;

pub use assess::{Assessment, assess, assess_together};
pub use cost::DriverSize;
pub use cycles::DriverCycles;
pub use guide::Guide;
pub use rules::maps::MapUse;
pub use rules::surprises::surprises;
pub use rules::{Effect, Finding, Rule};

/// What the rewriter shares with the model. It is no part of the stable interface.
#[doc(hidden)]
pub mod internals {
    pub use crate::cost::wide_operand;
    pub use crate::observe::{Span, arguments};
    pub use crate::plan::SAVE_CONTEXT;
    pub use crate::strategy::Division;
}
