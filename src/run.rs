//! Running a program on packets: as microcode on the simulator, on the interpreter, or in the kernel.
//!
//! ```
//! use xdpfit::run::Engine;
//! use xdpfit::world::{Maps, Verdict};
//!
//! let object = xdpfit::ObjectFile::built_in("filter").unwrap();
//! let program = object.program()?;
//! let mut engine = Engine::compiled(program, &xdpfit::Profile::default(), Maps::new(&program.maps)?)?;
//!
//! let outcome = engine.run(&xdpfit::packet::build("tcp 192.0.2.1:4000 > 192.0.2.2:80")?)?;
//! assert_eq!(outcome.verdict, Verdict::XdpPass);
//! assert!(outcome.cost.unwrap().cycles > 0);
//!
//! // It has been counted as passed, and as web traffic.
//! assert_eq!(engine.maps()?.contents()["filter_counters"].len(), 2);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! An object from `opt --port` or `--split` needs a [`Runner`] around its engine.

mod runner;

use xdpfit_bpf::{Interpreter, Program};
use xdpfit_loader::{LiveMap, TestRun};
use xdpfit_nfp::sim::{self, Cost, Step};
use xdpfit_nfp::{Image, Profile, Simulator, Trust};
use xdpfit_offload::view::StoreError;
use xdpfit_verifier_sim::{Refusal, verify};
use xdpfit_world::{ContentsError, Maps, MapsTooLarge, Room, Verdict, World};

pub use self::runner::{Context, Deployment, Runner, Side};
use crate::ported::RecordSizes;
use crate::{ReadError, opt};

/// What the simulator calls after each step.
pub type Observer<'a> = &'a mut dyn FnMut(&Step);

