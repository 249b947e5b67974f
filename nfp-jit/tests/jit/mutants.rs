//! Real objects with one instruction changed, which reach forms that neither clang nor the generator makes.

use xdpfit_testkit::differential::check_mutant;

#[test]
fn a_mutant_is_refused_or_behaves_as_in_the_kernel() {
    let compare =
        |seed| check_mutant(seed).unwrap_or_else(|discrepancy| panic!("mutant {seed}: {discrepancy}"));
    let compared = (0..300).filter(|&seed| compare(seed)).count();
    assert!(compared >= 100, "only {compared} mutants were compiled");
}
