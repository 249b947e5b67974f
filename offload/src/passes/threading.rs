//! Jumps past a test whose outcome is known on the way to it, such as that of a flag.
//!
//! ```text
//! block1: goto block3                                block1: goto block4
//! block2: goto block3                          =>    block2: goto block5
//! block3: v1 = phi block1: 0, block2: 1
//!         if eq32 v1, 0 goto block4 else block5
//! ```

use xdpfit_bpf::{Cond, Width};

use crate::ir::graph::Graph;
use crate::ir::uses::Uses;
use crate::ir::{Block, Body, End, Inst, Op, Test, Value, ssa};

/// Threading a jump may bring another flag to a test, but seldom more than once.
const MAX_ROUNDS: usize = 3;

/// An edge to a join, and the successor of the join that it always leads on to.
struct Thread {
    from: Block,
    join: Block,
    to: Block,
}

pub(crate) fn thread_jumps(body: &mut Body) {
    for _ in 0..MAX_ROUNDS {
        let (graph, uses) = (body.graph(), Uses::of(body));
        let mut threads =
            Vec::from_iter(graph.order().iter().flat_map(|&join| threads_through(join, body, &graph, &uses)));
        if threads.is_empty() {
            return;
        }
        // A block on each edge takes the copies that stand for the join's phis.
        for thread in &mut threads {
            thread.from = body.split_edge(thread.from, thread.join);
        }
        let joins = Vec::from_iter(threads.iter().map(|thread| body[thread.join].end));
        ssa::leave(body);
        for (Thread { from, join, to }, old_end) in threads.into_iter().zip(joins) {
            // Leaving SSA form may have split the edge to the successor.
            let way = old_end.successors().iter().position(|&next| next == to).unwrap_or(0);
            let copies = body[join].insts.clone();
            body[from].insts.extend(copies);
            body[from].end = End::Goto(body[join].end.successors()[way]);
        }
        ssa::enter(body);
    }
}

fn threads_through(join: Block, body: &Body, graph: &Graph, uses: &Uses) -> Vec<Thread> {
    let End::Branch { test, taken, otherwise } = body[join].end else { return Vec::new() };
    let insts = &body[join].insts;
    // A jump into a loop past its header would give the verifier a second loop to follow.
    if insts.is_empty() || !insts.iter().all(Inst::is_phi) || graph.is_cycle_entry(join) {
        return Vec::new();
    }
    let thread = |&from: &Block| {
        let test =
            Test { left: arriving(test.left, from, insts), right: arriving(test.right, from, insts), ..test };
        Some(Thread { from, join, to: if outcome(test, uses)? { taken } else { otherwise } })
    };
    graph.predecessors(join).iter().filter_map(thread).collect()
}

/// What `value` is when these phis are reached from `from`.
fn arriving(value: Value, from: Block, phis: &[Inst]) -> Value {
    let Some(Op::Phi(incoming)) = phis.iter().find(|phi| phi.dst == value.var()).map(|phi| &phi.op) else {
        return value;
    };
    incoming.iter().find(|&&(source, _)| source == from).map_or(value, |&(_, value)| value)
}

/// The outcome of a test of constants, or of an address in the frame against null.
pub(super) fn outcome(test: Test, uses: &Uses) -> Option<bool> {
    let is_null_test =
        matches!(test, Test { width: Width::W64, cond: Cond::Eq | Cond::Ne, right: Value::Const(0), .. });
    let is_address = matches!(uses.definition(test.left), Some(Op::FrameAddress(_)));
    test.outcome().or((is_null_test && is_address).then_some(test.cond == Cond::Ne))
}
