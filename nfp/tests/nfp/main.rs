//! The microengine against its references: the driver's images, the kernel's results and GNU's disassembler.

mod assembler;
mod driver;
mod gnu;
mod profile;
mod simulator;

use xdpfit_nfp::asm::{self, Assembly, Source};
use xdpfit_nfp::sim::Cost;
use xdpfit_nfp::{Image, Profile, Simulator, Trust};
use xdpfit_testkit::{Case, Outcome};
use xdpfit_world::{MapDef, MapKind, Maps, ProgramKind, Verdict, World};

const PACKET_LENGTH: u8 = 64;

/// A packet whose bytes count up from 0, an array with table id 1 whose first value counts up from
/// 0xa0, an empty hash table with id 2 and 2-byte keys, and a perf event array.
fn world() -> World {
    let mut maps = Maps::new(&[
        MapDef::new("events", MapKind::PERF_EVENT_ARRAY, 4, 4, 1),
        MapDef::new("array", MapKind::ARRAY, 4, 16, 1),
        MapDef::new("hash", MapKind::HASH, 2, 4, 4),
    ])
    .unwrap();
    maps.update(maps.find("array").unwrap(), &[0; 4], &Vec::from_iter(0xa0..0xb0), 0).unwrap();
    let mut world = World::new(maps, Profile::default().room());
    world.receive(&Vec::from_iter(0..PACKET_LENGTH));
    world
}

fn try_assemble(text: &str) -> Assembly {
    let source = Source { name: "test.uc".to_owned(), text: text.to_owned() };
    asm::assemble([source], &Profile::default(), &mut |_, _| Err("there are no files".to_owned()))
}

fn assemble(text: &str) -> Image {
    let Assembly { image, diagnostics, .. } = try_assemble(text);
    image.unwrap_or_else(|| {
        panic!("{:#?}", diagnostics.iter().find(|found| found.severity == asm::Severity::Error))
    })
}

/// The verdict of XDP source on [`world`].
fn run(source: &str) -> Result<Verdict, String> {
    let mut simulator =
        Simulator::new(&assemble(source), &Profile::default(), ProgramKind::Xdp, Trust::Settled).unwrap();
    simulator.run(&mut world()).map(|outcome| outcome.verdict).map_err(|fault| fault.to_string())
}

/// Replays `case` on `image`, and sums the cost over its packets.
fn simulate(case: &Case, image: &Image, trust: Trust) -> Result<(Outcome, Cost), String> {
    let profile = Profile::default();
    let mut simulator =
        Simulator::new(image, &profile, case.program.kind, trust).map_err(|error| error.to_string())?;
    let mut cost = Cost::default();
    let outcome = case.replay(profile.room(), |world| {
        simulator.run(world).map(|outcome| {
            cost += outcome.cost;
            outcome.verdict
        })
    })?;
    Ok((outcome, cost))
}
