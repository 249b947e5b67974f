//! What the subcommands share: options, reading input, writing output and exit statuses.

pub(crate) mod input;
pub(crate) mod options;
pub(crate) mod output;
mod overwrite;
pub(crate) mod status;
pub(crate) mod terminal;
