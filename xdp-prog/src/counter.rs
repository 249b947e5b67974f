//! A counter that all CPUs, or all of a card's threads, share.

use core::{arch::asm, cell::UnsafeCell};

/// A 64-bit counter inside a map value.
///
/// A card has no per-CPU maps and refuses plain stores to a map value, which leaves the atomic add. It keeps
/// the words that it adds to in another byte order, so a program may not read them: this type has no getter.
#[repr(transparent)]
pub struct Counter(UnsafeCell<u64>);

impl Counter {
    /// Adds `amount`, wrapping around.
    #[inline(always)]
    pub fn add(&self, amount: u64) {
        // `AtomicU64::fetch_add` is missing on this target, and the intrinsic can become the fetching form,
        // which the driver refuses.
        // SAFETY: the cell is valid and aligned, and is only ever accessed atomically.
        unsafe {
            asm!("lock *(u64 *)({} + 0) += {}", in(reg) self.0.get(), in(reg) amount, options(nostack));
        }
    }
}
