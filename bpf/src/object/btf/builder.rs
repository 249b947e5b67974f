//! Writing BTF: a new table, or an object's with every type's number and every string's offset as they were.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::{
    ARRAY, Btf, DATA_SECTION, DECL_TAG, FUNCTION, INT, LINKAGE_GLOBAL, MAGIC_AND_VERSION, POINTER, PROTOTYPE,
    STRUCT, TypeId, VARIABLE, context_name,
};
use crate::object::elf::string_at;
use crate::{Linkage, MapDef, Param, ProgramKind};

const HEADER_BYTES: u32 = 24;
const VOID: TypeId = TypeId(0);

/// A table of types under construction. The methods that add a type return its number.
pub(in crate::object) struct Builder {
    /// The words of each type, from `void`.
    records: Vec<Vec<u32>>,
    strings: Vec<u8>,
    offsets: HashMap<Vec<u8>, u32>,
    erased: HashSet<u32>,
}

fn record(name: u32, kind: u8, count: usize, size_or_type: u32, tail: &[u32]) -> Vec<u32> {
    [&[name, u32::from(kind) << 24 | count as u32, size_or_type], tail].concat()
}

fn kind_of(record: &[u32]) -> u8 {
    record.get(1).map_or(0, |info| (info >> 24) as u8 & 0x1f)
}

impl Builder {
    pub(in crate::object) fn new() -> Self {
        let offsets = HashMap::from([(vec![0], 0)]);
        Self { records: vec![Vec::new()], strings: vec![0], offsets, erased: HashSet::new() }
    }

    pub(in crate::object) fn extending(btf: &Btf<'_>) -> Self {
        let words = |bytes: &[u8]| bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        let (mut offsets, mut offset) = (HashMap::new(), 0);
        for string in btf.strings.split_inclusive(|&byte| byte == 0) {
            offsets.entry(string.to_vec()).or_insert(offset);
            offset += string.len() as u32;
        }
        let records = btf.types.iter().map(|found| words(found.bytes)).collect();
        Self { records, strings: btf.strings.to_vec(), offsets, erased: HashSet::new() }
    }

    pub(in crate::object) fn is_empty(&self) -> bool {
        self.records.len() == 1
    }

    /// A pointer to `void` stands in for each type that was erased, so that the others keep their numbers.
    pub(in crate::object) fn to_bytes(&self) -> Vec<u8> {
        let stand_in = record(0, POINTER, 0, VOID.0, &[]);
        let mut words = Vec::<u32>::new();
        for (id, record) in (0..).zip(&self.records).skip(1) {
            let is_tag_of_erased = kind_of(record) == DECL_TAG && self.erased.contains(&record[2]);
            words.extend(if is_tag_of_erased || self.erased.contains(&id) { &stand_in } else { record });
        }
        let length = size_of_val(&words[..]) as u32;
        let header = [MAGIC_AND_VERSION, HEADER_BYTES, 0, length, length, self.strings.len() as u32];
        header
            .into_iter()
            .chain(words)
            .flat_map(u32::to_le_bytes)
            .chain(self.strings.iter().copied())
            .collect()
    }

    /// The offset of `string`, which is added if it is new.
    pub(in crate::object) fn intern(&mut self, string: &str) -> u32 {
        *self.offsets.entry([string.as_bytes(), b"\0"].concat()).or_insert_with_key(|terminated| {
            self.strings.extend(terminated);
            (self.strings.len() - terminated.len()) as u32
        })
    }

    fn add(&mut self, name: &str, kind: u8, count: usize, size_or_type: u32, tail: &[u32]) -> TypeId {
        let name = self.intern(name);
        self.records.push(record(name, kind, count, size_or_type, tail));
        TypeId(self.records.len() as u32 - 1)
    }

    /// Removes a function or a variable, and its tags.
    pub(in crate::object) fn erase(&mut self, id: TypeId) {
        let is_named_thing =
            |record: &Vec<u32>| matches!(kind_of(record), FUNCTION | VARIABLE | DATA_SECTION);
        self.erased.extend(self.records.get(id.0 as usize).is_some_and(is_named_thing).then_some(id.0));
    }

    /// Removes from a section each variable or function whose name `is_gone`, and the section if none is left.
    pub(in crate::object) fn erase_in(&mut self, section: &str, is_gone: impl Fn(&str) -> bool) {
        let name_of = |record: &[u32]| string_at(&self.strings, *record.first()?).ok();
        let is_it = |&id: &usize| {
            let record = &self.records[id];
            kind_of(record) == DATA_SECTION
                && name_of(record).is_some_and(|name| name == section)
                && !self.erased.contains(&(id as u32))
        };
        let Some(id) = (0..self.records.len()).find(is_it) else { return };
        let (header, entries) = self.records[id].split_at(3);
        let (gone, kept): (Vec<&[u32]>, Vec<_>) = entries.chunks(3).partition(|entry| {
            self.records
                .get(entry[0] as usize)
                .and_then(|record| name_of(record))
                .is_none_or(|name| is_gone(&name))
        });
        let gone =
            Vec::from_iter(gone.iter().map(|entry| entry[0]).chain(kept.is_empty().then_some(id as u32)));
        self.records[id] = record(header[0], DATA_SECTION, kept.len(), header[2], &kept.concat());
        gone.into_iter().for_each(|id| self.erase(TypeId(id)));
    }

