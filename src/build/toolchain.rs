//! Compiling Rust for BPF with the user's own toolchain, which may be a stable one.
//!
//! The BPF target has no prebuilt `core`, so this needs the standard library's sources and a linker that shares
//! the toolchain's LLVM. Both are fetched once, into the user's cache.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use xdpfit_loader::Build;

use super::{BuildError, Result, RustProgram, in_file, output, succeeds};

const BPF_LINKER: &str = "bpf-linker@0.13.0";
const TARGET: &str = "bpfel-unknown-none";

/// Where the `rust-src` component lies in a sysroot.
const SOURCES: &str = "lib/rustlib/src";

/// Source lines in BTF need full debug information; with less, the BTF is corrupt.
const PROFILE: [&str; 3] = ["debug=2", "strip=false", "codegen-units=1"];

/// rustc, with what it needs to build for BPF.
#[derive(Clone, Debug)]
pub struct Toolchain {
    /// Where rustup looks for a `rust-toolchain.toml`.
    folder: PathBuf,
    cache: PathBuf,
}

/// What rustc says of itself.
struct Rustc {
    sysroot: PathBuf,
    release: String,
    host: String,
    llvm_major: String,
}

impl Toolchain {
    /// The toolchain that `rustc` is in `folder`. Whatever it lacks is fetched, after `progress` has been told.
    pub fn fetch(folder: &Path, progress: &dyn Fn(&str)) -> Result<Self> {
        let rustc = Rustc::ask(folder)?;
        let cache = cache_folder()?.join(format!("ebpf-tools-{}", rustc.release));
        let toolchain = Self { folder: folder.to_owned(), cache };
        let _lock = toolchain.lock(progress).map_err(in_file(&toolchain.cache))?;
        let sources = toolchain.fetch_sources(&rustc, progress)?;
        toolchain.overlay_sysroot(&rustc, &sources).map_err(in_file(&toolchain.cache))?;
        toolchain.fetch_linker(&rustc, progress)?;
        Ok(toolchain)
    }

    /// The folder of the standard library's sources, as debug information names it.
    pub fn sources(&self) -> PathBuf {
        self.cache.join("sysroot").join(SOURCES)
    }

