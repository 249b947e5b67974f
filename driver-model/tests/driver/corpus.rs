use std::collections::BTreeSet;

use xdpfit_driver_model::Rule;
use xdpfit_testkit::corpus;

use crate::assess_for_nfp_ref;

#[test]
fn every_instruction_of_the_corpus_takes_the_recorded_words() {
    for entry in corpus::accepted() {
        let (program, recorded) = (entry.program(), entry.driver());
        let assessment = assess_for_nfp_ref(&program);
        assert!(assessment.works(), "{}: {assessment:?}", entry.label());
        let size = assessment.size.unwrap();
        assert_eq!(size.by_slot, recorded.words_by_slot(&program.code), "{}", entry.label());
        assert_eq!(size.words as usize, recorded.nfp_insns, "{}", entry.label());
        assert_eq!(size.words_zext_all as usize, entry.driver_zext_all().nfp_insns, "{}", entry.label());
    }
}

#[test]
fn each_refused_program_breaks_the_rules_that_its_comment_names() {
    for entry in corpus::refused() {
        let expected: &[Rule] = match (&*entry.name, entry.cpu) {
            ("class_limits", _) => &[Rule::VariableStackOffset],
            ("ecmp_modulo", _) => &[Rule::Remainder],
            ("flow_table", "v2") => &[Rule::CallerFrameByte],
            // The two ports are loaded through pointers that are equal on the last path only.
            ("flow_table", _) => &[Rule::CallerFrameByte, Rule::SharedPacketRead],
            ("mac_allowlist", _) => &[Rule::ArgumentNotOnStack],
            ("pcp_to_dscp", _) => &[Rule::GlobalData],
            ("port_block", _) => &[Rule::VariableDivisor],
            ("proto_stats", _) => &[Rule::AtomicOperation],
            ("sensor_range", _) => &[Rule::ByteSwap, Rule::SignExtendingLoad],
            ("sketch_mul64", _) => &[Rule::WideMultiply],
            (other, _) => panic!("say which rules {other} breaks"),
        };
        let assessment = assess_for_nfp_ref(&entry.program());
        let broken = BTreeSet::from_iter(assessment.findings.iter().map(|finding| finding.rule));
        assert_eq!(Vec::from_iter(broken), expected, "{}", entry.label());
        assert!(!entry.driver().accepted && !assessment.offloadable() && assessment.image_size().is_none());
    }
}
