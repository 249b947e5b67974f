//! Runs `tests/nfp-ref`: Linux's own verifier and `nfp` driver in a virtual machine.
//!
//! A boot takes about seven seconds, so give each call as much work as possible.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde::{Deserialize, Serialize};
use xdpfit_bpf::{Program, ProgramKind};

use crate::root;

/// What the driver made of one program. Only `reason` and `log` are filled in for one that it refused.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Offload {
    /// The file, as it was passed. Recordings leave it out.
    #[serde(skip_serializing)]
    pub file: PathBuf,
    /// The program's name.
    pub program: String,
    /// Whether it was offloaded.
    pub accepted: bool,
    /// The log's last word on a refusal.
    pub reason: String,
    /// The verifier's and the kernel's log. Recordings leave it out, since it holds timings.
    #[serde(skip_serializing)]
    pub log: String,
    /// The length of `bpf` in slots.
    pub bpf_insns: usize,
    /// The words in the image, padding included.
    pub nfp_insns: usize,
    /// The slots that the kernel marked for zero-extension.
    pub zext: Vec<u32>,
    /// For each slot, the index of the first word that it produced.
    pub offsets: Vec<u32>,
    /// The bytecode as loaded, with maps as descriptors.
    #[serde(with = "hex")]
    pub bpf: Vec<u8>,
    /// The words before relocation, with their tags.
    #[serde(with = "words")]
    pub jited: Vec<u64>,
    /// The words as a card gets them.
    #[serde(with = "words")]
    pub image: Vec<u64>,
}

mod words {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub(super) fn serialize<S: Serializer>(words: &[u64], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(words.iter().map(|word| format!("{word:016x}")))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u64>, D::Error> {
        let words = Vec::<String>::deserialize(deserializer)?;
        words.iter().map(|word| u64::from_str_radix(word, 16).map_err(D::Error::custom)).collect()
    }
}

/// The script, with no arguments yet.
pub fn command() -> Command {
    Command::new(root().join("tests/nfp-ref/nfp-ref"))
}

fn text_of(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().expect("nfp-ref can be started");
    assert!(status.success(), "nfp-ref failed:\n{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).expect("nfp-ref prints text")
}

/// Offloads every XDP and TC program of the files, in order. A file that is not ELF is plain bytecode.
pub fn offload(files: impl IntoIterator<Item = impl AsRef<OsStr>>, zext_all: bool) -> Vec<Offload> {
    offload_with(files, zext_all.then_some("--zext-all").as_slice())
}

/// The same, with any `options` of `nfp-ref offload`.
pub fn offload_with(files: impl IntoIterator<Item = impl AsRef<OsStr>>, options: &[&str]) -> Vec<Offload> {
    let text = text_of(command().args(["--timeout", "3600", "offload", "--json"]).args(options).args(files));
    text.lines()
        .map(|line| serde_json::from_str(line).expect("nfp-ref prints a JSON object a line"))
        .collect()
}

/// Offloads programs that come from no file. There is no BTF, so every function counts as static.
pub fn offload_programs<'a>(programs: impl IntoIterator<Item = &'a Program>, zext_all: bool) -> Vec<Offload> {
    offload_programs_with(programs, zext_all.then_some("--zext-all").as_slice())
}

/// The same, with any `options` of `nfp-ref offload`.
pub fn offload_programs_with<'a>(
    programs: impl IntoIterator<Item = &'a Program>,
    options: &[&str],
) -> Vec<Offload> {
    let folder = tempfile::tempdir().expect("a temporary folder can be made");
    let write = |(index, program): (usize, &Program)| {
        let mut code = program.code.encode().expect("the program can be encoded");
        // The probe puts descriptors in place of indices, so the source field must say so: 5 and 6 become 1 and 2.
        for (slot, _) in program.code.iter().filter(|(_, insn)| insn.map().is_some()) {
            code[8 * slot.index() + 1] -= 0x40;
        }
        let maps = program
            .maps
            .iter()
            .map(|def| [def.kind.0, def.key_size, def.value_size, def.max_entries, def.flags]);
        let maps: Vec<_> = maps.collect();
        let spec = serde_json::json!({"tc": program.kind == ProgramKind::Tc, "code": hex::encode(code), "maps": maps});
        let path = folder.path().join(format!("{index}.json"));
        std::fs::write(&path, spec.to_string()).expect("a temporary file can be written");
        path
    };
    offload_with(programs.into_iter().enumerate().map(write), options)
}

/// GNU's disassembly of a file of little-endian words.
pub fn disassemble(image: &Path) -> String {
    text_of(command().arg("disasm").arg(image))
}

/// Runs a shell script in the machine, where `nfp0` exists. Its standard error is part of `stdout`.
pub fn shell(script: &str) -> Output {
    command().args(["sh", script]).output().expect("nfp-ref can be started")
}
