//! Map entries by map name, in the form that `run --maps` reads and `run` prints.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Errno, MapDef, MapKind, MapOp, Maps};

/// One key and its value, in host byte order. They are serialized as hex.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// The key's bytes.
    #[serde(with = "hex")]
    pub key: Vec<u8>,
    /// The value's bytes.
    #[serde(with = "hex")]
    pub value: Vec<u8>,
}

/// The entries of each map, by its name.
pub type Contents = BTreeMap<String, Vec<Entry>>;

/// Why entries do not fit the maps that they are meant for.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain the fields")]
pub enum ContentsError {
    #[error("there is no map `{map}`; the program has {}", if known.is_empty() { "none" } else { known })]
    NoSuchMap { map: String, known: String },
    #[error("`{map}` is read-only data, whose values are compiled into the program")]
    ReadOnly { map: String },
    #[error("map `{map}` is of type {kind}; its entries are not bytes that can be given")]
    Unsupported { map: String, kind: MapKind },
    #[error("map `{map}`, entry {number}: the {part} has {found} bytes, but must have {expected}")]
    WrongSize { map: String, number: usize, part: &'static str, found: usize, expected: u32 },
    #[error("map `{map}`, entry {number}: {errno}")]
    Refused { map: String, number: usize, errno: Errno },
}

impl Maps {
    /// Stores each entry, as user space would before the first packet.
    pub fn fill(&mut self, contents: &Contents) -> Result<(), ContentsError> {
        for (name, entries) in contents {
            let Some(id) = self.find(name) else {
                let known: Vec<_> = self.defs().map(|(_, def)| format!("`{}`", def.name)).collect();
                return Err(ContentsError::NoSuchMap { map: name.clone(), known: known.join(", ") });
            };
            let MapDef { kind, key_size, value_size, .. } = *self.def(id);
            if !entries.is_empty() && self.def(id).constant_data().is_some() {
                return Err(ContentsError::ReadOnly { map: name.clone() });
            }
            if !entries.is_empty() && !kind.holds_bytes() {
                return Err(ContentsError::Unsupported { map: name.clone(), kind });
            }
            for (number, Entry { key, value }) in (1..).zip(entries) {
                for (part, found, expected) in
                    [("key", key.len(), key_size), ("value", value.len(), value_size)]
                {
                    if found != expected as usize {
                        return Err(ContentsError::WrongSize {
                            map: name.clone(),
                            number,
                            part,
                            found,
                            expected,
                        });
                    }
                }
                self.update(id, key, value, 0).map_err(|errno| ContentsError::Refused {
                    map: name.clone(),
                    number,
                    errno,
                })?;
            }
        }
        Ok(())
    }

    /// The [`entries`](Self::entries) of every map that programs can update by key.
    pub fn contents(&self) -> Contents {
        let listed =
            self.defs().filter(|(_, def)| def.kind.supports(MapOp::Update) && def.constant_data().is_none());
        let entry = |(key, value): (Vec<u8>, &[u8])| Entry { key, value: value.to_vec() };
        listed
            .map(|(id, def)| (def.name.clone(), self.entries(id).into_iter().map(entry).collect()))
            .collect()
    }
}
