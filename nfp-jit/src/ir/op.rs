//! The IR's operations and what the pure ones compute.

use super::{Shape, Site, Variable};

/// The memory that a load reads.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
pub(crate) enum Space {
    /// Addressed by one value: the distance from the packet's first byte.
    Packet,
    /// Addressed by the two words of the firmware's value pointer. Offsets go into the first. The
    /// pointer's `position` within the value is given if it is the same, in the same map, on every path.
    MapValue { position: Option<i32> },
}

/// A map, as the image names it.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
pub(crate) struct MapRef {
    pub(crate) map: xdpfit_bpf::MapId,
    /// Whether its id is the kernel's, which may need 32 bits. The firmware counts its tables from 1.
    pub(crate) is_wide: bool,
}

/// How the bytes of memory lie in the words of a transfer.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
pub(crate) enum ByteOrder {
    Little,
    Big,
}

impl ByteOrder {
    /// The lowest bit, within its word, of the transfer's byte number `index`.
    pub(crate) fn bit_of(self, index: u32) -> u32 {
        match self {
            Self::Little => 8 * (index % 4),
            Self::Big => 24 - 8 * (index % 4),
        }
    }
}

/// A firmware routine. Each takes the packet's length and then the operands named here.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
pub(crate) enum Helper {
    /// The table id and the words of the key.
    Lookup { key_bytes: u8 },
    /// The table id, the key, the words of the value, and both halves of the flags.
    Update { key_bytes: u8, value_bytes: u8 },
    /// The table id and the key.
    Delete { key_bytes: u8 },
    /// The kind of data, then both halves of the map's id, the flags, the data pointer and the size; then
    /// the words of the data, if it is to lie at the stack base.
    Event { data_bytes: u8 },
}

impl Helper {
    pub(crate) fn key_bytes(self) -> Option<u8> {
        match self {
            Self::Lookup { key_bytes } | Self::Update { key_bytes, .. } | Self::Delete { key_bytes } => {
                Some(key_bytes)
            }
            Self::Event { .. } => None,
        }
    }

    pub(crate) fn routine(self) -> xdpfit_nfp::profile::Helper {
        use xdpfit_nfp::profile::Helper as Routine;
        match self {
            Self::Lookup { .. } => Routine::Lookup,
            Self::Update { .. } => Routine::Update,
            Self::Delete { .. } => Routine::Delete,
            Self::Event { .. } => Routine::EventOutput,
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash, Debug)]
pub(crate) enum Op {
    Const(u32),
    /// Any value. An edge passes nothing for it, and an operation takes it as zero.
    Undefined,
    Param,
    Get(Variable),
    Set(Variable),
    /// Asks [`crate::opt::promote`] for the values of the BPF registers here.
    Observe,

    Copy,
    Add,
    Sub,
    And,
    Or,
    Xor,
    /// The shifts take their amount modulo 32.
    Shl,
    Shr,
    Sar,
    Mul,
    /// The high word of the unsigned product.
    MulHigh,
    /// The high word of a 64-bit sum. Operands of wide operations are `a.low, a.high, b.low, b.high`.
    AddHigh,
    SubHigh,
    /// One word of an unsigned 64-bit division, in which `a / 0` is 0 and `a % 0` is `a`.
    Divide {
        remainder: bool,
        high: bool,
    },
    /// Bit fields of the operands, moved and joined: see [`super::Fields`].
    Fields(Shape),

    /// The comparisons appear only as the test of a branch.
    Equal,
    Below,
    /// Signed, where `Below` is unsigned.
    Less,
    EqualWide,
    BelowWide,
    LessWide,

    /// The local-memory address of the word that [`Op::LocalLoad`] calls 0.
    FrameAddress,
    /// Where a shared subroutine goes on after the call at this site.
    ReturnAddress(Site),
    /// The id that a map gets when the image is loaded. As with a constant, loading it again is as cheap
    /// as keeping it, so it does not count as pure.
    MapId(MapRef),
    /// The old value of an atomic add. The hardware's way to return it is not settled, so a program
    /// that needs it is refused.
    Fetched,
    Random,
    /// A word of the firmware's packet vector.
    Vector(u8),
    /// Where the packet starts in its buffer, which is known to lie within these limits.
    Headroom {
        min: u16,
        max: u16,
    },
    AddToVector(u8),
    SelectQueue,

