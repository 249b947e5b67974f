//! The paths that the verifier walks, as a graph with no cycles, for bounding what an execution can cost.
//!
//! Each visit to an instruction is a node, so a loop appears once for each iteration, and a jump that the verifier
//! could decide has one successor. A pruned path joins the path that covered it, whose continuations include its
//! own. So every execution is a path of this graph, though not every path is an execution.

use xdpfit_bpf::{Program, Slot};
use xdpfit_flow::Flow;

use crate::walk::record_paths;
use crate::{Kernel, Options, structure};

/// One visit to an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step(pub(crate) u32);

impl Step {
    /// The start of every path.
    pub const FIRST: Self = Self(0);

    fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy)]
struct Visited {
    slot: Slot,
    /// How long the packet must be for the instruction's access to lie inside it.
    packet_length: u32,
}

/// The graph while it is being walked.
#[derive(Default)]
pub(crate) struct Recorder {
    steps: Vec<Visited>,
    edges: Vec<(Step, Step)>,
}

impl Recorder {
    /// The step that will be added next.
    pub(crate) fn upcoming(&self) -> Step {
        Step(self.steps.len() as u32)
    }

    pub(crate) fn add(&mut self, after: Option<Step>, slot: Slot, packet_length: u32) -> Step {
        let step = self.upcoming();
        self.steps.push(Visited { slot, packet_length });
        self.join(after, step);
        step
    }

    pub(crate) fn join(&mut self, from: Option<Step>, to: Step) {
        self.edges.extend(from.map(|from| (from, to)));
    }
}

/// Every way that an execution of a program can go.
pub struct Paths {
    steps: Vec<Visited>,
    flow: Flow<usize>,
}

impl Paths {
    /// Walks `program`. There are no paths if it is refused, or has a loop that is bounded only at run time, as
    /// `bpf_loop`'s is.
    pub fn new(program: &Program) -> Option<Self> {
        structure::check(program).ok()?;
        let record = |(kernel, keep_null_tests)| {
            record_paths(program, &Options { kernel, keep_null_tests, ..Options::default() })
        };
        let attempts = [(Kernel::Latest, true), (Kernel::Linux6_12, true), (Kernel::Latest, false)];
        let Recorder { steps, mut edges } = attempts.into_iter().find_map(record)?;
        edges.sort_by_key(|&(from, _)| from.0);
        let mut rest = &edges[..];
        let flow = Flow::new((0..steps.len()).map(|step| {
            let count = rest.iter().take_while(|(from, _)| from.index() == step).count();
            rest.split_off(..count).unwrap_or_default().iter().map(|(_, to)| to.index())
        }));
        (!flow.has_cycle()).then_some(Self { steps, flow })
    }

    /// The instruction of `step`.
    pub fn slot(&self, step: Step) -> Slot {
        self.steps[step.index()].slot
    }

    /// The steps that can follow `step`.
    pub fn successors(&self, step: Step) -> impl Iterator<Item = Step> {
        self.flow.successors(step.index()).iter().map(|&next| Step(next as u32))
    }

    /// A length of packet that rules out no path.
    pub fn longest_packet(&self) -> u32 {
        self.steps.iter().map(|step| step.packet_length).max().unwrap_or(0)
    }

    /// The heaviest paths that access no more than `packet_length` bytes. `weight` is given each instruction with
    /// the one that follows it, if any does.
    pub fn heaviest(&self, packet_length: u32, weight: impl Fn(Slot, Option<Slot>) -> u64) -> Heaviest<'_> {
        let mut onward: Vec<Option<Onward>> = vec![None; self.steps.len()];
        for step in self.flow.order().iter().rev().map(|&index| Step(index as u32)) {
            let Visited { slot, packet_length: needed } = self.steps[step.index()];
            let by_way_of = |next: Step| {
                let rest = onward[next.index()]?.weight;
                Some(Onward { weight: weight(slot, Some(self.slot(next))) + rest, next: Some(next) })
            };
            onward[step.index()] = match self.successors(step).next() {
                _ if needed > packet_length => None,
                None => Some(Onward { weight: weight(slot, None), next: None }),
                Some(_) => self.successors(step).filter_map(by_way_of).max_by_key(|way| way.weight),
            };
        }
        Heaviest { paths: self, onward }
    }
}

/// The heaviest way from a step to the end.
#[derive(Clone, Copy)]
struct Onward {
    weight: u64,
    next: Option<Step>,
}

/// The result of [`Paths::heaviest`].
pub struct Heaviest<'a> {
    paths: &'a Paths,
    onward: Vec<Option<Onward>>,
}

impl Heaviest<'_> {
    /// The greatest weight from `step` to the end, unless the packet is too short to get there.
    pub fn weight_from(&self, step: Step) -> Option<u64> {
        Some(self.onward[step.index()]?.weight)
    }

    /// The step that follows `step` on such a path.
    pub fn after(&self, step: Step) -> Option<Step> {
        self.onward[step.index()]?.next
    }

    /// The heaviest path of all.
    pub fn path(&self) -> impl Iterator<Item = Step> {
        std::iter::successors(Some(Step::FIRST), |&step| self.after(step))
    }

    /// The least length of packet that this path needs.
    pub fn packet_length(&self) -> u32 {
        self.path().map(|step| self.paths.steps[step.index()].packet_length).max().unwrap_or(0)
    }
}
