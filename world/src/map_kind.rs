//! The table of map kinds: how each stores what, what helpers can do with it, what the kernel demands of
//! its definition, and what becomes of it on the card.

use std::fmt;

use serde::{Deserialize, Serialize};

use self::MapOp::{
    ForEach, Lookup, LookupOnCpu, Output, Pop, Push, Redirect, Ring, TailCall, TestCgroup, Timer, Update,
};
use crate::creation::Demands;

/// The kernel's number for a type of map. It is displayed as bpftool does, such as `percpu_array`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MapKind(pub u32);

/// How a kind of map finds an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Storage {
    /// By an index, and every entry exists.
    Array,
    /// By an index, and an entry is missing until it is written.
    Slots,
    /// By its whole key. A full table refuses new keys.
    Hash,
    /// By its whole key. A full table evicts an entry that has not been used for long.
    LruHash,
    /// By the longest prefix that matches.
    Trie,
    /// It has no keys, and the oldest value comes out first.
    Queue,
    /// It has no keys, and the newest value comes out first.
    Stack,
    /// It carries records to or from user space. `max_entries` counts bytes.
    Ring,
    /// In some other way.
    Other,
}

/// What the values of a kind of map stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Holds {
    /// The program's own bytes.
    Data,
    /// Programs, for tail calls.
    Programs,
    /// Other maps.
    Maps,
    /// Perf event buffers.
    Events,
    /// Network devices, by their index. A program may read a value but not write it.
    Devices,
    /// Queues to other CPUs, by their length.
    Cpus,
    /// AF_XDP sockets.
    XdpSockets,
    /// Other sockets.
    Sockets,
    /// Something else of the kernel's.
    Other,
}

/// What a helper does with a map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MapOp {
    /// It looks up a key.
    Lookup,
    /// It looks up a key as another CPU sees it.
    LookupOnCpu,
    /// It updates or deletes a key.
    Update,
    /// It calls a function for each entry.
    ForEach,
    /// It pushes a value, or peeks at one.
    Push,
    /// It pops a value.
    Pop,
    /// It continues in a program.
    TailCall,
    /// It sends a perf event.
    Output,
    /// It uses a ring buffer.
    Ring,
    /// It chooses where a packet goes.
    Redirect,
    /// It tests whether a packet is of a cgroup.
    TestCgroup,
    /// It sets up a timer in a value.
    Timer,
}

/// What the driver does with a kind of map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnCard {
    /// It is created on the card.
    Held,
    /// It stays on the host, and an offloaded program may use it there.
    OnHost,
    /// An offloaded program cannot use it.
    Lacking,
}

/// What can stand in on the card for a kind of map that it lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MapReplacement {
    /// The kind that takes its place; `None` if code does.
    pub kind: Option<MapKind>,
    /// How to make the change in the program's source.
    pub advice: &'static str,
}

/// A kind's row in the table.
#[derive(Clone, Copy)]
struct Row {
    storage: Storage,
    holds: Holds,
    ops: &'static [MapOp],
    is_per_cpu: bool,
    on_card: OnCard,
    replacement: Option<MapReplacement>,
    demands: Option<Demands>,
}

const fn row(storage: Storage, holds: Holds, ops: &'static [MapOp], demands: Demands) -> Row {
    Row { storage, holds, ops, demands: Some(demands), ..UNMODELLED }
}

/// A kind that is of no use to XDP and TC programs, or whose use is not modelled.
const UNMODELLED: Row = Row {
    storage: Storage::Other,
    holds: Holds::Other,
    ops: &[],
    is_per_cpu: false,
    on_card: OnCard::Lacking,
    replacement: None,
    demands: None,
};

const fn table(storage: Storage, demands: Demands) -> Row {
    row(storage, Holds::Data, &[Lookup, Update, ForEach, Timer], demands)
}

const fn per_cpu_table(storage: Storage, demands: Demands) -> Row {
    Row { is_per_cpu: true, ..row(storage, Holds::Data, &[Lookup, Update, ForEach, LookupOnCpu], demands) }
}

impl Row {
    const fn on_card(self, on_card: OnCard) -> Self {
        Self { on_card, ..self }
    }

    const fn replaced_by(self, kind: Option<MapKind>, advice: &'static str) -> Self {
        Self { replacement: Some(MapReplacement { kind, advice }), ..self }
    }
}

const SHARE: &str = "use a shared array or hash map, and count with atomic adds";
const EVICT: &str = "use a plain hash map, and evict from user space";
const MASK: &str = "look the masked address up in a hash map, once for each prefix length in use";

macro_rules! map_kinds {
    ($($name:ident = $number:literal => $row:expr,)*) => {
        impl MapKind {
            $(
                #[doc = concat!("`BPF_MAP_TYPE_", stringify!($name), "`.")]
                pub const $name: Self = Self($number);
            )*
            const NAMES: &[(Self, &str)] = &[$((Self::$name, stringify!($name))),*];

            fn row(self) -> &'static Row {
                match self {
                    $(Self::$name => &const { $row },)*
                    _ => &UNMODELLED,
                }
            }
        }
    };
}

