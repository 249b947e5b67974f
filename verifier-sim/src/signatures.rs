//! What the helpers of XDP and TC programs take and give. A helper that is not listed cannot be analysed.

use xdpfit_bpf::{Helper, MapKind, ProgramKind};

use crate::SocketKind;
use crate::walk::Access::{self, Modify, Read, Write};
use Arg::{
    Any, Buffer, BufferOrNull, Context, Fixed, Int, Key, Map, Optional, Size, SizeOrZero, Socket, Value,
};

/// What a helper demands of one argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arg {
    /// Anything that is initialized.
    Any,
    /// The same, of which the helper takes the low half.
    Int,
    /// Anything at all, since the helper may not use it.
    Optional,
    Context,
    /// A map of one of these types.
    Map(&'static [MapKind]),
    /// As many bytes as a key of that map.
    Key,
    /// As many bytes as a value of that map.
    Value(Access),
    /// This many bytes.
    Fixed(Access, u32),
    /// As many bytes as the next argument says.
    Buffer(Access),
    /// The same, or null if that is zero.
    BufferOrNull(Access),
    Size,
    SizeOrZero,
    /// The constant size of a record to reserve.
    RecordSize,
    /// A reserved record of a ring buffer.
    Record,
    Socket,
    /// A string in frozen data.
    Text,
    /// A spin lock to take.
    Lock,
    /// The spin lock that is held.
    Unlock,
}

/// What a helper leaves in R0. Every pointer may be null.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Returns {
    Nothing,
    Number,
    MapValue,
    /// A record of a ring buffer, which must be released.
    Record,
    /// A socket, which must be released.
    NewSocket(SocketKind),
    /// Another view of the socket that was passed.
    SameSocket(SocketKind),
    /// A socket that needs no release.
    OtherSocket,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Signature {
    pub(crate) args: &'static [Arg],
    pub(crate) returns: Returns,
    pub(crate) only_for: Option<ProgramKind>,
    pub(crate) needs_gpl: bool,
    /// Its buffers may be in the packet.
    pub(crate) reads_packet: bool,
    /// It invalidates every pointer to the packet.
    pub(crate) moves_packet: bool,
    /// It adds or removes entries of its map.
    pub(crate) changes_map: bool,
    /// It releases the record or socket that is passed.
    pub(crate) releases: bool,
}

impl Signature {
    pub(crate) fn of(helper: Helper) -> Option<&'static Self> {
        let name = helper.name()?;
        SIGNATURES.iter().find(|(known, _)| *known == name).map(|(_, signature)| signature)
    }

    const fn returning(self, returns: Returns) -> Self {
        Self { returns, ..self }
    }

    const fn gpl(self) -> Self {
        Self { needs_gpl: true, ..self }
    }

    const fn reading_packet(self) -> Self {
        Self { reads_packet: true, ..self }
    }

    const fn moving_packet(self) -> Self {
        Self { moves_packet: true, ..self }
    }

    const fn changing_map(self) -> Self {
        Self { changes_map: true, ..self }
    }

    const fn releasing(self) -> Self {
        Self { releases: true, ..self }
    }
}

/// A helper of both kinds of program that returns a number.
const fn both(args: &'static [Arg]) -> Signature {
    Signature {
        args,
        returns: Returns::Number,
        only_for: None,
        needs_gpl: false,
        reads_packet: false,
        moves_packet: false,
        changes_map: false,
        releases: false,
    }
}

const fn xdp(args: &'static [Arg]) -> Signature {
    Signature { only_for: Some(ProgramKind::Xdp), ..both(args) }
}

const fn tc(args: &'static [Arg]) -> Signature {
    Signature { only_for: Some(ProgramKind::Tc), ..both(args) }
}

macro_rules! maps {
    ($($kind:ident)|*) => { Map(&[$(MapKind::$kind),*]) };
}

const READABLE_MAP: Arg = maps!(
    HASH | ARRAY
        | PERCPU_HASH
        | PERCPU_ARRAY
        | LRU_HASH
        | LRU_PERCPU_HASH
        | LPM_TRIE
        | ARRAY_OF_MAPS
        | HASH_OF_MAPS
        | DEVMAP
        | DEVMAP_HASH
        | XSKMAP
        | SOCKMAP
        | SOCKHASH
);
const UPDATABLE_MAP: Arg =
    maps!(HASH | ARRAY | PERCPU_HASH | PERCPU_ARRAY | LRU_HASH | LRU_PERCPU_HASH | LPM_TRIE);
const PER_CPU_MAP: Arg = maps!(PERCPU_HASH | PERCPU_ARRAY | LRU_PERCPU_HASH);
const RING: Arg = maps!(RINGBUF);
const FIND_SOCKET: Signature = both(&[Context, Buffer(Read), SizeOrZero, Any, Any]).reading_packet();
const CHECK_COOKIE: Signature =
    both(&[Socket, Buffer(Read), Size, Buffer(Read), Size]).reading_packet().gpl();
