//! Loads the dear constants of a loop once, before it.
//!
//! ```text
//!                                                block0: v2 = copy64 0x2e2e2f2e2e2f
//! block1: v3 = xor64 v1, 0x2e2e2f2e2e2f    =>    block1: v3 = xor64 v1, v2
//! ```

use std::cmp::Reverse;
use std::collections::BTreeMap;

use xdpfit_bpf::{AluOp, Size, Width};
use xdpfit_driver_model::internals::wide_operand;

use crate::ir::{Block, Body, End, Inst, Op, Value};

/// More would leave too few registers for the loop's own work.
const MAX_CONSTANTS: usize = 3;

pub(crate) fn hoist_constants(body: &mut Body) {
    let graph = body.graph();
    for members in graph.innermost_loops() {
        let calls =
            members.iter().flat_map(|&block| &body[block].insts).any(|inst| matches!(inst.op, Op::Call(..)));
        let Some(before) = graph.dominator(members[0]).filter(|_| !calls) else { continue };
        let mut words = BTreeMap::<u64, u32>::new();
        for_each_constant(body, &members, |number, cost, _| *words.entry(number).or_default() += cost);
        // A move takes one word more than a 32-bit constant does as an operand.
        let mut dearest = Vec::from_iter(words.into_iter().filter(|&(_, words)| words > 2));
        dearest.sort_by_key(|&(_, words)| Reverse(words));
        for (hoisted, _) in dearest.into_iter().take(MAX_CONSTANTS) {
            let (var, origin) = (body.new_var(), body[before].origin);
            body[before].insts.push(Inst::assign(var, Op::copy(hoisted), origin));
            for_each_constant(body, &members, |number, _, operand| {
                if number == hoisted {
                    *operand = var.into();
                }
            });
        }
    }
}

/// Visits each constant operand that takes words of its own, with its value and those words.
fn for_each_constant(body: &mut Body, blocks: &[Block], mut visit: impl FnMut(u64, u32, &mut Value)) {
    let mut visit = |width: Width, operand: &mut Value| {
        let Some(number) = operand.constant().map(|number| width.size().truncate(number)) else { return };
        let [low, high] = [number as u32, (number >> 32) as u32];
        let words = match width {
            Width::W32 if low != u32::MAX => wide_operand(low),
            Width::W64 if Size::Word.sign_extend(number) as u64 != number => {
                wide_operand(low).max(1) + wide_operand(high).max(1)
            }
            _ => 0,
        };
        if words > 0 {
            visit(number, words, operand);
        }
    };
    for &block in blocks {
        for inst in &mut body[block].insts {
            if let Op::Alu { width, op: AluOp::And | AluOp::Or | AluOp::Xor, right, .. } = &mut inst.op {
                visit(*width, right);
            }
        }
        if let End::Branch { test, .. } = &mut body[block].end {
            visit(test.width, &mut test.right);
        }
    }
}
