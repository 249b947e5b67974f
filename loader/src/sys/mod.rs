//! The `bpf` system call, for what aya does not offer: objects on a card, batches, and programs without an ELF file.
//!
//! Commands pass pointers as integers, so each wrapper checks the lengths of its buffers itself. This is the
//! only module of the workspace that may use `unsafe`.

#![expect(unsafe_code, reason = "system calls that no dependency wraps")]

mod clock;
mod host;
mod map;
mod objects;
mod port;
mod program;

use std::ffi::c_char;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use aya_obj::generated::{bpf_attr, bpf_cmd};

pub use clock::clocks;
pub use host::has_writer;
pub(crate) use host::{offloads_checksums, raise_locked_memory_limit};
pub(crate) use map::{Entries, Map, MapExtras};
pub(crate) use objects::{
    OpenProgram, bind_map, detach_link, find_xdp_link, jited_words, map_id, map_types, open_map,
    open_program, pin, program_id,
};
pub use port::Port;
pub(crate) use program::{ProgramSpec, load_btf, load_program, test_run};

/// The kernel's internal "not supported", which `bpf` lets out though libc has no name for it.
pub(crate) const ENOTSUPP: i32 = 524;

/// Runs `command` with the attributes that `fill` sets; all others are zero. Returns them as the kernel left them.
///
/// # Safety
/// Every pointer that `fill` stores must be valid for what the command reads or writes through it.
unsafe fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> (io::Result<i32>, bpf_attr) {
    // SAFETY: the union holds only integers.
    let mut attr: bpf_attr = unsafe { std::mem::zeroed() };
    fill(&mut attr);
    // SAFETY: `attr` is as large as stated, and the caller vouches for the pointers in it.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command as u32, &raw mut attr, size_of::<bpf_attr>()) };
    (if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }, attr)
}

/// # Safety
/// As for [`bpf`]; and the command must be one that returns a new descriptor.
unsafe fn bpf_open(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<OwnedFd> {
    raise_locked_memory_limit();
    // SAFETY: passed on to the caller.
    unsafe { bpf(command, fill).0.map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// Moves the calling thread into a new network namespace.
pub(crate) fn unshare_network() -> io::Result<()> {
    // SAFETY: the danger lies in unsharing the descriptor table, which this does not.
    Ok(unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }?)
}

fn raw(fd: BorrowedFd) -> u32 {
    fd.as_raw_fd() as u32
}

fn address<T>(buffer: &[T]) -> u64 {
    buffer.as_ptr().expose_provenance() as u64
}

fn address_mut<T>(buffer: &mut [T]) -> u64 {
    buffer.as_mut_ptr().expose_provenance() as u64
}

/// As much of `name` as the kernel takes: 15 letters, digits, dots and underscores.
fn object_name(name: &str) -> [c_char; 16] {
    let mut field = [0; 16];
    for (letter, byte) in field[..15].iter_mut().zip(name.bytes()) {
        *letter = if byte.is_ascii_alphanumeric() || byte == b'.' { byte } else { b'_' } as c_char;
    }
    field
}
