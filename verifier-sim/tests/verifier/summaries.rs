//! Summarizing a loop against walking each of its iterations.
//!
//! The generated loops are only just safe or only just not, in all the shapes that compilers give a counter.

use std::fmt::Write;

use fastrand::Rng;
use xdpfit_bpf::{Object, Program, Reg};
use xdpfit_loader::BuiltIn;
use xdpfit_testkit::mutants::mutant;
use xdpfit_testkit::{Case, corpus};
use xdpfit_verifier_sim::{Facts, Limit, Options, Reason, Refusal, marks, verify};
use xdpfit_world::Room;

use crate::execution::{check_facts, run_poisoned};

const SEEDS: u64 = 400;

/// R6 and R7 bound a packet of at least 32 bytes, R8 is a map value of 32, and R5 is any byte.
const PROLOGUE: &str = "
    .map table array key=4 value=32 entries=1
    r6 = *(u32 *)(r1 + 0)
    r7 = *(u32 *)(r1 + 4)
    r0 = r6
    r0 += 32
    if r0 > r7 goto out
    *(u32 *)(r10 - 4) = 0
    r2 = r10
    r2 += -4
    r1 = map[table]
    call bpf_map_lookup_elem
    if r0 == 0 goto out
    r8 = r0
    r9 = 0
    r5 = *(u8 *)(r6 + 0)
    *(u64 *)(r10 - 8) = 0
    *(u64 *)(r10 - 16) = 0
    *(u64 *)(r10 - 24) = 0
    *(u64 *)(r10 - 32) = 0
";

struct Generator {
    rng: Rng,
    labels: u32,
}

impl Generator {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn label(&mut self) -> String {
        self.labels += 1;
        format!("l{}", self.labels)
    }

    /// Points `reg` to the start of 32 bytes.
    fn region(&mut self, reg: &str) -> String {
        match self.rng.u8(..3) {
            0 => format!("{reg} = r6"),
            1 => format!("{reg} = r8"),
            _ => format!("{reg} = r10\n{reg} += -32"),
        }
    }

    /// One statement of the body of a loop whose counter is `counter`. R3 is a pointer and R4 a number.
    fn statement(&mut self, counter: u8, done: &str) -> String {
        let (small, skip) = (self.pick(&[0, 0, 0, 1, -1]), self.label());
        let index = format!("r{}", self.pick(&[counter, counter, 4]));
        match self.rng.u8(..16) {
            0..=2 => format!("{}\nr0 += {index}\nr0 = *(u8 *)(r0 + {small})\nr9 += r0", self.region("r0")),
            3 => format!(
                "r0 = r6\nr0 += {index}\nr0 += 1\nif r0 > r7 goto {done}\nr5 = *(u8 *)(r0 - {})",
                1 - small
            ),
            4 => format!("r0 = r3\nr0 += 2\nif r0 > r7 goto {done}\nr5 = *(u8 *)(r3 + {})", 1 + small),
            5 => format!("r0 = *(u8 *)(r3 + {small})\nr9 ^= r0"),
            6 | 7 => format!("r3 += {}", self.pick(&[1, 1, 2, -1])),
            8 => format!("{} += {}", self.pick(&["r4", "w4"]), self.pick(&[1, 1, 2, -1])),
            9 => format!("r4 {}", self.pick(&["&= 15", "+= r5", "= 3", "<<= 1", "= (s8)r4"])),
            13 => format!("r4 = r{counter}\nr4 += {small}"),
            14 => format!("r0 = r3\nr0 += {}\nif r0 > r7 goto {done}\nr3 = r0", 1 + small),
            10 => format!("if r5 == {} goto {done}", self.rng.u8(..3)),
            11 if counter == 1 => self.counted_loop(2),
            12 if self.rng.u8(..4) == 0 => {
                format!("r{counter} {}", self.pick(&["+= 1", "-= 1", "= 2", "&= 7"]))
            }
            _ => {
                let test = self.pick(&["r5", "r4", &index]);
                format!(
                    "if {test} > {} goto {skip}\n{}\n{skip}:",
                    self.rng.u8(..8),
                    self.statement(counter, done)
                )
            }
        }
    }

    fn counted_loop(&mut self, counter: u8) -> String {
        let [top, done] = [self.label(), self.label()];
        let (name, stride) =
            (format!("{}{counter}", self.pick(&["r", "w"])), self.pick(&[1, 1, 2, 4, -1, -4]));
        let far = if counter == 1 { self.pick(&[8, 16, 28, 31, 32, 32, 33, 36]) } else { 4 };
        let (start, end) = if stride > 0 { (0, far) } else { (far - self.pick(&[0, 1, 4]), 0) };
        let start = match self.rng.u8(..6) {
            0 => format!("{name} = {}5\n{name} &= 3\n{name} += {start}", &name[..1]),
            _ => format!("{name} = {start}"),
        };
        let step = match self.rng.u8(..4) {
            0 => format!("{name} -= {}", -stride),
            1 => format!("r0 = r{counter}\nr0 += {stride}\nr{counter} = r0"),
            _ => format!("{name} += {stride}"),
        };
        let (copy, tested) = match self.rng.u8(..8) {
            0 => (format!("r0 = r{counter}\nr0 <<= 32\nr0 {} 32", self.pick(&[">>=", "s>>="])), "r0"),
            1 => (format!("r0 = r{counter}\nr0 &= {}", self.pick(&[255, 255, 31])), "r0"),
            2 => (format!("w0 = w{counter}\nw0 += 1"), "w0"),
            _ => (String::new(), name.as_str()),
        };
        let ends = if stride > 0 { ["==", ">=", "s>=", ">"] } else { ["==", "<=", "s<=", "s<"] };
        let test = format!("{copy}\nif {tested} {} {end} goto {done}", self.pick(&ends));
        let body: Vec<_> = (0..self.rng.u8(1..5)).map(|_| self.statement(counter, &done)).collect();
        let mut parts = [body.join("\n"), step, test];
        if self.rng.bool() {
            self.rng.shuffle(&mut parts);
        }
        let (size, slot) = (self.pick(&["u64", "u32"]), 32 + 8 * counter);
        let (spill, fill) = match self.rng.u8(..4) {
            0 => (
                format!("*({size} *)(r10 - {slot}) = r{counter}\nr{counter} = 0"),
                format!("r{counter} = *({size} *)(r10 - {slot})"),
            ),
            _ => Default::default(),
        };
        format!("{start}\n{spill}\n{top}:\n{fill}\n{}\n{spill}\ngoto {top}\n{done}:", parts.join("\n"))
    }
}

