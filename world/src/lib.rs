//! The packet and maps that an XDP or TC program acts on.
//!
//! The BPF interpreter and the microengine simulator are compared by what they leave behind, so both
//! act on one [`World`]. Its operations succeed and fail as the kernel's helpers do.

mod contents;
mod creation;
mod data_type;
mod map_def;
mod map_kind;
mod maps;
mod packet;
mod redirect;
mod routes;
mod verdict;

pub use contents::{Contents, ContentsError, Entry};
pub use creation::InvalidMap;
pub use data_type::{DataType, Field, Shape};
pub use map_def::{Declaration, MapDef, MapId};
pub use map_kind::{Holds, MapKind, MapOp, MapReplacement, OnCard, Storage};
pub use maps::{Maps, MapsTooLarge, ValueHandle};
pub use packet::{Packet, Room};
pub use redirect::Redirect;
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
    /// `EAGAIN`.
    #[error("the ring buffer is full")]
    Again = 11,
    /// `EFAULT`.
    #[error("it lies outside the packet")]
    Fault = 14,
    /// `EEXIST`.
    #[error("the entry exists already")]
    Exists = 17,
    /// `EINVAL`.
    #[error("an argument is invalid")]
    Invalid = 22,
    /// `ENOSPC`.
    #[error("the map has no room for it")]
    NoSpace = 28,
    /// `EOPNOTSUPP`.
    #[error("this type of map is not modelled")]
    Unsupported = 95,
    /// `EAFNOSUPPORT`.
    #[error("there is no such family of addresses")]
    NoSuchFamily = 97,
}

impl Errno {
    /// What a helper that fails with it leaves in R0: the negated number, as 64 bits.
    pub fn as_result(self) -> u64 {
        (self as u64).wrapping_neg()
    }
}

/// What a helper leaves in R0: zero, or the negated error number as 64 bits.
pub fn helper_result(result: Result<(), Errno>) -> u64 {
    result.map_or_else(Errno::as_result, |()| 0)
}

/// A record sent to user space by `bpf_perf_event_output`, or through a ring buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// The perf event array or ring buffer that it was sent to.
    pub map: MapId,
    /// The program's own data.
    pub data: Vec<u8>,
    /// The leading packet bytes that the program asked to append.
    pub packet: Vec<u8>,
}

impl Event {
    /// A record with no packet bytes.
    pub fn new(map: MapId, data: Vec<u8>) -> Self {
        Self { map, data, packet: Vec::new() }
    }
}

/// Everything that a program can observe or change.
///
/// Packets arrive as under `BPF_PROG_TEST_RUN`, on queue 0 of the loopback device. Only the caller changes
/// that, the clock and the CPU.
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
    /// The target that the program chose for the current packet. It counts only if the verdict redirects.
    pub redirect: Option<Redirect>,
    /// The time in nanoseconds, on every clock.
    pub clock: u64,
    /// The number of the one CPU.
    pub cpu: u32,
    /// The index of the interface that packets arrive on.
    pub ifindex: u32,
    /// The receive queue that packets arrive on.
    pub rx_queue: u32,
    /// Whether `bpf_fib_lookup` makes up a route, or a failure, from what it is asked. If not, it answers
    /// that forwarding is disabled, as Linux does by default.
    pub makes_up_routes: bool,
    /// The byte that fills a new stack frame. A privileged program may read it, but must not count on it.
    pub stack_junk: u8,
    /// The byte that fills the headroom of each packet.
    pub headroom_junk: u8,
    random: fastrand::Rng,
    fixed_random: Option<u32>,
}

impl World {
    /// A world with no packet yet, whose packets will have `room` to grow and shrink.
    pub fn new(maps: Maps, room: Room) -> Self {
        Self {
            packet: Packet::new(room),
            maps,
            events: Vec::new(),
            queue: None,
            redirect: None,
            clock: 1_000_000_000,
            cpu: 0,
            ifindex: 1,
            rx_queue: 0,
            makes_up_routes: false,
            stack_junk: 0xa5,
            headroom_junk: 0,
            random: fastrand::Rng::with_seed(0),
            fixed_random: None,
        }
    }

    /// Starts on a new packet, and forgets the last one's events, queue and redirect.
    pub fn receive(&mut self, bytes: &[u8]) {
        self.packet.fill(bytes, self.headroom_junk);
        self.events.clear();
        (self.queue, self.redirect) = (None, None);
    }

    /// `bpf_get_prandom_u32`. Every world gives the same sequence.
    pub fn prandom(&mut self) -> u32 {
        self.fixed_random.unwrap_or_else(|| self.random.u32(..))
    }

    /// Makes every random number `number`, or with `None` resumes the sequence. A compiler may drop a draw
    /// that is not used, and so shift the sequence.
    pub fn fix_random(&mut self, number: Option<u32>) {
        self.fixed_random = number;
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
