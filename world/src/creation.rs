//! Whether the kernel will create a map, as a loader asks it to.
//!
//! Each kind's demands were found by trying definitions on Linux, and a test keeps trying them. What
//! depends on the machine, such as its free memory and its number of CPUs, is taken to suffice.

use std::fmt;

use crate::{Holds, MapDef, MapKind, MapOp, Storage};

/// The `BPF_F_*` flags of maps, from bit 0 up.
#[rustfmt::skip]
const FLAG_NAMES: [&str; 13] = [
    "NO_PREALLOC", "NO_COMMON_LRU", "NUMA_NODE", "RDONLY", "WRONLY", "STACK_BUILD_ID", "ZERO_SEED",
    "RDONLY_PROG", "WRONLY_PROG", "CLONE", "MMAPABLE", "PRESERVE_ELEMS", "INNER_MAP",
];
const NO_PREALLOC: u32 = MapDef::NO_PREALLOC;
const NO_COMMON_LRU: u32 = 1 << 1;
const NUMA_NODE: u32 = 1 << 2;
/// `BPF_F_RDONLY` and `BPF_F_WRONLY`, which restrict user space.
const USER_ACCESS: u32 = 3 << 3;
const ZERO_SEED: u32 = 1 << 6;
const PROGRAM_ACCESS: u32 = MapDef::RDONLY_PROG | MapDef::WRONLY_PROG;
const ACCESS: u32 = USER_ACCESS | PROGRAM_ACCESS;
const MMAPABLE: u32 = 1 << 10;
const PRESERVE_ELEMS: u32 = 1 << 11;
const INNER_MAP: u32 = 1 << 12;

/// The most that the kernel's allocator gives in one piece, on a machine with 4 KiB pages.
const MAX_ALLOCATION: u32 = 4 << 20;
/// The same for memory that each CPU has a copy of.
const MAX_PER_CPU: u32 = 32 << 10;
/// A hash table's key and value share one allocation with 48 bytes of its own.
const MAX_HASH_ENTRY: u32 = MAX_ALLOCATION - 48 - 1;

/// The sizes that a key or a value may have.
#[derive(Clone, Copy)]
enum Sizes {
    Between(u32, u32),
    Either(u32, u32),
}

const fn exactly(size: u32) -> Sizes {
    Sizes::Between(size, size)
}

const fn up_to(size: u32) -> Sizes {
    Sizes::Between(1, size)
}

impl Sizes {
    fn allow(self, size: u32) -> bool {
        match self {
            Self::Between(least, most) => (least..=most).contains(&size),
            Self::Either(one, other) => size == one || size == other,
        }
    }
}

impl fmt::Display for Sizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Between(least, most) if least == most => write!(f, "{least}"),
            Self::Between(least, most) => write!(f, "{least} to {most}"),
            Self::Either(one, other) => write!(f, "{one} or {other}"),
        }
    }
}

/// What the kernel demands of the definition of one kind of map.
#[derive(Clone, Copy)]
pub(crate) struct Demands {
    key: Sizes,
    value: Sizes,
    most_entries: u32,
    allowed_flags: u32,
    needed_flags: u32,
    /// Loaders give it an entry for each CPU if it is declared with none.
    is_sized_by_loader: bool,
    may_have_lock: bool,
}

impl Demands {
    const fn new(key: Sizes, value: Sizes, allowed_flags: u32) -> Self {
        Self {
            key,
            value,
            most_entries: u32::MAX,
            allowed_flags,
            needed_flags: 0,
            is_sized_by_loader: false,
            may_have_lock: false,
        }
    }

    const fn hash(value: Sizes, allowed_flags: u32) -> Self {
        // The table of buckets must stay under 4 GiB.
        Self { most_entries: 1 << 27, ..Self::new(up_to(MAX_HASH_ENTRY), value, allowed_flags) }
    }

