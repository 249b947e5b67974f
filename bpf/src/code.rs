//! A sequence of instructions, addressed by slot.

use std::ops::{Index, Range};

use crate::{Insn, Slot};

/// Why bytes are not bytecode, or instructions cannot be encoded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CodeError {
    /// There are no bytes.
    #[error("it is empty")]
    Empty,
    /// The length in bytes is not a multiple of 8.
    #[error("its {0} bytes are not a whole number of 8-byte instructions")]
    Ragged(usize),
    /// There are more than [`Code::MAX_SLOTS`].
    #[error("it has more than the limit of {} instructions", Code::MAX_SLOTS)]
    TooLong,
    /// The distance of the jump in this slot does not fit 16 bits.
    #[error("the jump at instruction {0} is too far to encode")]
    JumpTooFar(Slot),
}

/// Instructions by slot. Indexing by a slot where none starts panics; [`Code::get`] does not.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Code {
    /// `None` is the second half of a wide instruction.
    slots: Vec<Option<Insn>>,
}

impl Code {
    /// The kernel's limit on the length of a program.
    pub const MAX_SLOTS: usize = 1_000_000;

    /// Decodes little-endian bytecode. A slot that holds no instruction becomes [`Insn::Unknown`].
    pub fn decode(bytes: &[u8]) -> Result<Self, CodeError> {
        let (slots, rest) = bytes.as_chunks::<8>();
        match slots.len() {
            _ if !rest.is_empty() => return Err(CodeError::Ragged(bytes.len())),
            0 => return Err(CodeError::Empty),
            length if length > Self::MAX_SLOTS => return Err(CodeError::TooLong),
            _ => {}
        }
        let bits = |index: usize| slots.get(index).copied().map(u64::from_le_bytes);
        let mut code = Self { slots: Vec::with_capacity(slots.len()) };
        while let Some(first) = bits(code.len()) {
            code.push(Insn::decode(code.end(), first, bits(code.len() + 1)));
        }
        Ok(code)
    }

    /// The bytecode, with each map as its index: the kernel loads it with an `fd_array`.
    pub fn encode(&self) -> Result<Vec<u8>, CodeError> {
        let mut bytes = Vec::with_capacity(self.len() * 8);
        for (slot, insn) in self.iter() {
            let (first, second) = insn.encode(slot).ok_or(CodeError::JumpTooFar(slot))?;
            bytes.extend([first].into_iter().chain(second).flat_map(u64::to_le_bytes));
        }
        Ok(bytes)
    }

    /// The number of slots.
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// Whether there are no instructions.
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// The slot after the last.
    pub fn end(&self) -> Slot {
        Slot(self.slots.len() as u32)
    }

    /// The instruction that starts at `slot`: none past the end, or in the middle of a wide one.
    #[inline]
    pub fn get(&self, slot: Slot) -> Option<Insn> {
        self.slots.get(slot.index()).copied().flatten()
    }

    /// Every instruction, in order.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (Slot, Insn)> + Clone {
        self.range(Slot(0)..self.end())
    }

    /// The instructions that start within `slots`.
    pub fn range(&self, slots: Range<Slot>) -> impl DoubleEndedIterator<Item = (Slot, Insn)> + Clone {
        (slots.start.0..slots.end.0).map(Slot).filter_map(|slot| Some((slot, self.get(slot)?)))
    }

    /// Appends an instruction, and returns its slot.
    pub fn push(&mut self, insn: Insn) -> Slot {
        let slot = self.end();
        self.slots.push(Some(insn));
        self.slots.resize(slot.after(insn).index(), None);
        slot
    }

    /// Replaces the instruction at `slot`.
    ///
    /// # Panics
    /// Unless one of the same length starts there.
    pub fn replace(&mut self, slot: Slot, insn: Insn) {
        assert_eq!(self[slot].slots(), insn.slots(), "the replacement would move other instructions");
        self.slots[slot.index()] = Some(insn);
    }
}

impl Index<Slot> for Code {
    type Output = Insn;

    fn index(&self, slot: Slot) -> &Insn {
        self.slots[slot.index()].as_ref().expect("the slot is the second half of a wide instruction")
    }
}

impl FromIterator<Insn> for Code {
    fn from_iter<I: IntoIterator<Item = Insn>>(insns: I) -> Self {
        let mut code = Self::default();
        for insn in insns {
            code.push(insn);
        }
        code
    }
}
