//! The memory that commands reach: the packet's buffer, and the map values that helpers have found.
//!
//! A card keeps counters byte-reversed, because its atomic unit is big-endian, and the driver reverses
//! them again for the host. Nothing in an image says which words are counters. So the maps stay in
//! host order here, an addition is a host-order addition, and a word becomes a counter when it is first
//! added to. From then on it reads as undefined, and only zero may ever be stored in it: the two things
//! that would show its byte order.

use std::ops::Range;

use rustc_hash::FxHashMap;
use xdpfit_world::{MapId, ValueHandle, World};

use super::bits::Bits;
use super::fault::Problem;
use super::machine::Machine;
use crate::insn::{ByteOrder, Request};
use crate::{Command, CommandAddress, Profile};

/// The address of the packet's buffer: bit 31 and a packet number.
pub(super) const BUFFER_ADDRESS: u32 = 0x8155_0000;
const BUFFER_SIZE: u32 = 1 << 13;

/// Each value found has a window of the 40-bit address space to itself, so a stray address hits nothing.
const VALUE_WINDOW_BITS: u32 = 20;
const FIRST_VALUE_WINDOW: u64 = 0x1000;
/// A byte load fetches a whole word from its own address.
const VALUE_OVERREAD: usize = 3;

/// The most that one command moves.
const MAX_BYTES: usize = 128;

/// Where a command acts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum MemoryAddress {
    /// An offset in the packet's buffer.
    Buffer(usize),
    Value(ValueHandle, usize),
}

/// A command whose address and overrides have been read.
#[derive(Clone, Copy, Debug)]
pub(super) struct Access {
    pub(super) request: Request,
    place: MemoryAddress,
    xfer: usize,
}

impl Access {
    /// Whether the order of the two matters.
    pub(super) fn conflicts_with(&self, other: &Access) -> bool {
        let (ours, theirs) = match (self.place, other.place) {
            (MemoryAddress::Buffer(ours), MemoryAddress::Buffer(theirs)) => (ours, theirs),
            (MemoryAddress::Value(value, ours), MemoryAddress::Value(other, theirs)) if value == other => {
                (ours, theirs)
            }
            _ => return false,
        };
        let commute = matches!(
            (self.request, other.request),
            (Request::Read { .. }, Request::Read { .. }) | (Request::Add { .. }, Request::Add { .. })
        );
        !commute && ours < theirs + other.request.bytes() && theirs < ours + self.request.bytes()
    }
}

/// What the program has done to one word of a map's values, in any entry and for any packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum WordUse {
    Counter,
    Stored,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Memory {
    /// Where the packet lay on arrival, cut to the inline MTU.
    arrival: Range<usize>,
    /// The lowest offset written, which may lie in headroom that the packet has yet to grow into.
    lowest_write: usize,
    /// The end of the furthest read.
    highest_read: usize,
    /// Values for bytes past the end of the packet, by offset, while `overread` tries them.
    pub(super) assumed: Vec<(usize, u8)>,
    /// Whether this run has changed the world, so that it could not be repeated.
    pub(super) has_had_effects: bool,
    values: Vec<ValueHandle>,
    value_numbers: FxHashMap<ValueHandle, usize>,
    word_uses: FxHashMap<(MapId, usize), WordUse>,
}

impl Memory {
    pub(super) fn receive(&mut self, bounds: Range<usize>, profile: &Profile) {
        self.arrival = bounds.start..bounds.end.min(bounds.start + profile.inline_mtu as usize);
        self.lowest_write = bounds.start;
        (self.highest_read, self.has_had_effects) = (0, false);
        self.values.clear();
        self.value_numbers.clear();
    }

    /// Must come before any change to the world.
    pub(super) fn note_effect(&mut self) -> Result<(), Problem> {
        self.has_had_effects = true;
        if self.assumed.is_empty() {
            Ok(())
        } else {
            Err(Problem::NotModelled("effects that depend on junk"))
        }
    }

    /// The offsets past the end of the packet that this run has read, or read beyond.
    pub(super) fn past_the_end(&self) -> Range<usize> {
        self.arrival.end..self.highest_read
    }

    /// Checks that every write was to bytes that have been part of the packet.
    pub(super) fn check_headroom(&self, lowest_start: usize) -> Result<(), Problem> {
        if self.lowest_write < lowest_start {
            Err(self.outside_packet(self.lowest_write..lowest_start))
        } else {
            Ok(())
        }
    }

    fn outside_packet(&self, range: Range<usize>) -> Problem {
        let relative = |offset: usize| offset as i64 - self.arrival.start as i64;
        Problem::OutsidePacket {
            start: relative(range.start),
            end: relative(range.end),
            length: self.arrival.len(),
        }
    }

