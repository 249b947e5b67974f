//! The table of helpers. One that has no row cannot be analysed.

use super::Access::{Modify, Read, Write};
use super::Arg::{
    Any, Buffer, BufferOrNull, Context, Fixed, Int, Key, Map, Optional, Size, SizeOrZero, Socket, Value,
};
use super::Effect::{
    CallsBack, ChangesMap, Locks, Logs, MovesPacket, Other, Outputs, Random, ReadsClock, ReadsCpu,
    ReadsKernel, Redirects, TailCalls, WritesPacket,
};
use super::Replacement::{
    AtomicAdds, DirectAccess, InlineChecksum, InlineComparison, OneCpu, PerfEvent, PlainLoop, Removal,
    RouteMap, StaticCall, TickedClock, TransmitOrHost,
};
use super::{Arg, CardFeature, Effect, Helper, Replacement, Returns, Signature, SocketKind};
use crate::{MapOp, ProgramKind};

const PURE: Effect = Effect::None;

/// A helper of both kinds of program that returns a number.
const fn both(effect: Effect, args: &'static [Arg]) -> Signature {
    Signature {
        args,
        returns: Returns::Number,
        only_for: None,
        needs_gpl: false,
        reads_packet: false,
        releases: false,
        effect,
        card_feature: None,
        replacement: None,
    }
}

const fn xdp(effect: Effect, args: &'static [Arg]) -> Signature {
    Signature { only_for: Some(ProgramKind::Xdp), ..both(effect, args) }
}

const fn tc(effect: Effect, args: &'static [Arg]) -> Signature {
    Signature { only_for: Some(ProgramKind::Tc), ..both(effect, args) }
}

impl Signature {
    const fn returning(self, returns: Returns) -> Self {
        Self { returns, ..self }
    }

    const fn void(self) -> Self {
        self.returning(Returns::Nothing)
    }

    const fn gpl(self) -> Self {
        Self { needs_gpl: true, ..self }
    }

    const fn reading_packet(self) -> Self {
        Self { reads_packet: true, ..self }
    }

    const fn releasing(self) -> Self {
        Self { releases: true, ..self }
    }

    const fn on_card(self, feature: CardFeature) -> Self {
        Self { card_feature: Some(feature), ..self }
    }

    const fn replaced_by(self, replacement: Replacement) -> Self {
        Self { replacement: Some(replacement), ..self }
    }
}

const RING: Arg = Map(MapOp::Ring);
const END_RECORD: Signature = both(Outputs, &[Arg::Record, Any]).releasing().void().replaced_by(PerfEvent);
const CLOCK: Signature = both(ReadsClock, &[]).replaced_by(TickedClock);
const PROBE: Signature = both(ReadsKernel, &[Buffer(Write), SizeOrZero, Any]).gpl();
const FIND_SOCKET: Signature = both(Other, &[Context, Buffer(Read), SizeOrZero, Any, Any]).reading_packet();
const COOKIE: Signature =
    both(ReadsKernel, &[Socket, Buffer(Read), Size, Buffer(Read), Size]).reading_packet().gpl();

const fn raw_cookie(args: &'static [Arg]) -> Signature {
    both(ReadsKernel, args).reading_packet().gpl()
}

/// Gives each row's helper a constant of the row's name.
macro_rules! helpers {
    ($($name:ident => $signature:expr,)*) => {
        impl Helper {
            $(
                #[doc = concat!("The helper `", stringify!($name), "`.")]
                pub const $name: Self = Self::named(stringify!($name)).expect("Linux has such a helper");
            )*

            /// Every helper that has a [`signature`](Self::signature).
            pub const DESCRIBED: &[Self] = &[$(Self::$name),*];

            /// Its row in the table, if XDP or TC programs can call it and it is modelled.
            pub fn signature(self) -> Option<&'static Signature> {
                match self {
                    $(Self::$name => Some(&const { $signature }),)*
                    _ => None,
                }
            }
        }
    };
}

