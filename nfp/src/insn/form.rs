//! What an instruction means, apart from which field holds which operand.

use std::fmt;

use super::{Command, Dest, LmIndex, Operand, Reg};

/// An absolute position in the code store, counted in words.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Deserialize)]
pub struct Address(pub u16);

impl Address {
    /// One more than the highest address that a branch can name.
    pub const LIMIT: u16 = 1 << 14;

    /// The address `words` further on, if a branch can name it.
    pub fn checked_add(self, words: usize) -> Option<Address> {
        let sum = u16::try_from(usize::from(self.0).checked_add(words)?).ok()?;
        (sum < Address::LIMIT).then_some(Address(sum))
    }

    /// How many words this lies past `start`, unless it lies before.
    pub fn offset_from(self, start: Address) -> Option<usize> {
        self.0.checked_sub(start.0).map(usize::from)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, ".{}", self.0)
    }
}

/// Defines an enumeration together with each variant's field value and assembly name.
macro_rules! coded {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $code:literal $text:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $name {
            $($(#[$doc])* $variant = $code,)*
        }

        impl $name {
            /// Its name in assembly.
            pub fn name(self) -> &'static str {
                match self {
                    $($name::$variant => $text,)*
                }
            }

            /// The variant that assembly calls `name`, in either letter case.
            pub fn from_name(name: &str) -> Option<$name> {
                [$($name::$variant),*].into_iter().find(|variant| variant.name().eq_ignore_ascii_case(name))
            }

            pub(crate) fn from_code(code: u8) -> Option<$name> {
                match code {
                    $($code => Some($name::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

coded! {
    /// An operation of the `alu` format, on a left operand a and a right operand b.
    AluOp {
        /// b
        B = 0 "B",
        /// a + b
        Add = 1 "+",
        /// The last of three consecutive steps that count the ones in b.
        PopCount3 = 3 "pop_count3",
        /// !b
        NotB = 4 "~B",
        /// a + (b & 0xffff)
        Add16 = 5 "+16",
        /// The first step of counting the ones in b.
        PopCount1 = 6 "pop_count1",
        /// The second step of counting the ones in b.
        PopCount2 = 7 "pop_count2",
        /// a & b
        And = 8 "AND",
        /// a + (b & 0xff)
        Add8 = 9 "+8",
        /// Empties the content-addressable memory.
        CamClear = 11 "cam_clear",
        /// !a & b
        NotAnd = 12 "~AND",
        /// a + !b + C
        SubCarry = 13 "-carry",
        /// The number of a set bit of b.
        FindFirstSet = 14 "ffs",
        /// Reads an entry's tag.
        CamReadTag = 15 "cam_read_tag",
        /// a & !b
        AndNot = 16 "AND~",
        /// a + b + C
        AddCarry = 17 "+carry",
        /// b, which is also folded into the CRC remainder; a is a constant that configures it.
        Crc = 18 "crc",
        /// Writes an entry.
        CamWrite = 19 "cam_write",
        /// a | b
        Or = 20 "OR",
        /// a - b; C is set when there is no borrow.
        Sub = 21 "-",
        /// Searches the entries.
        CamLookup = 23 "cam_lookup",
        /// a ^ b
        Xor = 24 "XOR",
        /// b - a
        ReverseSub = 25 "B-A",
        /// Writes an entry's state.
        CamWriteState = 27 "cam_write_state",
        /// Reads an entry's state.
        CamReadState = 31 "cam_read_state",
    }
}

impl AluOp {
    /// Whether the left operand has no part in the result.
    pub(crate) fn ignores_left(self) -> bool {
        matches!(self, AluOp::B | AluOp::NotB) || self.is_mnemonic() && self != AluOp::CamWrite
    }

    /// Whether assembly writes it as an instruction of its own, rather than as an operator of `alu`.
    pub(crate) fn is_mnemonic(self) -> bool {
        self.name().starts_with(|first: char| first.is_ascii_lowercase())
    }
}

coded! {
    /// How `alu_shf` combines its left operand a with the shifted right operand b.
    ShiftOp {
        /// b
        B = 0 "B",
        /// !b
        NotB = 1 "~B",
        /// a & b
        And = 2 "AND",
        /// !a & b
        NotAnd = 3 "~AND",
        /// a & !b
        AndNot = 4 "AND~",
        /// a | b
        Or = 5 "OR",
    }
}

coded! {
    /// A test of the flags. None tests unsigned > or ≤: exchange the operands.
    Condition {
        /// Z
        Equal = 0 "beq",
        /// not Z
        NotEqual = 1 "bne",
        /// N
        Minus = 2 "bmi",
        /// not N
        Plus = 3 "bpl",
        /// C: unsigned ≥ after a subtraction.
        CarrySet = 4 "bcs",
        /// not C: unsigned < after a subtraction.
        CarryClear = 5 "bcc",
        /// V
        Overflow = 6 "bvs",
        /// not V
        NoOverflow = 7 "bvc",
        /// Signed ≥.
        GreaterOrEqual = 8 "bge",
        /// Signed <.
        Less = 9 "blt",
        /// Signed ≤.
        LessOrEqual = 10 "ble",
        /// Signed >.
        Greater = 11 "bgt",
        /// Always taken.
        Always = 24 "br",
    }
}

impl Condition {
    /// The condition that holds exactly when this one does not; none for [`Condition::Always`].
    pub fn negated(self) -> Option<Condition> {
        Condition::from_code(self as u8 ^ 1)
    }
}

coded! {
    /// A test of the machine's state other than the flags. Each takes a selector.
    StateTest {
        /// The running context is the selected one.
        Context = 16 "br=ctx",
        /// The running context is another.
        OtherContext = 17 "br!=ctx",
        /// The selected signal is set; this consumes it.
        Signal = 18 "br_signal",
        /// The selected signal is clear; if set, it is consumed.
        NoSignal = 19 "br_!signal",
        /// The selected input state holds.
        InputState = 20 "br_inp_state",
        /// The selected input state does not hold.
        NoInputState = 21 "br_!inp_state",
        /// The selected scratch ring's status is set.
        RingState = 22 "br_cls_state",
        /// The selected scratch ring's status is clear.
        NoRingState = 23 "br_!cls_state",
    }
}

coded! {
    /// The operand sizes of an unsigned multiplication.
    MulWidth {
        /// A 24-bit left and an 8-bit right operand.
        W24x8 = 1 "24x8",
        /// Two 16-bit operands.
        W16x16 = 2 "16x16",
        /// Two words.
        W32x32 = 3 "32x32",
    }
}

impl MulWidth {
    /// How many numbered steps lie between the start and the result.
    pub fn steps(self) -> u8 {
        match self {
            MulWidth::W24x8 => 1,
            MulWidth::W16x16 => 2,
            MulWidth::W32x32 => 4,
        }
    }
}

/// How far to shift.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Amount {
    /// A constant below 32.
    By(u8),
    /// Bits 4:0 of the *left operand* of the `alu` or `alu_shf` just before.
    Indirect,
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Amount::By(bits) => bits.fmt(f),
            Amount::Indirect => f.write_str("indirect"),
        }
    }
}

/// What happens to the right operand of `alu_shf` and `ld_field`. A constant shift by 0 is encoded
/// as [`Shift::NONE`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shift {
    /// Rotate right by a constant below 32.
    RotateRight(u8),
    /// Shift right, filling with zeroes.
    Right(Amount),
    /// Shift left.
    Left(Amount),
}

impl Shift {
    /// No shift.
    pub const NONE: Shift = Shift::RotateRight(0);

    /// Left by a constant.
    pub const fn left(bits: u8) -> Shift {
        Shift::Left(Amount::By(bits))
    }

    /// Right by a constant.
    pub const fn right(bits: u8) -> Shift {
        Shift::Right(Amount::By(bits))
    }
}

impl fmt::Display for Shift {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Shift::RotateRight(bits) => write!(f, ">>rot{bits}"),
            Shift::Right(amount) => write!(f, ">>{amount}"),
            Shift::Left(amount) => write!(f, "<<{amount}"),
        }
    }
}

/// What `immed` does with its 16-bit value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ImmedKind {
    /// The destination becomes the value shifted left by 0, 1 or 2 bytes, and then perhaps inverted.
    Load {
        /// The shift, in bytes.
        byte_shift: u8,
        /// Whether every bit is inverted after shifting.
        invert: bool,
    },
    /// The value replaces half 0 or 1 of the destination (`immed_w0`, `immed_w1`).
    Half(u8),
    /// The value replaces byte 0 to 3 of the destination (`immed_b0` to `immed_b3`).
    Byte(u8),
}

