//! Programs that share the maps of one object.

use xdpfit_bpf::Program;
use xdpfit_driver_model::{Rule, assess, assess_together};
use xdpfit_nfp::Profile;
use xdpfit_verifier_sim::Kernel;

const ADD: &str = "r1 = 1\nlock *(u32 *)(r0 + 0) += w1";
const READ: &str = "r1 = *(u32 *)(r0 + 0)";
const READ_NEIGHBOUR: &str = "r1 = *(u32 *)(r0 + 4)";
const SET: &str = "r1 = 1\n*(u64 *)(r10 - 16) = r1\nr1 = map[m]\nr2 = r10\nr2 += -4\nr3 = r10\nr3 += -16\nr4 = 0\n\
                   call bpf_map_update_elem";

fn using_value(access: &str) -> Program {
    let text = format!(
        ".map m hash key=4 value=8 entries=1\nr1 = 0\n*(u32 *)(r10 - 4) = r1\nr2 = r10\nr2 += -4\nr1 = map[m]\n\
         call bpf_map_lookup_elem\nif r0 == 0 goto done\n{access}\ndone:\nr0 = 2\nexit"
    );
    text.parse().unwrap()
}

#[test]
fn the_later_of_two_programs_that_use_a_word_in_clashing_ways_is_refused() {
    let (read, set) = (Some(Rule::CounterIsRead), Some(Rule::CounterIsSet));
    for (uses, expected) in [
        ([ADD, READ], read),
        ([READ, ADD], read),
        ([ADD, SET], set),
        ([SET, ADD], set),
        ([ADD, ADD], None),
        ([SET, READ], None),
        ([ADD, READ_NEIGHBOUR], None),
    ] {
        let (programs, profile) = (uses.map(using_value), Profile::default());
        assert!(programs.iter().all(|program| assess(program, &profile).works()), "{uses:?}");
        let together = assess_together(&programs, &profile, Kernel::Linux6_12);
        let rules =
            Vec::from_iter(together.iter().map(|one| one.findings.first().map(|finding| finding.rule)));
        assert_eq!(rules, [None, expected], "{uses:?}");
    }
}
