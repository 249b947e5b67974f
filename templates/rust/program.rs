//! Drops IPv4 packets from blocked sources, and syslog messages that hold a terminal's escape character.

#![no_std]
#![no_main]

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use aya_ebpf::btf_maps::{Array, HashMap};
use aya_ebpf::macros::{btf_map, xdp};
use aya_ebpf::programs::XdpContext;
use xdp_prog::{Counter, Cursor};

xdp_prog::runtime!(license = c"Dual MIT/GPL");

const IPV4: [u8; 2] = 0x0800u16.to_be_bytes();
const UDP: u8 = 17;
const SYSLOG: [u8; 2] = 514u16.to_be_bytes();
const ESCAPE: u8 = 0x1b;

/// How much of a message is searched. The verifier needs a constant bound on every loop.
const MAX_SEARCH: usize = 256;

#[repr(C)]
struct Source {
    address: [u8; 4],
}

/// A card has no per-CPU maps, and lets a program only add to a value.
#[repr(C)]
struct Counters {
    passed: Counter,
    dropped: Counter,
}

/// Only the keys matter.
#[btf_map(name = "blocked")]
static BLOCKED: HashMap<Source, u32, 1024> = HashMap::new();

#[btf_map(name = "counters")]
static COUNTERS: Array<Counters, 1> = Array::new();

#[xdp]
fn xdp_my_project(context: XdpContext) -> u32 {
    let is_dropped = is_unwanted(Cursor::new(&context)).unwrap_or(false);
    let Some(counters) = COUNTERS.get(0) else { return XDP_PASS };
    if is_dropped {
        counters.dropped.add(1);
        XDP_DROP
    } else {
        counters.passed.add(1);
        XDP_PASS
    }
}

/// `None` if the packet ends inside a header.
#[inline(always)]
fn is_unwanted(mut packet: Cursor) -> Option<bool> {
    let ethernet = packet.take::<14>()?;
    if ethernet[12..] != IPV4 {
        return Some(false);
    }

    let ip = packet.take::<20>()?;
    if BLOCKED.get_ptr(Source { address: [ip[12], ip[13], ip[14], ip[15]] }).is_some() {
        return Some(true);
    }
    let is_later_fragment = ip[6] & 0x1f != 0 || ip[7] != 0;
    if ip[9] != UDP || is_later_fragment {
        return Some(false);
    }
    let header_bytes = usize::from(ip[0] & 0xf) * 4;
    packet.skip(header_bytes.checked_sub(20)? & 0x3c)?;

    let udp = packet.take::<8>()?;
    Some(udp[2..4] == SYSLOG && packet.bytes(MAX_SEARCH).any(|byte| byte == ESCAPE))
}
