//! Runs a case on every engine, and finds the first that disagrees.

pub mod c;

use std::sync::LazyLock;
use std::{fmt, panic};

use xdpfit_bpf::{Helper, Insn, Program, Reg};
use xdpfit_nfp::sim::Cost;
use xdpfit_nfp::{Image, Profile, Simulator, Trust};
use xdpfit_nfp_jit::{Error, Options, Pass, ZeroExtension, compile};
use xdpfit_verifier_sim::{Facts, Region, StackByte, marks, verify, verify_observed};
use xdpfit_world::Room;

use crate::corpus::{self, Entry};
use crate::mutants::mutant;
use crate::{Case, Outcome, skip};

/// An engine's disagreement with the expected outcome.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Discrepancy {
    /// The engine, or the tool before it.
    pub engine: String,
    /// What went wrong there.
    pub symptom: Symptom,
    /// The details.
    pub message: String,
}

/// How an engine can go wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Symptom {
    /// It would not take the program.
    Refuses,
    /// It panicked.
    Panics,
    /// It stopped with an error while running.
    Faults,
    /// It gave another outcome.
    Differs,
}

impl fmt::Display for Discrepancy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}: {}", self.engine, format!("{:?}", self.symptom).to_lowercase(), self.message)
    }
}

fn blame<E: ToString>(engine: &str, symptom: Symptom) -> impl Fn(E) -> Discrepancy {
    move |error| Discrepancy { engine: engine.to_owned(), symptom, message: error.to_string() }
}

fn compare(engine: &str, outcome: Result<Outcome, String>, expected: &Outcome) -> Result<(), Discrepancy> {
    outcome.map_err(blame(engine, Symptom::Faults))?.check(expected).map_err(blame(engine, Symptom::Differs))
}

/// Replays `case` on the simulator with `image`, and sums the cost.
pub fn simulate(case: &Case, image: &Image, trust: Trust) -> Result<(Outcome, Cost), String> {
    let profile = Profile::default();
    let mut simulator =
        Simulator::new(image, &profile, case.program.kind, trust).map_err(|error| error.to_string())?;
    let mut cost = Cost::default();
    let outcome = case.replay(profile.room(), |world| {
        let outcome = simulator.run(world).inspect(|outcome| cost += outcome.cost);
        outcome.map(|outcome| outcome.verdict)
    })?;
    Ok((outcome, cost))
}

/// Checks the interpreter, on the program as it is and with its zero-extensions made explicit.
fn check_interpreter(case: &Case, expected: &Outcome) -> Result<Facts, Discrepancy> {
    compare("the interpreter", case.interpret(Room::KERNEL), expected)?;
    let facts =
        verify(&case.program, &Default::default()).map_err(blame("the verifier", Symptom::Refuses))?;
    let program =
        marks(&case.program, &facts).patch(&case.program).map_err(blame("patching", Symptom::Refuses))?;
    compare("the patched program", Case { program, ..case.clone() }.interpret(Room::KERNEL), expected)?;
    Ok(facts)
}

/// Checks the interpreter, and on the simulator the compiler's images: unoptimized, optimized, and with
/// options that `seed` draws, since no pass may depend on another for its correctness.
pub fn check(case: &Case, expected: &Outcome, seed: u64) -> Result<(), Discrepancy> {
    let facts = check_interpreter(case, expected)?;
    let expected = expected.clone().on_card();
    let (flags, mixed) = drawn_options(seed, &case.program);
    for (level, options) in
        [("-O0", Options::unoptimized()), ("optimized", Options::default()), (&flags, mixed)]
    {
        let compiled = panic::catch_unwind(|| compile(&case.program, &facts, &Profile::default(), &options));
        let compiled = compiled.map_err(|_| blame(level, Symptom::Panics)("see standard error"))?;
        let image = compiled.map_err(blame(level, Symptom::Refuses))?.image;
        compare(level, simulate(case, &image, Trust::Settled).map(|(outcome, _)| outcome), &expected)?;
    }
    Ok(())
}

/// Checks a mutant of a corpus program on that program's own input. Returns false if there is nothing to
/// compare: it is invalid, reads bytes that it has not written, or does what no card can.
pub fn check_mutant(seed: u64) -> Result<bool, Discrepancy> {
    static ORIGINALS: LazyLock<Vec<Case>> = LazyLock::new(|| corpus::all().iter().map(Entry::case).collect());
    let original = &ORIGINALS[seed as usize % ORIGINALS.len()];
    let case = Case { program: mutant(&original.program, seed), ..original.clone() };
    let Some(expected) = is_well_defined(&case.program).then(|| reference(&case)).flatten() else {
        return Ok(false);
    };
    let facts =
        verify(&case.program, &Default::default()).map_err(blame("the verifier", Symptom::Refuses))?;
    let compiled = compile(&case.program, &facts, &Profile::default(), &Options::default());
    // A card has less room around a packet than the kernel.
    let on_card = case.interpret(Room::CARD).and_then(|outcome| outcome.check(&expected));
    if matches!(compiled, Err(Error::Unsupported { .. })) || on_card.is_err() {
        return Ok(false);
    }
    match check(&case, &expected, seed) {
        // The kernel clears the bytes that a packet gains at its front, and a card does not.
        Err(found) if found.symptom == Symptom::Faults && grows_packet(&case, &expected) => Ok(false),
        result => result.map(|()| true),
    }
}

