//! A capture as an argument: errors that name the file, a progress bar, and warnings at the end.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use indicatif::ProgressBar;

use crate::capture::{self, Packet};
use crate::cli::common::{input, terminal};

/// An open capture. It shows a progress bar until it has been read or is dropped.
pub(crate) struct Capture {
    path: PathBuf,
    reader: capture::Capture<'static>,
    progress: ProgressBar,
    data: Vec<u8>,
    packets: u64,
    partial_packets: u64,
}

impl Capture {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let file = input::open(path).with_context(|| input::cannot_read(path))?;
        let progress = match file.metadata()?.len() {
            // A pipe has no length.
            0 => ProgressBar::hidden(),
            length => terminal::progress_bar(length, "{bytes}/{total_bytes}"),
        };
        let reader =
            capture::Capture::new(progress.wrap_read(file)).with_context(|| path.display().to_string())?;
        Ok(Self { path: path.to_owned(), reader, progress, data: Vec::new(), packets: 0, partial_packets: 0 })
    }

    pub(crate) fn has_nanoseconds(&self) -> bool {
        self.reader.has_nanoseconds()
    }

    pub(crate) fn next_packet(&mut self) -> Result<Option<Packet<'_>>> {
        let position = || format!("{}: packet {}", self.path.display(), self.packets + 1);
        let Some(Packet { number, time, data, is_partial }) =
            self.reader.next_packet().with_context(position)?
        else {
            self.finish();
            return Ok(None);
        };
        data.clone_into(&mut self.data);
        self.packets = number;
        self.partial_packets += u64::from(is_partial);
        Ok(Some(Packet { number, time, data: &self.data, is_partial }))
    }

    fn finish(&self) {
        self.progress.finish_and_clear();
        let (path, partial) = (self.path.display(), self.partial_packets);
        if partial > 0 {
            terminal::warning(format_args!(
                "{path}: {partial} of the packets were captured only in part, and ran as such"
            ));
        }
        if self.reader.is_cut_off() {
            terminal::warning(format_args!(
                "{path}: the capture is truncated after packet {}; its last record is left out",
                self.packets
            ));
        }
    }
}
