//! Says in which fields two packets differ.
//!
//! Each packet is cut into layers, and each layer into fields, which together cover every byte. Layers are paired by
//! name, so a header that one packet has gained does not make everything after it differ.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};

use etherparse::{IpNumber, LaxLinkExtSlice, LaxNetSlice, LaxSlicedPacket, TransportSlice};

/// How many bytes of a long field are shown, from the first that differs.
const SHOWN_BYTES: usize = 8;

/// One thing that is not as it should be.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Difference {
    /// Such as `ipv4.ttl`, `length` or `payload[12..]`.
    pub field: String,
    /// Its value in the expected packet.
    pub expected: String,
    /// Its value in the other.
    pub found: String,
}

impl Difference {
    pub(crate) fn new(field: impl ToString, expected: impl ToString, found: impl ToString) -> Self {
        Self { field: field.to_string(), expected: expected.to_string(), found: found.to_string() }
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: expected {}, found {}", self.field, self.expected, self.found)
    }
}

#[derive(Clone, Copy)]
enum Style {
    Decimal,
    Hex,
    Address,
}

use Style::{Address, Decimal, Hex};

/// A header's fields in order, each with its length. Any further bytes are its options.
type Layout = &'static [(&'static str, usize, Style)];

#[rustfmt::skip]
mod layouts {
    use super::{Address, Decimal, Hex, Layout};

    pub(super) const ETHERNET: Layout = &[("destination", 6, Address), ("source", 6, Address), ("type", 2, Hex)];
    pub(super) const VLAN: Layout = &[("tag", 2, Decimal), ("type", 2, Hex)];
    pub(super) const ARP: Layout = &[
        ("format", 6, Hex), ("operation", 2, Decimal), ("sender_mac", 6, Address), ("sender", 4, Address),
        ("target_mac", 6, Address), ("target", 4, Address),
    ];
    pub(super) const IPV4: Layout = &[
        ("version_and_length", 1, Hex), ("tos", 1, Hex), ("length", 2, Decimal), ("id", 2, Decimal),
        ("fragment", 2, Hex), ("ttl", 1, Decimal), ("protocol", 1, Decimal), ("checksum", 2, Hex),
        ("source", 4, Address), ("destination", 4, Address),
    ];
    pub(super) const IPV6: Layout = &[
        ("class_and_flow", 4, Hex), ("length", 2, Decimal), ("next_header", 1, Decimal), ("hop_limit", 1, Decimal),
        ("source", 16, Address), ("destination", 16, Address),
    ];
    pub(super) const TCP: Layout = &[
        ("source_port", 2, Decimal), ("destination_port", 2, Decimal), ("seq", 4, Decimal), ("ack", 4, Decimal),
        ("offset", 1, Hex), ("flags", 1, Hex), ("window", 2, Decimal), ("checksum", 2, Hex), ("urgent", 2, Decimal),
    ];
    pub(super) const UDP: Layout =
        &[("source_port", 2, Decimal), ("destination_port", 2, Decimal), ("length", 2, Decimal), ("checksum", 2, Hex)];
    pub(super) const ICMP: Layout =
        &[("type", 1, Decimal), ("code", 1, Decimal), ("checksum", 2, Hex), ("id", 2, Decimal), ("seq", 2, Decimal)];
}

struct Layer<'a> {
    name: String,
    layout: Layout,
    bytes: &'a [u8],
}

/// The headers of a packet so far, and what follows them.
struct Layers<'a> {
    headers: Vec<Layer<'a>>,
    payload: &'a [u8],
}

/// The fields in which `found` is not `expected`. There are none exactly if the two are equal.
pub fn differences(expected: &[u8], found: &[u8]) -> Vec<Difference> {
    let mut differences = Vec::new();
    if expected.len() != found.len() {
        differences.push(Difference::new("length", expected.len(), found.len()));
    }
    let (expected, found) = (Layers::of(expected), Layers::of(found));
    if expected.names() != found.names() {
        differences.push(Difference::new("headers", expected.names(), found.names()));
    }
    for layer in &expected.headers {
        if let Some(other) = found.headers.iter().find(|other| other.name == layer.name) {
            compare_header(layer, other.bytes, &mut differences);
        }
    }
    differences.extend(compare_bytes("payload", expected.payload, found.payload));
    differences
}

