//! What `load` does for a ported object: its first entries, its clock, its evictions and its events.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use xdpfit_bpf::{MapId, Program};
use xdpfit_loader::{Attachment, Error, Events, Interface, LoadRequest, LogDecoder, Messages};
use xdpfit_world::Contents;

use crate::cli::common::output::stdout;
use crate::cli::common::status::Failure;
use crate::cli::common::terminal::{note, safe, warning};
use crate::cli::device;
use crate::ported::{self, Clocks, Layout, LiveMaps, RecordSizes, Server, StoreError};

/// How often the events are printed, and it is checked that the program is still attached.
const WATCH_PERIOD: Duration = Duration::from_millis(100);
/// The shortest pause between two evictions. After a slow one, the pause is as long as that took.
const EVICTION_PAUSE: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub(super) struct ServeOptions {
    /// Keep running, to tick the clock of a ported program and to evict from its LRU maps
    #[arg(long)]
    serve: bool,
    /// How often --serve writes the time
    #[arg(long, value_name = "TIME", default_value = "1ms", value_parser = humantime::parse_duration, requires = "serve")]
    tick: Duration,
}

fn now() -> Clocks {
    let [monotonic, boot, tai] = xdpfit_loader::clocks();
    Clocks { monotonic, boot, tai }
}

fn failed(error: StoreError) -> anyhow::Error {
    anyhow!(error)
}

/// An object with its layout, which is empty unless it was ported.
pub(super) struct Ported<'a> {
    pub(super) program: &'a Program,
    pub(super) layout: Layout,
}

impl Ported<'_> {
    /// Refuses a program that needs the host, unless the host will do its part.
    pub(super) fn require_server(&self, path: &Path, options: &ServeOptions) -> Result<()> {
        let clock = self.layout.has_clock().then(|| "its clock would stand still".to_owned());
        let evictions =
            self.layout.evicted_maps().map(|name| format!("`{name}` would fill up and take no new entry"));
        let reasons = Vec::from_iter(clock.into_iter().chain(evictions));
        if !reasons.is_empty() && !options.serve {
            let (path, reasons) = (path.display(), reasons.join(", and "));
            bail!(Failure(format!(
                "{path} needs the host: without it, {reasons}\nhelp: add --serve, and keep that running"
            )));
        }
        Ok(())
    }

    /// For the program's record, from which other commands learn the layout.
    pub(super) fn note(&self) -> BTreeMap<String, String> {
        BTreeMap::from_iter(
            (!self.layout.is_empty()).then(|| (LoadRequest::LAYOUT.to_owned(), self.layout.to_json())),
        )
    }

    /// Splits the user's entries into what goes in the card's maps before the program is attached, and what
    /// [`Self::add_to_kept_maps`] must add afterwards, because it depends on what they already hold.
    pub(super) fn entries(
        &self,
        entries: Contents,
        interface: &Interface,
        keep_maps: bool,
    ) -> Result<(Contents, Contents)> {
        let is_alike =
            |old: &Attachment| ported::view_of(old).is_ok_and(|view| *view.layout() == self.layout);
        let keeps = keep_maps && !self.layout.is_empty() && interface.attachments()?.iter().any(is_alike);
        let (later, first): (Contents, Contents) =
            entries.into_iter().partition(|(name, _)| keeps && self.layout.has_changed(name));
        Ok((
            ported::first_entries(&self.layout, self.program, &first, interface.index(), now())
                .map_err(failed)?,
            later,
        ))
    }

    pub(super) fn add_to_kept_maps(&self, attachment: &Attachment, entries: &Contents) -> Result<()> {
        let write = || ported::view_of(attachment)?.write_contents(entries);
        write().map_err(failed).context("the program is attached, but not every entry was written")
    }

    pub(super) fn has_events(&self) -> bool {
        self.layout.event_maps().next().is_some()
    }

    /// Does the host's part, and with `log` prints the program's records, until it is no longer attached.
    pub(super) fn attend(
        &self,
        interface: &Interface,
        attachment: &Attachment,
        options: &ServeOptions,
        log: bool,
    ) -> Result<()> {
        let serves =
            options.serve && (self.layout.has_clock() || self.layout.evicted_maps().next().is_some());
        if options.serve && !serves {
            note("the program needs nothing of the host, so there is nothing to serve");
        }
        if !serves && !log {
            return Ok(());
        }
        device::stop_on_signal()?;
        let mut printer = log.then(|| Printer::open(self, attachment)).transpose()?;
        note(match serves {
            true => "serving it; Ctrl-C leaves the program attached, with no clock and no eviction",
            false => "following its messages; Ctrl-C stops that, and leaves the program attached",
        });

        let is_over = &AtomicBool::new(false);
        let (clock, mut evictor) = (Server::new(self.layout.clone()), Server::new(self.layout.clone()));
        let tick = move || {
            clock.tick(&mut LiveMaps(attachment), now()).map_err(failed).context("cannot tick the clock")?;
            Ok(Some(options.tick))
        };
        let evict = move || {
            let start = Instant::now();
            evictor.evict(&mut LiveMaps(attachment)).map_err(failed).context("cannot evict")?;
            Ok(Some(start.elapsed().max(EVICTION_PAUSE)))
        };
        let watch = || {
            printer.iter_mut().try_for_each(Printer::print)?;
            Ok(is_attached(interface.name(), attachment)?.then_some(WATCH_PERIOD))
        };
        // Neither a slow eviction nor a full pipe may hold up the clock.
        std::thread::scope(|scope| {
            let clock = self.layout.has_clock().then(|| scope.spawn(|| repeat(is_over, tick)));
            let evictor = self.layout.evicted_maps().next().map(|_| scope.spawn(|| repeat(is_over, evict)));
            let watched = repeat(is_over, watch);
            let joined =
                clock.into_iter().chain(evictor).map(|thread| thread.join().expect("a task does not panic"));
            joined.chain([watched]).collect::<Result<()>>()
        })?;
        note(format_args!("the program is no longer attached to {}", interface.name()));
        Ok(())
    }
}

