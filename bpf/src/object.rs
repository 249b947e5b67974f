//! Reading ELF objects, as clang and aya's linker write them.
//!
//! The input may be damaged or hostile. Every offset is checked, and everything that a small file could
//! blow up into much work (shared callees, overlapping strings, cyclic types) has a limit.

mod btf;
mod btf_ext;
mod edit;
mod elf;
mod fixed_layouts;
mod kernel_btf;
mod link;
mod maps;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use self::edit::{ObjectEditor, Variable};
pub use self::kernel_btf::KernelBtf;

use self::btf::Btf;
use self::btf_ext::BtfExt;
use self::elf::Elf;
use self::link::Linker;
use self::maps::MapTable;
use crate::{Code, CodeError, Holds, MapDef, Program};

/// Why a file is not a usable BPF object.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ObjectError {
    /// The file has no bytes.
    #[error("the file is empty")]
    Empty,
    /// The file does not start as ELF does.
    #[error("not an ELF object")]
    NotElf,
    /// It is an ELF file for the machine with this number.
    #[error("an ELF file for another machine (number {0}), not BPF; compile with `-target bpf`")]
    NotBpf(u16),
    /// It was built for `bpfeb`.
    #[error("a big-endian object; only little-endian BPF is supported, so compile with `-target bpfel`")]
    BigEndian,
    /// It contradicts itself, or has been cut short.
    #[error("the object is truncated or damaged: {0}")]
    Damaged(String),
    /// It is well formed, but no loader would take it.
    #[error("the object cannot be linked: {0}")]
    Unlinkable(String),
    /// It cannot be written with the changes that were asked for.
    #[error("the object cannot be rewritten: {0}")]
    Unwritable(String),
    /// It is past one of the stated limits.
    #[error("the object has more than the limit of {limit} {what}")]
    TooLarge {
        /// What there are too many of.
        what: &'static str,
        /// How many are allowed.
        limit: usize,
    },
}

type Result<T> = std::result::Result<T, ObjectError>;

fn damaged(what: impl Into<String>) -> ObjectError {
    ObjectError::Damaged(what.into())
}

fn check_limit(count: usize, limit: usize, what: &'static str) -> Result<()> {
    if count > limit { Err(ObjectError::TooLarge { what, limit }) } else { Ok(()) }
}

impl From<CodeError> for ObjectError {
    fn from(error: CodeError) -> Self {
        match error {
            CodeError::TooLong => {
                Self::TooLarge { what: "instructions in a program", limit: Code::MAX_SLOTS }
            }
            other => damaged(format!("a program's code is unusable: {other}")),
        }
    }
}

/// The programs and maps of an object.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Object {
    /// The XDP and TC programs, each linked on its own, in the order of their sections and offsets.
    pub programs: Vec<Program>,
    /// The name and section of each program for another hook, such as a kprobe.
    pub other_programs: Vec<(String, String)>,
    /// The maps, as in [`Program::maps`].
    pub maps: Vec<MapDef>,
}

impl Object {
    /// The largest file that is read.
    pub const MAX_BYTES: usize = 64 << 20;
    /// The most maps in an object, sections of global data included.
    pub const MAX_MAPS: usize = 1024;
    /// The most programs in an object.
    pub const MAX_PROGRAMS: usize = 1024;
    /// The most slots in all of an object's programs together, once linked.
    pub const MAX_TOTAL_SLOTS: usize = 2 * Code::MAX_SLOTS;

    /// Whether `bytes` start as an ELF file does.
    pub fn is_elf(bytes: &[u8]) -> bool {
        bytes.starts_with(&object::elf::ELFMAG)
    }

    /// The bytes of the section with this name, if the object has one.
    pub fn section<'a>(bytes: &'a [u8], name: &str) -> Result<Option<&'a [u8]>> {
        check_limit(bytes.len(), Self::MAX_BYTES, "bytes")?;
        Ok(Elf::parse(bytes)?.section_named(name).map(|section| section.data))
    }

    /// Reads an object, and links each of its XDP and TC programs.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        check_limit(bytes.len(), Self::MAX_BYTES, "bytes")?;
        let elf = Elf::parse(bytes)?;
        let btf = elf.section_named(".BTF").map(|section| Btf::parse(section.data)).transpose()?;
        let ext = match (&btf, elf.section_named(".BTF.ext")) {
            (Some(btf), Some(section)) => BtfExt::parse(section.data, btf, &elf)?,
            _ => BtfExt::default(),
        };
        let maps = MapTable::read(&elf, btf.as_ref())?;
        let linker = Linker::new(&elf, btf.as_ref(), &ext, &maps)?;

        let (mut programs, mut other_programs, mut slots) = (Vec::new(), Vec::new(), 0);
        for (count, (entry, kind)) in (1..).zip(linker.entry_points()?) {
            check_limit(count, Self::MAX_PROGRAMS, "programs")?;
            let section = &elf.sections[entry.origin.section].name;
            let Some(kind) = kind else {
                other_programs.push((elf.symbol_name(entry.symbol)?.into_owned(), section.to_string()));
                continue;
            };
            let program = linker.link(entry, kind)?;
            slots += program.code.len();
            check_limit(slots, Self::MAX_TOTAL_SLOTS, "instructions in all programs")?;
            programs.push(program);
        }
        give_tail_callees(&mut programs, &maps.defs);
        Ok(Self { programs, other_programs, maps: maps.defs })
    }
}

/// Hands each program those that the program arrays among `maps` start with.
fn give_tail_callees(programs: &mut [Program], maps: &[MapDef]) {
    let arrays = maps.iter().filter(|def| def.kind.holds() == Holds::Programs);
    let names = BTreeSet::from_iter(arrays.flat_map(|def| def.values.values()));
    let callees = Arc::from_iter(programs.iter().filter(|program| names.contains(&program.name)).cloned());
    programs.iter_mut().for_each(|program| program.tail_callees = Arc::clone(&callees));
}
