//! The code of an object, as functions that can be moved, replaced and removed.

use std::collections::{BTreeMap, BTreeSet};

use object::build::elf::{Relocation, SymbolId};
use object::elf;

use super::types::Types;
use super::{File, ObjectEditor};
use crate::encoding::{Fields, OPCODE_CALL, PSEUDO_CALL};
use crate::object::btf;
use crate::object::btf_ext::Tables;
use crate::object::{ObjectError, Result, damaged};
use crate::{Function, Insn, Origin, Program};

/// The relocation of an offset in `.BTF.ext`.
const R_BPF_64_NODYLD32: u32 = 4;
/// The words of a record of functions, lines and CO-RE relocations, after the instruction's offset.
const RECORD_WORDS: [usize; 3] = [1, 3, 3];
const FUNCTION_TABLE: usize = 0;
const LINE_TABLE: usize = 1;

/// What one instruction refers to.
#[derive(Clone, Copy)]
struct Link {
    /// The symbol and the type of its relocation. A call within a section needs none.
    relocation: Option<(SymbolId, u32)>,
    /// Where it leads in the input, unless that is an `extern`.
    target: Option<Origin>,
}

/// A function. Its tables are by the index of a slot.
#[derive(Default)]
struct Piece {
    slots: Vec<Fields>,
    links: BTreeMap<usize, Link>,
    records: [Vec<(usize, Vec<u32>)>; 3],
    /// Each with its offset. Labels are among them.
    symbols: Vec<(SymbolId, u64)>,
}

pub(super) struct Functions {
    /// By where they start in the input. New ones are numbered down from the last offset of their section.
    pieces: BTreeMap<Origin, Piece>,
    /// The sections of code.
    sections: BTreeSet<usize>,
}

impl Functions {
    pub(super) fn read(editor: &ObjectEditor<'_>, file: &File<'_>) -> Result<Self> {
        let code = editor
            .elf
            .sections
            .iter()
            .enumerate()
            .filter(|(_, section)| section.is_code && !section.data.is_empty());
        let mut functions =
            Self { pieces: BTreeMap::new(), sections: code.map(|(index, _)| index).collect() };
        let symbols = editor
            .elf
            .defined_symbols()
            .filter(|(symbol, _)| symbol.is_function())
            .map(|(symbol, _)| symbol.place());
        let starts = BTreeSet::from_iter(
            symbols.chain(functions.sections.iter().map(|&section| Origin { section, offset: 0 })),
        );
        for &start in starts.iter().filter(|start| functions.sections.contains(&start.section)) {
            let data = editor.elf.sections[start.section].data;
            let next = starts.range(start..).nth(1).filter(|next| next.section == start.section);
            let bytes = data.get(start.offset as usize..next.map_or(data.len(), |next| next.offset as usize));
            let Some((slots, [])) = bytes.map(<[u8]>::as_chunks) else {
                return Err(damaged("a function does not fit its section"));
            };
            let slots =
                Vec::from_iter(slots.iter().map(|&bytes| Fields::from_bits(u64::from_le_bytes(bytes))));
            let calls = slots
                .iter()
                .enumerate()
                .filter(|(_, fields)| fields.opcode == OPCODE_CALL && fields.src == PSEUDO_CALL);
            let link = |(index, &fields)| {
                (
                    index,
                    Link { relocation: None, target: Some(aim(displaced(start, 8 * index as i64), fields)) },
                )
            };
            functions
                .pieces
                .insert(start, Piece { links: calls.map(link).collect(), slots, ..Piece::default() });
        }

        for section in functions.sections.clone() {
            for entry in file.relocations(file.section(section)?) {
                let found = functions.slot_at(Origin { section, offset: entry.r_offset }).zip(entry.symbol);
                let ((piece, index), symbol) =
                    found.ok_or_else(|| damaged("a relocation applies to no instruction"))?;
                let target = file.place_of(symbol).map(|place| aim(place, piece.slots[index]));
                piece.links.insert(index, Link { relocation: Some((symbol, entry.r_type)), target });
            }
        }
        for symbol in file.builder.symbols.iter().filter(|symbol| symbol.st_type() != elf::STT_SECTION) {
            let start = file.place_of(symbol.id()).and_then(|place| functions.start_of(place));
            if let Some((start, piece)) =
                start.and_then(|start| Some((start, functions.pieces.get_mut(&start)?)))
            {
                piece.symbols.push((symbol.id(), symbol.st_value - start.offset));
            }
        }
        if let Some((btf, section)) = editor.btf.as_ref().zip(editor.elf.section_named(".BTF.ext")) {
            let tables = Tables::new(section.data, btf, &editor.elf);
            functions.attach(0, tables.records::<1>(2)?);
            functions.attach(1, tables.records::<3>(4)?);
            functions.attach(2, tables.records::<3>(6)?);
        }
        Ok(functions)
    }

