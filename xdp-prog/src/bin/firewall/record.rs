//! The fields of a packet that the rules ask for, on the stack.
//!
//! Each is written under its own setting, so a field that no rule uses leaves no code. Accesses are volatile, or LLVM
//! would hold every field in a variable, and spill them all whatever the settings.

use core::mem::MaybeUninit;
use core::ptr;

use crate::headers::{opaque, word};
use crate::layout::{Field, Flag, MAX_INTERSECTED, MAX_SIGNATURES, NO_BYTE, Setting, selector};
use crate::settings;

/// A number that the packet does not have.
pub const ABSENT: u32 = u32::MAX;

const FIRST_NUMBER: usize = Field::EtherType as usize;
const NUMBERS: usize = Field::Link as usize + 1 - FIRST_NUMBER;

/// Unless it is `FULL` it has only the link, in a variable, which is all that rules on one port can ask for.
///
/// The order matters to [`Self::forget_path`] and [`Self::set_aside`].
#[repr(C, align(8))]
pub struct Record<const FULL: bool = true> {
    /// The first [`Setting::Selectors`] are written, each by the field that has its position.
    selectors: [MaybeUninit<u32>; MAX_INTERSECTED],
    /// For each signature, the outcome of the first rule that asks for it and matches otherwise.
    if_signed: [MaybeUninit<u32>; MAX_SIGNATURES],
    /// The offset of the payload; 0 if the packet is not IP.
    payload: MaybeUninit<u32>,
    /// The outcome if the payload has no signature.
    best: MaybeUninit<u32>,
    /// The numbers, and the words of both addresses as they are in the packet. An IPv4 address is the first word.
    words: [MaybeUninit<u32>; NUMBERS + 8],
}

impl<const FULL: bool> Record<FULL> {
    pub const UNWRITTEN: Self = Self {
        selectors: [MaybeUninit::uninit(); MAX_INTERSECTED],
        if_signed: [MaybeUninit::uninit(); MAX_SIGNATURES],
        payload: MaybeUninit::uninit(),
        best: MaybeUninit::uninit(),
        words: [MaybeUninit::uninit(); NUMBERS + 8],
    };

    /// Gives each field that is read the value of a packet that lacks it. This must come before any other call.
    #[inline(always)]
    pub fn clear(&mut self) {
        macro_rules! clear {
            ($note:ident, $value:expr => $($field:ident)*) => { $(self.$note(Field::$field, || $value);)* };
        }
        clear!(note, 0 => Link);
        clear!(note, ABSENT => Length OuterTag InnerTag);
        clear!(note_byte, NO_BYTE => Protocol Tos Ttl Fragment TcpFlags TcpFlagsHigh IcmpType IcmpCode Data0 Data1 Data2 Data3);
        self.note_payload(|| 0);
        self.note_address(Field::Source4, &[0; 4]);
        self.note_address(Field::Source6, &[0; 16]);
        self.note_address(Field::Destination4, &[0; 4]);
        self.note_address(Field::Destination6, &[0; 16]);
    }

    #[inline(always)]
    pub fn wants(&self, field: Field) -> bool {
        (FULL || field == Field::Link) && settings::reads(field)
    }

    #[inline(always)]
    pub fn note(&mut self, field: Field, value: impl FnOnce() -> u32) {
        if self.wants(field) {
            self.set(field, value());
        }
    }

    /// A byte is its own class, and so selects its vector at once.
    #[inline(always)]
    pub fn note_byte(&mut self, field: Field, value: impl FnOnce() -> u32) {
        self.select(field as u32, |_| value());
    }

    /// If the field with this number is intersected, has its class select a vector. Returns whether it is.
    #[inline(always)]
    pub fn select(&mut self, field: u32, class: impl FnOnce(&Self) -> u32) -> bool {
        if !FULL || settings::position(field) == 0 {
            return false;
        }
        let selector = selector(field, class(self));
        // SAFETY: the compiler of the rules keeps to `MAX_INTERSECTED`, and the verifier checks that it has.
        write(unsafe { self.selectors.get_unchecked_mut(settings::position(field) as usize - 1) }, selector);
        true
    }

