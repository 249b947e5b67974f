//! Running the binary, and scratch files to give it.

use std::path::{Path, PathBuf};
use std::process::Command;

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_xdpfit");

/// Runs the binary to its end. The arguments may be any mix of strings and paths.
macro_rules! xdpfit {
    ($($argument:expr),* $(,)?) => {
        $crate::support::Finished::of(std::process::Command::new($crate::support::BINARY)$(.arg(&$argument))*)
    };
}
pub(crate) use xdpfit;

#[derive(Debug)]
pub(crate) struct Finished {
    pub(crate) status: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Finished {
    pub(crate) fn of(command: &mut Command) -> Self {
        let output = command.env_remove("RUST_BACKTRACE").output().expect("the command can be started");
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!stderr.contains("panicked at"), "{command:?}: {stderr}");
        Self { status: output.status.code().expect("no signal ends it"), stdout, stderr }
    }

    #[track_caller]
    pub(crate) fn with_status(self, status: i32) -> Self {
        assert_eq!(self.status, status, "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    /// Checks the status, and that standard error has `message`.
    #[track_caller]
    pub(crate) fn fails(self, status: i32, message: &str) -> Self {
        assert!(self.stderr.contains(message), "`{message}` is not in:\n{}", self.stderr);
        self.with_status(status)
    }

    /// Standard output, which must be one JSON document.
    #[track_caller]
    pub(crate) fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

/// A folder that is removed when the test ends.
pub(crate) struct Scratch(tempfile::TempDir);

impl Scratch {
    pub(crate) fn new() -> Self {
        Self(tempfile::tempdir().expect("a temporary folder can be made"))
    }

    pub(crate) fn folder(&self) -> &Path {
        self.0.path()
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder().join(name)
    }

    /// Writes a file. One that ends in `.bpf` and holds BPF text serves as a FILE argument.
    pub(crate) fn file(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        std::fs::write(self.path(name), contents).expect("a temporary file can be written");
        self.path(name)
    }
}
