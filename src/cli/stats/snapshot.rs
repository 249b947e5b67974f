//! One reading of the counters, and what two readings say about the time between them.
//!
//! A counter that has gone down was reset. So was one that has gone up, if the maps are not the same ones; each
//! reading therefore carries the time at which they were created.

use std::collections::HashMap;
use std::fmt;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use xdpfit_loader::filter::{Counter, Filter, RuleCount, Traffic};
use xdpfit_loader::{Error, Interface};

pub(super) const VERSION: u32 = 1;

/// What a counter is measured in.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unit {
    Packets,
    Bytes,
}

impl Unit {
    pub(super) fn of(self, traffic: Traffic) -> u64 {
        if self == Self::Bytes { traffic.bytes } else { traffic.packets }
    }
}

pub(super) const UNITS: [Unit; 2] = [Unit::Packets, Unit::Bytes];

/// A number for each counter in each unit, or `None` where it is unknown. In JSON the packets go by the counter's
/// name, such as `pass`, and the bytes by `pass_bytes`.
pub(super) struct Figures<T>(Vec<Option<T>>);

fn columns() -> impl Iterator<Item = (Counter, Unit)> {
    Counter::ALL.iter().flat_map(|&counter| UNITS.map(|unit| (counter, unit)))
}

/// For each of the [`columns`].
static JSON_NAMES: LazyLock<Vec<String>> = LazyLock::new(|| {
    let name = |(counter, unit): (Counter, Unit)| {
        format!("{}{}", counter.name(), if unit == Unit::Bytes { "_bytes" } else { "" })
    };
    columns().map(name).collect()
});

impl<T: Copy> Figures<T> {
    fn from_fn(mut figure: impl FnMut(Counter, Unit) -> Option<T>) -> Self {
        Self(columns().map(|(counter, unit)| figure(counter, unit)).collect())
    }

    pub(super) fn get(&self, counter: Counter, unit: Unit) -> Option<T> {
        self.0[columns().position(|column| column == (counter, unit))?]
    }
}

impl<T: Serialize> Serialize for Figures<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(JSON_NAMES.iter().zip(&self.0))
    }
}

impl<'de> Deserialize<'de> for Figures<u64> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::from_fn(|_, _| None))
    }
}

/// Fills in the figures that are there. Those of a later version are passed over.
impl<'de> Visitor<'de> for Figures<u64> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("counters by name")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((name, figure)) = entries.next_entry::<String, _>()? {
            if let Some(column) = JSON_NAMES.iter().position(|known| *known == name) {
                self.0[column] = figure;
            }
        }
        Ok(self)
    }
}

/// The counters of one interface at one time. This is both the output of `--format json` and a line of `--save`.
#[derive(Serialize, Deserialize)]
pub(super) struct Snapshot {
    pub(super) version: u32,
    #[serde(with = "humantime_serde")]
    pub(super) time: SystemTime,
    pub(super) interface: String,
    /// When the counters started from zero; `None` if the filter could not be opened.
    #[serde(with = "humantime_serde")]
    pub(super) since: Option<SystemTime>,
    pub(super) counters: Figures<u64>,
    /// A report is of the totals, and does not read these.
    #[serde(skip_deserializing, skip_serializing_if = "Vec::is_empty")]
    pub(super) rules: Vec<RuleCount>,
}

impl Snapshot {
    /// Reads the counters. If that fails they are all unknown, and the reason comes with them.
    pub(super) fn take(interface: &str) -> (Self, Result<(), Error>) {
        let filter = Interface::find(interface).and_then(|interface| Filter::open(&interface));
        let counts = filter.as_ref().ok().and_then(|filter| filter.counts().ok());
        let counters = Figures::from_fn(|counter, unit| Some(unit.of(counts.as_ref()?.total(counter))));
        let since = filter.as_ref().ok().map(|filter| filter.record().since);
        let snapshot = Self {
            version: VERSION,
            time: SystemTime::now(),
            interface: interface.to_owned(),
            since,
            counters,
            rules: counts.map(|counts| counts.rules().to_vec()).unwrap_or_default(),
        };
        (snapshot, filter.map(drop))
    }
}

/// The change from one snapshot to a later one. After a reset, every change and rate is unknown.
#[derive(Serialize)]
pub(super) struct Interval {
    /// `None` if the clock stood still or went back.
    pub(super) seconds: Option<f64>,
    pub(super) reset: bool,
    pub(super) changes: Figures<u64>,
    /// For each second.
    pub(super) rates: Figures<f64>,
    /// For each rule of the later snapshot.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) rule_rates: Vec<RuleRates>,
}

/// Unknown for a rule that is new, or whose count has started again.
#[derive(Serialize)]
pub(super) struct RuleRates {
    name: String,
    packets: Option<f64>,
    bytes: Option<f64>,
}

impl RuleRates {
    pub(super) fn get(&self, unit: Unit) -> Option<f64> {
        if unit == Unit::Bytes { self.bytes } else { self.packets }
    }
}

impl Interval {
    pub(super) fn between(earlier: &Snapshot, later: &Snapshot, elapsed: Option<Duration>) -> Self {
        let pair = |counter, unit| earlier.counters.get(counter, unit).zip(later.counters.get(counter, unit));
        let has_new_maps = earlier.since.zip(later.since).is_some_and(|(old, new)| old != new);
        let has_fallen =
            columns().any(|(counter, unit)| pair(counter, unit).is_some_and(|(old, new)| new < old));
        let reset = has_new_maps || has_fallen;
        let seconds = elapsed.filter(|elapsed| !elapsed.is_zero()).map(|elapsed| elapsed.as_secs_f64());
        let changes = Figures::from_fn(|counter, unit| {
            pair(counter, unit).filter(|_| !reset).map(|(old, new)| new - old)
        });
        let rates = Figures::from_fn(|counter, unit| Some(changes.get(counter, unit)? as f64 / seconds?));
        let before: HashMap<_, _> = earlier.rules.iter().map(|rule| (&rule.name, rule)).collect();
        let rule_rates = later.rules.iter().map(|rule| {
            let before = before.get(&rule.name).filter(|before| !reset && before.action == rule.action);
            let [packets, bytes] = UNITS.map(|unit| {
                Some(unit.of(rule.traffic).checked_sub(unit.of(before?.traffic))? as f64 / seconds?)
            });
            RuleRates { name: rule.name.clone(), packets, bytes }
        });
        Self { seconds, reset, changes, rates, rule_rates: rule_rates.collect() }
    }
}
