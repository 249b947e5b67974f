//! Loads, stores and atomic operations, and the bounds of every region but the stack.

use xdpfit_bpf::helper::Access;
use xdpfit_bpf::{AtomicOp, MapDef, MapKind, Operand, Reg, Size, Width};

use super::Walk;
use super::alu::{OFFSET_LIMIT, width_of};
use super::state::Cell;
use crate::fields::{self, Field};
use crate::refusal::Limit;
use crate::value::Reach;
use crate::{Cause, Pointer, Reason, Refusal, Region, Scalar, Value};

const SPIN_LOCK_SIZE: i64 = 4;
const TIMER_SIZE: i64 = 16;

/// Some bytes, at a distance from where a register points.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) reg: Reg,
    pub(super) pointer: Pointer,
    pub(super) distance: i64,
    pub(super) length: u32,
}

impl Span {
    /// The least offset in the region of the first byte.
    pub(super) fn start(&self) -> i64 {
        self.pointer.min_offset().saturating_add(self.distance)
    }

    /// The greatest offset in the region of the byte after the last.
    pub(super) fn end(&self) -> i64 {
        self.pointer.max_offset().saturating_add(self.distance + i64::from(self.length))
    }

    pub(super) fn is_fixed(&self) -> bool {
        self.pointer.variable.as_constant().is_some()
    }

    pub(super) fn is_aligned(&self) -> bool {
        let constant = Scalar::constant((i64::from(self.pointer.offset) + self.distance) as u64);
        self.pointer.variable.bits().plus(constant.bits()).possible() & u64::from(self.length - 1) == 0
    }
}

impl<'a> Walk<'a> {
    pub(super) fn load(
        &mut self,
        size: Size,
        signed: bool,
        dst: Reg,
        base: Reg,
        offset: i16,
    ) -> Result<(), Refusal> {
        let span = self.address(base, offset, size)?;
        let cell = self.read_memory(&span, size, signed)?;
        // The 32-bit fields of a context that hold addresses are really loaded whole.
        let is_whole = signed || cell.value.pointer().is_some();
        self.define(dst, if is_whole { Width::W64 } else { width_of(size) }, cell);
        Ok(())
    }

    pub(super) fn store(&mut self, size: Size, base: Reg, offset: i16, src: Operand) -> Result<(), Refusal> {
        self.read_operand(src, width_of(size))?;
        let span = self.address(base, offset, size)?;
        match span.pointer.region {
            Region::Stack { depth, .. } => self.store_to_stack(depth, &span, size, Some(src)),
            Region::Context | Region::Socket(_) => self.field(&span, true).map(drop),
            _ => self.check_bounds(&span, Access::Write),
        }
    }

    pub(super) fn atomic(
        &mut self,
        width: Width,
        op: AtomicOp,
        base: Reg,
        offset: i16,
        src: Reg,
    ) -> Result<(), Refusal> {
        self.read(src, width)?;
        let span = self.address(base, offset, width.size())?;
        if op == AtomicOp::CompareExchange {
            self.read(Reg::R0, width)?;
        }
        let region = span.pointer.region;
        if region.is_packet_data() || matches!(region, Region::Context | Region::Socket(_)) {
            return Err(self.refuse(Reason::AtomicRegion(region)));
        }
        self.check_alignment(&span)?;
        let old = self.read_memory(&span, width.size(), false)?;
        match region {
            Region::Stack { depth, .. } => self.store_to_stack(depth, &span, width.size(), None)?,
            _ => self.check_bounds(&span, Access::Write)?,
        }
        if op.fetches() {
            self.define(if op == AtomicOp::CompareExchange { Reg::R0 } else { src }, width, old);
        }
        Ok(())
    }

    /// The bytes that an instruction addresses.
    fn address(&mut self, base: Reg, offset: i16, size: Size) -> Result<Span, Refusal> {
        let pointer = match self.read(base, Width::W64)?.value {
            Value::Pointer(pointer) if pointer.maybe_null => {
                return Err(self.refuse_value(base, Reason::MaybeNull(base)));
            }
            Value::Pointer(pointer) => pointer,
            _ => return Err(self.not_memory(base)),
        };
        // Linux rewrites an access to a field, so that instruction cannot serve another region too.
        let first = *self.accessed.entry(self.state.slot).or_insert(pointer.region);
        let has_fields = |region| matches!(region, Region::Context | Region::Socket(_));
        if first != pointer.region && (has_fields(first) || has_fields(pointer.region)) {
            return Err(self.refuse(Reason::MixedRegions(first, pointer.region)));
        }
        Ok(Span { reg: base, pointer, distance: offset.into(), length: size.bytes() })
    }

