//! Tells of each drop through aya-log. That takes a ring buffer and global data, so no card can run it.

use core::net::Ipv6Addr;

use aya_ebpf::programs::XdpContext;
use aya_log_ebpf::info;

use crate::headers::Address;
use crate::layout::Tally;

#[inline(always)]
pub fn outcome(context: &XdpContext, outcome: Tally, source: Address) {
    let reason = match outcome {
        Tally::Pass | Tally::Web => return,
        Tally::DropAddress => "blocked address",
        Tally::DropPort => "blocked port",
        Tally::DropSignature => "signature in the payload",
        Tally::DropMalformed => return info!(context, "dropped a packet with malformed headers"),
    };
    let bits = source.into_iter().fold(0, |bits, word| bits << 32 | u128::from(u32::from_be(word)));
    info!(context, "dropped a packet from {:i}: {}", Ipv6Addr::from_bits(bits).to_canonical(), reason);
}
