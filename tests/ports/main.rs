//! Ported and split programs against their originals: in the kernel, through the real driver, and on the simulator.

mod corpus;
mod formats;
mod programs;
mod seeded;
mod split;

use std::path::Path;

use xdpfit::Program;
use xdpfit::offload::view::Layout;
use xdpfit::run::{Deployment, Engine, Runner, Side};
use xdpfit::world::{Contents, Maps, Verdict};
use xdpfit_testkit::{Case, Fate, Outcome, nfp_ref, read, skip};

/// How many seeded programs to try. `XDPFIT_PORT_SEEDS` asks for more.
fn seeds() -> u64 {
    std::env::var("XDPFIT_PORT_SEEDS").map_or(16, |count| count.parse().unwrap())
}

fn entries_for(object: &Path) -> Contents {
    let path = object.with_extension("maps.json");
    if path.exists() { serde_json::from_slice(&read(&path)).unwrap() } else { Contents::new() }
}

/// What an engine has made of some packets, in the original's terms.
struct Replay {
    outcome: Outcome,
    /// Those of the packets that a split program has finished on the card.
    verdicts_on_card: Vec<Verdict>,
}

impl Replay {
    fn of(
        deployment: &Deployment,
        entries: &Contents,
        packets: &[Vec<u8>],
        engine: impl Fn(&Program, Maps) -> Engine<'_>,
    ) -> Self {
        let engine = engine(&deployment.program, deployment.initial_maps(entries).unwrap());
        let (mut runner, mut verdicts_on_card) = (Runner::new(deployment, engine).unwrap(), Vec::new());
        let run = |packet: &Vec<u8>| {
            let outcome = runner.run(packet, None).unwrap();
            verdicts_on_card.extend((outcome.finished_on == Some(Side::Card)).then_some(outcome.verdict));
            let events = outcome.events.iter().map(hex::encode).collect();
            Fate { verdict: outcome.verdict, data: outcome.data.to_vec(), events }
        };
        let packets = packets.iter().map(run).collect();
        Self { outcome: Outcome { packets, maps: runner.maps().unwrap().contents() }, verdicts_on_card }
    }

    /// Leaves of the events and entries only their lengths and keys, since the kernel's clock is in them.
    fn without_times(mut self) -> Self {
        let events = self.outcome.packets.iter_mut().flat_map(|fate| &mut fate.events);
        events.for_each(|event| *event = "0".repeat(event.len()));
        self.outcome.maps.values_mut().flatten().for_each(|entry| entry.value.clear());
        self
    }

    fn check(mut self, mut expected: Self, layout: &Layout) -> Result<(), String> {
        for replay in [&mut self, &mut expected] {
            replay.outcome.maps.retain(|name, _| !layout.is_gone(name));
        }
        self.outcome.check(&expected.outcome)
    }
}

/// Has the real driver offload each ported program, and runs its image beside the interpreter.
fn check_images(ported: &[(String, Case)]) {
    if skip::without_nfp_ref() {
        return;
    }
    let offloads = nfp_ref::offload_programs(ported.iter().map(|(_, case)| &case.program), false);
    for ((label, case), offload) in ported.iter().zip(offloads) {
        assert!(offload.accepted, "{label}: {}", offload.reason);
        assert_eq!(offload.check_image(case), Ok(()), "{label}");
    }
}
