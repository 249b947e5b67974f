//! `xdpfit asm` and `xdpfit disasm`.

use std::fmt::Write;
use std::fs;
use std::process::Command;

use xdpfit_nfp::Image;
use xdpfit_testkit::{corpus, filetest, root};

use crate::support::{BINARY, Finished, Scratch, xdpfit};

const PASS: &str = "br[firmware_done#], defer[1]\nimmed[gprA_0, 0x11, <<16]\n";

/// Each file in `tests/asm` is a list of sources, each after a line `=== title`. The expected text has
/// the diagnostics of each, then its disassembly if it assembles.
#[test]
fn files() {
    let scratch = Scratch::new();
    scratch.file("broken.uc", "#macro broken()\n    alu[nowhere, --, B, 0]\n#endm\nbroken()\n");
    scratch.file("itself.uc", "#include \"itself.uc\"\n");
    filetest::run(root().join("tests/asm"), "uc", |input| {
        let mut report = String::new();
        for (title, source) in input.split("=== ").skip(1).map(|case| case.split_once('\n').unwrap()) {
            scratch.file("test.uc", source);
            let assembled = Finished::of(
                Command::new(BINARY).args(["asm", "test.uc", "-o", "test.bin"]).current_dir(scratch.folder()),
            );
            let diagnostics = assembled.stderr.replace("error: test.uc was not assembled\n", "");
            write!(report, "=== {title}\n{diagnostics}").unwrap();
            if assembled.status == 0 {
                let listing = xdpfit!("disasm", scratch.path("test.bin")).with_status(0).stdout;
                writeln!(report, "{}", listing.split_once('\n').unwrap().1).unwrap();
            }
        }
        report
    });
}

#[test]
fn an_example_runs_with_the_maps_of_its_object() {
    let (scratch, entry) = (Scratch::new(), corpus::get("vxlan_decap.v3"));
    let (source, image) = (root().join("examples/microcode/vxlan_decap.uc"), scratch.path("image"));
    assert_eq!(
        xdpfit!("asm", source, "-o", image, "--format", "json").with_status(0).json()["nfp_insns"],
        62
    );
    let (object, pcap, maps) = (entry.object_path(), entry.pcap_path(), entry.maps_path().unwrap());
    let run = xdpfit!("run", object, "--image", image, "--pcap", pcap, "--maps", maps, "--format", "json");
    let outcome: xdpfit_testkit::Outcome = serde_json::from_value(run.with_status(0).json()).unwrap();
    assert_eq!(outcome.check(&entry.kernel()), Ok(()));
}

#[test]
fn our_images_and_the_drivers_come_back_from_their_source() {
    let scratch = Scratch::new();
    let [image, source, again] = ["image", "source", "again"].map(|name| scratch.path(name));
    let round_trip = || {
        fs::write(&source, xdpfit!("disasm", image).with_status(0).stdout).unwrap();
        xdpfit!("asm", source, "-o", again).with_status(0);
        assert!(fs::read(&again).unwrap() == fs::read(&image).unwrap());
    };
    // The driver's image of the last is longer than the code store.
    for entry in ["sample_slice.v3", "nat44.v2", "syn_cookie.v3"].map(corpus::get) {
        fs::write(&image, Image::from_words(entry.driver().image).to_bytes()).unwrap();
        round_trip();
        xdpfit!("jit", entry.object_path(), "-o", image).with_status(0);
        round_trip();
    }
}

#[test]
fn gnu_syntax_is_a_line_for_each_word() {
    let (scratch, listing) = (Scratch::new(), corpus::folder().join("limit/icmp_echo.txt"));
    xdpfit!("asm", listing, "-o", scratch.path("image")).with_status(0);
    let printed = xdpfit!("disasm", scratch.path("image"), "--syntax", "gnu").with_status(0).stdout;
    assert_eq!(printed, fs::read_to_string(listing).unwrap());
}

#[test]
fn the_example_in_the_manual_assembles_cleanly() {
    let manual = fs::read_to_string(root().join("docs/assembler.md")).unwrap();
    let scratch = Scratch::new();
    let source = scratch.file("example.uc", manual.split("```").nth(3).unwrap());
    assert_eq!(xdpfit!("asm", source).with_status(0).stderr, "");
}

#[test]
fn the_way_a_file_is_saved_does_not_matter() {
    let scratch = Scratch::new();
    let text = fs::read_to_string(root().join("examples/microcode/xdp.uc")).unwrap()
        + "lookup(1)\nfinish(XDP_PASS)\n";
    let image = |text: String| {
        xdpfit!("asm", scratch.file("source", text), "-o", scratch.path("image")).with_status(0);
        fs::read(scratch.path("image")).unwrap()
    };
    let expected = image(text.clone());
    let with_mark = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for variant in [
        with_mark,
        text.replace('\n', "\r"),
        text.to_uppercase(),
        text.replace('\n', " \t\n\n").trim_end().to_owned(),
    ] {
        assert!(image(variant) == expected);
    }
}

#[test]
fn options_reach_the_preprocessor_and_the_profile() {
    let (scratch, library) = (Scratch::new(), Scratch::new());
    library.file("exit.uc", "br[firmware_done#], defer[1]\nimmed[gprA_0, CODE + FLAG, <<16]\n");
    let (source, image) = (scratch.file("a.uc", "#include <exit.uc>"), scratch.path("image"));
    let profile = scratch.file("profile.toml", "version = 1\ndone = 9");
    xdpfit!("asm", source, "-o", image).fails(2, "there is no file `exit.uc`");
    xdpfit!("asm", source, "-o", image, "-I", library.folder(), "-DCODE=0x10", "-DFLAG", "--target", profile)
        .with_status(0);
    let listing = xdpfit!("disasm", image, "--syntax", "gnu").stdout;
    assert!(listing.starts_with("br[.9], defer[1]\nimmed[gprA_0, 0x11, <<16]\n"), "{listing}");
    let update = scratch.file("update.uc", "br[firmware_update#]");
    xdpfit!("asm", update, "--target", "corenic").fails(1, "the `corenic` firmware has no update helper");
}

#[test]
fn a_failure_leaves_the_old_image() {
    let scratch = Scratch::new();
    let (source, image) = (scratch.file("a.uc", PASS), scratch.file("image", "old"));
    let failed =
        xdpfit!("asm", source, "-o", image, "--code-store", "9", "--format", "json").fails(1, "has 10 words");
    assert_eq!(failed.json()["diagnostics"][0]["places"][0]["line"], 2);
    assert_eq!(fs::read(image).unwrap(), b"old");
    xdpfit!("asm", source, "-o", source).fails(2, "would overwrite its source");
}

#[test]
fn bad_files_are_named() {
    let scratch = Scratch::new();
    xdpfit!("asm", scratch.path("missing.uc")).fails(2, "missing.uc");
    xdpfit!("asm", scratch.file("empty.uc", "; nothing")).fails(1, "there are no instructions");
    xdpfit!("disasm", scratch.file("empty.bin", "")).fails(2, "empty.bin: the image is empty");
    xdpfit!("disasm", scratch.file("short.bin", [0; 12])).fails(2, "has 12 bytes");
    let escaped = xdpfit!("asm", scratch.file("escape.uc", "nop \u{1b}[2J")).with_status(1);
    assert!(!escaped.stderr.contains('\u{1b}'));
}
