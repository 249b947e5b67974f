//! Reading files, within limits. Every error names the file.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use xdpfit_bpf::Object;
use xdpfit_loader::BuiltIn;
use xdpfit_nfp::Image;

use super::output;
use super::overwrite::{self, FileId, Use};

/// Sixteen times the largest code store that a branch can address.
const MAX_IMAGE_BYTES: usize = 2 << 20;

pub(crate) const MAX_TEXT_BYTES: usize = 64 << 20;

pub(crate) fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

/// Opens an input, which from now on cannot be one of the command's outputs.
pub(crate) fn open(path: &Path) -> io::Result<File> {
    let file = File::open(path)?;
    // A command that updates a file looks at what is there first, and `/dev/stdout` is no input for that.
    if !output::is_standard_output(path) {
        overwrite::record(FileId::of(&file.metadata()?), Use::Read(path.to_owned()));
    }
    Ok(file)
}

/// The bytes of a file or a pipe, unless there are more than `limit`, a whole number of MiB.
pub(crate) fn read_bytes(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let read = || {
        let too_large = || anyhow!("it is larger than the limit of {} MiB", limit >> 20);
        let file = open(path)?;
        let stated = file.metadata()?.len();
        ensure!(stated <= limit as u64, too_large());
        let mut bytes = Vec::with_capacity(stated as usize);
        file.take(limit as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() <= limit, too_large());
        Ok(bytes)
    };
    read().with_context(|| cannot_read(path))
}

/// The text of a UTF-8 file, less any byte-order mark.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    Ok(as_text(&read_bytes(path, MAX_TEXT_BYTES)?).with_context(|| cannot_read(path))?.to_owned())
}

pub(super) fn as_text(bytes: &[u8]) -> Result<&str> {
    Ok(str::from_utf8(bytes)
        .context("it is not UTF-8 text; save it as UTF-8")?
        .trim_start_matches('\u{feff}'))
}

/// A TOML error on one line, with its position in `text`.
pub(crate) fn toml_error(path: &Path, text: &str, error: &toml::de::Error) -> anyhow::Error {
    let before = error.span().and_then(|span| text.get(..span.start));
    let line = before.map(|before| format!(": line {}", 1 + before.matches('\n').count()));
    anyhow!("{}{}: {}", path.display(), line.unwrap_or_default(), error.message().replace('\n', "; "))
}

/// The bytes of a FILE argument: that file or, if there is none, the built-in program of that name.
pub(crate) fn read_object(path: &Path) -> Result<Cow<'static, [u8]>> {
    match path.to_str().and_then(BuiltIn::find) {
        Some((program, build)) if !path.is_file() => Ok(program.object(build).into()),
        _ => Ok(read_bytes(path, Object::MAX_BYTES)?.into()),
    }
}

pub(crate) fn read_image(path: &Path) -> Result<Image> {
    let bytes = read_bytes(path, MAX_IMAGE_BYTES)?;
    ensure!(
        !Object::is_elf(&bytes),
        "{}: this is an ELF object, not an image; make one with `xdpfit jit -o`",
        path.display()
    );
    Image::from_bytes(&bytes).with_context(|| path.display().to_string())
}
