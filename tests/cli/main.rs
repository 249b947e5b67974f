//! End-to-end tests of the `xdpfit` binary, with a module for each subcommand.

mod device;
mod input;
mod run;
mod support;
mod trace;
mod zext;
