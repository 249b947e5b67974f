//! The clocks that BPF programs read.

/// `CLOCK_MONOTONIC`, `CLOCK_BOOTTIME` and `CLOCK_TAI`, in nanoseconds.
pub fn clocks() -> [u64; 3] {
    [libc::CLOCK_MONOTONIC, libc::CLOCK_BOOTTIME, libc::CLOCK_TAI].map(|clock| {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `time` is valid for writing. Every kernel with XDP has these clocks, so the call cannot fail.
        unsafe { libc::clock_gettime(clock, &mut time) };
        time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
    })
}
