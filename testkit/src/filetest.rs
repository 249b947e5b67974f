//! Tests that are text files: an input, a line `---`, and the expected output.
//!
//! With `XDPFIT_BLESS=1` the expected output is rewritten instead of checked.

use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::{files_in, read, stem};

const SEPARATOR: &str = "\n---\n";

/// One file.
#[derive(Clone, Debug)]
pub struct FileTest {
    /// The file's name, less its extension.
    pub name: String,
    /// The text above the separator.
    pub input: String,
    /// The text below it.
    pub expected: String,
    path: PathBuf,
}

/// Whether expectations are to be rewritten.
pub fn is_blessing() -> bool {
    env::var_os("XDPFIT_BLESS").is_some_and(|value| value == "1")
}

impl FileTest {
    fn read(path: PathBuf) -> Self {
        let text = String::from_utf8(read(&path)).expect("a file test is text");
        let (input, expected) = text.split_once(SEPARATOR).unwrap_or((&text, ""));
        Self {
            name: stem(&path),
            input: format!("{}\n", input.trim_end()),
            expected: expected.to_owned(),
            path,
        }
    }

    /// Compares `actual` with the expected output, or blesses it.
    pub fn check(&self, actual: &str) -> Result<(), String> {
        let (actual, expected) = (actual.trim_end(), self.expected.trim_end());
        if actual == expected {
            return Ok(());
        }
        if is_blessing() {
            let text = format!("{}{SEPARATOR}{actual}\n", self.input.trim_end());
            return fs::write(&self.path, text).map_err(|error| error.to_string());
        }
        let same = actual.lines().zip(expected.lines()).take_while(|(one, other)| one == other).count();
        Err(format!(
            "the output differs from its line {} on (XDPFIT_BLESS=1 accepts it)\n--- expected\n{expected}\n--- actual\n{actual}",
            same + 1
        ))
    }
}

/// Runs `test` on each file in `folder` with this extension, then panics with every failure.
pub fn each(folder: impl AsRef<Path>, extension: &str, test: impl Fn(&FileTest) -> Result<(), String>) {
    let files = files_in(folder.as_ref(), extension);
    assert!(!files.is_empty(), "there is no .{extension} file in {}", folder.as_ref().display());
    let failure = |file: FileTest| test(&file).err().map(|error| format!("{}: {error}", file.path.display()));
    let failures: Vec<_> = files.into_iter().map(FileTest::read).filter_map(failure).collect();
    assert!(failures.is_empty(), "{} file tests failed:\n\n{}", failures.len(), failures.join("\n\n"));
}

/// Checks that `transform` turns each file's input into its expected output.
pub fn run(folder: impl AsRef<Path>, extension: &str, transform: impl Fn(&str) -> String) {
    each(folder, extension, |file| file.check(&transform(&file.input)));
}
