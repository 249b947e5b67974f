//! A program as a card receives it: relocated words, each with its error-correcting code.

use crate::Insn;
use crate::insn::layout::INSTRUCTION_MASK;

/// The nops that end every image, because the core fetches ahead. They count toward its size.
pub const PADDING_WORDS: usize = 8;

const WORD_BYTES: usize = 8;

/// Check bit i is the parity of the instruction's bits under mask i.
const ECC_MASKS: [u64; 7] = [
    0x0ff8_0000_7fff,
    0x11f8_01ff_801f,
    0x1e38_7e07_81e1,
    0x17cb_8e38_8e22,
    0x1af5_b2c9_3244,
    0x1f56_d552_5488,
    0x0daf_69a4_6910,
];

/// The instruction in `word`, with its error-correcting code in bits 51:45.
pub(crate) fn with_ecc(word: u64) -> u64 {
    let instruction = word & INSTRUCTION_MASK;
    let parity = |mask: &u64| u64::from((instruction & mask).count_ones() & 1);
    ECC_MASKS.iter().zip(45..).fold(instruction, |word, (mask, position)| word | parity(mask) << position)
}

/// Why some bytes are not an image.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ImageError {
    /// There are no words.
    #[error("the image is empty")]
    Empty,
    /// The last word is incomplete.
    #[error("an image is made of 8-byte words, but this has {0} bytes")]
    Length(usize),
}

/// The words that a card loads at its firmware's start address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image {
    words: Vec<u64>,
}

impl Image {
    /// The image of already relocated instructions. This adds the padding and the error-correcting code.
    pub fn new(insns: impl IntoIterator<Item = Insn>) -> Image {
        let padded = insns.into_iter().chain([Insn::NOP; PADDING_WORDS]);
        Image { words: padded.map(|insn| with_ecc(insn.encode())).collect() }
    }

    /// Takes words as they are.
    pub fn from_words(words: Vec<u64>) -> Image {
        Image { words }
    }

    /// Reads little-endian 64-bit words, and takes them as they are.
    pub fn from_bytes(bytes: &[u8]) -> Result<Image, ImageError> {
        match bytes.as_chunks::<WORD_BYTES>() {
            ([], []) => Err(ImageError::Empty),
            (words, []) => Ok(Image { words: words.iter().copied().map(u64::from_le_bytes).collect() }),
            _ => Err(ImageError::Length(bytes.len())),
        }
    }

    /// The little-endian bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.words.iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    /// The words before the padding, unless that is missing.
    pub(crate) fn before_padding(&self) -> Option<&[u64]> {
        let (body, padding) = self.words.split_last_chunk::<PADDING_WORDS>()?;
        padding.iter().all(|&word| word & INSTRUCTION_MASK == Insn::NOP.encode()).then_some(body)
    }

    /// Every word, padding included. Their number is the program's size.
    pub fn words(&self) -> &[u64] {
        &self.words
    }
}
