//! Turns a term that is masked by one bit back into a branch.
//!
//! LLVM makes `if (bit) sum ^= term` branchless, as in CRCs and Toeplitz hashes. Here a branch on a bit is one word,
//! where spreading the bit and masking with it take three.
//!
//! ```text
//! v1 = bits >>s 31                    if bits & 1 << 31 == 0 goto block2(sum)
//! v2 = term & v1             =>       block1: jump block2(sum ^ term)
//! v3 = sum ^ v2                       block2(v3):
//! ```

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;

use crate::ir::{Cursor, Fields, Graph, Node, Op, Value};

/// `sum op (term & mask)`, where the mask is all ones or all zeros.
struct MaskedTerm {
    sum: Value,
    term: Value,
    mask: Value,
}

pub(crate) fn run(graph: &mut Graph) {
    let terms = masked_terms(graph);
    for block in graph.blocks.keys().filter(|_| !terms.is_empty()) {
        let data = graph.take_block(block);
        graph.blocks[block].params = data.params;
        let mut cursor = Cursor { graph, block, site: data.site };
        for value in data.body {
            match terms.get(&value) {
                Some(masked) => branch_around(&mut cursor, value, masked),
                None => cursor.graph.blocks[cursor.block].body.push(value),
            }
        }
        cursor.site = data.site;
        cursor.end(data.end);
    }
}

/// Goes on in a new block, whose parameter `result` becomes.
fn branch_around(cursor: &mut Cursor, result: Value, &MaskedTerm { sum, term, mask }: &MaskedTerm) {
    cursor.site = cursor.graph.sites[result];
    let op = std::mem::replace(&mut cursor.graph.nodes[result], Node::new(Op::Param, &[])).op;
    let join = cursor.new_block();
    cursor.graph.blocks[join].params.push(result);
    let bit = match &cursor.graph.nodes[mask] {
        Node { op: Op::Sar, args } => Fields::flattened(cursor.graph, args[0], 1).and(1 << 31),
        Node { args, .. } => Fields::flattened(cursor.graph, args[1], 1),
    };
    let bit = cursor.fields(bit);
    let is_clear = cursor.test(Op::Equal, bit, 0);
    cursor.leave_if(is_clear, true, join, &[sum]);
    let with_term = cursor.add(op, &[sum, term]);
    cursor.jump(join, &[with_term]);
    cursor.block = join;
}

/// Those whose masks nothing else needs, by their results.
fn masked_terms(graph: &Graph) -> FxHashMap<Value, MaskedTerm> {
    let (uses, values) = (graph.use_counts(), graph.blocks.values().flat_map(|data| &data.body));
    let mut terms =
        FxHashMap::from_iter(values.filter_map(|&value| Some((value, masked_term(graph, &uses, value)?))));
    let mut other_uses = uses;
    terms.values().for_each(|term| other_uses[term.mask] -= 1);
    terms.retain(|_, term| other_uses[term.mask] == 0);
    terms
}

fn masked_term(graph: &Graph, uses: &SecondaryMap<Value, u32>, value: Value) -> Option<MaskedTerm> {
    let node =
        Some(&graph.nodes[value]).filter(|node| matches!(node.op, Op::Add | Op::Sub | Op::Or | Op::Xor))?;
    node.operand_orders().find_map(|[sum, masked]| {
        let and = Some(&graph.nodes[masked]).filter(|and| and.op == Op::And && uses[masked] == 1)?;
        let [term, mask] = and.operand_orders().find(|&[_, mask]| is_mask(graph, &graph.nodes[mask]))?;
        Some(MaskedTerm { sum, term, mask })
    })
}

/// Whether it spreads a sign, or negates a value that is 0 or 1.
fn is_mask(graph: &Graph, node: &Node) -> bool {
    let is_bit = |value: Value| {
        Fields::from_node(&graph.nodes[value]).is_some_and(|fields| fields.covered() | fields.flip() == 1)
    };
    match (&node.op, &node.args[..]) {
        (Op::Sar, &[_, amount]) => graph.as_constant(amount) == Some(31),
        (Op::Sub, &[zero, bit]) => graph.as_constant(zero) == Some(0) && is_bit(bit),
        _ => false,
    }
}
