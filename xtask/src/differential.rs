//! `cargo xtask differential`: the kernel, the interpreter and the compiler on many generated programs,
//! C programs and mutants of the corpus.

use std::fs;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Result, ensure};
use rayon::prelude::*;
use xdpfit_testkit::differential::{Discrepancy, c, check, check_mutant, reference, shrunk_report};
use xdpfit_testkit::{Case, Features, generate, root, skip};
use xdpfit_verifier_sim::verify;

use crate::setup;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How many programs to compare
    #[arg(long, default_value_t = 100_000)]
    programs: u64,
    /// How many C programs to take through clang, `opt` and `jit` [default: a fiftieth of --programs]
    #[arg(long)]
    c_programs: Option<u64>,
    /// How many mutants of the corpus to compile [default: a fifth of --programs]
    #[arg(long)]
    mutants: Option<u64>,
    /// The seed of the first
    #[arg(long, default_value_t = 0)]
    first: u64,
    /// About how many statements each has
    #[arg(long, default_value_t = Features::JIT.statements)]
    statements: usize,
    /// Stop after this many failures
    #[arg(long, default_value_t = 5)]
    failures: u64,
}

pub(crate) fn run(args: Args) -> Result<()> {
    ensure!(skip::is_root(), "asking the kernel takes root");
    setup::install(setup::CLANG_PACKAGES)?;
    generated(&args)?;
    compare("mutants", args.first, args.mutants.unwrap_or(args.programs / 5), check_mutant)?;
    compare("C programs", args.first, args.c_programs.unwrap_or(args.programs / 50), c::check)
}

/// Runs `check` on each seed. It says whether there was anything to compare.
fn compare(what: &str, first: u64, count: u64, check: fn(u64) -> Result<bool, Discrepancy>) -> Result<()> {
    let results: Vec<_> = (first..first + count)
        .into_par_iter()
        .map(|seed| check(seed).inspect_err(|discrepancy| println!("{what}, seed {seed}: {discrepancy}")))
        .collect();
    let [agreed, invalid] =
        [true, false].map(|kind| results.iter().filter(|&result| *result == Ok(kind)).count());
    let failed = results.len() - agreed - invalid;
    println!("{agreed} {what} agree on every engine, and {failed} do not; {invalid} were refused");
    ensure!(failed == 0, "some {what} differ");
    Ok(())
}

fn generated(args: &Args) -> Result<()> {
    let folder = root().join("target/differential");
    fs::create_dir_all(&folder)?;
    let features = Features { statements: args.statements, ..Features::JIT };
    let [agreed, refused, too_complex, failed] = [0; 4].map(AtomicU64::new);
    let seeds = (args.first..args.first + args.programs).take_while(|_| failed.load(Relaxed) < args.failures);
    seeds.par_bridge().try_for_each(|seed| {
        let case = generate(seed, features);
        match reference(&case).map(|expected| check(&case, &expected, seed)) {
            None => _ = refused.fetch_add(1, Relaxed),
            Some(Ok(())) => {
                let count = agreed.fetch_add(1, Relaxed) + 1;
                if count.is_multiple_of(5000) {
                    eprintln!("{count} agree");
                }
            }
            // Recent kernels take far fewer steps for a loop, and so accept some that are past the limit here.
            Some(Err(_)) if is_too_complex(&case) => _ = too_complex.fetch_add(1, Relaxed),
            Some(Err(discrepancy)) => {
                failed.fetch_add(1, Relaxed);
                let report = shrunk_report(case, &discrepancy, seed);
                println!("; seed {seed}\n{report}");
                fs::write(folder.join(format!("{seed}.bpf")), report)?;
            }
        }
        anyhow::Ok(())
    })?;
    let [agreed, refused, too_complex, failed] =
        [agreed, refused, too_complex, failed].map(AtomicU64::into_inner);
    println!("{agreed} programs agree on every engine, and {failed} do not");
    println!("The kernel refused {refused}, and {too_complex} are past our verifier's step limit");
    ensure!(failed == 0, "the shrunk failures are in {}", folder.display());
    Ok(())
}

fn is_too_complex(case: &Case) -> bool {
    let verdict = verify(&case.program, &Default::default());
    verdict.is_err_and(|refusal| refusal.is_out_of_steps())
}
