//! Spending free code store on fewer cycles.
//!
//! Loops are unrolled, so that one read serves several iterations, and with traffic its hot path is laid out to fall
//! through. Neither is sure to pay. So each choice is measured, and the smallest code stays unless one does.
//!
//! ```
//! use xdpfit::{ObjectFile, Profile, compile, speed};
//!
//! let (object, profile) = (ObjectFile::open("tests/corpus/objects/dns_blocklist.v3.o")?, Profile::default());
//! let options = speed::jit_options(&object, object.program()?, &profile, &Default::default(), None);
//! assert!(options.unroll > 0);
//! let fast = compile::checked(object.program()?, &profile, &options)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::collections::BTreeMap;

use xdpfit_bpf::Interpreter;
use xdpfit_world::{Contents, Maps, World};

use crate::opt::{self, Outcome};
use crate::rate::Code;
use crate::run::Deployment;
use crate::{ObjectFile, Profile, Program, jit};

/// How many more copies of a loop's body are tried.
const UNROLLINGS: [usize; 3] = [0, 3, 7];

/// The packets to be fast on. Where a function takes none, it goes by the worst case.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Traffic {
    /// Ethernet frames.
    pub packets: Vec<Vec<u8>>,
    /// The entries that the maps start with, as they were before any port.
    pub contents: Contents,
}

impl Traffic {
    fn maps(&self, file: &ObjectFile, program: &Program) -> Option<Maps> {
        Deployment::new(file, Some(&program.name)).ok()?.initial_maps(&self.contents).ok()
    }

    /// How often each slot runs.
    fn executions(&self, file: &ObjectFile, program: &Program, profile: &Profile) -> Option<Vec<u64>> {
        let mut world = World::new(self.maps(file, program)?, profile.room());
        let mut counts = vec![0; program.code.len()];
        for packet in &self.packets {
            world.receive(packet);
            let mut interpreter = Interpreter::new(program, &mut world);
            loop {
                counts.get_mut(interpreter.slot().index()).into_iter().for_each(|count| *count += 1);
                if interpreter.step().ok()?.is_some() {
                    break;
                }
            }
        }
        Some(counts)
    }

    fn cycles(&self, file: &ObjectFile, code: &Code<'_>) -> Option<u64> {
        let mut meter = code.meter(self.maps(file, code.program())?).ok()?;
        self.packets.iter().map(|packet| Some(meter.run(packet).ok()?.cycles)).sum()
    }
}

/// Each unrolling that may matter to `programs`, with the usual layout and then with the `measured` one.
fn choices<T: Clone + Default>(
    programs: &[Program],
    measured: Option<T>,
) -> impl Iterator<Item = (usize, T)> {
    let jumps_back = |program: &Program| {
        program.code.iter().any(|(slot, insn)| insn.target().is_some_and(|target| target <= slot))
    };
    let may_loop = programs.iter().any(|program| program.functions.len() > 1 || jumps_back(program));
    let unrollings = UNROLLINGS.into_iter().filter(move |&more| more == 0 || may_loop);
    unrollings.flat_map(move |more| {
        [Some(T::default()), measured.clone()].into_iter().flatten().map(move |layout| (more, layout))
    })
}

/// As [`opt::optimize`], but the result is the one on which the stock driver spends the fewest cycles.
pub fn optimize(
    file: &ObjectFile,
    options: &opt::Options,
    traffic: Option<&Traffic>,
) -> Result<Outcome, opt::Error> {
    let profile = &options.profile;
    let cycles = |outcome: &Outcome| -> Option<u64> {
        let object = outcome.object.as_ref()?;
        let of_program = |result: &opt::Rewritten| {
            let program = object.programs().iter().find(|program| program.name == result.program.name)?;
            let code = Code::of_driver(program, profile).filter(|_| result.after.works())?;
            traffic.map_or_else(|| Some(code.worst()?.cycles), |traffic| traffic.cycles(object, &code))
        };
        outcome.optimized.programs.iter().map(of_program).sum()
    };
    let mut best = opt::optimize(file, options)?;
    let Some(mut fewest) = cycles(&best) else { return Ok(best) };

    let of_program =
        |program: &Program| Some((program.name.clone(), traffic?.executions(file, program, profile)?));
    let measured: Option<BTreeMap<_, _>> = file.programs().iter().map(of_program).collect();
    for (unroll, executions) in choices(file.programs(), measured).skip(1) {
        let outcome = opt::optimize(file, &opt::Options { unroll, executions, ..options.clone() })?;
        if let Some(found) = cycles(&outcome).filter(|&found| found < fewest) {
            (best, fewest) = (outcome, found);
        }
    }
    Ok(best)
}

/// `options`, changed so that `program` of `file` compiles to the fastest image that fits the code store.
pub fn jit_options(
    file: &ObjectFile,
    program: &Program,
    profile: &Profile,
    options: &jit::Options,
    traffic: Option<&Traffic>,
) -> jit::Options {
    let worst_case = || {
        let mut worst = Traffic::default();
        let maps = worst.maps(file, program)?;
        worst.packets.push(Code::of_jit_with(program, profile, options)?.worst_packet(&maps)?);
        Some(worst)
    };
    let Some(sample) = traffic.cloned().or_else(worst_case) else { return options.clone() };
    let measure = |(unroll, executions)| {
        let mut choice = options.clone();
        (choice.unroll, choice.executions) = (unroll, executions);
        let code = Code::of_jit_with(program, profile, &choice)
            .filter(|code| code.words() as usize <= profile.code_store)?;
        Some((sample.cycles(file, &code)?, choice))
    };
    // One packet says much about loops, and nothing about which path is usual.
    let is_telling = |count: u64| traffic.is_some() || count > 1;
    let telling = |counts: Vec<u64>| {
        Vec::from_iter(counts.into_iter().map(|count| if is_telling(count) { count } else { 0 }))
    };
    let measured = sample.executions(file, program, profile).map(telling);
    let fastest = choices(std::slice::from_ref(program), measured)
        .filter_map(measure)
        .min_by_key(|&(cycles, _)| cycles);
    fastest.map_or_else(|| options.clone(), |(_, choice)| choice)
}
