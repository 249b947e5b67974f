use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use xdpfit_testkit::{corpus, nfp_ref, root, skip};

use crate::support::{Scratch, xdpfit};

pub(crate) fn object(label: &str) -> PathBuf {
    corpus::get(label).object_path()
}

pub(crate) fn fixture(name: &str) -> PathBuf {
    root().join("tests/cli/check/fixtures").join(name)
}

pub(crate) fn column(items: &Value, field: &str) -> Value {
    items.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

fn codes(program: &Value) -> Value {
    column(&program["diagnostics"], "code")
}

fn example(code: &str, which: &str) -> String {
    xdpfit!("explain", code, "--format", "json").json()["codes"][0][which].as_str().unwrap().to_owned()
}

#[test]
fn an_offloadable_program_gets_its_size_stack_and_maps_against_the_limits() {
    let text = xdpfit!("check", object("nat44.v3")).with_status(0);
    let row = Vec::from_iter(text.stdout.lines().last().unwrap().split_whitespace().rev().take(6));
    assert_eq!(row, ["131072/2048000", "1/128", "64/512", "13%", "333/2560", "offloadable"]);
    assert_eq!(text.stderr, "");

    let program =
        &xdpfit!("check", object("nat44.v3"), "--format", "json").with_status(0).json()["programs"][0];
    assert_eq!(
        json!([program["name"], program["offloadable"], program["driver_insns"], program["diagnostics"]]),
        json!(["nat44", true, 333, []])
    );
}

#[test]
fn a_program_that_is_too_long_still_gets_its_size() {
    let program =
        &xdpfit!("check", object("syn_cookie.v3"), "--format", "json").with_status(1).json()["programs"][0];
    assert_eq!(
        json!([program["offloadable"], program["driver_insns"], codes(program)]),
        json!([false, 2773, ["E0501"]])
    );
    xdpfit!("check", object("syn_cookie.v3"), "--code-store", "2773").with_status(0);
    xdpfit!("check", object("syn_cookie.v3"), "--code-store", "2772").with_status(1);
}

#[test]
fn every_blocker_is_reported_at_its_source_line() {
    let program =
        &xdpfit!("check", fixture("blockers.o"), "--format", "json").with_status(1).json()["programs"][0];
    assert_eq!(codes(program), json!(["E0101", "E0401", "E0301", "E0205", "E0211", "E0401", "E0301"]));
    assert_eq!(column(&program["diagnostics"], "line"), json!([22, 23, 26, 26, 27, 27, 27]));
    assert_eq!(json!([program["offloadable"], program["driver_insns"]]), json!([false, null]));

    let text = xdpfit!("check", fixture("blockers.o")).with_status(1).stderr;
    for expected in [
        "error[E0301]",
        "`bpf_ktime_get_ns`",
        "blockers.c:26",
        "*stamp = bpf_ktime_get_ns();",
        "write the time to an array map",
        "in C:",
    ] {
        assert!(text.contains(expected), "{expected} is not in:\n{text}");
    }
    assert!(!text.contains("in Rust:"));
}

#[test]
fn a_blocker_says_which_rewrite_would_fix_it() {
    let remedies = |file: PathBuf, options: &[&str]| {
        let mut command = std::process::Command::new(crate::support::BINARY);
        command.args(["check", "--format", "json"]).arg(file).args(options);
        let document = crate::support::Finished::of(&mut command).with_status(1).json();
        column(&document["programs"][0]["diagnostics"], "mended_by")
    };
    let (plain, port) = ("xdpfit opt", "xdpfit opt --port");
    // A remainder, then the clock.
    let blockers = remedies(fixture("blockers.o"), &[]);
    assert_eq!(json!([blockers[0], blockers[2]]), json!([plain, "xdpfit opt --port --approximate"]));
    let ported = remedies(root().join("tests/cli/opt/port.o"), &[]);
    assert_eq!(ported, json!(vec![port; 8]));
    assert_eq!(remedies(object("syn_cookie.v3"), &[]), json!([plain]));
    assert_eq!(remedies(object("nat44.v3"), &["--code-store", "100"]), json!([null]));
}

#[test]
fn co_re_is_named_with_the_way_round_it() {
    let file = root().join("bpf/tests/fixtures/unresolved.o");
    xdpfit!("check", file)
        .fails(1, "cannot analyse a CO-RE relocation")
        .fails(1, "-DBPF_NO_PRESERVE_ACCESS_INDEX");
}

#[test]
fn a_rust_program_gets_the_advice_for_rust_and_a_way_in_without_its_log() {
    let run = xdpfit!("check", "filter_log").fails(1, "`AYA_LOGS`");
    assert!(run.stderr.contains("in Rust:") && !run.stderr.contains("in C:"), "{}", run.stderr);
    assert!(run.stdout.contains("After `xdpfit opt --port`"), "{}", run.stdout);
    // The built-in programs have no DWARF, so the library's own line is shown.
    assert!(
        run.stderr.lines().any(|line| line.contains("-->") && line.contains("/log.rs:")),
        "{}",
        run.stderr
    );
}

#[test]
fn the_c_that_diagnostics_recommend_is_accepted() {
    xdpfit!("check", fixture("advice.o")).with_status(0);
}

#[test]
fn without_line_info_the_instruction_is_shown() {
    let scratch = Scratch::new();
    let program: xdpfit_bpf::Program = "r0 = 7\nr0 %= 5\nexit".parse().unwrap();
    let file = scratch.file("modulo.bin", program.code.encode().unwrap());
    xdpfit!("check", "--raw", file).fails(1, "r0 %= 5").fails(1, "E0101");
}

#[test]
fn wrong_code_fails_although_the_driver_accepts_it_and_a_crash_is_not_offloadable() {
    let scratch = Scratch::new();
    for (code, offloadable, kind) in
        [("E0703", true, "wrong_code"), ("E0602", false, "crash"), ("E0001", false, "not_analysed")]
    {
        let file = scratch.file("example.bpf", example(code, "refused"));
        let program = &xdpfit!("check", file, "--format", "json").with_status(1).json()["programs"][0];
        let problem = program["diagnostics"]
            .as_array()
            .unwrap()
            .iter()
            .find(|problem| problem["code"] == code)
            .unwrap();
        assert_eq!(json!([program["offloadable"], problem["kind"]]), json!([offloadable, kind]), "{code}");
    }
}

#[test]
fn sections_and_function_types_decide_as_in_the_driver() {
    let programs =
        &xdpfit!("check", fixture("hooks.o"), "--format", "json").with_status(1).json()["programs"];
    let found = Value::from_iter(programs.as_array().unwrap().iter().map(codes));
    assert_eq!(found, json!([[], ["E0201"], ["E0503"], [], ["E0306"]]));
    if skip::without_nfp_ref() {
        return;
    }
    let files = ["hooks.o", "advice.o", "blockers.o"].map(fixture);
    for real in nfp_ref::offload(files, false) {
        let program =
            &xdpfit!("check", real.file, "--prog", real.program, "--format", "json").json()["programs"][0];
        let expected = json!([real.accepted, real.accepted.then_some(real.nfp_insns)]);
        assert_eq!(json!([program["offloadable"], program["driver_insns"]]), expected, "{}", real.program);
    }
}

#[test]
fn the_profile_decides_what_the_firmware_has() {
    xdpfit!("check", object("port80_count.v3"), "--target", "corenic").with_status(0);
    xdpfit!("check", object("sample_slice.v3"), "--target", "corenic")
        .fails(1, "`corenic` lacks `bpf_perf_event_output`");
    let scratch = Scratch::new();
    let profile =
        scratch.file("card.toml", "version = 1\nstack_size = 64\ncode_store = 9000\n[maps]\nmax_maps = 2\n");
    let document = xdpfit!("check", object("syn_cookie.v3"), "--target", profile, "--format", "json")
        .with_status(1)
        .json();
    assert_eq!(codes(&document["programs"][0]), json!(["E0404", "E0502"]));
}

#[test]
fn a_folder_is_searched_in_order_and_a_bad_file_does_not_stop_the_rest() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("release")).unwrap();
    let bytes = |label| fs::read(object(label)).unwrap();
    scratch.file("a.o", bytes("nat44.v3"));
    scratch.file("b.o", &bytes("nat44.v3")[..300]);
    scratch.file("c.o", bytes("ecmp_modulo.v3"));
    scratch.file("release/no-extension", bytes("icmp_echo.v3"));
    scratch.file("notes.txt", "not an object");
    let mut host_object = bytes("nat44.v3");
    host_object[18] = 62;
    scratch.file("host.o", host_object);

    let document = xdpfit!("check", scratch.folder(), "--format", "json").fails(2, "b.o").json();
    assert_eq!(column(&document["programs"], "name"), json!(["nat44", "ecmp_modulo", "icmp_echo"]));
    assert_eq!(column(&document["errors"], "file"), json!([scratch.path("b.o")]));

    fs::remove_file(scratch.path("b.o")).unwrap();
    xdpfit!("check", scratch.folder()).with_status(1);
    xdpfit!("check", scratch.folder(), "--prog", "nat44").with_status(0);
    xdpfit!("check", scratch.folder(), "--prog", "other")
        .fails(2, "no file in it has an XDP or TC program `other`");
}

