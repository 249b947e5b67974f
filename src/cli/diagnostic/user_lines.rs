//! The author's own line for an instruction that a library's source gave rise to.
//!
//! BTF names only the innermost line, which in an aya program is mostly in `core` or in aya. DWARF's inlining records
//! have the calls that led there. An object without them still tells which of the author's lines came last before.

use std::collections::BTreeMap;
use std::path::Path;

use gimli::{Dwarf, EndianSlice, LittleEndian, SectionId};
use object::read::elf::ElfFile64;
use object::{Object, ObjectSection, ObjectSymbol, RelocationFlags, RelocationTarget};
use xdpfit_bpf::{Insn, Program, Slot, SourceLine};

use crate::cli::common::input;

/// What the paths of a toolchain's, a registry's or the system's sources contain,
const LIBRARY_FOLDERS: [&str; 7] = [
    "/registry/src/",
    "/git/checkouts/",
    "/rustc/",
    "/rustlib/",
    "/usr/include/",
    "/usr/lib/",
    "/usr/local/include/",
];
/// and how `xdpfit build` shortens them.
const LIBRARY_PREFIXES: [&str; 3] = ["rust/library/", "library/", "crates/aya"];

/// A function that is not inlined is followed to its caller, at most this often.
const MOST_CALLS: usize = 8;

fn is_library(file: &str) -> bool {
    LIBRARY_FOLDERS.iter().any(|folder| file.contains(folder))
        || LIBRARY_PREFIXES.iter().any(|prefix| file.starts_with(prefix))
}

/// Where to point for an instruction.
#[derive(Clone)]
pub(crate) struct Position<'a> {
    /// The author's line if one is known, and otherwise the library's.
    pub(crate) line: SourceLine,
    /// The library's line, if that is another.
    pub(crate) library: Option<&'a SourceLine>,
    /// Whether the author's line is only the nearest.
    pub(crate) is_guess: bool,
}

/// The source lines of a program, as its author would look for them.
pub(crate) struct UserLines<'a> {
    pub(crate) file: &'a Path,
    pub(crate) program: &'a Program,
    /// The author's call that each inlined instruction of a library came from.
    calls: BTreeMap<Slot, SourceLine>,
}

impl<'a> UserLines<'a> {
    /// Reads `file` again, if `program` has any library's lines.
    pub(crate) fn new(file: &'a Path, program: &'a Program) -> Self {
        let is_worth_reading = file.is_file() && program.lines.values().any(|line| is_library(&line.file));
        let bytes = is_worth_reading.then(|| input::read_object(file).ok()).flatten();
        Self {
            file,
            program,
            calls: bytes.and_then(|bytes| inlined_calls(&bytes, program)).unwrap_or_default(),
        }
    }

    pub(crate) fn at(&self, slot: Slot) -> Option<Position<'a>> {
        let innermost = self.program.line_at(slot)?;
        let callers = std::iter::successors(Some(slot), |&slot| self.only_call_of(slot));
        Some(match callers.take(MOST_CALLS).find_map(|slot| self.own_line(slot)) {
            Some((line, is_guess)) => {
                Position { library: Some(innermost).filter(|_| line != *innermost), line, is_guess }
            }
            None => Position { line: innermost.clone(), library: None, is_guess: false },
        })
    }

    /// The author's line within the function of `slot`, and whether it is a guess.
    fn own_line(&self, slot: Slot) -> Option<(SourceLine, bool)> {
        let is_own = |line: &&SourceLine| line.line != 0 && !is_library(&line.file);
        let known = self.program.line_at(slot).filter(is_own).or(self.calls.get(&slot));
        let earlier = self.program.lines.range(self.program.function_at(slot).slots.start..=slot);
        let nearest = || earlier.rev().map(|(_, line)| line).find(is_own);
        known.map(|line| (line.clone(), false)).or_else(|| Some((nearest()?.clone(), true)))
    }

    fn only_call_of(&self, slot: Slot) -> Option<Slot> {
        let target = Some(self.program.function_at(slot).slots.start).filter(|&start| start != Slot(0))?;
        let call = Insn::Call { target };
        let mut calls = self.program.code.iter().filter(|&(_, insn)| insn == call);
        calls.next().filter(|_| calls.next().is_none()).map(|(slot, _)| slot)
    }
}

/// Every section of a relocatable object starts at 0, so each is given addresses of its own.
fn address(section: usize, offset: u64) -> u64 {
    ((section as u64) << 32).wrapping_add(offset)
}