const PROBE: Signature = both(&[Buffer(Write), SizeOrZero, Any]).gpl();

const SIGNATURES: &[(&str, Signature)] = &[
    // Maps.
    ("map_lookup_elem", both(&[READABLE_MAP, Key]).reading_packet().returning(Returns::MapValue)),
    ("map_lookup_percpu_elem", both(&[PER_CPU_MAP, Key, Any]).reading_packet().returning(Returns::MapValue)),
    ("map_update_elem", both(&[UPDATABLE_MAP, Key, Value(Read), Any]).reading_packet().changing_map()),
    ("map_delete_elem", both(&[UPDATABLE_MAP, Key]).reading_packet().changing_map()),
    (
        "map_push_elem",
        both(&[maps!(QUEUE | STACK | BLOOM_FILTER), Value(Read), Any]).reading_packet().changing_map(),
    ),
    ("map_pop_elem", both(&[maps!(QUEUE | STACK), Value(Write)]).changing_map()),
    ("map_peek_elem", both(&[maps!(QUEUE | STACK | BLOOM_FILTER), Value(Modify)])),
    ("spin_lock", both(&[Arg::Lock]).returning(Returns::Nothing)),
    ("spin_unlock", both(&[Arg::Unlock]).returning(Returns::Nothing)),
    ("tail_call", both(&[Context, maps!(PROG_ARRAY), Any]).moving_packet().returning(Returns::Nothing)),
    // Output.
    ("perf_event_output", both(&[Context, maps!(PERF_EVENT_ARRAY), Any, Buffer(Read), SizeOrZero]).gpl()),
    ("ringbuf_output", both(&[RING, Buffer(Read), SizeOrZero, Any])),
    ("ringbuf_reserve", both(&[RING, Arg::RecordSize, Any]).returning(Returns::Record)),
    ("ringbuf_submit", both(&[Arg::Record, Any]).releasing().returning(Returns::Nothing)),
    ("ringbuf_discard", both(&[Arg::Record, Any]).releasing().returning(Returns::Nothing)),
    ("ringbuf_query", both(&[RING, Any])),
    ("trace_printk", both(&[Buffer(Read), Size, Optional, Optional, Optional]).gpl()),
    ("trace_vprintk", both(&[Buffer(Read), Size, BufferOrNull(Read), SizeOrZero]).gpl()),
    ("snprintf", both(&[BufferOrNull(Modify), SizeOrZero, Arg::Text, BufferOrNull(Read), SizeOrZero]).gpl()),
    // The machine.
    ("ktime_get_ns", both(&[])),
    ("ktime_get_boot_ns", both(&[])),
    ("ktime_get_coarse_ns", both(&[])),
    ("ktime_get_tai_ns", both(&[])),
    ("jiffies64", both(&[])),
    ("get_prandom_u32", both(&[])),
    ("get_smp_processor_id", both(&[])),
    ("get_numa_node_id", both(&[])),
    ("get_current_pid_tgid", both(&[])),
    ("get_current_task", both(&[]).gpl()),
    ("probe_read_user", PROBE),
    ("probe_read_kernel", PROBE),
    ("probe_read_user_str", PROBE),
    ("probe_read_kernel_str", PROBE),
    ("strncmp", both(&[Buffer(Read), Size, Arg::Text])),
    ("strtol", both(&[Buffer(Read), Size, Any, Fixed(Write, 8)])),
    ("strtoul", both(&[Buffer(Read), Size, Any, Fixed(Write, 8)])),
    // Forwarding and checksums.
    ("redirect", both(&[Any, Any])),
    (
        "csum_diff",
        both(&[BufferOrNull(Read), SizeOrZero, BufferOrNull(Read), SizeOrZero, Any]).reading_packet(),
    ),
    ("fib_lookup", both(&[Context, Buffer(Modify), Size, Any]).gpl()),
    ("check_mtu", both(&[Context, Any, Fixed(Modify, 4), Any, Any]).gpl()),
    // Sockets and SYN cookies.
    ("sk_lookup_tcp", FIND_SOCKET.returning(Returns::NewSocket(SocketKind::Full))),
    ("sk_lookup_udp", FIND_SOCKET.returning(Returns::NewSocket(SocketKind::Full))),
    ("skc_lookup_tcp", FIND_SOCKET.returning(Returns::NewSocket(SocketKind::Common))),
    ("sk_release", both(&[Socket]).releasing()),
    ("sk_fullsock", tc(&[Socket]).returning(Returns::SameSocket(SocketKind::Full))),
    ("tcp_sock", tc(&[Socket]).returning(Returns::SameSocket(SocketKind::Tcp))),
    ("get_listener_sock", tc(&[Socket]).returning(Returns::OtherSocket)),
    ("sk_assign", tc(&[Context, Socket, Any])),
    ("tcp_check_syncookie", CHECK_COOKIE),
    ("tcp_gen_syncookie", CHECK_COOKIE),
    ("tcp_raw_gen_syncookie_ipv4", both(&[Fixed(Read, 20), Buffer(Read), SizeOrZero]).reading_packet().gpl()),
    ("tcp_raw_gen_syncookie_ipv6", both(&[Fixed(Read, 40), Buffer(Read), SizeOrZero]).reading_packet().gpl()),
    ("tcp_raw_check_syncookie_ipv4", both(&[Fixed(Read, 20), Fixed(Read, 20)]).reading_packet().gpl()),
    ("tcp_raw_check_syncookie_ipv6", both(&[Fixed(Read, 40), Fixed(Read, 20)]).reading_packet().gpl()),
    // XDP.
    ("xdp_adjust_head", xdp(&[Context, Int]).moving_packet()),
    ("xdp_adjust_tail", xdp(&[Context, Int]).moving_packet()),
    ("xdp_adjust_meta", xdp(&[Context, Int]).moving_packet()),
    ("xdp_get_buff_len", xdp(&[Context])),
    ("xdp_load_bytes", xdp(&[Context, Any, Buffer(Write), Size])),
    ("xdp_store_bytes", xdp(&[Context, Any, Buffer(Read), Size])),
    ("redirect_map", xdp(&[maps!(DEVMAP | DEVMAP_HASH | CPUMAP | XSKMAP), Any, Any])),
    // TC: the packet.
    ("skb_load_bytes", tc(&[Context, Any, Buffer(Write), Size])),
    ("skb_load_bytes_relative", tc(&[Context, Any, Buffer(Write), Size, Any])),
    ("skb_store_bytes", tc(&[Context, Any, Buffer(Read), Size, Any]).moving_packet()),
    ("skb_pull_data", tc(&[Context, Any]).moving_packet()),
    ("skb_adjust_room", tc(&[Context, Any, Any, Any]).moving_packet()),
    ("skb_change_head", tc(&[Context, Any, Any]).moving_packet()),
    ("skb_change_tail", tc(&[Context, Any, Any]).moving_packet()),
    ("skb_change_proto", tc(&[Context, Any, Any]).moving_packet()),
    ("skb_vlan_push", tc(&[Context, Any, Any]).moving_packet()),
    ("skb_vlan_pop", tc(&[Context]).moving_packet()),
    ("l3_csum_replace", tc(&[Context, Any, Any, Any, Any]).moving_packet()),
    ("l4_csum_replace", tc(&[Context, Any, Any, Any, Any]).moving_packet()),
    ("csum_update", tc(&[Context, Any])),
    ("csum_level", tc(&[Context, Any])),
    ("skb_ecn_set_ce", tc(&[Context])),
    // TC: forwarding.
    ("clone_redirect", tc(&[Context, Any, Any]).moving_packet()),
    ("redirect_peer", tc(&[Any, Any])),
    ("redirect_neigh", tc(&[Any, BufferOrNull(Read), SizeOrZero, Any])),
    ("skb_get_tunnel_key", tc(&[Context, Buffer(Write), Size, Any])),
    ("skb_set_tunnel_key", tc(&[Context, Buffer(Read), Size, Any])),
    ("skb_get_tunnel_opt", tc(&[Context, Buffer(Write), Size])),
    ("skb_set_tunnel_opt", tc(&[Context, Buffer(Read), Size])),
    ("skb_get_xfrm_state", tc(&[Context, Any, Buffer(Write), Size, Any])),
    // TC: what is known about the packet.
    ("skb_change_type", tc(&[Context, Any])),
    ("skb_set_tstamp", tc(&[Context, Any, Any])),
    ("get_hash_recalc", tc(&[Context])),
    ("set_hash", tc(&[Context, Any])),
    ("set_hash_invalid", tc(&[Context])),
    ("get_route_realm", tc(&[Context])),
    ("get_socket_cookie", tc(&[Context])),
    ("get_socket_uid", tc(&[Context])),
    ("get_cgroup_classid", tc(&[Context])),
    ("skb_cgroup_classid", tc(&[Context])),
    ("skb_cgroup_id", tc(&[Context])),
    ("skb_ancestor_cgroup_id", tc(&[Context, Any])),
    ("skb_under_cgroup", tc(&[Context, maps!(CGROUP_ARRAY), Any])),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_is_a_helper_and_every_buffer_has_a_size() {
        for (name, Signature { args, .. }) in SIGNATURES {
            assert!(Helper::from_name(name).is_some(), "{name}");
            let buffers = args.iter().map(|arg| matches!(arg, Buffer(_) | BufferOrNull(_)));
            let sizes = args.iter().map(|arg| matches!(arg, Size | SizeOrZero));
            assert!([false].into_iter().chain(buffers).eq(sizes.chain([false])), "{name}");
        }
    }
}
