//! One packet's path through an image: branches with their defer slots, commands, and swaps.

use xdpfit_world::Verdict;

use super::bits::{Bits, Flags};
use super::firmware::Firmware;
use super::machine::Shared;
use super::memory::Access;
use super::{Cost, Outcome, Problem, Step};
use crate::hazard::{Code, Landing, Word};
use crate::insn::Request;
use crate::profile::Helper;
use crate::{Address, Command, Completion, Csr, Form, Hazard, StateTest, Trust, Wake};

/// Far more than a verified program needs for a packet, and a fraction of a second.
const INSTRUCTION_LIMIT: u64 = 20_000_000;

/// Where and why a run ended early.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Stop {
    pub(super) word: usize,
    pub(super) problem: Problem,
    pub(super) cost: Cost,
}

/// What happens once an instruction's defer slots have run.
#[derive(Clone, Copy)]
enum Sequel {
    FallThrough,
    Branch(Address),
    /// The context swaps out until the signals are raised.
    Swap {
        signals: u16,
        resume: Option<Address>,
    },
}

enum Next {
    Word(usize),
    Exit(Verdict),
}

pub(super) struct Run<'a, Observer> {
    code: &'a Code,
    trust: Trust,
    firmware: Firmware<'a>,
    observer: Observer,
    cost: Cost,
    /// The word at which a problem is reported.
    blamed: usize,
    /// Commands that the program has yet to wait for, with their signals.
    in_flight: Vec<(u8, Access)>,
    /// A write that is waited for sends its data only after its defer slots.
    due_write: Option<Access>,
}

impl<'a, Observer: FnMut(&Step)> Run<'a, Observer> {
    pub(super) fn new(code: &'a Code, trust: Trust, firmware: Firmware<'a>, observer: Observer) -> Self {
        let (cost, in_flight) = Default::default();
        Run { code, trust, firmware, observer, cost, blamed: 0, in_flight, due_write: None }
    }

    pub(super) fn complete(mut self) -> Result<Outcome, Stop> {
        match self.firmware.enter(self.trust).and_then(|()| self.until_exit()) {
            Ok(verdict) => Ok(Outcome { verdict, cost: self.cost }),
            Err(problem) => Err(Stop { word: self.blamed, problem, cost: self.cost }),
        }
    }

    fn until_exit(&mut self) -> Result<Verdict, Problem> {
        let (words, mut position) = (&self.code.words[..], 0);
        loop {
            let word = words.get(position).ok_or(Hazard::RunsOffTheEnd)?;
            if !word.controls {
                self.compute(position, word)?;
                position += 1;
                continue;
            }
            let sequel = self.control(position, word)?;
            match self.follow(position, word, sequel)? {
                Next::Word(next) => position = next,
                Next::Exit(verdict) => return Ok(verdict),
            }
        }
    }

    #[inline]
    fn account(&mut self, position: usize, word: &Word, helper: Option<Helper>, cost: Cost) {
        self.cost += cost;
        let insn = word.insn;
        (self.observer)(&Step {
            word: position,
            insn,
            helper,
            cost,
            machine: self.firmware.machine,
            on_entry: None,
        });
    }

    #[inline]
    fn post_modify(&mut self, word: &Word) {
        for &reg in &word.post_modified {
            self.firmware.machine.post_modify(reg);
        }
    }

    #[inline(always)]
    fn compute(&mut self, position: usize, word: &Word) -> Result<(), Problem> {
        self.blamed = position;
        self.firmware.machine.pipeline.issue(word)?;
        self.firmware.machine.compute(word, self.trust)?;
        if let Form::CsrRead { csr: Csr::PSEUDO_RANDOM } = word.insn.as_form() {
            self.firmware.draw_random_number()?;
        }
        self.post_modify(word);
        self.account(position, word, None, Cost { instructions: 1, cycles: 1, ..Cost::default() });
        Ok(())
    }

    /// Issues a branch, a command or `ctx_arb`.
    fn control(&mut self, position: usize, word: &Word) -> Result<Sequel, Problem> {
        self.blamed = position;
        // Every loop has a branch, so this is the only place that needs the test.
        if self.cost.instructions > INSTRUCTION_LIMIT {
            return Err(Problem::Runaway(INSTRUCTION_LIMIT));
        }
        self.firmware.machine.pipeline.issue(word)?;
        let sequel = match *word.insn.as_form() {
            Form::Command(command) => self.send(command)?,
            Form::ContextSwap { wake: Wake::All(signals), resume, .. } => Sequel::Swap { signals, resume },
            Form::ContextSwap { wake: Wake::Voluntary, resume, .. } => Sequel::Swap { signals: 0, resume },
            Form::ContextSwap { .. } => return Err(Problem::NotModelled("this form of ctx_arb")),
            ref form => self.decide(form)?,
        };
        self.post_modify(word);
        Ok(sequel)
    }

    /// Runs the defer slots of the instruction just issued, and then what it decided.
    fn follow(&mut self, position: usize, word: &Word, sequel: Sequel) -> Result<Next, Problem> {
        let lost_cycles = if let Sequel::FallThrough = sequel { 0 } else { word.lost_cycles };
        let cost = Cost {
            instructions: 1,
            cycles: 1 + u64::from(lost_cycles),
            commands: matches!(word.insn.as_form(), Form::Command(_)).into(),
            waits: matches!(sequel, Sequel::Swap { signals: 1.., .. }).into(),
            helper_calls: 0,
        };
        self.account(position, word, None, cost);
        let after_slots = position + 1 + usize::from(word.defer);
        for slot in position + 1..after_slots {
            self.compute(slot, &self.code.words[slot])?;
        }
        self.blamed = position;

        let Firmware { machine, memory, world, profile, .. } = &mut self.firmware;
        let target = match sequel {
            Sequel::FallThrough => None,
            Sequel::Branch(target) => {
                machine.pipeline.transfer(lost_cycles);
                Some(target)
            }
            Sequel::Swap { signals, resume } => {
                if let Some(write) = self.due_write.take() {
                    memory.perform(write, machine, world, profile)?;
                }
                match signals {
                    0 => machine.pipeline.transfer(lost_cycles),
                    _ => machine.pipeline.sleep(signals)?,
                }
                machine.shared = Shared::JUNK;
                self.in_flight.retain(|(signal, _)| signals >> signal & 1 == 0);
                resume
            }
        };
        target.map_or(Ok(Next::Word(after_slots)), |target| self.land(position, target))
    }

    fn land(&mut self, branch: usize, mut target: Address) -> Result<Next, Problem> {
        loop {
            match self.code.landing(target)? {
                Landing::Word(word) => return Ok(Next::Word(word)),
                Landing::Done => return self.firmware.exit().map(Next::Exit),
                Landing::Helper(helper) => {
                    target = self.firmware.call(helper)?;
                    self.account(
                        branch,
                        &self.code.words[branch],
                        Some(helper),
                        Cost { helper_calls: 1, ..Cost::default() },
                    );
                }
            }
        }
    }

    fn decide(&mut self, form: &Form) -> Result<Sequel, Problem> {
        let machine = &mut *self.firmware.machine;
        let (taken, target) = match *form {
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
        if waits && !matches!(access.request, Request::Read { .. }) {
            self.due_write = Some(access);
        } else {
            memory.perform(access, machine, world, profile)?;
        }
        Ok(match command.completion {
            Completion::Wait { signal, .. } => Sequel::Swap { signals: 1 << signal, resume: None },
            Completion::Signal(signal) => {
                self.in_flight.push((signal, access));
                Sequel::FallThrough
            }
            Completion::Unsignalled => Sequel::FallThrough,
        })
    }
}
