//! Counters and their history as tables.

use std::fmt::Display;
use std::io::{self, Write};

use humantime::format_rfc3339_seconds;
use xdpfit_loader::filter::Counter;

use super::history::Row;
use super::snapshot::{Interval, Snapshot, UNITS, Unit};
use crate::cli::common::output::table;
use crate::cli::common::terminal::{inert, safe};

pub(super) fn counters(snapshot: &Snapshot, interval: Option<&Interval>) -> String {
    let mut header = vec!["counter", "packets", "bytes"];
    header.extend(interval.iter().flat_map(|_| ["packets/s", "bytes/s"]));
    let rows = Counter::ALL.iter().map(|&counter| {
        let mut cells = vec![counter.name().to_owned()];
        cells.extend(UNITS.map(|unit| cell(snapshot.counters.get(counter, unit), false)));
        cells.extend(interval.iter().flat_map(|interval| UNITS.map(|unit| rate(interval, counter, unit))));
        cells
    });
    let since = snapshot.since.map(|since| format!(", counting since {}", format_rfc3339_seconds(since)));
    let (interface, time) = (safe(&snapshot.interface), format_rfc3339_seconds(snapshot.time));
    let totals = table(header, 1.., rows);
    format!("{interface} at {time}{}\n{totals}{}", since.unwrap_or_default(), rules(snapshot, interval))
}

/// Nothing if there is only the default, since the totals then say it all.
fn rules(snapshot: &Snapshot, interval: Option<&Interval>) -> String {
    if snapshot.rules.len() <= 1 {
        return String::new();
    }
    let mut header = vec!["rule", "action", "packets", "bytes"];
    header.extend(interval.iter().flat_map(|_| ["packets/s", "bytes/s"]));
    let rows = snapshot.rules.iter().enumerate().map(|(index, rule)| {
        let mut cells = vec![rule.name.clone(), rule.action.to_string()];
        cells.extend(UNITS.map(|unit| unit.of(rule.traffic).to_string()));
        let rate = |interval: &Interval, unit| {
            cell(interval.rule_rates[index].get(unit).map(|rate| format!("{rate:.1}")), interval.reset)
        };
        cells.extend(interval.iter().flat_map(|interval| UNITS.map(|unit| rate(interval, unit))));
        cells
    });
    format!("\n{}", table(header, 2.., rows))
}

/// A table that is too long to hold: every row is measured first, and printed afterwards.
pub(super) struct HistoryTable {
    widths: Vec<usize>,
}

impl HistoryTable {
    /// How many columns, from the left, are not numbers.
    const TEXT_COLUMNS: usize = 2;

    pub(super) fn new() -> Self {
        Self { widths: Self::titles().map(str::len).collect() }
    }

    fn titles() -> impl Iterator<Item = &'static str> {
        let counters = Counter::ALL.iter().map(|counter| counter.name());
        ["until", "interface", "seconds"].into_iter().chain(counters).chain(["pass/s", "drop/s"])
    }

    fn cells(Row { interface, to, interval, .. }: &Row) -> impl Iterator<Item = String> {
        let seconds = cell(interval.seconds.map(|seconds| format!("{seconds:.1}")), false);
        let changes = Counter::ALL
            .iter()
            .map(|&counter| cell(interval.changes.get(counter, Unit::Packets), interval.reset));
        let rates = [Counter::Pass, Counter::Drop].map(|counter| rate(interval, counter, Unit::Packets));
        [format_rfc3339_seconds(*to).to_string(), inert(&safe(interface)), seconds]
            .into_iter()
            .chain(changes)
            .chain(rates)
    }

    pub(super) fn measure(&mut self, row: &Row) {
        for (width, cell) in self.widths.iter_mut().zip(Self::cells(row)) {
            *width = cell.chars().count().max(*width);
        }
    }

    pub(super) fn print_header(&self, out: &mut impl Write) -> io::Result<()> {
        self.print_cells(out, Self::titles())
    }

    pub(super) fn print(&self, out: &mut impl Write, row: &Row) -> io::Result<()> {
        self.print_cells(out, Self::cells(row))
    }

    fn print_cells(&self, out: &mut impl Write, cells: impl Iterator<Item = impl Display>) -> io::Result<()> {
        for (column, (cell, &width)) in cells.zip(&self.widths).enumerate() {
            match column {
                0 => write!(out, " {cell:width$}")?,
                1..Self::TEXT_COLUMNS => write!(out, "  {cell:width$}")?,
                _ => write!(out, "  {cell:>width$}")?,
            }
        }
        writeln!(out)
    }
}

fn rate(interval: &Interval, counter: Counter, unit: Unit) -> String {
    cell(interval.rates.get(counter, unit).map(|rate| format!("{rate:.1}")), interval.reset)
}

fn cell(figure: Option<impl ToString>, is_reset: bool) -> String {
    figure.map_or_else(|| if is_reset { "reset" } else { "unknown" }.to_owned(), |figure| figure.to_string())
}
