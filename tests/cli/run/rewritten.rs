//! `run` on what `opt` writes, and with values set: the results are in the original's terms.

use serde_json::{Value, json};
use xdpfit_testkit::{corpus, pcap_of, root, skip};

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

#[test]
fn the_program_is_told_where_and_when_it_runs() {
    let scratch = Scratch::new();
    let queue = scratch.file("queue.bpf", "r0 = *(u32 *)(r1 + 16)\nexit");
    let (clock, pcap) =
        (scratch.file("clock.bpf", "call bpf_ktime_get_ns\nr0 /= 1000000000\nexit"), scratch.path("in.pcap"));
    let mut capture = pcap_of([[0; 60]]);
    // The seconds of the first record, in the file's byte order.
    let seconds = if capture[0] == 0xa1 { 27 } else { 24 };
    capture[seconds] = 3;
    scratch.file("in.pcap", capture);
    for (program, option, verdict) in [
        (&queue, "--set=rx_queue_index=2", "XDP_PASS"),
        (&clock, "--show=1", "XDP_DROP"),
        (&clock, "--capture-time", "XDP_TX"),
    ] {
        let run = xdpfit!("run", program, "--pcap", pcap, "--engine=bpf", "--format=json", option);
        assert_eq!(run.with_status(0).json()["packets"][0]["verdict"], verdict, "{option}");
    }
    xdpfit!("run", queue, "--pcap", pcap, "--engine=kernel", "--set=cpu=1").fails(2, "use `--engine bpf`");
    xdpfit!("run", queue, "--pcap", pcap, "--set=limit=1").fails(2, "cannot set `limit`");
}

#[test]
fn a_setting_does_what_it_does_in_opt() {
    let scratch = Scratch::new();
    let (object, frozen) = (root().join("tests/cli/opt/port.o"), scratch.path("frozen.o"));
    let pcap = scratch.file("in.pcap", pcap_of([[0; 60], [1; 60], [2; 60], [3; 60]]));
    let setting = "--set=verdicts=hex:03030303";
    xdpfit!("opt", object, "--port", setting, "-o", frozen).with_status(0);
    let packets = |object, option| {
        let run = xdpfit!("run", object, "--pcap", pcap, "--engine=bpf", "--format=json", option);
        results(&run.with_status(0).json())[0].clone()
    };
    assert_eq!(packets(&object, setting), packets(&frozen, "--show=1"));
    assert_ne!(packets(&object, setting), packets(&object, "--show=1"));
}

#[test]
fn the_rule_that_decides_is_named() {
    let scratch = Scratch::new();
    let rules = "version = 2\ndefault = \"pass\"\n[[rule]]\nname = \"telnet\"\naction = \"drop\"\nprotocol = \"tcp\"\nports = [\"23\"]\n";
    let [telnet, web] = [23, 80].map(|port| format!("--send=tcp 192.0.2.1:4000 > 192.0.2.2:{port}"));
    let run =
        xdpfit!("run", "filter", "--rules", scratch.file("rules.toml", rules), telnet, web, "--format=json");
    let document = run.with_status(0).json();
    let decided = [0, 1].map(|index| ["verdict", "rule"].map(|field| &document["packets"][index][field]));
    assert_eq!(json!(decided), json!([["XDP_DROP", "telnet"], ["XDP_PASS", "default"]]));
    assert!(
        document["maps"].get("rules_counters").is_some() && document["maps"].get("rules_switch").is_none()
    );
}

#[test]
fn the_drivers_profile_adds_up_to_what_its_real_image_takes() {
    let entry = corpus::get("port80_count.v3");
    let document = super::run_entry(&entry, &["--profile=driver", "--format=json"]).json();
    let cycles =
        document["driver_profile"].as_array().unwrap().iter().map(|line| line["cycles"].as_u64().unwrap());
    // `an_image_runs_in_place_of_the_compilers` simulates that image.
    assert_eq!((cycles.sum::<u64>(), &document["cycles_of"]), (840, &json!("jit")));
}

#[test]
fn both_halves_of_a_split_object_run() {
    let scratch = Scratch::new();
    let [original, pcap, maps] =
        ["o", "pcap", "maps.json"].map(|end| root().join(format!("tests/corpus/ports/udp_budget.{end}")));
    let split = scratch.path("split.o");
    xdpfit!("opt", original, "--split", "-o", split).with_status(0);
    let run = |object, option| {
        xdpfit!("run", object, "--pcap", pcap, "--maps", maps, "--format=json", option).with_status(0).json()
    };
    let expected = results(&run(&original, "--engine=bpf"));
    for option in ["--engine=bpf", "--prog=udp_budget"] {
        let document = run(&split, option);
        assert_eq!(results(&document), expected, "{option}");
        let packets = document["packets"].as_array().unwrap();
        let finished_on = |side: &str| packets.iter().filter(|packet| packet["finished_on"] == side).count();
        assert!(finished_on("card") > 0 && finished_on("host") > 0);
        assert_eq!(finished_on("card") + finished_on("host"), packets.len());
    }
}