helpers! {
    // Maps.
    MAP_LOOKUP_ELEM => both(PURE, &[Map(MapOp::Lookup), Key])
        .reading_packet().returning(Returns::MapValue).on_card(CardFeature::Lookup),
    MAP_UPDATE_ELEM => both(ChangesMap, &[Map(MapOp::Update), Key, Value(Read), Any])
        .reading_packet().on_card(CardFeature::Update),
    MAP_DELETE_ELEM => both(ChangesMap, &[Map(MapOp::Update), Key])
        .reading_packet().on_card(CardFeature::Delete),
    MAP_LOOKUP_PERCPU_ELEM => both(PURE, &[Map(MapOp::LookupOnCpu), Key, Any])
        .reading_packet().returning(Returns::MapValue),
    MAP_PUSH_ELEM => both(ChangesMap, &[Map(MapOp::Push), Value(Read), Any]).reading_packet(),
    MAP_POP_ELEM => both(ChangesMap, &[Map(MapOp::Pop), Value(Write)]),
    MAP_PEEK_ELEM => both(PURE, &[Map(MapOp::Push), Value(Modify)]),
    SPIN_LOCK => both(Locks, &[Arg::Lock]).void().replaced_by(AtomicAdds),
    SPIN_UNLOCK => both(Locks, &[Arg::Unlock]).void().replaced_by(AtomicAdds),

    // Control.
    TAIL_CALL => both(TailCalls, &[Context, Map(MapOp::TailCall), Any]).void().replaced_by(StaticCall),
    LOOP => both(CallsBack, &[Any, Arg::Callback, Arg::CallbackData, Any]).replaced_by(PlainLoop),
    FOR_EACH_MAP_ELEM => both(CallsBack, &[Map(MapOp::ForEach), Arg::Callback, Arg::CallbackData, Any])
        .replaced_by(PlainLoop),
    ITER_NUM_NEW => both(PURE, &[Arg::NewIterator, Int, Int]).gpl().replaced_by(PlainLoop),
    ITER_NUM_NEXT => both(PURE, &[Arg::Iterator]).gpl().returning(Returns::NextNumber).replaced_by(PlainLoop),
    ITER_NUM_DESTROY => both(PURE, &[Arg::EndedIterator]).gpl().void().replaced_by(PlainLoop),

    // Timers.
    TIMER_INIT => both(Other, &[Arg::Timer, Map(MapOp::Timer), Any]).gpl(),
    TIMER_SET_CALLBACK => both(Other, &[Arg::Timer, Arg::Callback]).gpl(),
    TIMER_START => both(Other, &[Arg::Timer, Any, Any]).gpl(),
    TIMER_CANCEL => both(Other, &[Arg::Timer]).gpl(),

    // Output.
    PERF_EVENT_OUTPUT => both(Outputs, &[Context, Map(MapOp::Output), Any, Buffer(Read), SizeOrZero])
        .gpl().on_card(CardFeature::EventOutput),
    RINGBUF_OUTPUT => both(Outputs, &[RING, Buffer(Read), SizeOrZero, Any]).replaced_by(PerfEvent),
    RINGBUF_RESERVE => both(Outputs, &[RING, Arg::RecordSize, Any])
        .returning(Returns::Record).replaced_by(PerfEvent),
    RINGBUF_SUBMIT => END_RECORD,
    RINGBUF_DISCARD => END_RECORD,
    RINGBUF_QUERY => both(ReadsKernel, &[RING, Any]).replaced_by(PerfEvent),
    TRACE_PRINTK => both(Logs, &[Buffer(Read), Size, Optional, Optional, Optional]).gpl().replaced_by(Removal),
    TRACE_VPRINTK => both(Logs, &[Buffer(Read), Size, BufferOrNull(Read), SizeOrZero])
        .gpl().replaced_by(Removal),
    SNPRINTF => both(PURE, &[BufferOrNull(Modify), SizeOrZero, Arg::Text, BufferOrNull(Read), SizeOrZero])
        .gpl().replaced_by(Removal),

    // The machine.
    KTIME_GET_NS => CLOCK,
    KTIME_GET_BOOT_NS => CLOCK,
    KTIME_GET_COARSE_NS => CLOCK,
    KTIME_GET_TAI_NS => CLOCK,
    JIFFIES64 => CLOCK,
    GET_PRANDOM_U32 => both(Random, &[]).on_card(CardFeature::Random),
    GET_SMP_PROCESSOR_ID => both(ReadsCpu, &[]).replaced_by(OneCpu),
    GET_NUMA_NODE_ID => both(ReadsCpu, &[]).replaced_by(OneCpu),
    GET_CURRENT_PID_TGID => both(ReadsKernel, &[]),
    GET_CURRENT_TASK => both(ReadsKernel, &[]).gpl(),
    PROBE_READ_USER => PROBE,
    PROBE_READ_KERNEL => PROBE,
    PROBE_READ_USER_STR => PROBE,
    PROBE_READ_KERNEL_STR => PROBE,

    // Strings.
    STRNCMP => both(PURE, &[Buffer(Read), Size, Arg::Text]).replaced_by(InlineComparison),
    STRTOL => both(PURE, &[Buffer(Read), Size, Any, Fixed(Write, 8)]),
    STRTOUL => both(PURE, &[Buffer(Read), Size, Any, Fixed(Write, 8)]),

    // Forwarding and checksums.
    REDIRECT => both(Redirects, &[Any, Any]).replaced_by(TransmitOrHost),
    CSUM_DIFF => both(PURE, &[BufferOrNull(Read), SizeOrZero, BufferOrNull(Read), SizeOrZero, Any])
        .reading_packet().replaced_by(InlineChecksum),
    FIB_LOOKUP => both(ReadsKernel, &[Context, Buffer(Modify), Size, Any]).gpl().replaced_by(RouteMap),
    CHECK_MTU => both(ReadsKernel, &[Context, Any, Fixed(Modify, 4), Any, Any]).gpl(),

    // Sockets and SYN cookies.
    SK_LOOKUP_TCP => FIND_SOCKET.returning(Returns::NewSocket(SocketKind::Full)),
    SK_LOOKUP_UDP => FIND_SOCKET.returning(Returns::NewSocket(SocketKind::Full)),
    SKC_LOOKUP_TCP => FIND_SOCKET.returning(Returns::NewSocket(SocketKind::Common)),
    SK_RELEASE => both(Other, &[Socket]).releasing(),
    SK_FULLSOCK => tc(ReadsKernel, &[Socket]).returning(Returns::SameSocket(SocketKind::Full)),
    TCP_SOCK => tc(ReadsKernel, &[Socket]).returning(Returns::SameSocket(SocketKind::Tcp)),
    GET_LISTENER_SOCK => tc(ReadsKernel, &[Socket]).returning(Returns::OtherSocket),
    SK_ASSIGN => tc(Other, &[Context, Socket, Any]),
    TCP_CHECK_SYNCOOKIE => COOKIE,
    TCP_GEN_SYNCOOKIE => COOKIE,
    TCP_RAW_GEN_SYNCOOKIE_IPV4 => raw_cookie(&[Fixed(Read, 20), Buffer(Read), SizeOrZero]),
    TCP_RAW_GEN_SYNCOOKIE_IPV6 => raw_cookie(&[Fixed(Read, 40), Buffer(Read), SizeOrZero]),
    TCP_RAW_CHECK_SYNCOOKIE_IPV4 => raw_cookie(&[Fixed(Read, 20), Fixed(Read, 20)]),
    TCP_RAW_CHECK_SYNCOOKIE_IPV6 => raw_cookie(&[Fixed(Read, 40), Fixed(Read, 20)]),

    // XDP.
    XDP_ADJUST_HEAD => xdp(MovesPacket, &[Context, Int]).on_card(CardFeature::AdjustHead),
    XDP_ADJUST_TAIL => xdp(MovesPacket, &[Context, Int]).on_card(CardFeature::AdjustTail),
    XDP_ADJUST_META => xdp(MovesPacket, &[Context, Int]),
    XDP_GET_BUFF_LEN => xdp(PURE, &[Context]).replaced_by(DirectAccess),
    XDP_LOAD_BYTES => xdp(PURE, &[Context, Any, Buffer(Write), Size]).replaced_by(DirectAccess),
    XDP_STORE_BYTES => xdp(WritesPacket, &[Context, Any, Buffer(Read), Size]).replaced_by(DirectAccess),
    REDIRECT_MAP => xdp(Redirects, &[Map(MapOp::Redirect), Any, Any]).replaced_by(TransmitOrHost),

    // TC: the packet.
    SKB_LOAD_BYTES => tc(PURE, &[Context, Any, Buffer(Write), Size]).replaced_by(DirectAccess),
    SKB_LOAD_BYTES_RELATIVE => tc(PURE, &[Context, Any, Buffer(Write), Size, Any]),
    SKB_STORE_BYTES => tc(MovesPacket, &[Context, Any, Buffer(Read), Size, Any]).replaced_by(DirectAccess),
    SKB_PULL_DATA => tc(MovesPacket, &[Context, Any]).replaced_by(DirectAccess),
    SKB_ADJUST_ROOM => tc(MovesPacket, &[Context, Any, Any, Any]),
    SKB_CHANGE_HEAD => tc(MovesPacket, &[Context, Any, Any]),
    SKB_CHANGE_TAIL => tc(MovesPacket, &[Context, Any, Any]),
    SKB_CHANGE_PROTO => tc(MovesPacket, &[Context, Any, Any]),
    SKB_VLAN_PUSH => tc(MovesPacket, &[Context, Any, Any]),
    SKB_VLAN_POP => tc(MovesPacket, &[Context]),
    L3_CSUM_REPLACE => tc(MovesPacket, &[Context, Any, Any, Any, Any]).replaced_by(InlineChecksum),
    L4_CSUM_REPLACE => tc(MovesPacket, &[Context, Any, Any, Any, Any]).replaced_by(InlineChecksum),
    CSUM_UPDATE => tc(Other, &[Context, Any]).replaced_by(InlineChecksum),
    CSUM_LEVEL => tc(Other, &[Context, Any]),
    SKB_ECN_SET_CE => tc(WritesPacket, &[Context]),

    // TC: forwarding.
    CLONE_REDIRECT => tc(MovesPacket, &[Context, Any, Any]).replaced_by(TransmitOrHost),
    REDIRECT_PEER => tc(Redirects, &[Any, Any]).replaced_by(TransmitOrHost),
    REDIRECT_NEIGH => tc(Redirects, &[Any, BufferOrNull(Read), SizeOrZero, Any]).replaced_by(TransmitOrHost),
    SKB_GET_TUNNEL_KEY => tc(ReadsKernel, &[Context, Buffer(Write), Size, Any]),
    SKB_SET_TUNNEL_KEY => tc(Other, &[Context, Buffer(Read), Size, Any]),
    SKB_GET_TUNNEL_OPT => tc(ReadsKernel, &[Context, Buffer(Write), Size]),
    SKB_SET_TUNNEL_OPT => tc(Other, &[Context, Buffer(Read), Size]),
    SKB_GET_XFRM_STATE => tc(ReadsKernel, &[Context, Any, Buffer(Write), Size, Any]),

    // TC: what is known about the packet.
    SKB_CHANGE_TYPE => tc(Other, &[Context, Any]),
    SKB_SET_TSTAMP => tc(Other, &[Context, Any, Any]),
    GET_HASH_RECALC => tc(Other, &[Context]),
    SET_HASH => tc(Other, &[Context, Any]),
    SET_HASH_INVALID => tc(Other, &[Context]),
    GET_ROUTE_REALM => tc(ReadsKernel, &[Context]),
    GET_SOCKET_COOKIE => tc(ReadsKernel, &[Context]),
    GET_SOCKET_UID => tc(ReadsKernel, &[Context]),
    GET_CGROUP_CLASSID => tc(ReadsKernel, &[Context]),
    SKB_CGROUP_CLASSID => tc(ReadsKernel, &[Context]),
    SKB_CGROUP_ID => tc(ReadsKernel, &[Context]),
    SKB_ANCESTOR_CGROUP_ID => tc(ReadsKernel, &[Context, Any]),
    SKB_UNDER_CGROUP => tc(ReadsKernel, &[Context, Map(MapOp::TestCgroup), Any]),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_buffer_has_a_size_and_nothing_on_the_card_is_replaced() {
        for helper in Helper::DESCRIBED {
            let Signature { args, card_feature, replacement, .. } = helper.signature().unwrap();
            let buffers = args.iter().map(|arg| matches!(arg, Buffer(_) | BufferOrNull(_)));
            let sizes = args.iter().map(|arg| matches!(arg, Size | SizeOrZero));
            assert!([false].into_iter().chain(buffers).eq(sizes.chain([false])), "{helper}");
            assert!(card_feature.is_none() || replacement.is_none(), "{helper}");
        }
    }
}