impl ImmedKind {
    /// The value as it stands.
    pub const PLAIN: ImmedKind = ImmedKind::Load { byte_shift: 0, invert: false };

    /// The bits that `value` becomes, and the mask of the destination's bits that they replace.
    pub fn place(self, value: u16) -> (u32, u32) {
        let value = u32::from(value);
        let (shift, width_mask) = match self {
            ImmedKind::Load { byte_shift, invert } => {
                let shifted = value << (8 * byte_shift);
                return (if invert { !shifted } else { shifted }, u32::MAX);
            }
            ImmedKind::Half(half) => (16 * half, 0xffff),
            ImmedKind::Byte(byte) => (8 * byte, 0xff),
        };
        ((value & width_mask) << shift, width_mask << shift)
    }
}

/// A local control and status register, by its byte address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Csr(pub u16);

impl Csr {
    /// Selects the byte for `byte_align`.
    pub const BYTE_INDEX: Csr = Csr(0x070);
    /// Selects the register for `*$index`.
    pub const XFER_INDEX: Csr = Csr(0x074);
    /// Sets [`Csr::XFER_INDEX`] and [`Csr::BYTE_INDEX`] at once.
    pub const XFER_AND_BYTE_INDEX: Csr = Csr(0x0f4);
    /// Has the number of the running context in bits 2:0.
    pub const CONTEXT_STATUS: Csr = Csr(0x044);
    /// Where the next-neighbour ring is read.
    pub const NEIGHBOUR_GET: Csr = Csr(0x084);
    /// The state of the CRC unit.
    pub const CRC_REMAINDER: Csr = Csr(0x140);
    /// A pseudo-random number.
    pub const PSEUDO_RANDOM: Csr = Csr(0x148);

