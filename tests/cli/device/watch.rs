use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;

use super::bed::{Bed, LONG_LIST, RULES, address_list};

fn blocking(addresses: &[&str]) -> String {
    format!("[block]\naddresses = {addresses:?}\n")
}

#[test]
fn it_follows_every_way_of_saving_and_keeps_the_last_good_rules() {
    let Some(bed) = Bed::with_filter("") else { return };
    let (folder, watch) = (&bed.folder, bed.start("apply rules.toml --watch"));
    watch.expect("after 0 updates");

    folder.save_by_rename("blocklist.txt", "198.51.100.1\n");
    watch.expect("after 2 updates; blocking 3 addresses");
    folder.file("rules.toml", RULES.replace("192.0.2.7", "192.0.2.8"));
    watch.expect("after 2 updates; blocking 3 addresses");
    assert!(!bed.blocks_stranger());

    folder.file("elsewhere.toml", blocking(&["192.0.2.7"]));
    symlink("elsewhere.toml", folder.path("link")).unwrap();
    fs::rename(folder.path("link"), folder.path("rules.toml")).unwrap();
    watch.expect("blocking 1 address,");
    folder.file("elsewhere.toml", blocking(&["192.0.2.7", "bad"]));
    assert!(watch.expect("rules.toml:2:").ends_with("keeping the last good rules"));
    fs::remove_file(folder.path("rules.toml")).unwrap();
    watch.expect("cannot read rules.toml");
    assert!(std::process::Command::new("mkfifo").arg(folder.path("rules.toml")).status().unwrap().success());
    watch.expect("only a regular file can be watched");
    assert!(bed.blocks_stranger());

    folder.save_by_rename("rules.toml", &blocking(&[]));
    watch.expect("blocking 0 addresses");
    assert_eq!(watch.interrupt(), Some(0));
    assert!(!bed.blocks_stranger() && bed.program()["name"] == "filter");
}

#[test]
fn a_file_that_is_still_being_written_is_not_read() {
    let Some(bed) = Bed::with_filter("") else { return };
    let watch = bed.start("apply rules.toml --watch");
    watch.expect("up to date");
    let mut emptied = File::create(bed.folder.path("rules.toml")).unwrap();
    assert!((0..15).all(|_| bed.blocks_stranger()));
    emptied.write_all(RULES.replace("tcp/23", "tcp/22").as_bytes()).unwrap();
    drop(emptied);
    assert!(watch.expect("up to date").contains("after 2 updates"));
}

#[test]
fn the_last_of_many_quick_changes_wins() {
    let Some(bed) = Bed::with_filter("") else { return };
    let watch = bed.start("apply rules.toml --watch");
    watch.expect("up to date");
    for version in 0..30 {
        bed.folder.save_by_rename("blocklist.txt", &address_list(version * 10_000, 20_000 + version));
        assert!(bed.blocks_stranger());
    }
    watch.expect("blocking 20031 addresses");
    assert!(bed.xdpfit("apply rules.toml --dry-run").succeeds().contains("0 to add, 0 to remove"));
}

#[test]
fn an_interface_that_is_deleted_in_mid_update_gets_everything_back() {
    let Some(bed) = Bed::with_filter("filter.v2 --mode generic") else { return };
    let watch = bed.stop_in_mid_update("apply rules.toml --watch");
    // Even an update that is stuck keeps nobody from the counters.
    assert_eq!(bed.counter("drop"), 0);
    bed.shell("ip link delete server0").succeeds();
    watch.signal("CONT");
    watch.expect("the interface server0 was removed; waiting for it");

    bed.lab.connect().unwrap();
    watch.expect("loaded the filter in generic mode");
    watch.expect(&format!("blocking {} addresses", LONG_LIST + 2));
    assert!(bed.blocks_stranger() && bed.program()["source"] == "filter.v2");
    assert!(bed.xdpfit("apply rules.toml --dry-run").succeeds().contains("0 to add, 0 to remove"));
}

#[test]
fn another_program_is_left_alone() {
    let Some(bed) = Bed::new() else { return };
    bed.folder.file("rules.toml", blocking(&["192.0.2.7"]));
    bed.xdpfit("load checksum_loop").succeeds();
    let watch = bed.start("apply rules.toml --watch");
    watch.expect("`checksum_loop` runs there");
    bed.xdpfit("unload").succeeds();
    watch.expect("blocking 1 address,");
    assert!(bed.blocks_stranger());
}
