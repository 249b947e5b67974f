//! What the rules mean: the fields of a packet, and the first rule whose conditions they meet.
//!
//! This is a plain walk down the list. It shares nothing with the compiler or the program, which must agree with it.

use std::collections::BTreeMap;
use std::fmt;

use crate::address::Family;
use crate::conditions::{Conditions, End, FieldId, Link};
use crate::counters::Reason;
use crate::layout::protocol::{ICMP, ICMPV6, SCTP, TCP, UDP};
use crate::layout::{Field, SCAN_DEPTH, fragment};
use crate::policy::{Action, Policy, Rule};

const MAX_EXTENSION_HEADERS: usize = 6;

/// What decides a packet. It is displayed as the name under which the packet is counted.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Decision<'a> {
    /// The first rule that matches.
    Rule(&'a Rule),
    /// No rule matches, and `[block]` drops it; or its headers cannot be followed.
    Dropped(Reason),
    /// Nothing matches.
    Default(Action),
}

impl Decision<'_> {
    /// What is done with the packet.
    pub fn action(self) -> Action {
        match self {
            Self::Rule(rule) => rule.action,
            Self::Dropped(_) => Action::Drop,
            Self::Default(action) => action,
        }
    }
}

impl fmt::Display for Decision<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Rule(rule) => &rule.name,
            Self::Dropped(reason) => reason.name(),
            Self::Default(_) => Policy::DEFAULT_NAME,
        })
    }
}

impl Policy {
    /// Returns a function that tells what decides an Ethernet frame.
    pub fn decider<'a>(&'a self) -> impl Fn(&[u8]) -> Decision<'a> {
        let (addresses, ports) = (self.block.address_conditions(), self.block.port_conditions());
        move |frame| {
            let Some(packet) = Packet::read(frame) else { return Decision::Dropped(Reason::Malformed) };
            let matches = |rule: &&Rule| {
                packet.meets(&rule.conditions)
                    && rule.signature.as_deref().is_none_or(|bytes| packet.has(bytes))
            };
            let is_mapped_and_blocked = || {
                let mapped =
                    packet.fields.get(&Field::Source6.into()).filter(|&address| address >> 32 == 0xffff);
                mapped
                    .zip(addresses.get(Field::Source4))
                    .is_some_and(|(address, set)| set.contains(address & 0xffff_ffff))
            };
            if let Some(rule) = self.rules.iter().find(matches) {
                Decision::Rule(rule)
            } else if packet.meets(&addresses) || (self.is_only_block() && is_mapped_and_blocked()) {
                Decision::Dropped(Reason::Address)
            } else if ports.iter().any(|ports| packet.meets(ports)) {
                Decision::Dropped(Reason::Port)
            } else if self.block.signature().is_some_and(|bytes| packet.has(bytes)) {
                Decision::Dropped(Reason::Signature)
            } else {
                Decision::Default(self.default)
            }
        }
    }
}

#[derive(Default)]
struct Packet<'a> {
    /// Those that it has.
    fields: BTreeMap<FieldId, u128>,
    family: Option<Family>,
    payload: &'a [u8],
}

/// The big-endian number in `bytes`.
fn number(bytes: &[u8]) -> u128 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u128::from(byte))
}

impl<'a> Packet<'a> {
    fn meets(&self, conditions: &Conditions) -> bool {
        let mut applicable = conditions
            .0
            .iter()
            .filter(|(field, _)| field.family().is_none() || field.family() == self.family);
        applicable.all(|(field, set)| self.fields.get(field).is_some_and(|&value| set.contains(value)))
    }

    fn has(&self, signature: &[u8]) -> bool {
        self.payload[..self.payload.len().min(SCAN_DEPTH as usize)]
            .windows(signature.len())
            .any(|window| window == signature)
    }

    fn note(&mut self, field: impl Into<FieldId>, value: impl Into<u128>) {
        self.fields.insert(field.into(), value.into());
    }

    /// `None` if its headers are cut short, impossible, or nested too deeply.
    fn read(mut frame: &'a [u8]) -> Option<Self> {
        let (mut packet, rest) = (Self::default(), &mut frame);
        packet.ethernet(rest)?;
        let Some(family) = packet.family else { return Some(packet) };
        let (protocol, fragment) =
            if family == Family::V4 { packet.ipv4(rest)? } else { packet.ipv6(rest)? };
        packet.note(Field::Protocol, protocol);
        packet.note(Field::Fragment, fragment);
        if fragment != fragment::LATER {
            packet.transport(rest, protocol.into())?;
        }
        Some(Self { payload: frame, ..packet })
    }

