//! What the side-by-side run reaches, and what it notices.

use xdpfit_bpf::{Program, Slot};
use xdpfit_offload::equivalence::{Comparison, explore, side_by_side};
use xdpfit_testkit::{corpus, mutants::mutant};
use xdpfit_verifier_sim::{Options, verify};
use xdpfit_world::Room;

/// A program that has the packet's first 64 bytes at R6, and that drops it unless `body` goes to `pass`.
fn program(body: &str) -> Program {
    let text = format!(
        ".map table hash key=4 value=8 entries=100000
            r9 = r1
            r6 = *(u32 *)(r1 + 0)
            r7 = *(u32 *)(r1 + 4)
            r2 = r6
            r2 += 64
            if r2 > r7 goto pass
            {body}
            w0 = 1
            exit
        pass:
            w0 = 2
            exit"
    );
    text.parse().unwrap_or_else(|error| panic!("{error}"))
}

/// Compares a program with one that differs only in where `body` ends.
fn compare_endings(body: &str, ending: &str, other: &str) -> Result<Comparison, &'static str> {
    let [input, result] = [ending, other].map(|ending| program(&format!("{body}\n{ending}")));
    side_by_side(&input, &result).map_err(|mismatch| mismatch.what)
}

const LOOKUP: &str = "
    r2 = *(u32 *)(r6 + 26)
    *(u32 *)(r10 - 4) = r2
    r2 = r10
    r2 += -4
    r1 = map[table]
    call bpf_map_lookup_elem";

#[test]
fn a_difference_behind_a_hard_condition_is_found() {
    let conditions = [
        "r2 = *(u64 *)(r6 + 8)\n r2 = be64 r2\n r3 = 0x123456789abcdef ll\n if r2 != r3 goto pass".to_owned(),
        "r2 = *(u32 *)(r6 + 0)\n w2 *= 0x61c88647\n w2 ^= 0x5555\n if w2 != 12345678 goto pass".to_owned(),
        "r2 = *(u32 *)(r6 + 0)\n w2 %= 100003\n if w2 != 77777 goto pass".to_owned(),
        "r2 = *(u32 *)(r6 + 0)\n r3 = *(u32 *)(r6 + 4)\n w2 += w3\n if w2 != 7 goto pass\n if w3 != 1000 goto pass"
            .to_owned(),
        "r2 = *(u32 *)(r6 + 0)\n *(u64 *)(r10 - 8) = r2\n r3 = *(u16 *)(r10 - 7)\n if r3 != 0x1234 goto pass".to_owned(),
        "r7 -= r6\n if r7 != 1234 goto pass".to_owned(),
        "call bpf_get_prandom_u32\n if w0 != 0x12345678 goto pass".to_owned(),
        format!("{LOOKUP}\n if r0 == 0 goto pass\n r2 = *(u64 *)(r0 + 0)\n if r2 != 0x7654321 goto pass"),
        "*(u64 *)(r10 - 8) = 0\n r2 = r10\n r2 += -8\n r3 = r2\n r4 = 0\n r1 = map[table]
         call bpf_map_update_elem\n if r0 == 0 goto pass"
            .to_owned(),
        "r1 = r9\n r2 = 100\n call bpf_xdp_adjust_tail\n if r0 != 0 goto pass".to_owned(),
    ];
    for condition in conditions {
        assert_eq!(compare_endings(&condition, "r0 = 0", "goto pass"), Err("verdict"), "{condition}");
    }
}

#[test]
fn an_ordering_that_is_off_by_one_is_found() {
    for cond in [">", ">=", "<", "<=", "s>", "s<"] {
        let [one, other] = [1000000, 1000001].map(|limit| format!("if w2 {cond} {limit} goto pass"));
        assert_eq!(compare_endings("r2 = *(u32 *)(r6 + 0)", &one, &other), Err("verdict"), "{cond}");
    }
}