    const HASH_FLAGS: u32 = NUMA_NODE | ACCESS | ZERO_SEED;
    pub(crate) const HASH: Self =
        Self { may_have_lock: true, ..Self::hash(up_to(MAX_HASH_ENTRY), Self::HASH_FLAGS | NO_PREALLOC) };
    pub(crate) const PERCPU_HASH: Self =
        Self::hash(up_to(MAX_PER_CPU), Self::HASH_FLAGS & !NUMA_NODE | NO_PREALLOC);
    pub(crate) const LRU: Self = Self::hash(up_to(MAX_HASH_ENTRY), Self::HASH_FLAGS | NO_COMMON_LRU);
    pub(crate) const PERCPU_LRU: Self =
        Self::hash(up_to(MAX_PER_CPU), Self::HASH_FLAGS & !NUMA_NODE | NO_COMMON_LRU);
    pub(crate) const HASH_OF_MAPS: Self = Self::hash(exactly(4), Self::HASH_FLAGS | NO_PREALLOC);
    pub(crate) const ARRAY: Self = Self {
        may_have_lock: true,
        ..Self::new(exactly(4), up_to(i32::MAX as u32), NUMA_NODE | ACCESS | MMAPABLE | INNER_MAP)
    };
    pub(crate) const PERCPU_ARRAY: Self = Self::new(exactly(4), up_to(MAX_PER_CPU), ACCESS);
    pub(crate) const DESCRIPTORS: Self = Self::new(exactly(4), exactly(4), NUMA_NODE | USER_ACCESS);
    pub(crate) const EVENTS: Self = Self {
        is_sized_by_loader: true,
        ..Self::new(exactly(4), exactly(4), NUMA_NODE | USER_ACCESS | PRESERVE_ELEMS)
    };
    /// A key is a prefix length of four bytes, and then the data.
    pub(crate) const TRIE: Self = Self {
        needed_flags: NO_PREALLOC,
        ..Self::new(Sizes::Between(5, 260), up_to(MAX_ALLOCATION - 296), NO_PREALLOC | NUMA_NODE | ACCESS)
    };
    pub(crate) const DEVICES: Self = Self::new(exactly(4), Sizes::Either(4, 8), NUMA_NODE | USER_ACCESS);
    /// No kernel is built for more CPUs than this.
    pub(crate) const CPUS: Self =
        Self { most_entries: 8192, ..Self::new(exactly(4), Sizes::Either(4, 8), NUMA_NODE) };
    pub(crate) const XDP_SOCKETS: Self = Self::new(exactly(4), exactly(4), NUMA_NODE | USER_ACCESS);
    pub(crate) const SOCKETS: Self = Self::new(exactly(4), Sizes::Either(4, 8), NUMA_NODE | USER_ACCESS);
    pub(crate) const HASH_OF_SOCKETS: Self = Self { key: up_to(512), ..Self::SOCKETS };
    pub(crate) const QUEUE: Self = Self::new(exactly(0), up_to(MAX_ALLOCATION), NUMA_NODE | ACCESS);
    pub(crate) const BLOOM_FILTER: Self = Self::new(exactly(0), up_to(MAX_ALLOCATION), Self::HASH_FLAGS);
    /// libbpf rounds the size up to a power of two pages, as the kernel wants it.
    pub(crate) const RING: Self =
        Self { most_entries: 1 << 31, ..Self::new(exactly(0), exactly(0), NUMA_NODE) };
}

/// Why the kernel will not create a map. It is displayed as a clause about the map, such as "its keys
/// have 8 bytes, and those of an array have 4".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
#[non_exhaustive]
pub struct InvalidMap {
    /// What is wrong with the definition.
    pub reason: String,
    /// What to change in it.
    pub fix: String,
}

fn invalid(reason: impl Into<String>, fix: impl Into<String>) -> Result<(), InvalidMap> {
    Err(InvalidMap { reason: reason.into(), fix: fix.into() })
}

/// The name of the lowest flag in `flags`.
fn flag_name(flags: u32) -> String {
    let bit = flags.trailing_zeros();
    FLAG_NAMES
        .get(bit as usize)
        .map_or_else(|| format!("{:#x}", 1u32 << bit), |name| format!("`BPF_F_{name}`"))
}

