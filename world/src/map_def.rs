//! How a program declares its maps.

use std::fmt;
use std::sync::Arc;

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

/// The kernel's number for a type of map. It is displayed as bpftool does, such as `percpu_array`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MapKind(pub u32);

macro_rules! map_kinds {
    ($($name:ident = $number:literal,)*) => {
        impl MapKind {
            $(
                #[doc = concat!("`BPF_MAP_TYPE_", stringify!($name), "`.")]
                pub const $name: Self = Self($number);
            )*
            const NAMES: &[(Self, &str)] = &[$((Self::$name, stringify!($name))),*];
        }
    };
}

map_kinds! {
    HASH = 1, ARRAY = 2, PROG_ARRAY = 3, PERF_EVENT_ARRAY = 4, PERCPU_HASH = 5, PERCPU_ARRAY = 6,
    STACK_TRACE = 7, CGROUP_ARRAY = 8, LRU_HASH = 9, LRU_PERCPU_HASH = 10, LPM_TRIE = 11,
    ARRAY_OF_MAPS = 12, HASH_OF_MAPS = 13, DEVMAP = 14, SOCKMAP = 15, CPUMAP = 16, XSKMAP = 17,
    SOCKHASH = 18, CGROUP_STORAGE = 19, REUSEPORT_SOCKARRAY = 20, PERCPU_CGROUP_STORAGE = 21,
    QUEUE = 22, STACK = 23, SK_STORAGE = 24, DEVMAP_HASH = 25, STRUCT_OPS = 26, RINGBUF = 27,
    INODE_STORAGE = 28, TASK_STORAGE = 29, BLOOM_FILTER = 30, USER_RINGBUF = 31, CGRP_STORAGE = 32,
    ARENA = 33,
}

impl MapKind {
    /// The type with this name, in either letter case and without `BPF_MAP_TYPE_`.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::NAMES.iter().find(|(_, known)| known.eq_ignore_ascii_case(name)).map(|&(kind, _)| kind)
    }

    /// Whether each CPU has its own copy of every value.
    pub fn is_per_cpu(self) -> bool {
        matches!(
            self,
            Self::PERCPU_HASH | Self::PERCPU_ARRAY | Self::LRU_PERCPU_HASH | Self::PERCPU_CGROUP_STORAGE
        )
    }

    /// Whether this is a plain or per-CPU array.
    pub fn is_array(self) -> bool {
        matches!(self, Self::ARRAY | Self::PERCPU_ARRAY)
    }

    /// Whether this is a plain or per-CPU hash table, which evicts nothing.
    pub fn is_hash(self) -> bool {
        matches!(self, Self::HASH | Self::PERCPU_HASH)
    }

    /// Whether [`Maps`](crate::Maps) holds entries for this type.
    pub fn has_entries(self) -> bool {
        self.is_array() || self.is_hash()
    }
}

impl fmt::Display for MapKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Self::NAMES.iter().find(|(kind, _)| kind == self) {
            Some((_, name)) => f.pad(&name.to_ascii_lowercase()),
            None => f.pad(&self.0.to_string()),
        }
    }
}

/// A map as an object declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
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
    /// For a map of maps, what the maps in it look like.
    pub inner: Option<Arc<MapDef>>,
}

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
            inner: None,
        }
    }

    /// A section of global data, which is an array of one value: `bytes`, then zeros up to `size`.
    pub fn global_data(name: &str, bytes: &[u8], size: u32, read_only: bool) -> Self {
        let flags = if read_only { Self::RDONLY_PROG } else { 0 };
        Self { flags, data: Some(bytes.into()), ..Self::new(name, MapKind::ARRAY, 4, size, 1) }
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
