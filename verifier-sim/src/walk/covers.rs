//! Whether everything that can follow one state could also follow an earlier one.

use smallvec::SmallVec;
use xdpfit_bpf::{Reg, Size};

use super::history::Checkpoint;
use super::stack::{Stack, StackSlot};
use super::state::{Cell, Frame, Link, State};
use crate::location::Location;
use crate::value::Reach;
use crate::{Pointer, Region, Scalar, StackByte, Value};

/// How much the states may differ.
#[derive(Clone, Copy)]
pub(super) enum Tolerance<'a> {
    /// In anything that the complete marks of the earlier state show not to matter.
    Marked(&'a Checkpoint),
    /// Only in that the later one knows more.
    Narrower,
    /// Not at all, but for the choice of ids.
    Equal,
}

/// Whether `old` covers `new`, which is at the same instruction.
pub(super) fn covers(old: &State, new: &State, tolerance: Tolerance<'_>) -> bool {
    old.frames.len() == new.frames.len()
        && old.frames.iter().zip(&new.frames).all(|(old, new)| covers_frame(old, new))
        && Comparison { tolerance, ids: SmallVec::new() }.states(old, new)
}

/// A helper that has called back more often has fewer iterations to come.
fn covers_frame(old: &Frame, new: &Frame) -> bool {
    old.context == new.context && old.callbacks <= new.callbacks
}

struct Comparison<'a> {
    tolerance: Tolerance<'a>,
    /// The ids of the old state, each with its partner in the new. A number without one has `None`.
    ids: SmallVec<[(Option<u32>, Option<u32>); 16]>,
}

