//! Runs an image on a packet, and refuses whatever a card might do differently.
//!
//! The image is decoded once (`wiring`). A run follows one context through it, with the hazard rules of the
//! `hazard` module checked at every word and undefined values tracked bit by bit (`bits`). Memory acts
//! at once, which is exact because those rules keep a program from looking before it has waited.

mod bits;
mod compute;
mod fault;
mod firmware;
mod machine;
mod memory;
mod overread;
mod run;
mod wiring;

use std::ops::AddAssign;

pub use bits::Bits;
pub use fault::{Fault, Problem};
use firmware::Firmware;
pub use machine::{Location, Machine};
use memory::Memory;
use run::{Run, Stop};
use wiring::Wired;
use xdpfit_world::{ProgramKind, Verdict, World};

use crate::hazard::Code;
use crate::profile::Helper;
use crate::{Address, Image, Insn, Profile, Trust, Violation, gnu};

/// What a run has taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    /// Instructions executed.
    pub instructions: u64,
    /// Issue cycles: one for each instruction, and those lost to branches and context swaps. Time
    /// spent waiting for memory or in helpers is not included.
    pub cycles: u64,
    /// Memory commands sent.
    pub commands: u64,
    /// Times that the program slept until memory answered.
    pub waits: u64,
    /// Calls of firmware helpers.
    pub helper_calls: u64,
}

impl AddAssign for Cost {
    fn add_assign(&mut self, other: Cost) {
        self.instructions += other.instructions;
        self.cycles += other.cycles;
        self.commands += other.commands;
        self.waits += other.waits;
        self.helper_calls += other.helper_calls;
    }
}

/// The end of a run. Its other effects are in the [`World`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// The verdict, as [`Verdict::on_card`] gives it.
    pub verdict: Verdict,
    /// What the packet took.
    pub cost: Cost,
}

/// An instruction or a helper that has just run.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Step<'a> {
    /// The position in the image of the instruction, or of the branch that called the helper.
    pub word: usize,
    /// The instruction at that position.
    pub insn: Insn,
    /// The helper, if this step is one.
    pub helper: Option<Helper>,
    /// What this step took. A branch bears its lost cycles and a command its wait, not their defer slots.
    pub cost: Cost,
    /// The state afterwards, which is also the state before the next step.
    pub machine: &'a Machine,
    /// For the first step of a run, the state before it.
    pub on_entry: Option<&'a Machine>,
}

/// A microengine with an image loaded.
///
/// It learns which words of map values are counters as it runs, so use one simulator with one set of maps.
#[derive(Clone, Debug)]
pub struct Simulator {
    image: Image,
    code: Code,
    words: Vec<Wired>,
    kind: ProgramKind,
    trust: Trust,
    machine: Machine,
    memory: Memory,
}

impl Simulator {
    /// Loads `image` at the profile's start address. It must have its error-correcting code and padding,
    /// but may be longer than the code store.
    pub fn new(
        image: &Image,
        profile: &Profile,
        kind: ProgramKind,
        trust: Trust,
    ) -> Result<Simulator, Violation> {
        let code = Code::new(image, profile, trust)?;
        let words = wiring::wire(&code);
        let machine = Machine::new(profile.stack_size);
        Ok(Simulator { image: image.clone(), code, words, kind, trust, machine, memory: Memory::default() })
    }

    /// Runs the program on the world's packet. [`Profile::room`] places packets as the firmware does.
    pub fn run(&mut self, world: &mut World) -> Result<Outcome, Fault> {
        self.run_with(world, |_| {})
    }

    /// The same, calling `observer` after every step.
    pub fn run_observed(
        &mut self,
        world: &mut World,
        observer: &mut dyn FnMut(&Step),
    ) -> Result<Outcome, Fault> {
        let trust = self.trust;
        let mut on_entry = self.parts(world).2.enter(trust).ok().map(|()| self.machine.clone());
        self.run_with(world, |step| observer(&Step { on_entry: on_entry.take().as_ref(), ..*step }))
    }

    fn run_with(&mut self, world: &mut World, mut observer: impl FnMut(&Step)) -> Result<Outcome, Fault> {
        let arrival = world.packet.bounds();
        let result = self.attempt(world, &mut observer).or_else(|stop| {
            // The observer has seen the steps up to the stop, which are the same in every case.
            let mut seen = 0..stop.cost.instructions + stop.cost.helper_calls;
            self.memory.assumed = overread::harmless_case(self, world, arrival, &stop).ok_or(stop)?;
            let result = self.attempt(world, |step: &Step| {
                if seen.next().is_none() {
                    observer(step);
                }
            });
            self.memory.assumed.clear();
            result
        });
        result.map_err(|Stop { word, problem, .. }| Fault {
            word,
            address: Address(self.code.profile.start.0.wrapping_add(word as u16)),
            text: gnu::disassemble(self.image.words()[word]),
            problem,
        })
    }

    fn attempt(&mut self, world: &mut World, observer: impl FnMut(&Step)) -> Result<Outcome, Stop> {
        let trust = self.trust;
        let (code, words, firmware) = self.parts(world);
        Run::new(code, words, trust, firmware, observer).complete()
    }

    fn parts<'a>(&'a mut self, world: &'a mut World) -> (&'a Code, &'a [Wired], Firmware<'a>) {
        let Simulator { code, words, kind, machine, memory, .. } = self;
        let (profile, arrival) = (&code.profile, world.packet.bounds());
        (code, words, Firmware { profile, kind: *kind, machine, memory, arrival, world })
    }
}
