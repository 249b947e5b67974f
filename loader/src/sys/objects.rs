//! Finding programs, maps and links that are already in the kernel.

use std::ffi::{CString, c_char};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use aya_obj::generated::{
    bpf_attr, bpf_btf_info, bpf_cmd, bpf_link_info, bpf_link_type, bpf_map_info, bpf_prog_info,
};
use xdpfit_bpf::{KernelBtf, MapDef, MapKind};
use xdpfit_world::Declaration;

use super::{Map, address, address_mut, bpf, bpf_open, raw};

/// The verifier allows 64 maps; a few more may be bound afterwards.
const MAX_MAPS_OF_PROGRAM: usize = 128;

/// A program in the kernel.
#[derive(Debug)]
pub(crate) struct OpenProgram {
    pub(crate) fd: OwnedFd,
    /// The first 15 bytes of its name.
    pub(crate) name: String,
    pub(crate) maps: Vec<(MapDef, Map)>,
}

pub(crate) fn open_program(id: u32) -> io::Result<OpenProgram> {
    let fd = open(bpf_cmd::BPF_PROG_GET_FD_BY_ID, id)?;
    let mut map_ids = [0u32; MAX_MAPS_OF_PROGRAM];
    let ask_for_maps = |info: &mut bpf_prog_info| {
        (info.nr_map_ids, info.map_ids) = (map_ids.len() as u32, address_mut(&mut map_ids));
    };
    // SAFETY: `fd` is a program, and the one pointer comes with its buffer's length.
    let info = unsafe { info(fd.as_fd(), ask_for_maps) }?;
    let maps = map_ids.into_iter().take(info.nr_map_ids as usize).map(open_map).collect::<io::Result<_>>()?;
    Ok(OpenProgram { fd, name: text(&info.name), maps })
}

pub(crate) fn open_map(id: u32) -> io::Result<(MapDef, Map)> {
    let fd = open(bpf_cmd::BPF_MAP_GET_FD_BY_ID, id)?;
    // SAFETY: `fd` is a map.
    let info: bpf_map_info = unsafe { info(fd.as_fd(), |_| {}) }?;
    let mut def =
        MapDef::new(&text(&info.name), MapKind(info.type_), info.key_size, info.value_size, info.max_entries);
    def.flags = info.map_flags;
    let map = Map::new(fd, &def, info.ifindex)?;
    Ok((def, map))
}

/// Makes `program` hold on to `map`, though it does not use it.
pub(crate) fn bind_map(program: BorrowedFd, map: impl AsFd) -> io::Result<()> {
    let fill = |attr: &mut bpf_attr| {
        (attr.prog_bind_map.prog_fd, attr.prog_bind_map.map_fd) = (raw(program), raw(map.as_fd()));
    };
    // SAFETY: the command takes no pointer.
    unsafe { bpf(bpf_cmd::BPF_PROG_BIND_MAP, fill) }.0.map(drop)
}

pub(crate) fn pin(object: BorrowedFd, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let fill = |attr: &mut bpf_attr| {
        (attr.__bindgen_anon_4.bpf_fd, attr.__bindgen_anon_4.pathname) =
            (raw(object), address(path.as_bytes_with_nul()));
    };
    // SAFETY: the one pointer is a C string.
    unsafe { bpf(bpf_cmd::BPF_OBJ_PIN, fill) }.0.map(drop)
}

/// The BPF link, if any, through which an XDP program is attached to an interface.
pub(crate) fn find_xdp_link(program_id: u32, ifindex: u32) -> io::Result<Option<OwnedFd>> {
    let mut id = 0;
    loop {
        // SAFETY: the command takes no pointer, and the union holds only integers.
        id = unsafe {
            match bpf(bpf_cmd::BPF_LINK_GET_NEXT_ID, |attr| {
                attr.__bindgen_anon_6.__bindgen_anon_1.start_id = id
            }) {
                (Err(error), _) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                (result, attr) => result.map(|_| attr.__bindgen_anon_6.next_id)?,
            }
        };
        // A link may go away at any time.
        let Ok(link) = open(bpf_cmd::BPF_LINK_GET_FD_BY_ID, id) else { continue };
        // SAFETY: `link` is a link, and its union holds only integers.
        let found = unsafe {
            let info: bpf_link_info = info(link.as_fd(), |_| {})?;
            (info.type_, info.prog_id, info.__bindgen_anon_1.xdp.ifindex)
        };
        if found == (bpf_link_type::BPF_LINK_TYPE_XDP as u32, program_id, ifindex) {
            return Ok(Some(link));
        }
    }
}

