//! Turns the binary search of a small `switch` into a row of comparisons.
//!
//! A test for a byte is one word, and one cycle if it fails. Halving the cases takes two words and, half the time, a
//! taken branch, so it only pays for many.
//!
//! ```text
//! if v1 < 17 goto block1 else block2                if v1 == 6 goto tcp
//! block1: if v1 == 6 goto tcp else other      =>    if v1 == 17 goto udp else other
//! block2: if v1 == 17 goto udp else other
//! ```

use std::ops::RangeInclusive;

use crate::analysis::Flow;
use crate::ir::{Block, Cursor, Edge, End, Graph, Op, Value};

const MAX_CASES: usize = 8;

/// A tree of blocks that do nothing but compare one value with constants.
struct Switch<'a> {
    graph: &'a Graph,
    flow: &'a Flow,
    value: Value,
    cases: Vec<(u32, Edge)>,
    default: Option<Edge>,
    tests: usize,
}

/// Returns whether anything changed.
pub(crate) fn run(graph: &mut Graph) -> bool {
    let (flow, mut changed) = (graph.flow(), false);
    for &block in flow.order() {
        let End::Branch { test, .. } = &graph.blocks[block].end else { continue };
        let value = test.args[0];
        let mut switch = Switch { graph, flow: &flow, value, cases: Vec::new(), default: None, tests: 0 };
        if test.op != Op::Below || switch.add_test(block, 0..=u32::MAX).is_none() {
            continue;
        }
        let Switch { cases, default: Some(default), tests, .. } = switch else { continue };
        if cases.len() < tests {
            let mut cursor = Cursor { site: graph.blocks[block].site, graph, block };
            for (number, edge) in cases {
                let test = cursor.test(Op::Equal, value, number);
                cursor.leave_if(test, true, edge.to, &edge.args);
            }
            cursor.end(End::Jump(default));
            changed = true;
        }
    }
    changed
}

impl<'a> Switch<'a> {
    /// The comparison with a constant that ends `block`.
    fn test_of(&self, block: Block) -> Option<(&'a Op, u32, &'a [Edge; 2])> {
        let End::Branch { test, edges } = &self.graph.blocks[block].end else { return None };
        let is_test = matches!(test.op, Op::Equal | Op::Below) && test.args[0] == self.value;
        Some((&test.op, self.graph.as_constant(test.args[1]).filter(|_| is_test)?, edges))
    }

    /// Follows the `numbers` that reach the end of `block`. Gives up on too many cases, or on a second default.
    fn add_test(&mut self, block: Block, numbers: RangeInclusive<u32>) -> Option<()> {
        let (op, number, [holds, fails]) = self.test_of(block)?;
        self.tests += 1;
        if self.tests > 2 * MAX_CASES || !numbers.contains(&number) {
            return None;
        }
        if *op == Op::Equal {
            self.add_case(number, holds)?;
            return self.add_edge(fails, numbers);
        }
        self.add_edge(holds, *numbers.start()..=number.checked_sub(1)?)?;
        self.add_edge(fails, number..=*numbers.end())
    }

    fn add_edge(&mut self, edge: &Edge, numbers: RangeInclusive<u32>) -> Option<()> {
        let data = &self.graph.blocks[edge.to];
        let is_bare = data.params.is_empty() && data.body.is_empty() && self.test_of(edge.to).is_some();
        if is_bare && self.flow.only_predecessor(edge.to).is_some() {
            self.add_test(edge.to, numbers)
        } else if numbers.start() == numbers.end() {
            self.add_case(*numbers.start(), edge)
        } else {
            (self.default.get_or_insert_with(|| edge.clone()) == edge).then_some(())
        }
    }

    /// A number that comes again is never reached the second time, in the tree or in the row.
    fn add_case(&mut self, number: u32, edge: &Edge) -> Option<()> {
        self.cases.push((number, edge.clone()));
        (self.cases.len() <= MAX_CASES).then_some(())
    }
}
