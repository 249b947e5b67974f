//! Sums a frame's bytes in a bounded loop.

#![no_std]
#![no_main]

mod checksum;

use aya_ebpf::{macros::xdp, programs::XdpContext};
use xdp_prog::Cursor;

const MAX_FRAME: usize = 1514;

#[xdp]
fn checksum_loop(context: XdpContext) -> u32 {
    checksum::record(|| Cursor::new(&context).bytes(MAX_FRAME).fold(0, checksum::add))
}