    /// A section of global variables, each with its name, its type and its bytes.
    pub(in crate::object) fn data_section(
        &mut self,
        name: &str,
        size: usize,
        variables: &[(&str, TypeId, Range<usize>)],
    ) {
        let mut entries = Vec::new();
        for (name, id, bytes) in variables {
            let variable = self.add(name, VARIABLE, 0, id.0, &[LINKAGE_GLOBAL as u32]);
            entries.extend([variable.0, bytes.start as u32, bytes.len() as u32]);
        }
        if !variables.is_empty() {
            self.add(name, DATA_SECTION, variables.len(), size as u32, &entries);
        }
    }

    /// An unsigned integer.
    pub(in crate::object) fn integer(&mut self, size: u32) -> TypeId {
        self.add(&format!("u{}", 8 * size), INT, 0, size, &[8 * size])
    }

    pub(in crate::object) fn pointer(&mut self, pointee: TypeId) -> TypeId {
        self.add("", POINTER, 0, pointee.0, &[])
    }

    pub(in crate::object) fn array(&mut self, element: TypeId, length: u32) -> TypeId {
        let index = self.integer(4);
        self.add("", ARRAY, 0, 0, &[element.0, index.0, length])
    }

    /// Each member has its name, its type and its offset in bytes.
    pub(in crate::object) fn structure(
        &mut self,
        name: &str,
        size: u32,
        members: &[(&str, TypeId, u32)],
    ) -> TypeId {
        let words =
            members.iter().flat_map(|&(name, id, offset)| [self.intern(name), id.0, offset.wrapping_mul(8)]);
        let words = Vec::from_iter(words);
        self.add(name, STRUCT, members.len(), size, &words)
    }

    /// Any type of `size` bytes. One of four is an integer, as an array's key must be.
    pub(in crate::object) fn bytes(&mut self, size: u32) -> TypeId {
        if matches!(size, 1 | 2 | 4 | 8) {
            return self.integer(size);
        }
        let byte = self.integer(1);
        self.array(byte, size)
    }

    /// A value of the map, with the members that the kernel looks for.
    pub(in crate::object) fn value(&mut self, def: &MapDef) -> TypeId {
        let mut members = Vec::new();
        members.extend(def.spin_lock.map(|offset| ("lock", self.structure("bpf_spin_lock", 4, &[]), offset)));
        members.extend(def.timer.map(|offset| ("timer", self.structure("bpf_timer", 16, &[]), offset)));
        members.sort_by_key(|&(.., offset)| offset);
        if members.is_empty() {
            self.bytes(def.value_size)
        } else {
            self.structure("", def.value_size, &members)
        }
    }

    /// The type of a program's entry function.
    pub(in crate::object) fn entry_prototype(&mut self, kind: ProgramKind) -> TypeId {
        self.prototype(&[Param::Context], true, kind)
    }

    pub(in crate::object) fn entry_function(&mut self, name: &str, kind: ProgramKind) -> TypeId {
        let prototype = self.entry_prototype(kind);
        self.add(name, FUNCTION, LINKAGE_GLOBAL, prototype.0, &[])
    }

    /// A function that is called. The kernel looks at the parameters only of a global one.
    pub(in crate::object) fn function(&mut self, name: &str, linkage: &Linkage, kind: ProgramKind) -> TypeId {
        let (prototype, linkage) = match linkage {
            Linkage::Global { params, returns_scalar } => {
                (self.prototype(params, *returns_scalar, kind), LINKAGE_GLOBAL)
            }
            Linkage::Static => (self.prototype(&[], true, kind), 0),
        };
        self.add(name, FUNCTION, linkage, prototype.0, &[])
    }

    fn prototype(&mut self, params: &[Param], returns_scalar: bool, kind: ProgramKind) -> TypeId {
        let mut words = Vec::new();
        for (number, &param) in (1..).zip(params) {
            words.extend([self.intern(&format!("r{number}")), self.parameter(param, kind).0]);
        }
        let result = if returns_scalar { self.integer(4) } else { VOID };
        self.add("", PROTOTYPE, params.len(), result.0, &words)
    }

    fn parameter(&mut self, param: Param, kind: ProgramKind) -> TypeId {
        let pointee = match param {
            Param::Scalar => return self.integer(8),
            // The kernel knows a context by its name alone.
            Param::Context => self.structure(context_name(kind), 4, &[]),
            Param::Memory(size) => self.structure("memory", size, &[]),
            Param::Other => VOID,
        };
        self.pointer(pointee)
    }
}
