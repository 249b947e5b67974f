//! An eBPF/XDP toolchain and offload optimizer for Netronome NFP SmartNICs.
//!
//! This is the library under the `xdpfit` command. Everything starts from an [`ObjectFile`], and each module does one
//! job with it. The crates below are re-exported, for the types that appear here and for finer control.
//!
//! ```
//! use xdpfit::{ObjectFile, check, opt};
//!
//! let object = ObjectFile::open("tests/corpus/objects/ecmp_modulo.v3.o")?;
//! assert!(!check::check(&object, &Default::default())[0].passes());
//!
//! let fixed = opt::optimize(&object, &Default::default())?.object.expect("it can be fixed");
//! assert!(check::check(&fixed, &Default::default())[0].passes());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | To | Use |
//! | --- | --- |
//! | Compile an aya or C project | [`build`] |
//! | Learn whether the driver offloads a program, and in how many words | [`check`] |
//! | Rewrite an object so that it does | [`opt`] |
//! | Run a program on packets | [`run`], with [`capture`] or [`packet`] |
//! | Compile it to microcode, or learn its packet rate | [`compile`], [`rate`] |
//! | Spend free code store on fewer cycles | [`speed`] |
//! | Read and write map entries | [`entries`], and [`ported`] after a port |
//! | Read the built-in filter's rules | [`rules`] |
//! | Put it on a card, and use its maps | [`load`] |

pub mod build;
pub mod capture;
pub mod check;
#[doc(hidden)]
pub mod cli;
pub mod compile;
pub mod entries;
pub mod load;
mod object_file;
pub mod opt;
pub mod packet;
pub mod ported;
pub mod rate;
pub mod rules;
pub mod run;
pub mod speed;

pub use xdpfit_bpf::{self as bpf, Program};
pub use xdpfit_driver_model as driver_model;
pub use xdpfit_loader::{self as loader, aya};
pub use xdpfit_nfp::{self as nfp, Profile};
pub use xdpfit_nfp_jit as jit;
pub use xdpfit_offload as offload;
pub use xdpfit_verifier_sim as verifier;
pub use xdpfit_world as world;

pub use self::object_file::{ObjectFile, ReadError, ReadErrorKind};
