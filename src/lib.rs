//! An eBPF/XDP toolchain and offload optimizer for Netronome NFP SmartNICs.

#[doc(hidden)]
pub mod cli;