pub(crate) fn detach_link(link: BorrowedFd) -> io::Result<()> {
    // SAFETY: the command takes no pointer.
    unsafe { bpf(bpf_cmd::BPF_LINK_DETACH, |attr| attr.link_detach.link_fd = raw(link)) }.0.map(drop)
}

pub(crate) fn program_id(program: BorrowedFd) -> io::Result<u32> {
    // SAFETY: zeros are a valid request for any kind of object, and the kernel writes no more than the size given.
    unsafe { info(program, |_| {}) }.map(|info: bpf_prog_info| info.id)
}

pub(crate) fn map_id(map: BorrowedFd) -> io::Result<u32> {
    // SAFETY: as in `program_id`.
    unsafe { info(map, |_| {}) }.map(|info: bpf_map_info| info.id)
}

/// The code that a JIT has made of the program, in 64-bit words.
pub(crate) fn jited_words(program: BorrowedFd) -> io::Result<Vec<u64>> {
    // SAFETY: `program` is a program, and zeros are a valid request.
    let bytes = unsafe { info::<bpf_prog_info>(program, |_| {}) }?.jited_prog_len;
    let mut words = vec![0u64; bytes as usize / 8];
    let ask_for_code = |info: &mut bpf_prog_info| {
        (info.jited_prog_len, info.jited_prog_insns) = (8 * words.len() as u32, address_mut(&mut words));
    };
    // SAFETY: the one pointer comes with its buffer's length.
    unsafe { info(program, ask_for_code) }?;
    Ok(words)
}

/// The types of a map's keys and values, if its loader gave the kernel BTF.
pub(crate) fn map_types(map: BorrowedFd) -> io::Result<Declaration> {
    // SAFETY: as in `program_id`.
    let map: bpf_map_info = unsafe { info(map, |_| {}) }?;
    let btf = open(bpf_cmd::BPF_BTF_GET_FD_BY_ID, map.btf_id)?;
    // SAFETY: as in `program_id`.
    let size = unsafe { info::<bpf_btf_info>(btf.as_fd(), |_| {}) }?.btf_size;
    let mut bytes = vec![0; size as usize];
    // SAFETY: `btf` is BTF, and the one pointer comes with its buffer's length.
    unsafe {
        info(btf.as_fd(), |info: &mut bpf_btf_info| {
            (info.btf, info.btf_size) = (address_mut(&mut bytes), size)
        })
    }?;
    Ok(KernelBtf::declaration(&bytes, map.btf_key_type_id, map.btf_value_type_id))
}

/// `command` is one of the `GET_FD_BY_ID` family.
fn open(command: bpf_cmd, id: u32) -> io::Result<OwnedFd> {
    // SAFETY: those commands take no pointer, and return a descriptor.
    unsafe { bpf_open(command, |attr| attr.__bindgen_anon_6.__bindgen_anon_1.start_id = id) }
}

/// # Safety
/// `Info` must be the kernel's structure for the kind of object, and the pointers that `fill` stores must be valid.
unsafe fn info<Info>(object: BorrowedFd, fill: impl FnOnce(&mut Info)) -> io::Result<Info> {
    // SAFETY: those structures hold only integers. The rest is passed on to the caller.
    unsafe {
        let mut info: Info = std::mem::zeroed();
        fill(&mut info);
        let (result, _) = bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, |attr| {
            attr.info.bpf_fd = raw(object);
            (attr.info.info, attr.info.info_len) =
                (address_mut(std::slice::from_mut(&mut info)), size_of::<Info>() as u32);
        });
        result.map(|_| info)
    }
}

fn text(name: &[c_char]) -> String {
    name.iter().take_while(|&&byte| byte != 0).map(|&byte| char::from(byte as u8)).collect()
}
