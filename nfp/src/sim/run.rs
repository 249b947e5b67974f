//! One packet's path through an image: branches with their defer slots, commands, and swaps.

use xdpfit_world::Verdict;

use super::bits::Bits;
use super::firmware::Firmware;
use super::machine::{Cell, Shared};
use super::memory::Access;
use super::wiring::{Detour, Wired};
use super::{Cost, Outcome, Problem, Step};
use crate::hazard::{Code, Landing};
use crate::insn::Request;
use crate::profile::Helper;
use crate::{Address, Command, Completion, Form, Hazard, StateTest, Trust, Wake};

/// Far more than a verified program needs for a packet, and a fraction of a second.
const INSTRUCTION_LIMIT: u64 = 20_000_000;

const ONE_CYCLE: Cost = Cost { instructions: 1, cycles: 1, commands: 0, waits: 0, helper_calls: 0 };

/// Where and why a run ended early.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Stop {
    pub(super) word: usize,
    pub(super) problem: Problem,
    pub(super) cost: Cost,
}

enum Next {
    Word(usize),
    Exit(Verdict),
}

pub(super) struct Run<'a, Observer> {
    code: &'a Code,
    words: &'a [Wired],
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
    pub(super) fn new(
        code: &'a Code,
        words: &'a [Wired],
        trust: Trust,
        firmware: Firmware<'a>,
        observer: Observer,
    ) -> Self {
        let (cost, in_flight) = Default::default();
        Run { code, words, trust, firmware, observer, cost, blamed: 0, in_flight, due_write: None }
    }

    pub(super) fn complete(mut self) -> Result<Outcome, Stop> {
        match self.firmware.enter(self.trust).and_then(|()| self.until_exit()) {
            Ok(verdict) => Ok(Outcome { verdict, cost: self.cost }),
            Err(problem) => Err(Stop { word: self.blamed, problem, cost: self.cost }),
        }
    }

    fn until_exit(&mut self) -> Result<Verdict, Problem> {
        let mut position = 0;
        loop {
            let mut word = self.words.get(position).ok_or(Hazard::RunsOffTheEnd)?;
            if word.straight > 0 {
                self.compute_all(position, word.straight)?;
                position += word.straight;
                word = self.words.get(position).ok_or(Hazard::RunsOffTheEnd)?;
            }
            let operands = self.issue(position, word)?;
            // Every loop has a branch, so this is the only place that needs the test.
            if self.cost.instructions > INSTRUCTION_LIMIT {
                return Err(Problem::Runaway(INSTRUCTION_LIMIT));
            }
            let target = match *word.word.insn.as_form() {
                Form::Command(command) => self.send(position, word, command, operands).map(|()| None)?,
                Form::ContextSwap { wake, resume, .. } => {
                    self.arbitrate(position, word, wake).map(|()| resume)?
                }
                ref form => self.branch(position, word, form, operands[1])?,
            };
            position = match (target, word.target) {
                (None, _) => position + 1 + usize::from(word.defer),
                (Some(_), Some(word)) => word,
                (Some(target), None) => match self.land(position, target)? {
                    Next::Word(word) => word,
                    Next::Exit(verdict) => return Ok(verdict),
                },
            };
        }
    }

    #[inline]
    fn account(&mut self, position: usize, word: &Wired, helper: Option<Helper>, cost: Cost) {
        self.cost += cost;
        let insn = word.word.insn;
        (self.observer)(&Step {
            word: position,
            insn,
            helper,
            cost,
            machine: self.firmware.machine,
            on_entry: None,
        });
    }

    /// Spends a cycle on `word`, and reads its operands.
    #[inline(always)]
    fn issue(&mut self, position: usize, word: &Wired) -> Result<[Bits; 2], Problem> {
        self.blamed = position;
        let machine = &mut *self.firmware.machine;
        machine.pipeline.issue(&word.word)?;
        if let Some(detour) = &word.detour {
            for (fetch, cell) in detour.fetches.into_iter().zip(Cell::FETCHED) {
                if let Some(reg) = fetch {
                    *machine.cell(cell) = machine.fetch(reg)?;
                }
            }
        }
        Ok(word.sources.map(|source| *machine.cell(source)))
    }

    fn finish_detour(&mut self, detour: &Detour) -> Result<(), Problem> {
        let machine = &mut *self.firmware.machine;
        if let Some(reg) = detour.store {
            let result = *machine.cell(Cell::RESULT);
            machine.store(reg, result)?;
        }
        detour.post_modified.iter().for_each(|&reg| machine.post_modify(reg));
        if detour.is_random { self.firmware.draw_random_number() } else { Ok(()) }
    }

    /// Runs `count` words from `start`, none of which is a branch or a command.
    #[inline(never)]
    fn compute_all(&mut self, start: usize, count: usize) -> Result<(), Problem> {
        for (position, word) in (start..).zip(&self.words[start..start + count]) {
            let operands = self.issue(position, word)?;
            self.firmware.machine.compute(word, operands, self.trust)?;
            if let Some(detour) = &word.detour {
                self.finish_detour(detour)?;
            }
            self.account(position, word, None, ONE_CYCLE);
        }
        Ok(())
    }

    /// Ends a branch, a command or `ctx_arb`, and runs its defer slots.
    #[inline(always)]
    fn retire(&mut self, position: usize, word: &Wired, cost: Cost) -> Result<(), Problem> {
        if let Some(detour) = &word.detour {
            self.finish_detour(detour)?;
        }
        self.account(position, word, None, cost);
        if word.defer > 0 {
            self.compute_all(position + 1, word.defer.into())?;
            self.blamed = position;
        }
        Ok(())
    }

    /// Returns the target if the branch is taken.
    #[inline(always)]
    fn branch(
        &mut self,
        position: usize,
        word: &Wired,
        form: &Form,
        source: Bits,
    ) -> Result<Option<Address>, Problem> {
        let target = self.decide(form, source)?;
        let lost_cycles = if target.is_some() { word.lost_cycles } else { 0 };
        self.retire(position, word, Cost { cycles: 1 + u64::from(lost_cycles), ..ONE_CYCLE })?;
        if target.is_some() {
            self.firmware.machine.pipeline.transfer(lost_cycles);
        }
        Ok(target)
    }

    fn arbitrate(&mut self, position: usize, word: &Wired, wake: Wake) -> Result<(), Problem> {
        match wake {
            Wake::All(signals) => self.swap(position, word, signals, ONE_CYCLE),
            Wake::Voluntary => self.swap(position, word, 0, ONE_CYCLE),
            _ => Err(Problem::NotModelled("this form of ctx_arb")),
        }
    }

    /// Retires `word`, and swaps the context out until `signals` are raised.
    fn swap(&mut self, position: usize, word: &Wired, signals: u16, cost: Cost) -> Result<(), Problem> {
        let cycles = 1 + u64::from(word.lost_cycles);
        self.retire(position, word, Cost { cycles, waits: (signals != 0).into(), ..cost })?;
        let Firmware { machine, memory, world, profile, .. } = &mut self.firmware;
        if let Some(write) = self.due_write.take() {
            memory.perform(write, machine, world, profile)?;
        }
        match signals {
            0 => machine.pipeline.transfer(word.lost_cycles),
            _ => machine.pipeline.sleep(signals)?,
        }
        machine.shared = Shared::JUNK;
        self.in_flight.retain(|(signal, _)| signals >> signal & 1 == 0);
        Ok(())
    }

    #[inline(never)]
    fn land(&mut self, branch: usize, mut target: Address) -> Result<Next, Problem> {
        loop {
            match self.code.landing(target)? {
                Landing::Word(word) => return Ok(Next::Word(word)),
                Landing::Done => return self.firmware.exit().map(Next::Exit),
                Landing::Helper(helper) => {
                    target = self.firmware.call(helper)?;
                    self.account(
                        branch,
                        &self.words[branch],
                        Some(helper),
                        Cost { helper_calls: 1, ..Cost::default() },
                    );
                }
            }
        }
    }

    #[inline(always)]
    fn decide(&mut self, form: &Form, source: Bits) -> Result<Option<Address>, Problem> {
        let machine = &mut *self.firmware.machine;
        let (taken, target) = match *form {
            Form::Branch { condition, target, .. } => (machine.shared.flags.test(condition), target),
            Form::BranchBit { bit, set, target, .. } => {
                (source.defined_under(1 << bit).map(|bit| (bit != 0) == set), target)
            }
            Form::BranchByte { byte, value, equal, target, .. } => {
                let tested = source.map(|bits| bits >> (8 * byte) & 0xff);
                ((tested ^ Bits::known(value.into())).is_zero().map(|same| same == equal), target)
            }
            Form::Jump { base, .. } => {
                let offset = source.defined().ok_or(Problem::Undefined("the target"))?;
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
            machine.shared.flags = machine.shared.flags.only_carry();
        }
        Ok(taken.ok_or(Problem::Undefined("this branch"))?.then_some(target))
    }

    #[inline(never)]
    fn send(
        &mut self,
        position: usize,
        word: &Wired,
        command: Command,
        operands: [Bits; 2],
    ) -> Result<(), Problem> {
        let Firmware { machine, memory, world, profile, .. } = &mut self.firmware;
        let access = memory.prepare(command, operands, machine)?;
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
        let cost = Cost { commands: 1, ..ONE_CYCLE };
        match command.completion {
            Completion::Wait { signal, .. } => return self.swap(position, word, 1 << signal, cost),
            Completion::Signal(signal) => self.in_flight.push((signal, access)),
            Completion::Unsignalled => {}
        }
        self.retire(position, word, cost)
    }
}
