//! Values that pass through the frame for no reason that still holds, such as the compiler's spills.

use std::collections::BTreeMap;
use std::ops::Range;

use xdpfit_bpf::helper::Arg;
use xdpfit_bpf::{AluOp, Size, Slot, Width};

use crate::ir::liveness::{Liveness, holds_any};
use crate::ir::{Area, Argument, Body, Callee, Inst, Location, Op, Space, Value, Var, mask, ssa};

/// How many of the latest stores are looked through for each load.
const MAX_REMEMBERED: usize = 128;

/// The part of the frame that may be reached through pointers, in whole slots of 8 bytes. Nothing can see how
/// the rest is laid out. The function is in SSA form.
pub(crate) fn exposed(body: &Body) -> Range<i32> {
    let whole = -(body.frame_bytes() as i32)..0;
    if !body.insts().any(|inst| matches!(inst.op, Op::FrameAddress(_))) {
        return 0..0;
    }
    if body.insts().any(may_reach_anywhere) {
        return whole;
    }
    let through_pointers =
        body.insts().filter(|inst| inst.op.accessed().is_none_or(|place| !place.is_in_frame()));
    let spans = through_pointers.flat_map(|inst| {
        let bytes = inst.op.accessed().map_or(1, |place| place.bytes);
        inst.reach
            .iter()
            .filter(|reach| reach.area == Area::Frame)
            .map(move |reach| reach.offsets.span(bytes))
    });
    let Some(hull) = spans.reduce(|one, other| one.start.min(other.start)..one.end.max(other.end)) else {
        return 0..0;
    };
    let within = |offset: i64| offset.clamp(whole.start.into(), 0) as i32;
    within(hull.start) & !7..(within(hull.end) + 7) & !7
}

/// Whether `inst` may use a pointer into the frame, with nothing to say where that points.
pub(crate) fn may_reach_anywhere(inst: &Inst) -> bool {
    let is_unknown = inst.reach.is_empty()
        || inst.reach.iter().any(|reach| matches!(reach.area, Area::Other | Area::Record));
    match &inst.op {
        Op::Call(Callee::Helper(helper), arguments) => {
            is_unknown
                && arguments.iter().any(|&(reg, argument)| {
                    let demand = helper.signature().and_then(|signature| signature.args.get(reg.index() - 1));
                    let takes_no_memory = matches!(
                        demand,
                        Some(Arg::Any | Arg::Int | Arg::Context | Arg::Size | Arg::SizeOrZero)
                    );
                    matches!(argument, Argument::Value(Value::Var(_))) && !takes_no_memory
                })
        }
        Op::Call(Callee::Function(_), _) => true,
        Op::Call(Callee::Atomic { .. }, _) => is_unknown,
        op => {
            let may_be_frame = |place: Location| {
                !place.is_in_frame() && matches!(place.space, Space::Stack | Space::Unknown)
            };
            op.accessed().is_some_and(may_be_frame) && is_unknown
        }
    }
}

pub(crate) fn overlap(one: &Range<i32>, other: &Range<i32>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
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
///
/// ```text
/// store stack[r10 - 8; 8], v1
/// v2 = load stack[r10 - 8; 8]    =>    return v1
/// return v2
/// ```
pub(crate) fn promote(body: &mut Body) {
    let exposed = exposed(body);
    let is_plain = |range: &Range<i32>, (place, op): &(Location, &Op)| match op {
        Op::Store(..) => place.range() == *range,
        _ => matches!(op, Op::Load(_)),
    };
    let plain = objects(body).into_iter().filter(|(range, members)| {
        !overlap(range, &exposed) && members.iter().all(|member| is_plain(range, member))
    });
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
///
/// ```text
/// store stack[r10 - 4; 4], v1          store stack[r10 - 4; 4], v1
/// v2 = load stack[r10 - 4; 2]    =>    v2 = and32 v1, 0xffff
/// ```
pub(crate) fn forward_stores(body: &mut Body) {
    for block in body.blocks.keys() {
        let (mut insts, mut stored) = (Vec::new(), Vec::<(Location, Value)>::new());
        for mut inst in std::mem::take(&mut body[block].insts) {
            stored.retain(|&(place, _)| inst.op.preserves(place));
            stored.drain(..stored.len().saturating_sub(MAX_REMEMBERED));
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

/// Removes the stores to the frame that nothing reads. This works in any form.
///
/// ```text
/// store stack[r10 - 4; 4], 0
/// store stack[r10 - 4; 4], v1    =>    store stack[r10 - 4; 4], v1
/// ```
pub(crate) fn remove_dead_stores(body: &mut Body, exposed: &Range<i32>) {
    let graph = body.graph();
    let liveness = Liveness::of_frame(body, &graph);
    for &block in graph.order() {
        let mut live = liveness.after_insts(body, block);
        let insts = &mut body[block].insts;
        insts.reverse();
        insts.retain(|inst| {
            let is_unread =
                |to: Location| to.is_in_frame() && !overlap(&to.range(), exposed) && !holds_any(&live, to);
            let is_dead = matches!(inst.op, Op::Store(to, _) if is_unread(to));
            liveness.step_back(inst, &mut live);
            !is_dead
        });
        insts.reverse();
    }
}
