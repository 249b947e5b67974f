//! Private network namespaces joined by a veth pair, for trying a program on real packets.
//!
//! The namespaces have no names: only descriptors keep them. However the process ends, the kernel removes them,
//! with their interfaces and programs.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd};
use std::{io, panic, thread};

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_sys::protocols::NETLINK_ROUTE;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::interface::link_header;
use crate::netlink::{Body, request};
use crate::{Error, Interface, sys};

const VETH_INFO_PEER: u16 = 1;

/// A network namespace.
#[derive(Debug)]
pub struct Namespace(pub(crate) File);

impl Namespace {
    /// A new namespace, which holds only a loopback interface.
    pub fn new() -> Result<Self, Error> {
        let created =
            on_own_thread(|| sys::unshare_network().and_then(|()| File::open("/proc/thread-self/ns/net")));
        created.map(Self).map_err(|cause| Error::system("create a network namespace", cause))
    }

    /// Does `work` inside the namespace. The sockets and processes that it creates stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T, Error> {
        on_own_thread(|| {
            move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network)).map(|()| work())
        })
        .map_err(|cause| Error::system("enter a network namespace", cause))
    }
}

/// A namespace belongs to a thread, so a short-lived one leaves the caller's as it is.
fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|payload| panic::resume_unwind(payload))
}

/// A client and a server, each in its own namespace with one end of a veth pair.
///
/// The client is hosts 1 and 7, and the server host 2, of both `192.0.2.0/24` and `2001:db8::/64`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Lab {
    /// The namespace of [`Lab::CLIENT_INTERFACE`].
    pub client: Namespace,
    /// The namespace of [`Lab::SERVER_INTERFACE`].
    pub server: Namespace,
}

impl Lab {
    /// The client's end of the pair.
    pub const CLIENT_INTERFACE: &str = "client0";
    /// The server's end of the pair.
    pub const SERVER_INTERFACE: &str = "server0";
    /// The client's host numbers.
    pub const CLIENT_HOSTS: [u8; 2] = [1, 7];
    /// The server's host number.
    pub const SERVER_HOST: u8 = 2;

    /// Creates the namespaces and connects them.
    pub fn new() -> Result<Self, Error> {
        let lab = Self { client: Namespace::new()?, server: Namespace::new()? };
        lab.connect()?;
        Ok(lab)
    }

    /// The IPv4 address of a host.
    pub fn ipv4(host: u8) -> IpAddr {
        Ipv4Addr::new(192, 0, 2, host).into()
    }

    /// The IPv6 address of a host.
    pub fn ipv6(host: u8) -> IpAddr {
        Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host.into()).into()
    }

    /// Creates the veth pair, as at first or after it was deleted.
    pub fn connect(&self) -> Result<(), Error> {
        let peer = link_header(0, 0)
            .text(libc::IFLA_IFNAME, Self::CLIENT_INTERFACE)
            .number(libc::IFLA_NET_NS_FD, self.client.0.as_raw_fd() as u32);
        let veth = Body::default()
            .text(libc::IFLA_INFO_KIND, "veth")
            .nested(libc::IFLA_INFO_DATA, Body::default().nested(VETH_INFO_PEER, peer));
        let pair = link_header(0, 0)
            .text(libc::IFLA_IFNAME, Self::SERVER_INTERFACE)
            .nested(libc::IFLA_LINKINFO, veth);
        let created = self.server.enter(|| create(libc::RTM_NEWLINK, pair))?;
        created.map_err(|cause| Error::system("create a veth pair", cause))?;
        self.client.enter(|| configure(Self::CLIENT_INTERFACE, &Self::CLIENT_HOSTS))??;
        self.server.enter(|| configure(Self::SERVER_INTERFACE, &[Self::SERVER_HOST]))?
    }
}

fn configure(name: &str, hosts: &[u8]) -> Result<(), Error> {
    let index = Interface::find(name)?.index;
    let failed = |cause: io::Error| Error::system(format_args!("configure {name}"), cause);
    let up = link_header(index, libc::IFF_UP as u32);
    request(NETLINK_ROUTE, libc::RTM_SETLINK, 0, up).map_err(|failure| failed(failure.into()))?;
    for address in hosts.iter().flat_map(|&host| [Lab::ipv4(host), Lab::ipv6(host)]) {
        let (family, prefix_length, bytes) = match address {
            IpAddr::V4(address) => (libc::AF_INET, 24, address.octets().to_vec()),
            IpAddr::V6(address) => (libc::AF_INET6, 64, address.octets().to_vec()),
        };
        let header = [[family as u8, prefix_length, libc::IFA_F_NODAD as u8, 0], index.to_ne_bytes()];
        match create(libc::RTM_NEWADDR, Body::new(header.as_flattened()).bytes(libc::IFA_LOCAL, &bytes)) {
            // A host with IPv6 switched off still gets an IPv4 lab.
            Err(cause) if address.is_ipv4() => return Err(failed(cause)),
            _ => {}
        }
    }
    Ok(())
}

fn create(kind: u16, body: Body) -> io::Result<()> {
    Ok(request(NETLINK_ROUTE, kind, NLM_F_CREATE | NLM_F_EXCL, body).map(drop)?)
}