/// Why a program cannot be run, or did not get to its end.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RunError {
    /// The file does not give the program.
    #[error(transparent)]
    Read(#[from] ReadError),
    /// A setting does not suit it.
    #[error(transparent)]
    Setting(#[from] opt::Error),
    /// Its maps do not fit in memory.
    #[error(transparent)]
    TooLarge(#[from] MapsTooLarge),
    /// The entries do not fit its maps.
    #[error(transparent)]
    Contents(#[from] ContentsError),
    /// An entry cannot be translated to or from a ported map.
    #[error(transparent)]
    PortedMap(StoreError),
    /// The verifier refuses the program.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The compiler does not take it.
    #[error(transparent)]
    NotCompiled(#[from] xdpfit_nfp_jit::Error),
    /// The image breaks a rule of the hardware on some path.
    #[error("the image cannot be loaded: {0}")]
    BadImage(String),
    /// The simulator stopped.
    #[error(transparent)]
    Simulator(#[from] sim::Fault),
    /// The interpreter stopped.
    #[error(transparent)]
    Interpreter(#[from] xdpfit_bpf::Fault),
    /// The kernel did not load or run the program.
    #[error(transparent)]
    Kernel(#[from] xdpfit_loader::Error),
}

/// What became of one packet.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Outcome<'a> {
    /// Where it goes.
    pub verdict: Verdict,
    /// The packet as the program left it.
    pub data: &'a [u8],
    /// What it took, on the simulator.
    pub cost: Option<Cost>,
    /// The receive queue that the program chose.
    pub queue: Option<u32>,
    /// The bytes of each perf event.
    pub events: &'a [Vec<u8>],
    /// Which half gave the verdict, if the program is split.
    pub finished_on: Option<Side>,
}

enum Backend<'a> {
    Simulator(Box<Simulator>),
    Interpreter(&'a Program),
    Kernel(Box<TestRun>),
}

/// A loaded program, whose maps keep their state from packet to packet.
pub struct Engine<'a> {
    backend: Backend<'a>,
    world: World,
    events: Vec<Vec<u8>>,
    /// How many the interpreter has run.
    instructions: u64,
    record_sizes: RecordSizes,
}

impl<'a> Engine<'a> {
    fn new(backend: Backend<'a>, maps: Maps, room: Room) -> Self {
        Self {
            backend,
            world: World::new(maps, room),
            events: Vec::new(),
            instructions: 0,
            record_sizes: RecordSizes::default(),
        }
    }

    /// Verifies and compiles `program`, and simulates the image on a card with this `profile`.
    pub fn compiled(program: &Program, profile: &Profile, maps: Maps) -> Result<Self, RunError> {
        let facts = verify(program, &Default::default())?;
        let compiled = xdpfit_nfp_jit::compile(program, &facts, profile, &Default::default())?;
        Self::simulator(program, &compiled.image, profile, Trust::Settled, maps)
    }

    /// Simulates an `image` that was made for `program`. The driver's images need [`Trust::Inferred`].
    pub fn simulator(
        program: &Program,
        image: &Image,
        profile: &Profile,
        trust: Trust,
        maps: Maps,
    ) -> Result<Self, RunError> {
        let simulator = Simulator::new(image, profile, program.kind, trust);
        let simulator = simulator.map_err(|violation| RunError::BadImage(violation.to_string()))?;
        Ok(Self::new(Backend::Simulator(simulator.into()), maps, profile.room()))
    }

    /// Interprets the bytecode, unverified. Packets have this much `room` to grow.
    pub fn interpreter(program: &'a Program, room: Room, maps: Maps) -> Self {
        Self::new(Backend::Interpreter(program), maps, room)
    }

    /// Loads the bytecode into the running kernel, which takes root. It is attached to nothing.
    pub fn kernel(program: &Program, maps: Maps) -> Result<Self, RunError> {
        let mut kernel = TestRun::load(program)?;
        kernel.write_maps(&maps)?;
        Ok(Self::new(Backend::Kernel(kernel.into()), maps, Room::KERNEL))
    }

    /// Runs one packet.
    pub fn run(&mut self, packet: &[u8]) -> Result<Outcome<'_>, RunError> {
        self.run_observed(packet, None)
    }

    /// As [`Self::run`]. The simulator calls `observer` after each step.
    pub fn run_observed(
        &mut self,
        packet: &[u8],
        observer: Option<Observer<'_>>,
    ) -> Result<Outcome<'_>, RunError> {
        let Self { backend, world, events, instructions, record_sizes } = self;
        world.receive(packet);
        events.clear();
        let (verdict, cost) = match backend {
            Backend::Simulator(simulator) => {
                let outcome = match observer {
                    Some(observer) => simulator.run_observed(world, observer)?,
                    None => simulator.run(world)?,
                };
                (outcome.verdict, Some(outcome.cost))
            }
            Backend::Interpreter(program) => (interpret(program, world, instructions)?, None),
            Backend::Kernel(kernel) => {
                let outcome = kernel.run(packet)?;
                world.receive(&outcome.packet);
                for (map, mut record) in outcome.events {
                    record_sizes.remove_padding(map, &mut record);
                    events.push(record);
                }
                (outcome.verdict, None)
            }
        };
        events.extend(world.events.iter().map(|event| [&*event.data, &event.packet].concat()));
        Ok(Outcome {
            verdict,
            data: world.packet.bytes(),
            cost,
            queue: world.queue,
            events,
            finished_on: None,
        })
    }

    /// The maps as they are now.
    pub fn maps(&mut self) -> Result<&Maps, RunError> {
        if let Backend::Kernel(kernel) = &self.backend {
            kernel.read_maps(&mut self.world.maps)?;
        }
        Ok(&self.world.maps)
    }

    /// Readies it for `program`, which is all or half of `deployment`.
    fn adapt(&mut self, program: &Program, deployment: &Deployment) {
        let Context { interface, queue, cpu } = deployment.context;
        (self.world.ifindex, self.world.rx_queue, self.world.cpu) = (interface, queue, cpu);
        if let Backend::Kernel(_) = self.backend {
            self.record_sizes = RecordSizes::of(program, &deployment.layout);
        }
    }

    fn kernel_map(&self, name: &str) -> Option<LiveMap<'_>> {
        match &self.backend {
            Backend::Kernel(kernel) => kernel.map(name),
            _ => None,
        }
    }
}

/// Runs `program` to its end, and adds its steps to `instructions`.
fn interpret(program: &Program, world: &mut World, instructions: &mut u64) -> Result<Verdict, RunError> {
    let mut interpreter = Interpreter::new(program, world);
    loop {
        *instructions += 1;
        if let Some(result) = interpreter.step()? {
            return Ok(Verdict::new(program.kind, result as u32));
        }
    }
}
