//! A new layout for the part of a frame whose addresses nothing can see.
//!
//! The driver reaches the lowest 64 bytes of a frame directly, and spends five words or more on any other
//! access. A map's key costs five words too, unless it is at the very bottom. So objects are placed from
//! the bottom up, keys first, and those that are never live together share their bytes.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;

use xdpfit_bpf::Reg;

use super::Traits;
use crate::ir::graph::Graph;
use crate::ir::liveness::{Liveness, frame_bytes};
use crate::ir::{Argument, Body, Location, Op};
use crate::passes::stack;

struct Object {
    /// Its offsets in the old frame.
    old: Range<i32>,
    /// The bytes that it keeps others out of.
    padded: Range<i32>,
    /// Its offsets may only change by a multiple of this.
    alignment: i32,
    uses_as_key: usize,
    accesses: usize,
    /// The objects that are live when it is written, or the other way round.
    conflicts: BTreeSet<usize>,
    /// What is added to its offsets to count them from the bottom of the new frame.
    shift: Option<i32>,
}

/// The top `fixed_bytes` of the frame stay as they are.
pub(super) fn pack(body: &mut Body, traits: &Traits, fixed_bytes: u32) {
    let limit = -(fixed_bytes as i32);
    let mut objects = describe(body, traits);
    objects.retain(|object| object.old.start < limit);
    find_conflicts(body, &mut objects, limit);
    let mut order = Vec::from_iter(0..objects.len());
    order.sort_by_key(|&index| {
        let object = &objects[index];
        Reverse((object.uses_as_key, 64 * object.accesses / object.padded.len()))
    });
    let mut top = 0;
    for index in order {
        let Object { padded, alignment, conflicts, .. } = &objects[index];
        let placed =
            conflicts.iter().filter_map(|&other| Some((&objects[other].padded, objects[other].shift?)));
        let taken = Vec::from_iter(placed.map(|(range, shift)| range.start + shift..range.end + shift));
        let lowest = (padded.start.unsigned_abs()).next_multiple_of(alignment.unsigned_abs()) as i32;
        let mut shift = lowest;
        while taken.iter().any(|range| range.start < padded.end + shift && padded.start + shift < range.end) {
            shift += alignment;
        }
        top = top.max(padded.end + shift);
        objects[index].shift = Some(shift);
    }
    let depth = top.unsigned_abs().next_multiple_of(8) as i32 - limit;
    for place in
        body.insts_mut().flat_map(|inst| inst.op.places_mut()).filter(|place| is_below(**place, limit))
    {
        place.offset += objects[object_at(&objects, place.offset)].shift.unwrap_or(0) - depth;
    }
}

fn is_below(place: Location, limit: i32) -> bool {
    place.is_in_frame() && place.offset < limit
}

fn object_at(objects: &[Object], offset: i32) -> usize {
    objects.partition_point(|object| object.old.end <= offset)
}

fn describe(body: &Body, traits: &Traits) -> Vec<Object> {
    let tracked = BTreeSet::from_iter(body.insts().filter_map(|inst| match inst.op {
        Op::Load(place) if place.is_in_frame() && traits.guarded.contains(inst.dst?) => Some(place.offset),
        _ => None,
    }));
    let describe = |(old, accesses): (Range<i32>, Vec<(Location, &Op)>)| {
        let is_key = |(place, op): &&(Location, &Op)| {
            place.offset == old.start
                && matches!(op, Op::Call(_, arguments) if arguments.contains(&(Reg::R2, Argument::Buffer(*place))))
        };
        let alignments = accesses
            .iter()
            .map(|(place, op)| if matches!(op, Op::Call(..)) { 4 } else { place.bytes as i32 });
        // The verifier follows a value through the stack only at a multiple of 8, and with no neighbour.
        let is_tracked = tracked.range(old.clone()).next().is_some();
        // The open firmware overwrites the rest of a key's last word.
        let is_passed = accesses.iter().any(|(_, op)| matches!(op, Op::Call(..)));
        let slack = if is_tracked { 7 } else { 3 * i32::from(is_passed) };
        Object {
            padded: old.start & !slack..(old.end + slack) & !slack,
            alignment: if is_tracked { 8 } else { alignments.max().unwrap_or(1) },
            uses_as_key: accesses.iter().filter(is_key).count(),
            accesses: accesses.len(),
            conflicts: BTreeSet::new(),
            shift: None,
            old,
        }
    };
    stack::objects(body).into_iter().map(describe).collect()
}

fn find_conflicts(body: &Body, objects: &mut [Object], limit: i32) {
    let graph = Graph::of(body);
    let liveness = Liveness::of_frame(body, &graph);
    let bytes = Vec::from_iter(
        objects
            .iter()
            .map(|object| frame_bytes(Location::in_frame(object.old.start, object.old.len() as u32))),
    );
    for &block in &graph.order {
        let mut live = liveness.after_insts(body, block);
        for inst in body[block].insts.iter().rev() {
            if let Op::Store(place, _) = inst.op
                && is_below(place, limit)
            {
                let written = object_at(objects, place.offset);
                for other in (0..bytes.len())
                    .filter(|&other| other != written && live.contains_any_in_range(bytes[other].clone()))
                {
                    objects[written].conflicts.insert(other);
                    objects[other].conflicts.insert(written);
                }
            }
            liveness.step_back(inst, &mut live);
        }
    }
}
