//! Which instruction made the pointer that a variable holds.
//!
//! The verifier tells what kind of memory an access reaches, but not from which lookup its pointer came.
//! This follows pointers through copies, displacements and the compiler's spills. The function is one that
//! has just [left](super::ssa::leave) SSA form, so one set of origins serves for all of a variable's life.

use std::collections::{BTreeMap, BTreeSet};

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use xdpfit_bpf::helper::Returns;
use xdpfit_bpf::{AluOp, Reg, Slot, Width};
use xdpfit_flow::Direction;

use super::liveness::{Liveness, holds_any, variables};
use super::{Area, Argument, Block, Body, Callee, Inst, Location, Op, Space, Value, Var};
use crate::stuck::Stuck;

/// The variables that the making instructions define.
pub(crate) type Makers = BTreeSet<Var>;

/// Stands for a pointer that could not be followed.
const UNKNOWN: Var = Var::FRAME;

/// The pointers that are spilled, by their offsets in the frame.
type Spills = BTreeMap<i32, Makers>;

/// Where the pointer that an instruction gives, if any, comes from.
#[derive(Clone, Copy)]
pub(crate) enum Lineage {
    /// It is new, and points into this area.
    New(Area),
    /// It is this variable's, perhaps displaced.
    Variable(Var),
    /// It was spilled at this offset in the frame.
    Spill(i32),
    Unknown,
    /// The result is a number.
    None,
}

#[derive(Default)]
pub(crate) struct Origins {
    of_variables: SecondaryMap<Var, Makers>,
    areas: BTreeMap<Var, Area>,
    spills_after: SecondaryMap<Block, Spills>,
}

/// The offset and the variable, if `inst` stores all 64 bits of one in the frame.
pub(crate) fn spill(inst: &Inst) -> Option<(i32, Var)> {
    match inst.op {
        Op::Store(to, Value::Var(var)) if to.is_in_frame() && to.bytes == 8 => Some((to.offset, var)),
        _ => None,
    }
}

impl Origins {
    pub(crate) fn of(body: &Body) -> Self {
        let (mut origins, graph) = (Self::default(), body.graph());
        // A variable may grow without any spill showing it, so each sweep is repeated until none does.
        let mut has_grown = true;
        while std::mem::take(&mut has_grown) {
            graph.fixpoint(Direction::Forward, |block| {
                let mut spills = origins.spills_before(graph.predecessors(block));
                for inst in &body[block].insts {
                    has_grown |= origins.define(body, inst, &spills);
                    origins.step(inst, &mut spills);
                }
                std::mem::replace(&mut origins.spills_after[block], spills) != origins.spills_after[block]
            });
        }
        origins
    }

    fn spills_before(&self, predecessors: &[Block]) -> Spills {
        let mut spills = Spills::new();
        for (&offset, makers) in predecessors.iter().flat_map(|&from| &self.spills_after[from]) {
            spills.entry(offset).or_default().extend(makers);
        }
        spills
    }

    /// Adds to the origins of the instruction's result. Returns whether any is new.
    fn define(&mut self, body: &Body, inst: &Inst, spills: &Spills) -> bool {
        let Some(dst) = inst.dst else { return false };
        let makers = match self.lineage(body, inst) {
            Lineage::New(area) => {
                self.areas.insert(dst, area);
                Makers::from([dst])
            }
            Lineage::Variable(var) => self.of_variables[var].clone(),
            Lineage::Spill(offset) => spills.get(&offset).cloned().unwrap_or_default(),
            Lineage::Unknown if is_number_from_frame(inst, spills) => Makers::new(),
            Lineage::Unknown => Makers::from([UNKNOWN]),
            Lineage::None => Makers::new(),
        };
        let before = self.of_variables[dst].len();
        self.of_variables[dst].extend(makers);
        self.of_variables[dst].len() > before
    }

    fn step(&self, inst: &Inst, spills: &mut Spills) {
        let Op::Store(to, value) = inst.op else { return };
        let makers = self.makers(value).filter(|_| to.bytes == 8);
        match makers {
            Some(makers) if to.is_in_frame() => _ = spills.insert(to.offset, makers.clone()),
            None if to.is_in_frame() => _ = spills.remove(&(to.offset & !7)),
            Some(_) => {
                frame_offsets(inst).for_each(|offset| _ = spills.entry(offset).or_default().insert(UNKNOWN))
            }
            None => {}
        }
    }

