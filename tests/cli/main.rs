//! End-to-end tests of the `xdpfit` binary, with a module for each subcommand.

mod input;
mod run;
mod device;
mod support;
mod trace;
