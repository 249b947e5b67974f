//! The worst-case rate against the length of packets, as a drawing and as a page around it.

use std::io::Write;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use xdpfit_nfp::rate::{Card, MIN_FRAME, line_rate};

use super::measure::{LINES, LONGEST_FRAME, Rated};
use super::tables;
use crate::cli::common::terminal::safe;
use crate::cli::report::batch::Batch;
use crate::cli::report::html::{self, escape};

/// The size of one program's chart.
const SIZE: (u32, u32) = (960, 440);
const FONT: &str = "sans-serif";
/// For each code, from Okabe and Ito's palette. Later lines are thinner, so that equal ones all show.
const STROKES: [(RGBColor, u32); 3] =
    [(RGBColor(0, 114, 178), 6), (RGBColor(230, 159, 0), 4), (RGBColor(0, 158, 115), 2)];
const GREY: RGBColor = RGBColor(130, 130, 130);

/// A chart for each program, one under the other.
pub(super) fn svg(programs: &[Rated], card: &Card) -> Result<String> {
    let mut svg = String::new();
    let count = programs.len().max(1);
    let area = SVGBackend::with_string(&mut svg, (SIZE.0, SIZE.1 * count as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    for (rated, part) in programs.iter().zip(area.split_evenly((count, 1))) {
        draw(&part, rated, card)?;
    }
    area.present()?;
    drop(area);
    Ok(svg)
}

fn draw(area: &DrawingArea<SVGBackend<'_>, Shift>, rated: &Rated, card: &Card) -> Result<()> {
    let curve = |rate: &dyn Fn(u32) -> f64| {
        let lengths = (MIN_FRAME..=LONGEST_FRAME).step_by(2);
        Vec::from_iter(lengths.map(|length| (f64::from(length), rate(length) / 1e6)))
    };
    let codes = rated.codes().filter_map(|(maker, rates)| {
        let worst = rates.worst.as_ref()?;
        Some((maker, curve(&|length| worst.rate_at(card, length).packets_per_second)))
    });
    let codes = Vec::from_iter(codes);
    let rates = || codes.iter().flat_map(|(_, points)| points).map(|&(_, rate)| rate);
    let lowest = rates().fold(line_rate(LINES[0], LONGEST_FRAME) / 1e6, f64::min);
    let highest = rates().fold(line_rate(LINES[2], MIN_FRAME) / 1e6, f64::max);

    let lengths = (f64::from(MIN_FRAME)..f64::from(LONGEST_FRAME)).log_scale();
    let mut chart = ChartBuilder::on(area)
        .caption(
            format!("{} ({}), at worst", safe(&rated.subject.name), safe(&rated.subject.file)),
            (FONT, 18),
        )
        .margin(16)
        .margin_right(64)
        .x_label_area_size(44)
        .y_label_area_size(64)
        .build_cartesian_2d(
            lengths.with_key_points(vec![60.0, 128.0, 256.0, 512.0, 1024.0, 1514.0]),
            (lowest * 0.8..highest * 1.2).log_scale(),
        )?;
    chart
        .configure_mesh()
        .x_desc("Bytes in a packet")
        .y_desc("Million packets a second")
        .x_label_formatter(&|length| format!("{length:.0}"))
        .y_label_formatter(&|rate| format!("{}", (rate * 1e6).round() / 1e6))
        .max_light_lines(0)
        .label_style((FONT, 14))
        .draw()?;

    for gbps in LINES {
        let points = curve(&|length| line_rate(gbps, length));
        let label = EmptyElement::at(points[points.len() - 1])
            + Text::new(format!("{gbps} GbE"), (6, -6), (FONT, 13).into_font().color(&GREY));
        chart.draw_series([PathElement::new(points, GREY)])?;
        chart.draw_series([label])?;
    }
    for (maker, points) in codes {
        let (colour, width) = STROKES[maker as usize];
        let style = colour.stroke_width(width);
        let key = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style);
        chart.draw_series([PathElement::new(points, style)])?.label(maker.name()).legend(key);
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperRight).background_style(WHITE).label_font((FONT, 14)).draw()?;
    Ok(())
}

pub(super) fn write_page(out: &mut impl Write, batch: &Batch<Rated>, card: &Card) -> Result<()> {
    let programs = &batch.results;
    html::write_start(out, "Packet rate", &batch.unreadable)?;
    html::write_table(out, &tables::summary(programs))?;
    for rated in programs {
        let problems = rated.subject.problems().map(|problem| &problem.message);
        for problem in rated.caveats.iter().chain(problems) {
            writeln!(out, r#"<p class="problem">{}: {}</p>"#, escape(&rated.subject.name), escape(problem))?;
        }
    }
    writeln!(out, r#"<figure class="plot">{}</figure>"#, svg(programs, card)?)?;
    for (heading, table) in tables::details(programs, card) {
        writeln!(out, "<p>{}</p>", escape(&heading))?;
        html::write_table(out, &table)?;
    }
    Ok(writeln!(out, "</html>")?)
}
