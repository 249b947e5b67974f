//! The programs of `tests/corpus/ports`, with their captures.

use xdpfit::run::{Deployment, Engine};
use xdpfit::world::Room;
use xdpfit::{ObjectFile, Profile, opt};
use xdpfit_testkit::{Case, corpus, files_in, read_pcap, skip};

use crate::{Replay, entries_for};

#[test]
fn each_is_ported_and_does_what_its_original_does_on_every_engine() {
    let mut options = opt::Options::default();
    (options.port, options.approximate) = (true, true);
    let mut cases = Vec::new();
    for path in files_in(&corpus::folder().join("ports"), "o") {
        let (label, original) = (path.display().to_string(), ObjectFile::open(&path).unwrap());
        let outcome = opt::optimize(&original, &options).unwrap();
        let result = &outcome.optimized.programs[0];
        assert!(result.after.works(), "{label}: {:?}", result.after.findings);
        assert!(result.comparison.reached() * 100 >= result.comparison.instructions * 98, "{label}");
        let [original, ported] =
            [original, outcome.object.unwrap()].map(|file| Deployment::new(&file, None).unwrap());
        let (entries, packets) = (entries_for(&path), read_pcap(&path.with_extension("pcap")));

        let interpreted = |deployment| {
            Replay::of(deployment, &entries, &packets, |program, maps| {
                Engine::interpreter(program, Room::CARD, maps)
            })
        };
        assert_eq!(interpreted(&ported).check(interpreted(&original), &ported.layout), Ok(()), "{label}");
        let compiled = Replay::of(&ported, &entries, &packets, |program, maps| {
            Engine::compiled(program, &Profile::default(), maps).unwrap()
        });
        assert_eq!(compiled.check(interpreted(&original), &ported.layout), Ok(()), "{label}");
        if !skip::without_root() {
            let in_kernel = |deployment| {
                let replay = Replay::of(deployment, &entries, &packets, |program, maps| {
                    Engine::kernel(program, maps).unwrap()
                });
                if ported.layout.has_clock() { replay.without_times() } else { replay }
            };
            assert_eq!(in_kernel(&ported).check(in_kernel(&original), &ported.layout), Ok(()), "{label}");
        }

        let maps = ported.initial_maps(&entries).unwrap().contents();
        cases.push((label, Case { program: ported.program, maps, packets }));
    }
    assert!(!cases.is_empty());
    super::check_images(&cases);
}