impl Comparison<'_> {
    fn states(&mut self, old: &State, new: &State) -> bool {
        self.all_registers(old, new)
            && (0..=old.depth()).all(|depth| self.stacks(depth, old.stack(depth), new.stack(depth)))
            && self.resources(old, new)
    }

    /// The current registers, then those that are put aside during calls.
    fn all_registers(&mut self, old: &State, new: &State) -> bool {
        let depth = old.depth();
        let mut current = Reg::ALL[..Reg::R10.index()].iter().zip(old.regs.iter().zip(&new.regs));
        let saved = (0..depth).flat_map(|depth| Reg::CALLEE_SAVED.map(|reg| Location::reg(depth, reg)));
        let callbacks = (1..=depth).filter(|&depth| old.frames[usize::from(depth)].held.is_some());
        let held = callbacks.flat_map(|depth| (0..4).map(move |argument| Location::held(depth, argument)));
        current.all(|(&reg, (old, new))| self.registers(Location::reg(depth, reg), old, new))
            && saved.chain(held).all(|location| match (old.cell(location), new.cell(location)) {
                (Some(old), Some(new)) => self.registers(location, old, new),
                _ => false,
            })
    }

    fn stacks(&mut self, depth: u8, old: &Stack, new: &Stack) -> bool {
        let length = if self.is_exact() { old.len().max(new.len()) } else { old.len() };
        (0..length).all(|slot| self.stack_slots(Location::spill(depth, slot), old.slot(slot), new.slot(slot)))
    }

    /// What has to be released or unlocked.
    fn resources(&mut self, old: &State, new: &State) -> bool {
        old.references.len() == new.references.len()
            && old.references.iter().zip(&new.references).all(|(old, new)| self.pointer_ids(old.0, new.0))
            && match (old.lock, new.lock) {
                (Some(old), Some(new)) => old.0 == new.0 && self.pointer_ids(old.1, new.1),
                (old, new) => old == new,
            }
    }

    fn is_exact(&self) -> bool {
        matches!(self.tolerance, Tolerance::Equal)
    }

    fn is_read(&self, location: Location) -> bool {
        !matches!(self.tolerance, Tolerance::Marked(marks) if !marks.read.contains(location))
    }

    fn is_precise(&self, location: Location) -> bool {
        !matches!(self.tolerance, Tolerance::Marked(marks) if !marks.precise.contains(location))
    }

    fn registers(&mut self, location: Location, old: &Cell, new: &Cell) -> bool {
        !self.is_read(location) || self.cells(location, old, new)
    }

    fn cells(&mut self, location: Location, old: &Cell, new: &Cell) -> bool {
        let matters = || old.value.pointer().is_some() || self.is_precise(location);
        if old.tie.is_some() && old.tie != new.tie && matters() {
            return false;
        }
        match (&old.value, &new.value) {
            (Value::Uninit, new) => !self.is_exact() || *new == Value::Uninit,
            (Value::Scalar(old_set), Value::Scalar(new_set)) => {
                self.numbers(location, (old_set, old.link), (new_set, new.link))
            }
            (Value::Pointer(old), Value::Pointer(new)) => self.pointers(old, new),
            _ => false,
        }
    }

    fn numbers(
        &mut self,
        location: Location,
        old: (&Scalar, Option<Link>),
        new: (&Scalar, Option<Link>),
    ) -> bool {
        if !self.is_precise(location) {
            return true;
        }
        let addend = |link: Option<Link>| link.and_then(|link| link.addend);
        let id = |link: Option<Link>| link.map(|link| link.id);
        let needs_no_link = old.1.is_none() && !self.is_exact();
        self.sets(old.0, new.0)
            && (needs_no_link || addend(old.1) == addend(new.1) && self.pair_ids(id(old.1), id(new.1)))
    }

    fn sets(&self, old: &Scalar, new: &Scalar) -> bool {
        if self.is_exact() { old == new } else { old.covers(new) }
    }

    fn pointers(&mut self, old: &Pointer, new: &Pointer) -> bool {
        let reaches = match old.reach {
            _ if self.is_exact() => old.reach == new.reach,
            Reach::Bytes(_) => old.reach <= new.reach,
            // Knowing that a pointer is past the end may have decided a jump.
            Reach::BeyondEnd | Reach::AtEnd => new.reach <= old.reach,
        };
        let is_stack = matches!(old.region, Region::Stack { .. });
        (old.region, old.offset, old.maybe_null) == (new.region, new.offset, new.maybe_null)
            && reaches
            && if is_stack { old.variable == new.variable } else { self.sets(&old.variable, &new.variable) }
            && self.pointer_ids(old.id, new.id)
            && self.pointer_ids(old.reference, new.reference)
    }

    fn pointer_ids(&mut self, old: u32, new: u32) -> bool {
        if old == 0 || new == 0 { old == new } else { self.pair_ids(Some(old), Some(new)) }
    }

    /// Pairs two ids, unless either already has another partner.
    fn pair_ids(&mut self, old: Option<u32>, new: Option<u32>) -> bool {
        let shares_one = |pair: &&(Option<u32>, Option<u32>)| {
            old.is_some() && pair.0 == old || new.is_some() && pair.1 == new
        };
        match self.ids.iter().find(shares_one) {
            Some(&pair) => pair == (old, new) && old.and(new).is_some(),
            None => {
                self.ids.extend(old.or(new).map(|_| (old, new)));
                true
            }
        }
    }

    fn stack_slots(&mut self, location: Location, old: &StackSlot, new: &StackSlot) -> bool {
        if !self.is_read(location) || old.is_unknown() && !self.is_exact() {
            return true;
        }
        // A spilled number that could be anything is no different from unknown bytes.
        let old_number = old.spill().filter(|_| old.has_spill_of(Size::Double) && new.is_unknown());
        if let Some(Cell { value: Value::Scalar(set), link, tie: None, .. }) = old_number {
            return !self.is_exact() && self.numbers(location, (set, *link), (&Scalar::UNKNOWN, None));
        }
        let bytes_agree = old.bytes.iter().zip(&new.bytes).all(|(old, new)| {
            old == new || !self.is_exact() && matches!(old, StackByte::Unwritten | StackByte::Unknown)
        });
        bytes_agree && old.spill().zip(new.spill()).is_none_or(|(old, new)| self.cells(location, old, new))
    }
}
