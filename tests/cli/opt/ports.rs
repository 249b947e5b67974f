//! The options of ports and of the split. `tests/ports` holds their results against the kernel.

use std::path::Path;

use xdpfit_testkit::corpus;
use xdpfit_world::Room;

use super::{case, check_every_loader, fixture, programs};
use crate::support::{Scratch, xdpfit};

/// The verdicts of an object's first program on packets whose first bytes are 0 to 7.
fn verdicts(object: &Path) -> Vec<String> {
    let outcome = case(&programs(object)[0], 20).interpret(Room::KERNEL).unwrap();
    outcome.packets[..8].iter().map(|fate| fate.verdict.to_string().replace("XDP_", "")).collect()
}

#[test]
fn tail_calls_enter_the_programs_that_the_object_and_the_user_name() {
    let scratch = Scratch::new();
    let (input, output) = (fixture("tail_calls"), scratch.path("out.o"));
    let text = xdpfit!("opt", input, "-o", output, "--port").with_status(0).stdout;
    assert!(text.contains("tail_calls.c:25: `entry` calls `by_byte` directly"), "{text}");
    assert_eq!(verdicts(&output), verdicts(&input));
    check_every_loader(&output);

    xdpfit!("opt", input, "-o", output, "--port", "--prog", "entry", "--tail-call", "second[3] = discard")
        .with_status(0);
    assert_eq!(verdicts(&output), ["PASS", "TX", "PASS", "DROP", "PASS", "PASS", "PASS", "PASS"]);
    xdpfit!("opt", input, "-o", output, "--port", "--tail-call", "second[2]=entry").fails(1, "bpf_tail_call");
    for (named, message) in [
        ("second", "expected MAP[INDEX]=PROGRAM"),
        ("third[0]=bounce", "only `first`, `second`"),
        ("second[4]=bounce", "4 is no index of it"),
        ("second[0]=other", "there is no program `other`"),
    ] {
        xdpfit!("opt", input, "-o", output, "--port", "--tail-call", named).fails(2, message);
    }
}

#[test]
fn a_map_with_too_many_entries_is_refused_until_it_is_given_a_size() {
    let scratch = Scratch::new();
    let text = ".map flows hash key=4 value=4 entries=3000000
        *(u32 *)(r10 - 4) = 1\nr1 = map[flows]\nr2 = r10\nr2 += -4\ncall bpf_map_delete_elem\nw0 = 2\nexit";
    let (input, output) = (scratch.file("in.bpf", text), scratch.path("out.bpf"));
    xdpfit!("opt", input, "-o", output, "--port").fails(1, "--max-entries MAP=ENTRIES");
    xdpfit!("opt", input, "-o", output, "--port", "--max-entries", "flow=9").fails(2, "only `flows`");
    xdpfit!("opt", input, "-o", output, "--port", "--max-entries", "flows=0x100").with_status(0);
    assert!(std::fs::read_to_string(output).unwrap().contains("entries=256"));
}

#[test]
fn what_the_card_cannot_tell_is_a_constant() {
    let scratch = Scratch::new();
    let text = "r6 = *(u32 *)(r1 + 12)\nr7 = *(u32 *)(r1 + 16)\ncall bpf_get_smp_processor_id\nw0 += w6\nw0 += w7\nexit";
    let (input, output) = (scratch.file("in.bpf", text), scratch.path("out.bpf"));
    let settings = ["--set=cpu=100", "--set=ingress_ifindex=20", "--set=rx_queue_index=3"];
    xdpfit!("opt", input, "-o", output, "--port", settings[0], settings[1], settings[2]).with_status(0);
    assert!(std::fs::read_to_string(output).unwrap().contains("w0 = 123"));
}

#[test]
fn a_split_says_where_it_hands_over_and_is_refused_if_it_does_not_pay() {
    let scratch = Scratch::new();
    let (input, output) = (fixture("redirects"), scratch.path("out.o"));
    let pcap = corpus::folder().join("nat44.pcap");
    let report = xdpfit!(
        "opt", input, "-o", output, "--split", "--prog", "forward", "--pcap", pcap, "--format", "json"
    );
    let report = report.with_status(0).json();
    let hand_over = &report["programs"][0]["hand_overs"][0];
    assert_eq!(
        (&hand_over["line"], &hand_over["reason"]),
        (&32.into(), &"the card has no `bpf_redirect`".into())
    );
    assert!((0.2..0.8).contains(&report["shares"][0]["insns_on_card"].as_f64().unwrap()), "{report}");
    assert_eq!(
        Vec::from_iter(programs(&output).into_iter().map(|program| program.name)),
        ["forward_card", "forward_host"]
    );
    check_every_loader(&output);

    let refused = scratch.path("refused.o");
    xdpfit!("opt", input, "-o", refused, "--split", "--prog", "at_once").fails(1, "as much work as before");
    assert!(!refused.exists());

    xdpfit!("opt", input, "-o", output, "--split", "--prog", "reflect").with_status(0);
    assert_eq!((programs(&output).len(), &*verdicts(&output)[0]), (1, "TX"));
}

#[test]
fn a_change_of_length_that_the_card_cannot_promise_is_warned_of_and_left_to_the_host() {
    let scratch = Scratch::new();
    let (input, output) = (fixture("resizes"), scratch.path("out.o"));
    for (name, fails_on_card) in [("fits", true), ("trims", false), ("wraps_twice", true), ("unwraps", true)]
    {
        let checked = xdpfit!("check", input, "--prog", name).with_status(0);
        let rewritten = xdpfit!("opt", input, "-o", output, "--prog", name, "--alone").with_status(0);
        assert_eq!(
            [checked, rewritten].map(|run| run.stderr.contains("W0103")),
            [fails_on_card; 2],
            "{name}"
        );
        let split = xdpfit!("opt", input, "-o", output, "--prog", name, "--alone", "--split").with_status(0);
        assert_eq!(
            (programs(&output).len() == 2, split.stderr.contains("W0103")),
            (fails_on_card, false),
            "{name}"
        );
    }
}

#[test]
fn a_split_with_nothing_for_the_host_is_judged_with_its_unused_maps() {
    let scratch = Scratch::new();
    xdpfit!("opt", fixture("unused_map"), "-o", scratch.path("out.o"), "--split").fails(1, "E0401");
}
