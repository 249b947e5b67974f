//! From what a packet takes of a microengine to packets a second.
//!
//! An engine's threads hide each other's waits, so issue cycles set the rate until something that the engines
//! share is full. The model and its figures follow Krude et al., "Determination of Throughput Guarantees for
//! Processor-based SmartNICs" (CoNEXT 2021); `docs/rate.md` says which were measured.
//!
//! ```
//! use xdpfit_nfp::rate::{Card, Limit, Work};
//!
//! let rate = Card::default().rate(Work::of_cycles(1786), 60);
//! assert_eq!((rate.packets_per_second, rate.limit), (20e6, Limit::Engines));
//! ```

use std::fmt;
use std::ops::AddAssign;

use serde::Deserialize;

/// What a frame takes on the wire besides its bytes: the check sequence, the preamble and the gap.
const FRAME_OVERHEAD: u64 = 24;
/// The shortest frame, less its check sequence. A shorter one is padded.
pub const MIN_FRAME: u32 = 60;

/// What a program does for a packet, or for several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Work {
    /// Issue cycles, without the firmware's or the helpers'.
    pub cycles: u64,
    /// Calls of the firmware's helpers.
    pub helper_calls: u64,
    /// Commands that read a map value.
    pub map_reads: u64,
    /// Atomic adds.
    pub atomic_adds: u64,
}

impl Work {
    /// Issue cycles, and nothing else.
    pub fn of_cycles(cycles: u64) -> Self {
        Self { cycles, ..Self::default() }
    }

    /// Applies `combine` to each pair of figures.
    pub fn zip(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            cycles: combine(self.cycles, other.cycles),
            helper_calls: combine(self.helper_calls, other.helper_calls),
            map_reads: combine(self.map_reads, other.map_reads),
            atomic_adds: combine(self.atomic_adds, other.atomic_adds),
        }
    }
}

impl AddAssign for Work {
    fn add_assign(&mut self, other: Self) {
        *self = self.zip(other, u64::saturating_add);
    }
}

/// The figures of a card that set its rate: the table `[rate]` of a profile. The default is an Agilio CX 2x40.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Card {
    /// The microengines that run the program.
    pub engines: u32,
    /// Their clock.
    pub clock_mhz: u32,
    /// The firmware's own cycles for each packet.
    pub base_cycles: u32,
    /// The cycles of a call of a helper.
    pub helper_cycles: u32,
    /// The most packets a second that the card takes with any program.
    pub max_packets: u64,
    /// The most reads of map values a second.
    pub max_map_reads: u64,
    /// The most atomic adds a second.
    pub max_atomic_adds: u64,
    /// The speed of the port.
    pub line_gbps: u32,
}

impl Default for Card {
    fn default() -> Self {
        Self {
            engines: 50,
            clock_mhz: 800,
            base_cycles: 214,
            helper_cycles: 100,
            max_packets: 54_400_000,
            max_map_reads: 197_400_000,
            max_atomic_adds: 248_500_000,
            line_gbps: 40,
        }
    }
}

/// What is full at a rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limit {
    /// The microengines' issue cycles.
    Engines,
    /// The memory that holds the maps.
    Memory,
    /// The rest of the card.
    Card,
    /// The port.
    Line,
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Engines => "engines",
            Self::Memory => "memory",
            Self::Card => "card",
            Self::Line => "line",
        })
    }
}

/// A ceiling on packets a second.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rate {
    /// The ceiling.
    pub packets_per_second: f64,
    /// What sets it.
    pub limit: Limit,
}

/// Packets that have been added up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    packets: u64,
    wire_bytes: u64,
    work: Work,
}

impl Traffic {
    /// Adds a frame of `length` bytes, less its check sequence, that took `work`.
    pub fn add(&mut self, work: Work, length: usize) {
        self.packets += 1;
        self.wire_bytes += (length as u64).max(MIN_FRAME.into()) + FRAME_OVERHEAD;
        self.work += work;
    }

    /// The mean of the packets' issue cycles, unless there are none.
    pub fn mean_cycles(&self) -> Option<f64> {
        (self.packets > 0).then(|| self.work.cycles as f64 / self.packets as f64)
    }
}

/// The frames of `length` bytes that fill a line each second.
pub fn line_rate(gbps: u32, length: u32) -> f64 {
    f64::from(gbps) * 1e9 / 8.0 / (u64::from(length.max(MIN_FRAME)) + FRAME_OVERHEAD) as f64
}

impl Card {
    /// Whether a figure that rates are proportional to is zero.
    pub fn is_impossible(&self) -> bool {
        [self.engines, self.clock_mhz, self.line_gbps].contains(&0)
            || [self.max_packets, self.max_map_reads, self.max_atomic_adds].contains(&0)
    }

    /// The rate of frames of `length` bytes that each take `work`.
    pub fn rate(&self, work: Work, length: usize) -> Rate {
        let mut traffic = Traffic::default();
        traffic.add(work, length);
        self.rate_of(&traffic)
    }

    /// The rate of `traffic`, repeated for ever. There must be a packet in it.
    pub fn rate_of(&self, traffic: &Traffic) -> Rate {
        let Traffic { packets, wire_bytes, work } = *traffic;
        let cycles = f64::from(self.base_cycles) * packets as f64
            + f64::from(self.helper_cycles) * work.helper_calls as f64
            + work.cycles as f64;
        // How often a second each part can do what all of the traffic asks of it.
        let repetitions = [
            (Limit::Engines, f64::from(self.engines) * f64::from(self.clock_mhz) * 1e6 / cycles),
            (Limit::Memory, self.max_map_reads as f64 / work.map_reads as f64),
            (Limit::Memory, self.max_atomic_adds as f64 / work.atomic_adds as f64),
            (Limit::Card, self.max_packets as f64 / packets as f64),
            (Limit::Line, f64::from(self.line_gbps) * 1e9 / 8.0 / wire_bytes as f64),
        ];
        let slower = |one: (Limit, f64), other: (Limit, f64)| if other.1 < one.1 { other } else { one };
        let (limit, least) = repetitions.into_iter().fold(repetitions[0], slower);
        Rate { packets_per_second: least * packets as f64, limit }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_sets_the_rate_in_turn() {
        let millions = |work, length| {
            let Rate { packets_per_second, limit } = Card::default().rate(work, length);
            ((packets_per_second / 1e5).round() / 10.0, limit)
        };
        let light = Work::of_cycles(20);
        assert_eq!(millions(light, 60), (54.4, Limit::Card));
        assert_eq!(millions(light, 1514), (3.3, Limit::Line));
        assert_eq!(millions(Work { helper_calls: 8, ..light }, 60), (38.7, Limit::Engines));
        assert_eq!(millions(Work { map_reads: 10, ..light }, 60), (19.7, Limit::Memory));
        assert_eq!(millions(Work { atomic_adds: 10, ..light }, 60), (24.9, Limit::Memory));
    }

    #[test]
    fn a_mix_has_the_rate_of_its_mean_packet() {
        let mut traffic = Traffic::default();
        [786, 2786].into_iter().for_each(|cycles| traffic.add(Work::of_cycles(cycles), 60));
        assert_eq!(Card::default().rate_of(&traffic).packets_per_second, 20e6);
    }
}
