//! Telling the user what a port has changed.

use std::fmt;

use xdpfit_bpf::{MapKind, SourceLine};

/// A change that user space can notice. Names in it come from the object, and may hold anything.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are the names that each comment speaks of")]
pub enum Change {
    /// A per-CPU map of counters has become one that all share.
    SharedMap { map: String, kind: MapKind },
    /// Plain additions to a shared map's values have become atomic.
    AtomicAdds { map: String },
    /// A section of read-only data has become constants in the code.
    FrozenData { section: String },
    /// A map has lost a flag.
    DroppedFlag { map: String, flag: &'static str },
    /// A program no longer calls `bpf_printk`.
    RemovedPrintk { program: String, calls: usize },
    /// A map that nothing uses is gone.
    RemovedMap { map: String },
    /// Any other change after which every packet is treated as before, and what it means.
    Exact { meaning: String },
    /// A change after which a packet may be treated differently, and what it means.
    Approximate { meaning: String },
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SharedMap { map, kind } => write!(
                f,
                "per-CPU map `{map}` is now a shared {kind} with atomic adds: read one value for each key, not one for each CPU"
            ),
            Self::AtomicAdds { map } => write!(f, "additions to the values of `{map}` are now atomic"),
            Self::FrozenData { section } => {
                write!(f, "`{section}` is frozen into the code: a loader can no longer set it")
            }
            Self::DroppedFlag { map, flag } => write!(f, "map `{map}` no longer has the flag {flag}"),
            Self::RemovedPrintk { program, calls: 1 } => {
                write!(f, "1 call of bpf_printk is removed from `{program}`")
            }
            Self::RemovedPrintk { program, calls } => {
                write!(f, "{calls} calls of bpf_printk are removed from `{program}`")
            }
            Self::RemovedMap { map } => write!(f, "unused map `{map}` is removed"),
            Self::Exact { meaning } => f.write_str(meaning),
            Self::Approximate { meaning } => write!(f, "approximate: {meaning}"),
        }
    }
}

/// Changes, each with the line of source that calls for it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Changes(pub(crate) Vec<(Change, Option<SourceLine>)>);

impl Changes {
    pub(crate) fn add(&mut self, change: Change, line: Option<&SourceLine>) {
        self.0.push((change, line.cloned()));
    }

    pub(crate) fn exact(&mut self, meaning: String, line: Option<&SourceLine>) {
        self.add(Change::Exact { meaning }, line);
    }

    pub(crate) fn approximate(&mut self, meaning: String, line: Option<&SourceLine>) {
        self.add(Change::Approximate { meaning }, line);
    }
}

/// Names in backquotes, as a sentence lists them.
pub(crate) fn listed<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut names = Vec::from_iter(names.into_iter().map(|name| format!("`{name}`")));
    let last = names.pop().unwrap_or_default();
    if names.is_empty() { last } else { format!("{} and {last}", names.join(", ")) }
}
