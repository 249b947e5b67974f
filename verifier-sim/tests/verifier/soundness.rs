//! Whatever is accepted runs without a fault, and as the facts, the ranges and the marks say.

use xdpfit_bpf::{Program, Reg, Slot};
use xdpfit_testkit::mutants::mutant;
use xdpfit_testkit::{Case, Features, corpus, generate};
use xdpfit_verifier_sim::{Kernel, Options, Ranges, verify, verify_observed};
use xdpfit_world::Room;

use crate::execution::{check_facts, check_marks, run_poisoned};

/// Checks `case` under each kernel's rules, and says under how many it is accepted.
fn check(label: &str, case: &Case) -> usize {
    let options = [Options::default(), Options::for_kernel(Kernel::Linux6_12)];
    let accepted: Vec<_> = options.iter().filter_map(|options| verify(&case.program, options).ok()).collect();
    for facts in &accepted {
        check_facts(case, facts)
            .and(check_marks(case, facts))
            .unwrap_or_else(|error| panic!("{label}: {error}"));
    }
    accepted.len()
}

#[test]
fn the_corpus_runs_as_claimed() {
    for entry in corpus::all() {
        assert_eq!(check(&entry.label(), &entry.case()), 2);
    }
}

#[test]
fn generated_programs_and_their_mutants_run_as_claimed() {
    let mut accepted_mutants = 0;
    for seed in 0..150 {
        let case = generate(seed, Features::ALL);
        assert_eq!(check(&format!("seed {seed}"), &case), 2, "seed {seed}");
        let case = Case { program: mutant(&case.program, seed), ..case };
        accepted_mutants += check(&format!("mutant {seed}"), &case) / 2;
    }
    assert!(accepted_mutants > 50);
}

#[test]
fn poisoning_does_show_a_missing_mark() {
    let case = corpus::get("port80_count.v2").case();
    let facts = verify(&case.program, &Options::default()).unwrap();
    let expected = case.interpret(Room::KERNEL).unwrap();
    assert!(run_poisoned(&case, &facts, |_| false).and_then(|outcome| outcome.check(&expected)).is_err());
}

#[test]
fn ranges_bound_a_loop_counter_and_a_spill() {
    let program: Program = "
            r6 = 0
        again:
            *(u64 *)(r10 - 8) = r6
            call bpf_get_prandom_u32
            r6 = *(u64 *)(r10 - 8)
            r6 += 4
            if r6 != 400 goto again
            exit"
        .parse()
        .unwrap();
    let ranges = Ranges::new(&program, &verify(&program, &Options::default()).unwrap());
    let counter = ranges.before(Slot(4), Reg::R6);
    assert_eq!((counter.umin(), counter.umax(), counter.bits().possible() & 3), (0, 396, 0));
    assert_eq!(ranges.before(Slot(6), Reg::R6).as_constant(), Some(400));
    assert_eq!(ranges.before(Slot(6), Reg::R0).umax(), u64::from(u32::MAX));
}

/// The driver specializes such a shift by what it saw, and so gets the pruned path wrong.
#[test]
fn ranges_cover_a_value_that_pruning_hides_from_an_observer() {
    let program: Program = "
            r6 = 40
            call bpf_ktime_get_ns
            if r0 == 0 goto shift
            r6 = 3
            r1 = 0      ; It takes eight steps to earn a checkpoint.
            r2 = 0
            call bpf_ktime_get_ns
        shift:
            r0 <<= r6
            exit"
        .parse()
        .unwrap();
    let (shift, mut options) = (Slot(7), Options::for_kernel(Kernel::Linux6_12));
    let observe = |options: &Options| {
        let mut most = 0;
        let facts = verify_observed(&program, options, &mut |visit| {
            if visit.slot() == shift {
                most = most.max(visit.reg(Reg::R6).scalar().unwrap().umax());
            }
        });
        (most, facts.unwrap())
    };
    let (most, facts) = observe(&options);
    assert_eq!((most, Ranges::new(&program, &facts).before(shift, Reg::R6).umax()), (3, 40));
    options.always_precise.insert((shift, Reg::R6));
    assert_eq!(observe(&options).0, 40);
}
