//! Finds the first rule that matches, with one search for each field and not one test for each rule.
//!
//! A field that rules only ask for alone leads straight to an outcome. Any other leads to a class, which selects a
//! vector with a bit for each rule. The first bit that is set in every field's vector is the first rule that matches.

use aya_ebpf::programs::XdpContext;
use xdp_prog::Cursor;

use crate::headers::{Headers, opaque, word};
use crate::layout::{
    CHUNK_WORDS, FIRST_ADDRESS_BYTE, Field, Flag, IPV4_SEARCH, IPV6_SEARCH, MAC_SEARCH, NUMBER_SEARCH,
    PORT_LINK_SHIFT, RANK_SHIFT, Setting, SignatureWord, UNLISTED, link,
};
use crate::record::{ABSENT, Record};
use crate::settings::{self, Signature};
use crate::signature;
use crate::tables::{Chunk, Tables, Vector};

/// The index of the packet's counter, for rules that ask for nothing but a port. They get by with one lookup.
#[inline(always)]
pub fn by_port(Headers { record, transport, ports, web }: Headers<false>) -> u32 {
    let index = settings::get(Setting::Fallback) | web;
    let Some(ports) = ports else { return index };
    let mut key =
        if settings::reads(Field::SourcePort) { ports << 16 } else { ports & 0xffff_0000 } | transport;
    if settings::has(Flag::PortContext) {
        key |= (record.get(Field::Link) & link::PORT_CONTEXT) << PORT_LINK_SHIFT;
    }
    Tables::in_force().port(key, opaque(index))
}

/// The index of the packet's counter, for any rules.
#[inline(always)]
pub fn by_every_field(Headers { record, transport, ports, web }: Headers<true>, context: &XdpContext) -> u32 {
    let mut best = search_every_field(record, transport, ports.unwrap_or(0), Cursor::new(context));
    if Signature(0).is_used() {
        // The verifier tells a cursor's states apart by how far each has been checked, so a new one is made.
        best = scan(record, Cursor::new(context), best);
    }
    best & ((1 << RANK_SHIFT) - 1) | web
}

/// Functions with small frames are cheaper on a card, which reaches only 64 bytes of a frame directly.
#[inline(never)]
fn search_every_field(record: &mut Record, transport: u32, ports: u32, frame: Cursor) -> u32 {
    let best = settings::get(Setting::Fallback);
    let mut found = Findings { record, tables: Tables::in_force(), best };
    found.port(Field::SourcePort, u32::from_be(ports) >> 16, transport);
    found.port(Field::DestinationPort, u32::from_be(ports) & 0xffff, transport);
    found.record.select(Field::Link as u32, |record| record.get(Field::Link));
    found.address_bytes(frame);
    found.macs(frame);
    found.number(Field::EtherType);
    found.number(Field::Length);
    found.number(Field::OuterTag);
    found.number(Field::InnerTag);
    found.address([Field::Source4, Field::Source6]);
    found.address([Field::Destination4, Field::Destination6]);
    if settings::get(Setting::Chunks) != 0 {
        found.record.forget_path();
        found.intersect();
    }
    found.best
}

struct Findings<'a> {
    record: &'a mut Record,
    tables: Tables,
    /// The greatest outcome so far.
    best: u32,
}

impl Findings<'_> {
    /// Takes in the result of a search.
    #[inline(always)]
    fn take(&mut self, field: Field, found: u32) {
        if !self.record.select(field as u32, |_| found) {
            self.best = self.best.max(found);
        }
    }

    #[inline(always)]
    fn address_bytes(&mut self, frame: Cursor) {
        if !settings::has(Flag::WholeAddresses) {
            return;
        }
        let word = |record: &Record, index: usize| match index {
            0..4 => record.address(Field::Source6, index),
            4..8 => record.address(Field::Destination6, index - 4),
            _ => mac_words(frame)[index - 8],
        };
        macro_rules! select {
            ($($word:literal)*) => { $(select!($word: 0 1 2 3);)* };
            ($word:literal: $($byte:literal)*) => {
                $(self.record.select(FIRST_ADDRESS_BYTE + 4 * $word + $byte, |record| {
                    word(record, $word).to_ne_bytes()[$byte].into()
                });)*
            };
        }
        select!(0 1 2 3 4 5 6 7 8 9 10);
    }

    #[inline(always)]
    fn macs(&mut self, frame: Cursor) {
        if settings::reads(Field::DestinationMac) {
            let [first, second, _] = mac_words(frame);
            let mac = joined(first, second) >> 16;
            self.take(Field::DestinationMac, self.tables.wide(Field::DestinationMac, MAC_SEARCH, [0, mac]));
        }
        if settings::reads(Field::SourceMac) {
            let [_, second, third] = mac_words(frame);
            let mac = joined(second, third) << 16 >> 16;
            self.take(Field::SourceMac, self.tables.wide(Field::SourceMac, MAC_SEARCH, [0, mac]));
        }
    }

    #[inline(always)]
    fn number(&mut self, field: Field) {
        if settings::reads(field) {
            let value = self.record.get(field);
            self.take(
                field,
                if value == ABSENT { UNLISTED } else { self.tables.narrow(field, NUMBER_SEARCH, value) },
            );
        }
    }

    #[inline(always)]
    fn port(&mut self, field: Field, port: u32, transport: u32) {
        if settings::reads(field) {
            // With the protocol in the key, a rule for a port of one protocol has only one field.
            let key = transport << 16 | port;
            self.take(field, self.tables.narrow(field, NUMBER_SEARCH, key));
        }
    }

    /// Both families give classes of the first field.
    #[inline(always)]
    fn address(&mut self, [ipv4, ipv6]: [Field; 2]) {
        if !settings::reads(ipv4) && !settings::reads(ipv6) {
            return;
        }
        let (link, word) = (self.record.get(Field::Link), |index| self.record.address(ipv4, index));
        let is_mapped = || word(0) | word(1) | (word(2) ^ 0xffff_u32.to_be()) == 0;
        let narrow = if settings::reads(ipv4) && link & link::IPV4 != 0 {
            Some(word(0))
        } else {
            (settings::has(Flag::MappedSources) && link & link::IPV6 != 0 && is_mapped()).then(|| word(3))
        };
        let found = match narrow {
            Some(address) => self.tables.narrow(ipv4, IPV4_SEARCH, u32::from_be(address)),
            None if settings::reads(ipv6) && link & link::IPV6 != 0 => {
                self.tables.wide(ipv6, IPV6_SEARCH, [joined(word(0), word(1)), joined(word(2), word(3))])
            }
            None => UNLISTED,
        };
        self.take(ipv4, found);
    }

    /// A value on a card is too small for a whole vector, so it is cut into chunks. The rules that ask for a signature
    /// have a chunk to themselves, whose outcome waits for the scan.
    #[inline(always)]
    fn intersect(&mut self) {
        let mut chunk = 0;
        loop {
            let outcomes = intersect_chunk(self.record, self.tables.chunk(chunk));
            let (mut together, alone) = (outcomes as u32, (outcomes >> 32) as u32);
            chunk = opaque(chunk + 1);
            macro_rules! hold_back {
                ($($number:literal)*) => {
                    $(let own_chunk = || Signature($number).get(SignatureWord::Chunk);
                    if own_chunk() != 0 && own_chunk() == chunk {
                        self.record.set_if_signed($number, together);
                        together = 0;
                    })*
                };
            }
            hold_back!(0 1 2 3);
            self.best = self.best.max(together).max(alone);
            if chunk >= settings::get(Setting::Chunks) {
                return;
            }
        }
    }
}

