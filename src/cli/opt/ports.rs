//! The options that choose ports, which other commands take too.

use anyhow::Result;

use super::report::Report;
use crate::cli::common::status::Failure;
use crate::cli::common::terminal;
use crate::opt::{MaxEntries, Options, Setting, TailCall};
use crate::{ObjectFile, Profile};

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Porting")]
pub(crate) struct PortOptions {
    /// Replace the maps and helpers that the card lacks, and print each change that user space can notice
    #[arg(long)]
    pub(crate) port: bool,
    /// Also make the changes after which a packet may be treated differently
    #[arg(long, requires = "port")]
    approximate: bool,
    /// Where the card cannot run a program whole, let it run each packet as far as it can and the host finish
    #[arg(long)]
    pub(crate) split: bool,
    /// Give a value to a `const volatile` variable or a `variable.member`, or to ingress_ifindex, rx_queue_index or cpu: a number, true, false, or hex:BYTES
    #[arg(long, value_name = "NAME=VALUE", requires = "port")]
    set: Vec<Setting>,
    /// Change how many entries a map holds
    #[arg(long, value_name = "MAP=ENTRIES", requires = "port")]
    max_entries: Vec<MaxEntries>,
    /// Say which program a tail call enters, where the object does not; `MAP=` says that an array stays empty
    #[arg(long, value_name = "MAP[INDEX]=PROGRAM", requires = "port")]
    tail_call: Vec<TailCall>,
    /// Remove ring buffers and aya-log, and do not make perf events of them
    #[arg(long, requires = "port")]
    drop_events: bool,
    #[command(flatten)]
    _end: EndOfHeading,
}

// Options that are flattened after these go under the usual heading again.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = None::<&str>)]
struct EndOfHeading {}

impl PortOptions {
    pub(crate) fn options(&self, profile: Profile) -> Options {
        Options {
            profile,
            port: self.port,
            approximate: self.approximate,
            split: self.split,
            settings: self.set.clone(),
            max_entries: self.max_entries.clone(),
            tail_calls: self.tail_call.clone(),
            drop_events: self.drop_events,
            ..Options::default()
        }
    }
}

/// For a command that rewrites before its own work: the new object, with the same programs selected. Each change
/// is shown as a note. If a program cannot be fixed, its diagnostics are shown, and it is an error.
pub(crate) fn rewrite_first(file: &ObjectFile, options: &Options) -> Result<ObjectFile> {
    let outcome = super::explained(file, crate::opt::optimize(file, options))?;
    let object = outcome.object.clone();
    let report = Report::new(file, outcome, options);
    if object.is_some() {
        report.show_warnings()
    } else {
        report.show_problems()
    }
    report.lines().iter().for_each(terminal::note);
    object.ok_or_else(|| Failure(report.why_not_fixed()).into())
}
