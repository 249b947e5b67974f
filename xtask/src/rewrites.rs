//! `cargo xtask rewrites`: generated programs against what `xdpfit opt` makes of them.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Result, ensure};
use rayon::prelude::*;
use xdpfit_offload::rewrite::Rewritten;
use xdpfit_testkit::rewritten::{check, fixable, with_program};
use xdpfit_testkit::{Case, Features, nfp_ref, root, shrink, skip};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How many programs to compare in the kernel
    #[arg(long, default_value_t = 10_000)]
    programs: u64,
    /// The seed of the first
    #[arg(long, default_value_t = 0)]
    first: u64,
    /// About how many statements each has
    #[arg(long, default_value_t = Features::FIXABLE.statements)]
    statements: usize,
    /// How many of the results also go through the real driver, and its image through the simulator
    #[arg(long, default_value_t = 500)]
    images: usize,
    /// Shrink the programs that fail
    #[arg(long)]
    shrink: bool,
}

pub(crate) fn run(args: Args) -> Result<()> {
    ensure!(skip::is_root(), "asking the kernel takes root");
    let folder = root().join("target/rewrites");
    fs::create_dir_all(&folder)?;
    let attempt = |seed| {
        let (case, port) = fixable(seed, args.statements);
        let result = check(&case, port);
        if let Err(error) = &result {
            println!("seed {seed}: {error}");
            let fails_alike = |case: &Case| {
                check(case, port).is_err_and(|other| other.split(':').next() == error.split(':').next())
            };
            let small = if args.shrink { shrink(case.clone(), fails_alike) } else { case.clone() };
            fs::write(folder.join(format!("{seed}.bpf")), small.to_string())?;
        }
        anyhow::Ok(result.ok().map(|result| (seed, case, result)))
    };
    let results: Vec<_> =
        (args.first..args.first + args.programs).into_par_iter().map(attempt).collect::<Result<_>>()?;
    let (fixed, left): (Vec<_>, Vec<_>) =
        results.into_iter().flatten().partition(|(_, _, result)| result.after.works());

    let mut seeds_by_code = BTreeMap::<&str, Vec<u64>>::new();
    for (seed, case, result) in &left {
        let code = result.after.findings.first().map_or("unverifiable", |finding| finding.rule.code());
        seeds_by_code.entry(code).or_default().push(*seed);
        fs::write(folder.join(format!("{seed}.{code}.bpf")), case.to_string())?;
    }
    let (agreed, worked) =
        (fixed.len() + left.len(), fixed.iter().filter(|(_, _, result)| result.before.works()).count());
    println!("{agreed} of {} results agree with their input in the kernel", args.programs);
    println!("{worked} inputs work on the card, and {} results do", fixed.len());
    for (code, seeds) in seeds_by_code {
        println!("{code} is left in {}, such as seed {}", seeds.len(), seeds[0]);
    }
    let comparable = fixed.into_iter().filter(|(_, case, _)| !case.has_ragged_key());
    let wrong_images = check_images(&Vec::from_iter(comparable.take(args.images)));
    ensure!(agreed as u64 == args.programs && wrong_images == 0, "the failures are in {}", folder.display());
    Ok(())
}

/// Returns how many the driver refuses or translates wrongly.
fn check_images(results: &[(u64, Case, Rewritten)]) -> usize {
    if results.is_empty() {
        return 0;
    }
    let offloads = nfp_ref::offload_programs(results.iter().map(|(_, _, result)| &result.program), false);
    let mut wrong = 0;
    for ((seed, case, result), offload) in results.iter().zip(offloads) {
        let rewritten = with_program(case, result.program.clone());
        if let Err(error) =
            if offload.accepted { offload.check_image(&rewritten) } else { Err(offload.reason) }
        {
            println!("seed {seed}, through the driver: {error}");
            wrong += 1;
        }
    }
    println!("{} of {} images of the driver agree on the simulator", results.len() - wrong, results.len());
    wrong
}