    fn not_memory(&self, reg: Reg) -> Refusal {
        self.refuse_value(reg, Reason::NotMemory { reg, found: self.state.value(reg).to_string() })
    }

    pub(super) fn check_alignment(&self, span: &Span) -> Result<(), Refusal> {
        let reason = Reason::Misaligned { region: span.pointer.region, size: span.length };
        if span.is_aligned() { Ok(()) } else { Err(self.refuse(reason)) }
    }

    /// What is at `span`, extended to 64 bits.
    fn read_memory(&mut self, span: &Span, size: Size, signed: bool) -> Result<Cell, Refusal> {
        let unknown = self.state.fresh_scalar(Scalar::of_size(size));
        let mut cell = match span.pointer.region {
            Region::Stack { depth, .. } => self.load_from_stack(depth, span, size)?,
            Region::Context | Region::Socket(_) => match self.field(span, false)? {
                Field::Number => unknown,
                Field::Pointer(region) => self.state.fresh(Value::Pointer(Pointer::to(region))),
                Field::PointerOrNull(region) => self.maybe_null(Pointer::to(region)),
            },
            _ => {
                self.check_bounds(span, Access::Read)?;
                self.constant_at(span)
                    .map_or(unknown, |value| self.state.fresh_scalar(Scalar::constant(value)))
            }
        };
        match &mut cell.value {
            Value::Scalar(set) if signed => {
                if set.umax() >> (size.bits() - 1) != 0 {
                    (cell.link, cell.tie) = (None, None);
                }
                *set = set.sign_extend(size, Width::W64);
            }
            Value::Scalar(set) => {
                if !set.fits(size) {
                    (cell.link, cell.tie) = (None, None);
                }
                *set = set.truncate(size);
            }
            _ if signed => return Err(self.bad_field(span, false)),
            _ => {}
        }
        Ok(cell)
    }

    /// A result that is `pointer` or null.
    pub(super) fn maybe_null(&mut self, pointer: Pointer) -> Cell {
        let pointer = Pointer { maybe_null: true, id: self.new_id(), ..pointer };
        Cell { cause: Some((self.state.slot, Cause::MayBeNull)), ..self.state.fresh(Value::Pointer(pointer)) }
    }

