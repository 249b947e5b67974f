//! What can be saved only once registers are known.
//!
//! ```text
//! if eq32 r1, 6 goto block2 else block1          r0 = copy32 1
//! block1: r0 = copy32 1; goto block3       =>    if eq32 r1, 6 goto block2 else block3
//! ```

use cranelift_entity::{EntityRef, SecondaryMap};
use xdpfit_bpf::{AluOp, Cond, Reg, Width};

use crate::ir::liveness::Liveness;
use crate::ir::{Block, Body, End, Inst, Op, Test, Value, Var};

/// The constants that R0 to R9 are known to hold.
type Constants = [Option<u64>; 10];

pub(crate) fn improve(body: &mut Body) {
    hoist_moves(body);
    reuse_constants(body);
    body.tidy_graph();
}

/// A block that only makes moves on the way to a join costs a jump. Where the other side of the branch does
/// not mind, the moves can come before the branch.
fn hoist_moves(body: &mut Body) {
    let graph = body.graph();
    let liveness = Liveness::of_variables(body, &graph);
    for &block in graph.order() {
        let end = body[block].end;
        let End::Branch { taken, otherwise, .. } = end else { continue };
        let can_hoist = |&(side, other): &(Block, Block)| {
            let is_harmless = |inst: &Inst| {
                let is_unread =
                    |dst: Var| !liveness.is_live_before(other, dst) && !end.reads().contains(&dst);
                matches!(inst.op, Op::Copy(..)) && inst.dst.is_some_and(is_unread)
            };
            let leads_to_join = matches!(body[side].end, End::Goto(_));
            graph.only_predecessor(side).is_some()
                && leads_to_join
                && body[side].insts.iter().all(is_harmless)
        };
        if let Some((side, _)) = [(taken, otherwise), (otherwise, taken)].into_iter().find(can_hoist) {
            let mut moves = std::mem::take(&mut body[side].insts);
            body[block].insts.append(&mut moves);
        }
    }
    body.tidy_graph();
}

/// Setting a register takes two words. One that holds the constant already takes none, and one that differs
/// in its low byte takes one.
fn reuse_constants(body: &mut Body) {
    let graph = body.graph();
    let mut at_end = SecondaryMap::<Block, Constants>::new();
    for &block in graph.order() {
        // A block that is not yet visited knows nothing, which is right for the way back round a loop.
        let incoming =
            graph.predecessors(block).iter().map(|&from| along_edge(at_end[from], body[from].end, block));
        let agreed = |one: Constants, other: Constants| {
            std::array::from_fn(|reg| one[reg].filter(|_| one[reg] == other[reg]))
        };
        let mut known = incoming.reduce(agreed).unwrap_or_default();
        body[block].insts.retain_mut(|inst| {
            if matches!(inst.op, Op::Call(..)) {
                Reg::ARGUMENTS.into_iter().for_each(|reg| known[reg.index()] = None);
            }
            let Some(dst) = inst.dst else { return true };
            let new = if let Op::Copy(_, value) = inst.op { value.constant() } else { None };
            match std::mem::replace(&mut known[dst.index()], new).zip(new).map(|(old, new)| old ^ new) {
                Some(0) => return false,
                Some(difference @ ..=0xff) => inst.op = Op::alu(Width::W64, AluOp::Xor, dst, difference),
                _ => {}
            }
            true
        });
        at_end[block] = known;
    }
}

fn along_edge(mut known: Constants, end: End, to: Block) -> Constants {
    if let End::Branch {
        test: Test { width: Width::W64, cond, left: Value::Var(left), right: Value::Const(0) },
        taken,
        ..
    } = end
        && cond == if to == taken { Cond::Eq } else { Cond::Ne }
    {
        known[left.index()] = Some(0);
    }
    known
}
