//! What may still be read at each point of a function: variables, or bytes of the frame.

use std::collections::BTreeSet;
use std::ops::Range;

use cranelift_entity::EntityRef;

use super::graph::Graph;
use super::{Area, Block, Body, Inst, Location, Op, Var};

/// No pointer reaches further down, even with every function inlined.
const MAX_FRAME: i64 = 1 << 15;

/// Variables by their indices, or [`frame_bytes`].
pub(crate) type Live = BTreeSet<usize>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Subject {
    Variables,
    Frame,
}

impl Subject {
    /// Calls `visit` with what `inst` reads and then with what it writes, and whether that is a write.
    fn accesses(self, inst: &Inst, mut visit: impl FnMut(Range<usize>, bool)) {
        let just = |var: Var| var.index()..var.index() + 1;
        match self {
            Self::Variables => {
                inst.op.reads().into_iter().for_each(|var| visit(just(var), false));
                inst.dst.into_iter().for_each(|var| visit(just(var), true));
            }
            Self::Frame => {
                let through_pointer = inst.op.accessed().is_none_or(|place| !place.is_in_frame())
                    && !matches!(inst.op, Op::Store(..));
                for reach in inst.reach.iter().filter(|reach| through_pointer && reach.area == Area::Frame) {
                    let span = reach.offsets.span(inst.op.accessed().map_or(1, |place| place.bytes));
                    visit(
                        span.end.min(0).unsigned_abs() as usize
                            ..span.start.clamp(-MAX_FRAME, 0).unsigned_abs() as usize,
                        false,
                    );
                }
                for location in inst.op.places().into_iter().filter(|location| location.is_in_frame()) {
                    visit(frame_bytes(location), matches!(inst.op, Op::Store(..)));
                }
            }
        }
    }

    fn read_by_end(self, body: &Body, block: Block) -> impl Iterator<Item = usize> {
        body[block].end.reads().into_iter().filter(move |_| self == Self::Variables).map(Var::index)
    }
}

pub(crate) struct Liveness {
    subject: Subject,
    solution: xdpfit_flow::Liveness<Block>,
}

impl Liveness {
    /// The variables of a function that has no phis.
    pub(crate) fn of_variables(body: &Body, graph: &Graph) -> Self {
        Self::solve(body, graph, Subject::Variables)
    }

    /// The [`frame_bytes`] of a function. Those that a pointer of unknown reach may read do not show.
    pub(crate) fn of_frame(body: &Body, graph: &Graph) -> Self {
        Self::solve(body, graph, Subject::Frame)
    }

    fn solve(body: &Body, graph: &Graph, subject: Subject) -> Self {
        let solution = xdpfit_flow::Liveness::new(graph, |block, accesses| {
            for inst in &body[block].insts {
                subject.accesses(inst, |members, is_write| {
                    members.for_each(
                        |member| if is_write { accesses.write(member) } else { accesses.read(member) },
                    );
                });
            }
            subject.read_by_end(body, block).for_each(|member| accesses.read(member));
        });
        Self { subject, solution }
    }

    pub(crate) fn variables_before(&self, block: Block) -> impl Iterator<Item = Var> {
        self.solution.live_in(block).map(Var::new)
    }

    pub(crate) fn is_live_before(&self, block: Block, var: Var) -> bool {
        self.solution.is_live_in(block, var.index())
    }

    /// What is live between the last instruction of `block` and its end.
    pub(crate) fn after_insts(&self, body: &Body, block: Block) -> Live {
        self.solution.live_out(block).chain(self.subject.read_by_end(body, block)).collect()
    }

    /// Turns what is live after `inst` into what is live before it.
    pub(crate) fn step_back(&self, inst: &Inst, live: &mut Live) {
        self.subject.accesses(inst, |members, is_write| {
            members.filter(|_| is_write).for_each(|member| _ = live.remove(&member));
        });
        self.subject.accesses(inst, |members, is_write| live.extend(members.filter(|_| !is_write)));
    }
}

/// The bytes of a location in the frame, numbered down from the frame pointer.
fn frame_bytes(location: Location) -> Range<usize> {
    location.range().end.unsigned_abs() as usize..location.offset.unsigned_abs() as usize
}

/// Whether any byte of a location in the frame is among the live ones.
pub(crate) fn holds_any(live: &Live, location: Location) -> bool {
    live.range(frame_bytes(location)).next().is_some()
}

pub(crate) fn variables(live: &Live) -> impl Iterator<Item = Var> {
    live.iter().copied().map(Var::new)
}
