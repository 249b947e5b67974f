//! The text of `run`: traces, the first packets, totals, the profile and the maps.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io::Write;

use anyhow::Result;
use xdpfit_nfp::sim::Cost;

use super::profile::{Hotspot, Site};
use super::trace::{Halves, Line, Trace};
use super::{Report, Summary};
use crate::cli::common::output::{stdout, table};
use crate::cli::common::terminal::safe;
use crate::entries::NamedEntry;
use crate::run::{Outcome, Side};

const OPTIMIZED_OUT: &str = "<optimized out>";

/// Holds its text until the end, when the progress bar has gone. It is bounded by `shown`.
pub(super) struct TextReport {
    shown: usize,
    traces: String,
    rows: Vec<Vec<String>>,
    has_costs: bool,
}

impl TextReport {
    pub(super) fn new(shown: usize) -> Self {
        Self { shown, traces: String::new(), rows: Vec::new(), has_costs: false }
    }

    fn print_packets(&self) -> Result<()> {
        write!(stdout(), "{}", self.traces)?;
        if !self.rows.is_empty() {
            let costs = if self.has_costs { &["cycles", "waits"][..] } else { &[] };
            let header = [&["packet", "bytes"], costs, &["verdict"]].concat();
            write!(stdout(), "{}", table(&header, ..header.len() - 1, &self.rows))?;
        }
        Ok(())
    }
}

impl Report for TextReport {
    fn packet(
        &mut self,
        number: u64,
        outcome: Outcome<'_>,
        rule: Option<&str>,
        trace: Option<&Trace>,
    ) -> Result<()> {
        if let Some(trace) = trace {
            write_trace(&mut self.traces, &format!("packet {number}: {}", outcome.verdict), trace)?;
        }
        if self.rows.len() < self.shown {
            self.has_costs = outcome.cost.is_some();
            let costs = outcome.cost.into_iter().flat_map(|cost| [cost.cycles, cost.waits]);
            let numbers = [number, outcome.data.len() as u64].into_iter().chain(costs);
            let mut remarks = vec![outcome.verdict.to_string()];
            remarks.extend((outcome.finished_on == Some(Side::Host)).then(|| "on the host".to_owned()));
            remarks.extend(rule.map(|rule| format!("by {rule}")));
            remarks.extend(outcome.queue.map(|queue| format!("queue {queue}")));
            remarks
                .extend((!outcome.events.is_empty()).then(|| counted(outcome.events.len() as u64, "event")));
            self.rows.push(numbers.map(|number| number.to_string()).chain([remarks.join(", ")]).collect());
        }
        Ok(())
    }

    fn finish(&mut self, summary: &Summary) -> Result<()> {
        self.print_packets()?;
        let mut out = stdout();
        let packets = summary.packets();
        if !self.rows.is_empty() {
            writeln!(out, "{}", omitted(packets as usize, self.shown))?;
        }
        let verdicts: Vec<_> =
            summary.verdicts.iter().map(|(verdict, count)| format!("{count} {verdict}")).collect();
        writeln!(
            out,
            "{}{}{}",
            counted(packets, "packet"),
            if packets == 0 { "" } else { ": " },
            verdicts.join(", ")
        )?;
        if let Some(on_card) = summary.finished_on_card {
            writeln!(out, "{on_card} finished on the card, and {} on the host", packets - on_card)?;
        }
        if let Some(Cost { cycles, waits, helper_calls, .. }) = summary.cost {
            let (waits, calls) = (counted(waits, "memory wait"), counted(helper_calls, "helper call"));
            let mean = cycles as f64 / packets as f64;
            let code =
                if summary.cycles_of == "jit" { "jit's code, not the driver's" } else { "the given image" };
            writeln!(out, "{} ({mean:.1} a packet), {waits}, {calls}, in {code}", counted(cycles, "cycle"))?;
        }
        if let Some(hotspots) = summary.hotspots.as_ref().filter(|_| packets > 0) {
            write!(out, "\n{}", profile_table(hotspots, true))?;
        }
        if let Some(hotspots) = summary.driver_hotspots.as_ref().filter(|_| packets > 0) {
            let cycles = total_cycles(hotspots);
            let mean = cycles as f64 / packets as f64;
            writeln!(out, "\n{} ({mean:.1} a packet) in the stock driver's code", counted(cycles, "cycle"))?;
            write!(out, "{}", profile_table(hotspots, false))?;
        }
        write_maps(&mut out, &summary.maps, self.shown)
    }

    fn abandon(&mut self, _: &anyhow::Error, trace: Option<&Trace>) -> Result<()> {
        if let Some(trace) = trace {
            write_trace(&mut self.traces, "the packet that failed", trace)?;
        }
        self.print_packets()
    }
}

