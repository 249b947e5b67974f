//! The ELF file that is being built.

use object::build::Id;
use object::build::elf::{Builder, Relocation, Section, SectionData, SectionId, SymbolId};
use object::read::elf::{FileHeader, SectionHeader};
use object::{LittleEndian as LE, elf};

use crate::Origin;
use crate::object::{Object, ObjectError, Result, check_limit, damaged};

const SHT_LLVM_ADDRSIG: u32 = 0x6fff_4c03;

/// How the names start of sections that describe code or types which may be gone. No loader reads them.
const STALE: [&str; 6] =
    [".debug_", ".rel.debug_", ".eh_frame", ".rel.eh_frame", ".llvm_addrsig", ".rel.BTF"];

impl From<object::build::Error> for ObjectError {
    fn from(error: object::build::Error) -> Self {
        Self::Unwritable(error.to_string())
    }
}

/// The object with the one type of section that `object` cannot read turned into debugging data.
pub(super) fn readable_copy(bytes: &[u8]) -> Result<Vec<u8>> {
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
        check_limit(length, Object::MAX_BYTES, "bytes")?;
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

/// It still knows the sections of the input by their old indices.
pub(super) struct File<'a> {
    pub(super) builder: Builder<'a>,
    /// From index 1.
    sections: Vec<SectionId>,
}

impl<'a> File<'a> {
    pub(super) fn read(bytes: &'a [u8]) -> Result<Self> {
        let builder = Builder::read64(bytes)?;
        let sections = Vec::from_iter(builder.sections.iter().map(|section| section.id()));
        Ok(Self { builder, sections })
    }

    pub(super) fn section(&self, index: usize) -> Result<SectionId> {
        self.sections.get(index.wrapping_sub(1)).copied().ok_or_else(|| damaged("a section is missing"))
    }

    pub(super) fn section_named(&self, name: &str) -> Option<SectionId> {
        self.builder
            .sections
            .iter()
            .find(|section| &*section.name == name.as_bytes())
            .map(|section| section.id())
    }

    /// Where a symbol pointed in the input, unless it is undefined.
    pub(super) fn place_of(&self, symbol: SymbolId) -> Option<Origin> {
        let symbol = self.builder.symbols.get(symbol);
        Some(Origin { section: old_index(symbol.section?), offset: symbol.st_value })
    }

    pub(super) fn relocations(&self, target: SectionId) -> impl Iterator<Item = &Relocation> {
        let applies = move |table: &&Section<'_>| {
            table.sh_info_section == Some(target) || table.sh_info as usize == old_index(target)
        };
        let tables = self.builder.sections.iter().filter(applies);
        tables.flat_map(
            |table| if let SectionData::Relocation(entries) = &table.data { &entries[..] } else { &[] },
        )
    }

    /// Replaces the bytes and the relocations of a section.
    pub(super) fn fill(&mut self, target: SectionId, bytes: Vec<u8>, relocations: Vec<Relocation>) {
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

    /// The section of this name, which is added with these `SHF_*` flags if there is none.
    pub(super) fn section_for(&mut self, name: &str, flags: u32) -> SectionId {
        self.section_named(name).unwrap_or_else(|| {
            let section = self.builder.sections.add();
            (section.name, section.sh_type) = (name.as_bytes().to_vec().into(), elf::SHT_PROGBITS);
            (section.sh_flags, section.sh_addralign) = (flags.into(), 8);
            section.id()
        })
    }

    pub(super) fn name_of(&self, section: SectionId) -> String {
        String::from_utf8_lossy(&self.builder.sections.get(section).name).into_owned()
    }

    /// Removes a section, with its relocations and its symbols.
    pub(super) fn remove(&mut self, section: SectionId) {
        self.fill(section, Vec::new(), Vec::new());
        self.builder.sections.get_mut(section).delete = true;
    }

    /// `binding` is an `STB_*` and `kind` an `STT_*`.
    pub(super) fn add_symbol(&mut self, name: &str, section: SectionId, binding: u8, kind: u8) -> SymbolId {
        let symbol = self.builder.symbols.add();
        (symbol.name, symbol.section) = (name.as_bytes().to_vec().into(), Some(section));
        symbol.set_st_info(binding, kind);
        symbol.id()
    }

    pub(super) fn symbol_named(&self, name: &str) -> Option<SymbolId> {
        let is_left =
            |section: Option<SectionId>| section.is_none_or(|id| !self.builder.sections.get(id).delete);
        let mut symbols = self.builder.symbols.iter();
        symbols
            .find(|symbol| &*symbol.name == name.as_bytes() && is_left(symbol.section))
            .map(|symbol| symbol.id())
    }

    /// The symbol that stands for the start of a section. cilium/ebpf takes no relocation against another
    /// local symbol.
    pub(super) fn section_symbol(&mut self, section: SectionId) -> SymbolId {
        let mut symbols = self.builder.symbols.iter();
        let found =
            symbols.find(|symbol| symbol.section == Some(section) && symbol.st_type() == elf::STT_SECTION);
        match found {
            Some(symbol) => symbol.id(),
            None => self.add_symbol("", section, elf::STB_LOCAL, elf::STT_SECTION),
        }
    }

    pub(super) fn finish(mut self) -> Result<Vec<u8>> {
        let sections = &mut self.builder.sections;
        for section in sections.iter_mut() {
            section.delete |= STALE.iter().any(|prefix| section.name.starts_with(prefix.as_bytes()));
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

pub(super) fn relocation(offset: usize, symbol: SymbolId, r_type: u32) -> Relocation {
    Relocation { r_offset: offset as u64, symbol: Some(symbol), r_type, r_addend: 0 }
}