    pub(crate) fn lineage(&self, body: &Body, inst: &Inst) -> Lineage {
        match inst.op {
            Op::Parameter(Reg::R1) if body.start == Slot(0) => Lineage::New(Area::Context),
            Op::FrameAddress(_) => Lineage::New(Area::Frame),
            Op::Data(map, _) => Lineage::New(Area::Value(map)),
            Op::Load(from) if body.is_packet_pointer(from) => Lineage::New(Area::Packet),
            Op::Load(from) if from.is_in_frame() && from.bytes == 8 => Lineage::Spill(from.offset),
            Op::Load(Location { space: Space::Stack | Space::Unknown, bytes: 8, .. }) | Op::Parameter(_) => {
                Lineage::Unknown
            }
            Op::Copy(_, Value::Var(var)) => Lineage::Variable(var),
            Op::Pointer { width: Width::W64, op, left, right } => match (op, left, self.makers(right)) {
                (AluOp::Add | AluOp::Sub, Value::Var(left), None) => Lineage::Variable(left),
                (AluOp::Add, _, Some(_)) => Lineage::Unknown,
                _ => Lineage::None,
            },
            Op::Call(Callee::Helper(helper), ref arguments) => {
                match (helper.signature().map(|signature| signature.returns), arguments.first()) {
                    (Some(Returns::MapValue), Some(&(_, Argument::Map(map)))) => {
                        Lineage::New(Area::Value(map))
                    }
                    (Some(Returns::Record), _) => Lineage::New(Area::Record),
                    (Some(Returns::Number | Returns::Nothing), _) => Lineage::None,
                    _ => Lineage::Unknown,
                }
            }
            Op::Call(Callee::Function(_), _) => Lineage::Unknown,
            _ => Lineage::None,
        }
    }

    /// What may have made the pointer in `value`, if that may be one.
    pub(crate) fn makers(&self, value: Value) -> Option<&Makers> {
        Some(&self.of_variables[value.var()?]).filter(|makers| !makers.is_empty())
    }

    /// The area that the pointer of a maker points into, unless that is unknown.
    pub(crate) fn area(&self, maker: Var) -> Option<Area> {
        self.areas.get(&maker).copied()
    }

    /// What may have made `pointer`, where the instruction at `slot` uses it to reach `area`.
    pub(crate) fn makers_in(&self, pointer: Value, area: Area, slot: Slot) -> Result<Makers, Stuck> {
        let all = self.makers(pointer).filter(|makers| !makers.contains(&UNKNOWN));
        let makers = Makers::from_iter(
            all.into_iter().flatten().copied().filter(|&maker| self.area(maker) == Some(area)),
        );
        match makers.is_empty() {
            true => Err(Stuck::Unsupported(slot, "uses a pointer that cannot be followed to its source")),
            false => Ok(makers),
        }
    }

    /// For each instruction that `matters`, by its block and position, the makers of the pointers that are
    /// held across it.
    pub(crate) fn held_across(
        &self,
        body: &Body,
        matters: impl Fn(&Inst) -> bool,
    ) -> FxHashMap<(Block, usize), Makers> {
        let graph = body.graph();
        let (of_variables, of_frame) =
            (Liveness::of_variables(body, &graph), Liveness::of_frame(body, &graph));
        let mut held = FxHashMap::default();
        for &block in graph.order() {
            let (mut spills, mut spills_at) = (self.spills_before(graph.predecessors(block)), Vec::new());
            for inst in &body[block].insts {
                spills_at.push(matters(inst).then(|| spills.clone()));
                self.step(inst, &mut spills);
            }
            let (mut live, mut live_bytes) =
                (of_variables.after_insts(body, block), of_frame.after_insts(body, block));
            for (index, inst) in body[block].insts.iter().enumerate().rev() {
                if let Some(spills) = &spills_at[index] {
                    let in_variables = variables(&live).filter(|&var| Some(var) != inst.dst);
                    let in_frame = spills
                        .iter()
                        .filter(|&(&offset, _)| holds_any(&live_bytes, Location::in_frame(offset, 8)));
                    let makers = in_variables
                        .map(|var| &self.of_variables[var])
                        .chain(in_frame.map(|(_, makers)| makers));
                    held.insert((block, index), makers.flatten().copied().collect());
                }
                of_variables.step_back(inst, &mut live);
                of_frame.step_back(inst, &mut live_bytes);
            }
        }
        held
    }
}

/// The offsets in the frame at which an access through a pointer may start.
fn frame_offsets(inst: &Inst) -> impl Iterator<Item = i32> {
    let in_frame = inst.reach.iter().filter(|reach| reach.area == Area::Frame);
    in_frame.flat_map(|reach| reach.offsets.iter()).map(|offset| offset as i32)
}

/// Whether `inst` loads through a pointer from where no pointer is kept.
fn is_number_from_frame(inst: &Inst, spills: &Spills) -> bool {
    let is_followed =
        !inst.reach.is_empty() && inst.reach.iter().all(|reach| reach.area != Area::CallerFrame);
    is_followed && !frame_offsets(inst).any(|offset| spills.contains_key(&offset))
}
