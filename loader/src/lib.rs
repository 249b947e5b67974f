//! Everything that calls the kernel: loading, attaching and operating XDP programs, and test runs.

mod btf;
mod built_in;
mod error;
mod instance;
mod sys;
mod test_run;

pub use built_in::{Build, BuiltIn};
pub use error::{Error, Refusal};
pub use test_run::{Outcome, TestRun};
