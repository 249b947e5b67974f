//! `--goal speed`.

use xdpfit_testkit::corpus;

use crate::support::{Scratch, xdpfit};

/// The driver's words for `object`, and its mean cycles on the capture.
fn on_capture(entry: &corpus::Entry, object: &std::path::Path) -> [f64; 2] {
    let (pcap, maps) = (entry.pcap_path(), entry.maps_path().unwrap());
    let document =
        xdpfit!("rate", object, "--pcap", pcap, "--maps", maps, "--format=json").with_status(0).json();
    let code = &document["programs"][0]["driver"];
    [&code["words"], &code["traffic"]["cycles"]].map(|figure| figure.as_f64().unwrap())
}

#[test]
fn opt_spends_words_on_cycles_as_far_as_the_code_store_goes() {
    let (scratch, entry) = (Scratch::new(), corpus::get("dns_blocklist.v3"));
    let (input, output) = (entry.object_path(), scratch.path("out.o"));
    let (pcap, maps) = (entry.pcap_path(), entry.maps_path().unwrap());
    xdpfit!("opt", input, "-o", output).with_status(0);
    let [words, cycles] = on_capture(&entry, &output);

    xdpfit!("opt", input, "-o", output, "--goal", "speed", "--pcap", pcap, "--maps", maps).with_status(0);
    let [fast_words, fast_cycles] = on_capture(&entry, &output);
    assert!(
        fast_words > words && fast_cycles < 0.9 * cycles,
        "{fast_words} words, {fast_cycles} of {cycles} cycles"
    );

    xdpfit!("opt", input, "-o", output, "--goal", "speed", "--code-store", "250").with_status(0);
    assert!(on_capture(&entry, &output)[0] <= 250.0);
    xdpfit!("opt", input, "-o", output, "--pcap", pcap).fails(2, "--goal speed");
}

#[test]
fn jit_spends_words_on_cycles_and_stays_right() {
    let (scratch, entry) = (Scratch::new(), corpus::get("dns_blocklist.v3"));
    let (input, image) = (entry.object_path(), scratch.path("image.bin"));
    let (pcap, maps) = (entry.pcap_path(), entry.maps_path().unwrap());
    let [small, fast] = ["size", "speed"].map(|goal| {
        xdpfit!("jit", input, "-o", image, "--goal", goal, "--validate", "--pcap", pcap, "--maps", maps)
            .with_status(0);
        let run = xdpfit!("run", input, "--image", image, "--pcap", pcap, "--maps", maps, "--format=json");
        run.with_status(0).json()["totals"]["cycles"].as_f64().unwrap()
    });
    assert!(fast < 0.95 * small, "{fast} against {small}");
    xdpfit!("jit", input, "--pcap", pcap).fails(2, "--goal speed");
}
