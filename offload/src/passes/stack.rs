//! Values that pass through the frame for no reason that still holds, such as the compiler's spills.

use std::collections::BTreeMap;
use std::ops::Range;

use xdpfit_bpf::{AluOp, Size, Slot, Width};

use crate::ir::graph::Graph;
use crate::ir::liveness::{Liveness, frame_bytes};
use crate::ir::{Body, Inst, Location, Op, Space, Value, Var, mask, ssa};

/// Whether every use of the frame is a [`Location`] in it, so that nothing else can see how it is laid out.
pub(crate) fn is_transparent(body: &Body) -> bool {
    !body.insts().any(|inst| matches!(inst.op, Op::FrameAddress(_)))
}

/// A part of the frame that no access straddles, with its accesses.
type Object<'a> = (Range<i32>, Vec<(Location, &'a Op)>);

pub(crate) fn objects(body: &Body) -> Vec<Object<'_>> {
    let accesses = body.insts().flat_map(|inst| inst.op.places().into_iter().map(|place| (place, &inst.op)));
    let mut accesses = Vec::from_iter(accesses.filter(|(place, _)| place.is_in_frame()));
    accesses.sort_by_key(|(place, _)| place.offset);
    let mut objects: Vec<Object<'_>> = Vec::new();
    for (place, op) in accesses {
        match objects.last_mut() {
            Some((range, members)) if place.offset < range.end => {
                range.end = range.end.max(place.range().end);
                members.push((place, op));
            }
            _ => objects.push((place.range(), vec![(place, op)])),
        }
    }
    objects
}

/// Computes what a load of `part` gives after `value` was stored to `whole`.
fn extract(
    body: &mut Body,
    insts: &mut Vec<Inst>,
    value: Value,
    whole: Location,
    part: Location,
    origin: Slot,
) -> Op {
    if part.size() == Size::Double {
        return Op::copy(value);
    }
    let (shifted, amount) = (body.new_var(), 8 * (part.offset - whole.offset) as u64);
    insts.push(Inst::assign(shifted, Op::alu(Width::W64, AluOp::Rsh, value, amount), origin));
    Op::alu(Width::W32, AluOp::And, shifted, mask(part.size()))
}

/// Turns each object that is only stored to whole, and loaded from, into a variable.
pub(crate) fn promote(body: &mut Body) {
    if !is_transparent(body) {
        return;
    }
    let is_plain = |range: &Range<i32>, (place, op): &(Location, &Op)| match op {
        Op::Store(..) => place.range() == *range,
        _ => matches!(op, Op::Load(_)),
    };
    let plain = objects(body)
        .into_iter()
        .filter(|(range, members)| members.iter().all(|member| is_plain(range, member)));
    let ranges = Vec::from_iter(plain.map(|(range, _)| range));
    ssa::leave(body);
    let mut promoted = BTreeMap::<i32, (Location, Var)>::new();
    for range in ranges {
        let object = (Location::in_frame(range.start, range.len() as u32), body.new_var());
        promoted.extend(range.map(|offset| (offset, object)));
    }
    let object_at = |place: Location| promoted.get(&place.offset).copied().filter(|_| place.is_in_frame());
    for block in body.blocks.keys() {
        let mut insts = Vec::new();
        for mut inst in std::mem::take(&mut body[block].insts) {
            match inst.op {
                Op::Store(place, value) if let Some((_, var)) = object_at(place) => {
                    (inst.dst, inst.op) = (Some(var), Op::copy(value))
                }
                Op::Load(place) if let Some((whole, var)) = object_at(place) => {
                    inst.op = extract(body, &mut insts, var.into(), whole, place, inst.origin);
                }
                _ => {}
            }
            insts.push(inst);
        }
        body[block].insts = insts;
    }
    ssa::enter(body);
}

/// Replaces a load by what its block has just stored there: any value in the frame, or a constant.
pub(crate) fn forward_stores(body: &mut Body) {
    for block in body.blocks.keys() {
        let (mut insts, mut stored) = (Vec::new(), Vec::<(Location, Value)>::new());
        for mut inst in std::mem::take(&mut body[block].insts) {
            stored.retain(|&(place, _)| inst.op.preserves(place));
            match inst.op {
                Op::Store(place, value)
                    if place.is_in_frame() || (place.space == Space::Packet && value.var().is_none()) =>
                {
                    stored.push((place, value));
                }
                Op::Load(part) => {
                    let holds = |(whole, value): &&(Location, Value)| {
                        let is_inside = whole.offset <= part.offset && part.range().end <= whole.range().end;
                        whole.base == part.base
                            && is_inside
                            && (whole.offset == part.offset || value.var().is_none())
                    };
                    if let Some(&(whole, value)) = stored.iter().find(holds) {
                        inst.op = extract(body, &mut insts, value, whole, part, inst.origin);
                    }
                }
                _ => {}
            }
            insts.push(inst);
        }
        body[block].insts = insts;
    }
    ssa::clean(body);
}

/// Removes the stores to the frame that nothing reads. This works in any stage.
pub(crate) fn remove_dead_stores(body: &mut Body) {
    if !is_transparent(body) {
        return;
    }
    let graph = Graph::of(body);
    let liveness = Liveness::of_frame(body, &graph);
    for &block in &graph.order {
        let mut live = liveness.after_insts(body, block);
        let insts = &mut body[block].insts;
        insts.reverse();
        insts.retain(|inst| {
            let is_dead = matches!(inst.op, Op::Store(place, _) if place.is_in_frame() && !live.contains_any_in_range(frame_bytes(place)));
            liveness.step_back(inst, &mut live);
            !is_dead
        });
        insts.reverse();
    }
}
