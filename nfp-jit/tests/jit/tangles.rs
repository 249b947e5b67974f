//! Programs that no C compiler would make: loops with many entries, through shared subroutines, with
//! more live values than registers. The interpreter is the reference.

use xdpfit_testkit::Case;
use xdpfit_testkit::differential::check;
use xdpfit_verifier_sim::verify;

/// R6 is the packet, R7 and R8 are data, R9 counts the blocks down, and the stack has this many numbers.
const SLOTS: [u32; 3] = [2, 12, 28];

fn statement(random: &mut fastrand::Rng, slots: u32, callees: &[&str]) -> String {
    let (reg, slot) = (random.u32(7..=8), 8 * random.u32(2..slots + 2));
    let (offset, bits) = (random.u32(0..56), 8 << random.u32(0..4));
    let op = ["+=", "-=", "^=", "|="][random.usize(..4)];
    match random.u32(0..10) {
        0 | 1 => format!("r1 = *(u{bits} *)(r6 + {offset})\nr{reg} {op} r1"),
        2 => format!("*(u{bits} *)(r6 + {offset}) = r{reg}"),
        // The verifier knows this offset, but it differs between iterations, so the compiler does not.
        3 => format!("r1 = r9\nr1 += r6\n*(u8 *)(r1 + {offset}) = r8"),
        4 => format!("r1 = *(u64 *)(r10 - {slot})\nr1 {op} r{reg}\n*(u64 *)(r10 - {slot}) = r1"),
        5 => format!("r1 = *(u64 *)(r10 - {slot})\n*(u64 *)(r10 - {slot}) = r{reg}\nr{reg} = r1"),
        6 => format!(
            "w1 = w{reg}\nw1 &= 1\n*(u32 *)(r10 - 4) = w1\nr2 = r10\nr2 += -4\nr1 = map[table]\ncall bpf_map_lookup_elem
            if r0 == 0 goto +2\nr1 = *(u64 *)(r0 + 0)\nr{reg} ^= r1"
        ),
        7 | 8 if !callees.is_empty() => {
            format!("r1 = r6\nr2 = r7\nr3 = r8\ncall {}\nr{reg} ^= r0", callees[random.usize(..callees.len())])
        }
        _ => format!("r1 = r{reg}\nr1 >>= {}\nr{} {op} r1", random.u32(1..64), 15 - reg),
    }
}

fn function(random: &mut fastrand::Rng, name: &str, slots: u32, blocks: u32, callees: &[&str]) -> String {
    let mut lines = vec![format!("{name}:\nr6 = r1\nr7 = r2\nr8 = r3\nr9 = {}", blocks + 1)];
    lines.extend((2..slots + 2).map(|slot| format!("r7 += r8\nr8 ^= r7\n*(u64 *)(r10 - {}) = r7", 8 * slot)));
    for block in 0..blocks {
        lines.push(format!("{name}{block}:\nr9 -= 1\nif r9 == 0 goto {name}_done"));
        lines.extend((0..random.u32(1..5)).map(|_| statement(random, slots, callees)));
        // A byte that the verifier cannot foresee chooses the way.
        let (offset, target) = (random.u32(0..64), random.u32(0..blocks));
        lines.push(format!(
            "r1 = *(u8 *)(r6 + {offset})\nif r1 & {} goto {name}{target}",
            1 << random.u32(0..8)
        ));
    }
    lines.push(format!("{name}_done:\nr0 = r7\nr0 ^= r8"));
    lines.extend((2..slots + 2).map(|slot| format!("r1 = *(u64 *)(r10 - {})\nr0 += r1", 8 * slot)));
    lines.join("\n") + "\nexit\n"
}

fn tangle(seed: u64) -> Case {
    let random = &mut fastrand::Rng::with_seed(seed);
    let slots = SLOTS[random.usize(..SLOTS.len())];
    let bodies = [
        function(random, "outer", slots, 5, &["middle", "inner"]),
        function(random, "middle", 2, 2, &["inner"]),
    ];
    let inner = function(random, "inner", 1, 1, &[]);
    let mut text = format!(
        ".map table hash key=4 value=8 entries=1\n;entry table 01000000 0123456789abcdef
        r0 = 1\nr6 = *(u32 *)(r1 + 0)\nr2 = *(u32 *)(r1 + 4)\nr1 = r6\nr1 += 64\nif r1 > r2 goto +12
        r1 = r6\nr2 = *(u64 *)(r6 + 0)\nr3 = *(u64 *)(r6 + 8)\ncall outer\n*(u64 *)(r6 + 0) = r0
        r1 = r6\nr2 = r0\nr3 = r0\nr3 >>= 9\ncall middle\n*(u64 *)(r6 + 8) = r0\nr0 = 2\nexit\n{}",
        bodies.concat()
    );
    if text.contains("call inner") {
        text += &inner;
    }
    for _ in 0..6 {
        text.extend([
            ";packet ".to_owned(),
            (0..64).map(|_| format!("{:02x}", random.u8(..))).collect(),
            "\n".to_owned(),
        ]);
    }
    text.parse().unwrap()
}

#[test]
fn tangled_programs_match_the_interpreter() {
    let count = std::env::var("XDPFIT_TANGLES").map_or(25, |count| count.parse().unwrap());
    let mut checked = 0;
    for (seed, case) in (0..count).map(|seed| (seed, tangle(seed))) {
        // A few have too many paths for the verifier.
        if verify(&case.program, &Default::default()).is_ok() {
            let expected = case.interpret(xdpfit_nfp::Profile::default().room()).unwrap();
            check(&case, &expected, seed)
                .unwrap_or_else(|discrepancy| panic!("seed {seed}: {discrepancy}\n{case}"));
            checked += 1;
        }
    }
    assert!(4 * checked >= 3 * count, "only {checked} of {count} were verified");
}
