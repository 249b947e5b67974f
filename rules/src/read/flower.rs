//! A rule as `tc filter add` takes it, from `protocol` on:
//!
//! ```text
//! protocol 802.1Q flower vlan_id 10 vlan_ethtype ip ip_proto tcp dst_port 23 action drop
//! ```
//!
//! Each type names exactly one layer. So `protocol ip` matches no tagged packet, and the line above none with two tags.
//! Numbers have tc's radixes, which differ from keyword to keyword.

use super::values::{self, ETHER_TYPES, PROTOCOLS, SERVICE_VLAN, VLAN};
use super::words::{Fault, Words};
use crate::address::{AddressRange, Family};
use crate::conditions::{Conditions, End, Link};
use crate::layout::protocol::{ICMP, ICMPV6, SCTP, TCP, UDP};
use crate::layout::{Field, fragment};
use crate::policy::Action;
use crate::set::Set;

const PLACEMENT: &str =
    "this places a filter, and has no meaning here: a rule's place is its place in the file";
const UNKNOWN: &str = "this has no meaning here; flower's keywords are src_mac, dst_mac, num_of_vlans, vlan_id, \
    vlan_prio, vlan_ethtype, cvlan_id, cvlan_prio, cvlan_ethtype, ip_proto, ip_tos, ip_ttl, ip_flags, src_ip, dst_ip, \
    src_port, dst_port, tcp_flags, type, code and action";

/// iproute2's number for `protocol all`.
const EVERY_TYPE: u32 = 3;

pub(super) fn read(words: &mut Words<'_>, conditions: &mut Conditions) -> Result<Option<Action>, Fault> {
    let mut line = Line { words, conditions, types: Vec::new(), tags: None, protocol: None };
    line.opening()?;
    let mut action = None;
    while let Some(keyword) = line.words.keyword()? {
        match &*keyword {
            "action" => action = Some(line.action()?),
            _ if action.is_some() => return Err(line.words.fault("nothing may follow the action")),
            _ => line.condition(&keyword)?,
        }
    }
    line.require_layers();
    Ok(action)
}

struct Line<'a, 'w> {
    words: &'a mut Words<'w>,
    conditions: &'a mut Conditions,
    /// The EtherTypes that have been named, from the outside in.
    types: Vec<u32>,
    /// What `num_of_vlans` says.
    tags: Option<u32>,
    protocol: Option<u32>,
}

impl Line<'_, '_> {
    /// Reads up to the word `flower`.
    fn opening(&mut self) -> Result<(), Fault> {
        if self.words.accept(&["protocol"]) {
            let ether_type =
                self.words.value(|text| if text == "all" { Ok(EVERY_TYPE) } else { ether_type(text) })?;
            self.types.extend((ether_type != EVERY_TYPE).then_some(ether_type));
        }
        match self.words.next().as_deref() {
            Some("flower") => Ok(()),
            Some("tc" | "filter" | "dev" | "parent" | "ingress" | "prio" | "pref" | "handle" | "chain") => {
                Err(self.words.fault(PLACEMENT))
            }
            _ => Err(self.words.fault("the line must start with `protocol TYPE flower` or with `flower`")),
        }
    }

    fn action(&mut self) -> Result<Action, Fault> {
        self.words.accept(&["gact"]);
        self.words.value(|text| match text {
            "drop" | "shot" => Ok(Action::Drop),
            "pass" | "ok" => Ok(Action::Pass),
            _ => Err("this has no meaning here; the actions are drop and pass".to_owned()),
        })
    }

