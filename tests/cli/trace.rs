//! `xdpfit run --trace` and `--profile`.

use std::collections::HashMap;

use serde_json::Value;
use xdpfit_bpf::{Interpreter, Reg};
use xdpfit_testkit::{Case, Features, corpus, generate, pcap_of, skip};
use xdpfit_world::{Room, World};

use crate::run::run_entry;
use crate::support::{Scratch, xdpfit};

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn every_packet(case: &Case) -> String {
    (1..=case.packets.len()).map(|number| number.to_string()).collect::<Vec<_>>().join(",")
}

/// The registers before each execution of each slot, in order.
fn visits(case: &Case, world: &mut World) -> HashMap<u64, Vec<[u64; 11]>> {
    let (mut interpreter, mut visits) = (Interpreter::new(&case.program, world), HashMap::<_, Vec<_>>::new());
    loop {
        visits.entry(interpreter.slot().0.into()).or_default().push(Reg::ALL.map(|reg| interpreter.reg(reg)));
        if interpreter.step().unwrap().is_some() {
            return visits;
        }
    }
}

/// Checks that each set of registers shown is what the interpreter had at that instruction, in its order of
/// visits. Returns how many halves were shown, and how many were optimized out.
fn check_registers(name: &str, case: &Case, document: &Value) -> [usize; 2] {
    let mut world = World::new(case.initial_maps(), Room::CARD);
    let [mut shown, mut hidden] = [0; 2];
    for (number, (packet, result)) in (1..).zip(case.packets.iter().zip(list(&document["packets"]))) {
        world.receive(packet);
        let mut visits = visits(case, &mut world);
        for step in list(&result["trace"]["steps"]).iter().filter(|step| !step["registers"].is_null()) {
            let halves: Vec<_> = list(&step["registers"])
                .iter()
                .flat_map(|it| [it["low"].as_u64(), it["high"].as_u64()])
                .collect();
            let agrees = |visit: &[u64; 11]| {
                let actual = visit.iter().flat_map(|value| [value & 0xffff_ffff, value >> 32]);
                halves.iter().zip(actual).all(|(shown, actual)| shown.is_none_or(|shown| shown == actual))
            };
            let remaining = visits.entry(step["bpf"]["slot"].as_u64().unwrap()).or_default();
            let Some(position) = remaining.iter().position(agrees) else {
                panic!("{name}, packet {number}: {step}\nis none of {remaining:?}");
            };
            remaining.drain(..position);
            shown += halves.iter().flatten().count();
            hidden += halves.iter().filter(|half| half.is_none()).count();
        }
    }
    [shown, hidden]
}

#[test]
fn every_register_value_shown_for_the_corpus_is_the_interpreters() {
    for entry in skip::sample(3, corpus::all().iter().filter(|entry| entry.cpu != "v2")) {
        let case = entry.case();
        for level in [&[][..], &["-O0"]] {
            let arguments = ["--trace", "--registers", "--format=json", "--packet", &every_packet(&case)];
            let document = run_entry(entry, &[&arguments, level].concat()).json();
            let [shown, hidden] = check_registers(&entry.label(), &case, &document);
            assert!(shown > 0 && hidden > 0, "{}: {shown} shown, {hidden} optimized out", entry.label());
        }
    }
}

#[test]
fn every_register_value_shown_for_generated_programs_is_the_interpreters() {
    let scratch = Scratch::new();
    let mut total = 0;
    let seeds = Vec::from_iter(skip::sample(3, 0..60));
    for &seed in &seeds {
        let case = generate(seed, Features::JIT);
        let (program, pcap) =
            (scratch.file("p.bpf", case.to_string()), scratch.file("p.pcap", pcap_of(&case.packets)));
        let maps = scratch.file("p.json", serde_json::to_string(&case.maps).unwrap());
        let packets = every_packet(&case);
        let result = xdpfit!(
            "run",
            program,
            "--pcap",
            pcap,
            "--maps",
            maps,
            "--trace",
            "--registers",
            "--format=json",
            "--packet",
            packets
        );
        total += check_registers(&format!("seed {seed}"), &case, &result.with_status(0).json())[0];
    }
    assert!(total > 160 * seeds.len(), "only {total} values were shown");
}

#[test]
fn a_trace_shows_source_bpf_words_and_changes_and_ends_at_the_packets_cycles() {
    let entry = corpus::get("port80_count.v3");
    let document = run_entry(&entry, &["--trace", "--packet", "2", "--format=json"]).json();
    let packet = &document["packets"][1];
    assert_eq!(list(&packet["trace"]["steps"]).last().unwrap()["cycles"], packet["cycles"]);
    assert!(document["packets"][0]["trace"].is_null());
    assert!(packet["trace"]["steps"][1]["changes"]["gprA_0"].is_string(), "{packet}");

    let text = run_entry(&entry, &["--trace", "--registers"]).stdout;
    for expected in
        ["packet 1: XDP_", "\nport80_count.c:", " goto @", "mem[read", "$xfer_", " = 0x", "<optimized out>"]
    {
        assert!(text.contains(expected), "`{expected}` is not in\n{text}");
    }
    xdpfit!("run", entry.object_path(), "--pcap", entry.pcap_path(), "--trace", "--packet", "999")
        .fails(2, "no packet 999");
}

#[test]
fn a_profile_accounts_for_every_cycle_and_wait() {
    let entry = corpus::get("payload_scan.v3");
    let document = run_entry(&entry, &["--profile", "--format=json"]).json();
    for field in ["cycles", "memory_waits"] {
        let sum =
            |part: &str| list(&document[part]).iter().map(|item| item[field].as_u64().unwrap()).sum::<u64>();
        assert_eq!([sum("profile"), sum("packets")], [document["totals"][field].as_u64().unwrap(); 2]);
    }
    let hottest = &document["profile"][0]["place"]["source"];
    let text = run_entry(&entry, &["--profile"]).stdout;
    assert!(text.contains(&format!("payload_scan.c:{} ", hottest["line"])), "{text}");
}
