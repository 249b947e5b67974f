//! The microengine against its judges: the driver's images, the kernel's results and GNU's disassembler.

mod driver;

use xdpfit_nfp::sim::Cost;
use xdpfit_nfp::{Image, Profile, Simulator, Trust};
use xdpfit_testkit::{Case, Outcome};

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
