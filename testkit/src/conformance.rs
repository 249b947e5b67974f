//! The vectors of Alan Jowett's bpf_conformance, as XDP programs.
//!
//! They are not part of the repository. They are read from `../shared/conformance`, whose `to-xdp`
//! script wraps each so that its result lands in the packet's first 8 bytes.

use std::process::Command;

use xdpfit_bpf::Program;

use crate::{Case, files_in, read, read_pcap, root, skip, stem};

/// One vector.
#[derive(Clone, Debug)]
pub struct Vector {
    /// Its name.
    pub name: String,
    /// The program, with its one packet.
    pub case: Case,
    /// What the packet must then start with.
    pub result: Vec<u8>,
}

/// Every vector. If they are absent, this says that the test is skipped.
pub fn vectors() -> Option<Vec<Vector>> {
    let folder = root().join("../shared/conformance");
    if !folder.exists() {
        skip::announce("the vectors in ../shared/conformance");
        return None;
    }
    let converted = tempfile::tempdir().expect("a temporary folder can be made");
    let mut convert = Command::new("python3");
    convert.arg(folder.join("to-xdp")).arg(converted.path()).args(files_in(&folder.join("cases"), "data"));
    assert!(convert.status().expect("python3 can be started").success(), "to-xdp failed");
    let vector = |path: std::path::PathBuf| {
        let name = stem(&path);
        let program = Program::from_bytecode(&name, &read(&path)).expect("to-xdp writes bytecode");
        let case =
            Case { program, maps: Default::default(), packets: read_pcap(&path.with_extension("pcap")) };
        let result =
            hex::decode(read(&path.with_extension("expected")).trim_ascii()).expect("to-xdp writes hex");
        Vector { name, case, result }
    };
    Some(files_in(converted.path(), "bin").into_iter().map(vector).collect())
}
