//! Set-up, regeneration and benchmarks: `cargo xtask --help`.

mod accuracy;
mod bench;
mod corpus;
mod differential;
mod ebpf;
mod process;
mod rewrites;
mod setup;
mod test;
mod verifier;

use anyhow::Result;
use clap::Parser;
use xdpfit_testkit::root;

/// Development tasks
#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Install what is missing, then run the linters and every test
    Test {
        /// Run all the cases of the tests that otherwise take a sample
        #[arg(long)]
        long: bool,
    },
    /// Run only the linters
    Lint,
    /// Measure the figures of the docs
    Bench(bench::Args),
    /// Rebuild the objects of the tests, and record what the driver and the kernel make of the corpus
    Corpus,
    /// Compare the kernel, the interpreter and the compiler on generated programs
    Differential(differential::Args),
    /// Compare generated programs with what `xdpfit opt` makes of them
    Rewrites(rewrites::Args),
    /// Rebuild the built-in programs from xdp-prog/
    BuildEbpf,
    /// Compare the verdicts and sizes of `xdpfit check` with the real driver's
    Accuracy(accuracy::Args),
    /// Compare the verifier's verdicts, steps and marks with those of the running kernel and of nfp-ref's
    Verifier(verifier::Args),
}

fn main() -> Result<()> {
    std::env::set_current_dir(root())?;
    match Task::parse() {
        Task::Test { long } => test::everything(long),
        Task::Lint => test::lint(),
        Task::Accuracy(args) => accuracy::measure(args),
        Task::Bench(args) => bench::measure(args),
        Task::Verifier(args) => verifier::compare(args),
        Task::Rewrites(args) => rewrites::run(args),
        Task::Corpus => corpus::regenerate(),
        Task::Differential(args) => differential::run(args),
        Task::BuildEbpf => ebpf::build(root()),
    }
}
