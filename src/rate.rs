//! How many packets a second a program can carry, for given traffic and at worst.
//!
//! ```
//! use xdpfit::{ObjectFile, Profile, rate::Code};
//!
//! let (object, profile) = (ObjectFile::built_in("filter").unwrap(), Profile::default());
//! let code = Code::of_driver(object.program()?, &profile).unwrap();
//! let worst = code.worst().unwrap();
//! let rate = profile.rate.rate(worst, 60);
//! println!("{} cycles, {:.0} packets a second, limited by the {}", worst.cycles, rate.packets_per_second, rate.limit);
//! # Ok::<(), xdpfit::ReadError>(())
//! ```

mod image;
mod taint;
mod worst_packet;

use std::collections::BTreeMap;
use std::sync::OnceLock;

use xdpfit_bpf::{Helper, Insn, Slot};
use xdpfit_driver_model::{DriverCycles, assess};
use xdpfit_nfp::rate::Work;
use xdpfit_nfp::{Simulator, Trust};
use xdpfit_nfp_jit::{Compiled, compile};
use xdpfit_verifier_sim::{Paths, Step, verify};
use xdpfit_world::{Maps, World};

use self::image::ImageGraph;
use crate::run::RunError;
use crate::{Profile, Program};

/// The microcode of a program, as the stock driver or xdpfit's compiler makes it.
pub struct Code<'a> {
    program: &'a Program,
    profile: &'a Profile,
    words: u32,
    maker: Maker,
    paths: OnceLock<Option<Paths>>,
}

enum Maker {
    Driver(DriverCycles),
    Jit(Compiled),
}

/// An instruction's share of a path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Share {
    /// How often it runs.
    pub executions: u64,
    /// Its cycles in all.
    pub cycles: u64,
}

/// The figures of [`Work`], each of which may be greatest on a different path.
const FIGURES: [fn(&mut Work) -> &mut u64; 4] = [
    |work| &mut work.cycles,
    |work| &mut work.helper_calls,
    |work| &mut work.map_reads,
    |work| &mut work.atomic_adds,
];

impl<'a> Code<'a> {
    /// What the driver of Linux 6.12 makes of `program`, unless something other than its length stops it.
    pub fn of_driver(program: &'a Program, profile: &'a Profile) -> Option<Self> {
        let words = assess(program, profile).image_size()?.words;
        let maker = Maker::Driver(DriverCycles::new(program, profile)?);
        Some(Self { program, profile, words, maker, paths: OnceLock::new() })
    }

    /// What xdpfit's compiler makes of `program`, if it compiles.
    pub fn of_jit(program: &'a Program, profile: &'a Profile) -> Option<Self> {
        Self::of_jit_with(program, profile, &Default::default())
    }

    pub(crate) fn of_jit_with(
        program: &'a Program,
        profile: &'a Profile,
        options: &crate::jit::Options,
    ) -> Option<Self> {
        let facts = verify(program, &Default::default()).ok()?;
        let compiled = compile(program, &facts, profile, options).ok()?;
        let words = compiled.image.words().len() as u32;
        Some(Self { program, profile, words, maker: Maker::Jit(compiled), paths: OnceLock::new() })
    }

