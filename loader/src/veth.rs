//! The two ways in which a veth makes a sound program look broken. Both lie in the settings of its peer.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use netlink_sys::protocols::{NETLINK_GENERIC, NETLINK_ROUTE};

use crate::netlink::{Attributes, Body, request};
use crate::{Interface, Namespace, sys};

const GENERIC_HEADER_BYTES: usize = 4;
const NETDEV_CMD_DEV_GET: u8 = 1;
const NETDEV_A_DEV_IFINDEX: u16 = 1;
const NETDEV_A_DEV_XDP_FEATURES: u16 = 3;
const NETDEV_XDP_ACT_NDO_XMIT: u64 = 4;

const NSID_HEADER: [u8; 4] = [0; 4];
const NETNSA_NSID: u16 = 1;
const NETNSA_FD: u16 = 3;

/// The other end of a veth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Peer {
    pub(crate) index: u32,
    /// What this namespace calls the peer's, if that is another.
    pub(crate) namespace: Option<u32>,
}

impl Interface {
    /// Whether this is a veth that loses what a native program sends with `XDP_TX`, because its peer has neither
    /// an XDP program nor GRO. Kernels before 6.3 do not tell, so there every veth is suspect.
    pub fn loses_xdp_tx(&self) -> bool {
        self.peer.is_some()
            && self.xdp_features().is_none_or(|features| features & NETDEV_XDP_ACT_NDO_XMIT == 0)
    }

    /// Whether this is a veth whose peer leaves TCP and UDP checksums to hardware that is not there. That is how a veth
    /// starts out, so it is assumed of a peer that cannot be found.
    pub fn gets_unfinished_checksums(&self) -> bool {
        let Some(Peer { index, namespace }) = self.peer else { return false };
        let ask = || {
            let peer = Self::all().ok()?.into_iter().find(|interface| interface.index == index)?;
            sys::offloads_checksums(&peer.name).ok()
        };
        let answer = match namespace {
            None => ask(),
            Some(id) => find_namespace(id).and_then(|namespace| namespace.enter(ask).ok()?),
        };
        answer.unwrap_or(true)
    }

    fn xdp_features(&self) -> Option<u64> {
        let ask = |family, body, kind| {
            let reply = request(NETLINK_GENERIC, family, 0, body).ok()?.pop()?;
            Attributes(reply.get(GENERIC_HEADER_BYTES..)?).bytes(kind).map(<[u8]>::to_vec)
        };
        let command = |command| Body::new(&[command, 1, 0, 0]);
        let get_family =
            command(libc::CTRL_CMD_GETFAMILY as u8).text(libc::CTRL_ATTR_FAMILY_NAME as u16, "netdev");
        let family = ask(libc::GENL_ID_CTRL as u16, get_family, libc::CTRL_ATTR_FAMILY_ID as u16)?;
        let get_device = command(NETDEV_CMD_DEV_GET).number(NETDEV_A_DEV_IFINDEX, self.index);
        let features =
            ask(u16::from_ne_bytes(*family.first_chunk()?), get_device, NETDEV_A_DEV_XDP_FEATURES)?;
        Some(u64::from_ne_bytes(*features.first_chunk()?))
    }
}

/// The kernel opens no namespace by its id, so those that have a name or a process are each asked for theirs.
fn find_namespace(id: u32) -> Option<Namespace> {
    let entries = |folder| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let paths = entries("/run/netns").chain(entries("/proc").map(|process: PathBuf| process.join("ns/net")));
    let has_id = |file: &File| {
        let question = Body::new(&NSID_HEADER).number(NETNSA_FD, file.as_raw_fd() as u32);
        let reply =
            request(NETLINK_ROUTE, libc::RTM_GETNSID, 0, question).ok().and_then(|mut replies| replies.pop());
        reply.and_then(|reply| Attributes(reply.get(NSID_HEADER.len()..)?).number(NETNSA_NSID)) == Some(id)
    };
    paths.filter_map(|path| File::open(path).ok()).find(has_id).map(Namespace)
}
