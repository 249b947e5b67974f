//! Sending and receiving whole Ethernet frames on an interface.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{Error, Interface};

const EVERY_PROTOCOL: u16 = (libc::ETH_P_ALL as u16).to_be();
const MAX_FRAME: usize = 1 << 16;
/// A VLAN tag follows the two addresses.
const TAG_OFFSET: usize = 12;

/// A packet socket that sees every frame which arrives on one interface and gets past its XDP program.
#[derive(Debug)]
pub struct Port {
    socket: OwnedFd,
    name: String,
}

impl Port {
    /// The interface is promiscuous for as long as the port is open.
    pub fn open(interface: &Interface) -> Result<Self, Error> {
        let socket = bound_socket(interface.index as i32);
        let name = interface.name().to_owned();
        Ok(Self {
            socket: socket.map_err(|cause| Error::system(format_args!("listen on {name}"), cause))?,
            name,
        })
    }

    /// Sends a frame, which has no check sequence.
    pub fn send(&self, frame: &[u8]) -> Result<(), Error> {
        let failed =
            |cause| Error::system(format_args!("send {} bytes on {}", frame.len(), self.name), cause);
        rustix::io::write(&self.socket, frame).map(drop).map_err(failed)
    }

    /// The next frame that arrives on one of `ports` within `patience`, with the position of that port.
    pub fn receive(ports: &[&Self], patience: Duration) -> Result<Option<(usize, Vec<u8>)>, Error> {
        let mut polled = Vec::from_iter(ports.iter().map(|port| PollFd::new(&port.socket, PollFlags::IN)));
        let timeout = Timespec::try_from(patience).ok();
        poll(&mut polled, timeout.as_ref()).map_err(|cause| Error::system("wait for a frame", cause))?;
        let Some(ready) = polled.iter().position(|polled| !polled.revents().is_empty()) else {
            return Ok(None);
        };
        let Self { socket, name } = ports[ready];
        let frame =
            read_frame(socket).map_err(|cause| Error::system(format_args!("receive on {name}"), cause))?;
        Ok(Some((ready, frame)))
    }
}

fn succeeded(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

fn bound_socket(index: i32) -> io::Result<OwnedFd> {
    // SAFETY: the call takes no pointer, and a descriptor that it returns is new. With protocol 0 the socket gets
    // no frame of another interface before it is bound.
    let socket: OwnedFd = unsafe {
        let fd = succeeded(libc::socket(libc::AF_PACKET, libc::SOCK_RAW | libc::SOCK_CLOEXEC, 0) as isize)?;
        std::os::fd::FromRawFd::from_raw_fd(fd as i32)
    };
    let promiscuous = libc::packet_mreq {
        mr_ifindex: index,
        mr_type: libc::PACKET_MR_PROMISC as u16,
        mr_alen: 0,
        mr_address: [0; 8],
    };
    set_option(&socket, libc::PACKET_ADD_MEMBERSHIP, &promiscuous)?;
    set_option(&socket, libc::PACKET_IGNORE_OUTGOING, &1i32)?;
    set_option(&socket, libc::PACKET_AUXDATA, &1i32)?;
    // SAFETY: the address holds only integers, and is passed with its own length.
    unsafe {
        let mut address: libc::sockaddr_ll = std::mem::zeroed();
        (address.sll_family, address.sll_protocol, address.sll_ifindex) =
            (libc::AF_PACKET as u16, EVERY_PROTOCOL, index);
        succeeded(libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as u32)
            as isize)?;
    }
    Ok(socket)
}

fn set_option<T>(socket: &OwnedFd, name: i32, value: &T) -> io::Result<()> {
    let (pointer, length) = (std::ptr::from_ref(value).cast(), size_of::<T>() as u32);
    // SAFETY: the pointer comes with its value's length.
    succeeded(
        unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_PACKET, name, pointer, length) } as isize
    )
    .map(drop)
}

/// The kernel takes a frame's outer VLAN tag off and reports it apart, so this puts it back.
fn read_frame(socket: &OwnedFd) -> io::Result<Vec<u8>> {
    #[repr(C)]
    struct Control {
        header: libc::cmsghdr,
        details: libc::tpacket_auxdata,
    }

    let mut frame = vec![0u8; MAX_FRAME];
    let mut buffer = libc::iovec { iov_base: frame.as_mut_ptr().cast(), iov_len: frame.len() };
    // SAFETY: both structures hold only integers and pointers, and each pointer comes with its buffer's length. The
    // socket has been asked for one kind of control message, which is laid out as `Control`.
    let (length, details) = unsafe {
        let (mut control, mut message): (Control, libc::msghdr) = std::mem::zeroed();
        (message.msg_iov, message.msg_iovlen) = (&raw mut buffer, 1);
        (message.msg_control, message.msg_controllen) =
            ((&raw mut control).cast(), size_of::<Control>() as _);
        (succeeded(libc::recvmsg(socket.as_raw_fd(), &mut message, 0))?, control.details)
    };
    frame.truncate(length);
    if details.tp_status & libc::TP_STATUS_VLAN_VALID != 0 && length >= TAG_OFFSET {
        let tag = [details.tp_vlan_tpid, details.tp_vlan_tci].map(u16::to_be_bytes);
        frame.splice(TAG_OFFSET..TAG_OFFSET, tag.into_iter().flatten());
    }
    Ok(frame)
}
