//! `xdpfit opt`.

mod hand_over;
mod ports;
mod report;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

pub(crate) use self::hand_over::{HandOverRow, Share, shares};
pub(crate) use self::ports::{PortOptions, rewrite_first};
use self::report::Report;
use crate::cli::common::options::{Format, Selection, Target};
use crate::cli::common::output::{cannot_write, print_json, rewrite_file};
use crate::cli::common::status::{self, Failure, Status};
use crate::cli::replay::goal::{Goal, traffic};
use crate::cli::report::batch::Batch;
use crate::opt::{self, Outcome, Pass};
use crate::{ObjectFile, speed};

const EXAMPLES: &str = "\
Examples:
  xdpfit opt prog.o -o small.o                          Same behaviour, fewer words
  xdpfit opt prog.o -o card.o --port                    Also replace the maps and helpers that the card lacks
  xdpfit opt prog.o -o card.o --port --set limit=1500   ... with a `const volatile` setting changed
  xdpfit opt prog.o -o card.o --port --approximate      ... even where packets may be treated differently
  xdpfit opt prog.o -o both.o --split                   Leave to the host only what the card cannot do
  xdpfit opt prog.o -o fast.o --goal speed              Fewer cycles, in more words
  xdpfit opt build/ -o card/                            Every object in a folder";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// An object, a folder of objects, or the name of a built-in program
    file: PathBuf,
    /// Where to write the result, in the format of FILE; for a folder, a folder
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    #[command(flatten)]
    ports: PortOptions,
    /// What to make the fewest of
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    goal: Goal,
    /// Typical traffic: --goal speed lays out its path, and --split tells what share of it the card's half takes
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// The map entries for that, as for `xdpfit run`
    #[arg(long, value_name = "FILE", requires = "pcap")]
    maps: Option<PathBuf>,
    /// Write the program that --prog names without the object's others
    #[arg(long, requires = "prog")]
    alone: bool,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    target: Target,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// Leave out a pass
    #[arg(long, value_name = "PASS", value_delimiter = ',', ignore_case = true, value_parser = pass_parser(), help_heading = "Debugging")]
    without: Vec<Pass>,
    /// Show what became of each candidate, on standard error
    #[arg(short, long, help_heading = "Debugging")]
    verbose: bool,
    /// Show the IR after each step that changed it, on standard error
    #[arg(long, help_heading = "Debugging")]
    print_ir: bool,
}

fn pass_parser() -> impl TypedValueParser<Value = Pass> {
    let names = Pass::ALL.iter().map(|pass| PossibleValue::new(pass.name()).help(pass.summary()));
    let named = |name: String| Pass::ALL.iter().copied().find(|pass| pass.name().eq_ignore_ascii_case(&name));
    PossibleValuesParser::new(names).try_map(move |name| named(name).ok_or("there is no such pass"))
}

pub(crate) fn main(args: Args) -> Result<Status> {
    ensure!(
        args.pcap.is_none() || args.ports.split || args.goal == Goal::Speed,
        "--pcap needs --split or --goal speed"
    );
    let mut options = args.ports.options(args.target.profile()?);
    (options.alone, options.keep_ir) = (args.alone, args.print_ir);
    options.without = args.without.iter().copied().collect();
    if args.file.is_dir() {
        return rewrite_folder(&args, &options);
    }
    let file = args.selection.read(&args.file)?;
    let report = rewrite_one(&file, &args.output, &args, &options)?;
    report.show(&args)?;
    if args.format == Format::Json {
        print_json(&report)?;
    }
    report.status(&args.output)
}

/// The result of rewriting `file`, with errors as a command gives them.
fn explained(file: &ObjectFile, result: Result<Outcome, opt::Error>) -> Result<Outcome> {
    let explain = |error| match error {
        opt::Error::Mismatch(mismatch) if mismatch.packet.is_empty() => {
            Failure(format!("{mismatch}, so nothing was written")).into()
        }
        opt::Error::Mismatch(mismatch) => anyhow!(Failure(format!(
            "{mismatch}, so nothing was written. Unless it reads uninitialized stack or uses a pointer as a number, \
             this is a fault in xdpfit. The packet was {}",
            hex::encode(&mismatch.packet)
        ))),
        other => other.into(),
    };
    result.map_err(explain).with_context(|| file.name().to_owned())
}

fn rewrite_one(file: &ObjectFile, output: &Path, args: &Args, options: &opt::Options) -> Result<Report> {
    let result = match args.goal {
        Goal::Size => opt::optimize(file, options),
        Goal::Speed => speed::optimize(
            file,
            options,
            traffic(file, args.pcap.as_deref(), args.maps.as_deref())?.as_ref(),
        ),
    };
    let outcome = explained(file, result)?;
    let shares = match (&outcome.object, &args.pcap) {
        (Some(object), Some(pcap)) => shares(object, &outcome.optimized.layout, pcap, args.maps.as_deref())?,
        _ => Vec::new(),
    };
    if let Some(object) = &outcome.object {
        if let Some(folder) = output.parent().filter(|_| args.file.is_dir()) {
            fs::create_dir_all(folder).with_context(|| cannot_write(folder))?;
        }
        rewrite_file(output, object.bytes(), Path::new(file.name()))?;
    }
    let mut report = Report::new(file, outcome, options);
    report.shares = shares;
    Ok(report)
}

/// Each object goes to the same place in the output folder as it has in the input folder.
fn rewrite_folder(args: &Args, options: &opt::Options) -> Result<Status> {
    ensure!(
        !args.output.is_file(),
        "{} is a folder, so {} must be one too",
        args.file.display(),
        args.output.display()
    );
    let batch = Batch::run(std::slice::from_ref(&args.file), &args.selection, |input| {
        let path = Path::new(input.file);
        let output = args.output.join(path.strip_prefix(&args.file).unwrap_or(path));
        // A second run finds the results of the first, if they lie within the folder.
        let is_result =
            args.output != args.file && path.starts_with(&args.output) && args.output.starts_with(&args.file);
        let rewrite = || rewrite_one(&args.selection.parse(path, input.bytes)?, &output, args, options);
        Vec::from_iter((!input.programs.is_empty() && !is_result).then(|| (rewrite(), output.clone())))
    });

    let (mut worst, mut reports) = (batch.status(false), Vec::new());
    for (report, output) in batch.results {
        let status = report.and_then(|report| {
            report.show(args)?;
            let status = report.status(&output);
            reports.push(report);
            status
        });
        worst = worst.max(status.unwrap_or_else(|error| status::report(&error)));
    }
    if args.format == Format::Json {
        print_json(&serde_json::json!({ "objects": reports, "unreadable": batch.unreadable }))?;
    }
    Ok(worst)
}
