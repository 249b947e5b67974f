//! The one rule on what a command may overwrite.
//!
//! An output is never a file that the command has read, or has already written. A file that is updated must already
//! be of its kind. Files are known by device and inode, so no link or other spelling of a path gets round this.
//!
//! [`super::input`] records each file that it opens, and [`super::output`] asks before it touches one. A command has
//! nothing to do but to go through those two.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, bail, ensure};

/// How much of a file is looked at to tell its kind.
const MAX_SAMPLE_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FileId {
    device: u64,
    inode: u64,
}

impl FileId {
    /// `None` for a pipe or a device, which holds nothing that writing would destroy.
    pub(super) fn of(metadata: &Metadata) -> Option<Self> {
        metadata.is_file().then(|| Self { device: metadata.dev(), inode: metadata.ino() })
    }

    pub(super) fn at(path: &Path) -> Option<Self> {
        Self::of(&fs::metadata(path).ok()?)
    }
}

/// What the command has done with a file.
pub(super) enum Use {
    Read(PathBuf),
    Written,
}

fn uses() -> MutexGuard<'static, BTreeMap<FileId, Use>> {
    static USES: Mutex<BTreeMap<FileId, Use>> = Mutex::new(BTreeMap::new());
    USES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn record(file: Option<FileId>, used: Use) {
    uses().extend(file.map(|file| (file, used)));
}

/// The file that is at an output's path may be...
#[derive(Clone, Copy)]
pub(super) enum Existing<'a> {
    /// Any that the command has not used.
    Unused,
    /// Such a file, or the input of which the output is a new version.
    UnusedOr(&'a Path),
    /// One of this kind, or an empty one.
    OfKind(&'a FileKind),
}

/// A format whose files are updated: replaced by a fresh version, or added to.
pub(crate) struct FileKind {
    /// Such as "a baseline".
    pub(crate) name: &'static str,
    /// Whether a file with this text is one. Of a long file it is given the first 16 MiB.
    pub(crate) matches: fn(&str) -> bool,
}

impl Existing<'_> {
    /// Refuses `path` as an output unless there is no file there, or one that `self` allows.
    pub(super) fn check(self, path: &Path) -> Result<()> {
        let Some(file) = FileId::at(path) else { return Ok(()) };
        match self {
            Self::OfKind(kind) => check_kind(path, kind),
            Self::UnusedOr(source) if FileId::at(source) == Some(file) => Ok(()),
            Self::Unused | Self::UnusedOr(_) => match uses().get(&file) {
                Some(Use::Read(input)) => bail!("the output would overwrite its source, {}", input.display()),
                Some(Use::Written) => bail!("it is another of this command's outputs"),
                None => Ok(()),
            },
        }
    }
}

fn check_kind(path: &Path, kind: &FileKind) -> Result<()> {
    let mut sample = Vec::new();
    File::open(path)?.take(MAX_SAMPLE_BYTES).read_to_end(&mut sample)?;
    let text = String::from_utf8_lossy(&sample);
    let text = text.trim_start_matches('\u{feff}').trim();
    ensure!(
        text.is_empty() || (kind.matches)(text),
        "the file that is there is not {}, so it is left as it is; remove it, or give another name",
        kind.name
    );
    Ok(())
}
