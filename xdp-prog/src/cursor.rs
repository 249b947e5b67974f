//! Reading a packet in the one form that the verifier follows.
//!
//! The verifier learns that bytes are readable only from `pointer + constant > end`. LLVM likes to rewrite
//! that into arithmetic on lengths or indices, and under alu32 to narrow it, so all arithmetic on packet pointers
//! is inline assembly. (An empty block as a barrier would do, but it makes line records that the kernel refuses.)

use core::{arch::asm, hint, marker::PhantomData, mem::offset_of, ptr};

use aya_ebpf::{bindings::xdp_md, programs::XdpContext};

/// A position in a packet. Every read is checked against the packet's end.
///
/// It is two registers wide, so it can be passed by value to a function that is not inlined, where an
/// `&XdpContext` cannot. Helpers that move or resize the packet invalidate it: make a new one after them.
#[derive(Clone, Copy)]
pub struct Cursor<'packet> {
    position: *const u8,
    end: *const u8,
    packet: PhantomData<&'packet [u8]>,
}

impl<'packet> Cursor<'packet> {
    /// A cursor at the packet's first byte.
    #[inline(always)]
    pub fn new(context: &'packet XdpContext) -> Self {
        Self {
            position: packet_pointer::<{ offset_of!(xdp_md, data) }>(context),
            end: packet_pointer::<{ offset_of!(xdp_md, data_end) }>(context),
            packet: PhantomData,
        }
    }

    /// The number of bytes left. The verifier draws no conclusion from it.
    #[inline(always)]
    pub fn remaining(&self) -> usize {
        distance(self.position, self.end)
    }

    /// Returns the next `N` bytes and moves past them, or returns `None` if the packet ends first.
    #[inline(always)]
    pub fn take<const N: usize>(&mut self) -> Option<&'packet [u8; N]> {
        let next = advance::<N>(self.position);
        if next > self.end {
            return None;
        }
        // SAFETY: the `N` bytes lie inside the packet, and byte arrays need no alignment. Without the
        // assertion, matching on the `Option` would compare the pointer with null.
        let bytes = unsafe {
            hint::assert_unchecked(!self.position.is_null());
            &*self.position.cast()
        };
        self.position = next;
        Some(bytes)
    }

    /// Moves `count` bytes on, or returns `None` if the packet ends first.
    ///
    /// The verifier must see that `count` is small, as it does for a scaled header field.
    #[inline(always)]
    pub fn skip(&mut self, count: usize) -> Option<()> {
        self.position = advance_by(self.position, count);
        (self.position <= self.end).then_some(())
    }

    /// As [`Self::take`], but moves even if the packet ends first. That saves a register and a copy.
    #[inline(always)]
    pub fn pull<const N: usize>(&mut self) -> Option<&'packet [u8; N]> {
        self.position = advance::<N>(self.position);
        // SAFETY: the `N` bytes that were just passed lie inside the packet.
        self.is_inside().then(|| unsafe { self.behind(N) })
    }

    /// Moves `count` bytes on with no check, for when the next read makes one anyway.
    #[inline(always)]
    pub fn leap(&mut self, count: usize) {
        self.position = advance_by(self.position, count);
    }

    /// Whether the cursor has not been moved past the packet's end.
    #[inline(always)]
    pub fn is_inside(&self) -> bool {
        self.position <= self.end
    }

    /// The `N` bytes that start `distance` before the cursor.
    ///
    /// # Safety
    /// The cursor must be inside the packet and at least `distance` from its start, and `N` at most `distance`.
    #[inline(always)]
    pub unsafe fn behind<const N: usize>(&self, distance: usize) -> &'packet [u8; N] {
        let start = self.position.wrapping_sub(distance);
        // SAFETY: passed on to the caller. The assertion is there for the same reason as in `take`.
        unsafe {
            hint::assert_unchecked(!start.is_null());
            &*start.cast()
        }
    }

    /// How far the cursor is past `start`. The verifier draws no conclusion from it.
    #[inline(always)]
    pub fn offset_from(&self, start: Self) -> usize {
        distance(start.position, self.position)
    }

    /// The same position, which must be less than 16 KiB past `start`, without its history.
    ///
    /// The verifier walks a loop once for each distinct way of reaching it, and every combination of headers
    /// is one. It knows nothing about a difference of two pointers, so after this they all look alike.
    /// Call it a few branches before the loop: the verifier soon forgets the states that it saw inside one.
    #[inline(always)]
    pub fn forget_path(self, start: Self) -> Self {
        let offset = distance(start.position, self.position) & 0x3fff;
        Self { position: advance_by(start.position, offset), ..self }
    }

    /// The bytes up to the packet's end, but at most `limit`: the verifier needs a constant bound on a loop.
    #[inline(always)]
    pub fn bytes(self, limit: usize) -> Bytes<'packet> {
        Bytes { cursor: self, allowance: limit }
    }
}

/// The iterator of [`Cursor::bytes`].
pub struct Bytes<'packet> {
    cursor: Cursor<'packet>,
    allowance: usize,
}

impl Iterator for Bytes<'_> {
    type Item = u8;

    #[inline(always)]
    fn next(&mut self) -> Option<u8> {
        if self.allowance == 0 {
            return None;
        }
        // In plain Rust, LLVM would carry the test's result around the loop as a flag.
        // SAFETY: this is an addition and no more.
        unsafe { asm!("{} += -1", inout(reg) self.allowance, options(pure, nomem, nostack)) };
        self.cursor.take().map(|&[byte]| byte)
    }
}

/// Loads a pointer field of the context. The fields are declared as `u32`, so under alu32 LLVM may copy them
/// with a 32-bit move, which the verifier takes as the end of the pointer.
#[inline(always)]
fn packet_pointer<const OFFSET: usize>(context: &XdpContext) -> *const u8 {
    let pointer;
    // SAFETY: the kernel passes a valid context, and `OFFSET` is that of one of its fields.
    unsafe {
        asm!(
            "{} = *(u32 *)({} + {})",
            lateout(reg) pointer,
            in(reg) context.ctx,
            const OFFSET,
            options(pure, readonly, nostack),
        );
    }
    pointer
}

#[inline(always)]
fn advance<const COUNT: usize>(pointer: *const u8) -> *const u8 {
    let mut address = pointer.expose_provenance();
    // SAFETY: this is an addition and no more.
    unsafe { asm!("{} += {}", inout(reg) address, const COUNT, options(pure, nomem, nostack)) };
    ptr::with_exposed_provenance(address)
}

// The next two are not marked pure, or LLVM would put them off and keep their inputs alive. The verifier tells
// states apart by how much of the packet each live pointer is known to reach.

#[inline(always)]
fn advance_by(pointer: *const u8, count: usize) -> *const u8 {
    let mut address = pointer.expose_provenance();
    // SAFETY: this is an addition and no more.
    unsafe { asm!("{} += {}", inout(reg) address, in(reg) count, options(nomem, nostack)) };
    ptr::with_exposed_provenance(address)
}

#[inline(always)]
fn distance(from: *const u8, to: *const u8) -> usize {
    let mut distance = to.addr();
    // SAFETY: this is a subtraction and no more.
    unsafe { asm!("{} -= {}", inout(reg) distance, in(reg) from.addr(), options(nomem, nostack)) };
    distance
}