fn looping_case(seed: u64) -> Case {
    let mut generator = Generator { rng: Rng::with_seed(seed), labels: 0 };
    let mut text = PROLOGUE.to_owned();
    for first in [0, 1, 0xff] {
        writeln!(text, ";packet {first:02x}{}", "0102".repeat(20)).unwrap();
    }
    let offset = generator.pick(&[0, 0, 0, 31]);
    writeln!(text, "r4 = {offset}\n{}\nr3 += {offset}", generator.region("r3")).unwrap();
    for _ in 0..generator.pick(&[1, 1, 2]) {
        writeln!(text, "{}", generator.counted_loop(1)).unwrap();
    }
    writeln!(text, "{}\n*(u64 *)(r8 + 0) = r9\nout:\nr0 = 2\nexit", generator.statement(1, "out")).unwrap();
    text.parse().unwrap_or_else(|error| panic!("{error}\n{text}"))
}

fn iteration_by_iteration() -> Options {
    let mut options = Options::default();
    options.summarize_loops = false;
    options
}

/// Whether `summary` admits everything that the walk of every iteration has met.
fn admits(program: &Program, summary: &Facts, exact: &Facts) -> bool {
    program.code.iter().all(|(slot, insn)| {
        let Some(exact) = exact.joined(slot) else { return true };
        let Some(summary) = summary.joined(slot) else { return false };
        let has_targets = |reg: Reg| {
            exact.targets(reg).all(|met| {
                summary.targets(reg).any(|known| {
                    known.region == met.region
                        && known.min <= met.min
                        && met.max <= known.max
                        && met.bits.possible() & !known.bits.possible() == 0
                })
            })
        };
        summary.may_jump() >= exact.may_jump()
            && summary.may_fall_through() >= exact.may_fall_through()
            && insn.uses().all(has_targets)
    })
}

/// Checks a summary of `case`, and says whether there is one that saves steps.
fn is_summarized(label: &str, case: &Case) -> bool {
    let program = &case.program;
    // Many of these loops never end, and a million steps of each would take minutes.
    let mut impatient = Options::default();
    impatient.step_limit = 8000;
    let Ok(summary) = verify(program, &impatient) else { return false };
    let marks = marks(program, &summary);
    check_facts(case, &summary)
        .and_then(|()| {
            run_poisoned(case, &summary, |slot| marks.contains(slot))?.check(&case.interpret(Room::KERNEL)?)
        })
        .unwrap_or_else(|error| panic!("{label}: {error}\n{program}"));
    match verify(program, &iteration_by_iteration()) {
        Ok(exact) => {
            assert!(admits(program, &summary, &exact), "{label}\n{program}");
            summary.steps() < exact.steps()
        }
        // Too many paths, none of them long, are no danger.
        Err(Refusal { reason: Reason::MultiplyingLoop { .. }, .. }) => true,
        Err(refusal) => {
            panic!("{label}: only the summary accepts it: {}: {refusal}\n{program}", refusal.slot)
        }
    }
}

#[test]
fn a_summary_accepts_only_what_every_iteration_allows() {
    let mut summarized = 0;
    for seed in 0..SEEDS {
        let case = looping_case(seed);
        summarized += u64::from(is_summarized(&format!("seed {seed}"), &case));
        is_summarized(&format!("mutant {seed}"), &Case { program: mutant(&case.program, seed), ..case });
    }
    assert!(summarized > SEEDS / 8, "only {summarized} are summarized");
}

#[test]
fn real_loops_take_a_tenth_of_the_steps() {
    for name in ["payload_scan", "mss_clamp", "dns_blocklist", "checksum_loop", "checksum_call"] {
        for build in ["v2", "v3"] {
            let label = format!("{name}.{build}");
            let program = match BuiltIn::find(&label) {
                Some((built_in, build)) => Object::parse(built_in.object(build)).unwrap().programs.remove(0),
                None => corpus::get(&label).program(),
            };
            let [summary, exact] =
                [Options::default(), iteration_by_iteration()].map(|how| verify(&program, &how).unwrap());
            assert!(summary.steps() * 10 < exact.steps(), "{label}: {}", summary.steps());
            assert!(admits(&program, &summary, &exact), "{label}");
        }
    }
}

#[test]
fn a_summary_does_not_lift_the_limits() {
    let refusal = |iteration: &str, iterations: u32| {
        let text = format!(
            "r6 = 0 \n again: {iteration} \n r6 += 1 \n if r6 < {iterations} goto again \n done: exit"
        );
        match verify(&text.parse().unwrap(), &Options::default()).map_err(|refusal| refusal.reason) {
            Err(Reason::UnboundedLoop { limit, .. }) => Some(limit),
            _ => None,
        }
    };
    assert_eq!(refusal("r0 = 0", 333_334), Some(Limit::Steps));
    assert_eq!(refusal("call bpf_ktime_get_ns \n if r0 == 0 goto done", 8193), Some(Limit::PendingJumps));
}
