//! Installs what the tests and tasks need on Debian 12, if it is missing.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use xdpfit_testkit::{root, skip};

use crate::process::run;

/// What the tests need. nfp-ref installs its own packages, except for those that build the disassembler.
pub(crate) const TEST_PACKAGES: &[&str] = &[
    "bpftool",
    "build-essential",
    "ethtool",
    "golang-github-cilium-ebpf-dev",
    "golang-go",
    "iproute2",
    "libxdp1",
    "llvm-19",
    "python3",
    "xz-utils",
    "z3",
];

/// What compiling the C programs needs.
pub(crate) const CLANG_PACKAGES: &[&str] = &["clang-19", "libbpf-dev", "linux-libc-dev"];

/// `program`, through sudo unless we are root.
pub(crate) fn as_root(program: &str) -> Command {
    if skip::is_root() {
        return Command::new(program);
    }
    let mut sudo = Command::new("sudo");
    sudo.arg(program);
    sudo
}

pub(crate) fn install(packages: &[&str]) -> Result<()> {
    let is_missing = |package: &&&str| {
        let status =
            Command::new("dpkg-query").args(["--show", "--showformat=${db:Status-Status}", package]).output();
        !status.is_ok_and(|status| status.stdout == b"installed")
    };
    let missing: Vec<_> = packages.iter().filter(is_missing).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let apt = || {
        let mut apt = as_root("env");
        apt.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=600"]);
        apt
    };
    eprintln!("installing {missing:?}");
    run(apt().arg("update"))
        .and_then(|()| run(apt().args(["install", "-y", "--no-install-recommends"]).args(&missing)))
        .with_context(|| format!("cannot install the Debian packages {missing:?}"))
}

/// A minimal toolchain has neither rustfmt nor clippy.
pub(crate) fn rust_linters() -> Result<()> {
    let answers = |tool| {
        Command::new("cargo").args([tool, "--version"]).output().is_ok_and(|output| output.status.success())
    };
    if answers("fmt") && answers("clippy") {
        return Ok(());
    }
    run(Command::new("rustup").args(["component", "add", "rustfmt", "clippy"]))
}

/// The path of a Python tool, which is installed under `target/` unless it is on the search path.
pub(crate) fn python_tool(name: &str) -> Result<PathBuf> {
    if skip::is_installed(name) {
        return Ok(name.into());
    }
    let environment = root().join("target/python");
    let tool = environment.join("bin").join(name);
    if !tool.exists() {
        install(&["python3-venv"])?;
        run(Command::new("python3").args(["-m", "venv"]).arg(&environment))?;
        run(Command::new(environment.join("bin/pip")).args(["install", "--quiet", name]))?;
    }
    Ok(tool)
}
