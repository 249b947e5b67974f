//! The lengths of the records of a ported ring buffer. The kernel pads a perf event, and does not say by how much.

use std::collections::BTreeSet;

use xdpfit_bpf::{Helper, Insn, MapId, Program, Reg};
use xdpfit_verifier_sim::{Region, verify};

use super::Layout;

/// Each former ring buffer, with each length that the program can send to it.
#[derive(Debug, Default)]
pub(crate) struct RecordSizes(BTreeSet<(MapId, usize)>);

impl RecordSizes {
    pub(crate) fn of(program: &Program, layout: &Layout) -> Self {
        let is_ring = |map: MapId| layout.event_maps().any(|name| name == program.maps[map.index()].name);
        let facts = layout.event_maps().next().and_then(|_| verify(program, &Default::default()).ok());
        let mut sizes = BTreeSet::new();
        for (slot, insn) in program.code.iter() {
            if insn == (Insn::CallHelper { helper: Helper::PERF_EVENT_OUTPUT })
                && let Some(facts) = facts.as_ref().and_then(|facts| facts.joined(slot))
                && let Some(Region::Map(map)) = facts.target(Reg::R2).map(|target| target.region)
                && is_ring(map)
            {
                sizes.extend(facts.size(Reg::R5).into_iter().flatten().map(|size| (map, size as usize)));
            }
        }
        Self(sizes)
    }

    /// Cuts a perf event to the longest record that it can be.
    pub(crate) fn remove_padding(&self, map: MapId, event: &mut Vec<u8>) {
        const MOST_PADDING: usize = 7;
        let possible = (map, event.len().saturating_sub(MOST_PADDING))..=(map, event.len());
        if let Some(&(_, size)) = self.0.range(possible).next_back() {
            event.truncate(size);
        }
    }
}
