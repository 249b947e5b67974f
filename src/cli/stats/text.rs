//! Counters and their history as tables.

use humantime::format_rfc3339_seconds;
use xdpfit_loader::filter::Counter;

use super::history::Row;
use super::snapshot::{Interval, Snapshot, UNITS, Unit};
use crate::cli::common::output::table;
use crate::cli::common::terminal::safe;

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
    format!("{interface} at {time}{}\n{}", since.unwrap_or_default(), table(header, 1.., rows))
}

pub(super) fn history(rows: &[Row]) -> String {
    if rows.is_empty() {
        return "there is only one snapshot, and so no change yet\n".to_owned();
    }
    let mut header = vec!["until", "interface", "seconds"];
    header.extend(Counter::ALL.iter().map(|counter| counter.name()).chain(["pass/s", "drop/s"]));
    let rows = rows.iter().map(|Row { interface, to, interval, .. }| {
        let seconds = cell(interval.seconds.map(|seconds| format!("{seconds:.1}")), false);
        let mut cells = vec![format_rfc3339_seconds(*to).to_string(), interface.clone(), seconds];
        cells.extend(
            Counter::ALL
                .iter()
                .map(|&counter| cell(interval.changes.get(counter, Unit::Packets), interval.reset)),
        );
        cells.extend([Counter::Pass, Counter::Drop].map(|counter| rate(interval, counter, Unit::Packets)));
        cells
    });
    table(header, 2.., rows)
}

fn rate(interval: &Interval, counter: Counter, unit: Unit) -> String {
    cell(interval.rates.get(counter, unit).map(|rate| format!("{rate:.1}")), interval.reset)
}

fn cell(figure: Option<impl ToString>, is_reset: bool) -> String {
    figure.map_or_else(|| if is_reset { "reset" } else { "unknown" }.to_owned(), |figure| figure.to_string())
}