map_kinds! {
    HASH = 1 => table(Storage::Hash, Demands::HASH).on_card(OnCard::Held),
    ARRAY = 2 => table(Storage::Array, Demands::ARRAY).on_card(OnCard::Held),
    PROG_ARRAY = 3 => row(Storage::Slots, Holds::Programs, &[TailCall], Demands::DESCRIPTORS)
        .replaced_by(None, "call the other programs as static functions"),
    PERF_EVENT_ARRAY = 4 => row(Storage::Slots, Holds::Events, &[Output], Demands::EVENTS)
        .on_card(OnCard::OnHost),
    PERCPU_HASH = 5 => per_cpu_table(Storage::Hash, Demands::PERCPU_HASH)
        .replaced_by(Some(MapKind::HASH), SHARE),
    PERCPU_ARRAY = 6 => per_cpu_table(Storage::Array, Demands::PERCPU_ARRAY)
        .replaced_by(Some(MapKind::ARRAY), SHARE),
    STACK_TRACE = 7 => UNMODELLED,
    CGROUP_ARRAY = 8 => row(Storage::Slots, Holds::Other, &[TestCgroup], Demands::DESCRIPTORS),
    LRU_HASH = 9 => table(Storage::LruHash, Demands::LRU).replaced_by(Some(MapKind::HASH), EVICT),
    LRU_PERCPU_HASH = 10 => per_cpu_table(Storage::LruHash, Demands::PERCPU_LRU)
        .replaced_by(Some(MapKind::HASH), EVICT),
    LPM_TRIE = 11 => row(Storage::Trie, Holds::Data, &[Lookup, Update], Demands::TRIE)
        .replaced_by(Some(MapKind::HASH), MASK),
    ARRAY_OF_MAPS = 12 => row(Storage::Slots, Holds::Maps, &[Lookup], Demands::DESCRIPTORS),
    HASH_OF_MAPS = 13 => row(Storage::Hash, Holds::Maps, &[Lookup], Demands::HASH_OF_MAPS),
    DEVMAP = 14 => row(Storage::Slots, Holds::Devices, &[Lookup, Redirect], Demands::DEVICES),
    SOCKMAP = 15 => row(Storage::Slots, Holds::Sockets, &[Lookup], Demands::SOCKETS),
    CPUMAP = 16 => row(Storage::Slots, Holds::Cpus, &[Redirect], Demands::CPUS),
    XSKMAP = 17 => row(Storage::Slots, Holds::XdpSockets, &[Lookup, Redirect], Demands::XDP_SOCKETS),
    SOCKHASH = 18 => row(Storage::Hash, Holds::Sockets, &[Lookup], Demands::HASH_OF_SOCKETS),
    CGROUP_STORAGE = 19 => UNMODELLED,
    REUSEPORT_SOCKARRAY = 20 => UNMODELLED,
    PERCPU_CGROUP_STORAGE = 21 => Row { is_per_cpu: true, ..UNMODELLED },
    QUEUE = 22 => row(Storage::Queue, Holds::Data, &[Push, Pop], Demands::QUEUE),
    STACK = 23 => row(Storage::Stack, Holds::Data, &[Push, Pop], Demands::QUEUE),
    SK_STORAGE = 24 => UNMODELLED,
    DEVMAP_HASH = 25 => row(Storage::Hash, Holds::Devices, &[Lookup, Redirect], Demands::DEVICES),
    STRUCT_OPS = 26 => UNMODELLED,
    RINGBUF = 27 => row(Storage::Ring, Holds::Other, &[Ring], Demands::RING)
        .replaced_by(Some(MapKind::PERF_EVENT_ARRAY), "send records through a perf event array"),
    INODE_STORAGE = 28 => UNMODELLED,
    TASK_STORAGE = 29 => UNMODELLED,
    BLOOM_FILTER = 30 => row(Storage::Other, Holds::Other, &[Push], Demands::BLOOM_FILTER),
    USER_RINGBUF = 31 => row(Storage::Ring, Holds::Other, &[], Demands::RING),
    CGRP_STORAGE = 32 => UNMODELLED,
    ARENA = 33 => UNMODELLED,
}

impl MapKind {
    /// Every type that has a name.
    pub fn all() -> impl Iterator<Item = Self> {
        Self::NAMES.iter().map(|&(kind, _)| kind)
    }

    /// The type with this name, in either letter case and without `BPF_MAP_TYPE_`.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::NAMES.iter().find(|(_, known)| known.eq_ignore_ascii_case(name)).map(|&(kind, _)| kind)
    }

    /// How it finds an entry.
    pub fn storage(self) -> Storage {
        self.row().storage
    }

    /// What its values stand for.
    pub fn holds(self) -> Holds {
        self.row().holds
    }

    /// Whether the verifier lets an XDP or TC program do this with it.
    pub fn supports(self, op: MapOp) -> bool {
        self.row().ops.contains(&op)
    }

    /// What the driver does with it.
    pub fn on_card(self) -> OnCard {
        self.row().on_card
    }

    /// What can stand in for it on the card.
    pub fn replacement(self) -> Option<MapReplacement> {
        self.row().replacement
    }

    pub(crate) fn demands(self) -> Option<&'static Demands> {
        self.row().demands.as_ref()
    }

    /// Whether each CPU has its own copy of every value.
    pub fn is_per_cpu(self) -> bool {
        self.row().is_per_cpu
    }

    /// Whether this is a plain or per-CPU array.
    pub fn is_array(self) -> bool {
        self.storage() == Storage::Array
    }

    /// Whether this is a plain or per-CPU hash table, which evicts nothing.
    pub fn is_hash(self) -> bool {
        self.storage() == Storage::Hash && self.holds() == Holds::Data
    }

    /// Whether this is an [array](Self::is_array) or a [hash table](Self::is_hash).
    pub fn has_entries(self) -> bool {
        self.is_array() || self.is_hash()
    }

    /// Whether its entries are bytes, which [`Maps`](crate::Maps) holds and user space can give it.
    pub fn holds_bytes(self) -> bool {
        matches!(self.holds(), Holds::Data | Holds::Devices | Holds::Cpus | Holds::XdpSockets)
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
