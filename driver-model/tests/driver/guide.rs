//! The examples of `xdpfit explain`, which are also the proofs of the rules.
//!
//! `recorded/guide.json` has what the real driver made of each. To renew it, run these tests with
//! `XDPFIT_NFP_REF=1 XDPFIT_BLESS=1`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use xdpfit_bpf::Program;
use xdpfit_driver_model::{Effect, Guide, Rule, assess, surprises};
use xdpfit_nfp::Profile;
use xdpfit_testkit::nfp_ref::{self, Offload};
use xdpfit_testkit::{Case, filetest, read, root, skip};
use xdpfit_verifier_sim::Category;

/// nfp-ref is given bare instructions here, and so no function types or section name; and it has one
/// firmware. The end-to-end tests put objects for the first two rules through it.
const BEYOND_NFP_REF: [Rule; 5] =
    [Rule::ForeignMemory, Rule::NotForDevice, Rule::MultiBuffer, Rule::MissingInFirmware, Rule::CodeStore];

/// The faulty program, then the fixed one.
fn examples(guide: &Guide) -> [Program; 2] {
    [guide.faulty_example(), guide.mended_example()]
        .map(|text| text.parse().unwrap_or_else(|error| panic!("{}: {error}", guide.code)))
}

fn rules_with_recordings() -> impl Iterator<Item = Rule> {
    Rule::ALL
        .iter()
        .copied()
        .filter(|rule| !BEYOND_NFP_REF.contains(rule) && rule.effect() != Effect::Surprise)
}

fn recording_path() -> PathBuf {
    root().join("driver-model/tests/recorded/guide.json")
}

fn recordings() -> BTreeMap<String, [Offload; 2]> {
    serde_json::from_slice(&read(&recording_path())).unwrap()
}

#[test]
fn every_code_has_a_guide() {
    let codes =
        Category::ALL.iter().map(|category| category.code()).chain(Rule::ALL.iter().map(|rule| rule.code()));
    assert_eq!(Vec::from_iter(Guide::all().map(|guide| &*guide.code)), Vec::from_iter(codes));
    assert!(Guide::all().all(|guide| !guide.summary.is_empty()));
}

#[test]
fn each_faulty_example_has_its_own_fault_and_each_fixed_one_has_none() {
    for guide in Guide::all() {
        let [faulty, fixed] = examples(guide).map(|program| {
            let mut assessment = assess(&program, &guide.example_profile());
            assessment.findings.extend(surprises(&program));
            assessment
        });
        assert!(fixed.works(), "{}: {fixed:?}", guide.code);
        let Some(rule) = Rule::from_code(&guide.code) else {
            assert_eq!(faulty.refusal.map(|refusal| refusal.reason.category().code()), Some(&*guide.code));
            continue;
        };
        let mut expected = BTreeSet::from([rule]);
        expected.extend((rule == Rule::FinalLongJump).then_some(Rule::NewJump));
        let broken = BTreeSet::from_iter(faulty.findings.iter().map(|finding| finding.rule));
        assert_eq!((faulty.refusal, broken), (None, expected), "{}", guide.code);
    }
}

#[test]
fn the_driver_does_to_each_example_what_its_rule_says() {
    let recordings = recordings();
    for rule in rules_with_recordings() {
        let [faulty, fixed] = &recordings[rule.code()];
        let effect = match faulty {
            Offload { accepted: true, .. } => Effect::WrongCode,
            Offload { reason, .. } if reason.contains("crashed") => Effect::Crash,
            _ => Effect::Refused,
        };
        assert_eq!((effect, fixed.accepted), (rule.effect(), true), "{}: {}", rule.code(), fixed.reason);
        for (program, real) in examples(rule.guide()).iter().zip([faulty, fixed]) {
            let words =
                assess(program, &Profile::default()).image_size().map_or(0, |size| size.words as usize);
            assert_eq!(words, real.nfp_insns, "{}", rule.code());
        }
    }
}

#[test]
fn the_drivers_image_is_wrong_for_each_faulty_example_and_right_for_the_fixed_one() {
    let mut recordings = recordings();
    let mut rng = fastrand::Rng::with_seed(4);
    let packets =
        Vec::from_iter((0..64).map(|index| Vec::from_iter((0..[60, 300][index % 2]).map(|_| rng.u8(..)))));
    for rule in Rule::ALL.iter().filter(|rule| rule.effect() == Effect::WrongCode) {
        let [faulty, fixed] = examples(rule.guide()).map(|program| Case {
            program,
            maps: BTreeMap::new(),
            packets: packets.clone(),
        });
        let [wrong, right] = recordings.remove(rule.code()).unwrap();
        assert!(wrong.check_image(&faulty).is_err(), "{}: the driver's code is right", rule.code());
        assert_eq!(right.check_image(&fixed), Ok(()), "{}", rule.code());
    }
}

#[test]
fn the_recordings_are_those_of_the_real_driver() {
    if skip::without_nfp_ref() {
        return;
    }
    let programs = Vec::from_iter(rules_with_recordings().flat_map(|rule| examples(rule.guide())));
    let mut results = nfp_ref::offload_programs(&programs, false).into_iter();
    let mut fresh = BTreeMap::new();
    for rule in rules_with_recordings() {
        let mut essentials = || {
            let Offload { accepted, reason, nfp_insns, mut image, .. } = results.next().unwrap();
            image.retain(|_| rule.effect() == Effect::WrongCode);
            Offload { accepted, reason, nfp_insns, image, ..Offload::default() }
        };
        fresh.insert(rule.code().to_owned(), [essentials(), essentials()]);
    }
    if filetest::is_blessing() {
        let lines = fresh.iter().map(|(code, pair)| format!("\"{code}\": {}", serde_json::json!(pair)));
        std::fs::write(recording_path(), format!("{{\n{}\n}}\n", Vec::from_iter(lines).join(",\n"))).unwrap();
    }
    assert_eq!(fresh, recordings());
}
