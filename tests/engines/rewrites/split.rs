//! A split program against the original, in the kernel: the card's half, then the host's on what that passes.

use xdpfit_bpf::Program;
use xdpfit_nfp::Profile;
use xdpfit_offload::rewrite::Options;
use xdpfit_offload::split::{Split, is_hand_over, on_card, split};
use xdpfit_testkit::differential::reference;
use xdpfit_testkit::rewritten::{fixable, rewrite, with_program};
use xdpfit_testkit::{Case, Fate, skip};
use xdpfit_world::{ProgramKind, Verdict};

fn is_passed(fate: &Fate) -> bool {
    fate.verdict == Verdict::new(ProgramKind::Xdp, 2)
}

/// Runs one half, with the entries of the maps that it has or has twins of.
fn run(case: &Case, half: &Program, packets: Vec<Vec<u8>>) -> Vec<Fate> {
    let mut case = Case { packets, ..case.clone() };
    case.maps.extend(case.maps.clone().into_iter().map(|(name, entries)| (name + "_card", entries)));
    reference(&with_program(&case, half.clone())).expect("the kernel takes it").packets
}

/// The fate of each packet, and the hand-overs among what the card passed.
fn run_both(case: &Case, split: &Split) -> (Vec<Fate>, Vec<Vec<u8>>) {
    let mut fates = run(case, &on_card(&split.optimized.programs[0].program), case.packets.clone());
    let passed = Vec::from_iter(fates.iter().filter(|fate| is_passed(fate)).map(|fate| fate.data.clone()));
    let on_host = run(case, &split.hosts[0].as_ref().unwrap().program, passed.clone());
    fates.iter_mut().filter(|fate| is_passed(fate)).zip(on_host).for_each(|(fate, last)| *fate = last);
    (fates, passed.into_iter().filter(|packet| is_hand_over(packet)).collect())
}

fn assert_same(label: &str, case: &Case, found: &[Fate]) {
    let outline =
        |fates: &[Fate]| Vec::from_iter(fates.iter().map(|fate| (fate.verdict, hex::encode(&fate.data))));
    assert_eq!(outline(found), outline(&reference(case).unwrap().packets), "{label}");
}

/// Each is given a code store that is too short for it, so that it is cut wherever its state may be.
#[test]
fn generated_programs_are_split_and_no_packet_poses_as_a_hand_over() {
    let (mut splits, mut hand_overs) = (0, 0);
    let seeds = Vec::from_iter(skip::sample(2, 0..20));
    for &seed in &seeds {
        let (mut case, port) = fixable(seed, 40);
        let (mut options, mut profile) = (Options::default(), Profile::default());
        let whole = rewrite(&case, port).unwrap().after.size.unwrap().words as usize;
        (options.port, profile.code_store) = (port, whole * 3 / 4);
        let label = format!("seed {seed}");
        let split = split(std::slice::from_ref(&case.program), &profile, &options)
            .unwrap_or_else(|error| panic!("{label}: {error}"));
        if split.hosts[0].is_none() || split.optimized.layout.map_names().any(|name| name.ends_with("_0")) {
            continue;
        }
        assert!(split.optimized.programs[0].after.works(), "{label}");
        let (fates, mut forgeries) = run_both(&case, &split);
        assert_same(&label, &case, &fates);
        (splits, hand_overs) = (splits + 1, hand_overs + forgeries.len());

        case.packets.append(&mut forgeries);
        assert_same(&label, &case, &run_both(&case, &split).0);
    }
    assert!(
        4 * splits >= seeds.len() && hand_overs >= seeds.len(),
        "{splits} programs handed {hand_overs} packets over"
    );
}
