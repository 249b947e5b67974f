//! How one set of rules differs from the one before, in the terms of the file.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::hash::Hash;
use std::path::Path;

use crate::address::AddressRange;
use crate::conditions::End;
use crate::listing::block_port;
use crate::policy::{Action, Block, Policy, Rule};

/// One thing that comes or goes. It is displayed as a line of a diff, such as `+ port udp/1900`.
#[derive(Clone, Copy, Debug)]
pub struct Change<'a> {
    is_added: bool,
    item: Item<'a>,
}

#[derive(Clone, Copy, Debug)]
enum Item<'a> {
    Default(Action),
    Rule(&'a Rule),
    RuleAddress(&'a Rule, &'static str, &'a AddressRange),
    Signature(&'a [u8]),
    Port(&'a (u8, u16, u16)),
    Address(&'a AddressRange),
}

impl Change<'_> {
    /// Whether it comes into force, rather than being lifted.
    pub fn is_added(&self) -> bool {
        self.is_added
    }
}

impl fmt::Display for Change<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_added { "+ " } else { "- " })?;
        match self.item {
            Item::Default(action) => write!(f, "default {action}"),
            Item::Rule(rule) => write!(f, "rule {}: {}", rule.name, rule.keys().join(", ")),
            Item::RuleAddress(rule, end, address) => write!(f, "rule {}: {end} {address}", rule.name),
            Item::Signature(bytes) => write!(f, "signature \"{}\"", bytes.escape_ascii()),
            Item::Port(port) => write!(f, "port {}", block_port(port)),
            Item::Address(address) => write!(f, "address {address}"),
        }
    }
}

impl Policy {
    /// What has come and gone since `old`. A rule that has been edited or moved goes, and comes again.
    pub fn changes_since<'a>(&'a self, old: &'a Self) -> Vec<Change<'a>> {
        let mut changes = Changes(Vec::new());
        if old.default != self.default {
            changes.replace([Item::Default(old.default)], [Item::Default(self.default)]);
        }

        let predecessors = self.predecessors_in(old);
        let mut is_kept = vec![false; old.rules.len()];
        predecessors.iter().flatten().for_each(|&index| is_kept[index] = true);
        for (gone, _) in old.rules.iter().zip(is_kept).filter(|&(_, is_kept)| !is_kept) {
            changes.rule(Some(gone), None, true);
        }
        let mut previous = None;
        for (rule, predecessor) in self.rules.iter().zip(predecessors) {
            let before = predecessor.map(|index| &old.rules[index]);
            let is_same =
                predecessor > previous && before.is_some_and(|before| before.outline() == rule.outline());
            changes.rule(before, Some(rule), !is_same);
            previous = predecessor.or(previous);
        }
        changes.block(&old.block, &self.block);
        changes.0
    }

    /// A blank address file whose rule has lost addresses since `old`, which is what a failed download looks like. Those
    /// that `was_blank` have lost none.
    pub fn blank_list_that_lifts(&self, old: &Self, was_blank: impl Fn(&Path) -> bool) -> Option<&Path> {
        let mut lists = self.blank_lists.iter().filter(|list| !was_blank(&list.path)).peekable();
        lists.peek()?;
        let (predecessors, changes) = (self.predecessors_in(old), self.changes_since(old));
        let loses_any = changes.iter().any(|change| {
            !change.is_added && matches!(change.item, Item::Address(_) | Item::RuleAddress(..))
        });
        let lifts = |used_by: Option<(usize, usize)>| {
            let (before, now) = match used_by {
                None => (&old.block.addresses[..], &self.block.addresses[..]),
                Some((index, end)) => match predecessors[index] {
                    Some(earlier) => (old.rules[earlier].listed(end), self.rules[index].listed(end)),
                    None => (&[][..], &[][..]),
                },
            };
            // With nothing to compare it with, the list may have moved here from elsewhere.
            if before.is_empty() { loses_any } else { missing(before, now).next().is_some() }
        };
        lists.find(|list| lifts(list.used_by)).map(|list| &*list.path)
    }

