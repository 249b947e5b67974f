//! The reasons for which a program does not work on a card, each with a stable code.

pub(crate) mod frame_pointer;
pub(crate) mod instructions;
pub(crate) mod maps;
pub(crate) mod surprises;
pub(crate) mod translation;
pub(crate) mod visits;
pub(crate) mod wrong_code;

use std::collections::BTreeMap;
use std::fmt;

use xdpfit_bpf::{MapId, Slot};

/// What the driver does with a program that breaks a [`Rule`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Effect {
    /// Loading fails.
    Refused,
    /// Loading crashes the kernel.
    Crash,
    /// Loading succeeds, and the card may compute something else than the program says.
    WrongCode,
    /// Loading succeeds, but the card or a loader does something else than the author expects.
    Surprise,
}

macro_rules! rules {
    ($($effect:ident { $($code:literal $name:ident $summary:literal,)* })*) => {
        /// One reason for which the driver refuses a program, crashes on it, or translates it wrongly.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Rule {
            $($(#[doc = $summary] $name,)*)*
        }

        impl Rule {
            /// Every rule, in the order of the codes.
            pub const ALL: &[Self] = &[$($(Self::$name,)*)*];

            /// The code that diagnostics carry. It never changes its meaning.
            pub fn code(self) -> &'static str {
                match self { $($(Self::$name => $code,)*)* }
            }

            /// What breaks the rule, in a few words.
            pub fn summary(self) -> &'static str {
                match self { $($(Self::$name => $summary,)*)* }
            }

            /// What the driver does about it.
            pub fn effect(self) -> Effect {
                match self { $($(Self::$name)|* => Effect::$effect,)* }
            }
        }
    };
}

rules! {
    Refused {
        "E0101" Remainder "a remainder (`%`)",
        "E0102" ByteSwap "a `bswap` or `le` instruction",
        "E0103" SignExtendingLoad "a sign-extending load",
        "E0104" StoreImmediate "a store of an immediate",
        "E0105" NewJump "a `gotol` or `may_goto` instruction",
        "E0106" WideMultiply "a multiplication with an operand that may exceed 32 bits",
        "E0107" WideDivide "a division with an operand that is too wide",
        "E0108" VariableDivisor "a division by a variable",
        "E0109" ShiftOutOfRange "a shift by a register known to exceed the width",
        "E0110" AtomicOperation "an atomic operation other than a plain add",
        "E0111" JumpToDroppedMove "a jump back to a leading `r6 = r1`",

        "E0201" ForeignMemory "an access through a pointer argument of a global function",
        "E0202" MixedPointers "one instruction that reaches two kinds of memory",
        "E0203" VariableStackOffset "a stack access at a variable offset",
        "E0204" MixedStackAlignment "a stack access whose alignment depends on the path",
        "E0205" MapValueStore "a plain store to a map value",
        "E0206" VariableMapOffset "a map value access at a variable offset",
        "E0207" CounterIsRead "a map word that is both read and atomically added to",
        "E0208" CounterIsSet "a map update that may set a counter to other than zero",
        "E0209" AtomicOutsideMap "an atomic add outside a map value",
        "E0210" ContextStore "a store to the context",
        "E0211" ContextField "a context field that the card does not have",
        "E0212" CallerFrameByte "an unaligned byte access to a caller's stack",

        "E0301" UnsupportedHelper "a helper that the driver does not offload",
        "E0302" MissingInFirmware "an operation that this firmware lacks",
        "E0303" ArgumentNotOnStack "a map key or value that is not on the stack",
        "E0304" ArgumentMisplaced "a helper's stack argument at a variable or unaligned offset",
        "E0305" EventCpu "an event that is not sent to the current CPU",
        "E0306" TcAction "a TC action that the card does not have",

        "E0401" MapType "a type of map that the card does not have",
        "E0402" MapFlags "a map with flags",
        "E0403" MapEntrySize "a map whose key or value is too large",
        "E0404" MapCapacity "more maps or entries than the card holds",
        "E0405" GlobalData "global or static data",
        "E0406" InvalidMap "a map that the kernel will not create",

        "E0501" CodeStore "a program that is longer than the code store",
        "E0502" StackSize "a call chain that needs more stack than the card has",
        "E0503" MultiBuffer "a multi-buffer (`xdp.frags`) program",
        "E0504" NotForDevice "a devmap or cpumap program",
    }
    Crash {
        "E0601" FinalLongJump "a `gotol` as the last instruction",
        "E0602" ZeroDivisor "a division by a register known to be zero",
        "E0603" FinalCopy "a copy to the packet just before the last instruction",
    }
    WrongCode {
        "E0701" SignExtendingMove "a sign-extending move",
        "E0702" SignedDivide "a signed division with an operand that may be negative",
        "E0703" UnshiftedReciprocal "a division by 1, 28, 56 or a constant like them",
        "E0704" LeftShiftByZero "a 64-bit left shift by a variable that may be zero",
        "E0705" ShiftPast63 "a 64-bit shift by a variable that is at least 32 and may exceed 63",
        "E0706" NegativeShift "an arithmetic shift by a variable that may have bit 31 set",
        "E0707" StaleHighHalf "a 32-bit division or small multiplication that is read as 64 bits",
        "E0708" MostNegativeImmediate "an addition or comparison with the immediate -2147483648",
        "E0709" FramePointerOperand "`r10` as an operand",
        "E0710" NegativeMapOffset "a map value access at a negative offset from its pointer",
        "E0711" CopyRegisterReused "a register that is read after a merged copy",
        "E0712" CopyTailOffset "a long merged copy of odd length, far from its pointer",
        "E0713" CopyChangesDirection "a merged copy that changes direction",
        "E0714" DroppedShifts "`r0 >>= 32; r0 <<= 32` after a legacy packet load",
        "E0715" LegacyLoadOffset "a legacy packet load at an offset outside 0 to 65535",
        "E0716" RepeatedAdjustHead "the only `bpf_xdp_adjust_head` call, when it can run twice",
        "E0717" SharedPacketRead "packet loads through pointers that are equal on some paths only",
        "E0718" CallerFrameKey "a map key in a caller's stack, at the callee's own depth",
        "E0719" PrunedOperand "an operand with values that only a pruned path has",
        "E0720" CallerFrameLane "a narrow access to the top of a word in a caller's stack",
        "E0721" CopyOverlaps "a merged copy that reads part of what it has written",
        "E0722" ContextTest "a comparison of the context pointer",
        "W0101" KeyPadding "live bytes between a key's end and the next multiple of 4",
    }
    Surprise {
        "W0102" Redirect "the verdict `XDP_REDIRECT`",
        "W0103" Resize "a change of the packet's length that the card cannot make",
        "W0104" NewerKernelRefuses "a pointer before the start of its object, which newer kernels refuse",
        "W0105" UnknownSection "a section that libbpf does not know",
        "W0106" PinnedMap "a map that is pinned by its name",
        "W0107" Unoptimized "code that was compiled without optimization",
    }
}

