//! `xdpfit zext`: which 32-bit results must be zero-extended, and why.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;
use xdpfit_bpf::{Program, Slot};
use xdpfit_verifier_sim::{Facts, Marks, Options, marks, verify};

use crate::cli::common::options::{Format, Selection, Target};
use crate::cli::common::output;
use crate::cli::common::status::{self, Failure, Status};
use crate::cli::common::terminal::safe;
use crate::cli::diagnostic;

const EXAMPLES: &str = "\
Examples:
  xdpfit zext prog.o                       List each 32-bit definition, and what reads its high half
  xdpfit zext prog.o --patched             List the program with its zero-extensions made explicit
  xdpfit zext *.o --format json            Give the marked instructions of each program";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// BPF objects, or names of built-in programs
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Show the program with explicit zero-extensions, as a 32-bit host JIT would receive it
    #[arg(long)]
    patched: bool,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    target: Target,
}

#[derive(Serialize)]
struct Document {
    programs: Vec<Entry>,
}

/// A program that fails verification has only an `error`.
#[derive(Serialize)]
struct Entry {
    file: String,
    name: String,
    #[serde(flatten)]
    outcome: Outcome,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Outcome {
    Marked {
        marks: Vec<u32>,
        definitions: Vec<Definition>,
        /// The bytecode with explicit zero-extensions, and with each map as its index.
        #[serde(skip_serializing_if = "Option::is_none")]
        patched: Option<String>,
    },
    Refused {
        error: String,
    },
}

#[derive(Serialize)]
struct Definition {
    index: u32,
    /// An instruction that reads the high half, if the definition is marked.
    read_by: Option<u32>,
}

pub(crate) fn main(args: Args) -> Result<Status> {
    // Marks are the same for every firmware, but a mistake in naming one is still reported.
    args.target.profile()?;
    let mut status = Status::Success;
    let mut entries = Vec::new();
    for file in &args.files {
        let programs = args.selection.programs(file).unwrap_or_else(|error| {
            status = status.max(status::report(&error));
            Vec::new()
        });
        for program in programs {
            let outcome = match analyse(file, &program, args.patched) {
                Ok(analysis) => {
                    if args.format == Format::Text {
                        analysis.print(file, entries.is_empty())?;
                    }
                    analysis.outcome()?
                }
                Err((error, summary)) => {
                    status = status.max(status::report(&summary));
                    Outcome::Refused { error }
                }
            };
            entries.push(Entry { file: file.display().to_string(), name: program.name, outcome });
        }
    }
    if args.format == Format::Json && (status != Status::BadInput || !entries.is_empty()) {
        output::print_json(&Document { programs: entries })?;
    }
    Ok(status)
}

struct Analysis<'a> {
    program: &'a Program,
    facts: Facts,
    marks: Marks,
    patched: Option<Program>,
}

/// Fails with the reason, and the error to report.
fn analyse<'a>(
    file: &Path,
    program: &'a Program,
    patch: bool,
) -> Result<Analysis<'a>, (String, anyhow::Error)> {
    // Linux marks only what a path that it walks reads, so no path that it rules out may count here.
    let mut options = Options::default();
    options.summarize_loops = false;
    let facts = verify(program, &options)
        .map_err(|refusal| (refusal.to_string(), diagnostic::refused(file, program, &refusal)))?;
    let marks = marks(program, &facts);
    let patched = patch.then(|| marks.patch(program)).transpose().map_err(|error| {
        let summary = format!("{}: `{}` cannot be patched: {error}", file.display(), program.name);
        (error.to_string(), Failure(summary).into())
    })?;
    Ok(Analysis { program, facts, marks, patched })
}

impl Analysis<'_> {
    fn definitions(&self) -> impl Iterator<Item = Slot> {
        self.program.code.iter().map(|(slot, _)| slot).filter(|&slot| self.facts.is_narrow_definition(slot))
    }

    fn outcome(&self) -> Result<Outcome> {
        let definition =
            |slot: Slot| Definition { index: slot.0, read_by: self.marks.reader(slot).map(|by| by.0) };
        let patched = self.patched.as_ref().map(|patched| patched.code.encode()).transpose();
        Ok(Outcome::Marked {
            marks: self.marks.iter().map(|(slot, _)| slot.0).collect(),
            definitions: self.definitions().map(definition).collect(),
            patched: patched.context("the patched program cannot be encoded")?.map(hex::encode),
        })
    }

    fn print(&self, file: &Path, is_first: bool) -> Result<()> {
        let (marked, possible) = (self.marks.iter().len(), self.definitions().count());
        let title = format!("{}: {}", file.display(), self.program.name);
        let table = match &self.patched {
            Some(patched) => self.listing(patched),
            None if possible == 0 => String::new(),
            None => self.table(),
        };
        let (mut out, gap) = (output::stdout(), if is_first { "" } else { "\n" });
        writeln!(
            out,
            "{gap}{}: {marked} of {possible} 32-bit definitions need zero-extension",
            safe(&title)
        )?;
        Ok(out.write_all(table.as_bytes())?)
    }

    fn table(&self) -> String {
        let describe = |slot| self.program.describe(self.program.code[slot]);
        let row = |slot: Slot| {
            let reader = self.marks.reader(slot).map(|reader| format!("{reader}: {}", describe(reader)));
            let needed = if reader.is_some() { "yes" } else { "no" }.to_owned();
            let source = self.program.line_at(slot).map(|line| {
                format!("{}:{}", Path::new(&*line.file).file_name().unwrap_or_default().display(), line.line)
            });
            [slot.to_string(), describe(slot), needed, reader.unwrap_or_default(), source.unwrap_or_default()]
        };
        output::table(
            ["Slot", "Definition", "Zext", "High half read by", "Source"],
            ..1,
            self.definitions().map(row),
        )
    }

    fn listing(&self, patched: &Program) -> String {
        let mut inserted = self.marks.inserted().peekable();
        let row = |(slot, insn): (Slot, _)| {
            let remark = inserted.next_if_eq(&slot).map_or("", |_| "inserted");
            [slot.to_string(), patched.describe(insn), remark.to_owned()]
        };
        output::table(["Slot", "Instruction", "Zext"], ..1, patched.code.iter().map(row))
    }
}
