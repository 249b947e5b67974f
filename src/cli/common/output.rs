//! Results: standard output, and files that appear whole or not at all.
//!
//! Every file is held to the rule of [`overwrite`], and every error names it.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::ops::RangeBounds;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;
use tempfile::TempPath;

pub(crate) use super::overwrite::FileKind;
use super::overwrite::{self, Existing, FileId, Use};
use super::terminal::{inert, safe};

/// As many as the kernel follows.
const MAX_LINKS: usize = 40;

/// Whether a file is being written to standard output, as with `-o /dev/stdout`.
static STDOUT_HOLDS_FILE: AtomicBool = AtomicBool::new(false);

/// Standard output, for `writeln!(out, ...)?`, or standard error once a file has taken that. If the reader has gone,
/// the error ends the command quietly.
pub(crate) fn stdout() -> impl Write {
    let writer: Box<dyn Write> = match STDOUT_HOLDS_FILE.load(Ordering::Relaxed) {
        true => Box::new(io::stderr().lock()),
        false => Box::new(io::stdout().lock()),
    };
    Named { writer, path: "standard output".into() }
}

/// Prints the one document of `--format json`.
pub(crate) fn print_json(document: &impl Serialize) -> Result<()> {
    let mut out = BufWriter::new(stdout());
    serde_json::to_writer_pretty(&mut out, document)?;
    writeln!(out)?;
    Ok(out.flush()?)
}

/// Columns of safe text with no borders, ending in a newline. Those in `numbers` are aligned to the right.
pub(crate) fn table(
    header: impl IntoIterator<Item = impl AsRef<str>>,
    numbers: impl RangeBounds<usize>,
    rows: impl IntoIterator<Item = impl IntoIterator<Item = impl AsRef<str>>>,
) -> String {
    fn cells(row: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
        row.into_iter().map(|cell| safe(cell.as_ref()).into_owned()).collect()
    }
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(cells(header)).add_rows(rows.into_iter().map(cells));
    for (_, column) in table.column_iter_mut().enumerate().filter(|(index, _)| numbers.contains(index)) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    inert(&table.trim_fmt()) + "\n"
}

/// Replaces the file at `path` with `bytes`, atomically.
pub(crate) fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    write(path, bytes, Existing::Unused)
}

/// As [`write_file`], for a new version of the input `source`, which `path` may therefore be.
pub(crate) fn rewrite_file(path: &Path, bytes: &[u8], source: &Path) -> Result<()> {
    write(path, bytes, Existing::UnusedOr(source))
}

/// As [`write_file`], for a file that is kept up to date. One that is there must be of this `kind`, and may be an input.
pub(crate) fn update_file(path: &Path, bytes: &[u8], kind: &FileKind) -> Result<()> {
    write(path, bytes, Existing::OfKind(kind))
}

/// Refuses to go on if there is a file at `path` that is not of this `kind`. Call it before appending to one.
pub(crate) fn require_kind(path: &Path, kind: &FileKind) -> Result<()> {
    let check = || match Destination::of(path)? {
        Destination::File(_) => Existing::OfKind(kind).check(path),
        _ => Existing::Unused.check(path),
    };
    check().with_context(|| cannot_write(path))
}

fn write(path: &Path, bytes: &[u8], existing: Existing<'_>) -> Result<()> {
    let mut file = OutputFile::open(path, existing).with_context(|| cannot_write(path))?;
    file.write_all(bytes)?;
    file.replace()
}

/// Refuses an `output` that is one of the `inputs` now, before any work is done, rather than when it is written.
pub(crate) fn spare_inputs(
    output: Option<&Path>,
    inputs: impl IntoIterator<Item = impl AsRef<Path>>,
) -> Result<()> {
    for input in inputs {
        overwrite::record(FileId::at(input.as_ref()), Use::Read(input.as_ref().to_owned()));
    }
    output.map_or(Ok(()), |path| Existing::Unused.check(path).with_context(|| cannot_write(path)))
}

pub(crate) fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

pub(super) fn is_standard_output(path: &Path) -> bool {
    matches!(Destination::of(path), Ok(Destination::Descriptor(number)) if number == "1" || number == "2")
}

