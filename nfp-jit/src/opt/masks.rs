//! Turns a term that is masked by one bit back into a branch.
//!
//! LLVM makes `if (bit) sum ^= term` branchless, as in CRCs and Toeplitz hashes. Here a branch on a bit is one word,
//! where spreading the bit and masking with it take three.
//!
//! ```text
//! v1 = bits >>s 31                    if bits <s 0 goto block1 else block2(sum)
//! v2 = term & v1             =>       block1: jump block2(sum ^ term)
//! v3 = sum ^ v2                       block2(v3):
//! ```

use cranelift_entity::SecondaryMap;

use crate::ir::{Cursor, Fields, Graph, Node, Op, Value};

/// `sum op (term & mask)`.
struct MaskedTerm {
    sum: Value,
    term: Value,
    mask: Mask,
}

/// All ones or all zeros.
#[derive(Clone, Copy)]
enum Mask {
    SignOf(Value),
    /// The negation of a value that is 0 or 1.
    Minus(Value),
}

pub(crate) fn run(graph: &mut Graph) {
    let uses = graph.use_counts();
    for block in graph.blocks.keys() {
        if graph.blocks[block].body.iter().all(|&value| masked_term(graph, &uses, value).is_none()) {
            continue;
        }
        let data = graph.take_block(block);
        graph.blocks[block].params = data.params;
        let mut cursor = Cursor { graph, block, site: data.site };
        for value in data.body {
            match masked_term(cursor.graph, &uses, value) {
                Some(masked) => branch_around(&mut cursor, value, masked),
                None => cursor.graph.blocks[cursor.block].body.push(value),
            }
        }
        cursor.site = data.site;
        cursor.end(data.end);
    }
}

/// Goes on in a new block, whose parameter `result` becomes.
fn branch_around(cursor: &mut Cursor, result: Value, MaskedTerm { sum, term, mask }: MaskedTerm) {
    cursor.site = cursor.graph.sites[result];
    let op = std::mem::replace(&mut cursor.graph.nodes[result], Node::new(Op::Param, &[])).op;
    let join = cursor.new_block();
    cursor.graph.blocks[join].params.push(result);
    let (test, when_clear) = match mask {
        Mask::SignOf(bits) => (cursor.test(Op::Less, bits, 0), false),
        Mask::Minus(bit) => (cursor.test(Op::Equal, bit, 0), true),
    };
    cursor.leave_if(test, when_clear, join, &[sum]);
    let with_term = cursor.add(op, &[sum, term]);
    cursor.jump(join, &[with_term]);
    cursor.block = join;
}

fn masked_term(graph: &Graph, uses: &SecondaryMap<Value, u32>, value: Value) -> Option<MaskedTerm> {
    let unshared = |value: Value| Some(&graph.nodes[value]).filter(|_| uses[value] == 1);
    let node =
        Some(&graph.nodes[value]).filter(|node| matches!(node.op, Op::Add | Op::Sub | Op::Or | Op::Xor))?;
    node.operand_orders().find_map(|[sum, masked]| {
        let masked = unshared(masked).filter(|masked| masked.op == Op::And)?;
        let with_mask =
            |[term, mask]: [Value; 2]| Some(MaskedTerm { sum, term, mask: as_mask(graph, unshared(mask)?)? });
        masked.operand_orders().find_map(with_mask)
    })
}

fn as_mask(graph: &Graph, node: &Node) -> Option<Mask> {
    let is_bit = |value: Value| {
        Fields::from_node(&graph.nodes[value]).is_some_and(|fields| fields.covered() | fields.flip() == 1)
    };
    match (&node.op, &node.args[..]) {
        (Op::Sar, &[bits, amount]) if graph.as_constant(amount) == Some(31) => Some(Mask::SignOf(bits)),
        (Op::Sub, &[zero, bit]) if graph.as_constant(zero) == Some(0) && is_bit(bit) => {
            Some(Mask::Minus(bit))
        }
        _ => None,
    }
}
