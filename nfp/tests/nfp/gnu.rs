//! The disassembler against GNU's.

use std::fs;

use xdpfit_nfp::{Image, gnu};
use xdpfit_testkit::{filetest, nfp_ref, skip};

use crate::driver;

/// The bits that select each format, and their values. The first two leave a word as it is, or a command.
const FORMATS: [(u64, u64); 13] = [
    (0, 0),
    (0x0080_0000_0000, 0),
    (0x00e0_0000_0000, 0x0080_0000_0000),
    (0x00e0_0000_0000, 0x00a0_0000_0000),
    (0x01fa_00e0_0000, 0x00c0_0000_0000),
    (0x00f8_0000_0000, 0x00c8_0000_0000),
    (0x00f8_0008_0300, 0x00d0_0000_0000),
    (0x00f8_000c_3ce0, 0x00d8_0000_0020),
    (0x00f8_0000_0000, 0x00e0_0000_0000),
    (0x00ff_8000_0000, 0x00e8_0000_0000),
    (0x01f9_0000_0000, 0x00f0_0000_0000),
    (0x00fe_3f00_0000, 0x00f8_0000_0000),
    (0x01fe_0010_0000, 0x00fc_0000_0000),
];

/// A word of any format, with few, half or most of its other bits set.
pub(crate) fn random_word(random: &mut fastrand::Rng) -> u64 {
    let (mask, base) = FORMATS[random.usize(..FORMATS.len())];
    let [first, second, third] = [(); 3].map(|()| random.u64(..));
    [first & second & third, first & second, first, first | second][random.usize(..4)] & !mask | base
}

fn listing(words: &[u64]) -> String {
    words.iter().map(|&word| gnu::disassemble(word) + "\n").collect()
}

/// The expected text is `nfp-ref disasm`'s own: regenerate it with that, not by blessing.
#[test]
fn recorded_words_have_gnus_text() {
    filetest::run(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gnu"), "txt", |words| {
        listing(&words.lines().map(|word| u64::from_str_radix(word, 16).unwrap()).collect::<Vec<_>>())
    });
}

#[test]
fn random_words_and_the_drivers_have_gnus_text() {
    if skip::without_nfp_ref() {
        return;
    }
    let mut random = fastrand::Rng::with_seed(1);
    let mut words: Vec<u64> = (0..200_000).map(|_| random_word(&mut random)).collect();
    words.extend(driver::images().flat_map(|(_, image)| image.words().to_vec()));
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, Image::from_words(words.clone()).to_bytes()).unwrap();

    let expected = nfp_ref::disassemble(file.path());
    assert_eq!(expected.lines().count(), words.len());
    for (word, expected) in words.into_iter().zip(expected.lines()) {
        assert_eq!(gnu::disassemble(word), expected, "{word:#x}");
    }
}
