//! Seeded mutants of real objects, which must each get a result or a message. `fuzz/` goes further.

use std::fs;
use std::ops::Range;

use fastrand::Rng;
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection};
use serde_json::Value;
use xdpfit_testkit::skip;

use crate::check::{column, fixture, object};
use crate::support::{Scratch, xdpfit};

/// The parts of an object that are read: the headers, and the sections other than DWARF's.
fn parts(bytes: &[u8]) -> Vec<Range<usize>> {
    let elf = ElfFile64::<LittleEndian>::parse(bytes).unwrap();
    let sections = elf.sections().filter(|section| !section.name().unwrap().contains(".debug"));
    let contents = sections
        .filter_map(|section| section.file_range())
        .map(|(start, length)| start as usize..(start + length) as usize);
    let section_headers = elf.elf_header().e_shoff.get(LittleEndian) as usize..bytes.len();
    contents.chain([0..64, section_headers]).filter(|part| part.len() >= 4).collect()
}

fn mutant(original: &[u8], parts: &[Range<usize>], rng: &mut Rng) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for _ in 0..rng.usize(1..4) {
        let part = &parts[rng.usize(..parts.len())];
        let at = rng.usize(part.start..=part.end - 4);
        match rng.u8(..3) {
            0 => bytes[at] ^= 1 << rng.u8(..8),
            1 => bytes[at] = rng.u8(..),
            _ => bytes[at / 4 * 4..][..4]
                .copy_from_slice(&[0, 1, 8, 0xffff, 1 << 31, u32::MAX][rng.usize(..6)].to_le_bytes()),
        }
    }
    if rng.u8(..20) == 0 {
        bytes.truncate(rng.usize(..bytes.len()));
    }
    bytes
}

#[test]
fn every_damaged_object_gets_a_verdict_or_a_message() {
    let originals = [
        object("icmp_echo.v3"),
        object("flow_table.v3"),
        object("pcp_to_dscp.v2"),
        fixture("blockers.o"),
        fixture("hooks.o"),
    ];
    let (scratch, mut rng, mut files) = (Scratch::new(), Rng::with_seed(4), Vec::new());
    for original in originals.map(|path| fs::read(path).unwrap()) {
        let parts = parts(&original);
        for _ in skip::sample(4, 0..200) {
            files.push(scratch.file(&format!("{}.o", files.len()), mutant(&original, &parts, &mut rng)));
        }
    }

    // `check` already puts them through the rewriter.
    for command in [&["check"][..], &["size", "--no-opt"]] {
        let mut run = std::process::Command::new(crate::support::BINARY);
        let document =
            crate::support::Finished::of(run.args(command).args(["--format", "json"]).args(&files))
                .with_status(2)
                .json();
        let [checked, refused] =
            ["programs", "errors"].map(|list| column(&document[list], "file").as_array().unwrap().clone());
        let percentages = [&checked, &refused].map(|list| 100 * list.len() / files.len());
        assert!(percentages[0] > 30 && percentages[1] > 10, "{percentages:?}");
        for file in files.iter().map(|file| Value::from(file.to_str())) {
            assert_ne!(checked.contains(&file), refused.contains(&file), "{file}");
        }
    }
    xdpfit!("size", scratch.folder(), "--no-opt", "--format", "html").with_status(2);
}
