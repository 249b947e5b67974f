//! `xdpfit status`.

use std::io::Write;

use anyhow::Result;
use serde::Serialize;
use xdpfit_loader::{Attachment, Error, Interface, Mode};

use crate::cli::common::options::Format;
use crate::cli::common::output::{print_json, stdout, table};
use crate::cli::common::status::Status;
use crate::cli::common::terminal::{safe, warning};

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
    /// On a card, whose code runs: `precompiled` or `driver`.
    card_code: Option<&'static str>,
    /// Only for a split program.
    #[serde(skip_serializing_if = "Option::is_none")]
    halves: Option<Halves>,
}

/// The id of each half, if it is attached.
#[derive(Serialize)]
struct Halves {
    card: Option<u32>,
    host: Option<u32>,
}

impl Row {
    /// One for each program of an interface. The halves of a split program are one, which goes by the card's.
    pub(crate) fn all<'a>(
        interface: &Interface,
        attachments: impl IntoIterator<Item = &'a Attachment>,
    ) -> Vec<Self> {
        let attachments = Vec::from_iter(attachments);
        let row = |attachment: &&Attachment| {
            let other = attachment
                .other_half()
                .map(|other| attachments.iter().any(|found| found.id() == other.id).then_some(other.id));
            let halves = match (attachment.mode(), other) {
                (_, None) => None,
                (Mode::Offload, Some(host)) => Some(Halves { card: Some(attachment.id()), host }),
                (_, Some(None)) => Some(Halves { card: None, host: Some(attachment.id()) }),
                (_, Some(Some(_))) => return None,
            };
            Some(Self::new(interface, attachment, halves))
        };
        attachments.iter().filter_map(row).collect()
    }

    /// Such as `filter (id 7)`.
    pub(crate) fn program(&self) -> String {
        format!("{} (id {})", self.name, self.id)
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// The mode with `noun` after it, and for a split program which halves there are.
    pub(crate) fn mode(&self, noun: &str) -> String {
        let halves = match self.halves {
            None => "",
            Some(Halves { card: Some(_), host: Some(_) }) => ", split",
            Some(Halves { host: None, .. }) => ", split, no host half",
            Some(Halves { card: None, .. }) => ", split, no card half",
        };
        let code = if self.card_code == Some("precompiled") { ", precompiled" } else { "" };
        format!("{}{noun}{halves}{code}", self.mode)
    }

    fn warn_of_missing_half(&self) {
        let consequence = match self.halves {
            Some(Halves { host: None, .. }) => {
                "host half is missing, so what the card hands over reaches the network stack"
            }
            Some(Halves { card: None, .. }) => "card half is missing, so every packet passes untouched",
            _ => return,
        };
        let Self { interface, name, .. } = self;
        warning(format_args!(
            "`{name}` on {interface} is split, and its {consequence}\nhelp: load it again, or unload it"
        ));
    }

    fn new(interface: &Interface, attachment: &Attachment, halves: Option<Halves>) -> Self {
        let (record, code) = (attachment.record(), attachment.card_code().ok().flatten());
        Self {
            interface: interface.name().to_owned(),
            mode: attachment.mode().name(),
            id: attachment.id(),
            name: attachment.name().to_owned(),
            managed: record.is_some(),
            source: record.map(|record| record.source.clone()),
            since: record.map(|record| humantime::format_rfc3339_seconds(record.since).to_string()),
            card_code: code.map(|code| if code.is_precompiled { "precompiled" } else { "driver" }),
            halves,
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
            attachments => rows.extend(Row::all(interface, &attachments?)),
        }
    }
    rows.iter().for_each(Row::warn_of_missing_half);
    match (args.format, args.iface) {
        (Format::Json, _) => print_json(&serde_json::json!({ "programs": rows }))?,
        _ if !rows.is_empty() => write!(stdout(), "{}", listing(&rows))?,
        (_, Some(name)) => writeln!(stdout(), "{} has no XDP program", safe(&name))?,
        (_, None) => writeln!(stdout(), "no interface has an XDP program")?,
    }
    Ok(Status::Success)
}

fn listing(rows: &[Row]) -> String {
    let rows = rows.iter().map(|row @ Row { interface, id, name, source, since, .. }| {
        let (since, source) =
            (since.as_deref().unwrap_or("-"), source.as_deref().unwrap_or("not loaded by xdpfit"));
        [interface, &row.mode(""), &id.to_string(), name, since, source].map(str::to_owned)
    });
    table(["interface", "mode", "id", "program", "since", "source"], 2..3, rows)
}
