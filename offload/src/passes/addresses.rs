//! Constant displacements of pointers, which are free in an access and cost four words on their own.

use cranelift_entity::SecondaryMap;
use xdpfit_bpf::{AluOp, Width};

use crate::ir::uses::Uses;
use crate::ir::{Block, Body, Inst, Location, Op, Space, Value, Var, ssa};

/// The offsets that a command to the card's memory holds by itself.
const FREE_OFFSETS: std::ops::RangeInclusive<i64> = 0..=127;

/// Moves displacements past other additions and into the accesses. Accesses through one pointer then have
/// one base, which shows which are neighbours and lets the driver serve loads from one read.
///
/// ```text
/// v2 = pointer.add64 v1, 14
/// v3 = load packet[v2 + 9; 1]    =>    v3 = load packet[v1 + 23; 1]
/// ```
pub(crate) fn fold(body: &mut Body) {
    let mut uses = Uses::of(body);
    for block in body.graph().order().to_vec() {
        let mut insts = Vec::new();
        for mut inst in std::mem::take(&mut body[block].insts) {
            inst.op.places_mut().into_iter().for_each(|place| fold_into(place, &uses));
            if let Op::Pointer { width, op, left, right } = inst.op {
                let mut define = |op: Op| {
                    let var = body.new_var();
                    insts.push(Inst::assign(var, op, inst.origin));
                    var
                };
                inst.op = folded(width, op, left, right, &uses, &mut define).unwrap_or(inst.op);
            }
            if let Some(dst) = inst.dst {
                uses.definitions[dst] = Some(inst.op.clone());
            }
            insts.push(inst);
        }
        body[block].insts = insts;
    }
    ssa::clean(body);
}

fn fold_into(place: &mut Location, uses: &Uses) {
    let old = i64::from(place.offset);
    let (base, offset) = match uses.definition(place.base) {
        Some(&Op::FrameAddress(distance)) if old + i64::from(distance) + i64::from(place.bytes) <= 0 => {
            place.space = Space::Stack;
            (Var::FRAME.into(), old + i64::from(distance))
        }
        Some(op) if let Some((base, distance)) = op.displacement() => (base, old.saturating_add(distance)),
        _ => return,
    };
    let is_no_dearer = match place.space {
        Space::Packet | Space::Map(_) => FREE_OFFSETS.contains(&offset) || !FREE_OFFSETS.contains(&old),
        Space::Stack => true,
        Space::Context | Space::Unknown => false,
    };
    if is_no_dearer && i16::try_from(offset).is_ok() {
        (place.base, place.offset) = (base, offset as i32);
    }
}

fn folded(
    width: Width,
    op: AluOp,
    left: Value,
    right: Value,
    uses: &Uses,
    define: &mut impl FnMut(Op) -> Var,
) -> Option<Op> {
    let earlier = uses.definition(left);
    let displaced = earlier.and_then(Op::displacement);
    match (width, op, right) {
        (Width::W64, AluOp::Add | AluOp::Sub, Value::Const(amount)) => {
            let distance =
                i64::from(i32::try_from(amount as i64).ok()?) * if op == AluOp::Add { 1 } else { -1 };
            Some(match (earlier, displaced) {
                _ if distance == 0 => Op::copy(left),
                (Some(&Op::FrameAddress(offset)), _) => {
                    Op::FrameAddress(offset.checked_add(distance.try_into().ok()?)?)
                }
                (_, Some((base, before))) => Op::displace(base, before.wrapping_add(distance)),
                _ => Op::displace(left, distance),
            })
        }
        (Width::W64, AluOp::Add, Value::Var(_)) => {
            let (base, distance) = displaced?;
            Some(Op::displace(define(Op::Pointer { width, op, left: base, right }), distance))
        }
        // The position of an element of an array on the stack is its index again.
        (_, AluOp::Sub, _) => {
            let &Op::FrameAddress(from) = uses.definition(right)? else { return None };
            let (pointer, distance) = displaced.unwrap_or((left, 0));
            let (start, index) = match *uses.definition(pointer)? {
                Op::FrameAddress(start) => (start, Value::Const(0)),
                Op::Pointer { width: Width::W64, op: AluOp::Add, left, right } => {
                    match *uses.definition(left)? {
                        Op::FrameAddress(start) => (start, right),
                        _ => return None,
                    }
                }
                _ => return None,
            };
            Some(Op::alu(
                width,
                AluOp::Add,
                index,
                distance.wrapping_add(i64::from(start) - i64::from(from)) as u64,
            ))
        }
        _ => None,
    }
}

/// Makes each check of the packet's length from the pointer of the one before, which can be changed in
/// place, and not from a copy of the packet's start.
///
/// ```text
/// v2 = pointer.add64 v1, 14          v2 = pointer.add64 v1, 14
/// v3 = pointer.add64 v1, 34    =>    v3 = pointer.add64 v2, 20
/// ```
pub(crate) fn chain_probes(body: &mut Body) {
    let (graph, uses) = (body.graph(), Uses::of(body));
    // The latest probe on the way to the end of each block, as (probe, base, distance).
    let mut latest = SecondaryMap::<Block, Option<(Var, Value, i64)>>::new();
    for &block in graph.order() {
        let mut probe = graph.only_predecessor(block).and_then(|above| latest[above]);
        let compared = body[block].end.reads();
        for inst in &mut body[block].insts {
            match (inst.dst, inst.op.displacement()) {
                (Some(dst), Some((base, distance))) if uses.counts[dst] == 1 && compared.contains(&dst) => {
                    if let Some((earlier, _, before)) =
                        probe.filter(|&(_, from, before)| from == base && before < distance)
                    {
                        inst.op = Op::displace(earlier, distance.wrapping_sub(before));
                    }
                    probe = Some((dst, base, distance));
                }
                _ if matches!(inst.op, Op::Call(..)) => probe = None,
                _ => {}
            }
        }
        latest[block] = probe;
    }
}
