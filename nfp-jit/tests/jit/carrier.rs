//! Images inside programs: the format, and what the driver's addition makes of sound and damaged ones.

use xdpfit_bpf::{Insn, MapDef, MapKind, Program, Reg, Slot};
use xdpfit_nfp::{Image, Profile, Trust};
use xdpfit_nfp_jit::{Carrier, Compiled, Options};
use xdpfit_testkit::differential::{reference, simulate};
use xdpfit_testkit::{Case, Features, corpus, generate, nfp_ref, skip};
use xdpfit_world::Room;

use crate::compile;

/// A program with a carrier that looks up, counts and moves the packet's start. Later releases must read it.
const VERSION_1: &str = include_str!("../carrier.v1.bpf");

fn embedded(program: &Program) -> (Program, Compiled) {
    let compiled = compile(program, &Options::default()).unwrap();
    (compiled.carrier.embed(program).unwrap(), compiled)
}

#[test]
fn a_carrier_is_found_again_and_changes_nothing() {
    for entry in corpus::all().into_iter().filter(|entry| entry.cpu != "v2") {
        let case = entry.case();
        let (program, compiled) = embedded(&case.program);
        assert_eq!(Carrier::find(&program), Ok(Some(compiled.carrier)));
        assert_eq!(Carrier::find(&case.program), Ok(None));
        assert_eq!(Carrier::strip(&program), case.program);
        let outcome = Case { program, ..case }.interpret(Room::KERNEL).unwrap();
        assert_eq!(outcome.check(&entry.kernel()), Ok(()));
    }
}

#[test]
fn version_1_still_runs() {
    let case: Case = VERSION_1.parse().unwrap();
    let carrier = Carrier::find(&case.program).unwrap().unwrap();
    let image = carrier.link(&case.program.maps, &Profile::default()).unwrap();
    let (outcome, _) = simulate(&case, &image, Trust::Settled).unwrap();
    assert_eq!(outcome.check(&case.interpret(Room::CARD).unwrap()), Ok(()));
    assert_eq!(carrier.embed(&case.program).unwrap().code, case.program.code);
}

#[test]
fn only_an_id_of_the_kernels_may_need_32_bits() {
    let relocatable =
        |label| compile(&corpus::get(label).program(), &Options::default()).unwrap().carrier.image().clone();
    let profile = Profile::default();
    assert!(relocatable("port80_count.v3").link(&profile, &[0xffff]).is_ok());
    assert!(relocatable("port80_count.v3").link(&profile, &[0x1_0000]).is_err());

    let program = ".map events perf_event_array key=4 value=4 entries=1\n*(u32 *)(r10 - 4) = 0\nr2 = map[events]\n\
                   w3 = -1\nr4 = r10\nr4 += -4\nr5 = 4\ncall bpf_perf_event_output\nr0 = 2\nexit";
    let carrier = compile(&program.parse().unwrap(), &Options::default()).unwrap().carrier;
    let image = carrier.image().link(&profile, &[0x1234_5678]).unwrap();
    let text: String = image.words().iter().map(|&word| xdpfit_nfp::gnu::disassemble(word)).collect();
    assert!(text.contains("immed[gprA_4, 0x5678]") && text.contains("immed_w1[gprA_4, 0x1234]"), "{text}");
}

#[test]
fn generated_programs_reach_a_card_that_holds_other_maps() {
    const OTHERS: usize = 3;
    if skip::without_nfp_ref() || skip::without_root() {
        return;
    }
    let cases = (0..).map(|seed| generate(seed, Features { rodata: false, statements: 12, ..Features::JIT }));
    let valid = cases.filter(|case| xdpfit_verifier_sim::verify(&case.program, &Default::default()).is_ok());
    let cases: Vec<_> = valid
        .filter_map(|case| Some((reference(&case)?, embedded(&case.program), case)))
        .take(skip::sample(4, 0..500).count())
        .collect();
    let programs = cases.iter().map(|(_, (program, _), _)| program);
    let offloads =
        nfp_ref::offload_programs_with(programs, &["--precompiled", "--maps-first", &OTHERS.to_string()]);
    for ((expected, (_, compiled), mut case), offload) in cases.into_iter().zip(offloads) {
        assert!(offload.accepted, "{}\n{case}", offload.reason);
        let tagged = compiled.carrier.image().to_words();
        assert_eq!(offload.image.len(), tagged.len());
        for ((received, own), tagged) in offload.image.iter().zip(compiled.image.words()).zip(tagged) {
            assert!(received == own || tagged >> 56 >= 9, "{received:#x} for {own:#x}\n{case}");
        }
        // The simulator numbers tables as the device does.
        let others = (0..OTHERS).map(|index| MapDef::new(&format!("other{index}"), MapKind::HASH, 4, 4, 1));
        case.program.maps.splice(0..0, others);
        let (mut outcome, _) = simulate(&case, &Image::from_words(offload.image), Trust::Settled).unwrap();
        outcome.maps.retain(|name, entries| !name.starts_with("other") || !entries.is_empty());
        assert_eq!(outcome.check(&expected.on_card()), Ok(()), "{case}");
    }
}

/// The items of the fixture's carrier, to be damaged. Its one map is item 3, and its words start at item 8.
struct Items(Vec<u64>);

impl Items {
    const MAP: usize = 3;
    const WORDS: usize = 8;

    fn slot(position: usize) -> Slot {
        Slot(2 + 2 * position as u32)
    }

    fn of(program: &Program) -> Self {
        let body = program.code[Slot(1)].target().unwrap();
        let value = |(_, insn)| if let Insn::LoadImm64 { value, .. } = insn { value } else { 0 };
        Self(program.code.range(Self::slot(0)..body).map(value).collect())
    }

