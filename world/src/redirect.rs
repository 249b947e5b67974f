//! Where a program asks for a packet to go.

use std::fmt;

use crate::{Holds, MapId, World};

const ABORTED: u64 = 0;
const REDIRECT: u64 = 4;
/// The flags of `bpf_redirect_map` that give the verdict for a missing entry.
const FALLBACK: u64 = 3;
const BROADCAST: u64 = 1 << 3;
const EXCLUDE_INGRESS: u64 = 1 << 4;

/// The target of a redirect.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Redirect {
    /// Out of the device with this index.
    Device(u32),
    /// Into the receive path of the device with this index, as TC programs can ask.
    Ingress(u32),
    /// Out of each of these devices.
    Devices(Vec<u32>),
    /// To the CPU with this number.
    Cpu(u32),
    /// To the AF_XDP socket with this key.
    Socket(u32),
}

impl fmt::Display for Redirect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Device(index) => write!(f, "device {index}"),
            Self::Ingress(index) => write!(f, "the ingress of device {index}"),
            Self::Devices(indices) => write!(f, "devices {indices:?}"),
            Self::Cpu(cpu) => write!(f, "CPU {cpu}"),
            Self::Socket(key) => write!(f, "socket {key}"),
        }
    }
}

/// A device map's value starts with the device's index.
fn device_index(value: &[u8]) -> u32 {
    value.first_chunk().copied().map_or(0, u32::from_le_bytes)
}

impl World {
    /// `bpf_redirect` in an XDP program. Returns the verdict's number.
    pub fn redirect_to_device(&mut self, ifindex: u32, flags: u64) -> u64 {
        if flags != 0 {
            return ABORTED;
        }
        self.redirect = Some(Redirect::Device(ifindex));
        REDIRECT
    }

    /// `bpf_redirect_map`. Returns the verdict's number. A miss also cancels an earlier redirect.
    pub fn redirect_by_map(&mut self, map: MapId, key: u32, flags: u64) -> u64 {
        let holds = self.maps.def(map).kind.holds();
        let allowed = if holds == Holds::Devices { FALLBACK | BROADCAST | EXCLUDE_INGRESS } else { FALLBACK };
        if flags & !allowed != 0 {
            return ABORTED;
        }
        self.redirect = if flags & BROADCAST != 0 {
            let devices = self.maps.entries(map).into_iter().map(|(_, value)| device_index(value));
            let is_wanted = |&index: &u32| flags & EXCLUDE_INGRESS == 0 || index != self.ifindex;
            Some(Redirect::Devices(devices.filter(is_wanted).collect()))
        } else {
            self.maps.lookup(map, &key.to_le_bytes()).map(|entry| match holds {
                Holds::Devices => Redirect::Device(device_index(self.maps.value(entry))),
                Holds::Cpus => Redirect::Cpu(key),
                _ => Redirect::Socket(key),
            })
        };
        if self.redirect.is_some() { REDIRECT } else { flags & FALLBACK }
    }
}
