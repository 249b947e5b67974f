//! The type of a key or a value, as the program's source declares it.

use serde::{Deserialize, Serialize};

/// A type with everything that it contains. It comes from BTF, and its names may hold anything.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DataType {
    /// The name of its innermost typedef that says something of its use, such as `__be32`, or else its own.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// Its size in bytes.
    pub size: u32,
    /// What it consists of.
    pub shape: Shape,
}

/// What a [`DataType`] consists of.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Shape {
    /// An unsigned integer.
    Unsigned,
    /// A signed integer.
    Signed,
    /// A truth value.
    Bool,
    /// An integer with names for some of its values.
    Enum(Vec<(String, i64)>),
    /// As many of these elements as its size holds.
    Array(Box<DataType>),
    /// A struct.
    Struct(Vec<Field>),
    /// A union.
    Union(Vec<Field>),
    /// Bytes of which no more is known.
    Opaque,
}

/// A member of a struct or a union.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Field {
    /// Its name; empty for an anonymous struct or union.
    pub name: String,
    /// Where it starts, in bits.
    pub bit_offset: u32,
    /// The width, if it is a bit field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bit_width: Option<u32>,
    /// Its type.
    #[serde(rename = "type")]
    pub data_type: DataType,
}

impl DataType {
    /// A type of `size` bytes.
    pub fn new(name: &str, size: u32, shape: Shape) -> Self {
        Self { name: name.to_owned(), size, shape }
    }
}

impl Field {
    /// A member that is no bit field.
    pub fn new(name: &str, bit_offset: u32, data_type: DataType) -> Self {
        Self { name: name.to_owned(), bit_offset, bit_width: None, data_type }
    }
}
