//! The file of snapshots: JSON Lines, so that a crash can cut short only the line being written.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use super::snapshot::{Interval, Snapshot, VERSION};
use crate::cli::common::input::{self, cannot_read};
use crate::cli::common::output::{FileKind, cannot_write, require_kind};
use crate::cli::common::terminal::warning;

/// More than a year of one snapshot a minute.
const MAX_FILE_BYTES: u64 = 512 << 20;

/// These bound what a report holds in memory. A snapshot of the most rules is a quarter of the longest line.
const MAX_LINE_BYTES: u64 = 16 << 20;
const MAX_INTERFACES: usize = 10_000;
const MAX_NAME_BYTES: usize = 1024;

/// How many damaged lines are named.
const MAX_WARNINGS: usize = 10;

const SNAPSHOTS: FileKind = FileKind {
    name: "a file of snapshots",
    matches: |text| {
        let is_cut_short = |line: &str| {
            const START: &str = r#"{"version":1,"time":"#;
            line.starts_with(START) || START.starts_with(line.trim_end_matches('\0'))
        };
        text.lines().any(|line| serde_json::from_str::<Snapshot>(line).is_ok())
            || text.lines().all(is_cut_short)
    },
};

/// The file, locked against other writers.
pub(super) struct Appender<'a> {
    file: File,
    path: &'a Path,
}

impl<'a> Appender<'a> {
    pub(super) fn lock(path: &'a Path) -> Result<Self> {
        require_kind(path, &SNAPSHOTS)?;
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

/// A file that is read a line at a time, as often as need be, and each time to the same length.
pub(super) struct History<'a> {
    path: &'a Path,
    /// The one interface that is wanted.
    interface: Option<&'a str>,
    file: File,
    length: u64,
}

/// What a reading has passed over.
#[derive(Default)]
pub(super) struct Damage {
    count: usize,
    /// The first few, by line.
    lines: Vec<(usize, String)>,
}

impl<'a> History<'a> {
    pub(super) fn open(path: &'a Path, interface: Option<&'a str>) -> Result<Self> {
        let open = || {
            let mut file = input::open(path)?;
            if !file.metadata()?.is_file() {
                // A pipe can be read only once.
                let mut copy = tempfile::tempfile()?;
                io::copy(&mut file.take(MAX_FILE_BYTES + 1), &mut copy)?;
                file = copy;
            }
            let length = file.metadata()?.len();
            ensure!(length <= MAX_FILE_BYTES, "it is larger than the limit of {} MiB", MAX_FILE_BYTES >> 20);
            Ok(Self { path, interface, file, length })
        };
        open().with_context(|| cannot_read(path))
    }

    /// Gives each interval to `visit`, in order.
    pub(super) fn read(&self, visit: &mut dyn FnMut(&Row) -> Result<()>) -> Result<Damage> {
        let path = self.path.display();
        (&self.file).rewind().with_context(|| cannot_read(self.path))?;
        let mut reader = BufReader::new((&self.file).take(self.length));
        let (mut baselines, mut damage, mut line) =
            (HashMap::<String, Snapshot>::new(), Damage::default(), Vec::new());
        for number in 1.. {
            if !read_line(&mut reader, &mut line).with_context(|| cannot_read(self.path))? {
                break;
            }
            let Some(later) = damage.parse(&line, number) else { continue };
            if self.interface.is_some_and(|wanted| wanted != later.interface) {
                continue;
            }
            ensure!(
                later.version == VERSION,
                "{path}:{number}: this xdpfit reads only version {VERSION} of snapshots"
            );
            let earlier = baselines.get(&later.interface);
            if let Some(earlier) = earlier {
                let interval =
                    Interval::between(earlier, &later, later.time.duration_since(earlier.time).ok());
                visit(&Row {
                    interface: later.interface.clone(),
                    from: earlier.time,
                    to: later.time,
                    interval,
                })?;
            }
            if later.since.is_some() || earlier.is_none_or(|earlier| earlier.since.is_none()) {
                baselines.insert(later.interface.clone(), later);
            }
            ensure!(
                baselines.len() <= MAX_INTERFACES,
                "{path}:{number}: there are more than {MAX_INTERFACES} interfaces; choose one with --iface"
            );
        }

        if let Some((number, cause)) =
            damage.lines.first().filter(|_| baselines.is_empty() && self.interface.is_none())
        {
            bail!("{path}:{number}: this is not a snapshot of `xdpfit stats --save`: {cause}");
        }
        ensure!(
            !baselines.is_empty(),
            "{path}: there is no snapshot{} in it; add some with `xdpfit stats --iface IF --save FILE`",
            self.interface.map(|name| format!(" of {name}")).unwrap_or_default()
        );
        Ok(damage)
    }
}

/// Reads the next line, or the start of one that is too long. Returns whether there was one.
fn read_line(reader: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<bool> {
    line.clear();
    reader.take(MAX_LINE_BYTES).read_until(b'\n', line)?;
    if !line.ends_with(b"\n") {
        reader.skip_until(b'\n')?;
    }
    Ok(!line.is_empty())
}

impl Damage {
    /// The snapshot on a line. If there is none, and it is not blank, that is noted.
    fn parse(&mut self, line: &[u8], number: usize) -> Option<Snapshot> {
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
        let cause = match serde_json::from_slice::<Snapshot>(line) {
            Ok(snapshot) if snapshot.interface.len() <= MAX_NAME_BYTES => return Some(snapshot),
            Ok(_) => "no interface has so long a name".to_owned(),
            Err(_) if line.is_empty() => return None,
            Err(cause) => cause.to_string(),
        };
        self.count += 1;
        self.lines.extend((self.count <= MAX_WARNINGS).then_some((number, cause)));
        None
    }

    pub(super) fn warn(&self, path: &Path) {
        for (number, _) in &self.lines {
            warning(format_args!(
                "{}:{number}: skipped a snapshot that is cut short or damaged",
                path.display()
            ));
        }
        if self.count > MAX_WARNINGS {
            warning(format_args!("{}: skipped {} more", path.display(), self.count - MAX_WARNINGS));
        }
    }
}
