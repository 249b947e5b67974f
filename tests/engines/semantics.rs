//! The file tests in `tests/semantics`: a program and its packets, above what the kernel made of them.
//!
//! Only the kernel's outcome is ever blessed. The other engines must then match the recording.

use std::fmt::Write;

use xdpfit_testkit::filetest::{self, FileTest};
use xdpfit_testkit::{Case, Outcome, differential, root, skip};
use xdpfit_world::{Entry, Room};

/// A line for each packet, as little-endian 64-bit words and then any odd bytes, and one for each entry.
fn render(outcome: &Outcome) -> String {
    let mut text = String::new();
    for fate in &outcome.packets {
        let (words, rest) = fate.data.as_chunks();
        let words = words.iter().map(|&word| format!("{:#x}", u64::from_le_bytes(word)));
        let line: Vec<_> =
            [fate.verdict.to_string()].into_iter().chain(words).chain([hex::encode(rest)]).collect();
        writeln!(text, "{}", line.join(" ").trim_end()).unwrap();
    }
    for (map, entries) in &outcome.maps {
        for Entry { key, value } in entries {
            writeln!(text, "{map} {} {}", hex::encode(key), hex::encode(value)).unwrap();
        }
    }
    text
}

fn each_file(test: impl Fn(&FileTest, Case) -> Result<(), String>) {
    filetest::each(root().join("tests/semantics"), "bpf", |file| test(file, file.input.parse()?));
}

#[test]
fn the_recordings_are_the_kernels() {
    if skip::without_root() {
        return;
    }
    each_file(|file, case| file.check(&render(&case.run_in_kernel().map_err(|error| error.to_string())?)));
}

#[test]
fn every_engine_matches_the_recordings() {
    if filetest::is_blessing() {
        return skip::announce("recordings that are not being rewritten");
    }
    each_file(|file, case| {
        let recorded = case.interpret(Room::KERNEL)?;
        file.check(&render(&recorded))?;
        let check = |seed| differential::check(&case, &recorded, seed);
        (0..4).try_for_each(check).map_err(|discrepancy| discrepancy.to_string())
    });
}
