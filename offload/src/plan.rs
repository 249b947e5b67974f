//! The passes that a rewrite can do without, and which of them one attempt uses.

use std::fmt;

macro_rules! passes {
    ($($name:ident $text:literal $summary:literal,)*) => {
        /// A pass that a rewrite can do without. It is displayed by its [name](Self::name).
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum Pass {
            $(#[doc = $summary] $name,)*
        }

        impl Pass {
            /// Every pass.
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            /// What `opt --without` calls it.
            pub fn name(self) -> &'static str {
                match self { $(Self::$name => $text,)* }
            }

            /// What it does, in a few words.
            pub fn summary(self) -> &'static str {
                match self { $(Self::$name => $summary,)* }
            }
        }
    };
}

// The search switches these on and off in this order, down to `Bold`. The rest always pay.
passes! {
    InlineAll "inline-all" "Inlines every function",
    ComputeOnDemand "compute-on-demand" "Puts off each operation until its result is needed",
    PromoteStack "promote-stack" "Keeps in registers what the compiler kept on the stack",
    InlineSingle "inline-single" "Inlines the functions that are called from one place",
    PinIndices "pin-indices" "Reaches a long table on the stack through one access, and not one for each entry",
    Sink "sink" "Moves operations down to the branches that use them",
    ChainProbes "chain-probes" "Makes each bounds check from the pointer of the one before",
    SeparateKeys "separate-keys" "Stores each small key just before its call, so that all can share the cheapest place",
    BranchOnBits "branch-on-bits" "Branches around a term that is masked by one bit",
    HoistConstants "hoist-constants" "Loads the dear constants of a loop once, before it",
    GroupLoads "group-loads" "Moves packet loads together, so that they share a read",
    FormTransfers "form-transfers" "Gathers copies to the packet into the runs that the driver merges",
    Reorder "reorder" "Lays blocks out so that fewer need a jump",
    ShareTails "share-tails" "Keeps one copy of the instructions with which blocks end alike",
    PackFrame "pack-frame" "Puts keys and busy slots where the driver reaches them cheaply",
    FoldAddresses "fold-addresses" "Moves constant displacements into the accesses",
    SpecializeJoins "specialize-joins" "Computes what follows a choice among constants for each choice",
    ThreadJumps "thread-jumps" "Jumps past a test whose outcome is known on the way to it",
    MergeAccesses "merge-accesses" "Makes wide loads and stores of narrow ones",
    Bold "bold" "Also simplifies the values whose bounds the verifier may need",
    Simplify "simplify" "Finds cheaper ways to compute the bits that are needed",
    ForwardStores "forward-stores" "Replaces a load by what was just stored there",
    RemoveDeadStores "remove-dead-stores" "Removes the stores to the stack that nothing reads",
    MergeBoundsChecks "merge-bounds-checks" "Removes the bounds checks that an earlier one can cover",
    FoldChecksums "fold-checksums" "Folds an Internet checksum in fewer steps",
    BoundLengths "bound-lengths" "Shows the driver that a packet's length fits 16 bits, where it is counted",
    ImproveMoves "improve-moves" "Hoists moves above branches, and reuses the constants in registers",
    Reroll "reroll" "Rolls unrolled loops up again, if the program is too long",
}

impl Pass {
    /// Those that do not always pay, or that the verifier may not follow. The likeliest come first.
    pub(crate) fn uncertain() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(|&pass| pass <= Self::Bold)
    }
}

impl fmt::Display for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A set of passes. It is displayed by how it differs from the usual one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Plan(u32);

impl Plan {
    const ALL: Self = Self((1 << Pass::ALL.len()) - 1);
    /// What suits most programs.
    pub(crate) const USUAL: Self =
        Self::ALL.toggled(Pass::InlineAll).toggled(Pass::ComputeOnDemand).toggled(Pass::Reroll);
    /// Changes little but what must be fixed.
    pub(crate) const CAUTIOUS: Self = Self(0)
        .toggled(Pass::FoldAddresses)
        .toggled(Pass::Simplify)
        .toggled(Pass::RemoveDeadStores)
        .toggled(Pass::ImproveMoves);

    pub(crate) fn has(self, pass: Pass) -> bool {
        self.0 >> pass as u32 & 1 != 0
    }

    pub(crate) const fn toggled(self, pass: Pass) -> Self {
        Self(self.0 ^ 1 << pass as u32)
    }

    pub(crate) fn with(self, pass: Pass) -> Self {
        Self(self.0 | 1 << pass as u32)
    }

    pub(crate) fn without(self, passes: impl IntoIterator<Item = Pass>) -> Self {
        passes.into_iter().fold(self, |plan, pass| plan.with(pass).toggled(pass))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let distance = |base: Self| (base.0 ^ self.0).count_ones();
        let is_usual = distance(Self::USUAL) <= distance(Self::CAUTIOUS);
        let (name, base) = if is_usual { ("usual", Self::USUAL) } else { ("cautious", Self::CAUTIOUS) };
        f.write_str(name)?;
        let mut switched = Pass::ALL.iter().filter(|&&pass| base.has(pass) != self.has(pass));
        switched.try_for_each(|&pass| write!(f, " {}{pass}", if self.has(pass) { '+' } else { '-' }))
    }
}
