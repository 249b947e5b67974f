//! BPF-to-BPF rewrites that get a program onto an NFP through the stock driver.

pub mod rewrite;

pub use xdpfit_driver_model::{Assessment, DriverSize, Effect, Finding, Guide, MapUse, Rule, assess};
