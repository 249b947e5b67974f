//! Creates a linked [`Program`] and its maps, in the kernel or on a card.
//!
//! Only the maps that the program can reach are created. Program arrays and maps of maps get the entries that
//! their definitions name.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use aya_obj::generated::{
    BPF_F_XDP_HAS_FRAGS, BPF_PSEUDO_MAP_FD, BPF_PSEUDO_MAP_VALUE, bpf_func_info, bpf_prog_type,
};
use xdpfit_bpf::{Holds, Insn, KernelBtf, MapDef, MapId, OnCard, Program, ProgramKind, Storage};

use crate::sys::{self, Map, MapExtras, ProgramSpec};
use crate::{Error, Interface, Mode, Refusal, btf};

/// Recent kernels keep the end of a log that outgrows its buffer, which is where the reason stands.
const LOG_BYTES: usize = 1 << 20;

/// Where a program and its maps live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Home {
    Host,
    Card { ifindex: u32 },
}

impl Home {
    pub(crate) fn of(interface: &Interface, mode: Mode) -> Self {
        if mode == Mode::Offload { Self::Card { ifindex: interface.index } } else { Self::Host }
    }

    fn ifindex(self) -> u32 {
        match self {
            Self::Host => 0,
            Self::Card { ifindex } => ifindex,
        }
    }
}

/// A loaded program, which lasts until it is dropped or, once attached, until it is detached.
#[derive(Debug)]
pub(crate) struct Instance {
    pub(crate) fd: OwnedFd,
    pub(crate) maps: BTreeMap<MapId, Map>,
}

impl Instance {
    /// Loads `program` with the `maps` that exist already, and creates the others.
    pub(crate) fn load(program: &Program, home: Home, mut maps: BTreeMap<MapId, Map>) -> Result<Self, Error> {
        for id in program.reachable_maps() {
            if let Entry::Vacant(missing) = maps.entry(id) {
                missing.insert(create_map(&program.maps[id.index()], home)?);
            }
        }
        let by_name = BTreeMap::from_iter(
            maps.iter().filter_map(|(id, map)| Some((&*program.maps.get(id.index())?.name, map))),
        );
        let fd = load_program(program, home, &by_name)?;
        fill_values(program, fd.as_fd(), home, &by_name)?;
        Ok(Self { fd, maps })
    }
}

type MapsByName<'a> = BTreeMap<&'a str, &'a Map>;

/// Puts in `maps` the maps and the programs that their `.values` name. `fd` is `program`, loaded.
///
/// The kernel empties a program array once its last descriptor is closed, unless it is pinned.
fn fill_values(program: &Program, fd: BorrowedFd, home: Home, maps: &MapsByName) -> Result<(), Error> {
    let mut callees = BTreeMap::from([(
        &program.name,
        fd.try_clone_to_owned().map_err(|cause| Error::system("load BPF programs", cause))?,
    )]);
    for (def, map) in program.maps.iter().filter_map(|def| Some((def, maps.get(&*def.name)?))) {
        for (key, name) in &def.values {
            let missing = || {
                Error::Unsupported(format!(
                    "the map `{}` holds `{name}`, which the program's object lacks",
                    def.name
                ))
            };
            let value = match (def.kind.holds(), callees.entry(name)) {
                (Holds::Maps, _) => maps.get(&**name).ok_or_else(missing)?.as_fd().as_raw_fd(),
                (_, Entry::Occupied(loaded)) => loaded.get().as_raw_fd(),
                (_, Entry::Vacant(unloaded)) => {
                    let callee = program.tail_callee(name).ok_or_else(missing)?;
                    unloaded.insert(load_program(callee, home, maps)?).as_raw_fd()
                }
            };
            let has_sizes = (def.key_size, map.value_size()) == (4, 4);
            let stored = if has_sizes {
                map.set(&key.to_le_bytes(), &value.to_le_bytes())
            } else {
                Err(io::ErrorKind::InvalidInput.into())
            };
            stored.map_err(|cause| {
                Error::system(format_args!("put `{name}` in the map `{}`", def.name), cause)
            })?;
        }
    }
    Ok(())
}

pub(crate) fn create_map(def: &MapDef, home: Home) -> Result<Map, Error> {
    try_create_map(def, home).map_err(|cause| match cause.raw_os_error() {
        Some(libc::EPERM) => Error::system("create BPF maps", cause),
        errno => {
            let MapDef { kind, key_size, value_size, max_entries, flags, .. } = def;
            let invalid = def.check_creation().err();
            let problem = match errno {
                _ if let Some(invalid) = &invalid => &invalid.reason,
                Some(libc::ENOMEM | libc::E2BIG) => "it is too large",
                Some(libc::EOPNOTSUPP | sys::ENOTSUPP) => "its type is not supported here",
                Some(libc::EINVAL) => "its type, sizes or flags are not valid here",
                _ => &cause.to_string(),
            };
            let cause = format!(
                "{problem} ({kind}, {key_size}-byte keys, {value_size}-byte values, {max_entries} entries, flags {flags:#x})"
            );
            Error::MapRefused { map: def.name.clone(), cause }
        }
    })
}

