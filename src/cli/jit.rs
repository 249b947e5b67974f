//! `xdpfit jit`: compiles programs to microcode, and says how large that is.

mod embed;
mod listing;

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::Serialize;
use xdpfit_bpf::Program;
use xdpfit_nfp::Profile;
use xdpfit_nfp_jit::{Carrier, Compiled, Error, Options, Pass, ZeroExtension};
use xdpfit_verifier_sim::{Facts, verify};

use crate::cli::common::options::{Format, Selection, Target, with_advice};
use crate::cli::common::status::{self, Failure, Status};
use crate::cli::common::{output, terminal};
use crate::cli::diagnostic::{self, Diagnostic, Level};
use crate::cli::opt::PortOptions;
use crate::cli::replay::goal::{Goal, traffic};
use crate::cli::replay::{self, capture::Capture};
use crate::compile::{self, Agreement, Difference, SideBySide};
use crate::run::RunError;
use crate::speed;
pub(crate) use embed::{embedded_image, on_the_way_in, runs_its_image};

const EXAMPLES: &str = "\
Examples:
  xdpfit jit filter                        Compile the built-in filter
  xdpfit jit prog.o -o prog.bin            Save the image
  xdpfit jit prog.o --embed card.o         Write an object that carries the image to a card
  xdpfit jit prog.o --listing              Show source, BPF and microcode together
  xdpfit jit prog.o --goal speed           Spend free code store on fewer cycles
  xdpfit jit prog.o -O0 --zext all         Measure it with no optimization and no marks
  xdpfit jit prog.o --validate --pcap P    Compare the image with the interpreter on a capture

