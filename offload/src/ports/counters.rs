//! Additions to map values, made atomic.
//!
//! A compiler may load a counter once, and store several sums from it on different paths or iterations of a
//! loop. So the value is followed from its loads through copies and additions. If it goes nowhere but back
//! to its place, each sum can be kept relative to what the place holds: a load gives 0, and a store adds the
//! sum and takes it off those that are still needed.
//!
//! ```text
//! v2 = load map0[v1 + 0; 8]
//! v3 = add64 v2, 1               =>    atomic_add map0[v1 + 0; 8], 1
//! store map0[v1 + 0; 8], v3
//! ```

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashSet;
use xdpfit_bpf::{AluOp, Size, Width};

use crate::ir::graph::Graph;
use crate::ir::liveness::{Liveness, variables};
use crate::ir::{Body, Inst, Location, Op, Space, Value, Var, mask, ssa};

/// The counter that each variable holds a sum of.
type Owners<'a> = SecondaryMap<Var, Option<&'a Counter>>;

pub(crate) fn add_atomically(body: &mut Body) {
    ssa::leave(body);
    let flow = ValueFlow::of(body);
    let counters =
        Vec::from_iter(flow.stored_places().into_iter().filter_map(|place| flow.counter_at(place)));
    let mut owners = Owners::new();
    for counter in &counters {
        counter.sums.iter().for_each(|&var| owners[var] = Some(counter));
    }
    let graph = body.graph();
    let liveness = Liveness::of_variables(body, &graph);
    forget_disturbed(&mut owners, body, &graph, &liveness);

    for &block in graph.order() {
        let (mut live, mut backwards) = (liveness.after_insts(body, block), Vec::new());
        for inst in std::mem::take(&mut body[block].insts).into_iter().rev() {
            let replacement = made_relative(&inst, &owners, variables(&live));
            liveness.step_back(&inst, &mut live);
            backwards.extend(replacement.unwrap_or_else(|| vec![inst]).into_iter().rev());
        }
        body[block].insts = backwards.into_iter().rev().collect();
    }
    ssa::enter(body);
}

/// What takes the place of a counter's load or store, after which the `live` variables are needed.
fn made_relative(inst: &Inst, owners: &Owners<'_>, live: impl Iterator<Item = Var>) -> Option<Vec<Inst>> {
    let assign = |dst, op| Inst::assign(dst, op, inst.origin);
    match (inst.dst, &inst.op) {
        (Some(dst), Op::Load(_)) => owners[dst].map(|_| vec![assign(dst, Op::copy(0))]),
        (_, &Op::Store(place, Value::Var(sum))) => {
            let counter = owners[sum]?;
            let width = if place.size() == Size::Word { Width::W32 } else { Width::W64 };
            let mut insts = vec![
                assign(sum, Op::alu(width, AluOp::And, sum, mask(place.size()))),
                Inst { op: Op::AtomicAdd(place, sum.into()), ..inst.clone() },
            ];
            let others = live.filter(|&var| var != sum && counter.sums.contains(&var));
            insts.extend(others.map(|var| assign(var, Op::alu(width, AluOp::Sub, var, sum))));
            insts.push(assign(sum, Op::copy(0)));
            Some(insts)
        }
        _ => None,
    }
}

/// A field of a map value that is only added to.
struct Counter {
    place: Location,
    /// The variables that hold what was loaded from it, plus something.
    sums: FxHashSet<Var>,
}

struct ValueFlow<'a> {
    body: &'a Body,
    readers: SecondaryMap<Var, Vec<&'a Inst>>,
    writers: SecondaryMap<Var, Vec<&'a Inst>>,
    /// The variables that a branch or a return reads.
    decisive: FxHashSet<Var>,
}

impl<'a> ValueFlow<'a> {
    fn of(body: &'a Body) -> Self {
        let decisive = body.blocks.values().flat_map(|block| block.end.reads()).collect();
        let mut flow = Self { body, readers: SecondaryMap::new(), writers: SecondaryMap::new(), decisive };
        for inst in body.insts() {
            inst.op.reads().into_iter().for_each(|var| flow.readers[var].push(inst));
            inst.dst.into_iter().for_each(|var| flow.writers[var].push(inst));
        }
        flow
    }

    /// The fields of map values that are stored to, and that an atomic add could reach.
    fn stored_places(&self) -> Vec<Location> {
        let mut seen = FxHashSet::default();
        let places = self.body.insts().filter_map(|inst| match inst.op {
            Op::Store(place @ Location { space: Space::Map(_), bytes: 4 | 8, .. }, _) => Some(place),
            _ => None,
        });
        places.filter(|&place| place.offset % place.bytes as i32 == 0 && seen.insert(place)).collect()
    }

    fn counter_at(&self, place: Location) -> Option<Counter> {
        let loads = self.readers[place.base.var()?].iter().filter(|inst| inst.op == Op::Load(place));
        let mut pending = Vec::from_iter(loads.filter_map(|inst| inst.dst));
        let mut counter = Counter { place, sums: FxHashSet::default() };
        while let Some(var) = pending.pop() {
            if counter.sums.insert(var) {
                pending.extend(self.readers[var].iter().filter_map(|inst| inst.dst));
            }
        }
        let is_private = |&var: &Var| {
            !self.decisive.contains(&var)
                && self.writers[var].iter().all(|inst| counter.gives_sum(&inst.op))
                && self.readers[var].iter().all(|inst| inst.dst.is_some() || counter.stores_sum(&inst.op))
        };
        (!counter.sums.is_empty() && counter.sums.iter().all(is_private)).then_some(counter)
    }
}

impl Counter {
    fn is_sum(&self, value: Value) -> bool {
        value.var().is_some_and(|var| self.sums.contains(&var))
    }

    fn gives_sum(&self, op: &Op) -> bool {
        let size = self.place.size();
        match *op {
            Op::Load(place) => place == self.place,
            Op::Copy(_, value) => self.is_sum(value),
            Op::Alu { width, op, left, right } if width.size() >= size => match op {
                AluOp::Add => self.is_sum(left) != self.is_sum(right),
                AluOp::Sub => self.is_sum(left) && !self.is_sum(right),
                AluOp::And => {
                    self.is_sum(left) && right.constant().is_some_and(|bits| !bits & mask(size) == 0)
                }
                _ => false,
            },
            _ => false,
        }
    }

    fn stores_sum(&self, op: &Op) -> bool {
        matches!(*op, Op::Store(place, value) if place == self.place && self.is_sum(value))
    }

    /// Whether a sum from before `inst` may no longer be relative to what the place holds.
    fn is_disturbed_by(&self, inst: &Inst) -> bool {
        inst.op == Op::Load(self.place)
            || inst.dst == self.place.base.var()
            || !(inst.op.preserves(self.place) || self.stores_sum(&inst.op))
    }
}

/// Keeps the counters that nothing else may change while one of their sums is waiting to be stored.
fn forget_disturbed(owners: &mut Owners<'_>, body: &Body, graph: &Graph, liveness: &Liveness) {
    let mut disturbed = FxHashSet::default();
    for &block in graph.order() {
        let mut live = liveness.after_insts(body, block);
        for inst in body[block].insts.iter().rev() {
            let waiting = variables(&live).filter(|&var| Some(var) != inst.dst).filter_map(|var| owners[var]);
            disturbed
                .extend(waiting.filter(|counter| counter.is_disturbed_by(inst)).map(|counter| counter.place));
            liveness.step_back(inst, &mut live);
        }
    }
    for owner in owners.values_mut() {
        owner.take_if(|counter| disturbed.contains(&counter.place));
    }
}
