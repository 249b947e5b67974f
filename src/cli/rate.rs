//! `xdpfit rate`.

mod measure;
mod plot;
mod tables;

use std::io::{BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use xdpfit_nfp::rate::Card;

use self::measure::{Inputs, Maker, Rated};
use crate::capture::CaptureWriter;
use crate::cli::apply::rules::RulesOption;
use crate::cli::common::options::{Selection, Target};
use crate::cli::common::output::{self, OutputFile, stdout};
use crate::cli::common::status::Status;
use crate::cli::common::terminal::{self, safe};
use crate::cli::report::annotations;
use crate::cli::report::batch::{Batch, Unreadable};
use crate::cli::report::table::{Table, markdown};

const EXAMPLES: &str = "\
Examples:
  xdpfit rate prog.o                            The rate that no packet can push it below
  xdpfit rate prog.o --worst-pcap slow.pcap     And a packet that comes close
  xdpfit rate prog.o --pcap traffic.pcap        The rate for that traffic
  xdpfit rate prog.o --format html -o rate.html The rate against the size of packets
  xdpfit rate build/ --min-rate 14.88M --format github";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// BPF objects, folders to search for them, or names of built-in programs
    #[arg(required = true, value_name = "FILE|DIR")]
    files: Vec<PathBuf>,
    /// Also give the rate for the traffic of a capture
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// The entries that the maps start with, as for `run`
    #[arg(long, value_name = "FILE")]
    maps: Option<PathBuf>,
    /// Write the slowest packet that is found for each program to FILE
    #[arg(long, value_name = "FILE")]
    worst_pcap: Option<PathBuf>,
    /// Fail if a program carries fewer packets a second, such as 14.88M: on --pcap, or else at worst
    #[arg(long, value_name = "PPS", value_parser = parse_rate)]
    min_rate: Option<f64>,
    /// The code that --min-rate holds for
    #[arg(long, value_enum, ignore_case = true, default_value_t, requires = "min_rate")]
    code: Maker,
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
    card: CardOptions,
}

// (A doc comment here would become the subcommand's help.)
#[derive(clap::Args)]
#[command(next_help_heading = "The card, in place of the profile's figures")]
struct CardOptions {
    /// The microengines that run the program
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    engines: Option<u32>,
    /// Their clock, such as 633 or 1.2GHz
    #[arg(long, value_name = "MHZ", value_parser = parse_clock)]
    clock: Option<u32>,
    /// The firmware's own cycles for each packet
    #[arg(long, value_name = "N")]
    base_cycles: Option<u32>,
    /// The cycles of a call of a map helper
    #[arg(long, value_name = "N")]
    helper_cycles: Option<u32>,
    /// The port's speed
    #[arg(long, value_name = "GBPS", value_parser = clap::value_parser!(u32).range(1..))]
    line: Option<u32>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
    Markdown,
    Html,
    Svg,
    Sarif,
    Github,
}

/// A positive number that may end in `unit`, with k, M or G before that. The factor is `None` if it has no such letter.
fn parse_quantity(text: &str, unit: &str) -> Option<(f64, Option<f64>)> {
    let text = text.to_ascii_lowercase().replace([' ', '_'], "");
    let text = text.strip_suffix(unit).unwrap_or(&text);
    let prefixed = [('k', 1e3), ('m', 1e6), ('g', 1e9)]
        .into_iter()
        .find_map(|(letter, factor)| Some((text.strip_suffix(letter)?, Some(factor))));
    let (number, factor) = prefixed.unwrap_or((text, None));
    Some((number.parse().ok().filter(|number: &f64| number.is_finite() && *number > 0.0)?, factor))
}

fn parse_rate(text: &str) -> Result<f64, &'static str> {
    let (number, factor) =
        parse_quantity(text, "pps").ok_or("expected packets a second, such as 500k or 14.88M")?;
    Ok(number * factor.unwrap_or(1.0))
}

fn parse_clock(text: &str) -> Result<u32, &'static str> {
    // No engine runs at a million megahertz, so such a number is in hertz.
    let megahertz = |(number, factor): (f64, Option<f64>)| {
        number * factor.unwrap_or(if number < 1e6 { 1e6 } else { 1.0 }) / 1e6
    };
    let clock = parse_quantity(text, "hz").map(megahertz).filter(|clock| (1.0..1e6).contains(clock));
    clock.map(|clock| clock.round() as u32).ok_or("expected megahertz, such as 800 or 1.2GHz")
}

