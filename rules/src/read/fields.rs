//! The keys of a rule that ask for a field of the headers, and how each one's values are written.

use super::values::{self, ETHER_TYPES, Names, PROTOCOLS, SERVICE_VLAN, VLAN, WHOLE_MAC};
use crate::conditions::{Conditions, End};
use crate::layout::{Field, fragment};
use crate::set::Set;

/// `protocol` is first, since it says whether SCTP's ports count.
pub(super) const ALL: [(&str, Form); 17] = [
    ("protocol", Form::Number(Field::Protocol, 0xff, PROTOCOLS)),
    ("ports", Form::Number(Field::DestinationPort, 0xffff, &[])),
    ("source_ports", Form::Number(Field::SourcePort, 0xffff, &[])),
    ("tcp_flags", Form::TcpFlags),
    ("icmp_type", Form::Number(Field::IcmpType, 0xff, &[])),
    ("icmp_code", Form::Number(Field::IcmpCode, 0xff, &[])),
    ("fragment", Form::Fragment),
    ("tos", Form::Number(Field::Tos, 0xff, &[])),
    ("ttl", Form::Number(Field::Ttl, 0xff, &[])),
    ("length", Form::Number(Field::Length, 0xffff, &[])),
    ("source_mac", Form::Mac(End::Source)),
    ("destination_mac", Form::Mac(End::Destination)),
    ("ether_type", Form::EtherType),
    ("vlan", Form::VlanId(Field::OuterTag)),
    ("vlan_priority", Form::VlanPriority(Field::OuterTag)),
    ("inner_vlan", Form::VlanId(Field::InnerTag)),
    ("inner_vlan_priority", Form::VlanPriority(Field::InnerTag)),
];

const TCP_FLAGS: Names =
    &[("fin", 1), ("syn", 2), ("rst", 4), ("psh", 8), ("ack", 16), ("urg", 32), ("ece", 64), ("cwr", 128)];

#[derive(Clone, Copy)]
pub(super) enum Form {
    /// A number up to this, a range, a value with a mask, or one of these names.
    Number(Field, u32, Names),
    /// Such as `syn,!ack`, or as a number.
    TcpFlags,
    Fragment,
    Mac(End),
    EtherType,
    VlanId(Field),
    VlanPriority(Field),
}

impl Form {
    /// Requires the field to have one of the values. An error comes with the index of the one at fault.
    pub(super) fn read(self, texts: &[String], conditions: &mut Conditions) -> Result<(), (usize, String)> {
        if let (Self::Mac(end), [text]) = (self, texts) {
            let (value, mask) = values::masked_mac(text).map_err(|problem| (0, problem))?;
            conditions.require_masked_mac(end, value, mask);
            return Ok(());
        }
        let sets = texts
            .iter()
            .enumerate()
            .map(|(index, text)| self.value(text).map_err(|problem| (index, problem)));
        let set = Set::union(sets.collect::<Result<Vec<_>, _>>()?);
        match self {
            Self::Number(field, ..) | Self::VlanId(field) | Self::VlanPriority(field) => {
                conditions.require(field, set)
            }
            Self::TcpFlags => conditions.require(Field::TcpFlags, set),
            Self::Fragment => conditions.require(Field::Fragment, set),
            Self::Mac(end) => conditions.require(end.mac(), set),
            Self::EtherType => conditions.require_ether_type(set),
        }
        Ok(())
    }

    fn value(self, text: &str) -> Result<Set, String> {
        match self {
            Self::Number(_, max, names) => numbers(text, max, names),
            Self::TcpFlags => numbers(text, 0xff, &[]).or_else(|_| tcp_flags(text)),
            Self::Fragment => match text {
                "false" => Ok(Set::of([fragment::WHOLE])),
                "true" => Ok(Set::of([fragment::FIRST, fragment::LATER])),
                "first" => Ok(Set::of([fragment::FIRST])),
                "later" => Ok(Set::of([fragment::LATER])),
                _ => Err("expected true, false, \"first\" or \"later\"".to_owned()),
            },
            Self::Mac(_) => match values::masked_mac(text)? {
                (mac, WHOLE_MAC) => Ok(Set::range(mac, mac)),
                _ => Err("a MAC address with a mask needs a rule of its own".to_owned()),
            },
            Self::EtherType => match numbers(text, 0xffff, ETHER_TYPES)? {
                types if types.is_within(&Set::of([VLAN, SERVICE_VLAN])) => {
                    Err("`ether_type` is the type after any tags; to match a tag, use `vlan`".to_owned())
                }
                types => Ok(types),
            },
            // A tag is three bits of priority, one that does not matter, and the id.
            Self::VlanId(_) => {
                let ids = numbers(text, 0xfff, &[])?;
                let under = |top: u128| {
                    ids.ranges().iter().map(move |&(first, last)| (top << 12 | first, top << 12 | last))
                };
                Ok((0..16).flat_map(under).collect())
            }
            Self::VlanPriority(_) => {
                let priorities = numbers(text, 7, &[])?;
                Ok(priorities
                    .ranges()
                    .iter()
                    .map(|&(first, last)| (first << 13, last << 13 | 0x1fff))
                    .collect())
            }
        }
    }
}

fn numbers(text: &str, max: u32, names: Names) -> Result<Set, String> {
    if let Some(number) = values::named(text, names) {
        return Ok(Set::of([number]));
    }
    let set = match text.split_once('/') {
        Some((value, mask)) => values::number(value, 10, max)
            .and_then(|value| Ok(Set::masked(value, values::number(mask, 10, max)?, max))),
        None => values::range(text, max).map(|(first, last)| Set::range(first, last)),
    };
    set.map_err(|problem| match names {
        [] => problem,
        _ => {
            format!("{problem}, or one of {}", Vec::from_iter(names.iter().map(|&(name, _)| name)).join(", "))
        }
    })
}

/// The flags that are named must be set, or with `!` clear. The others do not matter.
fn tcp_flags(text: &str) -> Result<Set, String> {
    const FORM: &str =
        "flags are written as \"syn,!ack\", from fin, syn, rst, psh, ack, urg, ece and cwr, each once";
    let (mut value, mut mask) = (0, 0);
    for word in text.split([',', ' ']).filter(|word| !word.is_empty()) {
        let name = word.strip_prefix('!');
        let flag =
            values::named(name.unwrap_or(word), TCP_FLAGS).filter(|flag| mask & flag == 0).ok_or(FORM)?;
        mask |= flag;
        value |= if name.is_none() { flag } else { 0 };
    }
    if mask == 0 { Err(FORM.to_owned()) } else { Ok(Set::masked(value, mask, 0xff)) }
}
