//! Builds the programs of `xdp-prog/` into `loader/objects/`, as `xdpfit build` builds a user's.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use xdpfit::build::{Project, Toolchain};
use xdpfit_loader::Build;

use crate::process::{output, run};

const OBJECTS: &str = "loader/objects";

/// Each object's name, the binary that it is built from, and that binary's features.
const PROGRAMS: [(&str, &str, &str); 7] = [
    ("filter", "filter", ""),
    ("filter_log", "filter", "log"),
    ("firewall", "firewall", ""),
    ("firewall_log", "firewall", "log"),
    ("checksum_loop", "checksum_loop", ""),
    ("checksum_unrolled", "checksum_unrolled", ""),
    ("checksum_call", "checksum_call", ""),
];

/// Rebuilds every object, and the list of checksums by which a test tells that they are fresh.
pub(crate) fn build(root: &Path) -> Result<()> {
    let (package, target_folder) = (root.join("xdp-prog"), root.join("target/ebpf"));
    let Project::Rust { programs, .. } = Project::find(&package)? else {
        bail!("xdp-prog has no aya program")
    };
    let toolchain = Toolchain::fetch(&package, &|step| eprintln!("{step}"))?;
    let remaps = path_remaps(&toolchain, &package, &target_folder)?;
    for (name, binary, features) in PROGRAMS {
        let program = programs.iter().find(|program| program.binary == binary);
        let mut program = program.with_context(|| format!("xdp-prog has no binary `{binary}`"))?.clone();
        program.cargo_arguments.extend(["--quiet", "--locked", "--features", features].map(str::to_owned));
        (program.target_folder, program.rustflags) = (target_folder.clone(), remaps.clone());
        // Packet headers are not aligned, and would otherwise be read a byte at a time. With logging LLVM
        // would use this licence on the stack too, where the verifier refuses it.
        if !features.contains("log") {
            program.linker_arguments.push("--cpu-features=+allows-misaligned-mem-access".to_owned());
        }
        for build in Build::BOTH {
            strip_dwarf(
                &toolchain.compile(&program, build)?,
                &root.join(format!("{OBJECTS}/{name}.{build}.o")),
            )?;
            eprintln!("built {name}.{build}.o");
        }
    }
    write_checksums(root)
}

/// The flags that keep this machine's paths out of the objects.
fn path_remaps(toolchain: &Toolchain, package: &Path, target_folder: &Path) -> Result<Vec<String>> {
    let cargo_home =
        env::var_os("CARGO_HOME").map(PathBuf::from).or(env::home_dir().map(|home| home.join(".cargo")));
    let mut prefixes = vec![(toolchain.sources().join("rust"), "rust"), (package.to_owned(), ".")];
    for registry in fs::read_dir(cargo_home.context("there is no home folder")?.join("registry/src"))? {
        prefixes.push((registry?.path(), "crates"));
    }
    prefixes.push((target_folder.to_owned(), "target"));
    Ok(prefixes.iter().map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display())).collect())
}

/// DWARF is large, and source lines survive in BTF.
fn strip_dwarf(linked: &Path, object: &Path) -> Result<()> {
    let print = |what| output(Command::new("rustc").args(["--print", what])).map(PathBuf::from);
    let mut objcopy = Command::new(print("target-libdir")?.with_file_name("bin/rust-objcopy"));
    run(objcopy
        .env("LD_LIBRARY_PATH", print("sysroot")?.join("lib"))
        .arg("--strip-debug")
        .args([linked, object]))
}

fn write_checksums(root: &Path) -> Result<()> {
    let files = output(
        Command::new("git")
            .args(["ls-files", "--cached", "--others", "--exclude-standard", "--deduplicate"])
            .args([
                "xdp-prog",
                "loader/src/filter/layout.rs",
                "rules/src/layout.rs",
                &format!("{OBJECTS}/*.o"),
            ])
            .current_dir(root),
    )?;
    let mut files: Vec<_> = files.lines().filter(|file| root.join(file).exists()).collect();
    files.sort_unstable();
    let sums = output(Command::new("sha256sum").args(files).current_dir(root))?;
    Ok(fs::write(root.join(OBJECTS).join("SHA256SUMS"), sums + "\n")?)
}
