//! `cargo xtask accuracy`: the verdicts and sizes of `xdpfit check` against those of the real driver.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use xdpfit_bpf::{Object, Program};
use xdpfit_loader::{Build, BuiltIn};
use xdpfit_nfp::Profile;
use xdpfit_offload::assess;
use xdpfit_testkit::nfp_ref::{self, Offload};
use xdpfit_testkit::{Features, corpus, files_in, generate, read, root};

use crate::bench::print_table;
use crate::process::run;
use crate::setup;

/// That of nfp-ref's stand-in firmware.
const CODE_STORE: usize = 14_000;
/// Where the generated programs and their results are kept.
const FOLDER: &str = "target/accuracy";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Compare these objects, in place of the usual sets
    files: Vec<PathBuf>,
    /// Leave out all but the generated programs
    #[arg(long, conflicts_with = "files")]
    only_generated: bool,
    /// How many programs to generate
    #[arg(long, default_value_t = 1000)]
    generated: u64,
    /// The seed of the first
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

#[derive(Default)]
struct Score {
    programs: u32,
    same_verdict: u32,
    accepted: u32,
    exact: u32,
    /// The greatest error in a size, in percent.
    worst: f64,
}

pub(crate) fn measure(args: Args) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let mut scores = Vec::new();
    if args.files.is_empty() {
        for (name, files) in if args.only_generated { Vec::new() } else { usual_sets(scratch.path())? } {
            scores.push((name, score_files(&files)?));
        }
        let seeds = |count| args.seed..args.seed + count;
        scores.push(("Generated", score_generated(seeds(args.generated), Features::DRIVER)?));
        // Fewer of these, since some crash the kernel, and each of those costs a boot.
        scores.push((
            "Generated, with blockers",
            score_generated(seeds(args.generated / 4), Features { statements: 4, ..Features::FIXABLE })?,
        ));
    } else {
        scores.push(("files", score_files(&args.files)?));
    }

    let row = |(name, Score { programs, same_verdict, accepted, exact, worst }): &(&str, Score)| {
        format!("{name} | {programs} | {same_verdict} | {accepted} | {exact} | {worst:.1}%")
    };
    print_table(
        "Set | Programs | Same verdict | Accepted | Exact size | Worst error",
        scores.iter().map(row),
    );
    ensure!(scores.iter().all(|(_, score)| score.same_verdict == score.programs), "some verdicts differ");
    Ok(())
}

fn usual_sets(scratch: &Path) -> Result<Vec<(&'static str, Vec<PathBuf>)>> {
    let mut built_in = Vec::new();
    for (program, build) in
        BuiltIn::offloadable().iter().flat_map(|program| Build::BOTH.map(|build| (program, build)))
    {
        let path = scratch.join(format!("{}.{build}.o", program.name()));
        fs::write(&path, program.object(build))?;
        built_in.push(path);
    }
    setup::install(&["libxdp1"])?;
    let libxdp = PathBuf::from(format!("/usr/lib/{}-linux-gnu/bpf", std::env::consts::ARCH));
    let mut sets = vec![
        ("Corpus", corpus::all().iter().map(corpus::Entry::object_path).collect()),
        ("Built-in", built_in),
        ("libxdp1", files_in(&libxdp, "o")),
    ];

    let conformance = root().join("../shared/conformance");
    if conformance.exists() {
        run(Command::new(conformance.join("to-xdp"))
            .arg(scratch)
            .args(files_in(&conformance.join("cases"), "data")))?;
        sets.push(("Conformance", files_in(scratch, "bin")));
    }
    Ok(sets)
}

fn score_files(files: &[PathBuf]) -> Result<Score> {
    let mut score = Score::default();
    for (today, zext_all) in nfp_ref::offload(files, false).iter().zip(nfp_ref::offload(files, true)) {
        let bytes = read(&today.file);
        let programs = if Object::is_elf(&bytes) {
            Object::parse(&bytes)?.programs
        } else {
            vec![Program::from_bytecode(&today.program, &bytes)?]
        };
        let label = format!("{} {}", today.file.display(), today.program);
        let program = programs.iter().find(|program| program.name == today.program);
        score.add(&label, program.ok_or_else(|| anyhow::anyhow!("{label} was not found"))?, today, &zext_all);
    }
    Ok(score)
}

