use xdpfit_testkit::{Features, generate, nfp_ref, skip};

use crate::assess_for_nfp_ref;

/// `cargo xtask accuracy` does the same for many more.
#[test]
fn generated_programs_get_the_real_verdict_and_size_and_no_wrong_code_goes_unreported() {
    if skip::without_nfp_ref() {
        return;
    }
    let with_blockers = Features { statements: 4, ..Features::FIXABLE };
    let cases = Vec::from_iter(
        (0..120).map(|seed| generate(seed, if seed < 80 { Features::DRIVER } else { with_blockers })),
    );
    let results = nfp_ref::offload_programs(cases.iter().map(|case| &case.program), false);
    for (seed, (case, real)) in cases.iter().zip(results).enumerate() {
        let assessment = assess_for_nfp_ref(&case.program);
        assert_eq!(assessment.offloadable(), real.accepted, "seed {seed}: {} {assessment:?}", real.reason);
        if let Some(size) = assessment.image_size() {
            assert_eq!(size.by_slot, real.words_by_slot(&case.program.code), "seed {seed}");
        }
        if assessment.works() {
            assert_eq!(real.check_image(case), Ok(()), "seed {seed}");
            // The model does not tell apart the last two ways in which `bpf_xdp_adjust_head` can fail.
            assert_eq!(crate::cycles::check(case, &real, 6), Ok(()), "seed {seed}");
        }
    }
}
