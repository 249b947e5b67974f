//! Writing an object in which some programs and maps have been replaced.
//!
//! Each code section is cut into functions, which carry their relocations and their records of `.BTF.ext`
//! with them. A replaced function takes the place of the old one, or goes to the end of its section if
//! other code still needs the old one. DWARF and LLVM's table of significant addresses would describe code
//! that is gone, so they are left out; no loader reads them.

mod functions;
mod types;

use std::collections::BTreeSet;

use object::build::Id;
use object::build::elf::{Builder, Relocation, SectionData, SectionId, Symbol, SymbolId};
use object::read::elf::{FileHeader, SectionHeader};
use object::{LittleEndian as LE, elf};

use self::functions::Functions;
use self::types::Types;
use super::btf::Btf;
use super::elf::Elf;
use super::maps::MapTable;
use super::{Object, ObjectError, Result, damaged};
use crate::{MapDef, MapId, Origin, Program};

const SHT_LLVM_ADDRSIG: u32 = 0x6fff_4c03;
/// Where the type and the flags are in a `struct bpf_map_def`.
const LEGACY_FIELDS: [usize; 2] = [0, 16];

/// A variable in a section of global data.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Variable {
    /// Its symbol.
    pub name: String,
    /// Its section.
    pub map: MapId,
    /// Its bytes within the section.
    pub bytes: std::ops::Range<usize>,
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

    /// The variables of global data.
    pub fn variables(&self) -> Result<Vec<Variable>> {
        let mut variables = Vec::new();
        for (symbol, _) in self.elf.defined_symbols() {
            let Origin { section, offset } = symbol.place();
            if let Some(&map) = self.maps.data_in_section.get(&section) {
                let bytes = offset as usize..offset.saturating_add(symbol.size()) as usize;
                variables.push(Variable { name: self.elf.symbol_name(symbol)?.into_owned(), map, bytes });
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

/// The object with the one type of section that `object` cannot read turned into debugging data.
fn readable_copy(bytes: &[u8]) -> Result<Vec<u8>> {
    let header = elf::FileHeader64::<LE>::parse(bytes)?;
    let mut copy = bytes.to_vec();
    for (index, section) in header.section_headers(LE, bytes)?.iter().enumerate() {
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
}

impl<'a> File<'a> {
    fn read(bytes: &'a [u8]) -> Result<Self> {
        let builder = Builder::read64(bytes)?;
        let sections = Vec::from_iter(builder.sections.iter().map(|section| section.id()));
        Ok(Self { builder, sections })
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
        let tables =
            self.builder.sections.iter().filter(move |section| section.sh_info as usize == old_index(target));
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
        if !is_empty && name != ".maps" {
            // Older loaders find such maps by dividing the section's size by their number.
            return Err(ObjectError::Unwritable(format!(
                "the unused map `{}` shares the legacy section `{name}`; delete it from the source",
                def.name
            )));
        }
        if let Some(types) = types {
            types.remove_variables(&name, (!is_empty).then_some(&def.name));
        }
        if is_empty {
            self.fill(id, Vec::new(), Vec::new());
            self.builder.sections.get_mut(id).delete = true;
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

    fn finish(mut self) -> Result<Vec<u8>> {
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