    /// The low and high words of a pointer to `value`. Both differ from value to value.
    pub(super) fn pointer_to(&mut self, value: ValueHandle) -> [u32; 2] {
        let number = *self.value_numbers.entry(value).or_insert(self.values.len());
        if number == self.values.len() {
            self.values.push(value);
        }
        [
            offset_in_window(number) as u32,
            ((FIRST_VALUE_WINDOW + number as u64) << (VALUE_WINDOW_BITS - 8)) as u32,
        ]
    }

    pub(super) fn buffer_place(address: u32) -> Result<MemoryAddress, Problem> {
        let offset = address.checked_sub(BUFFER_ADDRESS).filter(|&offset| offset < BUFFER_SIZE);
        Ok(MemoryAddress::Buffer(offset.ok_or(Problem::NotInBuffer(address))? as usize))
    }

    pub(super) fn value_place(&self, low: u32, high: u32) -> Result<MemoryAddress, Problem> {
        let address = (u64::from(high) << 8) + u64::from(low);
        let place = || {
            let number = (address >> VALUE_WINDOW_BITS).checked_sub(FIRST_VALUE_WINDOW)? as usize;
            let offset =
                (address as usize % (1 << VALUE_WINDOW_BITS)).checked_sub(offset_in_window(number))?;
            Some(MemoryAddress::Value(*self.values.get(number)?, offset))
        };
        place().ok_or(Problem::NotInValue(address))
    }

    /// Reads the operands and overrides of a command as it issues.
    #[inline(always)]
    pub(super) fn prepare(
        &self,
        command: Command,
        operands: [Bits; 2],
        machine: &Machine,
    ) -> Result<Access, Problem> {
        let overrides = if command.indirect_ref { machine.shared.previous_result } else { Bits::ZERO };
        let overrides = overrides.defined_under(Command::heeded_overrides(overrides.value));
        let request = command.request(overrides.ok_or(Problem::Undefined("the override of a command"))?);
        let request = request.ok_or(Problem::NotModelled("this command, or its overrides"))?;
        let [Some(first), Some(second)] = operands.map(Bits::defined) else {
            return Err(Problem::Undefined("the address of a command"));
        };
        let place = match command.address {
            CommandAddress::Sum(..) => Memory::buffer_place(first.wrapping_add(second))?,
            CommandAddress::Wide { .. } => self.value_place(second, first)?,
        };
        Ok(Access { request, place, xfer: command.xfer.into() })
    }

    /// Moves the data between memory and transfer registers.
    pub(super) fn perform(
        &mut self,
        access: Access,
        machine: &mut Machine,
        world: &mut World,
        profile: &Profile,
    ) -> Result<(), Problem> {
        let Access { request, place, xfer } = access;
        let registers = xfer..xfer + request.xfers();
        match (request, place) {
            (Request::Read { .. }, MemoryAddress::Buffer(start)) => {
                self.highest_read = self.highest_read.max(start + request.bytes())
            }
            (Request::Read { .. }, MemoryAddress::Value(..)) => {}
            _ => self.note_effect()?,
        }
        match request {
            Request::Read { order, .. } => {
                let (mut bytes, mut undefined) = ([0; MAX_BYTES], [0xff; MAX_BYTES]);
                let length = request.bytes();
                self.read(
                    place,
                    &mut bytes[..length],
                    &mut undefined[..length],
                    machine.lowest_start,
                    world,
                )?;
                let words = bytes.as_chunks().0.iter().zip(undefined.as_chunks().0);
                for (register, (&value, &undefined)) in machine.read_xfers()[registers].iter_mut().zip(words)
                {
                    let bits =
                        Bits { value: u32::from_le_bytes(value), undefined: u32::from_le_bytes(undefined) };
                    *register = in_order(bits, order);
                }
                Ok(())
            }
            Request::Write { order, .. } => {
                let mut bytes = [0; MAX_BYTES];
                let bytes = &mut bytes[..request.bytes()];
                let words = machine.write_xfers()[registers].iter().map(|&bits| in_order(bits, order));
                defined_bytes(words, bytes).ok_or(Problem::Undefined("the data that this writes"))?;
                self.write(place, bytes, world, profile)
            }
            Request::Add { constant: Some(constant), .. } => {
                self.add(place, request.bytes(), constant.into(), world)
            }
            Request::Add { constant: None, .. } => {
                let mut addend = [0; 8];
                defined_bytes(
                    machine.write_xfers()[registers].iter().copied(),
                    &mut addend[..request.bytes()],
                )
                .ok_or(Problem::Undefined("the addend"))?;
                self.add(place, request.bytes(), u64::from_le_bytes(addend), world)
            }
        }
    }

