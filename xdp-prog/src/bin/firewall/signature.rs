//! Searches a payload for the signatures.
//!
//! A window of 16 bytes slides over the payload, and is compared under each signature's mask. The verifier walks every
//! iteration, and keeps at most 8,192 undecided branches on a path. So there is one loop for all the signatures, and
//! no branch in it but those that leave it.

use core::arch::asm;

use xdp_prog::Cursor;

use crate::headers::{Allowance, opaque};
use crate::layout::{SCAN_DEPTH, SIGNATURE_BYTES, SignatureWord};
use crate::settings::Signature;

const STRIDE: usize = 8;

/// Returns a bit for each signature that is in the payload, which starts at this offset of the frame.
#[inline(always)]
pub fn find_all(frame: Cursor, payload: u32) -> u32 {
    if Signature(1).is_used() { find_several(frame, payload) } else { find_one(frame, payload) }
}

/// Takes [`STRIDE`] windows at a time, which share one bounds check and one read, and then the rest singly.
#[inline(always)]
fn find_one(frame: Cursor, payload: u32) -> u32 {
    let matcher = Matcher::of(Signature(0));
    let (mut cursor, mut windows) = (at_payload(frame, payload), SCAN_DEPTH + 1 - matcher.length);
    cursor.leap(matcher.length as usize - 1);
    loop {
        let before = cursor;
        if cursor.pull::<STRIDE>().is_none() {
            cursor = before;
            break;
        }
        // LLVM leaves a loop over these rolled up.
        macro_rules! any_window_behind {
            ($($distance:literal)*) => { $(matcher.is_in(window_behind(&cursor, $distance)))||* };
        }
        if any_window_behind!(7 6 5 4 3 2 1 0) {
            return 1;
        }
        windows = opaque(windows - STRIDE as u32);
        if windows <= STRIDE as u32 {
            break;
        }
    }
    let mut allowance = Allowance(windows.min(STRIDE as u32));
    while let Some(window) = next_window(&mut cursor) {
        if matcher.is_in(window) {
            return 1;
        }
        if allowance.spend().is_none() {
            break;
        }
    }
    0
}

#[inline(always)]
fn find_several(frame: Cursor, payload: u32) -> u32 {
    let (mut cursor, mut allowance, mut found) = (at_payload(frame, payload), Allowance(SCAN_DEPTH), 0);
    while let Some(window) = next_window(&mut cursor) {
        let scanned = SCAN_DEPTH + 1 - allowance.0;
        let bit = |number: usize| Matcher::of(Signature(number)).ends(window, scanned) << number;
        found |= bit(0) | bit(1);
        if Signature(2).is_used() {
            found |= bit(2) | bit(3);
        }
        if allowance.spend().is_none() {
            break;
        }
    }
    found
}

/// A window reaches back into the headers, which the verifier has to see from a constant.
#[inline(always)]
fn at_payload(mut frame: Cursor, payload: u32) -> Cursor {
    frame.leap((payload as usize - SIGNATURE_BYTES) & 0x3fff);
    frame.leap(SIGNATURE_BYTES);
    frame
}

/// Moves one byte on, and returns the window that ends there.
#[inline(always)]
fn next_window(cursor: &mut Cursor) -> Option<[u64; 2]> {
    cursor.pull::<1>()?;
    Some(window_behind(cursor, 0))
}

/// The window that ends `distance` before a cursor that has just moved further: its last eight bytes, then its first.
#[inline(always)]
fn window_behind(cursor: &Cursor, distance: usize) -> [u64; 2] {
    // SAFETY: the cursor is inside the packet, and was at least a window from its start before it moved.
    unsafe {
        [u64::from_ne_bytes(*cursor.behind(distance + 8)), u64::from_ne_bytes(*cursor.behind(distance + 16))]
    }
}

struct Matcher {
    length: u32,
    pattern: [u64; 2],
    mask: [u64; 2],
}

impl Matcher {
    #[inline(always)]
    fn of(signature: Signature) -> Self {
        let length = signature.get(SignatureWord::Length);
        Self {
            length,
            pattern: signature.window(SignatureWord::Pattern),
            mask: signature.window(SignatureWord::Mask),
        }
    }

    #[inline(always)]
    fn difference(&self, window: [u64; 2]) -> u64 {
        (window[0] & self.mask[0] ^ self.pattern[0]) | (window[1] & self.mask[1] ^ self.pattern[1])
    }

    /// LLVM would test the halves one by one, and a jump between them ends the driver's shared read.
    #[inline(always)]
    fn is_in(&self, window: [u64; 2]) -> bool {
        let mut difference = self.difference(window);
        // SAFETY: as in `opaque`.
        unsafe { asm!("{} |= 0", inout(reg) difference, options(nomem, nostack)) };
        difference == 0
    }

    /// 1 if the window ends in the signature, and all of that is among the `scanned` bytes of the payload.
    #[inline(always)]
    fn ends(&self, window: [u64; 2], scanned: u32) -> u32 {
        let overhang = scanned.wrapping_sub(self.length) >> 31;
        let bits = self.difference(window);
        let difference = opaque(bits as u32 | (bits >> 32) as u32) | opaque(overhang);
        // Only 0 borrows from the top bit without having had it.
        (opaque(difference.wrapping_sub(1)) & !difference) >> 31
    }
}
