//! A short run of what `cargo xtask differential` does at length.

use xdpfit_testkit::differential::{c, check, reference, shrunk_report};
use xdpfit_testkit::{Features, generate, skip};

#[test]
fn every_engine_agrees_on_generated_programs() {
    if !skip::is_root() {
        skip::announce("root to ask the kernel, and takes the interpreter's results as right");
    }
    let mut compared = 0;
    for seed in 0..250 {
        let case = generate(seed, Features::JIT);
        let Some(expected) = reference(&case) else { continue };
        if let Err(discrepancy) = check(&case, &expected, seed) {
            panic!("seed {seed}, shrunk:\n{}", shrunk_report(case, &discrepancy, seed));
        }
        compared += 1;
    }
    assert!(compared >= 245, "only {compared} programs were valid");
}

#[test]
fn opt_and_jit_keep_the_behaviour_of_c_programs() {
    if skip::without_tool(c::CLANG) || skip::without_tool("python3") {
        return;
    }
    let compare = |seed| {
        c::check(seed).unwrap_or_else(|found| panic!("seed {seed}: {found}\n{}", c::write(seed).source))
    };
    let compared = (0..15).filter(|&seed| compare(seed)).count();
    assert!(compared >= 10, "only {compared} programs were valid");
}
