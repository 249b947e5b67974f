//! `xdpfit check`.

mod ways_in;

use std::collections::BTreeSet;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;
use xdpfit_driver_model::Rule;
use xdpfit_nfp::Profile;
use xdpfit_verifier_sim::Kernel;

use self::ways_in::WaysIn;
use crate::check::{self, Options};
use crate::cli::apply::rules::RulesOption;
use crate::cli::common::options::{Selection, Target};
use crate::cli::common::output::{print_json, stdout};
use crate::cli::common::status::Status;
use crate::cli::common::terminal::{self, safe};
use crate::cli::opt::PortOptions;
use crate::cli::report::annotations;
use crate::cli::report::batch::{Batch, Input, Unreadable};
use crate::cli::report::budget::BudgetOptions;
use crate::cli::report::kernel::KernelOption;
use crate::cli::report::problem::{Kind, Problem};
use crate::cli::report::subject::Subject;
use crate::cli::report::table::{Column, Table, figure, markdown, percent};
use crate::opt::{self, Preview};

const EXAMPLES: &str = "\
Examples:
  xdpfit check prog.o                                   The driver's verdict, size and every blocker
  xdpfit check prog.o --port                            The same for what `xdpfit opt --port` makes of it
  xdpfit check build/ --target corenic                  Every object in a folder, on the open firmware
  xdpfit check build/ --save-baseline sizes.json        Record today's sizes
  xdpfit check build/ --baseline sizes.json --tolerance 2 --format github";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// BPF objects, folders to search for them, or names of built-in programs
    #[arg(required = true, value_name = "FILE|DIR")]
    files: Vec<PathBuf>,
    /// For a program that would have to be split, tell what share of this capture the card would finish
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// The entries that the maps start with, as for `run`
    #[arg(long, value_name = "FILE", requires = "pcap")]
    maps: Option<PathBuf>,
    /// How to print the result
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    format: Format,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    rules: RulesOption,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    kernel: KernelOption,
    #[command(flatten)]
    ports: PortOptions,
    #[command(flatten)]
    budget: BudgetOptions,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
    Markdown,
    Sarif,
    Github,
}

#[derive(Serialize)]
struct Checked {
    #[serde(flatten)]
    subject: Subject,
    /// The driver's own verdict, which holds even if it then emits wrong code.
    offloadable: bool,
    kind: String,
    bpf_insns: usize,
    stack_bytes: Option<u32>,
    maps: u32,
    map_entries: u64,
    max_mtu: Option<u32>,
    /// Whether it is the host's half of a split program.
    runs_on_host: bool,
    #[serde(flatten)]
    ways_in: WaysIn,
    #[serde(skip)]
    kernel: Kernel,
}

#[derive(Serialize)]
struct Limits {
    code_store: usize,
    stack_bytes: u32,
    maps: u32,
    map_entries: u64,
}

#[derive(Serialize)]
struct Document<'a> {
    target: &'a str,
    kernel: &'static str,
    limits: Limits,
    programs: &'a [Checked],
    errors: &'a [Unreadable],
}

pub(crate) fn main(args: Args) -> Result<Status> {
    let (profile, budget) = (args.target.profile()?, args.budget.clone().read()?);
    let options = Options { profile: profile.clone(), kernel: args.kernel.kernel };
    let rewriting = args.ports.options(profile.clone());
    let mut batch = Batch::try_run(&args.files, &args.selection, |input| {
        Checked::all(input, &args, &options, &rewriting)
    });
    budget.enforce(batch.results.iter_mut().map(|checked| &mut checked.subject).collect());

    let subjects = Vec::from_iter(batch.results.iter().map(|checked| &checked.subject));
    let (programs, errors) = (&batch.results[..], &batch.unreadable[..]);
    let mut out = BufWriter::new(stdout());
    match args.format {
        Format::Text => write_text(&mut out, programs, &profile)?,
        Format::Json => {
            let kernel = options.kernel.version();
            print_json(&Document {
                target: &profile.name,
                kernel,
                limits: Limits::of(&profile),
                programs,
                errors,
            })?
        }
        Format::Markdown => {
            writeln!(out, "{}", table(programs, &profile).markdown())?;
            ways_in(programs, markdown).try_for_each(|line| writeln!(out, "\n{line}"))?;
            annotations::markdown_sections(&mut out, &subjects, errors)?;
        }
        Format::Sarif => print_json(&annotations::sarif(&subjects, errors))?,
        Format::Github => annotations::github(&mut out, &subjects, errors)?,
    }
    out.flush()?;
    budget.save(subjects.iter().copied(), errors.is_empty())?;
    Ok(batch.status(subjects.iter().any(|subject| !subject.diagnostics.is_empty())))
}

impl Checked {
    fn all(input: &Input<'_>, args: &Args, options: &Options, rewriting: &opt::Options) -> Result<Vec<Self>> {
        let rewritten = if let Some(filter) = args.rules.compile(Path::new(input.file), &options.profile)? {
            check::check_programs(vec![filter.program], options)
        } else if rewriting.port || rewriting.split {
            let outcome = opt::optimize(input.object, rewriting).with_context(|| input.file.to_owned())?;
            match outcome.object {
                Some(object) => check::check(&object, options),
                None => check::check_programs(
                    outcome.optimized.programs.into_iter().map(|result| result.program).collect(),
                    options,
                ),
            }
        } else {
            let checked = check::check(input.object, options);
            let sample = args.pcap.as_deref().map(|pcap| (pcap, args.maps.as_deref()));
            let found = ways_in::find(input.object, &checked, rewriting, sample)?;
            return Ok(checked
                .iter()
                .zip(found)
                .map(|(checked, found)| Self::new(input.file, checked, found))
                .collect());
        };
        Ok(rewritten.iter().map(|checked| Self::new(input.file, checked, Default::default())).collect())
    }

