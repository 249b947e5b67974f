//! `xdpfit run`: its engines, captures, maps and output.

mod captures;
mod expect;
mod rewritten;

use std::process::Command;
use std::time::Duration;

use pcap_file::DataLink;
use pcap_file::pcap::PcapReader;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketBlock;
use pcap_file::pcapng::blocks::interface_description::InterfaceDescriptionBlock;
use serde_json::json;
use xdpfit_nfp::Image;
use xdpfit_testkit::corpus::{self, Entry};
use xdpfit_testkit::{Outcome, pcap_of, read, read_pcap, skip};

use crate::support::{BINARY, Finished, Scratch, xdpfit};

const PASS: &str = "r0 = 2\nexit";

/// Runs a corpus program on its capture and maps.
pub(crate) fn run_entry(entry: &Entry, arguments: &[&str]) -> Finished {
    let mut command = Command::new(BINARY);
    command.arg("run").arg(entry.object_path()).arg("--pcap").arg(entry.pcap_path()).args(arguments);
    if let Some(maps) = entry.maps_path() {
        command.arg("--maps").arg(maps);
    }
    Finished::of(&mut command).with_status(0)
}

#[track_caller]
fn check_against_kernel(entry: &Entry, arguments: &[&str]) {
    let document = run_entry(entry, &[arguments, &["--format=json"]].concat()).json();
    let outcome: Outcome = serde_json::from_value(document).unwrap();
    assert_eq!(outcome.check(&entry.kernel().without_events()), Ok(()), "{} {arguments:?}", entry.label());
}

fn pcapng_of(link: DataLink, packets: &[Vec<u8>]) -> Vec<u8> {
    let mut writer = PcapNgWriter::new(Vec::new()).unwrap();
    writer.write_pcapng_block(InterfaceDescriptionBlock::new(link, 0)).unwrap();
    for packet in packets {
        // The library writes these as ticks, which by default are microseconds.
        let (timestamp, original_len) = (Duration::from_nanos(1_500_000), packet.len() as u32);
        let block = EnhancedPacketBlock {
            interface_id: 0,
            timestamp,
            original_len,
            data: packet.into(),
            options: vec![],
        };
        writer.write_pcapng_block(block).unwrap();
    }
    writer.into_inner()
}

#[test]
fn the_corpus_gives_the_kernels_results_compiled_and_interpreted() {
    for entry in corpus::all() {
        for arguments in [&[][..], &["-O0"], &["--engine", "bpf"]] {
            check_against_kernel(&entry, arguments);
        }
    }
}

#[test]
fn the_kernel_engine_gives_the_recorded_results() {
    if skip::without_root() {
        return;
    }
    for entry in corpus::all() {
        check_against_kernel(&entry, &["--engine", "kernel"]);
    }
}

#[test]
fn an_image_runs_in_place_of_the_compilers() {
    let (scratch, entry) = (Scratch::new(), corpus::get("port80_count.v3"));
    let image = scratch.file("driver.bin", Image::from_words(entry.driver().image).to_bytes());
    let arguments = ["--image", image.to_str().unwrap()];
    check_against_kernel(&entry, &arguments);
    assert!(run_entry(&entry, &arguments).stdout.contains("\n840 cycles"));
    let run = |more: &[&str]| {
        Finished::of(Command::new(BINARY).args(["run", "filter", "--pcap"]).arg(entry.pcap_path()).args(more))
    };
    run(&[&arguments[..], &["--engine=bpf"]].concat()).fails(2, "needs `--engine nfp`");
    run(&["--image", entry.object_path().to_str().unwrap()]).fails(2, "an ELF object, not an image");
}

#[test]
fn forwarded_packets_are_written_with_their_times() {
    let (scratch, entry) = (Scratch::new(), corpus::get("sample_slice.v3"));
    let input = scratch.file("in.pcapng", pcapng_of(DataLink::ETHERNET, &entry.case().packets));
    let (object, maps, output) = (entry.object_path(), entry.maps_path().unwrap(), scratch.path("out.pcap"));
    let fates = entry.kernel().packets;
    let forwarded: Vec<_> =
        fates.iter().filter(|fate| fate.verdict.forwards()).map(|fate| fate.data.clone()).collect();
    assert!(forwarded.len() < fates.len());

    xdpfit!("run", object, "--pcap", input, "--maps", maps, "-o", output).with_status(0);
    assert_eq!(read_pcap(&output), forwarded);
    let time = PcapReader::new(&read(&output)[..]).unwrap().next_packet().unwrap().unwrap().timestamp;
    assert_eq!(time, Duration::from_millis(1500));
    xdpfit!("run", object, "--pcap", input, "--maps", maps, "-o", output, "--keep-dropped").with_status(0);
    assert_eq!(read_pcap(&output).len(), fates.len());
}

