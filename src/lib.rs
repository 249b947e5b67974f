//! An eBPF/XDP toolchain and offload optimizer for Netronome NFP SmartNICs.
//!
//! This is the library under the `xdpfit` command. Everything starts from an [`ObjectFile`], and each module does one
//! job with it. The crates below are re-exported, for the types that appear here and for finer control.

pub mod build;
pub mod capture;
pub mod check;
#[doc(hidden)]
pub mod cli;
mod object_file;
pub mod opt;
pub mod packet;
pub mod run;

pub use xdpfit_bpf::{self as bpf, Program};
pub use xdpfit_driver_model as driver_model;
pub use xdpfit_loader as loader;
pub use xdpfit_nfp::{self as nfp, Profile};
pub use xdpfit_nfp_jit as jit;
pub use xdpfit_offload as offload;
pub use xdpfit_verifier_sim as verifier;
pub use xdpfit_world as world;

pub use self::object_file::{ObjectFile, ReadError, ReadErrorKind};
