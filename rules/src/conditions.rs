//! What a rule asks of a packet's headers: for each field, the set that its value must be in.
//!
//! Every syntax is read into this one form. What a field implies is spelled out too: a rule on the TTL also asks for IP.

use std::collections::BTreeMap;

use crate::address::{AddressRange, Family};
use crate::layout::protocol::{ICMP, ICMPV6, SCTP, TCP, UDP};
use crate::layout::{FIRST_ADDRESS_BYTE, Field, link};
use crate::set::Set;

/// A [`Field`] or a byte of an address, by the number that the program knows it by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FieldId(pub(crate) u32);

impl From<Field> for FieldId {
    fn from(field: Field) -> Self {
        Self(field as u32)
    }
}

impl FieldId {
    pub(crate) fn is(self, fields: &[Field]) -> bool {
        fields.iter().any(|&field| self == field.into())
    }

    pub(crate) fn is_byte(self) -> bool {
        self >= Field::Link.into()
    }

    pub(crate) fn is_address_byte(self) -> bool {
        self.0 >= FIRST_ADDRESS_BYTE
    }

    /// The family of the packets that it applies to, if it is an address.
    pub(crate) fn family(self) -> Option<Family> {
        Family::BOTH.into_iter().find(|&family| self.is(&End::BOTH.map(|end| end.address(family))))
    }

    /// Whether only an IP packet has it.
    pub(crate) fn is_of_ip(self) -> bool {
        let of_frame =
            [Field::SourceMac, Field::DestinationMac, Field::EtherType, Field::OuterTag, Field::InnerTag];
        !(self.is(&of_frame) || self == Field::Link.into() || self.is_address_byte())
    }
}

/// The sender or the receiver.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum End {
    Source,
    Destination,
}

impl End {
    pub(crate) const BOTH: [Self; 2] = [Self::Source, Self::Destination];

    pub(crate) fn name(self) -> &'static str {
        ["source", "destination"][self as usize]
    }

    pub(crate) fn address(self, family: Family) -> Field {
        [[Field::Source4, Field::Source6], [Field::Destination4, Field::Destination6]][self as usize]
            [family as usize]
    }

    pub(crate) fn port(self) -> Field {
        [Field::SourcePort, Field::DestinationPort][self as usize]
    }

    pub(crate) fn mac(self) -> Field {
        [Field::SourceMac, Field::DestinationMac][self as usize]
    }

    pub(crate) fn address_byte(self, index: usize) -> FieldId {
        FieldId(FIRST_ADDRESS_BYTE + [0, 16][self as usize] + index as u32)
    }

    pub(crate) fn mac_byte(self, index: usize) -> FieldId {
        FieldId(FIRST_ADDRESS_BYTE + [38, 32][self as usize] + index as u32)
    }
}

/// What lies between the MAC addresses and the network header.
#[derive(Clone, Copy)]
pub(crate) struct Link {
    pub(crate) family: Option<Family>,
    pub(crate) tags: u32,
    /// Whether each of the first two tags is 802.1ad.
    pub(crate) is_service: [bool; 2],
}

impl Link {
    pub(crate) const MAX_TAGS: u32 = 4;

    pub(crate) fn bits(self) -> u32 {
        let family = self.family.map_or(0, |family| [link::IPV4, link::IPV6][family as usize]);
        let service = u32::from(self.is_service[0]) | u32::from(self.is_service[1]) << 1;
        family | (((1 << self.tags) - 1) * link::TAGGED) | (service * link::SERVICE_TAG)
    }

    /// The values of [`Field::Link`] that a packet can have, and that `is_wanted`.
    pub(crate) fn all(is_wanted: impl Fn(Self) -> bool) -> Set {
        let mut links = Vec::new();
        for family in [None, Some(Family::V4), Some(Family::V6)] {
            for tags in 0..=Self::MAX_TAGS {
                let kinds = (0..1 << tags.min(2)).map(|kinds| [kinds & 1 != 0, kinds & 2 != 0]);
                links.extend(kinds.map(|is_service| Self { family, tags, is_service }));
            }
        }
        Set::of(links.into_iter().filter(|&link| is_wanted(link)).map(Self::bits))
    }
}

/// A condition on an address applies only to packets of its family. There is one for each family, or for neither.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Conditions(pub(crate) BTreeMap<FieldId, Set>);