    /// The running context's local-memory `index`, a byte address.
    pub const fn lm_address(index: LmIndex) -> Csr {
        Csr([0x064, 0x06c, 0x094, 0x09c][index.number()])
    }

    /// Sets a local-memory `index` and [`Csr::BYTE_INDEX`] at once.
    pub const fn lm_address_and_byte_index(index: LmIndex) -> Csr {
        Csr([0x0e4, 0x0ec, 0x0a4, 0x0ac][index.number()])
    }

    /// The local-memory index that a write to this register sets.
    pub fn lm_index(self) -> Option<LmIndex> {
        let sets = |&index: &LmIndex| {
            [Csr::lm_address(index), Csr::lm_address_and_byte_index(index)].contains(&self)
        };
        LmIndex::ALL.into_iter().find(sets)
    }

    pub(crate) fn sets_xfer_index(self) -> bool {
        matches!(self, Csr::XFER_INDEX | Csr::XFER_AND_BYTE_INDEX)
    }

    pub(crate) fn sets_byte_index(self) -> bool {
        matches!(self, Csr::BYTE_INDEX | Csr::XFER_AND_BYTE_INDEX)
            || LmIndex::ALL.map(Csr::lm_address_and_byte_index).contains(&self)
    }
}

/// What `ctx_arb` waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Wake {
    /// Every signal in the mask, where bit n is signal n, from 1 to 15.
    All(u16),
    /// One signal in the mask.
    Any(u16),
    /// Nothing: other contexts get a turn.
    Voluntary,
    /// Never.
    Kill,
    /// A debugger.
    Breakpoint,
    /// The mask that is already in the wake-up CSR (`--`).
    Preset,
}

/// The meaning of an instruction. [`Insn::new`](super::Insn::new) checks that the hardware has it.
///
/// `defer` counts the following instructions that run whether or not control leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Form {
    /// `alu[dest, left, op, right]`, and the instructions that share its format.
    Alu { dest: Dest, left: Operand, op: AluOp, right: Operand },
    /// `alu_shf[dest, left, op, right, shift]`
    AluShift { dest: Dest, left: Operand, op: ShiftOp, right: Operand, shift: Shift },
    /// `dbl_shf`: the low word of `high:low` shifted right.
    DoubleShift { dest: Dest, high: Operand, low: Operand, amount: Amount },
    /// `asr`: shifts right, filling with bit 31 of the previous instruction's *result*.
    ArithmeticShift { dest: Dest, source: Operand, amount: Amount },
    /// `byte_align_be`, `byte_align_le`
    ByteAlign { dest: Dest, source: Operand, big_endian: bool },
    /// `immed` in all its forms, and `nop`.
    Immed { dest: Dest, value: u16, kind: ImmedKind },
    /// `ld_field`: bit j of `bytes` takes byte j from the shifted source. The other bytes keep their
    /// value, or with `clear` become 0. Only `load_cc` sets flags.
    LoadField { dest: Dest, bytes: u8, source: Operand, shift: Shift, clear: bool, load_cc: bool },
    /// `mul_step[left, right], start`
    MulStart { left: Operand, right: Operand },
    /// A numbered step of a multiplication, from 1.
    MulStep { left: Operand, right: Operand, width: MulWidth, step: u8 },
    /// The product's low word (`last`), or after that its `high` word (`last2`).
    MulResult { dest: Dest, width: MulWidth, high: bool },
    /// `local_csr_rd`: the `immed` that must follow yields the register's value.
    CsrRead { csr: Csr },
    /// `local_csr_wr`
    CsrWrite { csr: Csr, source: Operand },
    /// `br` and the branches on flags.
    Branch { condition: Condition, target: Address, defer: u8 },
    /// The branches on contexts, signals and rings.
    BranchState { test: StateTest, selector: u8, target: Address, defer: u8 },
    /// `br_bset`, `br_bclr`
    BranchBit { source: Reg, bit: u8, set: bool, target: Address, defer: u8 },
    /// `br=byte`, `br!=byte`; byte 0 is the least significant.
    BranchByte { source: Reg, byte: u8, value: u8, equal: bool, target: Address, defer: u8 },
    /// `jump` to `base` plus a register; with a base of 0 it is `rtn`.
    Jump { source: Reg, base: Address, defer: u8 },
    /// `ctx_arb`
    ContextSwap { wake: Wake, resume: Option<Address>, defer: u8 },
    /// A request to memory or another unit.
    Command(Command),
}
