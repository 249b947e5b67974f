//! Sums a frame's bytes in a function of its own, reached by a BPF-to-BPF call.

#![no_std]
#![no_main]

mod checksum;

use aya_ebpf::{macros::xdp, programs::XdpContext};
use xdp_prog::Cursor;

const MAX_FRAME: usize = 1514;

#[xdp]
fn checksum_call(context: XdpContext) -> u32 {
    checksum::record(|| sum_bytes(Cursor::new(&context)))
}

#[inline(never)]
fn sum_bytes(frame: Cursor) -> u32 {
    frame.bytes(MAX_FRAME).fold(0, checksum::add)
}
