//! How much of an image is zero-extension that nothing needs, by the figures of `xdpfit size`.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;
use xdpfit_testkit::corpus;

use super::{print_table, release_binary};
use crate::process::output;

pub(super) fn share_of_code() -> Result<()> {
    let binary = release_binary()?;
    let objects = Vec::from_iter(corpus::accepted().iter().map(corpus::Entry::object_path));
    let mut rows = Vec::new();
    for (set, files) in [("Built-in", Vec::<PathBuf>::new()), ("Corpus", objects)] {
        let document: Value = serde_json::from_str(&output(
            Command::new(&binary).args(["size", "--format", "json"]).args(files),
        )?)?;
        let all = document["programs"].as_array().context("`xdpfit size` lists no programs")?;
        for cpu in ["v2", "v3"] {
            let is_build = |program: &&Value| {
                program["file"].as_str().is_some_and(|file| file.trim_end_matches(".o").ends_with(cpu))
            };
            let programs = Vec::from_iter(all.iter().filter(is_build));
            let total = |field| anyhow::Ok(column(&programs, field)?.iter().sum::<f64>());
            rows.push(format!(
                "{set}, {cpu} | {} of {} | {} | {}",
                total("zext_kept")?,
                total("zext_possible")?,
                savings(&programs, "driver_insns_zext_all", "driver_insns")?,
                savings(&programs, "nfp_insns_zext_all", "nfp_insns_zext_marked")?
            ));
        }
    }
    print_table("Programs | Extensions needed | Driver | At most | `jit -O0` | At most", rows);
    Ok(())
}

fn column(programs: &[&Value], field: &str) -> Result<Vec<f64>> {
    let figure =
        |program: &&Value| program[field].as_f64().with_context(|| format!("no {field} in {program}"));
    programs.iter().map(figure).collect()
}

/// Two cells: the share of all the programs' words that marks save, and the greatest share in one program.
fn savings(programs: &[&Value], with_all: &str, with_marked: &str) -> Result<String> {
    let (all, marked) = (column(programs, with_all)?, column(programs, with_marked)?);
    let percent = |all: f64, marked: f64| 100.0 * (all - marked) / all;
    let most = all.iter().zip(&marked).map(|(&all, &marked)| percent(all, marked)).fold(0.0, f64::max);
    Ok(format!("{:.1}% | {most:.1}%", percent(all.iter().sum(), marked.iter().sum())))
}
