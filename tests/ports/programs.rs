//! Seeded programs that use what the card lacks: each looks up a few maps, and reads, counts in and stores to
//! their values. All that it reads goes into R9, which ends up in the packet and the verdict.

use fastrand::Rng;
use xdpfit::Program;
use xdpfit::bpf::MapDef;
use xdpfit::world::Storage;

/// The bytes that a program may take from its packet.
pub(crate) const PACKET_BYTES: usize = 64;
/// Keys are made of few values, so that packets and user space meet in the same entries.
const KEY_BYTES: [u8; 4] = [0, 1, 0x80, 0x81];

const KINDS: [&str; 8] =
    ["hash", "array", "percpu_hash", "percpu_array", "lru_hash", "lpm_trie", "lpm_trie", "global"];
const VALUE_SIZES: [u32; 7] = [8, 8, 16, 24, 56, 72, 136];
/// Offsets in the frame.
const KEY: i32 = -24;
const VALUE: i32 = -200;

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Read,
    Count,
    PlainCount,
    Store,
}

struct Map {
    name: String,
    kind: &'static str,
    key_size: u32,
    value_size: u32,
    /// The offset, the size and the uses of each field that the program knows.
    fields: Vec<(u32, u32, Vec<Use>)>,
}

impl Map {
    fn new(rng: &mut Rng, number: usize) -> Self {
        let (kind, value_size) = (rng.choice(KINDS).unwrap(), rng.choice(VALUE_SIZES).unwrap());
        let key_size = match kind {
            "lpm_trie" => rng.choice([8, 12, 20]).unwrap(),
            "hash" | "lru_hash" => rng.choice([4, 8]).unwrap(),
            _ => 4,
        };
        let mut offsets = Vec::from_iter((0..value_size).step_by(8));
        rng.shuffle(&mut offsets);
        offsets.truncate(rng.usize(1..=3));
        let field = |offset| match rng.u8(..8) {
            0..3 => (offset, 1 << rng.u32(..4), vec![Use::Read]),
            3 | 4 => (offset, 4 << rng.u32(..2), vec![Use::Count]),
            5 => (offset, 4 << rng.u32(..2), vec![Use::PlainCount]),
            6 => (offset, 4 << rng.u32(..2), vec![Use::Count, Use::Read]),
            _ => (offset, 1 << rng.u32(..4), vec![Use::Read, Use::Store]),
        };
        let name = if kind == "global" { format!(".data.m{number}") } else { format!("m{number}") };
        Self { name, kind, key_size, value_size, fields: offsets.into_iter().map(field).collect() }
    }

    fn declaration(&self, rng: &mut Rng) -> String {
        let Self { name, kind, key_size, value_size, .. } = self;
        match *kind {
            "global" => format!(
                ".data {name} size={value_size} {}",
                hex::encode(Vec::from_iter((0..*value_size).map(|_| rng.u8(..))))
            ),
            "array" | "percpu_array" => format!(".map {name} {kind} key=4 value={value_size} entries=2"),
            "lpm_trie" => format!(".map {name} {kind} key={key_size} value={value_size} entries=512 flags=1"),
            _ => format!(".map {name} {kind} key={key_size} value={value_size} entries=4096"),
        }
    }

    /// Leaves a key in the frame, from the packet.
    fn key(&self, rng: &mut Rng) -> String {
        let mask = if self.kind.ends_with("array") { 3 } else { 0x81 };
        let word = |offset: i32| match offset {
            0 if self.kind == "lpm_trie" => {
                format!("r1 = {}\n *(u32 *)(r10 {KEY:+}) = r1\n", 8 * (self.key_size - 4) - rng.u32(..2))
            }
            _ => format!(
                "r1 = *(u8 *)(r6 + {})\n w1 &= {mask}\n *(u32 *)(r10 {:+}) = r1\n",
                rng.usize(..4),
                KEY + offset
            ),
        };
        (0..self.key_size as i32).step_by(4).map(word).collect()
    }

    fn call(&self, helper: &str) -> String {
        format!("r1 = map[{}]\n r2 = r10\n r2 += {KEY}\n call bpf_map_{helper}_elem\n", self.name)
    }

    /// Uses the fields of the value at R0.
    fn accesses(&self, rng: &mut Rng) -> String {
        let mut text = String::new();
        for (offset, size, uses) in &self.fields {
            let place = format!("*(u{} *)(r0 + {offset})", 8 * size);
            let addend = format!("r1 = *(u8 *)(r6 + {})\n", rng.usize(..PACKET_BYTES));
            for kind in uses {
                text += &match kind {
                    Use::Read => format!("r1 = {place}\n r9 ^= r1\n r1 >>= 32\n r9 += r1\n"),
                    Use::Count => format!("{addend} lock {place} += r1\n"),
                    Use::PlainCount => format!("{addend} r2 = {place}\n r2 += r1\n {place} = r2\n"),
                    Use::Store => format!("{place} = r9\n"),
                };
            }
        }
        text
    }

