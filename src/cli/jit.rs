//! `xdpfit jit`: compiles programs to microcode, and says how large that is.

mod listing;

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::Serialize;
use xdpfit_bpf::Program;
use xdpfit_nfp::Profile;
use xdpfit_nfp_jit::{Compiled, Error, Options, Pass, ZeroExtension};
use xdpfit_verifier_sim::{Facts, verify};

use crate::cli::common::options::{Format, Selection, Target};
use crate::cli::common::status::{self, Failure, Status};
use crate::cli::common::{output, terminal};
use crate::cli::diagnostic::{self, Diagnostic, Level};
use crate::cli::replay;

const EXAMPLES: &str = "\
Examples:
  xdpfit jit filter                        Compile the built-in filter
  xdpfit jit prog.o -o prog.bin            Save the image
  xdpfit jit prog.o --listing              Show source, BPF and microcode together
  xdpfit jit prog.o -O0 --zext all         Measure it with no optimization and no marks
  xdpfit jit prog.o --validate --pcap P    Compare the image with the interpreter on a capture

The stock driver does not load these images: it runs its own JIT, whose size `xdpfit check` gives.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// BPF objects, or names of built-in programs
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Write the image of the one program, if it passes every check
    #[arg(short, long, value_name = "IMAGE")]
    output: Option<PathBuf>,
    /// Show source, BPF and microcode together
    #[arg(long)]
    listing: bool,
    /// Show the compiler's intermediate form
    #[arg(long)]
    ir: bool,
    /// Run the image and the interpreter on the capture, and fail if they differ
    #[arg(long, requires = "pcap")]
    validate: bool,
    /// The capture for --validate
    #[arg(long, value_name = "FILE", requires = "validate")]
    pcap: Option<PathBuf>,
    /// The maps' entries for --validate, as JSON
    #[arg(long, value_name = "FILE", requires = "validate")]
    maps: Option<PathBuf>,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    codegen: CodegenOptions,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    target: Target,
}

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
enum Zext {
    /// Only those whose high half is read
    #[default]
    Marked,
    /// Every one
    All,
}

// How to compile, for every subcommand that does.
#[derive(Clone, Debug, clap::Args)]
pub(crate) struct CodegenOptions {
    /// 0 leaves out every optimizing pass; any other level runs them all
    #[arg(short = 'O', value_name = "LEVEL", default_value_t = 2, value_parser = clap::value_parser!(u8).range(..=3))]
    level: u8,
    /// Which 32-bit definitions to zero-extend
    #[arg(long, value_enum, default_value_t)]
    zext: Zext,
    /// Leave out optimizing passes
    #[arg(long, value_name = "PASS", value_delimiter = ',', value_parser = pass_parser())]
    without: Vec<Pass>,
}

fn pass_parser() -> impl TypedValueParser<Value = Pass> {
    let find =
        |name: String| Pass::ALL.iter().copied().find(|pass| pass.name() == name).ok_or("no such pass");
    PossibleValuesParser::new(Pass::ALL.iter().map(|pass| pass.name())).try_map(find)
}

impl CodegenOptions {
    pub(crate) fn options(&self) -> Options {
        let mut options = if self.level == 0 { Options::unoptimized() } else { Options::default() };
        options.without.extend(&self.without);
        options.with_zero_extension(match self.zext {
            Zext::Marked => ZeroExtension::Marked,
            Zext::All => ZeroExtension::All,
        })
    }
}

/// Verifies and compiles `program` of `file`. A refusal is shown at its source line, and means status 1.
pub(crate) fn compile(
    file: &Path,
    program: &Program,
    profile: &Profile,
    options: &Options,
) -> Result<Compiled> {
    let facts = verified(file, program)?;
    xdpfit_nfp_jit::compile(program, &facts, profile, options)
        .map_err(|error| not_compiled(file, program, &error))
}

pub(crate) fn verified(file: &Path, program: &Program) -> Result<Facts> {
    verify(program, &Default::default()).map_err(|refusal| diagnostic::refused(file, program, &refusal))
}

fn not_compiled(file: &Path, program: &Program, error: &Error) -> anyhow::Error {
    let subject = format!("{}: `{}` is not compiled", file.display(), program.name);
    let Error::Unsupported { slot, .. } = error else { return Failure(format!("{subject}: {error}")).into() };
    let diagnostic = Diagnostic {
        level: Level::ERROR,
        code: "",
        message: error.to_string(),
        labels: vec![(*slot, String::new())],
        notes: Vec::new(),
        helps: vec![
            "`xdpfit check` lists everything that keeps a program off the card, with fixes".to_owned(),
        ],
    };
    terminal::show(diagnostic.render(file, program));
    Failure(format!("{subject}: {error}")).into()
}

