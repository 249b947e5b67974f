//! The code of an object, as functions that can be moved, added and removed.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use object::build::Id;
use object::build::elf::{SectionId, SymbolId};
use object::elf;

use super::file::{File, relocation};
use super::maps::Symbols;
use super::{ObjectEditor, unwritable};
use crate::encoding::{Fields, OPCODE_CALL, PSEUDO_CALL};
use crate::object::btf::{self, Builder, TypeId};
use crate::object::btf_ext::Tables;
use crate::object::{Result, damaged};
use crate::{Function, Insn, Linkage, Origin, Program, ProgramKind, Slot, SourceLine};

const CODE: u32 = elf::SHF_ALLOC | elf::SHF_EXECINSTR;
/// The words of a record of functions, lines and CO-RE relocations, after the instruction's offset.
const RECORD_WORDS: [usize; 3] = [1, 3, 3];
const FUNCTION_TABLE: usize = 0;
const LINE_TABLE: usize = 1;

/// A function's position among those of the input, and then how many were put in that position before.
type PieceId = (usize, usize);

/// What one instruction refers to.
#[derive(Clone)]
enum Link {
    Function(PieceId),
    /// A map by its name, and for global data an offset.
    Map(String, u32),
    /// Anything else, such as an `extern`: the symbol and the type of its relocation.
    Other(SymbolId, u32),
}

/// A function. Its tables are by the index of a slot.
struct Piece {
    section: SectionId,
    slots: Vec<Fields>,
    links: BTreeMap<usize, Link>,
    records: [Vec<(usize, Vec<u32>)>; 3],
    symbol: Option<SymbolId>,
    /// Its other symbols, each with its offset.
    labels: Vec<(SymbolId, u64)>,
}

impl Piece {
    fn new(section: SectionId, slots: Vec<Fields>) -> Self {
        Self {
            section,
            slots,
            links: BTreeMap::new(),
            records: Default::default(),
            symbol: None,
            labels: Vec::new(),
        }
    }

    fn type_id(&self) -> Option<TypeId> {
        self.records[FUNCTION_TABLE].first().map(|(_, words)| TypeId(words[0]))
    }
}

pub(super) struct Functions {
    pieces: BTreeMap<PieceId, Piece>,
    /// Where each function of the input starts, in order.
    starts: Vec<Origin>,
    /// The position of each program that has been removed.
    vacant: HashMap<String, usize>,
    /// The sections of code.
    sections: Vec<SectionId>,
    /// Whether functions have types and source lines.
    has_records: bool,
    /// How many functions have been added.
    added: usize,
}

impl Functions {
    pub(super) fn read(editor: &ObjectEditor<'_>, file: &File<'_>) -> Result<Self> {
        let has_code = |&index: &usize| {
            editor.elf.sections[index].is_code && !editor.elf.sections[index].data.is_empty()
        };
        let sections = BTreeSet::from_iter((0..editor.elf.sections.len()).filter(has_code));
        let symbols = editor.elf.defined_symbols().filter(|(symbol, _)| symbol.is_function());
        let starts =
            symbols.map(|(symbol, _)| symbol.place()).filter(|start| sections.contains(&start.section));
        let starts =
            BTreeSet::from_iter(starts.chain(sections.iter().map(|&section| Origin { section, offset: 0 })));
        let ext = editor.btf.as_ref().zip(editor.elf.section_named(".BTF.ext"));
        let mut functions = Self {
            pieces: BTreeMap::new(),
            starts: Vec::from_iter(starts),
            vacant: HashMap::new(),
            sections: sections.iter().map(|&index| file.section(index)).collect::<Result<_>>()?,
            has_records: ext.is_some(),
            added: 0,
        };
        functions.cut(editor, file)?;
        functions.read_links(editor, file, &sections)?;
        functions.read_symbols(file);
        if let Some((btf, section)) = ext {
            let tables = Tables::new(section.data, btf, &editor.elf);
            functions.attach(0, tables.records::<1>(2)?);
            functions.attach(1, tables.records::<3>(4)?);
            functions.attach(2, tables.records::<3>(6)?);
        }
        Ok(functions)
    }

