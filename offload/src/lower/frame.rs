//! A new layout for a frame. The part that pointers may reach moves as a whole.
//!
//! ```text
//! store stack[r10 - 4; 4], v1                   store stack[r10 - 8; 4], v1
//! store stack[r10 - 200; 4], v2           =>    store stack[r10 - 4; 4], v2
//! call lookup(map0, &stack[r10 - 4; 4])         call lookup(map0, &stack[r10 - 8; 4])
//! ```
//!
//! The driver reaches the lowest 64 bytes of a frame directly, and spends five words or more on any other
//! access. A map's key costs five words too, unless it is at the very bottom. So objects are placed from
//! the bottom up, keys first, and those that are never live together share their bytes.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;

use xdpfit_bpf::Reg;

use crate::ir::liveness::{Liveness, holds_any};
use crate::ir::{Argument, Body, Location, Op};
use crate::legalize::operands::Traits;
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

pub(crate) fn pack(body: &mut Body, traits: &Traits, exposed: &Range<i32>) {
    let mut objects = describe(body, traits);
    let pinned = (!exposed.is_empty()).then(|| merge_exposed(&mut objects, exposed));
    find_conflicts(body, &mut objects, pinned);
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
    let depth = top.unsigned_abs().next_multiple_of(8);
    let distance = |index: usize| objects[index].shift.unwrap_or(0) - depth as i32;
    for inst in body.insts_mut() {
        for place in inst.op.places_mut().into_iter().filter(|place| place.is_in_frame()) {
            place.offset += distance(object_at(&objects, place.offset));
        }
        if let (Op::FrameAddress(offset), Some(pinned)) = (&mut inst.op, pinned) {
            *offset += distance(pinned);
        }
    }
    body.reserve(depth.saturating_sub(body.frame_bytes()));
}

/// Makes one object of all that overlap the exposed bytes, and returns its position.
fn merge_exposed(objects: &mut Vec<Object>, exposed: &Range<i32>) -> usize {
    let first = object_at(objects, exposed.start);
    let count = objects[first..].iter().take_while(|object| stack::overlap(&object.old, exposed)).count();
    let mut whole = Object {
        old: exposed.clone(),
        padded: exposed.clone(),
        alignment: 8,
        uses_as_key: 0,
        accesses: 0,
        conflicts: BTreeSet::new(),
        shift: None,
    };
    let hull = |one: &Range<i32>, other: &Range<i32>| one.start.min(other.start)..one.end.max(other.end);
    for object in objects.drain(first..first + count) {
        (whole.old, whole.padded) = (hull(&whole.old, &object.old), hull(&whole.padded, &object.padded));
        whole.accesses += object.accesses;
    }
    objects.insert(first, whole);
    first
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
        let alignments = accesses.iter().map(|(place, op)| match op {
            // Which words of an update's value the verifier knows to be zero depends on their place in a slot.
            Op::Call(_, arguments) if arguments.contains(&(Reg::R3, Argument::Buffer(*place))) => 8,
            Op::Call(..) => 4,
            _ => place.bytes as i32,
        });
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

/// The `pinned` object may be live at any time.
fn find_conflicts(body: &Body, objects: &mut [Object], pinned: Option<usize>) {
    let graph = body.graph();
    let liveness = Liveness::of_frame(body, &graph);
    let places = Vec::from_iter(
        objects.iter().map(|object| Location::in_frame(object.old.start, object.old.len() as u32)),
    );
    let mut pairs = BTreeSet::from_iter(
        pinned.into_iter().flat_map(|pinned| (0..objects.len()).map(move |other| (pinned, other))),
    );
    for &block in graph.order() {
        let mut live = liveness.after_insts(body, block);
        for inst in body[block].insts.iter().rev() {
            if let Op::Store(place, _) = inst.op
                && place.is_in_frame()
            {
                let written = object_at(objects, place.offset);
                pairs.extend(
                    (0..places.len())
                        .filter(|&other| holds_any(&live, places[other]))
                        .map(|other| (written, other)),
                );
            }
            liveness.step_back(inst, &mut live);
        }
    }
    for (one, other) in pairs.into_iter().filter(|(one, other)| one != other) {
        objects[one].conflicts.insert(other);
        objects[other].conflicts.insert(one);
    }
}
