//! `size --format html`: one page, with no scripts and nothing to fetch.

use std::io::{self, Write};

use xdpfit_nfp::Profile;

use super::breakdown::{FIXED_PART, Owner, Part};
use super::measure::Measured;
use crate::cli::report::batch::Batch;
use crate::cli::report::html::{escape, write_start, write_table};
use crate::cli::report::table::{Table, percent};

const BAR_HEIGHT: usize = 15;
/// The opacity of the costliest line, which must leave its text readable.
const DEEPEST_SHADE: f64 = 0.75;
/// More lines than this without code are shown as a gap.
const LONGEST_UNMARKED_GAP: u32 = 3;

pub(super) fn write(
    out: &mut impl Write,
    batch: &Batch<Measured>,
    summary: &Table,
    remarks: &[String],
    profile: &Profile,
) -> io::Result<()> {
    let programs = &batch.results;
    write_start(out, "NFP code size", &batch.unreadable)?;
    writeln!(
        out,
        r#"<p class="legend"><span class="all">driver before Linux 5.3</span> <span class="driver">driver</span>
<span class="opt">driver after opt</span> <span class="xdpfit">jit</span> <span class="limit">code store: {} words</span></p>"#,
        profile.code_store
    )?;
    let longest = programs.iter().flat_map(bars).filter_map(|(_, words)| words).max().unwrap_or(0);
    let scale = 100.0 / f64::from(longest).max(profile.code_store as f64);
    for (index, program) in programs.iter().enumerate() {
        writeln!(
            out,
            r##"<figure><figcaption><a href="#program-{index}">{}</a></figcaption>"##,
            title(program)
        )?;
        write_chart(out, program, scale, profile.code_store)?;
        writeln!(out, "</figure>")?;
    }

    writeln!(out, "<h2>Figures</h2>")?;
    write_table(out, summary)?;
    for remark in remarks {
        writeln!(out, "<p>{}</p>", escape(&remark.replace('\n', " ")))?;
    }

    for (index, program) in programs.iter().enumerate() {
        writeln!(out, r#"<h2 id="program-{index}">{}</h2>"#, title(program))?;
        let problems = program.subject.diagnostics.iter().map(|problem| &problem.message);
        for problem in program.caveats.iter().chain(problems) {
            writeln!(out, r#"<p class="problem">{}</p>"#, escape(problem))?;
        }
        if let Some(parts) = &program.breakdown {
            write_source(out, parts)?;
        }
    }
    writeln!(out, "</html>")
}

fn title(program: &Measured) -> String {
    format!("{} <small>{}</small>", escape(&program.subject.name), escape(&program.subject.file))
}

/// The class and the words of each bar.
fn bars(program: &Measured) -> [(&'static str, Option<u32>); 4] {
    [
        ("all", program.driver_insns_zext_all),
        ("driver", program.subject.driver_insns),
        ("opt", program.opt_insns),
        ("xdpfit", program.ours.nfp_insns),
    ]
}

/// `scale` is the percentage of the width that one word takes.
fn write_chart(out: &mut impl Write, program: &Measured, scale: f64, code_store: usize) -> io::Result<()> {
    let bars = bars(program);
    let limit = scale * code_store as f64;
    writeln!(
        out,
        r#"<svg class="bars" height="{}"><rect class="track" width="{limit:.2}%" height="100%"/>"#,
        BAR_HEIGHT * bars.len()
    )?;
    writeln!(out, r#"<line class="limit" x1="{limit:.2}%" x2="{limit:.2}%" y1="0" y2="100%"/>"#)?;
    for (row, (class, words)) in bars.into_iter().enumerate() {
        let width = scale * f64::from(words.unwrap_or(0));
        let place = format!(r#"y="{}" height="{}""#, BAR_HEIGHT * row + 1, BAR_HEIGHT - 2);
        writeln!(out, r#"<rect class="{class}" width="{width:.2}%" {place}/>"#)?;
        if width > limit {
            writeln!(out, r#"<rect class="over" x="{limit:.2}%" width="{:.2}%" {place}/>"#, width - limit)?;
        }
        let label = words.map_or_else(
            || "no size".to_owned(),
            |words| format!("{words} ({})", percent(words, code_store)),
        );
        writeln!(out, r#"<text x="{width:.2}%" dx="5" y="{}">{label}</text>"#, BAR_HEIGHT * (row + 1) - 3)?;
    }
    writeln!(out, "</svg>")
}

/// An object holds only the source lines that have code, so there are gaps.
fn write_source(out: &mut impl Write, parts: &[Part]) -> io::Result<()> {
    let own_words = |part: &Part| if part.owner == Owner::Fixed { 0 } else { part.driver_insns };
    let costliest = parts.iter().map(own_words).max().unwrap_or(0).max(1);
    writeln!(out, r#"<div class="scroll"><table class="source">"#)?;
    let mut previous: Option<(&str, u32)> = None;
    for part in parts {
        let (heading, number, text) = match &part.owner {
            Owner::Line { file, line, source } => (&**file, Some(*line), &**source),
            Owner::Instruction { index, instruction } => ("Instructions", Some(*index), &**instruction),
            Owner::Function { function } => ("Functions", None, &**function),
            Owner::Fixed => ("Added by the driver", None, FIXED_PART),
        };
        let position = number.unwrap_or(0);
        match previous.replace((heading, position)).filter(|&(above, _)| above == heading) {
            None => writeln!(
                out,
                r#"<tr><th></th><th class="number">words</th><th>{}</th></tr>"#,
                escape(heading)
            )?,
            Some((_, above)) if position.saturating_sub(above) > LONGEST_UNMARKED_GAP => {
                writeln!(out, r#"<tr><td class="number">⋮</td><td></td><td></td></tr>"#)?;
            }
            Some(_) => {}
        }
        writeln!(
            out,
            r#"<tr style="--cost: {:.2}"><td class="number">{}</td><td class="number">{}</td><td>{}</td></tr>"#,
            // The root keeps lesser lines visible beside one that outweighs them all.
            DEEPEST_SHADE * (f64::from(own_words(part)) / f64::from(costliest)).sqrt(),
            number.map_or_else(String::new, |number| number.to_string()),
            part.driver_insns,
            escape(text)
        )?;
    }
    writeln!(out, "</table></div>")
}
