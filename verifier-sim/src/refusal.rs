//! Why a program is refused, in words for its author: the fault, what led to it, and the usual cure.

use xdpfit_bpf::{Helper, MapKind, ProgramKind, Reg, Slot};

use crate::Region;

/// The first fault that the verifier found.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("instruction {slot}: {reason}")]
#[non_exhaustive]
pub struct Refusal {
    /// The instruction at fault.
    pub slot: Slot,
    /// What is wrong.
    pub reason: Reason,
    /// Another instruction, which led to it.
    pub cause: Option<(Slot, Cause)>,
}

/// What is wrong. A `found` field describes a register's contents.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum Reason {
    /// Something that Linux may well accept, but that is not modelled here.
    #[error("cannot analyse {0}")]
    Unsupported(String),

    #[error("the program was compiled without optimization, and the verifier refuses such code")]
    Unoptimized,
    #[error("this is not a valid instruction")]
    InvalidInstruction,
    #[error("the target is outside the function, or in the middle of an instruction")]
    BadTarget,
    #[error("the function's last instruction is neither an exit nor a jump")]
    MissingExit,
    #[error("no jump leads to this instruction")]
    Unreachable,
    #[error("the function calls itself, directly or through others")]
    Recursion,
    #[error("there is no such map, or it has no value at that address")]
    BadMapReference,
    #[error("the program uses more than {limit} maps")]
    TooManyMaps { limit: usize },

    #[error("{0} is read while it is uninitialized")]
    Uninitialized(Reg),
    #[error("r10, the frame pointer, is read-only")]
    FramePointerWritten,
    #[error("division by the constant zero")]
    DivisionByZero,
    #[error("a {bits}-bit shift by {amount}")]
    ShiftOutOfRange { bits: u32, amount: i32 },
    #[error("32-bit arithmetic on {reg}, which is {found}")]
    NarrowPointerArithmetic { reg: Reg, found: String },
    #[error("this arithmetic is not allowed on {reg}, which is {found}")]
    PointerArithmetic { reg: Reg, found: String },
    #[error("the offset of a pointer to {region} may be too large: it is {found}")]
    UnboundedOffset { region: Region, found: String },

    #[error("memory is accessed through {reg}, which is {found}")]
    NotMemory { reg: Reg, found: String },
    #[error("{0} may be null")]
    MaybeNull(Reg),
    #[error(
        "out-of-bounds packet access: it needs a length of {needed}, and checks so far guarantee {checked}"
    )]
    PacketBounds { needed: i64, checked: u16 },
    #[error("out-of-bounds access to {region}: it may reach offset {offset}, outside {start} to {}", end - 1)]
    OutOfBounds { region: Region, offset: i64, start: i32, end: i64 },
    #[error("out-of-bounds access to {region}: the offset may be negative")]
    NegativeOffset { region: Region },
    #[error("{reg} may point {} bytes before the start of {region}, which Linux 7.3 refuses even where the access is inside", -offset)]
    PointerBeforeStart { reg: Reg, region: Region, offset: i64 },
    #[error("this access to {region} may be at an offset that is not a multiple of {size}")]
    Misaligned { region: Region, size: u32 },
    #[error("{region} has no {size}-byte field at offset {offset} that can be {}", if *write { "written" } else { "read" })]
    BadField { region: Region, offset: i64, size: u32, write: bool },
    #[error("{reg} must point to the very start of {region}")]
    MovedPointer { reg: Reg, region: Region },
    #[error("programs may not {} the values of `{map}`", if *write { "write" } else { "read" })]
    ProtectedMap { map: String, write: bool },
    #[error("a timer may be accessed only by its helpers")]
    TimerAccess,
    #[error("only part of a pointer is stored on the stack, or loaded from it")]
    PartialPointer,
    #[error("a pointer to the stack would outlive the function")]
    StackPointerEscapes,
    #[error("one instruction accesses both {0} and {1}")]
    MixedRegions(Region, Region),
    #[error("atomic operations are not allowed on {0}")]
    AtomicRegion(Region),

    #[error("there is no helper number {0}")]
    UnknownHelper(u32),
    #[error("{what} is not available to {kind} programs")]
    WrongProgramKind { what: String, kind: ProgramKind },
    #[error("{0} needs a GPL-compatible licence")]
    NeedsGpl(Helper),
    #[error("{callee} needs {expected} in {reg}, which is {found}")]
    BadArgument { callee: Box<str>, reg: Reg, expected: &'static str, found: Box<str> },
    #[error("{helper} does not work on `{map}`, a map of type {kind}")]
    WrongMapKind { helper: Helper, map: String, kind: MapKind },
    #[error("this needs {field}, and no BTF shows one in the values of `{map}`")]
    UndeclaredField { map: String, field: &'static str },
    #[error("a callback must be a static function")]
    GlobalCallback,
    #[error("this callback must return {expected}, and r0 is {found}")]
    CallbackResult { expected: &'static str, found: String },
    #[error("a global function must return a number")]
    GlobalResult,
    #[error("a ring buffer record, a socket or an iterator is still held when the program ends")]
    Unreleased,
    #[error("{0}")]
    SpinLock(&'static str),
    #[error("{0}")]
    Iterator(&'static str),
    #[error("the calls that lead here need {bytes} bytes of stack, and the limit is {limit}")]
    StackTooLarge { bytes: u32, limit: u32 },
    #[error("calls are nested more than {limit} frames deep")]
    CallsTooDeep { limit: usize },

    #[error("infinite loop: an iteration can leave everything as it was")]
    InfiniteLoop,
    #[error("the verifier cannot bound this loop: it gave up after {turns} iterations, at {limit}")]
    UnboundedLoop { turns: u32, limit: Limit },
    #[error(
        "the paths through this loop multiply: the verifier gave up in iteration {turns}, at {}",
        Limit::Steps
    )]
    MultiplyingLoop { turns: u32 },
    #[error("the program has too many paths: the verifier gave up at {0}")]
    TooManyPaths(Limit),
}

/// A broad kind of [`Reason`], with a code that never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Category {
    /// The program uses something that is not modelled here.
    Unsupported = 1,
    /// An instruction, or the flow between them, is invalid whatever the values.
    Malformed,
    /// A register is read before it is set.
    Uninitialized,
    /// A number is used as a pointer, or a pointer as a number.
    Pointer,
    /// A pointer is used before it is tested for null.
    Null,
    /// The packet is accessed beyond what was checked.
    PacketBounds,
    /// Other memory is accessed out of bounds, or in a way that it does not allow.
    Access,
    /// A call is not allowed, or has the wrong arguments.
    Call,
    /// A record, socket or lock is not released properly.
    Resource,
    /// The calls need too much stack.
    Stack,
    /// A loop cannot be shown to end.
    Loop,
    /// There are too many paths to walk.
    Complexity,
}

impl Category {
    /// Every category, in the order of their codes.
    pub const ALL: &[Self] = {
        use Category::*;
        &[
            Unsupported,
            Malformed,
            Uninitialized,
            Pointer,
            Null,
            PacketBounds,
            Access,
            Call,
            Resource,
            Stack,
            Loop,
            Complexity,
        ]
    };

    /// The code that diagnostics show.
    pub fn code(self) -> &'static str {
        const CODES: [&str; Category::ALL.len()] = [
            "E0001", "E0002", "E0003", "E0004", "E0005", "E0006", "E0007", "E0008", "E0009", "E0010",
            "E0011", "E0012",
        ];
        CODES[self as usize - 1]
    }
}

