//! Why an attempt at rewriting a program gives up.

use xdpfit_bpf::Slot;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Stuck {
    /// The input does something at this instruction that the rewriter cannot follow.
    #[error("instruction {0} {1}")]
    Unsupported(Slot, &'static str),
    /// The result would be past a limit.
    #[error("it would need {0}")]
    Limit(&'static str),
    /// One of the rewriter's own invariants is broken.
    #[error("{0}, which is a fault in xdpfit")]
    Bug(String),
}

impl Stuck {
    pub(crate) fn bug(what: impl ToString) -> Self {
        Self::Bug(what.to_string())
    }
}
