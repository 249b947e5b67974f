//! `xdpfit stats`: the filter's counters, now and over time.

mod history;
mod plot;
mod prometheus;
mod snapshot;
mod text;

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::Serialize;

use self::history::History;
use self::plot::Plot;
use self::prometheus::Sequence;
use self::snapshot::{Interval, Snapshot};
use self::text::HistoryTable;
use crate::cli::common::output::{spare_inputs, stdout, write_file};
use crate::cli::common::status::Status;
use crate::cli::common::terminal::warning;
use crate::cli::device;

const EXAMPLES: &str = "\
Examples:
  xdpfit stats --iface eth0
  xdpfit stats --iface eth0 --interval 2
  xdpfit stats --iface eth0 --format prometheus
  xdpfit stats --iface eth0 --save eth0.jsonl        From cron
  xdpfit stats --report eth0.jsonl --plot eth0.svg";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The network interface
    #[arg(long, value_name = "IF", required_unless_present = "report")]
    iface: Option<String>,
    /// Also show rates, measured over this many seconds (or a time such as 500ms or 5m)
    #[arg(long, value_name = "SECONDS", value_parser = parse_interval)]
    interval: Option<Duration>,
    /// How many intervals to show, or 0 to go on until stopped [default: 0 for text, else 1]
    #[arg(long, value_name = "N", requires = "interval")]
    count: Option<u64>,
    /// Append a snapshot to this file, and print nothing
    #[arg(long, value_name = "FILE", conflicts_with_all = ["interval", "format"])]
    save: Option<PathBuf>,
    /// Show the change between the snapshots in this file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["interval", "save"])]
    report: Option<PathBuf>,
    /// With --report, also draw the rates
    #[arg(long, value_name = "SVG", requires = "report")]
    plot: Option<PathBuf>,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
    Prometheus,
}

fn parse_interval(text: &str) -> Result<Duration> {
    let interval = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(f64::max(seconds, 0.0))?,
        Err(_) => humantime::parse_duration(text)?,
    };
    ensure!(interval >= Duration::from_millis(1), "it must be at least a millisecond");
    Ok(interval)
}

pub(crate) fn main(args: Args) -> Result<Status> {
    let interface = args.iface.as_deref().unwrap_or_default();
    if let Some(path) = &args.report {
        report(path, &args)?;
    } else if let Some(path) = &args.save {
        // Reading under the file's lock keeps the snapshots of overlapping jobs in order.
        let file = history::Appender::lock(path)?;
        let (snapshot, outcome) = Snapshot::take(interface);
        file.append(&snapshot)?;
        outcome?;
    } else if let Some(period) = args.interval {
        follow(interface, period, args.count.unwrap_or(u64::from(args.format != Format::Text)), args.format)?;
    } else {
        let (snapshot, outcome) = Snapshot::take(interface);
        // A script is told "unknown" in its own format; a person needs only the error.
        if outcome.is_ok() || args.format != Format::Text {
            print(&snapshot, None, args.format, Sequence::Only)?;
        }
        outcome?;
    }
    Ok(Status::Success)
}

/// The totals as a table, for `demo`.
pub(crate) fn totals(interface: &str) -> Result<String> {
    let (snapshot, outcome) = Snapshot::take(interface);
    outcome?;
    Ok(text::counters(&snapshot, None))
}

fn follow(interface: &str, period: Duration, count: u64, format: Format) -> Result<()> {
    device::stop_on_signal()?;
    let (mut earlier, outcome) = Snapshot::take(interface);
    outcome?;
    let mut earlier_at = Instant::now();
    let mut was_readable = true;
    for number in (1..).take_while(|&number| count == 0 || number <= count) {
        thread::sleep(period);
        let ((later, outcome), later_at) = (Snapshot::take(interface), Instant::now());
        let sequence = match (count, number) {
            (1, _) => Sequence::Only,
            (_, 1) => Sequence::First,
            _ => Sequence::Later,
        };
        print(
            &later,
            Some(&Interval::between(&earlier, &later, Some(later_at - earlier_at))),
            format,
            sequence,
        )?;
        match &outcome {
            Ok(()) => (earlier, earlier_at) = (later, later_at),
            Err(error) if was_readable => warning(error),
            Err(_) => {}
        }
        was_readable = outcome.is_ok();
    }
    Ok(())
}

fn print(snapshot: &Snapshot, interval: Option<&Interval>, format: Format, sequence: Sequence) -> Result<()> {
    #[derive(Serialize)]
    struct Document<'a> {
        #[serde(flatten)]
        snapshot: &'a Snapshot,
        #[serde(flatten)]
        interval: Option<&'a Interval>,
    }
    let text = match format {
        Format::Text => text::counters(snapshot, interval) + if interval.is_some() { "\n" } else { "" },
        // One line, so that several intervals are JSON Lines.
        Format::Json => serde_json::to_string(&Document { snapshot, interval })? + "\n",
        Format::Prometheus => prometheus::exposition(snapshot, interval, sequence),
    };
    Ok(stdout().write_all(text.as_bytes())?)
}

fn report(path: &Path, args: &Args) -> Result<()> {
    ensure!(
        args.format != Format::Prometheus,
        "--report prints text or JSON; Prometheus keeps its own history"
    );
    let history = History::open(path, args.iface.as_deref())?;
    spare_inputs(args.plot.as_deref(), [path])?;
    // The first reading finds any fault before anything is printed.
    let (mut table, mut plot, mut is_empty) = (HistoryTable::new(), Plot::default(), true);
    let damage = history.read(&mut |row| {
        is_empty = false;
        if args.format == Format::Text {
            table.measure(row);
        }
        if args.plot.is_some() { plot.add(row) } else { Ok(()) }
    })?;
    damage.warn(path);
    if let Some(image) = &args.plot {
        write_file(image, plot.svg()?.as_bytes())?;
    }

    let mut out = BufWriter::new(stdout());
    if args.format == Format::Json {
        write!(out, "{{\"intervals\": [")?;
        let mut separator = "";
        history.read(&mut |row| {
            write!(out, "{}\n  ", std::mem::replace(&mut separator, ","))?;
            Ok(serde_json::to_writer(&mut out, row)?)
        })?;
        writeln!(out, "\n]}}")?;
    } else if is_empty {
        writeln!(out, "there is only one snapshot, and so no change yet")?;
    } else {
        table.print_header(&mut out)?;
        history.read(&mut |row| Ok(table.print(&mut out, row)?))?;
    }
    Ok(out.flush()?)
}
