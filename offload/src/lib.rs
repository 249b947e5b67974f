//! What the Linux nfp driver does with a BPF program, and rewrites that suit it.

mod rule;

pub use rule::{Effect, Finding, Rule};
