//! The interpreter's address space. The top byte of an address names its region.

use std::collections::BTreeMap;

use xdpfit_world::{Event, ValueHandle, World};

use super::FaultKind;
use crate::{Holds, MapDef, MapId, MapOp, ProgramKind, Size, Slot};

const REGION: u64 = 0xff << 56;
const CONTEXT: u64 = 1 << 56;
const STACK: u64 = 2 << 56;
const PACKET: u64 = 3 << 56;
const MAP: u64 = 4 << 56;
/// Below the region come the map's index, and then an offset into all of its values laid end to end.
const MAP_VALUE: u64 = 5 << 56;
/// Below the region come the number of a ring buffer's record, and then an offset into it.
const RECORD: u64 = 6 << 56;
/// The same for the key that is lent to the callback of each frame.
const KEY: u64 = 7 << 56;
const FUNCTION: u64 = 8 << 56;
const OFFSET_BITS: u32 = 36;

/// The first address of a region. Its low half is not zero and tells the region too, so that a test of only
/// that half goes as it does in the kernel.
const fn start(region: u64) -> u64 {
    region | ((region >> 56) * 0x1100_0000)
}

pub(super) const CONTEXT_POINTER: u64 = start(CONTEXT);

/// The size of `__sk_buff`, the larger context.
const CONTEXT_BYTES: u64 = 192;
const FRAME_BYTES: usize = 512;
/// What a ring buffer keeps in front of each record.
const RECORD_HEADER: u64 = 8;

pub(super) fn frame_pointer(frame: usize) -> u64 {
    start(STACK) + ((frame + 1) * FRAME_BYTES) as u64
}

pub(super) fn map_pointer(map: MapId) -> u64 {
    start(MAP) + u64::from(map.0)
}

pub(super) fn data_pointer(map: MapId, offset: u32) -> u64 {
    part_pointer(MAP_VALUE, map.index()) + u64::from(offset)
}

pub(super) fn function_pointer(function: Slot) -> u64 {
    start(FUNCTION) + u64::from(function.0)
}

pub(super) fn function_at(pointer: u64) -> Option<Slot> {
    u32::try_from(pointer.wrapping_sub(start(FUNCTION))).ok().map(Slot)
}

/// The start of a map's values, a record or a key. An index that is too large gives an address of none.
fn part_pointer(region: u64, index: usize) -> u64 {
    start(region) | ((index as u64) << OFFSET_BITS).min(!REGION >> OFFSET_BITS << OFFSET_BITS)
}

/// The index of the map, record or key that an address lies in, and the offset within it.
fn part_at(address: u64) -> (usize, usize) {
    let index = ((address & !REGION) >> OFFSET_BITS) as usize;
    (index, address.wrapping_sub(part_pointer(address & REGION, index)) as usize)
}

/// A record that has been reserved in a ring buffer.
struct Record {
    /// Its bytes, until it is submitted or discarded.
    event: Option<Event>,
    /// Its place among the world's events. A reader gets records in the order of their reservation.
    position: usize,
}

pub(super) struct Memory<'a> {
    pub(super) world: &'a mut World,
    pub(super) kind: ProgramKind,
    /// The live frames, outermost first.
    stack: Vec<u8>,
    records: Vec<Record>,
    /// The bytes that this packet has taken of each ring buffer. The reader empties them between packets.
    ring_use: BTreeMap<MapId, u64>,
    /// By frame.
    keys: BTreeMap<usize, Vec<u8>>,
}

impl<'a> Memory<'a> {
    pub(super) fn new(kind: ProgramKind, world: &'a mut World) -> Self {
        let stack = vec![world.stack_junk; FRAME_BYTES];
        Self { world, kind, stack, records: Vec::new(), ring_use: BTreeMap::new(), keys: BTreeMap::new() }
    }

    pub(super) fn set_frames(&mut self, frames: usize) {
        self.stack.resize(frames * FRAME_BYTES, self.world.stack_junk);
    }

    /// Gives `key` an address, until the next is lent for the same frame.
    pub(super) fn lend_key(&mut self, frame: usize, key: Vec<u8>) -> u64 {
        self.keys.insert(frame, key);
        part_pointer(KEY, frame)
    }

