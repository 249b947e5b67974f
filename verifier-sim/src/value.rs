//! What a register or a spill slot holds on one path: nothing, a number or a pointer.

use std::fmt;

use xdpfit_bpf::{AluOp, MapId, Slot, Width};

use crate::{Kernel, Scalar, SocketKind};

/// What a pointer points into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Region {
    /// The program's `xdp_md` or `__sk_buff`.
    Context,
    /// A stack frame. Offsets count from its frame pointer, and so are negative.
    Stack {
        /// How many calls deep the frame is.
        depth: u8,
        /// The first slot of the function that it belongs to.
        function: Slot,
    },
    /// The packet. Offsets count from `data`, as it was when it was loaded.
    Packet,
    /// The metadata before the packet.
    PacketMeta,
    /// The end of the packet, which can only be compared and subtracted.
    PacketEnd,
    /// A map itself, as helpers take it.
    Map(MapId),
    /// A value of a map, or global data.
    MapValue(MapId),
    /// A map that was looked up in this map of maps.
    InnerMap(MapId),
    /// A value of such a map.
    InnerMapValue(MapId),
    /// This many bytes that the caller of a global function provides.
    Memory(u32),
    /// A reserved record of this many bytes in a ring buffer.
    RingRecord(u32),
    /// A socket.
    Socket(SocketKind),
    /// The function that starts here, as helpers take a callback.
    Function(Slot),
    /// The key of an entry of this map, as a callback is given it.
    MapKey(MapId),
    /// The state of a `bpf_for` iterator. It fills a stack slot, and no register holds it.
    Iterator {
        /// Whether it has given its last number.
        is_drained: bool,
    },
    /// The four bytes of the number that such an iterator has given.
    IteratorValue,
}

impl Region {
    /// Whether accesses are justified by comparing pointers.
    pub(crate) fn is_packet_data(self) -> bool {
        matches!(self, Self::Packet | Self::PacketMeta)
    }

    /// Whether moving the packet invalidates a pointer to this.
    pub(crate) fn is_of_packet(self) -> bool {
        self.is_packet_data() || self == Self::PacketEnd
    }

    pub(crate) fn is_map_value(self) -> bool {
        matches!(self, Self::MapValue(_) | Self::InnerMapValue(_))
    }
}

impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Context => "the context",
            Self::Stack { .. } => "the stack",
            Self::Packet => "the packet",
            Self::PacketMeta => "the packet's metadata",
            Self::PacketEnd => "the packet's end",
            Self::Map(_) | Self::InnerMap(_) => "a map",
            Self::MapValue(_) | Self::InnerMapValue(_) => "a map value",
            Self::Memory(_) => "the caller's memory",
            Self::RingRecord(_) => "a ring buffer record",
            Self::Socket(_) => "a socket",
            Self::Function(_) => "a function",
            Self::MapKey(_) => "a map key",
            Self::Iterator { .. } => "an iterator",
            Self::IteratorValue => "an iterator's number",
        })
    }
}

/// An address: the start of `region`, plus `variable`, plus `offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pointer {
    /// What it points into.
    pub region: Region,
    /// The sum of the constants that were added to it.
    pub offset: i32,
    /// The sum of the other numbers that were added to it.
    pub variable: Scalar,
    /// Whether it has yet to be compared with null.
    pub maybe_null: bool,
    /// Pointers with the same id have the same `variable`, or came from the same lookup, so that checking
    /// one checks them all. It is 0 for a packet pointer with no variable part.
    pub id: u32,
    /// For packet pointers, what comparisons have shown.
    pub(crate) reach: Reach,
    /// The acquired object that it refers to and that must be released, or 0.
    pub(crate) reference: u32,
}

/// What is known of the packet's end, relative to a packet pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    /// The pointer is past the end.
    BeyondEnd,
    /// The pointer is at the end or past it.
    AtEnd,
    /// This many bytes exist from where the pointer would be with an `offset` of 0.
    Bytes(u16),
}

impl Reach {
    /// What is left for a pointer that is at most `distance` further on.
    pub(crate) fn less(self, distance: i64) -> Self {
        match self {
            Self::Bytes(bytes @ 1..) => {
                Self::Bytes(i64::from(bytes).saturating_sub(distance).try_into().unwrap_or(0))
            }
            _ => Self::Bytes(0),
        }
    }
}

impl Pointer {
    /// The start of `region`.
    pub(crate) fn to(region: Region) -> Self {
        let (variable, reach) = (Scalar::ZERO, Reach::Bytes(0));
        Self { region, offset: 0, variable, maybe_null: false, id: 0, reach, reference: 0 }
    }

    /// The same address, with a variable part that starts at zero. Linux 7.3 does not tell the two parts apart, so
    /// either may make up for the other's being negative.
    pub(crate) fn with_least_as_constant(self) -> Option<Self> {
        let least = i32::try_from(self.variable.smin()).ok()?;
        let variable =
            self.variable.apply(AluOp::Sub, Width::W64, &Scalar::immediate(least), Kernel::Latest)?;
        Some(Self { offset: self.offset.checked_add(least)?, variable, ..self })
    }

    /// The least distance from the start of the region.
    pub fn min_offset(&self) -> i64 {
        self.variable.smin().saturating_add(self.offset.into())
    }

    /// The greatest distance from the start of the region.
    pub fn max_offset(&self) -> i64 {
        self.variable.smax().saturating_add(self.offset.into())
    }

    /// The distance from the start of the region, if it can only be one.
    pub fn exact_offset(&self) -> Option<i64> {
        self.variable.as_constant().map(|_| self.min_offset())
    }
}

/// The contents of a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value {
    /// Nothing that may be read.
    Uninit,
    /// A number.
    Scalar(Scalar),
    /// An address.
    Pointer(Pointer),
}

impl Value {
    pub(crate) const UNKNOWN: Self = Self::Scalar(Scalar::UNKNOWN);

    /// The number, if it is one.
    pub fn scalar(&self) -> Option<&Scalar> {
        match self {
            Self::Scalar(scalar) => Some(scalar),
            _ => None,
        }
    }

    /// The pointer, if it is one.
    pub fn pointer(&self) -> Option<&Pointer> {
        match self {
            Self::Pointer(pointer) => Some(pointer),
            _ => None,
        }
    }

    /// Whether it is certainly the number 0.
    pub fn is_zero(&self) -> bool {
        self.scalar().and_then(Scalar::as_constant) == Some(0)
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Uninit => f.write_str("uninitialized"),
            Self::Scalar(scalar) => scalar.fmt(f),
            Self::Pointer(Pointer { region, maybe_null: true, .. }) => {
                write!(f, "a pointer to {region} or null")
            }
            Self::Pointer(Pointer { region, .. }) => write!(f, "a pointer to {region}"),
        }
    }
}

/// What is known of one byte of the stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StackByte {
    /// Nothing has been stored there.
    Unwritten,
    /// It holds part of some number.
    Unknown,
    /// It holds zero. A zero that was stored at a multiple of 8 counts as [`Self::Spill`], as in Linux.
    Zero,
    /// It holds part of a register whose value is still tracked.
    Spill,
}
