//! What a caller asks of a rewrite.

use std::collections::{BTreeMap, BTreeSet};

use xdpfit_bpf::{MapId, MapKind, Program};

use crate::plan::Pass;

/// How to rewrite.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Also make the [`Change`](crate::rewrite::Change)s that user space can notice.
    pub port: bool,
    /// With [`Self::port`], also make those after which a packet may be treated differently.
    pub approximate: bool,
    /// The maps that must stay as they are, because code that is not being rewritten uses them.
    pub foreign_maps: BTreeSet<MapId>,
    /// Freeze all read-only data into the code, even without [`Self::port`]. Otherwise that is done only with
    /// sections in which no loader can set anything.
    pub freeze: bool,
    /// Remove the maps that nothing uses, even without [`Self::port`].
    pub drop_unused_maps: bool,
    /// What ported programs take `ingress_ifindex` to be. With none, they read what the loader has written.
    pub interface_index: Option<u32>,
    /// What ported programs take `rx_queue_index` to be.
    pub queue_index: u32,
    /// What ported programs take the CPU's number to be.
    pub cpu: u32,
    /// New values of `max_entries`, for ported programs.
    pub max_entries: BTreeMap<MapId, u32>,
    /// What each program array holds at each index, for ported programs. They share the object's maps.
    pub tail_calls: BTreeMap<MapId, BTreeMap<u32, Program>>,
    /// Whether ported programs send nothing where they wrote to a ring buffer.
    pub drop_events: bool,
    /// How many more copies each short innermost loop gets of its body. The result may then be longer than the input.
    pub unroll: usize,
    /// For programs by name, how often each slot ran on some traffic, so that the hot path falls through. That too
    /// may make the result longer.
    pub executions: BTreeMap<String, Vec<u64>>,
    /// The passes to leave out.
    pub without: BTreeSet<Pass>,
    /// Whether to keep the IR after each step, in [`Rewritten::stages`](crate::rewrite::Rewritten::stages).
    pub keep_ir: bool,
}

impl Options {
    /// What to try next if the port fails and the programs' one ring buffer is aya-log's. A log that does not fit the
    /// card goes, as `bpf_printk` does.
    pub(crate) fn without_log(&self, programs: &[Program]) -> Option<Self> {
        let used = programs.iter().flat_map(|program| {
            program.used_maps().into_iter().filter_map(|map| program.maps.get(map.index()))
        });
        let rings = Vec::from_iter(used.filter(|def| def.kind == MapKind::RINGBUF));
        let only_logs = !rings.is_empty() && rings.iter().all(|def| def.name == "AYA_LOGS");
        (self.port && !self.drop_events && only_logs).then(|| Self { drop_events: true, ..self.clone() })
    }
}
