//! Conditional jumps: which ways they can go, and what each way teaches about numbers, null and the packet.

use smallvec::SmallVec;
use xdpfit_bpf::{AluOp, Cond, Operand, Reg, Slot, Width};

use super::state::{Cell, Link, State};
use super::ties::narrow_tied;
use super::{Next, Walk};
use crate::location::Location;
use crate::scalar::Outcomes;
use crate::value::Reach;
use crate::{Cause, Kernel, Pointer, Refusal, Region, Scalar, Value};

/// The most copies that one comparison narrows. Linux unlinks the rest.
const LINK_LIMIT: usize = 6;

/// A conditional jump, with its operands as they were read.
struct Test {
    width: Width,
    cond: Cond,
    left_reg: Reg,
    right_reg: Option<Reg>,
    left: Cell,
    right: Cell,
}

impl Walk<'_> {
    pub(super) fn branch(
        &mut self,
        width: Width,
        cond: Cond,
        left_reg: Reg,
        right_operand: Operand,
        target: Slot,
    ) -> Result<Next, Refusal> {
        let left = self.read(left_reg, width)?;
        let right = self.read_operand(right_operand, width)?;
        let test = Test { width, cond, left_reg, right_reg: right_operand.reg(), left, right };
        self.note_test(width, cond, &left, &right);

        let mut taken = match (&left.value, &right.value) {
            (Value::Scalar(left), Value::Scalar(right)) => match self.compare_numbers(&test, left, right) {
                Outcomes { holds: Some(holds), fails: Some(fails) } => {
                    let linked = self.entangle(&test);
                    let mut taken = self.state.clone();
                    narrow(&mut taken, &test, holds, &linked, self.kernel);
                    narrow(&mut self.state, &test, fails, &linked, self.kernel);
                    taken
                }
                Outcomes { holds, .. } => return Ok(self.go_one_way(&test, holds.map(|_| target))),
            },
            _ => {
                if let Some(holds) = test.decide_for_pointers(self.kernel) {
                    return Ok(self.go_one_way(&test, holds.then_some(target)));
                }
                if test.null_test(self.kernel).is_some() {
                    self.history.note_precise(&self.state.segment, right.source);
                }
                let mut taken = self.state.clone();
                learn_about_pointers(&mut taken, &test, true, self.kernel);
                learn_about_pointers(&mut self.state, &test, false, self.kernel);
                taken
            }
        };
        self.note_both_ways();
        self.trails.jump(&mut taken, target);
        self.postpone(taken)?;
        Ok(Next::Following)
    }

    /// The jump that leaves the loop is walked first, so that it shows which numbers must stay exact.
    pub(super) fn may_goto(&mut self, target: Slot) -> Result<Next, Refusal> {
        let mut next_iteration = self.state.clone();
        self.widen(&mut next_iteration);
        next_iteration.iterations += 1;
        next_iteration.slot.0 += 1;
        self.note_both_ways();
        self.postpone(next_iteration)?;
        self.trails.jump(&mut self.state, target);
        Ok(Next::Elsewhere)
    }

    fn note_both_ways(&mut self) {
        let facts = self.slot_facts();
        facts.note_direction(true);
        facts.note_direction(false);
    }

    fn go_one_way(&mut self, test: &Test, target: Option<Slot>) -> Next {
        for operand in [&test.left, &test.right] {
            self.history.note_precise(&self.state.segment, operand.source);
        }
        self.slot_facts().note_direction(target.is_some());
        let Some(target) = target else { return Next::Following };
        self.trails.jump(&mut self.state, target);
        Next::Elsewhere
    }

    fn compare_numbers(&self, test: &Test, left: &Scalar, right: &Scalar) -> Outcomes {
        let outcomes = left.compare(test.cond, test.width, right, self.kernel);
        if test.right_reg != Some(test.left_reg) {
            return outcomes;
        }
        // A register that is compared with itself is both operands at once.
        let side = |operands: Option<[Scalar; 2]>, holds| {
            let is_possible = test.cond == Cond::Set || test.cond.holds(test.width, 0, 0) == holds;
            let [left, right] = operands.filter(|_| is_possible || self.kernel == Kernel::Linux6_12)?;
            let both = left.compare(Cond::Eq, test.width, &right, self.kernel).holds;
            both.or(Some([left.without_bounds(); 2]))
        };
        Outcomes { holds: side(outcomes.holds, true), fails: side(outcomes.fails, false) }
    }

    /// Makes the operands and all their linked or tied copies depend on each other, and says where the
    /// linked ones are.
    fn entangle(&mut self, test: &Test) -> SmallVec<[Location; 16]> {
        let mut linked = SmallVec::<[Location; 16]>::new();
        for link in [test.right.link, test.left.link].into_iter().flatten() {
            let is_copy = |cell: &Cell| cell.link.is_some_and(|other| other.id == link.id);
            linked.extend(self.state.find(|location, cell| is_copy(cell) && !linked.contains(&location)));
        }
        if self.kernel == Kernel::Linux6_12 {
            for location in linked.drain(linked.len().min(LINK_LIMIT)..) {
                if let Some(cell) = self.state.cell_mut(location) {
                    cell.link = None;
                }
            }
        }
        if linked.len() > 1 {
            self.remember();
        }
        let mut source = self.history.both(&self.state.segment, test.left.source, test.right.source);
        let mut tied = SmallVec::<[Location; 16]>::new();
        for tie in [test.right.tie, test.left.tie].into_iter().flatten() {
            tied.extend(self.state.find(|_, cell| tie.narrows(cell)));
        }
        for &location in linked.iter().chain(&tied) {
            let more = self.source_at(location);
            source = self.history.both(&self.state.segment, source, more);
        }
        let operands = [Some(test.left_reg), test.right_reg].map(|reg| Some(self.state.location(reg?)));
        for location in linked.iter().copied().chain(tied).chain(operands.into_iter().flatten()) {
            if let Some(cell) = self.state.cell_mut(location) {
                cell.source = source;
            }
        }
        linked
    }
}

