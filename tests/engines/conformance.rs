//! Alan Jowett's bpf_conformance vectors, where a copy lies beside the repository.

use xdpfit_testkit::{conformance, differential, skip};
use xdpfit_verifier_sim::verify;
use xdpfit_world::{Room, Verdict};

#[test]
fn every_vector_that_linux_accepts_gives_its_result_on_every_engine() {
    let Some(vectors) = conformance::vectors() else { return };
    let (mut failures, mut refused) = (Vec::new(), Vec::new());
    for (seed, vector) in (0..).zip(&vectors) {
        let (name, case) = (&vector.name, &vector.case);
        let is_valid = verify(&case.program, &Default::default()).is_ok();
        if skip::is_root() {
            assert_eq!(
                case.run_in_kernel().is_ok(),
                is_valid,
                "{name}: the verifier's verdict is not the kernel's"
            );
        }
        if !is_valid {
            refused.push(name);
            continue;
        }
        let outcome = case.interpret(Room::KERNEL).unwrap_or_else(|fault| panic!("{name}: {fault}"));
        let fate = &outcome.packets[0];
        assert_eq!((fate.verdict, &fate.data[..8]), (Verdict::XdpTx, &vector.result[..]), "{name}");
        failures.extend(
            differential::check(case, &outcome, seed)
                .err()
                .map(|discrepancy| format!("{name}: {discrepancy}")),
        );
    }
    assert!(failures.is_empty(), "{failures:#?}");
    // Linux refuses constant shifts that are out of range, and an indirect call.
    assert!(refused.len() <= 7 && vectors.len() > 180, "{refused:?} of {}", vectors.len());
}
