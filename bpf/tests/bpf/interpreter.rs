use xdpfit_bpf::{FaultKind, Helper, Interpreter, MapKind, Object, Program, Reg, Slot, interpret};
use xdpfit_testkit::{Case, corpus, skip};
use xdpfit_world::{Maps, Room, World};

fn world_for(program: &Program) -> World {
    let mut world = World::new(Maps::new(&program.maps).unwrap(), Room::KERNEL);
    world.receive(&[0; 20]);
    world
}

#[test]
fn the_corpus_gives_the_kernels_recorded_results() {
    for entry in corpus::all() {
        let result = entry.case().interpret(Room::KERNEL).and_then(|outcome| outcome.check(&entry.kernel()));
        assert_eq!(result, Ok(()), "{}", entry.label());
    }
}

#[test]
fn calls_and_global_data_give_the_values_of_the_c_source() {
    let programs = Object::parse(&crate::fixture("linking")).unwrap().programs;
    for (program, total) in programs.into_iter().zip([((100 + 5) ^ 1) * 3, 100 + 2 + 3 - 1, 64 * 3u32]) {
        let case = Case { program, maps: Default::default(), packets: vec![vec![0; 64]] };
        assert_eq!(case.interpret(Room::KERNEL).unwrap().maps[".data"][0].value, total.to_le_bytes());
    }
}

#[test]
fn the_ends_of_a_packet_move_as_far_as_in_the_kernel() {
    if skip::without_root() {
        return;
    }
    let head = [-217, -216, -1, 50, 51].map(|delta| ("head", delta));
    for (end, delta) in head.into_iter().chain([-51, -50, 0, 9, 3456, 3457].map(|delta| ("tail", delta))) {
        let text =
            format!("r2 = {delta}\ncall bpf_xdp_adjust_{end}\nr0 &= 3\nexit\n;packet {}", "ab".repeat(64));
        let case: Case = text.parse().unwrap();
        let result = case.interpret(Room::KERNEL).unwrap().check(&case.run_in_kernel().unwrap());
        assert_eq!(result, Ok(()), "{end} by {delta}");
    }
}

#[test]
fn a_pointer_outlives_its_entry_as_in_the_kernel() {
    if skip::without_root() {
        return;
    }
    let key = "r1 = map[table]\nr2 = r10\nr2 += -8";
    for change in ["r3 = r2\nr4 = 0\ncall bpf_map_update_elem", "call bpf_map_delete_elem"] {
        let text = format!(
            ".map table hash key=4 value=4 entries=2
            *(u64 *)(r10 - 8) = 1\n{key}\ncall bpf_map_lookup_elem
            if r0 == 0 goto done
            r6 = r0\n{key}\n{change}
            r0 = *(u32 *)(r6 + 0)
            done: exit
            ;entry table 01000000 03000000
            ;packet ..64"
        );
        let case: Case = text.parse().unwrap();
        assert_eq!(case.interpret(Room::KERNEL).unwrap().check(&case.run_in_kernel().unwrap()), Ok(()));
    }
}

#[test]
fn an_unverified_program_faults() {
    let fault = |text: &str| {
        let program: Program = text.parse().unwrap();
        interpret(&program, &mut world_for(&program)).unwrap_err().kind
    };
    for access in [
        "r1 = *(u32 *)(r1 + 0)\nr0 = *(u16 *)(r1 + 19)",
        "r1 = *(u32 *)(r1 + 0)\n*(u8 *)(r1 - 1) = 0",
        "r1 = *(u32 *)(r1 + 0)\nw1 = w1\nr0 = *(u8 *)(r1 + 0)",
        "*(u8 *)(r10 + 0) = 0",
        "r0 = *(u8 *)(r10 - 513)",
        ".rodata fixed size=4\nr1 = &map[fixed]\n*(u8 *)(r1 + 0) = 1",
        ".data loose size=4\nr1 = &map[loose] + 4\nr0 = *(u8 *)(r1 + 0)",
        "r1 = &map[9]\nr0 = *(u8 *)(r1 + 0)",
    ] {
        assert!(matches!(fault(access), FaultKind::InvalidAccess(_)), "{access}");
    }
    assert_eq!(fault("r0 = 0"), FaultKind::InvalidInstruction);
    assert_eq!(fault("goto +1\nr0 = 0 ll"), FaultKind::InvalidInstruction);
    assert_eq!(fault("again: call again"), FaultKind::CallsTooDeep);
    assert_eq!(fault("again: goto again"), FaultKind::TooManySteps);
    assert_eq!(fault("call bpf_map_lookup_elem"), FaultKind::NotAMap);
    assert_eq!(fault("call bpf_check_mtu"), FaultKind::UnsupportedHelper(Helper::CHECK_MTU));
    let sockets = ".map peers sockmap key=4 value=4 entries=1\nr1 = map[peers]\ncall bpf_map_lookup_elem";
    assert_eq!(fault(sockets), FaultKind::UnsupportedMap(MapKind::SOCKMAP));
}

#[test]
fn a_run_can_be_watched_and_changed() {
    let program: Program = "r1 = 1\ncall copy\nexit\ncopy: r0 = r1\nexit".parse().unwrap();
    let mut world = world_for(&program);
    let mut interpreter = Interpreter::new(&program, &mut world);
    assert_eq!([interpreter.step(), interpreter.step()], [Ok(None), Ok(None)]);
    assert_eq!((interpreter.slot(), Vec::from_iter(interpreter.call_sites())), (Slot(3), vec![Slot(1)]));
    interpreter.set_reg(Reg::R1, 7);
    assert_eq!(std::iter::repeat_with(|| interpreter.step().unwrap()).flatten().next(), Some(7));
}