    fn word_with_tag(&mut self, tag: u64) -> &mut u64 {
        self.0[Self::WORDS..].iter_mut().find(|word| **word >> 56 == tag).unwrap()
    }

    fn with_right_checksum(mut self) -> Self {
        self.0[1] &= 0xffff_ffff;
        let bytes: Vec<u8> = self.0.iter().flat_map(|item| item.to_le_bytes()).collect();
        self.0[1] |= u64::from(crc32fast::hash(&bytes)) << 32;
        self
    }

    fn put_in(&self, program: &Program) -> Program {
        let mut damaged = program.clone();
        for (position, &value) in self.0.iter().enumerate().filter(|&(position, _)| position != Self::MAP) {
            damaged.code.replace(Self::slot(position), Insn::LoadImm64 { dst: Reg::R0, value });
        }
        damaged
    }
}

type Damage = fn(&mut Items);

/// Each kind of damage that a right checksum would hide, with the driver's words for it.
const DAMAGE: [(&str, Damage); 19] = [
    ("has version 2", |items| items.0[0] += 1),
    ("not what its header says", |items| items.0[0] += 1 << 16),
    ("not what its header says", |items| items.0[0] |= 0xffff << 32),
    ("bytes of stack", |items| items.0[0] |= 0x4000 << 48),
    ("needs capabilities", |items| items.0[1] |= 1 << 9),
    ("adjust_head: min_offset 44", |items| items.0[2] += 1),
    ("another type or size", |items| items.0[Items::MAP + 1] += 1 << 16),
    ("past the end of its values", |items| items.0[Items::MAP + 3] |= 1 << 40),
    ("is a counter, and is also loaded", |items| items.0[Items::MAP + 2] |= items.0[Items::MAP + 3]),
    ("belong to no instruction", |items| items.0[Items::WORDS] |= 1 << 50),
    ("tag that does not suit it", |items| *items.word_with_tag(1) += 1 << 56),
    ("tag that does not suit it", |items| *items.word_with_tag(1) -= 1 << 56),
    ("tag that does not suit it", |items| *items.word_with_tag(0) |= 0xff << 56),
    ("tag that does not suit it", |items| *items.word_with_tag(9) += 1 << 56),
    ("branches outside the image", |items| *items.word_with_tag(1) |= 1 << 34),
    ("address outside the image", |items| *items.word_with_tag(8) |= 1 << 27),
    ("helper that the firmware lacks", |items| *items.word_with_tag(7) += 4 << 22),
    ("map that is not listed", |items| *items.word_with_tag(9) |= 1 << 20),
    ("is not padding", |items| *items.0.last_mut().unwrap() ^= 1),
];

/// The fixture with one bit of its carrier changed, for each seed.
fn flipped(program: &Program, seeds: std::ops::Range<u64>) -> impl Iterator<Item = Items> {
    seeds.map(|seed| {
        let (mut rng, mut items) = (fastrand::Rng::with_seed(seed), Items::of(program));
        let position = rng.choice(Vec::from_iter((0..items.0.len()).filter(|&at| at != Items::MAP))).unwrap();
        items.0[position] ^= 1 << rng.u32(..64);
        items
    })
}

#[test]
fn any_changed_bit_is_noticed_and_none_makes_the_reader_panic() {
    let program: Program = VERSION_1.parse().unwrap();
    for items in flipped(&program, 0..2000) {
        assert!(Carrier::find(&items.put_in(&program)).is_err());
        if let Ok(Some(carrier)) = Carrier::find(&items.with_right_checksum().put_in(&program)) {
            _ = carrier.link(&program.maps, &Profile::default());
        }
    }
}

#[test]
fn the_driver_refuses_damaged_carriers_and_survives() {
    if skip::without_nfp_ref() {
        return;
    }
    let program: Program = VERSION_1.parse().unwrap();
    let damaged = |damage: Damage| {
        let mut items = Items::of(&program);
        damage(&mut items);
        items.with_right_checksum().put_in(&program)
    };
    let replaced = |slot, insn| {
        let mut changed = program.clone();
        changed.code.replace(slot, insn);
        changed
    };
    let mut cases = Vec::from(DAMAGE.map(|(message, damage)| (message, damaged(damage))));
    let endless = damaged(|items| {
        let nop = *items.0.last().unwrap();
        items.0.iter_mut().rev().take(12).for_each(|word| *word = nop);
    });
    cases.extend([
        ("runs on into the padding", endless),
        (
            "not what its header says",
            replaced(Items::slot(Items::MAP), Insn::LoadImm64 { dst: Reg::R0, value: 0xdead }),
        ),
        ("out of place", replaced(Items::slot(Items::WORDS + 1), program.code[Items::slot(Items::MAP)])),
    ]);
    cases.extend(flipped(&program, 0..20).map(|items| ("precompiled image refused", items.put_in(&program))));
    let arbitrary: Vec<Program> =
        flipped(&program, 0..60).map(|items| items.with_right_checksum().put_in(&program)).collect();

    let all = cases.iter().map(|(_, program)| program).chain(&arbitrary).chain([&program]);
    let offloads = nfp_ref::offload_programs_with(all, &["--precompiled"]);
    for ((message, _), offload) in cases.iter().zip(&offloads) {
        assert!(!offload.accepted && offload.reason.contains(message), "{message}: {}", offload.reason);
    }
    assert!(
        offloads
            .iter()
            .all(|offload| offload.accepted || offload.reason.contains("precompiled image refused"))
    );
    assert!(offloads.last().unwrap().accepted);
}