/// A section of DWARF with its relocations applied. The addends are in place.
fn relocated(elf: &ElfFile64<'_>, id: SectionId) -> Option<Vec<u8>> {
    const ABS64: u32 = object::elf::R_BPF_64_64 + 1;
    let Some(section) = elf.section_by_name(id.name()) else { return Some(Vec::new()) };
    let mut bytes = section.data().ok()?.to_vec();
    for (offset, relocation) in section.relocations() {
        let RelocationTarget::Symbol(symbol) = relocation.target() else { continue };
        let symbol = elf.symbol_by_index(symbol).ok()?;
        let field = bytes.get_mut(usize::try_from(offset).ok()?..)?;
        if relocation.flags() == (RelocationFlags::Elf { r_type: ABS64 }) {
            let (field, base) = (
                field.first_chunk_mut()?,
                address(symbol.section_index().map_or(0, |index| index.0), symbol.address()),
            );
            *field = u64::from_le_bytes(*field).wrapping_add(base).to_le_bytes();
        } else {
            let field = field.first_chunk_mut()?;
            *field = u32::from_le_bytes(*field).wrapping_add(symbol.address() as u32).to_le_bytes();
        }
    }
    Some(bytes)
}

fn inlined_calls(object: &[u8], program: &Program) -> Option<BTreeMap<Slot, SourceLine>> {
    let elf = ElfFile64::parse(object).ok()?;
    let sections = gimli::DwarfSections::load(|id| relocated(&elf, id).ok_or(())).ok()?;
    let dwarf: Dwarf<_> = sections.borrow(|bytes| EndianSlice::new(bytes, LittleEndian));
    let context = addr2line::Context::from_dwarf(dwarf).ok()?;
    let mut sources = Sources { program, files: BTreeMap::new() };

    let mut call_at = |slot: Slot| {
        let (function, innermost) = (program.function_at(slot), program.line_at(slot)?);
        let origin = function.origin.filter(|_| is_library(&innermost.file))?;
        let offset = origin.offset + 8 * u64::from(slot.0 - function.slots.start.0);
        let mut frames = context.find_frames(address(origin.section, offset)).skip_all_loads().ok()?;
        let mut locations = std::iter::from_fn(|| frames.next().ok()??.location);
        // A program that has been rewritten no longer matches the object's DWARF.
        locations.next().filter(|first| first.line.is_none_or(|line| line == innermost.line))?;
        let call = locations.find(|at| at.line.is_some() && at.file.is_some_and(|file| !is_library(file)))?;
        Some(sources.line(call.file?, call.line?, call.column.unwrap_or(0)))
    };
    Some(program.code.iter().filter_map(|(slot, _)| Some((slot, call_at(slot)?))).collect())
}

/// Finds the text of lines, which DWARF does not hold.
struct Sources<'a> {
    program: &'a Program,
    /// By the path in DWARF: BTF's spelling of it, and the text of each line that is known.
    files: BTreeMap<String, (String, BTreeMap<u32, String>)>,
}

impl Sources<'_> {
    fn line(&mut self, path: &str, line: u32, column: u32) -> SourceLine {
        let (file, lines) =
            self.files.entry(path.to_owned()).or_insert_with(|| read_lines(self.program, path));
        SourceLine {
            file: file.as_str().into(),
            line,
            column,
            text: lines.get(&line).map_or("", String::as_str).into(),
        }
    }
}

/// The lines of `path` that BTF has, and the rest from the file, if that is at hand and has not changed.
fn read_lines(program: &Program, path: &str) -> (String, BTreeMap<u32, String>) {
    fn plain(path: &str) -> impl Iterator<Item = &str> {
        path.split('/').filter(|part| *part != ".")
    }
    let recorded = Vec::from_iter(program.lines.values().filter(|line| plain(&line.file).eq(plain(path))));
    let mut lines = BTreeMap::from_iter(recorded.iter().map(|line| (line.line, line.text.to_string())));
    lines.retain(|&line, text| line != 0 && !text.is_empty());

    // An object may name any file, and must not get its contents shown: it has to quote a line of it first.
    let text =
        (!lines.is_empty() && Path::new(path).is_file()).then(|| input::read_text(Path::new(path)).ok());
    let on_disk =
        BTreeMap::from_iter((1..).zip(text.flatten().unwrap_or_default().lines().map(str::to_owned)));
    let is_source =
        Path::new(path).extension().is_some_and(|end| ["rs", "c", "h"].iter().any(|known| end == *known));
    if is_source
        && lines.iter().all(|(line, text)| on_disk.get(line).is_some_and(|found| found.trim() == text.trim()))
    {
        lines.extend(on_disk);
    }
    (recorded.first().map_or(path, |line| &line.file).to_owned(), lines)
}
