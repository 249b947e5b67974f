use std::process::Command;

use xdpfit_bpf::{Insn, Object, Program, Width};
use xdpfit_loader::{Build, BuiltIn, TestRun};
use xdpfit_testkit::{Case, files_in, nfp_ref, root, skip};
use xdpfit_verifier_sim::{Kernel, Options, STEP_LIMIT, verify};
use xdpfit_world::Room;

const CORE_NIC_WORDS: usize = 2560;

fn program(built_in: BuiltIn, build: Build) -> Program {
    Object::parse(built_in.object(build)).unwrap().programs.remove(0)
}

fn every_build() -> impl Iterator<Item = (BuiltIn, Build)> {
    BuiltIn::all().flat_map(|built_in| Build::BOTH.map(|build| (built_in, build)))
}

#[test]
fn the_objects_were_built_from_these_sources() {
    let sums = Command::new("sha256sum")
        .args(["--check", "--quiet", "loader/objects/SHA256SUMS"])
        .current_dir(root())
        .output();
    let sums = sums.unwrap();
    let stale = String::from_utf8_lossy(&sums.stdout);
    assert!(sums.status.success(), "the objects are stale; run `cargo xtask build-ebpf`\n{stale}");
    let compiled_forms = every_build().filter(|(built_in, _)| built_in.is_filter()).count();
    assert_eq!(files_in(&root().join("loader/objects"), "o").len(), every_build().count() + compiled_forms);
}

#[test]
fn alu32_is_on_in_one_build_and_off_in_the_other() {
    for (built_in, build) in every_build() {
        let is_narrow = |(_, insn)| {
            matches!(insn, Insn::Alu { width: Width::W32, .. } | Insn::Branch { width: Width::W32, .. })
        };
        assert_eq!(
            program(built_in, build).code.iter().any(is_narrow),
            build == Build::V3,
            "{built_in:?} {build}"
        );
    }
}

#[test]
fn each_form_of_the_checksum_is_what_its_name_says() {
    for build in Build::BOTH {
        let shape = |name| {
            let program = program(BuiltIn::find(name).unwrap().0, build);
            let jumps_back =
                program.code.iter().any(|(slot, insn)| insn.target().is_some_and(|target| target <= slot));
            (jumps_back, program.functions.len())
        };
        assert_eq!(
            ["checksum_loop", "checksum_unrolled", "checksum_call"].map(shape),
            [(true, 1), (false, 1), (true, 2)]
        );
    }
}

#[test]
fn the_checksums_are_right() {
    let mut random = fastrand::Rng::with_seed(3);
    let frame: Vec<_> = (0..1514).map(|_| random.u8(..)).collect();
    for (name, covered) in [("checksum_loop", 1514), ("checksum_call", 1514), ("checksum_unrolled", 64)] {
        let sum =
            |bytes: &[u8]| bytes.iter().fold(0u32, |sum, &byte| sum.rotate_left(1).wrapping_add(byte.into()));
        let total = u64::from(sum(&frame[..covered])) + u64::from(sum(&frame[..64]));
        for build in Build::BOTH {
            let program = program(BuiltIn::find(name).unwrap().0, build);
            let case = Case {
                program,
                maps: Default::default(),
                packets: vec![frame.clone(), frame[..64].to_vec()],
            };
            assert_eq!(
                case.interpret(Room::KERNEL).unwrap().maps["checksum_total"][0].value,
                total.to_ne_bytes(),
                "{name} {build}"
            );
        }
    }
}

#[test]
fn no_object_names_a_path_of_the_machine_that_built_it() {
    for (built_in, build) in every_build() {
        let program = program(built_in, build);
        assert!(program.lines.values().any(|line| !line.text.is_empty()), "{built_in:?} has no source lines");
        let absolute = program.lines.values().find(|line| line.file.starts_with('/'));
        assert_eq!(absolute, None);
    }
}

#[test]
fn the_kernel_accepts_every_one() {
    if skip::without_root() {
        return;
    }
    for (built_in, build) in every_build() {
        if let Err(error) = TestRun::load(&program(built_in, build)) {
            panic!("{built_in:?} {build}: {error}");
        }
    }
}

/// Newer kernels need far fewer steps, so the one that runs the tests may not notice.
#[test]
fn every_one_stays_well_within_the_step_limit_of_linux_6_12() {
    for (built_in, build) in every_build() {
        let steps = verify(&program(built_in, build), &Options::for_kernel(Kernel::Linux6_12))
            .map(|facts| facts.steps());
        assert!(steps.as_ref().is_ok_and(|&steps| steps < STEP_LIMIT / 4), "{built_in:?} {build}: {steps:?}");
    }
}

#[test]
fn the_driver_accepts_the_offloadable_ones_and_they_fit() {
    if skip::without_nfp_ref() {
        return;
    }
    let names =
        BuiltIn::offloadable().iter().flat_map(|built_in| Build::BOTH.map(|build| built_in.full_name(build)));
    let results = nfp_ref::offload(names.map(|name| root().join(format!("loader/objects/{name}.o"))), false);
    assert_eq!(results.len(), 2 * BuiltIn::offloadable().len());
    for result in results {
        assert!(
            result.accepted && result.nfp_insns <= CORE_NIC_WORDS,
            "{:?}: {}",
            result.file,
            result.reason
        );
    }
}
