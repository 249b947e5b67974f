use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use xdpfit_loader::Lab;
use xdpfit_testkit::{corpus, skip};

use super::bed::{Bed, FRIEND, OPEN_PORT, PATIENCE, STRANGER};
use crate::support::Scratch;

const OBJECTS: &str = "$ROOT/tests/corpus/objects";
const UNSAFE_READ: &str = "r1 = *(u32 *)(r1 + 0)\n r0 = *(u8 *)(r1 + 0)\n exit";

#[test]
fn real_packets_are_filtered_in_both_modes_and_both_builds() {
    for (build, mode) in [("v2", "native"), ("v2", "generic"), ("v3", "native"), ("v3", "generic")] {
        let Some(bed) = Bed::with_filter(&format!("filter.{build} --mode {mode}")) else { return };
        assert_eq!(bed.program()["mode"], mode);
        let late_signature = [&[b'.'; 1400][..], b"${jndi:"].concat();
        for family in [Lab::ipv4, Lab::ipv6] {
            assert!(bed.delivers(family, FRIEND, OPEN_PORT, &late_signature[..1406]));
            assert!(!bed.delivers(family, FRIEND, OPEN_PORT, &late_signature));
            assert!(!bed.delivers(family, STRANGER, OPEN_PORT, b"hello"));
            assert!(!bed.delivers(family, FRIEND, 1900, b"hello"));
            assert!(bed.delivers(family, FRIEND, 23, b"hello"));
        }
        let counted = ["drop", "drop_address", "drop_port", "drop_signature", "drop_port_bytes", "web"];
        assert_eq!(counted.map(|name| bed.counter(name)), [6, 2, 2, 2, 47 + 67, 0]);

        let connects = |port, patience| {
            let address = (Lab::ipv4(Lab::SERVER_HOST), port).into();
            let _listener = bed.lab.server.enter(|| TcpListener::bind(address)).unwrap().unwrap();
            bed.lab.client.enter(|| TcpStream::connect_timeout(&address, patience)).unwrap().is_ok()
        };
        assert!(connects(80, PATIENCE) && !connects(23, Duration::from_millis(100)));
        assert!(bed.counter("web") > 0 && bed.counter("drop_port") > 2);

        bed.xdpfit("unload").succeeds();
        assert!(bed.program().is_null() && !bed.blocks_stranger());
    }
}

#[test]
fn a_reload_lets_no_blocked_packet_through_and_keeps_the_counters() {
    let Some(bed) = Bed::with_filter("") else { return };
    assert!(bed.blocks_stranger());
    let (first, is_done) = (bed.program(), AtomicBool::new(false));
    let sent = thread::scope(|scope| {
        let sender = scope.spawn(|| {
            (1..).take_while(|_| !is_done.load(Ordering::Relaxed) && bed.blocks_stranger()).count()
        });
        let reloads = ["load filter.v2", "load", "load"].map(|reload| bed.xdpfit(reload));
        let was_blocking = !sender.is_finished();
        is_done.store(true, Ordering::Relaxed);
        assert!(
            was_blocking && reloads.iter().all(|run| run.stdout.contains("kept its rules and counters")),
            "{reloads:#?}"
        );
        sender.join().unwrap()
    });
    bed.xdpfit("load --mode generic").succeeds();
    bed.xdpfit("load").succeeds();
    let last = bed.program();
    assert!(last["id"] != first["id"] && last["since"] == first["since"] && last["mode"] == "generic");
    assert_eq!(bed.counter("drop_address"), 1 + sent as u64);
    assert!(bed.blocks_stranger());
}

#[test]
fn a_failed_load_leaves_the_old_program_running() {
    let Some(bed) = Bed::with_filter("--mode generic") else { return };
    let before = bed.program();
    bed.folder.file("unsafe.bpf", UNSAFE_READ);
    bed.xdpfit("load unsafe.bpf")
        .says(1, &["the kernel refused the program", "invalid access to packet", "help"]);
    assert!(bed.xdpfit("load unsafe.bpf --format json").with_status(1).json()["error"].is_string());
    bed.xdpfit("load missing.o").says(2, &["missing.o"]);
    bed.xdpfit("load --mode offload").says(2, &["does not support XDP in offload mode", "--mode native"]);
    bed.xdpfit("load --mode offload --log").says(1, &["cannot be offloaded", "ring buffer"]);

    let set_mtu = |mtu: &str| {
        let set =
            |name| std::process::Command::new("ip").args(["link", "set", name, "mtu", mtu]).status().unwrap();
        assert!(bed.lab.server.enter(|| set("server0")).unwrap().success());
        assert!(bed.lab.client.enter(|| set("client0")).unwrap().success());
    };
    set_mtu("9000");
    let jumbo = bed.xdpfit("load --mode native");
    assert_eq!(bed.program(), before);
    assert!(bed.blocks_stranger());

    let after_phrase = jumbo.stderr.split("the largest MTU that works is ").nth(1).unwrap();
    let largest: u32 = after_phrase.split(',').next().unwrap().parse().unwrap();
    set_mtu(&(largest + 1).to_string());
    bed.xdpfit("load --mode native").says(2, &["MTU is too large", "--mode generic"]);
    set_mtu(&largest.to_string());
    bed.xdpfit("load --mode native").succeeds();
}

