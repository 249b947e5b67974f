//! `xdpfit unload`.

use std::io::Write;

use anyhow::Result;
use xdpfit_loader::Interface;

use crate::cli::common::options::Format;
use crate::cli::common::output::{print_json, stdout};
use crate::cli::common::status::Status;
use crate::cli::common::terminal::safe;
use crate::cli::status::Row;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  xdpfit unload --iface eth0")]
pub(crate) struct Args {
    /// The network interface
    #[arg(long, value_name = "IF")]
    iface: String,
    /// Also detach a program that xdpfit did not load
    #[arg(long)]
    force: bool,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub(crate) fn main(args: Args) -> Result<Status> {
    let interface = Interface::find(&args.iface)?;
    let removed = Row::all(&interface, &xdpfit_loader::unload(&interface, args.force)?);
    if args.format == Format::Json {
        print_json(&serde_json::json!({ "programs": removed }))?;
        return Ok(Status::Success);
    }
    let (mut out, name) = (stdout(), safe(interface.name()));
    if removed.is_empty() {
        writeln!(out, "{name} has no XDP program")?;
    }
    for row in &removed {
        writeln!(out, "unloaded {} from {name} ({})", safe(row.name()), row.mode(" mode"))?;
    }
    Ok(Status::Success)
}
