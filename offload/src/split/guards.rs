//! Bounds checks for the host's half. The card has made them all, but the host's verifier has not seen that.
//!
//! ```text
//! v2 = load packet[v1 + 8; 1]    =>    if v1 + 9 > data_end: return XDP_ABORTED
//!                                      v2 = load packet[v1 + 8; 1]
//! ```

use std::collections::BTreeMap;

use cranelift_entity::SecondaryMap;
use xdpfit_bpf::{Cond, Width};

use super::prefix::XDP_ABORTED;
use crate::ir::uses::Uses;
use crate::ir::{Block, Body, End, Inst, Op, Space, Test, Value, ssa};
use crate::passes::branches::BoundsCheck;

/// How many bytes from each pointer are known to lie in the packet.
type Checked = BTreeMap<Value, i64>;

/// Checks each access to the packet that no check on every way to it covers.
pub(super) fn guard_accesses(body: &mut Body) {
    let context = body.context();
    let (graph, uses) = (body.graph(), Uses::of(body));
    let mut needed = BTreeMap::<(Block, Value), i64>::new();
    let mut at_end = SecondaryMap::<Block, Checked>::new();
    for &block in graph.order() {
        let mut checked = graph.dominator(block).map(|above| at_end[above].clone()).unwrap_or_default();
        let check = graph.only_predecessor(block).and_then(|above| BoundsCheck::ending(above, body, &uses));
        if let Some(check) = check.filter(|check| check.inside == block) {
            checked
                .entry(check.pointer)
                .and_modify(|bytes| *bytes = check.bytes.max(*bytes))
                .or_insert(check.bytes);
        }
        for (base, end) in body[block].insts.iter().filter_map(extent) {
            if checked.get(&base).is_none_or(|&bytes| bytes < end) {
                checked.insert(base, end);
                needed.insert((block, base), end);
            }
        }
        at_end[block] = checked;
    }

    ssa::leave(body);
    let abort = body.add_block(End::Return(Some(XDP_ABORTED.into())), body.start);
    for &block in graph.order() {
        body.rebuild(block, |builder, insts| {
            for inst in insts {
                builder.origin = inst.origin;
                if let Some(((_, base), bytes)) =
                    extent(&inst).and_then(|(base, _)| needed.remove_entry(&(block, base)))
                {
                    // The verifier no longer knows which of the pointers that may be null go together.
                    if matches!(uses.definition(base), Some(Op::Phi(_))) {
                        builder.branch(Test::new(Width::W64, Cond::Eq, base, 0), abort);
                    }
                    let end = builder.load(builder.body.packet_fields(context.into())[1]);
                    let probe = builder.value(Op::displace(base, bytes));
                    builder.branch(Test::new(Width::W64, Cond::Gt, probe, end), abort);
                }
                builder.push(inst);
            }
        });
    }
    ssa::enter(body);
}

/// The pointer of an access to the packet, and how far past that the access ends.
fn extent(inst: &Inst) -> Option<(Value, i64)> {
    inst.op
        .accessed()
        .filter(|place| place.space == Space::Packet)
        .map(|place| (place.base, place.range().end.max(1).into()))
}
