//! What `opt` makes of a program, against the program itself: in the kernel, and through the real driver.

use xdpfit_offload::rewrite::Rewritten;
use xdpfit_offload::{Guide, Rule};
use xdpfit_testkit::rewritten::{check, compare, mendable, rewrite, with_program};
use xdpfit_testkit::{Case, Features, corpus, filetest, nfp_ref, root, skip};
use xdpfit_world::Room;

/// The rules whose examples no rewrite can mend.
const BEYOND_MENDING: &[Rule] = {
    use Rule::*;
    &[
        MixedPointers,
        CounterIsRead,
        CounterIsSet,
        ContextStore,
        ContextField,
        UnsupportedHelper,
        EventCpu,
        TcAction,
        MultiBuffer,
        LegacyLoadOffset,
    ]
};

fn mended(label: &str, case: &Case, port: bool) -> Rewritten {
    let result = check(case, port).unwrap_or_else(|error| panic!("{label}: {error}"));
    assert!(result.after.works(), "{label}: {:?}", result.after.findings);
    result
}

fn words(result: &Rewritten) -> u32 {
    result.after.size.as_ref().unwrap().words
}

/// Runs the real driver's image of each result on the simulator, if nfp-ref is there.
fn check_images(results: &[(String, Case, Rewritten)]) {
    if skip::without_nfp_ref() {
        return;
    }
    let offloads = nfp_ref::offload_programs(results.iter().map(|(_, _, result)| &result.program), false);
    for ((label, case, result), offload) in results.iter().zip(offloads) {
        assert!(offload.accepted, "{label}: {}", offload.reason);
        assert_eq!(offload.check_image(&with_program(case, result.program.clone())), Ok(()), "{label}");
    }
}

#[test]
fn the_corpus_is_mended_and_shrinks() {
    let (mut results, mut logarithms) = (Vec::new(), [Vec::new(), Vec::new()]);
    for entry in corpus::all() {
        let (label, case) = (entry.label(), entry.case());
        let result = mended(&label, &case, entry.name == "pcp_to_dscp");
        assert!(words(&result) <= 2560 && result.packets_compared > 20, "{label}");
        if !entry.is_refused {
            let ratio = f64::from(words(&result)) / entry.driver().nfp_insns as f64;
            logarithms[usize::from(entry.cpu == "v3")].push(ratio.ln());
        }
        results.push((label, case, result));
    }
    let [v2, v3] = logarithms.map(|all| (all.iter().sum::<f64>() / all.len() as f64).exp());
    assert!(v2 <= 0.78 && v3 <= 0.88, "the means are {v2} and {v3}");
    check_images(&results);
}

/// A short run of what `cargo xtask rewrites` does at length.
#[test]
fn generated_programs_are_mended() {
    let rewrite = |seed| {
        let (label, (case, port)) = (format!("seed {seed}"), mendable(seed, Features::MENDABLE.statements));
        let result = mended(&label, &case, port);
        (label, case, result)
    };
    // The last two spill the counter of a loop, which the verifier must still be able to follow.
    let mut results = Vec::from_iter((0..60).chain([427, 1063]).map(rewrite));
    results.retain(|(_, case, _)| !case.has_ragged_key());
    check_images(&results);
}

#[test]
fn the_example_of_each_rule_that_can_be_mended_is() {
    let (mut results, mut left) = (Vec::new(), Vec::new());
    for (guide, rule) in Guide::all().filter_map(|guide| Some((guide, Rule::from_code(&guide.code)?))) {
        let mut case: Case = guide.faulty_example().parse().unwrap();
        case.packets.extend(
            [0u8, 1, 37, 255].map(|step| Vec::from_iter((0..=255u8).map(|byte| byte.wrapping_mul(step)))),
        );
        let result = rewrite(&case, true).unwrap_or_else(|error| panic!("{}: {error}", guide.code));
        match (result.before.works(), result.after.works()) {
            // It breaks its rule only with another firmware.
            (true, _) => {}
            (_, true) => {
                // Many examples return a random number, which only the interpreter repeats.
                let outcome = compare(&case, &result.program, |case| case.interpret(Room::CARD).ok());
                assert_eq!(outcome, Ok(()), "{}", guide.code);
                results.push((guide.code.clone(), case, result));
            }
            (_, false) => left.push(rule),
        }
    }
    assert_eq!(left, BEYOND_MENDING);
    check_images(&results);
}

/// Each file is a program with its packets, and what it becomes. `;port` asks for `--port`.
#[test]
fn file_tests() {
    filetest::each(root().join("tests/rewrites"), "bpf", |file| {
        let result = check(&file.input.parse()?, file.input.contains("\n;port\n"))?;
        let findings: String = result.after.findings.iter().map(|finding| format!("; {finding}\n")).collect();
        file.check(&format!("{}{findings}; {} words", result.program, words(&result)))
    });
}
