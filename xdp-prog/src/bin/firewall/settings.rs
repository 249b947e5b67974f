//! What the rules in force ask of the program. The loader writes these words and freezes them, so every test of one is
//! decided before the first packet: by the verifier on the host, and by `opt` for a card.

use core::ptr;

use crate::layout::{Field, Flag, SETTING_WORDS, SIGNATURE_WORDS, Setting, SignatureWord};

#[unsafe(link_section = ".rodata.rules")]
#[unsafe(no_mangle)]
static SETTINGS: [u64; SETTING_WORDS / 2] = [0; SETTING_WORDS / 2];

#[inline(always)]
fn word(index: usize) -> u32 {
    // SAFETY: every index is that of a setting. The read is volatile because the compiler must not know the value.
    unsafe { ptr::read_volatile(SETTINGS.as_ptr().cast::<u32>().add(index)) }
}

#[inline(always)]
pub fn get(setting: Setting) -> u32 {
    word(setting as usize)
}

#[inline(always)]
pub fn has(flag: Flag) -> bool {
    // A message names the packet's source.
    (cfg!(feature = "log") && matches!(flag, Flag::WholeAddresses)) || get(Setting::Flags) & flag as u32 != 0
}

#[inline(always)]
pub fn reads(field: Field) -> bool {
    (cfg!(feature = "log") && field == Field::Link) || get(Setting::Read) & 1 << field as u32 != 0
}

#[inline(always)]
pub fn position(field: u32) -> u32 {
    word(Setting::Positions as usize + field as usize)
}

/// The settings of the signature with this number.
#[derive(Clone, Copy)]
pub struct Signature(pub usize);

impl Signature {
    #[inline(always)]
    pub fn get(self, which: SignatureWord) -> u32 {
        self.word(which as usize)
    }

    #[inline(always)]
    pub fn is_used(self) -> bool {
        self.get(SignatureWord::Length) != 0
    }

    /// The pattern or the mask: the last eight bytes of a window, then its first.
    #[inline(always)]
    pub fn window(self, which: SignatureWord) -> [u64; 2] {
        let start = (Setting::Signatures as usize + self.0 * SIGNATURE_WORDS + which as usize) / 2;
        // SAFETY: as in `word`.
        unsafe { [ptr::read_volatile(&SETTINGS[start + 1]), ptr::read_volatile(&SETTINGS[start])] }
    }

    #[inline(always)]
    fn word(self, index: usize) -> u32 {
        word(Setting::Signatures as usize + self.0 * SIGNATURE_WORDS + index)
    }
}
