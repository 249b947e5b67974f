//! Verdicts, steps and marks against what real kernels gave.

use xdpfit_bpf::Object;
use xdpfit_loader::{Build, BuiltIn, TestRun};
use xdpfit_testkit::mutants::{Recording, corpus_and_mutants};
use xdpfit_testkit::{conformance, corpus, files_in, read, skip};
use xdpfit_verifier_sim::{Kernel, Options, marks, verify};

const LIBXDP_OBJECTS: &str = "/usr/lib/x86_64-linux-gnu/bpf";

fn old() -> Options {
    Options::for_kernel(Kernel::Linux6_12)
}

#[test]
fn the_corpus_and_its_mutants_get_the_recorded_verdicts_and_steps() {
    let Recording { mutants, reference, host } = Recording::read();
    let mut refused = 0;
    for (index, (label, program)) in corpus_and_mutants(mutants).enumerate() {
        let (reference, host) = (reference.steps[index], host.steps[index]);
        let steps = verify(&program, &old()).map(|facts| facts.steps());
        assert_eq!(steps.as_ref().ok(), reference.as_ref(), "{label}: {steps:?}");
        let verdict = verify(&program, &Options::default()).map(drop);
        assert!(
            [reference, host].iter().any(|steps| steps.is_some() == verdict.is_ok()),
            "{label}: {verdict:?}"
        );
        refused += usize::from(verdict.is_err());
    }
    assert!(mutants >= 500 && refused > mutants / 4, "{refused} of {mutants} mutants are refused");
}

#[test]
fn the_running_kernel_accepts_every_mutant_that_we_accept_for_6_12() {
    if skip::without_root() {
        return;
    }
    for (label, program) in corpus_and_mutants(200).filter(|(_, program)| verify(program, &old()).is_ok()) {
        TestRun::load(&program).unwrap_or_else(|error| panic!("{label}: {error}"));
    }
}

#[test]
fn the_marks_are_fewer_than_the_kernels_and_among_them() {
    for entry in corpus::accepted() {
        let (program, recorded) = (entry.program(), entry.driver().zext);
        let modelled: Vec<u32> =
            verify(&program, &old()).unwrap().kernel_marks().iter().map(|slot| slot.0).collect();
        assert_eq!(modelled, recorded, "{}", entry.label());

        let ours = marks(&program, &verify(&program, &Options::default()).unwrap());
        assert!(ours.iter().all(|(slot, _)| recorded.contains(&slot.0)), "{}", entry.label());
        assert!(ours.iter().len() < recorded.len(), "{}", entry.label());
    }
}

#[test]
fn the_conformance_programs_get_the_running_kernels_verdict() {
    let Some(vectors) = conformance::vectors().filter(|_| !skip::without_root()) else { return };
    for vector in vectors {
        let ours = verify(&vector.case.program, &Options::default()).map(drop);
        assert_eq!(ours.is_ok(), TestRun::load(&vector.case.program).is_ok(), "{}: {ours:?}", vector.name);
    }
}

fn assert_verifies(name: &str, object: &[u8]) -> usize {
    let programs = Object::parse(object).unwrap().programs;
    for (program, options) in
        programs.iter().flat_map(|program| [(program, old()), (program, Options::default())])
    {
        verify(program, &options)
            .unwrap_or_else(|refusal| panic!("{name} on {:?}: {refusal}", options.kernel));
    }
    programs.len()
}

#[test]
fn the_built_in_programs_verify() {
    for (built_in, build) in
        BuiltIn::offloadable().iter().flat_map(|built_in| Build::BOTH.map(|build| (built_in, build)))
    {
        assert_eq!(assert_verifies(built_in.name(), built_in.object(build)), 1);
    }
}

#[test]
fn the_programs_of_libxdp_verify() {
    if skip::without_file(LIBXDP_OBJECTS) {
        return;
    }
    let objects = files_in(LIBXDP_OBJECTS.as_ref(), "o");
    let programs: usize =
        objects.iter().map(|path| assert_verifies(&path.to_string_lossy(), &read(path))).sum();
    assert!(programs >= 10);
}

/// The model of the running kernel, if there is one.
pub(crate) fn running() -> Option<Kernel> {
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().parse().ok();
    if kernel.is_none() {
        skip::announce("Linux 6.12 or 7.3");
    }
    kernel
}

#[test]
fn timers_get_the_running_kernels_verdict() {
    if skip::without_tool(crate::advice::CLANG) || skip::without_root() {
        return;
    }
    for program in crate::advice::compile("timers", "v3", []) {
        let (ours, is_good) = (verify(&program, &old()).map(drop), !program.name.starts_with("bad"));
        assert_eq!(ours.is_ok(), is_good, "{}: {ours:?}", program.name);
        assert_eq!(TestRun::load(&program).is_ok(), is_good, "{}", program.name);
    }
}
