//! The filter that rules are compiled for. Frozen settings say which fields it reads, and tables hold the rest.
//!
//! Once the settings are folded into the code it keeps to what a card offers: hash and array maps without flags, the
//! lookup helper, and atomic adds.

#![no_std]
#![no_main]
#![cfg_attr(target_arch = "bpf", feature(asm_experimental_arch))]

mod classify;
mod headers;
#[path = "../../../../rules/src/layout.rs"]
mod layout;
#[cfg(feature = "log")]
mod log;
mod record;
mod settings;
mod signature;
mod tables;

use aya_ebpf::{
    bindings::xdp_action::{XDP_DROP, XDP_PASS},
    macros::xdp,
    programs::XdpContext,
};
use headers::Headers;
use layout::{Flag, MALFORMED};
use record::Record;
use xdp_prog::Cursor;

xdp_prog::runtime!(license = c"Dual MIT/GPL");

#[xdp]
fn filter(context: XdpContext) -> u32 {
    #[cfg(not(feature = "log"))]
    let counter = decide_and_count(&context, |_| {});
    #[cfg(feature = "log")]
    let counter = log::around(&context);
    if counter & 1 == 0 { XDP_PASS } else { XDP_DROP }
}

/// Returns the packet's counter. `inspect` is shown its fields.
#[inline(always)]
fn decide_and_count(context: &XdpContext, inspect: impl FnOnce(&Record)) -> u32 {
    let frame = Cursor::new(context);
    // A card adds a number with fewer words if it is known to fit 16 bits.
    let length = frame.remaining() as u32 & 0xffff;
    let mut record = Record::UNWRITTEN;
    // The walk over the headers is there twice, so that the other fields cost the commonest rules not even a register.
    let index = if settings::has(Flag::OnlyPort) {
        let mut link = Record::<false>::UNWRITTEN;
        #[cfg(feature = "log")]
        Headers::read(frame, &mut record);
        Headers::read(frame, &mut link).map(classify::by_port)
    } else {
        Headers::read(frame, &mut record).map(|headers| classify::by_every_field(headers, context))
    };
    let index = index.unwrap_or(MALFORMED << 1);
    tables::count(index, length);
    inspect(&record);
    index >> 1
}
