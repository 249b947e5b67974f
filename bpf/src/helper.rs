//! The kernel's helper functions: what each takes, gives and does, and what becomes of it on the card.
//!
//! One table describes them all, and [`Helper::signature`] reads it. The verifier, the interpreter, the
//! compilers and the diagnostics ask it rather than list helpers of their own.

mod names;
mod table;

use std::fmt;

use crate::{MapOp, ProgramKind, Reg};

/// A helper's number. It is displayed by its name, such as `bpf_map_lookup_elem`, if it has one.
///
/// The few [kernel functions](Self::is_kernel_function) that are modelled count as helpers too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Helper(pub u32);

/// Where our numbers for kernel functions start: above every helper's, and every BTF type's.
const FIRST_KERNEL_FUNCTION: u32 = 1 << 30;

impl Helper {
    /// The name without its `bpf_` prefix, if Linux has such a helper.
    pub fn name(self) -> Option<&'static str> {
        match self.0.checked_sub(FIRST_KERNEL_FUNCTION) {
            Some(index) => names::KERNEL_FUNCTIONS.get(index as usize).copied(),
            None => names::HELPERS.get(self.0.checked_sub(1)? as usize).copied(),
        }
    }

    /// The helper with this name, with or without its `bpf_` prefix.
    pub fn from_name(name: &str) -> Option<Self> {
        let name = name.strip_prefix("bpf_").unwrap_or(name);
        Self::named(name).filter(|helper| helper.name() == Some(name))
    }

    /// The helper with this name, in either letter case.
    const fn named(name: &str) -> Option<Self> {
        const fn position(names: &[&str], name: &str) -> Option<u32> {
            let mut index = 0;
            while index < names.len() {
                if names[index].as_bytes().eq_ignore_ascii_case(name.as_bytes()) {
                    return Some(index as u32);
                }
                index += 1;
            }
            None
        }
        match (position(&names::HELPERS, name), position(&names::KERNEL_FUNCTIONS, name)) {
            (Some(index), _) => Some(Self(index + 1)),
            (_, Some(index)) => Some(Self(FIRST_KERNEL_FUNCTION + index)),
            _ => None,
        }
    }

    /// Whether this is a kfunc. Its number is our own, and a loader puts the running kernel's in its place.
    pub fn is_kernel_function(self) -> bool {
        self.0 >= FIRST_KERNEL_FUNCTION && self.name().is_some()
    }

    /// The registers that it may read: all five, if it has no [`signature`](Self::signature).
    pub fn arguments(self) -> &'static [Reg] {
        &Reg::ARGUMENTS[..self.signature().map_or(Reg::ARGUMENTS.len(), |signature| signature.args.len())]
    }

    /// What it does: [`Effect::Other`], if it has no signature.
    pub fn effect(self) -> Effect {
        self.signature().map_or(Effect::Other, |signature| signature.effect)
    }

    /// What the firmware must offer for the card to run it; `None` if no card does.
    pub fn card_feature(self) -> Option<CardFeature> {
        self.signature()?.card_feature
    }

    /// What can stand in for it on the card.
    pub fn replacement(self) -> Option<Replacement> {
        self.signature()?.replacement
    }
}

impl fmt::Display for Helper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => write!(f, "bpf_{name}"),
            None => write!(f, "{}", self.0),
        }
    }
}

/// A helper's row in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Signature {
    /// What it demands of R1 and up.
    pub args: &'static [Arg],
    /// What it leaves in R0.
    pub returns: Returns,
    /// The one kind of program that may call it, if not both.
    pub only_for: Option<ProgramKind>,
    /// Only a program whose licence is compatible with the GPL may call it.
    pub needs_gpl: bool,
    /// Its buffers may be in the packet.
    pub reads_packet: bool,
    /// It releases the record or socket that is passed.
    pub releases: bool,
    /// What it does.
    pub effect: Effect,
    /// What the firmware must offer for the card to run it; `None` if no card does.
    pub card_feature: Option<CardFeature>,
    /// What can stand in for it on the card.
    pub replacement: Option<Replacement>,
}

impl Signature {
    /// Whether it invalidates every pointer to the packet.
    pub fn moves_packet(&self) -> bool {
        matches!(self.effect, Effect::MovesPacket | Effect::TailCalls)
    }

    /// Whether it adds, replaces or removes entries of its map.
    pub fn changes_map(&self) -> bool {
        self.effect == Effect::ChangesMap
    }

    /// Each argument with its register.
    pub fn registers(&self) -> impl Iterator<Item = (Reg, Arg)> + use<> {
        Reg::ARGUMENTS.into_iter().zip(self.args.iter().copied())
    }

    /// What it does with the map that it takes, if it takes one.
    pub fn map_op(&self) -> Option<MapOp> {
        self.args.iter().find_map(|arg| if let Arg::Map(op) = arg { Some(*op) } else { None })
    }
}

