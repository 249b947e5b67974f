//! Firewall rules: reading them, and compiling the filter for them.

pub use xdpfit_rules::*;