    fn attach<const N: usize>(&mut self, table: usize, records: Vec<(Origin, [u32; N])>) {
        for (place, words) in records {
            if let Some((piece, index)) = self.slot_at(place) {
                piece.records[table].push((index, words.to_vec()));
            }
        }
    }

    fn start_of(&self, place: Origin) -> Option<Origin> {
        self.pieces
            .range(..=place)
            .next_back()
            .map(|(&start, _)| start)
            .filter(|start| start.section == place.section)
    }

    fn slot_at(&mut self, place: Origin) -> Option<(&mut Piece, usize)> {
        let start = self.start_of(place)?;
        let (piece, index) = (self.pieces.get_mut(&start)?, (place.offset - start.offset) as usize / 8);
        (index < piece.slots.len()).then_some((piece, index))
    }

    /// These functions, and all that they can call.
    fn reached_from(&self, roots: impl IntoIterator<Item = Origin>) -> BTreeSet<Origin> {
        let (mut pending, mut reached) = (Vec::from_iter(roots), BTreeSet::new());
        while let Some(place) = pending.pop() {
            if let Some(start) = self.start_of(place).filter(|&start| reached.insert(start)) {
                pending.extend(self.pieces[&start].links.values().filter_map(|link| link.target));
            }
        }
        reached
    }

