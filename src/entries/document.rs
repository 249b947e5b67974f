//! The JSON of `--maps` files, of `run` and of `map show`: a list of entries for each map's name.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use xdpfit_world::{Contents, Entry, MapDef};

use super::{FieldError, Format, Schema, Shown};

/// An entry as bytes and by its fields. It is serialized as `key` and `value` in hex, and `fields`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct NamedEntry {
    /// The bytes.
    #[serde(flatten)]
    pub bytes: Entry,
    /// The same by their names.
    pub fields: Fields<Shown>,
}

/// A key and its value.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Fields<T> {
    /// The key.
    pub key: T,
    /// The value.
    pub value: T,
}

impl Schema {
    /// The entry with its fields.
    pub fn name(&self, bytes: Entry) -> NamedEntry {
        NamedEntry {
            fields: Fields { key: self.key.show(&bytes.key), value: self.value.show(&bytes.value) },
            bytes,
        }
    }
}

/// Each entry with its fields. `defs` has the maps that `contents` names.
pub fn name_all(contents: Contents, defs: &[MapDef]) -> BTreeMap<String, Vec<NamedEntry>> {
    let name_map = |(name, entries): (String, Vec<Entry>)| {
        let schema = Schema::of(defs.iter().find(|def| def.name == name)?);
        Some((name, entries.into_iter().map(|entry| schema.name(entry)).collect()))
    };
    contents.into_iter().filter_map(name_map).collect()
}

/// Reads entries for the maps `defs` from JSON text.
///
/// A `key` or a `value` is bytes if it is a string of hex digits, and is otherwise read by its fields, as it is
/// under `fields`. Whether the maps exist and the entries fit them is left to
/// [`Maps::fill`](xdpfit_world::Maps::fill).
pub fn read(json: &str, defs: &[MapDef]) -> Result<Contents, serde_json::Error> {
    let mut deserializer = serde_json::Deserializer::from_str(json);
    let contents = deserializer.deserialize_map(Document(defs))?;
    deserializer.end().map(|()| contents)
}

struct Document<'a>(&'a [MapDef]);

impl<'de> Visitor<'de> for Document<'_> {
    type Value = Contents;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"{"map name": [{"key": KEY, "value": VALUE}]}"#)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut maps: A) -> Result<Contents, A::Error> {
        let mut contents = Contents::new();
        while let Some(name) = maps.next_key::<String>()? {
            let entries = match self.0.iter().find(|def| def.name == name) {
                Some(def) => maps.next_value_seed(EntriesOf(def))?,
                None => maps.next_value().map(|IgnoredAny| Vec::new())?,
            };
            contents.entry(name).or_default().extend(entries);
        }
        Ok(contents)
    }
}

/// Converts each entry as it is read, so that an error has its line.
struct EntriesOf<'a>(&'a MapDef);

impl<'de> DeserializeSeed<'de> for EntriesOf<'_> {
    type Value = Vec<Entry>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Vec<Entry>, D::Error> {
        deserializer.deserialize_seq(self)
    }
}

#[derive(Deserialize)]
#[serde(expecting = r#"an entry, {"key": KEY, "value": VALUE}"#)]
struct WrittenEntry {
    #[serde(default)]
    key: Value,
    #[serde(default)]
    value: Value,
    #[serde(default)]
    fields: Fields<Value>,
}

impl<'de> Visitor<'de> for EntriesOf<'_> {
    type Value = Vec<Entry>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a list of the entries of `{}`", self.0.name)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<Entry>, A::Error> {
        let (def, schema, mut entries) = (self.0, Schema::of(self.0), Vec::new());
        while let Some(WrittenEntry { mut key, value, fields }) = list.next_element()? {
            // Global data has one entry, and a queue's have no keys.
            if key.is_null() && fields.key.is_null() && (def.is_global_data() || def.key_size == 0) {
                key = "00".repeat(def.key_size as usize).into();
            }
            let failed = |part: &str, error: FieldError| {
                A::Error::custom(format_args!(
                    "map `{}`, entry {}: {}",
                    def.name,
                    entries.len() + 1,
                    error.within(part)
                ))
            };
            let key = bytes(&schema.key, &key, &fields.key, None).map_err(|error| failed("key", error))?;
            let value = bytes(&schema.value, &value, &fields.value, def.data.as_deref());
            let value = value.map_err(|error| failed("value", error))?;
            entries.push(Entry { key, value });
        }
        Ok(entries)
    }
}

/// A key or a value, from what the entry has directly and under `fields`. Either may be null.
fn bytes(
    format: &Format,
    direct: &Value,
    fields: &Value,
    base: Option<&[u8]>,
) -> Result<Vec<u8>, FieldError> {
    let bytes = match direct {
        Value::Null if fields.is_null() => return Err(FieldError::new("it is missing")),
        Value::Null => return format.encode(fields, base),
        Value::String(digits) if digits.chars().all(|c| c.is_ascii_hexdigit()) => hex::decode(digits)
            .map_err(|_| {
                FieldError::new("it has an odd number of hex digits; write a number without quotes")
            })?,
        other => format.encode(other, base)?,
    };
    if fields.is_null() || bytes.len() != format.size || format.encode(fields, Some(&bytes))? == bytes {
        return Ok(bytes);
    }
    Err(FieldError::new("it is not what `fields` says; keep only the one that is meant"))
}
