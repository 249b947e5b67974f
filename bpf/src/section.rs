//! What the name of a program's section means to loaders. libbpf's table is the reference.

use crate::ProgramKind;

/// What a program is attached to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Attach {
    /// A network device.
    Device,
    /// An entry of a device map, where it runs on redirected packets.
    DevMap,
    /// An entry of a CPU map, where it runs on redirected packets.
    CpuMap,
}

/// What a section's name says of the XDP or TC programs in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SectionKind {
    /// What they are attached to.
    pub attach: Attach,
    /// They cope with a packet in several buffers.
    pub takes_fragments: bool,
    /// libbpf knows the name. If not, it loads them only for a tool that sets their type, as `ip link` does.
    pub is_known: bool,
}

/// The names that libbpf takes for XDP and TC, each of which may also have a `?` in front.
#[rustfmt::skip]
const KNOWN: [&str; 12] = [
    "xdp", "xdp.frags", "xdp/devmap", "xdp/cpumap", "xdp.frags/devmap", "xdp.frags/cpumap",
    "tc", "tc/ingress", "tc/egress", "tcx/ingress", "tcx/egress", "classifier",
];

/// How libbpf's names for other hooks start, up to a `/` or a `.`.
#[rustfmt::skip]
const OTHER_HOOKS: [&str; 37] = [
    "socket", "sk_reuseport", "kprobe", "kretprobe", "uprobe", "uretprobe", "ksyscall", "kretsyscall", "usdt",
    "action", "netkit", "tracepoint", "tp", "raw_tracepoint", "raw_tp", "tp_btf", "fentry", "fexit", "fmod_ret",
    "freplace", "lsm", "lsm_cgroup", "iter", "syscall", "perf_event", "lwt_in", "lwt_out", "lwt_xmit",
    "lwt_seg6local", "sockops", "sk_skb", "sk_msg", "sk_lookup", "flow_dissector", "lirc_mode2", "struct_ops",
    "netfilter",
];

impl SectionKind {
    /// The meaning of `name`. A program that came from no object, and so has no section, is a plain one.
    pub fn of(name: &str) -> Self {
        let name = name.strip_prefix('?').unwrap_or(name);
        // Before libbpf 1.0 these were `xdp_devmap/NAME` and `xdp_cpumap/NAME`, as other loaders still allow.
        let (hook, rest) = name.split_once('/').unwrap_or((name, ""));
        let attach = match (hook, rest.split('/').next()) {
            ("xdp" | "xdp.frags", Some("devmap")) | ("xdp_devmap" | "xdp.frags_devmap", Some(_))
                if !rest.is_empty() =>
            {
                Attach::DevMap
            }
            ("xdp" | "xdp.frags", Some("cpumap")) | ("xdp_cpumap" | "xdp.frags_cpumap", Some(_))
                if !rest.is_empty() =>
            {
                Attach::CpuMap
            }
            _ => Attach::Device,
        };
        let is_known = name.is_empty() || KNOWN.contains(&name);
        Self { attach, takes_fragments: name.starts_with("xdp.frags"), is_known }
    }
}

/// What a section's name says of the kind of its programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hook {
    Network(ProgramKind),
    Other,
    Unknown,
}

impl Hook {
    /// Besides libbpf's names, this takes those that older loaders allowed, such as `xdp_drop`, `cls_main`,
    /// `socket1` and iproute2's default `prog`.
    pub(crate) fn of(section: &str) -> Self {
        let hook = section.trim_start_matches('?').split('/').next().unwrap_or_default();
        let family =
            hook.split('.').next().unwrap_or_default().trim_end_matches(|c: char| c.is_ascii_digit());
        let first_word = hook.split(|c: char| !c.is_ascii_alphabetic()).next().unwrap_or_default();
        if matches!(first_word, "tc" | "tcx" | "cls" | "classifier") {
            Self::Network(ProgramKind::Tc)
        } else if hook.contains("xdp") || hook == "prog" {
            Self::Network(ProgramKind::Xdp)
        } else if first_word == "cgroup" || OTHER_HOOKS.contains(&family) || OTHER_HOOKS.contains(&hook) {
            Self::Other
        } else {
            Self::Unknown
        }
    }
}
