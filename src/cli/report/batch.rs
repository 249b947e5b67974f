//! Going through files and folders in parallel.
//!
//! Each worker holds one file at a time and keeps only its result, so memory does not grow with the files.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use indicatif::ProgressBar;
use rayon::prelude::*;
use serde::Serialize;
use walkdir::WalkDir;
use xdpfit_bpf::{Object, ObjectError, Program};

use crate::ObjectFile;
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
    pub(crate) object: &'a ObjectFile,
    pub(crate) bytes: &'a [u8],
    pub(crate) programs: &'a [Program],
}

/// The result for each program, in the order of the arguments.
pub(crate) struct Batch<T> {
    pub(crate) results: Vec<T>,
    /// These have been reported on standard error.
    pub(crate) unreadable: Vec<Unreadable>,
}

enum Candidate {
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
        Self::try_run(paths, selection, |input| Ok(examine(input)))
    }

    /// The same. A file that `examine` fails on counts as unreadable.
    pub(crate) fn try_run(
        paths: &[PathBuf],
        selection: &Selection,
        examine: impl Fn(&Input<'_>) -> Result<Vec<T>> + Sync,
    ) -> Self {
        let candidates =
            Vec::from_iter(paths.iter().enumerate().flat_map(|(index, path)| list(path, index, selection)));
        let progress = match candidates.len() {
            ..=1 => ProgressBar::hidden(),
            count => terminal::progress_bar(count as u64, "{pos}/{len} files"),
        };
        let examine_file = |candidate: &Candidate| {
            let file = candidate.path().display().to_string();
            let results = candidate.read(selection).and_then(|object| match &object {
                Some(object) => examine(&Input {
                    file: &file,
                    object,
                    bytes: object.bytes(),
                    programs: object.programs(),
                }),
                None => Ok(Vec::new()),
            });
            progress.inc(1);
            results
        };
        let outcomes: Vec<_> = candidates.par_iter().map(examine_file).collect();
        drop(progress);

        let mut batch = Self { results: Vec::new(), unreadable: Vec::new() };
        let mut is_barren = Vec::from_iter(paths.iter().map(|path| path.is_dir()));
        for (candidate, outcome) in candidates.iter().zip(outcomes) {
            if let Candidate::Found(_, folder) = *candidate {
                is_barren[folder] &= outcome.as_ref().is_ok_and(Vec::is_empty);
            }
            match outcome {
                Ok(results) => batch.results.extend(results),
                Err(error) => batch.give_up(candidate.path(), &error),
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

impl Candidate {
    fn path(&self) -> &Path {
        match self {
            Self::Named(path) | Self::Found(path, _) | Self::Unlisted(path, _) => path,
        }
    }

    /// The file, unless it was only found and holds nothing of interest.
    fn read(&self, selection: &Selection) -> Result<Option<ObjectFile>> {
        match self {
            Self::Named(path) => selection.read(path).map(Some),
            Self::Unlisted(path, error) => Err(anyhow!("{error}").context(input::cannot_read(path))),
            Self::Found(path, _) => {
                let bytes = input::read_bytes(path, Object::MAX_BYTES)?;
                // A build folder also has objects for the host, for other hooks, and with other programs.
                let is_of_no_interest = || match Object::parse(&bytes) {
                    Ok(_) | Err(ObjectError::NotBpf(_)) => true,
                    Err(_) => selection.raw && selection.prog.is_some(),
                };
                selection
                    .parse(path, &bytes)
                    .map(Some)
                    .or_else(|error| if is_of_no_interest() { Ok(None) } else { Err(error) })
            }
        }
    }
}

fn list(path: &Path, index: usize, selection: &Selection) -> Vec<Candidate> {
    if !path.is_dir() {
        return vec![Candidate::Named(path.to_owned())];
    }
    let walk = WalkDir::new(path).sort_by_file_name().into_iter();
    let visible = walk
        .filter_entry(|entry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let candidates = visible.filter_map(|entry| match entry {
        Ok(entry) => {
            is_candidate(entry.path(), selection.raw).then(|| Candidate::Found(entry.into_path(), index))
        }
        Err(error) => Some(Candidate::Unlisted(error.path().unwrap_or(path).to_owned(), error)),
    });
    candidates.collect()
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
