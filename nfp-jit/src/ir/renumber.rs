//! Closes the gaps that dead values leave.
//!
//! Most of the values that lifting makes are gone after the first passes, and every later pass has tables with
//! a row for each. The order of the others is kept, so this never changes the code that is made.

use cranelift_entity::{PrimaryMap, SecondaryMap};

use super::{Graph, Value, table};

impl Graph {
    /// Numbers the values afresh if most are dead. No use may be waiting for its replacement.
    pub(crate) fn renumber_if_sparse(&mut self) {
        let placed = self.blocks.values().flat_map(|data| data.params.iter().chain(&data.body));
        let kept = placed.chain(self.constants.values()).chain([&Self::UNDEFINED]);
        if 2 * kept.clone().count() > self.nodes.len() {
            return;
        }
        let mut new: SecondaryMap<Value, Option<Value>> = table(self.nodes.len());
        kept.for_each(|&value| new[value] = Some(value));
        let (nodes, sites) =
            (std::mem::take(&mut self.nodes), std::mem::replace(&mut self.sites, PrimaryMap::new()));
        for (value, node) in nodes {
            new[value] = new[value].map(|_| self.add(node, sites[value]));
        }
        let renumber = |value: Value| new[value].expect("only live values are used");
        let args = self.nodes.values_mut().flat_map(|node| &mut node.args);
        args.chain(self.constants.values_mut()).for_each(|value| *value = renumber(*value));
        for data in self.blocks.values_mut() {
            data.params.iter_mut().chain(&mut data.body).for_each(|value| *value = renumber(*value));
            data.end.map_uses(renumber);
        }
        for value in sites.keys() {
            new[value] = new[self.resolve(value)];
        }
        self.replacements.clear();
        self.renumberings.push(new);
    }

    /// What stands today for a value of the time before any renumbering, unless that has died.
    pub(crate) fn heir(&self, value: Value) -> Option<Value> {
        self.renumberings.iter().try_fold(value, |value, new| new[value]).map(|value| self.resolve(value))
    }
}
