//! The fields of contexts and sockets that programs may access, by their offsets in Linux's UAPI structs.

use xdpfit_bpf::{Attach, Program, ProgramKind};

use crate::{Region, SocketKind};

/// What reading a field gives.
#[derive(Clone, Copy)]
pub(crate) enum Field {
    Number,
    Pointer(Region),
    PointerOrNull(Region),
}

/// The field of `region` that may be accessed as `size` bytes at `offset`.
pub(crate) fn find(program: &Program, region: Region, offset: i64, size: u32, write: bool) -> Option<Field> {
    if offset % i64::from(size) != 0 {
        return None;
    }
    match (region, program.kind) {
        (Region::Socket(kind), _) => {
            (!write && has_socket_field(kind, offset, size)).then_some(Field::Number)
        }
        (_, ProgramKind::Xdp) => xdp_md(offset, size, write, program.section_kind().attach == Attach::DevMap),
        (_, ProgramKind::Tc) => sk_buff(offset, size, write),
    }
}

fn xdp_md(offset: i64, size: u32, write: bool, runs_on_devmap: bool) -> Option<Field> {
    match (offset, size, write) {
        (0, 4, false) => Some(Field::Pointer(Region::Packet)),
        (4, 4, false) => Some(Field::Pointer(Region::PacketEnd)),
        (8, 4, false) => Some(Field::Pointer(Region::PacketMeta)),
        // ingress_ifindex; rx_queue_index, which only an offloaded program may write; egress_ifindex.
        (12, 4, false) | (16, 4, _) => Some(Field::Number),
        (20, 4, false) if runs_on_devmap => Some(Field::Number),
        _ => None,
    }
}

fn sk_buff(offset: i64, size: u32, write: bool) -> Option<Field> {
    let is_number = match (offset, size, write) {
        (76, 4, false) => return Some(Field::Pointer(Region::Packet)),
        (80, 4, false) => return Some(Field::Pointer(Region::PacketEnd)),
        (140, 4, false) => return Some(Field::Pointer(Region::PacketMeta)),
        (168, 8, false) => return Some(Field::PointerOrNull(Region::Socket(SocketKind::Common))),
        // cb
        (48..68, _, _) => offset + i64::from(size) <= 68,
        // mark, queue_mapping, priority, tc_index, tc_classid; tstamp
        (8 | 12 | 32 | 44 | 72, 4, true) | (152, 8, _) => true,
        // len to tc_classid, napi_id, wire_len and gso_segs, gso_size
        (0..76 | 84..88 | 160..168 | 176..180, ..=4, false) => true,
        // tstamp_type, hwtstamp
        (180, 1, false) | (184, 8, false) => true,
        _ => false,
    };
    is_number.then_some(Field::Number)
}

fn has_socket_field(kind: SocketKind, offset: i64, size: u32) -> bool {
    match kind {
        // type, protocol, mark and priority
        SocketKind::Common if (8..24).contains(&offset) => false,
        SocketKind::Common | SocketKind::Full => match offset {
            // bound_dev_if, mark and priority
            0..4 | 16..24 => size == 4,
            // The padding after dst_port.
            50..52 => false,
            _ => (0..80).contains(&offset) && size <= 4,
        },
        // bytes_received and bytes_acked
        SocketKind::Tcp if (80..96).contains(&offset) => size == 8,
        SocketKind::Tcp => (0..112).contains(&offset) && size == 4,
        SocketKind::Xdp => (offset, size) == (0, 4),
        _ => false,
    }
}
