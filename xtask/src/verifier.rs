//! `cargo xtask verifier`: the verifier against two kernels on the corpus and its mutants, and the marks
//! against the kernel's.

use std::collections::BTreeMap;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use xdpfit_bpf::Program;
use xdpfit_loader::{Error, TestRun};
use xdpfit_testkit::mutants::{Recording, Verdicts, corpus_and_mutants};
use xdpfit_testkit::{corpus, nfp_ref};
use xdpfit_verifier_sim::{Kernel, Options, marks, verify};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How many mutants to make
    #[arg(long, default_value_t = 1000)]
    mutants: usize,
    /// Store the kernels' verdicts for the tests
    #[arg(long)]
    record: bool,
    /// Only print the running kernel's verdicts, which is what happens inside nfp-ref
    #[arg(long, hide = true)]
    load: bool,
}

pub(crate) fn compare(args: Args) -> Result<()> {
    let host = load_all(args.mutants)?;
    if args.load {
        println!("{}", serde_json::to_string(&host)?);
        return Ok(());
    }
    let script = format!("'{}' verifier --load --mutants {}", env::current_exe()?.display(), args.mutants);
    let output = nfp_ref::command().args(["--timeout", "7200", "sh", &script]).output()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let reference = serde_json::from_str(&text).with_context(|| format!("nfp-ref printed: {text}"))?;
    let recording = Recording { mutants: args.mutants, reference, host };
    if args.record {
        fs::write(Recording::path(), serde_json::to_string(&recording)? + "\n")?;
    }
    report_marks()?;
    report_verdicts(&recording)
}

fn load_all(mutants: usize) -> Result<Verdicts> {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let release =
        release.split(|c: char| c != '.' && !c.is_ascii_digit()).next().unwrap_or_default().to_owned();
    let steps = corpus_and_mutants(mutants).map(|(label, program)| load(&program).context(label));
    Ok(Verdicts { release, steps: steps.collect::<Result<_>>()? })
}

/// The steps that the running kernel takes to verify `program`, unless it refuses it.
fn load(program: &Program) -> Result<Option<u32>> {
    let _loaded = match TestRun::load(program) {
        Err(Error::Refused(_)) => return Ok(None),
        other => other?,
    };
    // This process has no other program open.
    let mut descriptors =
        fs::read_dir("/proc/self/fdinfo")?.filter_map(|entry| fs::read_to_string(entry.ok()?.path()).ok());
    let steps = descriptors.find_map(|info| {
        info.lines().find_map(|line| line.strip_prefix("verified_insns:")?.trim().parse().ok())
    });
    steps.map(Some).context("the kernel does not say how many instructions it verified")
}

fn report_marks() -> Result<()> {
    println!("| Corpus | 32-bit definitions | Linux's marks | Ours |\n| --- | --: | --: | --: |");
    for cpu in ["v2", "v3"] {
        let (mut possible, mut theirs, mut ours) = (0, 0, 0);
        for entry in corpus::accepted().iter().filter(|entry| entry.cpu == cpu) {
            let program = entry.program();
            let facts = verify(&program, &Options::default())?;
            possible += program.code.iter().filter(|&(slot, _)| facts.is_narrow_definition(slot)).count();
            theirs += entry.driver().zext.len();
            ours += marks(&program, &facts).iter().len();
        }
        println!("| {cpu} | {possible} | {theirs} | {ours} |");
    }
    Ok(())
}

fn report_verdicts(Recording { mutants, reference, host }: &Recording) -> Result<()> {
    let (mut like_reference, mut same_steps, mut like_host, mut against_both) = (0, 0, 0, 0);
    let mut differences = BTreeMap::<_, u32>::new();
    for (index, (label, program)) in corpus_and_mutants(*mutants).enumerate() {
        let (reference, host) = (reference.steps[index], host.steps[index]);
        let old = verify(&program, &Options::for_kernel(Kernel::Linux6_12)).ok().map(|facts| facts.steps());
        like_reference += u32::from(old.is_some() == reference.is_some());
        same_steps += u32::from(old.is_some() && old == reference);
        let new = verify(&program, &Options::for_kernel(Kernel::Latest));
        if new.is_ok() == host.is_some() {
            like_host += 1;
        } else if new.is_ok() == reference.is_some() {
            *differences.entry(new.err().map(|refusal| refusal.reason.category())).or_default() += 1;
        } else {
            println!("{label}: both kernels disagree with {:?}", new.map(|_| "accepted"));
            against_both += 1;
        }
    }
    let (programs, accepted) = (host.steps.len(), reference.steps.iter().flatten().count());
    println!("\nThe verdict of Linux {}: {like_reference} of {programs}", reference.release);
    println!("Its number of steps: {same_steps} of the {accepted} that it accepts");
    println!("The verdict of Linux {}: {like_host} of {programs}", host.release);
    println!("The others, which have the verdict of Linux {}: {differences:?}", reference.release);
    ensure!(against_both == 0, "{against_both} verdicts are those of neither kernel");
    Ok(())
}
