//! Cheaper comparisons, and fewer of them.

use cranelift_entity::SecondaryMap;
use xdpfit_bpf::{Cond, Size, Width};

use super::arithmetic::Knowledge;
use crate::ir::bits::Bit;
use crate::ir::graph::Graph;
use crate::ir::uses::Uses;
use crate::ir::{Block, Body, End, LOW, Op, Space, Test, Value, Var, mask, ssa};

pub(super) fn simplified(
    mut test: Test,
    taken: Block,
    otherwise: Block,
    known: &Knowledge,
    is_timid: bool,
) -> End {
    if let Some(holds) = test.outcome() {
        return End::Goto(if holds { taken } else { otherwise });
    }
    if test.left.constant().is_some() {
        test = Test::new(test.width, test.cond.swapped(), test.right, test.left);
    }
    let is_guarded =
        [test.left, test.right].iter().filter_map(|value| value.var()).any(|var| known.uses.is_guarded(var));
    if is_guarded && is_timid {
        return End::Branch { test, taken, otherwise };
    }
    if let Some(equal) = on_source(test, known).filter(|_| !is_guarded) {
        // `Set` holds where the value is not equal to zero.
        let is_reversed = (test.cond == Cond::Ne) != equal.is_negated;
        let (taken, otherwise) = if is_reversed { (otherwise, taken) } else { (taken, otherwise) };
        return End::Branch { test: narrowed(equal.test, known, false), taken, otherwise };
    }
    End::Branch { test: narrowed(test, known, is_guarded), taken, otherwise }
}

fn narrowed(test: Test, known: &Knowledge, is_guarded: bool) -> Test {
    let operands = [test.left, test.right].map(|value| known.provenance.bits(value));
    let [left, right] = operands.map(|bits| bits.possible());
    // Extending the sign keeps both orders, but the verifier would learn of the low half only.
    let extends_sign =
        !is_guarded && operands.iter().all(|bits| bits.0[32..].iter().all(|&bit| bit == bits.0[31]));
    let fits = match test.cond {
        Cond::Set => left & right <= LOW,
        cond if cond.is_signed() => left | right <= LOW >> 1,
        _ => left | right <= LOW,
    };
    if fits || extends_sign { Test { width: Width::W32, ..test } } else { test }
}

/// A test that holds just when a value equals a constant or, if `is_negated`, just when it does not.
struct Equality {
    test: Test,
    is_negated: bool,
}

/// Compares the variable that a value was masked, shifted or swapped from, so that those steps can go.
fn on_source(test: Test, known: &Knowledge) -> Option<Equality> {
    let expected = test.right.constant().filter(|_| matches!(test.cond, Cond::Eq | Cond::Ne))?;
    let (bits, compared) = (known.provenance.bits(test.left), mask(test.width.size()));
    let source = bits.first_source(compared).filter(|&source| Value::Var(source) != test.left)?;
    let is_sole_use = matches!(known.uses.sole_definition(test.left), Some(Op::Alu { .. } | Op::Swap(..)));
    let (mut selected, mut ones) = (0u64, 0u64);
    for (position, &bit) in bits.0[..test.width.bits() as usize].iter().enumerate() {
        let wanted = expected >> position & 1 != 0;
        match bit {
            Bit::Known(bit) if bit == wanted => {}
            Bit::Of { var, index, inverted } if var == source && selected >> index & 1 == 0 => {
                selected |= 1 << index;
                ones |= u64::from(wanted != inverted) << index;
            }
            _ => return None,
        }
    }
    let (cond, right, is_negated) = match ones {
        _ if known.provenance.possible(source) & !selected == 0 => (Cond::Eq, ones, false),
        _ if selected > LOW => return None,
        0 => (Cond::Set, selected, true),
        _ if selected.is_power_of_two() => (Cond::Set, selected, false),
        _ => return None,
    };
    is_sole_use.then_some(Equality { test: Test::new(Width::W64, cond, source, right), is_negated })
}

/// Computes what follows a choice among constants for each choice instead, where that is free: arithmetic
/// with other constants, a comparison, or a return.
pub(crate) fn specialize_joins(body: &mut Body) {
    let mut uses = Uses::of(body);
    for block in Graph::of(body).order {
        while fold_into_phi(body, block, &uses) {}
        let data = &body[block];
        let (incoming, phi) = match &data.insts[..] {
            [only] if let (Some(dst), Op::Phi(incoming)) = (only.dst, &only.op) => (incoming.clone(), dst),
            _ => continue,
        };
        let (end, origin) = (data.end, data.origin);
        if uses.counts[phi] != 1 || !end.reads().contains(&phi) {
            continue;
        }
        for (from, value) in incoming {
            let mut end = end;
            end.operands_mut()
                .into_iter()
                .filter(|operand| **operand == phi.into())
                .for_each(|operand| *operand = value);
            let end = match end {
                End::Branch { test, taken, otherwise } => match test.outcome() {
                    Some(holds) => End::Goto(if holds { taken } else { otherwise }),
                    None => continue,
                },
                _ => end,
            };
            let copy = body.add_block(end, origin);
            body.redirect(from, block, copy);
            for next in end.successors() {
                for inst in &mut body[next].insts {
                    let Op::Phi(incoming) = &mut inst.op else { break };
                    let inherited =
                        incoming.iter().find(|(from, _)| *from == block).map(|&(_, value)| (copy, value));
                    inherited
                        .and_then(|(_, value)| value.var())
                        .into_iter()
                        .for_each(|var| uses.counts[var] += 1);
                    incoming.extend(inherited);
                }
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
struct BoundsCheck {
    probe: Var,
    pointer: Value,
    bytes: i64,
    end: Value,
    inside: Block,
    outside: Block,
}

impl BoundsCheck {
    fn ending(block: Block, body: &Body, uses: &Uses) -> Option<Self> {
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
pub(crate) fn merge_bounds_checks(body: &mut Body) {
    let (graph, uses) = (Graph::of(body), Uses::of(body));
    let mut checks = SecondaryMap::<Block, Option<BoundsCheck>>::new();
    for &block in &graph.order {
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