#[test]
fn errors_name_the_cause_and_the_next_step() {
    let Some(bed) = Bed::new() else { return };
    bed.shell("$XDPFIT load --iface eth9").says(2, &["no interface `eth9`", "lo, server0"]);
    bed.shell("$XDPFIT load --iface lo --mode native")
        .says(2, &["lo does not support XDP in native", "--mode generic"]);
    bed.shell("$XDPFIT load --iface lo").says(0, &["runs in generic mode"]);
    bed.xdpfit("stats").says(2, &["not loaded on server0", "xdpfit load --iface server0"]);
    bed.xdpfit("load checksum_loop --log").says(2, &["does not use aya-log"]);
    for command in ["load --iface server0", "unload --iface lo", "stats --iface lo", "status", "demo"] {
        bed.shell(&format!("setpriv --bounding-set -all $XDPFIT {command}"))
            .says(2, &["not permitted", "sudo"]);
    }
}

#[test]
fn a_foreign_program_takes_force() {
    let Some(bed) = Bed::new() else { return };
    for (attach, command) in [("xdpdrv", "load"), ("xdpgeneric", "load"), ("xdpgeneric", "unload")] {
        // Even our own filter is foreign if another loader attached it.
        bed.shell(&format!("ip link set server0 {attach} obj $ROOT/loader/objects/filter.v3.o sec xdp"))
            .succeeds();
        let foreign = bed.program();
        assert_eq!(foreign["managed"], false);
        bed.xdpfit(command).says(2, &["which xdpfit did not load", "--force"]);
        assert_eq!(bed.program(), foreign);
        bed.xdpfit(&format!("{command} --force")).succeeds();
        assert_eq!(bed.program()["managed"].as_bool(), (command == "load").then_some(true));
        bed.xdpfit("unload").succeeds();
    }
}

#[test]
fn force_also_replaces_a_program_that_a_bpf_link_holds() {
    let Some(bed) = Bed::new() else { return };
    let mut object = aya::Ebpf::load_file(corpus::get("port80_count.v3").object_path()).unwrap();
    let program: &mut aya::programs::Xdp = object.program_mut("port80_count").unwrap().try_into().unwrap();
    program.load().unwrap();
    bed.lab.server.enter(|| program.attach("server0", aya::programs::XdpMode::Driver)).unwrap().unwrap();
    bed.xdpfit("load").says(2, &["`port80_count`", "--force"]);
    bed.xdpfit("load --force").succeeds();
    assert_eq!(bed.program()["name"], "filter");
}

#[test]
fn any_object_loads_where_no_bpf_filesystem_is_mounted() {
    const PINNING: &str = "/usr/lib/*/bpf/xdpfilt_alw_all.o";
    let Some(bed) = Bed::new() else { return };
    if skip::without_file(&format!("/usr/lib/{}-linux-gnu/bpf", std::env::consts::ARCH)) {
        return;
    }
    let run = bed.shell(&format!(
        "mount -t tmpfs scratch /run; ip netns add test; ip -n test link add v0 type veth peer name v1
         x() {{ ip netns exec test $XDPFIT \"$@\"; }}
         x load {OBJECTS}/nat44.v2.o --iface v0; x load {PINNING} --iface v1; x status
         x unload --iface v0; x unload --iface v1; x status"
    ));
    assert!(run.stderr.contains("no map was pinned"), "{run:#?}");
    let output = run.succeeds();
    for phrase in
        ["nat44.v2.o", "xdpfilt_alw_all.o", "unloaded nat44 from v0", "no interface has an XDP program"]
    {
        assert!(output.contains(phrase), "{output}");
    }
}

#[test]
fn xdp_tx_is_warned_of_only_where_it_would_be_lost() {
    let Some(bed) = Bed::new() else { return };
    let warns = |arguments: &str| {
        let run = bed.xdpfit(&format!("load {arguments}"));
        assert_eq!(run.status, 0, "{run:#?}");
        run.stderr.contains("XDP_TX")
    };
    assert!(!warns("filter"));
    assert!(warns(&format!("{OBJECTS}/icmp_echo.v3.o")));
    assert!(!warns(&format!("{OBJECTS}/icmp_echo.v3.o --mode generic")));
    bed.lab.client.enter(|| bed.folder.xdpfit("load --iface client0")).unwrap().succeeds();
    assert!(!warns(&format!("{OBJECTS}/icmp_echo.v3.o --mode native")));
}

#[test]
fn the_logging_build_tells_of_each_drop() {
    for build in ["filter.v2", "filter.v3"] {
        let Some(bed) = Bed::with_filter("") else { return };
        let follower = bed.start(&format!("load {build} --log"));
        follower.expect("following its messages");
        assert!(bed.blocks_stranger() && !bed.delivers(Lab::ipv6, FRIEND, 1900, b""));
        follower.expect("dropped a packet from 192.0.2.7: blocked address");
        follower.expect("dropped a packet from 2001:db8::1: blocked port");
        assert_eq!(follower.interrupt(), Some(0));
        assert!(bed.blocks_stranger());
    }
}

#[test]
fn the_demo_shows_what_arrived_and_what_was_dropped() {
    if skip::without_root() {
        return;
    }
    let output = Scratch::new().xdpfit("demo").succeeds();
    assert_eq!(
        (output.matches("  arrived  ").count(), output.matches("  dropped  ").count()),
        (3, 4),
        "{output}"
    );
    assert!(output.lines().any(|line| line.split_whitespace().take(2).eq(["drop", "4"])), "{output}");
}

#[test]
fn the_filter_still_filters_when_it_is_rewritten_on_the_way_in() {
    let Some(bed) = Bed::with_filter("filter.v2 --opt") else { return };
    assert!(bed.blocks_stranger() && bed.delivers(Lab::ipv4, FRIEND, OPEN_PORT, b"hello"));
    bed.xdpfit(&format!("load {OBJECTS}/ecmp_modulo.v3.o --opt")).says(0, &["refused -> "]);
    bed.xdpfit(&format!("load {OBJECTS}/pcp_to_dscp.v3.o --opt")).says(1, &["E0405", "nothing was loaded"]);
}