fn grows_packet(case: &Case, outcome: &Outcome) -> bool {
    case.packets.iter().zip(&outcome.packets).any(|(before, after)| after.data.len() > before.len())
}

/// The options for `seed`, and the flags of `xdpfit jit` that give them.
fn drawn_options(seed: u64, program: &Program) -> (String, Options) {
    let mut rng = fastrand::Rng::with_seed(!seed);
    let (name, choice) =
        if rng.bool() { ("all", ZeroExtension::All) } else { ("marked", ZeroExtension::Marked) };
    let mut options = Options::default().with_zero_extension(choice);
    options.without = Pass::ALL.iter().copied().filter(|_| rng.u8(..4) == 0).collect();
    let without: String = options.without.iter().map(|pass| format!(" --without {}", pass.name())).collect();
    let is_for_speed = rng.u8(..3) == 0;
    if is_for_speed {
        (options.unroll, options.executions) = drawn_speed(seed, program);
    }
    (format!("--zext {name}{without}{}", if is_for_speed { " --goal speed" } else { "" }), options)
}

/// How many more copies each loop gets, and how often each slot is said to run. Any such choice must be right.
pub fn drawn_speed(seed: u64, program: &Program) -> (usize, Vec<u64>) {
    let mut rng = fastrand::Rng::with_seed(seed);
    (rng.usize(1..=3), (0..program.code.len()).map(|_| rng.u64(..10)).collect())
}

/// The right outcome: the kernel's or, without root, the interpreter's. `None` if that refuses the program.
pub fn reference(case: &Case) -> Option<Outcome> {
    if skip::is_root() { case.run_in_kernel().ok() } else { case.interpret(Room::KERNEL).ok() }
}

/// Shrinks a case that shows `discrepancy`, and writes it as a file test with the discrepancy on top.
pub fn shrunk_report(case: Case, discrepancy: &Discrepancy, seed: u64) -> String {
    let find = |case: &Case| reference(case).and_then(|expected| check(case, &expected, seed).err());
    // Any broken program is refused, so a refusal must stay the same but for its numbers.
    let wording = |found: &Discrepancy| {
        (found.symptom == Symptom::Refuses).then(|| found.message.replace(|c: char| c.is_ascii_digit(), ""))
    };
    let is_same = |found: Discrepancy| {
        (&found.engine, found.symptom, wording(&found))
            == (&discrepancy.engine, discrepancy.symptom, wording(discrepancy))
    };
    // Most candidates are invalid, which our verifier tells much faster than the kernel.
    let is_plausible = |case: &Case| discrepancy.engine == "the verifier" || is_well_defined(&case.program);
    let small = crate::shrink(case, |case| is_plausible(case) && find(case).is_some_and(is_same));
    let last = find(&small).unwrap_or_else(|| discrepancy.clone());
    format!("; {}\n{small}", last.to_string().replace('\n', "\n; "))
}

/// Whether `program` verifies and reads only stack that it has written. Linux lets root read the rest, which
/// the simulator reports just as it does a miscompilation.
fn is_well_defined(program: &Program) -> bool {
    let mut reads_junk = false;
    let verified = verify_observed(program, &Default::default(), &mut |visit| {
        let mut read = |reg: Reg, offset: i16, bytes: u64| {
            let Some(pointer) = visit.reg(reg).pointer() else { return };
            let Region::Stack { depth, .. } = pointer.region else { return };
            let start = i64::from(pointer.offset) + i64::from(offset);
            let mut offsets = start + pointer.variable.smin()..start + pointer.variable.smax() + bytes as i64;
            reads_junk |= offsets.any(|offset| visit.stack_byte(depth, offset) == StackByte::Unwritten);
        };
        match (program.code[visit.slot()], visit.reg(Reg::R1).pointer().map(|pointer| pointer.region)) {
            (Insn::Load { base, offset, size, .. }, _) => read(base, offset, size.bytes().into()),
            (Insn::Atomic { base, offset, width, .. }, _) => read(base, offset, width.size().bytes().into()),
            (Insn::CallHelper { helper: Helper::PERF_EVENT_OUTPUT }, _) => {
                read(Reg::R4, 0, visit.reg(Reg::R5).scalar().map_or(0, |size| size.umax().min(512)));
            }
            (Insn::CallHelper { helper }, Some(Region::Map(map))) => {
                let map = &program.maps[map.index()];
                read(Reg::R2, 0, map.key_size.into());
                read(Reg::R3, 0, if helper == Helper::MAP_UPDATE_ELEM { map.value_size.into() } else { 0 });
            }
            _ => {}
        }
    });
    verified.is_ok() && !reads_junk
}
