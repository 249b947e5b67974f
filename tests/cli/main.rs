//! End-to-end tests of the `xdpfit` binary, with a module for each subcommand.

mod asm;
mod check;
mod damaged;
mod device;
mod docs;
mod input;
mod jit;
mod library;
mod opt;
mod output;
mod project;
mod rate;
mod run;
mod size;
mod speed;
mod support;
mod trace;
mod zext;
