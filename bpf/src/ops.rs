//! The operations of the instruction set, each with its meaning (RFC 9669).
//!
//! The interpreter and every constant folder evaluate through these functions, so they cannot disagree.

/// How much of its registers an instruction uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Width {
    /// The low halves. A result is zero-extended.
    W32,
    /// All 64 bits.
    W64,
}

impl Width {
    /// 32 or 64.
    pub fn bits(self) -> u32 {
        self.size().bits()
    }

    /// The memory access of the same width.
    pub fn size(self) -> Size {
        match self {
            Self::W32 => Size::Word,
            Self::W64 => Size::Double,
        }
    }
}

/// The size of a memory access, or of the part of a register that is swapped or extended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Size {
    /// 8 bits.
    Byte = 1,
    /// 16 bits.
    Half = 2,
    /// 32 bits.
    Word = 4,
    /// 64 bits.
    Double = 8,
}

impl Size {
    /// Every size, smallest first.
    pub const ALL: [Self; 4] = [Self::Byte, Self::Half, Self::Word, Self::Double];

    /// The size with this many bits.
    pub fn from_bits(bits: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|size| size.bits() == bits)
    }

    /// 1, 2, 4 or 8.
    pub fn bytes(self) -> u32 {
        self as u32
    }

    /// 8, 16, 32 or 64.
    pub fn bits(self) -> u32 {
        self.bytes() * 8
    }

    /// The low part of `value`, zero-extended.
    pub fn truncate(self, value: u64) -> u64 {
        value & (u64::MAX >> (64 - self.bits()))
    }

    /// The low part of `value`, sign-extended.
    pub fn sign_extend(self, value: u64) -> i64 {
        let unused = 64 - self.bits();
        (value << unused) as i64 >> unused
    }
}

/// An arithmetic operation of the form `dst = dst op src`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AluOp {
    /// `dst = src`.
    Mov,
    /// Wrapping addition.
    Add,
    /// Wrapping subtraction.
    Sub,
    /// Wrapping multiplication.
    Mul,
    /// Unsigned division; by zero it gives zero.
    Div,
    /// Signed division (cpu v4); by zero it gives zero.
    SDiv,
    /// Unsigned remainder; by zero it gives the dividend.
    Mod,
    /// Signed remainder, with the sign of the dividend (cpu v4); by zero it gives the dividend.
    SMod,
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Bitwise exclusive or.
    Xor,
    /// Shift left, by the amount modulo the width.
    Lsh,
    /// Logical shift right, by the amount modulo the width.
    Rsh,
    /// Arithmetic shift right, by the amount modulo the width.
    Arsh,
}

impl AluOp {
    /// Every operation.
    pub const ALL: [Self; 14] = {
        use AluOp::*;
        [Mov, Add, Sub, Mul, Div, SDiv, Mod, SMod, And, Or, Xor, Lsh, Rsh, Arsh]
    };

    /// The whole destination register afterwards. An immediate `src` is passed sign-extended.
    #[inline]
    pub fn apply(self, width: Width, dst: u64, src: u64) -> u64 {
        let size = width.size();
        let (left, right) = (size.truncate(dst), size.truncate(src));
        let (signed_left, signed_right) = (size.sign_extend(dst), size.sign_extend(src));
        let amount = src as u32 & (width.bits() - 1);
        size.truncate(match self {
            Self::Mov => right,
            Self::Add => left.wrapping_add(right),
            Self::Sub => left.wrapping_sub(right),
            Self::Mul => left.wrapping_mul(right),
            Self::Div | Self::SDiv if right == 0 => 0,
            Self::Mod | Self::SMod if right == 0 => left,
            Self::Div => left / right,
            Self::SDiv => signed_left.wrapping_div(signed_right) as u64,
            Self::Mod => left % right,
            Self::SMod => signed_left.wrapping_rem(signed_right) as u64,
            Self::And => left & right,
            Self::Or => left | right,
            Self::Xor => left ^ right,
            Self::Lsh => left << amount,
            Self::Rsh => left >> amount,
            Self::Arsh => (signed_left >> amount) as u64,
        })
    }

    /// Whether this is one of the three shifts.
    pub fn is_shift(self) -> bool {
        matches!(self, Self::Lsh | Self::Rsh | Self::Arsh)
    }

    /// Whether this is a division or a remainder.
    pub fn is_division(self) -> bool {
        matches!(self, Self::Div | Self::SDiv | Self::Mod | Self::SMod)
    }
}

/// The condition of a branch. Those that begin with `S`, other than `Set`, are signed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the usual names of comparisons")]
pub enum Cond {
    Eq,
    Ne,
    Gt,
    Ge,
    Lt,
    Le,
    SGt,
    SGe,
    SLt,
    SLe,
    /// `left & right != 0`.
    Set,
}