    fn new(file: &str, checked: &check::Checked, (preview, ways_in): (Preview, WaysIn)) -> Self {
        let check::Checked { program, runs_on_host, assessment, surprises } = checked;
        let mut subject = Subject::new(file, program, assessment);
        subject.add(Problem::with_remedies(file, program, assessment, &preview.remedies));
        subject.add(Problem::of_surprises(file, program, surprises));
        Self {
            subject,
            runs_on_host: *runs_on_host,
            ways_in,
            kernel: assessment.kernel,
            offloadable: assessment.offloadable() && !runs_on_host,
            kind: program.kind.to_string().to_lowercase(),
            bpf_insns: program.code.len(),
            stack_bytes: assessment.stack,
            maps: assessment.maps.maps,
            map_entries: assessment.maps.entries,
            max_mtu: assessment.max_mtu,
        }
    }

    /// The gravest of its problems, in a word or two.
    fn verdict(&self) -> String {
        let problems = &self.subject.diagnostics;
        let is_only_length =
            |problem: &Problem| problem.kind > Kind::Refused || problem.code == Rule::CodeStore.code();
        let verdict = match problems.iter().map(|problem| problem.kind).min() {
            None if self.runs_on_host => "runs on the host",
            None | Some(Kind::Warning) => "offloadable",
            Some(Kind::Unverifiable) => return format!("unverifiable on {}", self.kernel.version()),
            Some(Kind::NotAnalysed) if problems.iter().all(|problem| problem.kind != Kind::Refused) => {
                "not analysed"
            }
            Some(Kind::Crash) => "crashes the kernel",
            Some(Kind::Refused) if problems.iter().all(is_only_length) => "too large",
            Some(Kind::Refused | Kind::NotAnalysed) => "refused",
            Some(Kind::WrongCode) => "translated wrongly",
            Some(Kind::OverBudget) => "over budget",
        };
        verdict.to_owned()
    }
}

impl Limits {
    fn of(profile: &Profile) -> Self {
        let (code_store, stack_bytes) = (profile.code_store, profile.stack_size);
        Self { code_store, stack_bytes, maps: profile.maps.max_maps, map_entries: profile.maps.max_entries }
    }
}

fn table(programs: &[Checked], profile: &Profile) -> Table {
    let limits = Limits::of(profile);
    let has_baseline = programs.iter().any(|checked| checked.subject.baseline_insns.is_some());
    let row = |checked: &Checked| {
        let Subject { file, name, driver_insns, baseline_insns, .. } = &checked.subject;
        let mut cells = vec![
            file.clone(),
            name.clone(),
            checked.verdict(),
            figure(driver_insns.map(|words| format!("{words}/{}", limits.code_store))),
            figure(driver_insns.map(|words| percent(words, limits.code_store))),
            figure(checked.stack_bytes.map(|bytes| format!("{bytes}/{}", limits.stack_bytes))),
            format!("{}/{}", checked.maps, limits.maps),
            format!("{}/{}", checked.map_entries, limits.map_entries),
        ];
        cells.extend(has_baseline.then(|| figure(*baseline_insns)));
        cells
    };
    let mut columns = Vec::from(["File", "Program", "Verdict"].map(Column::Text));
    columns.extend(["Words", "Share", "Stack", "Maps", "Entries"].map(Column::Number));
    columns.extend(has_baseline.then_some(Column::Number("Baseline")));
    Table { columns, rows: programs.iter().map(row).collect() }
}

/// What would get each program onto the card.
fn ways_in(programs: &[Checked], escape: fn(&str) -> String) -> impl Iterator<Item = String> {
    programs.iter().flat_map(move |Checked { subject, ways_in, .. }| {
        ways_in.lines(&format!("{} of {}", escape(&subject.name), escape(&subject.file)), escape)
    })
}

fn write_text(out: &mut impl Write, programs: &[Checked], profile: &Profile) -> Result<()> {
    let problems = || programs.iter().flat_map(|checked| checked.subject.problems());
    problems().for_each(|problem| terminal::show(&problem.rendered));
    let codes = Vec::from_iter(BTreeSet::from_iter(problems().map(|problem| problem.code)));
    if !codes.is_empty() {
        terminal::show(format_args!("For more, with examples: `xdpfit explain {}`\n", codes.join(" ")));
    }

    if !programs.is_empty() {
        writeln!(out, "{}", table(programs, profile).text())?;
    }
    ways_in(programs, |text| safe(text).into_owned()).try_for_each(|line| writeln!(out, "{line}"))?;
    for Checked { subject, max_mtu, .. } in programs.iter().filter(|checked| checked.offloadable) {
        if let Some(mtu) = max_mtu {
            let (name, file) = (safe(&subject.name), safe(&subject.file));
            writeln!(
                out,
                "`{name}` of {file} may reach past byte {mtu} of a packet, so it attaches only up to that MTU."
            )?;
        }
    }
    Ok(())
}
