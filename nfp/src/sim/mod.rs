//! Runs an image on a packet, and refuses whatever a card might do differently.
//!
//! The image is decoded once. A run follows one context through it, with the hazard rules of the
//! `hazard` module checked at every word and undefined values tracked bit by bit (`bits`). Memory acts
//! at once, which is exact because those rules keep a program from looking before it has waited.

mod bits;
mod compute;
mod fault;
mod firmware;
mod machine;
mod memory;

use std::ops::AddAssign;

pub use bits::Bits;
use bits::Flags;
pub use fault::{Fault, Problem};
use firmware::Firmware;
use machine::Shared;
pub use machine::{Location, Machine};
use memory::{Access, Memory};
use xdpfit_world::{ProgramKind, Verdict, World};

use crate::hazard::{Code, Landing};
use crate::insn::Request;
use crate::profile::Helper;
use crate::{
    Address, Command, Completion, Form, Hazard, Image, Insn, Profile, StateTest, Trust, Violation, Wake, gnu,
};

/// Far more than a verified program needs for a packet, and a fraction of a second.
const INSTRUCTION_LIMIT: u64 = 20_000_000;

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
}

/// A microengine with an image loaded.
///
/// It learns which words of map values are counters as it runs, so use one simulator with one set of maps.
#[derive(Clone, Debug)]
pub struct Simulator {
    image: Image,
    code: Code,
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
        let machine = Machine::new(profile.stack_size);
        Ok(Simulator { image: image.clone(), code, kind, trust, machine, memory: Memory::default() })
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
        self.run_with(world, observer)
    }

    fn run_with(&mut self, world: &mut World, observer: impl FnMut(&Step)) -> Result<Outcome, Fault> {
        let Simulator { image, code, kind, trust, machine, memory } = self;
        let firmware =
            Firmware { profile: &code.profile, machine, memory, arrival: world.packet.bounds(), world };
        let mut run = Run {
            code,
            trust: *trust,
            firmware,
            observer,
            cost: Cost::default(),
            blamed: 0,
            in_flight: Vec::new(),
        };
        match run.until_exit(*kind) {
            Ok(verdict) => Ok(Outcome { verdict, cost: run.cost }),
            Err(problem) => Err(Fault {
                word: run.blamed,
                address: Address(code.profile.start.0.wrapping_add(run.blamed as u16)),
                text: gnu::disassemble(image.words()[run.blamed]),
                problem,
            }),
        }
    }
}

/// What happens once an instruction's defer slots have run.
#[derive(Clone, Copy)]
enum Sequel {
    FallThrough,
    Branch(Address),
    /// The context swaps out until the signals are raised. A write sends its data only now.
    Swap {
        signals: u16,
        write: Option<Access>,
        resume: Option<Address>,
    },
}

struct Run<'a, Observer> {
    code: &'a Code,
    trust: Trust,
    firmware: Firmware<'a>,
    observer: Observer,
    cost: Cost,
    /// The word at which a problem is reported.
    blamed: usize,
    /// Commands that the program has yet to wait for, with their signals.
    in_flight: Vec<(u8, Access)>,
}

