//! Where the packets come from: a capture, or lines of text.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::Args;
use super::expect::PacketTest;
use crate::capture::Packet;
use crate::cli::replay::capture::Capture;
use crate::packet;

pub(super) enum Packets {
    Capture { capture: Box<Capture>, origin: String },
    Lines { frames: Vec<Vec<u8>>, sent: usize, origin: String },
}

impl Packets {
    /// Those of `--pcap`; or else those that the `test` sends, and those of `--send`.
    pub(super) fn choose(args: &Args, test: Option<&mut PacketTest>) -> Result<Self> {
        if let Some(path) = &args.pcap {
            if let Some(test) = test {
                ensure!(test.lines().is_empty(), "{} has its own packets; leave out --pcap", test.name());
            }
            return Ok(Self::Capture {
                capture: Capture::open(path)?.into(),
                origin: path.display().to_string(),
            });
        }
        for line in &args.send {
            packet::build(line).with_context(|| format!("--send `{line}`"))?;
        }
        let (lines, origin) = match test {
            Some(test) => (test.send_also(&args.send)?, test.name()),
            None => (args.send.clone(), "--send".to_owned()),
        };
        let build = |(number, line): (u64, &String)| {
            packet::build(line).with_context(|| format!("{origin}: packet {number}"))
        };
        let frames = (1..).zip(&lines).map(build).collect::<Result<_>>()?;
        Ok(Self::Lines { frames, sent: 0, origin })
    }

    /// What messages call them.
    pub(super) fn origin(&self) -> String {
        let (Self::Capture { origin, .. } | Self::Lines { origin, .. }) = self;
        origin.clone()
    }

    pub(super) fn has_nanoseconds(&self) -> bool {
        matches!(self, Self::Capture { capture, .. } if capture.has_nanoseconds())
    }

    pub(super) fn next(&mut self) -> Result<Option<Packet<'_>>> {
        match self {
            Self::Capture { capture, .. } => capture.next_packet(),
            Self::Lines { frames, sent, .. } => Ok(frames.get(*sent).map(|data| {
                *sent += 1;
                Packet { number: *sent as u64, time: Duration::ZERO, data, is_partial: false }
            })),
        }
    }
}
