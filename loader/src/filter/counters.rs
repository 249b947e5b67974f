//! The filter's counters.

use super::layout::Tally;
use super::{Filter, Table};

/// A kind of packet that the filter counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Counter {
    /// Passed to the host.
    Pass,
    /// Dropped, for any reason.
    Drop,
    /// Dropped for its source address.
    DropAddress,
    /// Dropped for its destination port.
    DropPort,
    /// Dropped for its payload.
    DropSignature,
    /// Dropped for headers that could not be followed.
    DropMalformed,
    /// TCP to or from port 80, whatever its verdict.
    Web,
}

impl Counter {
    /// Every counter.
    pub const ALL: &[Self] = &[
        Self::Pass,
        Self::Drop,
        Self::DropAddress,
        Self::DropPort,
        Self::DropSignature,
        Self::DropMalformed,
        Self::Web,
    ];

    /// Its name in reports, such as `drop_address`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Drop => "drop",
            Self::DropAddress => "drop_address",
            Self::DropPort => "drop_port",
            Self::DropSignature => "drop_signature",
            Self::DropMalformed => "drop_malformed",
            Self::Web => "web",
        }
    }

    /// What it is the sum of. The program adds a drop only to its reason, which saves it a lookup.
    fn tallies(self) -> &'static [Tally] {
        match self {
            Self::Pass => &[Tally::Pass],
            Self::Drop => &[Tally::DropAddress, Tally::DropPort, Tally::DropSignature, Tally::DropMalformed],
            Self::DropAddress => &[Tally::DropAddress],
            Self::DropPort => &[Tally::DropPort],
            Self::DropSignature => &[Tally::DropSignature],
            Self::DropMalformed => &[Tally::DropMalformed],
            Self::Web => &[Tally::Web],
        }
    }
}

/// An amount of traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// The number of packets.
    pub packets: u64,
    /// Their bytes, from the Ethernet header on.
    pub bytes: u64,
}

impl Filter {
    /// Reads every counter. One that cannot be read is `None`.
    pub fn counters(&self) -> Vec<(Counter, Option<Traffic>)> {
        let read = |index: usize| {
            let value = self.map(Table::Counters).get(&(index as u32).to_ne_bytes()).ok()??;
            let [packets, bytes] =
                [value.first_chunk()?, value.last_chunk()?].map(|&half| u64::from_ne_bytes(half));
            Some(Traffic { packets, bytes })
        };
        let tallies: [_; super::layout::TALLIES] = std::array::from_fn(read);
        Counter::ALL.iter().map(|&counter| (counter, total(counter, &tallies))).collect()
    }
}

fn total(counter: Counter, tallies: &[Option<Traffic>]) -> Option<Traffic> {
    counter.tallies().iter().try_fold(Traffic::default(), |sum, &tally| {
        let Traffic { packets, bytes } = tallies[tally as usize]?;
        Some(Traffic { packets: sum.packets.wrapping_add(packets), bytes: sum.bytes.wrapping_add(bytes) })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_total_is_unknown_if_a_part_is() {
        let mut tallies = [Some(Traffic { packets: 1, bytes: 60 }); 6];
        assert_eq!(total(Counter::Drop, &tallies), Some(Traffic { packets: 4, bytes: 240 }));
        tallies[Tally::DropPort as usize] = None;
        assert_eq!(total(Counter::Drop, &tallies), None);
        assert_eq!(total(Counter::Pass, &tallies), Some(Traffic { packets: 1, bytes: 60 }));
    }
}
