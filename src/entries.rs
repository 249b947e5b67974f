//! Keys and values by the names of their fields, with addresses written as addresses.
//!
//! ```
//! use xdpfit::entries::Schema;
//!
//! let filter = xdpfit::ObjectFile::built_in("filter").unwrap();
//! let counters = filter.programs()[0].maps.iter().find(|def| def.name == "filter_counters").unwrap();
//! let schema = Schema::of(counters);
//! let value = schema.value.parse("bytes=1500", None)?;
//! assert_eq!(schema.value.show(&value).to_string(), "packets=0 bytes=1500");
//! # Ok::<(), xdpfit::entries::FieldError>(())
//! ```

mod document;
mod format;
mod parse;
mod show;
mod syntax;
#[cfg(test)]
mod tests;

use xdpfit_world::MapDef;

pub use self::document::{Fields, NamedEntry, name_all, read};
pub use self::format::Format;
pub use self::show::Shown;

/// How the entries of one map are written.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Schema {
    /// The form of a key.
    pub key: Format,
    /// The form of a value.
    pub value: Format,
}

impl Schema {
    /// It follows the map's BTF types. Without them, what has the size of a number is one, and the rest is hex.
    pub fn of(def: &MapDef) -> Self {
        Self { key: Format::of_key(def), value: Format::of_value(def) }
    }
}

/// Why something is not a key or a value of its map.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{problem}", if field.is_empty() { String::new() } else { format!("`{field}`: ") })]
#[non_exhaustive]
pub struct FieldError {
    /// The path to the field, such as `flow.port`; empty for the whole.
    pub field: String,
    /// What is wrong with it.
    pub problem: String,
}

impl FieldError {
    fn new(problem: impl Into<String>) -> Self {
        Self { field: String::new(), problem: problem.into() }
    }

    fn within(self, outer: &str) -> Self {
        Self { field: path(outer, &self.field), ..self }
    }
}

fn path(outer: &str, inner: &str) -> String {
    if outer.is_empty() || inner.is_empty() { format!("{outer}{inner}") } else { format!("{outer}.{inner}") }
}
