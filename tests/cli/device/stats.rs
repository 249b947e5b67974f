use std::fs;

use serde_json::{Value, json};

use super::bed::Bed;
use crate::support::{Finished, Scratch};

/// Steady traffic, a line cut short, a failed reading, new maps with larger counts, one unknown counter, and
/// counters that were set back.
const HISTORY: &str = include_str!("fixtures/snapshots-v1.jsonl");

fn column(report: &Value, pointer: &str) -> Value {
    report["intervals"].as_array().unwrap().iter().map(|row| row.pointer(pointer).unwrap().clone()).collect()
}

#[test]
fn a_report_tells_change_from_reset_and_from_unknown() {
    let folder = Scratch::new();
    folder.file("history", HISTORY);
    folder.xdpfit("stats --report history").says(0, &["history:3: skipped a snapshot"]);
    let report = folder.xdpfit("stats --report history --format json").json();
    assert_eq!(column(&report, "/reset"), json!([false, false, false, true, false, true, false]));
    assert_eq!(column(&report, "/changes/pass"), json!([6000, null, 9000, null, 6000, null, 3000]));
    assert_eq!(column(&report, "/rates/drop"), json!([2.0, null, 3.0, null, 20.0, null, 10.0]));
    assert_eq!(column(&report, "/changes/web")[4], Value::Null);

    let table = folder.xdpfit("stats --report history --plot rates.svg").succeeds();
    let passed: Vec<_> = table.lines().map(|line| line.split_whitespace().nth(3).unwrap()).collect();
    assert_eq!(passed, ["pass", "6000", "unknown", "9000", "reset", "6000", "reset", "3000"]);
    let plot = fs::read_to_string(folder.path("rates.svg")).unwrap();
    assert!(plot.starts_with("<svg") && plot.contains("reset") && plot.contains("Packets a second on eth0"));
}

#[test]
fn a_clock_that_goes_back_gives_no_rate() {
    let folder = Scratch::new();
    folder.file("history", HISTORY.replace("12:01:00Z", "11:59:00Z"));
    let first = &folder.xdpfit("stats --report history --format json").json()["intervals"][0];
    assert_eq!([&first["changes"]["pass"], &first["rates"]["pass"]], [&json!(6000), &Value::Null]);
}

#[test]
fn a_name_stays_text_in_a_report_and_a_plot() {
    let folder = Scratch::new();
    folder.file("history", HISTORY.replace("eth0", r"<b>\u001b"));
    assert!(folder.xdpfit("stats --report history --plot rates.svg").succeeds().contains(r"<b>\u{1b}"));
    assert!(fs::read_to_string(folder.path("rates.svg")).unwrap().contains(r"&lt;b&gt;\u{1b}"));
}

