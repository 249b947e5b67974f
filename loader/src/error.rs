//! What can go wrong, by cause. The kernel's error numbers are interpreted where the call is made.

use std::path::PathBuf;
use std::{fmt, io};

use xdpfit_bpf::Slot;

use crate::Mode;

/// Why the kernel did not do what was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain the fields")]
pub enum Error {
    #[error("not permitted to {action}: that takes root, or CAP_SYS_ADMIN and CAP_NET_ADMIN")]
    Privileges { action: String },
    #[error("there is no interface `{interface}` in this network namespace")]
    NoSuchInterface { interface: String },
    #[error("the driver of {interface} does not support XDP in {mode} mode")]
    UnsupportedMode { interface: String, mode: Mode },
    /// `mtu` is the interface's own. On a veth it is the peer's that counts.
    #[error("the MTU is too large for this program in {mode} mode on {interface}")]
    MtuTooLarge { interface: String, mode: Mode, mtu: u32, largest: Option<u32> },
    #[error("{interface} runs the program `{program}` (id {id}), which xdpfit did not load")]
    ForeignProgram { interface: String, program: String, id: u32 },
    #[error("something else changed the program on {interface} at the same time")]
    Raced { interface: String },
    #[error("xdpfit's filter is not loaded on {interface}")]
    NoFilter { interface: String, other: Option<String> },
    #[error("{0}")]
    Refused(Refusal),
    #[error("the kernel refused to create the map `{map}`: {cause}")]
    MapRefused { map: String, cause: String },
    #[error(transparent)]
    Limit(#[from] xdpfit_rules::Limit),
    #[error("{0}")]
    DoesNotFit(String),
    #[error("{} is blank, as after a failed download, and that would lift its rules", list.display())]
    BlankList { list: PathBuf },
    #[error("{0}")]
    Unsupported(String),
    #[error("could not {action}: {cause}")]
    System { action: String, cause: io::Error },
}

impl Error {
    /// A failed call that has no more particular explanation. `action` completes "could not".
    pub(crate) fn system(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let (action, cause) = (action.to_string(), cause.into());
        match cause.raw_os_error() {
            Some(libc::EPERM) => Self::Privileges { action },
            _ => Self::System { action, cause },
        }
    }
}

/// The kernel's verifier, or a card's driver, has refused a program.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Refusal {
    /// The error number of the load.
    pub errno: i32,
    /// The end of the verifier's log.
    pub log: String,
}

impl Refusal {
    /// The lines after the last instruction that the verifier traced, without its statistics.
    pub fn reason(&self) -> String {
        let is_noise = |line: &&str| {
            ["processed ", "verification time", "stack depth", "; "]
                .iter()
                .any(|noise| line.starts_with(noise))
        };
        let after_trace = self.log.lines().rev().take_while(|line| traced_slot(line).is_none());
        let mut lines: Vec<_> = after_trace.filter(|line| !line.is_empty() && !is_noise(line)).collect();
        lines.reverse();
        if lines.is_empty() {
            return format!("it logged no reason, only \"{}\"", io::Error::from_raw_os_error(self.errno));
        }
        lines.join("\n")
    }

    /// The last instruction that the verifier traced.
    pub fn slot(&self) -> Option<Slot> {
        self.log.lines().rev().find_map(traced_slot)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the kernel refused the program: {}", self.reason())
    }
}

/// The number before a traced instruction or state, such as `12: (61) r2 = *(u32 *)(r1 +4)`.
fn traced_slot(line: &str) -> Option<Slot> {
    line.split_once(": ")?.0.parse().ok().map(Slot)
}
