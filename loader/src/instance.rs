//! Creates a linked [`Program`] and its maps, in the kernel or on a card.
//!
//! Only the maps that the program uses are created.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use aya_obj::generated::{BPF_F_XDP_HAS_FRAGS, BPF_PSEUDO_MAP_FD, BPF_PSEUDO_MAP_VALUE, bpf_prog_type};
use xdpfit_bpf::{Insn, MapDef, MapId, MapKind, Program, ProgramKind};

use crate::btf::Types;
use crate::sys::{self, Map, MapExtras, ProgramSpec};
use crate::{Error, Interface, Mode, Refusal};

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
        if let Some(unresolved) = program.unresolved.first() {
            return Err(Error::Unsupported(format!("instruction {} is {unresolved}", unresolved.slot)));
        }
        for id in program.used_maps() {
            if let (Some(def), false) = (program.maps.get(id.index()), maps.contains_key(&id)) {
                maps.insert(id, create_map(def, home)?);
            }
        }
        let fd = load_code(program, home, &link(program, &maps)?)?;
        Ok(Self { fd, maps })
    }
}

fn create_map(def: &MapDef, home: Home) -> Result<Map, Error> {
    try_create_map(def, home).map_err(|cause| match cause.raw_os_error() {
        Some(libc::EPERM) => Error::system("create BPF maps", cause),
        errno => {
            let MapDef { kind, key_size, value_size, max_entries, flags, .. } = def;
            let problem = match errno {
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
    let mut types = Types::new();
    let key_and_value = def.spin_lock.map(|offset| types.locked_map(&def, offset));
    let btf = key_and_value.map(|_| sys::load_btf(&types.to_bytes())).transpose()?;
    let mut extras = MapExtras {
        ifindex: home.ifindex(),
        inner: inner.as_ref().map(AsFd::as_fd),
        btf: btf.as_ref().zip(key_and_value).map(|(btf, (key, value))| (btf.as_fd(), key, value)),
    };
    if def.kind == MapKind::PERF_EVENT_ARRAY {
        // Events are delivered on the host even from a card. No size means an entry for each CPU.
        extras.ifindex = 0;
        if def.max_entries == 0 {
            def.max_entries = aya::util::nr_cpus().map_err(|(_, error)| error)? as u32;
        }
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

/// The bytecode with each map as its descriptor. A map that does not exist is left for the verifier to refuse.
fn link(program: &Program, maps: &BTreeMap<MapId, Map>) -> Result<Vec<u8>, Error> {
    let mut bytecode = program.code.encode().map_err(|error| Error::Unsupported(error.to_string()))?;
    for (slot, insn) in program.code.iter() {
        let (dst, map, source) = match insn {
            Insn::LoadMap { dst, map } => (dst, map, BPF_PSEUDO_MAP_FD),
            Insn::LoadMapValue { dst, map, .. } => (dst, map, BPF_PSEUDO_MAP_VALUE),
            _ => continue,
        };
        let fd = maps.get(&map).map_or(-1, |map| map.as_fd().as_raw_fd());
        let encoded = &mut bytecode[slot.index() * 8..][..8];
        encoded[1] = (source as u8) << 4 | dst.index() as u8;
        encoded[4..].copy_from_slice(&fd.to_le_bytes());
    }
    Ok(bytecode)
}

fn load_code(program: &Program, home: Home, bytecode: &[u8]) -> Result<OwnedFd, Error> {
    let mut types = Types::new();
    let functions = types.functions(program);
    let btf = functions.as_ref().map(|_| sys::load_btf(&types.to_bytes())).transpose();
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
        flags: if takes_fragments(program) { BPF_F_XDP_HAS_FRAGS } else { 0 },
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

/// Whether `program` declares that it copes with a packet in several buffers.
pub(crate) fn takes_fragments(program: &Program) -> bool {
    program.section.starts_with("xdp.frags")
}
