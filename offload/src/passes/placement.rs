//! Where instructions go: close to their uses, so that fewer values wait in registers, and packet loads
//! next to each other, so that the driver serves them from one read.

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;

use crate::ir::{Block, Body, Inst, Op, Space, Var};

/// How many instructions a packet load may pass to join the one before.
const HOIST_REACH: usize = 12;

/// Whether it gives the same wherever it runs.
fn is_movable(op: &Op) -> bool {
    matches!(op, Op::Alu { .. } | Op::Swap(..) | Op::FrameAddress(_) | Op::Map(_))
        || op.displacement().is_some()
}

/// Moves each operation on at most one variable down to the nearest block that all its uses have in common,
/// unless that is in a loop.
///
/// ```text
/// v2 = rsh32 v1, 4
/// if eq32 v0, 0: return 1    =>    if eq32 v0, 0: return 1
/// return v2                        v2 = rsh32 v1, 4; return v2
/// ```
pub(crate) fn sink(body: &mut Body) {
    let graph = body.graph();
    let mut needed_by = SecondaryMap::<Var, Option<Block>>::new();
    let note = |needed_by: &mut SecondaryMap<Var, Option<Block>>, var: Var, block| {
        needed_by[var] = Some(
            needed_by[var]
                .map_or(block, |other| graph.common_dominator(block, other).unwrap_or(Block::ENTRY)),
        );
    };
    for inst in body.insts() {
        let Op::Phi(incoming) = &inst.op else { continue };
        incoming
            .iter()
            .filter_map(|&(from, value)| Some((from, value.var()?)))
            .for_each(|(from, var)| note(&mut needed_by, var, from));
    }
    for &block in graph.order().iter().rev() {
        body[block].end.reads().into_iter().for_each(|var| note(&mut needed_by, var, block));
        let mut kept = Vec::new();
        for inst in std::mem::take(&mut body[block].insts).into_iter().rev() {
            let reads = if inst.is_phi() { Default::default() } else { inst.op.reads() };
            let wanted =
                inst.dst.and_then(|dst| needed_by[dst]).filter(|_| is_movable(&inst.op) && reads.len() <= 1);
            let home = wanted.filter(|&home| !graph.is_in_cycle(home)).unwrap_or(block);
            reads.into_iter().for_each(|var| note(&mut needed_by, var, home));
            if home == block {
                kept.push(inst);
            } else {
                let insts = &mut body[home].insts;
                insts.insert(insts.partition_point(Inst::is_phi), inst);
            }
        }
        kept.reverse();
        body[block].insts = kept;
    }
}

/// Puts off each operation in a block until something needs it, and computes the deeper operand first.
///
/// ```text
/// v2 = rsh32 v1, 8               v3 = rsh32 v1, 16
/// v3 = rsh32 v1, 16        =>    store packet[v0; 1], v3
/// store packet[v0; 1], v3        v2 = rsh32 v1, 8
/// ```
pub(crate) fn compute_on_demand(body: &mut Body) {
    for block in body.blocks.values_mut() {
        let (mut waiting, mut depths) =
            (FxHashMap::<Var, Inst>::default(), FxHashMap::<Var, usize>::default());
        let (mut insts, mut in_order) = (Vec::new(), Vec::new());
        for inst in std::mem::take(&mut block.insts) {
            match inst.dst {
                Some(dst) if is_movable(&inst.op) => {
                    let deepest = inst.op.reads().iter().filter_map(|var| depths.get(var).copied()).max();
                    depths.insert(dst, deepest.map_or(0, |depth| depth + 1));
                    in_order.push(dst);
                    waiting.insert(dst, inst);
                }
                _ if inst.is_phi() => insts.push(inst),
                _ => {
                    // What waited past a call would keep its operands in the few registers that outlast one.
                    let is_call = matches!(inst.op, Op::Call(..));
                    let needed =
                        if is_call { std::mem::take(&mut in_order) } else { inst.op.reads().to_vec() };
                    compute(needed, &mut waiting, &depths, &mut insts);
                    insts.push(inst);
                }
            }
        }
        compute(in_order, &mut waiting, &depths, &mut insts);
        block.insts = insts;
    }
}

fn compute(
    mut pending: Vec<Var>,
    waiting: &mut FxHashMap<Var, Inst>,
    depths: &FxHashMap<Var, usize>,
    insts: &mut Vec<Inst>,
) {
    pending.sort_by_key(|var| depths.get(var));
    while let Some(&var) = pending.last() {
        let operands = waiting.get(&var).map(|inst| inst.op.reads()).unwrap_or_default();
        match operands.into_iter().filter(|var| waiting.contains_key(var)).max_by_key(|var| depths[var]) {
            Some(operand) => pending.push(operand),
            None => {
                pending.pop();
                insts.extend(waiting.remove(&var));
            }
        }
    }
}

/// Moves each packet load up to the one before, past the other loads and stores that would end the
/// driver's shared read. The first of a block goes to its top, to join the read of the block before.
///
/// ```text
/// v1 = load packet[v0 + 0; 2]          v1 = load packet[v0 + 0; 2]
/// v2 = load stack[r10 - 4; 4]    =>    v3 = load packet[v0 + 2; 2]
/// v3 = load packet[v0 + 2; 2]          v2 = load stack[r10 - 4; 4]
/// ```
pub(crate) fn group_packet_loads(body: &mut Body) {
    let ends_read = |op: &Op| match *op {
        Op::Load(_) | Op::Transfer { .. } => true,
        Op::Store(place, _) => place.space == Space::Packet,
        _ => false,
    };
    for block in body.blocks.values_mut() {
        let insts = &mut block.insts;
        for index in 0..insts.len() {
            let Op::Load(place) = insts[index].op else { continue };
            let is_relative = |inst: &Inst| matches!(inst.op, Op::Load(other) if other.base == place.base);
            let start = insts[..index]
                .iter()
                .rposition(|inst| is_relative(inst) || inst.is_phi())
                .map_or(0, |other| other + 1);
            let passed = &insts[start..index];
            let can_pass = |inst: &Inst| {
                inst.op.preserves(place)
                    && inst.dst != place.base.var()
                    && !matches!(inst.op, Op::Parameter(_))
            };
            let is_worthwhile = place.space == Space::Packet && passed.iter().any(|inst| ends_read(&inst.op));
            if is_worthwhile && passed.len() <= HOIST_REACH && passed.iter().all(can_pass) {
                insts[start..=index].rotate_right(1);
            }
        }
    }
}
