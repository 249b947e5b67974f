//! The programs of `tests/corpus`, with what the driver and the kernel were recorded to make of them.

use std::path::{Path, PathBuf};

use xdpfit_bpf::{Object, Program};
use xdpfit_world::Contents;

use crate::nfp_ref::Offload;
use crate::{Case, Outcome, files_in, read, read_json, read_pcap, root, stem};

/// One build of one corpus program.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The program's name, such as `nat44`.
    pub name: String,
    /// The instruction set: `v2`, `v3` or `v4`.
    pub cpu: &'static str,
    /// Whether it is one of those in `refused/`, which the driver does not take.
    pub is_refused: bool,
    /// The C file.
    pub source: PathBuf,
}

/// `tests/corpus`.
pub fn folder() -> PathBuf {
    root().join("tests/corpus")
}

/// Every build of every program: those that the driver accepts by name, then the others.
pub fn all() -> Vec<Entry> {
    let mut entries = Vec::new();
    for (folder, is_refused) in [(folder(), false), (folder().join("refused"), true)] {
        for source in files_in(&folder, "c") {
            let only_v4 = String::from_utf8_lossy(&read(&source)).contains("// cpu: v4");
            for &cpu in if only_v4 { &["v4"][..] } else { &["v2", "v3"] } {
                entries.push(Entry { name: stem(&source), cpu, is_refused, source: source.clone() });
            }
        }
    }
    entries
}

/// The builds that the driver accepts, given a code store that is large enough.
pub fn accepted() -> Vec<Entry> {
    all().into_iter().filter(|entry| !entry.is_refused).collect()
}

/// The builds of the programs in `refused/`.
pub fn refused() -> Vec<Entry> {
    all().into_iter().filter(|entry| entry.is_refused).collect()
}

/// The build with a label such as `nat44.v3`.
pub fn get(label: &str) -> Entry {
    all()
        .into_iter()
        .find(|entry| entry.label() == label)
        .unwrap_or_else(|| panic!("the corpus has no {label}"))
}

impl Entry {
    /// The name and the instruction set, such as `nat44.v3`.
    pub fn label(&self) -> String {
        format!("{}.{}", self.name, self.cpu)
    }

    /// The object file.
    pub fn object_path(&self) -> PathBuf {
        folder().join(format!("objects/{}.o", self.label()))
    }

    /// The capture that reaches nearly every instruction.
    pub fn pcap_path(&self) -> PathBuf {
        self.source.with_extension("pcap")
    }

    /// The map entries that the capture needs, if it needs any.
    pub fn maps_path(&self) -> Option<PathBuf> {
        Some(self.source.with_extension("maps.json")).filter(|path| path.exists())
    }

    /// Where the driver's result is recorded: as it is today, or with every high half cleared.
    pub fn driver_path(&self, zext_all: bool) -> PathBuf {
        folder().join(format!("driver/{}{}.json", self.label(), if zext_all { ".zext-all" } else { "" }))
    }

    /// Where the kernel's result is recorded. Every build of a program shares it.
    pub fn kernel_path(&self) -> PathBuf {
        folder().join(format!("kernel/{}.json", self.name))
    }

    /// The object's one program.
    pub fn program(&self) -> Program {
        first_program(&self.object_path())
    }

    /// The program with its packets and map entries.
    pub fn case(&self) -> Case {
        let maps = self.maps_path().map_or_else(Contents::new, |path| read_json(&path));
        Case { program: self.program(), maps, packets: read_pcap(&self.pcap_path()) }
    }

    /// What the driver made of it.
    pub fn driver(&self) -> Offload {
        read_json(&self.driver_path(false))
    }

    /// What the driver made of it when clearing every high half, as before Linux 5.3.
    pub fn driver_zext_all(&self) -> Offload {
        read_json(&self.driver_path(true))
    }

    /// What the kernel made of [`Self::case`].
    pub fn kernel(&self) -> Outcome {
        read_json(&self.kernel_path())
    }
}

/// The first XDP or TC program of the object at `path`.
pub fn first_program(path: &Path) -> Program {
    let object = Object::parse(&read(path)).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    object.programs.into_iter().next().unwrap_or_else(|| panic!("{} has no program", path.display()))
}
