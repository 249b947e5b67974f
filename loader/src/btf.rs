//! Giving BTF to the kernel, and asking for the numbers in its own. The `bpf` crate reads and writes it.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::{fs, io};

use xdpfit_bpf::{Helper, KernelBtf};

const VMLINUX: &str = "/sys/kernel/btf/vmlinux";

/// The running kernel's number for a kfunc.
pub(crate) fn function_number(function: Helper) -> io::Result<u32> {
    static NUMBERS: OnceLock<Result<BTreeMap<Helper, u32>, String>> = OnceLock::new();
    let numbers = NUMBERS.get_or_init(|| {
        let vmlinux = fs::read(VMLINUX).map_err(|error| error.to_string())?;
        KernelBtf::function_numbers(&vmlinux).map_err(|error| error.to_string())
    });
    let numbers = numbers.as_ref().map_err(|error| io::Error::other(format!("{VMLINUX}: {error}")))?;
    numbers.get(&function).copied().ok_or_else(|| io::Error::other("this kernel does not have it"))
}
