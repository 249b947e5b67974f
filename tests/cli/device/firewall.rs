//! Rules of version 2 on real traffic: their counters, and changes that no packet may see half of.

use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use xdpfit_bpf::Object;
use xdpfit_loader::filter::{Filter, Queue, Rule, Rules};
use xdpfit_loader::{Interface, Lab, LoadRequest};
use xdpfit_testkit::{root, skip};

use super::bed::{Bed, FRIEND, OPEN_PORT, STRANGER, address_list};

const RULES: &str = include_str!("fixtures/rules-v2.toml");

fn bed_with_rules() -> Option<Bed> {
    let bed = Bed::new()?;
    bed.folder.file("rules.toml", RULES);
    bed.folder.file("blocklist.txt", include_str!("fixtures/blocklist.txt"));
    bed.xdpfit("load --rules rules.toml").succeeds();
    Some(bed)
}

#[test]
fn each_rule_counts_and_keeps_its_count_wherever_it_moves() {
    let Some(bed) = bed_with_rules() else { return };
    assert!(
        bed.delivers(Lab::ipv4, FRIEND, 8080, b"hello") && !bed.delivers(Lab::ipv4, STRANGER, 8080, b"hello")
    );
    assert!(!bed.delivers(Lab::ipv4, FRIEND, 8081, b"hello") && !bed.delivers(Lab::ipv6, STRANGER, 1, b""));
    let counts = || [bed.rule_count("office"), bed.rule_count("closed")];
    assert_eq!(counts(), [[1, 47], [2, 94]]);
    assert_eq!(["drop", "drop_rule", "drop_address"].map(|name| bed.counter(name)), [3, 2, 1]);
    let line = r#"xdpfit_rule_bytes_total{interface="server0",rule="closed",action="drop"} 94"#;
    assert!(bed.xdpfit("stats --format prometheus").succeeds().contains(line));

    // So many rules need a larger map of counters.
    for added in [1, 100] {
        let rules = (0..added)
            .map(|port| format!("[[rule]]\naction = 'drop'\nprotocol = 'udp'\nports = {}\n", 9000 + port));
        bed.folder
            .file("rules.toml", RULES.replacen("[[rule]]", &(String::from_iter(rules) + "[[rule]]"), 1));
        bed.xdpfit("apply rules.toml").succeeds();
        assert_eq!(counts(), [[1, 47], [2, 94]]);
    }
    // A rule that comes back starts again, though it may get the same counter. The totals forget nothing.
    for rules in ["default = 'pass'", RULES] {
        bed.folder.file("rules.toml", rules);
        bed.xdpfit("apply rules.toml").succeeds();
    }
    assert_eq!((counts(), bed.counter("drop_rule")), ([[0, 0]; 2], 2));
}

#[test]
fn the_listing_is_a_file_with_the_same_rules() {
    let Some(bed) = bed_with_rules() else { return };
    let listing = bed.listing();
    assert!(listing.contains("name = \"office\"") && listing.contains("\"2001:db8:bad::1\""), "{listing}");
    bed.folder.file("listed.toml", &listing);
    let report = bed.xdpfit("apply listed.toml --format json").json();
    assert_eq!(["added", "removed", "entries_sent"].map(|field| &report[field]), [0, 0, 0]);
    assert_eq!(bed.xdpfit("apply --list --format json").json()["rules"][3]["name"], "rule-4");
    bed.xdpfit("load filter.v2 --mode generic").succeeds();
    assert_eq!(bed.listing(), listing);
}

#[test]
fn a_table_that_has_room_for_one_side_of_the_new_rules_but_not_for_both_is_replaced() {
    let Some(bed) = Bed::new() else { return };
    let rule = |fields: &str| format!("[[rule]]\naction = 'drop'\n{fields}\n");
    bed.folder.file("old.toml", format!("version = 2\n{}", rule("protocol = 'icmp'")));
    let new = [rule("tos = 4"), rule("tcp_flags = 'syn'\nports = 80")].concat();
    bed.folder.file("new.toml", format!("version = 2\n{new}"));
    bed.xdpfit("load --rules old.toml").succeeds();
    bed.xdpfit("apply new.toml").succeeds();
    assert_eq!(bed.xdpfit("apply new.toml --format json").json()["entries_sent"], 0);
}

