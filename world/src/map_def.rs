//! How a program declares its maps.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{DataType, MapKind};

/// A map's position among its object's maps, in declaration order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MapId(pub u32);

impl MapId {
    /// The position as an index into a list of maps.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for MapId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A map as an object declares it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MapDef {
    /// The variable's name or, for global data, the section's.
    pub name: String,
    /// The type of map.
    pub kind: MapKind,
    /// Bytes in a key.
    pub key_size: u32,
    /// Bytes in a value.
    pub value_size: u32,
    /// The most entries that it holds.
    pub max_entries: u32,
    /// The `BPF_F_*` flags that it is created with.
    pub flags: u32,
    /// For global data, the bytes that its one value starts with; any beyond them are zero.
    pub data: Option<Arc<[u8]>>,
    /// The offset of the `bpf_spin_lock` in a value, if BTF shows one.
    pub spin_lock: Option<u32>,
    /// The offset of the `bpf_timer` in a value, if BTF shows one.
    pub timer: Option<u32>,
    /// For a map of maps, what the maps in it look like.
    pub inner: Option<Arc<MapDef>>,
    /// For a program array or a map of maps, the name of the program or map that each key starts with.
    pub values: BTreeMap<u32, String>,
    /// Loaders are asked to pin it by its name, and to reuse a map that is pinned there.
    pub pinned: bool,
    /// What the source says of it, beyond what the kernel needs.
    pub declaration: Declaration,
}

/// What a program's source says of a map. It changes nothing that a program does, so all are equal.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Declaration {
    /// The type of the keys.
    pub key: Option<Arc<DataType>>,
    /// The type of the values; for global data, a struct of its variables.
    pub value: Option<Arc<DataType>>,
    /// It is read-only data in which no variable is global or `volatile`, so that no loader has reason to set
    /// one: it has only constants, strings and initializers.
    pub is_fixed: bool,
}

impl PartialEq for Declaration {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Declaration {}

impl MapDef {
    /// `BPF_F_NO_PREALLOC`.
    pub const NO_PREALLOC: u32 = 1;
    /// `BPF_F_RDONLY_PROG`: programs may not write the values.
    pub const RDONLY_PROG: u32 = 1 << 7;
    /// `BPF_F_WRONLY_PROG`: programs may not read the values.
    pub const WRONLY_PROG: u32 = 1 << 8;

    /// A declared map, with no flags.
    pub fn new(name: &str, kind: MapKind, key_size: u32, value_size: u32, max_entries: u32) -> Self {
        Self {
            name: name.to_owned(),
            kind,
            key_size,
            value_size,
            max_entries,
            flags: 0,
            data: None,
            spin_lock: None,
            timer: None,
            inner: None,
            values: BTreeMap::new(),
            pinned: false,
            declaration: Declaration::default(),
        }
    }

    /// A section of global data, which is an array of one value: `bytes`, then zeros up to `size`.
    pub fn global_data(name: &str, bytes: &[u8], size: u32, read_only: bool) -> Self {
        let flags = if read_only { Self::RDONLY_PROG } else { 0 };
        Self { flags, data: Some(bytes.into()), ..Self::new(name, MapKind::ARRAY, 4, size, 1) }
    }

    /// The type of the keys, if one is declared and they still have its size.
    pub fn key_type(&self) -> Option<&DataType> {
        self.declaration.key.as_deref().filter(|key| key.size == self.key_size)
    }

    /// The type of the values, if one is declared and they still have its size.
    pub fn value_type(&self) -> Option<&DataType> {
        self.declaration.value.as_deref().filter(|value| value.size == self.value_size)
    }

    /// The size that loaders give a ring buffer: `max_entries`, rounded up to a power of two pages.
    pub fn ring_bytes(&self) -> u64 {
        u64::from(self.max_entries).next_power_of_two().max(4096)
    }

    /// Whether this is `.data`, `.bss`, `.rodata` or the like.
    pub fn is_global_data(&self) -> bool {
        self.data.is_some()
    }

    /// Whether programs may only read the values.
    pub fn is_read_only(&self) -> bool {
        self.flags & Self::RDONLY_PROG != 0
    }

    /// The whole contents of read-only global data, which the loader freezes and so are constants.
    pub fn constant_data(&self) -> Option<&[u8]> {
        self.data.as_deref().filter(|data| self.is_read_only() && data.len() == self.value_size as usize)
    }
}
