//! Writing an object in which some programs and maps have been replaced.
//!
//! Each code section is cut into functions, which carry their relocations and their records of `.BTF.ext`
//! with them. A replaced function takes the place of the old one, or goes to the end of its section if
//! other code still needs the old one. DWARF and LLVM's table of significant addresses would describe code
//! that is gone, so they are left out; no loader reads them.

mod functions;
mod types;

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use object::build::Id;
use object::build::elf::{Builder, Relocation, Section, SectionData, SectionId, Symbol, SymbolId};
use object::read::elf::{FileHeader, SectionHeader};
use object::{LittleEndian as LE, elf};

use self::functions::Functions;
use self::types::Types;
use super::btf::{Btf, Member, TypeId};
use super::elf::Elf;
use super::maps::MapTable;
use super::{Object, ObjectError, Result, damaged};
use crate::{MapDef, MapId, Origin, Program};

const SHT_LLVM_ADDRSIG: u32 = 0x6fff_4c03;
/// Where the type and the flags are in a `struct bpf_map_def`.
const LEGACY_FIELDS: [usize; 2] = [0, 16];
/// Types that contain one another could describe any number of members.
const MAX_MEMBERS: usize = 4096;
const MAX_NESTING: u32 = 4;

/// A variable in a section of global data, or a member of one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Variable {
    /// Its symbol, followed by `.member` for a member.
    pub name: String,
    /// Its section.
    pub map: MapId,
    /// Its bytes within the section.
    pub bytes: Range<usize>,
}

/// An object that is about to be written again.
pub struct ObjectEditor<'a> {
    bytes: &'a [u8],
    elf: Elf<'a>,
    btf: Option<Btf<'a>>,
    maps: MapTable,
}

impl From<object::build::Error> for ObjectError {
    fn from(error: object::build::Error) -> Self {
        Self::Unwritable(error.to_string())
    }
}

impl<'a> ObjectEditor<'a> {
    /// Takes an object that [`Object::parse`] accepts.
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        super::check_limit(bytes.len(), Object::MAX_BYTES, "bytes")?;
        let elf = Elf::parse(bytes)?;
        let btf = elf.section_named(".BTF").map(|section| Btf::parse(section.data)).transpose()?;
        let maps = MapTable::read(&elf, btf.as_ref())?;
        Ok(Self { bytes, elf, btf, maps })
    }

    /// The variables of global data, each followed by its members if it is a struct.
    pub fn variables(&self) -> Result<Vec<Variable>> {
        let (mut variables, mut types) = (Vec::new(), HashMap::new());
        for (symbol, home) in self.elf.defined_symbols() {
            let Origin { section, offset } = symbol.place();
            let Some(&map) = self.maps.data_in_section.get(&section) else { continue };
            let bytes = offset as usize..offset.saturating_add(symbol.size()) as usize;
            let variable = Variable { name: self.elf.symbol_name(symbol)?.into_owned(), map, bytes };
            variables.push(variable.clone());
            let Some(btf) = &self.btf else { continue };
            let in_section = match types.entry(section) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(unknown) => unknown.insert(btf.variables_in(&home.name)?),
            };
            if let Some(&id) = in_section.get(&*variable.name) {
                add_members(btf, &variable, id, MAX_NESTING, &mut variables)?;
            }
        }
        Ok(variables)
    }

    /// The maps that code other than these programs of the object refers to.
    pub fn maps_used_outside(&self, programs: &[Program]) -> Result<BTreeSet<MapId>> {
        let bytes = readable_copy(self.bytes)?;
        let file = File::read(&bytes)?;
        let functions = Functions::read(self, &file)?;
        let places = functions.data_used_outside(programs).into_iter();
        Ok(places
            .filter_map(|place| {
                self.maps.declared_at.get(&place).or(self.maps.data_in_section.get(&place.section)).copied()
            })
            .collect())
    }

    /// The object with each of `programs` in place of the one that its functions came from.
    ///
    /// `maps`, which the programs refer to, are the object's own in their order. Some may be left out if
    /// nothing uses them, and the others may have a new type and new flags.
    pub fn write(&self, programs: &[Program], maps: &[MapDef]) -> Result<Vec<u8>> {
        let bytes = readable_copy(self.bytes)?;
        let mut file = File::read(&bytes)?;
        let mut types =
            self.elf.section_named(".BTF").map(|section| Types::read(section.data)).transpose()?;
        let mut functions = Functions::read(self, &file)?;

        let mut places = Vec::new();
        let mut kept = maps.iter().peekable();
        let declared = self.maps.declared_at.iter().map(|(&place, &id)| (place, id));
        let data =
            self.maps.data_in_section.iter().map(|(&section, &id)| (Origin { section, offset: 0 }, id));
        for (place, id) in declared.chain(data) {
            let old = &self.maps.defs[id.index()];
            match kept.next_if(|new| new.name == old.name) {
                Some(new) => {
                    places.push(place);
                    file.change_map(place, old, new, types.as_mut())?;
                }
                None => file.remove_map(place, old, types.as_mut())?,
            }
        }
        if let Some(stranger) = kept.next() {
            return Err(ObjectError::Unwritable(format!("it has no map `{}`", stranger.name)));
        }

        functions.replace(programs, &places, maps.len() < self.maps.defs.len(), &mut file, types.as_mut())?;
        functions.write(&mut file, types.as_mut())?;
        if let Some(types) = types {
            types.write(&mut file);
        }
        file.finish()
    }
}

