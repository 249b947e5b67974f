//! The modelled cycles, against the driver's real images on the simulator.

use xdpfit_driver_model::DriverCycles;
use xdpfit_nfp::{Image, Profile, Simulator, Trust};
use xdpfit_testkit::nfp_ref::Offload;
use xdpfit_testkit::{Case, corpus};
use xdpfit_verifier_sim::{Paths, Step};

/// Checks each packet's cycles to within `tolerance`, and that none exceeds the bound for its length.
pub(crate) fn check(case: &Case, real: &Offload, tolerance: u64) -> Result<(), String> {
    let mut profile = Profile::default();
    profile.code_store = real.image.len();
    let (program, image) = (&case.program, Image::from_words(real.image.clone()));
    let mut simulator = Simulator::new(&image, &profile, program.kind, Trust::Inferred).unwrap();
    let mut costs = Vec::new();
    case.replay(profile.room(), |world| {
        simulator.run(world).map(|outcome| {
            costs.push(outcome.cost);
            outcome.verdict
        })
    })?;

    let (model, paths) = (DriverCycles::new(program, &profile).unwrap(), Paths::new(program).unwrap());
    let mut works = Vec::new();
    case.replay(profile.room(), |world| {
        model.run(program, world, |_, _| {}).map(|work| {
            works.push(work);
            xdpfit_world::Verdict::XdpPass
        })
    })?;
    let bound = paths.heaviest(u32::MAX, |slot, next| model.most(slot, next).cycles).weight_from(Step::FIRST);
    for (index, (real, modelled)) in costs.iter().zip(&works).enumerate() {
        let is_close =
            real.cycles.abs_diff(modelled.cycles) <= tolerance && real.helper_calls == modelled.helper_calls;
        if !is_close || Some(real.cycles) > bound {
            return Err(format!(
                "packet {index} takes {real:?}, modelled as {modelled:?}, at most {bound:?}"
            ));
        }
    }
    Ok(())
}

#[test]
fn every_packet_of_the_corpus_takes_the_cycles_of_the_recorded_image() {
    for entry in corpus::accepted() {
        assert_eq!(check(&entry.case(), &entry.driver(), 0), Ok(()), "{}", entry.label());
    }
}
