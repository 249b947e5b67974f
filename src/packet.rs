//! Packets for tests: built from one line of text, and compared field by field.
//!
//! ```
//! use xdpfit::packet::{build, differences};
//!
//! let sent = build("udp 192.0.2.1:4000 > 192.0.2.2:53 text=hello")?;
//! let forwarded = build("udp 192.0.2.1:4000 > 192.0.2.2:53 text=hello ttl=63")?;
//! assert_eq!(differences(&sent, &forwarded)[0].to_string(), "ipv4.ttl: expected 64, found 63");
//! # Ok::<(), xdpfit::packet::PacketError>(())
//! ```

mod fields;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};

use etherparse::{
    ArpHardwareId, ArpOperation, ArpPacket, EtherType, Ethernet2Header, IpHeaders, IpNumber, PacketBuilder,
    PacketBuilderStep, TcpHeader,
};

pub use self::fields::{Difference, differences};

const SOURCE_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const DESTINATION_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
/// Its offset in a frame without tags.
const IPV6_NEXT_HEADER: usize = 20;
const VLAN_TAG_BYTES: usize = 4;

/// Why a line is not a packet.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct PacketError(String);

type Result<T> = std::result::Result<T, PacketError>;

fn error(message: impl Display) -> PacketError {
    PacketError(message.to_string())
}

/// The Ethernet frame for `PROTOCOL SOURCE > DESTINATION [NAME=VALUE]...` or `hex BYTES`, with its lengths and
/// checksums filled in. `docs/packet-tests.md` lists the protocols and names.
pub fn build(line: &str) -> Result<Vec<u8>> {
    let words = shlex::split(line.trim()).ok_or_else(|| error("a quotation mark is not closed"))?;
    match &words[..] {
        [first, digits @ ..] if first.eq_ignore_ascii_case("hex") => {
            hex::decode(digits.concat()).map_err(|cause| error(format_args!("bad hex: {cause}")))
        }
        [protocol, source, arrow, destination, settings @ ..] if arrow == ">" || arrow == "->" => {
            let mut settings = Settings::parse(settings)?;
            let frame = frame(&protocol.to_ascii_lowercase(), [source, destination], &mut settings)?;
            settings.finish(protocol).map(|()| frame)
        }
        _ => Err(error(
            "expected a packet such as `udp 192.0.2.1:4000 > 192.0.2.2:53`, or `hex` and its bytes",
        )),
    }
}

fn frame(protocol: &str, ends: [&str; 2], settings: &mut Settings) -> Result<Vec<u8>> {
    let source_mac =
        settings.get("src_mac", "an address such as 02:00:00:00:00:01", mac)?.unwrap_or(SOURCE_MAC);
    let destination_mac = settings.get("dst_mac", "an address such as 02:00:00:00:00:02", mac)?;
    let ethernet = PacketBuilder::ethernet2(source_mac, destination_mac.unwrap_or(DESTINATION_MAC));
    let tags = settings.get("vlan", "a list of numbers up to 4095", vlan_ids)?.unwrap_or_default();
    let tag_bytes = tags.len() * VLAN_TAG_BYTES;

    let mut frame = Vec::new();
    // Each protocol has a builder of its own type.
    macro_rules! write_with_payload {
        ($builder:expr $(, $protocol:expr)?) => {{
            let builder = $builder;
            let payload = settings.payload(builder.size(0) + tag_bytes)?;
            builder.write(&mut frame, $($protocol,)? &payload).map_err(error)?
        }};
    }
    match protocol {
        "tcp" | "udp" => {
            let [source, destination] = [socket(ends[0])?, socket(ends[1])?];
            let ip = ip(ethernet, [source.ip(), destination.ip()], settings)?;
            match protocol {
                "tcp" => {
                    write_with_payload!(ip.tcp_header(tcp(source.port(), destination.port(), settings)?))
                }
                _ => write_with_payload!(ip.udp(source.port(), destination.port())),
            }
        }
        "icmp" => {
            let addresses = [address(ends[0])?, address(ends[1])?];
            let ip = ip(ethernet, addresses, settings)?;
            let (kind, code) = (settings.number("type")?, settings.number("code")?.unwrap_or(0));
            let (id, sequence): (u16, u16) =
                (settings.number("id")?.unwrap_or(0), settings.number("seq")?.unwrap_or(0));
            let rest = (u32::from(id) << 16 | u32::from(sequence)).to_be_bytes();
            // An echo request, unless the line says otherwise.
            match addresses[0] {
                IpAddr::V4(_) => write_with_payload!(ip.icmpv4_raw(kind.unwrap_or(8), code, rest)),
                IpAddr::V6(_) => write_with_payload!(ip.icmpv6_raw(kind.unwrap_or(128), code, rest)),
            }
        }
        "ip" => {
            let addresses = [address(ends[0])?, address(ends[1])?];
            let ip = ip(ethernet, addresses, settings)?;
            let number = settings
                .number("proto")?
                .ok_or_else(|| error("`ip` needs a protocol, such as `proto=47`"))?;
            if addresses[0].is_ipv4() {
                write_with_payload!(ip, IpNumber(number));
            } else {
                // The builder would look for an extension header of its own, if that is what the number means.
                write_with_payload!(ip, IpNumber::IPV6_NO_NEXT_HEADER);
                frame[IPV6_NEXT_HEADER] = number;
            }
        }
        "arp" => ethernet.arp(arp_request(source_mac, ends)?).write(&mut frame).map_err(error)?,
        _ => return Err(error(format_args!("`{protocol}` is not one of tcp, udp, icmp, ip, arp and hex"))),
    }
    let tag = |id: &u16| [EtherType::VLAN_TAGGED_FRAME.0, *id].map(u16::to_be_bytes);
    frame.splice(12..12, tags.iter().flat_map(tag).flatten());
    Ok(frame)
}

