//! The pins that belong to an attached program, and would keep it and its maps in the kernel for ever after.
//!
//! xdpfit pins only program arrays that come with entries, in `xdpfit/ID` of a BPF filesystem: the kernel empties one
//! when its last descriptor is closed. libxdp pins the programs of its dispatcher in `xdp/dispatch-IFINDEX-ID`.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::{env, fs, io};

use xdpfit_bpf::{Holds, Program};

use crate::{Attachment, Error, Interface, sys};

const DISPATCHER: &str = "xdp_dispatcher";

/// Those of this mount namespace.
fn filesystems() -> Vec<PathBuf> {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    let folders = mounts.lines().filter_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, folder, "bpf", ..] => Some(PathBuf::from(folder)),
        _ => None,
    });
    // A mount is still listed when another hides it.
    let is_bpf = |folder: &PathBuf| {
        rustix::fs::statfs(folder).is_ok_and(|found| found.f_type as u32 == libc::BPF_FS_MAGIC as u32)
    };
    folders.chain(env::var_os("LIBXDP_BPFFS").map(PathBuf::from)).filter(is_bpf).collect()
}

/// Pins the program arrays that the definitions in `program` fill.
pub(crate) fn pin_program_arrays(attachment: &Attachment, program: &Program) -> Result<(), Error> {
    let filled =
        program.maps.iter().filter(|def| def.kind.holds() == Holds::Programs && !def.values.is_empty());
    for (number, map) in filled.filter_map(|def| attachment.map(&def.name)).enumerate() {
        let Some(filesystem) = filesystems().into_iter().next() else {
            return Err(Error::Unsupported(format!(
                "the kernel would empty the program array `{}` unless it is pinned, and no BPF filesystem is mounted\n\
                 help: run `mount -t bpf bpf /sys/fs/bpf`; to enter a namespace, use `nsenter --net`, which keeps it",
                map.def.name
            )));
        };
        let folder = filesystem.join(format!("xdpfit/{}", attachment.id));
        let pinned = fs::create_dir_all(&folder)
            .and_then(|()| sys::pin(map.as_fd(), &folder.join(number.to_string())));
        pinned.map_err(|cause| {
            Error::system(format_args!("pin `{}` in {}", map.def.name, folder.display()), cause)
        })?;
    }
    Ok(())
}

/// Removes the pins of a program that is not attached, as far as they can be seen from this mount namespace.
pub(crate) fn remove(interface: &Interface, detached: &Attachment) -> Result<(), Error> {
    let folder = match (&detached.record, detached.name()) {
        (Some(_), _) => format!("xdpfit/{}", detached.id),
        (None, DISPATCHER) => format!("xdp/dispatch-{}-{}", interface.index, detached.id),
        (None, _) => return Ok(()),
    };
    for pins in filesystems().iter().map(|filesystem| filesystem.join(&folder)).filter(|pins| pins.exists()) {
        let failed = |cause: io::Error| {
            Error::system(format_args!("remove {}, the pins of a detached program", pins.display()), cause)
        };
        fs::remove_dir_all(&pins).map_err(failed)?;
    }
    Ok(())
}
