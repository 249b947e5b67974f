//! BPF-to-BPF rewrites that get a program onto an NFP through the stock driver.

pub mod equivalence;
mod faults;
mod ir;
mod legalize;
mod lift;
mod lower;
mod options;
mod passes;
mod pipeline;
mod plan;
mod ports;
pub mod rewrite;
mod search;
pub mod split;
mod stuck;
pub mod view;

pub use xdpfit_driver_model::{Assessment, DriverSize, Effect, Finding, Guide, MapUse, Rule, assess};
