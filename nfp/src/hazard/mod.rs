//! The rules that the microengine does not enforce.
//!
//! The core has no interlocks: an instruction that comes too soon silently uses stale state. Each rule
//! is stated once. `rules` derives what every word demands of its surroundings, and `pipeline` follows
//! those demands along a path. The simulator does so along the path that a packet takes, and [`check`]
//! along every path.

mod pipeline;
mod rules;
mod search;

use std::fmt;

pub(crate) use pipeline::Pipeline;
pub(crate) use rules::{Code, Landing, Word};
pub use search::check;

use crate::{Address, Csr, LmIndex, PADDING_WORDS, Reg};

/// Which facts about the hardware an image may rely on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trust {
    /// Those that the Linux driver or the vendor's firmware shows. Compiled code is held to these.
    Settled,
    /// Those, and the few inferences that `docs/hardware.md` lists. The driver's own images need one.
    Inferred,
}

/// State that takes some cycles to settle after a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Latch {
    /// A local-memory index.
    LmIndex(LmIndex),
    /// CSR `XferIndex`.
    XferIndex,
    /// CSR `ByteIndex`.
    ByteIndex,
    /// The CRC unit, as the next `crc` sees it.
    CrcUnit,
    /// CSR `CRCRemainder`.
    CrcRemainder,
}

impl Latch {
    const ALL: [Latch; 8] = [
        Latch::LmIndex(LmIndex::I0),
        Latch::LmIndex(LmIndex::I1),
        Latch::LmIndex(LmIndex::I2),
        Latch::LmIndex(LmIndex::I3),
        Latch::XferIndex,
        Latch::ByteIndex,
        Latch::CrcUnit,
        Latch::CrcRemainder,
    ];

    /// Its member in a set of latches.
    fn bit(self) -> u8 {
        1 << match self {
            Latch::LmIndex(index) => index.number(),
            Latch::XferIndex => 4,
            Latch::ByteIndex => 5,
            Latch::CrcUnit => 6,
            Latch::CrcRemainder => 7,
        }
    }

    /// The cycles that must lie between a write and a use.
    fn latency(self) -> u8 {
        match self {
            Latch::CrcUnit => 1,
            Latch::CrcRemainder => 5,
            _ => crate::abi::INDEX_LATENCY,
        }
    }
}

impl fmt::Display for Latch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Latch::LmIndex(index) => write!(f, "local-memory index {}", index.number()),
            Latch::XferIndex => f.write_str("XferIndex"),
            Latch::ByteIndex => f.write_str("ByteIndex"),
            Latch::CrcUnit => f.write_str("the CRC unit"),
            Latch::CrcRemainder => f.write_str("CRCRemainder"),
        }
    }
}

/// A broken rule of the pipeline or of the firmware's contract that shows in the instructions alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain the variants")]
pub enum Hazard {
    #[error("{latch} is used too soon after it is written: {} cycle(s) must lie between, so {cycles} more", latch.latency())]
    TooSoon { latch: Latch, cycles: u8 },
    #[error("local-memory index 0 is not ready until the fourth instruction of a program")]
    TooSoonAfterEntry,
    #[error("an indirect shift must come directly after the alu or alu_shf whose left operand is the amount")]
    NoShiftAmount,
    #[error("the amount of this indirect shift is a swapped operand, and it is not settled that this works")]
    SwappedShiftAmount,
    #[error("this must come directly after the instruction whose result supplies its sign or overrides")]
    NoPreviousResult,
    #[error("{0}")]
    BrokenSequence(&'static str),
    #[error("a defer slot cannot hold {0}")]
    InDeferSlot(&'static str),
    #[error("the program ends before this instruction's defer slots do")]
    MissingDeferSlots,
    #[error("transfer register {0} belongs to a command that has not been waited for")]
    TransferInUse(u8),
    #[error("signal {0} already belongs to a command that has not been waited for")]
    SignalInUse(u8),
    #[error("this waits for signal {0}, which no command will raise")]
    NeverSignalled(u8),
    #[error("control passes to the firmware while a command has not been waited for")]
    CommandOutstanding,
    #[error("{0} belongs to the firmware, and must not be written")]
    FirmwareRegister(Reg),
    #[error("CSR {0} belongs to the firmware, and must not be written")]
    FirmwareCsr(Csr),
    #[error("signal {0} belongs to the firmware")]
    FirmwareSignal(u8),
    #[error("it is not settled that the firmware leaves signal {0} free; signal 1 is")]
    UnsettledSignal(u8),
    #[error("the meaning of this word is undefined or not settled")]
    Unsettled,
    #[error("address {} is neither in the program nor an entry point of the firmware", .0.0)]
    NoSuchAddress(Address),
    #[error("execution runs past the last instruction, instead of branching to the done address")]
    RunsOffTheEnd,
    #[error("its error-correcting code is wrong, so this is not an image as a card receives it")]
    WrongEcc,
    #[error("an image must end with {PADDING_WORDS} nops, because the core fetches ahead")]
    NoPadding,
}

impl Hazard {
    /// Whether the instructions are wrong in any setting, rather than only as an offloaded program or
    /// for want of a settled fact.
    pub(crate) fn breaks_the_pipeline(self) -> bool {
        matches!(
            self,
            Hazard::TooSoon { .. }
                | Hazard::TooSoonAfterEntry
                | Hazard::NoShiftAmount
                | Hazard::NoPreviousResult
                | Hazard::BrokenSequence(_)
                | Hazard::InDeferSlot(_)
                | Hazard::MissingDeferSlots
                | Hazard::TransferInUse(_)
                | Hazard::SignalInUse(_)
        )
    }
}

/// A hazard and its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("word {word}: {hazard}")]
#[non_exhaustive]
pub struct Violation {
    /// The position in the image, from 0.
    pub word: usize,
    /// What is wrong there.
    pub hazard: Hazard,
}
