//! Into and out of single assignment, and the clean-up that every pass over that form relies on.
//!
//! Each join gets a phi for every live variable, and those that merge nothing are then removed.

use cranelift_entity::{EntitySet, SecondaryMap};
use rustc_hash::FxHashMap;

use super::liveness::Liveness;
use super::{Block, Body, Inst, Op, Value, Var};

/// Stands in for a variable that was never assigned: the verifier has shown that no path reads it.
const UNDEFINED: Value = Value::Const(0);

pub(crate) fn enter(body: &mut Body) {
    body.tidy_graph();
    let graph = body.graph();
    let liveness = Liveness::of_variables(body, &graph);
    let mut at_end = SecondaryMap::<Block, FxHashMap<Var, Value>>::new();
    let lookup = |names: &FxHashMap<Var, Value>, var| names.get(&var).copied().unwrap_or(UNDEFINED);
    // Every variable gets a new name, so the numbers can start again.
    body.vars = Var::FRAME.0 + 1;

    for &block in graph.order() {
        let mut names = FxHashMap::from_iter([(Var::FRAME, Value::Var(Var::FRAME))]);
        let mut insts = Vec::new();
        for old in liveness.variables_before(block).filter(|_| block != Block::ENTRY) {
            if let Some(from) = graph.only_predecessor(block) {
                names.insert(old, lookup(&at_end[from], old));
            } else {
                let (new, incoming) = (body.new_var(), graph.predecessors(block).iter());
                insts.push(Inst::assign(
                    new,
                    Op::Phi(incoming.map(|&from| (from, old.into())).collect()),
                    body[block].origin,
                ));
                names.insert(old, new.into());
            }
        }
        let rename =
            |value: &mut Value, names: &_| *value = value.var().map_or(*value, |var| lookup(names, var));
        for mut inst in std::mem::take(&mut body[block].insts) {
            inst.op.operands_mut().into_iter().for_each(|value| rename(value, &names));
            if let Some(dst) = &mut inst.dst {
                let old = std::mem::replace(dst, body.new_var());
                names.insert(old, (*dst).into());
            }
            insts.push(inst);
        }
        body[block].insts = insts;
        body[block].end.operands_mut().into_iter().for_each(|value| rename(value, &names));
        at_end[block] = names;
    }
    for inst in body.insts_mut() {
        let Op::Phi(incoming) = &mut inst.op else { continue };
        for (from, value) in incoming {
            *value = value.var().map_or(*value, |old| lookup(&at_end[*from], old));
        }
    }
    clean(body);
}

/// Replaces each phi by a variable of its own that the predecessors assign, and returns those variables,
/// each with the one that the phi defined. Having its own, no phi can disturb another.
pub(crate) fn leave(body: &mut Body) -> Vec<(Var, Var)> {
    let mut carriers = Vec::new();
    for block in body.blocks.keys() {
        if !body.has_phis(block) {
            continue;
        }
        let Op::Phi(incoming) = body[block].insts[0].op.clone() else { continue };
        for (from, _) in incoming {
            if body[from].end.successors().len() > 1 {
                body.split_edge(from, block);
            }
        }
        for index in 0..body[block].insts.len() {
            let Inst { dst: Some(dst), op: Op::Phi(incoming), .. } = body[block].insts[index].clone() else {
                break;
            };
            let carrier = body.new_var();
            carriers.push((carrier, dst));
            body[block].insts[index].op = Op::copy(carrier);
            for (from, value) in incoming {
                let copy = Inst::assign(carrier, Op::copy(value), body[from].origin);
                body[from].insts.push(copy);
            }
        }
    }
    carriers
}

/// Removes copies, phis that merge nothing, unused results and needless blocks.
pub(crate) fn clean(body: &mut Body) {
    loop {
        let size = |body: &Body| {
            body.blocks.values().map(|block| block.insts.len() + block.end.successors().len()).sum()
        };
        let before: usize = size(body);
        body.tidy_graph();
        propagate_copies(body);
        remove_unused(body);
        if size(body) == before {
            return;
        }
    }
}

fn propagate_copies(body: &mut Body) {
    let mut same_as = SecondaryMap::<Var, Option<Value>>::new();
    let resolve = |mut value: Value, same_as: &SecondaryMap<Var, Option<Value>>| {
        while let Some(earlier) = value.var().and_then(|var| same_as[var]) {
            value = earlier;
        }
        value
    };
    let order = body.graph().order().to_vec();
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for inst in order.iter().flat_map(|&block| &body[block].insts) {
            let Some(dst) = inst.dst.filter(|&dst| same_as[dst].is_none()) else { continue };
            same_as[dst] = match &inst.op {
                Op::Copy(_, value) => Some(resolve(*value, &same_as)),
                Op::Phi(incoming) => {
                    let values = incoming.iter().map(|&(_, value)| resolve(value, &same_as));
                    let mut others = values.filter(|&value| value != dst.into());
                    others.next().filter(|&first| others.all(|value| value == first))
                }
                _ => None,
            };
            changed |= same_as[dst].is_some();
        }
    }
    body.for_each_operand(|value| *value = resolve(*value, &same_as));
}

fn remove_unused(body: &mut Body) {
    let mut definitions = SecondaryMap::<Var, Option<&Op>>::new();
    let mut pending = Vec::from_iter(body.blocks.values().flat_map(|block| block.end.reads()));
    for inst in body.insts() {
        if inst.op.must_run() {
            pending.extend(inst.op.reads());
        } else if let Some(dst) = inst.dst {
            definitions[dst] = Some(&inst.op);
        }
    }
    let mut needed = EntitySet::new();
    while let Some(var) = pending.pop() {
        if needed.insert(var) {
            pending.extend(definitions[var].into_iter().flat_map(Op::reads));
        }
    }
    for block in body.blocks.values_mut() {
        block.insts.retain(|inst| inst.op.must_run() || inst.dst.is_some_and(|dst| needed.contains(dst)));
    }
}
