//! Packet tests: `--send`, `--expect` and `--bless`.

use serde_json::{Value, json};
use xdpfit_testkit::{corpus, read, root};

use super::run_entry;
use crate::support::{Scratch, xdpfit};

const WEB: &str = "tcp 192.0.2.1:4000 > 192.0.2.2:80";
const DNS: &str = "udp 192.0.2.1:4000 > 192.0.2.2:53";

fn fixture() -> Value {
    serde_json::from_slice(&read(&root().join("tests/cli/run/fixtures/packet-test-v1.json"))).unwrap()
}

#[test]
fn what_one_engine_blesses_passes_on_the_other() {
    let scratch = Scratch::new();
    for entry in ["nat44.v3", "l4lb_ipip.v2", "flow_table.v3"].map(corpus::get) {
        let test = scratch.path(&entry.label()).display().to_string();
        run_entry(&entry, &["--expect", &test, "--bless", "--engine=bpf"]).fails(0, "written, with");
        let blessed = read(test.as_ref());
        run_entry(&entry, &["--expect", &test]).fails(0, "passed, with");
        run_entry(&entry, &["--expect", &test, "--bless"]);
        assert_eq!(read(test.as_ref()), blessed);
    }
}

#[test]
fn each_kind_of_difference_is_shown_and_then_blessed() {
    let (scratch, object) = (Scratch::new(), corpus::get("port80_count.v3").object_path());
    let map = fixture()["maps"].as_object().unwrap().keys().next().unwrap().clone();
    xdpfit!("run", object, "--expect", scratch.file("test.json", fixture().to_string())).with_status(0);
    for (pointer, value, message) in [
        ("/packets/0/verdict", json!("drop"), "packet 1 (web): verdict: expected XDP_DROP, found XDP_PASS"),
        ("/packets/1/data", json!(format!("{DNS} ttl=9")), "packet 2: ipv4.ttl: expected 9, found 64"),
        (&format!("/maps/{map}/0/value"), json!("0700000000000000"), "key 0: value: expected 7, found 1"),
        (&format!("/maps/{map}"), json!([]), "key 0: value: expected 0, found 1"),
    ] {
        let mut document = fixture();
        *document.pointer_mut(pointer).unwrap() = value;
        let test = scratch.file("test.json", document.to_string());
        let report = xdpfit!("run", object, "--expect", test, "--format=json").fails(1, message).json();
        assert_ne!(report["differences"], json!([]));
        xdpfit!("run", object, "--expect", test, "--bless").with_status(0);
        xdpfit!("run", object, "--expect", test).with_status(0);
    }
}

#[test]
fn packets_are_added_to_a_test_and_counted() {
    let scratch = Scratch::new();
    let test = scratch.path("test.json");
    xdpfit!("run", "filter", "--send", WEB, "--expect", test).fails(2, "write it with --bless");
    xdpfit!("run", "filter", "--send", WEB, "--expect", test, "--bless").with_status(0);
    xdpfit!("run", "filter", "--send", WEB, "--expect", test).with_status(0);
    xdpfit!("run", "filter", "--send", DNS, "--expect", test).fails(2, "has its own packets");
    xdpfit!("run", "filter", "--send", DNS, "--expect", test, "--bless").fails(0, "with 2 packets");

    let short = scratch.file("short.json", r#"{"version": 1, "packets": [{"verdict": "XDP_PASS"}]}"#);
    xdpfit!("run", "filter", "--send", WEB, "--send", DNS, "--expect", short)
        .fails(1, "packets: expected 1, found 2");
}

#[test]
fn a_test_that_could_not_fail_is_refused() {
    let scratch = Scratch::new();
    let with_case = |case: Value| json!({"version": 1, "packets": [case]});
    for (document, message) in [
        (with_case(json!({"send": WEB})), "packet 1: it has no `verdict`"),
        (with_case(json!({"send": WEB, "verdict": "pass", "dta": "00"})), "unknown field `dta`"),
        (with_case(json!({"send": WEB, "verdict": "accept"})), "`accept` is not a verdict"),
        (with_case(json!({"send": "udp", "verdict": "pass"})), "packet 1: expected a packet such as"),
        (json!({"version": 1, "packets": []}), "sends no packets"),
        (json!({"version": 2}), "version 2"),
    ] {
        let test = scratch.file("test.json", document.to_string());
        xdpfit!("run", "filter", "--expect", test).fails(2, message).fails(2, "test.json");
    }
}

#[test]
fn blessing_spares_a_file_of_another_kind() {
    let scratch = Scratch::new();
    let baseline = r#"{"version": 1, "programs": []}"#;
    let file = scratch.file("sizes.json", baseline);
    xdpfit!("run", "filter", "--send", WEB, "--expect", file, "--bless").fails(2, "not a packet test");
    assert_eq!(read(&file), baseline.as_bytes());
}

#[test]
fn any_protocol_can_follow_an_ipv6_header() {
    for protocol in 0..=255 {
        let frame = xdpfit::packet::build(&format!("ip ::1 > ::2 proto={protocol}")).unwrap();
        assert_eq!((frame.len(), frame[20]), (54, protocol));
    }
}
