//! A packet inside its receive buffer, with the room that it has to grow and shrink.

use std::ops::Range;

use crate::Errno;

/// No helper may leave a packet shorter than its Ethernet header.
const MIN_LENGTH: usize = 14;

/// Where a packet lies in its buffer, and how far its ends may move. Offsets count from the buffer's start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    /// The offset of a packet that has just arrived.
    pub arrival: usize,
    /// The lowest offset that `bpf_xdp_adjust_head` may move its start to.
    pub min_start: usize,
    /// The highest such offset.
    pub max_start: usize,
    /// The offset that `bpf_xdp_adjust_tail` may grow its end to; `None` if the tail can only shrink.
    pub max_end: Option<usize>,
}

impl Room {
    /// As under `BPF_PROG_TEST_RUN`: a 4,096-byte page, less the kernel's records at both ends.
    pub const KERNEL: Self = Self { arrival: 256, min_start: 40, max_start: usize::MAX, max_end: Some(3776) };

    /// As in the CoreNIC firmware.
    pub const CARD: Self = Self { arrival: 136, min_start: 44, max_start: 248, max_end: None };
}

/// A packet and the buffer around it.
#[derive(Clone, Debug)]
pub struct Packet {
    room: Room,
    buffer: Vec<u8>,
    bounds: Range<usize>,
}

impl Packet {
    pub(crate) fn new(room: Room) -> Self {
        Self { room, buffer: vec![0; room.arrival], bounds: room.arrival..room.arrival }
    }

    pub(crate) fn fill(&mut self, bytes: &[u8], headroom: u8) {
        self.buffer.clear();
        self.buffer.resize(self.room.arrival, headroom);
        self.buffer.extend_from_slice(bytes);
        self.bounds = self.room.arrival..self.buffer.len();
    }

    /// The bytes from `data` to `data_end`.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.bounds.clone()]
    }

    /// The bytes from `data` to `data_end`, for writing.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.buffer[self.bounds.clone()]
    }

    /// The part of [`Self::bytes`] that `bpf_xdp_load_bytes` and `bpf_xdp_store_bytes` copy.
    pub fn range(&self, offset: u32, length: u32) -> Result<Range<usize>, Errno> {
        if offset.max(length) > 0xffff {
            return Err(Errno::Fault);
        }
        let range = offset as usize..(offset + length) as usize;
        if range.end <= self.bounds.len() { Ok(range) } else { Err(Errno::Invalid) }
    }

    /// The whole buffer: headroom, and everything that has been packet.
    pub fn buffer(&self) -> &[u8] {
        &self.buffer
    }

    /// The whole buffer, for writing.
    pub fn buffer_mut(&mut self) -> &mut [u8] {
        &mut self.buffer
    }

    /// Where the packet lies in [`Self::buffer`].
    pub fn bounds(&self) -> Range<usize> {
        self.bounds.clone()
    }

    /// Moves both ends, as microcode does by rewriting the packet's descriptor. They must lie in the buffer.
    pub fn set_bounds(&mut self, bounds: Range<usize>) -> Result<(), Errno> {
        self.buffer.get(bounds.clone()).ok_or(Errno::Fault)?;
        self.bounds = bounds;
        Ok(())
    }

    /// `bpf_xdp_adjust_head`: a negative `delta` uncovers headroom.
    pub fn adjust_head(&mut self, delta: i32) -> Result<(), Errno> {
        let start = self.bounds.start.checked_add_signed(delta as isize).ok_or(Errno::Invalid)?;
        let allowed = self.room.min_start..=self.room.max_start;
        if !allowed.contains(&start) || start + MIN_LENGTH > self.bounds.end {
            return Err(Errno::Invalid);
        }
        self.bounds.start = start;
        Ok(())
    }

    /// `bpf_xdp_adjust_tail`: a positive `delta` appends zeros.
    pub fn adjust_tail(&mut self, delta: i32) -> Result<(), Errno> {
        let end = self.bounds.end.checked_add_signed(delta as isize).ok_or(Errno::Invalid)?;
        let fits = self.room.max_end.map_or(delta < 0, |max_end| end <= max_end);
        if !fits || end < self.bounds.start + MIN_LENGTH {
            return Err(Errno::Invalid);
        }
        if delta > 0 {
            self.buffer.truncate(self.bounds.end);
            self.buffer.resize(end, 0);
        }
        self.bounds.end = end;
        Ok(())
    }
}
