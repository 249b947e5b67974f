//! Ported objects under `run` and `load`, in the terms of their originals.

use std::time::{Duration, Instant};

use xdpfit::ported::{Store, view_of};
use xdpfit_loader::{Interface, Lab};
use xdpfit_testkit::{nfp_ref, root, skip};

use super::bed::{Bed, FRIEND, OPEN_PORT, PATIENCE, STRANGER};
use crate::support::{BINARY, Scratch};

const PORTS: &str = "$ROOT/tests/corpus/ports";

/// Remembers when each UDP port below 256 was last used, and sends that time as a record.
const LAST_SEEN: &str = "
    .map seen lru_hash key=4 value=8 entries=4
    .map times ringbuf key=0 value=0 entries=4096
        r2 = *(u32 *)(r1 + 0)
        r3 = *(u32 *)(r1 + 4)
        r4 = r2
        r4 += 42
        if r4 > r3 goto done
        r3 = *(u8 *)(r2 + 23)
        if r3 != 17 goto done
        r3 = *(u8 *)(r2 + 36)
        if r3 != 0 goto done
        r2 = *(u8 *)(r2 + 37)
        *(u32 *)(r10 - 4) = r2
        call bpf_ktime_get_ns
        *(u64 *)(r10 - 16) = r0
        r1 = map[seen]
        r2 = r10
        r2 += -4
        r3 = r10
        r3 += -16
        r4 = 0
        call bpf_map_update_elem
        r1 = map[times]
        r2 = r10
        r2 += -16
        r3 = 8
        r4 = 0
        call bpf_ringbuf_output
    done:
        w0 = 2
        exit";

/// The key in `acl4` of a prefix of a client's address.
fn prefix(host: u8, length: u8) -> Vec<u8> {
    let std::net::IpAddr::V4(address) = Lab::ipv4(host) else { unreachable!() };
    [[length, 0, 0, 0], address.octets()].concat()
}

fn with_maps<T: Send>(bed: &Bed, work: impl FnOnce(&mut dyn Store) -> T + Send) -> T {
    let open_and_work =
        || work(&mut view_of(&Interface::find("server0").unwrap().attachments().unwrap()[0]).unwrap());
    bed.lab.server.enter(open_and_work).unwrap()
}

#[test]
fn run_takes_and_prints_the_original_entries() {
    let folder = Scratch::new();
    let run = |object: &str| {
        let inputs = format!("--pcap {PORTS}/edge_acl.pcap --maps {PORTS}/edge_acl.maps.json");
        let report =
            folder.xdpfit(&format!("run {object} {inputs} --engine bpf --format json")).with_status(0).json();
        (report["packets"].clone(), report["maps"].clone())
    };
    let expected = run(&format!("{PORTS}/edge_acl.o"));
    folder.xdpfit(&format!("opt --port --approximate {PORTS}/edge_acl.o -o once.o")).succeeds();
    folder.xdpfit("opt --port --approximate once.o -o twice.o").succeeds();
    assert_eq!([run("once.o"), run("twice.o")], [expected.clone(), expected]);
}

#[test]
fn run_evicts_by_itself() {
    let folder = Scratch::new();
    folder.file("seen.bpf", LAST_SEEN);
    folder.xdpfit("opt --port --approximate seen.bpf -o card.bpf").succeeds();
    let packets: String =
        (1..=200).map(|port| format!(" --send 'udp 192.0.2.1:1 > 192.0.2.2:{port}'")).collect();
    let report = folder.xdpfit(&format!("run card.bpf --format json {packets}")).with_status(0).json();
    let keys = Vec::from_iter(report["maps"]["seen"].as_array().unwrap().iter().map(|entry| &entry["key"]));
    assert_eq!(keys, ["c5000000", "c6000000", "c7000000", "c8000000"]);
}

