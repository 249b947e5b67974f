//! The types of keys, values and variables, copied out of BTF with all that they contain.

use std::cell::Cell;

use xdpfit_world::{DataType, Field, Shape};

use super::{
    ARRAY, Btf, DATA_SECTION, ENUM, ENUM64, INT, MAX_DEPTH, POINTER, STRUCT, TYPEDEF, Type, TypeId, UNION,
};
use crate::object::Result;

/// Types that contain one another could describe any number of members. Past this many, all is opaque.
const MAX_PARTS: usize = 1 << 16;
const MAX_NESTING: u32 = 12;

const INT_SIGNED: u32 = 1 << 24;
const INT_BOOL: u32 = 4 << 24;

/// Copies types, within one budget for the whole object.
pub(in crate::object) struct DataTypes<'a> {
    btf: &'a Btf<'a>,
    parts_left: Cell<usize>,
}

impl<'a> DataTypes<'a> {
    pub(in crate::object) fn new(btf: &'a Btf<'a>) -> Self {
        Self { btf, parts_left: Cell::new(MAX_PARTS) }
    }

    /// The type `id`, if it has a size. Types only serve to show values, so a damaged one is no error.
    pub(in crate::object) fn get(&self, id: TypeId) -> Option<DataType> {
        self.copy(id, MAX_NESTING).ok()?
    }

    /// A section as a struct of its variables. Their offsets are known only once a loader has filled them in.
    pub(in crate::object) fn of_section(&self, id: TypeId) -> Option<DataType> {
        let section = self.btf.get(id).ok().filter(|found| found.kind == DATA_SECTION)?;
        let fields = section.records().filter_map(|[variable, offset, _]| {
            let variable = self.btf.get(TypeId(variable)).ok()?;
            Some(Field::new(
                &self.btf.string(variable.name).ok()?,
                offset.checked_mul(8)?,
                self.get(variable.referent())?,
            ))
        });
        Some(DataType::new("", section.size_or_type, Shape::Struct(fields.collect())))
    }

    fn spend(&self, parts: usize) -> bool {
        self.parts_left.get().checked_sub(parts).inspect(|&left| self.parts_left.set(left)).is_some()
    }

    fn copy(&self, id: TypeId, depth: u32) -> Result<Option<DataType>> {
        let Some(size) = self.btf.size_of(id)? else { return Ok(None) };
        let found = self.btf.resolve(id)?;
        let shape =
            if depth > 0 && self.spend(1 + found.count) { self.shape(found, depth - 1)? } else { None };
        Ok(Some(DataType::new(&self.telling_name(id)?, size, shape.unwrap_or(Shape::Opaque))))
    }

    /// The first name on the way through typedefs that tells a byte order, or else that of the type itself.
    fn telling_name(&self, id: TypeId) -> Result<String> {
        let mut found = self.btf.get(id)?;
        for _ in 0..MAX_DEPTH {
            if !found.is_alias() {
                break;
            }
            let name = self.btf.string(found.name)?;
            let bare = name.trim_start_matches('_');
            if found.kind == TYPEDEF && matches!(bare, "be16" | "be32" | "be64" | "in_addr_t" | "in_port_t") {
                return Ok(name.into_owned());
            }
            found = self.btf.get(found.referent())?;
        }
        Ok(self.btf.string(found.name)?.into_owned())
    }

    fn shape(&self, found: Type<'a>, depth: u32) -> Result<Option<Shape>> {
        let name = |offset| self.btf.string(offset).map(String::from);
        Ok(match found.kind {
            INT => found.records().next().map(|[encoding]| match encoding {
                _ if encoding & INT_BOOL != 0 => Shape::Bool,
                _ if encoding & INT_SIGNED != 0 => Shape::Signed,
                _ => Shape::Unsigned,
            }),
            POINTER => Some(Shape::Unsigned),
            ENUM => {
                let variants = found.records().map(|[at, value]| Ok((name(at)?, i64::from(value as i32))));
                Some(Shape::Enum(variants.collect::<Result<_>>()?))
            }
            ENUM64 => {
                let variant =
                    |[at, low, high]: [u32; 3]| Ok((name(at)?, i64::from(high) << 32 | i64::from(low)));
                Some(Shape::Enum(found.records().map(variant).collect::<Result<_>>()?))
            }
            ARRAY => match found.records().next() {
                Some([element, _, _]) => self.copy(TypeId(element), depth)?.map(|it| Shape::Array(it.into())),
                None => None,
            },
            STRUCT => Some(Shape::Struct(self.fields(found, depth)?)),
            UNION => Some(Shape::Union(self.fields(found, depth)?)),
            _ => None,
        })
    }

    fn fields(&self, found: Type<'a>, depth: u32) -> Result<Vec<Field>> {
        let mut fields = Vec::new();
        for record in found.records() {
            let member = self.btf.read_member(record)?;
            let Some(data_type) = self.copy(member.id, depth)? else { continue };
            let mut field = Field::new(&member.name, member.bit_offset, data_type);
            field.bit_width = member.bit_field;
            fields.push(field);
        }
        Ok(fields)
    }
}
