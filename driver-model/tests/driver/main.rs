//! The model of the driver, against what the real one did: as recorded, and live where QEMU is at hand.

mod corpus;
mod cycles;
mod generated;
mod guide;
mod objects;
mod probes;

use xdpfit_driver_model::Assessment;
use xdpfit_nfp::Profile;

/// Assesses a program for nfp-ref's firmware, which has a longer code store than any card.
fn assess_for_nfp_ref(program: &xdpfit_bpf::Program) -> Assessment {
    let mut profile = Profile::default();
    profile.code_store = 14_000;
    xdpfit_driver_model::assess(program, &profile)
}
