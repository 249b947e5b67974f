//! Helpers that become plain code, and loops that are rolled up, in seeded programs against the kernel.

use fastrand::Rng;
use xdpfit_bpf::Insn;
use xdpfit_nfp::Profile;
use xdpfit_offload::rewrite::{Options, optimize};
use xdpfit_testkit::differential::reference;
use xdpfit_testkit::rewritten::compare;
use xdpfit_testkit::{Case, skip};

use super::{check_images, fixed};

/// R6 is the context, R7 the packet, R8 its end. 128 bytes of it are checked, and copied to the stack.
const START: &str = "
    r6 = r1
    r7 = *(u32 *)(r6 + 0)
    r8 = *(u32 *)(r6 + 4)
    r1 = r7
    r1 += 128
    w0 = 1
    if r1 > r8 goto out
";

/// The helper's result goes to the packet's start.
const END: &str = "
    *(u64 *)(r7 + 0) = r0
    w0 = 2
out:
    exit
";

fn copy_to_stack(bytes: usize) -> String {
    let copy = |at: usize| format!("r1 = *(u64 *)(r7 + {})\n*(u64 *)(r10 - {}) = r1\n", 8 + at, bytes - at);
    (0..bytes).step_by(8).map(copy).collect()
}

fn copy_from_stack(bytes: usize) -> String {
    let copy = |at: usize| format!("r1 = *(u64 *)(r10 - {})\n*(u64 *)(r7 + {}) = r1\n", bytes - at, 8 + at);
    (0..bytes).step_by(8).map(copy).collect()
}

fn on_stack(random: &mut Rng, reg: &str) -> String {
    format!("{reg} = r10\n{reg} += {}\n", random.i32(-40..-32))
}

/// A length from `least` to 32 that is fixed, or comes from a byte of the packet.
fn length(random: &mut Rng, reg: &str, least: u8) -> String {
    match random.u8(..3) {
        0 => format!("{reg} = *(u8 *)(r7 + {})\n{reg} &= 15\n{reg} += {least}\n", random.u8(100..104)),
        _ => format!("{reg} = {}\n", random.u8(least..=32)),
    }
}

fn case(text: &str, random: &mut Rng) -> Case {
    let mut case: Case = text.parse().unwrap_or_else(|error| panic!("{error}\n{text}"));
    // Zeros and ones give the two zeros of one's complement.
    case.packets = vec![vec![0; 128], vec![0xff; 130], vec![1; 60]];
    for _ in 0..12 {
        let (length, most) = (random.usize(128..160), [3, 0x7f, 0xff][random.usize(..3)]);
        case.packets.push((0..length).map(|_| random.u8(..=most)).collect());
    }
    case
}

fn check_each(name: &str, seeds: u64, port: bool, program: impl Fn(&mut Rng) -> String) {
    let check = |seed| {
        let (label, mut random) = (format!("{name} {seed}"), Rng::with_seed(seed));
        let case = case(&program(&mut random), &mut random);
        let result = fixed(&label, &case, port);
        (label, case, result)
    };
    check_images(&Vec::from_iter(skip::sample(2, 0..seeds).map(check)));
}

fn checksum(random: &mut Rng) -> String {
    let mut buffer = |pointer: &str, size: &str| match random.u8(..5) {
        0 => format!("{pointer} = 0\n{size} = 0\n"),
        1 => format!("{pointer} = r7\n{pointer} += {}\n{size} = {}\n", random.u8(..20), random.u8(60..100)),
        2 => format!("{pointer} = r7\n{pointer} += {}\n{}", random.u8(..60), length(random, size, 0)),
        _ => on_stack(random, pointer) + &length(random, size, 0),
    };
    let (removed, added) = (buffer("r1", "r2"), buffer("r3", "r4"));
    format!("{START}{}{removed}{added}r5 = *(u32 *)(r7 + 120)\ncall bpf_csum_diff{END}", copy_to_stack(40))
}

fn copy(random: &mut Rng) -> String {
    let offset = match random.u8(..3) {
        0 => format!("r2 = {}\n", random.u8(..150)),
        1 => "r2 = *(u8 *)(r7 + 110)\n".to_owned(),
        _ => "r2 = *(u32 *)(r7 + 110)\n".to_owned(),
    };
    let (helper, buffer, length) =
        (["load", "store"][random.usize(..2)], on_stack(random, "r3"), length(random, "r4", 1));
    let call = format!(
        "r1 = r6\n{offset}{buffer}{length}call bpf_xdp_{helper}_bytes\nr9 = r0\nr1 = r6\ncall bpf_xdp_get_buff_len\n"
    );
    let packet_again = START.replace("r6 = r1\n", "r2 = r0\n");
    format!(
        "{START}{}{call}{packet_again}{}r0 = r2\nr0 <<= 16\nr0 ^= r9{END}",
        copy_to_stack(40),
        copy_from_stack(40)
    )
}

