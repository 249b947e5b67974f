//! `apply --watch`: keeps an interface's filter and rules as a file wants them, while both come and go.
//!
//! One thread reads the file and hands over each good version. The other applies the newest, and in between looks at
//! the interface. A version that is refused is forgotten, and the last one that was not stays wanted.

use std::convert::Infallible;
use std::path::Path;
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use xdpfit_loader::filter::{ApplyRequest, Filter};
use xdpfit_loader::{Build, BuiltIn, Error, Interface, Mode};

use super::follow::Follower;
use super::{Args, put_in_force, rules};
use crate::Profile;
use crate::cli::common::terminal::{note, warning};
use crate::cli::device;
use crate::rules::Policy;

/// How often an interface that is up to date, or is missing, is looked at.
const IDLE_PERIOD: Duration = Duration::from_millis(100);

/// The pause after a failure, which may have cost a run of the verifier.
const RETRY_PERIOD: Duration = Duration::from_secs(1);

pub(super) fn run(path: &Path, args: &Args) -> Result<Infallible> {
    device::stop_on_signal()?;
    let mut follower = Follower::new(path)?;
    let first = follower.next_version()?;
    let (sender, versions) = sync_channel(0);
    thread::spawn(move || {
        loop {
            match follower.next_version().map(|policy| sender.send(policy).is_ok()) {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => refuse(error),
            }
        }
    });
    let (profile, program) = (args.target.profile()?, (BuiltIn::filter(), Build::default()));
    Keeper {
        args,
        profile,
        program,
        last_mode: None,
        good: None,
        newest: Some(first),
        running: None,
        last_complaint: None,
    }
    .run(&versions)
}

struct Keeper<'a> {
    args: &'a Args,
    profile: Profile,
    /// How the filter last ran, and so how it is loaded again.
    program: (BuiltIn, Build),
    last_mode: Option<Mode>,
    /// The last version that was in force, and a newer one that has yet to be.
    good: Option<Policy>,
    newest: Option<Policy>,
    /// The filter that has the `good` rules.
    running: Option<Filter>,
    /// So that a lasting problem is told once.
    last_complaint: Option<String>,
}

impl Keeper<'_> {
    fn run(mut self, versions: &Receiver<Policy>) -> Result<Infallible> {
        loop {
            let pause = match self.step() {
                Ok(()) => IDLE_PERIOD,
                Err(error) => self.recover(error)?,
            };
            match versions.recv_timeout(pause) {
                Ok(policy) => self.want(policy),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => bail!("the rules are no longer being followed"),
            }
        }
    }

    /// The interface may be gone, and its rules with it. So a blank list is also held against what is wanted now.
    fn want(&mut self, policy: Policy) {
        let wanted = self.newest.as_ref().or(self.good.as_ref()).filter(|_| !self.args.allow_empty);
        let lifting = wanted.and_then(|wanted| {
            policy.blank_list_that_lifts(wanted, |list| wanted.blank_lists().any(|blank| blank == list))
        });
        match lifting {
            Some(list) => refuse(Error::BlankList { list: list.to_owned() }.into()),
            None => self.newest = Some(policy),
        }
    }

    fn step(&mut self) -> Result<()> {
        let interface = Interface::find(&self.args.iface)?;
        if self.newest.is_none()
            && self.running.as_ref().is_some_and(|filter| filter.is_attached_to(&interface))
        {
            return Ok(());
        }
        self.running = None;
        let Some(policy) = self.newest.as_ref().or(self.good.as_ref()) else { return Ok(()) };
        let (mut request, prepare) = (ApplyRequest::new(Some(policy)), rules::preparer(&self.profile, false));
        (request.allow_blank_lists, request.prepare) =
            (self.args.allow_empty || self.good.is_some(), &prepare);
        if interface.attachments()?.is_empty() {
            (request.load, request.mode) = (Some(self.program), self.args.mode.or(self.last_mode));
        }
        let is_loaded_anew = request.load.is_some();
        let applied = put_in_force(&interface, request)?;

        let (name, filter) = (&self.args.iface, Filter::open(&Interface::find(&self.args.iface)?)?);
        if is_loaded_anew {
            note(format_args!("{name}: loaded the filter in {} mode", filter.mode()));
            rules::warn_of_blank_lists(policy);
        } else {
            rules::warn_of_slowdown(&applied, policy, &interface, &self.profile);
        }
        note(format_args!(
            "{name}: up to date after {} updates; {policy}",
            policy.changes_since(&applied.previous).len()
        ));
        self.program = BuiltIn::find(&filter.record().source).unwrap_or(self.program);
        (self.last_mode, self.last_complaint) = (Some(filter.mode()), None);
        // Somebody may have put in another filter since. If so, it must not pass for the one that has these rules.
        let is_own = applied.loaded.map_or_else(
            || filter.is_attached_to(&interface),
            |loaded| filter.program_id() == loaded.attachment.id(),
        );
        self.running = is_own.then_some(filter);
        self.good = self.newest.take().or(self.good.take());
        Ok(())
    }

    /// Tells of a problem that may pass, and returns how long to wait for that.
    fn recover(&mut self, error: anyhow::Error) -> Result<Duration> {
        self.running = None;
        let (complaint, pause) = match error.downcast_ref() {
            Some(Error::Privileges { .. }) => return Err(error),
            Some(
                Error::BlankList { .. }
                | Error::Limit(_)
                | Error::DoesNotFit(_)
                | Error::Unsupported(_)
                | Error::Refused(_),
            ) if self.newest.is_some() => {
                if self.good.is_none() {
                    return Err(error);
                }
                self.newest = None;
                refuse(error);
                return Ok(Duration::ZERO);
            }
            Some(Error::NoSuchInterface { .. }) => {
                let state = if self.last_mode.is_some() { "was removed" } else { "does not exist" };
                (format!("the interface {} {state}; waiting for it", self.args.iface), IDLE_PERIOD)
            }
            _ => (
                format!("{:#}\nnote: this will be tried again until it works", device::advise(error)),
                RETRY_PERIOD,
            ),
        };
        if self.last_complaint.as_ref() != Some(&complaint) {
            warning(&complaint);
            self.last_complaint = Some(complaint);
        }
        Ok(pause)
    }
}

/// Says that a version is not applied. Any advice comes after that.
fn refuse(error: anyhow::Error) {
    let message = format!("{:#}", device::advise(error));
    let (cause, advice) = message.split_at(message.find("\nhelp: ").unwrap_or(message.len()));
    warning(format_args!("{cause}; keeping the last good rules{advice}"));
}
