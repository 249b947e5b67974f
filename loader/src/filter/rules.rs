//! A whole set of rules for the fixed filter. Its addresses may be very many, and are kept as a sorted list.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use rustc_hash::FxHashSet;
use xdpfit_rules::{AddressRange, Block, Policy};

use super::layout::{MAX_ADDRESSES, port_key};
use super::rule::key_of;
use super::{Action, Protocol, Queue, Rule, RuleError, Signature};
use crate::Error;

/// A set of rules that fits the filter's maps.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rules {
    signature: Option<Signature>,
    ports: BTreeSet<(Protocol, u16)>,
    addresses: Vec<Ipv6Addr>,
}

impl Rules {
    /// Adds a rule, unless it is there already. For many addresses, use [`Self::insert_addresses`].
    pub fn insert(&mut self, rule: Rule) -> Result<(), RuleError> {
        match rule {
            Rule::Signature(new) if *self.signature.get_or_insert(new) != new => {
                Err(RuleError::SecondSignature)
            }
            Rule::Signature(_) => Ok(()),
            Rule::Port(protocol, port) => {
                self.ports.insert((protocol, port));
                Ok(())
            }
            Rule::Address(address) => {
                self.insert_addresses(vec![key_of(address)]).map_err(|(_, error)| error)
            }
        }
    }

    /// Adds the [keys](Rule::address_key) of addresses. If they do not fit it adds none, and gives the index of the
    /// first that is too many.
    pub fn insert_addresses(&mut self, mut keys: Vec<Ipv6Addr>) -> Result<(), (usize, RuleError)> {
        let room = MAX_ADDRESSES - self.addresses.len();
        if keys.len() > room {
            let mut seen = FxHashSet::default();
            let is_new = |(_, key): &(usize, &Ipv6Addr)| {
                self.addresses.binary_search(key).is_err() && seen.insert(**key)
            };
            if let Some((index, _)) = keys.iter().enumerate().filter(is_new).nth(room) {
                return Err((index, RuleError::TooManyAddresses));
            }
        }
        keys.append(&mut self.addresses);
        self.addresses = sorted(keys);
        Ok(())
    }

    /// The number of rules.
    pub fn len(&self) -> usize {
        usize::from(self.has_signature()) + self.ports.len() + self.addresses.len()
    }

    /// Whether nothing is blocked.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether payloads are searched.
    pub fn has_signature(&self) -> bool {
        self.signature.is_some()
    }

    /// The single addresses, the ports and the signature of `block`.
    pub(super) fn of_block(block: &Block) -> Result<Self, Error> {
        let protocol = |number| if number == Protocol::Tcp as u8 { Protocol::Tcp } else { Protocol::Udp };
        let mut rules = Self {
            ports: block.ports().map(|(number, port)| (protocol(number), port)).collect(),
            ..Self::default()
        };
        if let Some(bytes) = block.signature() {
            Rule::signature(bytes).and_then(|rule| rules.insert(rule)).map_err(unsupported)?;
        }
        let keys = block.addresses().iter().filter_map(|range| range.single()).map(key_of);
        rules.insert_addresses(keys.collect()).map_err(|(_, error)| unsupported(error))?;
        Ok(rules)
    }

    /// All of `policy`, if the fixed filter can hold it.
    pub(super) fn of_whole(policy: &Policy) -> Result<Self, Error> {
        if policy.is_only_block() && policy.block().addresses().iter().all(|range| range.single().is_some()) {
            return Self::of_block(policy.block());
        }
        Err(unsupported(
            "this program has the fixed filter's maps, which hold only single addresses, ports and a signature, and the \
             rules have more\nhelp: load the built-in filter with `--rules`; or, to give up the rules, unload first",
        ))
    }

    /// These rules, and those of `others` that are more than one address.
    pub(super) fn to_block(&self, others: &[AddressRange]) -> Block {
        let ranges = others.iter().copied().filter(|range| range.single().is_none());
        let addresses = self.addresses.iter().map(|&key| IpAddr::V6(key).into()).chain(ranges);
        let ports = self.ports.iter().map(|&(protocol, port)| (protocol as u8, port));
        Block::new(addresses, ports, self.signature.as_ref().map(Signature::bytes))
    }

