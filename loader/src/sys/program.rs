//! Loading bytecode, and running it on a packet.

use std::ffi::CStr;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use aya_obj::generated::{bpf_attr, bpf_cmd, bpf_func_info, bpf_prog_type};

use super::{address, address_mut, bpf, bpf_open, object_name, raw};

/// The verifier gives up with `EAGAIN` when a signal is pending.
const LOAD_ATTEMPTS: usize = 5;

/// What the kernel is told about a program.
pub(crate) struct ProgramSpec<'a> {
    pub(crate) name: &'a str,
    pub(crate) kind: bpf_prog_type,
    /// With each map as its descriptor.
    pub(crate) bytecode: &'a [u8],
    pub(crate) license: &'a CStr,
    pub(crate) flags: u32,
    /// The index of the card's interface, or 0 for the host.
    pub(crate) ifindex: u32,
    /// Loaded BTF, and the type of each function in it.
    pub(crate) btf: Option<(BorrowedFd<'a>, &'a [bpf_func_info])>,
}

/// Verifies and loads a program. The verifier writes to `log`, unless that is empty.
pub(crate) fn load_program(spec: &ProgramSpec, log: &mut [u8]) -> io::Result<OwnedFd> {
    let mut attempt = || {
        // SAFETY: each pointer comes with its buffer's length, or is a C string. The command returns a descriptor.
        unsafe {
            bpf_open(bpf_cmd::BPF_PROG_LOAD, |attr| {
                let attr = &mut attr.__bindgen_anon_3;
                attr.prog_name = object_name(spec.name);
                attr.prog_type = spec.kind as u32;
                (attr.insns, attr.insn_cnt) = (address(spec.bytecode), (spec.bytecode.len() / 8) as u32);
                attr.license = address(spec.license.to_bytes_with_nul());
                attr.prog_flags = spec.flags;
                attr.prog_ifindex = spec.ifindex;
                if let Some((btf, functions)) = spec.btf {
                    attr.prog_btf_fd = raw(btf);
                    attr.func_info_rec_size = size_of::<bpf_func_info>() as u32;
                    (attr.func_info, attr.func_info_cnt) = (address(functions), functions.len() as u32);
                }
                if !log.is_empty() {
                    (attr.log_level, attr.log_size, attr.log_buf) = (1, log.len() as u32, address_mut(log));
                }
            })
        }
    };
    for _ in 1..LOAD_ATTEMPTS {
        match attempt() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            result => return result,
        }
    }
    attempt()
}

pub(crate) fn load_btf(btf: &[u8]) -> io::Result<OwnedFd> {
    // SAFETY: the pointer comes with its buffer's length. The command returns a descriptor.
    unsafe {
        bpf_open(bpf_cmd::BPF_BTF_LOAD, |attr| {
            let attr = &mut attr.__bindgen_anon_7;
            (attr.btf, attr.btf_size) = (address(btf), btf.len() as u32);
        })
    }
}

/// Runs a program once on `packet`. Returns its result, how much of `output` the new packet fills, and its time.
pub(crate) fn test_run(
    program: BorrowedFd,
    packet: &[u8],
    output: &mut [u8],
) -> io::Result<(u32, usize, Duration)> {
    // The kernel reads a size of 0 as "no limit".
    assert!(!output.is_empty());
    let fill = |attr: &mut bpf_attr| {
        attr.test.prog_fd = raw(program);
        (attr.test.data_in, attr.test.data_size_in) = (address(packet), packet.len() as u32);
        (attr.test.data_out, attr.test.data_size_out) = (address_mut(output), output.len() as u32);
    };
    // SAFETY: each pointer comes with its buffer's length; the union holds only integers.
    unsafe {
        let (result, attr) = bpf(bpf_cmd::BPF_PROG_TEST_RUN, fill);
        result.map(|_| {
            (
                attr.test.retval,
                attr.test.data_size_out as usize,
                Duration::from_nanos(attr.test.duration.into()),
            )
        })
    }
}