fn try_create_map(def: &MapDef, home: Home) -> io::Result<Map> {
    let mut def = def.clone();
    let inner = def.inner.as_deref().map(|inner| try_create_map(inner, home)).transpose()?;
    let types = KernelBtf::of_map(&def);
    let btf = types.as_ref().map(|types| sys::load_btf(&types.bytes)).transpose()?;
    let mut extras = MapExtras {
        ifindex: home.ifindex(),
        inner: inner.as_ref().map(AsFd::as_fd),
        btf: btf.as_ref().zip(types).map(|(btf, KernelBtf { types, .. })| (btf.as_fd(), types[0], types[1])),
    };
    // Events are delivered on the host even from a card.
    if def.kind.on_card() == OnCard::OnHost {
        extras.ifindex = 0;
    }
    if def.max_entries == 0 && def.kind.holds() == Holds::Events {
        def.max_entries = aya::util::nr_cpus().map_err(|(_, error)| error)? as u32;
    } else if def.max_entries != 0 && def.kind.storage() == Storage::Ring {
        def.max_entries = def.ring_bytes().try_into().unwrap_or(def.max_entries);
    }
    let map = Map::create(&def, extras)?;
    if let Some(data) = &def.data {
        let mut value = data.to_vec();
        value.resize(map.value_size(), 0);
        map.set(&[0; 4], &value)?;
        if def.is_read_only() {
            map.freeze()?;
        }
    }
    Ok(map)
}

/// The bytecode with each map as its descriptor, and each kfunc by the kernel's number. A map that does not
/// exist is left for the verifier to refuse.
fn link(program: &Program, maps: &MapsByName) -> Result<Vec<u8>, Error> {
    if let Some(unresolved) = program.unresolved.first() {
        return Err(Error::Unsupported(format!("instruction {} is {unresolved}", unresolved.slot)));
    }
    let mut bytecode = program.code.encode().map_err(|error| Error::Unsupported(error.to_string()))?;
    for (slot, insn) in program.code.iter() {
        let encoded = &mut bytecode[slot.index() * 8..][..8];
        let (dst, map, source) = match insn {
            Insn::LoadMap { dst, map } => (dst, map, BPF_PSEUDO_MAP_FD),
            Insn::LoadMapValue { dst, map, .. } => (dst, map, BPF_PSEUDO_MAP_VALUE),
            Insn::CallHelper { helper } if helper.is_kernel_function() => {
                let number = btf::function_number(helper)
                    .map_err(|cause| Error::system(format_args!("find `{helper}` in the kernel"), cause))?;
                encoded[4..].copy_from_slice(&number.to_le_bytes());
                continue;
            }
            _ => continue,
        };
        let map = program.maps.get(map.index()).and_then(|def| maps.get(&*def.name));
        encoded[1] = (source as u8) << 4 | dst.index() as u8;
        encoded[4..].copy_from_slice(&map.map_or(-1, |map| map.as_fd().as_raw_fd()).to_le_bytes());
    }
    Ok(bytecode)
}

fn load_program(program: &Program, home: Home, maps: &MapsByName) -> Result<OwnedFd, Error> {
    let bytecode = &link(program, maps)?;
    let types = KernelBtf::of_functions(program);
    let functions = types.as_ref().map(|types| {
        let starts = program.functions.iter().map(|function| function.slots.start.0);
        Vec::from_iter(
            starts.zip(&types.types).map(|(insn_off, &type_id)| bpf_func_info { insn_off, type_id }),
        )
    });
    let btf = types.map(|types| sys::load_btf(&types.bytes)).transpose();
    let btf = btf.map_err(|cause| Error::system("describe the program's functions to the kernel", cause))?;
    let license = CString::new(program.license.as_str()).unwrap_or_default();
    let spec = ProgramSpec {
        name: &program.name,
        kind: match program.kind {
            ProgramKind::Xdp => bpf_prog_type::BPF_PROG_TYPE_XDP,
            ProgramKind::Tc => bpf_prog_type::BPF_PROG_TYPE_SCHED_CLS,
        },
        bytecode,
        license: &license,
        flags: if program.section_kind().takes_fragments { BPF_F_XDP_HAS_FRAGS } else { 0 },
        ifindex: home.ifindex(),
        btf: btf.as_ref().map(AsFd::as_fd).zip(functions.as_deref()),
    };
    // Logging slows the verifier down, so it is asked for only after a refusal.
    sys::load_program(&spec, &mut []).or_else(|cause| {
        let mut log = vec![0; LOG_BYTES];
        sys::load_program(&spec, &mut log).map_err(|_| {
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            refusal(cause, log.into_owned())
        })
    })
}

/// The verifier too can answer `EPERM`, but only it leaves a log.
pub(crate) fn refusal(cause: io::Error, log: String) -> Error {
    match cause.raw_os_error() {
        Some(errno) if errno != libc::EPERM || !log.is_empty() => Error::Refused(Refusal { errno, log }),
        _ => Error::system("load BPF programs", cause),
    }
}