#[test]
fn a_loaded_trie_is_filled_changed_and_kept_in_the_original_terms() {
    let Some(bed) = Bed::new() else { return };
    let (deny, allow) = ([1, 0, 1, 0], [2, 0, 0, 0]);
    let entries = |key: Vec<u8>, value| {
        serde_json::json!({ "acl4": [{ "key": hex::encode(key), "value": hex::encode(value) }] }).to_string()
    };
    bed.folder.file("deny.json", entries(prefix(STRANGER, 32), deny));
    bed.xdpfit(&format!("load {PORTS}/edge_acl.o --port --approximate --maps deny.json")).succeeds();
    assert!(bed.blocks_stranger());

    // The counter's key has the index of the interface.
    let index = bed.lab.server.enter(|| Interface::find("server0").unwrap().index()).unwrap();
    let hits = with_maps(&bed, |maps| {
        maps.lookup("rule_hits", &[index.to_le_bytes(), [1, 0, 0, 0]].concat()).unwrap()
    });
    assert_eq!(hits.unwrap()[..8], 1u64.to_le_bytes());

    bed.folder.file("allow.json", entries(prefix(FRIEND, 32), allow));
    bed.xdpfit(&format!("load {PORTS}/edge_acl.o --port --approximate --keep-maps --maps allow.json"))
        .succeeds();
    assert!(bed.blocks_stranger());
    with_maps(&bed, |maps| maps.delete("acl4", &prefix(STRANGER, 32)).unwrap());
    assert!(bed.delivers(Lab::ipv4, STRANGER, OPEN_PORT, b"hello"));
    with_maps(&bed, |maps| maps.update("acl4", &prefix(STRANGER, 9), &deny).unwrap());
    assert!(bed.blocks_stranger());
}

#[test]
fn serving_ticks_evicts_and_prints_records() {
    let Some(bed) = Bed::new() else { return };
    bed.folder.file("seen.bpf", LAST_SEEN);
    bed.xdpfit("load seen.bpf --port --approximate")
        .says(1, &["clock would stand still", "`seen` would fill up", "--serve"]);
    assert!(bed.program().is_null());

    let server = bed.start("load seen.bpf --port --approximate --serve --log");
    server.expect("serving it");
    let time_of_packet = |port| {
        assert!(bed.delivers(Lab::ipv4, FRIEND, port, b"hello"));
        let line = server.expect("times ");
        u64::from_le_bytes(hex::decode(&line["times ".len()..]).unwrap().try_into().unwrap())
    };
    let (started, first) = (Instant::now(), time_of_packet(1));
    assert!(first > 0 && first <= xdpfit_loader::clocks()[0]);
    while time_of_packet(2) == first {
        assert!(started.elapsed() < PATIENCE);
    }
    (3..=8).for_each(|port| _ = time_of_packet(port));
    while with_maps(&bed, |maps| maps.keys("seen").unwrap().len()) > 4 {
        assert!(started.elapsed() < PATIENCE);
        std::thread::sleep(Duration::from_millis(10));
    }
    bed.xdpfit("unload").succeeds();
    server.expect("no longer attached");
}

#[test]
fn the_card_takes_a_ported_trie_and_a_served_clock() {
    if skip::without_nfp_ref() {
        return;
    }
    let (folder, ports) = (Scratch::new(), root().join("tests/corpus/ports"));
    for name in ["edge_acl", "scan_ban"] {
        folder.xdpfit(&format!("opt --port --approximate {PORTS}/{name}.o -o {name}.o")).succeeds();
    }
    let run = nfp_ref::shell(&format!(
        "set -ex; cd '{}'; x() {{ '{BINARY}' \"$@\" --iface nfp0 --mode offload; }}
        x load edge_acl.o --maps '{1}/edge_acl.maps.json'
        bpftool map dump name acl4_prefixes | grep 'Found 8 elements'
        x load scan_ban.o --maps '{1}/scan_ban.maps.json' --serve --log --tick 100ms >/run/log 2>&1 &
        timeout 120 sh -c 'until grep -q serving /run/log; do sleep 0.2; done' || cat /run/log
        first=$(bpftool map dump name xdpfit_host)
        for _ in $(seq 300); do [ \"$(bpftool map dump name xdpfit_host)\" = \"$first\" ] || echo it ticks; done | grep -m1 'it ticks'
        kill $!",
        folder.folder().display(),
        ports.display()
    ));
    assert!(
        run.status.success(),
        "{}{}",
        String::from_utf8_lossy(&run.stdout),
        String::from_utf8_lossy(&run.stderr)
    );
}
