use std::fs;

use serde_json::{Value, json};
use xdpfit_testkit::corpus;

use crate::check::{column, object};
use crate::support::{Scratch, xdpfit};

fn sum(parts: &Value, field: &str) -> u64 {
    column(parts, field).as_array().unwrap().iter().map(|number| number.as_u64().unwrap()).sum()
}

#[test]
fn with_no_file_it_compares_the_built_in_programs() {
    let programs = &xdpfit!("size", "--no-opt", "--format", "json").with_status(0).json()["programs"];
    assert_eq!(column(programs, "alu32"), json!([false, true, false, true, false, true, false, true]));
    for program in programs.as_array().unwrap() {
        let figure =
            |field: &str| program[field].as_u64().unwrap_or_else(|| panic!("no {field} in {program}"));
        assert!(figure("nfp_insns") < figure("nfp_insns_zext_marked"), "{program}");
        assert!(figure("driver_insns") <= figure("driver_insns_zext_all"), "{program}");
        assert!(figure("zext_kept") <= figure("zext_possible"), "{program}");
    }
    let text = xdpfit!("size", "--no-opt").with_status(0).stdout;
    assert!(
        ["filter.v2", "zero-extensions are needed", "as a loop"].iter().all(|part| text.contains(part)),
        "{text}"
    );
}

#[test]
fn its_figures_are_those_of_the_driver_and_of_jit() {
    let entry = corpus::get("l4lb_ipip.v3");
    let program =
        &xdpfit!("size", entry.object_path(), "--format", "json").with_status(0).json()["programs"][0];
    assert_eq!(program["driver_insns"], entry.driver().nfp_insns);
    assert_eq!(program["driver_insns_zext_all"], entry.driver_zext_all().nfp_insns);
    let scratch = Scratch::new();
    xdpfit!("opt", entry.object_path(), "-o", scratch.path("out.o")).with_status(0);
    let optimized = xdpfit!("check", scratch.path("out.o"), "--format", "json").json();
    assert_eq!(program["opt_insns"], optimized["programs"][0]["driver_insns"]);
    let words = |output: crate::support::Finished| output.json()["programs"][0]["nfp_insns"].clone();
    assert_eq!(program["nfp_insns"], words(xdpfit!("jit", entry.object_path(), "--format", "json")));
    assert_eq!(
        program["nfp_insns_zext_marked"],
        words(xdpfit!("jit", entry.object_path(), "-O0", "--format", "json"))
    );
    assert_eq!(
        program["nfp_insns_zext_all"],
        words(xdpfit!("jit", entry.object_path(), "-O0", "--zext", "all", "--format", "json"))
    );
}

#[test]
fn one_compiler_refusing_leaves_the_figures_of_the_other() {
    let has_figures = |output: crate::support::Finished| {
        let program = &output.json()["programs"][0];
        (program["nfp_insns"].is_u64(), program["driver_insns"].is_u64())
    };
    assert_eq!(
        has_figures(xdpfit!("size", object("ecmp_modulo.v3"), "--format", "json").with_status(0)),
        (true, false)
    );
    xdpfit!("size", object("ecmp_modulo.v3")).fails(0, "the driver refuses it (E0101");

    // Our compiler needs to know the size of a key, and the driver does not.
    let text = ".map short hash key=4 value=4 entries=1
        .map long hash key=8 value=4 entries=1
        call bpf_get_prandom_u32
        *(u64 *)(r10 - 8) = r0
        r1 = map[short]
        if r0 == 0 goto look
        r1 = map[long]
    look:
        r2 = r10
        r2 += -8
        call bpf_map_lookup_elem
        r0 = 2
        exit";
    let scratch = Scratch::new();
    assert_eq!(
        has_figures(xdpfit!("size", scratch.file("two-maps.bpf", text), "--format", "json").with_status(0)),
        (false, true)
    );

    xdpfit!("size", scratch.file("unverifiable.bpf", "exit")).fails(1, "E0003");
}

#[test]
fn the_parts_add_up_to_the_whole() {
    for by in ["line", "function"] {
        let program = &xdpfit!("size", "checksum_call", "--by", by, "--format", "json").with_status(0).json()
            ["programs"][0];
        assert_eq!(program["driver_insns"], sum(&program["breakdown"], "driver_insns"), "{by}");
        assert_eq!(program["bpf_insns"], sum(&program["breakdown"], "bpf_insns"), "{by}");
    }
    let text = xdpfit!("size", object("port80_count.v3"), "--by", "line").with_status(0).stdout;
    assert!(text.contains("port80_count.c:") && text.contains("bpf_map_lookup_elem"), "{text}");
}

#[test]
fn two_builds_are_compared() {
    let [new, old, gone] = ["nat44.v3", "nat44.v2", "icmp_echo.v2"].map(object);
    let document = xdpfit!("size", "--format", "json", new, "--", old, gone).with_status(0).json();
    let program = &document["programs"][0];
    assert_eq!(
        json!([program["old"]["driver_insns"], program["change"]["driver_insns"]]),
        json!([447, -114])
    );
    assert_eq!(column(&document["removed"], "name"), json!(["icmp_echo"]));

    let text = xdpfit!("size", "--by", "line", new, "--", old).with_status(0).stdout;
    assert!(text.contains("-114 (-25.5%)"), "{text}");
    let changes = text
        .lines()
        .filter(|line| line.contains("nat44.c:"))
        .map(|line| line.split_whitespace().next().unwrap());
    assert_eq!(changes.map(|change| change.parse::<i32>().unwrap()).sum::<i32>(), -114, "{text}");
}

#[test]
fn the_page_stands_alone_and_keeps_source_as_text() {
    let mut bytes = fs::read(object("port80_count.v3")).unwrap();
    let (line, markup) = (b"count = bpf_map_", b"<script src=x.js");
    while let Some(at) = bytes.windows(line.len()).position(|window| window == line) {
        bytes[at..at + line.len()].copy_from_slice(markup);
    }
    let scratch = Scratch::new();
    let (file, page) = (scratch.file("<img>.o", bytes), scratch.path("size.html"));
    xdpfit!("size", file, object("syn_cookie.v3"), "--format", "html", "-o", page).with_status(0);
    let page = fs::read_to_string(page).unwrap();
    assert!(
        [
            "&lt;script src",
            "&lt;img&gt;",
            "<svg",
            r#"<rect class="opt""#,
            r#"class="over""#,
            "2773 (108%)",
            "--cost: 0.75"
        ]
        .iter()
        .all(|part| page.contains(part))
    );
    assert!(["<script", "<img", "<link", "://"].iter().all(|part| !page.contains(part)));
}
