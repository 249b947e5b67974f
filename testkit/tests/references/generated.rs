use xdpfit_bpf::{AluOp, Insn};
use xdpfit_testkit::{Case, Features, generate, shrink, skip};
use xdpfit_world::Room;

#[test]
fn the_kernel_accepts_generated_programs_and_agrees_with_the_interpreter() {
    if skip::without_root() {
        return;
    }
    let mut refusals = Vec::new();
    for seed in 0..400 {
        let case = generate(seed, Features::ALL);
        match case.run_in_kernel() {
            Ok(expected) => {
                let result = case.interpret(Room::KERNEL).and_then(|outcome| outcome.check(&expected));
                assert_eq!(result, Ok(()), "seed {seed}\n{case}");
            }
            Err(error) => refusals.push(format!("seed {seed}: {error}")),
        }
    }
    // A few have too many paths for the verifier.
    assert!(refusals.len() <= 4, "{refusals:#?}");
}

#[test]
fn results_do_not_depend_on_the_room_around_the_packet() {
    for seed in 0..300 {
        let case = generate(seed, Features::ALL);
        let [kernel, card] = [Room::KERNEL, Room::CARD].map(|room| case.interpret(room).unwrap());
        assert_eq!(card.check(&kernel), Ok(()), "seed {seed}");
    }
}

#[test]
fn a_case_survives_its_text_and_its_encoding() {
    for seed in 0..100 {
        let case = generate(seed, Features::ALL);
        let again: Case = case.to_string().parse().unwrap();
        assert_eq!((&again.program, &again.maps, &again.packets), (&case.program, &case.maps, &case.packets));
        let code = &case.program.code;
        assert_eq!(&xdpfit_bpf::Code::decode(&code.encode().unwrap()).unwrap(), code);
    }
}

#[test]
fn shrinking_keeps_only_what_the_failure_needs() {
    let multiplies = |case: &Case| {
        let mut insns = case.program.code.iter();
        insns.any(|(_, insn)| matches!(insn, Insn::Alu { op: AluOp::Mul, .. }))
    };
    let case = (0..).map(|seed| generate(seed, Features::ALL)).find(multiplies).unwrap();
    let small = shrink(case, multiplies);
    assert_eq!((small.program.code.len(), small.packets.len()), (1, 0));
}
