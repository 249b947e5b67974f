//! Replaying a capture on one of the three engines, a packet at a time.

pub(crate) mod capture;

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use xdpfit_bpf::{Program, interpret};
use xdpfit_loader::TestRun;
use xdpfit_nfp::sim::{Cost, Problem, Step};
use xdpfit_nfp::{Image, Profile, Simulator, Trust};
use xdpfit_world::{Contents, Maps, Room, Verdict, World};

use self::capture::Capture;
use crate::cli::common::input;
use crate::cli::common::status::Failure;

/// The program's maps, with the entries of the file at `entries`, if one is given.
pub(crate) fn initial_maps(program: &Program, entries: Option<&Path>) -> Result<Maps> {
    let mut maps = Maps::new(&program.maps)?;
    if let Some(path) = entries {
        let shape = r#"expected {"map name": [{"key": "HEX", "value": "HEX"}]}"#;
        let contents = serde_json::from_str::<Contents>(&input::read_text(path)?).context(shape);
        contents
            .and_then(|contents| Ok(maps.fill(&contents)?))
            .with_context(|| path.display().to_string())?;
    }
    Ok(maps)
}

/// What became of one packet.
#[derive(Clone, Copy)]
pub(crate) struct Fate<'a> {
    pub(crate) verdict: Verdict,
    pub(crate) data: &'a [u8],
    /// What it took on the simulator.
    pub(crate) cost: Option<Cost>,
    /// The receive queue that the program chose.
    pub(crate) queue: Option<u32>,
    /// The bytes of each perf event.
    pub(crate) events: &'a [Vec<u8>],
}

enum Backend<'a> {
    Simulator(Box<Simulator>),
    Interpreter(&'a Program),
    Kernel(Box<TestRun>),
}

/// A loaded program, whose maps keep their state from packet to packet.
pub(crate) struct Engine<'a> {
    backend: Backend<'a>,
    world: World,
    events: Vec<Vec<u8>>,
}

impl<'a> Engine<'a> {
    fn new(backend: Backend<'a>, maps: Maps, room: Room) -> Self {
        Self { backend, world: World::new(maps, room), events: Vec::new() }
    }

    pub(crate) fn simulator(
        program: &Program,
        image: &Image,
        profile: &Profile,
        trust: Trust,
        maps: Maps,
    ) -> Result<Self> {
        let simulator = Simulator::new(image, profile, program.kind, trust);
        let simulator =
            simulator.map_err(|violation| Failure(format!("the image cannot be loaded: {violation}")))?;
        Ok(Self::new(Backend::Simulator(simulator.into()), maps, profile.room()))
    }

    pub(crate) fn interpreter(program: &'a Program, room: Room, maps: Maps) -> Self {
        Self::new(Backend::Interpreter(program), maps, room)
    }

    pub(crate) fn kernel(program: &Program, maps: Maps) -> Result<Self> {
        let mut kernel = TestRun::load(program)?;
        kernel.write_maps(&maps)?;
        Ok(Self::new(Backend::Kernel(kernel.into()), maps, Room::KERNEL))
    }

    /// Runs one packet. The simulator calls `observer` after each step.
    pub(crate) fn run(&mut self, packet: &[u8], observer: Option<&mut dyn FnMut(&Step)>) -> Result<Fate<'_>> {
        let Self { backend, world, events } = self;
        world.receive(packet);
        events.clear();
        let (verdict, cost) = match backend {
            Backend::Simulator(simulator) => {
                let outcome = match observer {
                    Some(observer) => simulator.run_observed(world, observer),
                    None => simulator.run(world),
                };
                let outcome = outcome.map_err(|fault| match fault.problem {
                    Problem::PacketTooLong(_) => {
                        anyhow!("{}; capture with GRO and TSO off, or use `--engine bpf`", fault.problem)
                    }
                    _ => Failure(fault.to_string()).into(),
                })?;
                (outcome.verdict, Some(outcome.cost))
            }
            Backend::Interpreter(program) => match interpret(program, world) {
                Ok(verdict) => (verdict, None),
                Err(fault) if fault.kind.is_unsupported() => {
                    bail!(Failure(format!("{fault}; `xdpfit run --engine kernel` can run it")))
                }
                Err(fault) => bail!(Failure(fault.to_string())),
            },
            Backend::Kernel(kernel) => {
                let outcome = kernel.run(packet)?;
                world.receive(&outcome.packet);
                events.extend(outcome.events.into_iter().map(|(_, record)| record));
                (outcome.verdict, None)
            }
        };
        events.extend(world.events.iter().map(|event| [&*event.data, &event.packet].concat()));
        Ok(Fate { verdict, data: world.packet.bytes(), cost, queue: world.queue, events })
    }

    /// The maps as they are now.
    pub(crate) fn maps(&mut self) -> Result<&Maps> {
        if let Backend::Kernel(kernel) = &self.backend {
            kernel.read_maps(&mut self.world.maps)?;
        }
        Ok(&self.world.maps)
    }
}

/// Checks that `image` does to a capture and the maps what the interpreter makes of `program`, and
/// returns the number of packets. A difference is a [`Failure`].
pub(crate) fn validate(
    program: &Program,
    image: &Image,
    profile: &Profile,
    pcap: &Path,
    entries: Option<&Path>,
) -> Result<u64> {
    let maps = initial_maps(program, entries)?;
    let mut capture = Capture::open(pcap)?;
    let mut compiled = Engine::simulator(program, image, profile, Trust::Settled, maps.clone())?;
    let mut reference = Engine::interpreter(program, profile.room(), maps);
    let mut count = 0;
    while let Some(packet) = capture.next_packet()? {
        count = packet.number;
        let mut compare = || {
            let (found, expected) = (compiled.run(packet.data, None)?, reference.run(packet.data, None)?);
            difference(found, expected).map_or(anyhow::Ok(()), |difference| bail!(Failure(difference)))
        };
        compare().with_context(|| format!("{}: packet {count}", pcap.display()))?;
    }
    ensure!(count > 0, "{}: there are no packets to compare on", pcap.display());
    let (found, expected) = (compiled.maps()?, reference.maps()?);
    if let Some((_, def)) = found.defs().find(|&(map, _)| found.entries(map) != expected.entries(map)) {
        bail!(Failure(format!(
            "the image and the interpreter leave different entries in map `{}`",
            def.name
        )));
    }
    Ok(count)
}

fn difference(image: Fate<'_>, interpreter: Fate<'_>) -> Option<String> {
    let first_byte = image.data.iter().zip(interpreter.data).position(|(one, other)| one != other);
    let describe: &dyn Fn(Fate<'_>) -> String = match first_byte {
        _ if image.verdict != interpreter.verdict.on_card() => &|fate| fate.verdict.to_string(),
        _ if image.data.len() != interpreter.data.len() => &|fate| format!("{} bytes", fate.data.len()),
        Some(at) => &move |fate| format!("{:#04x} in byte {at}", fate.data[at]),
        _ if image.events != interpreter.events => &|fate| {
            format!("the events [{}]", fate.events.iter().map(hex::encode).collect::<Vec<_>>().join(", "))
        },
        // A card has eight bits for the queue, and falls back on its own choice for any larger.
        _ if image.queue != interpreter.queue && interpreter.queue.is_none_or(|queue| queue < 256) => {
            &|fate| fate.queue.map_or("no queue".to_owned(), |queue| format!("queue {queue}"))
        }
        _ => return None,
    };
    Some(format!("the image gives {}, but the interpreter {}", describe(image), describe(interpreter)))
}
