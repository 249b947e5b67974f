//! Why an attempt gives up.

/// The program has something that the IR cannot hold, or is past a limit.
#[derive(Clone, Copy)]
pub(crate) struct Stuck;
