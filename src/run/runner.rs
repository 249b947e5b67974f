//! Running any object that xdpfit wrote, in the terms of the one that it was made from.
//!
//! An [`Engine`] runs one program on its maps as they are. A [`Runner`] adds what the host does around that: it
//! translates the entries of ported maps, ticks their clock, evicts from former LRU maps, and gives what the card passes
//! to the host's half of a split program.

use std::collections::BTreeSet;

use xdpfit_bpf::{MapDef, MapId, Program};
use xdpfit_offload::view::{Clocks, Layout, Server, Store, StoreError, View};
use xdpfit_world::{Contents, Maps, Room, Verdict};

use super::{Backend, Engine, Outcome, RunError};
use crate::{ObjectFile, opt};

/// How far the clock moves between packets, unless the caller sets it.
const NANOSECONDS_A_PACKET: u64 = 1000;

/// Eviction reads a whole map, so it is done only as often as this many insertions a packet would need.
const INSERTIONS_A_PACKET: u32 = 4;

/// One program of an object: whole, or as its two halves.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Deployment {
    /// The program, or its half for the card.
    pub program: Program,
    /// The half for the host, if it is split.
    pub host_half: Option<Program>,
    /// How the maps have been ported.
    pub layout: Layout,
    /// What the program is told of where it runs.
    pub context: Context,
}

/// Where a program believes that it runs. The default is what a test run in the kernel says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Context {
    /// `ingress_ifindex`.
    pub interface: u32,
    /// `rx_queue_index`.
    pub queue: u32,
    /// What `bpf_get_smp_processor_id` gives.
    pub cpu: u32,
}

impl Default for Context {
    fn default() -> Self {
        Self { interface: 1, queue: 0, cpu: 0 }
    }
}

/// Where a packet got its verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    /// In the card's half.
    Card,
    /// In the host's half.
    Host,
}

impl From<Program> for Deployment {
    fn from(program: Program) -> Self {
        Self { program, host_half: None, layout: Layout::default(), context: Context::default() }
    }
}

impl Deployment {
    /// The program of `file` with this `name`, or its only one. A split program goes by the name that it had before.
    pub fn new(file: &ObjectFile, name: Option<&str>) -> Result<Self, RunError> {
        Self::with_settings(file, name, &[])
    }

    /// As [`Self::new`], with `settings` made.
    pub fn with_settings(
        file: &ObjectFile,
        name: Option<&str>,
        settings: &[opt::Setting],
    ) -> Result<Self, RunError> {
        let layout = file.layout()?;
        let split = match (name, layout.splits()) {
            (Some(name), splits) => splits.iter().find(|split| *split == name),
            (None, [only]) if file.programs().len() == 2 => Some(only),
            (None, _) => None,
        };
        let mut context = Context::default();
        let mut configured = |name: Option<&str>| {
            let file = name.map_or_else(|| Ok(file.clone()), |name| file.clone().select(name))?;
            let program = file.program()?.clone();
            if settings.is_empty() {
                return Ok::<_, RunError>(program);
            }
            let (mut programs, options) = opt::configure(&file, settings)?;
            let interface = options.interface_index.unwrap_or(context.interface);
            context = Context { interface, queue: options.queue_index, cpu: options.cpu };
            Ok(programs.remove(0))
        };
        let (program, host_half) = match split {
            Some(name) => {
                (configured(Some(&format!("{name}_card")))?, Some(configured(Some(&format!("{name}_host")))?))
            }
            None => (configured(name)?, None),
        };
        Ok(Self { program, host_half, layout, context })
    }

    /// The maps as the original object declared them.
    pub fn original_maps(&self) -> Vec<MapDef> {
        self.layout.original_maps(&self.program.maps)
    }

    /// The maps as an engine needs them, given `contents` in the original's terms.
    pub fn initial_maps(&self, contents: &Contents) -> Result<Maps, RunError> {
        let mut original = Maps::new(&self.original_maps())?;
        original.fill(contents)?;
        if self.layout.is_empty() {
            return Ok(original);
        }
        let mut view = View::new(self.layout.clone(), Maps::new(&self.program.maps)?);
        view.start(self.context.interface)
            .and_then(|()| view.write_contents(contents))
            .map_err(RunError::PortedMap)?;
        Ok(view.into_store())
    }

    /// Empty maps in the original's terms, less those of which nothing is left.
    fn remaining_maps(&self) -> Result<Maps, RunError> {
        let mut defs = self.original_maps();
        defs.retain(|def| !self.layout.is_gone(&def.name));
        Ok(Maps::new(&defs)?)
    }
}

/// A [`Deployment`] on its engines.
pub struct Runner<'a> {
    engines: Engines<'a>,
    server: Server,
    /// The maps in the original's terms, if those differ.
    original: Option<Maps>,
    /// The time of the next packet, in nanoseconds.
    clock: u64,
    packets: u64,
    events: Vec<Vec<u8>>,
}

struct Engines<'a> {
    card: Engine<'a>,
    /// With the maps that live on its side.
    host: Option<(Engine<'a>, BTreeSet<MapId>)>,
}

