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

/// Several for each pixel.
const MAX_LEVELS: usize = 4096;

/// The rates of one interval, or the highest of several that follow each other.
#[derive(Clone, Copy)]
struct Level {
    from: SystemTime,
    to: SystemTime,
    /// By [`SERIES`].
    rates: [Option<f64>; 3],
    reset: bool,
    intervals: usize,
}

impl Level {
    fn join(self, next: Self) -> Self {
        let peak = |series: usize| self.rates[series].into_iter().chain(next.rates[series]).reduce(f64::max);
        Self {
            from: self.from.min(next.from),
            to: self.to.max(next.to),
            rates: std::array::from_fn(peak),
            reset: self.reset || next.reset,
            intervals: self.intervals + next.intervals,
        }
    }
}

/// The levels of a history of any length. Whenever there are too many, each two become one.
#[derive(Default)]
pub(super) struct Plot {
    interface: Option<String>,
    levels: Vec<Level>,
    halvings: u32,
}

impl Plot {
    pub(super) fn add(&mut self, row: &Row) -> Result<()> {
        let interface = self.interface.get_or_insert_with(|| row.interface.clone());
        ensure!(row.interface == *interface, "choose the interface to plot with --iface");
        if self.levels.len() == MAX_LEVELS {
            self.levels =
                self.levels.as_chunks().0.iter().map(|&[first, second]| first.join(second)).collect();
            self.halvings += 1;
        }
        let rates = SERIES.map(|(counter, _)| row.interval.rates.get(counter, Unit::Packets));
        let level = Level { from: row.from, to: row.to, rates, reset: row.interval.reset, intervals: 1 };
        match self.levels.last_mut() {
            Some(last) if last.intervals < 1 << self.halvings => *last = last.join(level),
            _ => self.levels.push(level),
        }
        Ok(())
    }

    pub(super) fn svg(&self) -> Result<String> {
        let interface = safe(self.interface.as_ref().context("a plot takes at least two snapshots")?);
        let peaks = match self.halvings {
            0 => String::new(),
            halvings => format!(", the highest of every {} intervals", 1 << halvings),
        };
        draw(&self.levels, &format!("Packets a second on {interface}{peaks}"))
    }
}

fn draw(rows: &[Level], caption: &str) -> Result<String> {
    let start = rows.iter().map(|row| row.from.min(row.to)).min().unwrap_or(SystemTime::UNIX_EPOCH);
    let x = |time: SystemTime| time.duration_since(start).unwrap_or_default().as_secs_f64();
    let width = rows.iter().map(|row| x(row.to)).fold(1.0, f64::max);
    let rates = rows.iter().flat_map(|row| row.rates).flatten();
    // The legend needs room above the lines.
    let height = rates.fold(1.0, f64::max) * 1.3;

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(caption, (FONT, 20))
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

    let resets = rows.iter().filter(|row| row.reset);
    let band = |row: &Level| Rectangle::new([(x(row.from), 0.0), (x(row.to), height)], RESET_SHADE.filled());
    if resets.clone().next().is_some() {
        let key = |(x, y)| Rectangle::new([(x, y - 5), (x + 20, y + 5)], RESET_SHADE.filled());
        chart.draw_series(resets.map(band))?.label("reset").legend(key);
    }
    for (series, (counter, colour)) in SERIES.into_iter().enumerate() {
        let style = colour.stroke_width(2);
        let level = |row: &Level| row.rates[series].map(|rate| [(x(row.from), rate), (x(row.to), rate)]);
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
