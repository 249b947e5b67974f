//! When each value is live, as spans of one numbering of the program.
//!
//! From each use, a search goes back through predecessors to the definition, so the work is the size of
//! the answer.

use std::ops::Range;

use cranelift_entity::SecondaryMap;
use smallvec::SmallVec;

use crate::analysis::Flow;
use crate::ir::{Block, Value, table};
use crate::mir::Program;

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
        let mut definitions: SecondaryMap<Value, Option<(Block, u32)>> = table(liveness.value_count());
        let mut uses: Vec<(Value, Block, u32)> = Vec::new();
        let mut start = 0;
        for &block in flow.order() {
            let data = &program.blocks[block];
            let end = start + Moment::STEPS * (data.body.len() as u32 + 2);
            liveness.blocks[block] = (start, end);
            data.params.iter().for_each(|&param| definitions[param] = Some((block, start)));
            for (index, inst) in data.body.iter().enumerate() {
                let moment = liveness.moment(block, index);
                for (at, input) in inst.inputs.iter().enumerate() {
                    let time = if inst.reads_late(at) { moment.late_input() } else { moment.input() };
                    uses.extend(input.value().map(|value| (value, block, time)));
                }
                for (at, &result) in inst.results.iter().enumerate() {
                    let time =
                        if at == 0 && inst.reads_late(1) { moment.early_result() } else { moment.result() };
                    definitions[result] = Some((block, time));
                    liveness.lives[result].add(time..moment.result() + 1);
                }
            }
            data.params.iter().for_each(|&param| liveness.lives[param].add(start..start + 1));
            let time = liveness.moment(block, data.body.len()).input();
            uses.extend(data.end.values().into_iter().map(|value| (value, block, time)));
            start = end;
        }

        uses.sort_by_key(|&(value, ..)| value);
        // The value for which each block's predecessors have been searched.
        let mut searched: SecondaryMap<Block, Option<Value>> = table(program.blocks.len());
        let mut pending = Vec::new();
        for (value, block, time) in uses {
            pending.push((block, time + 1));
            while let Some((block, end)) = pending.pop() {
                let defined = definitions[value].filter(|&(home, _)| home == block).map(|(_, time)| time);
                liveness.lives[value].add(defined.unwrap_or(liveness.blocks[block].0)..end);
                if defined.is_none() && searched[block].replace(value) != Some(value) {
                    pending
                        .extend(flow.predecessors(block).iter().map(|&from| (from, liveness.blocks[from].1)));
                }
            }
        }
        liveness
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
