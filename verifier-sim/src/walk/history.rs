//! Which parts of an earlier state the paths after it depended on.
//!
//! A checkpoint can stand in for a later state that differs only in what did not matter. Two things are
//! learnt of each of its locations as the walk goes on:
//!
//! - It was *read*, if some path read it before overwriting it. A read is passed up the chain of
//!   checkpoints until one of them says that it wrote the location.
//! - It is *precise*, if the number in it went into a jump's direction, an offset or a size. Linux finds
//!   that by running the instructions backwards. Here each number carries a [`Provenance`] instead: a node in a
//!   graph of the data flow since the last checkpoint, whose leaves are that checkpoint's locations. Marking
//!   consumes the nodes, so it takes constant time for each instruction however often it is asked for.
//!
//! The marks of a checkpoint are complete once every path from it has ended. A loop that settles ends a path
//! against a checkpoint that is still open; such a path *follows* it, and receives its later marks too.

use std::collections::BTreeSet;

use smallvec::{SmallVec, smallvec};
use xdpfit_bpf::{Slot, Width};

use super::state::{Cell, Segment, State};
use crate::location::{Location, Locations};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CheckpointId(u32);

/// A node of the data flow graph. Later nodes have greater numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Provenance(u32);

#[derive(Clone, Copy)]
enum Flow {
    /// There is nothing, or nothing more, to mark.
    Nothing,
    /// The number that was here at the last checkpoint.
    Inherited(Location),
    Both(Provenance, Provenance),
}

#[derive(Default)]
pub(super) struct Checkpoint {
    pub(super) read: Locations,
    pub(super) precise: Locations,
    /// The part of `read` that a 64-bit instruction read.
    read_wide: Locations,
    parent: Option<CheckpointId>,
    /// What was overwritten since the parent.
    written: Locations,
    /// The sources of the numbers that are not simply the parent's.
    sources: Vec<(Location, Provenance)>,
    /// For the end of a pruned path, the registers that hold a 32-bit result.
    narrow_definitions: Vec<(Location, Slot)>,
    /// The paths and checkpoints directly after this one that have yet to end.
    open_paths: u32,
    /// The outermost checkpoint that a path from here follows.
    awaits: Option<CheckpointId>,
    followers: Vec<CheckpointId>,
}

#[derive(Default)]
pub(super) struct History {
    checkpoints: Vec<Checkpoint>,
    flows: Vec<Flow>,
    /// The 32-bit definitions that a 64-bit instruction read.
    pub(super) read_wide: BTreeSet<Slot>,
}

impl std::ops::Index<CheckpointId> for History {
    type Output = Checkpoint;

    fn index(&self, id: CheckpointId) -> &Checkpoint {
        &self.checkpoints[id.0 as usize]
    }
}

impl std::ops::IndexMut<CheckpointId> for History {
    fn index_mut(&mut self, id: CheckpointId) -> &mut Checkpoint {
        &mut self.checkpoints[id.0 as usize]
    }
}

impl History {
    fn add_flow(&mut self, flow: Flow) -> Provenance {
        self.flows.push(flow);
        Provenance(self.flows.len() as u32 - 1)
    }

    pub(super) fn start_segment(&mut self, parent: Option<CheckpointId>) -> Segment {
        Segment { parent, start: self.add_flow(Flow::Nothing), written: Locations::default(), remembered: 0 }
    }

    /// The source of `cell`, which is at `location`, in terms of the current segment.
    pub(super) fn source(&mut self, segment: &Segment, location: Location, cell: &Cell) -> Provenance {
        match cell.value.scalar() {
            None => segment.start,
            Some(_) if cell.source >= segment.start => cell.source,
            Some(_) => self.add_flow(Flow::Inherited(location)),
        }
    }

    /// The source of a number that depends on two others of the current segment.
    pub(super) fn both(&mut self, segment: &Segment, first: Provenance, second: Provenance) -> Provenance {
        if first == second || first.min(second) == segment.start {
            return first.max(second);
        }
        self.add_flow(Flow::Both(first, second))
    }

    /// Notes that the path reads `location`.
    #[inline]
    pub(super) fn note_read(&mut self, segment: &Segment, location: Location, width: Width) {
        if let Some(parent) = segment.parent.filter(|_| !segment.written.contains(location)) {
            self.mark_read(parent, location, width);
        }
    }

    fn mark_read(&mut self, first: CheckpointId, location: Location, width: Width) {
        let mut work: SmallVec<[_; 4]> = smallvec![first];
        while let Some(id) = work.pop() {
            let checkpoint = &mut self.checkpoints[id.0 as usize];
            let newly_wide = width == Width::W64 && checkpoint.read_wide.insert(location);
            if newly_wide {
                let here = checkpoint.narrow_definitions.iter().filter(|(place, _)| *place == location);
                self.read_wide.extend(here.map(|&(_, definition)| definition));
            }
            if checkpoint.read.insert(location) || newly_wide {
                work.extend_from_slice(&checkpoint.followers);
                work.extend(checkpoint.parent.filter(|_| !checkpoint.written.contains(location)));
            }
        }
    }

