//! The values that several syntaxes share. An error completes a sentence that begins with the quoted text.

use crate::layout::SIGNATURE_BYTES;
use crate::layout::protocol::{ICMP, ICMPV6, SCTP, TCP, UDP};
use crate::policy::Action;

pub(super) type Names = &'static [(&'static str, u32)];

pub(super) const PROTOCOLS: Names = &[
    ("tcp", TCP),
    ("udp", UDP),
    ("sctp", SCTP),
    ("icmp", ICMP),
    ("icmpv6", ICMPV6),
    ("igmp", 2),
    ("gre", 47),
    ("esp", 50),
    ("ah", 51),
    ("ospf", 89),
    ("vrrp", 112),
    ("l2tp", 115),
];

pub(super) const VLAN: u32 = 0x8100;
pub(super) const SERVICE_VLAN: u32 = 0x88a8;

/// As iproute2 spells them.
pub(super) const ETHER_TYPES: Names = &[
    ("ip", 0x0800),
    ("ipv4", 0x0800),
    ("ipv6", 0x86dd),
    ("arp", 0x0806),
    ("rarp", 0x8035),
    ("802.1q", VLAN),
    ("802.1ad", SERVICE_VLAN),
    ("mpls_uc", 0x8847),
    ("mpls_mc", 0x8848),
    ("ppp_disc", 0x8863),
    ("ppp_ses", 0x8864),
    ("lldp", 0x88cc),
];

pub(super) const WHOLE_MAC: u128 = (1 << 48) - 1;

pub(super) fn named(text: &str, names: Names) -> Option<u32> {
    names.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim())).map(|&(_, number)| number)
}

/// A number up to `max`: in hexadecimal after `0x`, and otherwise in `radix`.
pub(super) fn number(text: &str, radix: u32, max: u32) -> Result<u32, String> {
    let text = text.trim().to_ascii_lowercase();
    let parsed = match text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16),
        None => u32::from_str_radix(&text, radix),
    };
    parsed.ok().filter(|&number| number <= max).ok_or_else(|| match radix {
        16 => format!("expected a hexadecimal number up to {max:x}"),
        _ => format!("expected a number up to {max}"),
    })
}

/// A number as C's `strtoul` reads it, which takes a leading 0 for octal.
pub(super) fn c_number(text: &str, max: u32) -> Result<u32, String> {
    number(text, if text.starts_with('0') { 8 } else { 10 }, max)
}

/// A decimal number or two with a dash, up to `max`.
pub(super) fn range(text: &str, max: u32) -> Result<(u32, u32), String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let (first, last) = (number(first, 10, max)?, number(last, 10, max)?);
    if first <= last {
        Ok((first, last))
    } else {
        Err("a range goes from the lower number to the higher".to_owned())
    }
}

pub(super) fn mac(text: &str) -> Result<u128, String> {
    let bytes: Option<Vec<_>> =
        text.trim().split([':', '-']).map(|byte| u8::from_str_radix(byte, 16).ok()).collect();
    let bytes =
        bytes.filter(|bytes| bytes.len() == 6).ok_or("a MAC address is written as 02:00:5e:00:53:01")?;
    Ok(bytes.into_iter().fold(0, |mac, byte| mac << 8 | u128::from(byte)))
}

/// A MAC address, and after a slash a mask or a number of leading bits.
pub(super) fn masked_mac(text: &str) -> Result<(u128, u128), String> {
    let Some((value, mask)) = text.split_once('/') else { return Ok((mac(text)?, WHOLE_MAC)) };
    let mask = number(mask, 10, 48).map(|bits| WHOLE_MAC & !(WHOLE_MAC >> bits)).or_else(|_| mac(mask))?;
    Ok((mac(value)?, mask))
}

pub(super) fn action(text: &str) -> Result<Action, String> {
    let is_it = |action: &Action| action.to_string().eq_ignore_ascii_case(text.trim());
    [Action::Pass, Action::Drop]
        .into_iter()
        .find(is_it)
        .ok_or_else(|| "an action is \"pass\" or \"drop\"".to_owned())
}

/// A port of `[block]`: its protocol's number, and the first and last port.
pub(super) fn block_port(text: &str) -> Result<(u8, u16, u16), String> {
    let read = || {
        let (protocol, ports) = text.split_once('/')?;
        let (first, last) = range(ports, 0xffff).ok()?;
        Some((named(protocol, &PROTOCOLS[..2])? as u8, first as u16, last as u16))
    };
    read().ok_or_else(|| {
        "a port is written as \"tcp/23\" or \"udp/1900-1910\", with numbers up to 65535".to_owned()
    })
}

pub(super) fn signature(bytes: Vec<u8>) -> Result<Vec<u8>, String> {
    match bytes.len() {
        1..=SIGNATURE_BYTES => Ok(bytes),
        length => Err(format!("a signature has 1 to {SIGNATURE_BYTES} bytes, and this one has {length}")),
    }
}

pub(super) fn hex_signature(text: &str) -> Result<Vec<u8>, String> {
    let digits: String = text.split([' ', ':']).map(|group| group.trim_start_matches("0x")).collect();
    signature(hex::decode(digits).map_err(|_| "write each byte as two hexadecimal digits")?)
}
