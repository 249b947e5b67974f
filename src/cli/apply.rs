//! `xdpfit apply`: makes the filter's rules equal a file.

mod follow;
pub(crate) mod rules;
mod watch;

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;
use xdpfit_loader::filter::{self, Applied, ApplyRequest, Filter};
use xdpfit_loader::{Interface, Mode};

use crate::cli::common::options::{Format, Target};
use crate::cli::common::output::{print_json, stdout};
use crate::cli::common::status::Status;
use crate::cli::common::terminal::{progress_bar, safe, warning};
use crate::cli::device;
use crate::rules::Policy;

const EXAMPLES: &str = r#"The file:
  version = 2
  default = "pass"

  [[rule]]                                   # the first that matches decides
  name = "office"
  action = "pass"
  source = ["198.51.100.0/24", "2001:db8::/32"]
  protocol = "tcp"
  ports = ["22", "8000-8080"]

  [[rule]]
  flower = "protocol ip flower ip_proto tcp dst_port 22 action drop"

  [block]                                    # after the rules
  address_files = ["drop.txt"]               # addresses, prefixes or ranges

Examples:
  xdpfit apply rules.toml --iface eth0 --dry-run
  xdpfit apply rules.toml --iface eth0
  xdpfit apply rules.toml --iface eth0 --watch
  xdpfit apply --list --iface eth0"#;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The rules, in TOML
    #[arg(required_unless_present = "list")]
    rules: Option<PathBuf>,
    /// The network interface
    #[arg(long, value_name = "IF")]
    iface: String,
    /// Print the rules that are in force, as a file that can be applied
    #[arg(long, conflicts_with_all = ["rules", "dry_run", "watch", "allow_empty"])]
    list: bool,
    /// Print the difference, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Let an address file that has become blank lift its rules
    #[arg(long)]
    allow_empty: bool,
    /// Keep following the file, and load the filter whenever the interface has no program
    #[arg(long, conflicts_with_all = ["dry_run", "format"])]
    watch: bool,
    /// The mode in which --watch loads the filter [default: the one that it last ran in]
    #[arg(long, requires = "watch", value_parser = device::mode_parser())]
    mode: Option<Mode>,
    #[command(flatten)]
    target: Target,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(Serialize)]
struct Report<'a> {
    interface: &'a str,
    rules: usize,
    added: usize,
    removed: usize,
    /// The writes and deletions in the filter's tables.
    entries_sent: usize,
    new_program: bool,
    /// Listed only by a dry run.
    #[serde(skip_serializing_if = "Option::is_none")]
    changes: Option<Vec<String>>,
}

pub(crate) fn main(args: Args) -> Result<Status> {
    match &args.rules {
        None => list(&args)?,
        Some(path) if args.watch => match watch::run(path, &args)? {},
        Some(path) => apply_once(path, &args)?,
    }
    Ok(Status::Success)
}

/// Applies `request`, with a progress bar, and warns of what the interface keeps the rules from doing.
pub(crate) fn put_in_force(interface: &Interface, request: ApplyRequest<'_>) -> Result<Applied> {
    if request.policy.is_some_and(Policy::has_signature) && interface.mtu() as usize > Filter::SCAN_DEPTH {
        warning(format_args!(
            "{} has an MTU of {}, but only the first {} bytes of a payload are searched for a signature",
            interface.name(),
            interface.mtu(),
            Filter::SCAN_DEPTH
        ));
    }
    let bar = progress_bar(0, "{pos}/{len} entries");
    let progress = |sent, total| {
        bar.set_length(total as u64);
        bar.set_position(sent as u64);
    };
    let mut request = request;
    request.progress = &progress;
    Ok(filter::apply(interface, &request)?)
}

fn apply_once(path: &Path, args: &Args) -> Result<()> {
    let (policy, profile) = (rules::read(path)?, args.target.profile()?);
    let (mut request, prepare) = (ApplyRequest::new(Some(&policy)), rules::preparer(&profile, false));
    (request.dry_run, request.allow_blank_lists, request.prepare) =
        (args.dry_run, args.allow_empty, &prepare);
    let interface = Interface::find(&args.iface)?;
    let applied = put_in_force(&interface, request)?;

    rules::warn_of_slowdown(&applied, &policy, &interface, &profile);
    let changes = policy.changes_since(&applied.previous);
    let added = changes.iter().filter(|change| change.is_added()).count();
    let removed = changes.len() - added;
    let changes = args.dry_run.then(|| Vec::from_iter(changes.iter().map(ToString::to_string)));
    if args.format == Format::Json {
        let (entries_sent, new_program) = (applied.entries_sent, applied.is_new_program);
        return print_json(&Report {
            interface: &args.iface,
            rules: policy.len(),
            added,
            removed,
            entries_sent,
            new_program,
            changes,
        });
    }
    let (mut out, interface) = (BufWriter::new(stdout()), safe(&args.iface));
    match changes {
        Some(changes) => {
            changes.iter().try_for_each(|change| writeln!(out, "{}", safe(change)))?;
            writeln!(out, "{interface}: {added} to add, {removed} to remove; nothing was changed")?;
        }
        None => writeln!(out, "{interface}: {added} added, {removed} removed; {policy}")?,
    }
    Ok(out.flush()?)
}

fn list(args: &Args) -> Result<()> {
    let policy = Filter::open(&Interface::find(&args.iface)?)?.policy()?;
    let text = policy.to_toml();
    if args.format == Format::Text {
        let mut out = BufWriter::new(stdout());
        text.lines().try_for_each(|line| writeln!(out, "{}", safe(line)))?;
        return Ok(out.flush()?);
    }
    // The same keys as in the file, but every rule has its name.
    let mut file: serde_json::Value = toml::from_str(&text)?;
    let mut rules =
        file.as_object_mut().and_then(|file| file.remove("rule")).unwrap_or_else(|| serde_json::json!([]));
    for (listed, rule) in rules.as_array_mut().into_iter().flatten().zip(policy.rules()) {
        listed["name"] = rule.name().into();
    }
    (file["interface"], file["rules"]) = (args.iface.as_str().into(), rules);
    print_json(&file)
}
