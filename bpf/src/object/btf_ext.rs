//! What `.BTF.ext` says about instructions: their function's type, their source line, and whether they
//! are subject to CO-RE relocation.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::btf::{self, Btf, TypeId};
use super::elf::{Elf, word};
use super::{Result, check_limit, damaged, fixed_layouts};
use crate::{Object, Origin, SourceLine};

const CORE_FIELD_OFFSET: u32 = 0;
/// The one CO-RE relocation that the object itself answers.
const CORE_LOCAL_TYPE_ID: u32 = 6;

/// How many different fields are looked up. The relocations of any more are left to a kernel.
const MAX_FIELDS: usize = 4096;

#[derive(Default)]
pub(super) struct BtfExt {
    pub(super) functions: BTreeMap<Origin, TypeId>,
    pub(super) lines: BTreeMap<Origin, SourceLine>,
    /// The type that each CO-RE relocation is about, unless no kernel changes its instruction.
    pub(super) core_relocations: BTreeMap<Origin, TypeId>,
}

impl BtfExt {
    pub(super) fn parse(bytes: &[u8], btf: &Btf<'_>, elf: &Elf<'_>) -> Result<Self> {
        let tables = Tables::new(bytes, btf, elf);
        let mut ext = Self::default();
        for (origin, [id]) in tables.records(2)? {
            ext.functions.insert(origin, TypeId(id));
        }
        let mut strings = Strings { btf, known: HashMap::new(), bytes: 0 };
        for (origin, [file, text, position]) in tables.records(4)? {
            let (file, text) = (strings.get(file)?, strings.get(text)?);
            ext.lines
                .insert(origin, SourceLine { file, line: position >> 10, column: position & 0x3ff, text });
        }
        let mut is_fixed = HashMap::new();
        for (origin, [id, access, kind]) in tables.records(6)? {
            let key = (id, access, kind);
            if kind == CORE_FIELD_OFFSET && is_fixed.len() < MAX_FIELDS && !is_fixed.contains_key(&key) {
                is_fixed.insert(key, fixed_layouts::is_fixed(btf, TypeId(id), &btf.string(access)?)?);
            }
            if kind != CORE_LOCAL_TYPE_ID && is_fixed.get(&key) != Some(&true) {
                ext.core_relocations.insert(origin, TypeId(id));
            }
        }
        Ok(ext)
    }
}

pub(super) struct Tables<'a> {
    bytes: &'a [u8],
    btf: &'a Btf<'a>,
    sections: HashMap<&'a str, usize>,
}

impl<'a> Tables<'a> {
    pub(super) fn new(bytes: &'a [u8], btf: &'a Btf<'a>, elf: &'a Elf<'a>) -> Self {
        let sections = elf.sections.iter().enumerate().map(|(index, section)| (&*section.name, index));
        Self { bytes, btf, sections: sections.collect() }
    }

    /// The table named by the header's word `index`: each record's instruction, and its next `N` words.
    pub(super) fn records<const N: usize>(&self, index: usize) -> Result<Vec<(Origin, [u32; N])>> {
        self.try_records(index).ok_or_else(|| damaged("a table in .BTF.ext is invalid"))
    }

    /// A table is the size of a record, then for each section its name, a count and the records.
    fn try_records<const N: usize>(&self, index: usize) -> Option<Vec<(Origin, [u32; N])>> {
        let mut rest =
            btf::part(self.bytes, index).filter(|_| self.bytes.starts_with(&btf::MAGIC.to_le_bytes()))?;
        let mut records = Vec::new();
        let Some(size) = rest.split_off(..4) else { return Some(records) };
        let size = word(size, 0)? as usize;
        while !rest.is_empty() {
            let header = rest.split_off(..8).filter(|_| size >= 4 * (N + 1))?;
            let block = rest.split_off(..size.checked_mul(word(header, 1)? as usize)?)?;
            // Tools that remove a section leave its records behind.
            let Some(&section) = self.sections.get(&*self.btf.string(word(header, 0)?).ok()?) else {
                continue;
            };
            for record in block.chunks_exact(size) {
                let origin = Origin { section, offset: word(record, 0)?.into() };
                records.push((origin, std::array::from_fn(|field| word(record, field + 1).unwrap_or(0))));
            }
        }
        Some(records)
    }
}

/// Shares one copy of each file name and line among the records that use it.
struct Strings<'a> {
    btf: &'a Btf<'a>,
    known: HashMap<u32, Arc<str>>,
    bytes: usize,
}

impl Strings<'_> {
    fn get(&mut self, offset: u32) -> Result<Arc<str>> {
        if let Some(known) = self.known.get(&offset) {
            return Ok(known.clone());
        }
        let string: Arc<str> = self.btf.string(offset)?.into();
        self.bytes += string.len();
        check_limit(self.bytes, Object::MAX_BYTES, "bytes of source text")?;
        self.known.insert(offset, string.clone());
        Ok(string)
    }
}