    /// Builds one program. Returns the path of its object, which the next build of that program replaces.
    pub fn compile(&self, program: &RustProgram, build: Build) -> Result<PathBuf> {
        let mut cargo = self.command("cargo");
        cargo.args(["rustc", "--release", "-Zbuild-std=core", "--target", TARGET, "--bin", &program.binary]);
        cargo.arg("--manifest-path").arg(&program.manifest).arg("--target-dir").arg(&program.target_folder);
        cargo.args(PROFILE.map(|setting| format!("--config=profile.release.{setting}")));
        cargo.args(&program.cargo_arguments);

        cargo.args([
            "--",
            &format!("-Ctarget-cpu={build}"),
            &format!("-Clinker={}", self.linker().display()),
        ]);
        cargo.arg("-Clink-arg=--btf");
        cargo.args(program.linker_arguments.iter().map(|argument| format!("-Clink-arg={argument}")));

        // The build script of aya's template looks for the linker on the search path.
        let mut search_path = self.cache.join("bin:").into_os_string();
        search_path.push(env::var_os("PATH").unwrap_or_default());
        cargo.env("PATH", search_path).env("RUSTC", self.cache.join("rustc")).env("RUSTC_BOOTSTRAP", "1");
        cargo.env("CARGO_ENCODED_RUSTFLAGS", program.rustflags.join("\x1f"));
        // The newest aya may need a newer Rust.
        cargo.env("CARGO_RESOLVER_INCOMPATIBLE_RUST_VERSIONS", "fallback");
        match succeeds(&mut cargo)? {
            true => Ok(program.target_folder.join(TARGET).join("release").join(&program.binary)),
            false => Err(BuildError::NotCompiled(format!("`{}`", program.binary))),
        }
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.folder);
        command
    }

    fn linker(&self) -> PathBuf {
        self.cache.join("bin/bpf-linker")
    }

    fn lock(&self, progress: &dyn Fn(&str)) -> io::Result<File> {
        fs::create_dir_all(&self.cache)?;
        let lock = File::create(self.cache.join("lock"))?;
        if lock.try_lock().is_err() {
            progress("waiting for another build to fetch the tools");
            lock.lock()?;
        }
        Ok(lock)
    }

    /// Returns the folder of the `rust-src` component.
    fn fetch_sources(&self, rustc: &Rustc, progress: &dyn Fn(&str)) -> Result<PathBuf> {
        let conda_prefix = self.cache.join("src");
        let installed = || {
            let places = [&rustc.sysroot, &conda_prefix].map(|prefix| prefix.join(SOURCES));
            places.into_iter().find(|place| place.join("rust/library").exists())
        };
        let mut rustup = self.command("rustup");
        rustup.args(["component", "add", "rust-src"]);
        let mut micromamba = self.command("micromamba");
        micromamba.args(["create", "--yes", "--channel", "conda-forge", "--no-deps", "--prefix"]);
        micromamba.arg(&conda_prefix).arg(format!("rust-src={}", rustc.release));
        for mut installer in [rustup, micromamba] {
            if installed().is_none() {
                progress(&format!("fetching Rust's sources with {}", installer.get_program().display()));
                if let Err(error) = succeeds(&mut installer) {
                    progress(&error.to_string());
                }
            }
        }
        installed().ok_or_else(|| {
            let release = &rustc.release;
            BuildError::Tool(format!(
                "neither rustup nor micromamba could fetch Rust's sources\nhelp: install rust-src {release} as you installed Rust"
            ))
        })
    }

    /// Cargo looks for the sources only in the sysroot, so it is given a `rustc` whose sysroot is made of links.
    fn overlay_sysroot(&self, rustc: &Rustc, sources: &Path) -> io::Result<()> {
        let (overlay, host_libraries) =
            (self.cache.join("sysroot"), Path::new("lib/rustlib").join(&rustc.host));
        link(sources, &overlay.join(SOURCES))?;
        link(&rustc.sysroot.join(&host_libraries), &overlay.join(&host_libraries))?;

        let [real_rustc, overlay] =
            [rustc.sysroot.join("bin/rustc"), overlay].map(|path| path.display().to_string());
        let command = shlex::try_join([&real_rustc, "--sysroot", &overlay]).map_err(io::Error::other)?;
        let (path, script) = (self.cache.join("rustc"), format!("#!/bin/sh\nexec {command} \"$@\"\n"));
        // Another build may be running it.
        if !fs::read_to_string(&path).is_ok_and(|old| old == script) {
            fs::write(&path, script)?;
        }
        fs::set_permissions(&path, Permissions::from_mode(0o755))
    }

    fn fetch_linker(&self, rustc: &Rustc, progress: &dyn Fn(&str)) -> Result<()> {
        if self.linker().exists() {
            return Ok(());
        }
        let advice = format!("help: to use a bpf-linker of your own, link it to {}", self.linker().display());
        let llvm = self.cache.join("llvm");
        if !link_llvm(&rustc.sysroot, &llvm).map_err(in_file(&llvm))? {
            let sysroot = rustc.sysroot.display();
            return Err(BuildError::Tool(format!(
                "{sysroot} has no LLVM library to build bpf-linker against\n{advice}"
            )));
        }
        progress("building bpf-linker, which is needed only once");
        let mut cargo = self.command("cargo");
        // Nearly all of its work happens inside LLVM, so an unoptimized build is as fast.
        cargo.args(["install", BPF_LINKER, "--locked", "--debug", "--no-default-features"]);
        cargo.args(["--features", &format!("llvm-{}", rustc.llvm_major), "--root"]).arg(&self.cache);
        match succeeds(cargo.env("LLVM_PREFIX", llvm))? {
            true => Ok(()),
            false => Err(BuildError::Tool(format!("{BPF_LINKER} could not be built\n{advice}"))),
        }
    }
}

impl Rustc {
    fn ask(folder: &Path) -> Result<Self> {
        let ask = |argument| {
            let answer = output(Command::new("rustc").arg(argument).current_dir(folder))?;
            let answer = answer.and_then(|bytes| String::from_utf8(bytes).ok());
            answer.ok_or_else(|| BuildError::Tool(format!("`rustc {argument}` failed")))
        };
        let about = ask("-vV")?;
        let field = |name: &str| {
            let value = about.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
            value.map(str::to_owned).ok_or_else(|| BuildError::Tool(format!("`rustc -vV` gives no {name}")))
        };
        Ok(Self {
            sysroot: ask("--print=sysroot")?.trim_end().into(),
            release: field("release")?,
            host: field("host")?,
            llvm_major: field("LLVM version")?.chars().take_while(char::is_ascii_digit).collect(),
        })
    }
}

fn cache_folder() -> Result<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    let folder = chosen.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(folder
        .ok_or_else(|| BuildError::Tool("there is no home folder; set XDG_CACHE_HOME".to_owned()))?
        .join("xdpfit"))
}

/// Lays out the toolchain's LLVM under `prefix` as an installed one would be. Says whether it has one.
fn link_llvm(sysroot: &Path, prefix: &Path) -> io::Result<bool> {
    for entry in fs::read_dir(sysroot.join("lib"))? {
        let (library, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
        if name.to_string_lossy().starts_with("libLLVM.so.") {
            link(&library, &prefix.join("lib").join(name))?;
            link(&library, &prefix.join("lib/libLLVM.so"))?;
            return Ok(true);
        }
    }
    Ok(false)
}

fn link(original: &Path, link: &Path) -> io::Result<()> {
    match fs::read_link(link) {
        Ok(present) if present == original => return Ok(()),
        Ok(_) => fs::remove_file(link)?,
        Err(_) => fs::create_dir_all(link.parent().unwrap_or(link))?,
    }
    symlink(original, link)
}
