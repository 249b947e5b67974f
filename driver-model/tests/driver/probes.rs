//! The files of `probes/`: a program, then the words that the real driver spends on each instruction.
//!
//! A line `; finds CODE...` names the rules that the program breaks. To fill in a new file, run
//! `XDPFIT_NFP_REF=1 XDPFIT_BLESS=1 cargo test -p xdpfit-offload real_driver`.

use std::cell::RefCell;
use std::collections::BTreeSet;

use xdpfit_bpf::Program;
use xdpfit_testkit::filetest::{self, FileTest};
use xdpfit_testkit::{nfp_ref, root, skip};

use crate::assess_for_nfp_ref;

fn each_probe(test: impl Fn(&FileTest, Program) -> Result<(), String>) {
    filetest::each(root().join("driver-model/tests/probes"), "bpf", |file| {
        test(file, file.input.parse().map_err(|error| format!("{error}"))?)
    });
}

/// Given the words in all and by slot, unless the program is refused.
fn listing(program: &Program, size: Option<(usize, Vec<u32>)>) -> String {
    let Some((total, by_slot)) = size else { return "refused".to_owned() };
    let lines = program
        .code
        .iter()
        .map(|(slot, insn)| format!("{:3}  {}\n", by_slot[slot.index()], program.describe(insn)));
    lines.chain([format!("{total:3}  in all")]).collect()
}

#[test]
fn the_model_gives_each_probe_its_recorded_words_and_its_findings() {
    each_probe(|file, program| {
        let assessment = assess_for_nfp_ref(&program);
        let expected = file
            .input
            .lines()
            .filter_map(|line| line.strip_prefix("; finds "))
            .flat_map(str::split_whitespace);
        let found = BTreeSet::from_iter(assessment.findings.iter().map(|finding| finding.rule.code()));
        if assessment.refusal.is_some() || found != expected.collect() {
            return Err(format!("{:?} {:?}", assessment.refusal, assessment.findings));
        }
        let modelled = listing(
            &program,
            assessment.image_size().map(|size| (size.words as usize, size.by_slot.clone())),
        );
        // Only the real driver may bless a probe.
        if modelled == file.expected.trim_end() {
            Ok(())
        } else {
            Err(format!("the model gives\n{modelled}"))
        }
    });
}

#[test]
fn the_real_driver_gives_each_probe_its_recorded_words() {
    if skip::without_nfp_ref() {
        return;
    }
    let programs = RefCell::new(Vec::new());
    each_probe(|_, program| {
        programs.borrow_mut().push(program);
        Ok(())
    });
    let results = RefCell::new(nfp_ref::offload_programs(&programs.take(), false).into_iter());
    each_probe(|file, program| {
        let real = results.borrow_mut().next().unwrap();
        file.check(&listing(
            &program,
            real.accepted.then(|| (real.nfp_insns, real.words_by_slot(&program.code))),
        ))
    });
}
