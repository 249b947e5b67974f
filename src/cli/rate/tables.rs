//! What `rate` shows people.

use std::path::Path;

use serde::Serialize;
use xdpfit_nfp::rate::Card;

use super::measure::{LINES, Maker, PathLine, Rated, Rates, Worst};
use crate::cli::report::table::{Column, Table, figure};

/// How many lines of a worst path are listed. JSON has them all.
const PATH_LINES: usize = 10;

fn millions(pps: f64) -> String {
    let decimals = if pps < 1e6 { 3 } else { 1 };
    format!("{:.decimals$}", pps / 1e6)
}

pub(super) fn summary(programs: &[Rated]) -> Table {
    let codes = || programs.iter().flat_map(Rated::codes).map(|(_, rates)| rates);
    let has_traffic = codes().any(|rates| rates.traffic.is_some());
    let has_found =
        codes().any(|rates| rates.worst.as_ref().is_some_and(|worst| worst.found_cycles.is_some()));

    let mut figures = vec!["Worst\ncycles"];
    figures.extend(has_found.then_some("Packet\nfound"));
    figures.extend(["Worst\nMpps", "Limited\nby", "Fills 10G\nfrom bytes", "25G\nfrom", "40G\nfrom"]);
    figures.extend(["Capture\ncycles", "Capture\nMpps", "Limited\nby"].into_iter().filter(|_| has_traffic));

    let row = |rated: &Rated, maker: Maker, rates: Option<&Rates>| {
        let (worst, traffic) =
            (rates.and_then(|rates| rates.worst.as_ref()), rates.and_then(|rates| rates.traffic));
        let mut cells = vec![rated.subject.file.clone(), rated.subject.name.clone(), maker.name().to_owned()];
        cells.push(figure(worst.map(|worst| worst.point.cycles)));
        cells.extend(has_found.then(|| figure(worst.and_then(|worst| worst.found_cycles))));
        cells.push(figure(worst.map(|worst| millions(worst.point.pps))));
        cells.push(figure(worst.map(|worst| worst.point.limit)));
        let fills = |worst: &Worst, gbps| {
            worst.fills_line_from[&gbps].map_or("never".to_owned(), |bytes| bytes.to_string())
        };
        cells.extend(LINES.map(|gbps| figure(worst.map(|worst| fills(worst, gbps)))));
        if has_traffic {
            cells.push(figure(traffic.map(|traffic| format!("{:.0}", traffic.cycles))));
            cells.push(figure(traffic.map(|traffic| millions(traffic.pps))));
            cells.push(figure(traffic.map(|traffic| traffic.limit)));
        }
        cells
    };
    let rows = programs.iter().flat_map(|rated| {
        [Maker::Driver, Maker::Opt, Maker::Jit].map(|maker| row(rated, maker, rated.of(maker)))
    });
    let names = ["File", "Program", "Code"].map(Column::Text).into_iter();
    Table { columns: names.chain(figures.into_iter().map(Column::Number)).collect(), rows: rows.collect() }
}

/// The tables that follow the summary, each with its heading.
pub(super) fn details(programs: &[Rated], card: &Card) -> Vec<(String, Table)> {
    let columns = vec![Column::Text("Figure"), Column::Number("Value"), Column::Text("Basis")];
    let row =
        |Figure { label, value, basis, .. }| vec![label.to_owned(), value.to_string(), basis.to_owned()];
    let heading = "Each rate is a ceiling from a model, which leaves out delivery to the host and sending. It rests on:";
    let basis = (heading.to_owned(), Table { columns, rows: figures(card).into_iter().map(row).collect() });
    programs.iter().filter_map(worst_path).chain([basis]).collect()
}

fn worst_path(rated: &Rated) -> Option<(String, Table)> {
    let (maker, worst) = rated.codes().find_map(|(maker, rates)| Some((maker, rates.worst.as_ref()?)))?;
    let row = |PathLine { file, line, index, source, executions, cycles }: &PathLine| {
        let file = file.as_deref().and_then(|file| Path::new(file).file_name());
        let place = file.zip(*line).map_or_else(
            || format!("instruction {index}"),
            |(file, line)| format!("{}:{line}", file.display()),
        );
        vec![cycles.to_string(), executions.to_string(), place, source.clone()]
    };
    let columns =
        vec![Column::Number("Cycles"), Column::Number("Times"), Column::Text("Line"), Column::Text("Source")];
    let rows = Vec::from_iter(worst.path.iter().take(PATH_LINES).map(row));
    let heading = format!(
        "The costliest lines of the worst path through {}, for the {}:",
        rated.subject.name,
        maker.name()
    );
    (!rows.is_empty()).then_some((heading, Table { columns, rows }))
}

/// One figure of the card, and how well it is known.
#[derive(Serialize)]
pub(super) struct Figure {
    /// Its key in a profile.
    name: &'static str,
    #[serde(skip)]
    label: &'static str,
    value: u64,
    basis: &'static str,
}

pub(super) fn figures(card: &Card) -> Vec<Figure> {
    const MEASURED: &str = "measured on an Agilio CX 2x40 (Krude et al., 2021)";
    const PUBLISHED: &str = "that card's";
    const BASE: &str = "fitted to those measurements; stock firmware is assumed to take about 400";
    type Field = fn(&Card) -> u64;
    let rows: [(_, _, Field, _); 8] = [
        ("max_packets", "Packets a second, at most", |card| card.max_packets, MEASURED),
        ("max_map_reads", "Map reads a second", |card| card.max_map_reads, "measured there"),
        ("max_atomic_adds", "Atomic adds a second", |card| card.max_atomic_adds, "measured there"),
        ("engines", "Engines", |card| card.engines.into(), PUBLISHED),
        ("clock_mhz", "Clock, MHz", |card| card.clock_mhz.into(), PUBLISHED),
        ("line_gbps", "Line, Gbit/s", |card| card.line_gbps.into(), PUBLISHED),
        ("base_cycles", "Firmware's cycles a packet", |card| card.base_cycles.into(), BASE),
        ("helper_cycles", "Cycles of a helper call", |card| card.helper_cycles.into(), "assumed"),
    ];
    let figure = |(name, label, field, basis): (_, _, Field, _)| {
        let value = field(card);
        Figure { name, label, value, basis: if value == field(&Card::default()) { basis } else { "given" } }
    };
    rows.map(figure).into()
}
