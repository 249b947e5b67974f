//! The filter's counters.

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};
use xdpfit_rules::Action;

use crate::sys::Map;

/// A kind of packet that the filter counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Counter {
    /// Passed to the host.
    Pass,
    /// Dropped, for any reason.
    Drop,
    /// Dropped for its source address.
    DropAddress,
    /// Dropped for its destination port.
    DropPort,
    /// Dropped for its payload.
    DropSignature,
    /// Dropped for headers that could not be followed.
    DropMalformed,
    /// TCP to or from port 80, whatever its verdict.
    Web,
    /// Dropped by a rule of the ordered list, or by the default.
    DropRule,
}

impl Counter {
    /// Every counter.
    pub const ALL: &[Self] = &[
        Self::Pass,
        Self::Drop,
        Self::DropAddress,
        Self::DropPort,
        Self::DropSignature,
        Self::DropMalformed,
        Self::Web,
        Self::DropRule,
    ];

    /// Its name in reports, such as `drop_address`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Drop => "drop",
            Self::DropAddress => "drop_address",
            Self::DropPort => "drop_port",
            Self::DropSignature => "drop_signature",
            Self::DropMalformed => "drop_malformed",
            Self::Web => "web",
            Self::DropRule => "drop_rule",
        }
    }
}

/// An amount of traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    /// The number of packets.
    pub packets: u64,
    /// Their bytes, from the Ethernet header on.
    pub bytes: u64,
}

impl Traffic {
    /// An entry of an array of counters.
    pub(super) fn read(map: &Map, index: u32) -> io::Result<Self> {
        map.get(&index.to_ne_bytes())?
            .as_deref()
            .and_then(Self::decode)
            .ok_or_else(|| io::Error::other("a counter is missing"))
    }

    fn decode(value: &[u8]) -> Option<Self> {
        Some(Self {
            packets: u64::from_ne_bytes(*value.first_chunk()?),
            bytes: u64::from_ne_bytes(*value.last_chunk()?),
        })
    }

    pub(super) fn plus(self, other: Self) -> Self {
        Self {
            packets: self.packets.wrapping_add(other.packets),
            bytes: self.bytes.wrapping_add(other.bytes),
        }
    }

    pub(super) fn minus(self, other: Self) -> Self {
        Self {
            packets: self.packets.wrapping_sub(other.packets),
            bytes: self.bytes.wrapping_sub(other.bytes),
        }
    }
}

/// The traffic of each counter but [`Counter::Drop`], which is the sum of the reasons. That saves the program a lookup.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Totals(BTreeMap<Counter, Traffic>);

impl Totals {
    pub(super) fn add(&mut self, counter: Counter, traffic: Traffic) {
        let total = self.0.entry(counter).or_default();
        *total = total.plus(traffic);
    }

    pub(super) fn get(&self, wanted: Counter) -> Traffic {
        let is_part = |counter| match wanted {
            Counter::Drop => !matches!(counter, Counter::Pass | Counter::Web),
            _ => counter == wanted,
        };
        self.0
            .iter()
            .filter(|&(&counter, _)| is_part(counter))
            .fold(Traffic::default(), |sum, (_, &part)| sum.plus(part))
    }
}

/// What one rule, or the default, has decided.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RuleCount {
    /// The rule's name.
    pub name: String,
    /// What it does.
    pub action: Action,
    /// Since it came into force.
    #[serde(flatten)]
    pub traffic: Traffic,
}

/// One reading of all the counters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub(super) totals: Totals,
    pub(super) rules: Vec<RuleCount>,
}

impl Counts {
    /// The traffic of one kind.
    pub fn total(&self, counter: Counter) -> Traffic {
        self.totals.get(counter)
    }

    /// Each rule of the ordered list, and last the default. There are none until rules have been compiled.
    pub fn rules(&self) -> &[RuleCount] {
        &self.rules
    }
}
