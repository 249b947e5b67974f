//! Records what each executed word did for one packet.
//!
//! A BPF register is read only where the compiler says that it is, half by half, and only if the
//! simulator holds a defined value there. Everything else is "optimized out", never a stale value.

use std::collections::BTreeMap;

use serde::Serialize;
use xdpfit_bpf::{Program, Slot};
use xdpfit_nfp::sim::{self, Machine, Step};
use xdpfit_nfp_jit::{Location, WordOrigin};

/// A verified program takes far fewer, but an image from elsewhere may run away.
const MAX_STEPS: usize = 200_000;

#[derive(Default, Serialize)]
pub(super) struct Trace {
    pub(super) steps: Vec<TraceStep>,
    /// How many later steps were not recorded.
    pub(super) omitted: u64,
}

#[derive(Serialize)]
pub(super) struct TraceStep {
    /// The index of the word in the image.
    pub(super) word: usize,
    /// The word's disassembly, or the helper that it called.
    pub(super) text: String,
    /// The issue cycles so far, this step's included.
    pub(super) cycles: u64,
    /// The new values of whatever changed.
    pub(super) changes: BTreeMap<String, String>,
    pub(super) bpf: Option<Instruction>,
    pub(super) source: Option<Line>,
    /// R0 to R9 just before the BPF instruction.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) registers: Option<Vec<Halves>>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(super) struct Instruction {
    pub(super) slot: u32,
    pub(super) text: String,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(super) struct Line {
    pub(super) file: String,
    pub(super) line: u32,
    pub(super) text: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
pub(super) struct Halves {
    pub(super) low: Option<u32>,
    pub(super) high: Option<u32>,
}

impl Instruction {
    pub(super) fn at(program: &Program, slot: Slot) -> Self {
        Self { slot: slot.0, text: program.describe(program.code[slot]) }
    }
}

impl Line {
    pub(super) fn at(program: &Program, slot: Slot) -> Option<Self> {
        let line = program.line_at(slot)?;
        Some(Self { file: line.file.to_string(), line: line.line, text: line.text.trim().to_owned() })
    }
}

pub(super) struct Tracer<'a> {
    program: &'a Program,
    origins: &'a [WordOrigin],
    /// The machine after the last step, and so before the next.
    before: Option<Machine>,
    trace: Trace,
}

impl<'a> Tracer<'a> {
    pub(super) fn new(program: &'a Program, origins: &'a [WordOrigin]) -> Self {
        Self { program, origins, before: None, trace: Trace::default() }
    }

    pub(super) fn record(&mut self, step: &Step) {
        if self.trace.steps.len() == MAX_STEPS {
            self.trace.omitted += 1;
            return;
        }
        self.before = self.before.take().or_else(|| step.on_entry.cloned());
        let origin = self.origins.get(step.word);
        let slot = origin.and_then(|origin| origin.slot);
        // A helper is reported at its branch, whose locations held before the branch and no longer do.
        let locations =
            origin.and_then(|origin| origin.registers.as_deref()).filter(|_| step.helper.is_none());
        let halves = |&[low, high]: &[_; 2]| Halves { low: self.read(low), high: self.read(high) };
        let registers = locations.map(|locations| locations.iter().map(halves).collect());
        let changes = self.before.iter().flat_map(|before| step.machine.changes_since(before));
        // A helper leaves dozens of registers undefined, which is not worth listing.
        let changes = changes.filter(|(_, value)| step.helper.is_none() || value.defined().is_some());
        self.trace.steps.push(TraceStep {
            word: step.word,
            text: step
                .helper
                .map_or_else(|| step.insn.to_string(), |helper| format!("helper {}", helper.name())),
            cycles: self.trace.steps.last().map_or(0, |last| last.cycles) + step.cost.cycles,
            changes: changes.map(|(location, value)| (location.to_string(), value.to_string())).collect(),
            bpf: slot.map(|slot| Instruction::at(self.program, slot)),
            source: slot.and_then(|slot| Line::at(self.program, slot)),
            registers,
        });
        self.before = Some(step.machine.clone());
    }

    fn read(&self, location: Option<Location>) -> Option<u32> {
        let location = match location? {
            Location::Constant(value) => return Some(value),
            Location::Gpr(gpr) => sim::Location::Gpr(gpr),
            Location::Transfer(number) => sim::Location::ReadXfer(number),
            Location::Stack(offset) => sim::Location::Stack(offset),
            _ => return None,
        };
        self.before.as_ref()?.get(location).defined()
    }

    pub(super) fn finish(self) -> Trace {
        self.trace
    }
}