pub(super) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A line about what is not listed, if anything is not.
fn omitted(count: usize, shown: usize) -> String {
    if count > shown {
        format!(" ... and {} more (--show {count} lists them)\n", count - shown)
    } else {
        String::new()
    }
}

fn write_maps(out: &mut impl Write, maps: &BTreeMap<String, Vec<NamedEntry>>, shown: usize) -> Result<()> {
    for (name, entries) in maps.iter().filter(|(_, entries)| !entries.is_empty() && shown > 0) {
        writeln!(out, "\nmap {}", safe(name))?;
        for NamedEntry { bytes, fields } in entries.iter().take(shown) {
            let named = format!("{} -> {}", fields.key, fields.value);
            writeln!(out, " {}  {}  ({})", hex::encode(&bytes.key), hex::encode(&bytes.value), safe(&named))?;
        }
        write!(out, "{}", omitted(entries.len(), shown))?;
    }
    Ok(())
}

fn position(source: &Line) -> String {
    format!("{}:{}", source.file.rsplit('/').next().unwrap_or_default(), source.line)
}

fn total_cycles(hotspots: &[Hotspot]) -> u64 {
    hotspots.iter().map(|hotspot| hotspot.cost.cycles).sum()
}

fn profile_table(hotspots: &[Hotspot], knows_waits: bool) -> String {
    let total = total_cycles(hotspots);
    let rows = hotspots.iter().map(|Hotspot { place, cost }| {
        let (place, text) = match place {
            Site::Source(source) => (position(source), source.text.clone()),
            Site::Bpf(insn) => (format!("instruction {}", insn.slot), insn.text.clone()),
            Site::Word { index, text } => (format!("word {index}"), text.clone()),
            Site::EntryAndExit => ("entry and exit".to_owned(), String::new()),
        };
        let share = format!("{:.1}%", 100.0 * cost.cycles as f64 / total as f64);
        let waits = if knows_waits { cost.waits.to_string() } else { "-".to_owned() };
        [cost.cycles.to_string(), share, waits, cost.helper_calls.to_string(), place, text]
    });
    table(["cycles", "share", "waits", "helpers", "line", ""], ..4, rows)
}

fn write_trace(out: &mut String, title: &str, trace: &Trace) -> Result<()> {
    writeln!(out, "{title}\n{:>8} {:>5}", "cycles", "word")?;
    let (mut source, mut bpf, mut shown_registers) = (None, None, None);
    for step in &trace.steps {
        if let Some(line) = &step.source
            && source.replace(line) != Some(line)
        {
            writeln!(out, "{}  {}", safe(&position(line)), safe(&line.text))?;
            shown_registers = None;
        }
        // Within a source line, registers are shown again only once they differ.
        let registers = step
            .registers
            .as_ref()
            .filter(|&registers| shown_registers.replace(registers) != Some(registers));
        if let Some(registers) = registers {
            write_registers(out, registers)?;
        }
        if let Some(insn) = &step.bpf
            && (bpf.replace(insn) != Some(insn) || registers.is_some())
        {
            writeln!(out, "  {}: {}", insn.slot, safe(&insn.text))?;
        }
        let changes: Vec<_> =
            step.changes.iter().map(|(place, value)| format!("{place} = {value}")).collect();
        let line =
            format!("{:>8} {:>5}  {:<60} {}", step.cycles, step.word, safe(&step.text), changes.join(", "));
        writeln!(out, "{}", line.trim_end())?;
    }
    if trace.omitted > 0 {
        writeln!(out, "... and {} more", counted(trace.omitted, "step"))?;
    }
    Ok(writeln!(out)?)
}

/// One line for each register that is known at all, and one for the rest.
fn write_registers(out: &mut String, registers: &[Halves]) -> Result<()> {
    let mut lost = Vec::new();
    for (number, &Halves { low, high }) in registers.iter().enumerate() {
        match (high, low) {
            (None, None) => lost.push(format!("r{number}")),
            (Some(high), Some(low)) => {
                writeln!(out, "  | r{number} = {:#x}", u64::from(high) << 32 | u64::from(low))?
            }
            _ => {
                let [high, low] = [high, low]
                    .map(|half| half.map_or(OPTIMIZED_OUT.to_owned(), |half| format!("{half:#x}")));
                writeln!(out, "  | r{number} = high {high}, low {low}")?;
            }
        }
    }
    if !lost.is_empty() {
        writeln!(out, "  | {} = {OPTIMIZED_OUT}", lost.join(", "))?;
    }
    Ok(())
}
