//! Finds the rules that can never decide a packet.
//!
//! A rule's conditions are a box, with a side for each field. It is hidden if the boxes of earlier rules cover it, alone
//! or together. So an earlier box that overlaps it is cut away, and each piece that is left must be covered by the rest.
//! That can take exponential time, so the search has an allowance; a rule that exhausts it gets no warning.

use std::collections::BTreeSet;
use std::fmt;

use crate::address::Family;
use crate::conditions::{Conditions, FieldId, Link};
use crate::layout::{Field, NO_BYTE, fragment};
use crate::policy::{Policy, Rule};
use crate::set::Set;

/// How many earlier rules may be compared with the pieces of one rule, and of all the rules of a file.
const ALLOWANCE: usize = 100_000;
const FILE_ALLOWANCE: usize = 3_000_000;

/// How many of the rules that hide one are named.
const MAX_NAMED: usize = 4;

/// A rule that never decides. It is displayed as a sentence.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Hidden<'a> {
    /// The rule.
    pub rule: &'a Rule,
    /// The earlier rules that match all its packets. There are none if its conditions contradict each other.
    pub behind: Vec<&'a Rule>,
}

impl fmt::Display for Hidden<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut names =
            Vec::from_iter(self.behind.iter().take(MAX_NAMED).map(|rule| format!("`{}`", rule.name)));
        names.extend(
            (self.behind.len() > MAX_NAMED).then(|| format!("and {} more", self.behind.len() - MAX_NAMED)),
        );
        match &names[..] {
            [] => write!(f, "rule `{}` can match no packet", self.rule.name),
            _ => write!(
                f,
                "rule `{}` never decides: it is hidden completely by {}",
                self.rule.name,
                names.join(", ")
            ),
        }
    }
}

impl Policy {
    /// The rules that never decide a packet, in order. One whose address list is empty is taken to be meant so.
    pub fn hidden_rules(&self) -> Vec<Hidden<'_>> {
        let outlines = Vec::from_iter(self.rules.iter().map(|rule| port_bounds(&rule.conditions)));
        let (mut hidden, mut file_allowance) = (Vec::new(), FILE_ALLOWANCE);
        for (index, rule) in self.rules.iter().enumerate() {
            if rule.addresses.iter().flatten().any(Vec::is_empty) {
                continue;
            }
            let (first, last) = outlines[index];
            let near =
                (0..index).filter(|&earlier| outlines[earlier].0 <= last && first <= outlines[earlier].1);
            let earlier =
                Vec::from_iter(near.filter(|&earlier| finds_signature_of(&self.rules[earlier], rule)));
            let granted = ALLOWANCE.min(file_allowance);
            let mut search = Search { rules: &self.rules, allowance: granted, used: BTreeSet::new() };
            if by_family(&rule.conditions).all(|piece| search.covers(piece, &earlier)) {
                hidden.push(Hidden {
                    rule,
                    behind: search.used.iter().map(|&earlier| &self.rules[earlier]).collect(),
                });
            }
            file_allowance -= granted - search.allowance;
        }
        hidden
    }
}

/// Long lists of rules mostly differ in their ports, which are quick to compare.
fn port_bounds(conditions: &Conditions) -> (u32, u32) {
    let bounds = conditions.get(Field::DestinationPort).and_then(Set::bounds);
    bounds.map_or((0, u32::MAX), |(first, last)| (first as u32, last as u32))
}

/// Whether each payload that has the signature of `rule` also has that of `earlier`.
fn finds_signature_of(earlier: &Rule, rule: &Rule) -> bool {
    let Some(part) = &earlier.signature else { return true };
    rule.signature.as_ref().is_some_and(|whole| whole.windows(part.len()).any(|window| window == part))
}

/// Part of a rule's box, within one family.
#[derive(Clone)]
struct Piece {
    family: Option<Family>,
    sides: Conditions,
}

fn by_family(conditions: &Conditions) -> impl Iterator<Item = Piece> {
    let pieces = [None, Some(Family::V4), Some(Family::V6)].into_iter().map(|family| {
        let mut sides = conditions.clone();
        sides.require_link(|link: Link| link.family == family);
        Piece { family, sides }
    });
    pieces.filter(|piece| piece.applicable(&piece.sides).all(|(_, side)| !side.is_empty()))
}

impl Piece {
    fn applicable<'c>(
        &self,
        conditions: &'c Conditions,
    ) -> impl Iterator<Item = (FieldId, &'c Set)> + use<'c> {
        let family = self.family;
        let sides = conditions.0.iter().map(|(&field, side)| (field, side));
        sides.filter(move |(field, _)| field.family().is_none() || field.family() == family)
    }

    /// Every value that a packet of the piece can have. One past the greatest stands for lacking the field.
    fn whole_side(&self, field: FieldId) -> Set {
        let is_ip = self.family.is_some();
        let last = match field.family() {
            Some(family) => family.host_mask(0),
            None if is_ip && field.is(&[Field::Fragment]) => fragment::LATER.into(),
            None if field.is_address_byte()
                || (is_ip && field.is(&[Field::Protocol, Field::Tos, Field::Ttl])) =>
            {
                0xff
            }
            None if field.is_byte() => NO_BYTE.into(),
            None if field.is(&[Field::SourceMac, Field::DestinationMac]) => (1 << 48) - 1,
            None => 0x1_0000,
        };
        Set::range(0u8, last)
    }

    fn overlaps(&self, other: &Conditions) -> bool {
        self.applicable(other)
            .all(|(field, side)| self.sides.get(field).map_or(!side.is_empty(), |own| own.overlaps(side)))
    }

    fn is_within(&self, other: &Conditions) -> bool {
        self.applicable(other).all(|(field, side)| match self.sides.get(field) {
            Some(own) => own.is_within(side),
            None => self.whole_side(field).is_within(side),
        })
    }

    /// The pieces of it that lie outside `other`.
    fn without(mut self, other: &Conditions) -> Vec<Self> {
        let mut outside = Vec::new();
        for (field, side) in self.applicable(other) {
            let own = self.sides.0.remove(&field).unwrap_or_else(|| self.whole_side(field));
            let rest = own.without(side);
            if !rest.is_empty() {
                let mut piece = self.clone();
                piece.sides.0.insert(field, rest);
                outside.push(piece);
            }
            self.sides.0.insert(field, own.intersection(side));
        }
        outside
    }

    fn size(&self) -> usize {
        self.sides.0.values().map(|side| side.ranges().len()).sum()
    }
}

struct Search<'a> {
    rules: &'a [Rule],
    allowance: usize,
    /// The rules that have covered some piece.
    used: BTreeSet<usize>,
}

impl Search<'_> {
    fn covers(&mut self, piece: Piece, earlier: &[usize]) -> bool {
        let mut pending = vec![(piece, earlier.to_vec())];
        while let Some((piece, mut candidates)) = pending.pop() {
            let conditions = |index: usize| &self.rules[index].conditions;
            let cost = candidates.len();
            candidates.retain(|&index| piece.overlaps(conditions(index)));
            if let Some(&whole) = candidates.iter().find(|&&index| piece.is_within(conditions(index))) {
                self.used.insert(whole);
                continue;
            }
            let Some((&first, rest)) = candidates.split_first() else { return false };
            let Some(left) = self.allowance.checked_sub(cost + piece.size() / 16) else { return false };
            self.allowance = left;
            self.used.insert(first);
            pending.extend(piece.without(conditions(first)).into_iter().map(|piece| (piece, rest.to_vec())));
        }
        true
    }
}
