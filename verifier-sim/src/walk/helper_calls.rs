//! Calls to helpers: each argument is checked against the [`Signature`], and the result follows from it.

use std::fmt::Display;

use xdpfit_bpf::helper::{Access, Arg, Returns, Signature};
use xdpfit_bpf::{Helper, MapDef, MapKind, MapOp, Reg, Size, Slot};

use super::Walk;
use super::alu::OFFSET_LIMIT;
use super::memory::Span;
use super::state::Cell;
use crate::location::Location;
use crate::{Cause, Kernel, Pointer, Reason, Refusal, Region, Scalar, SocketKind, Value};

/// The licences that Linux counts as compatible with the GPL.
const GPL_LICENSES: [&str; 6] =
    ["GPL", "GPL v2", "GPL and additional rights", "Dual BSD/GPL", "Dual MIT/GPL", "Dual MPL/GPL"];

/// A call, with what its arguments have shown so far.
struct Call<'a> {
    helper: Helper,
    signature: &'static Signature,
    map: Option<(Region, &'a MapDef)>,
    /// The bytes of the key.
    key: Option<Span>,
    /// The size of the record to reserve.
    record_size: u32,
    /// The reference that an argument carries, or 0.
    reference: u32,
    callback: Option<Slot>,
    /// The map values that hold the timer.
    timer: Option<Region>,
    /// Where the iterator is.
    iterator: Option<Location>,
}

impl<'a> Walk<'a> {
    pub(super) fn call_helper(&mut self, helper: Helper) -> Result<(), Refusal> {
        let signature = self.signature(helper).map_err(|reason| self.refuse(reason))?;
        if signature.args != [Arg::Unlock] {
            self.check_unlocked()?;
        }
        let mut call = Call {
            helper,
            signature,
            map: None,
            key: None,
            record_size: 0,
            reference: 0,
            callback: None,
            timer: None,
            iterator: None,
        };
        for (reg, arg) in signature.registers() {
            self.check_argument(&mut call, reg, arg)?;
        }
        match (call.callback, call.timer, call.map) {
            (Some(callback), Some(values), _) => self.set_timer_callback(callback, values)?,
            (Some(callback), None, map) => self.call_back(callback, map.map(|(region, _)| region))?,
            (None, Some(Region::MapValue(holder)), Some((given, _))) if given != Region::Map(holder) => {
                return Err(self.bad_argument(&helper, Reg::R2, "the map that holds the timer"));
            }
            _ => {}
        }
        let result = self.result(&call)?;
        if signature.releases {
            self.state.references.retain(|(id, _)| *id != call.reference);
            self.state.lose_pointers(
                |pointer| pointer.reference == call.reference,
                Scalar::UNKNOWN,
                Cause::Released,
            );
        }
        if signature.moves_packet() {
            self.forget_packet();
        }
        if helper == Helper::TAIL_CALL {
            self.may_return_early(Scalar::UNKNOWN)?;
        }
        self.state.clobber_arguments(self.state.slot);
        self.state.write(Reg::R0, result);
        Ok(())
    }