fn compare_header(layer: &Layer, mut found: &[u8], differences: &mut Vec<Difference>) {
    let mut expected = layer.bytes;
    for &(name, length, style) in layer.layout {
        let Some((wanted, actual)) = expected.get(..length).zip(found.get(..length)) else { break };
        if wanted != actual {
            differences.push(Difference::new(
                format!("{}.{name}", layer.name),
                style.show(wanted),
                style.show(actual),
            ));
        }
        (expected, found) = (&expected[length..], &found[length..]);
    }
    differences.extend(compare_bytes(&format!("{}.options", layer.name), expected, found));
}

fn compare_bytes(name: &str, expected: &[u8], found: &[u8]) -> Option<Difference> {
    let same = expected.iter().zip(found).take_while(|(one, other)| one == other).count();
    let show = |bytes: &[u8]| match &bytes[same..] {
        [] => "its end".to_owned(),
        rest if rest.len() > SHOWN_BYTES => hex::encode(&rest[..SHOWN_BYTES]) + "...",
        rest => hex::encode(rest),
    };
    (expected != found).then(|| Difference::new(format!("{name}[{same}..]"), show(expected), show(found)))
}

impl Style {
    fn show(self, bytes: &[u8]) -> String {
        match (self, <[u8; 4]>::try_from(bytes), <[u8; 16]>::try_from(bytes)) {
            (Decimal, ..) => bytes.iter().fold(0, |value, &byte| value << 8 | u64::from(byte)).to_string(),
            (Hex, ..) => format!("0x{}", hex::encode(bytes)),
            (Address, Ok(octets), _) => Ipv4Addr::from(octets).to_string(),
            (Address, _, Ok(octets)) => Ipv6Addr::from(octets).to_string(),
            (Address, ..) => Vec::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))).join(":"),
        }
    }
}

impl<'a> Layers<'a> {
    fn of(frame: &'a [u8]) -> Self {
        let mut layers = Self { headers: Vec::new(), payload: frame };
        let Ok(packet) = LaxSlicedPacket::from_ethernet(frame) else { return layers };
        layers.take("ethernet", layouts::ETHERNET, 14);
        for extension in &packet.link_exts {
            match extension {
                LaxLinkExtSlice::Vlan(_) => layers.take("vlan", layouts::VLAN, extension.header_len()),
                LaxLinkExtSlice::Macsec(_) => layers.take("macsec", &[], extension.header_len()),
            }
        }
        layers.take_network(&packet);
        let is_tunnel =
            packet.ip_payload().is_some_and(|ip| [IpNumber::IPV4, IpNumber::IPV6].contains(&ip.ip_number));
        if is_tunnel && let Ok(inner) = LaxSlicedPacket::from_ip(layers.payload) {
            layers.take_network(&inner);
        }
        layers
    }

    fn take_network(&mut self, packet: &LaxSlicedPacket) {
        let start = self.payload.as_ptr().addr();
        let ip_header_bytes =
            packet.ip_payload().map_or(0, |ip| ip.payload.as_ptr().addr().saturating_sub(start));
        match &packet.net {
            Some(LaxNetSlice::Ipv4(_)) => self.take("ipv4", layouts::IPV4, ip_header_bytes),
            Some(LaxNetSlice::Ipv6(_)) => self.take("ipv6", layouts::IPV6, ip_header_bytes),
            Some(LaxNetSlice::Arp(arp)) => self.take("arp", layouts::ARP, arp.slice().len()),
            None => {}
        }
        match &packet.transport {
            Some(TransportSlice::Tcp(tcp)) => self.take("tcp", layouts::TCP, tcp.header_len()),
            Some(TransportSlice::Udp(_)) => self.take("udp", layouts::UDP, 8),
            Some(TransportSlice::Icmpv4(_) | TransportSlice::Icmpv6(_)) => {
                self.take("icmp", layouts::ICMP, 8)
            }
            _ => {}
        }
    }

    /// Moves `length` bytes from the payload to a new header.
    fn take(&mut self, name: &str, layout: Layout, length: usize) {
        let mut name = name.to_owned();
        while self.headers.iter().any(|layer| layer.name == name) {
            name = format!("inner_{name}");
        }
        if let Some((bytes, rest)) = self.payload.split_at_checked(length) {
            self.headers.push(Layer { name, layout, bytes });
            self.payload = rest;
        }
    }

    fn names(&self) -> String {
        format!("[{}]", Vec::from_iter(self.headers.iter().map(|layer| &*layer.name)).join(" "))
    }
}
