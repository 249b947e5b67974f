//! Registers for variables, by colouring the interference graph.
//!
//! A move costs the driver two words, as much as most arithmetic, and BPF's two-address instructions need
//! one wherever a result does not share its operand's register. So every such pair that does not interfere
//! is coalesced first, and a group is only taken apart again if it cannot be coloured (Park and Moon,
//! "Optimistic Register Coalescing").
//!
//! ```text
//! v12 = load packet[v11 + 0; 1]          r0 = load packet[r1 + 0; 1]
//! v13 = add32 v12, 1               =>    r0 = add32 r0, 1
//! r0 = copy32 v13
//! ```

use std::collections::BTreeSet;

use cranelift_entity::{EntitySet, SecondaryMap};
use xdpfit_bpf::Reg;

use super::spill;
use crate::ir::liveness::{Liveness, variables};
use crate::ir::{Block, Body, Callee, Op, Value, Var, is_commutative};
use crate::legalize::operands::Traits;
use crate::stuck::Stuck;

/// Each round spills or separates something. Real programs take a few.
const MAX_ROUNDS: usize = 200;

/// A function that names a register from R6 up pays for saving them all, so those come last.
const PREFERENCE: [Reg; 10] = {
    use Reg::*;
    [R1, R2, R3, R4, R5, R0, R6, R7, R8, R9]
};

pub(crate) type Registers = SecondaryMap<Var, Option<Reg>>;

pub(crate) fn allocate(body: &mut Body, traits: &mut Traits) -> Result<Registers, Stuck> {
    let mut loners = EntitySet::new();
    for _ in 0..MAX_ROUNDS {
        if spill::relieve(body, traits) {
            continue;
        }
        let mut graph = Interference::of(body);
        graph.coalesce(&loners);
        let (registers, failures) = graph.colour();
        if failures.is_empty() {
            return Ok(registers);
        }
        let mut spilled = EntitySet::new();
        for group in failures {
            match graph.members[group][..] {
                [only] if !traits.fleeting.contains(only) => drop(spilled.insert(only)),
                [_] => {
                    let neighbours = graph.neighbours[group].iter().flat_map(|&other| &graph.members[other]);
                    let lasting =
                        neighbours.filter(|var| var.reg().is_none() && !traits.fleeting.contains(**var));
                    match lasting.clone().all(|&var| loners.contains(var)) {
                        true => spilled.extend(lasting.min().copied()),
                        false => loners.extend(lasting.copied()),
                    }
                }
                _ => loners.extend(graph.members[group].iter().copied()),
            }
        }
        spill::spill(body, traits, &spilled, false);
    }
    Err(Stuck::Limit("more than 200 rounds of spilling"))
}

/// Replaces each variable by its register.
pub(crate) fn assign(body: &mut Body, registers: &Registers) {
    // The driver drops a leading `r6 = r1`, so R6 trades places with whichever register keeps the context.
    let needs_r6 = body.insts().any(|inst| matches!(inst.op, Op::Call(Callee::LegacyLoad { .. }, _)));
    let first =
        body[Block::ENTRY].insts.first().filter(|inst| inst.op == Op::copy(Var::of(Reg::R1)) && !needs_r6);
    let keeper = first.and_then(|inst| registers[inst.dst?]).filter(|reg| Reg::CALLEE_SAVED.contains(reg));
    let register = |var: Var| match (registers[var], keeper) {
        (Some(Reg::R6), Some(keeper)) => Var::of(keeper),
        (Some(reg), Some(keeper)) if reg == keeper => Var::of(Reg::R6),
        (reg, _) => reg.map_or(var, Var::of),
    };
    body.for_each_operand(|value| *value = value.var().map_or(*value, |var| register(var).into()));
    body.insts_mut().for_each(|inst| inst.dst = inst.dst.map(register));
    for block in body.blocks.values_mut() {
        block
            .insts
            .retain(|inst| !matches!(inst.op, Op::Copy(_, Value::Var(from)) if inst.dst == Some(from)));
    }
    body.tidy_graph();
}

/// The graph's nodes are groups of variables, each named by one of its members.
#[derive(Default)]
struct Interference {
    groups: BTreeSet<Var>,
    group_of: SecondaryMap<Var, Option<Var>>,
    members: SecondaryMap<Var, Vec<Var>>,
    neighbours: SecondaryMap<Var, BTreeSet<Var>>,
    /// Each result, with the one or two operands whose register would save it a move.
    wishes: Vec<(Var, Vec<Var>)>,
}

impl Interference {
    fn of(body: &Body) -> Self {
        let flow = body.graph();
        let liveness = Liveness::of_variables(body, &flow);
        let mut graph = Self::default();
        PREFERENCE.into_iter().for_each(|reg| graph.add(Var::of(reg)));
        for &block in flow.order() {
            let mut live = liveness.after_insts(body, block);
            for inst in body[block].insts.iter().rev() {
                if let Some(dst) = inst.dst {
                    graph.add(dst);
                    let copied = if let Op::Copy(_, from) = inst.op { from.var() } else { None };
                    let others = variables(&live).filter(|&var| Some(var) != copied);
                    others.chain(spill::late_operands(&inst.op)).for_each(|var| graph.separate(dst, var));
                    graph.note_wish(dst, &inst.op);
                }
                if matches!(inst.op, Op::Call(..)) {
                    for var in variables(&live) {
                        Reg::ARGUMENTS.into_iter().for_each(|reg| graph.separate(Var::of(reg), var));
                    }
                }
                liveness.step_back(inst, &mut live);
            }
        }
        graph
    }

