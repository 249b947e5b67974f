//! `xdpfit map`, on a program that is attached.

use serde_json::json;

use super::bed::Bed;

const OBJECT: &str = "$ROOT/bpf/tests/fixtures/fields.o";

fn bed_with(load: &str) -> Option<Bed> {
    let bed = Bed::new()?;
    bed.shell(load).succeeds();
    Some(bed)
}

fn check_changes(bed: &Bed) {
    bed.xdpfit("map set routes 10.0.0.0/8 1").succeeds();
    bed.xdpfit("map set routes 10.1.0.0/16 2").succeeds();
    assert_eq!(
        bed.xdpfit("map show routes").succeeds(),
        "map routes\n 10.0.0.0/8  ->  1\n 10.1.0.0/16  ->  2\n"
    );
    assert!(bed.xdpfit("map show routes 10.1.2.3").succeeds().ends_with("->  2\n"));
    bed.xdpfit("map delete routes 10.1.2.0/24").says(1, &["no entry for 10.1.2.0/24"]);
    bed.xdpfit("map delete routes 10.1.0.0/16").succeeds();
    let entry =
        json!({"key": "080000000a000000", "value": "01000000", "fields": {"key": "10.0.0.0/8", "value": 1}});
    assert_eq!(
        bed.xdpfit("map show routes --format json").with_status(0).json(),
        json!({"maps": {"routes": [entry]}})
    );

    bed.xdpfit("map set policies saddr=192.0.2.1,port=443 action=reject weight=-2").succeeds();
    let shown = bed.xdpfit("map set policies saddr=192.0.2.1,port=443 counts.1=9").succeeds();
    assert!(
        ["saddr=192.0.2.1", "action=REJECT", "weight=-2", "counts=[0 9]"].iter().all(|it| shown.contains(it)),
        "{shown}"
    );
}

#[test]
fn entries_are_set_shown_and_deleted_by_their_fields() {
    let Some(bed) = bed_with(&format!("$XDPFIT load {OBJECT} --iface server0")) else { return };
    check_changes(&bed);
    let list = bed.xdpfit("map list").succeeds();
    assert!(list.contains("saddr=IPv4 daddr=IPv6 port=be16 protocol=u8"), "{list}");
    assert!(bed.xdpfit("map show .data").succeeds().contains("daddr=2001:db8::1"));

    bed.xdpfit("map set totals_of_each_processor 1 5").succeeds();
    let shown = bed.xdpfit("map show totals_of_each_processor --format json").with_status(0).json();
    let entry = &shown["maps"]["totals_of_each_processor"][0];
    assert_eq!(entry["fields"]["value"], 5 * entry["cpus"].as_array().map_or(1, Vec::len));

    bed.xdpfit("map show rutes").says(2, &["no map `rutes`", "`routes`"]);
    bed.xdpfit("map set policies prot=6 weight=1").says(2, &["no field `prot`", "`protocol`"]);
    bed.xdpfit("map set totals_of_each_processor 4 1").says(2, &["past its end"]);
    bed.xdpfit("map delete totals_of_each_processor 1").says(2, &["is an array"]);
    bed.xdpfit("unload").succeeds();
    bed.xdpfit("map list").says(2, &["no XDP program"]);
}

#[test]
fn the_fields_of_another_loaders_program_come_from_the_kernel() {
    let Some(bed) = bed_with(&format!("ip link set dev server0 xdpgeneric obj {OBJECT} sec xdp")) else {
        return;
    };
    check_changes(&bed);
    bed.xdpfit("map show totals_of_each_processor").succeeds();
}

#[test]
fn a_ported_program_keeps_its_original_maps() {
    let port = format!("$XDPFIT opt {OBJECT} --port -o ported.o && $XDPFIT load ported.o --iface server0");
    let Some(bed) = bed_with(&port) else { return };
    check_changes(&bed);
    assert!(bed.xdpfit("map list").succeeds().contains("lpm_trie"));
}
