//! Finding stretches of a [`Line`] that repeat, and how their operands differ from one iteration to the next.

use std::cmp::Reverse;
use std::ops::Range;

use super::line::{Line, Position};
use crate::ir::{Argument, Body, Location, Op, Space, Value, Var};

/// The most items in one iteration.
const MAX_PERIOD: usize = 400;
/// A loop must save this many items to pay for its counter, its test and its moves.
const LEAST_SAVING: usize = 32;
/// How many of the most promising stretches are examined.
const MAX_STRETCHES: usize = 64;

/// How an operand changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operand {
    /// It does not.
    Same(Value),
    /// It is a constant that grows by `step`.
    Affine { first: u64, step: i64 },
    /// It is the variable that the item at this offset in the same iteration first assigns.
    Local(usize),
    /// The same in the iteration before; in the first iteration, this value.
    Carried(Value),
}

/// How the operands of one item change.
#[derive(Clone, Debug, Default)]
pub(super) struct Operands {
    pub(super) values: Vec<Operand>,
    /// The first offset of each location, and its step.
    pub(super) offsets: Vec<(i32, i64)>,
    /// For each carried operand of the last iteration, the variable of that iteration that takes its place.
    successors: Vec<(Value, Var)>,
}

impl Operands {
    pub(super) fn carried_from(&self, operand: Value) -> Var {
        self.successors.iter().find(|&&(value, _)| value == operand).expect("it is carried").1
    }
}

/// `count` iterations of `period` items each, from the item `start`.
pub(super) struct Repetition {
    pub(super) start: usize,
    pub(super) period: usize,
    pub(super) count: usize,
    pub(super) items: Vec<Operands>,
}

impl Repetition {
    fn saving(&self) -> usize {
        (self.count - 1) * self.period
    }
}

/// The loop that saves the most.
pub(super) fn best_repetition(body: &Body, line: &Line) -> Option<Repetition> {
    let mut best: Option<Repetition> = None;
    for (items, period) in repeating_stretches(&line.shapes) {
        let to_beat = best.as_ref().map_or(LEAST_SAVING, Repetition::saving);
        if items.len() - period > to_beat {
            let found = Matcher { body, line, period }.best_within(items);
            best = found.filter(|found| found.saving() > to_beat).or(best);
        }
    }
    best
}

/// The stretches whose shapes repeat, each with its period; those that would save the most come first.
fn repeating_stretches(shapes: &[u64]) -> Vec<(Range<usize>, usize)> {
    let mut stretches = Vec::new();
    for period in 1..=MAX_PERIOD.min(shapes.len() / 2) {
        let mut start = 0;
        for item in 0..=shapes.len() - period {
            if shapes.get(item + period) != Some(&shapes[item]) {
                stretches.extend(
                    (item - start >= LEAST_SAVING.max(period)).then_some((start..item + period, period)),
                );
                start = item + 1;
            }
        }
    }
    stretches.sort_by_key(|(items, period)| Reverse(items.len() / period * period - period));
    stretches.truncate(MAX_STRETCHES);
    stretches
}

/// The parts of an item that differ between iterations.
struct Item {
    dst: Option<Var>,
    values: Vec<Value>,
    places: Vec<Location>,
    /// The first items of the blocks that it jumps to.
    targets: Vec<usize>,
}

struct Matcher<'a> {
    body: &'a Body,
    line: &'a Line,
    period: usize,
}

