//! The packet and maps that an XDP or TC program acts on.
//!
//! The BPF interpreter and the microengine simulator are compared by what they leave behind, so both
//! act on one [`World`]. Its operations succeed and fail as the kernel's helpers do.

mod contents;
mod creation;
mod map_def;
mod map_kind;
mod maps;
mod packet;
mod verdict;

pub use contents::{Contents, ContentsError, Entry};
pub use creation::InvalidMap;
pub use map_def::{MapDef, MapId};
pub use map_kind::{Holds, MapKind, MapOp, MapReplacement, OnCard, Storage};
pub use maps::{Maps, MapsTooLarge, ValueHandle};
pub use packet::{Packet, Room};
pub use verdict::{ProgramKind, Verdict};

/// Why a helper failed, as the kernel numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Errno {
    /// `ENOENT`.
    #[error("there is no such entry")]
    NoEntry = 2,
    /// `E2BIG`.
    #[error("the map has no room for it")]
    TooBig = 7,
    /// `EFAULT`.
    #[error("it lies outside the packet")]
    Fault = 14,
    /// `EEXIST`.
    #[error("the entry exists already")]
    Exists = 17,
    /// `EINVAL`.
    #[error("an argument is invalid")]
    Invalid = 22,
    /// `EOPNOTSUPP`.
    #[error("this type of map is not modelled")]
    Unsupported = 95,
}

/// What a helper leaves in R0: zero, or the negated error number as 64 bits.
pub fn helper_result(result: Result<(), Errno>) -> u64 {
    match result {
        Ok(()) => 0,
        Err(errno) => (errno as u64).wrapping_neg(),
    }
}

/// A record sent to user space by `bpf_perf_event_output`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// The perf event array that it was sent to.
    pub map: MapId,
    /// The program's own data.
    pub data: Vec<u8>,
    /// The leading packet bytes that the program asked to append.
    pub packet: Vec<u8>,
}

/// Everything that a program can observe or change.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct World {
    /// The current packet.
    pub packet: Packet,
    /// The maps, which keep their state from packet to packet.
    pub maps: Maps,
    /// The events sent while handling the current packet.
    pub events: Vec<Event>,
    /// The receive queue that the program chose for the current packet.
    pub queue: Option<u32>,
    random: fastrand::Rng,
}

impl World {
    /// A world with no packet yet, whose packets will have `room` to grow and shrink.
    pub fn new(maps: Maps, room: Room) -> Self {
        let random = fastrand::Rng::with_seed(0);
        Self { packet: Packet::new(room), maps, events: Vec::new(), queue: None, random }
    }

    /// Starts on a new packet, and forgets the last one's events and queue.
    pub fn receive(&mut self, bytes: &[u8]) {
        self.packet.fill(bytes);
        self.events.clear();
        self.queue = None;
    }

    /// `bpf_get_prandom_u32`. Every world gives the same sequence.
    pub fn prandom(&mut self) -> u32 {
        self.random.u32(..)
    }

    /// `bpf_perf_event_output`. Bits 32 to 51 of `flags` count the packet bytes to append.
    pub fn output_event(&mut self, map: MapId, flags: u64, data: &[u8]) -> Result<(), Errno> {
        if flags >> 52 != 0 {
            return Err(Errno::Invalid);
        }
        let packet = self.packet.bytes().get(..(flags >> 32) as usize).ok_or(Errno::Fault)?;
        self.events.push(Event { map, data: data.to_vec(), packet: packet.to_vec() });
        Ok(())
    }
}
