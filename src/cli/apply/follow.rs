//! Reads the rules again whenever one of their files has changed.
//!
//! Changes are found by comparing each path's metadata, which sees through renames, swapped links and network
//! filesystems. That cannot tell a file that is half written from one that is finished, and reading an emptied file
//! would lift every rule. So inotify on the files' folders tells when a writer has started and not yet closed. A
//! writer that began before its file was watched is found by asking the kernel for a lease.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use xdpfit_loader::has_writer;

use super::rules;
use crate::cli::common::terminal::note;
use crate::rules::Policy;

const POLL_PERIOD: Duration = Duration::from_millis(50);

/// A write shows in the file a moment before its event is queued.
const EVENT_DELAY: Duration = Duration::from_millis(10);

/// Some changes, such as `truncate(2)`, are followed by no close. After this long a writer is taken to be done.
const WRITER_PATIENCE: Duration = Duration::from_secs(30);

/// A watch descriptor of a folder, and a name in it.
type FolderEntry = (i32, OsString);

pub(super) struct Follower {
    path: PathBuf,
    inotify: OwnedFd,
    /// The files that were last read, each with its metadata from just before.
    stamps: Vec<(PathBuf, Option<Stamp>)>,
    /// The same files, each with the time of its last write if the writer still has it open.
    writers: HashMap<FolderEntry, Option<Instant>>,
    /// Whether any has been written in place since the last reading began.
    was_written: bool,
}

#[derive(PartialEq)]
struct Stamp {
    identity: (u64, u64),
    size: u64,
    changed: (i64, i64),
}

fn stamp(path: &Path) -> Option<Stamp> {
    let file = fs::metadata(path).ok()?;
    Some(Stamp {
        identity: (file.dev(), file.ino()),
        size: file.len(),
        changed: (file.ctime(), file.ctime_nsec()),
    })
}

impl Follower {
    pub(super) fn new(path: &Path) -> Result<Self> {
        let inotify =
            inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).context("cannot watch files")?;
        Ok(Self {
            path: path.to_owned(),
            inotify,
            stamps: Vec::new(),
            writers: HashMap::new(),
            was_written: true,
        })
    }

    /// Waits until the files are whole and differ from the last reading, and reads them.
    pub(super) fn next_version(&mut self) -> Result<Policy> {
        loop {
            self.take_events();
            let is_open = self.writers.values().flatten().any(|write| write.elapsed() < WRITER_PATIENCE);
            let is_open = is_open || self.file_being_written().is_some();
            if !is_open && (self.was_written || self.stamps.iter().any(|(path, old)| stamp(path) != *old)) {
                let policy = self.read();
                if let Some(path) = self.file_being_written() {
                    note(format_args!("waiting for the writer of {} to close it", path.display()));
                    self.was_written = true;
                }
                thread::sleep(EVENT_DELAY);
                self.take_events();
                if !self.was_written {
                    return policy.inspect(|policy| rules::warn_of_hidden_rules(&self.path, policy));
                }
            }
            thread::sleep(POLL_PERIOD);
        }
    }

    /// One of the files that were last read, if a process has it open for writing and has not been quiet for long.
    fn file_being_written(&self) -> Option<&Path> {
        let is_being_written = |path: &&Path| {
            let written =
                fs::metadata(path).ok().filter(fs::Metadata::is_file).and_then(|file| file.modified().ok());
            let is_recent =
                written.is_some_and(|written| written.elapsed().unwrap_or_default() < WRITER_PATIENCE);
            is_recent && File::open(path).is_ok_and(|file| has_writer(&file))
        };
        self.stamps.iter().map(|(path, _)| &**path).find(is_being_written)
    }

    fn read(&mut self) -> Result<Policy> {
        self.was_written = false;
        self.stamps.clear();
        self.writers.clear();
        rules::read_checking(&self.path, &mut |path| {
            self.writers.extend(watch_folder(&self.inotify, path).map(|entry| (entry, None)));
            self.stamps.push((path.to_owned(), stamp(path)));
            // Opening a pipe would wait for ever.
            ensure!(
                path.is_file() || !path.exists(),
                "{}: only a regular file can be watched",
                path.display()
            );
            Ok(())
        })
    }

    fn take_events(&mut self) {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        while let Ok(event) = events.next() {
            let name = OsStr::from_bytes(event.file_name().unwrap_or_default().to_bytes());
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                self.was_written = true;
            } else if let Some(writer) = self.writers.get_mut(&(event.wd(), name.to_owned())) {
                *writer = event.events().intersects(ReadFlags::CREATE | ReadFlags::MODIFY).then(Instant::now);
                self.was_written |= writer.is_some();
            }
        }
    }
}

/// Watches the folder that really holds `path`. Without one the file is missing, which its stamp notices.
fn watch_folder(inotify: &OwnedFd, path: &Path) -> Option<FolderEntry> {
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path)).ok()?;
    let events = WatchFlags::CREATE | WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO;
    Some((inotify::add_watch(inotify, path.parent()?, events).ok()?, path.file_name()?.to_owned()))
}
