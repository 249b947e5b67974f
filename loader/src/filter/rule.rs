//! What the filter can block: as text, and as map entries.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use super::Table;
use super::layout::{MAX_ADDRESSES, Matcher, TCP, UDP, port_key};
use crate::sys::Entries;

pub(super) const SIGNATURE_KEY: [u8; 4] = [0; 4];

/// The value of an entry whose key says everything.
const PRESENT: u8 = 1;

/// Why a rule is not valid, or does not fit.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain them")]
pub enum RuleError {
    #[error("this is not an IPv4 or IPv6 address")]
    NotAnAddress,
    #[error("this is a prefix, but these rules have only single addresses; a `Policy` takes prefixes")]
    Prefix,
    #[error("a port is written as \"tcp/23\" or \"udp/1900\", with a number up to 65535")]
    NotAPort,
    #[error("a signature has 1 to {max} bytes, and this one has {0}", max = Signature::MAX_BYTES)]
    SignatureLength(usize),
    #[error("the filter holds one signature")]
    SecondSignature,
    #[error("the filter's map holds {MAX_ADDRESSES} addresses, and this is one too many")]
    TooManyAddresses,
}

/// A protocol that has ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// TCP.
    Tcp = TCP as isize,
    /// UDP.
    Udp = UDP as isize,
}

impl Protocol {
    pub(super) const ALL: [Self; 2] = [Self::Tcp, Self::Udp];

    fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        }
    }
}

/// A byte string to search payloads for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Signature {
    /// The bytes stand at the end, as they will in the program's window.
    window: [u8; Self::MAX_BYTES],
    length: u8,
}

impl Signature {
    /// The size of the program's window.
    pub const MAX_BYTES: usize = 16;

    /// The bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.window[Self::MAX_BYTES - usize::from(self.length)..]
    }

    fn encode(&self, value: &mut Vec<u8>) {
        let halves = |bits: u128| [bits as u64, (bits >> 64) as u64];
        let Matcher { pattern, mask, filler } = Matcher {
            pattern: halves(u128::from_be_bytes(self.window)),
            mask: halves(u128::MAX >> (128 - 8 * u32::from(self.length))),
            filler: u64::from_ne_bytes([!self.bytes()[0]; 8]),
        };
        value.extend(pattern.into_iter().chain(mask).chain([filler]).flat_map(u64::to_ne_bytes));
    }

    pub(super) fn decode(value: &[u8]) -> Option<Self> {
        let words: Vec<_> =
            value.as_chunks().0.iter().map(|&word| u128::from(u64::from_ne_bytes(word))).collect();
        let [pattern_low, pattern_high, mask_low, mask_high, _] = words[..] else { return None };
        let length = ((mask_high << 64 | mask_low).count_ones() / 8).max(1) as u8;
        Some(Self { window: (pattern_high << 64 | pattern_low).to_be_bytes(), length })
    }
}

/// One thing to block. It is displayed with its kind, such as `port udp/1900`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Rule {
    /// Packets whose payload holds these bytes.
    Signature(Signature),
    /// Packets to this port.
    Port(Protocol, u16),
    /// Packets from this address.
    Address(IpAddr),
}

impl Rule {
    /// Reads an address such as `192.0.2.7` or `2001:db8::7`. A prefix that covers one address will do.
    pub fn address(text: &str) -> Result<Self, RuleError> {
        Self::address_key(text).map(Self::from_key)
    }

    /// Reads an address as [`Self::address`] does, and maps an IPv4 one into IPv6, as the filter does.
    pub fn address_key(text: &str) -> Result<Ipv6Addr, RuleError> {
        if let Ok(address) = text.parse() {
            return Ok(key_of(address));
        }
        let (address, prefix) = text.trim().split_once('/').unzip();
        let address: IpAddr = address.unwrap_or(text.trim()).parse().map_err(|_| RuleError::NotAnAddress)?;
        match (address, prefix) {
            (_, None) | (IpAddr::V4(_), Some("32")) | (IpAddr::V6(_), Some("128")) => Ok(key_of(address)),
            _ => Err(RuleError::Prefix),
        }
    }

    pub(super) fn from_key(key: Ipv6Addr) -> Self {
        Self::Address(key.to_canonical())
    }

    /// Reads a port such as `udp/1900`, in either letter case.
    pub fn port(text: &str) -> Result<Self, RuleError> {
        let (name, number) = text.split_once('/').ok_or(RuleError::NotAPort)?;
        let protocol =
            Protocol::ALL.into_iter().find(|protocol| protocol.name().eq_ignore_ascii_case(name.trim()));
        protocol
            .zip(number.trim().parse().ok())
            .map(|(protocol, port)| Self::Port(protocol, port))
            .ok_or(RuleError::NotAPort)
    }

    /// A signature with these bytes.
    pub fn signature(bytes: &[u8]) -> Result<Self, RuleError> {
        if !(1..=Signature::MAX_BYTES).contains(&bytes.len()) {
            return Err(RuleError::SignatureLength(bytes.len()));
        }
        let mut window = [0; Signature::MAX_BYTES];
        window[Signature::MAX_BYTES - bytes.len()..].copy_from_slice(bytes);
        Ok(Self::Signature(Signature { window, length: bytes.len() as u8 }))
    }

    pub(super) fn table(&self) -> Table {
        match self {
            Self::Signature(_) => Table::Signature,
            Self::Port(..) => Table::Ports,
            Self::Address(_) => Table::Addresses,
        }
    }

    /// Appends the rule's entry in its table.
    pub(super) fn encode(&self, Entries { keys, values }: &mut Entries) {
        match *self {
            Self::Signature(signature) => {
                keys.extend_from_slice(&SIGNATURE_KEY);
                return signature.encode(values);
            }
            Self::Port(protocol, port) => {
                keys.extend_from_slice(&port_key(protocol as u8, port).to_ne_bytes())
            }
            Self::Address(address) => keys.extend_from_slice(&key_of(address).octets()),
        }
        values.push(PRESENT);
    }
}

pub(super) fn key_of(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Signature(signature) => write!(f, "signature \"{}\"", signature.bytes().escape_ascii()),
            Self::Port(protocol, port) => write!(f, "port {}/{port}", protocol.name()),
            Self::Address(address) => write!(f, "address {address}"),
        }
    }
}