    fn ethernet(&mut self, rest: &mut &[u8]) -> Option<()> {
        for end in [End::Destination, End::Source] {
            let mac = rest.split_off(..6)?;
            self.note(end.mac(), number(mac));
            mac.iter().enumerate().for_each(|(index, &byte)| self.note(end.mac_byte(index), byte));
        }
        let mut link = Link { family: None, tags: 0, is_service: [false; 2] };
        let ether_type = loop {
            let ether_type = number(rest.split_off(..2)?);
            if ![0x8100, 0x88a8].contains(&ether_type) {
                break ether_type;
            }
            let tag = number(rest.split_off(..2).filter(|_| link.tags < Link::MAX_TAGS)?);
            if let Some(&field) = [Field::OuterTag, Field::InnerTag].get(link.tags as usize) {
                self.note(field, tag);
                link.is_service[link.tags as usize] = ether_type == 0x88a8;
            }
            link.tags += 1;
        };
        self.family =
            [0x0800, 0x86dd].iter().position(|&kind| kind == ether_type).map(|index| Family::BOTH[index]);
        self.note(Field::EtherType, ether_type);
        self.note(Field::Link, Link { family: self.family, ..link }.bits());
        Some(())
    }

    fn addresses(&mut self, family: Family, both: &[u8]) {
        for (end, address) in End::BOTH.into_iter().zip(both.chunks(both.len() / 2)) {
            self.note(end.address(family), number(address));
            address.iter().enumerate().for_each(|(index, &byte)| self.note(end.address_byte(index), byte));
        }
    }

    /// Returns the protocol, and what kind of fragment it is.
    fn ipv4(&mut self, rest: &mut &[u8]) -> Option<(u8, u32)> {
        let length = usize::from(rest.first()? & 0xf) * 4;
        let header = rest.split_off(..length).filter(|_| length >= 20)?;
        self.note(Field::Tos, header[1]);
        self.note(Field::Length, number(&header[2..4]));
        self.note(Field::Ttl, header[8]);
        self.addresses(Family::V4, &header[12..20]);
        let fragment = match number(&header[6..8]) & 0x3fff {
            0 => fragment::WHOLE,
            0x2000 => fragment::FIRST,
            _ => fragment::LATER,
        };
        Some((header[9], fragment))
    }

    fn ipv6(&mut self, rest: &mut &[u8]) -> Option<(u8, u32)> {
        let header = rest.split_off(..40)?;
        self.note(Field::Tos, number(&header[..2]) >> 4 & 0xff);
        self.note(Field::Length, number(&header[4..6]) + 40);
        self.note(Field::Ttl, header[7]);
        self.addresses(Family::V6, &header[8..]);
        let (mut protocol, mut fragment) = (header[6], fragment::WHOLE);
        for index in 0..=MAX_EXTENSION_HEADERS {
            let bytes_per_unit = match protocol {
                0 if index == 0 => 8,
                43 | 60 => 8,
                51 => 4,
                44 => 0,
                _ => return Some((protocol, fragment)),
            };
            let extension = rest.split_off(..8)?;
            if protocol == 44 && number(&extension[2..4]) >> 3 != 0 {
                return Some((extension[0], fragment::LATER));
            }
            fragment = if protocol == 44 { fragment::FIRST } else { fragment };
            rest.split_off(..usize::from(extension[1]) * bytes_per_unit)?;
            protocol = extension[0];
        }
        None
    }

    fn transport(&mut self, rest: &mut &[u8], protocol: u32) -> Option<()> {
        if let Some(start) = rest.get(..4) {
            (0..).zip(start).for_each(|(index, &byte)| self.note(FieldId(Field::Data0 as u32 + index), byte));
            if [TCP, UDP, SCTP].contains(&protocol) {
                self.note(Field::SourcePort, number(&start[..2]));
                self.note(Field::DestinationPort, number(&start[2..]));
            } else if [ICMP, ICMPV6].contains(&protocol) {
                self.note(Field::IcmpType, start[0]);
                self.note(Field::IcmpCode, start[1]);
            }
        }
        if protocol == TCP {
            let length = usize::from(rest.get(12)? >> 4) * 4;
            let header = rest.split_off(..length).filter(|_| length >= 20)?;
            self.note(Field::TcpFlagsHigh, header[12] & 0xf);
            self.note(Field::TcpFlags, header[13]);
        } else if protocol == UDP {
            rest.split_off(..8)?;
        }
        Some(())
    }
}