    /// Cuts each section where a function starts.
    fn cut(&mut self, editor: &ObjectEditor<'_>, file: &File<'_>) -> Result<()> {
        for (position, start) in self.starts.iter().enumerate() {
            let data = editor.elf.sections[start.section].data;
            let next = self.starts.get(position + 1).filter(|next| next.section == start.section);
            let bytes = data.get(start.offset as usize..next.map_or(data.len(), |next| next.offset as usize));
            let Some((slots, [])) = bytes.map(<[u8]>::as_chunks) else {
                return Err(damaged("a function does not fit its section"));
            };
            let slots = slots.iter().map(|&bytes| Fields::from_bits(u64::from_le_bytes(bytes)));
            self.pieces.insert((position, 0), Piece::new(file.section(start.section)?, slots.collect()));
        }
        Ok(())
    }

    fn read_links(
        &mut self,
        editor: &ObjectEditor<'_>,
        file: &File<'_>,
        sections: &BTreeSet<usize>,
    ) -> Result<()> {
        let mut relocations = BTreeMap::new();
        for &section in sections {
            for entry in file.relocations(file.section(section)?) {
                let symbol = entry.symbol.ok_or_else(|| damaged("a relocation has no symbol"))?;
                relocations.insert(Origin { section, offset: entry.r_offset }, (symbol, entry.r_type));
            }
        }
        let link_to = |target: Origin| {
            let name = |map: &crate::MapId| editor.maps.defs[map.index()].name.clone();
            let function =
                self.starts.binary_search(&target).ok().map(|position| Link::Function((position, 0)));
            let map = editor.maps.declared_at.get(&target).map(|map| Link::Map(name(map), 0));
            let data = editor.maps.data_in_section.get(&target.section);
            function.or(map).or(data.map(|map| Link::Map(name(map), target.offset as u32)))
        };
        for (&(position, _), piece) in &mut self.pieces {
            for (index, &fields) in piece.slots.iter().enumerate() {
                let place = displaced(self.starts[position], 8 * index as i64);
                let link = match relocations.get(&place) {
                    Some(&(symbol, r_type)) => match file.place_of(symbol) {
                        Some(from) if sections.contains(&from.section) => link_to(aim(from, fields)),
                        from => from
                            .and_then(|from| link_to(aim(from, fields)))
                            .or(Some(Link::Other(symbol, r_type))),
                    },
                    None if is_call(fields) => link_to(aim(place, fields)),
                    None => continue,
                };
                piece
                    .links
                    .insert(index, link.ok_or_else(|| damaged("an instruction refers to no function"))?);
            }
        }
        Ok(())
    }

    fn read_symbols(&mut self, file: &File<'_>) {
        for symbol in file.builder.symbols.iter().filter(|symbol| symbol.st_type() != elf::STT_SECTION) {
            let Some((piece, offset)) = file.place_of(symbol.id()).and_then(|place| self.piece_at(place))
            else {
                continue;
            };
            let is_function = symbol.st_type() == elf::STT_FUNC || symbol.st_bind() != elf::STB_LOCAL;
            if offset == 0 && is_function && piece.symbol.is_none() {
                piece.symbol = Some(symbol.id());
            } else {
                piece.labels.push((symbol.id(), offset));
            }
        }
    }

    fn attach<const N: usize>(&mut self, table: usize, records: Vec<(Origin, [u32; N])>) {
        for (place, words) in records {
            if let Some((piece, offset)) =
                self.piece_at(place).filter(|(piece, offset)| *offset < 8 * piece.slots.len() as u64)
            {
                piece.records[table].push((offset as usize / 8, words.to_vec()));
            }
        }
    }

    /// The function of the input that `place` is in, and the offset within it.
    fn piece_at(&mut self, place: Origin) -> Option<(&mut Piece, u64)> {
        let position = self.starts.partition_point(|&start| start <= place).checked_sub(1)?;
        let start = Some(self.starts[position]).filter(|start| start.section == place.section)?;
        Some((self.pieces.get_mut(&(position, 0))?, place.offset - start.offset))
    }

    /// These functions, and all that they can call.
    fn reached_from(&self, roots: impl IntoIterator<Item = PieceId>) -> BTreeSet<PieceId> {
        let (mut pending, mut reached) = (Vec::from_iter(roots), BTreeSet::new());
        while let Some(id) = pending.pop() {
            if reached.insert(id) {
                let links = self.pieces[&id].links.values();
                pending.extend(
                    links.filter_map(|link| if let Link::Function(id) = link { Some(*id) } else { None }),
                );
            }
        }
        reached
    }

