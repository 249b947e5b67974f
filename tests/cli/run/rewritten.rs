//! `run` on what `opt` writes, and with values set: the results are in the original's terms.

use serde_json::{Value, json};
use xdpfit_testkit::{corpus, skip};

use crate::support::{Scratch, xdpfit};

/// What does not depend on the engine or on the rewrite.
fn results(document: &Value) -> Value {
    let packets = document["packets"].as_array().unwrap().iter();
    json!([Vec::from_iter(packets.map(|packet| [&packet["verdict"], &packet["data"]])), document["maps"]])
}

#[test]
fn a_ported_object_gives_the_originals_packets_and_maps() {
    let scratch = Scratch::new();
    let engines = if skip::without_root() { &["nfp", "bpf"][..] } else { &["nfp", "bpf", "kernel"] };
    for entry in ["proto_stats.v3", "flow_table.v3", "class_limits.v3"].map(corpus::get) {
        let (original, ported) = (entry.object_path(), scratch.path("ported.o"));
        xdpfit!("opt", original, "--port", "-o", ported).with_status(0);
        let maps = entry.maps_path().unwrap_or_else(|| scratch.file("none.json", "{}"));
        let run = |object, engine: &str| {
            let run = xdpfit!(
                "run",
                object,
                "--pcap",
                entry.pcap_path(),
                "--maps",
                maps,
                "--engine",
                engine,
                "--format=json"
            );
            results(&run.with_status(0).json())
        };
        for engine in engines {
            assert_eq!(run(&ported, engine), run(&original, "bpf"), "{} on {engine}", entry.label());
        }
    }
}
