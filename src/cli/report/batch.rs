//! Going through files and folders in parallel.
//!
//! Each worker holds one file at a time and keeps only its result, so memory does not grow with the files.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use indicatif::ProgressBar;
use rayon::prelude::*;
use serde::Serialize;
use walkdir::WalkDir;
use xdpfit_bpf::{MapId, Object, ObjectEditor, ObjectError, Program};

use crate::cli::common::options::Selection;
use crate::cli::common::status::{self, Status};
use crate::cli::common::{input, terminal};

/// A file that could not be read.
#[derive(Serialize)]
pub(crate) struct Unreadable {
    pub(crate) file: String,
    pub(crate) message: String,
}

/// A file, and the programs that were chosen in it.
pub(crate) struct Input<'a> {
    pub(crate) file: &'a str,
    pub(crate) bytes: &'a [u8],
    pub(crate) programs: &'a [Program],
}

impl Input<'_> {
    /// The maps that the file's other code uses.
    pub(crate) fn foreign_maps(&self) -> Result<BTreeSet<MapId>, ObjectError> {
        match Object::is_elf(self.bytes) {
            true => ObjectEditor::new(self.bytes)?.maps_used_outside(self.programs),
            false => Ok(BTreeSet::new()),
        }
    }
}

/// The result for each program, in the order of the arguments.
pub(crate) struct Batch<T> {
    pub(crate) results: Vec<T>,
    /// These have been reported on standard error.
    pub(crate) unreadable: Vec<Unreadable>,
}

enum Source {
    Named(PathBuf),
    /// Found in the folder that is the argument with this index. It may hold nothing of interest.
    Found(PathBuf, usize),
    Unlisted(PathBuf, walkdir::Error),
}

impl<T: Send> Batch<T> {
    /// Calls `examine` with each file, for a result for each of its programs.
    pub(crate) fn run(
        paths: &[PathBuf],
        selection: &Selection,
        examine: impl Fn(&Input<'_>) -> Vec<T> + Sync,
    ) -> Self {
        let sources =
            Vec::from_iter(paths.iter().enumerate().flat_map(|(index, path)| list(path, index, selection)));
        let progress = match sources.len() {
            ..=1 => ProgressBar::hidden(),
            count => terminal::progress_bar(count as u64, "{pos}/{len} files"),
        };
        let examine_file = |source: &Source| {
            let file = source.path().display().to_string();
            let results = source
                .read(selection)
                .map(|(bytes, programs)| examine(&Input { file: &file, bytes: &bytes, programs: &programs }));
            progress.inc(1);
            results
        };
        let outcomes: Vec<_> = sources.par_iter().map(examine_file).collect();
        drop(progress);

        let mut batch = Self { results: Vec::new(), unreadable: Vec::new() };
        let mut is_barren = Vec::from_iter(paths.iter().map(|path| path.is_dir()));
        for (source, outcome) in sources.iter().zip(outcomes) {
            if let Source::Found(_, folder) = *source {
                is_barren[folder] &= outcome.as_ref().is_ok_and(Vec::is_empty);
            }
            match outcome {
                Ok(results) => batch.results.extend(results),
                Err(error) => batch.give_up(source.path(), &error),
            }
        }
        for (folder, _) in paths.iter().zip(is_barren).filter(|&(_, is_barren)| is_barren) {
            let name = selection.prog.as_ref().map_or_else(String::new, |name| format!(" `{name}`"));
            batch.give_up(
                folder,
                &anyhow!("{}: no file in it has an XDP or TC program{name}", folder.display()),
            );
        }
        batch
    }

    fn give_up(&mut self, path: &Path, error: &anyhow::Error) {
        status::report(error);
        self.unreadable.push(Unreadable { file: path.display().to_string(), message: format!("{error:#}") });
    }

    /// The exit status, given whether any program failed.
    pub(crate) fn status(&self, any_failed: bool) -> Status {
        match (self.unreadable.is_empty(), any_failed) {
            (false, _) => Status::BadInput,
            (true, true) => Status::Failed,
            (true, false) => Status::Success,
        }
    }
}

impl Source {
    fn path(&self) -> &Path {
        match self {
            Self::Named(path) | Self::Found(path, _) | Self::Unlisted(path, _) => path,
        }
    }

    fn read(&self, selection: &Selection) -> Result<(Vec<u8>, Vec<Program>)> {
        match self {
            Self::Named(path) => {
                let bytes = input::read_object(path)?;
                selection.programs_in(path, &bytes).map(|programs| (bytes.into_owned(), programs))
            }
            Self::Unlisted(path, error) => Err(anyhow!("{error}").context(input::cannot_read(path))),
            Self::Found(path, _) => {
                let bytes = input::read_bytes(path, Object::MAX_BYTES)?;
                // A build folder also has objects for the host, for other hooks, and with other programs.
                let is_of_no_interest = || match Object::parse(&bytes) {
                    Ok(_) | Err(ObjectError::NotBpf(_)) => true,
                    Err(_) => selection.raw && selection.prog.is_some(),
                };
                let programs = selection
                    .programs_in(path, &bytes)
                    .or_else(|error| if is_of_no_interest() { Ok(Vec::new()) } else { Err(error) })?;
                Ok((bytes, programs))
            }
        }
    }
}

fn list(path: &Path, index: usize, selection: &Selection) -> Vec<Source> {
    if !path.is_dir() {
        return vec![Source::Named(path.to_owned())];
    }
    let walk = WalkDir::new(path).sort_by_file_name().into_iter();
    let visible = walk
        .filter_entry(|entry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let sources = visible.filter_map(|entry| match entry {
        Ok(entry) => {
            is_candidate(entry.path(), selection.raw).then(|| Source::Found(entry.into_path(), index))
        }
        Err(error) => Some(Source::Unlisted(error.path().unwrap_or(path).to_owned(), error)),
    });
    sources.collect()
}

/// Cargo gives aya's objects no extension, so other files count if they start as a BPF object does.
fn is_candidate(path: &Path, raw: bool) -> bool {
    const MACHINE_BPF: [u8; 2] = 247u16.to_le_bytes();
    let has_bpf_header = || {
        let mut header = [0; 20];
        let is_read = File::open(path).and_then(|mut file| file.read_exact(&mut header)).is_ok();
        is_read && Object::is_elf(&header) && header.ends_with(&MACHINE_BPF)
    };
    let has_extension =
        path.extension().is_some_and(|end| end.eq_ignore_ascii_case(if raw { "bin" } else { "o" }));
    path.is_file() && (has_extension || !raw && has_bpf_header())
}
