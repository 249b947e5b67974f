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
    let mut is_target = vec![false; code.words.len()];
    for target in code.words.iter().filter_map(|word| word.insn.form().target()) {
        if let Ok(Landing::Word(word)) = code.landing(target) {
            is_target[word] = true;
        }
    }
    let mut search = Search {
        code: &code,
        is_target,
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
    /// Paths are joined only at these words. From any other, the search goes straight on.
    is_target: Vec<bool>,
    states: BTreeMap<Point, Pipeline>,
    changed: BTreeSet<Point>,
    issued: Vec<bool>,
    found: BTreeMap<usize, Hazard>,
}

impl Search<'_> {
    fn explore_from(&mut self, position: usize, pipeline: Pipeline) {
        self.reach(position, pipeline);
        while let Some(point) = self.changed.pop_first() {
            let (mut position, mut pipeline) = (point.0, self.states[&point].clone());
            while let Some(next) = self.step(position, &mut pipeline) {
                if self.is_target.get(next) != Some(&false) {
                    self.reach(next, pipeline);
                    break;
                }
                position = next;
            }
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

    /// Runs one instruction with its defer slots, and reaches its target. Returns the word that it can fall into.
    fn step(&mut self, position: usize, pipeline: &mut Pipeline) -> Option<usize> {
        let form = self.code.words[position].insn.form();
        self.issue(position, pipeline);
        if let Form::Command(command) = form {
            self.record(position, pipeline.send(command, self.least_request(position, command)));
        }
        let next = position + 1 + usize::from(form.defer());
        for slot in position + 1..next {
            self.issue(slot, pipeline);
        }
        match form {
            Form::Command(Command { completion: Completion::Wait { signal, .. }, .. }) => {
                self.record(position, pipeline.sleep(1 << signal));
                Some(next)
            }
            Form::ContextSwap { wake: Wake::Kill, .. } | Form::Jump { .. } => None,
            Form::ContextSwap { wake, resume, .. } => {
                match wake {
                    Wake::All(signals) => self.record(position, pipeline.sleep(signals)),
                    Wake::Any(signals) => {
                        self.record(position, pipeline.sleep(signals & pipeline.signals_in_flight()))
                    }
                    Wake::Preset => self.record(position, pipeline.sleep(pipeline.signals_in_flight())),
                    _ => pipeline.transfer(form.lost_cycles()),
                }
                resume.into_iter().for_each(|target| self.land(position, target, pipeline.clone()));
                resume.is_none().then_some(next)
            }
            _ => self.branch(position, pipeline).then_some(next),
        }
    }

    /// Returns whether the word can fall through.
    fn branch(&mut self, position: usize, untaken: &mut Pipeline) -> bool {
        let form = self.code.words[position].insn.form();
        if let Some(target) = form.target() {
            let mut taken = untaken.clone();
            if let Form::BranchState {
                test: test @ (StateTest::Signal | StateTest::NoSignal),
                selector,
                ..
            } = form
            {
                let raised = if test == StateTest::Signal { &mut taken } else { untaken };
                self.record(position, raised.complete(1 << selector & raised.signals_in_flight()));
            }
            taken.transfer(form.lost_cycles());
            self.land(position, target, taken);
        }
        !matches!(form, Form::Branch { condition: Condition::Always, .. })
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
