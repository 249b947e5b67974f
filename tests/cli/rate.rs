use std::fs;

use serde_json::{Value, json};
use xdpfit::Profile;
use xdpfit::rate::Code;
use xdpfit::world::Maps;
use xdpfit_testkit::{Case, Features, corpus, generate, read_pcap};

use crate::check::{column, object};
use crate::support::{Scratch, xdpfit};

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

/// Checks each code's bound for each packet's length, and returns how many codes have one.
fn check_bounds(case: &Case, label: &str) -> usize {
    let profile = Profile::default();
    let codes = [Code::of_driver(&case.program, &profile), Code::of_jit(&case.program, &profile)];
    for code in codes.iter().flatten() {
        let mut maps = Maps::new(&case.program.maps).unwrap();
        maps.fill(&case.maps).unwrap();
        let mut meter = code.meter(maps).unwrap();
        for packet in &case.packets {
            let bound =
                code.worst_up_to(packet.len() as u32).unwrap_or_else(|| panic!("{label} has no bound"));
            let work = meter.run(packet).unwrap();
            assert_eq!(work.zip(bound, u64::max), bound, "{label}: {work:?}");
        }
    }
    codes.iter().flatten().count()
}

#[test]
fn no_packet_takes_more_than_the_bound_for_its_length() {
    for entry in corpus::all().iter().filter(|entry| entry.cpu != "v2") {
        assert!(check_bounds(&entry.case(), &entry.label()) > 0, "{}", entry.label());
    }
    for seed in 0..150 {
        assert!(check_bounds(&generate(seed, Features::JIT), &format!("seed {seed}")) > 0, "seed {seed}");
    }
}

#[test]
fn a_capture_gets_the_cycles_of_run_and_the_rate_of_the_model() {
    let entry = corpus::get("port80_count.v3");
    let (file, pcap) = (entry.object_path(), entry.pcap_path());
    let options =
        ["--engines=5", "--clock=0.6GHz", "--base-cycles=300", "--helper-cycles=0", "--format=json"];
    let [a, b, c, d, e] = options;
    let rated = &xdpfit!("rate", file, "--pcap", pcap, a, b, c, d, e).with_status(0).json()["programs"][0];
    let run = xdpfit!("run", file, "--pcap", pcap, "--format", "json").json();
    assert_eq!(column(&rated["jit"]["packets"], "cycles"), column(&run["packets"], "cycles"));

    for code in ["driver", "opt", "jit"] {
        let packets = rated[code]["packets"].as_array().unwrap();
        assert_eq!(packets.len(), read_pcap(&pcap).len());
        for point in packets
            .iter()
            .chain([&rated[code]["worst"], &rated[code]["traffic"]])
            .filter(|point| point["limit"] != "line")
        {
            assert!(
                (number(&point["pps"]) * (300.0 + number(&point["cycles"])) / 3e9 - 1.0).abs() < 1e-9,
                "{point}"
            );
        }
    }
    let worst = &rated["driver"]["worst"];
    let path = worst["path"].as_array().unwrap();
    assert_eq!(number(&worst["cycles"]), path.iter().map(|line| number(&line["cycles"])).sum::<f64>());
    assert!(path.iter().any(|line| line["source"].as_str().unwrap().contains("bpf_map_lookup_elem")));
}

#[test]
fn a_path_that_the_verifier_rules_out_does_not_count() {
    let work = "r7 *= 3\nr7 &= 255\n".repeat(20);
    let cycles = |second: &str| {
        let text = format!(
            "call bpf_get_prandom_u32\nr7 = 1\nif r0 > 9 goto later\n{work}later:\nif r0 {second} goto done\n{work}done:\nr0 = 2\nexit"
        );
        let rated =
            xdpfit!("rate", Scratch::new().file("two.bpf", text), "--format", "json").with_status(0).json();
        number(&rated["programs"][0]["driver"]["worst"]["cycles"])
    };
    assert!(cycles("<= 9") < 0.65 * cycles("> 9"));
}

#[test]
fn the_packet_that_is_written_comes_close_to_the_bound() {
    let scratch = Scratch::new();
    for label in ["port80_count.v3", "mss_clamp.v3"] {
        let pcap = scratch.path("worst.pcap");
        xdpfit!("rate", object(label), "--worst-pcap", pcap).with_status(0);
        let driver = &xdpfit!("rate", object(label), "--pcap", pcap, "--format", "json").json()["programs"]
            [0]["driver"];
        let share = number(&driver["packets"][0]["cycles"]) / number(&driver["worst"]["cycles"]);
        assert!((0.7..=1.0).contains(&share), "{label}: {share}");
    }
}

#[test]
fn a_line_is_filled_from_the_length_at_which_it_becomes_the_limit() {
    let scratch = Scratch::new();
    let file = scratch.file("pass.bpf", "r0 = 2\nexit");
    let worst = |engines| {
        xdpfit!("rate", file, "--engines", engines, "--format", "json").json()["programs"][0]["driver"]["worst"].clone()
    };
    let fills = |engines| {
        json!([worst(engines)["cycles"], worst(engines)["limit"], worst(engines)["fills_line_from"]])
    };
    assert_eq!(fills("50"), json!([17, "card", {"10": 60, "25": 60, "40": 68}]));
    // One engine carries 800 million / 231 packets a second, and 10 Gbit/s is as many frames of 337 + 24 bytes.
    assert_eq!(fills("1"), json!([17, "engines", {"10": 337, "25": 879, "40": 1420}]));
}

#[test]
fn a_least_rate_is_a_gate_in_every_format() {
    let scratch = Scratch::new();
    let topic = &xdpfit!("explain", "E0803", "--format", "json").json()["codes"][0];
    let [engines, least] = [0, 1].map(|index| topic["options"][index].as_str().unwrap());
    let [slow, fast] = ["refused", "mended"]
        .map(|which| scratch.file(&format!("{which}.bpf"), topic[which].as_str().unwrap()));
    xdpfit!("rate", fast, engines, least).with_status(0);
    for format in ["text", "json", "markdown", "sarif", "github"] {
        let output = xdpfit!("rate", slow, engines, least, "--format", format).with_status(1);
        assert!((output.stdout + &output.stderr).contains("E0803"), "{format}");
    }
    let refused = object("ecmp_modulo.v3");
    xdpfit!("rate", refused).fails(0, "the driver refuses it (E0101");
    xdpfit!("rate", refused, "--min-rate", "1 Mpps").fails(1, "E0101");
    xdpfit!("rate", refused, "--min-rate", "1e6", "--code", "opt").with_status(0);
    xdpfit!("rate", refused, "--min-rate", "fast").fails(2, "14.88M");
    xdpfit!("rate", scratch.file("bad.bpf", "exit")).fails(1, "E0003");
}

#[test]
fn the_plots_show_each_code_and_keep_names_as_text() {
    let scratch = Scratch::new();
    let file = scratch.file("<img>.o", fs::read(object("port80_count.v3")).unwrap());
    for format in ["svg", "html"] {
        let page = xdpfit!("rate", file, "--format", format).with_status(0).stdout;
        assert!(
            ["<svg", "driver after opt", "25 GbE", "&lt;img&gt;"].iter().all(|part| page.contains(part)),
            "{page}"
        );
        assert!(!page.contains("<img"));
    }
    let text = xdpfit!("rate", file).stdout;
    assert!(["ceiling", "measured", "assumed"].iter().all(|word| text.contains(word)), "{text}");
}
