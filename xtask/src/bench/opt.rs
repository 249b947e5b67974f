//! What `xdpfit opt` makes of the corpus, as nfp-ref counts it.

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};
use xdpfit_testkit::{corpus, nfp_ref};

use super::{geometric_mean, print_table, release_binary};

pub(super) fn against_originals() -> Result<()> {
    let (binary, folder, entries) = (release_binary()?, tempfile::tempdir()?, corpus::all());
    let outputs =
        Vec::from_iter(entries.iter().map(|entry| folder.path().join(format!("{}.o", entry.label()))));
    let mut times = Vec::new();
    for (entry, output) in entries.iter().zip(&outputs) {
        let mut command = Command::new(&binary);
        command
            .arg("opt")
            .arg(entry.object_path())
            .arg("-o")
            .arg(output)
            .args(entry.is_refused.then_some("--port"));
        let start = Instant::now();
        ensure!(command.stdout(Stdio::null()).status()?.success(), "{} was not fixed", entry.label());
        times.push(start.elapsed().as_millis());
    }

    let (mut rows, mut ratios) = (Vec::new(), Vec::new());
    for ((entry, after), time) in entries.iter().zip(nfp_ref::offload(&outputs, false)).zip(times) {
        ensure!(after.accepted, "the driver refuses {}: {}", entry.label(), after.reason);
        let (words, insns) = (entry.driver().nfp_insns, entry.program().code.len());
        let ratio = [after.nfp_insns as f64 / words as f64, after.bpf_insns as f64 / insns as f64];
        let [before, shown] = match entry.is_refused {
            true => ["refused".to_owned(), String::new()],
            false => [words.to_string(), format!("{:.2}", ratio[0])],
        };
        rows.push(format!(
            "{} | {before} | {} | {shown} | {insns} | {} | {time}",
            entry.label(),
            after.nfp_insns,
            after.bpf_insns
        ));
        ratios.extend((!entry.is_refused).then_some((entry.cpu, ratio)));
    }
    print_table("Object | Words before | After | Ratio | BPF before | After | Time, ms", rows);
    let means = ["v2", "v3"].map(|cpu| {
        let mean = |column: usize| {
            geometric_mean(ratios.iter().filter(|(of, _)| *of == cpu).map(|(_, ratio)| ratio[column]))
        };
        format!("{cpu} | {:.3} | {:.3}", mean(0), mean(1))
    });
    print_table("Geometric mean | Words | BPF instructions", means);
    Ok(())
}
