//! End-to-end tests of the `xdpfit` binary, with a module for each subcommand.

mod check;
mod damaged;
mod device;
mod input;
mod opt;
mod run;
mod size;
mod support;
mod trace;
mod zext;
