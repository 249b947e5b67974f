//! What the programs of an object do with each map, from which the ports decide what becomes of it.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashSet;
use xdpfit_bpf::{AluOp, Cond, Helper, MapId, Program, SourceLine, Width};

use super::host::{self, Reading};
use super::scratch;
use crate::ir::bits::Provenance;
use crate::ir::graph::Graph;
use crate::ir::origins::Origins;
use crate::ir::uses::Uses;
use crate::ir::{
    Area, Argument, Block, Body, Callee, End, Inst, Location, Offsets, Op, Test, Value, Var, ssa,
};

/// An addend below this takes long to fill 32 bits. The length of any packet is one.
const SMALL_ADDEND: u64 = 1 << 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AccessKind {
    Read,
    Add { is_small: bool },
    Store,
}

#[derive(Clone, Debug)]
pub(crate) struct Access {
    pub(crate) kind: AccessKind,
    pub(crate) offsets: Offsets,
    pub(crate) bytes: u32,
    /// Whether the same instruction may reach other memory.
    pub(crate) is_mixed: bool,
    pub(crate) line: Option<SourceLine>,
}

impl Access {
    pub(crate) fn is_add(&self) -> bool {
        matches!(self.kind, AccessKind::Add { .. })
    }
}

/// What is done with one map.
#[derive(Clone, Debug, Default)]
pub(crate) struct Usage {
    /// Where it is first used.
    pub(crate) line: Option<SourceLine>,
    /// To its values, through pointers.
    pub(crate) accesses: Vec<Access>,
    pub(crate) helpers: BTreeSet<Helper>,
    /// Whether some update may replace an entry, and not just add one that a lookup has missed.
    pub(crate) overwrites: bool,
    /// Whether some program may read bytes that it has not itself written for the same packet.
    pub(crate) keeps_state: bool,
    /// Whether it is also used in ways that are not described here.
    pub(crate) is_opaque: bool,
}

impl Usage {
    pub(crate) fn is_updated(&self) -> bool {
        self.helpers.contains(&Helper::MAP_UPDATE_ELEM)
    }

    pub(crate) fn has_adds(&self) -> bool {
        self.accesses.iter().any(Access::is_add)
    }
}

/// What all the programs of an object do.
#[derive(Default)]
pub(crate) struct Survey {
    pub(crate) maps: BTreeMap<MapId, Usage>,
    /// What they ask of the host, each with where that first happens.
    pub(crate) readings: BTreeMap<Reading, Option<SourceLine>>,
}

impl Survey {
    /// Adds a program that could not be lifted.
    pub(crate) fn add_opaque(&mut self, program: &Program) {
        program.used_maps().into_iter().for_each(|map| self.maps.entry(map).or_default().is_opaque = true);
    }

    /// Adds a function of `program`, in SSA form.
    pub(crate) fn add(&mut self, program: &Program, mut body: Body) {
        let (graph, uses) = (body.graph(), Uses::of(&body));
        let provenance = Provenance::of(&body, &graph, &uses);
        let insertions = insertions(&body, &graph);
        let mut used = BTreeSet::new();
        for inst in graph.order().iter().flat_map(|&block| &body[block].insts) {
            let line = program.line_at(inst.origin);
            if let Some(reading) = host::reading(&body, inst) {
                self.readings.entry(reading).or_insert_with(|| line.cloned());
            }
            for map in maps_named(inst) {
                used.insert(map);
                let usage =
                    self.maps.entry(map).or_insert_with(|| Usage { line: line.cloned(), ..Usage::default() });
                if let Op::Call(Callee::Helper(helper), _) = inst.op {
                    usage.helpers.insert(helper);
                    let inserts = inst.dst.is_some_and(|dst| insertions.contains(&dst));
                    usage.overwrites |= helper == Helper::MAP_UPDATE_ELEM && !inserts;
                }
            }
            let kind = match inst.op {
                Op::Store(..) => AccessKind::Store,
                Op::AtomicAdd(_, addend) => {
                    AccessKind::Add { is_small: is_small(addend, &body, &uses, &provenance) }
                }
                _ => AccessKind::Read,
            };
            self.add_access(inst, kind, line);
        }
        for (map, usage) in self.maps.iter_mut().filter(|(map, _)| used.contains(map)) {
            usage.keeps_state |= scratch::keeps_state(&body, &graph, *map, &program.maps[map.index()]);
        }
        ssa::leave(&mut body);
        lent_maps(&body).into_iter().for_each(|map| self.maps.entry(map).or_default().is_opaque = true);
    }