fn score_generated(seeds: Range<u64>, features: Features) -> Result<Score> {
    let cases = Vec::from_iter(seeds.clone().map(|seed| generate(seed, features)));
    let programs = Vec::from_iter(cases.iter().map(|case| &case.program));
    let [today, zext_all] = offload_once(&programs)?;
    let mut score = Score::default();
    let (mut compared, mut wrong, mut reported, mut suspected) = (0, 0, 0, 0);
    for (index, (seed, case)) in seeds.zip(&cases).enumerate() {
        let path = root().join(format!("{FOLDER}/{seed}.{}.bpf", features.statements));
        fs::write(&path, case.to_string())?;
        let label = path.display().to_string();
        let works = score.add(&label, &case.program, &today[index], &zext_all[index]);
        let is_comparable = today[index].accepted && !case.has_ragged_key();
        compared += u32::from(is_comparable);
        match (is_comparable.then(|| today[index].check_image(case)), works) {
            (Some(Err(difference)), true) => {
                eprintln!("{label}: wrong code that is not reported: {difference}");
                wrong += 1;
            }
            (Some(Err(_)), false) => (wrong, reported) = (wrong + 1, reported + 1),
            (Some(Ok(())), false) => suspected += 1,
            _ => {}
        }
    }
    println!(
        "Of {compared} images, {wrong} go wrong on their packets, and {reported} of them are reported; so are {suspected} others.\n"
    );
    Ok(score)
}

/// The driver's results without and with `--zext-all`. They take minutes, and so are kept for the next run.
fn offload_once(programs: &[&Program]) -> Result<[Vec<Offload>; 2]> {
    let mut hasher = DefaultHasher::new();
    programs.iter().for_each(|program| program.to_string().hash(&mut hasher));
    let path = root().join(format!("{FOLDER}/{:016x}.json", hasher.finish()));
    if !path.exists() {
        let results =
            [false, true].map(|zext_all| nfp_ref::offload_programs(programs.iter().copied(), zext_all));
        fs::create_dir_all(root().join(FOLDER))?;
        fs::write(&path, serde_json::to_vec(&results)?)?;
    }
    Ok(serde_json::from_slice(&read(&path))?)
}

impl Score {
    /// Counts one program, and prints where the model is wrong about it. Returns whether `check` passes it.
    fn add(&mut self, label: &str, program: &Program, today: &Offload, zext_all: &Offload) -> bool {
        let mut profile = Profile::default();
        profile.code_store = CODE_STORE;
        let assessment = assess(program, &profile);
        let works = assessment.works();
        self.programs += 1;
        if assessment.offloadable() != today.accepted {
            let verdict = if today.accepted { "accepted" } else { &today.reason };
            eprintln!(
                "{label}: {verdict}, but the model has {:?} {:?}",
                assessment.refusal, assessment.findings
            );
            return works;
        }
        self.same_verdict += 1;
        let Some(size) = assessment.size.filter(|_| today.accepted) else { return works };
        self.accepted += 1;

        let error = |model: u32, real: &Offload| {
            100.0 * real.nfp_insns.abs_diff(model as usize) as f64 / real.nfp_insns as f64
        };
        let error = error(size.words, today).max(error(size.words_zext_all, zext_all));
        self.worst = self.worst.max(error);
        if error == 0.0 {
            self.exact += 1;
            return works;
        }
        eprintln!(
            "{label}: {} and {} words, but the model has {} and {}",
            today.nfp_insns, zext_all.nfp_insns, size.words, size.words_zext_all
        );
        let real = today.words_by_slot(&program.code);
        for (slot, insn) in
            program.code.iter().filter(|(slot, _)| real[slot.index()] != size.by_slot[slot.index()])
        {
            eprintln!("  {slot}: {insn} takes {}, not {}", real[slot.index()], size.by_slot[slot.index()]);
        }
        works
    }
}
