//! The BTF type table, as far as map definitions and function signatures need it.
//!
//! Parsing only finds where each type's record lies. Records are interpreted on demand, and a chain of
//! references is followed for a bounded number of steps, since a damaged table may be cyclic.

mod builder;
mod data_types;

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

pub(super) use self::builder::Builder;
pub(super) use self::data_types::DataTypes;
use super::elf::{string_at, word};
use super::{Result, damaged};
use crate::{Linkage, Param, ProgramKind};

pub(super) const MAGIC: u16 = 0xeb9f;
/// The first word of `.BTF` and of `.BTF.ext`.
pub(super) const MAGIC_AND_VERSION: u32 = MAGIC as u32 | 1 << 16;
const MAX_DEPTH: usize = 32;
/// How many types of a value, and how many members of each, are searched for a lock or a timer.
const MAX_SEARCHED_TYPES: usize = 256;
const LINKAGE_GLOBAL: usize = 1;

const VOID: u8 = 0;
const INT: u8 = 1;
const POINTER: u8 = 2;
const ARRAY: u8 = 3;
pub(super) const STRUCT: u8 = 4;
const UNION: u8 = 5;
const ENUM: u8 = 6;
const FORWARD: u8 = 7;
const TYPEDEF: u8 = 8;
const VOLATILE: u8 = 9;
const CONST: u8 = 10;
const RESTRICT: u8 = 11;
pub(super) const FUNCTION: u8 = 12;
const PROTOTYPE: u8 = 13;
const VARIABLE: u8 = 14;
const DATA_SECTION: u8 = 15;
const FLOAT: u8 = 16;
const DECL_TAG: u8 = 17;
const TYPE_TAG: u8 = 18;
const ENUM64: u8 = 19;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct TypeId(pub(super) u32);

#[derive(Clone, Copy, Default)]
struct Type<'a> {
    name: u32,
    kind: u8,
    /// The number of members or parameters; for a function, its linkage.
    count: usize,
    /// The size or the type referred to, by kind.
    size_or_type: u32,
    /// The bytes that follow the common header.
    tail: &'a [u8],
    /// The whole record.
    bytes: &'a [u8],
}

impl<'a> Type<'a> {
    fn referent(self) -> TypeId {
        TypeId(self.size_or_type)
    }

    /// Whether it is a typedef or a qualifier.
    fn is_alias(self) -> bool {
        matches!(self.kind, TYPEDEF | VOLATILE | CONST | RESTRICT | TYPE_TAG)
    }

    /// The records of the tail, each of `N` words.
    fn records<const N: usize>(self) -> impl Iterator<Item = [u32; N]> + 'a {
        self.tail
            .chunks_exact(4 * N)
            .map(|record| std::array::from_fn(|index| word(record, index).unwrap_or(0)))
    }
}

pub(super) struct Member<'a> {
    pub(super) name: Cow<'a, str>,
    pub(super) id: TypeId,
    pub(super) bit_offset: u32,
    /// The width, if it is a bit field.
    pub(super) bit_field: Option<u32>,
}

pub(super) struct Btf<'a> {
    types: Vec<Type<'a>>,
    strings: &'a [u8],
    /// The name of the tag on each (function, parameter) that has one.
    param_tags: HashMap<(u32, u32), u32>,
}

/// The part of a BTF or BTF.ext section whose offset and length are the header's words `index` and next.
pub(super) fn part(bytes: &[u8], index: usize) -> Option<&[u8]> {
    let (header, body) = bytes.split_at_checked(word(bytes, 1)? as usize)?;
    match (word(header, index), word(header, index + 1)) {
        (Some(offset), Some(length)) => body.get(offset as usize..)?.get(..length as usize),
        // An older, shorter header does not have this part.
        _ => Some(&[]),
    }
}

impl<'a> Btf<'a> {
    pub(super) fn parse(bytes: &'a [u8]) -> Result<Self> {
        let parts = part(bytes, 2).zip(part(bytes, 4)).filter(|_| bytes.starts_with(&MAGIC.to_le_bytes()));
        let (mut rest, strings) = parts.ok_or_else(|| damaged("the header of .BTF is invalid"))?;
        let mut btf = Self { types: vec![Type::default()], strings, param_tags: HashMap::new() };
        while !rest.is_empty() {
            let invalid = || damaged(format!("BTF type {} is invalid", btf.types.len()));
            let record = take_type(&mut rest).ok_or_else(invalid)?;
            if record.kind == DECL_TAG {
                btf.param_tags
                    .extend(record.records().map(|[param]| ((record.size_or_type, param), record.name)));
            }
            btf.types.push(record);
        }
        Ok(btf)
    }

