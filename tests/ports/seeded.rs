//! Seeded programs, with seeded operations of user space between their packets.

use fastrand::Rng;
use xdpfit::Program;
use xdpfit::offload::rewrite::{Options, optimize};
use xdpfit::offload::view::{Layout, Store, View};
use xdpfit::world::{Maps, Room};
use xdpfit_testkit::rewritten::roomy_profile;
use xdpfit_testkit::{Case, Outcome, skip};

use crate::programs;

const ROUNDS: usize = 3;

/// Replays packets from the entries in `maps`, and leaves there what the program has made of them.
fn replay(program: &Program, maps: &mut Maps, packets: &[Vec<u8>]) -> Result<Outcome, String> {
    let case = Case { program: program.clone(), maps: maps.contents(), packets: packets.to_vec() };
    let outcome = match skip::without_root() {
        true => case.interpret(Room::KERNEL)?,
        false => case.run_in_kernel().map_err(|error| format!("{error:?}"))?,
    };
    *maps = Case { maps: outcome.maps.clone(), ..case }.initial_maps();
    Ok(outcome)
}

/// Makes the same changes to the original maps and, through the view, to the ported ones.
fn operate(rng: &mut Rng, original: &mut Maps, view: &mut View<Maps>) {
    let defs =
        Vec::from_iter(original.defs().map(|(_, def)| def.clone()).filter(|def| def.kind.holds_bytes()));
    for _ in 0..12 {
        let def = rng.choice(&defs).unwrap();
        let present = original.keys(&def.name).unwrap();
        if let Some(key) = rng.choice(&present).filter(|_| !def.kind.is_array() && rng.u8(..4) == 0) {
            Store::delete(original, &def.name, key).unwrap();
            view.delete(&def.name, key).unwrap();
        } else {
            let (key, value) =
                (programs::key(rng, def), Vec::from_iter((0..def.value_size).map(|_| rng.u8(..))));
            // The card does not hold the bytes that are trimmed, so both sides start from what it does hold.
            view.update(&def.name, &key, &value).unwrap();
            let held = view.lookup(&def.name, &key).unwrap().unwrap_or(value);
            Store::update(original, &def.name, &key, &held).unwrap();
        }
    }
}

/// Returns the last round's case for the result.
fn compare(rng: &mut Rng, input: &Program, result: &Program, layout: &Layout) -> Result<Case, String> {
    let mut original = Maps::new(&input.maps).unwrap();
    let mut view = View::new(layout.clone(), Maps::new(&result.maps).unwrap());
    // A test run arrives on the loopback device.
    view.start(1).unwrap();
    let mut case = Case { program: result.clone(), maps: Default::default(), packets: Vec::new() };
    for round in 0..ROUNDS {
        operate(rng, &mut original, &mut view);
        (case.maps, case.packets) =
            (view.store().contents(), (0..20).map(|_| programs::packet(rng)).collect());
        let expected = replay(input, &mut original, &case.packets)?;
        let mut found = replay(result, view.store_mut(), &case.packets)?;

        let mut seen = original.clone();
        layout.read_maps(view.store_mut(), &mut seen).map_err(|error| error.to_string())?;
        found.maps = seen.contents();
        found.check(&expected).map_err(|difference| format!("round {round}: {difference}"))?;
    }
    Ok(case)
}

#[test]
fn seeded_programs_agree_with_their_ports() {
    let seeds = super::seeds();
    let mut options = Options::default();
    (options.port, options.approximate) = (true, true);
    let (mut cases, mut refused, mut wrong) = (Vec::new(), Vec::new(), Vec::new());
    for seed in 0..seeds {
        let rng = &mut Rng::with_seed(seed);
        let input = programs::program(rng, false);
        let optimized = optimize(std::slice::from_ref(&input), &roomy_profile(), &options)
            .map_err(|mismatch| mismatch.to_string());
        let outcome = optimized.and_then(|optimized| {
            let result = &optimized.programs[0];
            if !result.after.works() {
                refused.push(format!("seed {seed}: {:?} {:?}", result.after.findings, optimized.obstacles));
                return Ok(());
            }
            cases.push((format!("seed {seed}"), compare(rng, &input, &result.program, &optimized.layout)?));
            Ok(())
        });
        wrong.extend(outcome.err().map(|difference| format!("seed {seed}: {difference}\n{input}")));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    assert!(refused.len() * 10 <= seeds as usize, "{}", refused.join("\n"));
    super::check_images(&cases);
}
