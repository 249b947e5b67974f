//! The JSON of `run`. The document is written as the packets come, one to a line.

use std::io::{BufWriter, Write};

use anyhow::Result;
use serde::Serialize;
use serde_json::json;
use xdpfit_nfp::sim::Cost;
use xdpfit_world::Verdict;

use super::profile::Site;
use super::trace::Trace;
use super::{Report, Summary};
use crate::cli::common::output::stdout;
use crate::cli::common::status::Failure;
use crate::run::{Outcome, Side};

/// What only the simulator counts. On the other engines the fields are null.
#[derive(Serialize)]
struct Counts {
    cycles: Option<u64>,
    memory_waits: Option<u64>,
    memory_commands: Option<u64>,
    helper_calls: Option<u64>,
}

impl From<Option<Cost>> for Counts {
    fn from(cost: Option<Cost>) -> Self {
        Self {
            cycles: cost.map(|cost| cost.cycles),
            memory_waits: cost.map(|cost| cost.waits),
            memory_commands: cost.map(|cost| cost.commands),
            helper_calls: cost.map(|cost| cost.helper_calls),
        }
    }
}

#[derive(Serialize)]
struct Packet<'a> {
    verdict: Verdict,
    #[serde(serialize_with = "hex::serialize")]
    data: &'a [u8],
    #[serde(flatten)]
    counts: Counts,
    #[serde(skip_serializing_if = "Option::is_none")]
    queue: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    finished_on: Option<Side>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rule: Option<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    events: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trace: Option<&'a Trace>,
}

#[derive(Serialize)]
struct Hotspot<'a> {
    place: &'a Site,
    #[serde(flatten)]
    counts: Counts,
}

pub(super) struct JsonReport {
    out: BufWriter<Box<dyn Write>>,
    has_packets: bool,
}

const OPENING: &str = "{\"packets\": [";

impl JsonReport {
    pub(super) fn new() -> Self {
        Self { out: BufWriter::with_capacity(1 << 16, Box::new(stdout())), has_packets: false }
    }

    /// Ends the list of packets, and the document with the fields that are not null.
    fn close<const N: usize>(&mut self, fields: [(&str, serde_json::Value); N]) -> Result<()> {
        write!(self.out, "{}]", if self.has_packets { "\n" } else { OPENING })?;
        for (name, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            write!(self.out, ",\n\"{name}\": {value}")?;
        }
        writeln!(self.out, "}}")?;
        Ok(self.out.flush()?)
    }
}

impl Report for JsonReport {
    fn packet(
        &mut self,
        _: u64,
        outcome: Outcome<'_>,
        rule: Option<&str>,
        trace: Option<&Trace>,
    ) -> Result<()> {
        writeln!(self.out, "{}", if std::mem::replace(&mut self.has_packets, true) { "," } else { OPENING })?;
        let Outcome { verdict, data, cost, queue, events, finished_on } = outcome;
        let events = events.iter().map(hex::encode).collect();
        Ok(serde_json::to_writer(
            &mut self.out,
            &Packet { verdict, data, counts: cost.into(), queue, finished_on, rule, events, trace },
        )?)
    }

    fn finish(&mut self, summary: &Summary) -> Result<()> {
        let profile = summary.hotspots.as_ref().map(|hotspots| {
            Vec::from_iter(
                hotspots
                    .iter()
                    .map(|hotspot| Hotspot { place: &hotspot.place, counts: Some(hotspot.cost).into() }),
            )
        });
        let driver_profile = summary.driver_hotspots.as_ref().map(|hotspots| {
            Vec::from_iter(hotspots.iter().map(|hotspot| {
                json!({ "place": hotspot.place, "cycles": hotspot.cost.cycles, "helper_calls": hotspot.cost.helper_calls })
            }))
        });
        self.close([
            ("maps", json!(summary.maps)),
            ("verdicts", json!(summary.verdicts)),
            ("totals", json!(Counts::from(summary.cost))),
            ("cycles_of", json!(summary.cost.map(|_| summary.cycles_of))),
            ("profile", json!(profile)),
            ("driver_profile", json!(driver_profile)),
            ("differences", json!(summary.differences)),
        ])
    }

    fn abandon(&mut self, error: &anyhow::Error, trace: Option<&Trace>) -> Result<()> {
        // Bad input that was noticed in time leaves standard output empty.
        if !self.has_packets && !error.is::<Failure>() {
            return Ok(());
        }
        self.close([("maps", json!({})), ("error", json!(format!("{error:#}"))), ("trace", json!(trace))])
    }
}
