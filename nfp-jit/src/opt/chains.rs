//! Rebuilds trees of one associative operation as chains, each link right after its operand.
//!
//! LLVM leaves an unrolled checksum or hash as a bushy tree whose terms all wait for the end, and spills
//! them. As a chain it needs one register, and every term is a right operand, which `+16` can mask and
//! OR can shift.
//!
//! ```text
//! v1 = a + b                v1 = a + b
//! v2 = c + d          =>    v2 = v1 + c
//! v3 = v1 + v2              v3 = v2 + d
//! ```

use cranelift_entity::SecondaryMap;

use crate::ir::{Graph, Node, Op, Value, table};

pub(crate) fn run(graph: &mut Graph) {
    let uses = graph.use_counts();
    let mut positions: SecondaryMap<Value, Option<usize>> = table(graph.nodes.len());
    for block in graph.blocks.keys() {
        let body = std::mem::take(&mut graph.blocks[block].body);
        body.iter().enumerate().for_each(|(position, &value)| positions[value] = Some(position));
        // The links to add after each instruction, and the instructions that they replace.
        let mut links: Vec<Vec<Value>> = vec![Vec::new(); body.len()];
        let mut is_absorbed = vec![false; body.len()];
        for (position, &root) in body.iter().enumerate().rev() {
            let op = graph.nodes[root].op.clone();
            if is_absorbed[position] || !matches!(op, Op::Add | Op::And | Op::Or | Op::Xor) {
                continue;
            }
            let (mut inner, mut leaves, mut pending) =
                (Vec::new(), Vec::new(), graph.nodes[root].args.to_vec());
            while let Some(value) = pending.pop() {
                match positions[value] {
                    Some(at) if uses[value] == 1 && graph.nodes[value].op == op => {
                        inner.push(at);
                        pending.extend(&graph.nodes[value].args);
                    }
                    _ => leaves.push(value),
                }
            }
            if inner.is_empty() {
                continue;
            }
            leaves.sort_by_key(|&leaf| positions[leaf]);
            inner.sort_unstable();
            let mut sum = leaves[0];
            for (&leaf, &at) in leaves[1..].iter().zip(&inner) {
                is_absorbed[at] = true;
                // A link belongs to the instruction that it follows, which has surely run by then.
                let after = positions[leaf].unwrap_or(0).max(inner[0]);
                sum = graph.add(Node::new(op.clone(), &[sum, leaf]), graph.sites[body[after]]);
                links[after].push(sum);
            }
            graph.nodes[root] = Node::new(op, &[sum, leaves[leaves.len() - 1]]);
        }
        let mut waiting = Vec::new();
        for (position, &value) in body.iter().enumerate() {
            positions[value] = None;
            // Nothing may come between a read or a call and its results.
            if !matches!(graph.nodes[value].op, Op::Result(_)) {
                graph.blocks[block].body.append(&mut waiting);
            }
            graph.blocks[block].body.extend((!is_absorbed[position]).then_some(value));
            waiting.append(&mut links[position]);
        }
    }
}
