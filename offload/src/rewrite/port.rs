//! The changes that user space can notice.
//!
//! Frozen data and `bpf_printk` go while a function is lifted, and counters become atomic while it is
//! compiled. What the finished programs still do with each map then decides what becomes of the map.

use std::collections::BTreeSet;
use std::fmt;

use xdpfit_bpf::{AluOp, Code, Helper, Insn, MapDef, MapId, MapKind, Program, Reg, Size, Width};
use xdpfit_verifier_sim::{Kernel, Options, Region, verify};

use super::form::uses::Uses;
use super::form::{Body, Inst, Op, Place, Space, Value, Var, mask, ssa};

/// The flags that only tune a map, or restrict programs that have been verified with them. Without others,
/// such as `BPF_F_MMAPABLE` and `BPF_F_RDONLY`, user space would fail or gain a right.
const DISPENSABLE_FLAGS: [(u32, &str); 5] = [
    (MapDef::NO_PREALLOC, "BPF_F_NO_PREALLOC"),
    (1 << 2, "BPF_F_NUMA_NODE"),
    (1 << 6, "BPF_F_ZERO_SEED"),
    (MapDef::RDONLY_PROG, "BPF_F_RDONLY_PROG"),
    (MapDef::WRONLY_PROG, "BPF_F_WRONLY_PROG"),
];

/// How many additions may lie between the load of a counter and its store.
const LONGEST_SUM: usize = 4;

/// A change that user space can notice. Names in it come from the object, and may hold anything.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are the names that each comment speaks of")]
pub enum Change {
    /// A per-CPU map of counters has become one that all share.
    SharedMap { map: String, kind: MapKind },
    /// Plain additions to a shared map's values have become atomic.
    AtomicAdds { map: String },
    /// A section of read-only data has become constants in the code.
    FrozenData { section: String },
    /// A map has lost a flag.
    DroppedFlag { map: String, flag: &'static str },
    /// A program no longer calls `bpf_printk`.
    RemovedPrintk { program: String, calls: usize },
    /// A map that nothing uses is gone.
    RemovedMap { map: String },
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SharedMap { map, kind } => write!(
                f,
                "per-CPU map `{map}` is now a shared {kind} with atomic adds: read one value for each key, not one for each CPU"
            ),
            Self::AtomicAdds { map } => write!(f, "additions to the values of `{map}` are now atomic"),
            Self::FrozenData { section } => {
                write!(f, "`{section}` is frozen into the code: a loader can no longer set it")
            }
            Self::DroppedFlag { map, flag } => write!(f, "map `{map}` no longer has the flag {flag}"),
            Self::RemovedPrintk { program, calls: 1 } => {
                write!(f, "1 call of bpf_printk is removed from `{program}`")
            }
            Self::RemovedPrintk { program, calls } => {
                write!(f, "{calls} calls of bpf_printk are removed from `{program}`")
            }
            Self::RemovedMap { map } => write!(f, "unused map `{map}` is removed"),
        }
    }
}

pub(super) fn is_printk(insn: Insn) -> bool {
    matches!(insn, Insn::CallHelper { helper: Helper::TRACE_PRINTK | Helper::TRACE_VPRINTK })
}

/// Turns each store to a map value of that value plus something into an atomic add.
pub(super) fn add_atomically(body: &mut Body) {
    let uses = Uses::of(body);
    for block in body.blocks.keys() {
        let mut insts: Vec<Inst> = Vec::new();
        for mut inst in std::mem::take(&mut body[block].insts) {
            if let Op::Store(place @ Place { space: Space::Map(_), bytes: 4 | 8, .. }, sum) = inst.op
                && place.offset % place.bytes as i32 == 0
                && let Some((old, terms)) = terms_added(sum, place, &uses, LONGEST_SUM)
                && let Some(loaded) = insts.iter().position(|inst| inst.dst == Some(old))
                && insts[loaded..].iter().all(|inst| inst.op.preserves(place))
            {
                let width = if place.size() == Size::Word { Width::W32 } else { Width::W64 };
                let addend = terms.into_iter().fold(Value::Const(0), |total, (op, term)| {
                    let var = body.new_var();
                    insts.push(Inst::assign(var, Op::alu(width, op, total, term), inst.origin));
                    var.into()
                });
                inst.op = Op::AtomicAdd(place, addend);
            }
            insts.push(inst);
        }
        body[block].insts = insts;
    }
    ssa::clean(body);
}