impl Rule {
    /// Whether `check` only warns of it. Such a code starts with `W`.
    pub fn is_warning(self) -> bool {
        self.code().starts_with('W')
    }

    /// The rule with this code, in either letter case.
    pub fn from_code(code: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|rule| rule.code().eq_ignore_ascii_case(code))
    }
}

/// A place where a program breaks a rule.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// The rule.
    pub rule: Rule,
    /// The instruction. There is none for the program as a whole, or for a map that it does not use.
    pub slot: Option<Slot>,
    /// The map that it concerns.
    pub map: Option<MapId>,
    /// What is wrong here, with the particulars. Names in it come from the object, and may hold anything.
    pub message: String,
}

impl Finding {
    /// A finding at an instruction.
    pub fn at(slot: Slot, rule: Rule, message: String) -> Self {
        Self { rule, slot: Some(slot), map: None, message }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.rule.code())?;
        if let Some(slot) = self.slot {
            write!(f, " at {slot}")?;
        }
        write!(f, ": {}", self.message)
    }
}

/// The findings so far. A rule is reported once for each place, however many paths break it there.
#[derive(Debug, Default)]
pub(crate) struct Findings(BTreeMap<(Option<Slot>, Rule, Option<MapId>), String>);

impl Findings {
    pub(crate) fn add(
        &mut self,
        slot: Option<Slot>,
        rule: Rule,
        map: Option<MapId>,
        message: impl fmt::Display,
    ) {
        self.0.entry((slot, rule, map)).or_insert_with(|| message.to_string());
    }

    pub(crate) fn at(&mut self, slot: Slot, rule: Rule, message: impl fmt::Display) {
        self.add(Some(slot), rule, None, message);
    }

    /// Those of the whole program first, then by slot.
    pub(crate) fn into_sorted(self) -> Vec<Finding> {
        self.0.into_iter().map(|((slot, rule, map), message)| Finding { rule, slot, map, message }).collect()
    }
}
