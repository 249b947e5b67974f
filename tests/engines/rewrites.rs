//! What `opt` makes of a program, against the program itself: in the kernel, and through the real driver.

mod inlining;
mod split;

use xdpfit_offload::rewrite::{Options, Pass, Rewritten, optimize};
use xdpfit_offload::{Guide, Rule};
use xdpfit_testkit::differential::{drawn_speed, reference};
use xdpfit_testkit::rewritten::{check, compare, fixable, rewrite, roomy_profile, with_program};
use xdpfit_testkit::{Case, Features, corpus, filetest, nfp_ref, root, skip};
use xdpfit_world::Room;

/// The rules whose examples no rewrite can fix.
const BEYOND_FIXING: &[Rule] = {
    use Rule::*;
    &[
        CounterIsRead,
        ContextStore,
        ContextField,
        UnsupportedHelper,
        TcAction,
        MultiBuffer,
        NotForDevice,
        LegacyLoadOffset,
    ]
};

fn fixed(label: &str, case: &Case, port: bool) -> Rewritten {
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
fn the_corpus_is_fixed_and_fits() {
    let fix = |entry: corpus::Entry| {
        let (label, case) = (entry.label(), entry.case());
        let result = fixed(&label, &case, entry.name == "pcp_to_dscp");
        assert!(words(&result) <= 2560 && result.packets_compared > 0, "{label}");
        (label, case, result)
    };
    let results = Vec::from_iter(skip::sample(3, corpus::all()).map(fix));
    check_images(&results);
}

/// A short run of what `cargo xtask rewrites` does at length.
#[test]
fn generated_programs_are_fixed() {
    let rewrite = |seed| {
        let (label, (case, port)) = (format!("seed {seed}"), fixable(seed, Features::FIXABLE.statements));
        let result = fixed(&label, &case, port);
        (label, case, result)
    };
    // The last two spill the counter of a loop, which the verifier must still be able to follow.
    let mut results = Vec::from_iter(skip::sample(4, 0..60).chain([427, 1063]).map(rewrite));
    results.retain(|(_, case, _)| !case.has_ragged_key());
    check_images(&results);
}

#[test]
fn unrolled_loops_and_any_layout_keep_the_behaviour() {
    for seed in skip::sample(3, 100..130) {
        let (case, mut options) = (fixable(seed, Features::FIXABLE.statements).0, Options::default());
        let (unroll, executions) = drawn_speed(seed, &case.program);
        (options.unroll, options.executions) = (unroll, [(case.program.name.clone(), executions)].into());
        let optimized = optimize(std::slice::from_ref(&case.program), &roomy_profile(), &options).unwrap();
        assert_eq!(compare(&case, &optimized.programs[0].program, reference), Ok(()), "seed {seed}");
    }
}

#[test]
fn the_example_of_each_rule_that_can_be_fixed_is() {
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
            // Only `opt`'s own comparison sees through a new layout.
            (_, true)
                if result
                    .program
                    .maps
                    .iter()
                    .any(|map| !case.program.maps.iter().any(|old| old.name == map.name)) =>
            {
                assert!(result.program.code != case.program.code, "{}", guide.code);
                let case = Case { program: result.program.clone(), maps: Default::default(), ..case };
                results.push((guide.code.clone(), case, result));
            }
            (_, true) => {
                // Many examples return a random number, which only the interpreter repeats.
                let outcome = compare(&case, &result.program, |case| case.interpret(Room::CARD).ok());
                assert_eq!(outcome, Ok(()), "{}", guide.code);
                results.push((guide.code.clone(), case, result));
            }
            (_, false) => left.push(rule),
        }
    }
    assert_eq!(left, BEYOND_FIXING);
    // Only the context can tell the first iteration of that example from the second, and a card has none.
    results.retain(|(code, ..)| code != Rule::JumpToDroppedMove.code());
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

/// Each file is named after a step of the pipeline, and shows the IR before and after its first change.
#[test]
fn each_pass_does_what_its_file_shows() {
    // These act while a function is lifted or emitted, or within another step. `tests/rewrites` has them.
    let within_others = [Pass::InlineAll, Pass::InlineSingle, Pass::PinIndices, Pass::Reorder, Pass::Bold];
    let lacking = Pass::ALL.iter().filter(|pass| !root().join(format!("tests/passes/{pass}.bpf")).exists());
    assert!(lacking.copied().all(|pass| within_others.contains(&pass)));

    filetest::each(root().join("tests/passes"), "bpf", |file| {
        let (case, mut options, mut profile) =
            (file.input.parse::<Case>()?, Options::default(), roomy_profile());
        (options.keep_ir, options.port) = (true, file.input.contains("\n;port\n"));
        let without = file
            .input
            .lines()
            .filter_map(|line| line.strip_prefix(";without "))
            .flat_map(str::split_whitespace);
        options.without =
            without.map(|name| *Pass::ALL.iter().find(|pass| pass.name() == name).unwrap()).collect();
        if file.name == "reroll" {
            profile.code_store = 80;
        }
        let optimized =
            optimize(&[case.program], &profile, &options).map_err(|mismatch| mismatch.to_string())?;
        let stages = &optimized.programs[0].stages;
        let position =
            stages.iter().position(|stage| stage.step == file.name).ok_or("the pass changes nothing")?;
        file.check(&format!("{}=>\n{}", stages[position - 1].ir, stages[position].ir))
    });
}