    /// The frozen bytes from the start of `span` on, if that is fixed.
    pub(super) fn constant_data(&self, span: &Span) -> Option<&'a [u8]> {
        let Region::MapValue(map) = span.pointer.region else { return None };
        let data = self.program.maps[map.index()].constant_data().filter(|_| span.is_fixed())?;
        data.get(usize::try_from(span.start()).ok()?..)
    }

    fn constant_at(&self, span: &Span) -> Option<u64> {
        let bytes = self.constant_data(span)?.get(..span.length as usize)?;
        Some(bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn field(&self, span: &Span, write: bool) -> Result<Field, Refusal> {
        self.check_unmoved(span.reg, &span.pointer)?;
        let field = fields::find(self.program, span.pointer.region, span.distance, span.length, write);
        field.ok_or_else(|| self.bad_field(span, write))
    }

    fn bad_field(&self, span: &Span, write: bool) -> Refusal {
        self.refuse(Reason::BadField {
            region: span.pointer.region,
            offset: span.distance,
            size: span.length,
            write,
        })
    }

    pub(super) fn check_unmoved(&self, reg: Reg, pointer: &Pointer) -> Result<(), Refusal> {
        match pointer.exact_offset() {
            Some(0) => Ok(()),
            _ => Err(self.refuse(Reason::MovedPointer { reg, region: pointer.region })),
        }
    }

    /// The definition of the map that `region` is, or is a value of.
    pub(super) fn map_of(&self, region: Region) -> Option<&'a MapDef> {
        match region {
            Region::Map(map) | Region::MapValue(map) | Region::MapKey(map) => {
                self.program.maps.get(map.index())
            }
            Region::InnerMap(map) | Region::InnerMapValue(map) => {
                self.program.maps.get(map.index())?.inner.as_deref()
            }
            _ => None,
        }
    }

    /// Checks an access to plain bytes that are not on the stack.
    pub(super) fn check_bounds(&self, span: &Span, access: Access) -> Result<(), Refusal> {
        let region = span.pointer.region;
        match (region, self.map_of(region)) {
            (Region::MapKey(_), Some(_)) if access != Access::Read => Err(self.bad_field(span, true)),
            (Region::MapKey(_), Some(map)) => self.check_within(span, map.key_size),
            (Region::IteratorValue, _) => self.check_within(span, Size::Word.bytes()),
            (Region::Packet | Region::PacketMeta, _) => self.check_packet_bounds(span),
            (Region::Memory(size) | Region::RingRecord(size), _) => self.check_within(span, size),
            (region, Some(map)) if region.is_map_value() => self.check_map_value(span, map, access),
            _ => Err(self.not_memory(span.reg)),
        }?;
        // Linux 7.3 keeps one offset for a register, and takes a negative one for unbounded.
        match span.pointer.min_offset() {
            offset @ ..0 if self.is_exactly_latest() => {
                Err(self.refuse(Reason::PointerBeforeStart { reg: span.reg, region, offset }))
            }
            _ => Ok(()),
        }
    }

    fn check_within(&self, span: &Span, size: u32) -> Result<(), Refusal> {
        let Pointer { region, variable, .. } = span.pointer;
        if span.start() < 0 || span.end() > size.into() {
            Err(self.out_of_bounds(span, 0, size.into()))
        } else if variable.umax() >= OFFSET_LIMIT && self.kernel == crate::Kernel::Linux6_12 {
            Err(self.refuse(Reason::NegativeOffset { region }))
        } else {
            Ok(())
        }
    }

    pub(super) fn out_of_bounds(&self, span: &Span, start: i32, end: i64) -> Refusal {
        let offset =
            if span.start() < start.into() { span.start() } else { span.start().max(span.end() - 1) };
        self.refuse(Reason::OutOfBounds { region: span.pointer.region, offset, start, end })
    }

    fn check_map_value(&self, span: &Span, map: &MapDef, access: Access) -> Result<(), Refusal> {
        let is_read_only = map.is_read_only() || matches!(map.kind, MapKind::DEVMAP | MapKind::DEVMAP_HASH);
        if is_read_only && access != Access::Read
            || map.flags & MapDef::WRONLY_PROG != 0 && access != Access::Write
        {
            return Err(self.refuse(Reason::ProtectedMap { map: map.name.clone(), write: is_read_only }));
        }
        self.check_within(span, map.value_size)?;
        let overlaps = |field: Option<u32>, size: i64| {
            field.map(i64::from).is_some_and(|start| span.start() < start + size && start < span.end())
        };
        if overlaps(map.spin_lock, SPIN_LOCK_SIZE) {
            Err(self.refuse(Reason::SpinLock("a spin lock may be accessed only by its helpers")))
        } else if overlaps(map.timer, TIMER_SIZE) {
            Err(self.refuse(Reason::TimerAccess))
        } else {
            Ok(())
        }
    }

    fn check_packet_bounds(&self, span: &Span) -> Result<(), Refusal> {
        let Pointer { region, offset, variable, reach, .. } = span.pointer;
        let start = i64::from(offset) + span.distance;
        let needed = start + i64::from(span.length);
        if variable.smin() < 0 || start < 0 {
            return Err(self.refuse(Reason::NegativeOffset { region }));
        }
        let checked = match reach {
            Reach::Bytes(checked) if needed <= checked.into() => return Ok(()),
            Reach::Bytes(checked) => checked,
            Reach::AtEnd | Reach::BeyondEnd => 0,
        };
        if span.end() > u16::MAX.into()
            && let Some(refusal) = self.trails.unbounded_loop(self.program, &self.state, Limit::PacketOffset)
        {
            return Err(refusal);
        }
        let own_cause = self.state.regs[span.reg.index()].cause.filter(|_| checked == 0);
        Err(self
            .refuse(Reason::PacketBounds { needed, checked })
            .because(self.state.spoiled_check.or(own_cause)))
    }
}
