//! Sums a frame's first 64 bytes with no loop, as programs had to before Linux 5.3. A shorter frame adds nothing.

#![no_std]
#![no_main]

mod checksum;

use aya_ebpf::{bindings::xdp_action::XDP_PASS, macros::xdp, programs::XdpContext};
use xdp_prog::Cursor;

#[xdp]
fn checksum_unrolled(context: XdpContext) -> u32 {
    let Some(bytes) = Cursor::new(&context).take::<64>() else {
        return XDP_PASS;
    };
    checksum::record(|| {
        let mut sum = 0;
        macro_rules! add_eight_bytes_from {
            ($($start:literal)*) => { $(add_eight_bytes_from!($start: 0 1 2 3 4 5 6 7);)* };
            ($start:literal: $($index:literal)*) => { $(sum = checksum::add(sum, bytes[$start + $index]);)* };
        }
        add_eight_bytes_from!(0 8 16 24 32 40 48 56);
        sum
    })
}