#[test]
fn one_more_prefix_sends_only_its_own_entries() {
    let Some(bed) = Bed::new() else { return };
    let mut random = fastrand::Rng::with_seed(2);
    let prefix =
        |_| format!("{}/{}\n", std::net::Ipv4Addr::from(random.u32(..128 << 24)), random.u32(18..=32));
    let list = String::from_iter((0..20_000).map(prefix));
    bed.folder.file("rules.toml", "[block]\naddress_files = ['list']");
    bed.folder.file("list", &list);
    bed.xdpfit("load --rules rules.toml").succeeds();
    assert!(!bed.blocks_stranger());
    bed.folder.file("list", list + "192.0.2.7");
    let report = bed.xdpfit("apply rules.toml --format json").json();
    // The address and its marker, on each side.
    assert_eq!((&report["entries_sent"], &report["new_program"]), (&4.into(), &false.into()));
    assert!(bed.blocks_stranger());
}

#[test]
fn a_rule_that_never_decides_or_halves_the_rate_gets_a_warning() {
    let Some(bed) = Bed::new() else { return };
    bed.xdpfit("load").succeeds();
    let port = "[[rule]]\naction = 'drop'\nports = 23\n";
    bed.folder.file("rules.toml", port.repeat(2));
    let warnings = bed.xdpfit("apply rules.toml").with_status(0).stderr;
    assert_eq!(
        warnings,
        "warning: rules.toml:4: rule `rule-2` never decides: it is hidden completely by `rule-1`\n"
    );
    bed.folder.file("rules.toml", "[block]\nsignature = 'evil'");
    bed.xdpfit("apply rules.toml").says(0, &["worst-case rate by more than half"]);
}

/// Each version lets one host reach one port. A packet that took its source from one version and its port from the
/// other would get through, and so would one that met no rules at all.
fn exclusive_rules(version: usize) -> String {
    let (host, port) = [(FRIEND, 7001), (STRANGER, 7002)][version % 2];
    // Every other pair of versions uses one more field, which takes another program.
    let ttl = if version & 2 == 0 { "" } else { "ttl = '1-255'" };
    let filler = address_list(3000 * version as u32, 3000).replace('\n', "', '");
    format!(
        "[[rule]]\naction = 'pass'\nsource = ['{filler}{}']\nports = {port}\n{ttl}
         [[rule]]\nname = 'closed'\naction = 'drop'\nports = '7001-7002'",
        Lab::ipv4(host)
    )
}

#[test]
fn no_packet_meets_a_mixture_even_if_apply_is_killed() {
    let Some(bed) = Bed::new() else { return };
    let listings = Vec::from_iter((0..4).map(|version| {
        bed.folder.file(&format!("{version}.toml"), exclusive_rules(version));
        bed.xdpfit(&format!("load --rules {version}.toml")).succeeds();
        bed.listing()
    }));
    let server = Lab::ipv4(Lab::SERVER_HOST);
    let bind = |namespace: &xdpfit_loader::Namespace, address| {
        namespace.enter(|| UdpSocket::bind(address)).unwrap().unwrap()
    };
    let senders = [FRIEND, STRANGER].map(|host| bind(&bed.lab.client, (Lab::ipv4(host), 0)));
    let receivers = [7002, 7001].map(|port| bind(&bed.lab.server, (server, port)));
    assert!(bed.delivers(Lab::ipv4, STRANGER, OPEN_PORT, b"hello"));

    let is_done = AtomicBool::new(false);
    let sent = thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            let send = |_: &u64| {
                senders
                    .iter()
                    .zip([7002, 7001])
                    .all(|(sender, port)| sender.send_to(b"x", (server, port)).is_ok())
            };
            2 * (0..).take_while(|round| !is_done.load(Ordering::Relaxed) && send(round)).count() as u64
        });
        let changes = scope.spawn(|| {
            let (mut random, start) = (fastrand::Rng::with_seed(4), Instant::now());
            bed.xdpfit("apply 0.toml").succeeds();
            let (duration, mut in_force) = (start.elapsed(), 0);
            for _ in 0..12 {
                let wanted = (in_force + random.usize(1..4)) % 4;
                let apply = bed.start(&format!("apply {wanted}.toml"));
                thread::sleep(duration.mul_f64(0.3 + random.f64()));
                drop(apply);
                let found = listings.iter().position(|listing| *listing == bed.listing()).unwrap();
                assert!([in_force, wanted].contains(&found));
                in_force = found;
            }
            // Several at once wait for each other, and leave nothing to be sent.
            bed.shell("for version in 1 2 3; do $XDPFIT apply $version.toml --iface server0 & done; wait")
                .succeeds();
            let last = listings.iter().position(|listing| *listing == bed.listing()).unwrap();
            assert_eq!(bed.xdpfit(&format!("apply {last}.toml --format json")).json()["entries_sent"], 0);
        });
        let outcome = changes.join();
        is_done.store(true, Ordering::Relaxed);
        outcome.map(|()| traffic.join().unwrap()).unwrap()
    });
    for receiver in receivers {
        receiver.set_read_timeout(Some(Duration::from_millis(20))).unwrap();
        assert!(receiver.recv(&mut [0; 8]).is_err());
    }
    assert!(sent > 1000 && bed.rule_count("closed")[0] == sent);
}

