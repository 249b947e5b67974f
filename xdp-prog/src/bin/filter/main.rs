//! Drops packets by source address, by destination port and by a payload signature, and counts them.
//!
//! It keeps to what a card offers: hash and array maps without flags, the lookup helper, and atomic adds.

#![no_std]
#![no_main]

mod headers;
#[path = "../../../../loader/src/filter/layout.rs"]
mod layout;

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
    let outcome = judge(&context, packet).unwrap_or_else(|| {
        #[cfg(feature = "log")]
        aya_log_ebpf::info!(&context, "dropped a packet with malformed headers");
        Tally::DropMalformed
    });
    count(outcome, packet);
    if outcome == Tally::Pass { XDP_PASS } else { XDP_DROP }
}

/// Decides a packet's fate. `None` means that its headers are malformed.
#[inline(always)]
fn judge(context: &XdpContext, packet: Cursor) -> Option<Tally> {
    let mut cursor = packet;
    let Network::Ip { source, protocol } = headers::network(&mut cursor)? else {
        return Some(Tally::Pass);
    };
    let transport = headers::transport(&mut cursor, protocol)?;

    if let Transport::Ports { source, destination } = transport
        && protocol == TCP
        && (source == WEB_PORT || destination == WEB_PORT)
    {
        count(Tally::Web, packet);
    }
    if ADDRESSES.get_ptr(source).is_some() {
        log_drop(context, source, "blocked address");
        return Some(Tally::DropAddress);
    }
    if let Transport::Ports { destination, .. } = transport
        && PORTS.get_ptr(port_key(protocol, destination)).is_some()
    {
        log_drop(context, source, "blocked port");
        return Some(Tally::DropPort);
    }
    // SAFETY: the program only reads the entry, and the kernel keeps its memory valid until the program ends.
    if let Some(matcher) = unsafe { SIGNATURE.get(0) }
        && contains(cursor.forget_path(packet), matcher)
    {
        log_drop(context, source, "signature in the payload");
        return Some(Tally::DropSignature);
    }
    Some(Tally::Pass)
}

#[inline(always)]
fn contains(payload: Cursor, matcher: &Matcher) -> bool {
    let Matcher { pattern, mask, filler } = *matcher;
    let (mut low, mut high) = (filler, filler);
    for byte in payload.bytes(SCAN_DEPTH) {
        high = high << 8 | low >> 56;
        low = low << 8 | u64::from(byte);
        if (low & mask[0] ^ pattern[0]) | (high & mask[1] ^ pattern[1]) == 0 {
            return true;
        }
    }
    false
}

#[inline(always)]
fn count(tally: Tally, packet: Cursor) {
    if let Some(traffic) = COUNTERS.get(tally as u32) {
        traffic.packets.add(1);
        traffic.bytes.add(packet.remaining() as u64);
    }
}

#[cfg(feature = "log")]
#[inline(always)]
fn log_drop(context: &XdpContext, source: Address, reason: &str) {
    let [a, b, c, d] = source.map(|word| u128::from(u32::from_be(word)));
    let source = core::net::Ipv6Addr::from_bits(a << 96 | b << 64 | c << 32 | d).to_canonical();
    aya_log_ebpf::info!(context, "dropped a packet from {:i}: {}", source, reason);
}

#[cfg(not(feature = "log"))]
fn log_drop(_: &XdpContext, _: Address, _: &str) {}
