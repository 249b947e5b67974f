//! Calls that are about the host rather than about BPF.

use std::ffi::c_char;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::sync::Once;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const ETHTOOL_GTXCSUM: u32 = 0x16;
const F_SETSIG: i32 = 10;

/// Before Linux 5.11, maps and programs count as locked memory, of which a process may have 64 KiB by default.
pub(crate) fn raise_locked_memory_limit() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let hard = getrlimit(Resource::Memlock).maximum;
        // Without CAP_SYS_RESOURCE the hard limit is all there is. If that is too little, the load says so.
        let _ = setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None })
            .or_else(|_| setrlimit(Resource::Memlock, Rlimit { current: hard, maximum: hard }));
    });
}

/// Whether an interface says that it finishes the checksums of what it sends.
pub(crate) fn offloads_checksums(interface: &str) -> io::Result<bool> {
    let (socket, mut command_and_answer) = (UnixDatagram::unbound()?, [ETHTOOL_GTXCSUM, 0]);
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: command_and_answer.as_mut_ptr().cast() },
    };
    for (letter, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
        *letter = byte as c_char;
    }
    // SAFETY: the request is whole, and points to the two words that this command reads and writes.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) } {
        0 => Ok(command_and_answer[1] != 0),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Whether any process has `file` open for writing, which is when the kernel refuses a lease to read it. A file that
/// the caller does not own takes `CAP_LEASE`; without that, or on a filesystem that has no leases, the answer is no.
pub fn has_writer(file: &File) -> bool {
    let fd = file.as_raw_fd();
    // SAFETY: these commands take integers. A writer that comes while the lease is held sends a signal, so one is
    // chosen that is ignored by default.
    unsafe {
        if libc::fcntl(fd, F_SETSIG, libc::SIGURG) == 0
            && libc::fcntl(fd, libc::F_SETLEASE, libc::F_RDLCK) == 0
        {
            libc::fcntl(fd, libc::F_SETLEASE, libc::F_UNLCK);
            return false;
        }
    }
    io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock
}
