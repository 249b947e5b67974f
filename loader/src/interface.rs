//! Network interfaces, and the netlink request that attaches an XDP program to one.
//!
//! A program attached this way belongs to the interface. Unlike a BPF link, it needs neither a process nor a
//! BPF filesystem to keep it there.

use std::fmt;
use std::os::fd::{AsRawFd, BorrowedFd};

use aya_obj::generated::{XDP_FLAGS_DRV_MODE, XDP_FLAGS_HW_MODE, XDP_FLAGS_REPLACE, XDP_FLAGS_SKB_MODE};
use netlink_packet_core::NLM_F_DUMP;
use netlink_sys::protocols::NETLINK_ROUTE;

use crate::Error;
use crate::netlink::{Attributes, Body, Failure, request};
use crate::veth::Peer;

const LINK_HEADER_BYTES: usize = 16;

const IFLA_XDP_FD: u16 = 1;
const IFLA_XDP_FLAGS: u16 = 3;
const IFLA_XDP_DRV_PROG_ID: u16 = 5;
const IFLA_XDP_SKB_PROG_ID: u16 = 6;
const IFLA_XDP_HW_PROG_ID: u16 = 7;
const IFLA_XDP_EXPECTED_FD: u16 = 8;

/// Where an XDP program runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// In the driver, before the kernel has built a socket buffer.
    Native,
    /// In the network stack, which works on every interface.
    Generic,
    /// On the card.
    Offload,
}

impl Mode {
    /// Every mode.
    pub const ALL: [Self; 3] = [Self::Native, Self::Generic, Self::Offload];

    /// The name that the command line uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Generic => "generic",
            Self::Offload => "offload",
        }
    }

    /// The flag that selects the mode, and the attribute that reports its program.
    fn netlink(self) -> (u32, u16) {
        match self {
            Self::Native => (XDP_FLAGS_DRV_MODE, IFLA_XDP_DRV_PROG_ID),
            Self::Generic => (XDP_FLAGS_SKB_MODE, IFLA_XDP_SKB_PROG_ID),
            Self::Offload => (XDP_FLAGS_HW_MODE, IFLA_XDP_HW_PROG_ID),
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// An interface of the calling thread's network namespace, as it was when it was looked up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub(crate) name: String,
    pub(crate) index: u32,
    pub(crate) mtu: u32,
    pub(crate) max_mtu: Option<u32>,
    /// Only a veth has one.
    pub(crate) peer: Option<Peer>,
    /// The id of the program in each mode that has one.
    pub(crate) program_ids: Vec<(Mode, u32)>,
}

impl Interface {
    /// The interface with this name or alternative name.
    pub fn find(name: &str) -> Result<Self, Error> {
        let missing = || Error::NoSuchInterface { interface: name.to_owned() };
        if name.len() >= 128 {
            return Err(missing());
        }
        let by_name = link_header(0, 0).text(libc::IFLA_ALT_IFNAME, name);
        match request(NETLINK_ROUTE, libc::RTM_GETLINK, 0, by_name) {
            Ok(replies) => replies.first().and_then(|reply| Self::decode(reply)).ok_or_else(missing),
            Err(Failure { errno: libc::ENODEV, .. }) => Err(missing()),
            Err(failure) => Err(Error::system(format_args!("look up the interface {name}"), failure)),
        }
    }

    /// Every interface.
    pub fn all() -> Result<Vec<Self>, Error> {
        let replies = request(NETLINK_ROUTE, libc::RTM_GETLINK, NLM_F_DUMP, link_header(0, 0))
            .map_err(|failure| Error::system("list the interfaces", failure))?;
        Ok(replies.iter().filter_map(|reply| Self::decode(reply)).collect())
    }

    fn decode(reply: &[u8]) -> Option<Self> {
        let (header, attributes) = reply.split_at_checked(LINK_HEADER_BYTES)?;
        let attributes = Attributes(attributes);
        let xdp = attributes.nested(libc::IFLA_XDP);
        let kind = attributes.nested(libc::IFLA_LINKINFO).text(libc::IFLA_INFO_KIND);
        let peer = |index| Peer { index, namespace: attributes.number(libc::IFLA_LINK_NETNSID) };
        Some(Self {
            name: attributes.text(libc::IFLA_IFNAME)?,
            index: u32::from_ne_bytes(*header[4..].first_chunk()?),
            mtu: attributes.number(libc::IFLA_MTU)?,
            max_mtu: attributes.number(libc::IFLA_MAX_MTU),
            peer: attributes.number(libc::IFLA_LINK).filter(|_| kind.as_deref() == Some("veth")).map(peer),
            program_ids: Mode::ALL
                .into_iter()
                .filter_map(|mode| Some((mode, xdp.number(mode.netlink().1)?)))
                .collect(),
        })
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The kernel's number for it.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// Its MTU.
    pub fn mtu(&self) -> u32 {
        self.mtu
    }

    /// Whether the program with this id is attached to it.
    pub fn runs(&self, program_id: u32) -> bool {
        self.program_ids.iter().any(|&(_, id)| id == program_id)
    }

    /// Swaps `old` for `new` in one step, or fails with `EEXIST` if `old` is no longer what runs in `mode`.
    pub(crate) fn swap_program(
        &self,
        mode: Mode,
        old: Option<BorrowedFd>,
        new: Option<BorrowedFd>,
    ) -> Result<(), Failure> {
        let descriptor = |program: Option<BorrowedFd>| program.map_or(-1, |fd| fd.as_raw_fd()) as u32;
        let xdp = Body::default()
            .number(IFLA_XDP_FD, descriptor(new))
            .number(IFLA_XDP_EXPECTED_FD, descriptor(old))
            .number(IFLA_XDP_FLAGS, mode.netlink().0 | XDP_FLAGS_REPLACE);
        let body = link_header(self.index, 0).nested(libc::IFLA_XDP, xdp);
        request(NETLINK_ROUTE, libc::RTM_SETLINK, 0, body).map(drop)
    }
}

/// An `ifinfomsg` that names the interface `index`, if not 0, and turns on `flags`.
pub(crate) fn link_header(index: u32, flags: u32) -> Body {
    Body::new([0, index, flags, flags].map(u32::to_ne_bytes).as_flattened())
}