/// Improves on `best` with the rules that ask for a signature. A payload is searched only if that could change it.
#[inline(never)]
fn scan(record: &mut Record, frame: Cursor, best: u32) -> u32 {
    let if_signed = |number| {
        let signature = Signature(number);
        let alone =
            if signature.is_used() { greater(best, signature.get(SignatureWord::Outcome)) } else { best };
        if signature.get(SignatureWord::Chunk) == 0 {
            alone
        } else {
            greater(alone, record.if_signed(number))
        }
    };
    let outcomes = [if_signed(0), if_signed(1), if_signed(2), if_signed(3)];
    let can_improve =
        outcomes[0] != best || outcomes[1] != best || outcomes[2] != best || outcomes[3] != best;
    if record.payload() == 0 || !can_improve {
        return best;
    }
    record.set_aside(outcomes, best);
    let found = signature::find_all(frame, record.payload());
    let outcome = |number| {
        if Signature(number).is_used() && found & 1 << number != 0 { record.if_signed(number) } else { 0 }
    };
    record.best().max(outcome(0)).max(outcome(1)).max(outcome(2)).max(outcome(3))
}

/// Returns two outcomes, or zeros. In the low half is that of the chunk's first rule that every field allows, and in the
/// high half the best of the rules that ask for a single field.
#[inline(never)]
fn intersect_chunk(record: &Record, chunk: Chunk) -> u64 {
    let (mut common, mut alone, mut index) = ([u64::MAX; CHUNK_WORDS], 0, 0);
    loop {
        // SAFETY: there are chunks only if there are selectors, and `index` is less than their number.
        let selector = unsafe { record.selector(index) };
        // Every class has its vector. A branch that joined the loop again would multiply the verifier's work.
        let Some(Vector { bits, outcome }) = chunk.vector(selector) else { return 0 };
        let [a, b, c, d, e, f] = common;
        common = [a & bits[0], b & bits[1], c & bits[2], d & bits[3], e & bits[4], f & bits[5]];
        alone = greater(alone, *outcome);
        index = opaque(index + 1);
        if index >= settings::get(Setting::Selectors) {
            break;
        }
    }
    let together = first_bit(common).map_or(0, |(word, bit)| chunk.rule(word, bit));
    u64::from(alone) << 32 | u64::from(together)
}

/// `max`, with no branch. An outcome has 31 bits.
#[inline(always)]
fn greater(one: u32, other: u32) -> u32 {
    let difference = one.wrapping_sub(other);
    one.wrapping_sub(difference & opaque((opaque(difference) as i32 >> 31) as u32))
}

/// The index of the first 32-bit word that is not zero, and that word with only its lowest bit left.
#[inline(always)]
fn first_bit(vector: [u64; CHUNK_WORDS]) -> Option<(u32, u32)> {
    let (word, bits) = match vector {
        [0, 0, 0, 0, 0, 0] => return None,
        [0, 0, 0, 0, 0, bits] => (10, bits),
        [0, 0, 0, 0, bits, _] => (8, bits),
        [0, 0, 0, bits, ..] => (6, bits),
        [0, 0, bits, ..] => (4, bits),
        [0, bits, ..] => (2, bits),
        [bits, ..] => (0, bits),
    };
    let (word, bits) = if bits as u32 != 0 { (word, bits as u32) } else { (word + 1, (bits >> 32) as u32) };
    Some((word, bits & bits.wrapping_neg()))
}

/// The number that two words of a packet spell.
#[inline(always)]
fn joined(first: u32, second: u32) -> u64 {
    u64::from(u32::from_be(first)) << 32 | u64::from(u32::from_be(second))
}

#[inline(always)]
fn mac_words(mut frame: Cursor) -> [u32; 3] {
    match frame.take::<12>() {
        Some(macs) => [word(macs, 0), word(macs, 4), word(macs, 8)],
        None => [0; 3],
    }
}
