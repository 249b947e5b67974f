//! The limits on steps and pending paths, which take programs too large for a file test.

use xdpfit_bpf::Program;
use xdpfit_verifier_sim::{Kernel, Limit, Options, Reason, STEP_LIMIT, verify};

fn steps(text: &str) -> Result<u32, Reason> {
    let program: Program = text.parse().unwrap();
    let facts = verify(&program, &Options::for_kernel(Kernel::Linux6_12));
    facts.map(|facts| facts.steps()).map_err(|refusal| refusal.reason)
}

#[test]
fn the_step_limit_is_exact() {
    let count_to =
        |iterations| steps(&format!("r0 = 0 \n again: r0 += 1 \n if r0 < {iterations} goto again \n exit"));
    assert_eq!(count_to(499_999), Ok(STEP_LIMIT));
    assert_eq!(count_to(500_000), Err(Reason::UnboundedLoop { turns: 499_999, limit: Limit::Steps }));
}

#[test]
fn the_limit_on_pending_paths_is_exact() {
    let with_exits = |exits| {
        let tests = "call bpf_ktime_get_ns \n if r0 == 0 goto done \n".repeat(exits);
        steps(&format!("{tests} done: exit"))
    };
    assert!(with_exits(8192).is_ok());
    assert_eq!(with_exits(8193), Err(Reason::TooManyPaths(Limit::PendingJumps)));
}

/// Each of the 24 choices sets its own bit of R6, and then `last` uses that.
fn choices(last: &str) -> String {
    let choice = |bit| {
        format!("call bpf_ktime_get_ns \n if r0 == 0 goto skip{bit} \n r6 |= {} \n skip{bit}:", 1 << bit)
    };
    format!("r6 = 0 \n {} \n {last} \n done: exit", (0..24).map(choice).collect::<Vec<_>>().join("\n"))
}

#[test]
fn paths_multiply_only_if_their_differences_matter() {
    assert!(steps(&choices("r0 = r6")).is_ok_and(|steps| steps < 500));
    assert_eq!(steps(&choices("if r6 == -1 goto done")), Err(Reason::TooManyPaths(Limit::Steps)));
}