impl Matcher<'_> {
    fn best_within(&self, items: Range<usize>) -> Option<Repetition> {
        // The line's last item is an end, which no iteration can be cut off after.
        let end = items.end.min(self.line.shapes.len() - 1);
        let is_boundary =
            |&start: &usize| start + 2 * self.period <= end && self.is_closed(start + self.period);
        let mut start = (items.start..items.start + self.period).find(is_boundary)?;
        let mut found = Vec::new();
        while start + 2 * self.period <= end {
            let repetition = self.longest_from(start, (end - start) / self.period);
            start += self.period * repetition.as_ref().map_or(1, |repetition| repetition.count);
            found.extend(repetition);
        }
        found.into_iter().max_by_key(Repetition::saving)
    }

    fn item(&self, item: usize) -> Item {
        let Position { block, index } = self.line.position(item);
        match self.body[block].insts.get(index) {
            Some(inst) => {
                let values = inst.op.clone().operands_mut().into_iter().map(|value| *value).collect();
                Item { dst: inst.dst, values, places: inst.op.places().to_vec(), targets: Vec::new() }
            }
            None => {
                let mut end = self.body[block].end;
                let targets = end.successors().into_iter().map(|next| self.line.starts[next]).collect();
                Item {
                    dst: None,
                    values: end.operands_mut().into_iter().map(|value| *value).collect(),
                    places: Vec::new(),
                    targets,
                }
            }
        }
    }

    /// Whether the iteration that starts at `first` can only be entered there, and the next one from its end.
    fn is_closed(&self, first: usize) -> bool {
        (first + 1..=first + self.period).filter_map(|item| self.block_starting_at(item)).all(|block| {
            let end_of = |from| self.line.starts[from] + self.body[from].insts.len();
            self.line
                .graph
                .predecessors(block)
                .iter()
                .all(|&from| (first..first + self.period).contains(&end_of(from)))
        })
    }

    fn block_starting_at(&self, item: usize) -> Option<crate::ir::Block> {
        Some(self.line.position(item)).filter(|position| position.index == 0).map(|position| position.block)
    }

    /// The offset of the item that first assigns `var`, if only the iteration at `first` does.
    fn local(&self, var: Var, first: usize) -> Option<usize> {
        let writes = self.line.writes[var].as_ref()?;
        (first <= *writes.start() && *writes.end() < first + self.period).then(|| writes.start() - first)
    }

    /// The loop of at most `most` iterations that starts at `start`.
    fn longest_from(&self, start: usize, most: usize) -> Option<Repetition> {
        let items: Vec<Operands> =
            (0..self.period).map(|offset| self.operands(start, offset)).collect::<Option<_>>()?;
        let mut count = 0;
        while count < most && self.follows(start, count, &items) {
            count += 1;
            if !self.is_forgotten(start + (count - 1) * self.period) {
                break;
            }
        }
        // What the last iteration but one assigns is not kept for the code after the loop.
        while count >= 2
            && !self.is_unread_from(start + (count - 2) * self.period, start + count * self.period)
        {
            count -= 1;
        }
        let repetition = Repetition { start, period: self.period, count, items };
        (count >= 2 && self.has_common_exits(&repetition)).then(|| self.with_successors(repetition))
    }

    /// What the first two iterations suggest of an item.
    fn operands(&self, start: usize, offset: usize) -> Option<Operands> {
        let (first, second) = (self.item(start + offset), self.item(start + self.period + offset));
        let operand = |(&one, &other): (&Value, &Value)| match (one, other) {
            _ if one == other && one.var().is_none_or(|var| self.local(var, start).is_none()) => {
                Some(Operand::Same(one))
            }
            (Value::Const(first), Value::Const(next)) => {
                Some(Operand::Affine { first, step: next.wrapping_sub(first) as i64 })
            }
            (_, Value::Var(var)) if self.local(var, start).is_some() => Some(Operand::Carried(one)),
            (_, Value::Var(var)) => self.local(var, start + self.period).map(Operand::Local),
            _ => None,
        };
        let offsets = first
            .places
            .iter()
            .zip(&second.places)
            .map(|(one, other)| (one.offset, i64::from(other.offset - one.offset)));
        let operands = Operands {
            values: first.values.iter().zip(&second.values).map(operand).collect::<Option<_>>()?,
            offsets: offsets.collect(),
            successors: Vec::new(),
        };
        self.can_move(start + offset, &operands).then_some(operands)
    }

    /// Whether the driver takes the item with its locations moving so.
    fn can_move(&self, item: usize, operands: &Operands) -> bool {
        let Position { block, index } = self.line.position(item);
        let Some(inst) = self.body[block].insts.get(index) else { return true };
        let has_buffer = matches!(&inst.op, Op::Call(_, arguments) if arguments.iter().any(|(_, argument)| matches!(argument, Argument::Buffer(_))));
        inst.op.places().iter().zip(&operands.offsets).all(|(place, &(_, step))| match place.space {
            Space::Packet | Space::Map(_) => true,
            Space::Stack if !has_buffer => step % 4 == 0,
            _ => step == 0,
        })
    }

    /// Whether an iteration has the operands and the jumps that the first ones suggest.
    fn follows(&self, start: usize, iteration: usize, items: &[Operands]) -> bool {
        let first = start + iteration * self.period;
        self.is_closed(first)
            && items.iter().enumerate().all(|(offset, operands)| {
                let (item, model, second) = (
                    self.item(first + offset),
                    self.item(start + offset),
                    self.item(start + self.period + offset),
                );
                let value_follows =
                    |((&value, &operand), &in_second): ((&Value, &Operand), &Value)| match operand {
                        Operand::Same(same) => value == same,
                        Operand::Affine { first, step } => {
                            value == first.wrapping_add((step as u64).wrapping_mul(iteration as u64)).into()
                        }
                        Operand::Local(offset) => {
                            value.var().and_then(|var| self.local(var, first)) == Some(offset)
                        }
                        Operand::Carried(_) if iteration == 0 => {
                            value.var().is_none_or(|var| self.is_settled_before(var, start))
                        }
                        Operand::Carried(_) => {
                            let assigner = |value: Value, first| self.local(value.var()?, first);
                            assigner(value, first - self.period) == assigner(in_second, start)
                        }
                    };
                let offset_follows = |(place, &(first, step)): (&Location, &(i32, i64))| {
                    i64::from(place.offset) == i64::from(first) + step * iteration as i64
                };
                let dst_follows =
                    item.dst.zip(model.dst).is_none_or(|(dst, model)| match self.local(model, start) {
                        Some(offset) => self.local(dst, first) == Some(offset),
                        None => dst == model,
                    });
                let jump_follows = |(&target, &model): (&usize, &usize)| match (start + 1
                    ..=start + self.period)
                    .contains(&model)
                {
                    true => target + start == model + first,
                    false => target == model,
                };
                dst_follows
                    && item.values.iter().zip(&operands.values).zip(&second.values).all(value_follows)
                    && item.places.iter().zip(&operands.offsets).all(offset_follows)
                    && item.targets.iter().zip(&model.targets).all(jump_follows)
            })
    }

    fn is_settled_before(&self, var: Var, start: usize) -> bool {
        self.line.writes[var].as_ref().is_none_or(|writes| *writes.end() < start)
    }

    /// Whether nothing after the next iteration reads what the one at `first` assigns.
    fn is_forgotten(&self, first: usize) -> bool {
        self.is_unread_from(first, first + 2 * self.period)
    }

    /// Whether the variables of the iteration at `first` are read neither before it, nor from `end` on.
    fn is_unread_from(&self, first: usize, end: usize) -> bool {
        let locals = (first..first + self.period)
            .filter_map(|item| self.item(item).dst)
            .filter(|&var| self.local(var, first).is_some());
        locals
            .filter_map(|var| self.line.reads[var].as_ref())
            .all(|reads| first <= *reads.start() && *reads.end() < end)
    }

    /// Whether the jumps that leave an iteration leave the whole loop.
    fn has_common_exits(&self, repetition: &Repetition) -> bool {
        let Repetition { start, period, count, .. } = *repetition;
        let later_iterations = start + period + 1..=start + count * period;
        (start..start + period)
            .all(|item| self.item(item).targets.iter().all(|target| !later_iterations.contains(target)))
    }

    fn with_successors(&self, mut repetition: Repetition) -> Repetition {
        let last = repetition.start + (repetition.count - 1) * self.period;
        for (offset, operands) in repetition.items.iter_mut().enumerate() {
            let carried = self
                .item(last + offset)
                .values
                .into_iter()
                .zip(&operands.values)
                .filter(|(_, operand)| matches!(operand, Operand::Carried(_)));
            let successor = |(value, _): (Value, _)| {
                Some((value, self.item(last + self.local(value.var()?, last - self.period)?).dst?))
            };
            operands.successors = carried.filter_map(successor).collect();
        }
        repetition
    }
}