#[test]
fn a_limit_on_words_is_inclusive() {
    for command in ["check", "size"] {
        xdpfit!(command, object("nat44.v3"), "--max-insns", "333").with_status(0);
        xdpfit!(command, object("nat44.v3"), "--max-insns", "332").fails(1, "E0801");
        xdpfit!(command, object("ecmp_modulo.v3"), "--max-insns", "9999").fails(1, "E0101");
    }
}

#[test]
fn growth_beyond_the_tolerance_fails() {
    let scratch = Scratch::new();
    let (baseline, [small, large]) = (scratch.path("sizes.json"), ["nat44.v3", "nat44.v2"].map(object));
    for command in ["check", "size"] {
        xdpfit!(command, small, "--save-baseline", baseline).with_status(0);
        xdpfit!(command, small, "--baseline", baseline).with_status(0);
        xdpfit!(command, large, "--baseline", baseline).fails(1, "from 333 to 447 words, by 34.2%");
        xdpfit!(command, large, "--baseline", baseline, "--tolerance", "34").with_status(1);
        xdpfit!(command, large, "--baseline", baseline, "--tolerance", "34.5%").with_status(0);
    }
    xdpfit!("check", object("icmp_echo.v3"), "--baseline", baseline).fails(0, "is not in the baseline");
    xdpfit!("check", small, "--baseline", baseline, "--tolerance=-1").fails(2, "percentage");
    xdpfit!("check", small, "--tolerance", "1").fails(2, "--baseline");
}

