//! Reads and writes of the stack, by instructions and by callees. A privileged loader's program may read
//! bytes that it never wrote.

use std::ops::Range;

use xdpfit_bpf::helper::Access;
use xdpfit_bpf::{Operand, Size, Width};

use super::Walk;
use super::memory::Span;
use super::stack::{slot_of, slots_of};
use super::state::Cell;
use crate::location::Location;
use crate::structure::STACK_LIMIT;
use crate::{Kernel, Pointer, Reason, Refusal, Region, Scalar, StackByte, Value};

impl Walk<'_> {
    /// Checks that `span` lies in the frame at `depth`, and gives the offsets that it may cover.
    pub(super) fn reach_stack(&mut self, depth: u8, span: &Span) -> Result<Range<i64>, Refusal> {
        let lowest = -(STACK_LIMIT as i32);
        if !(lowest.into()..0).contains(&span.start()) || span.end() > 0 {
            return Err(self.out_of_bounds(span, lowest, 0));
        }
        let slots = slot_of(span.start()) + 1;
        if slots > self.state.stack(depth).len() {
            self.state.stack_mut(depth).grow(slots);
            let known =
                self.facts.stack_depths.entry(self.state.frames[usize::from(depth)].function).or_default();
            *known = (slots as u32 * 8).max(*known);
        }
        Ok(span.start()..span.end())
    }

    pub(super) fn note_stack_read(&mut self, depth: u8, offsets: &Range<i64>) {
        for slot in slots_of(offsets) {
            self.history.note_read(&self.state.segment, Location::spill(depth, slot), Width::W32);
        }
    }

    /// Gives a spilled number whole, even if the load takes only its low `size`.
    pub(super) fn load_from_stack(&mut self, depth: u8, span: &Span, size: Size) -> Result<Cell, Refusal> {
        self.check_alignment(span)?;
        let offsets = self.reach_stack(depth, span)?;
        self.note_stack_read(depth, &offsets);
        if span.is_fixed()
            && let Some(cell) = self.fill(depth, &offsets, size)?
        {
            self.remember();
            return Ok(cell);
        }
        let is_zero = self.state.stack(depth).is_all(offsets, StackByte::Zero);
        Ok(self.state.fresh_scalar(if is_zero { Scalar::ZERO } else { Scalar::of_size(size) }))
    }

    /// What a load of `offsets` recovers of a spilled register, if anything.
    fn fill(&mut self, depth: u8, offsets: &Range<i64>, size: Size) -> Result<Option<Cell>, Refusal> {
        let index = slot_of(offsets.start);
        let stack = self.state.stack(depth);
        let Some(cell) = stack.slot(index).spill().copied() else { return Ok(None) };
        let is_inside = stack.is_all(offsets.clone(), StackByte::Spill);
        match &cell.value {
            Value::Scalar(set) if is_inside && (offsets.start % 8 == 0 || *set == Scalar::ZERO) => {}
            Value::Scalar(_) => return Ok(None),
            Value::Pointer(Pointer { region: Region::Iterator { .. }, .. }) => {
                return Err(
                    self.refuse(Reason::Iterator("an iterator may be accessed only by its functions"))
                );
            }
            _ if size == Size::Double => {}
            _ => return Err(self.refuse(Reason::PartialPointer)),
        }
        Ok(Some(Cell { source: self.source_at(Location::spill(depth, index)), ..cell }))
    }

    /// Stores `src`, or else something unknown.
    pub(super) fn store_to_stack(
        &mut self,
        depth: u8,
        span: &Span,
        size: Size,
        src: Option<Operand>,
    ) -> Result<(), Refusal> {
        self.check_alignment(span)?;
        let offsets = self.reach_stack(depth, span)?;
        let index = slot_of(offsets.start);
        let is_spill = span.is_fixed() && offsets.start % 8 == 0;
        let value = src.map_or(Value::UNKNOWN, |src| match src {
            Operand::Reg(reg) => *self.state.value(reg),
            Operand::Imm(imm) => Value::Scalar(Scalar::immediate(imm)),
        });
        if let Some(pointer) = value.pointer().filter(|_| span.is_fixed()) {
            if size != Size::Double {
                return Err(self.refuse(Reason::PartialPointer));
            } else if matches!(pointer.region, Region::Stack { .. }) && depth != self.state.depth() {
                return Err(self.refuse(Reason::StackPointerEscapes));
            }
        }
        match src {
            Some(src) if is_spill => {
                let cell = Cell { narrow_definition: None, ..self.read_for_copy(src, size)? };
                self.state.stack_mut(depth).set_spill(index, size, cell);
                self.remember();
            }
            Some(src) if value.is_zero() => self.store_zero(depth, offsets, span.is_fixed(), src),
            _ => self.state.stack_mut(depth).fill(offsets, StackByte::Unknown),
        }
        // What the slot held before cannot matter if nothing is known of the rest, but 6.12 overlooks that.
        let hides_rest = is_spill && !self.state.stack(depth).slot(index).bytes.contains(&StackByte::Zero);
        if span.is_fixed() && size == Size::Double || hides_rest && self.kernel != Kernel::Linux6_12 {
            self.state.segment.written.insert(Location::spill(depth, index));
        }
        Ok(())
    }

    /// Stores zero over all of `offsets` if `is_fixed`, or else somewhere among them.
    fn store_zero(&mut self, depth: u8, offsets: Range<i64>, is_fixed: bool, src: Operand) {
        let stack = self.state.stack_mut(depth);
        let mut leaves_zeros = is_fixed;
        if is_fixed {
            stack.fill(offsets, StackByte::Zero);
        } else {
            for offset in offsets {
                let in_zero_spill = stack.byte(offset) == StackByte::Spill
                    && stack.slot(slot_of(offset)).spill().is_some_and(|cell| cell.value.is_zero());
                if in_zero_spill || stack.byte(offset) == StackByte::Zero {
                    leaves_zeros = true;
                } else {
                    stack.fill(offset..offset + 1, StackByte::Unknown);
                }
            }
        }
        // Unlike a spill, a zero byte does not remember where it came from.
        if let Some(reg) = src.reg().filter(|_| leaves_zeros) {
            self.require_precise(reg);
        }
    }

    /// Lets a helper or a global function access `span`.
    pub(super) fn lend_stack(&mut self, depth: u8, span: &Span, access: Access) -> Result<(), Refusal> {
        let offsets = self.reach_stack(depth, span)?;
        if access == Access::Write && span.is_fixed() {
            self.state.stack_mut(depth).fill(offsets, StackByte::Unknown);
        } else if self.kernel == Kernel::Linux6_12 && !offsets.is_empty() {
            // What a callee reads cannot make it unsafe. Linux 6.12 still counts it, and assumes a write too.
            self.note_stack_read(depth, &offsets);
            self.state.stack_mut(depth).forget(offsets, |_| true);
        } else if access != Access::Read {
            self.state.stack_mut(depth).forget(offsets, |_| true);
        } else if span.length > Size::Word.bytes() {
            // An array's index may be used again. The padding of a longer key would only keep states apart.
            self.state.stack_mut(depth).forget(offsets, |byte| byte == StackByte::Zero);
        }
        Ok(())
    }

    /// The number in the `size` at the start of `span`, if that is on the stack and known exactly.
    pub(super) fn constant_on_stack(&mut self, span: &Span, size: Size) -> Option<u64> {
        let Region::Stack { depth, .. } = span.pointer.region else { return None };
        let offsets = Some(span.start()..span.end()).filter(|_| span.is_fixed())?;
        let stack = self.state.stack(depth);
        if stack.is_all(offsets.clone(), StackByte::Zero) {
            self.note_stack_read(depth, &offsets);
            return Some(0);
        }
        let index = slot_of(offsets.start);
        let slot = stack.slot(index);
        let spill = slot.spill().filter(|_| offsets.start % 8 == 0 && slot.has_spill_of(size))?;
        let constant = spill.value.scalar()?.as_constant()?;
        self.note_stack_read(depth, &offsets);
        let source = self.source_at(Location::spill(depth, index));
        self.history.note_precise(&self.state.segment, source);
        Some(size.truncate(constant))
    }
}