    fn condition(&mut self, keyword: &str) -> Result<(), Fault> {
        let end = if keyword.starts_with("src") { End::Source } else { End::Destination };
        match keyword {
            "src_mac" | "dst_mac" => {
                let (value, mask) = self.words.value(values::masked_mac)?;
                self.conditions.require_masked_mac(end, value, mask);
            }
            "num_of_vlans" => {
                self.tags = Some(self.words.value(|text| values::number(text, 10, Link::MAX_TAGS))?)
            }
            "vlan_id" | "vlan_prio" | "vlan_ethtype" => self.tag(0, keyword)?,
            "cvlan_id" | "cvlan_prio" | "cvlan_ethtype" => self.tag(1, &keyword[1..])?,
            "ip_proto" | "ip_tos" | "ip_ttl" | "ip_flags" | "src_ip" | "dst_ip" => self.ip(keyword, end)?,
            "src_port" | "dst_port" => {
                self.needs_protocol(&[TCP, UDP, SCTP], "`ip_proto tcp`, `udp` or `sctp`")?;
                let ports = self.words.value(ports)?;
                ports.into_iter().for_each(|ports| self.conditions.require(end.port(), ports));
            }
            "tcp_flags" => {
                self.needs_protocol(&[TCP], "`ip_proto tcp`")?;
                let (value, mask) = self.words.value(|text| masked(text, 16, 16, 0xfff))?;
                self.conditions.require_masked(Field::TcpFlags, value, mask);
                self.conditions.require_masked(Field::TcpFlagsHigh, value >> 8, mask >> 8);
            }
            "type" | "code" => {
                self.needs_protocol(&[ICMP, ICMPV6], "`ip_proto icmp` or `icmpv6`")?;
                let (value, mask) = self.words.value(|text| masked(text, 10, 10, 0xff))?;
                let field = if keyword == "type" { Field::IcmpType } else { Field::IcmpCode };
                self.conditions.require_masked(field, value, mask);
            }
            "skip_sw" | "skip_hw" | "indev" => return Err(self.words.fault(PLACEMENT)),
            _ => return Err(self.words.fault(UNKNOWN)),
        }
        Ok(())
    }

    /// A keyword about the tag at this depth.
    fn tag(&mut self, depth: usize, keyword: &str) -> Result<(), Fault> {
        let is_there = self.types.get(depth).is_some_and(|&ether_type| is_tag(ether_type));
        let before = ["protocol", "vlan_ethtype"][depth];
        let problem = format!("`{before} 802.1Q` or `{before} 802.1ad` must come before this");
        // tc takes a count in place of the tag's type, but not as the way to a type behind the tag.
        let is_counted = self.tags.is_some_and(|tags| tags as usize > depth) && keyword != "vlan_ethtype";
        self.words.ensure(is_there || is_counted, &problem)?;
        let field = [Field::OuterTag, Field::InnerTag][depth];
        match keyword {
            "vlan_id" => {
                let id = self.words.value(|text| values::number(text, 10, 0xfff))?;
                self.conditions.require_masked(field, id, 0xfff);
            }
            "vlan_prio" => {
                let priority = self.words.value(|text| values::number(text, 10, 7))?;
                self.conditions.require_masked(field, priority << 13, 7 << 13);
            }
            _ => {
                self.types.push(self.words.value(ether_type)?);
                self.words.ensure(depth == 0 || !is_tag(self.types[2]), "a third tag cannot be named")?;
            }
        }
        Ok(())
    }

    fn ip(&mut self, keyword: &str, end: End) -> Result<(), Fault> {
        let family = match self.types.last() {
            Some(0x0800) => Family::V4,
            Some(0x86dd) => Family::V6,
            _ => {
                return Err(self
                    .words
                    .fault("`protocol ip` or `ipv6`, or such a `vlan_ethtype`, must come before this"));
            }
        };
        match keyword {
            "ip_proto" => {
                let protocol = self.words.value(|text| ip_protocol(text, family))?;
                self.conditions.require(Field::Protocol, Set::of([protocol]));
                self.protocol = Some(protocol);
            }
            "ip_tos" | "ip_ttl" => {
                let (value, mask) = self
                    .words
                    .value(|text| masked(text, 10, 16, 0xff).or_else(|_| masked(text, 16, 16, 0xff)))?;
                self.conditions.require_masked(
                    if keyword == "ip_tos" { Field::Tos } else { Field::Ttl },
                    value,
                    mask,
                );
            }
            "ip_flags" => {
                let fragments = self.words.value(fragments)?;
                self.conditions.require(Field::Fragment, fragments);
            }
            _ => {
                let prefix = self.words.value(|text| prefix(text, family))?;
                let mask = family.host_mask(0) ^ prefix.first ^ prefix.last;
                self.conditions.require_masked_address(end, family, prefix.first, mask);
            }
        }
        Ok(())
    }

    fn needs_protocol(&self, protocols: &[u32], names: &str) -> Result<(), Fault> {
        let is_named = self.protocol.is_some_and(|protocol| protocols.contains(&protocol));
        self.words.ensure(is_named, &format!("{names} must come before this"))
    }