#[test]
fn baselines_are_versioned_and_never_saved_in_part() {
    xdpfit!("check", object("nat44.v2"), "--baseline", fixture("baseline-v1.json"))
        .fails(1, "from 333 to 447");
    let scratch = Scratch::new();
    let check_with =
        |text: &str| xdpfit!("check", object("nat44.v3"), "--baseline", scratch.file("sizes.json", text));
    let saved_on_windows =
        format!("\u{feff}{}", fs::read_to_string(fixture("baseline-v1.json")).unwrap().replace('\n', "\r\n"));
    check_with(&saved_on_windows).with_status(0);
    check_with(r#"{"version": 2, "sizes": {}}"#).fails(2, "sizes.json: this is a version 2 baseline");
    check_with("").fails(2, "sizes.json: it is not a baseline");

    let new = scratch.path("new.json");
    xdpfit!("check", object("nat44.v3"), "missing.o", "--save-baseline", new).fails(2, "was not written");
    assert!(!new.exists());
}

#[test]
fn sarif_has_a_rule_and_a_place_for_each_result() {
    let document = xdpfit!("check", fixture("blockers.o"), object("syn_cookie.v3"), "--format", "sarif")
        .with_status(1)
        .json();
    let run = &document["runs"][0];
    assert_eq!(document["version"], "2.1.0");
    assert_eq!(
        column(&run["tool"]["driver"]["rules"], "id"),
        json!(["E0101", "E0205", "E0211", "E0301", "E0401", "E0501"])
    );
    let results = run["results"].as_array().unwrap();
    let place = |result: &Value| {
        let physical = &result["locations"][0]["physicalLocation"];
        json!([
            result["ruleId"],
            physical["artifactLocation"]["uri"],
            physical["region"]["startLine"].is_u64()
        ])
    };
    assert_eq!(place(&results[0]), json!(["E0101", "blockers.c", true]));
    assert_eq!(place(results.last().unwrap()), json!(["E0501", "syn_cookie.c", true]));
}

#[test]
fn names_stay_text_in_every_format() {
    let scratch = Scratch::new();
    let file = scratch.file("a|<b>,%\n::x\u{1b}[2J.bpf", "r0 = 7\nr0 %= 5\nexit");
    for format in ["text", "markdown", "github"] {
        let output = xdpfit!("check", file, "--format", format).with_status(1);
        assert!(!(output.stdout + &output.stderr).contains('\u{1b}'), "{format}");
    }
    let markdown = xdpfit!("check", file, "--format", "markdown").stdout;
    assert!(
        markdown.contains(r"a\|&lt;b&gt;") && markdown.contains("**E0101** at instruction 1"),
        "{markdown}"
    );
    let github = xdpfit!("check", file, "--format", "github").stdout;
    assert!(github.lines().count() == 1 && github.contains(r"a|<b>%2C%25\n%3A%3Ax"), "{github}");
    let github = xdpfit!("check", fixture("blockers.o"), "--format", "github").stdout;
    assert!(github.starts_with("::error file=blockers.c,line=22,col=37,title=E0101::"), "{github}");
}

#[test]
fn explain_prints_examples_that_check_treats_as_it_says() {
    let list = xdpfit!("explain").with_status(0).stdout;
    assert!(list.starts_with("E0001  ") && list.contains("\nE0802  "), "{list}");
    let text = xdpfit!("explain", "e0101").with_status(0).stdout;
    assert!(
        ["In C:", "In Rust:", "Refused:", "w0 %= 3", "Fixed:"].iter().all(|part| text.contains(part)),
        "{text}"
    );
    xdpfit!("explain", "E9999").fails(2, "there is no code `E9999`");

    // The other examples need no options, and are tested with the model.
    let scratch = Scratch::new();
    let check = |text: &Value, option: &str| {
        scratch.file("example.bpf", text.as_str().unwrap());
        let mut command = std::process::Command::new(crate::support::BINARY);
        crate::support::Finished::of(command.current_dir(scratch.folder()).args([
            "check",
            "example.bpf",
            option,
        ]))
    };
    for topic in xdpfit!("explain", "--format", "json").json()["codes"].as_array().unwrap() {
        let Some(option) = topic["options"][0].as_str().filter(|_| topic["command"] == "check") else {
            continue;
        };
        check(&topic["mended"], "--save-baseline=sizes.json").with_status(0);
        check(&topic["mended"], option).with_status(0);
        check(&topic["refused"], option).fails(1, topic["code"].as_str().unwrap());
    }
}

#[test]
fn the_objects_of_libxdp_are_analysed_to_the_end() {
    let folder = format!("/usr/lib/{}-linux-gnu/bpf", std::env::consts::ARCH);
    if skip::without_file(&format!("{folder}/xdp-dispatcher.o")) {
        return;
    }
    let document = xdpfit!("check", Path::new(&folder), "--format", "json").with_status(1).json();
    for program in document["programs"].as_array().unwrap() {
        let kinds = column(&program["diagnostics"], "kind");
        assert!(
            program["offloadable"] == false
                && kinds.as_array().unwrap().iter().all(|kind| kind == "refused" || kind == "wrong_code"),
            "{program}"
        );
    }
}

#[test]
fn a_warning_is_shown_in_every_format_and_does_not_fail() {
    let scratch = Scratch::new();
    for code in ["W0101", "W0102", "W0103", "W0104"] {
        let file = scratch.file("example.bpf", example(code, "refused"));
        xdpfit!("check", file).fails(0, &format!("warning[{code}]"));
        let program = &xdpfit!("check", file, "--format", "json").json()["programs"][0];
        assert_eq!(json!([codes(program), column(&program["warnings"], "code")]), json!([[], [code]]));
        assert!(xdpfit!("check", file, "--format", "github").stdout.starts_with("::warning "));
        assert_eq!(
            xdpfit!("check", file, "--format", "sarif").json()["runs"][0]["results"][0]["level"],
            "warning"
        );
    }
}

#[test]
fn a_redirect_is_found_on_a_path_that_the_kernel_prunes() {
    let calls = "call bpf_get_prandom_u32\n".repeat(8);
    let text = format!(
        "r6 = 2\n{calls}if r0 == 0 goto other\nmeet:\n{calls}r0 = r6\nexit\nother:\nr6 = 4\ngoto meet"
    );
    xdpfit!("check", Scratch::new().file("late.bpf", text)).fails(0, "W0102").fails(0, "r6 = 4");
}

#[test]
fn a_refusal_names_its_kernel_and_one_that_accepts_the_program() {
    let scratch = Scratch::new();
    let file = scratch.file("narrow.bpf", "r1 = *(u32 *)(r1 + 0)\nw1 += 1\nr0 = 2\nexit");
    let output =
        xdpfit!("check", file).fails(1, "Linux 6.12 refuses this, but Linux 7.3 accepts the program");
    assert!(output.stdout.contains("unverifiable on 6.12"), "{}", output.stdout);
    for name in ["7.3", "latest", "Linux 7.3", "7.3.0-generic"] {
        assert_eq!(
            xdpfit!("check", file, "--kernel", name, "--format", "json").with_status(0).json()["kernel"],
            "7.3"
        );
    }
    xdpfit!("check", file, "--kernel", "6.1").fails(2, "`6.12` and `7.3`");
    xdpfit!("check", scratch.file("bad.bpf", "exit")).fails(1, "the verdict of Linux 6.12");
}

#[test]
fn a_ring_buffer_has_no_entries_and_an_invalid_map_says_what_to_change() {
    let scratch = Scratch::new();
    let check = |map: &str| {
        let file = scratch.file("map.bpf", format!(".map m {map}\nr0 = 2\nexit"));
        xdpfit!("check", file, "--format", "json").with_status(1).json()["programs"][0].clone()
    };
    assert_eq!(codes(&check("ringbuf key=0 value=0 entries=16777216")), json!(["E0401"]));
    let trie = check("lpm_trie key=8 value=4 entries=16");
    assert_eq!(codes(&trie), json!(["E0401", "E0406"]));
    assert!(trie["diagnostics"][1]["help"][0].as_str().unwrap().contains("BPF_F_NO_PREALLOC"), "{trie}");
}

#[test]
fn a_program_that_is_now_refused_keeps_its_baseline() {
    let scratch = Scratch::new();
    let baseline = scratch.path("sizes.json");
    let save = |text| xdpfit!("check", scratch.file("prog.bpf", text), "--save-baseline", baseline);
    save("r0 = 2\nexit").with_status(0);
    let saved = fs::read_to_string(&baseline).unwrap();
    save("r0 = 7\nr0 %= 5\nexit").with_status(1);
    assert_eq!(fs::read_to_string(&baseline).unwrap(), saved);
}

#[test]
fn an_error_in_a_library_is_shown_at_the_users_own_call() {
    let program =
        &xdpfit!("check", fixture("library.o"), "--format", "json").with_status(1).json()["programs"][0];
    let problems = &program["diagnostics"];
    assert_eq!(column(problems, "line"), json!([20, 23]));
    assert_eq!(column(&column(problems, "library"), "line"), json!([12, 12]));
    xdpfit!("check", fixture("library.o")).fails(1, "library.c:20").fails(1, "/usr/include/clock.h:12");
}

#[test]
fn a_check_that_did_not_count_is_shown_with_the_edit_for_each_language() {
    let text = "r2 = *(u32 *)(r1 + 4)\nr1 = *(u32 *)(r1 + 0)\nr2 -= r1\nr0 = 2\nif r2 < 14 goto +1\nr0 = *(u8 *)(r1 + 0)\nexit";
    xdpfit!("check", Scratch::new().file("length.bpf", text))
        .fails(1, "this check compares numbers")
        .fails(1, "in C: `void *p = address;")
        .fails(1, "in Rust: `let p =");
}

#[test]
fn every_code_has_a_help_line() {
    let scratch = Scratch::new();
    for topic in xdpfit!("explain", "--format", "json").json()["codes"].as_array().unwrap() {
        // Those of `E0011` and `E0012` take a million steps for each kernel.
        if topic["options"] == json!([]) && topic["code"] != "E0011" && topic["code"] != "E0012" {
            scratch.file(
                &format!("{}.bpf", topic["code"].as_str().unwrap()),
                topic["refused"].as_str().unwrap(),
            );
        }
    }
    let mut command = std::process::Command::new(crate::support::BINARY);
    command.args(["check", "--format", "json"]).args(xdpfit_testkit::files_in(scratch.folder(), "bpf"));
    for program in crate::support::Finished::of(&mut command).json()["programs"].as_array().unwrap() {
        let problems =
            ["diagnostics", "warnings"].map(|field| program[field].as_array().unwrap().clone()).concat();
        assert!(
            !problems.is_empty() && problems.iter().all(|problem| problem["help"] != json!([])),
            "{program}"
        );
    }
}

#[test]
fn it_says_which_flags_get_a_program_in_and_takes_them_itself() {
    let file = root().join("tests/cli/opt/port.o");
    let way_in = &xdpfit!("check", file, "--format", "json").with_status(1).json()["programs"][0]["way_in"];
    let ported = &xdpfit!("check", file, "--port", "--format", "json").with_status(0).json()["programs"][0];
    assert_eq!(*way_in, json!({"command": "xdpfit opt --port", "driver_insns": ported["driver_insns"]}));
    assert!(xdpfit!("check", file).stdout.contains("After `xdpfit opt --port`"));
    assert!(
        xdpfit!("check", object("ecmp_modulo.v3")).stdout.contains("With `xdpfit load --mode offload --jit`")
    );
}

#[test]
fn a_program_that_needs_the_host_is_checked_as_two_halves() {
    let text = xdpfit!("check", fixture("routes.o")).with_status(1).stdout;
    assert!(text.contains("After `xdpfit opt --split`") && text.contains("routes.c:"), "{text}");
    let pcap = corpus::get("nat44.v3").pcap_path();
    let split = &xdpfit!("check", fixture("routes.o"), "--pcap", pcap, "--format", "json").json()["programs"]
        [0]["split"];
    assert_eq!(split["share"]["packets"], xdpfit_testkit::read_pcap(&pcap).len(), "{split}");

    let halves = &xdpfit!("check", fixture("routes.o"), "--split", "--format", "json").with_status(0).json()
        ["programs"];
    let found = ["name", "offloadable", "runs_on_host"].map(|field| column(halves, field));
    assert_eq!(json!(found), json!([["route_card", "route_host"], [true, false], [false, true]]));

    let scratch = Scratch::new();
    xdpfit!("opt", fixture("routes.o"), "--split", "-o", scratch.path("split.o")).with_status(0);
    for command in ["size", "rate"] {
        let programs =
            &xdpfit!(command, scratch.path("split.o"), "--format", "json").with_status(0).json()["programs"];
        assert_eq!(
            json!([column(programs, "name"), programs[0]["driver_insns"]]),
            json!([["route_card"], halves[0]["driver_insns"]])
        );
    }
}

#[test]
fn the_filter_is_measured_as_it_is_compiled_for_rules() {
    let scratch = Scratch::new();
    let rules = scratch.file(
        "rules.toml",
        "version = 2\n[[rule]]\naction = \"drop\"\nprotocol = \"tcp\"\nports = [\"23\"]\n",
    );
    let words = |output: crate::support::Finished| {
        output.with_status(0).json()["programs"][0]["driver_insns"].clone()
    };
    let sizes = ["check", "size", "rate"]
        .map(|command| words(xdpfit!(command, "filter", "--rules", rules, "--format", "json")));
    assert!(sizes[0].is_u64() && sizes.iter().all(|size| *size == sizes[0]), "{sizes:?}");
    assert_ne!(sizes[0], words(xdpfit!("check", "filter", "--format", "json")));
}
