//! The filter's maps, as both the program and the loader see them. `xdp-prog` compiles this file too.
//!
//! A loaded filter outlives the binary that loaded it, so a map whose layout changes must change its name.

/// Capacity of `block_addresses`. A key is an IPv6 address, or an IPv4 address mapped into `::ffff:0:0/96`.
pub(crate) const MAX_ADDRESSES: usize = 1 << 18;

/// Capacity of `block_ports`: every port of TCP and of UDP.
pub(crate) const MAX_PORTS: usize = 2 << 16;

/// How many bytes of a payload are searched: more than a card can address. The verifier walks each one.
pub(crate) const SCAN_DEPTH: usize = 2048;

pub(crate) const TCP: u8 = 6;
pub(crate) const UDP: u8 = 17;

/// The key of `block_ports`.
pub(crate) const fn port_key(protocol: u8, port: u16) -> u32 {
    (protocol as u32) << 16 | port as u32
}

/// The value of `block_signature`'s one entry, whose key is 0.
///
/// The program shifts the payload through a 16-byte window, with the newest byte lowest, and looks for
/// `window & mask == pattern`. Each is stored as its low half, then its high half.
#[repr(C)]
pub(crate) struct Matcher {
    pub(crate) pattern: [u64; 2],
    pub(crate) mask: [u64; 2],
    /// What the window holds at first. No byte of it equals the signature's first, so a match cannot begin
    /// before the payload does.
    pub(crate) filler: u64,
}

/// The index into `filter_counters`, whose values are a count of packets and then one of bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Tally {
    Pass,
    DropAddress,
    DropPort,
    DropSignature,
    DropMalformed,
    /// TCP to or from port 80, whatever its verdict.
    Web,
}

pub(crate) const TALLIES: usize = Tally::Web as usize + 1;