    fn add_access(&mut self, inst: &Inst, kind: AccessKind, line: Option<&SourceLine>) {
        for (reach, place) in inst.reach.iter().zip(inst.op.accessed().into_iter().cycle()) {
            let Area::Value(map) = reach.area else { continue };
            let is_mixed = inst.reach.len() > 1;
            let access =
                Access { kind, offsets: reach.offsets, bytes: place.bytes, is_mixed, line: line.cloned() };
            self.maps.entry(map).or_default().accesses.push(access);
        }
    }
}

fn maps_named(inst: &Inst) -> Vec<MapId> {
    match &inst.op {
        &Op::Map(map) | &Op::Data(map, _) => vec![map],
        Op::Call(_, arguments) => {
            let map = |&(_, argument)| if let Argument::Map(map) = argument { Some(map) } else { None };
            arguments.iter().filter_map(map).collect()
        }
        _ => Vec::new(),
    }
}

/// The maps into whose values some call is given a pointer, as `bpf_spin_lock` is.
fn lent_maps(body: &Body) -> BTreeSet<MapId> {
    let origins = Origins::of(body);
    let passed = body.insts().filter(|inst| matches!(inst.op, Op::Call(..))).flat_map(|inst| inst.op.reads());
    let areas = passed
        .filter_map(|var| origins.makers(var.into()))
        .flatten()
        .filter_map(|&maker| origins.area(maker));
    areas.filter_map(|area| if let Area::Value(map) = area { Some(map) } else { None }).collect()
}

/// Whether an addend is a small number, or what is left of the packet plus one.
fn is_small(addend: Value, body: &Body, uses: &Uses, provenance: &Provenance) -> bool {
    let is_packet_end = |value| matches!(uses.definition(value), Some(&Op::Load(field)) if body.packet_fields(field.base)[1] == field);
    match uses.definition(addend) {
        _ if provenance.possible(addend) < SMALL_ADDEND => true,
        Some(&Op::Pointer { op: AluOp::Sub, left, .. }) => is_packet_end(left),
        Some(&Op::Alu { op: AluOp::And, left, right: Value::Const(_), .. })
        | Some(&Op::Alu { op: AluOp::Add, left, right: Value::Const(..SMALL_ADDEND), .. }) => {
            is_small(left, body, uses, provenance)
        }
        _ => false,
    }
}

/// The results of the updates that run only after a lookup of the same key has missed.
pub(crate) fn insertions(body: &Body, graph: &Graph) -> FxHashSet<Var> {
    let mut found = FxHashSet::default();
    for (map, key, miss) in graph.order().iter().filter_map(|&block| miss_after(body, graph, block)) {
        let after_miss = graph.order().iter().filter(|&&block| graph.dominates(miss, block));
        let insts = Vec::from_iter(after_miss.flat_map(|&block| &body[block].insts));
        let is_update = |inst: &&&Inst| {
            inst.map_call()
                .is_some_and(|(helper, updated, _)| (helper, updated) == (Helper::MAP_UPDATE_ELEM, map))
        };
        if let [update] = Vec::from_iter(insts.iter().filter(is_update))[..]
            && update.op.places().first() == Some(&key)
            && insts.iter().all(|inst| keeps(inst, key))
        {
            found.extend(update.dst);
        }
    }
    found
}

/// The map, the key and the block that runs on a miss, if `block` ends by testing a lookup of its own.
fn miss_after(body: &Body, graph: &Graph, block: Block) -> Option<(MapId, Location, Block)> {
    let End::Branch {
        test: Test { width: Width::W64, cond, left, right: Value::Const(0) },
        taken,
        otherwise,
    } = body[block].end
    else {
        return None;
    };
    let miss = match cond {
        Cond::Eq => taken,
        Cond::Ne => otherwise,
        _ => return None,
    };
    let insts = &body[block].insts;
    let position = insts.iter().position(|inst| inst.dst.is_some() && inst.dst == left.var())?;
    let (Helper::MAP_LOOKUP_ELEM, map, arguments) = insts[position].map_call()? else { return None };
    let [Argument::Buffer(key)] = arguments[..] else { return None };
    let is_plain =
        graph.only_predecessor(miss).is_some() && insts[position..].iter().all(|inst| keeps(inst, key));
    is_plain.then_some((map, key, miss))
}

/// Whether `inst` leaves a key in the frame as it is. None of the card's helpers writes to the stack.
fn keeps(inst: &Inst, key: Location) -> bool {
    matches!(inst.op, Op::Call(Callee::Helper(_), _)) || inst.op.preserves(key)
}