    pub(super) fn used_maps(&self) -> BTreeSet<&str> {
        let links = self.pieces.values().flat_map(|piece| piece.links.values());
        links.filter_map(|link| if let Link::Map(name, _) = link { Some(&**name) } else { None }).collect()
    }

    /// Removes these programs, and the functions that only they call.
    pub(super) fn remove<'n>(
        &mut self,
        programs: impl Iterator<Item = &'n str>,
        file: &mut File<'_>,
        types: &mut Builder,
    ) {
        let programs = BTreeSet::from_iter(programs);
        for (&(position, _), piece) in &self.pieces {
            let symbol = piece
                .symbol
                .map(|id| file.builder.symbols.get(id))
                .filter(|symbol| symbol.st_bind() != elf::STB_LOCAL);
            let name = symbol.map(|symbol| String::from_utf8_lossy(&symbol.name));
            self.vacant.extend(
                name.filter(|name| programs.contains(&**name)).map(|name| (name.into_owned(), position)),
            );
        }
        let inside = self.reached_from(self.vacant.values().map(|&position| (position, 0)));
        let needed = self.reached_from(self.pieces.keys().copied().filter(|id| !inside.contains(id)));
        for (_, piece) in self.pieces.extract_if(.., |id, _| !needed.contains(id)) {
            let symbols = piece.labels.iter().map(|&(id, _)| id).chain(piece.symbol);
            symbols.for_each(|id| file.builder.symbols.get_mut(id).delete = true);
            piece.type_id().into_iter().for_each(|id| types.erase(id));
        }
    }

    /// Adds a program with functions of its own, since each may rely on how this program calls it.
    pub(super) fn add(&mut self, program: &Program, file: &mut File<'_>, types: &mut Builder) -> Result<()> {
        if let Some(unresolved) = program.unresolved.first() {
            return Err(unwritable(format!("`{}` has {unresolved}", program.name)));
        }
        if file.symbol_named(&program.name).is_some() {
            return Err(unwritable(format!("the name `{}` is taken", program.name)));
        }
        // A program that was made from another stands where that one did.
        let origin =
            program.functions.first().and_then(|entry| self.starts.binary_search(&entry.origin?).ok());
        let position = self.vacant.get(&program.name).copied().or(origin).unwrap_or(usize::MAX);
        let first = self.added + 1;
        self.added += program.functions.len();
        let id_of = |index| (if index == 0 { position } else { usize::MAX }, first + index);

        for (index, function) in program.functions.iter().enumerate() {
            let (section, name) = match (index, &*program.section, program.kind) {
                (0, "", ProgramKind::Xdp) => ("xdp", program.name.clone()),
                (0, "", ProgramKind::Tc) => ("tc", program.name.clone()),
                (0, section, _) => (section, program.name.clone()),
                _ => (".text", free_name(function, program, file)),
            };
            let section = file.section_for(section, CODE);
            if !self.sections.contains(&section) {
                self.sections.push(section);
            }
            let mut piece = encode(program, function, section, id_of, file)?;
            let is_global = index == 0 || function.linkage != Linkage::Static;
            let binding = if is_global { elf::STB_GLOBAL } else { elf::STB_LOCAL };
            piece.symbol = Some(file.add_symbol(&name, section, binding, elf::STT_FUNC));
            if self.has_records {
                let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
                let id = match index {
                    0 => types.entry_function(&name, program.kind),
                    _ => types.function(&name, &function.linkage, program.kind),
                };
                piece.records[FUNCTION_TABLE] = vec![(0, vec![id.0])];
                piece.records[LINE_TABLE] = line_records(program, function, types);
            }
            self.pieces.insert(id_of(index), piece);
        }
        Ok(())
    }

    pub(super) fn write(&self, maps: &Symbols, file: &mut File<'_>, types: &mut Builder) -> Result<()> {
        let (mut starts, mut lengths) = (HashMap::new(), HashMap::<usize, u64>::new());
        for (&id, piece) in &self.pieces {
            let (length, size) =
                (lengths.entry(piece.section.index()).or_default(), 8 * piece.slots.len() as u64);
            starts.insert(id, *length);
            for (id, offset) in piece.labels.iter().copied().chain(piece.symbol.map(|id| (id, 0))) {
                file.builder.symbols.get_mut(id).st_value = *length + offset;
            }
            piece.symbol.into_iter().for_each(|id| file.builder.symbols.get_mut(id).st_size = size);
            *length += size;
        }
        for &section in &self.sections {
            if lengths.contains_key(&section.index()) {
                self.link(section, &starts, maps, file)?;
            } else {
                file.remove(section);
            }
        }
        self.remove_unused_externs(file, types);
        if let Some(section) = file.section_named(".BTF.ext").filter(|_| self.has_records) {
            let records = self.records(&starts, file, types);
            file.fill(section, records, Vec::new());
        }
        Ok(())
    }

    fn in_section(&self, section: SectionId) -> impl Iterator<Item = (&PieceId, &Piece)> {
        self.pieces.iter().filter(move |(_, piece)| piece.section == section)
    }

    /// Writes the code of a section, with its references as clang leaves them.
    fn link(
        &self,
        section: SectionId,
        starts: &HashMap<PieceId, u64>,
        maps: &Symbols,
        file: &mut File<'_>,
    ) -> Result<()> {
        let (mut bytes, mut relocations) = (Vec::new(), Vec::new());
        for (_, piece) in self.in_section(section) {
            for (index, mut fields) in piece.slots.iter().copied().enumerate() {
                let r_type = if is_call(fields) { elf::R_BPF_64_32 } else { elf::R_BPF_64_64 };
                let symbol = match piece.links.get(&index) {
                    None => None,
                    Some(&Link::Other(symbol, r_type)) => Some((symbol, r_type)),
                    Some(Link::Map(name, offset)) => {
                        fields.imm = *offset as i32;
                        Some((
                            *maps.get(name).ok_or_else(|| unwritable(format!("it has no map `{name}`")))?,
                            r_type,
                        ))
                    }
                    Some(Link::Function(id)) => {
                        let (callee, start) = (&self.pieces[id], starts[id] as i64);
                        let global = callee
                            .symbol
                            .filter(|&id| file.builder.symbols.get(id).st_bind() == elf::STB_GLOBAL);
                        let (symbol, distance) = match global {
                            Some(symbol) => (Some(symbol), 0),
                            None if is_call(fields) && callee.section == section => {
                                (None, start - bytes.len() as i64)
                            }
                            None => (Some(file.section_symbol(callee.section)), start),
                        };
                        fields.imm = if is_call(fields) { distance / 8 - 1 } else { distance } as i32;
                        symbol.map(|symbol| (symbol, r_type))
                    }
                };
                relocations.extend(symbol.map(|(symbol, r_type)| relocation(bytes.len(), symbol, r_type)));
                bytes.extend(fields.bits().to_le_bytes());
            }
        }
        file.fill(section, bytes, relocations);
        Ok(())
    }

    /// A loader looks for every kernel function that is declared, and some loaders know of none.
    fn remove_unused_externs(&self, file: &mut File<'_>, types: &mut Builder) {
        let links = self.pieces.values().flat_map(|piece| piece.links.values());
        let used = Vec::from_iter(
            links.filter_map(|link| if let Link::Other(id, _) = link { Some(*id) } else { None }),
        );
        for symbol in file.builder.symbols.iter_mut().filter(|symbol| symbol.section.is_none()) {
            let name = String::from_utf8_lossy(&symbol.name).into_owned();
            if crate::Helper::from_name(&name).is_some() && !used.contains(&symbol.id()) {
                symbol.delete = true;
                types.erase_in(".ksyms", |declared| declared == name);
            }
        }
    }

    /// `.BTF.ext`. A table is the size of a record, then for each section its name, a count and the records.
    fn records(&self, starts: &HashMap<PieceId, u64>, file: &File<'_>, types: &mut Builder) -> Vec<u8> {
        const HEADER_WORDS: usize = 8;
        let mut words = vec![0; HEADER_WORDS];
        words[..2].copy_from_slice(&[btf::MAGIC_AND_VERSION, 4 * HEADER_WORDS as u32]);
        for (table, record_words) in RECORD_WORDS.into_iter().enumerate() {
            let start = words.len();
            for &section in &self.sections {
                let records = Vec::from_iter(self.in_section(section).flat_map(|(id, piece)| {
                    piece.records[table]
                        .iter()
                        .map(|(index, rest)| (starts[id] as u32 + 8 * *index as u32, rest))
                }));
                if records.is_empty() {
                    continue;
                }
                words.extend((words.len() == start).then_some(4 * (record_words as u32 + 1)));
                words.extend([types.intern(&file.name_of(section)), records.len() as u32]);
                for (offset, rest) in records {
                    words.push(offset);
                    words.extend(rest);
                }
            }
            let bounds = [start - HEADER_WORDS, words.len() - start].map(|count| 4 * count as u32);
            words[2 + 2 * table..][..2].copy_from_slice(&bounds);
        }
        words.into_iter().flat_map(u32::to_le_bytes).collect()
    }
}

