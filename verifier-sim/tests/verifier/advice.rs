//! The advice for each program of `tests/c/advice.c` is compiled into it, and the kernels must then load it.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use xdpfit_bpf::{Object, Program};
use xdpfit_loader::{Error, TestRun};
use xdpfit_testkit::{filetest, nfp_ref, read, skip};
use xdpfit_verifier_sim::{Advice, Kernel, Options, advise, verify};

pub(crate) const CLANG: &str = "clang-19";
const CPUS: [&str; 2] = ["v3", "v2"];
/// Tells the test that runs inside nfp-ref that the objects have been built.
const PREBUILT: &str = "XDPFIT_ADVICE_PREBUILT";

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/c")
}

fn object(name: &str, cpu: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}.{cpu}.o"))
}

fn programs(name: &str, cpu: &str) -> Vec<Program> {
    Object::parse(&read(&object(name, cpu))).unwrap().programs
}

/// Builds the file whose name is that of the object up to its first dot.
pub(crate) fn compile(name: &str, cpu: &str, definitions: impl IntoIterator<Item = String>) -> Vec<Program> {
    let source = Path::new(name).with_extension("c");
    let mut clang = Command::new(CLANG);
    clang
        .current_dir(folder())
        .args(["-O2", "-g", "-target", "bpf", "-c"])
        .arg(source)
        .arg("-o")
        .arg(object(name, cpu));
    clang.arg(format!("-mcpu={cpu}")).arg(format!("-I/usr/include/{}-linux-gnu", std::env::consts::ARCH));
    assert!(clang.args(definitions).status().unwrap().success());
    programs(name, cpu)
}

fn advice_for(program: &Program) -> Option<Advice> {
    let refusal = verify(program, &Options::for_kernel(Kernel::Linux6_12)).err()?;
    Some(advise(program, &refusal).unwrap_or_else(|| panic!("{}: no advice on {refusal}", program.name)))
}

fn describe(program: &Program) -> String {
    let advice = advice_for(program).unwrap_or_else(|| panic!("{} is not refused", program.name));
    let mut text = format!("{}\n", program.name);
    for (slot, remark) in &advice.labels {
        writeln!(text, "    `{}`: {remark}", program.line_at(*slot).unwrap().text.trim()).unwrap();
    }
    text + &format!("    {}\n    {}\n", advice.why, advice.c)
}

fn load_edited_programs() {
    let is_reference = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().starts_with("6.12.");
    for program in CPUS.into_iter().flat_map(|cpu| programs("advice.edited", cpu)) {
        TestRun::load(&program).unwrap_or_else(|error| panic!("{}: {error}", program.name));
    }
    for program in programs("advice.faulty", CPUS[0]).iter().filter(|_| is_reference) {
        assert!(matches!(TestRun::load(program), Err(Error::Refused(_))), "{}", program.name);
    }
}

#[test]
fn the_advised_edit_gets_each_program_into_the_kernels() {
    if std::env::var_os(PREBUILT).is_some() {
        return load_edited_programs();
    } else if skip::without_tool(CLANG) {
        return;
    }
    for cpu in CPUS {
        let faulty = compile("advice.faulty", cpu, []);
        let define =
            |program: &Program| Some(format!("-D{}={}", program.name.to_uppercase(), advice_for(program)?.c));
        for program in compile("advice.edited", cpu, faulty.iter().filter_map(define)) {
            let verdict = verify(&program, &Options::for_kernel(Kernel::Linux6_12)).map(drop);
            assert_eq!(verdict, Ok(()), "{} for {cpu}", program.name);
        }
    }
    let described = String::from_iter(programs("advice.faulty", CPUS[0]).iter().map(describe));
    filetest::each(folder(), "txt", |file| file.check(&described));

    if !skip::without_root() {
        load_edited_programs();
    }
    if !skip::without_nfp_ref() {
        let (this, name) =
            (std::env::current_exe().unwrap(), std::thread::current().name().unwrap().to_owned());
        let output = nfp_ref::shell(&format!("{PREBUILT}=1 '{}' --exact {name}", this.display()));
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(text.contains("ok. 1 passed"), "{text}");
    }
}
