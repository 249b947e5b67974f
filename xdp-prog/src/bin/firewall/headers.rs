//! Walks from the Ethernet header to the payload, and notes the fields that rules can ask for.
//!
//! Each function returns `None` for headers that are cut short, impossible, or nested more deeply than it follows.
//! Those are dropped whatever the rules, since passing them would be a way around any rule.
//!
//! Every word here is paid for by every set of rules. So all numbers are 32 bits wide, which needs no masking, and
//! constants are compared in the packet's byte order.

use core::arch::asm;

use xdp_prog::Cursor;

use crate::layout::protocol::{ICMP, ICMPV6, SCTP, TCP, UDP};
use crate::layout::{Field, Flag, NO_BYTE, fragment, link};
use crate::record::Record;
use crate::settings;

const MAX_VLAN_TAGS: u32 = 4;
const MAX_EXTENSION_HEADERS: u32 = 6;

const ETHER_TYPE_IPV4: u32 = on_wire(0x0800);
const ETHER_TYPE_IPV6: u32 = on_wire(0x86dd);
const ETHER_TYPE_VLAN: u32 = on_wire(0x8100);
const ETHER_TYPE_SERVICE_VLAN: u32 = on_wire(0x88a8);
const WEB_PORT: u32 = on_wire(80);

const HOP_BY_HOP: u32 = 0;
const ROUTING: u32 = 43;
const FRAGMENT: u32 = 44;
const AUTHENTICATION: u32 = 51;
const DESTINATION_OPTIONS: u32 = 60;

/// What every set of rules needs, or can have for nothing. The rest goes into the [`Record`].
pub struct Headers<'a, const FULL: bool> {
    pub record: &'a mut Record<FULL>,
    /// The protocol whose header follows IP's. A later fragment has none, and so has [`NO_BYTE`].
    pub transport: u32,
    /// Both ports, as they are in the packet.
    pub ports: Option<u32>,
    /// 1 for TCP to or from port 80.
    pub web: u32,
}

impl<'a, const FULL: bool> Headers<'a, FULL> {
    #[inline(always)]
    pub fn read(frame: Cursor, record: &'a mut Record<FULL>) -> Option<Self> {
        record.clear();
        let (mut cursor, mut headers) = (frame, Self { record, transport: NO_BYTE, ports: None, web: 0 });
        let ether_type = headers.ethernet(&mut cursor)?;
        Self::forget_path(&mut cursor, frame);
        if ether_type == ETHER_TYPE_IPV4 {
            headers.ipv4(&mut cursor)?;
        } else if opaque(ether_type) == ETHER_TYPE_IPV6 {
            headers.ipv6(&mut cursor, frame)?;
        } else {
            return Some(headers);
        }
        headers.first_bytes(cursor);
        headers.transport(&mut cursor)?;
        headers.record.note_payload(|| cursor.offset_from(frame) as u32);
        Some(headers)
    }

    #[inline(always)]
    fn ethernet(&mut self, cursor: &mut Cursor) -> Option<u32> {
        // The last four bytes of the Ethernet header end in a type, just as each tag does.
        cursor.leap(10);
        let mut allowance = Allowance(MAX_VLAN_TAGS + 1);
        loop {
            let tag = cursor.pull::<4>()?;
            let (ether_type, tags_before) = (half(tag, 2), || MAX_VLAN_TAGS + 1 - allowance.0);
            if self.record.wants(Field::OuterTag) && tags_before() == 1 {
                self.record.set(Field::OuterTag, number(tag, 0));
            }
            if self.record.wants(Field::InnerTag) && tags_before() == 2 {
                self.record.set(Field::InnerTag, number(tag, 0));
            }
            if ether_type != ETHER_TYPE_VLAN && opaque(ether_type) != ETHER_TYPE_SERVICE_VLAN {
                self.record.note(Field::EtherType, || number(tag, 2));
                return Some(ether_type);
            }
            if FULL && settings::position(Field::Link as u32) != 0 {
                let kind = if ether_type == ETHER_TYPE_VLAN {
                    link::TAGGED
                } else {
                    link::TAGGED | link::SERVICE_TAG
                };
                self.record.add_to_link(kind << tags_before() & 0xff);
            } else {
                self.record.note(Field::Link, || link::TAGGED);
            }
            allowance.spend()?;
        }
    }

