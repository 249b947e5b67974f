//! An access's offset is the sum of a constant and a variable in the register, and the instruction's own. Kernels
//! differ in which parts may be negative, and in what else may be done to a pointer.

use xdpfit_bpf::Program;
use xdpfit_loader::TestRun;
use xdpfit_testkit::skip;
use xdpfit_verifier_sim::{Kernel, Options, verify};

/// Each leaves R6 at the start of 32 bytes.
const REGIONS: [&str; 4] = [
    "r6 = *(u32 *)(r9 + 0)\nr8 = *(u32 *)(r9 + 4)\nr1 = r6\nr1 += 32\nif r1 > r8 goto done",
    "r1 = 0\n*(u32 *)(r10 - 4) = r1\nr2 = r10\nr2 += -4\nr1 = map[m]\ncall bpf_map_lookup_elem\n\
     if r0 == 0 goto done\nr6 = r0",
    "r6 = r10\nr6 += -32",
    // The packet, of which nothing is known until the sum is checked.
    "r6 = *(u32 *)(r9 + 0)\nr8 = *(u32 *)(r9 + 4)",
];
/// Each leaves R7 as a variable: none, from 0 to 3, and from -3 to 0.
const VARIABLES: [&str; 3] = ["r7 = 0", "r7 &= 3", "r7 &= 3\nr7 += -3"];

fn accesses() -> Vec<String> {
    let mut programs = Vec::new();
    for (index, region) in REGIONS.into_iter().enumerate() {
        let checks: &[i32] = if index == 0 || index == 3 { &[0, 2, 16] } else { &[0] };
        for (variable, &checked) in VARIABLES.into_iter().flat_map(|v| checks.iter().map(move |c| (v, c))) {
            let check = match checked {
                0 => String::new(),
                _ => format!("r1 = r6\nr1 += {checked}\nif r1 > r8 goto done"),
            };
            for (constant, offset) in [(-4, 8), (-1, 1), (0, 0), (0, 8), (8, 0), (8, -4), (8, -8), (2, 4)] {
                let access = format!("r0 = *(u8 *)(r6 + {offset})");
                programs.push(program(
                    variable,
                    &format!("{region}\nr6 += {constant}\nr6 += r7\n{check}\n{access}"),
                ));
            }
        }
    }
    programs
}

/// Every kind of arithmetic on every kind of pointer, whose result goes unused.
fn arithmetic() -> Vec<String> {
    let pointers = [
        "r6 = r9",
        "r6 = r10",
        "r6 = *(u32 *)(r9 + 0)",
        "r6 = *(u32 *)(r9 + 4)",
        "r6 = map[m]",
        REGIONS[1],
        &REGIONS[1].replace("if r0 == 0 goto done\n", ""),
    ];
    let operands = ["r6 # 4", "w6 # 4", "r6 # r7", "r7 # r6", "w7 # w6", "r6 # r6", "w6 # w6"];
    let mut programs = Vec::new();
    for (pointer, operands) in pointers.into_iter().flat_map(|pointer| operands.map(|form| (pointer, form))) {
        for op in ["+=", "-=", "&=", "*=", ">>="] {
            programs.push(program("r7 &= 3", &format!("{pointer}\n{}", operands.replace('#', op))));
        }
    }
    programs
}

/// Chains of one to five frames of 448 bytes.
fn chains() -> impl Iterator<Item = String> {
    let frame = |depth| format!("r0 = 2\n*(u64 *)(r10 - 448) = r0\ncall next{depth}\nexit\nnext{depth}:\n");
    (1..=5).map(move |frames| String::from_iter((0..frames).map(frame)) + "r0 = 2\nexit")
}

fn program(variable: &str, body: &str) -> String {
    let start = ".map m hash key=4 value=32 entries=1\nr9 = r1\ncall bpf_get_prandom_u32\nr7 = r0";
    format!("{start}\n{variable}\n{body}\ndone:\nr0 = 2\nexit").replace("+ -", "- ")
}

#[test]
fn what_differs_between_kernels_gets_the_running_kernels_verdict() {
    if skip::without_root() {
        return;
    }
    let Some(kernel) = crate::kernels::running() else { return };
    let mut wrong = Vec::new();
    for text in accesses().into_iter().chain(arithmetic()).chain(chains()) {
        let program: Program = text.parse().unwrap();
        let (ours, real) =
            (verify(&program, &Options::for_kernel(kernel)).map(drop), TestRun::load(&program));
        if ours.is_ok() != real.is_ok() {
            wrong.push(format!(
                "{}: {ours:?}; {:?}",
                text.replace('\n', "; "),
                real.err().map(|e| e.to_string())
            ));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn the_default_takes_what_either_kernel_takes() {
    let mut only_older = 0;
    for text in accesses() {
        let program: Program = text.parse().unwrap();
        let takes = |options: Options| verify(&program, &options).is_ok();
        let [older, newer] = [Kernel::Linux6_12, Kernel::Latest].map(Options::for_kernel).map(takes);
        assert!(takes(Options::default()) || !older && !newer, "{text}");
        only_older += usize::from(older && !newer);
    }
    assert!(only_older > 0);
}