    /// A stack word that stays in memory.
    LocalLoad(u16),
    LocalStore(u16),
    /// The same, at a computed local-memory address.
    IndexedLoad,
    IndexedStore,

    /// One to four bytes, little-endian and zero-extended. [`crate::opt::reads`] replaces it.
    Load {
        space: Space,
        offset: i32,
        bytes: u8,
    },
    /// The low bytes of the second operand, to the packet. [`crate::opt::writes`] replaces it.
    Store {
        offset: i32,
        bytes: u8,
    },
    /// One read command. Its words are the [`Op::Result`]s that follow it. [`crate::opt::addresses`]
    /// moves its offset, and that of a write, into the address.
    Read {
        space: Space,
        offset: i32,
        words: u8,
        order: ByteOrder,
    },
    /// One write command to the packet: the address, then the words.
    Write {
        offset: i32,
        bytes: u8,
        order: ByteOrder,
    },
    /// The two words of a value pointer, then the one or two of the addend.
    AtomicAdd,
    Call(Helper),
    /// One word of what the [`Op::Read`] or [`Op::Call`] just before it produced.
    Result(u8),
}

impl Op {
    /// Whether the result depends on the operands alone, so that equal nodes are equal values.
    pub(crate) fn is_pure(&self) -> bool {
        use Op::*;
        matches!(
            self,
            Copy | Add | Sub | And | Or | Xor | Shl | Shr | Sar | Mul | MulHigh | AddHigh | SubHigh
        ) || matches!(self, Divide { .. } | Fields(_) | FrameAddress | ReturnAddress(_))
            || self.is_comparison()
    }

    pub(crate) fn is_comparison(&self) -> bool {
        use Op::*;
        matches!(self, Equal | Below | Less | EqualWide | BelowWide | LessWide)
    }

    /// Whether it must run even if nothing uses its result.
    pub(crate) fn has_effect(&self) -> bool {
        use Op::*;
        matches!(self, Set(_) | Observe | AddToVector(_) | SelectQueue | LocalStore(_) | IndexedStore)
            || matches!(self, Store { .. } | Write { .. } | AtomicAdd | Call(_))
    }

    pub(crate) fn is_commutative(&self) -> bool {
        use Op::*;
        matches!(self, Add | And | Or | Xor | Mul | MulHigh | Equal)
    }

    /// The result for these operands, if the operation is arithmetic. A comparison gives 0 or 1.
    pub(crate) fn evaluate(&self, args: &[u32]) -> Option<u32> {
        let wide = |low: u32, high: u32| u64::from(high) << 32 | u64::from(low);
        let high = |number: u64| (number >> 32) as u32;
        Some(match (self, args) {
            (Self::Const(number), []) => *number,
            (Self::Fields(shape), _) => shape.evaluate(args),
            (Self::Copy, &[a]) => a,
            (_, &[a, b]) => match self {
                Self::Add => a.wrapping_add(b),
                Self::Sub => a.wrapping_sub(b),
                Self::And => a & b,
                Self::Or => a | b,
                Self::Xor => a ^ b,
                Self::Shl => a.wrapping_shl(b),
                Self::Shr => a.wrapping_shr(b),
                Self::Sar => (a as i32).wrapping_shr(b) as u32,
                Self::Mul => a.wrapping_mul(b),
                Self::MulHigh => high(u64::from(a) * u64::from(b)),
                Self::Equal => u32::from(a == b),
                Self::Below => u32::from(a < b),
                Self::Less => u32::from((a as i32) < b as i32),
                _ => return None,
            },
            (_, &[a_low, a_high, b_low, b_high]) => {
                let (a, b) = (wide(a_low, a_high), wide(b_low, b_high));
                match *self {
                    Self::AddHigh => high(a.wrapping_add(b)),
                    Self::SubHigh => high(a.wrapping_sub(b)),
                    Self::Divide { remainder, high: is_high } => {
                        let result = if remainder {
                            a.checked_rem(b).unwrap_or(a)
                        } else {
                            a.checked_div(b).unwrap_or(0)
                        };
                        if is_high { high(result) } else { result as u32 }
                    }
                    Self::EqualWide => u32::from(a == b),
                    Self::BelowWide => u32::from(a < b),
                    Self::LessWide => u32::from((a as i64) < b as i64),
                    _ => return None,
                }
            }
            _ => return None,
        })
    }
}