impl Cond {
    /// Every condition.
    pub const ALL: [Self; 11] = {
        use Cond::*;
        [Eq, Ne, Gt, Ge, Lt, Le, SGt, SGe, SLt, SLe, Set]
    };

    /// Whether the branch is taken. An immediate `right` is passed sign-extended.
    #[inline]
    pub fn holds(self, width: Width, left: u64, right: u64) -> bool {
        let size = width.size();
        let (signed_left, signed_right) = (size.sign_extend(left), size.sign_extend(right));
        let (left, right) = (size.truncate(left), size.truncate(right));
        match self {
            Self::Eq => left == right,
            Self::Ne => left != right,
            Self::Gt => left > right,
            Self::Ge => left >= right,
            Self::Lt => left < right,
            Self::Le => left <= right,
            Self::SGt => signed_left > signed_right,
            Self::SGe => signed_left >= signed_right,
            Self::SLt => signed_left < signed_right,
            Self::SLe => signed_left <= signed_right,
            Self::Set => left & right != 0,
        }
    }

    /// The condition that holds exactly when this one does not. `Set` has none.
    pub fn negated(self) -> Option<Self> {
        Some(match self {
            Self::Eq => Self::Ne,
            Self::Ne => Self::Eq,
            Self::Gt => Self::Le,
            Self::Ge => Self::Lt,
            Self::Lt => Self::Ge,
            Self::Le => Self::Gt,
            Self::SGt => Self::SLe,
            Self::SGe => Self::SLt,
            Self::SLt => Self::SGe,
            Self::SLe => Self::SGt,
            Self::Set => return None,
        })
    }

    /// The condition that means the same once the operands are exchanged.
    pub fn swapped(self) -> Self {
        match self {
            Self::Eq | Self::Ne | Self::Set => self,
            Self::Gt => Self::Lt,
            Self::Ge => Self::Le,
            Self::Lt => Self::Gt,
            Self::Le => Self::Ge,
            Self::SGt => Self::SLt,
            Self::SGe => Self::SLe,
            Self::SLt => Self::SGt,
            Self::SLe => Self::SGe,
        }
    }

    /// Whether the operands are compared as signed numbers.
    pub fn is_signed(self) -> bool {
        matches!(self, Self::SGt | Self::SGe | Self::SLt | Self::SLe)
    }
}

/// What a byte-swap instruction converts to. The machine is little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ByteOrder {
    /// `le16` and so on, which only truncate.
    Little,
    /// `be16` and so on.
    Big,
    /// `bswap16` and so on (cpu v4), which do the same as `Big`.
    Reversed,
}

impl ByteOrder {
    /// The whole register afterwards.
    pub fn apply(self, size: Size, value: u64) -> u64 {
        match self {
            Self::Little => size.truncate(value),
            Self::Big | Self::Reversed => value.swap_bytes() >> (64 - size.bits()),
        }
    }
}

/// An atomic read-modify-write. With `fetch`, the source register receives the old value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "`fetch` is explained above")]
pub enum AtomicOp {
    /// Adds the source.
    Add { fetch: bool },
    /// Ands with the source.
    And { fetch: bool },
    /// Ors with the source.
    Or { fetch: bool },
    /// Xors with the source.
    Xor { fetch: bool },
    /// Stores the source, which receives the old value.
    Exchange,
    /// Stores the source if the old value equals R0, which receives the old value.
    CompareExchange,
}

impl AtomicOp {
    /// Every operation.
    pub const ALL: [Self; 10] = [
        Self::Add { fetch: false },
        Self::And { fetch: false },
        Self::Or { fetch: false },
        Self::Xor { fetch: false },
        Self::Add { fetch: true },
        Self::And { fetch: true },
        Self::Or { fetch: true },
        Self::Xor { fetch: true },
        Self::Exchange,
        Self::CompareExchange,
    ];

    /// Whether a register receives the old value.
    pub fn fetches(self) -> bool {
        match self {
            Self::Add { fetch } | Self::And { fetch } | Self::Or { fetch } | Self::Xor { fetch } => fetch,
            Self::Exchange | Self::CompareExchange => true,
        }
    }

    /// What combines the old value with the source, whenever something is stored.
    pub fn alu_op(self) -> AluOp {
        match self {
            Self::Add { .. } => AluOp::Add,
            Self::And { .. } => AluOp::And,
            Self::Or { .. } => AluOp::Or,
            Self::Xor { .. } => AluOp::Xor,
            Self::Exchange | Self::CompareExchange => AluOp::Mov,
        }
    }
}
