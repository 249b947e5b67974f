//! What the simulator computes, and what it refuses.
//!
//! A file in `tests/simulator` is a list of programs, each after a line `=== title`. The expected text
//! has the outcome of each, and what the static check finds in it. Unless a program branches to the done
//! address itself, it ends by passing the packet, and the outcome shows `gprA_12`.

use std::fmt::Write;

use xdpfit_nfp::sim::{Cost, Location, Step};
use xdpfit_nfp::{Gpr, Hazard, Image, Profile, Simulator, Trust, hazard};
use xdpfit_testkit::filetest;
use xdpfit_world::{ProgramKind, Verdict};

use crate::{PACKET_LENGTH, assemble, world};

const MACROS: &str = "
    .unchecked
    #define PACKET *l$index1[2]
    #macro load(register, value)
        immed[register, (value) & 0xffff]
        immed_w1[register, (value) >> 16]
    #endm
    #macro settle()
        nop
        nop
        nop
    #endm
    #macro call(helper, table)
        immed[gprB_22, 0x3fff]
        alu[gprB_22, gprB_22, AND, *l$index1]
        br[helper], defer[2]
        immed[gprA_0, table]
        load_addr[gprB_0, back#]
        back#:
    #endm
    #macro find_entry()
        settle()
        immed[*l$index0, 0]
        call(firmware_lookup#, 1)
    #endm
";

fn outcome(image: &Image, profile: &Profile, kind: ProgramKind, trust: Trust) -> String {
    let (mut world, mut result) = (world(), None);
    let before = (world.packet.bytes().to_vec(), world.maps.contents());
    let mut simulator = Simulator::new(image, profile, kind, trust).unwrap();
    let outcome = simulator.run_observed(&mut world, &mut |step: &Step| {
        result = Some(step.machine.get(Location::Gpr(Gpr::a(12))))
    });
    let mut text = match outcome {
        Ok(outcome) => outcome.verdict.to_string(),
        Err(fault) => return format!("word {}: {}", fault.word, fault.problem),
    };
    let mut add = |shown: bool, detail: String| text.extend(shown.then(|| format!(", {detail}")));
    let (result, packet) = (result.unwrap().to_string(), world.packet.bytes());
    add(result != "0x????????", result);
    add(packet != before.0, format!("{} bytes {:02x?}", packet.len(), &packet[..8]));
    add(world.queue.is_some(), format!("queue {:?}", world.queue));
    add(!world.events.is_empty(), format!("{:02x?}", world.events));
    for (name, entries) in
        world.maps.contents().into_iter().filter(|(name, entries)| before.1[name] != *entries)
    {
        add(true, format!("{name} {:02x?}", entries.iter().map(|entry| &entry.value).collect::<Vec<_>>()));
    }
    text
}

#[test]
fn files() {
    filetest::run(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/simulator"), "uc", |input| {
        let mut report = String::new();
        for (title, program) in input.split("=== ").skip(1).map(|case| case.split_once('\n').unwrap()) {
            let exit = if program.contains("firmware_done#") {
                ""
            } else {
                "end#: br[firmware_done#], defer[1]\nimmed[gprA_0, 0x110000]"
            };
            let image = assemble(&format!("{MACROS}{program}\n{exit}"));
            let profile =
                Profile::built_in(if title.starts_with("corenic") { "corenic" } else { "default" }).unwrap();
            let kind = if title.starts_with("cls_bpf") { ProgramKind::Tc } else { ProgramKind::Xdp };
            let [settled, inferred] =
                [Trust::Settled, Trust::Inferred].map(|trust| outcome(&image, &profile, kind, trust));
            writeln!(report, "{title}\n    {settled}").unwrap();
            if inferred != settled {
                writeln!(report, "    with inferences: {inferred}").unwrap();
            }
            for violation in hazard::check(&image, &profile, Trust::Settled).iter().map(ToString::to_string) {
                writeln!(
                    report,
                    "    static: {}",
                    if violation == settled { "the same" } else { &violation }
                )
                .unwrap();
            }
        }
        report
    });
}

#[test]
fn costs_are_charged_to_the_instruction_that_causes_them() {
    let image = assemble(
        "mem[read32, $0, *l$index1[2], 0, 1], ctx_swap[sig1], defer[1]
         immed[gprB_22, 0x3fff]
         alu[gprB_22, gprB_22, AND, *l$index1]
         beq[firmware_done#]
         immed[*l$index0, 0]
         br[firmware_lookup#], defer[2]
         immed[gprA_0, 1]
         load_addr[gprB_0, back#]
         back#: immed[gprA_0, 0x110000]
         br[firmware_done#]",
    );
    let mut simulator =
        Simulator::new(&image, &Profile::default(), ProgramKind::Xdp, Trust::Settled).unwrap();
    let (mut steps, mut total) = (Vec::new(), Cost::default());
    let outcome = simulator.run_observed(&mut world(), &mut |step: &Step| {
        steps.push((step.word, step.cost.cycles, step.cost.waits + step.cost.helper_calls));
        total += step.cost;
    });
    let helper = (5, 0, 1);
    let expected = [
        (0, 2, 1),
        (1, 1, 0),
        (2, 1, 0),
        (3, 1, 0),
        (4, 1, 0),
        (5, 1, 0),
        (6, 1, 0),
        (7, 1, 0),
        helper,
        (8, 1, 0),
        (9, 3, 0),
    ];
    assert_eq!(steps, expected);
    assert_eq!(outcome.unwrap().cost, total);
}

#[test]
fn nothing_survives_from_one_packet_to_the_next() {
    let source = format!(
        "immed[gprB_1, 0x3fff]
         alu[gprB_1, gprB_1, AND, *l$index1]
         .if (gprB_1 == {PACKET_LENGTH})
             immed[*l$index0, 0x110000]
         .endif
         br[firmware_done#], defer[1]
         alu[gprA_0, --, B, *l$index0]"
    );
    let mut simulator =
        Simulator::new(&assemble(&source), &Profile::default(), ProgramKind::Xdp, Trust::Settled).unwrap();
    let mut world = world();
    assert_eq!(simulator.run(&mut world).unwrap().verdict, Verdict::XdpPass);
    world.receive(&[0; 20]);
    assert_eq!(
        simulator.run(&mut world).unwrap_err().problem.to_string(),
        "the verdict depends on an undefined value"
    );
}

#[test]
fn an_image_needs_its_error_correcting_code_and_padding() {
    let words = assemble("br[firmware_done#]").words().to_vec();
    let refusal = |words| {
        Simulator::new(&Image::from_words(words), &Profile::default(), ProgramKind::Xdp, Trust::Settled)
            .unwrap_err()
            .hazard
    };
    assert_eq!(refusal(words[..8].to_vec()), Hazard::NoPadding);
    for bit in 0..64 {
        assert_eq!(refusal([&[words[0] ^ 1 << bit], &words[1..]].concat()), Hazard::WrongEcc);
    }
}

#[test]
fn random_images_never_panic() {
    let mut random = fastrand::Rng::with_seed(4);
    let set_up = assemble(&format!(
        "{MACROS}\nfind_entry()\n#for N [2, 3, 4, 5, 8, 16]\nimmed[gprA_/**/N, N], gpr_wrboth\n#endloop"
    ));
    let set_up: Vec<_> = set_up.words().iter().filter_map(|&word| xdpfit_nfp::Insn::decode(word)).collect();
    for _ in 0..3000 {
        let insns = std::iter::repeat_with(|| crate::gnu::random_word(&mut random))
            .filter_map(xdpfit_nfp::Insn::decode);
        let image = Image::new(set_up.iter().copied().chain(insns.take(6)));
        let mut simulator =
            Simulator::new(&image, &Profile::default(), ProgramKind::Xdp, Trust::Inferred).unwrap();
        if let Err(fault) = simulator.run(&mut world()) {
            assert!(fault.word < image.words().len());
        }
        assert!(
            hazard::check(&image, &Profile::default(), Trust::Settled)
                .is_sorted_by_key(|violation| violation.word)
        );
    }
}