    /// Makes the selectors look alike to the verifier, whichever headers they came from. It remembers a word that was
    /// the last to be written to its 8-byte slot and is the lower one, and would walk the rest once for each pattern.
    #[inline(always)]
    pub fn forget_path(&mut self) {
        const FEW: u32 = 8;
        let mut index = 1;
        while settings::get(Setting::Selectors) > FEW && index < settings::get(Setting::Selectors) {
            // SAFETY: `index` is less than the number of selectors.
            let upper = unsafe { self.selectors.get_unchecked_mut(index as usize) };
            write(upper, read(upper));
            index = opaque(index + 2);
        }
    }

    /// # Safety
    /// `index` must be less than [`Setting::Selectors`].
    #[inline(always)]
    pub unsafe fn selector(&self, index: u32) -> u32 {
        // SAFETY: passed on to the caller.
        read(unsafe { self.selectors.get_unchecked(index as usize) })
    }

    #[inline(always)]
    pub fn set(&mut self, field: Field, value: u32) {
        let word = &mut self.words[number_word(field)];
        if FULL { write(word, value) } else { *word = MaybeUninit::new(value) }
    }

    #[inline(always)]
    pub fn add_to_link(&mut self, bits: u32) {
        if settings::reads(Field::Link) {
            self.set(Field::Link, self.get(Field::Link) | bits);
        }
    }

    #[inline(always)]
    pub fn note_address(&mut self, field: Field, address: &[u8]) {
        let may_be_mapped = FULL && field == Field::Source6 && settings::has(Flag::MappedSources);
        if FULL && (settings::reads(field) || may_be_mapped || settings::has(Flag::WholeAddresses)) {
            self.write_address(field as usize / 2, address);
        }
    }

    #[inline(always)]
    fn write_address(&mut self, end: usize, address: &[u8]) {
        let mut copy = |index| write(&mut self.words[address_word(end, index)], word(address, 4 * index));
        copy(0);
        if address.len() > 4 {
            copy(1);
            copy(2);
            copy(3);
        }
    }

    #[inline(always)]
    pub fn note_payload(&mut self, offset: impl FnOnce() -> u32) {
        if FULL && settings::get(Setting::Signatures) != 0 {
            write(&mut self.payload, offset());
        }
    }

    #[inline(always)]
    pub fn get(&self, field: Field) -> u32 {
        let word = &self.words[number_word(field)];
        // SAFETY: as in `read`.
        if FULL { read(word) } else { unsafe { word.assume_init() } }
    }

    /// A word of the address that `field` is about.
    #[inline(always)]
    pub fn address(&self, field: Field, index: usize) -> u32 {
        read(&self.words[address_word(field as usize / 2, index)])
    }

    #[inline(always)]
    pub fn payload(&self) -> u32 {
        read(&self.payload)
    }

    #[inline(always)]
    pub fn set_if_signed(&mut self, signature: usize, outcome: u32) {
        write(&mut self.if_signed[signature], outcome);
    }

    /// Keeps the outcomes during the search of the payload. Each slot's upper word is written last, so the verifier
    /// forgets them all, and walks that loop only once.
    #[inline(always)]
    pub fn set_aside(&mut self, [first, second, third, fourth]: [u32; MAX_SIGNATURES], best: u32) {
        self.set_if_signed(0, first);
        self.set_if_signed(1, second);
        if settings::Signature(2).is_used() {
            self.set_if_signed(2, third);
            self.set_if_signed(3, fourth);
        }
        write(&mut self.best, best);
    }

    #[inline(always)]
    pub fn best(&self) -> u32 {
        read(&self.best)
    }

    #[inline(always)]
    pub fn if_signed(&self, signature: usize) -> u32 {
        read(&self.if_signed[signature])
    }
}

/// The verifier remembers the value of a word only in the lower half of an 8-byte slot. Numbers are tested, so it would
/// walk the rest of the program once for each of their values. They get upper halves, and addresses what is left.
const fn number_word(field: Field) -> usize {
    2 * (field as usize - FIRST_NUMBER) + 1
}

const fn address_word(end: usize, index: usize) -> usize {
    let position = 4 * end + index;
    if position < NUMBERS { 2 * position } else { NUMBERS + position }
}

#[inline(always)]
fn write(slot: &mut MaybeUninit<u32>, value: u32) {
    // SAFETY: a reference is valid to write.
    unsafe { ptr::write_volatile(slot.as_mut_ptr(), value) }
}

#[inline(always)]
fn read(slot: &MaybeUninit<u32>) -> u32 {
    // SAFETY: a word is read only under the setting that has it written.
    unsafe { ptr::read_volatile(slot.as_ptr()) }
}
