//! A redirect to the interface that the packet came from needs no host.
//!
//! ```text
//! v2 = load context[v1 + 12; 4]
//! v3 = call bpf_redirect(v2, 0)    =>    return XDP_TX
//! return v3
//! ```

use xdpfit_bpf::{Helper, Slot};

use super::prefix::XDP_TX;
use crate::ir::uses::Uses;
use crate::ir::{Argument, Body, Callee, End, Inst, Op, Value, Var, ssa};
use crate::ports::host::{Reading, reading};

/// Returns the calls that were replaced.
pub(super) fn transmit_instead(body: &mut Body) -> Vec<Slot> {
    let uses = Uses::of(body);
    let is_ingress = |value| {
        uses.definition(value).is_some_and(|op| {
            reading(body, &Inst::effect(op.clone(), body.start)) == Some(Reading::Interface)
        })
    };
    let bounces = |inst: &&Inst| match &inst.op {
        Op::Call(Callee::Helper(Helper::REDIRECT), arguments) => {
            matches!(arguments[..], [(_, Argument::Value(interface)), (_, Argument::Value(Value::Const(0)))] if is_ingress(interface))
                && inst
                    .dst
                    .is_some_and(|dst| uses.counts[dst] > 0 && is_only_returned(body, dst, body.blocks.len()))
        }
        _ => false,
    };
    let calls = Vec::from_iter(body.insts().filter(bounces).map(|inst| (inst.dst, inst.origin)));
    // Another call could return the verdict that this one has chosen the target for.
    let redirects = body.insts().filter(|inst| {
        matches!(inst.op, Op::Call(Callee::Helper(Helper::REDIRECT | Helper::REDIRECT_MAP), _))
    });
    if redirects.filter_map(|inst| inst.dst).any(|dst| uses.counts[dst] == 0) {
        return Vec::new();
    }
    body.insts_mut()
        .filter(|inst| calls.contains(&(inst.dst, inst.origin)))
        .for_each(|inst| inst.op = Op::copy(XDP_TX));
    ssa::clean(body);
    calls.into_iter().map(|(_, origin)| origin).collect()
}

/// Whether a value is used for nothing but the verdict.
fn is_only_returned(body: &Body, var: Var, depth: usize) -> bool {
    let is_tested = body
        .blocks
        .values()
        .any(|block| matches!(block.end, End::Branch { .. }) && block.end.reads().contains(&var));
    let mut users = body.insts().filter(|inst| inst.op.reads().contains(&var));
    let passes_it_on = |inst: &Inst| {
        inst.is_phi()
            && inst.dst.is_some_and(|dst| depth > 0 && is_only_returned(body, dst, depth.min(8) - 1))
    };
    !is_tested && users.all(passes_it_on)
}
