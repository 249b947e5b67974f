//! Builds the programs of `xdp-prog/` into `loader/objects/`, on stable Rust.
//!
//! The BPF target has no prebuilt `core`, so this needs the standard library's sources and a linker that shares
//! the toolchain's LLVM. Both are fetched once into the user's cache.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail};

use crate::process::{output, run};

const BPF_LINKER: &str = "bpf-linker@0.13.0";
const TARGET: &str = "bpfel-unknown-none";
const OBJECTS: &str = "loader/objects";

/// Each object's name, the binary that it is built from, and that binary's features.
const PROGRAMS: [(&str, &str, &str); 5] = [
    ("filter", "filter", ""),
    ("filter_log", "filter", "log"),
    ("checksum_loop", "checksum_loop", ""),
    ("checksum_unrolled", "checksum_unrolled", ""),
    ("checksum_call", "checksum_call", ""),
];

/// Without alu32, and with it.
const CPUS: [&str; 2] = ["v2", "v3"];

/// Rebuilds every object, and the list of checksums by which a test tells that they are fresh.
pub(crate) fn build(root: &Path) -> Result<()> {
    let tools = Tools::fetch()?;
    for (name, binary, features) in PROGRAMS {
        for cpu in CPUS {
            let linked = tools.compile(root, binary, features, cpu)?;
            let object = root.join(format!("{OBJECTS}/{name}.{cpu}.o"));
            // DWARF is large and full of this machine's paths. Source lines survive in BTF.
            let mut objcopy = Command::new(&tools.objcopy);
            run(objcopy
                .env("LD_LIBRARY_PATH", &tools.libraries)
                .arg("--strip-debug")
                .args([&linked, &object]))?;
            eprintln!("built {name}.{cpu}.o");
        }
    }
    let files = output(
        Command::new("git")
            .args(["ls-files", "--cached", "--others", "--exclude-standard", "--deduplicate"])
            .args(["xdp-prog", "loader/src/filter/layout.rs", &format!("{OBJECTS}/*.o")])
            .current_dir(root),
    )?;
    let mut files: Vec<_> = files.lines().filter(|file| root.join(file).exists()).collect();
    files.sort_unstable();
    let sums = output(Command::new("sha256sum").args(files).current_dir(root))?;
    Ok(fs::write(root.join(OBJECTS).join("SHA256SUMS"), sums + "\n")?)
}

struct Tools {
    linker: PathBuf,
    objcopy: PathBuf,
    /// Where `objcopy` finds LLVM.
    libraries: PathBuf,
    /// A `rustc` whose sysroot includes `sources`.
    rustc: PathBuf,
    sources: PathBuf,
}

impl Tools {
    fn fetch() -> Result<Self> {
        let sysroot = PathBuf::from(output(Command::new("rustc").args(["--print", "sysroot"]))?);
        let about = output(Command::new("rustc").arg("-vV"))?;
        let field =
            |name| about.lines().find_map(|line| line.strip_prefix(name)).context("unexpected `rustc -vV`");
        let (release, host, llvm) = (field("release: ")?, field("host: ")?, field("LLVM version: ")?);
        let home = env::home_dir().context("there is no home folder")?;
        let cache = env::var_os("XDG_CACHE_HOME").map_or(home.join(".cache"), PathBuf::from);
        let cache = cache.join("xdpfit").join(format!("ebpf-tools-{release}"));

        let sources = fetch_sources(&cache, &sysroot, release)?;
        let host_tools = sysroot.join("lib/rustlib").join(host);
        // Cargo looks for the sources only in the sysroot, so it is shown one made of links.
        let overlay = cache.join("sysroot");
        link(&sources, &overlay.join("lib/rustlib/src"))?;
        link(&host_tools, &overlay.join("lib/rustlib").join(host))?;
        let rustc = cache.join("rustc");
        let real_rustc = sysroot.join("bin/rustc");
        fs::write(&rustc, format!("#!/bin/sh\nexec {real_rustc:?} --sysroot {overlay:?} \"$@\"\n"))?;
        fs::set_permissions(&rustc, fs::Permissions::from_mode(0o755))?;

        Ok(Self {
            linker: fetch_linker(&cache, &sysroot, llvm)?,
            objcopy: host_tools.join("bin/rust-objcopy"),
            libraries: sysroot.join("lib"),
            rustc,
            sources: overlay.join("lib/rustlib/src"),
        })
    }

