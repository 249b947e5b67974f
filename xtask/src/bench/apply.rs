//! `xdpfit apply` against `bpftool batch file`, putting the same addresses into the same map.

use std::fmt::Write;
use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xdpfit_loader::Namespace;
use xdpfit_testkit::root;

use super::{print_table, release_binary};
use crate::process::output;
use crate::setup;

const ADDRESSES: u32 = 100_000;
const ROUNDS: usize = 9;

pub(crate) fn against_bpftool() -> Result<()> {
    setup::install(&["bpftool"])?;
    let binary = release_binary()?;
    let folder = root().join("target/bench-apply");
    fs::create_dir_all(&folder)?;
    Namespace::new()?.enter(|| measure(&binary, &folder))?
}

fn measure(binary: &Path, folder: &Path) -> Result<()> {
    let xdpfit = |arguments: &[&str]| {
        let mut command = Command::new(binary);
        let arguments = arguments.iter().chain(&["--iface", "lo", "--format", "json"]);
        Ok::<Value, anyhow::Error>(serde_json::from_str(&output(
            command.args(arguments).current_dir(folder),
        )?)?)
    };
    let program = xdpfit(&["load", "--mode", "generic"])?["programs"][0]["id"].to_string();
    write_inputs(folder, &address_map(&program)?)?;

    let bpftool =
        || output(Command::new("bpftool").args(["batch", "file", "batch.txt"]).current_dir(folder)).map(drop);
    let contenders: [(&str, &dyn Fn() -> Result<()>); 3] = [
        ("`bpftool batch file`", &bpftool),
        ("`xdpfit apply`, from a list", &|| xdpfit(&["apply", "listed.toml"]).map(drop)),
        ("`xdpfit apply`, from a TOML array", &|| xdpfit(&["apply", "inline.toml"]).map(drop)),
    ];
    // Taking turns exposes each to the same disturbances.
    let mut times: [Vec<Duration>; 3] = Default::default();
    for _ in 0..ROUNDS {
        for ((name, fill), times) in contenders.iter().zip(&mut times) {
            let start = Instant::now();
            fill()?;
            times.push(start.elapsed());
            ensure!(xdpfit(&["apply", "empty.toml"])?["removed"] == ADDRESSES, "{name} did not fill the map");
        }
    }
    let medians = times.map(|mut times| times.select_nth_unstable(ROUNDS / 2).1.as_secs_f64());
    let rows = contenders.iter().zip(medians);
    print_table(
        &format!("{ADDRESSES} addresses | ms, median of {ROUNDS} | Speed"),
        rows.map(|((name, _), median)| format!("{name} | {:.0} | {:.1}", median * 1e3, medians[0] / median)),
    );
    Ok(())
}

/// The id of the program's map of addresses, which is bpftool's quickest way to name it.
fn address_map(program: &str) -> Result<String> {
    let show = |kind, id: &str| {
        Ok::<Value, anyhow::Error>(serde_json::from_str(&output(
            Command::new("bpftool").args(["-j", kind, "show", "id", id]),
        )?)?)
    };
    let program = show("prog", program)?;
    let mut ids = program["map_ids"].as_array().into_iter().flatten().map(Value::to_string);
    ids.find(|id| show("map", id).is_ok_and(|map| map["name"] == "block_addresses"))
        .context("the filter has no addresses")
}

fn write_inputs(folder: &Path, map: &str) -> Result<()> {
    let (mut list, mut array, mut batch) = (String::new(), String::new(), String::new());
    for number in 0..ADDRESSES {
        // An odd factor scatters the addresses without repeating any.
        let address = Ipv4Addr::from(number.wrapping_mul(0x9e37_79b1));
        let key = address.to_ipv6_mapped().octets().map(|byte| byte.to_string()).join(" ");
        writeln!(list, "{address}")?;
        writeln!(array, "\"{address}\",")?;
        writeln!(batch, "map update id {map} key {key} value 1")?;
    }
    for (name, text) in [
        ("list.txt", list),
        ("batch.txt", batch),
        ("inline.toml", format!("[block]\naddresses = [\n{array}]\n")),
        ("listed.toml", "[block]\naddress_files = [\"list.txt\"]\n".to_owned()),
        ("empty.toml", "[block]\n".to_owned()),
    ] {
        fs::write(folder.join(name), text)?;
    }
    Ok(())
}
