//! The `xdpfit` command line.

fn main() {}
