//! The ways in which a run can go wrong.

use crate::profile::Helper;
use crate::{Address, Hazard, Reg};

/// What a program did that a card would not reliably do as meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain the variants")]
pub enum Problem {
    #[error(transparent)]
    Hazard(#[from] Hazard),
    #[error("{0} depends on an undefined value")]
    Undefined(&'static str),
    #[error("{reg} is local memory at {address:#x}, which belongs to the firmware and must not be written")]
    FirmwareMemory { reg: Reg, address: u32 },
    #[error("bits of packet vector word {0} that belong to the firmware have changed")]
    PacketVector(u8),
    #[error("{0:#x} is not an address in the packet's buffer")]
    NotInBuffer(u32),
    #[error(
        "this accesses bytes {start}..{end} of the packet as it arrived, but only 0..{length} are within reach"
    )]
    OutsidePacket { start: i64, end: i64, length: usize },
    #[error("{0:#x} is not an address in a map value that was looked up for this packet")]
    NotInValue(u64),
    #[error("this accesses bytes {start}..{end} of a map value of {size} bytes")]
    OutsideValue { start: usize, end: usize, size: usize },
    #[error(
        "the word at byte {0} of a map value is both added to and stored to, but counters are byte-reversed"
    )]
    CounterStored(usize),
    #[error("two commands in flight touch the same bytes, and no order between them is promised")]
    Unordered,
    #[error("the {} helper needs {need}", helper.name())]
    HelperArgument { helper: Helper, need: &'static str },
    #[error("no map has the id {0}")]
    NoSuchMap(u32),
    #[error("{0:#x} is not an exit code for this kind of program")]
    ExitCode(u32),
    #[error("the firmware does not allow {0}")]
    NotAllowed(&'static str),
    #[error("the simulator does not model {0}")]
    NotModelled(&'static str),
    #[error("a card cannot take a packet of {0} bytes")]
    PacketTooLong(usize),
    #[error("the program has not finished after {0} instructions")]
    Runaway(u64),
}

/// A problem, and the instruction at which it showed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("word {word} ({address}, `{text}`): {problem}")]
#[non_exhaustive]
pub struct Fault {
    /// The position in the image, from 0. For a helper call or the exit, that of the branch.
    pub word: usize,
    /// Its address in the code store.
    pub address: Address,
    /// Its disassembly.
    pub text: String,
    /// What went wrong.
    pub problem: Problem,
}
