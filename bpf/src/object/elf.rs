//! The sections, symbols and relocations of a BPF object, checked once so that the rest can trust them.

use std::borrow::Cow;
use std::collections::BTreeMap;

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, Sym64};
use object::read::elf::{FileHeader, SectionHeader};

use super::{ObjectError, Result, check_limit, damaged};
use crate::Origin;

/// Strings are cut here, since a table with no terminator would make each as long as the file.
const MAX_STRING: usize = 1024;

/// Section indices from here up are reserved, and symbols cannot name them directly.
const MAX_SECTIONS: usize = elf::SHN_LORESERVE as usize;

/// The NUL-terminated string at `offset`.
pub(super) fn string_at(table: &[u8], offset: u32) -> Result<Cow<'_, str>> {
    let rest = table.get(offset as usize..).ok_or_else(|| damaged("a name lies outside its string table"))?;
    let length = rest.iter().take(MAX_STRING).take_while(|&&byte| byte != 0).count();
    Ok(String::from_utf8_lossy(&rest[..length]))
}

/// The little-endian word with this index.
pub(super) fn word(bytes: &[u8], index: usize) -> Option<u32> {
    bytes.as_chunks().0.get(index).copied().map(u32::from_le_bytes)
}

impl From<object::Error> for ObjectError {
    fn from(error: object::Error) -> Self {
        damaged(error.to_string().replacen("Invalid", "invalid", 1))
    }
}

pub(super) struct Section<'a> {
    pub(super) name: Cow<'a, str>,
    /// Empty for `.bss`, whose bytes are not in the file.
    pub(super) data: &'a [u8],
    pub(super) size: u64,
    pub(super) is_code: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Symbol<'a>(&'a Sym64<LE>);

impl Symbol<'_> {
    /// Where it points. An undefined symbol is in section 0.
    pub(super) fn place(self) -> Origin {
        Origin { section: self.0.st_shndx.get(LE).into(), offset: self.0.st_value.get(LE) }
    }

    pub(super) fn size(self) -> u64 {
        self.0.st_size.get(LE)
    }

    pub(super) fn is_undefined(self) -> bool {
        self.0.st_shndx.get(LE) == elf::SHN_UNDEF
    }

    pub(super) fn is_local(self) -> bool {
        self.0.st_bind() == elf::STB_LOCAL
    }

    pub(super) fn is_hidden(self) -> bool {
        matches!(self.0.st_visibility(), elf::STV_HIDDEN | elf::STV_INTERNAL)
    }

    pub(super) fn is_section(self) -> bool {
        self.0.st_type() == elf::STT_SECTION
    }

    /// Assembly and old compilers leave a function's symbol untyped; local ones like that are labels.
    pub(super) fn is_function(self) -> bool {
        self.0.st_type() == elf::STT_FUNC || (self.0.st_type() == elf::STT_NOTYPE && !self.is_local())
    }
}

pub(super) struct Elf<'a> {
    pub(super) sections: Vec<Section<'a>>,
    symbols: &'a [Sym64<LE>],
    symbol_names: &'a [u8],
    /// The symbol that each relocated instruction, or pointer in `.maps`, refers to.
    pub(super) relocations: BTreeMap<Origin, Symbol<'a>>,
}

impl<'a> Elf<'a> {
    pub(super) fn parse(bytes: &'a [u8]) -> Result<Self> {
        check_identity(bytes)?;
        let file = FileHeader64::<LE>::parse(bytes)?;
        let headers =
            file.section_headers(LE, bytes).map_err(|_| damaged("its table of sections is not all there"))?;
        check_limit(headers.len(), MAX_SECTIONS, "sections")?;
        let data_of = |index: u32| -> Result<&[u8]> {
            let header = headers.get(index as usize).ok_or_else(|| damaged("a string table is missing"))?;
            Ok(header.data(LE, bytes)?)
        };
        let section_names = data_of(file.shstrndx(LE, bytes)?)?;
        let mut sections = Vec::new();
        for header in headers {
            sections.push(Section {
                name: string_at(section_names, header.sh_name(LE))?,
                data: header.data(LE, bytes)?,
                size: header.sh_size(LE),
                is_code: header.sh_flags(LE) & u64::from(elf::SHF_EXECINSTR) != 0,
            });
        }
        if sections.iter().map(|section| section.data.len()).sum::<usize>() > bytes.len() {
            return Err(damaged("its sections overlap"));
        }

        let table = headers.iter().find(|header| header.sh_type(LE) == elf::SHT_SYMTAB);
        let stripped =
            || ObjectError::Unlinkable("it has no symbols; strip only with `llvm-strip -g`".to_owned());
        let table = table.ok_or_else(stripped)?;
        let symbols: &[Sym64<LE>] = table.data_as_array(LE, bytes)?;

        let mut relocations = BTreeMap::new();
        for header in headers {
            let section = header.sh_info(LE) as usize;
            let Some((entries, _)) = header.rel(LE, bytes)? else { continue };
            if !sections.get(section).is_some_and(|target| target.is_code || target.name == ".maps") {
                continue;
            }
            for entry in entries {
                let symbol = symbols.get(entry.r_sym(LE) as usize);
                let symbol =
                    symbol.ok_or_else(|| damaged("a relocation names a symbol that does not exist"))?;
                relocations.insert(Origin { section, offset: entry.r_offset.get(LE) }, Symbol(symbol));
            }
        }
        Ok(Self { sections, symbols, symbol_names: data_of(table.sh_link(LE))?, relocations })
    }

    pub(super) fn section_named(&self, name: &str) -> Option<&Section<'a>> {
        self.sections.iter().find(|section| section.name == name)
    }

    /// The symbols that are defined in a section, each with that section.
    pub(super) fn defined_symbols(&self) -> impl Iterator<Item = (Symbol<'a>, &Section<'a>)> {
        let defined =
            self.symbols.iter().map(Symbol).filter(|symbol| !symbol.is_undefined() && !symbol.is_section());
        defined.filter_map(|symbol| Some((symbol, self.sections.get(symbol.place().section)?)))
    }

    pub(super) fn symbol_name(&self, symbol: Symbol<'a>) -> Result<Cow<'a, str>> {
        string_at(self.symbol_names, symbol.0.st_name.get(LE))
    }
}

/// Tells the usual wrong files apart from damaged ones, from the fields that every ELF class shares.
fn check_identity(bytes: &[u8]) -> Result<()> {
    if bytes.is_empty() {
        return Err(ObjectError::Empty);
    }
    if !crate::Object::is_elf(bytes) {
        return Err(ObjectError::NotElf);
    }
    let header =
        bytes.get(..size_of::<FileHeader64<LE>>()).ok_or_else(|| damaged("it ends within the ELF header"))?;
    let (is_big_endian, machine) = (header[5] == elf::ELFDATA2MSB, [header[18], header[19]]);
    match if is_big_endian { u16::from_be_bytes(machine) } else { u16::from_le_bytes(machine) } {
        elf::EM_BPF if is_big_endian => Err(ObjectError::BigEndian),
        elf::EM_BPF => Ok(()),
        other => Err(ObjectError::NotBpf(other)),
    }
}
