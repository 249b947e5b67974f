//! What the caller can choose, so that each saving can be measured alone.

/// Which 32-bit definitions get their high half cleared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ZeroExtension {
    /// Those whose high half is read.
    #[default]
    Marked,
    /// Every one.
    All,
}

/// An optimization that can be left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pass {
    /// Keeps stack slots in registers.
    Stack,
    /// Folds constants, known halves and bit moves, applies the algebra, and removes dead and repeated code.
    Simplify,
    /// Threads jumps past decided branches, and merges bounds checks.
    Branches,
    /// Serves many loads from one read command, in the byte order that suits them.
    Reads,
    /// Sends adjacent packet stores in one write command.
    Writes,
    /// Selects instructions by the bits that are needed, and tests bytes and bits where they lie.
    Select,
    /// Moves instructions toward their uses, and adds up long sums as their terms arrive.
    Sink,
    /// Leaves values in transfer registers and key words, and drops repeated copies.
    InPlace,
    /// Shares the common tails of blocks.
    Tails,
    /// Orders blocks to save jumps.
    Layout,
    /// Fills defer slots.
    Slots,
}

impl Pass {
    /// Every pass, in the order in which they first run.
    pub const ALL: &[Self] = {
        use Pass::*;
        &[Stack, Simplify, Branches, Reads, Writes, Select, Sink, InPlace, Tails, Layout, Slots]
    };

    /// Its name on the command line and in the docs.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stack => "stack",
            Self::Simplify => "simplify",
            Self::Branches => "branches",
            Self::Reads => "reads",
            Self::Writes => "writes",
            Self::Select => "select",
            Self::Sink => "sink",
            Self::InPlace => "in-place",
            Self::Tails => "tails",
            Self::Layout => "layout",
            Self::Slots => "slots",
        }
    }
}

/// How to compile. The default runs every pass.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Which 32-bit definitions get their high half cleared.
    pub zero_extension: ZeroExtension,
    /// The passes to leave out.
    pub without: Vec<Pass>,
    /// Whether to fill in [`WordOrigin::registers`](crate::WordOrigin::registers). The code is the same.
    pub locate_registers: bool,
    /// How many more copies each short innermost loop gets of its body.
    pub unroll: usize,
    /// How often each slot ran on some traffic, so that the hot path falls through. Empty if that is not known.
    pub executions: Vec<u64>,
}

impl Options {
    /// The same pipeline with no optimizing pass: `-O0`.
    pub fn unoptimized() -> Self {
        Self { without: Pass::ALL.to_vec(), ..Self::default() }
    }

    /// These options, with another choice of zero-extensions.
    #[must_use]
    pub fn with_zero_extension(self, zero_extension: ZeroExtension) -> Self {
        Self { zero_extension, ..self }
    }

    pub(crate) fn runs(&self, pass: Pass) -> bool {
        !self.without.contains(&pass)
    }
}
