use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use xdpfit_loader::{Interface, Lab};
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
fn unfinished_checksums_are_warned_of_only_where_they_matter() {
    let Some(bed) = Bed::new().filter(|_| !skip::without_tool("ethtool")) else { return };
    let run = bed.shell(&format!(
        "mount -t tmpfs scratch /run; ip netns add far; ip link add near type veth peer name far0 netns far
         ip link add one type veth peer name two
         try() {{ $XDPFIT load {OBJECTS}/$1.v3.o --iface $2 $3 2>&1 | grep -c 'ethtool -K PEER tx off' || true; }}
         try nat44 near; try icmp_echo one --mode=generic; try port80_count near
         ethtool -K near tx off >&2; try nat44 near
         ip netns exec far ethtool -K far0 tx off >&2; ethtool -K two tx off >&2; try nat44 near; try icmp_echo one"
    ));
    assert_eq!(run.succeeds(), "1\n1\n0\n1\n0\n0\n");
}

#[test]
fn force_leaves_nothing_of_libxdp_pinned() {
    let Some(bed) = Bed::new().filter(|_| !skip::without_tool("bpftool")) else { return };
    // The dispatcher and the pins that libxdp makes, on any kernel: its own loader needs one that can replace functions.
    for command in ["unload", "load"] {
        let run = bed.shell(&format!(
            "mount -t bpf bpf /sys/fs/bpf; cd /sys/fs/bpf
             bpftool prog load /usr/lib/*/bpf/xdp-dispatcher.o dispatcher type xdp
             ip link set server0 xdpdrv pinned dispatcher
             pins=xdp/dispatch-$(ip -o link show server0 | cut -d: -f1)-$(bpftool prog show pinned dispatcher | sed -n '1s/:.*//p')
             mkdir -p $pins xdp/dispatch-99-1; mv dispatcher $pins/prog0-prog
             $XDPFIT {command} --force --iface server0 >&2; ls xdp"
        ));
        assert_eq!(run.succeeds(), "dispatch-99-1\n");
    }
}

#[test]
fn the_limit_on_locked_memory_is_raised() {
    let Some(bed) = Bed::new() else { return };
    let run = bed.shell(
        "ulimit -Sl 64; mkfifo said; $XDPFIT load --iface server0 --log >/dev/null 2>said & read line <said
         grep 'locked memory' /proc/$!/limits; kill $!",
    );
    let limits = run.succeeds();
    let [.., soft, hard, _] = limits.split_whitespace().collect::<Vec<_>>()[..] else { panic!("{limits}") };
    assert_eq!(soft, hard);
}

#[test]
fn maps_are_filled_first_and_kept_on_request() {
    let Some(bed) = Bed::new() else { return };
    let program = |capacity: u32| {
        format!(
            ".map a_name_longer_than_the_kernel_keeps hash key=4 value=4 entries=8
             .map sized hash key=4 value=4 entries={capacity}
             r1 = map[sized]\nr1 = 0\n*(u32 *)(r10 - 4) = r1\nr2 = r10\nr2 += -4
             r1 = map[a_name_longer_than_the_kernel_keeps]\ncall bpf_map_lookup_elem
             if r0 == 0 goto pass\nr0 = 1\nexit\npass:\nr0 = 2\nexit"
        )
    };
    let entry = r#"[{"key": "00000000", "value": "01000000"}]"#;
    bed.folder.file(
        "entries.json",
        format!(r#"{{"a_name_longer_than_the_kernel_keeps": {entry}, "sized": {entry}}}"#),
    );
    bed.folder.file("small.bpf", program(8));
    bed.folder.file("large.bpf", program(16));
    let entries = || {
        let attachments =
            bed.lab.server.enter(|| Interface::find("server0")?.attachments()).unwrap().unwrap();
        ["a_name_longer_than_the_kernel_keeps", "sized"]
            .map(|name| attachments[0].map(name).unwrap().entries().unwrap().len())
    };
    bed.xdpfit("load small.bpf --maps entries.json").succeeds();
    assert_eq!(entries(), [1, 1]);
    // The second map overflows once the first has been written, and the old program keeps what it had.
    let new_keys = Vec::from_iter((1..=8).map(|key| serde_json::json!({"key": key, "value": 1})));
    let too_many =
        serde_json::json!({"a_name_longer_than_the_kernel_keeps": [new_keys[0]], "sized": new_keys});
    bed.folder.file("more.json", too_many.to_string());
    bed.xdpfit("load small.bpf --keep-maps --maps more.json").says(2, &["`sized`"]);
    assert_eq!(entries(), [1, 1]);
    bed.xdpfit("load large.bpf --keep-maps").says(0, &["discarded 1 entry of the old program: 1 of `sized`"]);
    assert_eq!(entries(), [1, 0]);
    bed.xdpfit("load large.bpf").says(0, &["1 of `a_name_longer_than_the_kernel_keeps`", "--keep-maps"]);
    assert_eq!(entries(), [0, 0]);
    bed.xdpfit("load checksum_loop --maps entries.json").says(2, &["entries.json: there is no map"]);
}

#[test]
fn a_program_array_keeps_its_entries_for_as_long_as_the_program_is_attached() {
    let Some(bed) = Bed::new().filter(|_| !skip::without_tool("bpftool")) else { return };
    bed.folder.file(
        "calls.bpf",
        ".map next prog_array key=4 value=4 entries=1 values=(0=other)
         r2 = map[next]\nr3 = 0\ncall bpf_tail_call\nr0 = 2\nexit\n.program other\nr0 = 1\nexit",
    );
    bed.shell("mount -t tmpfs none /sys/fs; $XDPFIT load calls.bpf --iface server0")
        .says(2, &["no BPF filesystem"]);
    let run = bed.shell(
        "mount -t bpf bpf /sys/fs/bpf; for time in 1 2; do $XDPFIT load calls.bpf --iface server0 >&2; done
         bpftool map dump pinned /sys/fs/bpf/xdpfit/*/0 | tail -1; $XDPFIT unload --iface server0 >&2; ls /sys/fs/bpf/xdpfit",
    );
    assert_eq!(run.succeeds(), "Found 1 element\n");
}

#[test]
fn the_logging_build_tells_of_each_drop() {
    for build in ["filter.v2", "filter.v3"] {
        let Some(bed) = Bed::with_filter("") else { return };
        bed.xdpfit("unload").succeeds();
        let follower = bed.start(&format!("load {build} --log"));
        follower.expect("following its messages");
        // This replaces the program.
        bed.xdpfit("apply rules.toml").succeeds();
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
    bed.xdpfit(&format!("load {OBJECTS}/pcp_to_dscp.v3.o --opt")).says(0, &["is frozen into the code"]);
    let refused = bed.xdpfit("load $ROOT/tests/cli/device/fixtures/host_only.o --opt");
    refused.says(1, &["bpf_ktime_get_ns"]);
    assert_eq!(bed.program()["name"], "pcp_to_dscp");
}
