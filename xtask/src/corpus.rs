//! `cargo xtask corpus`: rebuilds what is checked in so that `cargo test` needs neither clang nor QEMU.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use xdpfit_testkit::corpus::{self, Entry};
use xdpfit_testkit::{Outcome, files_in, nfp_ref, root};

use crate::process::run;
use crate::setup;

/// Folders whose C files are compiled for cpu v3, each into an object beside it.
const FIXTURE_FOLDERS: &[&str] = &[
    "tests/cli/check/fixtures",
    "tests/cli/device/fixtures",
    "tests/cli/opt",
    "tests/corpus/ports",
    "tests/corpus/split",
    "bpf/tests/fixtures",
];

pub(crate) fn regenerate() -> Result<()> {
    setup::install(setup::CLANG_PACKAGES)?;
    for source in FIXTURE_FOLDERS.iter().flat_map(|folder| files_in(&root().join(folder), "c")) {
        compile(&source, "v3", &source.with_extension("o"))?;
    }
    let entries = corpus::all();
    for entry in &entries {
        compile(&entry.source, entry.cpu, &entry.object_path())?;
    }
    record_kernel(&entries)?;
    record_driver(&entries, false)?;
    record_driver(&entries, true)
}

/// Compiles within the source's folder and records that as `.`, so the object is the same on any machine.
pub(crate) fn compile(source: &Path, cpu: &str, object: &Path) -> Result<()> {
    let (folder, name) = source.parent().zip(source.file_name()).context("a source is a file in a folder")?;
    run(Command::new("clang-19")
        .args(["-O2", "-g", "-target", "bpf", "-fdebug-compilation-dir=.", &format!("-mcpu={cpu}")])
        .arg(format!("-I/usr/include/{}-linux-gnu", std::env::consts::ARCH))
        .arg("-c")
        .arg(name)
        .arg("-o")
        .arg(object)
        .current_dir(folder))
}

fn record_kernel(entries: &[Entry]) -> Result<()> {
    let mut recorded: BTreeMap<&str, Outcome> = BTreeMap::new();
    for entry in entries {
        let outcome = entry.case().run_in_kernel().with_context(|| entry.label())?;
        if let Some(twin) = recorded.get(&*entry.name) {
            outcome
                .check(twin)
                .map_err(|difference| anyhow!("the builds of {} differ: {difference}", entry.name))?;
        } else {
            fs::write(entry.kernel_path(), serde_json::to_string_pretty(&outcome)? + "\n")?;
            recorded.insert(&entry.name, outcome);
        }
    }
    Ok(())
}

fn record_driver(entries: &[Entry], zext_all: bool) -> Result<()> {
    let results = nfp_ref::offload(entries.iter().map(Entry::object_path), zext_all);
    ensure!(results.len() == entries.len(), "each corpus object must hold one program");
    for (entry, result) in entries.iter().zip(results) {
        fs::write(entry.driver_path(zext_all), serde_json::to_string(&result)? + "\n")?;
    }
    Ok(())
}
