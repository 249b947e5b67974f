//! The interpreter's address space. The top byte of an address names its region.

use xdpfit_world::{ValueHandle, World};

use super::FaultKind;
use crate::{MapDef, MapId, ProgramKind, Size};

const REGION: u64 = 0xff << 56;
pub(super) const CONTEXT: u64 = 1 << 56;
const STACK: u64 = 2 << 56;
const PACKET: u64 = 3 << 56;
const MAP: u64 = 4 << 56 | FIRST;
/// Below the region come the map's index, and then an offset into all of its values laid end to end.
const MAP_VALUE: u64 = 5 << 56;
const VALUE_OFFSET_BITS: u32 = 40;
/// Where maps and their values start, so that a null test of only the low half goes as the verifier says.
const FIRST: u64 = 0x1000;

/// The size of `__sk_buff`, the larger context.
const CONTEXT_BYTES: u64 = 192;
const FRAME_BYTES: usize = 512;
/// Fills a new frame. A privileged program may read it, but must not count on zeros.
const JUNK: u8 = 0xa5;

pub(super) fn frame_pointer(frame: usize) -> u64 {
    STACK + ((frame + 1) * FRAME_BYTES) as u64
}

pub(super) fn map_pointer(map: MapId) -> u64 {
    MAP + u64::from(map.0)
}

pub(super) fn data_pointer(map: MapId, offset: u32) -> u64 {
    MAP_VALUE | u64::from(map.0) << VALUE_OFFSET_BITS | (FIRST + u64::from(offset))
}

pub(super) struct Memory<'a> {
    pub(super) world: &'a mut World,
    kind: ProgramKind,
    /// The live frames, outermost first.
    stack: Vec<u8>,
}

impl<'a> Memory<'a> {
    pub(super) fn new(kind: ProgramKind, world: &'a mut World) -> Self {
        Self { world, kind, stack: vec![JUNK; FRAME_BYTES] }
    }

    pub(super) fn set_frames(&mut self, frames: usize) {
        self.stack.resize(frames * FRAME_BYTES, JUNK);
    }

    /// The map that `pointer` stands for.
    pub(super) fn map(&self, pointer: u64) -> Option<(MapId, &MapDef)> {
        let id = MapId(u32::try_from(pointer.wrapping_sub(MAP)).ok()?);
        self.world.maps.contains(id).then(|| (id, self.world.maps.def(id)))
    }

    pub(super) fn value_pointer(&self, handle: ValueHandle) -> u64 {
        data_pointer(handle.map, 0)
            + u64::from(handle.cell) * u64::from(self.world.maps.def(handle.map).value_size)
    }

    /// The value that an address in the region of map values lies in, and the offset within it.
    fn value_at(&self, address: u64) -> Option<(ValueHandle, usize)> {
        let (map, def) = self.map(MAP + ((address - MAP_VALUE) >> VALUE_OFFSET_BITS))?;
        let offset = (address & ((1 << VALUE_OFFSET_BITS) - 1)).checked_sub(FIRST)?;
        let size = u64::from(def.value_size);
        let handle = ValueHandle { map, cell: offset.checked_div(size)?.try_into().ok()? };
        self.world.maps.holds(handle).then_some((handle, (offset % size) as usize))
    }

    pub(super) fn packet_offset(&self, address: u64) -> Option<usize> {
        (address & REGION == PACKET)
            .then(|| (address - PACKET) as usize)?
            .checked_sub(self.world.packet.bounds().start)
    }

    pub(super) fn bytes(&self, address: u64, length: usize) -> Result<&[u8], FaultKind> {
        let rest = match address & REGION {
            _ if length == 0 => return Ok(&[]),
            STACK => self.stack.get((address - STACK) as usize..),
            PACKET => self.packet_offset(address).and_then(|offset| self.world.packet.bytes().get(offset..)),
            MAP_VALUE => {
                self.value_at(address).map(|(handle, offset)| &self.world.maps.value(handle)[offset..])
            }
            _ => None,
        };
        rest.and_then(|rest| rest.get(..length)).ok_or(FaultKind::InvalidAccess(address))
    }

    fn bytes_mut(&mut self, address: u64, length: usize) -> Result<&mut [u8], FaultKind> {
        let rest = match address & REGION {
            STACK => self.stack.get_mut((address - STACK) as usize..),
            PACKET => {
                self.packet_offset(address).and_then(|offset| self.world.packet.bytes_mut().get_mut(offset..))
            }
            MAP_VALUE => {
                let value = self
                    .value_at(address)
                    .filter(|(handle, _)| !self.world.maps.def(handle.map).is_read_only());
                value.map(|(handle, offset)| &mut self.world.maps.value_mut(handle)[offset..])
            }
            _ => None,
        };
        rest.and_then(|rest| rest.get_mut(..length)).ok_or(FaultKind::InvalidAccess(address))
    }

    pub(super) fn load(&self, address: u64, size: Size) -> Result<u64, FaultKind> {
        if (CONTEXT..CONTEXT + CONTEXT_BYTES).contains(&address) {
            return self.load_context(address - CONTEXT, size);
        }
        let bytes = self.bytes(address, size.bytes() as usize)?;
        Ok(bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    pub(super) fn store(&mut self, address: u64, size: Size, value: u64) -> Result<(), FaultKind> {
        if (CONTEXT..CONTEXT + CONTEXT_BYTES).contains(&address) {
            return match (self.kind, address - CONTEXT, size) {
                (ProgramKind::Xdp, xdp_md::RX_QUEUE_INDEX, Size::Word) => {
                    self.world.queue = Some(value as u32);
                    Ok(())
                }
                (_, offset, _) => Err(FaultKind::UnsupportedField(offset)),
            };
        }
        let length = size.bytes() as usize;
        self.bytes_mut(address, length)?.copy_from_slice(&value.to_le_bytes()[..length]);
        Ok(())
    }

    /// The pointer fields are 32 bits wide in name only: the kernel turns their loads into 64-bit ones.
    /// The packet arrives as under `BPF_PROG_TEST_RUN`, on queue 0 of the loopback device.
    fn load_context(&self, offset: u64, size: Size) -> Result<u64, FaultKind> {
        use ProgramKind::{Tc, Xdp};
        let bounds = self.world.packet.bounds();
        Ok(match (self.kind, offset, size) {
            (Xdp, xdp_md::DATA | xdp_md::DATA_META, Size::Word)
            | (Tc, sk_buff::DATA | sk_buff::DATA_META, Size::Word) => PACKET + bounds.start as u64,
            (Xdp, xdp_md::DATA_END, Size::Word) | (Tc, sk_buff::DATA_END, Size::Word) => {
                PACKET + bounds.end as u64
            }
            (Xdp, xdp_md::INGRESS_IFINDEX, Size::Word) => 1,
            (Xdp, xdp_md::RX_QUEUE_INDEX, Size::Word) => 0,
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
    pub(super) const DATA: u64 = 76;
    pub(super) const DATA_END: u64 = 80;
    pub(super) const DATA_META: u64 = 140;
}
