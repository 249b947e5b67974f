//! Rolls unrolled loops up again, for a program that is too long.
//!
//! ```text
//! v1 = load packet[v0 + 0; 1]; v2 = add32 v9, v1          i = 0; sum = v9
//! v3 = load packet[v0 + 1; 1]; v4 = add32 v2, v3    =>    do: v5 = load packet[v0 + i; 1]
//! v5 = load packet[v0 + 2; 1]; v6 = add32 v4, v5              v6 = sum = add32 sum, v5
//!                                                         while ++i != 3
//! ```
//!
//! The function is put in a [line](mod@line), in which stretches that repeat are looked for. Such a stretch is a
//! loop if each operand follows one [pattern](mod@pattern) in all iterations. The last iteration becomes its body.

mod line;
mod pattern;

use std::collections::BTreeMap;

use xdpfit_bpf::{AluOp, Cond, Width};

use self::line::{Line, Position};
use self::pattern::{Operand, Repetition};
use crate::ir::{Block, Body, Builder, End, Inst, LOW, Op, Test, Value, Var, ssa};

/// No program that could then fit has more unrolled loops.
const MAX_LOOPS: usize = 48;

pub(crate) fn reroll(body: &mut Body) {
    for _ in 0..MAX_LOOPS {
        ssa::leave(body);
        let line = Line::of(body);
        let found = pattern::best_repetition(body, &line);
        found.iter().for_each(|repetition| roll(body, &line, repetition));
        ssa::enter(body);
        if found.is_none() {
            return;
        }
    }
}

fn roll(body: &mut Body, line: &Line, repetition: &Repetition) {
    let Repetition { start, period, count, .. } = *repetition;
    let last = start + (count - 1) * period;
    let (entry, first, end) = (line.position(start), line.position(last), line.position(last + period));
    let mut state = LoopState { count: count as u64, counters: BTreeMap::new(), carried: BTreeMap::new() };

    // Later positions go first, so that splitting a block moves none that is still needed.
    let after = body.split_block(end.block, end.index);
    let mut latch = end.block;
    for (offset, operands) in repetition.items.iter().enumerate().rev() {
        state.generalize(body, line.position(last + offset), operands);
    }
    let header = body.split_block(first.block, first.index);
    if latch == first.block {
        latch = header;
    }
    body[entry.block].insts.truncate(entry.index);
    state.close(body, entry.block, header, latch, after);
}

/// The variables that go round the loop.
struct LoopState {
    count: u64,
    /// For each step, a variable that changes by it.
    counters: BTreeMap<i64, Var>,
    /// For each first value and each variable of the body, one that holds that from the iteration before.
    carried: BTreeMap<(Value, Var), Var>,
}

impl LoopState {
    fn counter(&mut self, step: i64, body: &mut Body) -> Var {
        *self.counters.entry(step).or_insert_with(|| body.new_var())
    }

    /// What the counter for `step` starts as. One that falls ends at 0, since the verifier takes no pointer
    /// that has been moved back past its start.
    fn initial(&self, step: i64) -> u64 {
        step.min(0).unsigned_abs().wrapping_mul(self.count - 1)
    }

    /// The width that holds every value from `first` on.
    fn width(&self, first: u64, step: i64) -> Width {
        let last = i128::from(first) + i128::from(step) * i128::from(self.count - 1);
        if first <= LOW && (0..=i128::from(LOW)).contains(&last) { Width::W32 } else { Width::W64 }
    }

    /// Makes the item at `position` serve every iteration.
    fn generalize(&mut self, body: &mut Body, position: Position, operands: &pattern::Operands) {
        let Position { block, index } = position;
        let (mut inst, mut end) = (body[block].insts.get(index).cloned(), body[block].end);
        let origin = inst.as_ref().map_or(body[block].origin, |inst| inst.origin);
        let mut prelude = Vec::new();
        let mut define = |body: &mut Body, op| {
            let var = body.new_var();
            prelude.push(Inst::assign(var, op, origin));
            Value::Var(var)
        };
        let advance = |left, counter: Var| Op::Pointer {
            width: Width::W64,
            op: AluOp::Add,
            left,
            right: counter.into(),
        };

        let is_displacement = inst.as_ref().is_some_and(|inst| inst.op.displacement().is_some());
        let values = inst.as_mut().map_or_else(|| end.operands_mut(), |inst| inst.op.operands_mut());
        let mut pointer_step = None;
        for (value, &operand) in values.into_iter().zip(&operands.values) {
            match (operand, *value) {
                (Operand::Carried(first), Value::Var(_)) => {
                    let var = operands.carried_from(*value);
                    *value = (*self.carried.entry((first, var)).or_insert_with(|| body.new_var())).into();
                }
                (Operand::Affine { first, step }, _) if is_displacement => {
                    (*value, pointer_step) = (first.wrapping_sub(self.initial(step)).into(), Some(step))
                }
                (Operand::Affine { first, step }, _) => {
                    let width = self.width(first, step);
                    let counter = self.counter(step, body);
                    *value = define(
                        body,
                        Op::alu(width, AluOp::Add, counter, first.wrapping_sub(self.initial(step))),
                    );
                }
                _ => {}
            }
        }
        if let Some(inst) = &mut inst {
            if let (Op::Pointer { left, .. }, Some(step)) = (&mut inst.op, pointer_step) {
                let counter = self.counter(step, body);
                *left = define(body, advance(*left, counter));
            }
            for (place, &(first, step)) in
                inst.op.places_mut().into_iter().zip(&operands.offsets).filter(|(_, offset)| offset.1 != 0)
            {
                let base = if place.is_in_frame() { define(body, Op::FrameAddress(0)) } else { place.base };
                let counter = self.counter(step, body);
                (place.base, place.offset) =
                    (define(body, advance(base, counter)), first - self.initial(step) as i32);
            }
            // What the verifier showed of the last iteration does not hold for the others.
            inst.reach.clear();
        }
        body[block].end = end;
        let replaced = index..index + usize::from(inst.is_some());
        body[block].insts.splice(replaced, prelude.into_iter().chain(inst));
    }

    /// Makes `before` start the loop, and `latch` go round it again or on to `after`.
    fn close(mut self, body: &mut Body, before: Block, header: Block, latch: Block, after: Block) {
        let step = self.counters.keys().copied().find(|&step| step.unsigned_abs() <= 0xffff).unwrap_or(1);
        let tested = self.counter(step, body);

        let mut builder = Builder { origin: body[header].origin, body, block: before };
        self.counters
            .iter()
            .for_each(|(&step, &counter)| builder.assign(counter, Op::copy(self.initial(step))));
        self.carried.iter().for_each(|(&(first, _), &carrier)| builder.assign(carrier, Op::copy(first)));
        builder.end(End::Goto(header));

        builder.block = latch;
        self.carried.iter().for_each(|(&(_, var), &carrier)| builder.assign(carrier, Op::copy(var)));
        for (&step, &counter) in &self.counters {
            let width = self.width(self.initial(step), step);
            builder.assign(counter, Op::alu(width, AluOp::Add, counter, step as u64));
        }
        let test = Test::new(
            Width::W32,
            Cond::Ne,
            tested,
            self.initial(step).wrapping_add_signed(step * self.count as i64) & LOW,
        );
        builder.end(End::Branch { test, taken: header, otherwise: after });
    }
}
