//! Set-up, regeneration and benchmarks.

fn main() {}
