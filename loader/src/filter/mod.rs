//! Operating a loaded filter: its rules and its counters.
//!
//! The filter has two forms, and a program counts as one of them if it has that form's maps. As [`load`](crate::load)
//! loads it, it is *fixed*: the same program for any [`Rules`]. [`apply`] replaces it with a program that is *compiled*
//! for a [`Policy`]. Rules and counts pass from either form to the other.
//!
//! The maps are the only state: whatever was interrupted can be finished by reading them again.

mod apply;
mod compiled;
mod counters;
mod fixed;
mod layout;
mod ledger;
mod lock;
mod queue;
mod rule;
mod rules;
#[cfg(test)]
mod tests;

use std::io;

pub use apply::{Applied, ApplyRequest, apply};
pub use counters::{Counter, Counts, RuleCount, Traffic};
pub(crate) use fixed::has_maps_of_filter;
pub use queue::{Action, Change, Queue};
pub use rule::{Protocol, Rule, RuleError, Signature};
pub use rules::Rules;
use xdpfit_bpf::Program;
use xdpfit_rules::Policy;

use self::compiled::CompiledMaps;
use self::fixed::{FixedMaps, Table};
use crate::instance::{Home, Instance};
use crate::{Attachment, Error, Interface, Mode, Record};

/// The filter on an interface. It stands for one program: once that has been replaced, open the filter again.
#[derive(Debug)]
pub struct Filter {
    interface: String,
    mode: Mode,
    home: Home,
    program_id: u32,
    record: Record,
    form: Form,
}

#[derive(Debug)]
enum Form {
    Fixed(FixedMaps),
    Compiled(CompiledMaps),
}

impl Filter {
    /// How many bytes of a payload are searched for a signature.
    pub const SCAN_DEPTH: usize = layout::SCAN_DEPTH;

    /// Opens the filter that xdpfit has loaded on `interface`.
    pub fn open(interface: &Interface) -> Result<Self, Error> {
        Self::among(interface, &interface.attachments()?)
    }

    pub(crate) fn among(interface: &Interface, attachments: &[Attachment]) -> Result<Self, Error> {
        for attachment in attachments {
            let fixed = || FixedMaps::of(attachment).map(|maps| maps.map(Form::Fixed));
            let form = CompiledMaps::of(attachment).map(|maps| maps.map(Form::Compiled)).or_else(fixed);
            if let (Some(form), Some(record)) = (form, &attachment.record) {
                return Ok(Self {
                    interface: interface.name.clone(),
                    mode: attachment.mode,
                    home: Home::of(interface, attachment.mode),
                    program_id: attachment.id,
                    record: record.clone(),
                    form: form.map_err(|cause| Error::system("open the filter's maps", cause))?,
                });
            }
        }
        let other = attachments.first().map(|attachment| attachment.name().to_owned());
        Err(Error::NoFilter { interface: interface.name.clone(), other })
    }

    /// Where it runs.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// What was noted when it was loaded.
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// The kernel's id for its program.
    pub fn program_id(&self) -> u32 {
        self.program_id
    }

    /// Whether this very program is on `interface`.
    pub fn is_attached_to(&self, interface: &Interface) -> bool {
        interface.runs(self.program_id)
    }

    /// Whether its program was compiled for its rules.
    pub fn is_compiled(&self) -> bool {
        matches!(self.form, Form::Compiled(_))
    }

    /// Reads all the rules that are in force.
    pub fn policy(&self) -> Result<Policy, Error> {
        let policy = match &self.form {
            Form::Fixed(maps) => maps.rules().map(|rules| Policy::default().with_block(rules.to_block(&[]))),
            Form::Compiled(maps) => maps.policy(),
        };
        policy.map_err(|cause| self.failed("read", cause))
    }

    /// Reads the single addresses, the ports and the signature that are blocked. [`Self::policy`] has the rest.
    pub fn rules(&self) -> Result<Rules, Error> {
        match &self.form {
            Form::Fixed(maps) => maps.rules().map_err(|cause| self.failed("read", cause)),
            Form::Compiled(_) => Rules::of_block(self.policy()?.block()),
        }
    }

    /// Sends the next few changes of `queue`, and returns how many. After an error the queue is no longer the
    /// difference: start again from [`Self::rules`].
    ///
    /// A compiled filter takes them all at once, through [`apply`], and so may be replaced.
    pub fn send(&self, queue: &mut Queue) -> Result<usize, Error> {
        if let Form::Fixed(maps) = &self.form {
            return maps.send(queue, self.home).map_err(|cause| self.failed("update", cause));
        }
        let (changes, interface) = (std::mem::take(queue), Interface::find(&self.interface)?);
        if !changes.is_empty() {
            let policy = Self::open(&interface)?.policy()?;
            let block =
                Rules::of_block(policy.block())?.after(&changes)?.to_block(policy.block().addresses());
            apply(&interface, &ApplyRequest::new(Some(&policy.with_block(block))))?;
        }
        Ok(changes.iter().len())
    }

    /// Reads every counter, those of the rules too.
    pub fn counts(&self) -> Result<Counts, Error> {
        let counts = match &self.form {
            Form::Fixed(maps) => maps.totals().map(|totals| Counts { totals, rules: Vec::new() }),
            Form::Compiled(maps) => maps.counts(),
        };
        counts.map_err(|cause| self.failed("read the counters of", cause))
    }

    /// Reads the counter of each kind of packet. One that cannot be read is `None`.
    pub fn counters(&self) -> Vec<(Counter, Option<Traffic>)> {
        let counts = self.counts().ok();
        Counter::ALL
            .iter()
            .map(|&counter| (counter, counts.as_ref().map(|counts| counts.total(counter))))
            .collect()
    }

    /// Loads the fixed filter's `program` as this one's successor: with the same maps if it can, and with copies if not.
    pub(crate) fn hand_over(self, program: &Program, home: Home) -> Result<Instance, Error> {
        match self.form {
            Form::Fixed(maps) if home == self.home => maps.share_with(program, home),
            _ => self.copy_to(program, home),
        }
    }

    fn copy_to(&self, program: &Program, home: Home) -> Result<Instance, Error> {
        let mut queue = Queue::between(&Rules::default(), &Rules::of_whole(&self.policy()?)?);
        let (successor, maps) = FixedMaps::create(program, home)?;
        while maps.send(&mut queue, home).map_err(|cause| self.failed("copy", cause))? > 0 {}
        // The counters come last, so that their copy is as fresh as can be.
        maps.set_totals(self.counts()?.totals).map_err(|cause| self.failed("copy", cause))?;
        Ok(successor)
    }

    fn failed(&self, verb: &str, cause: io::Error) -> Error {
        failed(&self.interface, verb, cause)
    }
}

fn failed(interface: &str, verb: &str, cause: io::Error) -> Error {
    let cause = match cause.raw_os_error() {
        Some(libc::ENODEV) => return Error::NoSuchInterface { interface: interface.to_owned() },
        Some(libc::E2BIG) => io::Error::other("a map is full, so something else is writing to it"),
        _ => cause,
    };
    Error::system(format_args!("{verb} the rules on {interface}"), cause)
}
