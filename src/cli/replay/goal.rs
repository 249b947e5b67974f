//! `--goal`, and the traffic that it goes by.

use std::path::Path;

use anyhow::{Result, ensure};

use super::capture::Capture;
use super::{advise, read_entries};
use crate::ObjectFile;
use crate::run::Deployment;
use crate::speed::Traffic;

/// Each choice of code runs on all the packets, so only the start of a long capture is used.
const MAX_PACKETS: usize = 10_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Goal {
    /// The fewest words
    #[default]
    Size,
    /// The fewest cycles that the code store allows: on --pcap, or else in the worst case
    Speed,
}

/// The capture at `pcap`, if there is one, with the entries at `maps` for the programs of `file`.
pub(crate) fn traffic(
    file: &ObjectFile,
    pcap: Option<&Path>,
    maps: Option<&Path>,
) -> Result<Option<Traffic>> {
    let (Some(pcap), Some(first)) = (pcap, file.programs().first()) else { return Ok(None) };
    let deployment = Deployment::new(file, Some(&first.name)).map_err(advise)?;
    let mut traffic =
        Traffic { contents: read_entries(maps, &deployment.original_maps())?, ..Traffic::default() };
    let mut capture = Capture::open(pcap)?;
    while traffic.packets.len() < MAX_PACKETS
        && let Some(packet) = capture.next_packet()?
    {
        traffic.packets.push(packet.data.to_vec());
    }
    ensure!(!traffic.packets.is_empty(), "{}: there are no packets to measure on", pcap.display());
    Ok(Some(traffic))
}
