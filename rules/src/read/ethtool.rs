//! A rule as `ethtool -U` takes it, from `flow-type` on:
//!
//! ```text
//! flow-type udp4 src-ip 192.0.2.0 m 0.0.0.255 dst-port 1900 action -1
//! ```
//!
//! A mask has the bits that are *ignored*. A flow type matches behind any tags, as on a card's own classifier.

use std::net::IpAddr;

use super::values::{self, SERVICE_VLAN, VLAN, WHOLE_MAC};
use super::words::{Fault, Words};
use crate::address::Family;
use crate::conditions::{Conditions, End, FieldId};
use crate::layout::Field;
use crate::layout::protocol::{SCTP, TCP, UDP};
use crate::policy::Action;
use crate::set::Set;

const ESP: u32 = 50;
const AH: u32 = 51;

const FLOW_TYPES: &str =
    "the flow types are ether, ip4, ip6, tcp4, tcp6, udp4, udp6, sctp4, sctp6, esp4, esp6 and ah4";

#[derive(Clone, Copy)]
struct FlowType {
    family: Option<Family>,
    protocol: Option<u32>,
}

/// What a keyword is about.
#[derive(Clone, Copy)]
enum Subject {
    Mac(End),
    Address(End, Family),
    Port(End),
    Byte(Field),
    EtherType,
    Tag,
    TagType,
    /// The four bytes after the IP headers.
    Data,
}

pub(super) fn read(words: &mut Words<'_>, conditions: &mut Conditions) -> Result<Option<Action>, Fault> {
    let start = words.next();
    words.ensure(start.as_deref() == Some("flow-type"), "the line must start with `flow-type`")?;
    let flow = words.value(flow_type)?;
    let (mut action, mut wanted) = (None, Vec::<Wanted>::new());
    while let Some(keyword) = words.keyword()? {
        if ["action", "queue"].contains(&&*keyword) {
            words.ensure(action.is_none(), "there is an action already")?;
            action = Some(words.value(read_action)?);
        } else if let Some(masked) = keyword.strip_suffix("-mask") {
            let earlier = wanted.iter_mut().find(|earlier| earlier.keyword == masked);
            let earlier = earlier.ok_or_else(|| words.fault(format!("`{masked}` must come before this")))?;
            earlier.ignored = words.value(|text| earlier.subject.parse(text))?;
        } else {
            let subject = flow.subject(&keyword).map_err(|problem| words.fault(problem))?;
            let value = words.value(|text| subject.parse(text))?;
            let ignored = if words.accept(&["m"]) { words.value(|text| subject.parse(text))? } else { 0 };
            wanted.push(Wanted { keyword, subject, value, ignored });
        }
    }

    if let Some(family) = flow.family {
        conditions.require_link(|link| link.family == Some(family));
    }
    if let Some(protocol) = flow.protocol {
        conditions.require(Field::Protocol, Set::of([protocol]));
    }
    // The protocol goes first, since it says whether SCTP's ports count.
    wanted.sort_by_key(|wanted| wanted.keyword != "l4proto");
    wanted.iter().for_each(|wanted| wanted.require(conditions));
    Ok(action)
}

fn flow_type(text: &str) -> Result<FlowType, String> {
    let (name, family) = match (text.strip_suffix('4'), text.strip_suffix('6')) {
        _ if text == "ether" => return Ok(FlowType { family: None, protocol: None }),
        (Some(name), _) => (name, Family::V4),
        (_, Some(name)) => (name, Family::V6),
        _ => return Err(FLOW_TYPES.to_owned()),
    };
    let protocol =
        values::named(name, &[("tcp", TCP), ("udp", UDP), ("sctp", SCTP), ("esp", ESP), ("ah", AH)]);
    match (protocol, family) {
        (Some(AH), Family::V6) => Err("the filter looks past this extension header".to_owned()),
        (None, _) if name != "ip" => Err(FLOW_TYPES.to_owned()),
        _ => Ok(FlowType { family: Some(family), protocol }),
    }
}

/// A packet for any queue is passed, to the queue that it would have had anyway.
fn read_action(text: &str) -> Result<Action, String> {
    match text {
        "-1" => Ok(Action::Drop),
        _ if values::c_number(text, u32::MAX).is_ok() => Ok(Action::Pass),
        _ => Err("this has no meaning here; -1 drops, and the number of a queue passes".to_owned()),
    }
}