#[test]
fn a_wrong_capture_gets_status_2_and_leaves_no_output() {
    let scratch = Scratch::new();
    let (program, output) = (scratch.file("pass.bpf", PASS), scratch.file("out.pcap", "as it was"));
    let whole = pcap_of([[0; 60]; 2]);
    let mut cooked = whole.clone();
    cooked[20] = 113;
    // The second record's captured length.
    let mut impossible = whole.clone();
    impossible[24 + 16 + 60 + 10] = 0x10;
    for (bytes, message) in [
        (&[][..], "the file is empty"),
        (b"ping", "not a pcap or pcapng capture"),
        (b"\x1f\x8b\x08\0", "unpack it with gunzip"),
        (&cooked, "not an Ethernet capture"),
        (&pcapng_of(DataLink::RAW, &[vec![0; 60]]), "not an Ethernet capture"),
        (&whole[..20], "not a pcap or pcapng capture"),
        (&impossible, "packet 2: the capture is damaged"),
    ] {
        xdpfit!("run", program, "--pcap", scratch.file("in.pcap", bytes), "-o", output)
            .fails(2, message)
            .fails(2, "in.pcap");
        assert_eq!(read(&output), b"as it was");
        assert_eq!(scratch.folder().read_dir().unwrap().count(), 3);
    }
}

#[test]
fn an_empty_capture_and_cut_packets_are_fine() {
    let scratch = Scratch::new();
    let program = scratch.file("pass.bpf", PASS);
    let mut capture = pcap_of([[0; 60]]);
    let empty = xdpfit!("run", program, "--pcap", scratch.file("none.pcap", &capture[..24]), "--format=json");
    assert_eq!(empty.with_status(0).json()["packets"], json!([]));
    // The length on the wire, which is now beyond the snapshot length too.
    capture[37] = 1;
    xdpfit!("run", program, "--pcap", scratch.file("cut.pcap", capture))
        .fails(0, "1 of the packets were captured only in part");
}

#[test]
fn wrong_map_entries_are_named() {
    let (scratch, entry) = (Scratch::new(), corpus::get("sample_slice.v3"));
    for (entries, message) in [
        (r#"{"tap": []}"#, "there is no map `tap`; the program has `taps`"),
        (
            r#"{"taps": [{"key": "00", "value": ""}]}"#,
            "map `taps`, entry 1: the key has 1 bytes, but must have 4",
        ),
        (r#"{"taps": [{"key": "0x", "value": ""}]}"#, "line 1"),
        (&json!({"histogram": [{"key": "10000000", "value": "0".repeat(32)}]}).to_string(), "no room"),
        (r#"{"samples": [{"key": "00000000", "value": "00000000"}]}"#, "is of type perf_event_array"),
        ("[]", r#"expected {"map name""#),
    ] {
        let maps = scratch.file("maps.json", entries);
        xdpfit!("run", entry.object_path(), "--pcap", entry.pcap_path(), "--maps", maps)
            .fails(2, message)
            .fails(2, "maps.json");
    }
}

#[test]
fn global_data_can_be_set_unless_it_is_constant() {
    let scratch = Scratch::new();
    let program = scratch.file(
        "p.bpf",
        ".rodata fixed size=1\n.data verdict size=1\nr0 = &map[verdict]\nr0 = *(u8 *)(r0 + 0)\nexit",
    );
    let pcap = scratch.file("in.pcap", pcap_of([[0; 60]]));
    let run = |map: &str| {
        let maps = scratch.file("maps.json", json!({map: [{"key": "00000000", "value": "03"}]}).to_string());
        xdpfit!("run", program, "--pcap", pcap, "--maps", maps, "--engine=bpf", "--format=json")
    };
    assert_eq!(run("verdict").with_status(0).json()["packets"][0]["verdict"], "XDP_TX");
    run("fixed").fails(2, "`fixed` is read-only data");
}

#[test]
fn a_failing_program_gets_status_1_and_still_one_document() {
    let scratch = Scratch::new();
    let pcap = scratch.file("in.pcap", pcap_of([[0; 60]]));
    let (invalid, task) = (
        scratch.file("invalid.bpf", "exit"),
        scratch.file("task.bpf", "call bpf_get_current_task\nr0 = 2\nexit"),
    );
    for (program, engine, message) in [
        (&invalid, "nfp", "refused by the verifier"),
        (&invalid, "bpf", "refused by the verifier"),
        (&task, "nfp", "bpf_get_current_task"),
        (&task, "bpf", "--engine kernel"),
    ] {
        let document = xdpfit!("run", program, "--pcap", pcap, "--engine", engine, "--format=json")
            .fails(1, message)
            .json();
        assert!(document["packets"] == json!([]) && document["error"].is_string());
    }
}

#[test]
fn validation_compares_the_image_with_the_interpreter() {
    let entry = corpus::get("sample_slice.v3");
    let result = xdpfit!(
        "jit",
        entry.object_path(),
        "--validate",
        "--pcap",
        entry.pcap_path(),
        "--maps",
        entry.maps_path().unwrap()
    );
    result.with_status(0);

    // A pointer's value is the engine's own, so a program that leaks one is refused before the two can differ.
    let scratch = Scratch::new();
    let leak = "r0 = 2\nr2 = *(u32 *)(r1 + 4)\nr1 = *(u32 *)(r1 + 0)\nr3 = r1\nr3 += 8\nif r3 > r2 goto +1\n*(u64 *)(r1 + 0) = r1\nexit";
    xdpfit!("jit", scratch.file("leak.bpf", leak), "--validate", "--pcap", entry.pcap_path())
        .fails(1, "depends on a pointer's address");
}
