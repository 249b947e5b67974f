//! `xdpfit size`.

mod breakdown;
mod comparison;
mod difference;
mod html;
mod measure;

use std::io::{BufWriter, Write};
use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;
use xdpfit_bpf::Program;
use xdpfit_driver_model::{assess, assess_together};
use xdpfit_loader::{Build, BuiltIn};
use xdpfit_nfp::Profile;

use self::breakdown::By;
use self::measure::Measured;
use crate::cli::apply::rules::RulesOption;
use crate::cli::common::options::{Selection, Target};
use crate::cli::common::output::{OutputFile, stdout};
use crate::cli::common::status::Status;
use crate::cli::common::terminal::{self, safe};
use crate::cli::report::annotations;
use crate::cli::report::batch::{Batch, Unreadable};
use crate::cli::report::budget::BudgetOptions;
use crate::cli::report::card_side::CardSide;
use crate::cli::report::kernel::KernelOption;
use crate::cli::report::table::{Table, markdown};

const EXAMPLES: &str = "\
Examples:
  xdpfit size                                   The built-in programs, without and with alu32
  xdpfit size prog.v2.o prog.v3.o               The same for your builds
  xdpfit size prog.o --by line                  Where the driver's words go
  xdpfit size new.o -- old.o                    What has changed
  xdpfit size prog.o --format html > size.html  A chart, and the source shaded by cost";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// Objects, or folders to search for them [default: the built-in programs]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Earlier builds to compare with
    #[arg(last = true, requires = "files", value_name = "OLD")]
    old: Vec<PathBuf>,
    /// Show where the driver's words go
    #[arg(long, value_enum, ignore_case = true)]
    by: Option<By>,
    /// Leave out the size after `xdpfit opt`, which takes the longest to find
    #[arg(long)]
    no_opt: bool,
    /// How to print the result
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    format: Format,
    /// Write the result to FILE
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    rules: RulesOption,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    kernel: KernelOption,
    #[command(flatten)]
    budget: BudgetOptions,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
    Markdown,
    Html,
    Sarif,
    Github,
}

/// Everything that there is to print.
struct Sizes {
    batch: Batch<Measured>,
    /// When comparing, the old programs that have no new version.
    removed: Option<Vec<Measured>>,
    by: Option<By>,
    profile: Profile,
}

#[derive(Serialize)]
struct Document<'a> {
    code_store: usize,
    programs: &'a [Measured],
    #[serde(skip_serializing_if = "Option::is_none")]
    removed: Option<&'a [Measured]>,
    errors: &'a [Unreadable],
}

pub(crate) fn main(args: Args) -> Result<Status> {
    let (profile, budget) = (args.target.profile()?, args.budget.read()?);
    let by = args.by.or((args.format == Format::Html).then_some(By::Line));
    let shows_opt =
        !args.no_opt && args.old.is_empty() && !matches!(args.format, Format::Sarif | Format::Github);
    let measure_all = |paths: &[PathBuf], needs_driver: bool| {
        Batch::try_run(paths, &args.selection, |input| {
            let card = CardSide::new(input, &args.rules, &profile)?;
            let assessments = assess_together(&card.programs, &profile, args.kernel.kernel);
            let optimize =
                || if shows_opt { card.optimized(&profile) } else { vec![None; assessments.len()] };
            let measure = |(program, assessment)| {
                Measured::new(input.file, program, assessment, &profile, by, needs_driver)
            };
            let (optimized, measured) =
                rayon::join(optimize, || Vec::from_iter(card.programs.iter().zip(&assessments).map(measure)));
            let with_opt = |(measured, optimized): (_, Option<Program>)| Measured {
                opt_insns: optimized
                    .and_then(|optimized| Some(assess(&optimized, &profile).image_size()?.words)),
                ..measured
            };
            Ok(measured.into_iter().zip(optimized).map(with_opt).collect())
        })
    };

    let files = match (&args.files[..], &args.rules.rules) {
        ([], Some(_)) => vec![BuiltIn::filter().name().into()],
        ([], None) => built_ins(&args.selection),
        (files, _) => files.to_vec(),
    };
    let mut batch = measure_all(&files, budget.is_set());
    budget.enforce(batch.results.iter_mut().map(|program| &mut program.subject).collect());
    let removed = (!args.old.is_empty()).then(|| {
        let old = measure_all(&args.old, false);
        batch.unreadable.extend(old.unreadable);
        difference::attach(&mut batch.results, old.results)
    });

    let sizes = Sizes { batch, removed, by, profile };
    if args.format == Format::Text {
        sizes.show_problems();
    }
    match &args.output {
        None => sizes.write(&mut BufWriter::new(stdout()), args.format)?,
        Some(path) => {
            let mut file = OutputFile::create(path)?;
            sizes.write(&mut file, args.format)?;
            file.commit()?;
        }
    }
    let subjects = || sizes.batch.results.iter().map(|program| &program.subject);
    budget.save(subjects(), sizes.batch.unreadable.is_empty())?;
    Ok(sizes.batch.status(subjects().any(|subject| !subject.diagnostics.is_empty())))
}

