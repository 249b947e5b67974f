//! The `xdpfit` command line: arguments and presentation, with a module for each subcommand.

// `println!` panics when the reader has gone. Results go through `common::output::stdout`.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod apply;
mod asm;
mod build;
mod check;
mod common;
mod completions;
mod crosscheck;
mod demo;
mod device;
mod diagnostic;
mod disasm;
mod explain;
mod jit;
mod load;
mod map;
mod new;
mod opt;
mod rate;
mod replay;
mod report;
mod run;
mod size;
mod stats;
mod status;
mod unload;
mod zext;

use std::process::ExitCode;

use clap::error::{ContextKind, ContextValue};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::cli::common::status::{Status, exit_code};
use crate::cli::common::terminal::{inert, safe};

const EXAMPLES: &str = "\
Examples:
  xdpfit new demo                          Start a project; then `cd demo && xdpfit build`
  xdpfit size                              Compare the built-in programs, with and without alu32
  xdpfit check prog.o                      Will the driver offload it, and how large is it then?
  xdpfit opt prog.o -o small.o             Rewrite it for the stock driver
  xdpfit jit prog.o --listing              Compile it to microcode
  xdpfit run prog.o --pcap in.pcap         Run that microcode on a capture
  xdpfit load --iface eth0                 Attach the built-in filter

Exit status: 0 for success, 1 if a program fails the check, 2 for bad usage or an unreadable file.";

/// How `--help` lists the subcommands.
const GROUPS: &[(&str, &[&str])] = &[
    ("Write and test a program", &["new", "build", "run"]),
    ("Make it fit the card", &["check", "explain", "opt", "size", "rate"]),
    ("Load and operate it", &["load", "unload", "status", "crosscheck", "map"]),
    ("Use the built-in filter", &["apply", "stats", "demo"]),
    ("Work with microcode", &["jit", "asm", "disasm", "zext"]),
    ("Other", &["completions"]),
];

/// An eBPF/XDP toolchain and offload optimizer for Netronome NFP SmartNICs.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

// Setting up the options of every subcommand takes as long as compiling a small program.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Start a project whose program offloads as it stands, in Rust or C
    New(new::Args),
    /// Build a project's programs, with and without alu32
    ///
    /// It takes a project from `xdpfit new` or from aya's template, on stable Rust, and fetches the tools that are missing.
    /// It compiles `*.bpf.c` files with clang. The objects go to target/xdpfit.
    Build(build::Args),
    /// Compile to NFP microcode, and print its size
    Jit(jit::Args),
    /// Run a program on packets, and test the results
    Run(run::Args),
    /// Compare the size of programs under the Linux driver and under xdpfit's compiler
    Size(size::Args),
    /// Tell whether the Linux driver will offload a program, and how large it will make it
    Check(check::Args),
    /// Tell how many packets a second a program can carry, at worst and for a capture
    Rate(rate::Args),
    /// Explain a code of `check`, with a refused and a fixed example
    Explain(explain::Args),
    /// Rewrite an object so that the stock driver accepts it, in fewer words
    ///
    /// The result is verified, and compared with the input in the interpreter. If something cannot be fixed, nothing is
    /// written and the status is 1. A program that is only too long for the code store is still written, with status 1.
    Opt(opt::Args),
    /// Show which 32-bit results need their high half cleared
    Zext(zext::Args),
    /// Assemble microengine source into an image
    Asm(asm::Args),
    /// Disassemble a microengine image
    Disasm(disasm::Args),
    /// Attach an XDP program to an interface, in place of the one that it has
    ///
    /// The program stays attached after the command ends. If loading fails, the old program keeps running. A filter that
    /// replaces a filter keeps its rules and counters.
    Load(load::Args),
    /// Detach the XDP program from an interface
    ///
    /// A filter's rules and counters go with it.
    Unload(unload::Args),
    /// List the XDP programs on the interfaces of this network namespace
    Status(status::Args),
    /// List, show and change the maps of a running program
    Map(map::Args),
    /// Send a capture through a loaded program from a second port, and compare the outcome with the simulator
    Crosscheck(crosscheck::Args),
    /// Try the filter on real traffic between two temporary network namespaces
    ///
    /// Nothing else on the machine is touched, and the namespaces vanish with the process, however it ends.
    Demo(demo::Args),
    /// Make the filter's rules equal a file
    ///
    /// Only the difference is sent, so a rule that stays in the file stays in force.
    Apply(apply::Args),
    /// Show the filter's counters, their rates, or their history
    Stats(stats::Args),
    /// Print a completion script for a shell
    Completions(completions::Args),
}

