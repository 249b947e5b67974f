//! The instruction set, the object reader and the interpreter.

mod creation;
mod editor;
mod helpers;
mod instructions;
mod interpreter;
mod objects;
mod sections;

fn fixture(name: &str) -> Vec<u8> {
    xdpfit_testkit::read(&xdpfit_testkit::root().join(format!("bpf/tests/fixtures/{name}.o")))
}

/// The object for a piece of C, unless there is no clang.
fn compile(source: &str, flags: &[&str]) -> Option<Vec<u8>> {
    if xdpfit_testkit::skip::without_tool("clang-19") {
        return None;
    }
    let file = tempfile::NamedTempFile::with_suffix(".c").unwrap();
    let headers = "#include <linux/bpf.h>\n#include <bpf/bpf_helpers.h>";
    std::fs::write(&file, format!("{headers}\n{source}\nchar LICENSE[] SEC(\"license\") = \"GPL\";"))
        .unwrap();
    let mut clang = std::process::Command::new("clang-19");
    clang.args(["-O2", "-g", "-target", "bpf", "-c", "-o", "-"]).args(flags).arg(file.path());
    let output = clang.arg(format!("-I/usr/include/{}-linux-gnu", std::env::consts::ARCH)).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Some(output.stdout)
}
