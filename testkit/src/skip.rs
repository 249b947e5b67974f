//! For tests that need more than Rust: `if skip::without_root() { return; }`.
//!
//! A skipped test says so. Under `cargo xtask test` and in CI, a missing need is a failure instead.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::{env, fs, io, thread};

fn is_set(variable: &str) -> bool {
    env::var(variable).is_ok_and(|value| !matches!(&*value, "" | "0" | "false"))
}

fn is_thorough() -> bool {
    is_set("XDPFIT_TEST_ALL") || is_set("CI")
}

/// Every `step`th of the `cases`, or all of them under `cargo xtask test --long`.
pub fn sample<T>(step: usize, cases: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
    cases.into_iter().step_by(if is_set("XDPFIT_LONG") { 1 } else { step })
}

/// Says that the current test is skipped for want of `need`.
pub fn announce(need: &str) {
    // Written directly, since the test harness would swallow `eprintln!`.
    let _ =
        writeln!(io::stderr(), "skipped {}: it needs {need}", thread::current().name().unwrap_or("a test"));
}

fn unless(is_present: bool, need: &str) -> bool {
    if !is_present {
        assert!(!is_thorough(), "this test needs {need}");
        announce(need);
    }
    !is_present
}

/// Whether this process runs as root.
pub fn is_root() -> bool {
    fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0)
}

/// Whether `program` is on the search path.
pub fn is_installed(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(program).exists())
}

/// Whether to skip a test that calls the kernel.
pub fn without_root() -> bool {
    unless(is_root(), "root")
}

/// Whether to skip a test that runs `program`, such as `z3` or `bpftool`.
pub fn without_tool(program: &str) -> bool {
    unless(is_installed(program), program)
}

/// Whether to skip a test that reads a file which a Debian package installs.
pub fn without_file(path: &str) -> bool {
    unless(fs::exists(path).unwrap_or(false), path)
}

/// Whether to skip a test that runs nfp-ref. Its first use installs packages, so it is never started unasked.
pub fn without_nfp_ref() -> bool {
    unless(is_set("XDPFIT_NFP_REF") || is_thorough(), "QEMU; run `cargo xtask test`, or set XDPFIT_NFP_REF=1")
}
