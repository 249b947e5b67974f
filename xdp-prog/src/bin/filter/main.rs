//! Drops packets by source address, by destination port and by a payload signature, and counts them.
//!
//! It keeps to what a card offers: hash and array maps without flags, the lookup helper, and atomic adds.

#![no_std]
#![no_main]

mod headers;
#[path = "../../../../loader/src/filter/layout.rs"]
mod layout;
#[cfg(feature = "log")]
mod log;

use core::hint::black_box;

use aya_ebpf::{
    bindings::xdp_action::{XDP_DROP, XDP_PASS},
    btf_maps::{Array, HashMap},
    macros::{btf_map, xdp},
    programs::XdpContext,
};
use headers::{Address, Network, Transport};
use layout::{MAX_ADDRESSES, MAX_PORTS, Matcher, SCAN_DEPTH, TALLIES, TCP, Tally, port_key};
use xdp_prog::{Counter, Cursor};

xdp_prog::runtime!(license = c"Dual MIT/GPL");

const WEB_PORT: u16 = 80;

#[repr(C)]
struct Traffic {
    packets: Counter,
    bytes: Counter,
}

#[btf_map(name = "block_addresses")]
static ADDRESSES: HashMap<Address, u8, MAX_ADDRESSES> = HashMap::new();

#[btf_map(name = "block_ports")]
static PORTS: HashMap<u32, u8, MAX_PORTS> = HashMap::new();

// A hash map swaps a whole value at once, where an array would let a packet see half of a new signature.
#[btf_map(name = "block_signature")]
static SIGNATURE: HashMap<u32, Matcher, 1> = HashMap::new();

#[btf_map(name = "filter_counters")]
static COUNTERS: Array<Traffic, TALLIES> = Array::new();

#[xdp]
fn filter(context: XdpContext) -> u32 {
    let packet = Cursor::new(&context);
    let length = packet.remaining();
    let (outcome, _source) = decide(packet, length).unwrap_or((Tally::DropMalformed, Address::default()));
    count(outcome, length);
    #[cfg(feature = "log")]
    log::outcome(&context, outcome, _source);
    if outcome == Tally::Pass { XDP_PASS } else { XDP_DROP }
}

/// Decides a packet's fate, and also returns its source. `None` means that its headers are malformed.
#[inline(always)]
fn decide(packet: Cursor, length: usize) -> Option<(Tally, Address)> {
    let mut cursor = packet;
    let Network::Ip { source, protocol } = headers::network(&mut cursor)? else {
        return Some((Tally::Pass, Address::default()));
    };
    let transport = headers::transport(&mut cursor, protocol)?;
    let payload = cursor.forget_path(packet);

    if let Transport::Ports { source, destination } = transport
        && protocol == TCP
        && (source == WEB_PORT || destination == WEB_PORT)
    {
        count(Tally::Web, length);
    }
    if ADDRESSES.get_ptr(source).is_some() {
        return Some((Tally::DropAddress, source));
    }
    if let Transport::Ports { destination, .. } = transport
        && PORTS.get_ptr(port_key(protocol, destination)).is_some()
    {
        return Some((Tally::DropPort, source));
    }
    // SAFETY: the program only reads the entry, and the kernel keeps its memory valid until the program ends.
    if let Some(matcher) = unsafe { SIGNATURE.get(0) }
        && contains(payload, matcher)
    {
        return Some((Tally::DropSignature, source));
    }
    Some((Tally::Pass, source))
}

#[inline(always)]
fn contains(payload: Cursor, matcher: &Matcher) -> bool {
    let Matcher { pattern, mask, filler } = *matcher;
    let (mut low, mut high) = (filler, filler);
    for byte in payload.bytes(SCAN_DEPTH) {
        high = high << 8 | low >> 56;
        low = low << 8 | u64::from(byte);
        // Left to itself LLVM tests the halves apart, which doubles the verifier's work.
        if black_box((low & mask[0] ^ pattern[0]) | (high & mask[1] ^ pattern[1])) == 0 {
            return true;
        }
    }
    false
}

#[inline(always)]
fn count(tally: Tally, length: usize) {
    if let Some(traffic) = COUNTERS.get(tally as u32) {
        traffic.packets.add(1);
        traffic.bytes.add(length as u64);
    }
}
