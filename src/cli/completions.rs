//! `xdpfit completions`.

use std::io::Write;

use anyhow::Result;
use clap::CommandFactory;

use crate::cli::common::output::stdout;
use crate::cli::common::status::Status;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  xdpfit completions bash > ~/.local/share/bash-completion/completions/xdpfit"
)]
pub(crate) struct Args {
    /// The shell
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

pub(crate) fn main(args: Args) -> Result<Status> {
    // The generator panics if it cannot write, so it gets a buffer.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut crate::cli::Cli::command(), "xdpfit", &mut script);
    stdout().write_all(&script)?;
    Ok(Status::Success)
}