    #[inline(always)]
    fn ipv4(&mut self, cursor: &mut Cursor) -> Option<()> {
        let header = { *cursor }.pull::<20>()?;
        let (words, offset_and_flags, protocol) = (byte(header, 0) & 0xf, half(header, 6), byte(header, 9));
        self.record.add_to_link(link::IPV4);
        self.record.note_byte(Field::Tos, || byte(header, 1));
        self.record.note(Field::Length, || number(header, 2));
        self.record.note_byte(Field::Ttl, || byte(header, 8));
        self.record.note_byte(Field::Protocol, || protocol);
        self.record.note_address(Field::Source4, &header[12..16]);
        self.record.note_address(Field::Destination4, &header[16..]);
        if offset_and_flags & on_wire(0x1fff) == 0 {
            let has_more = offset_and_flags & on_wire(0x2000) != 0;
            self.record
                .note_byte(Field::Fragment, || if has_more { fragment::FIRST } else { fragment::WHOLE });
            self.transport = protocol;
        } else {
            self.record.note_byte(Field::Fragment, || fragment::LATER);
        }
        *cursor = past_options(*cursor, words)?;
        Some(())
    }

    #[inline(always)]
    fn ipv6<'p>(&mut self, cursor: &mut Cursor<'p>, frame: Cursor<'p>) -> Option<()> {
        let header = cursor.pull::<40>()?;
        self.record.add_to_link(link::IPV6);
        self.record.note_byte(Field::Tos, || number(header, 0) >> 4 & 0xff);
        self.record.note(Field::Length, || number(header, 4) + 40);
        self.record.note_byte(Field::Ttl, || byte(header, 7));
        self.record.note_address(Field::Source6, &header[8..24]);
        self.record.note_address(Field::Destination6, &header[24..]);
        self.record.note_byte(Field::Fragment, || fragment::WHOLE);
        self.extension_headers(cursor, frame, byte(header, 6))
    }

    #[inline(always)]
    fn extension_headers<'p>(
        &mut self,
        cursor: &mut Cursor<'p>,
        frame: Cursor<'p>,
        first: u32,
    ) -> Option<()> {
        let mut allowance = Allowance(MAX_EXTENSION_HEADERS + 1);
        // Hop-by-hop options can only come first, and look like destination options.
        let mut kind = if first == HOP_BY_HOP { DESTINATION_OPTIONS } else { opaque(first) };
        while is_extension(kind) {
            let header = cursor.pull::<8>()?;
            let (next, mut words, offset_and_flags) = (byte(header, 0), byte(header, 1), half(header, 2));
            if opaque(kind) == FRAGMENT {
                if offset_and_flags & on_wire(0xfff8) != 0 {
                    self.record.note_byte(Field::Fragment, || fragment::LATER);
                    self.record.note_byte(Field::Protocol, || next);
                    return Some(());
                }
                self.record.note_byte(Field::Fragment, || fragment::FIRST);
                words = 0;
            }
            if opaque(kind) != AUTHENTICATION {
                words = opaque(words * 2);
            }
            cursor.leap((words * 4) as usize);
            Self::forget_path(cursor, frame);
            kind = opaque(next);
            allowance.spend()?;
        }
        self.record.note_byte(Field::Protocol, || kind);
        self.transport = kind;
        Some(())
    }

    /// Notes the fields of the protocols that are not walked. A packet that is too short lacks them.
    #[inline(always)]
    fn first_bytes(&mut self, mut cursor: Cursor) {
        if !settings::has(Flag::FirstBytes) || self.transport == NO_BYTE {
            return;
        }
        let Some(start) = cursor.pull::<4>() else {
            if self.transport == SCTP {
                self.transport = NO_BYTE;
            }
            return;
        };
        self.ports = Some(word(start, 0));
        self.record.note_byte(Field::Data0, || byte(start, 0));
        self.record.note_byte(Field::Data1, || byte(start, 1));
        self.record.note_byte(Field::Data2, || byte(start, 2));
        self.record.note_byte(Field::Data3, || byte(start, 3));
        if self.transport == ICMP || opaque(self.transport) == ICMPV6 {
            self.record.note_byte(Field::IcmpType, || byte(start, 0));
            self.record.note_byte(Field::IcmpCode, || byte(start, 1));
        }
    }

    /// Spares the verifier a walk for each sequence of headers. With one port to look up it can afford them all.
    #[inline(always)]
    fn forget_path<'p>(cursor: &mut Cursor<'p>, frame: Cursor<'p>) {
        if FULL {
            *cursor = cursor.forget_path(frame);
        }
    }

    /// Moves past a TCP or UDP header.
    #[inline(always)]
    fn transport(&mut self, cursor: &mut Cursor) -> Option<()> {
        if opaque(self.transport) == UDP {
            self.ports = Some(word(cursor.pull::<8>()?, 0));
            return Some(());
        }
        if opaque(self.transport) == TCP {
            let header = { *cursor }.pull::<20>()?;
            let (source, destination, words) =
                (half(header, 0), half(header, 2), opaque(byte(header, 12) >> 4));
            self.ports = Some(word(header, 0));
            self.record.note_byte(Field::TcpFlagsHigh, || byte(header, 12) & 0xf);
            self.record.note_byte(Field::TcpFlags, || byte(header, 13));
            if source == WEB_PORT || opaque(destination) == WEB_PORT {
                self.web = opaque(1);
            }
            *cursor = past_options(*cursor, words)?;
            return cursor.is_inside().then_some(());
        }
        // No later header has checked that the options before it are there.
        cursor.is_inside().then_some(())
    }
}

