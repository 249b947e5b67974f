//! Moves and arithmetic, on numbers and on pointers.

use xdpfit_bpf::{AluOp, ByteOrder, Cond, Operand, Reg, Size, Width};

use super::Walk;
use super::state::{Cell, Link};
use crate::scalar::{Interval, View};
use crate::value::Reach;
use crate::{Cause, Kernel, Pointer, Reason, Refusal, Region, Scalar, Value};

/// Offsets stay below this, so that no sum of a few of them overflows.
pub(super) const OFFSET_LIMIT: u64 = 1 << 29;

pub(super) fn is_sane_offset(offset: i64) -> bool {
    offset.unsigned_abs() < OFFSET_LIMIT
}

/// The width of an instruction that reads or defines the low `size` of a register.
pub(super) fn width_of(size: Size) -> Width {
    if size == Size::Double { Width::W64 } else { Width::W32 }
}

impl Walk<'_> {
    pub(super) fn alu(&mut self, width: Width, op: AluOp, dst: Reg, src: Operand) -> Result<(), Refusal> {
        if op == AluOp::Mov {
            let cell = self.copy(src, width.size())?;
            self.define(dst, width, cell);
            return Ok(());
        }
        let right = self.read_operand(src, width)?;
        let mut left = self.read(dst, width)?;
        match src {
            Operand::Imm(0) if op.is_division() => return Err(self.refuse(Reason::DivisionByZero)),
            Operand::Imm(amount) if op.is_shift() && amount as u32 >= width.bits() => {
                return Err(self.refuse(Reason::ShiftOutOfRange { bits: width.bits(), amount }));
            }
            _ => {}
        }
        if matches!(op, AluOp::And | AluOp::Or)
            && right.value.scalar().and_then(Scalar::as_constant).is_some()
        {
            self.split_on_sign_mask(dst, &mut left)?;
        }
        let result = match (&left.value, &right.value, src) {
            (Value::Scalar(left_set), Value::Scalar(right_set), _) => Cell {
                value: Value::Scalar(
                    left_set.apply(op, width, right_set, self.kernel).unwrap_or(Scalar::UNKNOWN),
                ),
                link: left.link.and_then(|link| self.link_after(link, op, width, left_set, right_set)),
                tie: left.tie.and_then(|tie| tie.after(op, width, left_set, right_set)),
                source: self.history.both(&self.state.segment, left.source, right.source),
                narrow_definition: None,
                cause: left.cause.or(right.cause),
            },
            (Value::Scalar(_), _, Operand::Reg(src)) => {
                self.pointer_arithmetic(width, op, src, &left, true)?
            }
            _ => self.pointer_arithmetic(width, op, dst, &right, false)?,
        };
        self.define(dst, width, result);
        Ok(())
    }

    /// Compilers select between 0 and a constant by masking it with a number that is 0 or -1, and bounds
    /// cannot describe the result. So `cell`, from `reg`, goes on as -1, and another path starts with 0.
    fn split_on_sign_mask(&mut self, reg: Reg, cell: &mut Cell) -> Result<(), Refusal> {
        let Value::Scalar(set) = &mut cell.value else { return Ok(()) };
        let is_mask = |width: &Width| set.bounds(View::signed(width.size())) == Interval::new(-1, 0);
        let Some(width) = [Width::W64, Width::W32].into_iter().find(is_mask) else { return Ok(()) };
        let outcomes = set.compare(Cond::Eq, width, &Scalar::ZERO, self.kernel);
        let (Some([zero, _]), Some([ones, _])) = (outcomes.holds, outcomes.fails) else { return Ok(()) };
        let mut other = self.state.clone();
        other.regs[reg.index()].value = Value::Scalar(zero);
        // The other path runs this instruction again.
        (other.last_step, other.length) = (self.step_before, other.length - 1);
        *set = ones;
        self.postpone(other)
    }

    /// The low `size` of `src`, zero-extended. If nothing is cut off, the copy is linked to the original.
    fn copy(&mut self, src: Operand, size: Size) -> Result<Cell, Refusal> {
        let mut cell = self.read_for_copy(src, size)?;
        match &mut cell.value {
            Value::Scalar(set) => *set = set.truncate(size),
            _ if size == Size::Double => {}
            _ => cell = self.lost_pointer(Scalar::of_size(size), Cause::NarrowCopy),
        }
        Ok(cell)
    }

    /// Reads `src` so that its low `size` can be copied: a number that fits gets a link to share.
    pub(super) fn read_for_copy(&mut self, src: Operand, size: Size) -> Result<Cell, Refusal> {
        let mut cell = self.read_operand(src, width_of(size))?;
        if let (Operand::Reg(reg), Value::Scalar(set)) = (src, &cell.value) {
            cell.link = if set.fits(size) { self.share_link(reg) } else { None };
            cell.tie.take_if(|_| !set.fits(size));
        }
        Ok(cell)
    }

    /// The link for a copy of the number in `reg`, which gets one too. Constants need none.
    fn share_link(&mut self, reg: Reg) -> Option<Link> {
        let Cell { value, link, .. } = &self.state.regs[reg.index()];
        let is_variable = value.scalar().is_some_and(|set| set.as_constant().is_none());
        let link = link.filter(|link| link.addend.is_none());
        let link = link.or_else(|| is_variable.then(|| Link { id: self.new_id(), addend: None }));
        self.state.regs[reg.index()].link = link;
        link
    }

    /// A link survives the addition of one constant, so that checking `i + 1` also bounds a copy of `i`.
    fn link_after(&self, link: Link, op: AluOp, width: Width, left: &Scalar, right: &Scalar) -> Option<Link> {
        let constant = i32::try_from(width.size().sign_extend(right.constant_in(width.size())?)).ok()?;
        let addend = match (self.kernel, op) {
            (Kernel::Linux6_12, AluOp::Add) if width == Width::W64 && constant >= 0 => constant,
            (Kernel::Latest, AluOp::Add) => constant,
            (Kernel::Latest, AluOp::Sub) => constant.checked_neg()?,
            _ => return None,
        };
        (link.addend.is_none() && left.fits(width.size()))
            .then_some(Link { addend: Some((addend, width)), ..link })
    }

    fn lost_pointer(&self, number: Scalar, cause: Cause) -> Cell {
        Cell { cause: Some((self.state.slot, cause)), ..self.state.fresh_scalar(number) }
    }

    pub(super) fn negate(&mut self, width: Width, dst: Reg) -> Result<(), Refusal> {
        self.unary(width, dst, |set, kernel| set.negate(width, kernel))
    }

    pub(super) fn swap(&mut self, order: ByteOrder, size: Size, dst: Reg) -> Result<(), Refusal> {
        self.unary(width_of(size), dst, |set, kernel| set.swap(order, size, kernel))
    }

    fn unary(
        &mut self,
        width: Width,
        dst: Reg,
        apply: impl FnOnce(&Scalar, Kernel) -> Option<Scalar>,
    ) -> Result<(), Refusal> {
        let operand = self.read(dst, width)?;
        let result = match &operand.value {
            Value::Scalar(set) => {
                Cell::new(Value::Scalar(apply(set, self.kernel).unwrap_or(Scalar::UNKNOWN)), operand.source)
            }
            _ => self.lost_pointer(Scalar::UNKNOWN, Cause::PointerBecameNumber),
        };
        self.define(dst, width, result);
        Ok(())
    }

    pub(super) fn sign_extend(
        &mut self,
        width: Width,
        from: Size,
        dst: Reg,
        src: Reg,
    ) -> Result<(), Refusal> {
        let mut cell = self.read(src, width)?;
        match &mut cell.value {
            Value::Scalar(set) => {
                let is_unchanged = set.umax() >> (from.bits() - 1) == 0;
                cell.link = if is_unchanged { self.share_link(src) } else { None };
                cell.tie.take_if(|_| !is_unchanged);
                *set = set.sign_extend(from, width);
            }
            _ => cell = self.lost_pointer(Scalar::of_size(width.size()), Cause::NarrowCopy),
        }
        self.define(dst, width, cell);
        Ok(())
    }

    /// Arithmetic on the pointer in `reg` and `other`, which is the left operand if `swapped`.
    fn pointer_arithmetic(
        &mut self,
        width: Width,
        op: AluOp,
        reg: Reg,
        other: &Cell,
        swapped: bool,
    ) -> Result<Cell, Refusal> {
        let operand = self.state.regs[reg.index()];
        let found = || operand.value.to_string();
        let forbidden = || Reason::PointerArithmetic { reg, found: found() };
        let number = self.lost_pointer(Scalar::UNKNOWN, Cause::PointerBecameNumber);
        let (Value::Pointer(pointer), Value::Scalar(amount)) = (&operand.value, &other.value) else {
            return if op == AluOp::Sub || self.is_exactly_latest() {
                Ok(number)
            } else {
                Err(self.refuse(forbidden()))
            };
        };
        self.history.note_precise(&self.state.segment, other.source);
        // Linux distrusts a constant whose bounds allow other numbers.
        if amount.as_constant().is_some()
            && (amount.umin() != amount.umax() || amount.smin() != amount.smax())
        {
            return Ok(self.lost_pointer(Scalar::UNKNOWN, Cause::DoubtfulOffset));
        }
        let is_map = matches!(pointer.region, Region::Map(_) | Region::InnerMap(_));
        let is_fixed = pointer.maybe_null
            || is_map
            || matches!(pointer.region, Region::PacketEnd | Region::Socket(_) | Region::Function(_));
        let gives_number = match (width, op) {
            (Width::W64, AluOp::Add | AluOp::Sub) => false,
            (Width::W32, AluOp::Sub) => true,
            (Width::W32, AluOp::Add) => self.is_exactly_latest(),
            _ => self.is_exactly_latest() && !is_fixed,
        };
        if gives_number {
            return Ok(number);
        } else if width == Width::W32 {
            return Err(self.refuse(Reason::NarrowPointerArithmetic { reg, found: found() }));
        }
        let is_allowed = match op {
            AluOp::Add => !is_fixed || is_map && !pointer.maybe_null && other.value.is_zero(),
            AluOp::Sub => !is_fixed && !swapped && !matches!(pointer.region, Region::Stack { .. }),
            _ => false,
        };
        if !is_allowed {
            return Err(self.refuse_value(reg, forbidden()));
        }
        let mut moved = self.move_pointer(pointer, op, amount).ok_or_else(|| {
            let reason = Reason::UnboundedOffset { region: pointer.region, found: amount.to_string() };
            self.refuse(reason).because(other.cause)
        })?;
        // To Linux a loop's index is a constant on each iteration, and adding that keeps what has been checked.
        let is_index = other.tie.is_some_and(|tie| tie.from_constant) && amount.as_constant().is_none();
        if (is_index || self.kernel == Kernel::Latest) && op == AluOp::Add && amount.as_constant().is_none() {
            let furthest = amount.smax().saturating_add(i64::from(pointer.offset) - i64::from(moved.offset));
            moved.reach = moved.reach.max(pointer.reach.less(furthest));
        }
        let tie = operand.tie.zip(amount.as_constant()).and_then(|(tie, by)| tie.moved(op, by as i64));
        let cause = match moved.variable.umax() {
            _ if moved.id == pointer.id => operand.cause,
            0..=0xffff => Some((self.state.slot, Cause::VariableOffset)),
            _ => Some((self.state.slot, Cause::HugeOffset)),
        };
        Ok(Cell { tie, cause, ..self.state.fresh(Value::Pointer(moved)) })
    }

    /// Adds `amount` to `pointer` or subtracts it, unless an offset gets out of hand.
    fn move_pointer(&mut self, pointer: &Pointer, op: AluOp, amount: &Scalar) -> Option<Pointer> {
        if !is_sane_offset(amount.smin()) {
            return None;
        }
        let mut moved = *pointer;
        if let Some(constant) = amount.as_constant() {
            moved.offset = op.apply(Width::W32, pointer.offset as u64, constant) as i32;
            // Having been past the end says nothing of a pointer that has moved back.
            if moved.offset < pointer.offset {
                moved.reach = moved.reach.max(Reach::Bytes(0));
            }
        } else {
            moved.variable = pointer.variable.apply(op, Width::W64, amount, self.kernel)?;
            if self.kernel == Kernel::Latest && op == AluOp::Add && pointer.region.is_packet_data() {
                moved = moved.with_least_as_constant()?;
            }
            if pointer.region.is_packet_data() {
                let only_back = op == AluOp::Sub && amount.smin() >= 0;
                moved.reach = if only_back { moved.reach.max(Reach::Bytes(0)) } else { Reach::Bytes(0) };
                moved.id = self.new_id();
            }
        }
        (is_sane_offset(moved.offset.into()) && is_sane_offset(moved.variable.smin())).then_some(moved)
    }
}