impl FlowType {
    fn subject(self, keyword: &str) -> Result<Subject, &'static str> {
        let end = if keyword.starts_with("src") { End::Source } else { End::Destination };
        Ok(match (keyword, self.family, self.protocol) {
            ("src" | "dst", None, _) | ("dst-mac", Some(_), _) => Subject::Mac(end),
            ("proto", None, _) => Subject::EtherType,
            ("vlan", ..) => Subject::Tag,
            ("vlan-etype", ..) => Subject::TagType,
            ("src-ip" | "dst-ip", Some(family), _) => Subject::Address(end, family),
            ("tos", Some(Family::V4), _) | ("tclass", Some(Family::V6), _) => Subject::Byte(Field::Tos),
            ("l4proto", Some(_), None) => Subject::Byte(Field::Protocol),
            ("src-port" | "dst-port", Some(_), None | Some(TCP | UDP | SCTP)) => Subject::Port(end),
            ("l4data", Some(_), None) | ("spi", Some(_), None | Some(ESP)) => Subject::Data,
            ("loc", ..) => return Err("this has no meaning here: a rule's place is its place in the file"),
            ("m", ..) => return Err("a mask must follow a value"),
            (
                "src" | "dst" | "dst-mac" | "proto" | "src-ip" | "dst-ip" | "tos" | "tclass" | "l4proto"
                | "src-port" | "dst-port" | "l4data" | "spi",
                ..,
            ) => return Err("this cannot be matched under that flow type"),
            _ => {
                return Err(
                    "this has no meaning here; ethtool's keywords are src, dst, dst-mac, proto, vlan, vlan-etype, \
                            src-ip, dst-ip, tos, tclass, l4proto, src-port, dst-port, l4data, spi, m and action",
                );
            }
        })
    }
}

impl Subject {
    fn all_bits(self) -> u128 {
        match self {
            Self::Mac(_) => WHOLE_MAC,
            Self::Address(_, family) => family.host_mask(0),
            Self::Byte(_) => 0xff,
            Self::Port(_) | Self::EtherType | Self::Tag | Self::TagType => 0xffff,
            Self::Data => 0xffff_ffff,
        }
    }

    fn parse(self, text: &str) -> Result<u128, String> {
        match self {
            Self::Mac(_) => values::mac(text),
            Self::Address(_, wanted) => match text.parse::<IpAddr>().map(Family::of) {
                Ok((family, bits)) if family == wanted => Ok(bits),
                _ => Err("expected one address of the flow type's family; a mask comes after `m`".to_owned()),
            },
            _ => values::c_number(text, self.all_bits() as u32).map(u128::from),
        }
    }
}

struct Wanted {
    keyword: String,
    subject: Subject,
    value: u128,
    ignored: u128,
}

impl Wanted {
    fn require(&self, conditions: &mut Conditions) {
        let (value, mask) = (self.value, self.subject.all_bits() & !self.ignored);
        let (number, number_mask) = (value as u32, mask as u32);
        let data_byte = |index| FieldId(Field::Data0 as u32 + index as u32);
        match self.subject {
            _ if mask == 0 => {}
            Subject::Mac(end) => conditions.require_masked_mac(end, value, mask),
            Subject::Address(end, family) => conditions.require_masked_address(end, family, value, mask),
            // Under `ip4` and `ip6` a port is the first or second half of the data, whatever the protocol.
            Subject::Port(end) if !has_ports(conditions) => {
                conditions.require_bytes(|index| data_byte(2 * end as usize + index), 2, value, mask);
            }
            Subject::Port(end) => conditions.require_masked(end.port(), number, number_mask),
            Subject::Byte(field) => conditions.require_masked(field, number, number_mask),
            // The type after the tags is never a tag's, so the outer one is meant.
            Subject::EtherType if number_mask == 0xffff && [VLAN, SERVICE_VLAN].contains(&number) => {
                conditions
                    .require_link(|link| link.tags > 0 && link.is_service[0] == (number == SERVICE_VLAN));
            }
            Subject::EtherType => conditions.require_ether_type(Set::masked(number, number_mask, 0xffff)),
            Subject::Tag => conditions.require_masked(Field::OuterTag, number, number_mask),
            Subject::TagType => conditions.require_link(|link| {
                let kind = if link.is_service[0] { SERVICE_VLAN } else { VLAN };
                link.tags > 0 && (kind ^ number) & number_mask == 0
            }),
            Subject::Data => conditions.require_bytes(data_byte, 4, value, mask),
        }
    }
}

fn has_ports(conditions: &Conditions) -> bool {
    conditions.get(Field::Protocol).is_some_and(|protocols| protocols.is_within(&Set::of([TCP, UDP, SCTP])))
}