/// A limit of Linux's verifier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Limit {
    /// [`STEP_LIMIT`](crate::STEP_LIMIT), or a lower one from the options.
    #[error("its limit of 1,000,000 steps")]
    Steps,
    /// The conditional jumps on one path whose other side has yet to be walked.
    #[error("its limit of 8,192 undecided jumps on one path")]
    PendingJumps,
    /// The furthest that a comparison with the packet's end can vouch for.
    #[error("the largest packet offset that it tracks, 65,535")]
    PacketOffset,
}

/// How another instruction led to a refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says what its variant means")]
pub enum Cause {
    #[error("the pointer is lost here: a 32-bit copy of it is only a number")]
    NarrowCopy,
    #[error("the pointer is lost here: the result is only a number")]
    PointerBecameNumber,
    #[error(
        "the pointer is lost here: Linux 6.12 has lost the bounds of this offset; test it, and not a sum of it"
    )]
    DoubtfulOffset,
    #[error("the pointer is lost here: this call may move the packet")]
    PacketMoved,
    #[error("the pointer is lost here: this call releases it")]
    Released,
    #[error("this call leaves r1 to r5 uninitialized")]
    Clobbered,
    #[error("this may give null")]
    MayBeNull,
    #[error("this test found it to be null")]
    FoundNull,
    #[error("a variable offset is added here, so earlier checks no longer count")]
    VariableOffset,
    #[error("the offset that is added here can exceed 65,535, so no check counts")]
    HugeOffset,
    #[error("it is acquired here")]
    Acquired,
    #[error("the loop starts here")]
    LoopStart,
}