impl MapDef {
    /// Whether the kernel will create this map on the host. A kind that is not modelled passes.
    pub fn check_creation(&self) -> Result<(), InvalidMap> {
        if self.kind == MapKind(0) {
            return invalid("it has no type", "give it one, such as `BPF_MAP_TYPE_HASH`");
        }
        // Linux adds a type about once a year.
        if self.kind.0 > 63 {
            return invalid(format!("there is no map type {}", self.kind), "use a `BPF_MAP_TYPE_` constant");
        }
        let Some(demands) = self.kind.demands() else { return Ok(()) };
        self.check_sizes(demands)?;
        self.check_flags(demands)?;
        if self.spin_lock.is_some() && !demands.may_have_lock {
            let reason = format!("a map of type {} cannot have a `bpf_spin_lock` in its values", self.kind);
            return invalid(reason, "use a plain hash map or array, or remove the lock");
        }
        if self.timer.is_some() && !self.kind.supports(MapOp::Timer) {
            let reason = format!("a map of type {} cannot have a `bpf_timer` in its values", self.kind);
            return invalid(reason, "use a hash map, an LRU hash map or an array, or remove the timer");
        }
        if self.spin_lock.or(self.timer).is_some() && self.flags & PROGRAM_ACCESS != 0 {
            let flag = flag_name(self.flags & PROGRAM_ACCESS);
            return invalid(format!("it has both {flag} and a lock or a timer"), format!("remove {flag}"));
        }
        match (&self.inner, self.kind.holds()) {
            (Some(inner), Holds::Maps) => inner.check_as_inner(),
            (None, Holds::Maps) => {
                invalid("its inner maps are not declared", "add `__array(values, struct { ... })`")
            }
            _ => Ok(()),
        }
    }

    fn check_as_inner(&self) -> Result<(), InvalidMap> {
        if matches!(self.kind.holds(), Holds::Maps | Holds::Programs) {
            return invalid(format!("a map cannot hold maps of type {}", self.kind), "use one level of maps");
        }
        self.check_creation().or_else(|inner| invalid(format!("as to its inner maps, {inner}"), inner.fix))
    }

    fn check_sizes(&self, demands: &Demands) -> Result<(), InvalidMap> {
        let kind = self.kind;
        for (part, size, sizes) in
            [("key", self.key_size, demands.key), ("value", self.value_size, demands.value)]
        {
            if !sizes.allow(size) {
                let fix = if sizes.allow(0) {
                    format!("declare no {part}")
                } else {
                    format!("declare a {part} of {sizes} bytes")
                };
                return invalid(format!("its {part}s have {size} bytes, and type {kind} takes {sizes}"), fix);
            }
        }
        let is_hashed = matches!(kind.storage(), Storage::Hash | Storage::LruHash);
        if is_hashed && u64::from(self.key_size) + u64::from(self.value_size) > MAX_HASH_ENTRY.into() {
            return invalid("a key and a value together take 4 MiB or more", "make them smaller");
        }
        if self.max_entries == 0 && !demands.is_sized_by_loader {
            return invalid("its `max_entries` is 0 or missing", "set `max_entries`");
        }
        if self.max_entries > demands.most_entries {
            let (entries, most) = (self.max_entries, demands.most_entries);
            let reason = format!("its `max_entries` is {entries}, and type {kind} takes at most {most}");
            return invalid(reason, "lower `max_entries`");
        }
        Ok(())
    }

    fn check_flags(&self, demands: &Demands) -> Result<(), InvalidMap> {
        let (surplus, missing) = (self.flags & !demands.allowed_flags, demands.needed_flags & !self.flags);
        if surplus != 0 {
            let flag = flag_name(surplus);
            let reason = format!("type {} does not take the flag {flag}", self.kind);
            return invalid(reason, format!("remove {flag} from `map_flags`"));
        }
        if missing != 0 {
            let flag = flag_name(missing);
            return invalid(
                format!("type {} needs the flag {flag}", self.kind),
                format!("add {flag} to `map_flags`"),
            );
        }
        for pair in [USER_ACCESS, PROGRAM_ACCESS, NO_COMMON_LRU | NUMA_NODE] {
            if self.flags & pair == pair {
                let (one, other) = (flag_name(pair), flag_name(pair & (pair - 1)));
                return invalid(format!("it has both {one} and {other}"), "remove one of them");
            }
        }
        Ok(())
    }
}
