//! What programs do with each word of a map's values.
//!
//! The driver lets a word be read or be added to, but not both, and not be stored to. Any other word must be
//! copied, changed and written back.

use std::collections::BTreeSet;
use std::ops::Range;

use super::layout::Word;
use crate::ir::{Offsets, Op};
use crate::ports::usage::{Access, AccessKind, Usage};

/// An access that may reach more bytes is made by a lookup of its own, and not by a choice among offsets.
const LONGEST_CHOICE: usize = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Unused,
    Read,
    Counter,
    Stored,
}

impl Role {
    fn of(kind: AccessKind) -> Self {
        match kind {
            AccessKind::Read => Self::Read,
            AccessKind::Add { .. } => Self::Counter,
            AccessKind::Store => Self::Stored,
        }
    }

    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Unused, role) | (role, Self::Unused) => role,
            _ if self == other => self,
            _ => Self::Stored,
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Roles {
    /// For each word. One that is wholly in a table has none.
    of_words: Vec<Option<Role>>,
    /// The fields whose words have the role of a counter.
    pub(super) counters: Vec<Range<u32>>,
    pub(super) tables: Vec<LongArray>,
}

/// Bytes of a value that are reached at too many offsets to choose among.
#[derive(Clone, Debug)]
pub(super) struct LongArray {
    pub(super) bytes: Range<u32>,
    /// The longest piece into which every access can be cut, each piece at a multiple of its length.
    pub(super) grain: u32,
    pub(super) role: Role,
}

/// The offsets at which an access lies within a value of `size`.
pub(super) fn starts(offsets: Offsets, bytes: u32, size: u32) -> impl Iterator<Item = u32> + Clone {
    offsets.iter().filter_map(|offset| u32::try_from(offset).ok()).filter(move |start| start + bytes <= size)
}

fn span(access: &Access, size: u32) -> Range<u32> {
    let mut starts = starts(access.offsets, access.bytes, size);
    starts.next().map_or(0..0, |first| first..starts.last().unwrap_or(first) + access.bytes)
}

fn words_of(bytes: &Range<u32>) -> Range<usize> {
    bytes.start as usize / 4..(bytes.end as usize).div_ceil(4)
}

impl Roles {
    pub(super) fn of(size: u32, usage: &Usage) -> Self {
        let (tables, direct) = find_tables(size, usage);
        let mut of_words = vec![Some(Role::Unused); size.div_ceil(4) as usize];
        for LongArray { bytes, .. } in &tables {
            let whole_words = bytes.start.div_ceil(4) as usize..bytes.end as usize / 4;
            of_words[whole_words].fill(None);
        }
        let mut fields = BTreeSet::new();
        for access in direct {
            // An inserted 64-bit counter keeps what is added to it in 32 bits, which a large addend would soon fill.
            let outgrows =
                access.kind == AccessKind::Add { is_small: false } && access.bytes == 8 && usage.is_updated();
            let role = if outgrows { Role::Stored } else { Role::of(access.kind) };
            for start in starts(access.offsets, access.bytes, size) {
                of_words[words_of(&(start..start + access.bytes))]
                    .iter_mut()
                    .flatten()
                    .for_each(|old| *old = old.and(role));
                fields.extend(access.is_add().then_some((start, start + access.bytes)));
            }
        }
        let mut roles =
            Self { of_words, counters: fields.into_iter().map(|(start, end)| start..end).collect(), tables };
        roles.settle_counters(usage.is_updated());
        roles
    }

    /// Stores to the counters that cannot be added to in place: those that share a word with anything else
    /// and, in entries that the program both inserts and stores to, all.
    fn settle_counters(&mut self, is_updated: bool) {
        let fields = self.counters.clone();
        let overlaps_another = |field: &Range<u32>| {
            fields.iter().any(|other| other != field && other.start < field.end && field.start < other.end)
        };
        let is_pure = |field: &Range<u32>| {
            field.start.is_multiple_of(field.len() as u32)
                && self.of_words[words_of(field)].iter().all(|&role| role == Some(Role::Counter))
                && !overlaps_another(field)
        };
        let (mut pure, mut impure): (Vec<_>, Vec<_>) = fields.iter().cloned().partition(is_pure);
        if is_updated && (self.has_stores() || !impure.is_empty()) {
            impure.append(&mut pure);
        }
        impure.iter().for_each(|field| self.of_words[words_of(field)].fill(Some(Role::Stored)));
        self.counters = pure;
    }

    pub(super) fn at(&self, offset: u32) -> Option<Role> {
        *self.of_words.get(offset as usize / 4)?
    }

    pub(super) fn has_stores(&self) -> bool {
        self.of_words.contains(&Some(Role::Stored))
            || self.tables.iter().any(|table| table.role == Role::Stored)
    }

    /// The words that have one of these roles. Whole groups of 8 bytes come first, so that they stay aligned.
    pub(super) fn words(&self, wanted: &[Role]) -> Vec<Word> {
        let is_wanted = |word: usize| {
            self.of_words.get(word).copied().flatten().is_some_and(|role| wanted.contains(&role))
        };
        let mut words = Vec::from_iter((0..self.of_words.len()).filter(|&word| is_wanted(word)));
        words.sort_by_key(|&word| !is_wanted(word ^ 1));
        words.into_iter().map(|word| Word::Bytes(4 * word as u32)).collect()
    }
}

/// The long arrays, and the accesses that lie outside them.
fn find_tables(size: u32, usage: &Usage) -> (Vec<LongArray>, Vec<&Access>) {
    let mut spans = Vec::from_iter(usage.accesses.iter().map(|access| (span(access, size), access)));
    spans.sort_by_key(|(span, _)| span.start);
    let mut groups = Vec::<(Range<u32>, Vec<&Access>)>::new();
    for (span, access) in spans.into_iter().filter(|(span, _)| !span.is_empty()) {
        match groups.last_mut() {
            Some((bytes, members)) if span.start < bytes.end => {
                bytes.end = bytes.end.max(span.end);
                members.push(access);
            }
            _ => groups.push((span, vec![access])),
        }
    }

    let (mut tables, mut direct) = (Vec::new(), Vec::new());
    for (bytes, members) in groups {
        if members.iter().all(|access| span(access, size).len() <= LONGEST_CHOICE) {
            direct.extend(members);
            continue;
        }
        let grain =
            members.iter().map(|access| access.bytes.min(access.offsets.alignment())).min().unwrap_or(1);
        let role_of = |access: &&Access| {
            if access.is_add() && access.bytes != grain { Role::Stored } else { Role::of(access.kind) }
        };
        tables.push(LongArray {
            bytes,
            grain,
            role: members.iter().map(role_of).fold(Role::Unused, Role::and),
        });
    }
    (tables, direct)
}

impl LongArray {
    /// Whether the table was made for such an access.
    pub(super) fn suits(&self, op: &Op, bytes: u32, offsets: Offsets, size: u32) -> bool {
        let is_allowed = matches!((op, self.role), (_, Role::Stored) | (Op::Load(_), Role::Read))
            || (matches!(op, Op::AtomicAdd(..)) && self.role == Role::Counter && bytes == self.grain);
        let fits = |start: u32| {
            self.bytes.start <= start && start + bytes <= self.bytes.end && start.is_multiple_of(self.grain)
        };
        is_allowed && bytes >= self.grain && starts(offsets, bytes, size).all(fits)
    }
}