fn ip(
    ethernet: PacketBuilderStep<Ethernet2Header>,
    addresses: [IpAddr; 2],
    settings: &mut Settings,
) -> Result<PacketBuilderStep<IpHeaders>> {
    let ttl = settings.number("ttl")?.unwrap_or(64);
    match addresses {
        [IpAddr::V4(source), IpAddr::V4(destination)] => {
            Ok(ethernet.ipv4(source.octets(), destination.octets(), ttl))
        }
        [IpAddr::V6(source), IpAddr::V6(destination)] => {
            Ok(ethernet.ipv6(source.octets(), destination.octets(), ttl))
        }
        _ => Err(error("one address is IPv4 and the other IPv6")),
    }
}

fn tcp(source: u16, destination: u16, settings: &mut Settings) -> Result<TcpHeader> {
    let (sequence, window) =
        (settings.number("seq")?.unwrap_or(0), settings.number("window")?.unwrap_or(65535));
    let mut header = TcpHeader::new(source, destination, sequence, window);
    header.acknowledgment_number = settings.number("ack")?.unwrap_or(0);
    let flags = settings.values.remove("flags").map_or("syn".to_owned(), |flags| flags.to_ascii_lowercase());
    for flag in flags.split(',').filter(|flag| !flag.is_empty()) {
        *match flag {
            "fin" => &mut header.fin,
            "syn" => &mut header.syn,
            "rst" => &mut header.rst,
            "psh" => &mut header.psh,
            "ack" => &mut header.ack,
            "urg" => &mut header.urg,
            "ece" => &mut header.ece,
            "cwr" => &mut header.cwr,
            _ => {
                return Err(error(format_args!(
                    "`{flag}` is not one of fin, syn, rst, psh, ack, urg, ece and cwr"
                )));
            }
        } = true;
    }
    Ok(header)
}

fn arp_request(sender_mac: [u8; 6], ends: [&str; 2]) -> Result<ArpPacket> {
    let [IpAddr::V4(sender), IpAddr::V4(target)] = [address(ends[0])?, address(ends[1])?] else {
        return Err(error("`arp` takes IPv4 addresses"));
    };
    let (hardware, operation) = (ArpHardwareId::ETHERNET, ArpOperation::REQUEST);
    ArpPacket::new(
        hardware,
        EtherType::IPV4,
        operation,
        &sender_mac,
        &sender.octets(),
        &[0; 6],
        &target.octets(),
    )
    .map_err(error)
}

fn address(text: &str) -> Result<IpAddr> {
    let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    bare.parse()
        .map_err(|_| error(format_args!("`{text}` is not an address such as 192.0.2.1 or 2001:db8::1")))
}

fn socket(text: &str) -> Result<SocketAddr> {
    text.parse().map_err(|_| {
        error(format_args!("`{text}` is not an address and port such as 192.0.2.1:80 or [2001:db8::1]:80"))
    })
}

fn mac(text: &str) -> Option<[u8; 6]> {
    hex::decode(text.replace([':', '-'], "")).ok()?.try_into().ok()
}

fn vlan_ids(text: &str) -> Option<Vec<u16>> {
    text.split(',').map(|id| number(id).filter(|&id| id < 4096)).collect()
}

fn number<T: TryFrom<u64>>(text: &str) -> Option<T> {
    let text = text.to_ascii_lowercase();
    let value =
        text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16));
    value.ok()?.try_into().ok()
}

/// The `NAME=VALUE` words of a line. Each is taken out as it is used, so those left over are mistakes.
struct Settings {
    values: BTreeMap<String, String>,
}

impl Settings {
    fn parse(words: &[String]) -> Result<Self> {
        let mut values = BTreeMap::new();
        for word in words {
            let (name, value) =
                word.split_once('=').ok_or_else(|| error(format_args!("`{word}` is not NAME=VALUE")))?;
            if values.insert(name.to_ascii_lowercase(), value.to_owned()).is_some() {
                return Err(error(format_args!("`{name}` is given twice")));
            }
        }
        Ok(Self { values })
    }

    fn get<T>(&mut self, name: &str, form: &str, parse: fn(&str) -> Option<T>) -> Result<Option<T>> {
        let Some(text) = self.values.remove(name) else { return Ok(None) };
        parse(&text).map(Some).ok_or_else(|| error(format_args!("`{name}` must be {form}, not `{text}`")))
    }

    fn number<T: TryFrom<u64>>(&mut self, name: &str) -> Result<Option<T>> {
        self.get(name, &format!("a number of {} bits", 8 * size_of::<T>()), number)
    }

    /// What follows `header_bytes` of headers: `hex`, then `text`, then zeros up to the frame's `length`.
    fn payload(&mut self, header_bytes: usize) -> Result<Vec<u8>> {
        let mut payload =
            self.get("hex", "pairs of hex digits", |text| hex::decode(text).ok())?.unwrap_or_default();
        payload.extend(self.values.remove("text").unwrap_or_default().bytes());
        let least = header_bytes + payload.len();
        let length = self.number::<u16>("length")?.map_or(least, usize::from);
        if length < least {
            return Err(error(format_args!(
                "`length` is {length}, but the packet has {least} bytes already"
            )));
        }
        payload.resize(length - header_bytes, 0);
        Ok(payload)
    }

    fn finish(self, protocol: &str) -> Result<()> {
        match self.values.keys().next() {
            Some(name) => Err(error(format_args!("`{protocol}` has no setting `{name}`"))),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests;
