//! BTF and BTF.ext, inside an object that is otherwise whole.
//!
//! The input is a list of changes to the two sections, each a 16-bit position and the bits to flip there.
//! So the empty input is a valid object, and the fuzzer needs no seeds.

#![no_main]

use std::sync::LazyLock;

use object::{Object as _, ObjectSection};
use xdpfit_bpf::Object;

static ORIGINAL: LazyLock<Vec<u8>> =
    LazyLock::new(|| include_bytes!("../../tests/corpus/objects/flow_table.v3.o").to_vec());

/// The offset in the file of each byte of the two sections.
static OFFSETS: LazyLock<Vec<u64>> = LazyLock::new(|| {
    let file = object::File::parse(&ORIGINAL[..]).expect("the original is an ELF file");
    let place = |name| file.section_by_name(name)?.file_range();
    let places = [".BTF", ".BTF.ext"].map(|name| place(name).expect("the original has BTF"));
    places.into_iter().flat_map(|(start, length)| start..start + length).collect()
});

libfuzzer_sys::fuzz_target!(|changes: &[u8]| {
    let mut bytes = ORIGINAL.clone();
    for &[low, high, bits] in changes.as_chunks().0 {
        let position = usize::from(u16::from_le_bytes([low, high])) % OFFSETS.len();
        bytes[OFFSETS[position] as usize] ^= bits;
    }
    let _ = Object::parse(&bytes);
});
