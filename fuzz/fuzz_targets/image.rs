//! Images, through the reader, the disassembler and the hazard checker.

#![no_main]

use xdpfit_nfp::{Image, Profile, Trust, gnu, hazard};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(image) = Image::from_bytes(bytes) else { return };
    assert_eq!(image.to_bytes(), bytes);
    for &word in image.words() {
        gnu::disassemble(word);
    }
    hazard::check(&image, &Profile::default(), Trust::Inferred);
});
