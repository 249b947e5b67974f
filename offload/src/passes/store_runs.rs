//! Stores of one block that fill neighbouring bytes, and what it takes to make them all at once.

use rustc_hash::FxHashMap;

use crate::ir::{Inst, Location, Op, Space, Value};

/// How many instructions apart two stores may be to count as neighbours.
const REACH: usize = 128;

#[derive(Clone, Copy)]
pub(super) struct Store {
    /// Its position in the block.
    pub(super) index: usize,
    pub(super) to: Location,
    pub(super) value: Value,
}

impl Store {
    fn at(insts: &[Inst], index: usize) -> Option<Self> {
        let Op::Store(to, value) = insts.get(index)?.op else { return None };
        Some(Self { index, to, value })
    }

    /// The nearest store that starts where this one ends.
    fn next(self, insts: &[Inst]) -> Option<Self> {
        let nearby =
            (self.index.saturating_sub(REACH)..self.index + REACH).filter_map(|index| Self::at(insts, index));
        let continues = |other: &Self| self.to.part(self.to.bytes as i32, other.to.bytes) == other.to;
        nearby.filter(continues).min_by_key(|other| other.index.abs_diff(self.index))
    }
}

/// Finds runs of stores in a block while some are being replaced.
pub(super) struct Runs {
    /// Where each place was first stored to. Replacing a run only ever moves instructions down.
    first_stores: FxHashMap<Location, usize>,
    /// The places in the packet and the frame that are stored to, by address.
    pub(super) starts: Vec<Location>,
}

impl Runs {
    pub(super) fn of(insts: &[Inst]) -> Self {
        let stores = (0..insts.len()).filter_map(|index| Store::at(insts, index));
        let stores =
            Vec::from_iter(stores.filter(|store| store.to.space == Space::Packet || store.to.is_in_frame()));
        let mut starts = Vec::from_iter(stores.iter().map(|store| store.to));
        starts.sort_by_key(|place| (place.base, place.offset));
        Self { first_stores: stores.iter().rev().map(|store| (store.to, store.index)).collect(), starts }
    }

    /// The stores that fill the bytes from `start` on, without a gap.
    pub(super) fn from<'a>(
        &self,
        start: Location,
        insts: &'a [Inst],
    ) -> impl Iterator<Item = Store> + use<'a> {
        let mut stores = (self.first_stores[&start]..insts.len()).filter_map(|index| Store::at(insts, index));
        std::iter::successors(stores.find(|store| store.to == start), |store| store.next(insts))
    }
}

/// The position of the last of these stores, if the others can be put off until then.
pub(super) fn meeting_point(insts: &[Inst], stores: &[Store]) -> Option<usize> {
    let last = stores.iter().map(|store| store.index).max()?;
    let can_wait =
        |store: &Store| insts[store.index..=last].iter().skip(1).all(|inst| inst.op.ignores(store.to));
    stores.iter().all(can_wait).then_some(last)
}

/// Puts `replacement` where the last of these stores is, and turns the others into nothing.
pub(super) fn replace(insts: &mut Vec<Inst>, stores: &[Store], replacement: impl IntoIterator<Item = Inst>) {
    stores.iter().for_each(|store| insts[store.index].op = Op::copy(0));
    if let Some(last) = stores.iter().map(|store| store.index).max() {
        insts.splice(last..=last, replacement);
    }
}
