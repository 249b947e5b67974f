//! The changes that user space can notice.
//!
//! Frozen data and `bpf_printk` go while a function is lifted, and counters become atomic while it is
//! compiled. What the finished programs still do with each map then decides what becomes of the map.

pub(crate) mod counters;

use std::collections::BTreeSet;
use std::fmt;

use xdpfit_bpf::{Code, Helper, Insn, MapDef, MapId, MapKind, Program, Reg};
use xdpfit_verifier_sim::{self as verifier, Kernel, Region, verify};

use crate::rewrite::Options;

/// The flags that only tune a map, or restrict programs that have been verified with them. Without others,
/// such as `BPF_F_MMAPABLE` and `BPF_F_RDONLY`, user space would fail or gain a right.
const DISPENSABLE_FLAGS: [(u32, &str); 5] = [
    (MapDef::NO_PREALLOC, "BPF_F_NO_PREALLOC"),
    (1 << 2, "BPF_F_NUMA_NODE"),
    (1 << 6, "BPF_F_ZERO_SEED"),
    (MapDef::RDONLY_PROG, "BPF_F_RDONLY_PROG"),
    (MapDef::WRONLY_PROG, "BPF_F_WRONLY_PROG"),
];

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

pub(crate) fn is_printk(insn: Insn) -> bool {
    matches!(insn, Insn::CallHelper { helper: Helper::TRACE_PRINTK | Helper::TRACE_VPRINTK })
}

/// The maps whose values some programs use in each way.
#[derive(Default)]
struct Accesses {
    read: BTreeSet<MapId>,
    stored: BTreeSet<MapId>,
    added: BTreeSet<MapId>,
    /// By `bpf_map_update_elem`.
    replaced: BTreeSet<MapId>,
}

impl Accesses {
    fn of(programs: &[Program]) -> Self {
        let mut found = Self::default();
        for program in programs {
            let Ok(facts) = verify(program, &verifier::Options::for_kernel(Kernel::Linux6_12)) else {
                found.read.extend(program.used_maps());
                continue;
            };
            for (slot, insn) in program.code.iter() {
                let Some(facts) = facts.joined(slot) else { continue };
                let (set, registers) = match insn {
                    Insn::Store { base, .. } => (&mut found.stored, vec![base]),
                    Insn::Load { base, .. } => (&mut found.read, vec![base]),
                    Insn::Atomic { base, .. } => (&mut found.added, vec![base]),
                    Insn::CallHelper { .. } => (&mut found.read, Reg::ARGUMENTS.to_vec()),
                    _ => continue,
                };
                for target in registers.into_iter().flat_map(|reg| facts.targets(reg)) {
                    match (target.region, insn) {
                        (Region::MapValue(map), _) => set.insert(map),
                        (Region::Map(map), Insn::CallHelper { helper: Helper::MAP_UPDATE_ELEM }) => {
                            found.replaced.insert(map)
                        }
                        _ => continue,
                    };
                }
            }
        }
        found
    }

    /// Whether the sum of what each CPU has in the map is all that programs put there.
    fn only_count_in(&self, map: MapId) -> bool {
        let is_set = self.replaced.contains(&map) && !self.added.contains(&map);
        !(self.read.contains(&map) || self.stored.contains(&map) || is_set)
    }
}

/// Changes the maps of `results`, the rewritten `inputs`, to suit the card. Returns all that has changed.
pub(crate) fn adapt_maps(inputs: &[Program], results: &mut [Program], options: &Options) -> Vec<Change> {
    let mut changes = Vec::new();
    for (input, result) in inputs.iter().zip(&*results).filter(|_| options.port) {
        let [before, after] =
            [input, result].map(|program| program.code.iter().filter(|&(_, insn)| is_printk(insn)).count());
        changes.extend(
            (before > after)
                .then(|| Change::RemovedPrintk { program: input.name.clone(), calls: before - after }),
        );
    }

    let used = |programs: &[Program]| BTreeSet::from_iter(programs.iter().flat_map(Program::used_maps));
    let (was_used, is_used) = (used(inputs), used(results));
    let accesses = options.port.then(|| [inputs, results].map(Accesses::of));
    let (mut maps, mut new_ids) = (Vec::new(), Vec::new());
    for (id, mut def) in
        (0..).map(MapId).zip(inputs.first().map(|input| input.maps.clone()).unwrap_or_default())
    {
        new_ids.push(MapId(maps.len() as u32));
        let map = def.name.clone();
        let is_own = !options.foreign_maps.contains(&id);
        if is_own && !is_used.contains(&id) && (options.port || is_literal_pool(&def)) {
            let is_frozen = options.port && was_used.contains(&id) && def.constant_data().is_some();
            changes.push(if is_frozen {
                Change::FrozenData { section: map }
            } else {
                Change::RemovedMap { map }
            });
            continue;
        }
        if let Some([before, after]) = accesses.as_ref().filter(|_| is_own) {
            if def.kind.is_per_cpu() && def.kind.has_entries() && after.only_count_in(id) {
                def.kind = if def.kind.is_array() { MapKind::ARRAY } else { MapKind::HASH };
                changes.push(Change::SharedMap { map, kind: def.kind });
            } else if before.stored.contains(&id) && !after.stored.contains(&id) {
                changes.push(Change::AtomicAdds { map });
            }
            changes.extend(drop_flags(&mut def));
        }
        maps.push(def);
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

/// Whether it is a section of the compiler's own constants. LLVM leaves one behind when it has built an
/// initializer into the code, and user space has no use for it.
fn is_literal_pool(def: &MapDef) -> bool {
    def.is_global_data() && [".rodata.cst", ".rodata.str"].iter().any(|prefix| def.name.starts_with(prefix))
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