    /// Turns the types into conditions on the tags and on what follows them.
    fn require_layers(&mut self) {
        let (named_tags, inner) =
            self.types.split_at(self.types.iter().take_while(|&&kind| is_tag(kind)).count());
        if self.types.is_empty() && self.tags.is_none() {
            return;
        }
        self.conditions.require_link(|link| {
            let has_count = match inner {
                [] => link.tags as usize >= named_tags.len(),
                _ => link.tags as usize == named_tags.len(),
            };
            let has_kinds = named_tags
                .iter()
                .zip(link.is_service)
                .all(|(&kind, is_service)| is_service == (kind == SERVICE_VLAN));
            has_count && has_kinds && self.tags.is_none_or(|tags| tags == link.tags)
        });
        if let Some(&ether_type) = inner.first() {
            self.conditions.require_ether_type(Set::of([ether_type]));
        }
    }
}

fn is_tag(ether_type: u32) -> bool {
    [VLAN, SERVICE_VLAN].contains(&ether_type)
}

fn ether_type(text: &str) -> Result<u32, String> {
    let number = values::named(text, ETHER_TYPES).or_else(|| values::c_number(text, 0xffff).ok());
    number.ok_or_else(|| "expected an EtherType such as ip, ipv6, arp, 802.1Q, 802.1ad or 0x88cc".to_owned())
}

fn ip_protocol(text: &str, family: Family) -> Result<u32, String> {
    let protocol = values::named(text, PROTOCOLS).or_else(|| values::number(text, 16, 0xff).ok());
    match (protocol.ok_or("expected tcp, udp, sctp, icmp, icmpv6 or a hexadecimal number")?, family) {
        (ICMP, Family::V6) if text == "icmp" => Err("IPv6 has icmpv6".to_owned()),
        (ICMPV6, Family::V4) if text == "icmpv6" => Err("IPv4 has icmp".to_owned()),
        (43 | 44 | 51 | 60, Family::V6) => Err("the filter looks past this extension header".to_owned()),
        (protocol, _) => Ok(protocol),
    }
}

/// `VALUE` or `VALUE/MASK`, each in its own radix.
fn masked(text: &str, value_radix: u32, mask_radix: u32, max: u32) -> Result<(u32, u32), String> {
    let (value, mask) = text.split_once('/').map_or((text, None), |(value, mask)| (value, Some(mask)));
    Ok((
        values::number(value, value_radix, max)?,
        mask.map_or(Ok(max), |mask| values::number(mask, mask_radix, max))?,
    ))
}

/// `None` under a mask of 0.
fn ports(text: &str) -> Result<Option<Set>, String> {
    if !text.contains('/') {
        return values::range(text, 0xffff).map(|(first, last)| Some(Set::range(first, last)));
    }
    let (value, mask) = masked(text, 10, 16, 0xffff)?;
    Ok((mask != 0).then(|| Set::masked(value, mask, 0xffff)))
}

fn fragments(text: &str) -> Result<Set, String> {
    use fragment::{FIRST, LATER, WHOLE};
    text.split('/').try_fold(Set::of([WHOLE, FIRST, LATER]), |allowed, flag| {
        let kinds = match flag {
            "frag" => Set::of([FIRST, LATER]),
            "nofrag" => Set::of([WHOLE]),
            "firstfrag" => Set::of([FIRST]),
            "nofirstfrag" => Set::of([WHOLE, LATER]),
            _ => return Err("expected frag, nofrag, firstfrag or nofirstfrag, joined by slashes".to_owned()),
        };
        Ok(allowed.intersection(&kinds))
    })
}

/// iproute2 lets an IPv4 prefix leave out its last zeros, as in `10/8`.
fn prefix(text: &str, family: Family) -> Result<AddressRange, String> {
    if ["any", "all", "default"].contains(&text) {
        return Ok(AddressRange { family, first: 0, last: family.host_mask(0) });
    }
    let (address, length) = text.split_at(text.find('/').unwrap_or(text.len()));
    let zeros = if address.contains(':') { 0 } else { 3usize.saturating_sub(address.matches('.').count()) };
    match format!("{address}{}{length}", ".0".repeat(zeros)).parse::<AddressRange>()? {
        _ if text.contains('-') => Err("flower takes a prefix, not a range".to_owned()),
        prefix if prefix.family == family => Ok(prefix),
        // What looks like IPv4 in IPv6's notation.
        AddressRange { first, last, .. } if family == Family::V6 && address.contains(':') => {
            Ok(AddressRange { family, first: 0xffff << 32 | first, last: 0xffff << 32 | last })
        }
        _ => Err("this address is not of the rule's protocol".to_owned()),
    }
}