/// Runs `task` again after the pause that it asks for, until it or another task ends or fails.
fn repeat(is_over: &AtomicBool, mut task: impl FnMut() -> Result<Option<Duration>>) -> Result<()> {
    while !is_over.load(Ordering::Relaxed) {
        match task() {
            Ok(Some(pause)) => std::thread::sleep(pause),
            ended => {
                is_over.store(true, Ordering::Relaxed);
                return ended.map(drop);
            }
        }
    }
    Ok(())
}

fn is_attached(interface: &str, attachment: &Attachment) -> Result<bool> {
    match Interface::find(interface) {
        Ok(interface) => Ok(interface.runs(attachment.id())),
        Err(Error::NoSuchInterface { .. }) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Prints aya-log's messages as text, and the records of other ported ring buffers in hex.
struct Printer<'a> {
    program: &'a Program,
    /// If aya-log's ring buffer is still one.
    messages: Option<Messages>,
    rings: Vec<(MapId, Events, Option<LogDecoder>)>,
    sizes: RecordSizes,
}

impl<'a> Printer<'a> {
    fn open(ported: &Ported<'a>, attachment: &Attachment) -> Result<Self> {
        let (program, mut rings) = (ported.program, Vec::new());
        for (id, def) in (0..).map(MapId).zip(&program.maps) {
            if let Some(map) =
                attachment.map(&def.name).filter(|_| ported.layout.event_maps().any(|name| name == def.name))
            {
                rings.push((
                    id,
                    Events::open(map)?,
                    (def.name == Messages::MAP).then(LogDecoder::new).transpose()?,
                ));
            }
        }
        let has_ring = attachment.map(Messages::MAP).is_some() && !ported.layout.has_changed(Messages::MAP);
        let messages = has_ring.then(|| Messages::open(attachment.id())).transpose()?;
        Ok(Self { program, messages, rings, sizes: RecordSizes::of(program, &ported.layout) })
    }

    fn print(&mut self) -> Result<()> {
        let mut lines =
            Vec::from_iter(self.messages.iter_mut().flat_map(|messages| messages.wait(Duration::ZERO)));
        for (map, events, decoder) in &mut self.rings {
            let name = &self.program.maps[map.index()].name;
            for mut record in events.take() {
                self.sizes.remove_padding(*map, &mut record);
                let message = decoder.as_mut().map(|decoder| decoder.decode(&record)).transpose()?.flatten();
                lines.push(message.unwrap_or_else(|| format!("{name} {}", hex::encode(record))));
            }
            if let lost @ 1.. = events.take_lost() {
                warning(format_args!("{lost} records of `{name}` were lost"));
            }
        }
        Ok(lines.iter().try_for_each(|line| writeln!(stdout(), "{}", safe(line)))?)
    }
}
