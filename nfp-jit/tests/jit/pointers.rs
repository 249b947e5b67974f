//! Random operations on pointers of every kind. Each program is refused, or does what it does in the kernel.

use fastrand::Rng;
use xdpfit_nfp_jit::{Error, Options};
use xdpfit_testkit::{Case, differential};
use xdpfit_verifier_sim::verify;

use crate::compile;

const POINTERS: [&str; 11] = [
    "X = *(u64 *)(r10 - 8)",
    "X = *(u64 *)(r10 - 8)\nX = *(u32 *)(X + 0)",
    "X = *(u64 *)(r10 - 8)\nX = *(u32 *)(X + 4)",
    "X = *(u64 *)(r10 - 8)\nX = *(u32 *)(X + 8)",
    "X = r10",
    "X = map[values]",
    "X = map[events]",
    "X = &map[.rodata] + 2",
    "X = &map[.rodata.more] + 2",
    "r1 = map[values]\n*(u32 *)(r10 - 24) = 0\nr2 = r10\nr2 += -24\ncall bpf_map_lookup_elem\nX = r0",
    "r1 = map[values]\n*(u32 *)(r10 - 24) = 1\nr2 = r10\nr2 += -24\ncall bpf_map_lookup_elem\nX = r0",
];

/// Capitals stand for whole registers, and `x` and `y` after a `%` for their low halves.
const OPERATIONS: [&str; 24] = [
    "X = Y",
    "%x = %x",
    "%x = %x\n%y = %y",
    "X += -8",
    "X += 3",
    "%x -= 5",
    "X -= Y",
    "%x -= %y",
    "X += Y",
    "X = -X",
    "X ^= -1",
    "X &= 255",
    "X <<= 32\nX >>= 32",
    "X <<= 32\nX s>>= 32",
    "X = (s32)X",
    "X = be64 X",
    "*(u64 *)(r10 - 16) = X\nX = *(u64 *)(r10 - 16)",
    "*(u64 *)(r10 - 16) = X\n*(u32 *)(r10 - 12) = 0\nX = *(u32 *)(r10 - 16)",
    "*(u32 *)(r10 - 16) = X\nX = *(u32 *)(r10 - 16)",
    "if r9 > 1 goto +1\nX = 0",
    "if r9 > 2 goto +1\nX = Y",
    "r1 = *(u64 *)(r10 - 8)\nr2 = 4\ncall bpf_xdp_adjust_head",
    "r1 = *(u64 *)(r10 - 8)\nr2 = r9\ncall bpf_xdp_adjust_head",
    "r1 = *(u64 *)(r10 - 8)\nr2 = -4\ncall bpf_xdp_adjust_tail",
];

const RELATIONS: [&str; 8] = ["==", "==", "!=", ">", "<=", "s>", "s<", "&"];

/// Two pointers in R6 and R7, some operations, and then a result in the packet. R9 varies by packet.
fn case(seed: u64) -> Case {
    let rng = &mut Rng::with_seed(seed);
    let bind = |template: &str, [x, y]: [u8; 2]| {
        let halves = template.replace("%x", &format!("w{x}")).replace("%y", &format!("w{y}"));
        halves.replace('X', &format!("r{x}")).replace('Y', &format!("r{y}")) + "\n"
    };
    let first = rng.usize(..POINTERS.len());
    let second = if rng.bool() { rng.usize(..POINTERS.len()) } else { first.saturating_sub(rng.usize(..2)) };
    let mut body = bind(POINTERS[first], [6, 7]) + &bind(POINTERS[second], [7, 6]);
    for _ in 0..rng.u8(..4) {
        let operation = if rng.u8(..6) == 0 { POINTERS[second] } else { rng.choice(OPERATIONS).unwrap() };
        body += &bind(operation, rng.choice([[6, 7], [7, 6]]).unwrap());
    }
    let relation = rng.choice(RELATIONS).unwrap();
    let result = match rng.u8(..6) {
        0 => "r8 = r6".to_owned(),
        1 => "w6 -= w7\nr8 = r6".to_owned(),
        form => {
            let [left, right] = [["r6", "r7"], ["w6", "w7"], ["r6", "0"], ["w6", "0"]][usize::from(form) - 2];
            format!("r8 = 0\nif {left} {relation} {right} goto +1\nr8 = 1")
        }
    };
    let packet = "r1 = *(u64 *)(r10 - 8)\nr2 = *(u32 *)(r1 + 4)\nr1 = *(u32 *)(r1 + 0)\n\
                  r3 = r1\nr3 += 8\nif r3 > r2 goto out";
    let text = format!(
        ".map values array key=4 value=8 entries=2\n.map events perf_event_array key=4 value=4 entries=0\n\
         .rodata .rodata size=8 01\n.rodata .rodata.more size=8 02\n\
         *(u64 *)(r10 - 8) = r1\n{packet}\nr9 = *(u8 *)(r1 + 0)\n{body}{result}\n\
         {packet}\n*(u64 *)(r1 + 0) = r8\nout:\nr0 = 2\nexit\n\
         ;packet 00 ..64\n;packet 02 ..70\n;packet 09 ..90"
    );
    text.parse().unwrap_or_else(|error| panic!("{error}\n{text}"))
}

#[test]
fn every_use_of_a_pointer_is_compiled_rightly_or_refused() {
    let (mut compared, mut refused) = (0, 0);
    for seed in 0..1500 {
        let case = case(seed);
        if verify(&case.program, &Default::default()).is_err() {
            continue;
        }
        match compile(&case.program, &Options::default()) {
            Err(Error::Unsupported { what, .. }) if what.contains("pointer's address") => refused += 1,
            _ => {
                let Some(expected) = differential::reference(&case) else { continue };
                let result = differential::check(&case, &expected, seed);
                result.unwrap_or_else(|discrepancy| panic!("seed {seed}: {discrepancy}\n{case}"));
                compared += 1;
            }
        }
    }
    assert!(compared > 300 && refused > 300, "{compared} were compared, and {refused} refused");
}
