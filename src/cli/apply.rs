//! `xdpfit apply`: makes the filter's maps equal a file.

mod addresses;
mod follow;
mod rules_file;
mod watch;

use std::collections::BTreeSet;
use std::io::{BufWriter, Write};
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::thread;

use anyhow::Result;
use serde::Serialize;
use xdpfit_loader::filter::{Action, Filter, Queue};
use xdpfit_loader::{Interface, Mode};

use crate::cli::common::options::Format;
use crate::cli::common::output::{print_json, stdout};
use crate::cli::common::status::Status;
use crate::cli::common::terminal::{progress_bar, safe, warning};
use crate::cli::device;

const EXAMPLES: &str = r#"The file:
  [block]
  addresses = ["192.0.2.7", "2001:db8::7"]   # source addresses
  address_files = ["blocklist.txt"]          # one a line, with # comments
  ports = ["udp/1900", "tcp/23"]             # destination ports
  signature = "${jndi:"                      # or signature_hex = "de ad be ef"

Examples:
  xdpfit apply rules.toml --iface eth0 --dry-run
  xdpfit apply rules.toml --iface eth0
  xdpfit apply rules.toml --iface eth0 --watch"#;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The rules, in TOML
    rules: PathBuf,
    /// The network interface
    #[arg(long, value_name = "IF")]
    iface: String,
    /// Print the difference, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Keep following the file, and load the filter whenever the interface has no program
    #[arg(long, conflicts_with_all = ["dry_run", "format"])]
    watch: bool,
    /// The mode in which --watch loads the filter [default: the one that it last ran in]
    #[arg(long, requires = "watch", value_parser = device::mode_parser())]
    mode: Option<Mode>,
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
    /// Listed only by a dry run.
    #[serde(skip_serializing_if = "Option::is_none")]
    changes: Option<Vec<String>>,
}

pub(crate) fn main(args: Args) -> Result<Status> {
    if args.watch {
        match watch::run(&args.rules, &args.iface, args.mode)? {}
    }
    // The device is read while the file is. A bad file does not wait for a slow card.
    let name = args.iface.clone();
    let device = thread::spawn(move || -> Result<_> {
        let interface = Interface::find(&name)?;
        let filter = Filter::open(&interface)?;
        Ok((filter.rules()?, filter, interface))
    });
    let wanted = rules_file::read(&args.rules, &mut |_| Ok(()))?;
    let (installed, filter, interface) = device.join().unwrap_or_else(|panic| resume_unwind(panic))?;
    if wanted.has_signature() && interface.mtu() as usize > Filter::SCAN_DEPTH {
        warning(format_args!(
            "{} has an MTU of {}, but only the first {} bytes of a payload are searched for the signature",
            interface.name(),
            interface.mtu(),
            Filter::SCAN_DEPTH
        ));
    }
    let mut queue = Queue::between(&installed, &wanted);
    let added = queue.iter().filter(|change| change.action == Action::Add).count();
    let removed = queue.iter().len() - added;
    let changes =
        args.dry_run.then(|| BTreeSet::from_iter(queue.iter()).iter().map(ToString::to_string).collect());
    if !args.dry_run {
        let bar = progress_bar((added + removed) as u64, "{pos}/{len} updates");
        while !queue.is_empty() {
            bar.inc(filter.send(&mut queue)? as u64);
        }
    }

    if args.format == Format::Json {
        print_json(&Report { interface: &args.iface, rules: wanted.len(), added, removed, changes })?;
        return Ok(Status::Success);
    }
    let (mut out, interface) = (BufWriter::new(stdout()), safe(&args.iface));
    match changes {
        Some(changes) => {
            changes.iter().try_for_each(|change| writeln!(out, "{change}"))?;
            writeln!(out, "{interface}: {added} to add, {removed} to remove; nothing was changed")?;
        }
        None => writeln!(out, "{interface}: {added} added, {removed} removed; blocking {wanted}")?,
    }
    out.flush()?;
    Ok(Status::Success)
}