    pub(super) fn string(&self, offset: u32) -> Result<Cow<'a, str>> {
        string_at(self.strings, offset)
    }

    fn get(&self, id: TypeId) -> Result<Type<'a>> {
        self.types
            .get(id.0 as usize)
            .copied()
            .ok_or_else(|| damaged(format!("there is no BTF type {}", id.0)))
    }

    pub(super) fn name_of(&self, id: TypeId) -> Result<Cow<'a, str>> {
        self.string(self.get(id)?.name)
    }

    /// The type behind any typedefs and qualifiers.
    fn resolve(&self, mut id: TypeId) -> Result<Type<'a>> {
        for _ in 0..MAX_DEPTH {
            let found = self.get(id)?;
            if !found.is_alias() {
                return Ok(found);
            }
            id = found.referent();
        }
        Err(damaged("its BTF types form a cycle"))
    }

    /// Whether the type, or that of its elements, is `volatile`.
    pub(super) fn is_volatile(&self, id: TypeId) -> bool {
        let inner = |found: &Type<'a>| match (found.kind, found.records().next()) {
            (ARRAY, Some([element, _, _])) => self.get(TypeId(element)).ok(),
            _ => self.get(found.referent()).ok().filter(|_| found.is_alias()),
        };
        std::iter::successors(self.get(id).ok(), inner).take(MAX_DEPTH).any(|found| found.kind == VOLATILE)
    }

    /// The size in bytes, unless the type has none or it exceeds 32 bits.
    pub(super) fn size_of(&self, mut id: TypeId) -> Result<Option<u32>> {
        let mut elements = Some(1u32);
        for _ in 0..MAX_DEPTH {
            let found = self.resolve(id)?;
            let size = match (found.kind, found.records().next()) {
                (ARRAY, Some([element, _, length])) => {
                    elements = elements.and_then(|elements| elements.checked_mul(length));
                    id = TypeId(element);
                    continue;
                }
                (POINTER, _) => 8,
                (INT | STRUCT | UNION | ENUM | ENUM64 | FLOAT, _) => found.size_or_type,
                _ => return Ok(None),
            };
            return Ok(elements.and_then(|elements| elements.checked_mul(size)));
        }
        Ok(None)
    }

    pub(super) fn pointee(&self, id: TypeId) -> Result<Option<TypeId>> {
        Ok(Some(self.resolve(id)?).filter(|found| found.kind == POINTER).map(Type::referent))
    }

    /// The functions, or the structs, by their names.
    pub(super) fn named(&self, kind: u8) -> impl Iterator<Item = (Cow<'a, str>, TypeId)> {
        let of_kind = self.types.iter().zip(0..).filter(move |(found, _)| found.kind == kind);
        of_kind.filter_map(|(found, id)| Some((self.string(found.name).ok()?, TypeId(id))))
    }

    /// The name of the struct that the first parameter of the function `id` points to, if it does.
    pub(super) fn context_of(&self, id: TypeId) -> Result<Option<Cow<'a, str>>> {
        let Some([_, param]) = self.get(self.get(id)?.referent())?.records().next() else { return Ok(None) };
        let name = self.pointee(TypeId(param))?.map(|pointee| self.tag_of(pointee)).transpose()?;
        Ok(name.filter(|name| !name.is_empty()))
    }

    /// The name and type of each variable in the section with this name.
    pub(super) fn variables_in(&self, section: &str) -> Result<HashMap<Cow<'a, str>, TypeId>> {
        let mut sections = self.types.iter().filter(|found| found.kind == DATA_SECTION);
        let found = sections.find(|found| self.string(found.name).is_ok_and(|name| name == section));
        let mut variables = HashMap::new();
        for [id, _, _] in found.into_iter().flat_map(|found| found.records()) {
            let variable = self.get(TypeId(id))?;
            variables.insert(self.string(variable.name)?, variable.referent());
        }
        Ok(variables)
    }

    /// The members, if this is a struct.
    pub(super) fn members(&self, id: TypeId) -> Result<impl Iterator<Item = Result<Member<'a>>>> {
        let found = Some(self.resolve(id)?).filter(|found| found.kind == STRUCT).unwrap_or_default();
        Ok(found.records().map(|record| self.read_member(record)))
    }

    /// The member at `index`, if this is a struct or a union that has so many.
    pub(super) fn member(&self, id: TypeId, index: usize) -> Result<Option<Member<'a>>> {
        let found = Some(self.resolve(id)?).filter(|found| matches!(found.kind, STRUCT | UNION));
        found.and_then(|found| found.records().nth(index)).map(|record| self.read_member(record)).transpose()
    }

    fn read_member(&self, [name, id, bits]: [u32; 3]) -> Result<Member<'a>> {
        // The top byte of an offset may hold the width of a bit field.
        let (bit_offset, bit_field) = (bits & 0xff_ffff, Some(bits >> 24).filter(|&width| width != 0));
        Ok(Member { name: self.string(name)?, id: TypeId(id), bit_offset, bit_field })
    }

    /// The name of the type behind any typedefs, which is empty if it has none.
    pub(super) fn tag_of(&self, id: TypeId) -> Result<Cow<'a, str>> {
        self.string(self.resolve(id)?.name)
    }

    /// The type of the elements, if this is an array.
    pub(super) fn element(&self, id: TypeId) -> Result<Option<TypeId>> {
        let array = Some(self.resolve(id)?).filter(|found| found.kind == ARRAY);
        Ok(array.and_then(|array| array.records().next()).map(|[element, _, _]| TypeId(element)))
    }

    /// The number in `__uint(name, N)`, which is declared as a pointer to an array of N elements.
    pub(super) fn encoded_number(&self, id: TypeId) -> Result<Option<u32>> {
        let Some(pointee) = self.pointee(id)? else { return Ok(None) };
        let array = Some(self.resolve(pointee)?).filter(|found| found.kind == ARRAY);
        Ok(array.and_then(|array| array.records().next()).map(|[_, _, length]| length))
    }

    /// The size of T in `__type(name, T)`, which is declared as a pointer to T.
    pub(super) fn encoded_size(&self, id: TypeId) -> Result<Option<u32>> {
        self.pointee(id)?.map_or(Ok(None), |pointee| self.size_of(pointee))
    }

    /// The offset of the member that is a `struct tag` in T of `__type(name, T)`, or in a struct within it.
    pub(super) fn encoded_offset_of(&self, id: TypeId, tag: &str) -> Result<Option<u32>> {
        let mut pending = Vec::from_iter(self.pointee(id)?.map(|pointee| (pointee, 0u32)));
        let mut seen = HashSet::new();
        while let Some((id, offset)) = pending.pop() {
            if self.tag_of(id)? == tag {
                return Ok(Some(offset));
            }
            if seen.insert(id.0) && seen.len() <= MAX_SEARCHED_TYPES {
                for member in self.members(id)?.take(MAX_SEARCHED_TYPES) {
                    let Member { id, bit_offset, .. } = member?;
                    pending.push((id, offset.saturating_add(bit_offset / 8)));
                }
            }
        }
        Ok(None)
    }

    /// T in `__array(name, T)`, which is declared as an array of pointers to T.
    pub(super) fn encoded_element(&self, id: TypeId) -> Result<Option<TypeId>> {
        self.element(id)?.map_or(Ok(None), |element| self.pointee(element))
    }

    /// How the kernel treats the function `id` in a program of this kind.
    pub(super) fn linkage(&self, id: TypeId, kind: ProgramKind) -> Result<Linkage> {
        let function = self.get(id)?;
        if function.kind != FUNCTION || function.count != LINKAGE_GLOBAL {
            return Ok(Linkage::Static);
        }
        let prototype = self.get(function.referent())?;
        // One more than the registers can carry is enough for a verifier to refuse.
        let params = (0..6).zip(prototype.records()).map(|(index, [_, param])| {
            let tag = self.param_tags.get(&(id.0, index)).map(|&name| self.string(name)).transpose()?;
            match tag.as_deref().and_then(|tag| tag.strip_prefix("arg:")) {
                Some("ctx") => Ok(Param::Context),
                Some(_) => Ok(Param::Other),
                None => self.param(TypeId(param), kind),
            }
        });
        let returns_scalar = self.param(prototype.referent(), kind)? == Param::Scalar;
        Ok(Linkage::Global { params: params.collect::<Result<_>>()?, returns_scalar })
    }

    fn param(&self, id: TypeId, kind: ProgramKind) -> Result<Param> {
        let Some(pointee) = self.pointee(id)? else {
            let is_scalar = matches!(self.resolve(id)?.kind, INT | ENUM | ENUM64);
            return Ok(if is_scalar { Param::Scalar } else { Param::Other });
        };
        let target = self.resolve(pointee)?;
        if target.kind == STRUCT && self.string(target.name)? == context_name(kind) {
            return Ok(Param::Context);
        }
        Ok(self.size_of(pointee)?.map_or(Param::Other, Param::Memory))
    }
}

fn context_name(kind: ProgramKind) -> &'static str {
    match kind {
        ProgramKind::Xdp => "xdp_md",
        ProgramKind::Tc => "__sk_buff",
    }
}

fn take_type<'a>(rest: &mut &'a [u8]) -> Option<Type<'a>> {
    let bytes = *rest;
    let header = rest.split_off(..12)?;
    let info = word(header, 1)?;
    let (kind, count) = ((info >> 24) as u8 & 0x1f, info as usize & 0xffff);
    let tail_words = match kind {
        POINTER | FORWARD | TYPEDEF | VOLATILE | CONST | RESTRICT | FUNCTION | FLOAT | TYPE_TAG => 0,
        INT | VARIABLE | DECL_TAG => 1,
        ARRAY => 3,
        ENUM | PROTOTYPE => 2 * count,
        STRUCT | UNION | DATA_SECTION | ENUM64 => 3 * count,
        VOID | 20.. => return None,
    };
    let tail = rest.split_off(..4 * tail_words)?;
    let bytes = &bytes[..header.len() + tail.len()];
    Some(Type { name: word(header, 0)?, kind, count, size_or_type: word(header, 2)?, tail, bytes })
}