    /// The functions that are still needed if `programs` need none.
    fn needed_outside<'p>(&self, programs: impl IntoIterator<Item = &'p Program>) -> BTreeSet<Origin> {
        let inside =
            self.reached_from(programs.into_iter().filter_map(|program| program.functions.first()?.origin));
        self.reached_from(self.pieces.keys().copied().filter(|start| !inside.contains(start)))
    }

    pub(super) fn data_used_outside(&self, programs: &[Program]) -> BTreeSet<Origin> {
        let links =
            self.needed_outside(programs).into_iter().flat_map(|start| self.pieces[&start].links.values());
        links.filter_map(|link| link.target).collect()
    }

    /// `maps` has the place of each map of the programs. With `drops_unused`, the functions that only their
    /// old code called are removed too.
    pub(super) fn replace(
        &mut self,
        programs: &[Program],
        maps: &[Origin],
        drops_unused: bool,
        file: &mut File<'_>,
        mut types: Option<&mut Types>,
    ) -> Result<()> {
        let mut needed = self.needed_outside(programs);
        let shared = Vec::from_iter(programs.iter().map(|program| self.needed_outside([program])));
        for (program, shared) in programs.iter().zip(shared) {
            let homes: Vec<Origin> = program
                .functions
                .iter()
                .map(|function| self.home_for(function, program, &shared, file))
                .collect::<Result<_>>()?;
            for (function, &home) in program.functions.iter().zip(&homes) {
                let (slots, links) = self.encode(program, function, &homes, maps, file)?;
                let lines = program.lines.range(function.slots.clone()).filter_map(|(slot, line)| {
                    let types = types.as_mut()?;
                    let words = [
                        types.intern(line.file.as_bytes()),
                        types.intern(line.text.as_bytes()),
                        line.line << 10 | line.column,
                    ];
                    Some((slot.index() - function.slots.start.index(), words.to_vec()))
                });
                let piece = self.pieces.entry(home).or_default();
                let signature = std::mem::take(&mut piece.records[FUNCTION_TABLE]);
                (piece.slots, piece.links, piece.records) = (slots, links, Default::default());
                (piece.records[FUNCTION_TABLE], piece.records[LINE_TABLE]) = (signature, lines.collect());
                for &(id, offset) in &piece.symbols {
                    let symbol = file.builder.symbols.get_mut(id);
                    symbol.delete |= offset != 0;
                    symbol.st_size = if symbol.st_size == 0 { 0 } else { 8 * piece.slots.len() as u64 };
                }
                needed.insert(home);
            }
        }
        for (_, piece) in self.pieces.extract_if(.., |start, _| drops_unused && !needed.contains(start)) {
            piece.symbols.iter().for_each(|&(id, _)| file.builder.symbols.get_mut(id).delete = true);
        }
        Ok(())
    }

    /// Where a rewritten function goes. It may rely on how its program calls it, so it cannot replace one
    /// that is `shared`.
    fn home_for(
        &mut self,
        function: &Function,
        program: &Program,
        shared: &BTreeSet<Origin>,
        file: &mut File<'_>,
    ) -> Result<Origin> {
        let unknown = || ObjectError::Unwritable(format!("it has no function `{}`", function.name));
        let old = function.origin.filter(|origin| self.pieces.contains_key(origin)).ok_or_else(unknown)?;
        if !shared.contains(&old) || function.slots.start.index() == 0 {
            return Ok(old);
        }
        let section = file.section(old.section)?;
        let symbol = file.builder.symbols.add();
        symbol.name = format!("{}.{}", function.name, program.name).into_bytes().into();
        (symbol.section, symbol.st_size) = (Some(section), 8);
        symbol.set_st_info(elf::STB_LOCAL, elf::STT_FUNC);
        let mut copy = Piece { symbols: vec![(symbol.id(), 0)], ..Piece::default() };
        copy.records[FUNCTION_TABLE].clone_from(&self.pieces[&old].records[FUNCTION_TABLE]);
        let home = Origin { offset: u64::MAX - self.pieces.len() as u64, ..old };
        self.pieces.insert(home, copy);
        Ok(home)
    }

    /// The function's code as a compiler would leave it, but for the offsets that [`Self::write`] fills in.
    fn encode(
        &self,
        program: &Program,
        function: &Function,
        homes: &[Origin],
        maps: &[Origin],
        file: &File<'_>,
    ) -> Result<(Vec<Fields>, BTreeMap<usize, Link>)> {
        let (mut slots, mut links) = (Vec::new(), BTreeMap::new());
        for (slot, insn) in program.code.range(function.slots.clone()) {
            let unwritable = || {
                ObjectError::Unwritable(format!("instruction {slot} of `{}` cannot be encoded", program.name))
            };
            let target = match insn {
                Insn::Call { target } | Insn::LoadFunction { target, .. } => {
                    Some(homes[program.function_index(target)])
                }
                Insn::LoadMap { map, .. } => Some(*maps.get(map.index()).ok_or_else(unwritable)?),
                Insn::LoadMapValue { map, offset, .. } => {
                    Some(displaced(*maps.get(map.index()).ok_or_else(unwritable)?, offset.into()))
                }
                Insn::Unknown { .. } => return Err(unwritable()),
                _ => None,
            };
            let is_call = matches!(insn, Insn::Call { .. });
            if let Some(target) = target {
                let is_near = is_call && homes[program.function_index(slot)].section == target.section;
                let kind = if is_call { elf::R_BPF_64_32 } else { elf::R_BPF_64_64 };
                let relocation = if is_near {
                    None
                } else {
                    Some((self.symbol_for(target, file).ok_or_else(unwritable)?, kind))
                };
                links.insert(slots.len(), Link { relocation, target: Some(target) });
            }
            let plain = match (target, insn.defines()) {
                (Some(_), Some(dst)) if !is_call => Insn::LoadImm64 { dst, value: 0 },
                _ => insn,
            };
            let (first, second) = plain.encode(slot).ok_or_else(unwritable)?;
            slots.extend([first].into_iter().chain(second).map(Fields::from_bits));
        }
        Ok((slots, links))
    }

    /// The symbol at `target`, or else the nearest before it.
    fn symbol_for(&self, target: Origin, file: &File<'_>) -> Option<SymbolId> {
        if let Some(piece) = self.pieces.get(&target) {
            let symbols = piece.symbols.iter().filter(|(_, offset)| *offset == 0).map(|&(id, _)| id);
            return symbols.max_by_key(|&id| file.builder.symbols.get(id).st_type() == elf::STT_FUNC);
        }
        let is_before = |place: Origin| place.section == target.section && place <= target;
        let before =
            file.builder.symbols.iter().filter(|symbol| file.place_of(symbol.id()).is_some_and(is_before));
        before
            .max_by_key(|symbol| (symbol.st_value, symbol.st_type() != elf::STT_SECTION))
            .map(|symbol| symbol.id())
    }

    pub(super) fn write(&self, file: &mut File<'_>, types: Option<&mut Types>) -> Result<()> {
        let (mut new_starts, mut lengths) = (BTreeMap::new(), BTreeMap::<usize, u64>::new());
        for (&start, piece) in &self.pieces {
            let length = lengths.entry(start.section).or_default();
            new_starts.insert(start, *length);
            piece
                .symbols
                .iter()
                .for_each(|&(id, offset)| file.builder.symbols.get_mut(id).st_value = *length + offset);
            *length += 8 * piece.slots.len() as u64;
        }
        for &section in &self.sections {
            let (mut bytes, mut relocations) = (Vec::new(), Vec::new());
            for piece in
                self.pieces.iter().filter(|(start, _)| start.section == section).map(|(_, piece)| piece)
            {
                for (index, mut fields) in piece.slots.iter().copied().enumerate() {
                    let here = bytes.len() as u64;
                    if let Some(&Link { relocation, target }) = piece.links.get(&index) {
                        relocations.extend(relocation.map(|(symbol, r_type)| Relocation {
                            r_offset: here,
                            symbol: Some(symbol),
                            r_type,
                            r_addend: 0,
                        }));
                        if let Some(target) = target {
                            let to = self.start_of(target).map_or(target.offset, |start| {
                                new_starts[&start].wrapping_add(target.offset - start.offset)
                            });
                            let from = relocation
                                .map_or(here, |(symbol, _)| file.builder.symbols.get(symbol).st_value);
                            let distance = to.wrapping_sub(from) as i64;
                            fields.imm =
                                if fields.opcode == OPCODE_CALL { distance / 8 - 1 } else { distance } as i32;
                        }
                    }
                    bytes.extend(fields.bits().to_le_bytes());
                }
            }
            file.fill(file.section(section)?, bytes, relocations);
        }
        types.map_or(Ok(()), |types| self.write_records(&new_starts, file, types))
    }

    /// A table is the size of a record, then for each section its name, a count and the records.
    fn write_records(
        &self,
        new_starts: &BTreeMap<Origin, u64>,
        file: &mut File<'_>,
        types: &mut Types,
    ) -> Result<()> {
        const HEADER_WORDS: usize = 8;
        let Some(ext) = file.section_named(".BTF.ext") else { return Ok(()) };
        let (mut words, mut relocations) = (vec![0; HEADER_WORDS], Vec::new());
        words[..2].copy_from_slice(&[btf::MAGIC_AND_VERSION, 4 * HEADER_WORDS as u32]);
        for (table, record_words) in RECORD_WORDS.into_iter().enumerate() {
            let start = words.len();
            for &section in &self.sections {
                let pieces = self.pieces.iter().filter(|(start, _)| start.section == section);
                let records = Vec::from_iter(pieces.flat_map(|(start, piece)| {
                    piece.records[table].iter().map(|record| (new_starts[start], record))
                }));
                if records.is_empty() {
                    continue;
                }
                let id = file.section(section)?;
                let symbol = file
                    .builder
                    .symbols
                    .iter()
                    .find(|symbol| symbol.section == Some(id) && symbol.st_type() == elf::STT_SECTION);
                words.extend((words.len() == start).then_some(4 * (record_words as u32 + 1)));
                words.extend([types.intern(&file.builder.sections.get(id).name), records.len() as u32]);
                for (function, (index, rest)) in records {
                    let r_offset = 4 * words.len() as u64;
                    relocations.extend(symbol.map(|symbol| Relocation {
                        r_offset,
                        symbol: Some(symbol.id()),
                        r_type: R_BPF_64_NODYLD32,
                        r_addend: 0,
                    }));
                    words.push(function as u32 + 8 * *index as u32);
                    words.extend(rest);
                }
            }
            let bounds = [start - HEADER_WORDS, words.len() - start].map(|count| 4 * count as u32);
            words[2 + 2 * table..][..2].copy_from_slice(&bounds);
        }
        file.fill(ext, words.into_iter().flat_map(u32::to_le_bytes).collect(), relocations);
        Ok(())
    }
}

fn displaced(place: Origin, bytes: i64) -> Origin {
    Origin { offset: place.offset.wrapping_add_signed(bytes), ..place }
}

/// Where an instruction leads from its symbol or, for a call without one, from itself.
fn aim(from: Origin, fields: Fields) -> Origin {
    let imm = i64::from(fields.imm);
    displaced(from, if fields.opcode == OPCODE_CALL { 8 * (imm + 1) } else { imm })
}
