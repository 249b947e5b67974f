//! Writing BTF: a new table, or an object's with every type's number and every string's offset as they were.

use std::collections::HashMap;

use super::{
    ARRAY, FUNCTION, INT, LINKAGE_GLOBAL, MAGIC_AND_VERSION, POINTER, PROTOTYPE, STRUCT, TypeId, context_name,
};
use crate::{Linkage, MapDef, Param, ProgramKind};

const HEADER_BYTES: u32 = 24;
pub(in crate::object) const VOID: TypeId = TypeId(0);

/// A table of types under construction. The methods that add a type return its number.
pub(in crate::object) struct Builder {
    /// The words of each type, from `void`.
    records: Vec<Vec<u32>>,
    strings: Vec<u8>,
    offsets: HashMap<Vec<u8>, u32>,
}

fn record(name: u32, kind: u8, count: usize, size_or_type: u32, tail: &[u32]) -> Vec<u32> {
    [&[name, u32::from(kind) << 24 | count as u32, size_or_type], tail].concat()
}

impl Builder {
    pub(in crate::object) fn new() -> Self {
        Self { records: vec![Vec::new()], strings: vec![0], offsets: HashMap::from([(vec![0], 0)]) }
    }

    pub(in crate::object) fn to_bytes(&self) -> Vec<u8> {
        let words = self.records.concat();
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

    pub(in crate::object) fn add(
        &mut self,
        name: &str,
        kind: u8,
        count: usize,
        size_or_type: u32,
        tail: &[u32],
    ) -> TypeId {
        let name = self.intern(name);
        self.records.push(record(name, kind, count, size_or_type, tail));
        TypeId(self.records.len() as u32 - 1)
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
