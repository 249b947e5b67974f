//! `bpf_fib_lookup`, without a routing table.
//!
//! Two versions of a program are compared on every outcome that a lookup can have. So the made-up answer
//! is a hash of the question: the same each time, and another if a rewrite has changed what is asked.

use std::hash::Hasher;
use std::ops::Range;

use crate::{Errno, World};

/// The fields of `struct bpf_fib_lookup`.
const SIZE: usize = 64;
const FAMILY: usize = 0;
const MTU: Range<usize> = 6..8;
const IFINDEX: Range<usize> = 8..12;
const METRIC: Range<usize> = 12..16;
const SOURCE: usize = 16;
const DESTINATION: usize = 32;
const VLAN: Range<usize> = 48..52;
const MAC_ADDRESSES: Range<usize> = 52..64;

const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;
const KNOWN_FLAGS: u32 = 0x3f;
const SKIP_NEIGHBOUR: u32 = 1 << 2;

/// The `BPF_FIB_LKUP_RET_*` results.
const SUCCESS: u64 = 0;
const FORWARDING_DISABLED: u64 = 5;
const NO_NEIGHBOUR: u64 = 7;
const FRAGMENTATION_NEEDED: u64 = 8;

impl World {
    /// `bpf_fib_lookup` on `params`. Returns its result; see [`Self::makes_up_routes`].
    pub fn look_up_route(&self, params: &mut [u8], flags: u32) -> Result<u64, Errno> {
        if params.len() < SIZE || flags & !KNOWN_FLAGS != 0 {
            return Err(Errno::Invalid);
        }
        let address_size = match params[FAMILY] {
            AF_INET => 4,
            AF_INET6 => 16,
            _ => return Err(Errno::NoSuchFamily),
        };
        if !self.makes_up_routes {
            return Ok(FORWARDING_DISABLED);
        }
        let mut question = rustc_hash::FxHasher::with_seed(flags as usize);
        question.write(&params[..METRIC.start + 1]);
        question.write(&params[SOURCE..][..address_size]);
        question.write(&params[DESTINATION..][..address_size]);
        let mut answer = fastrand::Rng::with_seed(question.finish());

        let result = match if answer.bool() { SUCCESS } else { answer.u64(1..=FRAGMENTATION_NEEDED) } {
            NO_NEIGHBOUR if flags & SKIP_NEIGHBOUR != 0 => SUCCESS,
            result => result,
        };
        if result == FRAGMENTATION_NEEDED {
            params[MTU].copy_from_slice(&1280u16.to_le_bytes());
        }
        if matches!(result, SUCCESS | NO_NEIGHBOUR) {
            params[IFINDEX].copy_from_slice(&answer.u32(1..=4).to_le_bytes());
            params[METRIC].fill(0);
        }
        if result == SUCCESS {
            params[VLAN].fill(0);
        }
        if result == SUCCESS && flags & SKIP_NEIGHBOUR == 0 {
            answer.fill(&mut params[MAC_ADDRESSES]);
        }
        Ok(result)
    }
}
