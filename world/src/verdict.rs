//! What a program's return value means.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The hook that a program is written for, which fixes its context and its verdicts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum ProgramKind {
    /// An XDP program, whose context is `xdp_md`.
    #[default]
    Xdp,
    /// A TC classifier (cls_bpf) in direct-action mode, whose context is `__sk_buff`.
    Tc,
}

impl fmt::Display for ProgramKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Xdp => "XDP",
            Self::Tc => "TC",
        })
    }
}

/// The fate of a packet. It is displayed by the kernel's name for it, such as `XDP_PASS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the variants are the kernel's XDP_* and TC_ACT_* constants")]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Verdict {
    XdpAborted,
    XdpDrop,
    XdpPass,
    XdpTx,
    XdpRedirect,
    #[serde(rename = "TC_ACT_UNSPEC")]
    TcUnspec,
    #[serde(rename = "TC_ACT_OK")]
    TcOk,
    #[serde(rename = "TC_ACT_RECLASSIFY")]
    TcReclassify,
    #[serde(rename = "TC_ACT_SHOT")]
    TcShot,
    #[serde(rename = "TC_ACT_PIPE")]
    TcPipe,
    #[serde(rename = "TC_ACT_STOLEN")]
    TcStolen,
    #[serde(rename = "TC_ACT_QUEUED")]
    TcQueued,
    #[serde(rename = "TC_ACT_REPEAT")]
    TcRepeat,
    #[serde(rename = "TC_ACT_REDIRECT")]
    TcRedirect,
    #[serde(rename = "TC_ACT_TRAP")]
    TcTrap,
}

impl Verdict {
    /// The meaning of the low half of R0. An unknown value aborts in XDP and is unspecified in TC.
    pub fn new(kind: ProgramKind, r0: u32) -> Self {
        use Verdict::*;
        let (known, otherwise): (&[Self], _) = match kind {
            ProgramKind::Xdp => (&[XdpAborted, XdpDrop, XdpPass, XdpTx, XdpRedirect], XdpAborted),
            ProgramKind::Tc => (
                &[TcOk, TcReclassify, TcShot, TcPipe, TcStolen, TcQueued, TcRepeat, TcRedirect, TcTrap],
                TcUnspec,
            ),
        };
        known.get(r0 as usize).copied().unwrap_or(otherwise)
    }

    /// The verdict as a card reports it: the firmware has four outcomes for each kind of program.
    pub fn on_card(self) -> Self {
        use Verdict::*;
        match self {
            XdpRedirect => XdpAborted,
            TcQueued => TcStolen,
            TcOk | TcReclassify | TcPipe | TcRepeat | TcTrap => TcUnspec,
            other => other,
        }
    }

    /// Whether the packet travels on, to the host or to a port.
    pub fn forwards(self) -> bool {
        use Verdict::*;
        !matches!(self, XdpAborted | XdpDrop | TcShot | TcStolen | TcQueued | TcTrap)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