impl<Observer: FnMut(&Step)> Run<'_, Observer> {
    fn until_exit(&mut self, kind: ProgramKind) -> Result<Verdict, Problem> {
        self.firmware.enter()?;
        let mut position = 0;
        loop {
            let word = self.code.words.get(position).ok_or(Hazard::RunsOffTheEnd)?;
            if !word.controls {
                self.compute(position)?;
                position += 1;
                continue;
            }
            let Some(target) = self.control(position)? else {
                position += 1 + usize::from(word.insn.form().defer());
                continue;
            };
            // Every loop has a branch, so this is the only place that needs the test.
            if self.cost.instructions > INSTRUCTION_LIMIT {
                return Err(Problem::Runaway(INSTRUCTION_LIMIT));
            }
            let mut landing = self.code.landing(target)?;
            position = loop {
                match landing {
                    Landing::Word(word) => break word,
                    Landing::Done => return self.firmware.exit(kind),
                    Landing::Helper(helper) => {
                        landing = self.code.landing(self.firmware.call(helper)?)?;
                        self.account(position, Some(helper), Cost { helper_calls: 1, ..Cost::default() });
                    }
                }
            };
        }
    }

    #[inline]
    fn account(&mut self, position: usize, helper: Option<Helper>, cost: Cost) {
        self.cost += cost;
        let insn = self.code.words[position].insn;
        (self.observer)(&Step { word: position, insn, helper, cost, machine: self.firmware.machine });
    }

    #[inline]
    fn post_modify(&mut self, position: usize) {
        for &reg in &self.code.words[position].post_modified {
            self.firmware.machine.post_modify(reg);
        }
    }

    #[inline]
    fn compute(&mut self, position: usize) -> Result<(), Problem> {
        let word = &self.code.words[position];
        let Firmware { machine, world, profile, .. } = &mut self.firmware;
        self.blamed = position;
        machine.pipeline.issue(word)?;
        machine.compute(&word.insn, world, profile, self.trust)?;
        self.post_modify(position);
        self.account(position, None, Cost { instructions: 1, cycles: 1, ..Cost::default() });
        Ok(())
    }

    /// Runs a branch, a command or `ctx_arb` with its defer slots, and gives the address that it leads to.
    fn control(&mut self, position: usize) -> Result<Option<Address>, Problem> {
        let word = &self.code.words[position];
        let form = word.insn.form();
        self.blamed = position;
        self.firmware.machine.pipeline.issue(word)?;
        let sequel = match form {
            Form::Command(command) => self.send(command)?,
            Form::ContextSwap { wake: Wake::All(signals), resume, .. } => {
                Sequel::Swap { signals, write: None, resume }
            }
            Form::ContextSwap { wake: Wake::Voluntary, resume, .. } => {
                Sequel::Swap { signals: 0, write: None, resume }
            }
            Form::ContextSwap { .. } => return Err(Problem::NotModelled("this form of ctx_arb")),
            _ => self.decide(form)?,
        };
        self.post_modify(position);

        let lost_cycles = if let Sequel::FallThrough = sequel { 0 } else { form.lost_cycles() };
        let cost = Cost {
            instructions: 1,
            cycles: 1 + u64::from(lost_cycles),
            commands: matches!(form, Form::Command(_)).into(),
            waits: matches!(sequel, Sequel::Swap { signals: 1.., .. }).into(),
            helper_calls: 0,
        };
        self.account(position, None, cost);
        for slot in 1..=usize::from(form.defer()) {
            self.compute(position + slot)?;
        }
        self.blamed = position;

        let Firmware { machine, memory, world, profile, .. } = &mut self.firmware;
        match sequel {
            Sequel::FallThrough => Ok(None),
            Sequel::Branch(target) => {
                machine.pipeline.transfer(lost_cycles);
                Ok(Some(target))
            }
            Sequel::Swap { signals, write, resume } => {
                if let Some(write) = write {
                    memory.perform(write, machine, world, profile)?;
                }
                match signals {
                    0 => machine.pipeline.transfer(lost_cycles),
                    _ => machine.pipeline.sleep(signals)?,
                }
                machine.shared = Shared::JUNK;
                self.in_flight.retain(|(signal, _)| signals >> signal & 1 == 0);
                Ok(resume)
            }
        }
    }

    fn decide(&mut self, form: Form) -> Result<Sequel, Problem> {
        let machine = &mut *self.firmware.machine;
        let (taken, target) = match form {
            Form::Branch { condition, target, .. } => (machine.shared.flags.test(condition), target),
            Form::BranchBit { source, bit, set, target, .. } => {
                (machine.read(source.into())?.defined_under(1 << bit).map(|bit| (bit != 0) == set), target)
            }
            Form::BranchByte { source, byte, value, equal, target, .. } => {
                let tested = machine.read(source.into())?.map(|bits| bits >> (8 * byte) & 0xff);
                ((tested ^ Bits::known(value.into())).is_zero().map(|same| same == equal), target)
            }
            Form::Jump { source, base, .. } => {
                let offset =
                    machine.read(source.into())?.defined().ok_or(Problem::Undefined("the target"))?;
                let target = u16::try_from(offset.wrapping_add(base.0.into())).unwrap_or(u16::MAX);
                (Some(true), Address(target))
            }
            Form::BranchState {
                test: test @ (StateTest::Signal | StateTest::NoSignal),
                selector,
                target,
                ..
            } => {
                let raised = machine.pipeline.signals_in_flight() & 1 << selector;
                machine.pipeline.complete(raised)?;
                self.in_flight.retain(|&(signal, _)| signal != selector);
                (Some((raised != 0) == (test == StateTest::Signal)), target)
            }
            _ => return Err(Problem::NotModelled("branches on the context or on rings")),
        };
        if self.trust == Trust::Settled {
            machine.shared.flags = Flags { carry: machine.shared.flags.carry, ..Flags::JUNK };
        }
        Ok(if taken.ok_or(Problem::Undefined("this branch"))? {
            Sequel::Branch(target)
        } else {
            Sequel::FallThrough
        })
    }

    fn send(&mut self, command: Command) -> Result<Sequel, Problem> {
        let Firmware { machine, memory, world, profile, .. } = &mut self.firmware;
        let access = memory.prepare(command, machine)?;
        machine.pipeline.send(command, Some(access.request))?;
        if self.in_flight.iter().any(|(_, earlier)| earlier.conflicts_with(&access)) {
            return Err(Problem::Unordered);
        }
        let waits = matches!(command.completion, Completion::Wait { .. });
        let write = (waits && !matches!(access.request, Request::Read { .. })).then_some(access);
        if write.is_none() {
            memory.perform(access, machine, world, profile)?;
        }
        Ok(match command.completion {
            Completion::Wait { signal, .. } => Sequel::Swap { signals: 1 << signal, write, resume: None },
            Completion::Signal(signal) => {
                self.in_flight.push((signal, access));
                Sequel::FallThrough
            }
            Completion::Unsignalled => Sequel::FallThrough,
        })
    }
}