impl Refusal {
    pub(crate) fn new(slot: Slot, reason: Reason) -> Self {
        Self { slot, reason, cause: None }
    }

    pub(crate) fn because(self, cause: Option<(Slot, Cause)>) -> Self {
        Self { cause, ..self }
    }

    /// Whether the walk reached [`STEP_LIMIT`](crate::STEP_LIMIT), and so found nothing unsafe.
    pub fn is_out_of_steps(&self) -> bool {
        matches!(
            self.reason,
            Reason::TooManyPaths(Limit::Steps)
                | Reason::MultiplyingLoop { .. }
                | Reason::UnboundedLoop { limit: Limit::Steps, .. }
        )
    }

    /// Whether this is a limit of the analysis, which says nothing of Linux's verdict.
    pub fn is_unsupported(&self) -> bool {
        matches!(self.reason, Reason::Unsupported(_))
    }

    /// How such a fault is usually fixed, in C and in Rust.
    pub fn hint(&self) -> Option<&'static str> {
        self.cause.and_then(|(_, cause)| cause.hint()).or_else(|| self.reason.hint())
    }
}

const KEEP_POINTERS_WIDE: &str = "keep pointers in 64-bit variables: `(void *)(long)ctx->data` in C, `usize` or \
                                  `*const u8` in Rust, and never a `__u32` or `u32`";

impl Cause {
    fn hint(self) -> Option<&'static str> {
        Some(match self {
            Self::NarrowCopy => KEEP_POINTERS_WIDE,
            Self::PacketMoved => {
                "load `data` and `data_end` again after the call, and repeat the bounds check"
            }
            Self::HugeOffset => {
                "mask the offset or compare it with a constant before adding it to the pointer"
            }
            Self::VariableOffset => {
                "compare the sum itself with `data_end`, and access the packet through it"
            }
            Self::FoundNull => "use the pointer only on the side of the test where it is not null",
            _ => return None,
        })
    }
}

impl Reason {
    /// The broad kind of fault.
    pub fn category(&self) -> Category {
        use Reason::*;
        match self {
            Unsupported(_) => Category::Unsupported,
            Unoptimized
            | InvalidInstruction
            | BadTarget
            | MissingExit
            | Unreachable
            | BadMapReference
            | TooManyMaps { .. }
            | FramePointerWritten
            | DivisionByZero
            | ShiftOutOfRange { .. } => Category::Malformed,
            Uninitialized(_) => Category::Uninitialized,
            NarrowPointerArithmetic { .. }
            | PointerArithmetic { .. }
            | NotMemory { .. }
            | MovedPointer { .. }
            | PartialPointer
            | StackPointerEscapes
            | MixedRegions(..) => Category::Pointer,
            MaybeNull(_) => Category::Null,
            PacketBounds { .. } => Category::PacketBounds,
            UnboundedOffset { .. }
            | OutOfBounds { .. }
            | NegativeOffset { .. }
            | PointerBeforeStart { .. }
            | Misaligned { .. }
            | BadField { .. }
            | ProtectedMap { .. }
            | TimerAccess
            | AtomicRegion(_) => Category::Access,
            UnknownHelper(_)
            | WrongProgramKind { .. }
            | NeedsGpl(_)
            | BadArgument { .. }
            | WrongMapKind { .. }
            | UndeclaredField { .. }
            | GlobalCallback
            | CallbackResult { .. }
            | GlobalResult => Category::Call,
            Unreleased | SpinLock(_) | Iterator(_) => Category::Resource,
            Recursion | StackTooLarge { .. } | CallsTooDeep { .. } => Category::Stack,
            InfiniteLoop | UnboundedLoop { .. } => Category::Loop,
            TooManyPaths(_) | MultiplyingLoop { .. } => Category::Complexity,
        }
    }

