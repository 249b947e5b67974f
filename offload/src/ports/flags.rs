//! The driver takes no map flags, so those go that leave the entries as they are.

use xdpfit_bpf::{MapDef, SourceLine};

use super::change::{Change, Changes};

/// The flags that only tune a map, offer another way to its values, or restrict programs that have been
/// verified with them. Without the others, such as `BPF_F_RDONLY`, user space would gain a right.
const DISPENSABLE: [(u32, &str); 7] = [
    (MapDef::NO_PREALLOC, "BPF_F_NO_PREALLOC"),
    (1 << 1, "BPF_F_NO_COMMON_LRU"),
    (1 << 2, "BPF_F_NUMA_NODE"),
    (1 << 6, "BPF_F_ZERO_SEED"),
    (MapDef::RDONLY_PROG, "BPF_F_RDONLY_PROG"),
    (MapDef::WRONLY_PROG, "BPF_F_WRONLY_PROG"),
    (1 << 10, "BPF_F_MMAPABLE"),
];

pub(super) fn port(def: &mut MapDef, line: Option<&SourceLine>, changes: &mut Changes) {
    for (bit, flag) in DISPENSABLE {
        if def.flags & bit != 0 {
            def.flags &= !bit;
            changes.add(Change::DroppedFlag { map: def.name.clone(), flag }, line);
        }
    }
}