#[test]
fn a_path_that_only_the_result_has_is_found() {
    let found = compare_endings("r2 = *(u32 *)(r6 + 0)", "r0 = 0", "if w2 == 0x12345678 goto pass");
    assert_eq!(found, Err("verdict"));
}

#[test]
fn differences_in_the_packet_and_the_maps_are_named() {
    assert_eq!(compare_endings("", "*(u8 *)(r6 + 9) = 1", "*(u8 *)(r6 + 9) = 2"), Err("packet"));
    let found = format!("{LOOKUP}\n if r0 == 0 goto pass");
    assert_eq!(compare_endings(&found, "*(u8 *)(r0 + 7) = 1", "*(u8 *)(r0 + 7) = 2"), Err("map value"));
}

#[test]
fn code_that_no_packet_reaches_is_reported() {
    // No square is 2 modulo 4, but the verifier does not know that.
    let never = "r2 = *(u32 *)(r6 + 0)\n w2 *= w2\n w2 &= 3\n if w2 != 2 goto pass";
    let comparison = compare_endings(never, "r0 = 0", "r0 = 1").unwrap();
    assert_eq!(comparison.unreached, [Slot(10), Slot(11), Slot(12)]);
    assert_eq!((comparison.reached(), comparison.instructions), (12, 15));
    assert_eq!(comparison.require_packets("p"), Ok(()));
}

#[test]
fn comparing_nothing_is_an_error_only_if_the_code_has_changed() {
    let [input, result] = [1, 2].map(|verdict| {
        format!("call bpf_get_current_task_btf\n w0 = {verdict}\n exit").parse::<Program>().unwrap()
    });
    let error = side_by_side(&input, &result).unwrap().require_packets("p").unwrap_err().to_string();
    assert!(
        error.contains("no packet could be compared") && error.contains("get_current_task_btf"),
        "{error}"
    );

    let unchanged = side_by_side(&input, &input).unwrap();
    assert!(!unchanged.is_changed && unchanged.require_packets("p").is_ok());
}

#[test]
fn the_trials_are_always_the_same() {
    let program = corpus::get("nat44.v3").program();
    assert_eq!(explore(&program, Room::CARD).trials, explore(&program, Room::CARD).trials);
}

#[test]
fn nearly_all_of_each_corpus_program_is_reached() {
    for entry in corpus::all() {
        let input = entry.program();
        let result = with_operands_exchanged(&input);
        let comparison = side_by_side(&input, &result).unwrap();
        let total = input.code.iter().count();
        assert!(comparison.reached() * 100 >= total * 98, "{}: {comparison:?}", entry.label());
    }
}

/// The same program, written differently: `a > b` becomes `b < a`.
fn with_operands_exchanged(program: &Program) -> Program {
    use xdpfit_bpf::{Insn, Operand};
    let mut result = program.clone();
    for (slot, insn) in program.code.iter() {
        if let Insn::Branch { width, cond, left, right: Operand::Reg(right), target } = insn {
            let (cond, left, right) = (cond.swapped(), right, Operand::Reg(left));
            result.code.replace(slot, Insn::Branch { width, cond, left, right, target });
        }
    }
    result
}

/// The corpus's captures were written to reach nearly every instruction, with no knowledge of the explorer.
#[test]
fn nearly_every_mutant_that_a_capture_exposes_is_exposed() {
    let (mut tried, mut missed) = (0, Vec::new());
    for entry in corpus::all().iter().filter(|entry| entry.cpu != "v2") {
        let mut case = entry.case();
        let (input, expected) = (case.program.clone(), case.interpret(Room::CARD).unwrap());
        for seed in 0..12 {
            case.program = mutant(&input, seed);
            let differs = || case.interpret(Room::CARD).and_then(|found| found.check(&expected)).is_err();
            if verify(&case.program, &Options::default()).is_ok() && differs() {
                missed.extend(side_by_side(&input, &case.program).is_ok().then(|| (entry.label(), seed)));
                tried += 1;
            }
        }
    }
    assert!(tried > 100 && missed.len() * 100 <= tried * 3, "of {tried}, missed {missed:?}");
}
