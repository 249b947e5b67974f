//! The corpus, program generators and file-test harness that tests and benchmarks share.
//!
//! These are tools for tests, so a missing or broken fixture is a panic that names it.

mod case;
pub mod conformance;
pub mod corpus;
#[cfg(feature = "compiler")]
pub mod differential;
mod driver_image;
pub mod filetest;
mod generate;
pub mod loaders;
pub mod mutants;
pub mod nfp_ref;
#[cfg(feature = "compiler")]
pub mod rewritten;
mod shrink;
pub mod skip;

use std::fs;
use std::path::{Path, PathBuf};

pub use case::{Case, Fate, Outcome};
pub use generate::{Features, generate};
pub use shrink::shrink;

/// The top folder of the repository.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the test kit is a folder of the repository")
}

/// The bytes of a fixture.
pub fn read(path: &Path) -> Vec<u8> {
    fs::read(path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}

fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> T {
    serde_json::from_slice(&read(path)).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// The files directly in `folder` that have this extension, in order of name.
pub fn files_in(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let entries =
        fs::read_dir(folder).unwrap_or_else(|error| panic!("cannot list {}: {error}", folder.display()));
    let paths = entries.map(|entry| entry.expect("the folder can be listed").path());
    let mut files: Vec<_> =
        paths.filter(|path| path.extension().is_some_and(|end| end == extension)).collect();
    files.sort();
    files
}

fn stem(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

/// The packets of a pcap file.
pub fn read_pcap(path: &Path) -> Vec<Vec<u8>> {
    let bytes = read(path);
    let mut reader = pcap_file::pcap::PcapReader::new(&bytes[..]).expect("the file is a pcap");
    std::iter::from_fn(|| Some(reader.next_packet()?.expect("the pcap is whole").data.into_owned())).collect()
}

/// The bytes of a pcap file with these Ethernet packets.
pub fn pcap_of(packets: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    let mut writer = pcap_file::pcap::PcapWriter::new(Vec::new()).expect("memory can be written");
    for (second, packet) in (0..).zip(packets) {
        let (time, bytes) = (std::time::Duration::from_secs(second), packet.as_ref());
        let packet = pcap_file::pcap::PcapPacket::new(time, bytes.len() as u32, bytes);
        writer.write_packet(&packet).expect("the packet fits a pcap");
    }
    writer.into_writer()
}
