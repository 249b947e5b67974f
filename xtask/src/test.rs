//! `cargo xtask test`: everything that CI checks.

use std::path::Path;
use std::process::Command;
use std::{env, thread};

use anyhow::Result;
use xdpfit_testkit::skip;

use crate::process::run;
use crate::setup;

const NFP_REF: &str = "tests/nfp-ref/nfp-ref";
const PYTHON_FILES: [&str; 3] = [NFP_REF, "testkit/c_programs.py", "xtask/paper_rates.py"];

pub(crate) fn everything(is_long: bool) -> Result<()> {
    thread::scope(|scope| {
        // Much of this leaves a core idle.
        let machines = scope.spawn(|| {
            setup::install(&[setup::TEST_PACKAGES, setup::CLANG_PACKAGES].concat())?;
            // Built here, once, rather than by whichever tests happen to start first.
            run(setup::as_root(NFP_REF).arg("prepare"))
        });
        lint_rust()?;
        run(Command::new("cargo").args(["test", "--workspace", "--locked", "--no-run"]))?;
        machines.join().expect("running a command does not panic")
    })?;
    lint_python()?;

    let mut tests = Command::new("cargo");
    tests.args(["test", "--workspace", "--locked", "--no-fail-fast"]);
    tests.env("XDPFIT_TEST_ALL", "1").env("PATH", format!("{}:/usr/sbin:/sbin", env::var("PATH")?));
    tests.env("XDPFIT_LONG", is_long.to_string());
    if !skip::is_root() {
        // Only the test binaries run as root; the build stays the user's.
        let runner =
            r#"['sudo', '--preserve-env=XDPFIT_TEST_ALL,XDPFIT_LONG,PATH,RUSTUP_HOME,RUSTUP_TOOLCHAIN']"#;
        tests.args(["--config", &format!("target.'cfg(all())'.runner = {runner}")]);
    }
    run(&mut tests)
}

pub(crate) fn lint() -> Result<()> {
    lint_rust().and_then(|()| lint_python())
}

fn lint_rust() -> Result<()> {
    setup::rust_linters()?;
    for folder in [".", "xdp-prog", "fuzz"].into_iter().filter(|folder| Path::new(folder).exists()) {
        let cargo = || {
            let mut cargo = Command::new("cargo");
            cargo.current_dir(folder).env("CARGO_TARGET_DIR", xdpfit_testkit::root().join("target"));
            // Nothing is linked, so libFuzzer need not be compiled.
            cargo.env("CUSTOM_LIBFUZZER_PATH", "/dev/null");
            cargo
        };
        run(cargo().args(["fmt", "--all", "--check"]))?;
        // The programs of xdp-prog have no `std`, and so no test targets.
        let targets = (folder != "xdp-prog").then_some("--all-targets");
        run(cargo()
            .args(["clippy", "--workspace", "--all-features"])
            .args(targets)
            .args(["--", "-D", "warnings"]))?;
    }
    Ok(())
}

fn lint_python() -> Result<()> {
    run(Command::new(setup::python_tool("ruff")?).arg("check").args(PYTHON_FILES))?;
    let mypy = setup::python_tool("mypy")?;
    PYTHON_FILES.iter().try_for_each(|file| run(Command::new(&mypy).arg(file)))
}
