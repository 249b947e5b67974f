//! Edits of `.BTF` that leave every type's number and every string's offset as they were.

use std::collections::HashMap;

use object::build::elf::Relocation;

use super::File;
use crate::object::btf::{self, ARRAY, DATA_SECTION, DECL_TAG, POINTER, STRUCT, VARIABLE};
use crate::object::elf::{string_at, word};
use crate::object::{Result, damaged};

const HEADER_BYTES: u32 = 24;
/// The name, the kind and count, and the size or type.
const COMMON_WORDS: usize = 3;

/// One word of a type, with its offset in the input, by which relocations know it.
#[derive(Clone, Copy)]
struct Word {
    value: u32,
    old_offset: Option<u64>,
}

#[derive(Clone)]
struct Record(Vec<Word>);

impl Record {
    fn new(values: impl IntoIterator<Item = u32>) -> Self {
        Self(values.into_iter().map(|value| Word { value, old_offset: None }).collect())
    }

    /// Takes the place of a type that is removed.
    fn void_pointer() -> Self {
        Self::new([0, u32::from(POINTER) << 24, 0])
    }

    fn kind(&self) -> u8 {
        (self.0[1].value >> 24) as u8 & 0x1f
    }

    fn referent(&self) -> u32 {
        self.0[2].value
    }
}

pub(super) struct Types {
    /// By number, from `void`.
    records: Vec<Record>,
    strings: Vec<u8>,
    offsets: HashMap<Vec<u8>, u32>,
}

impl Types {
    pub(super) fn read(bytes: &[u8]) -> Result<Self> {
        let invalid = || damaged("the header of .BTF is invalid");
        let (mut rest, strings) = btf::part(bytes, 2).zip(btf::part(bytes, 4)).ok_or_else(invalid)?;
        let mut position =
            [1, 2].into_iter().filter_map(|index| word(bytes, index)).map(u64::from).sum::<u64>();
        let mut records = vec![Record::new([0; COMMON_WORDS])];
        while let (before, Some(_)) = (rest, btf::take_type(&mut rest)) {
            let words = before[..before.len() - rest.len()].as_chunks().0.iter().map(|&bytes| {
                position += 4;
                Word { value: u32::from_le_bytes(bytes), old_offset: Some(position - 4) }
            });
            records.push(Record(words.collect()));
        }
        let (mut offsets, mut offset) = (HashMap::new(), 0);
        for string in strings.split_inclusive(|&byte| byte == 0) {
            offsets.entry(string.to_vec()).or_insert(offset);
            offset += string.len() as u32;
        }
        Ok(Self { records, strings: strings.to_vec(), offsets })
    }

    /// The offset of `string`, which is added if it is new.
    pub(super) fn intern(&mut self, string: &[u8]) -> u32 {
        *self.offsets.entry([string, b"\0"].concat()).or_insert_with_key(|terminated| {
            self.strings.extend(terminated);
            (self.strings.len() - terminated.len()) as u32
        })
    }

    fn is_named(&self, offset: u32, name: &str) -> bool {
        string_at(&self.strings, offset).is_ok_and(|string| string == name)
    }

    fn data_section(&self, name: &str) -> Option<usize> {
        self.records
            .iter()
            .position(|record| record.kind() == DATA_SECTION && self.is_named(record.0[0].value, name))
    }

    fn is_variable(&self, id: u32, name: Option<&str>) -> bool {
        let is_meant = |record: &Record| name.is_none_or(|name| self.is_named(record.0[0].value, name));
        self.records.get(id as usize).is_some_and(|record| record.kind() == VARIABLE && is_meant(record))
    }

    /// Removes the variable with this name from a section, or with no name the whole section.
    pub(super) fn remove_variables(&mut self, section: &str, name: Option<&str>) {
        let Some(section) = self.data_section(section) else { return };
        let mut words = self.records[section].0.clone();
        let entries = words.split_off(COMMON_WORDS);
        let (removed, kept): (Vec<&[Word]>, _) =
            entries.chunks(3).partition(|entry| self.is_variable(entry[0].value, name));
        words[1].value -= removed.len() as u32;
        words.extend(kept.concat());
        self.records[section] = if name.is_some() { Record(words) } else { Record::void_pointer() };
        for (id, record) in (0..).zip(&mut self.records) {
            let variable = if record.kind() == DECL_TAG { record.referent() } else { id };
            if removed.iter().any(|entry| entry[0].value == variable) {
                *record = Record::void_pointer();
            }
        }
    }

    /// A copy of the first type of this kind that `id` leads to through typedefs and qualifiers.
    fn copy_of(&self, id: u32, kind: u8) -> Option<Record> {
        let chain = std::iter::successors(self.records.get(id as usize), |record| {
            self.records.get(record.referent() as usize)
        });
        Some(Record::new(
            chain.take(btf::MAX_DEPTH).find(|record| record.kind() == kind)?.0.iter().map(|word| word.value),
        ))
    }

    fn add(&mut self, record: Record) -> u32 {
        self.records.push(record);
        self.records.len() as u32 - 1
    }

    /// Sets `__uint(member, value)` in a map's definition. Other maps may share its types, so it gets new ones.
    pub(super) fn set_map_member(&mut self, map: &str, member: &str, value: u32) -> Option<()> {
        let entries = self.records[self.data_section(".maps")?].0[COMMON_WORDS..].chunks(3);
        let variable =
            entries.map(|entry| entry[0].value).find(|&id| self.is_variable(id, Some(map)))? as usize;
        let mut definition = self.copy_of(self.records[variable].referent(), STRUCT)?;
        let field =
            definition.0[COMMON_WORDS..].chunks_mut(3).find(|field| self.is_named(field[0].value, member))?;
        let mut pointer = self.copy_of(field[1].value, POINTER)?;
        let mut array = self.copy_of(pointer.referent(), ARRAY)?;
        array.0[COMMON_WORDS + 2].value = value;
        pointer.0[2].value = self.add(array);
        field[1].value = self.add(pointer);
        self.records[variable].0[2].value = self.add(definition);
        Some(())
    }

    pub(super) fn write(self, file: &mut File<'_>) {
        let Some(section) = file.section_named(".BTF") else { return };
        let words = Vec::from_iter(self.records[1..].iter().flat_map(|record| &record.0));
        let length = 4 * words.len() as u32;
        let header = [btf::MAGIC_AND_VERSION, HEADER_BYTES, 0, length, length, self.strings.len() as u32];
        let values = header.into_iter().chain(words.iter().map(|word| word.value));
        let bytes = values.flat_map(u32::to_le_bytes).chain(self.strings.iter().copied()).collect();

        let new_offsets = (u64::from(HEADER_BYTES)..).step_by(4);
        let moved: HashMap<_, _> = words.iter().map(|word| word.old_offset).zip(new_offsets).collect();
        let relocate =
            |entry: &Relocation| Some(Relocation { r_offset: *moved.get(&Some(entry.r_offset))?, ..*entry });
        let relocations = file.relocations(section).filter_map(relocate).collect();
        file.fill(section, bytes, relocations);
    }
}
