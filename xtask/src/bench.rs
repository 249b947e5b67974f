//! `cargo xtask bench`: the figures of the docs, as Markdown. Each part is a module.

mod apply;
mod chart;
mod code;
mod opt;
mod rates;
mod split;
mod tool;
mod zext;

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;
use xdpfit_testkit::root;

use crate::process::run;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to measure [default: everything]
    #[arg(value_enum)]
    parts: Vec<Part>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// Our words, cycles and memory commands beside the driver's; also redraws docs/benchmarks.svg
    Code,
    /// The examples in assembly language, beside the driver and the compiler
    Limit,
    /// What each pass of the compiler saves
    Passes,
    /// The time and memory of `xdpfit jit`, beside `bpftool prog load`; this takes root
    Compile,
    /// How that time and memory grow with the program
    Scaling,
    /// The speed and memory of `xdpfit run`
    Simulator,
    /// What `xdpfit opt` saves, by the real driver's count, and the time that it takes
    Opt,
    /// The worst-case cycles and packet rates of the three codes
    Rates,
    /// What `--goal speed` spends and saves
    Speed,
    /// The host's time for each packet, before and after a split; this takes root
    Split,
    /// The share of the words that are needless zero-extensions
    Zext,
    /// The time of `xdpfit apply`, for 100,000 prefixes and for one more; this takes root
    Apply,
}

pub(crate) fn measure(args: Args) -> Result<()> {
    for part in if args.parts.is_empty() { Part::value_variants() } else { &args.parts } {
        println!("## {}\n", part.to_possible_value().unwrap_or_default().get_name());
        match part {
            Part::Code => code::against_driver()?,
            Part::Limit => code::against_assembly()?,
            Part::Passes => code::passes()?,
            Part::Compile => tool::against_bpftool()?,
            Part::Scaling => tool::scaling()?,
            Part::Opt => opt::against_originals()?,
            Part::Rates => rates::of_corpus()?,
            Part::Speed => rates::goal_speed()?,
            Part::Split => split::host_time()?,
            Part::Zext => zext::share_of_code()?,
            Part::Simulator => tool::simulator()?,
            Part::Apply => apply::prefixes()?,
        }
    }
    Ok(())
}

/// Builds `xdpfit` as users get it.
pub(crate) fn release_binary() -> Result<PathBuf> {
    run(Command::new("cargo").args(["build", "--quiet", "--release", "--bin", "xdpfit"]))?;
    Ok(root().join("target/release/xdpfit"))
}

pub(crate) fn geometric_mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let logarithms: Vec<_> = values.into_iter().map(f64::ln).collect();
    (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp()
}

/// Prints a table whose first column is names, and the others numbers. Cells are separated by ` | `.
pub(crate) fn print_table(header: &str, rows: impl IntoIterator<Item = String>) {
    println!("| {header} |\n| --- |{}", " --: |".repeat(header.matches('|').count()));
    for row in rows {
        println!("| {row} |");
    }
    println!();
}