#[derive(Serialize)]
struct Document {
    programs: Vec<Entry>,
}

/// A program that was refused has no sizes, unless it is only too long.
#[derive(Default, Serialize)]
struct Entry {
    file: String,
    name: String,
    bpf_insns: usize,
    nfp_insns: Option<usize>,
    code_store: usize,
    stack_bytes: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    validated_packets: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ir: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    listing: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

pub(crate) fn main(args: Args) -> Result<Status> {
    let profile = args.target.profile()?;
    let is_single = args.output.is_some() || args.validate;
    ensure!(!is_single || args.files.len() == 1, "--output and --validate take one FILE");
    output::spare_inputs(args.output.as_deref(), args.files.iter().chain(&args.pcap).chain(&args.maps))?;
    let mut status = Status::Success;
    let mut entries = Vec::new();
    for file in &args.files {
        let programs = if is_single {
            args.selection.program(file).map(|one| vec![one])
        } else {
            args.selection.programs(file)
        };
        let programs = programs.unwrap_or_else(|error| {
            status = status.max(status::report(&error));
            Vec::new()
        });
        for program in programs {
            let mut entry = Entry {
                file: file.display().to_string(),
                name: program.name.clone(),
                bpf_insns: program.code.len(),
                code_store: profile.code_store,
                ..Entry::default()
            };
            if let Err(error) = args.process(file, &program, &profile, &mut entry) {
                status = status.max(status::report(&error));
                entry.error = Some(format!("{error:#}"));
            }
            entries.push(entry);
        }
    }
    match args.format {
        Format::Json if entries.is_empty() => {}
        Format::Json => output::print_json(&Document { programs: entries })?,
        Format::Text => print_text(&entries)?,
    }
    Ok(status)
}

impl Args {
    /// Fills in `entry` as far as the program gets.
    fn process(&self, file: &Path, program: &Program, profile: &Profile, entry: &mut Entry) -> Result<()> {
        let options = self.codegen.options();
        let facts = verified(file, program)?;
        let compiled = xdpfit_nfp_jit::compile(program, &facts, profile, &options).map_err(|error| {
            if let Error::Unaddressable { words, .. } = error {
                entry.nfp_insns = Some(words);
            }
            not_compiled(file, program, &error)
        })?;
        let words = compiled.image.words().len();
        (entry.nfp_insns, entry.stack_bytes) = (Some(words), Some(compiled.stack_bytes));
        entry.listing = self.listing.then(|| listing::text(program, &compiled, profile));
        if self.ir {
            entry.ir = Some(xdpfit_nfp_jit::ir_text(program, &facts, profile, &options)?);
        }
        let too_long = || {
            let (file, name, room) = (file.display(), &program.name, profile.code_store);
            Failure(format!("{file}: `{name}` takes {words} words, and the code store holds {room}"))
        };
        ensure!(words <= profile.code_store, too_long());
        if let Some(pcap) = &self.pcap {
            let packets = replay::validate(program, &compiled.image, profile, pcap, self.maps.as_deref());
            entry.validated_packets =
                Some(packets.with_context(|| format!("validating `{}`", program.name))?);
        }
        self.output.iter().try_for_each(|path| output::write_file(path, &compiled.image.to_bytes()))
    }
}

fn print_text(entries: &[Entry]) -> Result<()> {
    let mut out = BufWriter::new(output::stdout());
    for text in entries.iter().flat_map(|entry| [&entry.ir, &entry.listing]).flatten() {
        writeln!(out, "{text}")?;
    }
    let row = |entry: &Entry| {
        let words = entry.nfp_insns?;
        let share = format!("{:.1}% of {}", 100.0 * words as f64 / entry.code_store as f64, entry.code_store);
        let [insns, words, stack] =
            [entry.bpf_insns, words, entry.stack_bytes? as usize].map(|number| number.to_string());
        Some([entry.file.clone(), entry.name.clone(), insns, words, share, stack])
    };
    let rows: Vec<_> = entries.iter().filter_map(row).collect();
    if !rows.is_empty() {
        let header = ["File", "Program", "BPF insns", "NFP words", "Code store", "Stack bytes"];
        write!(out, "{}", output::table(header, 2.., rows))?;
    }
    for packets in entries.iter().filter_map(|entry| entry.validated_packets) {
        writeln!(out, "The image and the interpreter agree on {packets} packets, and on the maps.")?;
    }
    Ok(out.flush()?)
}
