//! Packet rates by the model, and what `--goal speed` and the filter's signatures cost. These are counts.

use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;
use xdpfit_testkit::corpus::Entry;

use super::code::v3_corpus;
use super::{geometric_mean, print_table, release_binary};
use crate::process::output;

const CODES: [&str; 3] = ["driver", "opt", "jit"];
/// How many bytes of a payload the filter searches.
const SEARCHED: f64 = 2048.0;

fn json(command: &mut Command) -> Result<Value> {
    Ok(serde_json::from_str(&output(command.args(["--format", "json"]))?)?)
}

fn number(document: &Value, pointer: &str) -> Result<f64> {
    document.pointer(pointer).and_then(Value::as_f64).with_context(|| format!("there is no {pointer}"))
}

/// The arguments that name a program's capture and its entries.
fn traffic(entry: &Entry) -> Vec<OsString> {
    let files = [("--pcap", Some(entry.pcap_path())), ("--maps", entry.maps_path())];
    files.into_iter().filter_map(|(flag, path)| Some([flag.into(), path?.into()])).flatten().collect()
}

pub(super) fn of_corpus() -> Result<()> {
    let (binary, mut rows) = (release_binary()?, Vec::new());
    for entry in v3_corpus() {
        let document = json(Command::new(&binary).arg("rate").arg(entry.object_path()))?;
        let mut row = entry.name.clone();
        for (figure, unit, decimals) in [("cycles", 1.0, 0), ("pps", 1e6, 1)] {
            for code in CODES {
                row += &format!(
                    " | {:.decimals$}",
                    number(&document, &format!("/programs/0/{code}/worst/{figure}"))? / unit
                );
            }
        }
        rows.push(row);
    }
    print_table(
        "At worst | Driver's cycles | After `opt` | `jit` | Driver's Mpps | After `opt` | `jit`",
        rows,
    );
    signatures(&binary)
}

fn signatures(binary: &Path) -> Result<()> {
    let (file, mut rows) = (tempfile::NamedTempFile::new()?, Vec::new());
    for length in [4, 8, 12, 16] {
        fs::write(&file, format!("[block]\nsignature = '{}'", &"0123456789abcdef"[..length]))?;
        let document = json(Command::new(binary).args(["rate", "filter", "--rules"]).arg(file.path()))?;
        rows.push(format!(
            "{length} | {:.1}",
            number(&document, "/programs/0/driver/worst/cycles")? / SEARCHED
        ));
    }
    print_table("Bytes of the filter's signature | Driver's cycles for each byte searched", rows);
    Ok(())
}

pub(super) fn goal_speed() -> Result<()> {
    let (binary, file) = (release_binary()?, tempfile::NamedTempFile::new()?);
    let xdpfit = |command: &str, object: &Path| {
        let mut process = Command::new(&binary);
        process.arg(command).arg(object);
        process
    };
    let (mut rows, mut ratios) = (Vec::new(), Vec::new());
    for entry in v3_corpus() {
        // The words and the mean cycles of each code that a goal gives.
        let measure = |goal: &[OsString]| -> Result<[[f64; 2]; 2]> {
            json(xdpfit("opt", &entry.object_path()).arg("-o").arg(file.path()).args(goal))?;
            let rate = json(xdpfit("rate", file.path()).args(traffic(&entry)))?;
            let image = json(xdpfit("jit", &entry.object_path()).arg("-o").arg(file.path()).args(goal))?;
            let run = json(
                xdpfit("run", &entry.object_path()).arg("--image").arg(file.path()).args(traffic(&entry)),
            )?;
            let packets = entry.case().packets.len() as f64;
            Ok([
                [
                    number(&rate, "/programs/0/driver/words")?,
                    number(&rate, "/programs/0/driver/traffic/cycles")?,
                ],
                [number(&image, "/programs/0/nfp_insns")?, number(&run, "/totals/cycles")? / packets],
            ])
        };
        let (small, fast) =
            (measure(&[])?, measure(&[vec!["--goal=speed".into()], traffic(&entry)].concat())?);
        let changes = small.as_flattened().iter().zip(fast.as_flattened());
        let cells = Vec::from_iter(changes.map(|(before, after)| format!("{before:.0} → {after:.0}")));
        rows.push(format!("{} | {}", entry.name, cells.join(" | ")));
        ratios.push([0, 1].map(|code| fast[code][1] / small[code][1]));
    }
    let [opt, jit] = [0, 1].map(|code| geometric_mean(ratios.iter().map(|pair| pair[code])));
    rows.push(format!("Ratio, geometric mean | | **{opt:.2}** | | **{jit:.2}**"));
    print_table("Program | `opt`, words | Cycles a packet | `jit`, words | Cycles a packet", rows);
    Ok(())
}