    /// The address of a new record, filled with zeros, if the ring buffer has room for it.
    pub(super) fn reserve_record(&mut self, map: MapId, size: u64) -> Option<u64> {
        let used = self.ring_use.entry(map).or_default();
        let needed = size.checked_next_multiple_of(8)?.checked_add(*used + RECORD_HEADER)?;
        *used = Some(needed).filter(|&needed| needed < self.world.maps.def(map).ring_bytes())?;
        let event = Some(Event::new(map, vec![0; size as usize]));
        self.records.push(Record { event, position: self.world.events.len() });
        Some(part_pointer(RECORD, self.records.len() - 1))
    }

    pub(super) fn end_record(&mut self, address: u64, submits: bool) -> Result<(), FaultKind> {
        let (index, _) = part_at(address);
        let record = self.records.get_mut(index).filter(|_| address == part_pointer(RECORD, index));
        let ended = record.and_then(|record| Some((record.position, record.event.take()?)));
        let (position, event) = ended.ok_or(FaultKind::InvalidAccess(address))?;
        if submits {
            self.world.events.insert(position.min(self.world.events.len()), event);
            self.records[index..].iter_mut().for_each(|later| later.position += 1);
        }
        Ok(())
    }

    /// The map that `pointer` stands for, if a helper can do `op` with it here.
    pub(super) fn map_for(&self, op: MapOp, pointer: u64) -> Result<MapId, FaultKind> {
        let (map, def) = self.map(pointer).ok_or(FaultKind::NotAMap)?;
        let is_modelled = !matches!(def.kind.holds(), Holds::Sockets | Holds::Other) || op == MapOp::Ring;
        if def.kind.supports(op) && is_modelled { Ok(map) } else { Err(FaultKind::UnsupportedMap(def.kind)) }
    }

    /// The map that `pointer` stands for.
    pub(super) fn map(&self, pointer: u64) -> Option<(MapId, &MapDef)> {
        let id = MapId(u32::try_from(pointer.wrapping_sub(start(MAP))).ok()?);
        self.world.maps.contains(id).then(|| (id, self.world.maps.def(id)))
    }

    pub(super) fn value_pointer(&self, handle: ValueHandle) -> u64 {
        data_pointer(handle.map, 0)
            + u64::from(handle.cell) * u64::from(self.world.maps.def(handle.map).value_size)
    }

    /// The value that an address in the region of map values lies in, and the offset within it.
    fn value_at(&self, address: u64) -> Option<(ValueHandle, usize)> {
        let (index, offset) = part_at(address);
        let ((map, def), offset) = (self.map(map_pointer(MapId(index as u32)))?, offset as u64);
        let size = u64::from(def.value_size);
        let handle = ValueHandle { map, cell: offset.checked_div(size)?.try_into().ok()? };
        self.world.maps.holds(handle).then_some((handle, (offset % size) as usize))
    }

    pub(super) fn packet_pointer(&self) -> u64 {
        start(PACKET) + self.world.packet.bounds().start as u64
    }

    pub(super) fn packet_offset(&self, address: u64) -> Option<usize> {
        let offset = address.checked_sub(self.packet_pointer()).filter(|_| address & REGION == PACKET);
        offset.map(|offset| offset as usize)
    }

    pub(super) fn bytes(&self, address: u64, length: usize) -> Result<&[u8], FaultKind> {
        let rest = match address & REGION {
            _ if length == 0 => return Ok(&[]),
            STACK => self.stack.get(address.wrapping_sub(start(STACK)) as usize..),
            PACKET => self.packet_offset(address).and_then(|offset| self.world.packet.bytes().get(offset..)),
            MAP_VALUE => {
                self.value_at(address).map(|(handle, offset)| &self.world.maps.value(handle)[offset..])
            }
            RECORD => {
                let (index, offset) = part_at(address);
                self.records.get(index).and_then(|record| record.event.as_ref()?.data.get(offset..))
            }
            KEY => {
                let (frame, offset) = part_at(address);
                self.keys.get(&frame).and_then(|key| key.get(offset..))
            }
            _ => None,
        };
        rest.and_then(|rest| rest.get(..length)).ok_or(FaultKind::InvalidAccess(address))
    }

