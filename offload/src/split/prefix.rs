//! What the card puts in front of a packet that it hands over.
//!
//! | Offset | Bytes | |
//! | --: | --: | --- |
//! | 0 | 4 | [`MAGIC`] |
//! | 4 | 8 | The secret that the loader gave both halves |
//! | 12 | 2 | [`ETHER_TYPE`] |
//! | 14 | 2 | The number of the place where the host resumes; [`PASSED`] for none |
//! | 16 | | The state at that place |
//!
//! It reads as the Ethernet header of a frame for another host, of a type that no protocol has. So if the host's
//! half is missing, the network stack drops it.

use xdpfit_bpf::{Cond, Width};

use crate::ir::{Block, Builder, Location, Op, Space, Test, Var};

const MAGIC: [u8; 4] = *b"\x02xft";
/// IEEE 802's first local experimental type.
const ETHER_TYPE: [u8; 2] = [0x88, 0xb5];

pub(super) const SECRET_AT: i32 = 4;
pub(super) const PLACE_AT: i32 = 14;
pub(super) const HEADER_BYTES: u32 = 16;
/// The place of a packet that the card has passed, and has wrapped only because it looks like a hand-over.
pub(super) const PASSED: u64 = 0;

/// The fixed fields, with their offsets.
const MARKS: [(usize, &[u8]); 2] = [(12, &ETHER_TYPE), (0, &MAGIC)];

pub(super) const XDP_ABORTED: u64 = 0;
pub(super) const XDP_DROP: u64 = 1;
pub(super) const XDP_PASS: u64 = 2;
pub(super) const XDP_TX: u64 = 3;

/// Whether the host has work left to do on a packet that the card's half has passed.
pub fn is_hand_over(packet: &[u8]) -> bool {
    let place = packet.get(PLACE_AT as usize..HEADER_BYTES as usize);
    place.is_some_and(|place| place != [0, 0])
        && MARKS.iter().all(|&(at, mark)| packet[at..].starts_with(mark))
}

fn marks(data: Var) -> impl Iterator<Item = (Location, u64)> {
    let number = |mark: &[u8]| mark.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte));
    MARKS.into_iter().map(move |(at, mark)| (field(data, at as i32, mark.len() as u32), number(mark)))
}

pub(super) fn field(data: Var, offset: i32, bytes: u32) -> Location {
    Location { space: Space::Packet, base: data.into(), offset, bytes }
}

/// Goes on with the start of the packet if that has `bytes`, and otherwise jumps to `too_short`.
pub(super) fn packet_of_length(builder: &mut Builder<'_>, context: Var, bytes: u32, too_short: Block) -> Var {
    let [data, end] = builder.body.packet_fields(context.into()).map(|field| builder.load(field));
    let probe = builder.value(Op::displace(data, bytes.into()));
    builder.branch(Test::new(Width::W64, Cond::Gt, probe, end), too_short);
    data
}

/// Goes on with the start of the packet if that looks like a hand-over, and otherwise jumps to `ordinary`.
pub(super) fn recognize(builder: &mut Builder<'_>, context: Var, ordinary: Block) -> Var {
    let data = packet_of_length(builder, context, HEADER_BYTES, ordinary);
    for (field, mark) in marks(data) {
        let found = builder.load(field);
        builder.branch(Test::new(Width::W32, Cond::Ne, found, mark), ordinary);
    }
    data
}

pub(super) fn write_marks(builder: &mut Builder<'_>, data: Var) {
    marks(data).for_each(|(field, mark)| builder.store(field, mark));
}