#[test]
fn files_that_are_no_history_are_refused() {
    let folder = Scratch::new();
    folder.file("other", "time,pass\n1,2\n");
    folder.xdpfit("stats --report other").says(2, &["other:1: this is not a snapshot"]);
    folder.xdpfit("stats --report other --plot ./other").says(2, &["would overwrite its source"]);
    folder.file("empty", "");
    folder.xdpfit("stats --report empty").says(2, &["empty: there is no snapshot in it"]);
    folder.file("newer", HISTORY.replace(r#""version":1"#, r#""version":2"#));
    folder.xdpfit("stats --report newer").says(2, &["newer:1: this xdpfit reads only version 1"]);
    folder.file("single", HISTORY.lines().next().unwrap());
    folder.xdpfit("stats --report single --plot rates.svg").says(2, &["at least two snapshots"]);
    assert!(!folder.path("rates.svg").exists());
}

#[test]
fn a_snapshot_is_added_only_to_a_file_of_snapshots() {
    let folder = Scratch::new();
    for other in [super::bed::RULES, "192.0.2.1\n", "{\"version\":1,\"programs\":[]}"] {
        folder.file("other", other);
        folder.xdpfit("stats --iface absent0 --save other").says(2, &["other", "not a file of snapshots"]);
        assert_eq!(fs::read_to_string(folder.path("other")).unwrap(), other);
    }
}

/// Holding the rows would take several times what the file does.
#[test]
fn a_long_history_is_reported_in_less_memory_than_its_size_and_from_a_pipe() {
    const MINUTES: u64 = 20_000;
    let (folder, first) = (Scratch::new(), HISTORY.lines().next().unwrap());
    let mut snapshot: Value = serde_json::from_str(first).unwrap();
    let line = |minute: u64| {
        let time = std::time::UNIX_EPOCH + std::time::Duration::from_secs(60 * minute);
        snapshot["time"] = humantime::format_rfc3339(time).to_string().into();
        snapshot["counters"]["pass"] = (60 * minute + if minute >= 777 { 59_940 } else { 0 }).into();
        format!("{snapshot}\n")
    };
    folder.file("history", String::from_iter((0..MINUTES).map(line)));
    let report = "ulimit -d 7000; cat history | $XDPFIT stats --report /dev/stdin --plot rates.svg";
    let table = Finished::of(&mut folder.command(report)).succeeds();
    assert_eq!(table.lines().count() as u64, MINUTES);
    assert!(table.lines().all(|line| line.len() == table.find('\n').unwrap()));
    let plot = fs::read_to_string(folder.path("rates.svg")).unwrap();
    // The axis reaches the one minute of 1,000 packets a second.
    assert!(plot.contains("highest of every 8 intervals") && plot.contains("1200.0") && plot.len() < 1 << 20);
}

#[test]
fn snapshots_survive_a_crash_an_unload_and_each_other() {
    let Some(bed) = Bed::with_filter("") else { return };
    bed.folder.file("history", &HISTORY[..50]);
    assert_eq!(bed.xdpfit("stats --save history").succeeds(), "");
    assert!(bed.blocks_stranger());
    bed.xdpfit("load").succeeds();
    bed.xdpfit("stats --save history").succeeds();
    bed.xdpfit("unload").succeeds();
    bed.xdpfit("stats --save history").says(2, &["not loaded"]);
    bed.xdpfit("load").succeeds();
    bed.shell("for job in 1 2 3 4; do $XDPFIT stats --iface server0 --save history & done; wait").succeeds();

    let report = bed.xdpfit("stats --report history --format json").json();
    assert_eq!(column(&report, "/changes/drop"), json!([1, null, null, 0, 0, 0]));
    assert_eq!(column(&report, "/reset"), json!([false, false, true, false, false, false]));
}

#[test]
fn an_interval_shows_rates_then_unknown_then_a_reset() {
    let Some(bed) = Bed::with_filter("") else { return };
    let stats = bed.start("stats --interval 50ms --count 0 --format json");
    stats.expect(r#""drop":0"#);
    assert!(bed.blocks_stranger());
    let line: Value = serde_json::from_str(&stats.expect(r#""drop":1,"#)).unwrap();
    let expected_rate = 1.0 / line["seconds"].as_f64().unwrap();
    assert!((line["rates"]["drop"].as_f64().unwrap() - expected_rate).abs() < 1e-9, "{line}");
    bed.xdpfit("unload").succeeds();
    stats.expect(r#""counters":{"pass":null"#);
    bed.xdpfit("load").succeeds();
    assert!(stats.expect(r#""reset":true"#).contains(r#""rates":{"pass":null"#));
    assert_eq!(stats.interrupt(), Some(0));
}

#[test]
fn prometheus_gets_totals_and_rates_and_no_false_zero() {
    let Some(bed) = Bed::with_filter("") else { return };
    assert!(bed.blocks_stranger());
    let text = bed.xdpfit("stats --format prometheus --interval 0.01").succeeds();
    for line in [
        "# TYPE xdpfit_packets_total counter",
        r#"xdpfit_packets_total{interface="server0",verdict="drop"} 1"#,
        r#"xdpfit_dropped_bytes_total{interface="server0",reason="address"} 47"#,
        r#"xdpfit_web_packets_per_second{interface="server0"} 0"#,
    ] {
        assert!(text.lines().any(|found| found == line), "{text}");
    }
    let twice = bed.xdpfit("stats --format prometheus --interval 0.01 --count 2").succeeds();
    let starting = |start| Vec::from_iter(twice.lines().filter(|line| line.starts_with(start)));
    assert_eq!(
        ["# HELP xdpfit_up ", "# TYPE xdpfit_up ", "xdpfit_up{"].map(|start| starting(start).len()),
        [1, 1, 2]
    );
    assert_ne!(starting("xdpfit_up{")[0], starting("xdpfit_up{")[1]);
    bed.xdpfit("unload").succeeds();
    let text = bed.xdpfit("stats --format prometheus").stdout;
    assert!(
        text.lines().filter(|line| !line.starts_with('#')).eq([r#"xdpfit_up{interface="server0"} 0"#]),
        "{text}"
    );
}