    fn add(&mut self, var: Var) {
        if self.groups.insert(var) {
            (self.group_of[var], self.members[var]) = (Some(var), vec![var]);
        }
    }

    fn separate(&mut self, one: Var, other: Var) {
        if one != other {
            self.neighbours[one].insert(other);
            self.neighbours[other].insert(one);
        }
    }

    fn note_wish(&mut self, dst: Var, op: &Op) {
        let operands = match *op {
            Op::Alu { op, left, right, .. } | Op::Pointer { op, left, right, .. } => {
                [left.var(), right.var().filter(|_| is_commutative(op))]
            }
            Op::Copy(_, value) | Op::Swap(_, value) => [value.var(), None],
            _ => return,
        };
        self.wishes.push((dst, operands.into_iter().flatten().collect()));
    }

    fn group(&self, var: Var) -> Var {
        self.group_of[var].unwrap_or(var)
    }

    /// Wishes that leave no choice come first. Registers are not merged with, only preferred in colouring.
    fn coalesce(&mut self, loners: &EntitySet<Var>) {
        let mut wishes = std::mem::take(&mut self.wishes);
        wishes.sort_by_key(|(dst, operands)| {
            operands.iter().filter(|var| !self.neighbours[*dst].contains(var)).count()
        });
        let can_join = |var: Var| var.reg().is_none() && !loners.contains(var);
        for (dst, operands) in wishes.iter().filter(|(dst, _)| can_join(*dst)) {
            let group = self.group(*dst);
            let groups = operands.iter().filter(|&&var| can_join(var)).map(|&var| self.group(var));
            let free = Vec::from_iter(groups.filter(|other| !self.neighbours[group].contains(other)));
            if let Some(&other) = free.first().filter(|_| !free.contains(&group)) {
                self.merge(group, other);
            }
        }
        self.wishes = wishes;
    }

    fn merge(&mut self, one: Var, other: Var) {
        let (kept, gone) =
            if self.members[one].len() >= self.members[other].len() { (one, other) } else { (other, one) };
        self.groups.remove(&gone);
        for member in std::mem::take(&mut self.members[gone]) {
            self.group_of[member] = Some(kept);
            self.members[kept].push(member);
        }
        for neighbour in std::mem::take(&mut self.neighbours[gone]) {
            self.neighbours[neighbour].remove(&gone);
            self.separate(kept, neighbour);
        }
    }

    /// The groups in the reverse of the order in which each has the fewest neighbours left.
    fn order(&self) -> Vec<Var> {
        let mut degrees = SecondaryMap::<Var, usize>::new();
        self.groups.iter().for_each(|&group| degrees[group] = self.neighbours[group].len());
        let mut left = BTreeSet::from_iter(
            self.groups.iter().filter(|group| group.reg().is_none()).map(|&group| (degrees[group], group)),
        );
        let mut order = Vec::new();
        while let Some((_, group)) = left.pop_first() {
            order.push(group);
            for &neighbour in &self.neighbours[group] {
                if left.remove(&(degrees[neighbour], neighbour)) {
                    degrees[neighbour] -= 1;
                    left.insert((degrees[neighbour], neighbour));
                }
            }
        }
        order.reverse();
        order
    }

    /// The register of each variable, and the groups for which none was left.
    fn colour(&self) -> (Registers, Vec<Var>) {
        let mut partners = SecondaryMap::<Var, Vec<Var>>::new();
        for (dst, operands) in &self.wishes {
            let (group, others) =
                (self.group(*dst), Vec::from_iter(operands.iter().map(|&var| self.group(var))));
            for &other in others.iter().filter(|_| !others.contains(&group)) {
                partners[group].push(other);
                partners[other].push(group);
            }
        }
        let (mut registers, mut failures) = (Registers::new(), Vec::new());
        PREFERENCE.into_iter().for_each(|reg| registers[Var::of(reg)] = Some(reg));
        for group in self.order() {
            // A register is worth more to this group's own partners than it costs a neighbour's.
            let mut worth = [Some(0); 10];
            let mut adjust = |of: Var, amount: i32| {
                for reg in partners[of].iter().filter_map(|&partner| registers[partner]) {
                    worth[reg.index()] = worth[reg.index()].map(|worth| worth + amount);
                }
            };
            adjust(group, 2);
            self.neighbours[group]
                .iter()
                .filter(|&&other| registers[other].is_none())
                .for_each(|&other| adjust(other, -1));
            self.neighbours[group]
                .iter()
                .filter_map(|&other| registers[other])
                .for_each(|reg| worth[reg.index()] = None);
            let best = PREFERENCE
                .into_iter()
                .rev()
                .max_by_key(|reg| worth[reg.index()])
                .filter(|reg| worth[reg.index()].is_some());
            self.members[group].iter().for_each(|&member| registers[member] = best);
            failures.extend(best.is_none().then_some(group));
        }
        (registers, failures)
    }
}
