//! The `xdpfit` command line: arguments and presentation, with a module for each subcommand.

// `println!` panics when the reader has gone. Results go through `common::output::stdout`.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod apply;
mod asm;
mod check;
mod common;
mod completions;
mod demo;
mod device;
mod diagnostic;
mod disasm;
mod explain;
mod jit;
mod load;
mod opt;
mod replay;
mod report;
mod run;
mod size;
mod stats;
mod status;
mod unload;
mod zext;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::common::status::{Status, exit_code};

const EXAMPLES: &str = "\
Examples:
  xdpfit size                              Compare the built-in programs, with and without alu32
  xdpfit check prog.o                      Will the driver offload it, and how large is it then?
  xdpfit opt prog.o -o small.o             Rewrite it for the stock driver
  xdpfit jit prog.o --listing              Compile it to microcode
  xdpfit run prog.o --pcap in.pcap         Run that microcode on a capture
  xdpfit load --iface eth0                 Attach the built-in filter

Exit status: 0 for success, 1 if a program fails the check, 2 for bad usage or an unreadable file.";

/// An eBPF/XDP toolchain and offload optimizer for Netronome NFP SmartNICs.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

/// Each subcommand's help is the comment on its `Args`.
#[derive(Subcommand)]
enum Command {
    Jit(jit::Args),
    Run(run::Args),
    Size(size::Args),
    Check(check::Args),
    Explain(explain::Args),
    Opt(opt::Args),
    Zext(zext::Args),
    Asm(asm::Args),
    Disasm(disasm::Args),
    Load(load::Args),
    Unload(unload::Args),
    Status(status::Args),
    Demo(demo::Args),
    Apply(apply::Args),
    Stats(stats::Args),
    Completions(completions::Args),
}

fn dispatch(command: Command) -> anyhow::Result<Status> {
    match command {
        Command::Run(args) => run::main(args),
        Command::Jit(args) => jit::main(args),
        Command::Size(args) => size::main(args),
        Command::Check(args) => check::main(args),
        Command::Explain(args) => explain::main(args),
        Command::Opt(args) => opt::main(args),
        Command::Zext(args) => zext::main(args),
        Command::Asm(args) => asm::main(args),
        Command::Disasm(args) => disasm::main(args),
        Command::Load(args) => load::main(args),
        Command::Unload(args) => unload::main(args),
        Command::Status(args) => status::main(args),
        Command::Demo(args) => demo::main(args),
        Command::Apply(args) => apply::main(args),
        Command::Stats(args) => stats::main(args),
        Command::Completions(args) => completions::main(args),
    }
}

fn main() -> ExitCode {
    exit_code(dispatch(Cli::parse().command).map_err(device::advise))
}