The stock driver runs its own JIT, whose size `xdpfit check` gives. Only a driver with xdpfit's addition loads an embedded
image, and that has never been tried on a card.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// BPF objects, or names of built-in programs
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Write the image of the one program, if it passes every check
    #[arg(short, long, value_name = "IMAGE")]
    output: Option<PathBuf>,
    /// Write the object with each program's image inside it, for the driver with xdpfit's addition
    #[arg(long, value_name = "OUT")]
    embed: Option<PathBuf>,
    /// Show source, BPF and microcode together
    #[arg(long)]
    listing: bool,
    /// Show the compiler's intermediate form
    #[arg(long)]
    ir: bool,
    /// Run the image and the interpreter on the capture, and fail if they differ
    #[arg(long, requires = "pcap")]
    validate: bool,
    /// What to make the fewest of
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    goal: Goal,
    /// The capture for --validate, or the typical traffic for --goal speed
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// The maps' entries for that, as JSON
    #[arg(long, value_name = "FILE", requires = "pcap")]
    maps: Option<PathBuf>,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    codegen: CodegenOptions,
    #[command(flatten)]
    ports: PortOptions,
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
///
/// If it carries an image, that is what a card would run, and so is the result unless `options` ask for other code.
pub(crate) fn compile(
    file: &Path,
    program: &Program,
    profile: &Profile,
    options: &Options,
) -> Result<Compiled> {
    let facts = verified(file, program)?;
    let mut compiled = xdpfit_nfp_jit::compile(program, &facts, profile, options)
        .map_err(|error| not_compiled(file, program, &error))?;
    let is_plain = options.without.is_empty() && options.zero_extension == ZeroExtension::default();
    let carried = embedded_image(file, program, profile)?;
    if let Some(image) = carried.filter(|image| is_plain && *image != compiled.image) {
        compiled.origins = vec![Default::default(); image.words().len()];
        compiled.image = image;
    }
    Ok(compiled)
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
    /// The made-up packets on which the image was compared before it was written.
    #[serde(skip_serializing_if = "Option::is_none")]
    compared_packets: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ir: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    listing: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

pub(crate) fn main(args: Args) -> Result<Status> {
    ensure!(
        args.pcap.is_none() || args.validate || args.goal == Goal::Speed,
        "--pcap needs --validate or --goal speed"
    );
    let profile = args.target.profile()?;
    let is_single = args.output.is_some() || args.embed.is_some() || args.validate;
    ensure!(!is_single || args.files.len() == 1, "--output, --embed and --validate take one FILE");
    let mut status = Status::Success;
    let mut entries = Vec::new();
    for file in &args.files {
        let outcome = args.process_file(file, &profile, &mut entries);
        status = status.max(outcome.unwrap_or_else(|error| status::report(&error)));
    }
    match args.format {
        Format::Json if entries.is_empty() => {}
        Format::Json => output::print_json(&Document { programs: entries })?,
        Format::Text => print_text(&entries)?,
    }
    Ok(status)
}

impl Args {
    /// Adds an entry for each program, and writes the object if all of them get through.
    fn process_file(&self, path: &Path, profile: &Profile, entries: &mut Vec<Entry>) -> Result<Status> {
        let file = embed::prepare(
            self.selection.read(path)?,
            self.ports.options(profile.clone()),
            self.embed.is_some(),
        )?;
        let programs = compile::card_programs(&file)?;
        if (self.output.is_some() || self.validate) && programs.len() != 1 {
            file.program().map_err(with_advice)?;
        }
        let pcap = self.pcap.as_deref().filter(|_| self.goal == Goal::Speed);
        let traffic = traffic(&file, pcap, self.maps.as_deref())?;
        let (mut status, mut carriers) = (Status::Success, Vec::new());
        for program in programs.iter().copied().map(Carrier::strip) {
            let mut entry = Entry {
                file: path.display().to_string(),
                name: program.name.clone(),
                bpf_insns: program.code.len(),
                code_store: profile.code_store,
                ..Entry::default()
            };
            let options = match self.goal {
                Goal::Size => self.codegen.options(),
                Goal::Speed => {
                    speed::jit_options(&file, &program, profile, &self.codegen.options(), traffic.as_ref())
                }
            };
            match self.process(path, &program, profile, &options, &mut entry) {
                Ok(carrier) => carriers.push(carrier),
                Err(error) => {
                    status = status.max(status::report(&error));
                    entry.error = Some(format!("{error:#}"));
                }
            }
            entries.push(entry);
        }
        if let Some(output) = self.embed.as_ref().filter(|_| status == Status::Success) {
            let embedded = compile::embed(&file, &carriers).map_err(|error| failure(path, error))?;
            output::write_file(output, embedded.bytes())?;
            programs.iter().for_each(|program| embed::warn_of_obstacles(program, profile));
            embed::note_untried();
        }
        Ok(status)
    }

    /// Fills in `entry` as far as the program gets.
    fn process(
        &self,
        file: &Path,
        program: &Program,
        profile: &Profile,
        options: &Options,
        entry: &mut Entry,
    ) -> Result<Carrier> {
        let facts = verified(file, program)?;
        let compiled = xdpfit_nfp_jit::compile(program, &facts, profile, options).map_err(|error| {
            if let Error::Unaddressable { words, .. } = error {
                entry.nfp_insns = Some(words);
            }
            not_compiled(file, program, &error)
        })?;
        (entry.nfp_insns, entry.stack_bytes) =
            (Some(compiled.image.words().len()), Some(compiled.stack_bytes));
        entry.listing = self.listing.then(|| listing::text(program, &compiled, profile));
        if self.ir {
            entry.ir = Some(xdpfit_nfp_jit::ir_text(program, &facts, profile, options)?);
        }
        compile::require_room(program, &compiled, profile).map_err(|error| failure(file, error))?;
        if let Some(pcap) = self.pcap.as_ref().filter(|_| self.validate) {
            let maps = replay::initial_maps(program, self.maps.as_deref())?;
            let pair = SideBySide::new(program, &facts, &compiled.image, profile, maps).map_err(differs);
            let agreement =
                validate(pair?, pcap).with_context(|| format!("validating `{}`", program.name))?;
            warn_of_junk(program, agreement);
            entry.validated_packets = Some(agreement.packets);
        }
        if self.output.is_some() || self.embed.is_some() {
            let agreement =
                compile::check(program, &facts, &compiled, profile).map_err(|error| failure(file, error))?;
            warn_of_junk(program, agreement);
            entry.compared_packets = Some(agreement.packets);
        }
        self.output.iter().try_for_each(|path| output::write_file(path, &compiled.image.to_bytes()))?;
        Ok(compiled.carrier)
    }
}

/// What lies in the program means status 1, and what lies in the file status 2.
fn failure(file: &Path, error: compile::Error) -> anyhow::Error {
    let message = format!("{}: {error}", file.display());
    match error {
        compile::Error::Object(_) | compile::Error::Read(_) => anyhow::anyhow!(message),
        _ => Failure(message).into(),
    }
}

fn differs(difference: Difference) -> anyhow::Error {
    match difference {
        Difference::Simulator(fault) => replay::advise(RunError::Simulator(fault)),
        Difference::Interpreter(fault) => replay::advise(RunError::Interpreter(fault)),
        other => Failure(other.to_string()).into(),
    }
}

fn validate(mut pair: SideBySide<'_>, pcap: &Path) -> Result<Agreement> {
    let (mut capture, mut is_empty) = (Capture::open(pcap)?, true);
    while let Some(packet) = capture.next_packet()? {
        let place = || format!("{}: packet {}", pcap.display(), packet.number);
        pair.run(packet.data).map_err(differs).with_context(place)?;
        is_empty = false;
    }
    ensure!(!is_empty, "{}: there are no packets to compare on", pcap.display());
    pair.finish().map_err(differs)
}

fn warn_of_junk(program: &Program, Agreement { undefined, packets, .. }: Agreement) {
    if undefined > 0 {
        terminal::warning(format_args!(
            "on {undefined} of {} packets `{}` uses stack or headroom that it has not written, so a card may give another result",
            undefined + packets,
            program.name
        ));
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
    for Entry { name, compared_packets, .. } in entries {
        if let Some(packets) = compared_packets {
            writeln!(
                out,
                "`{}` was run beside its image on {packets} made-up packets.",
                terminal::safe(name)
            )?;
        }
    }
    Ok(out.flush()?)
}
