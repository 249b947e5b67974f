//! Netlink requests, with the kernel's own explanation when one fails.
//!
//! Only the few attributes that are needed get decoded, so one that a newer kernel has added or grown does no harm.

use std::io;

use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_ACK, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NlasIterator,
};
use netlink_sys::Socket;

const HEADER_BYTES: usize = 16;
const NLMSGERR_ATTR_MSG: u16 = 1;

/// A message's body under construction: a fixed header, then attributes.
#[derive(Default)]
pub(crate) struct Body(Vec<u8>);

impl Body {
    pub(crate) fn new(header: &[u8]) -> Self {
        Self(header.to_vec())
    }

    pub(crate) fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        let (attribute, start) = (DefaultNla::new(kind, value.to_vec()), self.0.len());
        self.0.resize(start + attribute.buffer_len(), 0);
        attribute.emit(&mut self.0[start..]);
        self
    }

    pub(crate) fn number(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_ne_bytes())
    }

    pub(crate) fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, format!("{value}\0").as_bytes())
    }

    pub(crate) fn nested(self, kind: u16, inner: Self) -> Self {
        self.bytes(kind, &inner.0)
    }
}

/// Received attributes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Attributes<'a>(pub(crate) &'a [u8]);

impl<'a> Attributes<'a> {
    pub(crate) fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        let found =
            NlasIterator::new(self.0).map_while(Result::ok).find(|attribute| attribute.kind() == kind)?;
        let length = usize::from(found.length());
        found.into_inner().get(4..length)
    }

    pub(crate) fn number(self, kind: u16) -> Option<u32> {
        self.bytes(kind)?.first_chunk().copied().map(u32::from_ne_bytes)
    }

    pub(crate) fn text(self, kind: u16) -> Option<String> {
        Some(String::from_utf8_lossy(self.bytes(kind)?).trim_end_matches('\0').to_owned())
    }

    pub(crate) fn nested(self, kind: u16) -> Self {
        Self(self.bytes(kind).unwrap_or_default())
    }
}

/// A request that failed.
#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) errno: i32,
    pub(crate) explanation: Option<String>,
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self { errno: error.raw_os_error().unwrap_or(libc::EIO), explanation: None }
    }
}

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        match failure.explanation {
            Some(explanation) if failure.errno != libc::EPERM => Self::other(explanation),
            _ => Self::from_raw_os_error(failure.errno),
        }
    }
}

/// Sends one request in the calling thread's network namespace, and returns the body of each reply.
pub(crate) fn request(protocol: isize, kind: u16, flags: u16, body: Body) -> Result<Vec<Vec<u8>>, Failure> {
    let socket = Socket::new(protocol)?;
    socket.set_ext_ack(true)?;
    socket.set_cap_ack(true)?;
    let mut message = [&[0; HEADER_BYTES], &body.0[..]].concat();
    let mut header = NetlinkBuffer::new(&mut message);
    header.set_length((HEADER_BYTES + body.0.len()) as u32);
    header.set_message_type(kind);
    header.set_flags(NLM_F_REQUEST | NLM_F_ACK | flags);
    socket.send(&message, 0)?;

    let mut replies = Vec::new();
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = &datagram[..];
        while let Ok(reply) = NetlinkBuffer::new_checked(rest) {
            if matches!(reply.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                return acknowledgement(reply.payload()).map(|()| replies);
            }
            replies.push(reply.payload().to_vec());
            rest = rest.get((reply.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

/// An acknowledgement holds a negated error number, the request's header, and attributes.
fn acknowledgement(payload: &[u8]) -> Result<(), Failure> {
    match payload.first_chunk().copied().map_or(0, i32::from_ne_bytes) {
        0 => Ok(()),
        code => {
            let attributes = Attributes(payload.get(4 + HEADER_BYTES..).unwrap_or_default());
            Err(Failure { errno: -code, explanation: attributes.text(NLMSGERR_ATTR_MSG) })
        }
    }
}
