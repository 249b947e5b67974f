//! Counters in Prometheus's text format. It has no "unknown", so such a sample is left out.

use std::time::UNIX_EPOCH;

use xdpfit_loader::filter::Counter;

use super::snapshot::{Interval, Snapshot, UNITS, Unit};

/// Counters that overlap are in different families, so that summing a family counts no packet twice.
struct Family {
    prefix: &'static str,
    help: &'static str,
    /// Each with its labels.
    members: &'static [(Counter, &'static str)],
}

const FAMILIES: [Family; 3] = [
    Family {
        prefix: "",
        help: "by verdict",
        members: &[(Counter::Pass, r#",verdict="pass""#), (Counter::Drop, r#",verdict="drop""#)],
    },
    Family {
        prefix: "dropped_",
        help: "dropped, by reason",
        members: &[
            (Counter::DropAddress, r#",reason="address""#),
            (Counter::DropPort, r#",reason="port""#),
            (Counter::DropSignature, r#",reason="signature""#),
            (Counter::DropMalformed, r#",reason="malformed""#),
            (Counter::DropRule, r#",reason="rule""#),
        ],
    },
    Family { prefix: "web_", help: "to or from TCP port 80", members: &[(Counter::Web, "")] },
];

/// Where a snapshot stands in the output. A metric may be described only once, and samples of one series need times
/// to tell them apart. A single one has no time, since node_exporter refuses that.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sequence {
    Only,
    First,
    Later,
}

pub(super) fn exposition(snapshot: &Snapshot, interval: Option<&Interval>, sequence: Sequence) -> String {
    let interface = escaped(&snapshot.interface);
    let time = snapshot.time.duration_since(UNIX_EPOCH).ok().filter(|_| sequence != Sequence::Only);
    let time = time.map(|time| format!(" {}", time.as_millis())).unwrap_or_default();
    let mut text = String::new();
    let mut metric =
        |name: &str, kind: &str, help: &str, samples: Vec<(&str, Option<String>)>| {
            if sequence != Sequence::Later {
                text += &format!("# HELP xdpfit_{name} {help}.\n# TYPE xdpfit_{name} {kind}\n");
            }
            for (labels, value) in samples {
                text.extend(value.map(|value| {
                    format!("xdpfit_{name}{{interface=\"{interface}\"{labels}}} {value}{time}\n")
                }));
            }
        };
    let flag = |is_set: bool| vec![("", Some(u8::from(is_set).to_string()))];

    metric("up", "gauge", "Whether the filter could be opened", flag(snapshot.since.is_some()));
    let since = snapshot.since.and_then(|since| since.duration_since(UNIX_EPOCH).ok());
    let since = vec![("", since.map(|since| since.as_secs().to_string()))];
    metric("counters_start_time_seconds", "gauge", "When the counters started from zero", since);
    if let Some(interval) = interval {
        metric(
            "counters_reset",
            "gauge",
            "Whether the counters were reset during the interval",
            flag(interval.reset),
        );
    }
    for Family { prefix, help, members } in FAMILIES {
        for unit in UNITS {
            let (name, noun) = if unit == Unit::Bytes { ("bytes", "Bytes") } else { ("packets", "Packets") };
            let samples = |value: &dyn Fn(Counter) -> Option<String>| {
                members.iter().map(|&(counter, labels)| (labels, value(counter))).collect()
            };
            let totals = samples(&|counter| Some(snapshot.counters.get(counter, unit)?.to_string()));
            metric(&format!("{prefix}{name}_total"), "counter", &format!("{noun} {help}"), totals);
            if let Some(interval) = interval {
                let rates = samples(&|counter| Some(interval.rates.get(counter, unit)?.to_string()));
                metric(
                    &format!("{prefix}{name}_per_second"),
                    "gauge",
                    &format!("{noun} a second {help}"),
                    rates,
                );
            }
        }
    }
    let labels = snapshot
        .rules
        .iter()
        .map(|rule| format!(r#",rule="{}",action="{}""#, escaped(&rule.name), rule.action));
    let labels = Vec::from_iter(labels);
    for (unit, name, noun) in [(Unit::Packets, "packets", "Packets"), (Unit::Bytes, "bytes", "Bytes")] {
        let samples = |value: &dyn Fn(usize) -> Option<String>| {
            labels.iter().enumerate().map(|(index, labels)| (&**labels, value(index))).collect()
        };
        let totals = samples(&|index| Some(unit.of(snapshot.rules[index].traffic).to_string()));
        metric(&format!("rule_{name}_total"), "counter", &format!("{noun} by the rule that decided"), totals);
        if let Some(interval) = interval {
            let rates = samples(&|index| Some(interval.rule_rates[index].get(unit)?.to_string()));
            metric(
                &format!("rule_{name}_per_second"),
                "gauge",
                &format!("{noun} a second by the rule that decided"),
                rates,
            );
        }
    }
    text
}

/// As the value of a label.
fn escaped(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n")
}
