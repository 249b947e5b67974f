//! What can be saved only once registers are known.
//!
//! ```text
//! if eq32 r1, 6 goto block2 else block1          r0 = copy32 1
//! block1: r0 = copy32 1; goto block3       =>    if eq32 r1, 6 goto block2 else block3
//! ```

use cranelift_entity::{EntityRef, SecondaryMap};
use xdpfit_bpf::{AluOp, Cond, Reg, Width};

use crate::ir::liveness::Liveness;
use crate::ir::{Block, Body, End, Inst, Location, Op, Space, Test, Value, Var};

/// What a register is known to hold.
#[derive(Clone, Copy, Default, PartialEq)]
enum Content {
    /// Perhaps a pointer, or nothing that may be read.
    #[default]
    Anything,
    Number,
    Constant(u64),
}

/// Those of R0 to R9.
type Contents = [Content; 10];

impl Content {
    fn of(op: &Op) -> Self {
        match *op {
            Op::Copy(_, Value::Const(number)) => Self::Constant(number),
            Op::Alu { .. } | Op::Swap(..) => Self::Number,
            Op::Load(place) if matches!(place.space, Space::Packet | Space::Map(_)) => Self::Number,
            _ => Self::Anything,
        }
    }

    fn or(self, other: Self) -> Self {
        match (self, other) {
            _ if self == other => self,
            (Self::Anything, _) | (_, Self::Anything) => Self::Anything,
            _ => Self::Number,
        }
    }
}

pub(crate) fn improve(body: &mut Body) {
    hoist_moves(body);
    reuse_constants(body);
    body.blocks.values_mut().for_each(|block| skip_reloads(&mut block.insts));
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

/// Setting a register takes two words. One that holds the constant already takes none. It takes one if the two differ
/// only in their low bytes, or if any number is to become 0.
fn reuse_constants(body: &mut Body) {
    let graph = body.graph();
    let mut at_end = SecondaryMap::<Block, Contents>::new();
    for &block in graph.order() {
        // A block that is not yet visited knows nothing, which is right for the way back round a loop.
        let incoming =
            graph.predecessors(block).iter().map(|&from| along_edge(at_end[from], body[from].end, block));
        let agreed = |one: Contents, other: Contents| std::array::from_fn(|reg| one[reg].or(other[reg]));
        let mut known = incoming.reduce(agreed).unwrap_or_default();
        body[block].insts.retain_mut(|inst| {
            if matches!(inst.op, Op::Call(..)) {
                Reg::ARGUMENTS.into_iter().for_each(|reg| known[reg.index()] = Content::Anything);
            }
            let Some(dst) = inst.dst else { return true };
            let new = Content::of(&inst.op);
            match (std::mem::replace(&mut known[dst.index()], new), new) {
                (Content::Constant(old), Content::Constant(new)) if old == new => return false,
                (Content::Constant(old), Content::Constant(new)) if old ^ new <= 0xff => {
                    inst.op = Op::alu(Width::W64, AluOp::Xor, dst, old ^ new);
                }
                (Content::Constant(_) | Content::Number, Content::Constant(0)) => {
                    inst.op = Op::alu(Width::W32, AluOp::And, dst, 0);
                }
                _ => {}
            }
            true
        });
        at_end[block] = known;
    }
}

/// Removes each load of a spilled value into the register that still has it.
fn skip_reloads(insts: &mut Vec<Inst>) {
    let mut held = Vec::<(Var, Location)>::new();
    insts.retain(|inst| {
        let copy = match inst.op {
            Op::Load(place) => inst.dst.map(|reg| (reg, place)),
            Op::Store(place, value) => value.var().map(|reg| (reg, place)),
            _ => None,
        };
        let copy = copy.filter(|(_, place)| place.is_in_frame() && place.bytes == 8);
        if inst.dst.is_some() && copy.is_some_and(|copy| held.contains(&copy)) {
            return false;
        }
        held.retain(|&(reg, place)| inst.dst != Some(reg) && inst.op.preserves(place));
        held.extend(copy);
        true
    });
}

fn along_edge(mut known: Contents, end: End, to: Block) -> Contents {
    if let End::Branch {
        test: Test { width: Width::W64, cond, left: Value::Var(left), right: Value::Const(0) },
        taken,
        ..
    } = end
        && cond == if to == taken { Cond::Eq } else { Cond::Ne }
    {
        known[left.index()] = Content::Constant(0);
    }
    known
}