#[test]
fn the_released_filter_hands_on_its_rules_and_counts() {
    let Some(bed) = Bed::new() else { return };
    let object = Object::parse(include_bytes!("fixtures/filter-0.1.o")).unwrap();
    let filter = || Filter::open(&Interface::find("server0")?);
    let block = |old: &[&str], new: &[&str]| {
        let [old, new] = [old, new].map(|addresses| {
            let mut rules = Rules::default();
            addresses.iter().for_each(|address| rules.insert(Rule::address(address).unwrap()).unwrap());
            rules
        });
        let mut queue = Queue::between(&old, &new);
        bed.lab.server.enter(|| while filter().unwrap().send(&mut queue).unwrap() > 0 {}).unwrap();
        assert_eq!(bed.lab.server.enter(|| filter()?.rules()).unwrap().unwrap(), new);
    };
    let load = || {
        xdpfit_loader::load(&Interface::find("server0")?, &LoadRequest::new(&object.programs[0], "filter.v3"))
    };
    bed.lab.server.enter(load).unwrap().unwrap();
    block(&[], &["192.0.2.7"]);
    assert!(bed.blocks_stranger() && bed.listing().contains("192.0.2.7"));
    let since = bed.program()["since"].clone();

    bed.folder.file("rules.toml", "[block]\naddresses = ['192.0.2.7', '192.0.2.8']");
    assert!(bed.xdpfit("apply rules.toml").succeeds().contains("1 added, 0 removed"));
    block(&["192.0.2.7", "192.0.2.8"], &["192.0.2.7"]);
    assert!(bed.blocks_stranger());
    bed.lab.server.enter(load).unwrap().unwrap();
    assert!(bed.blocks_stranger());
    assert_eq!((bed.counter("drop_address"), &bed.program()["since"]), (3, &since));

    bed.folder.file("rules.toml", "[block]\naddresses = ['192.0.2.4/30']");
    bed.xdpfit("apply rules.toml").succeeds();
    bed.xdpfit("load $ROOT/tests/cli/device/fixtures/filter-0.1.o").says(2, &["only single addresses"]);
    assert!(bed.blocks_stranger());
}

#[test]
fn systemd_accepts_the_unit() {
    if skip::without_tool("systemd-analyze") {
        return;
    }
    let folder = crate::support::Scratch::new();
    let unit = std::fs::read_to_string(root().join("systemd/xdpfit@.service")).unwrap();
    folder.file("xdpfit@eth0.service", unit.replace("=xdpfit ", &format!("={} ", crate::support::BINARY)));
    let verify =
        crate::support::Finished::of(&mut folder.command("systemd-analyze verify ./xdpfit@eth0.service"));
    assert!(verify.status == 0 && !verify.stderr.contains("xdpfit@eth0"), "{verify:#?}");
}
