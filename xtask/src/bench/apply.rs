//! How long `xdpfit` takes to put a long list of prefixes in force, and to add one more.

use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::Result;
use serde_json::Value;
use xdpfit_loader::Namespace;
use xdpfit_testkit::root;

use super::{print_table, release_binary};
use crate::process::output;

const PREFIXES: u32 = 100_000;
const ROUNDS: usize = 5;

/// What is timed, and its arguments. Each starts from what the one before has left.
const STEPS: [(&str, &[&str]); 3] = [
    ("Read and compile them (`--dry-run`)", &["apply", "all.toml", "--dry-run"]),
    ("Put them in force", &["apply", "all.toml"]),
    ("Add one", &["apply", "more.toml"]),
];

pub(crate) fn prefixes() -> Result<()> {
    let binary = release_binary()?;
    let folder = root().join("target/bench-apply");
    fs::create_dir_all(&folder)?;
    write_inputs(&folder)?;
    Namespace::new()?.enter(|| measure(&binary, &folder))?
}

fn measure(binary: &Path, folder: &Path) -> Result<()> {
    let xdpfit = |arguments: &[&str]| -> Result<Value> {
        let mut command = Command::new(binary);
        command.args(arguments).args(["--iface", "lo", "--format", "json"]).current_dir(folder);
        Ok(serde_json::from_str(&output(&mut command)?)?)
    };
    let mut results: [Vec<_>; STEPS.len()] = Default::default();
    for _ in 0..ROUNDS {
        xdpfit(&["load", "--mode", "generic"])?;
        for ((_, arguments), results) in STEPS.iter().zip(&mut results) {
            let start = Instant::now();
            let report = xdpfit(arguments)?;
            results.push((start.elapsed(), report["entries_sent"].to_string()));
        }
        xdpfit(&["unload"])?;
    }
    let rows = STEPS.iter().zip(results).map(|((name, _), mut results)| {
        let (time, entries) = results.select_nth_unstable(ROUNDS / 2).1;
        format!("{name} | {} | {entries}", time.as_millis())
    });
    print_table(&format!("{PREFIXES} prefixes | ms, median of {ROUNDS} | Entries sent"), rows);
    Ok(())
}

/// Lengths from 17 to 32, and no prefix inside another, which would make it cheaper.
fn write_inputs(folder: &Path) -> Result<()> {
    let prefix = |index: u32| {
        let scattered = index.wrapping_mul(0x9e37_79b1);
        format!("{}/{}\n", Ipv4Addr::from(index << 15 | scattered >> 17), 17 + index % 16)
    };
    fs::write(folder.join("list.txt"), String::from_iter((0..PREFIXES).map(prefix)))?;
    let all = "[block]\naddress_files = [\"list.txt\"]\n";
    fs::write(folder.join("all.toml"), all)?;
    Ok(fs::write(folder.join("more.toml"), format!("{all}addresses = [\"203.0.113.7\"]\n"))?)
}