    fn signature(&self, helper: Helper) -> Result<&'static Signature, Reason> {
        let kind = self.program.kind;
        match helper.signature() {
            None if helper.name().is_none() => Err(Reason::UnknownHelper(helper.0)),
            None => Err(Reason::Unsupported(format!("a call to {helper}"))),
            Some(signature) if signature.only_for.is_some_and(|only| only != kind) => {
                Err(Reason::WrongProgramKind { what: helper.to_string(), kind })
            }
            Some(signature)
                if signature.needs_gpl && !GPL_LICENSES.contains(&self.program.license.as_str()) =>
            {
                Err(Reason::NeedsGpl(helper))
            }
            Some(signature) => Ok(signature),
        }
    }

    fn check_argument(&mut self, call: &mut Call<'a>, reg: Reg, arg: Arg) -> Result<(), Refusal> {
        if arg == Arg::Optional && *self.state.value(reg) == Value::Uninit {
            return Ok(());
        }
        let helper = &call.helper.clone();
        let value = self.read_argument(reg)?;
        let pointer = value.pointer().filter(|pointer| !pointer.maybe_null);
        let map = call.map.map(|(_, map)| map);
        match arg {
            Arg::Any | Arg::Int | Arg::Optional => {}
            Arg::Context => self.check_context_argument(helper, reg)?,
            Arg::Map(op) => call.map = Some(self.map_argument(*helper, reg, op)?),
            Arg::Key => {
                call.key = Some(self.buffer(call, reg, map.map_or(0, |map| map.key_size), Access::Read)?)
            }
            Arg::Value(access) => {
                self.buffer(call, reg, map.map_or(0, |map| map.value_size), access)?;
            }
            Arg::Fixed(access, length) => {
                self.buffer(call, reg, length, access)?;
            }
            // A buffer is checked along with the size that follows it.
            Arg::Buffer(_) | Arg::BufferOrNull(_) => {}
            Arg::Size | Arg::SizeOrZero => self.check_sized_buffer(call, reg, arg == Arg::SizeOrZero)?,
            Arg::RecordSize => {
                let size = value.scalar().and_then(Scalar::as_constant).and_then(|size| size.try_into().ok());
                call.record_size = size.ok_or_else(|| self.bad_argument(helper, reg, "a constant size"))?;
                self.require_precise(reg);
            }
            Arg::Record | Arg::Socket => call.reference = self.resource_argument(call, reg, arg)?,
            Arg::Text => {
                let text = pointer
                    .and_then(|&pointer| self.constant_data(&Span { reg, pointer, distance: 0, length: 0 }));
                if !text.is_some_and(|text| text.contains(&0)) {
                    return Err(self.bad_argument(helper, reg, "a constant string"));
                }
            }
            Arg::Lock | Arg::Unlock => self.lock_argument(*helper, reg, arg)?,
            Arg::Timer => {
                call.timer = Some(
                    self.special_field(*helper, reg, "a map value's `bpf_timer`", |map| map.timer)?.region,
                )
            }
            Arg::Callback => match pointer.map(|pointer| pointer.region) {
                Some(Region::Function(function)) => call.callback = Some(function),
                _ => return Err(self.bad_argument(helper, reg, "a function")),
            },
            Arg::CallbackData => match pointer.map(|pointer| pointer.region) {
                Some(Region::Stack { .. }) => {}
                _ if value.is_zero() => self.require_precise(reg),
                _ => return Err(self.bad_argument(helper, reg, "a pointer to the stack, or null")),
            },
            Arg::NewIterator => self.start_iterator(*helper, reg)?,
            Arg::Iterator => call.iterator = Some(self.iterator_argument(*helper, reg)?),
            Arg::EndedIterator => self.end_iterator(*helper, reg)?,
            _ => return Err(self.refuse(Reason::Unsupported(format!("a call to {helper}")))),
        }
        Ok(())
    }

    /// Checks a record or a socket, and gives the reference that it carries.
    fn resource_argument(&self, call: &Call<'_>, reg: Reg, arg: Arg) -> Result<u32, Refusal> {
        let is_right_kind = |pointer: &&Pointer| match pointer.region {
            Region::RingRecord(_) => arg == Arg::Record,
            Region::Socket(kind) => arg == Arg::Socket && kind != SocketKind::Xdp,
            _ => false,
        };
        let is_usable =
            |pointer: &&Pointer| !pointer.maybe_null && (pointer.reference != 0 || !call.signature.releases);
        let Some(pointer) = self.state.value(reg).pointer().filter(is_right_kind).filter(is_usable) else {
            let expected = if arg == Arg::Record { "a reserved record" } else { "a socket" };
            return Err(self.bad_argument(&call.helper, reg, expected));
        };
        self.check_unmoved(reg, pointer)?;
        Ok(pointer.reference)
    }

    /// The pointer in `reg`, if it is to the field of a map value that the map's BTF puts at `offset_of`.
    fn special_field(
        &self,
        helper: Helper,
        reg: Reg,
        field: &'static str,
        offset_of: impl Fn(&MapDef) -> Option<u32>,
    ) -> Result<Pointer, Refusal> {
        let is_value = |pointer: &&Pointer| !pointer.maybe_null && pointer.region.is_map_value();
        let pointer = self.state.value(reg).pointer().filter(is_value);
        match pointer.and_then(|pointer| Some((pointer, self.map_of(pointer.region)?))) {
            Some((_, map)) if offset_of(map).is_none() => {
                Err(self.refuse(Reason::UndeclaredField { map: map.name.clone(), field }))
            }
            Some((pointer, map)) if pointer.exact_offset() == offset_of(map).map(i64::from) => Ok(*pointer),
            _ => Err(self.bad_argument(&helper, reg, field)),
        }
    }

    fn lock_argument(&mut self, helper: Helper, reg: Reg, arg: Arg) -> Result<(), Refusal> {
        let pointer =
            self.special_field(helper, reg, "a map value's `bpf_spin_lock`", |map| map.spin_lock)?;
        let lock = (pointer.region, pointer.id);
        if arg == Arg::Unlock && self.state.lock != Some(lock) {
            return Err(self.refuse(Reason::SpinLock("this spin lock is not held")));
        }
        self.state.lock = (arg == Arg::Lock).then_some(lock);
        Ok(())
    }

    pub(super) fn bad_argument(&self, callee: &dyn Display, reg: Reg, expected: &'static str) -> Refusal {
        let (callee, found) = (callee.to_string().into(), self.state.value(reg).to_string().into());
        self.refuse_value(reg, Reason::BadArgument { callee, reg, expected, found })
    }

    pub(super) fn check_context_argument(&self, callee: &dyn Display, reg: Reg) -> Result<(), Refusal> {
        match self.state.value(reg) {
            Value::Pointer(pointer) if pointer.region == Region::Context => self.check_unmoved(reg, pointer),
            _ => Err(self.bad_argument(callee, reg, "the context")),
        }
    }

    fn map_argument(&self, helper: Helper, reg: Reg, op: MapOp) -> Result<(Region, &'a MapDef), Refusal> {
        let pointer = self.state.value(reg).pointer().filter(|pointer| !pointer.maybe_null);
        let region = pointer
            .map(|pointer| pointer.region)
            .filter(|region| matches!(region, Region::Map(_) | Region::InnerMap(_)));
        let (region, map) = region
            .and_then(|region| Some((region, self.map_of(region)?)))
            .ok_or_else(|| self.bad_argument(&helper, reg, "a map"))?;
        if matches!(map.kind, MapKind::SOCKMAP | MapKind::SOCKHASH) && helper == Helper::MAP_UPDATE_ELEM {
            Err(self.refuse(Reason::Unsupported("an update of a map of sockets".to_owned())))
        } else if !map.kind.supports(op) {
            Err(self.refuse(Reason::WrongMapKind { helper, map: map.name.clone(), kind: map.kind }))
        } else if map.is_read_only() && helper.signature().is_some_and(Signature::changes_map) {
            Err(self.refuse(Reason::ProtectedMap { map: map.name.clone(), write: true }))
        } else {
            Ok((region, map))
        }
    }

    /// Checks the size in `reg`, and the buffer in the register before it.
    fn check_sized_buffer(&mut self, call: &Call<'_>, reg: Reg, may_be_zero: bool) -> Result<(), Refusal> {
        let is_valid = |size: &&Scalar| size.umax() < OFFSET_LIMIT && (may_be_zero || size.umin() > 0);
        let Some(size) = self.state.value(reg).scalar().filter(is_valid) else {
            let expected = if may_be_zero { "a bounded size" } else { "a bounded size that is not zero" };
            return Err(self.bad_argument(&call.helper, reg, expected));
        };
        let (min, max) = (size.umin() as u32, size.umax() as u32);
        self.require_precise(reg);
        self.slot_facts().note_size(reg, min..=max);

        let buffer = Reg::ALL[reg.index() - 1];
        match call.signature.args[buffer.index() - 1] {
            Arg::BufferOrNull(_) if max == 0 && self.state.value(buffer).is_zero() => {
                self.require_precise(buffer)
            }
            Arg::Buffer(access) | Arg::BufferOrNull(access) => {
                // The old contents may outlast a write whose size is not known.
                let access = if access == Access::Write && min != max { Access::Modify } else { access };
                self.buffer(call, buffer, max, access)?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Checks that the helper may access `length` bytes through `reg`.
    fn buffer(&mut self, call: &Call<'_>, reg: Reg, length: u32, access: Access) -> Result<Span, Refusal> {
        let pointer = match *self.state.value(reg) {
            Value::Pointer(pointer) if pointer.region.is_packet_data() && !call.signature.reads_packet => {
                return Err(self.bad_argument(&call.helper, reg, "memory outside the packet"));
            }
            Value::Pointer(pointer) if pointer.maybe_null => {
                return Err(self.refuse_value(reg, Reason::MaybeNull(reg)));
            }
            Value::Pointer(pointer) => pointer,
            _ => return Err(self.bad_argument(&call.helper, reg, "a pointer to memory")),
        };
        self.lend_memory(&call.helper, reg, length, access)?;
        Ok(Span { reg, pointer, distance: 0, length })
    }

    /// Lets `callee` access `length` bytes through `reg`, unless that is null.
    pub(super) fn lend_memory(
        &mut self,
        callee: &dyn Display,
        reg: Reg,
        length: u32,
        access: Access,
    ) -> Result<(), Refusal> {
        let Value::Pointer(pointer) = *self.state.value(reg) else {
            return Err(self.bad_argument(callee, reg, "a pointer to memory"));
        };
        let span = Span { reg, pointer, distance: 0, length };
        self.slot_facts().note_size(reg, length..=length);
        match pointer.region {
            Region::Stack { depth, .. } => self.lend_stack(depth, &span, access),
            Region::Context
            | Region::PacketEnd
            | Region::Map(_)
            | Region::InnerMap(_)
            | Region::Socket(_) => Err(self.bad_argument(callee, reg, "a pointer to memory")),
            _ => self.check_bounds(&span, access),
        }
    }

    fn result(&mut self, call: &Call<'_>) -> Result<Cell, Refusal> {
        Ok(match call.signature.returns {
            Returns::Nothing => self.state.fresh(Value::Uninit),
            Returns::MapValue => self.lookup_result(call)?,
            Returns::Record => self.acquire(Region::RingRecord(call.record_size)),
            Returns::NewSocket(kind) => self.acquire(Region::Socket(kind)),
            Returns::SameSocket(kind) => {
                self.maybe_null(Pointer { reference: call.reference, ..Pointer::to(Region::Socket(kind)) })
            }
            Returns::OtherSocket => self.maybe_null(Pointer::to(Region::Socket(SocketKind::Full))),
            Returns::NextNumber if let Some(iterator) = call.iterator => self.next_number(iterator)?,
            _ => self.state.fresh(Value::UNKNOWN),
        })
    }

    fn lookup_result(&mut self, call: &Call<'_>) -> Result<Cell, Refusal> {
        let (Some((region, map)), Some(key)) = (call.map, call.key) else {
            return Err(self.bad_argument(&call.helper, Reg::R1, "a map"));
        };
        let region = match (region, map.kind) {
            (_, MapKind::XSKMAP) => Region::Socket(SocketKind::Xdp),
            (_, MapKind::SOCKMAP | MapKind::SOCKHASH) => {
                return Ok(self.acquire(Region::Socket(SocketKind::Full)));
            }
            (Region::Map(id), MapKind::ARRAY_OF_MAPS | MapKind::HASH_OF_MAPS) if map.inner.is_some() => {
                Region::InnerMap(id)
            }
            (_, MapKind::ARRAY_OF_MAPS | MapKind::HASH_OF_MAPS) => {
                return Err(self.refuse(Reason::Unsupported(format!(
                    "`{}`, whose inner maps are not declared",
                    map.name
                ))));
            }
            (Region::Map(id), _) => Region::MapValue(id),
            (Region::InnerMap(id), _) => Region::InnerMapValue(id),
            _ => region,
        };
        let may_skip_test = self.kernel != Kernel::Linux6_12
            && !self.keep_null_tests
            && call.helper == Helper::MAP_LOOKUP_ELEM
            && map.kind.is_array()
            && self.constant_on_stack(&key, Size::Word).is_some_and(|index| index < map.max_entries.into());
        if may_skip_test {
            let pointer = Pointer { id: self.new_id(), ..Pointer::to(region) };
            return Ok(self.state.fresh(Value::Pointer(pointer)));
        }
        Ok(self.maybe_null(Pointer::to(region)))
    }

    /// A result that is null, or else must be released.
    fn acquire(&mut self, region: Region) -> Cell {
        let mut cell = self.maybe_null(Pointer::to(region));
        if let Value::Pointer(pointer) = &mut cell.value {
            pointer.reference = pointer.id;
            self.state.references.push((pointer.id, self.state.slot));
        }
        cell
    }
}