    fn bytes_mut(&mut self, address: u64, length: usize) -> Result<&mut [u8], FaultKind> {
        let rest = match address & REGION {
            STACK => self.stack.get_mut(address.wrapping_sub(start(STACK)) as usize..),
            PACKET => {
                self.packet_offset(address).and_then(|offset| self.world.packet.bytes_mut().get_mut(offset..))
            }
            MAP_VALUE => {
                let value = self
                    .value_at(address)
                    .filter(|(handle, _)| !self.world.maps.def(handle.map).is_read_only());
                value.map(|(handle, offset)| &mut self.world.maps.value_mut(handle)[offset..])
            }
            RECORD => {
                let (index, offset) = part_at(address);
                self.records.get_mut(index).and_then(|record| record.event.as_mut()?.data.get_mut(offset..))
            }
            _ => None,
        };
        rest.and_then(|rest| rest.get_mut(..length)).ok_or(FaultKind::InvalidAccess(address))
    }

    pub(super) fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), FaultKind> {
        self.bytes_mut(address, bytes.len()).map(|place| place.copy_from_slice(bytes))
    }

    pub(super) fn load(&self, address: u64, size: Size) -> Result<u64, FaultKind> {
        if (CONTEXT_POINTER..CONTEXT_POINTER + CONTEXT_BYTES).contains(&address) {
            return self.load_context(address - CONTEXT_POINTER, size);
        }
        let bytes = self.bytes(address, size.bytes() as usize)?;
        Ok(bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    pub(super) fn store(&mut self, address: u64, size: Size, value: u64) -> Result<(), FaultKind> {
        if (CONTEXT_POINTER..CONTEXT_POINTER + CONTEXT_BYTES).contains(&address) {
            return match (self.kind, address - CONTEXT_POINTER, size) {
                (ProgramKind::Xdp, xdp_md::RX_QUEUE_INDEX, Size::Word) => {
                    self.world.queue = Some(value as u32);
                    Ok(())
                }
                (_, offset, _) => Err(FaultKind::UnsupportedField(offset)),
            };
        }
        self.write(address, &value.to_le_bytes()[..size.bytes() as usize])
    }

    /// The pointer fields are 32 bits wide in name only: the kernel turns their loads into 64-bit ones.
    fn load_context(&self, offset: u64, size: Size) -> Result<u64, FaultKind> {
        use ProgramKind::{Tc, Xdp};
        let bounds = self.world.packet.bounds();
        Ok(match (self.kind, offset, size) {
            (Xdp, xdp_md::DATA | xdp_md::DATA_META, Size::Word)
            | (Tc, sk_buff::DATA | sk_buff::DATA_META, Size::Word) => start(PACKET) + bounds.start as u64,
            (Xdp, xdp_md::DATA_END, Size::Word) | (Tc, sk_buff::DATA_END, Size::Word) => {
                start(PACKET) + bounds.end as u64
            }
            (Xdp, xdp_md::INGRESS_IFINDEX, Size::Word) | (Tc, sk_buff::IFINDEX, Size::Word) => {
                self.world.ifindex.into()
            }
            (Xdp, xdp_md::RX_QUEUE_INDEX, Size::Word) => self.world.rx_queue.into(),
            (Tc, sk_buff::LEN..sk_buff::PKT_TYPE, _) => size.truncate(bounds.len() as u64 >> (8 * offset)),
            _ => return Err(FaultKind::UnsupportedField(offset)),
        })
    }
}

mod xdp_md {
    pub(super) const DATA: u64 = 0;
    pub(super) const DATA_END: u64 = 4;
    pub(super) const DATA_META: u64 = 8;
    pub(super) const INGRESS_IFINDEX: u64 = 12;
    pub(super) const RX_QUEUE_INDEX: u64 = 16;
}

mod sk_buff {
    pub(super) const LEN: u64 = 0;
    pub(super) const PKT_TYPE: u64 = 4;
    pub(super) const IFINDEX: u64 = 40;
    pub(super) const DATA: u64 = 76;
    pub(super) const DATA_END: u64 = 80;
    pub(super) const DATA_META: u64 = 140;
}