/// Gives the operands of `test`, and their copies at `linked`, the values that one side leaves them.
fn narrow(state: &mut State, test: &Test, [left, right]: [Scalar; 2], linked: &[Location], kernel: Kernel) {
    state.regs[test.left_reg.index()].value = Value::Scalar(left);
    if let Some(reg) = test.right_reg {
        state.regs[reg.index()].value = Value::Scalar(right);
    }
    for reg in test.right_reg.into_iter().chain([test.left_reg]) {
        // Linux may lose a variable's bounds to this test, and then could not see that a loop ends.
        state.regs[reg.index()].tie.take_if(|tie| test.cond == Cond::Set && !tie.from_constant);
        narrow_tied(state, reg);
        let Cell { value: Value::Scalar(set), link: Some(known), .. } = state.regs[reg.index()] else {
            continue;
        };
        for &location in linked {
            if let Some(copy) = state.cell_mut(location)
                && let Some(link) = copy.link.filter(|link| link.id == known.id)
                && let Some(set) = linked_value(&set, known, link, kernel)
            {
                copy.value = Value::Scalar(set);
            }
        }
    }
}

/// The number with the link `wanted`, given that the one with the link `known` is in `set`.
fn linked_value(set: &Scalar, known: Link, wanted: Link, kernel: Kernel) -> Option<Scalar> {
    let (from, to, width) = match (known.addend, wanted.addend) {
        (from, to) if from == to => return Some(*set),
        (Some((from, width)), Some((to, other_width))) if width == other_width => (from, to, width),
        (Some((from, width)), None) => (from, 0, width),
        (None, Some((to, width))) => (0, to, width),
        _ => return None,
    };
    let difference = Scalar::constant((i64::from(to) - i64::from(from)) as u64);
    match kernel {
        Kernel::Linux6_12 => Some(set.plus_unreconciled(&difference)),
        Kernel::Latest => set.apply(AluOp::Add, width, &difference, kernel),
    }
}

impl Test {
    /// The pointer that this compares with null, if it does.
    fn null_test(&self, kernel: Kernel) -> Option<&Pointer> {
        let is_equality = self.width == Width::W64 && matches!(self.cond, Cond::Eq | Cond::Ne);
        let is_null = self.right.value.is_zero() && (self.right_reg.is_none() || kernel != Kernel::Linux6_12);
        self.left.value.pointer().filter(|pointer| is_equality && is_null && pointer.maybe_null)
    }

    /// If this compares a pointer with the end of its region: its register, the pointer, and the condition
    /// as it would be with the pointer on the left.
    fn bounds_test(&self) -> Option<(Reg, &Pointer, Cond)> {
        let (left, right) = self.left.value.pointer().zip(self.right.value.pointer())?;
        let is_end_of = |end: &Pointer, pointer: &Pointer| match pointer.region {
            Region::Packet => end.region == Region::PacketEnd,
            Region::PacketMeta => {
                end.region == Region::Packet && end.id == 0 && end.exact_offset() == Some(0)
            }
            _ => false,
        };
        match self.width {
            Width::W64 if is_end_of(right, left) => Some((self.left_reg, left, self.cond)),
            Width::W64 if is_end_of(left, right) => Some((self.right_reg?, right, self.cond.swapped())),
            _ => None,
        }
    }

