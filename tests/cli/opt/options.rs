//! What `opt` says of its work, and the options that steer it.

use xdpfit_testkit::{corpus, read};

use super::{check_every_loader, fixture, programs};
use crate::support::{Scratch, xdpfit};

#[test]
fn each_candidate_has_a_fate_and_passes_can_be_left_out() {
    let (scratch, input) = (Scratch::new(), corpus::get("icmp_echo.v3").object_path());
    let output = scratch.path("out.o");
    let words = |without: &str| {
        let report = xdpfit!("opt", input, "-o", output, "--without", without, "--format", "json")
            .with_status(0)
            .json();
        report["programs"][0]["driver_insns"].as_u64().unwrap()
    };
    assert!(words("reroll") + 20 < words("merge-accesses,Form-Transfers"));
    xdpfit!("opt", input, "-o", output, "--without", "magic").fails(2, "merge-accesses");

    let log = xdpfit!("opt", input, "-o", output, "--verbose", "--print-ir").with_status(0).stderr;
    for wanted in
        ["icmp_echo: usual: ", "words; the best so far", "; icmp_echo after merge-accesses\nblock0:"]
    {
        assert!(log.contains(wanted), "`{wanted}` is not in {log}");
    }
    xdpfit!("opt", fixture("counts_down"), "-o", output, "--verbose")
        .fails(0, "the newest Linux would refuse it");
    let divisions = format!("call bpf_get_prandom_u32\nr6 = r0\n{}exit", "r0 ^= 77\nr0 %= r6\n".repeat(600));
    xdpfit!("opt", scratch.file("long.bpf", divisions), "-o", output, "--verbose", "--without", "reroll")
        .fails(1, "gave up: it would need more than 512 loops");
}

#[test]
fn objects_that_are_easy_to_get_wrong_are_fixed_and_load() {
    let scratch = Scratch::new();
    for name in ["short_key", "counts_down", "two_frames", "initializer"] {
        let output = scratch.path(&format!("{name}.o"));
        xdpfit!("opt", fixture(name), "-o", output).with_status(0);
        let checked = xdpfit!("check", output, "--format", "json").with_status(0).json();
        assert_eq!(checked["programs"][0]["diagnostics"], serde_json::json!([]), "{name}");
        check_every_loader(&output);
    }
}

#[test]
fn the_report_tells_unchanged_code_from_compared_and_from_untested() {
    let scratch = Scratch::new();
    let output = scratch.path("out.o");
    let row = |name| {
        xdpfit!("opt", fixture(name), "-o", output, "--port", "--format", "json").with_status(0).json()["programs"][0].clone()
    };
    let (unchanged, compared) = (row("unused_map"), row("logged_lookup"));
    assert_eq!((&unchanged["changed"], &compared["changed"]), (&false.into(), &true.into()));
    assert!(
        compared["packets_compared"].as_u64() > Some(0)
            && compared["insns_reached"] == compared["insns_live"]
    );

    // No square leaves a remainder of 3 by 4, which the verifier does not know.
    let text = "call bpf_get_prandom_u32\nw0 *= w0\nw0 %= 4\nif w0 != 3 goto out\nw0 = 7\nout:\nexit";
    xdpfit!("opt", scratch.file("square.bpf", text), "-o", scratch.path("out.bpf"))
        .fails(0, "no compared packet reached 1 of");
}

#[test]
fn a_program_is_written_alone_if_a_sibling_that_cannot_be_fixed_holds_it_back() {
    let scratch = Scratch::new();
    let (input, output) = (fixture("shared_counter"), scratch.path("out.o"));
    xdpfit!("opt", input, "-o", output, "--port")
        .fails(1, "E0207")
        .fails(1, "without `--port --approximate`");
    let text =
        xdpfit!("opt", input, "-o", output, "--port", "--prog", "limit", "--alone").with_status(0).stdout;
    assert!(text.contains("program `count` is left out"), "{text}");

    xdpfit!("opt", fixture("tail_calls"), "-o", output).fails(1, "`--prog bounce` writes that program alone");
    xdpfit!("opt", fixture("tail_calls"), "-o", output, "--prog", "bounce").with_status(0);
    assert_eq!(Vec::from_iter(programs(&output).into_iter().map(|program| program.name)), ["bounce"]);
    check_every_loader(&output);
}

#[test]
fn a_folder_is_rewritten_into_a_folder() {
    let scratch = Scratch::new();
    std::fs::create_dir_all(scratch.path("in/deep")).unwrap();
    scratch.file("in/deep/good.o", read(&fixture("two_frames")));
    scratch.file("in/bad.o", read(&fixture("port")));
    // The second time, the first results lie within the input.
    for _ in 0..2 {
        let finished = xdpfit!("opt", scratch.path("in"), "-o", scratch.path("in/out"), "--format", "json");
        let report = finished.fails(1, "bad.o was not written").json();
        assert_eq!(
            Vec::from_iter(
                report["objects"].as_array().unwrap().iter().map(|object| object["written"] == true)
            ),
            [false, true]
        );
    }
    xdpfit!("check", scratch.path("in/out/deep/good.o")).with_status(0);
    xdpfit!("opt", scratch.path("in"), "-o", scratch.path("in/bad.o")).fails(2, "must be one too");
}