    /// Returns the path of the linked object.
    fn compile(&self, root: &Path, binary: &str, features: &str, cpu: &str) -> Result<PathBuf> {
        let package = root.join("xdp-prog");
        let target_folder = root.join("target/ebpf");
        let cargo_home =
            env::var_os("CARGO_HOME").map(PathBuf::from).or(env::home_dir().map(|home| home.join(".cargo")));
        let mut prefixes = vec![(self.sources.join("rust"), "rust"), (package.clone(), ".")];
        for registry in fs::read_dir(cargo_home.context("there is no home folder")?.join("registry/src"))? {
            prefixes.push((registry?.path(), "crates"));
        }
        prefixes.push((target_folder.clone(), "target"));
        let remaps = prefixes.iter().map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display()));
        run(Command::new("cargo")
            .args(["rustc", "--quiet", "--release", "--locked", "-Zbuild-std=core", "--target", TARGET])
            .args(["--bin", binary, "--features", features, "--target-dir"])
            .arg(&target_folder)
            .args(["--", &format!("-Ctarget-cpu={cpu}"), &format!("-Clinker={}", self.linker.display())])
            .arg("-Clink-arg=--btf")
            // Packet headers are not aligned, and would otherwise be read a byte at a time. With logging LLVM
            // would use this licence on the stack too, where the verifier refuses it.
            .args((features != "log").then_some("-Clink-arg=--cpu-features=+allows-misaligned-mem-access"))
            .env("CARGO_ENCODED_RUSTFLAGS", remaps.collect::<Vec<_>>().join("\x1f"))
            .env("RUSTC", &self.rustc)
            .env("RUSTC_BOOTSTRAP", "1")
            .current_dir(package))?;
        Ok(target_folder.join(TARGET).join("release").join(binary))
    }
}

/// Returns the folder of the `rust-src` component.
fn fetch_sources(cache: &Path, sysroot: &Path, release: &str) -> Result<PathBuf> {
    let conda_prefix = cache.join("src");
    let places = [sysroot, &conda_prefix].map(|prefix| prefix.join("lib/rustlib/src"));
    let mut rustup = Command::new("rustup");
    rustup.args(["component", "add", "rust-src"]);
    let mut micromamba = Command::new("micromamba");
    micromamba.args(["create", "--yes", "--channel", "conda-forge", "--no-deps", "--prefix"]);
    micromamba.arg(&conda_prefix).arg(format!("rust-src={release}"));
    let mut installers = [rustup, micromamba].into_iter();
    loop {
        if let Some(found) = places.iter().find(|place| place.join("rust/library").exists()) {
            return Ok(found.clone());
        }
        let Some(mut installer) = installers.next() else {
            bail!("neither rustup nor micromamba could install rust-src {release}");
        };
        if let Err(error) = run(&mut installer) {
            eprintln!("{error:#}");
        }
    }
}

fn fetch_linker(cache: &Path, sysroot: &Path, llvm_version: &str) -> Result<PathBuf> {
    let linker = cache.join("bin/bpf-linker");
    if linker.exists() {
        return Ok(linker);
    }
    let llvm = cache.join("llvm");
    for entry in fs::read_dir(sysroot.join("lib"))? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with("libLLVM.so.") {
            link(&entry.path(), &llvm.join("lib").join(entry.file_name()))?;
            link(&entry.path(), &llvm.join("lib/libLLVM.so"))?;
        }
    }
    let major = llvm_version.split('.').next().unwrap_or_default();
    // Nearly all of its work happens inside LLVM, so an unoptimized build is as fast.
    run(Command::new("cargo")
        .args(["install", BPF_LINKER, "--locked", "--debug", "--no-default-features"])
        .args(["--features", &format!("llvm-{major}"), "--root"])
        .arg(cache)
        .env("LLVM_PREFIX", llvm))?;
    Ok(linker)
}

fn link(original: &Path, link: &Path) -> Result<()> {
    fs::create_dir_all(link.parent().context("a link needs a folder")?)?;
    if link.is_symlink() {
        fs::remove_file(link)?;
    }
    Ok(symlink(original, link)?)
}
