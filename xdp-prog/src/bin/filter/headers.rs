//! Walks from the Ethernet header to the payload.
//!
//! Each function returns `None` for headers that are cut short, impossible, or nested more deeply than it
//! follows. The filter drops those, since passing them would be a way around its rules.

use xdp_prog::Cursor;

use crate::layout::{TCP, UDP};

// Loops use half-open ranges: an inclusive one costs a dozen instructions more.
const MAX_VLAN_TAGS: u32 = 4;
const MAX_EXTENSION_HEADERS: u32 = 6;

const ETHER_TYPE_IPV4: u16 = 0x0800;
const ETHER_TYPE_IPV6: u16 = 0x86dd;
const ETHER_TYPE_VLAN: u16 = 0x8100;
const ETHER_TYPE_SERVICE_VLAN: u16 = 0x88a8;

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const AUTHENTICATION: u8 = 51;
const NO_NEXT_HEADER: u8 = 59;
const DESTINATION_OPTIONS: u8 = 60;

/// The bytes of an IPv6 address, or of an IPv4 address mapped into `::ffff:0:0/96`. They are held as words
/// because a card needs its keys aligned.
pub type Address = [u32; 4];

pub enum Network {
    /// The protocol of a fragment other than the first is "no next header": it is all payload.
    Ip {
        source: Address,
        protocol: u8,
    },
    Other,
}

#[derive(Clone, Copy)]
pub enum Transport {
    Ports { source: u16, destination: u16 },
    Other,
}

/// Moves past Ethernet, VLAN tags and IP.
#[inline(always)]
pub fn network(cursor: &mut Cursor) -> Option<Network> {
    let frame = *cursor;
    match ethernet(cursor)? {
        ETHER_TYPE_IPV4 => ipv4(cursor),
        ETHER_TYPE_IPV6 => ipv6(cursor, frame),
        _ => Some(Network::Other),
    }
}

/// Moves past a TCP or UDP header.
#[inline(always)]
pub fn transport(cursor: &mut Cursor, protocol: u8) -> Option<Transport> {
    if protocol != TCP && protocol != UDP {
        return Some(Transport::Other);
    }
    // The first eight bytes are all of UDP's header, and both protocols begin with the ports.
    let start = cursor.take::<8>()?;
    let ports = Transport::Ports { source: big_endian(start, 0), destination: big_endian(start, 2) };
    if protocol == TCP {
        let rest = cursor.take::<12>()?;
        skip_options(cursor, rest[4] >> 4)?;
    }
    Some(ports)
}

#[inline(always)]
fn ethernet(cursor: &mut Cursor) -> Option<u16> {
    cursor.take::<10>()?;
    // The last four bytes of the Ethernet header end in a type, just as each tag does.
    for _ in 0..MAX_VLAN_TAGS + 1 {
        let ether_type = big_endian(cursor.take::<4>()?, 2);
        if ether_type != ETHER_TYPE_VLAN && ether_type != ETHER_TYPE_SERVICE_VLAN {
            return Some(ether_type);
        }
    }
    None
}

#[inline(always)]
fn ipv4(cursor: &mut Cursor) -> Option<Network> {
    let header = cursor.take::<20>()?;
    let source = [0, 0, 0xffff_u32.to_be(), word(header, 12)];
    let is_later_fragment = big_endian(header, 6) & 0x1fff != 0;
    let protocol = if is_later_fragment { NO_NEXT_HEADER } else { header[9] };
    skip_options(cursor, header[0] & 0xf)?;
    Some(Network::Ip { source, protocol })
}

#[inline(always)]
fn ipv6<'p>(cursor: &mut Cursor<'p>, frame: Cursor<'p>) -> Option<Network> {
    let header = cursor.take::<40>()?;
    let source = [word(header, 8), word(header, 12), word(header, 16), word(header, 20)];
    Some(Network::Ip { source, protocol: extension_headers(cursor, frame, header[6])? })
}

#[inline(always)]
fn extension_headers<'p>(cursor: &mut Cursor<'p>, frame: Cursor<'p>, first: u8) -> Option<u8> {
    // Hop-by-hop options can only come first, and look like destination options. One case more in the match
    // below would make LLVM test a bit with a 64-bit shift, which the driver gets wrong for a shift by 0.
    let mut protocol = if first == HOP_BY_HOP { DESTINATION_OPTIONS } else { first };
    for _ in 0..MAX_EXTENSION_HEADERS + 1 {
        let (extension, rest) = match protocol {
            ROUTING | DESTINATION_OPTIONS => {
                cursor.take::<8>().map(|header| (header, usize::from(header[1]) * 8))?
            }
            AUTHENTICATION => cursor.take::<8>().map(|header| (header, usize::from(header[1]) * 4))?,
            FRAGMENT => (cursor.take::<8>()?, 0),
            _ => return Some(protocol),
        };
        if protocol == FRAGMENT && big_endian(extension, 2) & 0xfff8 != 0 {
            return Some(NO_NEXT_HEADER);
        }
        cursor.skip(rest)?;
        *cursor = cursor.forget_path(frame);
        protocol = extension[0];
    }
    None
}

/// IPv4 and TCP both give their header's length in 32-bit words, of which five are fixed.
#[inline(always)]
fn skip_options(cursor: &mut Cursor, header_words: u8) -> Option<()> {
    cursor.skip(usize::from(header_words.checked_sub(5)?) * 4)
}

#[inline(always)]
fn big_endian(header: &[u8], offset: usize) -> u16 {
    u16::from_be_bytes(field(header, offset))
}

#[inline(always)]
fn word(header: &[u8], offset: usize) -> u32 {
    u32::from_ne_bytes(field(header, offset))
}

/// Offsets are constants, so the checks compile to nothing.
#[inline(always)]
fn field<const N: usize>(header: &[u8], offset: usize) -> [u8; N] {
    *header[offset..].first_chunk().unwrap()
}