impl Conditions {
    pub(crate) fn get(&self, field: impl Into<FieldId>) -> Option<&Set> {
        self.0.get(&field.into())
    }

    /// Whether no packet can meet them.
    pub(crate) fn are_impossible(&self) -> bool {
        self.0.iter().any(|(field, set)| set.is_empty() && field.family().is_none())
    }

    fn narrow(&mut self, field: FieldId, set: Set) {
        let narrowed = self.0.get(&field).map(|old| old.intersection(&set));
        self.0.insert(field, narrowed.unwrap_or(set));
    }

    pub(crate) fn require(&mut self, field: impl Into<FieldId>, set: Set) {
        let field = field.into();
        self.narrow(field, set);
        if field.is_of_ip() {
            self.require_link(|link| link.family.is_some());
        }
        if field.is(&[Field::TcpFlags, Field::TcpFlagsHigh]) {
            self.require(Field::Protocol, Set::of([TCP]));
        } else if field.is(&[Field::IcmpType, Field::IcmpCode]) {
            self.require(Field::Protocol, Set::of([ICMP, ICMPV6]));
        } else if field.is(&[Field::SourcePort, Field::DestinationPort]) {
            let sctp = self.get(Field::Protocol).map(|_| SCTP);
            self.require(Field::Protocol, Set::of([TCP, UDP].into_iter().chain(sctp)));
        }
    }

    /// As [`Self::require`], for a value under a mask. A mask of 0 asks for nothing, not even that the field is there.
    pub(crate) fn require_masked(&mut self, field: impl Into<FieldId>, value: u32, mask: u32) {
        let field = field.into();
        let max = if field.is_byte() { 0xff } else { 0xffff };
        if mask & max != 0 {
            self.require(field, Set::masked(value & max, mask & max, max));
        }
    }

    pub(crate) fn require_link(&mut self, is_wanted: impl Fn(Link) -> bool) {
        self.narrow(Field::Link.into(), Link::all(is_wanted));
    }

    /// Asks for an EtherType after any tags. IP's two are known from the link, which saves a search.
    pub(crate) fn require_ether_type(&mut self, types: Set) {
        let of_family = |family| if family == Family::V4 { 0x0800 } else { 0x86dd };
        if types.is_within(&Set::of(Family::BOTH.map(of_family))) {
            self.require_link(|link| {
                link.family.is_some_and(|family| types.contains(of_family(family).into()))
            });
        } else {
            self.require(Field::EtherType, types);
        }
    }

    pub(crate) fn require_addresses(&mut self, end: End, ranges: &[AddressRange]) {
        for family in Family::BOTH {
            let ranges = ranges.iter().filter(|range| range.family == family);
            self.narrow(end.address(family).into(), ranges.map(|range| (range.first, range.last)).collect());
        }
        let is_possible = Family::BOTH.map(|family| !self.0[&end.address(family).into()].is_empty());
        self.require_link(|link| link.family.is_some_and(|family| is_possible[family as usize]));
    }

    /// A mask that is no prefix becomes a condition on each of its bytes.
    pub(crate) fn require_masked_address(&mut self, end: End, family: Family, value: u128, mask: u128) {
        let free = !mask & family.host_mask(0);
        self.require_link(|link| link.family == Some(family));
        if free.trailing_ones() != free.count_ones() {
            self.require_bytes(|index| end.address_byte(index), family.bits() as usize / 8, value, mask);
        } else if mask != 0 {
            self.require_addresses(end, &[AddressRange { family, first: value & mask, last: value | free }]);
        }
    }

    pub(crate) fn require_masked_mac(&mut self, end: End, value: u128, mask: u128) {
        if mask.count_ones() == 48 {
            self.require(end.mac(), Set::range(value, value));
        } else {
            self.require_bytes(|index| end.mac_byte(index), 6, value, mask);
        }
    }

    /// Asks for each of `count` bytes of a big-endian value.
    pub(crate) fn require_bytes(
        &mut self,
        field: impl Fn(usize) -> FieldId,
        count: usize,
        value: u128,
        mask: u128,
    ) {
        for index in 0..count {
            let [value, mask] = [value, mask].map(|bits| bits.to_be_bytes()[16 - count + index]);
            self.require_masked(field(index), value.into(), mask.into());
        }
    }
}