    /// What is left once the changes of `queue` are made.
    pub(super) fn after(&self, queue: &Queue) -> Result<Self, Error> {
        let with =
            |action| queue.iter().filter(move |change| change.action == action).map(|change| change.rule);
        let (lifted, none) = (FxHashSet::from_iter(with(Action::Remove)), Self::default());
        let (mut rules, mut keys) = (Self::default(), Vec::new());
        for rule in self.without(&none).filter(|rule| !lifted.contains(rule)).chain(with(Action::Add)) {
            match rule {
                Rule::Address(address) => keys.push(key_of(address)),
                _ => rules.insert(rule).map_err(unsupported)?,
            }
        }
        rules.insert_addresses(keys).map_err(|(_, error)| unsupported(error))?;
        Ok(rules)
    }

    /// The rules that `other` lacks.
    pub(super) fn without<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = Rule> {
        let signature = self.signature.filter(|_| self.signature != other.signature).map(Rule::Signature);
        let ports = self.ports.difference(&other.ports).map(|&(protocol, port)| Rule::Port(protocol, port));
        let mut theirs = other.addresses.iter().peekable();
        let addresses = self.addresses.iter().filter(move |ours| {
            while theirs.next_if(|theirs| theirs.to_bits() < ours.to_bits()).is_some() {}
            theirs.peek() != Some(ours)
        });
        addresses.copied().map(Rule::from_key).chain(ports).chain(signature)
    }

    /// The rules behind the signature's value and the keys of the other two tables. A port key with another
    /// protocol can match no packet, and is passed over.
    pub(super) fn decode(signature: Option<&[u8]>, ports: &[u8], addresses: &[u8]) -> Self {
        let ports = ports.as_chunks().0.iter().map(|&key| u32::from_ne_bytes(key)).filter_map(|key| {
            let protocol =
                Protocol::ALL.into_iter().find(|&protocol| port_key(protocol as u8, key as u16) == key)?;
            Some((protocol, key as u16))
        });
        Self {
            signature: signature.and_then(Signature::decode),
            ports: ports.collect(),
            addresses: sorted(addresses.as_chunks::<16>().0.iter().copied().map(Ipv6Addr::from).collect()),
        }
    }
}

fn unsupported(problem: impl ToString) -> Error {
    Error::Unsupported(problem.to_string())
}

fn sorted(mut keys: Vec<Ipv6Addr>) -> Vec<Ipv6Addr> {
    keys.sort_unstable_by_key(|key| key.to_bits());
    keys.dedup();
    keys
}

/// A summary, such as `2 addresses, 1 port and no signature`.
impl fmt::Display for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (addresses, ports) = (self.addresses.len(), self.ports.len());
        let plural = |count, ending| if count == 1 { "" } else { ending };
        let signature = if self.has_signature() { "a" } else { "no" };
        write!(
            f,
            "{addresses} address{}, {ports} port{} and {signature} signature",
            plural(addresses, "es"),
            plural(ports, "s")
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(numbers: impl IntoIterator<Item = usize>) -> Vec<Ipv6Addr> {
        numbers.into_iter().map(|number| Ipv6Addr::from_bits(number as u128)).collect()
    }

    #[test]
    fn only_new_addresses_count_toward_the_limit() {
        let mut rules = Rules::default();
        rules.insert_addresses(keys((2..MAX_ADDRESSES).rev())).unwrap();
        let too_many = rules.insert_addresses(keys([5, 0, 0, 1, 7, MAX_ADDRESSES]));
        assert_eq!((too_many, rules.len()), (Err((5, RuleError::TooManyAddresses)), MAX_ADDRESSES - 2));
        assert_eq!((rules.insert_addresses(keys([5, 0, 0, 1, 7])), rules.len()), (Ok(()), MAX_ADDRESSES));
    }
}