#[inline(always)]
fn is_extension(kind: u32) -> bool {
    let is = |extension| opaque(kind) == extension;
    is(ROUTING) || is(FRAGMENT) || is(AUTHENTICATION) || is(DESTINATION_OPTIONS)
}

/// The end of a header that begins at `start`. IPv4 and TCP both give its length in 32-bit words, of which five are fixed.
#[inline(always)]
fn past_options(mut start: Cursor, header_words: u32) -> Option<Cursor> {
    (header_words >= 5).then_some(())?;
    start.leap((header_words * 4) as usize);
    Some(start)
}

/// How many more iterations a loop may start.
pub struct Allowance(pub u32);

impl Allowance {
    #[inline(always)]
    pub fn spend(&mut self) -> Option<()> {
        self.0 = opaque(self.0 - 1);
        (self.0 != 0).then_some(())
    }
}

/// The same number, of which LLVM now knows nothing. It would turn a few comparisons into a tree of twice as many, or
/// into a 64-bit shift, and would set a constant anew on every path. `opt` removes the instruction.
#[inline(always)]
#[cfg_attr(not(target_arch = "bpf"), allow(asm_sub_register))]
pub fn opaque(mut number: u32) -> u32 {
    // SAFETY: this leaves the number as it is. It is not empty, since that makes line records that the kernel refuses.
    unsafe { asm!("{} |= 0", inout(reg) number, options(nomem, nostack)) };
    number
}

const fn on_wire(number: u16) -> u32 {
    number.to_be() as u32
}

#[inline(always)]
fn byte(header: &[u8], offset: usize) -> u32 {
    header[offset].into()
}

#[inline(always)]
fn half(header: &[u8], offset: usize) -> u32 {
    u16::from_ne_bytes(field(header, offset)).into()
}

#[inline(always)]
fn number(header: &[u8], offset: usize) -> u32 {
    u16::from_be_bytes(field(header, offset)).into()
}

#[inline(always)]
pub fn word(header: &[u8], offset: usize) -> u32 {
    u32::from_ne_bytes(field(header, offset))
}

/// Offsets are constants, so the checks compile to nothing.
#[inline(always)]
fn field<const N: usize>(header: &[u8], offset: usize) -> [u8; N] {
    *header[offset..].first_chunk().unwrap()
}
