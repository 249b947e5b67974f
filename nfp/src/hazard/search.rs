//! Finds the hazards on every path, by running the pipeline over the control flow to a fixed point.

use std::collections::{BTreeMap, BTreeSet};

use super::{Code, Hazard, Landing, Pipeline, Trust, Violation};
use crate::insn::Request;
use crate::{
    Address, Command, Completion, Condition, Form, Image, Insn, Profile, StateTest, Wake, count_override,
};

/// Every hazard in an image, in the order of its words and at most one for each.
///
/// Both ways of each branch count as possible. The target of `rtn`, `jump` or a helper's return is in
/// a register, so code that no branch names is checked as if entered with everything settled.
pub fn check(image: &Image, profile: &Profile, trust: Trust) -> Vec<Violation> {
    let code = match Code::new(image, profile, trust) {
        Ok(code) => code,
        Err(violation) => return vec![violation],
    };
    let mut search = Search {
        code: &code,
        states: BTreeMap::new(),
        changed: BTreeSet::new(),
        issued: vec![false; code.words.len()],
        found: BTreeMap::new(),
    };
    search.explore_from(0, Pipeline::at_entry(trust));
    for (position, word) in code.words.iter().enumerate() {
        if !search.issued[position] && (word.insn != Insn::NOP || word.hazard_after_transfer.is_some()) {
            search.explore_from(position, Pipeline::default());
        }
    }
    search.found.into_iter().map(|(word, hazard)| Violation { word, hazard }).collect()
}

/// A word, and whether it is reached in sequence.
type Point = (usize, bool);

struct Search<'a> {
    code: &'a Code,
    states: BTreeMap<Point, Pipeline>,
    changed: BTreeSet<Point>,
    issued: Vec<bool>,
    found: BTreeMap<usize, Hazard>,
}

impl Search<'_> {
    fn explore_from(&mut self, position: usize, pipeline: Pipeline) {
        self.reach(position, pipeline);
        while let Some(point) = self.changed.pop_first() {
            self.step(point.0, self.states[&point].clone());
        }
    }

    fn reach(&mut self, position: usize, pipeline: Pipeline) {
        if position >= self.code.words.len() {
            return self.record(position.saturating_sub(1), Err(Hazard::RunsOffTheEnd));
        }
        let point = (position, pipeline.in_sequence);
        let mut joined = pipeline;
        if let Some(known) = self.states.get(&point) {
            joined.join(known);
            if joined == *known {
                return;
            }
        }
        self.states.insert(point, joined);
        self.changed.insert(point);
    }

    fn record(&mut self, position: usize, result: Result<(), Hazard>) {
        if let Err(hazard) = result {
            let kept = self.found.entry(position).or_insert(hazard);
            if hazard.breaks_the_pipeline() && !kept.breaks_the_pipeline() {
                *kept = hazard;
            }
        }
    }

    fn issue(&mut self, position: usize, pipeline: &mut Pipeline) {
        if let Some(word) = self.code.words.get(position) {
            self.issued[position] = true;
            self.record(position, pipeline.issue(word));
        }
    }

    /// Runs one instruction with its defer slots, and goes on to whatever may come next.
    fn step(&mut self, position: usize, mut pipeline: Pipeline) {
        let form = self.code.words[position].insn.form();
        self.issue(position, &mut pipeline);
        if let Form::Command(command) = form {
            self.record(position, pipeline.send(command, self.least_request(position, command)));
        }
        let next = position + 1 + usize::from(form.defer());
        for slot in position + 1..next {
            self.issue(slot, &mut pipeline);
        }
        match form {
            Form::Command(Command { completion: Completion::Wait { signal, .. }, .. }) => {
                self.record(position, pipeline.sleep(1 << signal));
                self.reach(next, pipeline);
            }
            Form::ContextSwap { wake: Wake::Kill, .. } | Form::Jump { .. } => {}
            Form::ContextSwap { wake, resume, .. } => {
                match wake {
                    Wake::All(signals) => self.record(position, pipeline.sleep(signals)),
                    Wake::Any(signals) => {
                        self.record(position, pipeline.sleep(signals & pipeline.signals_in_flight()))
                    }
                    Wake::Preset => self.record(position, pipeline.sleep(pipeline.signals_in_flight())),
                    _ => pipeline.transfer(form.lost_cycles()),
                }
                match resume {
                    Some(target) => self.land(position, target, pipeline),
                    None => self.reach(next, pipeline),
                }
            }
            _ => self.branch(position, next, pipeline),
        }
    }

    fn branch(&mut self, position: usize, next: usize, mut untaken: Pipeline) {
        let form = self.code.words[position].insn.form();
        if let Some(target) = form.target() {
            let mut taken = untaken.clone();
            if let Form::BranchState {
                test: test @ (StateTest::Signal | StateTest::NoSignal),
                selector,
                ..
            } = form
            {
                let raised = if test == StateTest::Signal { &mut taken } else { &mut untaken };
                self.record(position, raised.complete(1 << selector & raised.signals_in_flight()));
            }
            taken.transfer(form.lost_cycles());
            self.land(position, target, taken);
        }
        if !matches!(form, Form::Branch { condition: Condition::Always, .. }) {
            self.reach(next, untaken);
        }
    }

    fn land(&mut self, position: usize, target: Address, mut pipeline: Pipeline) {
        match self.code.landing(target) {
            Ok(Landing::Word(word)) => self.reach(word, pipeline),
            Ok(Landing::Helper(helper)) => self.record(position, pipeline.enter_firmware(Some(helper))),
            Ok(Landing::Done) => self.record(position, pipeline.enter_firmware(None)),
            Err(hazard) => self.record(position, Err(hazard)),
        }
    }

    /// What a command asks for. If its overrides are computed, only its first register is certain.
    fn least_request(&self, position: usize, command: Command) -> Option<Request> {
        let previous = position.checked_sub(1).map(|previous| self.code.words[previous].insn.form());
        command.request(command.static_overrides(previous).unwrap_or(count_override(1)))
    }
}
