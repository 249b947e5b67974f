//! The two halves of a split program, one after the other, against the original.

use fastrand::Rng;
use xdpfit::offload::rewrite::Options;
use xdpfit::offload::split::{on_card, split};
use xdpfit::run::{Deployment, Engine};
use xdpfit::world::{Contents, Maps, Room, Verdict};
use xdpfit::{ObjectFile, Program, opt};
use xdpfit_testkit::rewritten::roomy_profile;
use xdpfit_testkit::{Case, corpus, files_in, read, read_pcap, skip};

use crate::{Replay, entries_for, programs};

/// The kernel or, without root, the interpreter.
fn reference(program: &Program, maps: Maps) -> Engine<'_> {
    if skip::without_root() {
        Engine::interpreter(program, Room::KERNEL, maps)
    } else {
        Engine::kernel(program, maps).unwrap()
    }
}

/// The card's half with its entries, as the driver gets it.
fn card_case(deployment: &Deployment, entries: &Contents, packets: Vec<Vec<u8>>) -> Case {
    let (program, mut maps) =
        (on_card(&deployment.program), deployment.initial_maps(entries).unwrap().contents());
    maps.retain(|name, _| program.maps.iter().any(|def| def.name == *name));
    Case { program, maps, packets }
}

#[test]
fn the_corpus_is_split_and_the_card_finishes_what_needs_no_host() {
    let mut options = opt::Options::default();
    (options.port, options.approximate, options.split) = (true, true, true);
    let mut cases = Vec::new();
    for path in files_in(&corpus::folder().join("split"), "o") {
        let (label, original) = (path.display().to_string(), ObjectFile::open(&path).unwrap());
        let object = opt::optimize(&original, &options).unwrap().object.expect(&label);
        let [original, halves] = [original, object].map(|file| Deployment::new(&file, None).unwrap());
        let (entries, packets) = (entries_for(&path), read_pcap(&path.with_extension("pcap")));
        let [expected, found] =
            [&original, &halves].map(|deployment| Replay::of(deployment, &entries, &packets, reference));

        let source = String::from_utf8(read(&path.with_extension("c"))).unwrap();
        let least =
            source.lines().find_map(|line| line.strip_prefix("// card drops: ")).unwrap().parse().unwrap();
        let is_final = |verdict: &&Verdict| matches!(verdict, Verdict::XdpDrop | Verdict::XdpTx);
        assert!(found.verdicts_on_card.iter().filter(is_final).count() >= least, "{label}");
        assert_eq!(found.check(expected, &halves.layout), Ok(()), "{label}");
        cases.push((label, card_case(&halves, &entries, packets)));
    }
    assert!(!cases.is_empty());
    super::check_images(&cases);
}

#[test]
fn seeded_programs_agree_with_their_halves() {
    let mut options = Options::default();
    (options.port, options.approximate) = (true, true);
    let (mut cases, mut wrong) = (Vec::new(), Vec::new());
    for seed in 0..super::seeds() / 2 {
        let rng = &mut Rng::with_seed(seed);
        let input = programs::program(rng, true);
        let outcome = split(std::slice::from_ref(&input), &roomy_profile(), &options);
        let outcome = outcome.map_err(|mismatch| mismatch.to_string()).and_then(|mut outcome| {
            // A split that would not pay is not made.
            let Some(host) = outcome.hosts.remove(0) else { return Ok(()) };
            let mut halves = Deployment::from(outcome.optimized.programs.remove(0).program);
            (halves.host_half, halves.layout) = (Some(host.program), outcome.optimized.layout);
            let (entries, packets) =
                (Contents::new(), Vec::from_iter((0..60).map(|_| programs::packet(rng))));
            let [expected, found] = [&input.clone().into(), &halves]
                .map(|deployment| Replay::of(deployment, &entries, &packets, reference));
            cases.push((format!("seed {seed}"), card_case(&halves, &entries, packets)));
            found.check(expected, &halves.layout)
        });
        wrong.extend(outcome.err().map(|difference| format!("seed {seed}: {difference}\n{input}")));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    assert!(cases.len() as u64 * 8 >= super::seeds(), "only {} were split", cases.len());
    super::check_images(&cases);
}
