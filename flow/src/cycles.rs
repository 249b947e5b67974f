//! Strongly connected components, by Kosaraju's method: reverse postorder is its first half.

use crate::lists::Lists;
use crate::{Direction, Flow, Node};

pub(crate) struct Components<N> {
    numbers: Vec<Option<u32>>,
    /// In topological order, and each in reverse postorder.
    pub(crate) members: Lists<N>,
}

impl<N: Node> Flow<N> {
    /// The number of the node's strongly connected component. No edge leads to a lower number.
    pub fn component(&self, node: N) -> Option<u32> {
        *self.components().numbers.get(node.to_index())?
    }

    /// Whether the node can run twice, be it in a natural loop or in a cycle with several entries.
    pub fn is_in_cycle(&self, node: N) -> bool {
        self.predecessors(node).iter().any(|&from| self.component(from) == self.component(node))
    }

    pub(crate) fn components(&self) -> &Components<N> {
        self.components.get_or_init(|| {
            let (mut numbers, mut count) = (vec![None; self.node_count()], 0);
            for &first in self.order() {
                let mut claim = |node: N| {
                    let number = &mut numbers[node.to_index()];
                    let is_new = number.is_none();
                    number.get_or_insert(count);
                    is_new
                };
                if claim(first) {
                    self.search(Direction::Backward, [first], claim);
                    count += 1;
                }
            }
            let numbered = |&node: &N| Some((numbers[node.to_index()]? as usize, node));
            let members = Lists::group(count as usize, self.order().iter().filter_map(numbered));
            Components { numbers, members }
        })
    }
}
