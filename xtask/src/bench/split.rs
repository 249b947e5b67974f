//! The time that the host's kernel spends in a program, before and after a split.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use xdpfit::run::{Deployment, Engine};
use xdpfit::world::{Contents, Room, Verdict};
use xdpfit::{ObjectFile, Program, opt};
use xdpfit_loader::TestRun;
use xdpfit_testkit::{corpus, files_in, read, read_pcap, skip};

use super::print_table;

const ROUNDS: usize = 2000;

pub(super) fn host_time() -> Result<()> {
    if !skip::is_root() {
        println!("Not measured: the kernel's test runs need root.\n");
        return Ok(());
    }
    let rows = files_in(&corpus::folder().join("split"), "o")
        .iter()
        .map(|path| row(path))
        .collect::<Result<Vec<_>>>()?;
    print_table("Program | Packets | Reach the host | ns a packet, before | After", rows);
    Ok(())
}

fn row(path: &Path) -> Result<String> {
    let mut options = opt::Options::default();
    (options.port, options.approximate, options.split) = (true, true, true);
    let original = ObjectFile::open(path)?;
    let halves = opt::optimize(&original, &options)?.object.context("it is not split")?;
    let (original, halves) = (Deployment::new(&original, None)?, Deployment::new(&halves, None)?);
    let entries: Contents = serde_json::from_slice(&read(&path.with_extension("maps.json")))?;
    let packets = read_pcap(&path.with_extension("pcap"));

    let (mut card, mut passed) =
        (Engine::interpreter(&halves.program, Room::CARD, halves.initial_maps(&entries)?), Vec::new());
    for packet in &packets {
        let outcome = card.run(packet)?;
        passed.extend((outcome.verdict == Verdict::XdpPass).then(|| outcome.data.to_vec()));
    }
    let time = |program: &Program, deployment: &Deployment, seen: &[Vec<u8>]| -> Result<f64> {
        let mut run = TestRun::load(program)?;
        run.write_maps(&deployment.initial_maps(&entries)?)?;
        let timing_itself = total(&mut TestRun::load(&"r0 = 2\nexit".parse()?)?, seen)?;
        Ok(total(&mut run, seen)?.saturating_sub(timing_itself).as_nanos() as f64 / packets.len() as f64)
    };
    let host_half = halves.host_half.as_ref().context("it has no half for the host")?;
    let (before, after) = (time(&original.program, &original, &packets)?, time(host_half, &halves, &passed)?);
    Ok(format!("{} | {} | {} | {before:.0} | {after:.0}", original.program.name, packets.len(), passed.len()))
}

/// The sum of each packet's median time.
fn total(run: &mut TestRun, packets: &[Vec<u8>]) -> Result<Duration> {
    let mut times = vec![Vec::new(); packets.len()];
    for _ in 0..ROUNDS {
        for (packet, times) in packets.iter().zip(&mut times) {
            run.run(packet)?;
            times.push(run.duration());
        }
    }
    Ok(times.iter_mut().map(|times| *times.select_nth_unstable(ROUNDS / 2).1).sum())
}