    /// Inserts an entry whose fields start at small numbers.
    fn insertion(&self, rng: &mut Rng) -> String {
        let word = |offset: u32| {
            let is_field = self.fields.iter().any(|field| field.0 == offset);
            format!(
                "r1 = {}\n *(u64 *)(r10 {:+}) = r1\n",
                if is_field { rng.u8(..3) } else { 0 },
                VALUE + offset as i32
            )
        };
        let value: String = (0..self.value_size).step_by(8).map(word).collect();
        format!("{value} r3 = r10\n r3 += {VALUE}\n r4 = {}\n {}", rng.u8(..2), self.call("update"))
    }

    fn statement(&self, rng: &mut Rng, label: usize) -> String {
        if self.kind == "global" {
            return format!("r0 = &map[{}] + 0\n {}", self.name, self.accesses(rng));
        }
        let (key, accesses) = (self.key(rng), self.accesses(rng));
        let is_hash = self.kind.ends_with("hash");
        let on_miss = if is_hash && rng.bool() { self.insertion(rng) } else { "r9 += 1\n".to_owned() };
        let on_hit = if is_hash && rng.u8(..8) == 0 { self.call("delete") } else { String::new() };
        let lookup = self.call("lookup");
        format!(
            "{key} {lookup} if r0 == 0 goto miss{label}\n {accesses} {on_hit} goto done{label}\n miss{label}:\n {on_miss} done{label}:\n"
        )
    }
}

fn event(rng: &mut Rng, label: usize) -> String {
    match rng.u8(..3) {
        0 => format!(
            "*(u64 *)(r10 {VALUE:+}) = r9\n r1 = map[ring]\n r2 = r10\n r2 += {VALUE}\n r3 = 8\n r4 = 0\n call bpf_ringbuf_output\n"
        ),
        kind => format!(
            "r2 = 8\n if r9 & {} goto sized{label}\n r2 = 32\n sized{label}:
             r1 = map[ring]\n r3 = 0\n call bpf_ringbuf_reserve\n if r0 == 0 goto done{label}
             *(u64 *)(r0 + 0) = r9\n r1 = r0\n r2 = 0\n call bpf_ringbuf_submit\n done{label}:\n",
            kind - 1
        ),
    }
}

/// For some packets, asks for a route or redirects.
fn host_call(rng: &mut Rng, label: usize) -> String {
    let clear: String =
        (0..64).step_by(8).map(|offset| format!("*(u64 *)(r10 {:+}) = 0\n", VALUE + offset)).collect();
    let call = match rng.bool() {
        true => format!(
            "{clear} r1 = r8\n r2 = r10\n r2 += {VALUE}\n r3 = 64\n r4 = 0\n call bpf_fib_lookup\n r9 += r0"
        ),
        false => "*(u64 *)(r6 + 24) = r9\n r1 = 7\n r2 = 0\n call bpf_redirect\n exit".to_owned(),
    };
    format!(
        "r1 = *(u8 *)(r6 + {})\n if r1 > 100 goto on_card{label}\n {call}\n on_card{label}:\n",
        rng.usize(4..16)
    )
}

pub(crate) fn program(rng: &mut Rng, needs_host: bool) -> Program {
    let maps = Vec::from_iter((0..rng.usize(1..=3)).map(|number| Map::new(rng, number)));
    let mut text = ".map ring ringbuf key=0 value=0 entries=65536\n".to_owned();
    // An object lists its global data last.
    for is_global in [false, true] {
        text.extend(
            maps.iter()
                .filter(|map| (map.kind == "global") == is_global)
                .map(|map| map.declaration(rng) + "\n"),
        );
    }
    text += &format!(
        "r8 = r1\n r9 = *(u32 *)(r1 + 12)\n r6 = *(u32 *)(r1 + 0)\n r3 = *(u32 *)(r1 + 4)\n r2 = r6\n r2 += {PACKET_BYTES}
         if r2 > r3 goto short\n"
    );
    let count = rng.usize(1..=4);
    let before_host_call = rng.usize(..count).max(rng.usize(..count));
    for label in 0..count {
        text += &if rng.u8(..6) == 0 {
            event(rng, label)
        } else {
            rng.choice(&maps).unwrap().statement(rng, label)
        };
        if needs_host && label == before_host_call {
            text += &host_call(rng, label);
        }
    }
    text += "*(u64 *)(r6 + 16) = r9\n r0 = r9\n r0 &= 1\n r0 += 1\n exit\n short:\n r0 = 2\n exit";
    text.parse().unwrap_or_else(|error| panic!("{error}\n{text}"))
}

pub(crate) fn packet(rng: &mut Rng) -> Vec<u8> {
    (0..PACKET_BYTES)
        .map(|offset| if offset < 4 { rng.choice(KEY_BYTES).unwrap() } else { rng.u8(..) })
        .collect()
}

/// A key that user space may write, and that packets may well ask for.
pub(crate) fn key(rng: &mut Rng, def: &MapDef) -> Vec<u8> {
    let mut key =
        Vec::from_iter((0..def.key_size / 4).flat_map(|_| [rng.choice(KEY_BYTES).unwrap(), 0, 0, 0]));
    match def.kind.storage() {
        Storage::Array => key[0] = rng.u32(..def.max_entries) as u8,
        Storage::Trie => key[0] = rng.u32(..=8 * (def.key_size - 4)).min(rng.u32(..=8 * def.key_size)) as u8,
        _ => {}
    }
    key
}
