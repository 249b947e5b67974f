use xdpfit_bpf::{MapId, Program, Slot};
use xdpfit_loader::{Error, TestRun};
use xdpfit_testkit::skip;
use xdpfit_world::{Maps, Verdict};

const FRAME: [u8; 60] = [7; 60];

/// Leaves a pointer to the value of key 1 of the map `m` in R6.
const LOOKUP: &str = "
    *(u32 *)(r10 - 4) = 1
    r2 = r10
    r2 += -4
    r1 = map[m]
    call bpf_map_lookup_elem
    if r0 == 0 goto done
    r6 = r0";

fn parse(text: &str) -> Program {
    text.parse().unwrap()
}

#[test]
fn maps_go_in_and_come_back() {
    if skip::without_root() {
        return;
    }
    for kind in ["array", "hash", "percpu_array", "percpu_hash"] {
        let program = parse(&format!(
            ".map m {kind} key=4 value=4 entries=200000 {LOOKUP}
             *(u8 *)(r6 + 1) = 9
             done:\n r0 = 2
             exit"
        ));
        let mut maps = Maps::new(&program.maps).unwrap();
        // More entries than one batch reads.
        for key in 0..150_000u32 {
            maps.update(MapId(0), &key.to_le_bytes(), &key.to_le_bytes(), 0).unwrap();
        }
        let mut kernel = TestRun::load(&program).unwrap();
        kernel.write_maps(&maps).unwrap();
        assert_eq!(kernel.run(&FRAME).unwrap().verdict, Verdict::XdpPass);

        let mut after = Maps::new(&program.maps).unwrap();
        kernel.read_maps(&mut after).unwrap();
        maps.update(MapId(0), &[1, 0, 0, 0], &[1, 9, 0, 0], 0).unwrap();
        assert!(after == maps, "{kind}");
    }
}

#[test]
fn a_refusal_has_its_reason_and_instruction() {
    if skip::without_root() {
        return;
    }
    let program = parse("r0 = 2\n r1 = *(u32 *)(r1 + 0)\n r0 = *(u8 *)(r1 + 0)\n exit");
    let Err(Error::Refused(refusal)) = TestRun::load(&program) else { panic!("it must be refused") };
    assert_eq!(refusal.slot(), Some(Slot(2)));
    assert!(refusal.reason().contains("invalid access to packet"), "{}", refusal.log);
}

#[test]
fn a_global_function_is_verified_without_its_caller() {
    if skip::without_root() {
        return;
    }
    let text = "r1 = 0\n call f\n exit\n f:\n r0 = 2\n if r1 == 0 goto out\n r0 = r7\n out:\n exit";
    assert!(TestRun::load(&parse(text)).is_ok());
    let global = TestRun::load(&parse(&format!(".global f scalar\n{text}")));
    assert!(matches!(global, Err(Error::Refused(refusal)) if refusal.reason().contains("R7 !read_ok")));
}

#[test]
fn a_spin_lock_and_a_map_of_maps_are_described_to_the_kernel() {
    if skip::without_root() {
        return;
    }
    let locking = "r1 = r6\n r1 += 4\n call bpf_spin_lock\n r1 = r6\n r1 += 4\n call bpf_spin_unlock";
    for (map, body) in [
        ("array key=4 value=8 entries=2 lock=4", locking),
        ("array_of_maps key=4 value=4 entries=2 inner=(hash key=4 value=8 entries=1)", ""),
    ] {
        let program = parse(&format!(".map m {map} {LOOKUP}\n {body}\n done:\n r0 = 1\n exit"));
        assert_eq!(TestRun::load(&program).unwrap().run(&FRAME).unwrap().verdict, Verdict::XdpDrop);
    }
}

#[test]
fn a_tc_program_sees_its_context_and_odd_lengths_are_named() {
    if skip::without_root() {
        return;
    }
    let mut kernel = TestRun::load(&parse(".kind tc\n r0 = *(u32 *)(r1 + 0)\n exit")).unwrap();
    let outcome = kernel.run(&FRAME).unwrap();
    assert_eq!((outcome.result, &outcome.packet[..]), (60, &FRAME[..]));
    assert!(kernel.run(&FRAME[..13]).unwrap_err().to_string().contains("this one has 13"));
}
