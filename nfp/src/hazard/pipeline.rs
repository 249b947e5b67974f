//! What is still unsettled or in flight at one point of a path.
//!
//! Every field but `in_sequence` is a set of things that are not safe to touch, so the state at a
//! meeting of paths is their union.

use super::rules::unsettled_after_write;
use super::{Hazard, Latch, Word};
use crate::insn::Request;
use crate::profile::Helper;
use crate::{Command, Completion, Operation, Reg, Trust, abi};

/// Sets of read and write transfer registers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Transfers {
    filling: u64,
    draining: u64,
}

impl Transfers {
    fn union(self, other: Transfers) -> Transfers {
        Transfers { filling: self.filling | other.filling, draining: self.draining | other.draining }
    }

    fn refuse(self, read: u64, written: u64) -> Result<(), Hazard> {
        match self.filling & read | self.draining & written {
            0 => Ok(()),
            clash => Err(Hazard::TransferInUse(clash.trailing_zeros() as u8)),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Pipeline {
    /// Whether the next word directly follows the last one, in time as well as in the image.
    pub(super) in_sequence: bool,
    /// Byte k is the set of latches that will not have settled k cycles from now.
    unsettled: u64,
    /// The same, for the firmware's write before entry.
    unsettled_from_entry: u64,
    /// The signals of commands in flight. Bit 0 stands for commands that have none.
    signals: u16,
    by_signal: [Transfers; 16],
    /// The union of `by_signal`.
    transfers: Transfers,
}

impl Pipeline {
    pub(crate) fn at_entry(trust: Trust) -> Pipeline {
        // The open firmware sets the index in its last cycle. The driver may use it in its third word, so the
        // firmware of a card seems to set it earlier.
        let spare_cycles = u32::from(trust == Trust::Inferred);
        let unsettled = unsettled_after_write(Latch::LmIndex(abi::STACK_INDEX)) >> (8 * spare_cycles);
        Pipeline { unsettled, unsettled_from_entry: unsettled, ..Pipeline::default() }
    }

    /// Spends a cycle on `word`. The state moves on even if there is a hazard.
    #[inline(always)]
    pub(crate) fn issue(&mut self, word: &Word) -> Result<(), Hazard> {
        let Transfers { filling, draining } = self.transfers;
        if word.is_plain && self.unsettled | filling & word.xfers_read | draining & word.xfers_written == 0 {
            self.in_sequence = true;
            return Ok(());
        }
        self.issue_with_care(word)
    }

    fn issue_with_care(&mut self, word: &Word) -> Result<(), Hazard> {
        let fixed = if self.in_sequence { &word.hazard_in_sequence } else { &word.hazard_after_transfer };
        let result = match fixed {
            Some(hazard) => Err(*hazard),
            None if self.unsettled as u8 & word.latches_used != 0 => self.require_settled(word.latches_used),
            None => self.transfers.refuse(word.xfers_read, word.xfers_written),
        };
        self.unsettled = self.unsettled >> 8 | word.latches_written;
        self.unsettled_from_entry >>= 8;
        self.in_sequence = true;
        result
    }

    /// Checks an access to a transfer register that the word does not name.
    pub(crate) fn access_xfer(&self, number: u8, write: bool) -> Result<(), Hazard> {
        if write { self.transfers.refuse(0, 1 << number) } else { self.transfers.refuse(1 << number, 0) }
    }

    /// Puts a command in flight. One that is waited for in the same instruction takes its write
    /// registers only after its defer slots, and so never holds them.
    #[inline]
    pub(crate) fn send(&mut self, command: Command, request: Option<Request>) -> Result<(), Hazard> {
        let signal = match command.completion.signal() {
            Some(signal) => signal,
            None if command.operation == Operation::ADD_IMM || request.is_none() => return Ok(()),
            None => 0,
        };
        let count = request.map_or(0, Request::xfers);
        let registers = ((1u64 << count) - 1) << command.xfer;
        let wanted = match request {
            Some(Request::Read { .. }) => Transfers { filling: registers, draining: 0 },
            _ if matches!(command.completion, Completion::Wait { .. }) => Transfers::default(),
            _ => Transfers { filling: 0, draining: registers },
        };
        let before = (self.signals, self.transfers);
        self.signals |= 1 << signal;
        self.by_signal[usize::from(signal)] = self.by_signal[usize::from(signal)].union(wanted);
        self.transfers = self.transfers.union(wanted);
        if signal != 0 && before.0 >> signal & 1 != 0 {
            return Err(Hazard::SignalInUse(signal));
        }
        before.1.refuse(wanted.filling, 0)?;
        if count > 0 && usize::from(command.xfer) + count > abi::PROGRAM_XFERS.len() {
            return Err(Hazard::FirmwareRegister(Reg::Xfer(command.xfer.max(abi::PROGRAM_XFERS.end))));
        }
        Ok(())
    }

    pub(crate) fn signals_in_flight(&self) -> u16 {
        self.signals
    }

    /// The commands with these signals are complete.
    pub(crate) fn complete(&mut self, signals: u16) -> Result<(), Hazard> {
        let never_raised = signals & !self.signals;
        for signal in members(self.signals & signals) {
            self.by_signal[signal] = Transfers::default();
        }
        self.signals &= !signals;
        self.transfers =
            members(self.signals).fold(Transfers::default(), |all, signal| all.union(self.by_signal[signal]));
        members(never_raised).next().map_or(Ok(()), |signal| Err(Hazard::NeverSignalled(signal as u8)))
    }

    /// Control moves elsewhere, or the context swaps, at the cost of `lost_cycles`.
    pub(crate) fn transfer(&mut self, lost_cycles: u8) {
        self.unsettled >>= 8 * lost_cycles;
        self.unsettled_from_entry >>= 8 * lost_cycles;
        self.in_sequence = false;
    }

    /// The context sleeps until `signals` are raised, which outlasts every latency.
    pub(crate) fn sleep(&mut self, signals: u16) -> Result<(), Hazard> {
        self.transfer(Latch::CrcRemainder.latency());
        self.complete(signals)
    }

    /// Control passes to a helper, or with `None` to the done address.
    pub(crate) fn enter_firmware(&mut self, helper: Option<Helper>) -> Result<(), Hazard> {
        let bit = |index| Latch::LmIndex(index).bit();
        self.require_settled(match helper {
            None => 0,
            Some(Helper::Update) => bit(abi::STACK_INDEX) | bit(abi::VALUE_INDEX),
            Some(_) => bit(abi::STACK_INDEX),
        })?;
        if self.signals != 0 {
            return Err(Hazard::CommandOutstanding);
        }
        self.sleep(0)
    }

    /// Adds what is unsafe on another path to the same point.
    pub(super) fn join(&mut self, other: &Pipeline) {
        self.unsettled |= other.unsettled;
        self.unsettled_from_entry |= other.unsettled_from_entry;
        self.signals |= other.signals;
        self.transfers = self.transfers.union(other.transfers);
        for (ours, theirs) in self.by_signal.iter_mut().zip(other.by_signal) {
            *ours = ours.union(theirs);
        }
    }

    fn require_settled(&self, latches: u8) -> Result<(), Hazard> {
        let early = self.unsettled as u8 & latches;
        if early == 0 {
            return Ok(());
        }
        if self.unsettled_from_entry as u8 & early != 0 {
            return Err(Hazard::TooSoonAfterEntry);
        }
        let latch = Latch::ALL[early.trailing_zeros() as usize];
        let cycles = self.unsettled.to_le_bytes().iter().filter(|&&set| set & latch.bit() != 0).count();
        Err(Hazard::TooSoon { latch, cycles: cycles as u8 })
    }
}

fn members(mut set: u16) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let member = (set != 0).then(|| set.trailing_zeros() as usize)?;
        set &= set - 1;
        Some(member)
    })
}
