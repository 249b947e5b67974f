//! The iterator over numbers that `bpf_for` and `bpf_repeat` expand to.
//!
//! An iterator is kept in its stack slot like a spilled pointer, with a reference that destroying it releases.
//! Asking it for a number forks the path: it is drained on one side, and on the other the loop goes round again,
//! until an earlier iteration covers it.

use xdpfit_bpf::{Helper, Reg, Size};

use super::Walk;
use super::memory::Span;
use super::stack::slot_of;
use super::state::Cell;
use crate::location::Location;
use crate::{Pointer, Reason, Refusal, Region, Scalar, StackByte, Value};

const ACTIVE: Region = Region::Iterator { is_drained: false };
const DRAINED: Region = Region::Iterator { is_drained: true };

/// Where an iterator is, or is to be.
#[derive(Clone, Copy)]
struct Storage {
    depth: u8,
    offset: i64,
}

impl Storage {
    fn location(self) -> Location {
        Location::spill(self.depth, slot_of(self.offset))
    }
}

impl Walk<'_> {
    fn storage(&mut self, helper: Helper, reg: Reg) -> Result<Storage, Refusal> {
        let (pointer, depth) = match *self.state.value(reg) {
            Value::Pointer(pointer @ Pointer { region: Region::Stack { depth, .. }, .. })
                if pointer.exact_offset().is_some_and(|offset| offset % 8 == 0) =>
            {
                (pointer, depth)
            }
            _ => return Err(self.bad_argument(&helper, reg, "eight aligned bytes of the stack")),
        };
        let length = Size::Double.bytes();
        self.slot_facts().note_size(reg, length..=length);
        let offsets = self.reach_stack(depth, &Span { reg, pointer, distance: 0, length })?;
        self.note_stack_read(depth, &offsets);
        Ok(Storage { depth, offset: offsets.start })
    }

    fn iterator_at(&self, location: Location) -> Option<Pointer> {
        let pointer = self.state.cell(location)?.value.pointer().copied();
        pointer.filter(|pointer| matches!(pointer.region, Region::Iterator { .. }))
    }

    fn existing_iterator(&mut self, helper: Helper, reg: Reg) -> Result<(Storage, Pointer), Refusal> {
        let storage = self.storage(helper, reg)?;
        let iterator = self.iterator_at(storage.location());
        Ok((
            storage,
            iterator.ok_or_else(|| self.refuse(Reason::Iterator("there is no iterator at this address")))?,
        ))
    }

    pub(super) fn start_iterator(&mut self, helper: Helper, reg: Reg) -> Result<(), Refusal> {
        let storage = self.storage(helper, reg)?;
        if self.iterator_at(storage.location()).is_some() {
            return Err(self.refuse(Reason::Iterator("the iterator at this address has not been destroyed")));
        }
        let reference = self.new_id();
        self.state.references.push((reference, self.state.slot));
        let iterator = self.state.fresh(Value::Pointer(Pointer { reference, ..Pointer::to(ACTIVE) }));
        self.state.stack_mut(storage.depth).set_spill(slot_of(storage.offset), Size::Double, iterator);
        self.state.segment.written.insert(storage.location());
        Ok(())
    }

    pub(super) fn iterator_argument(&mut self, helper: Helper, reg: Reg) -> Result<Location, Refusal> {
        Ok(self.existing_iterator(helper, reg)?.0.location())
    }

    pub(super) fn end_iterator(&mut self, helper: Helper, reg: Reg) -> Result<(), Refusal> {
        let (Storage { depth, offset }, iterator) = self.existing_iterator(helper, reg)?;
        self.state.references.retain(|(id, _)| *id != iterator.reference);
        self.state.stack_mut(depth).fill(offset..offset + 8, StackByte::Unknown);
        Ok(())
    }

    /// Drains the iterator at `location` and gives null, and leaves the path that gets a number to be walked.
    pub(super) fn next_number(&mut self, location: Location) -> Result<Cell, Refusal> {
        if self.iterator_at(location).is_some_and(|iterator| iterator.region == ACTIVE) {
            let mut iteration = self.state.clone();
            self.widen(&mut iteration);
            iteration.iterations += 1;
            iteration.clobber_arguments(iteration.slot);
            iteration.write(Reg::R0, iteration.fresh(Value::Pointer(Pointer::to(Region::IteratorValue))));
            iteration.slot.0 += 1;
            self.postpone(iteration)?;
        }
        if let Some(Cell { value: Value::Pointer(iterator), .. }) = self.state.cell_mut(location) {
            iterator.region = DRAINED;
        }
        Ok(self.state.fresh_scalar(Scalar::ZERO))
    }
}
