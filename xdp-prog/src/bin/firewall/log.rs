//! Tells of each drop through aya-log. That takes a ring buffer and global data, so no card can run it.

use aya_ebpf::{bindings::xdp_md, programs::XdpContext};
use aya_log_ebpf::info;

use crate::layout::{BLOCK_COUNTERS, Field, MALFORMED, link};

/// A packet's link, and then its source.
type Origin = [u32; 5];

/// Decides a packet, and returns its counter. Deciding and logging each take most of the stack, so each has a frame.
#[inline(always)]
pub fn around(context: &XdpContext) -> u32 {
    let mut origin = Origin::default();
    let counter = decide(context.ctx, &mut origin);
    if counter & 1 != 0 {
        dropped(context.ctx, counter, &origin);
    }
    counter
}

#[inline(never)]
fn decide(context: *mut xdp_md, origin: &mut Origin) -> u32 {
    crate::decide_and_count(&XdpContext::new(context), |record| {
        let word = |index| record.address(Field::Source6, index);
        *origin = [record.get(Field::Link), word(0), word(1), word(2), word(3)];
    })
}

#[inline(never)]
fn dropped(context: *mut xdp_md, counter: u32, origin: &Origin) {
    let (context, family) = (&XdpContext::new(context), origin[0] & (link::IPV4 | link::IPV6));
    let [address, port, signature] = BLOCK_COUNTERS;
    let reason = match counter {
        MALFORMED => return info!(context, "dropped a packet with malformed headers"),
        _ if family == 0 => return info!(context, "dropped a packet that is not IP"),
        _ if counter == address => "blocked address",
        _ if counter == port => "blocked port",
        _ if counter == signature => "signature in the payload",
        _ => "a rule, or the default",
    };
    let word = |index: usize| origin[1 + index].to_ne_bytes();
    if family == link::IPV4 {
        info!(context, "dropped a packet from {:i}: {}", word(0), reason);
    } else {
        let source: [u8; 16] = *[word(0), word(1), word(2), word(3)].as_flattened().first_chunk().unwrap();
        info!(context, "dropped a packet from {:i}: {}", source, reason);
    }
}
