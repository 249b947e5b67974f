//! Why a program is refused.

use xdpfit_bpf::Slot;

/// What is wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Reason {
    /// Something that Linux may well accept, but that is not modelled here.
    #[error("cannot analyse {0}")]
    Unsupported(String),
}

/// An earlier instruction that led to a refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {}

/// The first fault that the verifier found.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("instruction {slot}: {reason}")]
#[non_exhaustive]
pub struct Refusal {
    /// The instruction at fault.
    pub slot: Slot,
    /// What is wrong.
    pub reason: Reason,
    /// An earlier instruction that led to it.
    pub cause: Option<(Slot, Cause)>,
}

impl Refusal {
    pub(crate) fn new(slot: Slot, reason: Reason) -> Self {
        Self { slot, reason, cause: None }
    }

    /// Whether this is a limit of the analysis, which says nothing of Linux's verdict.
    pub fn is_unsupported(&self) -> bool {
        matches!(self.reason, Reason::Unsupported(_))
    }

    /// How such a fault is usually mended.
    pub fn hint(&self) -> Option<&'static str> {
        None
    }
}
