//! What the Linux nfp driver does with a BPF program, and rewrites that suit it.
//!
//! [`assess`] gives the driver's verdict, every [`Rule`] that a program breaks, and the length of the image.
//! It is a model of the driver, made by observing it, and emits no microcode. `docs/driver.md` describes
//! the behaviour that it models.

mod assess;
mod cost;
mod flow;
mod frames;
mod guide;
mod observe;
mod plan;
pub mod rewrite;
mod rules;
mod strategy;

pub use assess::{Assessment, assess};
pub use cost::DriverSize;
pub use guide::Guide;
pub use rules::maps::MapUse;
pub use rules::{Effect, Finding, Rule};
