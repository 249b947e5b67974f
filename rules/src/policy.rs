//! A whole file of rules, with its address lists read in.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::address::AddressRange;
use crate::conditions::{Conditions, End};
use crate::layout::Field;
use crate::layout::protocol::{TCP, UDP};
use crate::set::Set;

/// What is done with a packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    /// It goes on to the host.
    #[default]
    Pass,
    /// It is dropped.
    Drop,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Pass { "pass" } else { "drop" })
    }
}

/// An ordered list of rules, then a [`Block`], then a default. The first that matches a packet decides.
///
/// It is displayed as a summary. [`Policy::to_toml`] gives all of it.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub(crate) default: Action,
    pub(crate) rules: Vec<Rule>,
    pub(crate) block: Block,
    pub(crate) blank_lists: Vec<BlankList>,
}

/// One entry of the ordered list.
#[derive(Clone, Debug, Default)]
pub struct Rule {
    pub(crate) name: String,
    pub(crate) is_named: bool,
    pub(crate) action: Action,
    /// Where it starts in its file.
    pub(crate) line: usize,
    /// Its keys with their values as they were written, except for its name and addresses.
    pub(crate) written: Vec<(&'static str, Vec<String>)>,
    /// By [`End`], in order and each once. An empty list matches no packet, unlike a missing one.
    pub(crate) addresses: [Option<Vec<AddressRange>>; 2],
    pub(crate) conditions: Conditions,
    pub(crate) signature: Option<Vec<u8>>,
}

/// What `[block]` drops: a packet from one of the addresses, to one of the ports, or with the signature.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Block {
    /// In order, and each once.
    pub(crate) addresses: Vec<AddressRange>,
    /// A protocol's number, and the first and last port.
    pub(crate) ports: BTreeSet<(u8, u16, u16)>,
    pub(crate) signature: Option<Vec<u8>>,
}

/// An address file with nothing in it, not even a comment.
#[derive(Clone, Debug)]
pub(crate) struct BlankList {
    pub(crate) path: PathBuf,
    /// The index of the rule that names it, and for which end; `None` for `[block]`.
    pub(crate) used_by: Option<(usize, usize)>,
}

impl Policy {
    /// The most rules in the ordered list.
    pub const MAX_RULES: usize = 16_000;
    /// The most addresses, prefixes and ranges in all.
    pub const MAX_ADDRESSES: usize = 1_000_000;

    /// What the default is called where rules are named.
    pub const DEFAULT_NAME: &str = "default";

    /// The ordered list.
    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// What is dropped after the ordered list.
    pub fn block(&self) -> &Block {
        &self.block
    }

    /// What is done with a packet that nothing matches.
    pub fn default_action(&self) -> Action {
        self.default
    }

    /// The same rules with another `[block]`.
    pub fn with_block(self, block: Block) -> Self {
        Self { block, ..self }
    }

    /// Whether there is nothing but `[block]`, as in version 1.
    pub fn is_only_block(&self) -> bool {
        self.rules.is_empty() && self.default == Action::Pass
    }

    /// Whether payloads are searched.
    pub fn has_signature(&self) -> bool {
        self.block.signature.is_some() || self.rules.iter().any(|rule| rule.signature.is_some())
    }

    /// The number of rules, counting each entry of `[block]` as one.
    pub fn len(&self) -> usize {
        let Block { addresses, ports, signature } = &self.block;
        self.rules.len() + addresses.len() + ports.len() + usize::from(signature.is_some())
    }

    /// Whether the default decides everything.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The address files that had nothing in them, not even a comment.
    pub fn blank_lists(&self) -> impl Iterator<Item = &PathBuf> {
        self.blank_lists.iter().map(|list| &list.path)
    }
}

impl Rule {
    /// The name that it was given, or else `rule-N`, counting from 1.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What it does with the packets that it matches.
    pub fn action(&self) -> Action {
        self.action
    }

    /// The line of its file at which it starts.
    pub fn line(&self) -> usize {
        self.line
    }
}

impl Block {
    /// `ports` are a protocol's number, which is TCP's or UDP's, and a port.
    pub fn new(
        addresses: impl IntoIterator<Item = AddressRange>,
        ports: impl IntoIterator<Item = (u8, u16)>,
        signature: Option<&[u8]>,
    ) -> Self {
        Self {
            addresses: in_order(addresses.into_iter().collect()),
            ports: ports.into_iter().map(|(protocol, port)| (protocol, port, port)).collect(),
            signature: signature.map(<[u8]>::to_vec),
        }
    }

    /// The source addresses.
    pub fn addresses(&self) -> &[AddressRange] {
        &self.addresses
    }

    /// Each destination port, with its protocol's number.
    pub fn ports(&self) -> impl Iterator<Item = (u8, u16)> {
        self.ports
            .iter()
            .flat_map(|&(protocol, first, last)| (first..=last).map(move |port| (protocol, port)))
    }

    /// The bytes to search payloads for.
    pub fn signature(&self) -> Option<&[u8]> {
        self.signature.as_deref()
    }

    pub(crate) fn address_conditions(&self) -> Conditions {
        let mut conditions = Conditions::default();
        conditions.require_addresses(End::Source, &self.addresses);
        conditions
    }

    /// For TCP, and for UDP.
    pub(crate) fn port_conditions(&self) -> [Conditions; 2] {
        [TCP, UDP].map(|wanted| {
            let ports = self.ports.iter().filter(|&&(protocol, ..)| u32::from(protocol) == wanted);
            let mut conditions = Conditions::default();
            conditions.require(Field::Protocol, Set::of([wanted]));
            conditions.require(
                Field::DestinationPort,
                ports.map(|&(_, first, last)| (first.into(), last.into())).collect(),
            );
            conditions
        })
    }
}

pub(crate) fn in_order(mut addresses: Vec<AddressRange>) -> Vec<AddressRange> {
    addresses.sort_unstable();
    addresses.dedup();
    addresses
}

/// Such as `2 rules, then blocking 3 addresses, 1 port and no signature; the default is pass`.
impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |count, noun, ending| format!("{count} {noun}{}", if count == 1 { "" } else { ending });
        let block = format!(
            "blocking {}, {} and {} signature",
            count(self.block.addresses.len(), "address", "es"),
            count(self.block.ports.len(), "port", "s"),
            if self.block.signature.is_some() { "a" } else { "no" }
        );
        if self.is_only_block() {
            return f.write_str(&block);
        }
        f.write_str(&count(self.rules.len(), "rule", "s"))?;
        match self.rules.iter().flat_map(|rule| rule.addresses.iter().flatten()).map(Vec::len).sum() {
            0 => {}
            addresses => write!(f, " with {}", count(addresses, "address", "es"))?,
        }
        if self.block != Block::default() {
            write!(f, ", then {block}")?;
        }
        write!(f, "; the default is {}", self.default)
    }
}
