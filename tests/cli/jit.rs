//! `xdpfit jit`: what it prints and writes. The compiler's own tests check the code.

mod crosscheck;
mod embed;

use std::process::Command;

use serde_json::json;
use xdpfit_testkit::{corpus, read, root};

use crate::support::{BINARY, Finished, Scratch, xdpfit};

#[test]
fn the_size_is_that_of_the_image_and_the_image_runs() {
    let (scratch, entry) = (Scratch::new(), corpus::get("vxlan_decap.v3"));
    let (object, image) = (entry.object_path(), scratch.path("image.bin"));
    let document = xdpfit!("jit", object, "-o", image, "--format=json").with_status(0).json();
    let program = &document["programs"][0];
    assert_eq!(
        json!([program["file"], program["name"], program["bpf_insns"], program["nfp_insns"]]),
        json!([object, "vxlan_decap", entry.driver().bpf_insns, read(&image).len() / 8])
    );

    let compiled = xdpfit!("run", object, "--pcap", entry.pcap_path(), "--format=json").with_status(0);
    let loaded = xdpfit!("run", object, "--pcap", entry.pcap_path(), "--format=json", "--image", image);
    let (loaded, compiled) = (loaded.with_status(0).json(), compiled.json());
    for part in ["packets", "totals", "maps"] {
        assert_eq!(loaded[part], compiled[part]);
    }
    assert_eq!([&loaded["cycles_of"], &compiled["cycles_of"]], ["image", "jit"]);
}

#[test]
fn each_saving_can_be_measured_alone() {
    let words = |flags: &[&str]| {
        let mut command = Command::new(BINARY);
        command.args(["jit", "filter", "--format=json"]).args(flags);
        Finished::of(&mut command).with_status(0).json()["programs"][0]["nfp_insns"].as_u64()
    };
    let sizes = [words(&[]), words(&["--without=slots"]), words(&["-O0"]), words(&["-O0", "--zext=all"])];
    assert!(sizes.is_sorted_by(|smaller, larger| smaller < larger), "{sizes:?}");
}

#[test]
fn a_listing_has_source_then_bpf_then_microcode() {
    let entry = corpus::get("port80_count.v3");
    let document = xdpfit!("jit", entry.object_path(), "--listing", "--format=json").with_status(0).json();
    let program = &document["programs"][0];
    let listing = program["listing"].as_str().unwrap();
    let place = |text| listing.find(text).unwrap_or_else(|| panic!("`{text}` is not in:\n{listing}"));
    assert!([place("__sync_fetch_and_add"), place("lock *(u64 *)"), place("mem[add_imm")].is_sorted());
    assert!(xdpfit!("jit", entry.object_path(), "--listing").with_status(0).stdout.starts_with(listing));
}

#[test]
fn an_image_that_does_not_fit_is_measured_but_not_written() {
    let scratch = Scratch::new();
    let image = scratch.file("image.bin", "old");
    let result = xdpfit!("jit", "filter", "--code-store=100", "-o", image, "--format=json")
        .fails(1, "and the code store holds 100");
    assert!(result.json()["programs"][0]["nfp_insns"].as_u64().unwrap() > 100);
    assert_eq!(read(&image), b"old");

    let text = format!("call bpf_get_prandom_u32\n{}exit", "w1 = w0\nw1 >>= 3\nw0 += w1\n".repeat(8000));
    let result = xdpfit!("jit", scratch.file("huge.bpf", text), "--format=json").fails(1, "can address");
    assert!(result.json()["programs"][0]["nfp_insns"].as_u64().unwrap() > 16_000);
}

#[test]
fn a_refused_program_is_shown_at_its_instruction_and_does_not_stop_the_others() {
    let scratch = Scratch::new();
    for (text, message) in [
        ("r0 = *(u8 *)(r2 + 0)\nexit", "is refused by the verifier"),
        ("call bpf_ktime_get_ns\nexit", "error: cannot compile"),
    ] {
        let result = xdpfit!("jit", scratch.file("bad.bpf", text), "filter", "--format=json");
        let result = result.fails(1, message).fails(1, text.lines().next().unwrap());
        let programs = &result.json()["programs"];
        assert!(programs[0]["nfp_insns"].is_null() && programs[0]["error"].is_string(), "{programs}");
        assert!(programs[1]["nfp_insns"].is_u64(), "{programs}");
    }
}

#[test]
fn one_image_takes_one_program() {
    let scratch = Scratch::new();
    let image = scratch.path("image.bin");
    xdpfit!("jit", "filter", "checksum_loop", "-o", image).fails(2, "take one FILE");
    xdpfit!("jit", root().join("bpf/tests/fixtures/linking.o"), "-o", image).fails(2, "with --prog");
    assert!(!image.exists());
    let source = scratch.file("pass.bpf", "r0 = 2\nexit");
    xdpfit!("jit", source, "-o", source).fails(2, "would overwrite its source");
}

#[test]
fn a_random_number_that_nothing_uses_is_no_difference() {
    let scratch = Scratch::new();
    let program =
        scratch.file("random.bpf", "call bpf_get_prandom_u32\ncall bpf_get_prandom_u32\nr0 &= 3\nexit");
    let pcap = corpus::get("icmp_echo.v3").pcap_path();
    let result = xdpfit!(
        "jit",
        program,
        "--validate",
        "--pcap",
        pcap,
        "-o",
        scratch.path("image.bin"),
        "--format=json"
    );
    let document = result.with_status(0).json();
    for field in ["validated_packets", "compared_packets"] {
        assert!(document["programs"][0][field].as_u64().unwrap() > 0, "{document}");
    }
}

#[test]
fn on_the_open_firmware_an_array_has_only_the_entries_that_were_written() {
    let scratch = Scratch::new();
    let text = ".map flags array key=4 value=4 entries=1\n*(u32 *)(r10 - 4) = 0\nr1 = map[flags]\nr2 = r10\nr2 += -4\n\
                call bpf_map_lookup_elem\nr1 = r0\nr0 = 1\nif r1 == 0 goto +1\nr0 = 2\nexit";
    let (program, pcap) = (scratch.file("array.bpf", text), corpus::get("icmp_echo.v3").pcap_path());
    let verdict = |target: &str, entries: &str| {
        let maps = scratch.file("maps.json", entries);
        let result =
            xdpfit!("run", program, "--pcap", pcap, "--maps", maps, "--target", target, "--format=json");
        result.with_status(0).json()["packets"][0]["verdict"].clone()
    };
    assert_eq!(verdict("default", "{}"), "XDP_PASS");
    assert_eq!(verdict("corenic", "{}"), "XDP_DROP");
    assert_eq!(verdict("corenic", r#"{"flags": [{"key": "00000000", "value": "00000000"}]}"#), "XDP_PASS");
    xdpfit!("jit", program, "--target=corenic", "-o", scratch.path("image.bin")).with_status(0);
}
