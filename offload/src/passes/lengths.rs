//! Tells the driver that a packet's length fits 16 bits, where it is added to a counter.
//!
//! The verifier knows nothing of a difference of pointers. For an addend that may be long or short the driver emits both
//! of its sequences and a test, which is eleven words where a short one takes three.
//!
//! ```text
//! v3 = pointer.sub64 end, data              v4 = pointer.sub64 end, data
//! add map[v0 + 8; 8], v3              =>    v3 = and32 v4, 0xffff
//!                                           add map[v0 + 8; 8], v3
//! ```

use rustc_hash::FxHashSet;
use xdpfit_bpf::{AluOp, ProgramKind, Width};

use super::branches::BoundsCheck;
use crate::ir::graph::Graph;
use crate::ir::uses::Uses;
use crate::ir::{Body, LOW, Op, Value, Var};

/// No card takes a longer frame, and a host's driver keeps one within a page. A TC program may see more.
const LONGEST_FRAME: u64 = 0xffff;

pub(crate) fn bound_lengths(body: &mut Body) {
    let (graph, uses) = (body.graph(), Uses::of(body));
    let addends = body
        .insts()
        .filter_map(|inst| if let Op::AtomicAdd(_, addend) = inst.op { Some(addend) } else { None });
    let lengths = addends.filter_map(|addend| before_extension(addend, &uses).var());
    let lengths = FxHashSet::from_iter(lengths.filter(|&var| is_length(var, body, &graph, &uses)));
    body.replace_each(|builder, inst| match inst.dst.filter(|dst| lengths.contains(dst)) {
        Some(length) => {
            let difference = builder.value(inst.op);
            builder.assign(length, Op::alu(Width::W32, AluOp::And, difference, LONGEST_FRAME));
        }
        None => builder.push(inst),
    });
}

fn before_extension(value: Value, uses: &Uses) -> Value {
    match uses.definition(value) {
        Some(&Op::Alu { op: AluOp::And, left, right: Value::Const(LOW), .. }) => left,
        _ => value,
    }
}

/// Whether `var` is the distance to the packet's end from its start, or from a place that has been checked.
fn is_length(var: Var, body: &Body, graph: &Graph, uses: &Uses) -> bool {
    let Some(&Op::Pointer { op: AluOp::Sub, left: end, right: from, .. }) = uses.definition(var.into())
    else {
        return false;
    };
    let (start, skipped) = uses.definition(from).and_then(Op::displacement).unwrap_or((from, 0));
    let is_field = |value: Value, field: usize| matches!(uses.definition(value), Some(&Op::Load(place)) if place == body.packet_fields(place.base)[field]);
    let is_checked_before = |block| {
        let check = graph.only_predecessor(block).and_then(|above| BoundsCheck::ending(above, body, uses));
        check.is_some_and(|check| {
            (check.pointer, check.end, check.inside) == (start, end, block) && check.bytes >= skipped
        })
    };
    let mut dominators = std::iter::successors(uses.home[var], |&block| graph.dominator(block));
    let is_inside = skipped == 0 || (skipped > 0 && dominators.any(is_checked_before));
    body.kind == ProgramKind::Xdp && is_field(start, 0) && is_field(end, 1) && is_inside
}