/// The function's own name if no other symbol has it, or else one that also names its program.
fn free_name(function: &Function, program: &Program, file: &File<'_>) -> String {
    let qualified = format!("{}_{}", function.name, program.name);
    let numbered = (2..).map(|number| format!("{qualified}_{number}"));
    let mut names = [function.name.clone(), qualified.clone()].into_iter().chain(numbered);
    names.find(|name| file.symbol_named(name).is_none()).expect("there are more names than symbols")
}

/// The function's code as a compiler would leave it, but for what linking fills in.
fn encode(
    program: &Program,
    function: &Function,
    section: SectionId,
    id_of: impl Fn(usize) -> PieceId,
    file: &File<'_>,
) -> Result<Piece> {
    let mut piece = Piece::new(section, Vec::new());
    for (slot, insn) in program.code.range(function.slots.clone()) {
        let cannot = || unwritable(format!("instruction {slot} of `{}` cannot be encoded", program.name));
        let map =
            |map: crate::MapId, offset| Some(Link::Map(program.maps.get(map.index())?.name.clone(), offset));
        let function = |target| Some(Link::Function(id_of(program.function_index(target))));
        let (wide, call) = (|dst| Insn::LoadImm64 { dst, value: 0 }, Insn::Call { target: slot });
        let (plain, link) = match insn {
            Insn::Call { target } => (call, Some(function(target))),
            Insn::CallHelper { helper } if helper.is_kernel_function() => (
                call,
                Some(file.symbol_named(&helper.to_string()).map(|id| Link::Other(id, elf::R_BPF_64_32))),
            ),
            Insn::LoadFunction { dst, target } => (wide(dst), Some(function(target))),
            Insn::LoadMap { dst, map: id } => (wide(dst), Some(map(id, 0))),
            Insn::LoadMapValue { dst, map: id, offset } => (wide(dst), Some(map(id, offset))),
            Insn::Unknown { .. } => return Err(cannot()),
            _ => (insn, None),
        };
        if let Some(link) = link {
            piece.links.insert(piece.slots.len(), link.ok_or_else(cannot)?);
        }
        let (first, second) = plain.encode(slot).ok_or_else(cannot)?;
        piece.slots.extend([first].into_iter().chain(second).map(Fields::from_bits));
    }
    Ok(piece)
}