/// The load of `place` that `sum` starts from, and what is added to it or subtracted, if nothing else uses
/// the load or a partial sum.
fn terms_added(sum: Value, place: Place, uses: &Uses, depth: usize) -> Option<(Var, Vec<(AluOp, Value)>)> {
    let deeper = |value| terms_added(value, place, uses, depth.checked_sub(1)?);
    match *uses.sole_definition(sum)? {
        Op::Load(from) if from == place => Some((sum.var()?, Vec::new())),
        Op::Alu { op: AluOp::And, left, right: Value::Const(bits), .. } if bits == mask(place.size()) => {
            deeper(left)
        }
        Op::Alu { width, op: op @ (AluOp::Add | AluOp::Sub), left, right }
            if width.size() >= place.size() =>
        {
            let ((old, mut terms), term) = match deeper(left) {
                None if op == AluOp::Add => (deeper(right)?, left),
                found => (found?, right),
            };
            terms.push((op, term));
            Some((old, terms))
        }
        _ => None,
    }
}

/// The maps whose values some programs read, and those that they store to.
#[derive(Default)]
struct PlainAccesses {
    read: BTreeSet<MapId>,
    stored: BTreeSet<MapId>,
}

impl PlainAccesses {
    fn of(programs: &[Program]) -> Self {
        let mut found = Self::default();
        for program in programs {
            let Ok(facts) = verify(program, &Options::for_kernel(Kernel::Linux6_12)) else {
                found.read.extend(program.used_maps());
                continue;
            };
            for (slot, insn) in program.code.iter() {
                let (set, registers) = match insn {
                    Insn::Store { base, .. } => (&mut found.stored, vec![base]),
                    Insn::Load { base, .. } => (&mut found.read, vec![base]),
                    Insn::CallHelper { .. } => (&mut found.read, Reg::ARGUMENTS.to_vec()),
                    _ => continue,
                };
                let targets = facts
                    .joined(slot)
                    .into_iter()
                    .flat_map(|at| registers.iter().flat_map(|&reg| at.targets(reg)));
                set.extend(targets.filter_map(|target| {
                    if let Region::MapValue(map) = target.region { Some(map) } else { None }
                }));
            }
        }
        found
    }
}

/// Changes the maps of `results`, the rewritten `inputs`, to suit the card. Returns all that has changed.
pub(super) fn adapt_maps(
    inputs: &[Program],
    results: &mut [Program],
    foreign: &BTreeSet<MapId>,
) -> Vec<Change> {
    let mut changes = Vec::new();
    for (input, result) in inputs.iter().zip(&*results) {
        let [before, after] =
            [input, result].map(|program| program.code.iter().filter(|&(_, insn)| is_printk(insn)).count());
        changes.extend(
            (before > after)
                .then(|| Change::RemovedPrintk { program: input.name.clone(), calls: before - after }),
        );
    }

    let used = |programs: &[Program]| BTreeSet::from_iter(programs.iter().flat_map(Program::used_maps));
    let (was_used, is_used) = (used(inputs), used(results));
    let (before, after) = (PlainAccesses::of(inputs), PlainAccesses::of(results));
    let (mut maps, mut new_ids) = (Vec::new(), Vec::new());
    for (id, mut def) in
        (0..).map(MapId).zip(inputs.first().map(|input| input.maps.clone()).unwrap_or_default())
    {
        new_ids.push(MapId(maps.len() as u32));
        let map = def.name.clone();
        if foreign.contains(&id) {
            maps.push(def);
        } else if !is_used.contains(&id) {
            let is_frozen = was_used.contains(&id) && def.constant_data().is_some();
            changes.push(if is_frozen {
                Change::FrozenData { section: map }
            } else {
                Change::RemovedMap { map }
            });
        } else {
            let is_only_counted = !after.read.contains(&id) && !after.stored.contains(&id);
            if def.kind.is_per_cpu() && def.kind.has_entries() && is_only_counted {
                def.kind = if def.kind.is_array() { MapKind::ARRAY } else { MapKind::HASH };
                changes.push(Change::SharedMap { map, kind: def.kind });
            } else if before.stored.contains(&id) && !after.stored.contains(&id) {
                changes.push(Change::AtomicAdds { map });
            }
            changes.extend(drop_flags(&mut def));
            maps.push(def);
        }
    }

    for result in results {
        result.maps.clone_from(&maps);
        result.code = Code::from_iter(result.code.iter().map(|(_, mut insn)| {
            if let Insn::LoadMap { map, .. } | Insn::LoadMapValue { map, .. } = &mut insn {
                *map = new_ids.get(map.index()).copied().unwrap_or(*map);
            }
            insn
        }));
    }
    changes
}

fn drop_flags(def: &mut MapDef) -> Vec<Change> {
    let mut changes = Vec::new();
    for (bit, flag) in DISPENSABLE_FLAGS {
        if def.flags & bit != 0 && def.kind.has_entries() && !def.is_global_data() {
            def.flags &= !bit;
            changes.push(Change::DroppedFlag { map: def.name.clone(), flag });
        }
    }
    changes
}
