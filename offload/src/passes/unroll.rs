//! Copies the bodies of loops, so that the driver serves several iterations from one read.

use rustc_hash::FxHashMap;
use xdpfit_bpf::{AluOp, Width};

use crate::ir::uses::Uses;
use crate::ir::{Block, Body, Inst, Op, Value, Var, ssa};

/// A longer body gains next to nothing.
const MAX_INSTS: usize = 120;
/// The largest step of a counter that is worth moving into an address.
pub(crate) const MAX_STEP: u64 = 16;

/// Gives each short innermost loop `more` copies of its body. Each keeps its own ways out, so nothing need be known
/// of how often the loop runs. Variables must still be assigned freely.
pub(crate) fn unroll(body: &mut Body, more: usize) {
    body.tidy_graph();
    for members in body.graph().innermost_loops() {
        let insts = || members.iter().flat_map(|&block| &body[block].insts);
        if insts().count() > MAX_INSTS || insts().any(|inst| matches!(inst.op, Op::Call(..))) {
            continue;
        }
        let mut copies = vec![members.clone()];
        for _ in 0..more {
            copies.push(members.iter().map(|&block| body.blocks.push(body[block].clone())).collect());
        }
        for (number, blocks) in copies.iter().enumerate() {
            let within = |next: Block| match members.iter().position(|&member| member == next) {
                Some(0) => copies[(number + 1) % copies.len()][0],
                Some(position) => blocks[position],
                None => next,
            };
            for &block in blocks {
                body[block].end.successors_mut().into_iter().for_each(|next| *next = within(*next));
            }
        }
    }
}

/// Makes the copies of a body reach memory through one pointer.
///
/// ```text
/// v3 = add64 v2, 1                  v5 = pointer.add64 v1, v2
/// v4 = pointer.add64 v1, v3    =>   v4 = pointer.add64 v5, 1
/// ```
pub(crate) fn share_pointers(body: &mut Body) {
    let (graph, uses) = (body.graph(), Uses::of(body));
    let mut latest = FxHashMap::<Op, (Block, Var)>::default();
    for &block in graph.order().iter().filter(|&&block| graph.is_in_cycle(block)) {
        for mut inst in std::mem::take(&mut body[block].insts) {
            if let Op::Pointer {
                width: width @ Width::W64,
                op: op @ AluOp::Add,
                left,
                right: right @ Value::Var(_),
            } = inst.op
            {
                let (index, steps) = without_steps(right, &uses);
                let sum = Op::Pointer { width, op, left, right: index };
                // With no steps, the input makes the pointer anew, perhaps since the verifier knows more by now.
                let earlier =
                    latest.get(&sum).filter(|&&(above, _)| steps > 0 && graph.dominates(above, block));
                let shared = earlier.map(|&(_, var)| var).unwrap_or_else(|| {
                    let var = body.new_var();
                    body[block].insts.push(Inst::assign(var, sum.clone(), inst.origin));
                    latest.insert(sum, (block, var));
                    var
                });
                inst.op = Op::displace(shared, steps);
            }
            body[block].insts.push(inst);
        }
    }
    ssa::clean(body);
}

/// An index as an earlier one and the sum of the steps since.
fn without_steps(mut index: Value, uses: &Uses) -> (Value, i64) {
    let mut steps = 0;
    while let Some(&Op::Alu {
        width: Width::W64,
        op: AluOp::Add,
        left,
        right: Value::Const(step @ ..=MAX_STEP),
    }) = uses.definition(index)
    {
        (index, steps) = (left, steps + step as i64);
    }
    (index, steps)
}