fn comparison(random: &mut Rng) -> String {
    let text = hex::encode(Vec::from_iter((0..random.u8(..6)).map(|_| random.u8(1..3))));
    let (buffer, length) = (on_stack(random, "r1"), length(random, "r2", 1));
    format!(
        ".rodata .rodata size={} {text}00\n{START}{}{buffer}{length}r3 = &map[.rodata] + 0\ncall bpf_strncmp{END}",
        text.len() / 2 + 1,
        copy_to_stack(40)
    )
}

fn callback_loop(random: &mut Rng) -> String {
    let (count, flags, stop) = (length(random, "r1", 0), u8::from(random.u8(..8) == 0), random.u8(..8));
    format!(
        "{START}{}{count}r2 = &step\nr3 = r10\nr3 += -8\nr4 = {flags}\ncall bpf_loop\n{}{END}
        step:
            r3 = *(u64 *)(r2 + 0)
            r3 += r1
            *(u64 *)(r2 + 0) = r3
            r3 &= 31
            r0 = 1
            if r3 == {stop} goto stopped
            r0 = 0
        stopped:
            exit",
        copy_to_stack(8),
        copy_from_stack(8)
    )
}

fn iterator(random: &mut Rng) -> String {
    let (first, last) = (random.i8(-3..12), length(random, "r3", 0));
    format!(
        "{START}r1 = r10\nr1 += -8\nr2 = {first}\n{last}call bpf_iter_num_new
            r9 = r0
        again:
            r1 = r10
            r1 += -8
            call bpf_iter_num_next
            if r0 == 0 goto drained
            r1 = *(u32 *)(r0 + 0)
            r2 = *(u8 *)(r7 + 9)
            r2 ^= r1
            r2 += 3
            *(u8 *)(r7 + 9) = r2
            goto again
        drained:
            r1 = r10
            r1 += -8
            call bpf_iter_num_destroy
            r0 = r9{END}"
    )
}

#[test]
fn helpers_that_compute_or_copy_are_inlined() {
    let kinds = [checksum, checksum, copy, copy, comparison, callback_loop, iterator];
    check_each("helper", 70, true, |random| kinds[random.usize(..kinds.len())](random));
}

/// An unrolled loop whose iterations are made of a few seeded statements.
fn unrolled(random: &mut Rng) -> String {
    let statements =
        Vec::from_iter((0..random.u8(2..5)).map(|_| (random.u8(..7), random.u32(1..3), random.u32(..9))));
    let mut text = format!("{START}r0 = *(u32 *)(r7 + 124)\nr9 = *(u8 *)(r7 + 123)\n");
    for iteration in 0..40 {
        text += &format!("r2 = *(u8 *)(r7 + {})\nw0 += w2\n", iteration + 8);
        for (number, &(kind, step, first)) in statements.iter().enumerate() {
            let (rising, falling) = (first + 1 + step * iteration, 100 + first - step * iteration);
            text += &match kind {
                0 => format!("w0 ^= {rising}\n"),
                1 => format!("r2 = *(u16 *)(r7 + {falling})\nw9 ^= w2\nw9 += w0\n"),
                2 => format!("*(u8 *)(r7 + {rising}) = r0\n"),
                3 => format!("if w0 == {} goto done\n", 300 + rising),
                4 => format!(
                    "if w0 & 4 goto skip{iteration}_{number}\nw9 += {falling}\nskip{iteration}_{number}:\n"
                ),
                5 => format!("r2 = r7\nr2 += {}\nif r2 > r8 goto done\n", 128 + rising),
                _ => "r2 = r0\nr0 = r9\nw0 += w2\nr9 = r2\n".to_owned(),
            };
        }
    }
    text + "done:\nw0 ^= w9" + END
}

#[test]
fn unrolled_loops_are_rolled_up_when_the_program_is_too_long() {
    let mut profile = Profile::default();
    profile.code_store = 150;
    let mut results = Vec::new();
    for seed in skip::sample(3, 0..24) {
        let mut random = Rng::with_seed(seed);
        let case = case(&unrolled(&mut random), &mut random);
        let optimized = optimize(std::slice::from_ref(&case.program), &profile, &Options::default());
        let result =
            optimized.unwrap_or_else(|mismatch| panic!("seed {seed}: {mismatch}")).programs.remove(0);
        assert_eq!(compare(&case, &result.program, reference), Ok(()), "seed {seed}");
        let goes_back = |(slot, insn): (_, Insn)| insn.target().is_some_and(|target| target < slot);
        assert!(result.program.code.iter().any(goes_back), "seed {seed}");
        results.push((format!("seed {seed}"), case, result));
    }
    let fitting = results.iter().filter(|(_, _, result)| result.after.works()).count();
    assert!(4 * fitting >= 3 * results.len(), "only {fitting} fit");
    check_images(&results);
}
