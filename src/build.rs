//! Building BPF objects from an aya project on stable Rust, or from C.
//!
//! ```no_run
//! use xdpfit::build::{Project, Toolchain};
//! use xdpfit::loader::Build;
//!
//! let Project::Rust { programs, .. } = Project::find("my-filter".as_ref())? else { panic!("it is in C") };
//! let toolchain = Toolchain::fetch("my-filter".as_ref(), &|step| eprintln!("{step}"))?;
//! let object = std::fs::read(toolchain.compile(&programs[0], Build::V3)?)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The compilers' own messages and progress go to standard error.

mod clang;
mod project;
mod toolchain;

use std::io;
use std::path::PathBuf;
use std::process::{Command, Stdio};

pub use self::clang::Clang;
pub use self::project::{Project, RustProgram};
pub use self::toolchain::Toolchain;

/// Why there is no object.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BuildError {
    /// Neither this folder nor one above it has a program.
    #[error("{}: there is no package that depends on aya-ebpf and no `*.bpf.c` file, here or above", .0.display())]
    NoProject(PathBuf),
    /// Cargo cannot read a manifest.
    #[error("{}: {message}", manifest.display())]
    Manifest {
        /// The `Cargo.toml`.
        manifest: PathBuf,
        /// What Cargo says of it.
        message: String,
    },
    /// A tool is missing or has failed. The text says what to do.
    #[error("{0}")]
    Tool(String),
    /// The compiler has refused this program, and has said why.
    #[error("{0} was not compiled")]
    NotCompiled(String),
    /// A file or folder cannot be used.
    #[error("{}: {cause}", path.display())]
    File {
        /// Which.
        path: PathBuf,
        /// Why.
        cause: io::Error,
    },
}

type Result<T> = std::result::Result<T, BuildError>;

/// For `map_err`.
fn in_file(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> BuildError {
    |cause| BuildError::File { path: path.into(), cause }
}

fn cannot_run(command: &Command, cause: &io::Error) -> BuildError {
    BuildError::Tool(format!("cannot run {}: {cause}", command.get_program().display()))
}

/// Runs a command and says whether it succeeded. Whatever it prints goes to standard error.
fn succeeds(command: &mut Command) -> Result<bool> {
    let status = command.stdin(Stdio::null()).stdout(io::stderr()).status();
    status.map(|status| status.success()).map_err(|cause| cannot_run(command, &cause))
}

/// What a command prints, or `None` if it fails.
fn output(command: &mut Command) -> Result<Option<Vec<u8>>> {
    let output = command.stderr(Stdio::inherit()).output().map_err(|cause| cannot_run(command, &cause))?;
    Ok(output.status.success().then_some(output.stdout))
}
