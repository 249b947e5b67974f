//! The invariants of the IR, which are checked after each pass wherever debug assertions are on.

use cranelift_entity::SecondaryMap;

use super::graph::Graph;
use super::{Block, Body, Inst, Op, Value, Var};

/// What a function's variables are like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// Each is assigned once, before any use.
    Ssa,
    /// They are assigned freely, and there are no phis.
    Variables,
    /// The same, and all are registers.
    Registers,
}

/// Describes the first invariant that is broken.
pub(crate) fn validate(body: &Body, form: Form) -> Result<(), String> {
    let graph = body.graph();
    if !graph.predecessors(Block::ENTRY).is_empty() {
        return Err("the entry block has a predecessor".to_owned());
    }
    for &block in graph.order() {
        for inst in &body[block].insts {
            check_inst(body, inst, form).map_err(|fault| format!("`{inst}` in {block} {fault}"))?;
        }
        check_phis(body, &graph, block)?;
    }
    if form == Form::Ssa { check_definitions(body, &graph) } else { Ok(()) }
}

fn check_inst(body: &Body, inst: &Inst, form: Form) -> Result<(), &'static str> {
    let mut variables = inst.op.reads().into_iter().chain(inst.dst);
    let locations = inst.op.places();
    let frame = -(body.frame_bytes() as i32)..=0;
    let mut in_frame = locations.iter().filter(|location| location.is_in_frame());
    let is_access = matches!(inst.op, Op::Load(_) | Op::Store(..) | Op::AtomicAdd(..));
    let faults = [
        (inst.dst == Some(Var::FRAME), "assigns the frame pointer"),
        (inst.is_phi() && form != Form::Ssa, "is a phi outside SSA form"),
        (form == Form::Registers && variables.any(|var| var.reg().is_none()), "has no register"),
        (is_access && !matches!(locations[0].bytes, 1 | 2 | 4 | 8), "has a size that BPF lacks"),
        (
            in_frame
                .any(|location| !frame.contains(&location.offset) || !frame.contains(&location.range().end)),
            "lies outside the frame",
        ),
    ];
    faults.into_iter().find(|&(is_broken, _)| is_broken).map_or(Ok(()), |(_, fault)| Err(fault))
}

fn check_phis(body: &Body, graph: &Graph, block: Block) -> Result<(), String> {
    let insts = &body[block].insts;
    if let Some(late) = insts.iter().skip_while(|inst| inst.is_phi()).find(|inst| inst.is_phi()) {
        return Err(format!("`{late}` is not at the top of {block}"));
    }
    for inst in insts {
        let Op::Phi(incoming) = &inst.op else { break };
        let mut sources = Vec::from_iter(incoming.iter().map(|&(from, _)| from));
        sources.sort_by_key(|&from| graph.rank(from));
        if sources != graph.predecessors(block) {
            return Err(format!("`{inst}` does not match the predecessors of {block}"));
        }
    }
    Ok(())
}

/// Each variable has one definition, which dominates its uses.
fn check_definitions(body: &Body, graph: &Graph) -> Result<(), String> {
    let mut definitions = SecondaryMap::<Var, Option<(Block, usize)>>::new();
    for &block in graph.order() {
        for (index, inst) in body[block].insts.iter().enumerate() {
            if inst.dst.is_some_and(|dst| definitions[dst].replace((block, index)).is_some()) {
                return Err(format!("`{inst}` in {block} is a second definition"));
            }
        }
    }
    let check_use = |var: Var, block: Block, index: usize| match definitions[var] {
        Some((home, position)) if home == block && position < index => Ok(()),
        Some((home, _)) if home != block && graph.dominates(home, block) => Ok(()),
        _ => Err(format!("{var} is used in {block} where it may not be defined")),
    };
    for &block in graph.order() {
        for (index, inst) in body[block].insts.iter().enumerate() {
            if let Op::Phi(incoming) = &inst.op {
                for &(from, value) in incoming {
                    Value::var(value).map_or(Ok(()), |var| check_use(var, from, usize::MAX))?;
                }
            } else {
                inst.op.reads().into_iter().try_for_each(|var| check_use(var, block, index))?;
            }
        }
        body[block].end.reads().into_iter().try_for_each(|var| check_use(var, block, usize::MAX))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use xdpfit_bpf::{Cond, ProgramKind, Reg, Slot, Width};

    use super::*;
    use crate::ir::{Builder, End, Location, Test};

    /// What is wrong with `if r1 == 0 { v = 1 }`, and then whatever `finish` builds with v.
    fn fault(form: Form, finish: impl FnOnce(&mut Builder<'_>, Var)) -> Option<String> {
        let mut body = Body::new(Slot(0), ProgramKind::Xdp);
        let mut builder = Builder { body: &mut body, block: Block::ENTRY, origin: Slot(0) };
        let (parameter, join) = (builder.value(Op::Parameter(Reg::R1)), builder.new_block());
        builder.branch(Test::new(Width::W64, Cond::Ne, parameter, 0), join);
        let var = builder.value(Op::copy(1));
        builder.enter(join);
        finish(&mut builder, var);
        validate(&body, form).err()
    }

    #[test]
    fn each_broken_invariant_is_named() {
        assert_eq!(fault(Form::Ssa, |_, _| {}), None);
        let faults = [
            fault(Form::Ssa, |builder, var| builder.end(End::Return(Some(var.into())))),
            fault(Form::Ssa, |builder, var| builder.assign(var, Op::copy(2))),
            fault(Form::Ssa, |builder, _| _ = builder.value(Op::Phi(vec![(Block::ENTRY, 0.into())]))),
            fault(Form::Variables, |builder, var| builder.store(Location::in_frame(-4, 4), var)),
            fault(Form::Variables, |builder, _| builder.end(End::Goto(Block::ENTRY))),
            fault(Form::Registers, |_, _| {}),
        ];
        assert_eq!(
            faults.map(Option::unwrap),
            [
                "v12 is used in block1 where it may not be defined",
                "`v12 = copy64 2` in block1 is a second definition",
                "`v13 = phi block0: 0` does not match the predecessors of block1",
                "`store stack[r10 - 4; 4], v12` in block1 lies outside the frame",
                "the entry block has a predecessor",
                "`v11 = parameter r1` in block0 has no register",
            ]
        );
    }
}