impl CardOptions {
    fn apply(&self, card: &mut Card) {
        card.engines = self.engines.unwrap_or(card.engines);
        card.clock_mhz = self.clock.unwrap_or(card.clock_mhz);
        card.base_cycles = self.base_cycles.unwrap_or(card.base_cycles);
        card.helper_cycles = self.helper_cycles.unwrap_or(card.helper_cycles);
        card.line_gbps = self.line.unwrap_or(card.line_gbps);
    }
}

#[derive(Serialize)]
struct Document<'a> {
    card: Vec<tables::Figure>,
    programs: &'a [Rated],
    errors: &'a [Unreadable],
}

pub(crate) fn main(args: Args) -> Result<Status> {
    let mut profile = args.target.profile()?;
    args.card.apply(&mut profile.rate);
    let inputs = Inputs {
        profile: &profile,
        pcap: args.pcap.as_deref(),
        maps: args.maps.as_deref(),
        rules: &args.rules,
        keeps_packets: args.format == Format::Json,
        finds_worst_packet: args.worst_pcap.is_some(),
        gate: args.min_rate.map(|least| (args.code, least)),
    };
    let batch = Batch::try_run(&args.files, &args.selection, |input| inputs.rate_all(input));

    if matches!(args.format, Format::Text | Format::Html | Format::Svg) {
        batch.results.iter().for_each(Rated::show_problems);
    }
    match &args.output {
        None => write(&mut BufWriter::new(stdout()), args.format, &batch, &profile.rate)?,
        Some(path) => {
            let mut file = OutputFile::create(path)?;
            write(&mut file, args.format, &batch, &profile.rate)?;
            file.commit()?;
        }
    }
    if let Some(path) = &args.worst_pcap {
        output::write_file(
            path,
            &worst_capture(&batch.results).with_context(|| path.display().to_string())?,
        )?;
    }
    Ok(batch.status(batch.results.iter().any(|rated| !rated.subject.diagnostics.is_empty())))
}

fn worst_capture(programs: &[Rated]) -> Result<Vec<u8>> {
    let mut capture = CaptureWriter::new(Vec::new(), false)?;
    for rated in programs {
        match &rated.worst_packet {
            Some(packet) => capture.write(Default::default(), packet)?,
            None => terminal::warning(format_args!("no packet was found for `{}`", rated.subject.name)),
        }
    }
    ensure!(
        programs.iter().any(|rated| rated.worst_packet.is_some()),
        "it was not written, since there is no packet"
    );
    Ok(capture.into_inner())
}

fn write(out: &mut impl Write, format: Format, batch: &Batch<Rated>, card: &Card) -> Result<()> {
    let (programs, errors) = (&batch.results[..], &batch.unreadable[..]);
    let subjects = Vec::from_iter(programs.iter().map(|rated| &rated.subject));
    match format {
        Format::Text if programs.is_empty() => {}
        Format::Text => write_sections(out, programs, card, Table::text, |text| safe(text).into_owned())?,
        Format::Markdown => {
            write_sections(out, programs, card, Table::markdown, markdown)?;
            annotations::markdown_sections(out, &subjects, errors)?;
        }
        Format::Json => {
            serde_json::to_writer_pretty(
                &mut *out,
                &Document { card: tables::figures(card), programs, errors },
            )?;
            writeln!(out)?;
        }
        Format::Html => plot::write_page(out, batch, card)?,
        Format::Svg => writeln!(out, "{}", plot::svg(programs, card)?)?,
        Format::Sarif => writeln!(out, "{:#}", annotations::sarif(&subjects, errors))?,
        Format::Github => annotations::github(out, &subjects, errors)?,
    }
    Ok(out.flush()?)
}

fn write_sections(
    out: &mut impl Write,
    programs: &[Rated],
    card: &Card,
    draw: fn(&Table) -> String,
    escape: fn(&str) -> String,
) -> Result<()> {
    writeln!(out, "{}", draw(&tables::summary(programs)))?;
    for (heading, table) in tables::details(programs, card) {
        writeln!(out, "\n{}\n\n{}", escape(&heading), draw(&table))?;
    }
    Ok(())
}
