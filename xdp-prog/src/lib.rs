//! Building blocks for aya XDP programs that pass both the kernel's verifier and the NFP driver.
//!
//! The obvious Rust for reading a packet or bumping a counter compiles to code that one of the two refuses,
//! and differently with and without alu32. [`Cursor`] and [`Counter`] pin down the few instructions that
//! matter with inline assembly, and leave the rest to LLVM.

#![no_std]
#![cfg_attr(target_arch = "bpf", feature(asm_experimental_arch))]

mod counter;
mod cursor;

pub use counter::Counter;
pub use cursor::{Bytes, Cursor};

/// Defines what every program needs once: a panic handler, and the licence that the kernel asks for.
#[macro_export]
macro_rules! runtime {
    (license = $license:literal) => {
        #[unsafe(link_section = "license")]
        #[unsafe(no_mangle)]
        static LICENSE: [u8; $license.count_bytes() + 1] =
            *$license.to_bytes_with_nul().first_chunk().unwrap();

        // The verifier refuses an endless loop, so a program that can panic does not load.
        #[panic_handler]
        fn panic(_: &core::panic::PanicInfo) -> ! {
            loop {}
        }
    };
}