/// What a helper demands of one argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Arg {
    /// Anything that is initialized.
    Any,
    /// The same, of which the helper takes the low half.
    Int,
    /// Anything at all, since the helper may not use it.
    Optional,
    /// The program's context.
    Context,
    /// A map of a kind that [supports](crate::MapKind::supports) this.
    Map(MapOp),
    /// As many bytes as a key of that map.
    Key,
    /// As many bytes as a value of that map.
    Value(Access),
    /// This many bytes.
    Fixed(Access, u32),
    /// As many bytes as the next argument says.
    Buffer(Access),
    /// The same, or null if that is zero.
    BufferOrNull(Access),
    /// The size of the buffer before it, which is not zero.
    Size,
    /// The size of the buffer before it.
    SizeOrZero,
    /// The constant size of a record to reserve.
    RecordSize,
    /// A reserved record of a ring buffer.
    Record,
    /// A socket.
    Socket,
    /// A string in frozen data.
    Text,
    /// A spin lock to take.
    Lock,
    /// The spin lock that is held.
    Unlock,
    /// A map value's `bpf_timer`.
    Timer,
    /// The address of a function, which the helper calls.
    Callback,
    /// What the callback is given: a pointer to the stack, or null.
    CallbackData,
    /// Eight aligned bytes of the stack, which become an iterator.
    NewIterator,
    /// An iterator.
    Iterator,
    /// An iterator, which is plain stack afterwards.
    EndedIterator,
}

/// What is done to memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It is only read.
    Read,
    /// All of it is written, and none read.
    Write,
    /// It may be both read and written.
    Modify,
}

/// What a helper leaves in R0. Every pointer may be null.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Returns {
    /// Nothing that may be read.
    Nothing,
    /// A number.
    Number,
    /// What a lookup finds in the map that was passed.
    MapValue,
    /// A record of a ring buffer, which must be released.
    Record,
    /// A socket, which must be released.
    NewSocket(SocketKind),
    /// Another view of the socket that was passed.
    SameSocket(SocketKind),
    /// A socket that needs no release.
    OtherSocket,
    /// A pointer to the iterator's next number, of four bytes; null once it is drained.
    NextNumber,
}

/// Which view of a socket a pointer gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SocketKind {
    /// The fields of `bpf_sock` that every socket has.
    Common,
    /// All of `bpf_sock`.
    Full,
    /// `bpf_tcp_sock`.
    Tcp,
    /// `bpf_xdp_sock`.
    Xdp,
}

/// What a helper does, besides setting R0 and writing the memory that its [`Arg`]s lend it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effect {
    /// Nothing: its results follow from its arguments, the packet and the maps.
    None,
    /// Nothing, but it gives the time.
    ReadsClock,
    /// Nothing, but it tells where the program runs.
    ReadsCpu,
    /// Nothing, but its results follow from the kernel's own state, such as routes and sockets.
    ReadsKernel,
    /// It draws a random number.
    Random,
    /// It adds, replaces or removes entries of its map.
    ChangesMap,
    /// It takes or releases a spin lock.
    Locks,
    /// It writes bytes of the packet, and pointers to them stay valid.
    WritesPacket,
    /// It may change the packet in any way, and invalidates every pointer to it.
    MovesPacket,
    /// It prepares or sends a record for user space.
    Outputs,
    /// It writes to the kernel's trace log.
    Logs,
    /// It chooses where the packet goes if the program returns the verdict that redirects.
    Redirects,
    /// It continues in another program, and returns only if there is none.
    TailCalls,
    /// Whatever its callback does.
    CallsBack,
    /// Something else in the kernel.
    Other,
}

impl Effect {
    /// Whether the helper changes nothing, so that a call whose results are unused can be removed.
    pub fn only_reads(self) -> bool {
        matches!(self, Self::None | Self::ReadsClock | Self::ReadsCpu | Self::ReadsKernel)
    }
}

/// A routine or capability of the firmware. Each serves one of the seven helpers that a card can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is named after its helper")]
pub enum CardFeature {
    Lookup,
    Update,
    Delete,
    EventOutput,
    Random,
    AdjustHead,
    AdjustTail,
}

/// What can stand in on the card for a helper that it lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Replacement {
    /// Arithmetic that sums the words.
    InlineChecksum,
    /// Loads and stores between `data` and `data_end`.
    DirectAccess,
    /// Comparisons of single bytes.
    InlineComparison,
    /// A loop of jumps.
    PlainLoop,
    /// A call to the other program.
    StaticCall,
    /// `bpf_perf_event_output`.
    PerfEvent,
    /// Nothing at all, since it only serves logging.
    Removal,
    /// A constant: the card counts as one CPU.
    OneCpu,
    /// A map that the host writes the time to.
    TickedClock,
    /// Atomic adds, or an update of the whole entry.
    AtomicAdds,
    /// `XDP_TX` or a receive queue where they serve; otherwise the host.
    TransmitOrHost,
    /// A map of next hops, or the host.
    RouteMap,
}

impl Replacement {
    /// How to make the change in the program's source.
    pub fn advice(self) -> &'static str {
        match self {
            Self::InlineChecksum => "add up the changed 16-bit words in the program (RFC 1624)",
            Self::DirectAccess => "access the packet directly, between `data` and `data_end`",
            Self::InlineComparison => "compare the bytes one by one",
            Self::PlainLoop => "write a plain loop with a constant bound",
            Self::StaticCall => "call the other program as a static function",
            Self::PerfEvent => "build the record on the stack, and send it with `bpf_perf_event_output`",
            Self::Removal => "remove the logging, or send a record with `bpf_perf_event_output`",
            Self::OneCpu => "use one shared entry with atomic adds, in place of one for each CPU",
            Self::TickedClock => "have user space write the time to an array map, and look it up there",
            Self::AtomicAdds => "use atomic adds, or replace the whole entry with `bpf_map_update_elem`",
            Self::TransmitOrHost => {
                "return `XDP_TX`, choose a queue by writing `rx_queue_index`, or redirect on the host"
            }
            Self::RouteMap => "have user space copy the next hops into a hash map",
        }
    }
}