/// The names of both builds of each built-in program, or of the one that `--prog` names.
fn built_ins(selection: &Selection) -> Vec<PathBuf> {
    let all = BuiltIn::offloadable();
    let named = all.iter().find(|program| selection.prog.as_deref() == Some(program.name()));
    let programs = named.map_or(all, std::slice::from_ref).iter();
    programs
        .flat_map(|program| Build::BOTH.map(|build| format!("{}.{build}", program.name()).into()))
        .collect()
}

impl Sizes {
    /// Says on standard error why figures are missing, unreliable or over budget.
    fn show_problems(&self) {
        for program in &self.batch.results {
            program.subject.problems().for_each(|problem| terminal::show(&problem.rendered));
            for program in [program].into_iter().chain(program.old.as_deref()) {
                for caveat in &program.caveats {
                    terminal::warning(format_args!(
                        "{}: `{}`: {caveat}",
                        safe(&program.subject.file),
                        safe(&program.subject.name)
                    ));
                }
            }
        }
    }

    fn write(&self, out: &mut impl Write, format: Format) -> Result<()> {
        let Batch { results: programs, unreadable } = &self.batch;
        let subjects = Vec::from_iter(programs.iter().map(|program| &program.subject));
        match format {
            Format::Text if programs.is_empty() => {}
            Format::Text => self.write_tables(out, Table::text, |text| safe(text).into_owned())?,
            Format::Markdown => {
                self.write_tables(out, Table::markdown, markdown)?;
                annotations::markdown_sections(out, &subjects, unreadable)?;
            }
            Format::Html => html::write(out, &self.batch, &self.summary(), &self.remarks(), &self.profile)?,
            Format::Json => {
                let (code_store, removed) = (self.profile.code_store, self.removed.as_deref());
                writeln!(
                    out,
                    "{}",
                    serde_json::to_string_pretty(&Document {
                        code_store,
                        programs,
                        removed,
                        errors: unreadable
                    })?
                )?;
            }
            Format::Sarif => writeln!(out, "{:#}", annotations::sarif(&subjects, unreadable))?,
            Format::Github => annotations::github(out, &subjects, unreadable)?,
        }
        Ok(out.flush()?)
    }

    fn summary(&self) -> Table {
        match &self.removed {
            Some(removed) => difference::table(&self.batch.results, removed),
            None => comparison::table(&self.batch.results, &self.profile),
        }
    }

    fn remarks(&self) -> Vec<String> {
        if self.removed.is_some() {
            Vec::new()
        } else {
            comparison::remarks(&self.batch.results, &self.profile)
        }
    }

    fn write_tables(
        &self,
        out: &mut impl Write,
        draw: fn(&Table) -> String,
        escape: fn(&str) -> String,
    ) -> Result<()> {
        writeln!(out, "{}", draw(&self.summary()))?;
        for remark in self.remarks() {
            writeln!(out, "\n{remark}")?;
        }
        for program in &self.batch.results {
            let Some((parts, by)) = program.breakdown.as_ref().zip(self.by) else { continue };
            let table = match program.old.as_ref().and_then(|old| old.breakdown.as_ref()) {
                Some(old) => difference::parts_table(parts, old, by),
                None => breakdown::table(parts, by),
            };
            if !table.rows.is_empty() {
                let (name, file) = (escape(&program.subject.name), escape(&program.subject.file));
                writeln!(out, "\nThe driver's words in {name} ({file}):\n\n{}", draw(&table))?;
            }
        }
        Ok(())
    }
}