    fn hint(&self) -> Option<&'static str> {
        Some(match self {
            Self::Unsupported(_) => "this says nothing of Linux's verdict: load the program to get that",
            Self::Unoptimized => "compile with `-O2`",
            Self::Recursion => "turn the recursion into a loop with a constant bound",
            Self::Uninitialized(Reg::R0) => "return a value on every path",
            Self::Uninitialized(_) => "give it a value on every path that leads here",
            Self::NarrowPointerArithmetic { .. } | Self::PartialPointer => KEEP_POINTERS_WIDE,
            Self::PointerArithmetic { .. } => {
                "a pointer can only be added to or subtracted from, once it is known not to be null; a cast to a \
                 32-bit type, such as `__u32 data = ctx->data`, also counts as arithmetic"
            }
            Self::UnboundedOffset { .. } | Self::NegativeOffset { .. } | Self::OutOfBounds { .. } => {
                "keep the access inside the object: mask a variable index, or compare it with a constant as \
                 an unsigned number, just before using it"
            }
            Self::MaybeNull(_) => {
                "test it first: `if (!value) return XDP_PASS;` in C, `let Some(value) = value else { .. }` in \
                 Rust"
            }
            Self::PacketBounds { .. } => {
                "compare the end of the access with `data_end` first: `if ((void *)(header + 1) > data_end) \
                 return XDP_DROP;` in C, `if start + size_of::<T>() > ctx.data_end() { .. }` in Rust"
            }
            Self::MovedPointer { .. } => {
                "use the pointer as it was given, and read fields by constant offsets"
            }
            Self::WrongProgramKind { .. } => {
                "use the helper that does the same for this hook, or change the section"
            }
            Self::WrongMapKind { .. } => "pass a map of the type that the helper is for",
            Self::GlobalResult => "return an `int`, or declare the function `static`",
            Self::NeedsGpl(_) => "declare one in the `license` section, such as \"Dual MIT/GPL\"",
            Self::PointerBeforeStart { .. } => "subtract from the offset before adding it to the pointer",
            Self::UndeclaredField { .. } => {
                "declare the value by its type, with `__type(value, struct ...)` in place of `__uint(value_size, ...)`, \
                 and compile with `-g`, so that the map has BTF"
            }
            Self::GlobalCallback => "declare it `static`",
            Self::CallbackResult { .. } => "return a constant on every path",
            Self::Unreleased => "submit, discard, release or destroy it on every path",
            Self::StackTooLarge { .. } => {
                "move large buffers to a map, or inline the calls so that frames overlap"
            }
            Self::CallsTooDeep { .. } => "inline some of the functions",
            Self::InfiniteLoop | Self::UnboundedLoop { .. } => {
                "cap the iterations with a constant, and walk a pointer that is compared with the end on each: `for \
                 (int i = 0; i < 1500 && p + 1 <= end; i++, p++)` in C, `for _ in 0..1500 { if p.add(1) > end { \
                 break; } ..; p = p.add(1); }` in Rust"
            }
            Self::MultiplyingLoop { .. } => {
                "each iteration is walked once for every value of a number that only some iterations change and that is tested \
                 later, such as a count of matches: allow fewer turns, or keep that number in a map's value"
            }
            Self::TooManyPaths(_) => {
                "move part of the work to a global function, which is verified only once, or branch less on \
                 values that later decide an offset"
            }
            _ => return None,
        })
    }
}
