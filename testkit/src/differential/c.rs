//! Seeded C programs through clang, whose code has shapes that the generator's does not.

use std::process::Command;

use serde::Deserialize;
use xdpfit_verifier_sim::verify;
use xdpfit_world::Contents;

use super::{Discrepancy, Symptom, blame, reference};
use crate::corpus::first_program;
use crate::{Case, rewritten, root};

/// The compiler that this needs, besides `python3`.
pub const CLANG: &str = "clang-19";

/// What `c_programs.py` prints.
#[derive(Deserialize)]
pub struct Written {
    /// The C text.
    pub source: String,
    needs_port: bool,
    packets: Vec<String>,
}

/// Writes the program for `seed`.
pub fn write(seed: u64) -> Written {
    let script = root().join("testkit/c_programs.py");
    let output =
        Command::new("python3").arg(script).arg(seed.to_string()).output().expect("python3 can be started");
    serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)))
}

/// The instruction set that the program for `seed` is built for.
pub fn cpu(seed: u64) -> &'static str {
    ["v3", "v2", "v4"][(seed % 3) as usize]
}

/// `None` if clang gives up, as it does past 512 bytes of stack.
fn compile(written: &Written, cpu: &str) -> Option<Case> {
    let folder = tempfile::tempdir().expect("a temporary folder can be made");
    std::fs::write(folder.path().join("prog.c"), &written.source).expect("a temporary file can be written");
    let mut clang = Command::new(CLANG);
    clang.args(["-O2", "-g", "-w", "-target", "bpf", "-c", "prog.c"]).current_dir(folder.path());
    clang.arg(format!("-mcpu={cpu}")).arg(format!("-I/usr/include/{}-linux-gnu", std::env::consts::ARCH));
    clang.output().expect("clang can be started").status.success().then(|| Case {
        program: first_program(&folder.path().join("prog.o")),
        maps: Contents::new(),
        packets: written.packets.iter().map(|packet| hex::decode(packet).expect("a packet is hex")).collect(),
    })
}

/// Compares what `opt` and `jit` make of the program for `seed` with the program itself. Returns false if
/// there is nothing to compare, since clang or a verifier refuses it.
pub fn check(seed: u64) -> Result<bool, Discrepancy> {
    let written = write(seed);
    let is_valid = |case: &Case| verify(&case.program, &Default::default()).is_ok();
    let Some(case) = compile(&written, cpu(seed)).filter(is_valid) else { return Ok(false) };
    let Some(expected) = reference(&case) else { return Ok(false) };
    let result = rewritten::check(&case, written.needs_port).map_err(blame("opt", Symptom::Differs))?;
    if !written.needs_port {
        super::check(&case, &expected, seed)?;
    } else if result.after.works() {
        let ported = rewritten::with_program(&case, result.program);
        reference(&ported).map_or(Ok(()), |expected| super::check(&ported, &expected, seed))?;
    }
    Ok(true)
}
