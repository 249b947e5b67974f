//! When each value is live, as spans of one numbering of the program.

use std::ops::Range;

use cranelift_entity::{EntityRef, SecondaryMap};
use smallvec::SmallVec;

use crate::analysis::Flow;
use crate::ir::{Block, Value, table};
use crate::mir::{BlockData, Program};

/// The time of one instruction. It reads most inputs, may write its first result, reads the remaining
/// inputs or clobbers, and writes its results.
#[derive(Clone, Copy)]
pub(crate) struct Moment(u32);

impl Moment {
    const STEPS: u32 = 4;

    pub(crate) fn input(self) -> u32 {
        self.0
    }

    fn early_result(self) -> u32 {
        self.0 + 1
    }

    pub(super) fn late_input(self) -> u32 {
        self.0 + 2
    }

    pub(super) fn result(self) -> u32 {
        self.0 + 3
    }
}

/// Sorted, disjoint spans of time.
#[derive(Clone, Default, Debug)]
pub(crate) struct Life(SmallVec<[Range<u32>; 2]>);

impl Life {
    pub(super) fn spans(&self) -> &[Range<u32>] {
        &self.0
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn end(&self) -> u32 {
        self.0.last().map_or(0, |span| span.end)
    }

    pub(super) fn length(&self) -> u32 {
        self.0.iter().map(|span| span.end - span.start).sum()
    }

    pub(crate) fn contains(&self, moment: u32) -> bool {
        self.meets(&(moment..moment + 1))
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let (few, many) = if self.0.len() < other.0.len() { (self, other) } else { (other, self) };
        few.0.iter().any(|span| many.meets(span))
    }

    pub(super) fn add_all(&mut self, other: &Self) {
        other.0.iter().for_each(|span| self.add(span.clone()));
    }

    fn meets(&self, span: &Range<u32>) -> bool {
        self.0
            .get(self.0.partition_point(|own| own.end <= span.start))
            .is_some_and(|own| own.start < span.end)
    }

    fn add(&mut self, span: Range<u32>) {
        let first = self.0.partition_point(|own| own.end < span.start);
        let touched = self.0[first..].iter().take_while(|own| own.start <= span.end).count();
        if touched == 0 {
            return self.0.insert(first, span);
        }
        self.0[first] = self.0[first].start.min(span.start)..self.0[first + touched - 1].end.max(span.end);
        self.0.drain(first + 1..first + touched);
    }
}

pub(crate) struct Liveness {
    /// Each block has a moment for its parameters, one for each instruction, and one for its end.
    blocks: SecondaryMap<Block, (u32, u32)>,
    lives: SecondaryMap<Value, Life>,
}

impl Liveness {
    pub(super) fn new(program: &Program, flow: &Flow) -> Self {
        let mut liveness = Self { blocks: table(program.blocks.len()), lives: table(program.value_count()) };
        let mut start = 0;
        for &block in flow.order() {
            let end = start + Moment::STEPS * (program.blocks[block].body.len() as u32 + 2);
            liveness.blocks[block] = (start, end);
            start = end;
        }
        let at_edges = xdpfit_flow::Liveness::new(flow, |block, accesses| {
            let data = &program.blocks[block];
            data.params.iter().for_each(|param| accesses.write(param.index()));
            for inst in &data.body {
                inst.values().for_each(|value| accesses.read(value.index()));
                inst.results.iter().for_each(|result| accesses.write(result.index()));
            }
            data.end.values().into_iter().for_each(|value| accesses.read(value.index()));
        });
        let mut defined_at = table(liveness.value_count());
        for &block in flow.order() {
            liveness.add_block(block, &program.blocks[block], at_edges.live_out(block), &mut defined_at);
        }
        liveness
    }

    /// Adds the spans within one block. Blocks come in order, so any earlier definition is before its start.
    fn add_block(
        &mut self,
        block: Block,
        data: &BlockData,
        live_out: impl Iterator<Item = usize>,
        defined_at: &mut SecondaryMap<Value, u32>,
    ) {
        let (start, end) = self.blocks[block];
        // Each value that is touched, with the time until which that keeps it.
        let mut kept: Vec<(Value, u32)> = data.params.iter().map(|&param| (param, start + 1)).collect();
        data.params.iter().for_each(|&param| defined_at[param] = start);
        for (index, inst) in data.body.iter().enumerate() {
            let moment = self.moment(block, index);
            for (at, input) in inst.inputs.iter().enumerate() {
                let time = if inst.reads_late(at) { moment.late_input() } else { moment.input() };
                kept.extend(input.value().map(|value| (value, time + 1)));
            }
            for (at, &result) in inst.results.iter().enumerate() {
                let is_early = at == 0 && inst.reads_late(1);
                defined_at[result] = if is_early { moment.early_result() } else { moment.result() };
                kept.push((result, moment.result() + 1));
            }
        }
        let last = self.moment(block, data.body.len()).input();
        kept.extend(data.end.values().into_iter().map(|value| (value, last + 1)));
        kept.extend(live_out.map(|index| (Value::new(index), end)));
        for (value, until) in kept {
            self.lives[value].add(defined_at[value].max(start)..until);
        }
    }

    /// The time of a block's instruction, or of its end.
    pub(crate) fn moment(&self, block: Block, index: usize) -> Moment {
        Moment(self.blocks[block].0 + Moment::STEPS * (index as u32 + 1))
    }

    pub(super) fn value_count(&self) -> usize {
        self.lives.iter().len()
    }

    pub(crate) fn life(&self, value: Value) -> &Life {
        &self.lives[value]
    }
}