    /// The program that it was made of.
    pub fn program(&self) -> &'a Program {
        self.program
    }

    /// Its length, which may exceed the code store.
    pub fn words(&self) -> u32 {
        self.words
    }

    fn paths(&self) -> Option<&Paths> {
        self.paths.get_or_init(|| Paths::new(self.program)).as_ref()
    }

    /// A bound on each figure that no packet exceeds. There is none if the verifier cannot walk every iteration
    /// of the program's loops.
    pub fn worst(&self) -> Option<Work> {
        self.worst_up_to(u32::MAX)
    }

    /// The same for packets that arrive with at most `length` bytes.
    pub fn worst_up_to(&self, length: u32) -> Option<Work> {
        let (paths, length) = (self.paths()?, length.saturating_add(self.growth()));
        let heaviest = |weight: &dyn Fn(Slot, Option<Slot>) -> u64| {
            paths.heaviest(length, weight).weight_from(Step::FIRST)
        };
        let mut worst = Work::default();
        match &self.maker {
            Maker::Driver(cycles) => {
                for figure in FIGURES {
                    *figure(&mut worst) = heaviest(&|slot, next| *figure(&mut cycles.most(slot, next)))?;
                }
            }
            Maker::Jit(compiled) => {
                let executions = |counted: &[Slot]| heaviest(&|slot, _| u64::from(counted.contains(&slot)));
                let graph = ImageGraph::new(self.program, compiled, self.profile, executions)?;
                for figure in FIGURES {
                    *figure(&mut worst) = graph.bound(|mut work| *figure(&mut work));
                }
            }
        }
        Some(worst)
    }

    /// A length of packet from which on [`Self::worst_up_to`] no longer grows.
    pub fn longest_packet(&self) -> u32 {
        self.paths().map_or(0, Paths::longest_packet)
    }

    /// How many bytes the program can add to a packet.
    fn growth(&self) -> u32 {
        let moves_head = |(_, insn)| insn == Insn::CallHelper { helper: Helper::XDP_ADJUST_HEAD };
        let room = self.profile.room();
        if self.program.code.iter().any(moves_head) {
            room.arrival.saturating_sub(room.min_start) as u32
        } else {
            0
        }
    }

    /// What one execution of an instruction takes at most. The compiler's code is not laid out by instructions,
    /// so there each counts as one.
    fn weight(&self, slot: Slot, next: Option<Slot>) -> u64 {
        match &self.maker {
            Maker::Driver(cycles) => cycles.most(slot, next).cycles,
            Maker::Jit(_) => 1,
        }
    }

    /// The instructions of the path on which the driver's code takes the most cycles.
    pub fn worst_path(&self) -> Option<BTreeMap<Slot, Share>> {
        let paths = self.paths().filter(|_| matches!(self.maker, Maker::Driver(_)))?;
        let heaviest = paths.heaviest(u32::MAX, |slot, next| self.weight(slot, next));
        let mut shares = BTreeMap::<_, Share>::new();
        for step in heaviest.path() {
            let share = shares.entry(paths.slot(step)).or_default();
            share.executions += 1;
            share.cycles += self.weight(paths.slot(step), heaviest.after(step).map(|next| paths.slot(next)));
        }
        Some(shares)
    }

    /// The costliest packet that a short search finds, when the maps have these entries.
    pub fn worst_packet(&self, maps: &Maps) -> Option<Vec<u8>> {
        worst_packet::search(self, self.paths()?, maps)
    }

    /// Prepares to run packets. The maps keep their state from each to the next.
    pub fn meter(&self, maps: Maps) -> Result<Meter<'_>, RunError> {
        let engine = match &self.maker {
            Maker::Driver(cycles) => MeterEngine::Model(self.program, cycles),
            Maker::Jit(compiled) => {
                let simulator =
                    Simulator::new(&compiled.image, self.profile, self.program.kind, Trust::Settled);
                let simulator = simulator.map_err(|violation| RunError::BadImage(violation.to_string()))?;
                MeterEngine::Simulator(Box::new(simulator))
            }
        };
        Ok(Meter { engine, world: World::new(maps, self.profile.room()) })
    }
}

/// Tells what each packet takes of a [`Code`].
pub struct Meter<'a> {
    engine: MeterEngine<'a>,
    world: World,
}

enum MeterEngine<'a> {
    Model(&'a Program, &'a DriverCycles),
    Simulator(Box<Simulator>),
}

impl Meter<'_> {
    /// Runs one packet.
    pub fn run(&mut self, packet: &[u8]) -> Result<Work, RunError> {
        self.world.receive(packet);
        match &mut self.engine {
            MeterEngine::Model(program, cycles) => Ok(cycles.run(program, &mut self.world, |_, _| {})?),
            MeterEngine::Simulator(simulator) => {
                let mut work = Work::default();
                let outcome = simulator.run_observed(&mut self.world, &mut |step| {
                    work += image::memory_work(step.insn.form());
                })?;
                (work.cycles, work.helper_calls) = (outcome.cost.cycles, outcome.cost.helper_calls);
                Ok(work)
            }
        }
    }
}
