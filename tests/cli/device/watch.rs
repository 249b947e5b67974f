use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;

use super::bed::{Bed, RULES, address_list};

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
    for version in 20..30 {
        bed.folder.save_by_rename("blocklist.txt", &address_list(version * 10_000, 20_000 + version));
        assert!(bed.blocks_stranger());
    }
    watch.expect("blocking 20031 addresses");
    assert!(bed.xdpfit("apply rules.toml --dry-run").succeeds().contains("0 to add, 0 to remove"));
}

#[test]
fn a_list_that_was_begun_before_it_was_watched_is_not_read() {
    let Some(bed) = Bed::with_filter("") else { return };
    let begin = |name| {
        let mut list = File::create(bed.folder.path(name)).unwrap();
        list.write_all(b"198.51.100.1\n").unwrap();
        list
    };
    let finish = |mut list: File| list.write_all(b"198.51.100.2\n2001:db8:bad::1\n").unwrap();
    let list = begin("blocklist.txt");
    let watch = bed.start("apply rules.toml --watch");
    watch.expect("waiting for the writer of blocklist.txt");
    finish(list);
    assert!(watch.expect("up to date").contains("after 0 updates"));

    let list = begin("new.txt");
    bed.folder.save_by_rename("rules.toml", &RULES.replace("blocklist.txt", "new.txt"));
    watch.expect("waiting for the writer of new.txt");
    finish(list);
    assert!(watch.expect("up to date").contains("after 0 updates"));
}

#[test]
fn a_list_that_becomes_blank_lifts_nothing() {
    let Some(bed) = Bed::with_filter("") else { return };
    let (before, watch) = (bed.listing(), bed.start("apply rules.toml --watch"));
    watch.expect("up to date");
    bed.folder.save_by_rename("blocklist.txt", "\n");
    assert!(watch.expect("blocklist.txt is blank").ends_with("keeping the last good rules"));
    assert_eq!(bed.listing(), before);
    drop(watch);
    bed.xdpfit("apply rules.toml --watch").says(2, &["blocklist.txt is blank", "--allow-empty"]);
    bed.start("apply rules.toml --watch --allow-empty").expect("after 3 updates");
}

#[test]
fn an_interface_that_is_deleted_gets_everything_back() {
    let Some(bed) = Bed::with_filter("filter.v2 --mode generic") else { return };
    let (before, watch) = (bed.listing(), bed.start("apply rules.toml --watch"));
    watch.expect("up to date");
    bed.shell("ip link delete server0").succeeds();
    watch.expect("the interface server0 was removed; waiting for it");

    bed.lab.connect().unwrap();
    watch.expect("loaded the filter in generic mode");
    assert!(bed.blocks_stranger() && bed.program()["source"] == "filter.v2");
    assert_eq!(bed.listing(), before);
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
