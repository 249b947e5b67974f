//! The rules as the compiler sees them: each a *term*, with as few fields as will do.
//!
//! Every field costs each packet a search, so a condition that another implies is left out:
//!
//! ```text
//! IP, protocol 6, port 23, source 192.0.2.0/24    =>    port (6, 23), source 192.0.2.0/24
//! ```

use crate::address::Family;
use crate::conditions::{Conditions, End, FieldId, Link};
use crate::counters::{Counters, Reason};
use crate::layout::{Field, PORT_LINK_SHIFT, RANK_SHIFT, link};
use crate::policy::Policy;
use crate::set::Set;

pub(super) struct Term<'a> {
    pub(super) outcome: u32,
    /// A port's value has its protocol above it.
    pub(super) conditions: Conditions,
    pub(super) signature: Option<&'a [u8]>,
}

/// The terms in order, and the outcome of a packet that matches none.
pub(super) fn of<'a>(policy: &'a Policy, counters: &Counters) -> (Vec<Term<'a>>, u32) {
    // Ranks count from the end, so that a new rule at the top leaves the entries of a long list at the bottom alone.
    const BLOCK_RANKS: usize = 3;
    let outcome = |rank: usize, counter: u32| (rank as u32) << RANK_SHIFT | counter << 1;
    let (counters, block) = (counters.numbers(), &policy.block);
    let rules = policy.rules.iter().enumerate().map(|(index, rule)| {
        let outcome = outcome(BLOCK_RANKS + policy.rules.len() - index, counters[index]);
        Term { outcome, conditions: rule.conditions.clone(), signature: rule.signature.as_deref() }
    });
    let blocked = |rank, reason: Reason, conditions, signature| Term {
        outcome: outcome(rank, reason.counter()),
        conditions,
        signature,
    };
    let all = rules
        .chain([blocked(3, Reason::Address, block.address_conditions(), None)])
        .chain(block.port_conditions().map(|conditions| blocked(2, Reason::Port, conditions, None)))
        .chain(
            block.signature().map(|bytes| blocked(1, Reason::Signature, Conditions::default(), Some(bytes))),
        );

    let mut terms = Vec::new();
    for term in all.filter_map(Term::reduced) {
        if term.conditions.0.is_empty() && term.signature.is_none() {
            return (terms, term.outcome % (1 << RANK_SHIFT));
        }
        terms.push(term);
    }
    (terms, outcome(0, counters[policy.rules.len()]))
}

impl Term<'_> {
    /// `None` if it matches no packet.
    fn reduced(mut self) -> Option<Self> {
        if self.conditions.are_impossible() {
            return None;
        }
        let conditions = &mut self.conditions.0;
        let links = conditions.remove(&Field::Link.into());
        let has_family = |family| {
            links.as_ref().is_none_or(|links| links.overlaps(&Link::all(|link| link.family == Some(family))))
        };
        for (_, set) in conditions
            .iter_mut()
            .filter(|(field, _)| field.family().is_some_and(|family| !has_family(family)))
        {
            *set = Set::default();
        }

        let ports = Vec::from_iter(
            End::BOTH
                .map(|end| FieldId::from(end.port()))
                .into_iter()
                .filter(|port| conditions.contains_key(port)),
        );
        if !ports.is_empty() {
            let protocols = conditions.remove(&Field::Protocol.into())?;
            for port in ports {
                conditions.insert(
                    port,
                    under(&conditions[&port], protocols.numbers().map(|protocol| protocol << 16)),
                );
            }
        }

        let needs_ip = self.signature.is_some() || conditions.keys().any(|field| field.is_of_ip());
        let allows = |family: Family| {
            conditions.iter().all(|(field, set)| field.family() != Some(family) || !set.is_empty())
        };
        let implied = Link::all(|link| link.family.map_or(!needs_ip, allows));
        if let Some(links) = links.filter(|links| !implied.is_within(links)) {
            conditions.insert(Field::Link.into(), links);
        }
        (!implied.is_empty()).then_some(self)
    }

    /// The fields that it asks for, with both families of an address as one.
    pub(super) fn fields(&self) -> impl Iterator<Item = FieldId> {
        self.conditions.0.keys().copied().filter(|field| field.family() != Some(Family::V6))
    }

    /// Whether it needs a bit in the vectors, since no one search decides it.
    pub(super) fn is_combined(&self) -> bool {
        self.fields().count() + usize::from(self.signature.is_some()) > 1
    }

    /// If it asks for nothing but the `port` and what a port's context can tell, the keys that it matches.
    pub(super) fn port_keys(&self, port: Field, has_context: bool) -> Option<Set> {
        let ports = self.conditions.get(port)?;
        if self.signature.is_some() || !self.fields().all(|field| field.is(&[port, Field::Link])) {
            return None;
        }
        if !has_context {
            return Some(ports.clone());
        }
        let any_ip = Link::all(|link| link.family.is_some());
        let links = self.conditions.get(Field::Link).unwrap_or(&any_ip);
        let contexts = Set::of(links.numbers().map(|link| link & link::PORT_CONTEXT));
        let is_exact =
            Link::all(|link| contexts.contains((link.bits() & link::PORT_CONTEXT).into())) == *links;
        is_exact.then(|| under(ports, contexts.numbers().map(|context| context << PORT_LINK_SHIFT << 16)))
    }
}

/// Each member of `set` with each of the `high_bits` set in it.
fn under(set: &Set, high_bits: impl Iterator<Item = u32>) -> Set {
    let raised = |high: u128| set.ranges().iter().map(move |&(first, last)| (high | first, high | last));
    high_bits.map(u128::from).flat_map(raised).collect()
}
