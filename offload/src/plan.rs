//! Which of the optional passes one attempt uses.

use xdpfit_bpf::Program;

use crate::Assessment;
use crate::faults::FIXED_BY_CASES;

/// A pass that does not always pay, or that the verifier may not follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pass {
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
    pub(crate) const ALL: [Self; 16] = {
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
    pub(crate) fn concerns(self, program: &Program, before: &Assessment) -> bool {
        match self {
            Self::InlineAll | Self::InlineSingle => program.functions.len() > 1,
            Self::PinIndices => before.findings.iter().any(|finding| FIXED_BY_CASES.contains(&finding.rule)),
            _ => true,
        }
    }
}

/// A set of passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Plan(u32);

impl Plan {
    /// Changes little but what must be mended.
    pub(crate) const CAUTIOUS: Self = Self(0).toggled(Pass::FoldAddresses);
    /// What suits most programs.
    pub(crate) const USUAL: Self =
        Self((1 << Pass::ALL.len()) - 1).toggled(Pass::InlineAll).toggled(Pass::ComputeOnDemand);

    pub(crate) fn has(self, pass: Pass) -> bool {
        self.0 >> pass as u32 & 1 != 0
    }

    pub(crate) const fn toggled(self, pass: Pass) -> Self {
        Self(self.0 ^ 1 << pass as u32)
    }
}
