//! Draws packet rates over time. A rate is a level across its interval; where it is not known there is a gap.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use plotters::prelude::*;
use xdpfit_loader::filter::Counter;

use super::history::Row;
use super::snapshot::Unit;
use crate::cli::common::terminal::safe;

const SIZE: (u32, u32) = (960, 480);
const FONT: &str = "sans-serif";

/// From Okabe and Ito's palette, which stays distinct with colour blindness.
const SERIES: [(Counter, RGBColor); 3] = [
    (Counter::Pass, RGBColor(0, 114, 178)),
    (Counter::Drop, RGBColor(213, 94, 0)),
    (Counter::Web, RGBColor(0, 158, 115)),
];
const RESET_SHADE: RGBColor = RGBColor(221, 221, 221);

pub(super) fn svg(rows: &[Row]) -> Result<String> {
    let interface = &rows.first().context("a plot takes at least two snapshots")?.interface;
    ensure!(rows.iter().all(|row| row.interface == *interface), "choose the interface to plot with --iface");
    let start = rows.iter().map(|row| row.from.min(row.to)).min().unwrap_or(SystemTime::UNIX_EPOCH);
    let x = |time: SystemTime| time.duration_since(start).unwrap_or_default().as_secs_f64();
    let rate = |row: &Row, counter| row.interval.rates.get(counter, Unit::Packets);
    let width = rows.iter().map(|row| x(row.to)).fold(1.0, f64::max);
    let rates = rows.iter().flat_map(|row| SERIES.map(|(counter, _)| rate(row, counter))).flatten();
    // The legend needs room above the lines.
    let height = rates.fold(1.0, f64::max) * 1.3;

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(format!("Packets a second on {}", safe(interface)), (FONT, 20))
        .margin(16)
        .margin_right(72)
        .x_label_area_size(44)
        .y_label_area_size(72)
        .build_cartesian_2d(0.0..width, 0.0..height)?;
    let time_label = |&x: &f64| {
        let time = humantime::format_rfc3339_seconds(start + Duration::from_secs_f64(x.max(0.0)));
        time.to_string().replace('T', " ").replace('Z', "")
    };
    let mut mesh = chart.configure_mesh();
    mesh.x_labels(6)
        .x_label_formatter(&time_label)
        .x_desc("UTC")
        .max_light_lines(0)
        .label_style((FONT, 14))
        .draw()?;

    let resets = rows.iter().filter(|row| row.interval.reset);
    let band = |row: &Row| Rectangle::new([(x(row.from), 0.0), (x(row.to), height)], RESET_SHADE.filled());
    if resets.clone().next().is_some() {
        let key = |(x, y)| Rectangle::new([(x, y - 5), (x + 20, y + 5)], RESET_SHADE.filled());
        chart.draw_series(resets.map(band))?.label("reset").legend(key);
    }
    for (counter, colour) in SERIES {
        let style = colour.stroke_width(2);
        let level = |row: &Row| rate(row, counter).map(|rate| [(x(row.from), rate), (x(row.to), rate)]);
        let runs = rows.split(|row| level(row).is_none()).filter(|run| !run.is_empty());
        let lines = runs
            .map(|run| PathElement::new(run.iter().filter_map(level).flatten().collect::<Vec<_>>(), style));
        let key = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style);
        chart.draw_series(lines)?.label(counter.name()).legend(key);
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperRight).background_style(WHITE).label_font((FONT, 14)).draw()?;
    area.present()?;
    drop((chart, area));
    Ok(svg)
}