/// What an output's path leads to.
enum Destination {
    /// A regular file or none yet, at this path with no links in it. The links are kept, and the file is replaced.
    File(PathBuf),
    /// A descriptor that the shell has opened, such as `/dev/stdout`. It is written where the shell has left it.
    Descriptor(String),
    /// A device or a pipe.
    Stream,
}

impl Destination {
    fn of(path: &Path) -> io::Result<Self> {
        let descriptors = PathBuf::from(format!("/proc/{}/fd", std::process::id()));
        let mut path = std::path::absolute(path)?;
        for _ in 0..MAX_LINKS {
            let Some((folder, name)) = path.parent().zip(path.file_name()) else { break };
            let folder = fs::canonicalize(folder)?;
            if folder == descriptors {
                return Ok(Self::Descriptor(name.to_string_lossy().into_owned()));
            }
            match fs::symlink_metadata(&path) {
                Ok(found) if found.is_symlink() => path = folder.join(fs::read_link(&path)?),
                Ok(found) if !found.is_file() => break,
                _ => return Ok(Self::File(folder.join(name))),
            }
        }
        Ok(Self::Stream)
    }
}

/// A file that is written under another name, and takes its place only on [`OutputFile::commit`].
pub(crate) struct OutputFile {
    writer: Named<BufWriter<File>>,
    /// That other name, and the final one. `None` for what must be written in place.
    names: Option<(TempPath, PathBuf)>,
}

impl OutputFile {
    pub(crate) fn create(path: &Path) -> Result<Self> {
        Self::open(path, Existing::Unused).with_context(|| cannot_write(path))
    }

    fn open(path: &Path, existing: Existing<'_>) -> Result<Self> {
        let destination = Destination::of(path)?;
        // Only a file that is replaced whole can be an input's new version.
        if matches!(destination, Destination::File(_)) { existing } else { Existing::Unused }.check(path)?;
        let (file, names) = match destination {
            Destination::File(real) => {
                let (file, temporary) = temporary_beside(&real)?;
                (file, Some((temporary, real)))
            }
            // A duplicate shares its position with the shell's descriptor.
            Destination::Descriptor(number) if number == "1" => {
                STDOUT_HOLDS_FILE.store(true, Ordering::Relaxed);
                (duplicate(io::stdout())?, None)
            }
            Destination::Descriptor(number) if number == "2" => (duplicate(io::stderr())?, None),
            Destination::Descriptor(_) | Destination::Stream => {
                (File::options().append(true).open(path)?, None)
            }
        };
        if names.is_some() {
            overwrite::record(FileId::of(&file.metadata()?), Use::Written);
        }
        Ok(Self { writer: Named { writer: BufWriter::new(file), path: path.to_owned() }, names })
    }

    pub(crate) fn commit(self) -> Result<()> {
        // The command may have read or written the file since this was created.
        let path = &self.writer.path;
        Existing::Unused.check(path).with_context(|| cannot_write(path))?;
        self.replace()
    }

    fn replace(mut self) -> Result<()> {
        self.writer.flush()?;
        let Some((temporary, real)) = self.names else { return Ok(()) };
        temporary.persist(real).map_err(io::Error::from).with_context(|| cannot_write(&self.writer.path))
    }
}

fn temporary_beside(path: &Path) -> io::Result<(File, TempPath)> {
    let permissions = fs::metadata(path).map_or(Permissions::from_mode(0o666), |old| old.permissions());
    let folder = path.parent().unwrap_or(path);
    Ok(tempfile::Builder::new().prefix(".xdpfit").permissions(permissions).tempfile_in(folder)?.into_parts())
}

fn duplicate(stream: impl AsFd) -> io::Result<File> {
    Ok(stream.as_fd().try_clone_to_owned()?.into())
}

impl Write for OutputFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

/// A writer whose errors say what was being written, however far they are passed up.
struct Named<W> {
    writer: W,
    path: PathBuf,
}

impl<W> Named<W> {
    fn name(&self, error: io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("{}: {error}", cannot_write(&self.path)))
    }
}

impl<W: Write> Write for Named<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes).map_err(|error| self.name(error))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush().map_err(|error| self.name(error))
    }
}
