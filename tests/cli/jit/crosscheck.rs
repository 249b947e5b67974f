//! The first-run check, with a veth pair for the cable and the kernel for the card.

use std::process::Command;

use xdpfit_loader::Namespace;
use xdpfit_testkit::{corpus, skip};

use crate::support::{BINARY, Finished};

/// Loads one corpus program, and checks it against another's image on that one's capture.
fn crosscheck(loaded: &str, expected: &str) -> Finished {
    let script = r#"
        for scope in all default; do echo 1 >/proc/sys/net/ipv6/conf/$scope/disable_ipv6 || true; done
        ip link add card0 up type veth peer name peer0
        ip link set peer0 up
        "$0" load "$1" --iface card0 --mode generic ${4:+--maps "$4"} >/dev/null
        exec "$0" crosscheck "$2" --pcap "$3" --iface card0 --from peer0 --wait 20ms --format json
    "#;
    let [loaded, expected] = [loaded, expected].map(corpus::get);
    let mut command = Command::new("sh");
    command.args(["-ec", script, BINARY]).args([
        loaded.object_path(),
        expected.object_path(),
        expected.pcap_path(),
    ]);
    command.args(loaded.maps_path());
    Namespace::new().unwrap().enter(|| Finished::of(&mut command)).unwrap()
}

#[test]
fn a_device_that_does_what_the_simulator_does_passes() {
    if skip::without_root() || skip::without_tool("ip") {
        return;
    }
    // Between them they pass, drop, send back, count, shorten packets and add VLAN tags.
    for label in ["icmp_echo.v3", "port80_count.v3", "vxlan_decap.v3", "acl_5tuple.v3"] {
        let report = crosscheck(label, label).with_status(0).json();
        assert_eq!(report["packets"], corpus::get(label).case().packets.len(), "{label}");
    }
}

#[test]
fn one_that_does_something_else_fails() {
    if skip::without_root() || skip::without_tool("ip") {
        return;
    }
    let report = crosscheck("port80_count.v3", "pcp_to_dscp.v3").with_status(1).json();
    let differences = report["differences"].as_array().unwrap();
    assert_eq!(differences[0]["device"], "passed with 0x20 in byte 19", "{report}");
    assert_eq!(differences[0]["simulator"], "passed with 0x00 in byte 19", "{report}");
    assert!(differences.iter().any(|difference| difference["simulator"] == "dropped"), "{report}");

    let other_maps = crosscheck("port80_count.v3", "icmp_echo.v3").with_status(2);
    assert!(other_maps.stderr.contains("has no map `local_addrs`"), "{}", other_maps.stderr);
}
