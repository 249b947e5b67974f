//! `apply --watch`: keeps an interface's filter and rules as a file wants them, while both come and go.
//!
//! One thread reads the file and hands over each good version. The other sends one small batch at a time, and between
//! batches takes the newest version and looks at the interface. After any failure it starts afresh from what the
//! device holds.

use std::convert::Infallible;
use std::path::Path;
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use xdpfit_loader::filter::{Filter, Queue, Rules};
use xdpfit_loader::{Build, BuiltIn, Error, Interface, Mode};

use super::follow::Follower;
use crate::cli::common::terminal::{note, warning};
use crate::cli::device;

/// How often an interface that has nothing to be sent, or is missing, is looked at.
const IDLE_PERIOD: Duration = Duration::from_millis(100);

/// The pause after a failure, which may have cost a run of the verifier.
const RETRY_PERIOD: Duration = Duration::from_secs(1);

pub(super) fn run(path: &Path, interface: &str, mode: Option<Mode>) -> Result<Infallible> {
    device::stop_on_signal()?;
    let mut follower = Follower::new(path)?;
    let wanted = follower.next_version()?;
    let (sender, versions) = sync_channel(0);
    thread::spawn(move || {
        loop {
            match follower.next_version().map(|rules| sender.send(rules)) {
                Ok(Ok(())) => {}
                Ok(Err(_)) => return,
                Err(error) => warning(format_args!("{error:#}; keeping the last good rules")),
            }
        }
    });
    let program = (BuiltIn::filter(), Build::default());
    Keeper { interface, mode, last_mode: None, program, wanted, session: None, last_complaint: None }
        .run(&versions)
}

struct Keeper<'a> {
    interface: &'a str,
    mode: Option<Mode>,
    /// How the filter last ran, and so how it is loaded again.
    last_mode: Option<Mode>,
    program: (BuiltIn, Build),
    wanted: Rules,
    session: Option<Session>,
    /// So that a lasting problem is told once.
    last_complaint: Option<String>,
}

/// The dealings with one loaded filter.
struct Session {
    filter: Filter,
    queue: Queue,
    /// The updates sent since the queue was last empty; `None` once its being empty has been announced.
    sent: Option<usize>,
}

impl Keeper<'_> {
    fn run(mut self, versions: &Receiver<Rules>) -> Result<Infallible> {
        loop {
            let pause = match self.step() {
                Ok(pause) => pause,
                Err(error) => self.recover(error)?,
            };
            match versions.recv_timeout(pause) {
                Ok(rules) => self.want(rules),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => bail!("the rules are no longer being followed"),
            }
        }
    }

    fn want(&mut self, rules: Rules) {
        match &mut self.session {
            Some(session) if session.sent.is_some() || session.filter.mode() == Mode::Offload => {
                session.queue.redirect(&self.wanted, &rules);
                session.sent.get_or_insert(0);
            }
            // The host's maps are quick to read again, which also undoes whatever others have written to them.
            _ => self.session = None,
        }
        self.wanted = rules;
    }

    /// Does a little work, and returns how long to rest.
    fn step(&mut self) -> Result<Duration> {
        let interface = Interface::find(self.interface)?;
        let session = match self.session.take() {
            Some(session) if session.filter.is_attached_to(&interface) => session,
            _ => self.open(&interface)?,
        };
        let Session { filter, queue, sent } = self.session.insert(session);
        let Some(count) = sent else { return Ok(IDLE_PERIOD) };
        *count += filter.send(queue)?;
        if queue.is_empty() {
            note(format_args!(
                "{}: up to date after {count} updates; blocking {}",
                self.interface, self.wanted
            ));
            (*sent, self.last_complaint) = (None, None);
        }
        Ok(Duration::ZERO)
    }

    fn open(&mut self, interface: &Interface) -> Result<Session> {
        let filter = match Filter::open(interface) {
            Err(Error::NoFilter { other: None, .. }) => {
                let filter = device::load_filter(interface, self.program, self.mode.or(self.last_mode))?;
                note(format_args!("{}: loaded the filter in {} mode", self.interface, filter.mode()));
                filter
            }
            filter => filter?,
        };
        self.last_mode = Some(filter.mode());
        self.program = BuiltIn::find(&filter.record().source).unwrap_or(self.program);
        Ok(Session { queue: Queue::between(&filter.rules()?, &self.wanted), filter, sent: Some(0) })
    }

    /// Tells of a problem that may pass, and returns how long to wait for that.
    fn recover(&mut self, error: anyhow::Error) -> Result<Duration> {
        self.session = None;
        let (complaint, pause) = match error.downcast_ref() {
            Some(Error::Privileges { .. }) => return Err(error),
            Some(Error::NoSuchInterface { .. }) => {
                let state = if self.last_mode.is_some() { "was removed" } else { "does not exist" };
                (format!("the interface {} {state}; waiting for it", self.interface), IDLE_PERIOD)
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
