//! `xdpfit status`.

use std::io::Write;

use anyhow::Result;
use serde::Serialize;
use xdpfit_loader::{Attachment, Error, Interface};

use crate::cli::common::options::Format;
use crate::cli::common::output::{print_json, stdout, table};
use crate::cli::common::status::Status;
use crate::cli::common::terminal::safe;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  xdpfit status\n  ip netns exec blue xdpfit status --iface eth0 --format json"
)]
pub(crate) struct Args {
    /// Only this network interface
    #[arg(long, value_name = "IF")]
    iface: Option<String>,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

/// An attached program, as `status`, `load` and `unload` list it in JSON.
#[derive(Serialize)]
pub(crate) struct Row {
    interface: String,
    mode: &'static str,
    id: u32,
    name: String,
    /// Whether xdpfit loaded it.
    managed: bool,
    source: Option<String>,
    since: Option<String>,
}

impl Row {
    pub(crate) fn new(interface: &Interface, attachment: &Attachment) -> Self {
        let record = attachment.record();
        Self {
            interface: interface.name().to_owned(),
            mode: attachment.mode().name(),
            id: attachment.id(),
            name: attachment.name().to_owned(),
            managed: record.is_some(),
            source: record.map(|record| record.source.clone()),
            since: record.map(|record| humantime::format_rfc3339_seconds(record.since).to_string()),
        }
    }
}

pub(crate) fn main(args: Args) -> Result<Status> {
    let interfaces = match &args.iface {
        Some(name) => vec![Interface::find(name)?],
        None => Interface::all()?,
    };
    let mut rows = Vec::new();
    for interface in &interfaces {
        match interface.attachments() {
            // It has gone since it was listed.
            Err(Error::NoSuchInterface { .. }) => {}
            attachments => rows.extend(attachments?.iter().map(|attachment| Row::new(interface, attachment))),
        }
    }
    match (args.format, args.iface) {
        (Format::Json, _) => print_json(&serde_json::json!({ "programs": rows }))?,
        _ if !rows.is_empty() => write!(stdout(), "{}", listing(&rows))?,
        (_, Some(name)) => writeln!(stdout(), "{} has no XDP program", safe(&name))?,
        (_, None) => writeln!(stdout(), "no interface has an XDP program")?,
    }
    Ok(Status::Success)
}

fn listing(rows: &[Row]) -> String {
    let rows = rows.iter().map(|Row { interface, mode, id, name, source, since, .. }| {
        let (since, source) =
            (since.as_deref().unwrap_or("-"), source.as_deref().unwrap_or("not loaded by xdpfit"));
        [interface, *mode, &id.to_string(), name, since, source].map(str::to_owned)
    });
    table(["interface", "mode", "id", "program", "since", "source"], 2..3, rows)
}