    /// Fills `bytes`, and clears those of `undefined` that stand for defined ones.
    pub(super) fn read(
        &self,
        place: MemoryAddress,
        bytes: &mut [u8],
        undefined: &mut [u8],
        lowest_start: usize,
        world: &World,
    ) -> Result<(), Problem> {
        let (source, defined, start) = match place {
            MemoryAddress::Buffer(start) => {
                (world.packet.buffer(), lowest_start.min(self.lowest_write)..self.arrival.end, start)
            }
            MemoryAddress::Value(handle, start) => {
                let value = world.maps.value(handle);
                if start >= value.len() || start + bytes.len() > value.len() + VALUE_OVERREAD {
                    return Err(Problem::OutsideValue { start, end: start + bytes.len(), size: value.len() });
                }
                (value, 0..value.len(), start)
            }
        };
        let available = defined.start.max(start)..defined.end.min(start + bytes.len());
        if !available.is_empty() {
            let filled = available.start - start..available.end - start;
            bytes[filled.clone()].copy_from_slice(&source[available.clone()]);
            undefined[filled].fill(0);
        }
        if let MemoryAddress::Buffer(_) = place {
            let read = start..start + bytes.len();
            for &(offset, value) in self.assumed.iter().filter(|(offset, _)| read.contains(offset)) {
                (bytes[offset - start], undefined[offset - start]) = (value, 0);
            }
        }
        if let MemoryAddress::Value(handle, _) = place {
            for word in available.start / 4..available.end.div_ceil(4) {
                if self.word_uses.get(&(handle.map, word)) == Some(&WordUse::Counter) {
                    undefined[(4 * word).max(start) - start..(4 * word + 4).min(available.end) - start]
                        .fill(0xff);
                }
            }
        }
        Ok(())
    }

    fn write(
        &mut self,
        place: MemoryAddress,
        bytes: &[u8],
        world: &mut World,
        profile: &Profile,
    ) -> Result<(), Problem> {
        match place {
            MemoryAddress::Buffer(start) => {
                let range = start..start + bytes.len();
                if start < self.arrival.start.min(profile.adjust_head.min_offset as usize)
                    || range.end > self.arrival.end
                {
                    return Err(self.outside_packet(range));
                }
                self.lowest_write = self.lowest_write.min(start);
                world.packet.buffer_mut()[range].copy_from_slice(bytes);
            }
            MemoryAddress::Value(handle, start) => {
                value_bytes(world, handle, start, bytes.len())?.copy_from_slice(bytes);
                self.note_store(handle.map, start, bytes)?;
            }
        }
        Ok(())
    }

    fn add(
        &mut self,
        place: MemoryAddress,
        size: usize,
        addend: u64,
        world: &mut World,
    ) -> Result<(), Problem> {
        let MemoryAddress::Value(handle, start) = place else {
            return Err(Problem::NotModelled("atomic additions outside map values"));
        };
        let counter = value_bytes(world, handle, start, size)?;
        if !start.is_multiple_of(size) {
            return Err(Problem::NotModelled("a misaligned atomic addition"));
        }
        let mut old = [0; 8];
        old[..size].copy_from_slice(counter);
        counter.copy_from_slice(&u64::from_le_bytes(old).wrapping_add(addend).to_le_bytes()[..size]);
        (start / 4..(start + size) / 4).try_for_each(|word| self.note_use(handle.map, word, WordUse::Counter))
    }

    /// Records that the program stored `bytes` at offset `start` of one of `map`'s values.
    pub(super) fn note_store(&mut self, map: MapId, start: usize, bytes: &[u8]) -> Result<(), Problem> {
        let mut non_zero = (start..).zip(bytes).filter(|&(_, &byte)| byte != 0);
        non_zero.try_for_each(|(offset, _)| self.note_use(map, offset / 4, WordUse::Stored))
    }

    fn note_use(&mut self, map: MapId, word: usize, kind: WordUse) -> Result<(), Problem> {
        let known = *self.word_uses.entry((map, word)).or_insert(kind);
        if known == kind { Ok(()) } else { Err(Problem::CounterStored(4 * word)) }
    }
}

fn offset_in_window(number: usize) -> usize {
    0x1000 + number % 61 * 0x408
}

fn value_bytes(
    world: &mut World,
    handle: ValueHandle,
    start: usize,
    length: usize,
) -> Result<&mut [u8], Problem> {
    let value = world.maps.value_mut(handle);
    let (end, size) = (start + length, value.len());
    value.get_mut(start..end).ok_or(Problem::OutsideValue { start, end, size })
}

/// Converts between a register and the little-endian reading of its bytes in memory.
fn in_order(bits: Bits, order: ByteOrder) -> Bits {
    if order == ByteOrder::Big { bits.map(u32::swap_bytes) } else { bits }
}

/// Fills `bytes` from little-endian `words`, if every byte needed is defined.
pub(super) fn defined_bytes(words: impl IntoIterator<Item = Bits>, bytes: &mut [u8]) -> Option<()> {
    let mut words = words.into_iter();
    for chunk in bytes.chunks_mut(4) {
        let word = words.next()?.defined_under(u32::MAX >> (32 - 8 * chunk.len()))?;
        chunk.copy_from_slice(&word.to_le_bytes()[..chunk.len()]);
    }
    Some(())
}
