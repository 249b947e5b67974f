//! Rewrites a case's program, and compares the result with it.

use std::panic;

use xdpfit_bpf::Program;
use xdpfit_nfp::Profile;
use xdpfit_offload::rewrite::{Options, Rewritten, optimize};

use crate::differential::reference;
use crate::{Case, Features, Outcome, generate};

/// The default profile with nfp-ref's code store, which nothing in the tests overflows.
pub fn roomy_profile() -> Profile {
    let mut profile = Profile::default();
    profile.code_store = 14_000;
    profile
}

/// A generated case that `opt` fixes, and whether that takes `--port`, as every fourth does for its `.rodata`.
pub fn fixable(seed: u64, statements: usize) -> (Case, bool) {
    let port = seed % 4 == 3;
    (
        generate(
            seed,
            Features {
                statements,
                rodata: port,
                variable_map_offsets: true,
                long_idioms: !port,
                ..Features::FIXABLE
            },
        ),
        port,
    )
}

/// The case with `program`, a rewrite of its own, and the entries of the maps that remain.
pub fn with_program(case: &Case, program: Program) -> Case {
    let mut maps = case.maps.clone();
    maps.retain(|name, _| program.maps.iter().any(|map| map.name == *name));
    Case { program, maps, packets: case.packets.clone() }
}

/// Rewrites the program, and checks that the result is no larger and does what the input does: in the
/// kernel or, without root, in the interpreter. It is for the caller to ask whether all was fixed.
pub fn check(case: &Case, port: bool) -> Result<Rewritten, String> {
    let result = rewrite(case, port)?;
    compare(case, &result.program, reference)?;
    Ok(result)
}

/// The first half of [`check`].
pub fn rewrite(case: &Case, port: bool) -> Result<Rewritten, String> {
    let mut options = Options::default();
    options.port = port;
    let programs = std::slice::from_ref(&case.program);
    let optimized =
        panic::catch_unwind(|| optimize(programs, &roomy_profile(), &options)).map_err(|_| "it panics")?;
    let result = optimized.map_err(|mismatch| mismatch.to_string())?.programs.remove(0);

    let [before, after] =
        [&result.before, &result.after].map(|assessment| assessment.size.as_ref().map(|size| size.words));
    if result.before.works() && !(result.after.works() && after <= before) {
        return Err(format!("it gets worse: {before:?} words become {after:?}"));
    }
    Ok(result)
}

/// The second half of [`check`], on any engine.
pub fn compare(case: &Case, result: &Program, engine: fn(&Case) -> Option<Outcome>) -> Result<(), String> {
    let mut expected = engine(case).ok_or("the input is refused")?;
    expected.maps.retain(|name, _| result.maps.iter().any(|map| map.name == *name));
    engine(&with_program(case, result.clone()))
        .ok_or("the result is refused")?
        .check(&expected)
        .map_err(|difference| format!("it differs: {difference}"))
}
