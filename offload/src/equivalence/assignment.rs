//! What decides a run, as variables that the solver can set.
//!
//! A map entry is named by the order in which the program asks for it, not by its key. So it stays the
//! answer to the same lookup when a change to the packet changes the key.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::RangeInclusive;

use fastrand::Rng;
use rustc_hash::FxBuildHasher;
use xdpfit_bpf::MapId;

/// From a bare Ethernet header to more than a full frame.
const LENGTHS: RangeInclusive<u64> = 14..=2047;
/// Room for any headers, and for a loop over some payload.
const USUAL_LENGTHS: RangeInclusive<u64> = 192..=320;
/// A century in nanoseconds is less than this, so no clock has the top bits set.
const CLOCK_BITS: u64 = (1 << 62) - 1;

/// The entry for the `ordinal`th distinct key that a run uses in `map`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Answer {
    pub(super) map: MapId,
    pub(super) ordinal: u32,
}

/// One thing that a run depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Variable {
    /// The length of the packet.
    Length,
    /// A byte of the packet as it arrives.
    PacketByte(u32),
    /// Whether the entry exists.
    IsPresent(Answer),
    /// A byte of the entry's value.
    ValueByte(Answer, u32),
    /// Whether a hash table has no room for another entry.
    IsFull(MapId),
    /// The time in nanoseconds.
    Clock,
    /// The result of the nth call of `bpf_get_prandom_u32`.
    Random(u32),
}

impl Variable {
    /// The bits that can be set in it.
    pub(super) fn bits(self) -> u64 {
        match self {
            Self::Length => LENGTHS.end().next_power_of_two() - 1,
            Self::PacketByte(_) | Self::ValueByte(..) => 0xff,
            Self::IsPresent(_) | Self::IsFull(_) => 1,
            Self::Clock => CLOCK_BITS,
            Self::Random(_) => u32::MAX.into(),
        }
    }

    /// The value closest to `wanted` that it can have.
    pub(super) fn nearest(self, wanted: u64) -> u64 {
        match self {
            Self::Length => (wanted as i64).clamp(*LENGTHS.start() as i64, *LENGTHS.end() as i64) as u64,
            _ => wanted & self.bits(),
        }
    }
}

/// A value for every variable: some are fixed, and the seed gives the rest.
#[derive(Clone, Debug, Default)]
pub(super) struct Assignment {
    pub(super) seed: u64,
    pub(super) fixed: BTreeMap<Variable, u64>,
}

impl Assignment {
    /// Random numbers that depend only on the seed and `variable`.
    pub(super) fn rng(&self, variable: Variable) -> Rng {
        Rng::with_seed(FxBuildHasher.hash_one((self.seed, variable)))
    }

    /// The value of a variable that is not a byte of the packet or of a value.
    pub(super) fn get(&self, variable: Variable) -> u64 {
        self.fixed.get(&variable).copied().unwrap_or_else(|| match variable {
            Variable::Length => self.rng(variable).u64(USUAL_LENGTHS),
            Variable::IsFull(_) => 0,
            _ => self.rng(variable).u64(..) & variable.bits(),
        })
    }

    pub(super) fn packet(&self) -> Vec<u8> {
        self.bytes(Variable::PacketByte, self.get(Variable::Length) as u32)
    }

    pub(super) fn value(&self, answer: Answer, size: u32) -> Vec<u8> {
        self.bytes(|offset| Variable::ValueByte(answer, offset), size)
    }

    fn bytes(&self, variable: impl Fn(u32) -> Variable, length: u32) -> Vec<u8> {
        let mut bytes = filler(&mut self.rng(variable(0)), length as usize);
        for (fixed, &value) in self.fixed.range(variable(0)..variable(length)) {
            if let Variable::PacketByte(offset) | Variable::ValueByte(_, offset) = *fixed {
                bytes[offset as usize] = value as u8;
            }
        }
        bytes
    }
}

/// Bytes that no comparison has asked for. Uniform ones seldom make a carry, a zero or a small count.
fn filler(rng: &mut Rng, length: usize) -> Vec<u8> {
    const EXTREMES: [u8; 6] = [0, 0, 0x7f, 0x80, 0xff, 0xff];
    let style = rng.u8(..8);
    let byte = |offset: usize| match style {
        0 => 0,
        1 => 0xff,
        2 => EXTREMES[rng.usize(..EXTREMES.len())],
        3 if offset.is_multiple_of(4) => rng.u8(..4),
        3 => 0,
        _ => rng.u8(..),
    };
    (0..length).map(byte).collect()
}