fn add_members(
    btf: &Btf<'_>,
    whole: &Variable,
    id: TypeId,
    depth: u32,
    found: &mut Vec<Variable>,
) -> Result<()> {
    for member in btf.members(id)? {
        let Member { name, id, bit_offset, bit_field } = member?;
        let offset = bit_offset / 8;
        if depth == 0 || found.len() >= MAX_MEMBERS {
            break;
        }
        let Some(size) = btf.size_of(id)?.filter(|_| bit_field.is_none() && !name.is_empty()) else {
            continue;
        };
        let start = whole.bytes.start.saturating_add(offset as usize);
        let bytes = start..start.saturating_add(size as usize);
        let part = Variable { name: format!("{}.{name}", whole.name), map: whole.map, bytes };
        found.push(part.clone());
        add_members(btf, &part, id, depth - 1, found)?;
    }
    Ok(())
}

/// The object with the one type of section that `object` cannot read turned into debugging data.
fn readable_copy(bytes: &[u8]) -> Result<Vec<u8>> {
    let header = elf::FileHeader64::<LE>::parse(bytes)?;
    if header.e_phnum(LE) != 0 {
        return Err(ObjectError::Unwritable("it has segments, as only an executable should".to_owned()));
    }
    let (mut copy, mut length) = (bytes.to_vec(), 0usize);
    for (index, section) in header.section_headers(LE, bytes)?.iter().enumerate() {
        let alignment = section.sh_addralign(LE);
        if alignment != 0 && !alignment.is_power_of_two() {
            return Err(damaged(format!("section {index} has an alignment of {alignment}")));
        }
        // Sections may overlap in the input, but each gets its own bytes and padding in the output.
        length = length.saturating_add(section.data(LE, bytes)?.len()).saturating_add(alignment as usize);
        super::check_limit(length, Object::MAX_BYTES, "bytes")?;
        if section.sh_type(LE) == SHT_LLVM_ADDRSIG {
            let at = header.e_shoff(LE) as usize + index * size_of_val(section) + 4;
            copy[at..at + 4].copy_from_slice(&elf::SHT_PROGBITS.to_le_bytes());
        }
    }
    Ok(copy)
}

fn old_index(section: SectionId) -> usize {
    section.index() + 1
}

/// The ELF file being built, which still knows its sections by their old indices.
struct File<'a> {
    builder: Builder<'a>,
    /// From index 1.
    sections: Vec<SectionId>,
    /// Where maps were removed from a legacy section, in ascending order.
    gaps: Vec<(SectionId, Range<u64>)>,
}