fn dispatch(command: Command) -> anyhow::Result<Status> {
    match command {
        Command::New(args) => new::main(args),
        Command::Build(args) => build::main(args),
        Command::Run(args) => run::main(args),
        Command::Jit(args) => jit::main(args),
        Command::Size(args) => size::main(args),
        Command::Check(args) => check::main(args),
        Command::Rate(args) => rate::main(args),
        Command::Explain(args) => explain::main(args),
        Command::Opt(args) => opt::main(args),
        Command::Zext(args) => zext::main(args),
        Command::Asm(args) => asm::main(args),
        Command::Disasm(args) => disasm::main(args),
        Command::Load(args) => load::main(args),
        Command::Unload(args) => unload::main(args),
        Command::Status(args) => status::main(args),
        Command::Map(args) => map::main(args),
        Command::Crosscheck(args) => crosscheck::main(args),
        Command::Demo(args) => demo::main(args),
        Command::Apply(args) => apply::main(args),
        Command::Stats(args) => stats::main(args),
        Command::Completions(args) => completions::main(args),
    }
}

/// Runs the command that the process's arguments give.
pub fn main() -> ExitCode {
    let cli = command_line().try_get_matches().and_then(|matches| Cli::from_arg_matches(&matches));
    let cli = cli.unwrap_or_else(|error| with_safe_arguments(error).exit());
    exit_code(dispatch(cli.command).map_err(device::advise))
}

/// clap has one list of subcommands, so the groups are written into the help's template.
fn command_line() -> clap::Command {
    let command = Cli::command();
    let (header, literal) = (command.get_styles().get_header(), command.get_styles().get_literal());
    let mut template = "{about-with-newline}\n{usage-heading} {usage}\n".to_owned();
    for (heading, names) in GROUPS {
        template += &format!("\n{header}{heading}:{header:#}\n");
        for subcommand in names.iter().filter_map(|name| command.find_subcommand(name)) {
            let (name, about) = (subcommand.get_name(), subcommand.get_about().unwrap_or_default());
            template += &format!("  {literal}{name:<13}{literal:#}{about}\n");
        }
    }
    template += &format!("\n{header}Options:{header:#}\n{{options}}{{after-help}}");
    command.help_template(template)
}

/// A usage error quotes arguments, and a shell's `*` can make one of any file's name.
fn with_safe_arguments(mut error: clap::Error) -> clap::Error {
    let quoted = error.context().filter(|(_, value)| matches!(value, ContextValue::String(_)));
    for (kind, text) in Vec::from_iter(quoted.map(|(kind, value)| (kind, value.to_string()))) {
        let shown = inert(&safe(&text));
        if shown != text {
            error.insert(kind, ContextValue::String(shown));
            error.remove(ContextKind::Suggested);
        }
    }
    error
}

#[test]
fn the_help_lists_every_subcommand_with_its_summary() {
    let help = command_line().render_help().to_string();
    for subcommand in Cli::command().get_subcommands() {
        let line = format!("\n  {:<13}{}\n", subcommand.get_name(), subcommand.get_about().unwrap());
        assert_eq!(help.matches(&line).count(), 1, "{line} in {help}");
    }
}
