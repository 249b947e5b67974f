//! Fewer comparisons.

use cranelift_entity::SecondaryMap;
use xdpfit_bpf::{Cond, Size, Width};

use crate::ir::uses::Uses;
use crate::ir::{Block, Body, End, Inst, Op, Space, Value, Var, ssa};

/// Computes what follows a choice among constants for each choice instead, where that is free: arithmetic
/// with other constants, or a return.
///
/// ```text
/// block3: v1 = phi block1: 0, block2: 1          block1: return 1
///         v2 = add32 v1, 1                 =>    block2: return 2
///         return v2
/// ```
pub(crate) fn specialize_joins(body: &mut Body) {
    let uses = Uses::of(body);
    for &block in body.graph().order() {
        while fold_into_phi(body, block, &uses) {}
        let ([Inst { dst, op: Op::Phi(incoming), .. }], End::Return(Some(result))) =
            (&body[block].insts[..], body[block].end)
        else {
            continue;
        };
        if result.var() == *dst {
            for (from, value) in incoming.clone() {
                let exit = body.add_block(End::Return(Some(value)), body[block].origin);
                body.redirect(from, block, exit);
            }
        }
    }
    ssa::clean(body);
}

/// Applies arithmetic that is the only use of a phi of constants to those constants.
fn fold_into_phi(body: &mut Body, block: Block, uses: &Uses) -> bool {
    let insts = &mut body[block].insts;
    let found = insts.iter().enumerate().find_map(|(user, inst)| {
        let Op::Alu { width, op, left: Value::Var(left), right: Value::Const(right) } = inst.op else {
            return None;
        };
        let phi = insts.iter().take_while(|inst| inst.is_phi()).position(|phi| phi.dst == Some(left))?;
        let Op::Phi(incoming) = &insts[phi].op else { return None };
        let apply =
            |&(from, value): &(Block, Value)| Some((from, op.apply(width, value.constant()?, right).into()));
        Some((
            user,
            phi,
            incoming.iter().map(apply).collect::<Option<_>>().filter(|_| uses.counts[left] == 1)?,
        ))
    });
    let Some((user, phi, incoming)) = found else { return false };
    insts[phi].dst = insts.remove(user).dst;
    insts[phi].op = Op::Phi(incoming);
    true
}

/// A comparison that shows `bytes` from `pointer` to lie before `end`.
#[derive(Clone, Copy)]
pub(crate) struct BoundsCheck {
    probe: Var,
    pub(crate) pointer: Value,
    pub(crate) bytes: i64,
    pub(crate) end: Value,
    pub(crate) inside: Block,
    outside: Block,
}

impl BoundsCheck {
    pub(crate) fn ending(block: Block, body: &Body, uses: &Uses) -> Option<Self> {
        let End::Branch { test, taken, otherwise } = body[block].end else { return None };
        let (probe, end, inside, outside) = match test.cond {
            Cond::Gt => (test.left, test.right, otherwise, taken),
            Cond::Le => (test.left, test.right, taken, otherwise),
            Cond::Lt => (test.right, test.left, otherwise, taken),
            Cond::Ge => (test.right, test.left, taken, otherwise),
            _ => return None,
        };
        let (pointer, bytes) = uses.definition(probe)?.displacement()?;
        let loads_end = |op: &Op| matches!(op, Op::Load(place) if place.space == Space::Context && place.size() == Size::Word);
        let is_check = test.width == Width::W64
            && (0..=0xffff).contains(&bytes)
            && uses.definition(end).is_some_and(loads_end);
        is_check.then_some(Self { probe: probe.var()?, pointer, bytes, end, inside, outside })
    }
}

/// Removes a check of the packet's length if an earlier one covers it, or can be made to: that is when
/// nothing happens between the two, and every way out between them does what failing them does.
///
/// ```text
/// if data + 14 > end: return 2
/// if data + 34 > end: return 2    =>    if data + 34 > end: return 2
/// ```
pub(crate) fn merge_bounds_checks(body: &mut Body) {
    let (graph, uses) = (body.graph(), Uses::of(body));
    let mut checks = SecondaryMap::<Block, Option<BoundsCheck>>::new();
    for &block in graph.order() {
        let Some(check) = BoundsCheck::ending(block, body, &uses) else { continue };
        checks[block] = Some(check);
        let (mut below, mut can_fail_early) = (block, true);
        while let Some(above) = graph.only_predecessor(below) {
            let others = body[above].end.successors().into_iter().filter(|&next| next != below);
            can_fail_early &= !body[below].insts.iter().any(|inst| inst.op.has_effect())
                && others.into_iter().all(|other| are_alike(body, other, check.outside));
            let is_related = |earlier: &BoundsCheck| {
                (earlier.pointer, earlier.end, earlier.inside) == (check.pointer, check.end, below)
            };
            if let Some(earlier) = checks[above].as_mut().filter(|earlier| is_related(earlier)) {
                if earlier.bytes < check.bytes && can_fail_early && uses.counts[earlier.probe] == 1 {
                    earlier.bytes = check.bytes;
                    let definition = body.insts_mut().filter(|inst| inst.dst == Some(earlier.probe));
                    definition.for_each(|inst| inst.op = Op::displace(check.pointer, check.bytes));
                }
                if earlier.bytes >= check.bytes {
                    (body[block].end, checks[block]) = (End::Goto(check.inside), None);
                    break;
                }
            }
            below = above;
        }
    }
    ssa::clean(body);
}

/// Whether going to either block does the same, wherever from.
fn are_alike(body: &Body, one: Block, other: Block) -> bool {
    let only_returns = |block: Block| {
        body[block].insts.is_empty() && matches!(body[block].end, End::Return(Some(Value::Const(_))))
    };
    only_returns(one) && only_returns(other) && body[one].end == body[other].end
}
