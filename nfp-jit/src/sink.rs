//! Moves each pure instruction as close to its uses as is safe and cheap.
//!
//! Paths that do not need a value then do not compute it, fewer values are live at once, and a result
//! can go straight to the transfer register or key word that wants it. Nothing moves into a loop. Only
//! constants move past a helper call, since an operand may be in a register that the helper takes.
//!
//! ```text
//! v2 = v1 + 4                     if v0 == 0 goto out
//! if v0 == 0 goto out       =>    v2 = v1 + 4
//! write v2                        write v2
//! ```

use cranelift_entity::SecondaryMap;

use crate::analysis::Flow;
use crate::ir::{Block, Value};
use crate::mir::{BlockData, Inst, Kind, Program};

/// How many more values may be live into a block for the instructions that move there. Without a limit,
/// the whole of a long sum would move, and all its terms would have to be spilled.
const MAX_ADDED_PRESSURE: isize = 8;

pub(crate) fn run(program: &mut Program) {
    let flow = program.flow();
    across_blocks(program, &flow);
    let mut last_use: SecondaryMap<Value, (Option<Block>, usize)> = SecondaryMap::new();
    for &block in flow.order() {
        let data = &program.blocks[block];
        for (index, inst) in data.body.iter().enumerate() {
            inst.values().for_each(|value| last_use[value] = (Some(block), index));
        }
        data.end.values().into_iter().for_each(|value| last_use[value] = (None, 0));
    }
    let mut waiting = SecondaryMap::new();
    for &block in flow.order() {
        within_block(&mut program.blocks[block], &mut waiting, |value, index| {
            last_use[value] == (Some(block), index)
        });
    }
}

fn is_call(inst: &Inst) -> bool {
    matches!(inst.kind, Kind::Call(_))
}

fn across_blocks(program: &mut Program, flow: &Flow) {
    // The most calls on any path to each block's start and end.
    let mut calls: SecondaryMap<Block, [usize; 2]> = SecondaryMap::new();
    for &block in flow.order() {
        let before = flow.predecessors(block).iter().map(|&from| calls[from][1]).max().unwrap_or(0);
        calls[block] =
            [before, before + program.blocks[block].body.iter().filter(|inst| is_call(inst)).count()];
    }
    let meet = |known: Block, block: Block| flow.common_dominator(known, block).unwrap_or(block);
    // The nearest block that dominates every use of a value.
    let mut wanted: SecondaryMap<Value, Option<Block>> = SecondaryMap::new();
    let mut reversed: SecondaryMap<Block, Vec<Inst>> = SecondaryMap::new();
    let mut added_pressure: SecondaryMap<Block, isize> = SecondaryMap::new();
    for &block in flow.order().iter().rev() {
        let data = &mut program.blocks[block];
        for value in data.end.values() {
            wanted[value] = Some(wanted[value].map_or(block, |known| meet(known, block)));
        }
        let mut calls_here = calls[block][1];
        for inst in std::mem::take(&mut data.body).into_iter().rev() {
            calls_here -= usize::from(is_call(&inst));
            let latest = inst.results.iter().filter_map(|&result| wanted[result]).reduce(meet);
            let prolonged = inst.values().filter(|&value| wanted[value].is_none_or(|at| at == block)).count();
            let pressure = prolonged as isize - inst.results.len() as isize;
            let is_suitable = |&target: &Block| {
                let enters_loop =
                    flow.loops(target).next().is_some_and(|inner| flow.loops(block).all(|own| own != inner));
                let passes_call = calls[target][0] > calls_here && inst.values().next().is_some();
                let is_crowded = added_pressure[target] + pressure > MAX_ADDED_PRESSURE;
                target == block || !(enters_loop || passes_call || is_crowded)
            };
            let mut candidates =
                std::iter::successors(latest.filter(|_| inst.kind.is_pure()), |&at| flow.dominator(at));
            let target = candidates.find(is_suitable).unwrap_or(block);
            inst.values().for_each(|value| {
                wanted[value] = Some(wanted[value].map_or(target, |known| meet(known, target)))
            });
            added_pressure[target] += if target == block { 0 } else { pressure };
            reversed[target].push(inst);
        }
    }
    for &block in flow.order() {
        program.blocks[block].body = reversed[block].drain(..).rev().collect();
    }
}

/// Holds back each instruction that ends the life of at most one value, until its result is needed.
fn within_block(
    data: &mut BlockData,
    waiting: &mut SecondaryMap<Value, Option<usize>>,
    dies_at: impl Fn(Value, usize) -> bool,
) {
    let mut held: Vec<Option<Inst>> = Vec::with_capacity(data.body.len());
    let mut body = Vec::with_capacity(data.body.len());
    // Emits the held instructions at `indices`, with all that they wait for, in their first order.
    let release = |held: &mut [Option<Inst>],
                   waiting: &mut SecondaryMap<_, _>,
                   body: &mut Vec<Inst>,
                   mut indices: Vec<usize>| {
        let mut released = Vec::new();
        while let Some(index) = indices.pop() {
            let Some(inst) = held[index].take() else { continue };
            inst.results.iter().for_each(|&result| waiting[result] = None);
            indices.extend(inst.values().filter_map(|value| waiting[value]));
            released.push((index, inst));
        }
        released.sort_unstable_by_key(|&(index, _)| index);
        body.extend(released.into_iter().map(|(_, inst)| inst));
    };
    let mut since_call = 0;
    for (index, inst) in std::mem::take(&mut data.body).into_iter().enumerate() {
        if inst.kind.is_pure() && inst.values().filter(|&value| dies_at(value, index)).count() <= 1 {
            inst.results.iter().for_each(|&result| waiting[result] = Some(index));
            held.push(Some(inst));
            continue;
        }
        if is_call(&inst) {
            let has_operands =
                |&at: &usize| held[at].as_ref().is_some_and(|inst| inst.values().next().is_some());
            let indices = (since_call..index).filter(has_operands).collect();
            release(&mut held, waiting, &mut body, indices);
            since_call = index;
        }
        for value in inst.values() {
            release(&mut held, waiting, &mut body, waiting[value].into_iter().collect());
        }
        held.push(None);
        body.push(inst);
    }
    // What the branch tests comes last, where it may set the flags for it.
    let tested: Vec<usize> = data.end.values().into_iter().filter_map(|value| waiting[value]).collect();
    let others = (0..held.len()).filter(|index| !tested.contains(index)).collect();
    release(&mut held, waiting, &mut body, others);
    release(&mut held, waiting, &mut body, tested);
    data.body = body;
}
