//! Telling where a split program hands over, and why.

use std::path::Path;

use anyhow::Result;
use serde::Serialize;
use xdpfit_offload::rewrite::Layout;

use crate::ObjectFile;
use crate::cli::replay::measure_split;
use crate::opt::HandOver;

#[derive(Serialize)]
pub(crate) struct HandOverRow {
    /// Where the host starts.
    file: Option<String>,
    line: Option<u32>,
    reason: String,
    reason_file: Option<String>,
    reason_line: Option<u32>,
    prefix_bytes: u32,
}

impl HandOverRow {
    pub(crate) fn new(hand_over: &HandOver) -> Self {
        let [start, cause] = [&hand_over.line, &hand_over.reason_line].map(Option::as_ref);
        Self {
            file: start.map(|at| at.file.to_string()),
            line: start.map(|at| at.line),
            reason: hand_over.reason.clone(),
            reason_file: cause.map(|at| at.file.to_string()),
            reason_line: cause.map(|at| at.line),
            prefix_bytes: hand_over.prefix_bytes,
        }
    }

    /// Its names come from the object, and may hold anything.
    pub(crate) fn text(&self) -> String {
        let place = |file: &Option<String>, line: Option<u32>| Some(format!("{}:{}", file.as_ref()?, line?));
        let (start, cause) = (place(&self.file, self.line), place(&self.reason_file, self.reason_line));
        let cause = cause
            .filter(|cause| Some(cause) != start.as_ref())
            .map(|cause| format!("at {cause}, "))
            .unwrap_or_default();
        let start = start.map(|start| start + ": ").unwrap_or_default();
        format!(
            "{start}the card hands over, with a prefix of {} bytes: {cause}{}",
            self.prefix_bytes, self.reason
        )
    }
}

/// What the card's half of a program takes of a capture. Each share is from 0 to 1.
#[derive(Serialize)]
pub(crate) struct Share {
    name: String,
    packets: u64,
    finished_on_card: f64,
    insns_on_card: f64,
}

/// One for each split program of `object`.
pub(crate) fn shares(
    object: &ObjectFile,
    layout: &Layout,
    pcap: &Path,
    maps: Option<&Path>,
) -> Result<Vec<Share>> {
    let of = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
    let share = |name: &String| {
        let counts = measure_split(object, name, pcap, maps)?;
        Ok(Share {
            name: name.clone(),
            packets: counts.packets,
            finished_on_card: of(counts.finished_on_card, counts.packets),
            insns_on_card: of(counts.card_instructions, counts.card_instructions + counts.host_instructions),
        })
    };
    layout.splits().iter().map(share).collect()
}

impl Share {
    pub(crate) fn text(&self) -> String {
        let [finished, insns] = [self.finished_on_card, self.insns_on_card].map(|share| 100.0 * share);
        format!(
            "{}: the card finishes {finished:.0}% of {} packets, and runs {insns:.0}% of the instructions",
            self.name, self.packets
        )
    }
}
