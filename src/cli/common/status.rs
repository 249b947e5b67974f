//! Exit statuses. A subcommand returns its [`Status`]; any error but a [`Failure`] means status 2.

use std::process::ExitCode;
use std::{fmt, io};

use super::terminal;

/// What a shell reports for a process that a closed pipe has ended.
const CLOSED_PIPE: u8 = 128 + 13;

/// How a subcommand ended, after it has reported why. The greatest of several is their combined status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Status {
    Success = 0,
    /// The program failed the check: it is refused, unverifiable or over budget.
    Failed = 1,
    /// Bad usage, or a file that cannot be read.
    BadInput = 2,
}

/// An error that lies in the program under test, and so means [`Status::Failed`].
#[derive(Debug)]
pub(crate) struct Failure(pub(crate) String);

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Failure {}

/// Prints an error with its causes, and returns the status that it calls for.
pub(crate) fn report(error: &anyhow::Error) -> Status {
    terminal::error(format_args!("{error:#}"));
    if error.is::<Failure>() { Status::Failed } else { Status::BadInput }
}

pub(crate) fn exit_code(result: anyhow::Result<Status>) -> ExitCode {
    match result {
        Ok(status) => ExitCode::from(status as u8),
        Err(error) if error.chain().any(is_closed_pipe) => ExitCode::from(CLOSED_PIPE),
        Err(error) => ExitCode::from(report(&error) as u8),
    }
}

fn is_closed_pipe(cause: &(dyn std::error::Error + 'static)) -> bool {
    let from_json = || cause.downcast_ref().and_then(serde_json::Error::io_error_kind);
    cause.downcast_ref().map(io::Error::kind).or_else(from_json) == Some(io::ErrorKind::BrokenPipe)
}
