//! The maps, and the search for a longest prefix in them. The loader gives each map the capacity that the rules need.

use core::ptr;

use aya_ebpf::{
    btf_maps::{Array, HashMap},
    macros::btf_map,
};
use xdp_prog::Counter;

use crate::headers::{Allowance, opaque};
use crate::layout::{
    CHUNK_WORDS, Field, IPV4_SEARCH, IPV6_SEARCH, ROPE_BITS, SWITCHED, Search, Setting, UNLISTED, bit_tag,
    prefix_tag,
};
use crate::settings;

/// For each side a class or an outcome in the low half, and a rope in the high half.
#[repr(C)]
struct Sides {
    sides: [u64; 2],
    /// The host's kernel updates a value in place only if it has a lock. The program does not take it.
    lock: u64,
}

#[repr(C)]
pub struct Vector {
    /// A bit for each rule that the class does not rule out.
    pub bits: [u64; CHUNK_WORDS],
    /// The best outcome of the rules that ask for no other field.
    pub outcome: u32,
}

#[repr(C)]
struct Traffic {
    packets: Counter,
    bytes: Counter,
}

#[btf_map(name = "rules_switch")]
static SWITCH: Array<u32, 1> = Array::new();

#[btf_map(name = "rules_ports")]
static PORTS: HashMap<u32, Sides, 1> = HashMap::new();

#[btf_map(name = "rules_narrow")]
static NARROW: HashMap<[u32; 2], Sides, 1> = HashMap::new();

#[btf_map(name = "rules_wide")]
static WIDE: HashMap<[u64; 3], Sides, 1> = HashMap::new();

#[btf_map(name = "rules_vectors")]
static VECTORS: HashMap<[u32; 2], Vector, 1> = HashMap::new();

#[btf_map(name = "rules_counters")]
static COUNTERS: Array<Traffic, 32> = Array::new();

#[inline(always)]
pub fn count(index: u32, length: u32) {
    if let Some(traffic) = COUNTERS.get(index) {
        traffic.packets.add(1);
        traffic.bytes.add(length.into());
    }
}

/// The tables, seen from the side that is in force.
#[derive(Clone, Copy)]
pub struct Tables {
    side: u32,
}

impl Tables {
    /// A packet reads the switch once, and so sees only one set of rules.
    #[inline(always)]
    pub fn in_force() -> Self {
        match settings::get(Setting::Side) {
            SWITCHED => Self { side: SWITCH.get(0).map_or(0, |side| *side) },
            side => Self { side },
        }
    }

    /// Turns the `index` of the fallback's counter into that of the port's. An entry holds the bits that differ.
    #[inline(always)]
    pub fn port(self, key: u32, index: u32) -> u32 {
        let Some(entry) = PORTS.get_ptr(key) else { return index };
        // SAFETY: as in `choose`. Only the low half of each side is read.
        let low_half =
            |side: usize| unsafe { ptr::read_volatile((&raw const (*entry).sides[side]).cast::<u32>()) };
        let [first, second] = [low_half(0), low_half(1)];
        index ^ if self.side == 0 { first } else { second }
    }

    #[inline(always)]
    pub fn chunk(self, number: u32) -> Chunk {
        Chunk(number << 1 | self.side)
    }

    #[inline(always)]
    pub fn narrow(self, field: Field, search: Search, value: u32) -> u32 {
        self.search_narrow(prefix_tag(field, 0), search.rope, value)
    }

    #[inline(always)]
    pub fn wide(self, field: Field, search: Search, [high, low]: [u64; 2]) -> u32 {
        self.search_wide(prefix_tag(field, 0), search.rope, high, low)
    }

    #[inline(never)]
    fn search_narrow(self, tag: u32, rope: u32, value: u32) -> u32 {
        let mut search = Progress::new(rope, IPV4_SEARCH);
        loop {
            let nibbles = search.nibbles();
            let key = [tag | nibbles, value >> (32 - opaque(4 * nibbles))];
            if search.step(self.choose(NARROW.get_ptr(key))).is_none() {
                return search.best;
            }
        }
    }

    #[inline(never)]
    fn search_wide(self, tag: u32, rope: u32, high: u64, low: u64) -> u32 {
        let mut search = Progress::new(rope, IPV6_SEARCH);
        loop {
            let nibbles = search.nibbles();
            let (tag, shift) = ((tag | nibbles).into(), (128 - opaque(4 * nibbles)) & 63);
            let key = if nibbles > 16 { [tag, high, low >> shift] } else { [tag, high >> shift, 0] };
            if search.step(self.choose(WIDE.get_ptr(key))).is_none() {
                return search.best;
            }
        }
    }

    /// This side of an entry, or 0. Both are read, since a card cannot index a value.
    #[inline(always)]
    fn choose(self, entry: Option<*const Sides>) -> u64 {
        let Some(entry) = entry else { return 0 };
        // SAFETY: the kernel keeps the entry's memory valid until the program ends.
        let [first, second] =
            unsafe { [ptr::read_volatile(&(*entry).sides[0]), ptr::read_volatile(&(*entry).sides[1])] };
        if self.side == 0 { first } else { second }
    }
}

/// The number of a chunk and the side, in one register.
#[derive(Clone, Copy)]
pub struct Chunk(u32);

impl Chunk {
    #[inline(always)]
    pub fn vector(self, selector: u32) -> Option<&'static Vector> {
        // SAFETY: the program only reads the entry, and nothing writes to the side that is in force.
        unsafe { VECTORS.get([selector, opaque(self.0)]) }
    }

    /// The outcome of the rule that has this one bit of a vector's 32-bit word.
    #[inline(always)]
    pub fn rule(self, word: u32, bit: u32) -> u32 {
        Tables { side: self.0 & 1 }.choose(NARROW.get_ptr([bit_tag(self.0 >> 1, word), bit])) as u32
    }
}

/// A binary search on prefix lengths. A hit gives the best match so far and the longer lengths to try; after a miss the
/// next shorter one is tried.
struct Progress {
    best: u32,
    rope: u32,
    allowance: Allowance,
}

impl Progress {
    #[inline(always)]
    fn new(rope: u32, deepest: Search) -> Self {
        Self { best: UNLISTED, rope, allowance: Allowance(deepest.depth) }
    }

    #[inline(always)]
    fn nibbles(&self) -> u32 {
        self.rope & ((1 << ROPE_BITS) - 1)
    }

    /// Takes in what the lookup found, and returns `None` if the search is over.
    #[inline(always)]
    fn step(&mut self, found: u64) -> Option<()> {
        self.rope >>= ROPE_BITS;
        if found as u32 != 0 {
            (self.best, self.rope) = (found as u32, (found >> 32) as u32);
        }
        self.allowance.spend().filter(|()| self.rope != 0)
    }
}