    /// For each rule, the index of the one in `old` that it continues. That has its name; or, if neither has one, is the
    /// same, or else differs only in its addresses.
    pub(crate) fn predecessors_in(&self, old: &Self) -> Vec<Option<usize>> {
        let mut found = vec![None; self.rules.len()];
        pair(&old.rules, &self.rules, &mut found, |rule| rule.is_named.then_some(&rule.name));
        pair(&old.rules, &self.rules, &mut found, |rule| {
            (!rule.is_named).then(|| (rule.keys(), &rule.addresses))
        });
        pair(&old.rules, &self.rules, &mut found, |rule| (!rule.is_named).then(|| rule.outline()));
        found
    }
}

/// Pairs the rules that have no partner yet and whose keys are equal, in order.
fn pair<'a, K: Hash + Eq>(
    old: &'a [Rule],
    new: &'a [Rule],
    found: &mut [Option<usize>],
    key: impl Fn(&'a Rule) -> Option<K>,
) {
    let mut is_free = vec![true; old.len()];
    found.iter().flatten().for_each(|&index| is_free[index] = false);
    let mut waiting: HashMap<K, VecDeque<usize>> = HashMap::new();
    for (index, key) in
        (0..old.len()).filter(|&index| is_free[index]).filter_map(|index| Some((index, key(&old[index])?)))
    {
        waiting.entry(key).or_default().push_back(index);
    }
    for (rule, found) in new.iter().zip(found).filter(|(_, found)| found.is_none()) {
        *found = key(rule).and_then(|key| waiting.get_mut(&key)?.pop_front());
    }
}

impl Rule {
    /// All of it but its name and the entries of its address lists.
    fn outline(&self) -> (Vec<String>, [bool; 2]) {
        (self.keys(), self.addresses.each_ref().map(Option::is_some))
    }

    fn listed(&self, end: usize) -> &[AddressRange] {
        self.addresses[end].as_deref().unwrap_or_default()
    }
}

struct Changes<'a>(Vec<Change<'a>>);

impl<'a> Changes<'a> {
    fn replace(
        &mut self,
        gone: impl IntoIterator<Item = Item<'a>>,
        added: impl IntoIterator<Item = Item<'a>>,
    ) {
        self.0.extend(gone.into_iter().map(|item| Change { is_added: false, item }));
        self.0.extend(added.into_iter().map(|item| Change { is_added: true, item }));
    }

    fn rule(&mut self, old: Option<&'a Rule>, new: Option<&'a Rule>, is_replaced: bool) {
        if is_replaced {
            self.replace(old.map(Item::Rule), new.map(Item::Rule));
        }
        for end in End::BOTH {
            let only_in = |rule: Option<&'a Rule>, other: Option<&'a Rule>| {
                let others = other.map_or(&[][..], |other| other.listed(end as usize));
                rule.into_iter().flat_map(move |rule| {
                    missing(rule.listed(end as usize), others)
                        .map(move |address| Item::RuleAddress(rule, end.name(), address))
                })
            };
            self.replace(only_in(old, new), only_in(new, old));
        }
    }

    fn block(&mut self, old: &'a Block, new: &'a Block) {
        if old.signature != new.signature {
            self.replace(old.signature().map(Item::Signature), new.signature().map(Item::Signature));
        }
        self.replace(
            old.ports.difference(&new.ports).map(Item::Port),
            new.ports.difference(&old.ports).map(Item::Port),
        );
        let (old, new) = (&old.addresses, &new.addresses);
        self.replace(missing(old, new).map(Item::Address), missing(new, old).map(Item::Address));
    }
}

/// The entries of `these` that `those` lacks. Both are in order.
fn missing<'a>(
    these: &'a [AddressRange],
    those: &'a [AddressRange],
) -> impl Iterator<Item = &'a AddressRange> {
    these.iter().filter(|address| those.binary_search(address).is_err())
}