impl<'a> Runner<'a> {
    /// `engine` has the deployment's program, and its [initial maps](Deployment::initial_maps). A half for the host
    /// runs in the kernel if `engine` does, and otherwise on the interpreter.
    pub fn new(deployment: &'a Deployment, mut engine: Engine<'a>) -> Result<Self, RunError> {
        engine.adapt(&deployment.program, deployment);
        let mut host = None;
        if let Some(half) = &deployment.host_half {
            let maps = engine.world.maps.clone();
            let mut engine = match engine.backend {
                Backend::Kernel(_) => Engine::kernel(half, maps)?,
                _ => Engine::interpreter(half, Room::KERNEL, maps),
            };
            engine.adapt(half, deployment);
            host = Some((engine, half.reachable_maps()));
        }
        Ok(Self {
            clock: engine.world.clock,
            engines: Engines { card: engine, host },
            server: Server::new(deployment.layout.clone()),
            original: (!deployment.layout.is_empty()).then(|| deployment.remaining_maps()).transpose()?,
            packets: 0,
            events: Vec::new(),
        })
    }

    /// Sets the time of the next packet, in nanoseconds. In the kernel, only a ported program is told it.
    pub fn set_clock(&mut self, time: u64) {
        self.clock = time;
    }

    /// Runs one packet. The simulator calls `observer` after each step.
    pub fn run(
        &mut self,
        packet: &[u8],
        observer: Option<super::Observer<'_>>,
    ) -> Result<Outcome<'_>, RunError> {
        self.serve()?;
        let on_card = self.engines.card.run_observed(packet, observer)?;
        let Some((host, _)) = &mut self.engines.host else { return Ok(on_card) };
        if on_card.verdict != Verdict::XdpPass {
            return Ok(Outcome { finished_on: Some(Side::Card), ..on_card });
        }
        // The host's half sees all that the card passes, and takes the prefix off what is handed over.
        let on_host = host.run(on_card.data)?;
        if (on_host.verdict, on_host.data) == (on_card.verdict, on_card.data) {
            return Ok(Outcome { finished_on: Some(Side::Card), ..on_card });
        }
        self.events = [on_card.events, on_host.events].concat();
        let (cost, queue) = (on_card.cost, on_card.queue);
        Ok(Outcome { finished_on: Some(Side::Host), cost, queue, events: &self.events, ..on_host })
    }

    /// How many BPF instructions the interpreter has run on the card's side, and on the host's.
    pub fn instructions(&self) -> [u64; 2] {
        [self.engines.card.instructions, self.engines.host.as_ref().map_or(0, |(host, _)| host.instructions)]
    }

    /// The maps as they are now, in the original's terms.
    pub fn maps(&mut self) -> Result<&Maps, RunError> {
        let Some(original) = &mut self.original else { return self.engines.card.maps() };
        self.server.evict(&mut self.engines).map_err(RunError::PortedMap)?;
        let mut ported = self.engines.both_sides()?;
        self.server.layout().read_maps(&mut ported, original).map_err(RunError::PortedMap)?;
        Ok(original)
    }

    /// Does the host's work before a packet.
    fn serve(&mut self) -> Result<(), RunError> {
        self.engines.card.world.clock = self.clock;
        if let Some((host, _)) = &mut self.engines.host {
            host.world.clock = self.clock;
        }
        self.server.tick(&mut self.engines, Clocks::all(self.clock)).map_err(RunError::PortedMap)?;
        let period = self.server.headroom().map(|headroom| u64::from(headroom / INSERTIONS_A_PACKET).max(1));
        if period.is_some_and(|period| self.packets.is_multiple_of(period)) {
            self.server.evict(&mut self.engines).map_err(RunError::PortedMap)?;
        }
        self.clock = self.clock.saturating_add(NANOSECONDS_A_PACKET);
        self.packets += 1;
        Ok(())
    }
}

impl<'a> Engines<'a> {
    fn holder(&mut self, name: &str) -> &mut Engine<'a> {
        let map = self.card.world.maps.find(name);
        match &mut self.host {
            Some((host, maps)) if map.is_some_and(|map| maps.contains(&map)) => host,
            _ => &mut self.card,
        }
    }

    /// Each map from the side that it lives on.
    fn both_sides(&mut self) -> Result<Maps, RunError> {
        let mut all = self.card.maps()?.clone();
        let Some((host, maps)) = &mut self.host else { return Ok(all) };
        let on_host = host.maps()?;
        for &map in maps.iter().filter(|&&map| on_host.def(map).kind.holds_bytes()) {
            all.clear(map);
            for (key, value) in on_host.entries(map) {
                all.update(map, &key, value, 0).map_err(|errno| RunError::PortedMap(errno.into()))?;
            }
        }
        Ok(all)
    }
}

impl Store for Engines<'_> {
    fn lookup(&mut self, name: &str, key: &[u8]) -> Result<Option<Vec<u8>>, StoreError> {
        let engine = self.holder(name);
        match engine.kernel_map(name) {
            Some(map) => Ok(map.get(key)?),
            None => Store::lookup(&mut engine.world, name, key),
        }
    }

    fn update(&mut self, name: &str, key: &[u8], value: &[u8]) -> Result<(), StoreError> {
        let engine = self.holder(name);
        match engine.kernel_map(name) {
            Some(map) => Ok(map.set(key, value)?),
            None => Store::update(&mut engine.world, name, key, value),
        }
    }

    fn delete(&mut self, name: &str, key: &[u8]) -> Result<(), StoreError> {
        let engine = self.holder(name);
        match engine.kernel_map(name) {
            Some(map) => Ok(map.remove(key)?),
            None => Store::delete(&mut engine.world, name, key),
        }
    }

    fn keys(&mut self, name: &str) -> Result<Vec<Vec<u8>>, StoreError> {
        let engine = self.holder(name);
        match engine.kernel_map(name) {
            Some(map) => Ok(map.entries()?.into_iter().map(|entry| entry.key).collect()),
            None => Store::keys(&mut engine.world, name),
        }
    }
}
