//! An address, a prefix or a range, as a list has it.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Family {
    V4,
    V6,
}

impl Family {
    pub(crate) const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub(crate) fn bits(self) -> u32 {
        if self == Self::V4 { 32 } else { 128 }
    }

    /// The bits that a prefix of this length leaves free.
    pub(crate) fn host_mask(self, length: u32) -> u128 {
        (u128::MAX >> (128 - self.bits())).unbounded_shr(length)
    }

    pub(crate) fn of(address: IpAddr) -> (Self, u128) {
        match address {
            IpAddr::V4(address) => (Self::V4, address.to_bits().into()),
            IpAddr::V6(address) => (Self::V6, address.to_bits()),
        }
    }

    fn address(self, bits: u128) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::from_bits(bits as u32).into(),
            Self::V6 => Ipv6Addr::from_bits(bits).into(),
        }
    }
}

/// Consecutive addresses of one family. As text it is `192.0.2.7`, `2001:db8::/32` or `192.0.2.7-192.0.2.9`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AddressRange {
    pub(crate) family: Family,
    pub(crate) first: u128,
    pub(crate) last: u128,
}

impl AddressRange {
    /// The prefix of this length that has `address`, if the family has such a length.
    pub(crate) fn prefix(address: IpAddr, length: u32) -> Option<Self> {
        let (family, bits) = Family::of(address);
        let free = family.host_mask(length);
        (length <= family.bits()).then_some(Self { family, first: bits & !free, last: bits | free })
    }

    /// The address, if there is only one.
    pub fn single(self) -> Option<IpAddr> {
        (self.first == self.last).then(|| self.family.address(self.first))
    }

    /// Takes a range within `::ffff:0:0/96` as the IPv4 addresses that it stands for.
    fn canonical(self) -> Self {
        let is_mapped = [self.first, self.last].iter().all(|bits| bits >> 32 == 0xffff);
        let [first, last] = [self.first, self.last].map(|bits| bits & 0xffff_ffff);
        if is_mapped { Self { family: Family::V4, first, last } } else { self }
    }
}

impl From<IpAddr> for AddressRange {
    fn from(address: IpAddr) -> Self {
        let (family, bits) = Family::of(address.to_canonical());
        Self { family, first: bits, last: bits }
    }
}

impl FromStr for AddressRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address = |text: &str| {
            text.trim().parse::<IpAddr>().map_err(|_| "this is not an IPv4 or IPv6 address, prefix or range")
        };
        if let Some((start, length)) = text.split_once('/') {
            let start = address(start)?;
            let length = length.trim().parse().ok().or_else(|| netmask_length(start, length));
            let prefix = length.and_then(|length| Self::prefix(start, length));
            let most = Family::of(start).0.bits();
            return prefix
                .map(Self::canonical)
                .ok_or_else(|| format!("a prefix has a length from 0 to {most}"));
        }
        let Some((start, end)) = text.split_once('-') else { return Ok(address(text)?.into()) };
        let ((family, first), (end_family, last)) = (Family::of(address(start)?), Family::of(address(end)?));
        if family != end_family || first > last {
            return Err("a range goes from a lower address to a higher one of the same family".to_owned());
        }
        Ok(Self { family, first, last }.canonical())
    }
}

/// The length of an IPv4 prefix that is written with a netmask, such as `255.255.240.0`.
fn netmask_length(start: IpAddr, netmask: &str) -> Option<u32> {
    let mask = netmask.trim().parse::<Ipv4Addr>().ok()?.to_bits();
    (start.is_ipv4() && mask.leading_ones() == mask.count_ones()).then(|| mask.count_ones())
}

impl fmt::Display for AddressRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (start, free) = (self.family.address(self.first), self.first ^ self.last);
        let is_prefix = free.trailing_ones() == free.count_ones() && self.first & free == 0;
        match free {
            0 => start.fmt(f),
            _ if is_prefix => write!(f, "{start}/{}", self.family.bits() - free.count_ones()),
            _ => write!(f, "{start}-{}", self.family.address(self.last)),
        }
    }
}