impl<'a> File<'a> {
    fn read(bytes: &'a [u8]) -> Result<Self> {
        let builder = Builder::read64(bytes)?;
        let sections = Vec::from_iter(builder.sections.iter().map(|section| section.id()));
        Ok(Self { builder, sections, gaps: Vec::new() })
    }

    fn section(&self, index: usize) -> Result<SectionId> {
        self.sections.get(index.wrapping_sub(1)).copied().ok_or_else(|| damaged("a section is missing"))
    }

    fn section_named(&self, name: &str) -> Option<SectionId> {
        self.builder
            .sections
            .iter()
            .find(|section| &*section.name == name.as_bytes())
            .map(|section| section.id())
    }

    /// Where a symbol pointed in the input, unless it is undefined.
    fn place_of(&self, symbol: SymbolId) -> Option<Origin> {
        let symbol = self.builder.symbols.get(symbol);
        Some(Origin { section: old_index(symbol.section?), offset: symbol.st_value })
    }

    fn relocations(&self, target: SectionId) -> impl Iterator<Item = &Relocation> {
        let applies = move |table: &&Section<'_>| {
            table.sh_info_section == Some(target) || table.sh_info as usize == old_index(target)
        };
        let tables = self.builder.sections.iter().filter(applies);
        tables.flat_map(
            |table| if let SectionData::Relocation(entries) = &table.data { &entries[..] } else { &[] },
        )
    }

    /// Replaces the bytes and the relocations of a section.
    fn fill(&mut self, target: SectionId, bytes: Vec<u8>, relocations: Vec<Relocation>) {
        let index = old_index(target);
        let sections = &mut self.builder.sections;
        let old_tables = sections
            .iter_mut()
            .filter(|table| table.sh_type == elf::SHT_REL && table.sh_info as usize == index);
        old_tables.for_each(|table| table.delete = true);
        let section = sections.get_mut(target);
        section.data = SectionData::Data(bytes.into());
        if relocations.is_empty() {
            return;
        }
        let name = [b".rel", &*section.name].concat();
        let symbols =
            sections.iter().find(|section| section.sh_type == elf::SHT_SYMTAB).map(|section| section.id());
        let table = sections.add();
        (table.name, table.sh_type, table.sh_flags) = (name.into(), elf::SHT_REL, elf::SHF_INFO_LINK.into());
        (table.sh_link_section, table.sh_info_section, table.sh_addralign) = (symbols, Some(target), 8);
        table.sh_entsize = size_of::<elf::Rel64<LE>>() as u64;
        table.data = SectionData::Relocation(relocations);
    }

    fn change_map(
        &mut self,
        place: Origin,
        old: &MapDef,
        new: &MapDef,
        types: Option<&mut Types>,
    ) -> Result<()> {
        let fields = [("type", old.kind.0, new.kind.0), ("map_flags", old.flags, new.flags)];
        let mut changed = fields.into_iter().zip(LEGACY_FIELDS).filter(|((_, old, new), _)| old != new);
        let section = self.builder.sections.get_mut(self.section(place.section)?);
        let cannot =
            || ObjectError::Unwritable(format!("the definition of map `{}` cannot be changed", old.name));
        match (&*section.name, types, &mut section.data) {
            (b".maps", Some(types), _) => changed.try_for_each(|((member, _, value), _)| {
                types.set_map_member(&old.name, member, value).ok_or_else(cannot)
            }),
            (.., data) => changed.try_for_each(|((.., value), at)| {
                let SectionData::Data(bytes) = data else { return Err(cannot()) };
                let at = place.offset as usize + at;
                bytes.to_mut().get_mut(at..at + 4).ok_or_else(cannot)?.copy_from_slice(&value.to_le_bytes());
                Ok(())
            }),
        }
    }

    fn remove_map(&mut self, place: Origin, def: &MapDef, types: Option<&mut Types>) -> Result<()> {
        let id = self.section(place.section)?;
        let name = String::from_utf8_lossy(&self.builder.sections.get(id).name).into_owned();
        let is_member =
            |symbol: &Symbol<'_>| symbol.section == Some(id) && symbol.st_type() != elf::STT_SECTION;
        let mut size = 0;
        for symbol in self
            .builder
            .symbols
            .iter_mut()
            .filter(|symbol| is_member(symbol) && symbol.st_value == place.offset)
        {
            (symbol.delete, size) = (true, symbol.st_size);
        }
        let is_empty = def.is_global_data() || !self.builder.symbols.iter().any(is_member);
        if let Some(types) = types {
            types.remove_variables(&name, (!is_empty).then_some(&def.name));
        }
        if is_empty {
            self.fill(id, Vec::new(), Vec::new());
            self.builder.sections.get_mut(id).delete = true;
        } else if name != ".maps" {
            self.gaps.push((id, place.offset..place.offset.saturating_add(size)));
        } else {
            // Its initial programs or maps go with it.
            let (bytes, section) = (place.offset..place.offset.saturating_add(size), place.section);
            for table in self.builder.sections.iter_mut().filter(|table| table.sh_info as usize == section) {
                if let SectionData::Relocation(entries) = &mut table.data {
                    entries.retain(|entry| !bytes.contains(&entry.r_offset));
                }
            }
        }
        Ok(())
    }

    /// Loaders find the maps of a legacy section by dividing its size by their number, so it can have no gap.
    fn close_gap(&mut self, id: SectionId, gap: Range<u64>) -> Result<()> {
        let is_section = |symbol: SymbolId| {
            let symbol = self.builder.symbols.get(symbol);
            symbol.section == Some(id) && symbol.st_type() == elf::STT_SECTION
        };
        let code = self
            .builder
            .sections
            .iter()
            .filter(|section| section.sh_flags & u64::from(elf::SHF_EXECINSTR) != 0);
        let has_fixed_offsets = code
            .flat_map(|section| self.relocations(section.id()))
            .any(|entry| entry.symbol.is_some_and(is_section));
        let section = self.builder.sections.get_mut(id);
        match &mut section.data {
            _ if section.delete => return Ok(()),
            SectionData::Data(bytes)
                if !has_fixed_offsets && !gap.is_empty() && gap.end <= bytes.len() as u64 =>
            {
                bytes.to_mut().drain(gap.start as usize..gap.end as usize);
            }
            _ => {
                let name = String::from_utf8_lossy(&section.name);
                let message =
                    format!("an unused map cannot be taken out of `{name}`; delete it from the source");
                return Err(ObjectError::Unwritable(message));
            }
        }
        let later = |symbol: &&mut Symbol<'_>| symbol.section == Some(id) && symbol.st_value >= gap.end;
        self.builder
            .symbols
            .iter_mut()
            .filter(later)
            .for_each(|symbol| symbol.st_value -= gap.end - gap.start);
        Ok(())
    }

    fn finish(mut self) -> Result<Vec<u8>> {
        while let Some((section, gap)) = self.gaps.pop() {
            self.close_gap(section, gap)?;
        }
        let sections = &mut self.builder.sections;
        for section in sections.iter_mut() {
            let stale = [&b".debug_"[..], b".rel.debug_", b".eh_frame", b".rel.eh_frame", b".llvm_addrsig"];
            section.delete |= stale.iter().any(|prefix| section.name.starts_with(prefix));
        }
        // LLVM keeps the names of sections and of symbols in one table, which `object` writes as two.
        if !sections.iter().any(|section| matches!(section.data, SectionData::SectionString)) {
            let names = sections.add();
            (names.name, names.sh_type, names.data) =
                (".shstrtab".into(), elf::SHT_STRTAB, SectionData::SectionString);
        }
        let mut bytes = Vec::new();
        self.builder.write(&mut bytes)?;
        Ok(bytes)
    }
}
