//! The interpreter and the compiler's images on the simulator, against the kernel.

mod conformance;
mod generated;
mod rewrites;
mod semantics;
mod sizes;
