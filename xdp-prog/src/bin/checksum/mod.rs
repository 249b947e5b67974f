//! What the three forms of the per-byte checksum share.

use aya_ebpf::{bindings::xdp_action::XDP_PASS, btf_maps::Array, macros::btf_map};
use xdp_prog::Counter;

xdp_prog::runtime!(license = c"Dual MIT/GPL");

/// The total of all packets' checksums.
#[btf_map(name = "checksum_total")]
static TOTAL: Array<Counter, 1> = Array::new();

/// Adds a byte to a rotating checksum, which notices bytes that have changed places.
#[inline(always)]
pub fn add(sum: u32, byte: u8) -> u32 {
    sum.rotate_left(1).wrapping_add(u32::from(byte))
}

/// Adds a packet's checksum to the total, and passes the packet.
#[inline(always)]
pub fn record(checksum: impl FnOnce() -> u32) -> u32 {
    if let Some(total) = TOTAL.get(0) {
        total.add(checksum().into());
    }
    XDP_PASS
}