/// The kernel wants a line at the start of every function, and none within an instruction.
fn line_records(program: &Program, function: &Function, types: &mut Builder) -> Vec<(usize, Vec<u32>)> {
    let start = function.slots.start;
    let lines =
        program.lines.range(function.slots.clone()).filter(|(slot, _)| program.code.get(**slot).is_some());
    let mut lines: BTreeMap<Slot, &SourceLine> = lines.map(|(&slot, line)| (slot, line)).collect();
    let blank = SourceLine { file: "".into(), line: 0, column: 0, text: "".into() };
    let first = lines.values().next().copied().unwrap_or(&blank);
    lines.insert(start, first);
    let record = |(slot, line): (Slot, &SourceLine)| {
        let words = [types.intern(&line.file), types.intern(&line.text), line.line << 10 | line.column];
        (slot.index() - start.index(), words.to_vec())
    };
    lines.into_iter().map(record).collect()
}

fn is_call(fields: Fields) -> bool {
    fields.opcode == OPCODE_CALL && fields.src == PSEUDO_CALL
}

fn displaced(place: Origin, bytes: i64) -> Origin {
    Origin { offset: place.offset.wrapping_add_signed(bytes), ..place }
}

/// Where an instruction leads from its symbol or, for a call without one, from itself.
fn aim(from: Origin, fields: Fields) -> Origin {
    let imm = i64::from(fields.imm);
    displaced(from, if fields.opcode == OPCODE_CALL { 8 * (imm + 1) } else { imm })
}