    /// The result, if it is certain, when at least one operand is a pointer.
    fn decide_for_pointers(&self, kernel: Kernel) -> Option<bool> {
        if let Some((_, pointer, cond)) = self.bounds_test() {
            return match (pointer.reach, cond) {
                (Reach::BeyondEnd, Cond::Gt | Cond::Le) => Some(cond == Cond::Gt),
                (Reach::BeyondEnd | Reach::AtEnd, Cond::Ge | Cond::Lt) => Some(cond == Cond::Ge),
                _ => None,
            };
        }
        let ((Value::Pointer(pointer), Value::Scalar(number))
        | (Value::Scalar(number), Value::Pointer(pointer))) = (&self.left.value, &self.right.value)
        else {
            return None;
        };
        let is_never_null = match pointer.region {
            Region::Map(_) | Region::InnerMap(_) => kernel != Kernel::Linux6_12,
            Region::Memory(_) | Region::Socket(_) | Region::MapKey(_) | Region::IteratorValue => true,
            region => region.is_map_value(),
        };
        let is_null_test =
            number.constant_in(self.width.size()) == Some(0) && matches!(self.cond, Cond::Eq | Cond::Ne);
        (is_never_null && !pointer.maybe_null && is_null_test).then_some(self.cond == Cond::Ne)
    }
}

/// Applies what one side of `test` shows, when at least one operand is a pointer.
fn learn_about_pointers(state: &mut State, test: &Test, holds: bool, kernel: Kernel) {
    let assumed = |cond: Cond| if holds { Some(cond) } else { cond.negated() };
    let are_equal = assumed(test.cond) == Some(Cond::Eq) && test.width == Width::W64;
    if let Some(pointer) = test.null_test(kernel) {
        resolve_null(state, pointer, are_equal);
    } else if let Some((reg, pointer, cond)) = test.bounds_test() {
        let past_end = match assumed(cond) {
            Some(Cond::Le) => return extend_reach(state, pointer, 0),
            Some(Cond::Lt) => return extend_reach(state, pointer, 1),
            Some(Cond::Gt) if pointer.region == Region::Packet => Reach::BeyondEnd,
            Some(Cond::Ge) if pointer.region == Region::Packet => Reach::AtEnd,
            _ => return,
        };
        state.regs[reg.index()].value = Value::Pointer(Pointer { reach: past_end, ..*pointer });
    } else if let (Value::Pointer(left), Value::Pointer(right), Some(right_reg)) =
        (&test.left.value, &test.right.value, test.right_reg)
    {
        if are_equal && left.maybe_null != right.maybe_null {
            let (reg, pointer) = if left.maybe_null { (test.left_reg, left) } else { (right_reg, right) };
            state.regs[reg.index()].value = Value::Pointer(Pointer { maybe_null: false, ..*pointer });
        }
    } else {
        let was_pointer = |cell: &Cell| cell.value.scalar().and(cell.cause);
        state.spoiled_check = was_pointer(&test.left).or(was_pointer(&test.right)).or(state.spoiled_check);
    }
}

/// Settles whether `tested`, and every copy of it, is null.
fn resolve_null(state: &mut State, tested: &Pointer, is_null: bool) {
    let is_copy = |pointer: &Pointer| pointer.maybe_null && pointer.id == tested.id;
    if is_null {
        state.lose_pointers(is_copy, Scalar::ZERO, Cause::FoundNull);
        state.references.retain(|(id, _)| *id != tested.id);
    } else {
        state.update_pointers(is_copy, |pointer| pointer.maybe_null = false);
        let is_blameless = |cell: &Cell| cell.value.pointer().is_some_and(|pointer| pointer.id == tested.id);
        state.update_cells(|_, cell| is_blameless(cell), |_, cell| cell.cause = None);
    }
}

/// Notes that the region goes on for at least `spare` bytes after `tested`.
fn extend_reach(state: &mut State, tested: &Pointer, spare: u16) {
    // With a larger offset, the sum could have wrapped around and so passed the comparison.
    let is_sane = tested.variable.umax().saturating_add(tested.offset as u64) <= u16::MAX.into();
    // Linux learns nothing from `p < end` unless a constant was added to `p`.
    let Some(offset) = u16::try_from(tested.offset).ok().filter(|&offset| is_sane && offset >= spare) else {
        return;
    };
    let reach = Reach::Bytes(offset.saturating_add(spare));
    let is_related = |pointer: &Pointer| pointer.region == tested.region && pointer.id == tested.id;
    state.update_pointers(
        |pointer| is_related(pointer) && pointer.reach < reach,
        |pointer| pointer.reach = reach,
    );
}
