//! The chart of the benchmark page.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

const FONT: (&str, u32) = ("sans-serif", 16);
const SERIES: [(&str, RGBColor); 2] = [("words", RGBColor(0, 114, 178)), ("cycles", RGBColor(230, 159, 0))];
const BAR_HEIGHT: f64 = 0.38;

/// Two horizontal bars for each program: its words and its cycles, as shares of the driver's.
pub(super) fn draw(path: &Path, programs: &[(&str, [f64; 2])]) -> Result<()> {
    let rows = programs.len() as f64;
    let area = SVGBackend::new(path, (760, 110 + 34 * programs.len() as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption("xdpfit jit against the Linux driver, on the v3 corpus", (FONT.0, 22))
        .margin(16)
        .margin_left(130)
        .x_label_area_size(44)
        .build_cartesian_2d(0.0..1.0, rows..0.0)?;
    chart
        .configure_mesh()
        .disable_y_mesh()
        .max_light_lines(0)
        .label_style(FONT)
        .x_desc("Share of the driver's (lower is better)")
        .draw()?;
    let at_middle = |side| TextStyle::from(FONT).pos(Pos::new(side, VPos::Center));
    for (row, (name, _)) in (0..).map(f64::from).zip(programs) {
        let (x, y) = chart.backend_coord(&(0.0, row + 0.5));
        area.draw_text(name, &at_middle(HPos::Right), (x - 8, y))?;
    }
    for (index, (label, colour)) in SERIES.into_iter().enumerate() {
        let top = 0.5 + BAR_HEIGHT * (index as f64 - 1.0);
        let bars = (0..).map(f64::from).zip(programs).map(|(row, (_, shares))| (shares[index], row + top));
        chart
            .draw_series(
                bars.clone()
                    .map(|(share, y)| Rectangle::new([(0.0, y), (share, y + BAR_HEIGHT)], colour.filled())),
            )?
            .label(label)
            .legend(move |(x, y)| Rectangle::new([(x, y - 6), (x + 14, y + 6)], colour.filled()));
        let style = TextStyle::from((FONT.0, 14)).pos(Pos::new(HPos::Left, VPos::Center));
        chart.draw_series(bars.map(|(share, y)| {
            Text::new(format!("{share:.2}"), (share + 0.006, y + BAR_HEIGHT / 2.0), style.clone())
        }))?;
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperRight).label_font(FONT).background_style(WHITE).draw()?;
    Ok(area.present()?)
}
