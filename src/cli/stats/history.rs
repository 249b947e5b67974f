//! The file of snapshots: JSON Lines, so that a crash can cut short only the line being written.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use super::snapshot::{Interval, Snapshot, VERSION};
use crate::cli::common::input::read_bytes;
use crate::cli::common::output::cannot_write;
use crate::cli::common::terminal::warning;

/// More than a year of one snapshot a minute.
const MAX_FILE_BYTES: usize = 512 << 20;

/// How many damaged lines are named.
const MAX_WARNINGS: usize = 10;

/// The file, locked against other writers.
pub(super) struct Appender<'a> {
    file: File,
    path: &'a Path,
}

impl<'a> Appender<'a> {
    pub(super) fn lock(path: &'a Path) -> Result<Self> {
        let opened = File::options().read(true).append(true).create(true).open(path);
        let file = opened.and_then(|file| file.lock().map(|()| file)).with_context(|| cannot_write(path))?;
        Ok(Self { file, path })
    }

    pub(super) fn append(mut self, snapshot: &Snapshot) -> Result<()> {
        let mut write = || -> Result<()> {
            let metadata = self.file.metadata()?;
            let mut last_byte = [b'\n'];
            if metadata.len() > 0 {
                self.file.read_exact_at(&mut last_byte, metadata.len() - 1)?;
            }
            // A line that was cut short must not run into this one.
            let separator = if last_byte == [b'\n'] { "" } else { "\n" };
            self.file.write_all(format!("{separator}{}\n", serde_json::to_string(snapshot)?).as_bytes())?;
            if metadata.is_file() {
                self.file.sync_data()?;
            }
            Ok(())
        };
        write().with_context(|| cannot_write(self.path))
    }
}

/// The time up to one snapshot, from the last one of its interface that could be read.
#[derive(Serialize)]
pub(super) struct Row {
    pub(super) interface: String,
    #[serde(with = "humantime_serde")]
    pub(super) from: SystemTime,
    #[serde(with = "humantime_serde")]
    pub(super) to: SystemTime,
    #[serde(flatten)]
    pub(super) interval: Interval,
}

/// The intervals in a file, of one interface or of all. Damaged lines are passed over with a warning.
pub(super) fn read(path: &Path, interface: Option<&str>) -> Result<Vec<Row>> {
    let bytes = read_bytes(path, MAX_FILE_BYTES)?;
    let mut baselines: HashMap<String, Snapshot> = HashMap::new();
    let (mut rows, mut damaged) = (Vec::new(), Vec::new());
    for (number, line) in (1..).zip(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').lines()) {
        let later = match serde_json::from_str::<Snapshot>(line) {
            Ok(snapshot) if interface.is_some_and(|wanted| wanted != snapshot.interface) => continue,
            Ok(snapshot) => snapshot,
            Err(cause) => {
                damaged.extend((!line.trim().is_empty()).then_some((number, cause)));
                continue;
            }
        };
        ensure!(
            later.version == VERSION,
            "{}:{number}: this xdpfit reads only version {VERSION} of snapshots",
            path.display()
        );
        let earlier = baselines.get(&later.interface);
        if let Some(earlier) = earlier {
            let interval = Interval::between(earlier, &later, later.time.duration_since(earlier.time).ok());
            rows.push(Row {
                interface: later.interface.clone(),
                from: earlier.time,
                to: later.time,
                interval,
            });
        }
        if later.since.is_some() || earlier.is_none_or(|earlier| earlier.since.is_none()) {
            baselines.insert(later.interface.clone(), later);
        }
    }
    if let Some((number, cause)) = damaged.first().filter(|_| baselines.is_empty() && interface.is_none()) {
        bail!("{}:{number}: this is not a snapshot of `xdpfit stats --save`: {cause}", path.display());
    }
    ensure!(
        !baselines.is_empty(),
        "{}: there is no snapshot{} in it; add some with `xdpfit stats --iface IF --save FILE`",
        path.display(),
        interface.map(|name| format!(" of {name}")).unwrap_or_default()
    );
    for (number, _) in damaged.iter().take(MAX_WARNINGS) {
        warning(format_args!("{}:{number}: skipped a snapshot that is cut short or damaged", path.display()));
    }
    if damaged.len() > MAX_WARNINGS {
        warning(format_args!("{}: skipped {} more", path.display(), damaged.len() - MAX_WARNINGS));
    }
    Ok(rows)
}
