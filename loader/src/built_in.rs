//! The programs of `xdp-prog/`, embedded so that installing xdpfit takes no BPF toolchain.
//!
//! `cargo xtask build-ebpf` rebuilds the objects.

use std::fmt;

use xdpfit_bpf::{Object, Program};

use crate::Error;

/// Which instructions a built-in program was compiled with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Build {
    /// Without alu32.
    V2,
    /// With alu32 and 32-bit jumps.
    #[default]
    V3,
}

impl Build {
    /// Without alu32, then with it.
    pub const BOTH: [Self; 2] = [Self::V2, Self::V3];
}

impl fmt::Display for Build {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::V2 => "v2",
            Self::V3 => "v3",
        })
    }
}

/// A program that ships with xdpfit. Each of its objects holds one XDP program.
#[derive(Clone, Copy)]
pub struct BuiltIn {
    name: &'static str,
    v2: &'static [u8],
    v3: &'static [u8],
}

macro_rules! embed {
    ($name:literal) => {
        BuiltIn {
            name: $name,
            v2: include_bytes!(concat!("../objects/", $name, ".v2.o")),
            v3: include_bytes!(concat!("../objects/", $name, ".v3.o")),
        }
    };
}

// A static, so that the bytes are in the binary once however many crates name them.
static OFFLOADABLE: [BuiltIn; 4] =
    [embed!("filter"), embed!("checksum_loop"), embed!("checksum_unrolled"), embed!("checksum_call")];
static LOGGING_FILTER: BuiltIn = embed!("filter_log");
/// What rules are compiled for: without logging, and with it.
static COMPILED_FILTERS: [BuiltIn; 2] = [embed!("firewall"), embed!("firewall_log")];

impl BuiltIn {
    /// The programs that a card accepts: the filter, then the checksum as a loop, unrolled and through a call.
    pub fn offloadable() -> &'static [Self] {
        &OFFLOADABLE
    }

    /// The filter.
    pub fn filter() -> Self {
        OFFLOADABLE[0]
    }

    /// The filter that also logs each drop. That takes a ring buffer and global data, which no card has.
    pub fn logging_filter() -> Self {
        LOGGING_FILTER
    }

    /// Every program.
    pub fn all() -> impl Iterator<Item = Self> {
        OFFLOADABLE.into_iter().chain([LOGGING_FILTER])
    }

    /// The program and build that a name such as `filter` or `checksum_loop.v2` stands for.
    pub fn find(name: &str) -> Option<(Self, Build)> {
        let (name, build) = match name.split_once('.') {
            Some((name, suffix)) => {
                (name, Build::BOTH.into_iter().find(|build| build.to_string() == suffix)?)
            }
            None => (name, Build::default()),
        };
        Some((Self::all().find(|program| program.name == name)?, build))
    }

    /// Its name, such as `checksum_loop`.
    pub fn name(self) -> &'static str {
        self.name
    }

    /// The name of one build, such as `filter.v3`.
    pub fn full_name(self, build: Build) -> String {
        format!("{}.{build}", self.name)
    }

    /// Whether it is the filter, with or without logging.
    pub fn is_filter(self) -> bool {
        [Self::filter().name, LOGGING_FILTER.name].contains(&self.name)
    }

    /// The form of the filter that rules are compiled for, with its settings still blank.
    pub fn compiled_form(self, build: Build) -> Result<Program, Error> {
        let form = COMPILED_FILTERS[usize::from(self.name == LOGGING_FILTER.name)];
        let program = Object::parse(form.object(build)).ok().and_then(|mut object| object.programs.pop());
        program
            .filter(|_| self.is_filter())
            .ok_or_else(|| Error::Unsupported(format!("`{}` takes no rules", self.name)))
    }

    /// The ELF object of one build. It has no particular alignment.
    pub fn object(self, build: Build) -> &'static [u8] {
        match build {
            Build::V2 => self.v2,
            Build::V3 => self.v3,
        }
    }
}

impl fmt::Debug for BuiltIn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}