    /// Notes that the path relies on the exact bounds of the number that came from `source`.
    pub(super) fn note_precise(&mut self, segment: &Segment, source: Provenance) {
        if let Some(parent) = segment.parent {
            let flow = self.take_flow(source);
            self.mark_precise(parent, flow);
        }
    }

    fn take_flow(&mut self, source: Provenance) -> Flow {
        std::mem::replace(&mut self.flows[source.0 as usize], Flow::Nothing)
    }

    /// Marks the leaves of `flow`, which are locations of `first`, and in turn what those came from.
    fn mark_precise(&mut self, first: CheckpointId, flow: Flow) {
        let mut work: SmallVec<[_; 8]> = smallvec![(first, flow)];
        while let Some((id, flow)) = work.pop() {
            match flow {
                Flow::Both(left, right) => {
                    work.extend([left, right].map(|source| (id, self.take_flow(source))))
                }
                Flow::Inherited(location) if self[id].precise.insert(location) => {
                    work.extend(self[id].followers.iter().map(|&follower| (follower, flow)));
                    let source = self[id].sources.iter().find(|(place, _)| *place == location).copied();
                    let earlier = source.map_or(flow, |(_, source)| self.take_flow(source));
                    work.extend(self[id].parent.map(|parent| (parent, earlier)));
                }
                Flow::Inherited(_) | Flow::Nothing => {}
            }
        }
    }

    /// Ends the segment of `state` with a checkpoint, and starts the next.
    pub(super) fn checkpoint(&mut self, state: &mut State) -> CheckpointId {
        let Segment { parent, start, written, .. } = state.segment;
        let mut sources = Vec::new();
        state.for_each_cell(|location, cell| {
            if cell.source >= start && cell.value.scalar().is_some() {
                sources.push((location, cell.source));
            }
        });
        let id = CheckpointId(self.checkpoints.len() as u32);
        self.checkpoints.push(Checkpoint {
            parent,
            written,
            sources,
            open_paths: 1,
            ..Checkpoint::default()
        });
        state.segment = self.start_segment(Some(id));
        id
    }

    /// Notes that a path has split in two.
    pub(super) fn fork(&mut self, segment: &Segment) {
        if let Some(parent) = segment.parent {
            self[parent].open_paths += 1;
        }
    }

    /// Notes that a path has ended.
    pub(super) fn end_path(&mut self, segment: &Segment) {
        let (mut next, mut awaits) = (segment.parent, None);
        while let Some(id) = next {
            let checkpoint = &mut self[id];
            checkpoint.awaits = checkpoint.awaits.into_iter().chain(awaits.filter(|&head| head != id)).min();
            checkpoint.open_paths -= 1;
            awaits = checkpoint.awaits;
            next = checkpoint.parent.filter(|_| checkpoint.open_paths == 0);
        }
    }

    /// Ends the path of `state`, which would go on as the paths from `like` do, and so depends on the same.
    pub(super) fn prune(&mut self, state: &mut State, like: CheckpointId) {
        self.take_marks(state, like);
        if let Some(awaited) = self.awaited_by(like) {
            self.follow(state, like, awaited);
        }
        self.end_path(&state.segment);
    }

    /// Makes the path of `state` use everything that the paths from `like` have used so far.
    fn take_marks(&mut self, state: &State, like: CheckpointId) {
        let Checkpoint { read, read_wide, precise, .. } = self[like];
        read.for_each(|location| {
            let is_wide = read_wide.contains(location);
            self.note_read(&state.segment, location, if is_wide { Width::W64 } else { Width::W32 });
            let Some(cell) = state.cell(location) else { return };
            self.read_wide.extend(cell.narrow_definition.filter(|_| is_wide));
            if precise.contains(location) && cell.value.scalar().is_some() {
                let source = self.source(&state.segment, location, cell);
                self.note_precise(&state.segment, source);
            }
        });
    }

    /// Gives the path a last checkpoint, which receives the marks that `like` gets until `awaited` closes.
    fn follow(&mut self, state: &mut State, like: CheckpointId, awaited: CheckpointId) {
        let end = self.checkpoint(state);
        state.for_each_cell(|location, cell| {
            self[end].narrow_definitions.extend(cell.narrow_definition.map(|slot| (location, slot)));
        });
        self[end].awaits = Some(awaited);
        self[like].followers.push(end);
    }

    /// Whether some path from the checkpoint has yet to end. If so, it is on the current path.
    pub(super) fn is_open(&self, id: CheckpointId) -> bool {
        self[id].open_paths > 0
    }

    /// The open checkpoint that must close before the marks of `id` are complete, if any must.
    pub(super) fn awaited_by(&self, id: CheckpointId) -> Option<CheckpointId> {
        std::iter::successors(Some(id), |&id| self[id].awaits).find(|&id| self.is_open(id))
    }
}
