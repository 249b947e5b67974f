//! `xdpfit zext`, and how a refusal is shown.

use serde_json::json;
use xdpfit_bpf::Code;
use xdpfit_testkit::{corpus, read};

use crate::support::{Scratch, xdpfit};

const LOOP: &str = "
        w1 = 0
    again:
        w1 += 1
        w2 = 7
        if r1 < 3 goto again
        w0 = w2
        exit";

#[test]
fn each_definition_is_listed_with_its_reader() {
    let scratch = Scratch::new();
    let file = scratch.file("loop.bpf", LOOP);
    let text = xdpfit!("zext", file).with_status(0).stdout;
    let rows: Vec<_> =
        text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    assert!(rows[0].ends_with("main: 1 of 4 32-bit definitions need zero-extension"), "{text}");
    assert_eq!(
        rows[2..],
        ["0 w1 = 0 no", "1 w1 += 1 yes 3: if r1 < 3 goto @1", "2 w2 = 7 no", "4 w0 = w2 no"]
    );

    let document = xdpfit!("zext", file, "--format", "json").with_status(0).json();
    let program = &document["programs"][0];
    assert_eq!(
        (&program["file"], &program["name"], &program["marks"]),
        (&json!(file), &json!("main"), &json!([1]))
    );
    assert_eq!(program["definitions"][1], json!({"index": 1, "read_by": 3}));
}

#[test]
fn the_patched_program_has_its_jumps_fixed() {
    let scratch = Scratch::new();
    let file = scratch.file("loop.bpf", LOOP);
    let text = xdpfit!("zext", file, "--patched").with_status(0).stdout;
    assert_eq!(
        text.lines().filter(|line| line.contains("w1 = w1") && line.ends_with("inserted")).count(),
        1,
        "{text}"
    );

    let document = xdpfit!("zext", file, "--patched", "--format", "json").with_status(0).json();
    let code =
        Code::decode(&hex::decode(document["programs"][0]["patched"].as_str().unwrap()).unwrap()).unwrap();
    let listing: Vec<_> = code.iter().map(|(_, insn)| insn.to_string()).collect();
    assert_eq!(listing, ["w1 = 0", "w1 += 1", "w1 = w1", "w2 = 7", "if r1 < 3 goto @1", "w0 = w2", "exit"]);
}

#[test]
fn one_refused_program_does_not_stop_the_rest() {
    let scratch = Scratch::new();
    let (bad, good) = (scratch.file("bad.bpf", "r0 = r3\nexit"), scratch.file("good.bpf", LOOP));
    let finished = xdpfit!("zext", bad, good, "--format", "json").fails(1, "error[E0003]: r3 is read");
    assert!(finished.stderr.contains("0 | r0 = r3"), "{}", finished.stderr);
    let programs = &finished.json()["programs"];
    assert!(programs[0]["error"].as_str().unwrap().contains("uninitialized"));
    assert_eq!(programs[1]["marks"], json!([1]));
    xdpfit!("zext", scratch.path("missing.o"), good).fails(2, "missing.o");
}

/// What `zext` says of a corpus object in which each `old` instruction is replaced by `new`.
fn refusal_after_edit(label: &str, old: &str, new: &str) -> String {
    let encode = |text: &str| text.parse::<xdpfit_bpf::Program>().unwrap().code.encode().unwrap();
    let (old, new, mut object) = (encode(old), encode(new), read(&corpus::get(label).object_path()));
    let position =
        object.windows(old.len()).position(|bytes| bytes == old).expect("the instruction is there");
    object[position..][..new.len()].copy_from_slice(&new);
    let scratch = Scratch::new();
    xdpfit!("zext", scratch.file("edited.o", object)).with_status(1).stderr
}

#[test]
fn an_access_out_of_bounds_is_shown_at_its_source_line() {
    let text = refusal_after_edit("payload_scan.v3", "r2 += 34", "r2 += 20");
    for part in [
        "error[E0006]",
        "a length of 22",
        "guarantee 20",
        "payload_scan.c:67:",
        "if (ip->frag_off &",
        "help: ",
    ] {
        assert!(text.contains(part), "`{part}` is not in:\n{text}");
    }
}

#[test]
fn a_lost_pointer_is_shown_where_it_was_lost() {
    let text = refusal_after_edit("payload_scan.v3", "r8 = r2", "w8 = w2");
    for part in
        ["window = window << 8 | payload[i];", "(payload + i + 1) > data_end", "the pointer is lost here"]
    {
        assert!(text.contains(part), "`{part}` is not in:\n{text}");
    }
}

#[test]
fn an_unbounded_loop_is_shown_at_its_statement_with_a_form_that_verifies() {
    let text = refusal_after_edit("payload_scan.v3", "r3 += 1", "r3 += 0");
    for part in
        ["error[E0011]", "payload_scan.c:35:", "for (i = 0; i < SCAN_DEPTH; i++)", "i < 1500 && p + 1 <= end"]
    {
        assert!(text.contains(part), "`{part}` is not in:\n{text}");
    }
}
