//! The contract between an offloaded program and any firmware that the Linux driver accepts.
//!
//! What differs between firmwares is in [`Profile`](crate::Profile).

use std::ops::Range;

use xdpfit_world::{MapDef, MapId, OnCard};

use crate::{Gpr, LmIndex, Reg};

/// The register numbers, in each bank, that a program may write. The rest are the firmware's.
pub const PROGRAM_GPRS: Range<u8> = 0..23;
/// The register numbers that survive a helper call, besides [`STACK_BASE`] and [`PACKET_LENGTH`].
pub const PRESERVED_GPRS: Range<u8> = 12..20;
/// The transfer registers that a program may use.
pub const PROGRAM_XFERS: Range<u8> = 0..32;
/// The one signal that is known to be free.
pub const SIGNAL: u8 = 1;
/// The signals that are known not to be.
pub(crate) const FIRMWARE_SIGNALS: Range<u8> = 8..15;

/// On entry, the local-memory byte address of the stack, which extends upward. At a helper call it
/// must be the base of a frame.
pub const STACK_BASE: Gpr = Gpr::a(22);
/// Undefined on entry. At a helper call it must be the packet's length.
pub const PACKET_LENGTH: Gpr = Gpr::b(22);
/// Holds an [exit code](ExitCode) at the branch to the done address.
pub const RESULT: Gpr = Gpr::a(0);
/// Holds the absolute return address at the branch to a helper.
pub const RETURN_ADDRESS: Gpr = Gpr::b(0);
/// Holds the table id at the branch to a map helper.
pub const TABLE_ID: Gpr = Gpr::a(0);
/// Holds a [`PointerKind`] at the branch to the event output helper.
pub const EVENT_DATA_KIND: Gpr = Gpr::a(1);

/// The numbers of the registers with the low and high words of BPF register `register` at a helper
/// call. Arguments must be in both banks, and the result comes back in both.
pub const fn helper_gprs(register: u8) -> [u8; 2] {
    [2 * register, 2 * register + 1]
}

/// The id that `map`, one of an object's maps `defs`, has on the simulator and on a card that holds no others.
///
/// Tables are numbered from 1 in declaration order, as the firmware numbers them. Perf event arrays stay
/// on the host; their ids are the kernel's to give, and are taken to count from 1 as well. Global data has none.
pub fn map_number(defs: &[MapDef], map: MapId) -> Option<u32> {
    let sequence = numbering(defs.get(map.index())?)?;
    Some(defs[..=map.index()].iter().filter(|def| numbering(def) == Some(sequence)).count() as u32)
}

/// The two sequences of map numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Numbering {
    Tables,
    EventArrays,
}

pub(crate) fn numbering(def: &MapDef) -> Option<Numbering> {
    match def.kind.on_card() {
        OnCard::OnHost => Some(Numbering::EventArrays),
        _ => def.data.is_none().then_some(Numbering::Tables),
    }
}

/// Equals [`STACK_BASE`] on entry, and points at the key for a map helper.
pub const STACK_INDEX: LmIndex = LmIndex::I0;
/// Points at the packet vector, and must not change.
pub const PACKET_VECTOR_INDEX: LmIndex = LmIndex::I1;
/// Points at the value for the update helper.
pub const VALUE_INDEX: LmIndex = LmIndex::I2;
/// The cycles that must pass between a write to an index and its use. [`STACK_INDEX`] is written
/// just before entry, so they apply there too.
pub const INDEX_LATENCY: u8 = 3;

/// The packet's length under [`PACKET_LENGTH_MASK`]. Adjust it by adding to the whole word.
pub const PV_LENGTH: Reg = Reg::Lm(PACKET_VECTOR_INDEX, 0);
/// The address of the packet's first byte. Its low half is the offset in the buffer.
pub const PV_DATA: Reg = Reg::Lm(PACKET_VECTOR_INDEX, 2);
/// Has [`QUEUE_CHOSEN`] set once the program picks a receive queue.
pub const PV_FLAGS: Reg = Reg::Lm(PACKET_VECTOR_INDEX, 4);
/// Byte 0 is the chosen receive queue.
pub const PV_QUEUE: Reg = Reg::Lm(PACKET_VECTOR_INDEX, 6);
/// The bits of [`PV_LENGTH`] that are the length.
pub const PACKET_LENGTH_MASK: u32 = 0x3fff;
/// The bit of [`PV_FLAGS`] that says a queue was chosen.
pub const QUEUE_CHOSEN: u32 = 1 << 4;
/// Stands for a queue number that does not fit a byte; no card has this queue.
pub const QUEUE_OUT_OF_RANGE: u8 = 64;

/// No adjustment may leave a packet shorter than an Ethernet header.
pub const MIN_PACKET_LENGTH: u32 = 14;
/// The shortest frame that arrives from the wire.
pub const MIN_FRAME_LENGTH: u32 = 60;

/// What the firmware does with the packet, and which counter it bumps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ExitCode {
    /// Drop, and count an abort.
    Abort = 0x82,
    /// Drop.
    Drop = 0x22,
    /// Hand to the host.
    Pass = 0x11,
    /// Send back out of the ingress port.
    Transmit = 0x44,
    /// Drop without counting.
    Stolen = 0x02,
}

impl ExitCode {
    /// The code for the low word of an XDP program's r0. The card cannot redirect.
    pub const fn for_xdp(r0: u32) -> ExitCode {
        match r0 {
            1 => ExitCode::Drop,
            2 => ExitCode::Pass,
            3 => ExitCode::Transmit,
            _ => ExitCode::Abort,
        }
    }

    /// The code for the low word of a cls_bpf program's r0.
    pub const fn for_tc(r0: u32) -> ExitCode {
        match r0 {
            2 => ExitCode::Drop,
            4 | 5 => ExitCode::Stolen,
            7 => ExitCode::Transmit,
            _ => ExitCode::Pass,
        }
    }

    /// The value of [`RESULT`].
    pub const fn result(self) -> u32 {
        (self as u32) << 16
    }

    /// The code for a value of [`RESULT`].
    pub fn from_result(result: u32) -> Option<ExitCode> {
        [ExitCode::Abort, ExitCode::Drop, ExitCode::Pass, ExitCode::Transmit, ExitCode::Stolen]
            .into_iter()
            .find(|code| code.result() == result)
    }
}

/// Where the data of an event lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PointerKind {
    /// There is none.
    Null = 1,
    /// In a map value.
    MapValue = 4,
    /// In local memory.
    Stack = 6,
    /// In the packet.
    Packet = 8,
}

impl PointerKind {
    pub(crate) fn from_number(number: u32) -> Option<PointerKind> {
        let kinds = [PointerKind::Null, PointerKind::MapValue, PointerKind::Stack, PointerKind::Packet];
        kinds.into_iter().find(|&kind| kind as u32 == number)
    }
}
