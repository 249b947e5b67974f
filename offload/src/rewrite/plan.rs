//! The passes in order, and which of them one attempt uses.

use xdpfit_bpf::Program;

use super::faults::{Faults, MENDED_BY_CASES};
use super::form::Body;
use super::lift::{Source, lift};
use super::lower::{Emitted, emit, lower};
use super::mend::mend_arithmetic;
use super::shrink::{addresses, arithmetic, branches, merging, placement, stack};
use super::{Stuck, counters};
use crate::Assessment;

/// A pass that does not always pay, or that the verifier may not follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pass {
    InlineAll,
    ComputeOnDemand,
    PromoteStack,
    InlineSingle,
    /// Reach a long table on the stack through one access, and not one for each entry.
    PinIndices,
    Sink,
    ChainProbes,
    GroupLoads,
    FormTransfers,
    Reorder,
    ShareTails,
    PackFrame,
    FoldAddresses,
    SpecializeJoins,
    MergeAccesses,
    /// Also simplify the values whose bounds the verifier may need.
    Bold,
}

impl Pass {
    /// Those most often worth a second attempt come first.
    pub(super) const ALL: [Self; 16] = {
        use Pass::*;
        [
            InlineAll,
            ComputeOnDemand,
            PromoteStack,
            InlineSingle,
            PinIndices,
            Sink,
            ChainProbes,
            GroupLoads,
            FormTransfers,
            Reorder,
            ShareTails,
            PackFrame,
            FoldAddresses,
            SpecializeJoins,
            MergeAccesses,
            Bold,
        ]
    };

    /// Whether it may make a difference to a program that the driver finds these faults in.
    pub(super) fn concerns(self, program: &Program, before: &Assessment) -> bool {
        match self {
            Self::InlineAll | Self::InlineSingle => program.functions.len() > 1,
            Self::PinIndices => before.findings.iter().any(|finding| MENDED_BY_CASES.contains(&finding.rule)),
            _ => true,
        }
    }
}

/// A set of passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Plan(u32);

impl Plan {
    /// Changes little but what must be mended.
    pub(super) const CAUTIOUS: Self = Self(0).toggled(Pass::FoldAddresses);
    /// What suits most programs.
    pub(super) const USUAL: Self =
        Self((1 << Pass::ALL.len()) - 1).toggled(Pass::InlineAll).toggled(Pass::ComputeOnDemand);

    pub(super) fn has(self, pass: Pass) -> bool {
        self.0 >> pass as u32 & 1 != 0
    }

    pub(super) const fn toggled(self, pass: Pass) -> Self {
        Self(self.0 ^ 1 << pass as u32)
    }

    pub(super) fn compile(self, source: &Source<'_>, faults: &Faults) -> Result<Emitted, Stuck> {
        let mut bodies = lift(source, self, faults)?;
        for body in &mut bodies {
            self.simplify(body);
            self.run(body, Pass::PromoteStack, stack::promote);
            self.run(body, Pass::PromoteStack, stack::forward_stores);
            stack::remove_dead_stores(body);
            self.simplify(body);
            if source.is_ported {
                counters::add_atomically(body);
            }
            mend_arithmetic(body, faults);
            self.shrink(body);
            lower(body, self)?;
        }
        emit(source.program, &bodies, self, faults)
    }

    fn run(self, body: &mut Body, pass: Pass, rewrite: fn(&mut Body)) {
        if self.has(pass) {
            rewrite(body);
        }
    }

    fn simplify(self, body: &mut Body) {
        self.run(body, Pass::FoldAddresses, addresses::fold);
        arithmetic::simplify(body, !self.has(Pass::Bold));
    }

    fn shrink(self, body: &mut Body) {
        self.simplify(body);
        self.run(body, Pass::MergeAccesses, merging::merge_accesses);
        self.run(body, Pass::MergeAccesses, stack::forward_stores);
        self.run(body, Pass::SpecializeJoins, branches::specialize_joins);
        self.simplify(body);
        self.run(body, Pass::SpecializeJoins, branches::merge_bounds_checks);
        self.simplify(body);
        self.run(body, Pass::FormTransfers, merging::form_transfers);
        self.run(body, Pass::Sink, placement::sink);
        self.run(body, Pass::GroupLoads, placement::group_packet_loads);
        self.run(body, Pass::ComputeOnDemand, placement::compute_on_demand);
        self.run(body, Pass::ChainProbes, addresses::chain_probes);
    }
}
