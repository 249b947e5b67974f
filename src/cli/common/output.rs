//! Results: standard output, and files that appear whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::ops::RangeBounds;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;
use tempfile::TempPath;

use super::terminal::safe;

/// Standard output, for `writeln!(out, ...)?`. If the reader has gone, that error ends the command quietly.
pub(crate) fn stdout() -> impl Write {
    io::stdout().lock()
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
    table.trim_fmt() + "\n"
}

/// Replaces the file at `path` with `bytes`, atomically.
pub(crate) fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = OutputFile::create(path)?;
    file.write_all(bytes).with_context(|| cannot_write(path))?;
    file.commit()
}

/// Refuses an `output` that would take the place of one of the command's `inputs`.
pub(crate) fn spare_inputs(
    output: Option<&Path>,
    inputs: impl IntoIterator<Item = impl AsRef<Path>>,
) -> Result<()> {
    let Some(output) = output.filter(|output| output.is_file()) else { return Ok(()) };
    let real = output.canonicalize()?;
    let is_input =
        inputs.into_iter().any(|input| input.as_ref().canonicalize().is_ok_and(|input| input == real));
    ensure!(!is_input, "the output would overwrite its source, {}", output.display());
    Ok(())
}

pub(crate) fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// A file that is written under another name, and takes its place only on [`OutputFile::commit`].
pub(crate) struct OutputFile {
    writer: BufWriter<File>,
    /// `None` for a device or a pipe, which must be written in place.
    temporary: Option<TempPath>,
    path: PathBuf,
}

impl OutputFile {
    pub(crate) fn create(path: &Path) -> Result<Self> {
        Self::open(path).with_context(|| cannot_write(path))
    }

    fn open(path: &Path) -> io::Result<Self> {
        let existing = fs::metadata(path).ok();
        if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
            return Ok(Self {
                writer: BufWriter::new(File::create(path)?),
                temporary: None,
                path: path.to_owned(),
            });
        }
        // A symbolic link is kept, and what it points to is replaced.
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let folder = fs::canonicalize(path.parent().unwrap_or(&path))?;
        let permissions = existing.map_or(Permissions::from_mode(0o666), |existing| existing.permissions());
        let (file, temporary) = tempfile::Builder::new()
            .prefix(".xdpfit")
            .permissions(permissions)
            .tempfile_in(folder)?
            .into_parts();
        Ok(Self { writer: BufWriter::new(file), temporary: Some(temporary), path })
    }

    pub(crate) fn commit(mut self) -> Result<()> {
        self.writer.flush().with_context(|| cannot_write(&self.path))?;
        if let Some(temporary) = self.temporary {
            temporary
                .persist(&self.path)
                .map_err(io::Error::from)
                .with_context(|| cannot_write(&self.path))?;
        }
        Ok(())
    }
}

impl Write for OutputFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}
